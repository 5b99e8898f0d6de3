"""The lazy, catapult and divergent phases of a wide linear network (Lewkowycz et al., 2020)."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import output
import xarray as xr
from absl import app, flags

from cgd_jax import History, Max, Run, plots, sweep
from cgd_jax.cli.counts import define_count

WIDTH = define_count("width", 1000, "n, in f = u·v/√n.")
SEED = flags.DEFINE_integer("seed", 0, "The seed of u and v.")
STEPS = define_count("steps", 400, "The steps of each run.")


def prediction(params: jax.Array) -> jax.Array:
    return params[0] @ params[1] / params.shape[1] ** 0.5


def kernel(params: jax.Array) -> jax.Array:
    """λ = (‖u‖² + ‖v‖²)/n, which is the sharpness wherever f = 0."""
    return jnp.sum(params**2) / params.shape[1]


def phases(rates: np.ndarray, width: int, seed: int, steps: int) -> xr.Dataset:
    """Runs on L = f²/2 at each `rate`, which is ηλ at the start."""
    start = jnp.asarray(np.random.default_rng(seed).normal(size=(2, width)))
    first = float(kernel(start))
    observe = {
        "f": History(lambda run: prediction(run.params)),
        "kernel": History(lambda run: kernel(run.params) / first),
        "peak_loss": Max(lambda run: run.loss_fn(run.params)),
    }

    def make_run(rate: jax.Array) -> Run:
        return Run(lambda params: prediction(params) ** 2 / 2, start, optax.sgd(rate / first))

    data = sweep(make_run, {"rate": rates}, steps, observe=observe).assign_attrs(first_kernel=first)
    data.rate.attrs["long_name"] = "ηλ at the start"
    return data


def thresholds(data: xr.Dataset) -> tuple[float, float]:
    """The first rates at which the loss rises, and at which the run diverges."""
    rises, diverges = data.peak_loss > 1.0001 * data.start_loss, data.outcome == "diverged"
    return float(rises.idxmax()), float(diverges.idxmax())


def main(_: list[str]) -> None:
    jax.config.update("jax_enable_x64", True)
    data = phases(np.arange(1, 225) / 50 + 0.01, WIDTH.value, SEED.value, STEPS.value)
    print("The catapult begins at ηλ = {:.2f} (published 2), and divergence at {:.2f} (4)".format(*thresholds(data)))
    figure, (left, middle, right) = plots.subplots(1, 3)
    shown = data.sel(rate=[1.01, 2.21, 3.01, 3.81], method="nearest").sel(step=slice(40))
    plots.curves((shown.f**2 / 2).clip(min=1e-6).assign_attrs(long_name="loss"), left)
    data["peak"] = (data.peak_loss / data.start_loss).assign_attrs(long_name="peak loss / first loss")
    data["final"] = (data.rate * data.kernel.isel(step=-1, drop=True)).assign_attrs(long_name="ηλ at the end")
    finite = data.where(data.outcome != "diverged")
    plots.curves(finite.peak, middle, x="rate").set_title("Dashed: the published thresholds", fontsize="medium")
    plots.curves(finite.final, right, x="rate", log=False)
    for ax in (middle, right):
        ax.vlines([2, 4], 0, 1, transform=ax.get_xaxis_transform(), colors="grey", linestyles="--", linewidth=1)
    output.save("dynamics_catapult", figure, data)


if __name__ == "__main__":
    app.run(main)
