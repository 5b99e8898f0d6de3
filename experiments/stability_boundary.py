"""The stable gains that `design_gains` predicts, drawn over the measured outcomes of `cgd` on a rate × gain grid."""

import jax
import jax.numpy as jnp
import numpy as np
import output
import xarray as xr
from absl import app, flags
from matplotlib.figure import Figure

from cgd_jax import GainDesign, Run, cgd, design_gains, plots, sweep
from cgd_jax.cli.counts import define_count
from cgd_jax.problems import TOY_PROBLEMS
from cgd_jax.run import LossFn

SIZE = define_count("size", 120, "How many rates, and how many gains.", least=9)
STEPS = define_count("steps", 5000, "The most steps of each run.")
K1 = flags.DEFINE_float("k1", 0.1, "The gain on the squared error, which the prediction leaves out.")
START = flags.DEFINE_float("start", 0.01, "Each coordinate's start. The prediction is for small ones.")

LOSSES = {
    "ellipse: 2θ₁² + 0.5θ₂²": TOY_PROBLEMS["ellipse"].loss,
    "sphere: θ₁² + θ₂²": TOY_PROBLEMS["sphere"].loss,
    "saddle: cosh θ₁ + cos θ₂": lambda theta: jnp.cosh(theta[0]) + jnp.cos(theta[1]),
}


def compare(loss: LossFn) -> tuple[list[GainDesign], xr.Dataset]:
    """The designs, and each cell's outcome beside whether it was predicted to return to the origin, and did."""
    grid = {"eta": np.linspace(0.1, 1.5, SIZE.value), "k2": np.linspace(-4.5, 2.5, SIZE.value)}
    result = sweep(
        lambda eta, k2: Run(loss, jnp.full(2, START.value), cgd(eta, K1.value, k2)),
        grid,
        STEPS.value,
        observe={"distance": lambda run: jnp.abs(run.params).max()},
    )
    designs = [design_gains(loss, jnp.zeros(2), eta) for eta in grid["eta"]]
    low, high = np.array([design.interval or (np.nan, np.nan) for design in designs]).T[..., None]
    predicted = (("eta", "k2"), (low < grid["k2"]) & (grid["k2"] < high))
    returned = result.distance < abs(START.value) / 2
    return designs, result[["outcome"]].assign(predicted=predicted, returned=returned)


def draw(designs: list[list[GainDesign]], data: xr.Dataset) -> Figure:
    figure, axes = plots.subplots(1, len(LOSSES), size=(4.2, 3.6))
    for name, by_rate, ax in zip(LOSSES, designs, axes, strict=True):
        plots.label_map(data.outcome.sel(loss=name), ax, legend=False)
        plots.stable_gains(by_rate, ax).set(title=name, xlabel="learning rate η", ylabel="gain k₂")
    axes[0].legend(loc="lower right", fontsize="small")
    plots.label_legend([data.outcome], axes[0])
    return figure


def print_agreement(data: xr.Dataset) -> None:
    for name in LOSSES:
        cells = data.sel(loss=name)
        agree, converged = cells.predicted == cells.returned, cells.outcome == "converged"
        print(
            f"{name}: the prediction is right in {int(agree.sum())} of {agree.size} cells. "
            f"{int(cells.predicted.sum())} are predicted stable, and {int(converged.sum())} converged."
        )


def main(_: list[str]) -> None:
    with jax.enable_x64(True):
        designs, results = zip(*map(compare, LOSSES.values()), strict=True)
    data = xr.concat(results, "loss").assign_coords(loss=list(LOSSES))
    print_agreement(data)
    output.save("stability_boundary", draw(list(designs), data), data)


if __name__ == "__main__":
    app.run(main)
