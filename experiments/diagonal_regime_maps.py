"""The diagonal network's regimes over η × α and η × x, and its bifurcation diagram with the Lyapunov exponent."""

import jax
import numpy as np
import output
import xarray as xr
from absl import app, flags

from cgd_jax import History, count_labels, diagonal, plots, sweep
from cgd_jax.cli.counts import define_count

X = flags.DEFINE_float("x", 0.5, "The sample is (1, x), where x is not an axis.")
ALPHA = flags.DEFINE_float("alpha", 0.01, "The initial scale, where it is not an axis.")
MAX_ETA = flags.DEFINE_float("max_eta", 2.2, "The greatest learning rate.")
SIDE = define_count("side", 200, "The cells along each side of a map.", least=9)
STEPS = define_count("steps", 6000, "The most steps of each run.", least=100)
BIFURCATION_X = flags.DEFINE_float("bifurcation_x", 0.9, "The x of the bifurcation diagram.")


def regime_map(axis: str, values: np.ndarray) -> xr.Dataset:
    """The regimes over η and `axis`, and the predicted rates at which they change."""
    point = {"x": X.value, "alpha": ALPHA.value} | {axis: values}
    etas = np.linspace(0.02, MAX_ETA.value, SIDE.value)
    data = diagonal.one_sample(**point, mu=1.0, eta=etas, steps=STEPS.value).transpose("eta", ...)
    xs, alphas = np.broadcast_arrays(point["x"], point["alpha"])
    data["critical"] = (
        axis,
        [diagonal.critical_rate([1, x], 1, alpha=alpha) for x, alpha in zip(xs, alphas, strict=True)],
    )
    data["largest"] = axis, diagonal.largest_stable_rate(x=xs, mu=1.0)
    past = int((data.convergence_rate.notnull() & (data.eta > data.largest)).sum())
    print(f"η × {axis}: {count_labels(data.regime)}. Converged past the largest stable rate: {past}")
    return data


def regime_maps() -> None:
    maps = {
        f"x = {X.value:g}": regime_map("alpha", np.geomspace(1e-6, 1, SIDE.value)),
        f"α = {ALPHA.value:g}": regime_map("x", np.linspace(0.005, 1.5, SIDE.value)),
    }
    for title, data in maps.items():
        figure, ax = plots.subplots(size=(7.0, 4.6))
        plots.label_map(data.regime, ax).set_title(title, loc="right")
        lines = {
            "ηS = 1 at the flow's limit": data.critical / 2,
            "ηS = 2 at the flow's limit": data.critical,
            "the last stable interpolator": data.largest,
        }
        plots.boundaries(lines, ax)
        output.save(f"diagonal_map_{data.regime.dims[1]}", figure, data)


def bifurcation() -> None:
    x, etas, steps = BIFURCATION_X.value, np.linspace(0.9, MAX_ETA.value - 0.2, 2 * SIDE.value), STEPS.value // 2
    data = diagonal.one_sample(x=x, mu=1.0, eta=etas, alpha=ALPHA.value, steps=steps)[["regime", "lyapunov", "period"]]
    # A prime stride visits every point of a cycle whose period is shorter.
    observe = {"residual": History(lambda run: run.params.beta @ np.array([1, x]) - 1, every=17)}
    with jax.enable_x64(True):
        history = sweep(
            lambda eta: diagonal.make_run([1, x], 1, eta=eta, alpha=ALPHA.value),
            {"eta": etas},
            steps,
            observe=observe,
            stop_early=False,
        )
    data["residual"] = history.residual.sel(step=slice(steps // 2, None))
    figure, (top, bottom) = plots.subplots(2, 1, size=(7.0, 2.4), sharex=True, height_ratios=[2, 1])
    plots.bifurcation(data.residual, top).set(xlabel="", title=f"x = {x:g}. Dashed: the last stable interpolator")
    plots.curves(data.lyapunov, bottom, x="eta", log=False, linewidth=0.8).axhline(0, color="grey", linewidth=0.5)
    bottom.set_xlabel("learning rate η")
    for ax in (top, bottom):
        ax.axvline(diagonal.largest_stable_rate(x=x, mu=1.0), color="grey", linestyle="--", linewidth=1)
    print(f"Bifurcation at x = {x:g}: {count_labels(data.regime)}")
    output.save("diagonal_bifurcation", figure, data)


def main(_: list[str]) -> None:
    regime_maps()
    bifurcation()


if __name__ == "__main__":
    app.run(main)
