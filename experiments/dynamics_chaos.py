"""The route to chaos of gradient descent on L = (w² − a)²/4 with η = 1: period doubling, chaos, then divergence."""

import jax
import numpy as np
import optax
import output
import xarray as xr
from absl import app

from cgd_jax import History, Lyapunov, Period, Run, plots, sweep
from cgd_jax.cli.counts import define_count

CELLS = define_count("cells", 2600, "The number of values of a.", least=100)
STEPS = define_count("steps", 20_000, "The steps of each run.", least=1000)
PUBLISHED = {"period 2": 1.0, "period 4": 5**0.5 - 1, "divergence": 2.0}


def route(targets: np.ndarray, steps: int) -> xr.Dataset:
    """The period and the exponent for each target a, and w² from time to time."""
    # A prime stride visits every point of a cycle whose period is shorter.
    observe = {"exponent": Lyapunov(), "period": Period(), "square": History(lambda run: run.params**2, every=67)}

    def make_run(a: jax.Array) -> Run:
        return Run(lambda w: (w**2 - a) ** 2 / 4, 0.5, optax.sgd(1.0))

    data = sweep(make_run, {"a": targets}, steps, observe=observe)
    data["residual"] = (data.square - data.a).assign_attrs(long_name="w² − a")
    data.exponent.attrs["long_name"] = "Lyapunov exponent"
    return data.drop_vars("square")


def onsets(data: xr.Dataset) -> dict[str, float]:
    """The least a that shows each behaviour."""
    tests = {f"period {period}": data.period == period for period in (2, 4, 8, 16)}
    tests |= {"chaos": data.exponent > 0.01, "divergence": data.outcome == "diverged"}
    return {name: float(holds.idxmax()) if holds.any() else np.nan for name, holds in tests.items()}


def main(_: list[str]) -> None:
    jax.config.update("jax_enable_x64", True)
    data = route(0.8 + 1.3 * (np.arange(CELLS.value) + 0.5) / CELLS.value, STEPS.value)
    for name, a in onsets(data).items():
        print(f"{name} from a = {a:.4f}" + (f" (published {PUBLISHED[name]:.4f})" if name in PUBLISHED else ""))
    figure, (top, bottom) = plots.subplots(2, 1, size=(7.0, 2.4), sharex=True, height_ratios=[2, 1])
    plots.bifurcation(data.residual, top).set(xlabel="", title="Dashed: the published thresholds")
    plots.curves(data.exponent, bottom, x="a", log=False, linewidth=0.8).set_ylim(-1, 1.2)
    bottom.axhline(0, color="grey", linewidth=0.5)
    for ax in (top, bottom):
        ax.vlines([*PUBLISHED.values()], 0, 1, "grey", "--", transform=ax.get_xaxis_transform(), linewidth=1)
    output.save("dynamics_chaos", figure, data)


if __name__ == "__main__":
    app.run(main)
