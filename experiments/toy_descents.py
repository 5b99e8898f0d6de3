"""The runs and panels that the controller paper's three figures share."""

from collections.abc import Sequence

import jax
import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from cgd_jax import History, plots, sweep
from cgd_jax.problems import ToyProblem


def descents(problem: ToyProblem, etas: Sequence[float], gains: Sequence[float], steps: int) -> xr.Dataset:
    """The parameters and the loss at every step, in float64. The first gain is 0: plain gradient descent."""
    observe = {"theta": History(lambda run: run.params), "curve": History(lambda run: run.loss_fn(run.params))}
    with jax.enable_x64(True):
        result = sweep(problem.make_run, {"eta": etas, "k": [0.0, *gains]}, steps, observe=observe)
    return result[list(observe)].rename(curve="loss", theta_dim_0="coordinate")


def draw_losses(loss: xr.DataArray, ax: Axes, legend: bool = True) -> None:
    plots.curves(loss.assign_coords(k=_names(loss)), ax)
    ax.legend(fontsize="small").set_visible(legend)


def draw_paths(problem: ToyProblem, runs: xr.Dataset, ax: Axes) -> None:
    """Each run's path over the loss: on its surface if the axes are 3-D, and otherwise on its contours."""
    span = 1.15 * np.nanmax(np.abs(runs.theta))
    grid = np.stack(np.meshgrid(*[np.linspace(-span, span, 60)] * 2))
    surface = np.asarray(jax.vmap(problem.loss, 1)(grid.reshape(2, -1))).reshape(grid.shape[1:])
    raised = ax.name == "3d"
    if raised:
        ax.plot_surface(*grid, surface, color="0.8", alpha=0.25, linewidth=0)
        ax.set_zlabel("loss")
        ax.set_box_aspect(None, zoom=0.8)
        ax.locator_params(nbins=4)
    else:
        ax.contour(*grid, surface, levels=12, colors="0.8", linewidths=0.8)
    for i, name in enumerate(_names(runs.loss)):
        run = runs.isel(k=i)
        path = [*run.theta.T.values, *([run.loss.values] if raised else [])]
        ax.plot(*path, ".-", color=plots.LINE_COLORS[i % len(plots.LINE_COLORS)], lw=0.5, ms=3, label=name)
    ax.set(xlabel="θ₁", ylabel="θ₂")


def print_final_losses(title: str, loss: xr.DataArray) -> None:
    finals = (f"{name}: {value:.4g}" for name, value in zip(_names(loss), loss.isel(step=-1).values, strict=True))
    print(f"{title}, loss after {loss.step.values[-1]} steps. " + "; ".join(finals))


def _names(array: xr.DataArray) -> list[str]:
    return [f"cgd, k = {k:g}" if k else "GD" for k in array.k.values]
