"""The two papers together: the diagonal network over η × α under GD, three kinds of `cgd`, and `stabilize`."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
import output
import xarray as xr
from absl import app, flags
from matplotlib import colormaps
from matplotlib.figure import Figure

from cgd_jax import Run, Trailing, cgd, count_labels, diagonal, plots, stabilize, sweep
from cgd_jax.cli.counts import define_count
from cgd_jax.plots.style import LABEL_COLORS

X = flags.DEFINE_float("x", 0.5, "The sample is (1, x).")
GAIN = flags.DEFINE_float("gain", 0.01, "k1 = k2 of cgd, which is run with both signs.")
TRAILING_GAIN = flags.DEFINE_float("trailing_gain", 0.1, "k1 = k2 of cgd with Trailing(0.5).")
MAX_ETA = flags.DEFINE_float("max_eta", 3.0, "The greatest learning rate.")
RATES = define_count("rates", 60, "How many learning rates.", least=2)
SCALES = define_count("scales", 16, "How many initial scales.", least=2)
STEPS = define_count("steps", 5000, "The most steps of each run.")


def error(run: Run) -> jax.Array:
    return jnp.linalg.norm(run.params.beta - jnp.array([1.0, 0.0]))


def outcomes() -> xr.Dataset:
    """The same grid under each optimiser. With no gain, `cgd` is gradient descent."""
    grid = {"eta": np.linspace(0.05, MAX_ETA.value, RATES.value), "alpha": np.geomspace(1e-5, 0.5, SCALES.value)}
    network = functools.partial(diagonal.make_run, [1.0, X.value], 1.0)
    run_all = functools.partial(sweep, steps=STEPS.value, observe={"error": error})

    def make_run(optimizer: Callable, eta: float, alpha: float) -> Run:
        return network(alpha=alpha, optimizer=optimizer(eta))

    gains = [0.0, GAIN.value, -GAIN.value]
    controlled = run_all(lambda k, eta, alpha: network(alpha=alpha, optimizer=cgd(eta, k, k)), {"k": gains} | grid)
    gain = TRAILING_GAIN.value
    others = {
        f"cgd, trailing, k = {gain:g}": lambda eta: cgd(eta, gain, gain, setpoint=Trailing(0.5)),
        "stabilize": lambda eta: stabilize(optax.sgd(eta)),
    }
    results = [controlled.isel(k=i, drop=True) for i in range(3)]
    results += [run_all(functools.partial(make_run, tx), grid) for tx in others.values()]
    data = xr.concat(results, "optimizer")
    data["optimizer"] = ["GD", *(f"cgd, k = {k:g}" for k in gains[1:]), *others]
    data["error"] = data.error.where(data.outcome != "diverged")
    for name, text in {"eta": "learning rate η", "alpha": "initial scale α", "error": "final ‖β − β*‖"}.items():
        data[name].attrs["long_name"] = text
    return data


def draw(data: xr.Dataset) -> Figure:
    figure, rows = plots.subplots(2, data.sizes["optimizer"], size=(3.2, 2.7), sharex=True, sharey=True)
    colors = colormaps["viridis"].with_extremes(bad=LABEL_COLORS["diverged"])  # the colour that those cells have above
    for name, (top, bottom) in zip(data.optimizer.values, rows.T, strict=True):
        panel = data.sel(optimizer=name)
        plots.label_map(panel.outcome, top, legend=False).set_title(name)
        plots.value_map(panel.error, bottom, log=True, vmin=1e-5, vmax=2, cmap=colors)
    for ax in rows.flat:
        ax.label_outer()
    plots.label_legend([data.outcome], rows[0, 0])
    return figure


def main(_: list[str]) -> None:
    with jax.enable_x64(True):
        data = outcomes()
    for name in data.optimizer.values:
        panel = data.sel(optimizer=name)
        print(f"{name}: {count_labels(panel.outcome)}")
        for low, high in ((0, 0.99), (1.01, 1.8), (2.01, MAX_ETA.value)):
            band = panel.sel(eta=slice(low, high))
            band = band.where(band.error.notnull(), drop=True)
            if count := int(band.error.count()):
                medians = f"median error {band.error.median():.2g} and loss {band.loss.median():.1e}"
                print(f"  η from {low} to {high}: {medians}, over {count} runs that did not diverge")
    output.save("diagonal_control", draw(data), data)


if __name__ == "__main__":
    app.run(main)
