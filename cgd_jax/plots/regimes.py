"""Plots for the diagonal network: predicted boundaries, measurements beside predictions, and bifurcations."""

import itertools
from collections.abc import Mapping

import xarray as xr
from matplotlib.axes import Axes
from matplotlib.patheffects import withStroke

from cgd_jax.plots.lines import curves
from cgd_jax.plots.style import axes_or_new, caption, literal


def boundaries(lines: Mapping[str, xr.DataArray], ax: Axes) -> Axes:
    """Draw predicted boundaries over a map, with a legend above it. The map keeps its limits and its own legend.

    Args:
        lines: By name, the horizontal position of each boundary along the map's vertical axis.
        ax: The axes from `label_map` or `value_map`.
    """
    limits, drawn = {"xlim": ax.get_xlim(), "ylim": ax.get_ylim()}, []
    halo = [withStroke(linewidth=2.6, foreground="white")]  # so that a line shows on any colour
    for (name, line), dashes in zip(lines.items(), itertools.cycle([":", "--", "-", "-."])):
        if line.ndim != 1:
            raise ValueError(f"The boundary {name!r} must have one dimension, but has {line.dims}.")
        drawn += ax.plot(line, line[line.dims[0]], dashes, color="black", linewidth=1.2, path_effects=halo)
    ax.set(**limits)
    if (legend := ax.get_legend()) is not None:
        ax.add_artist(legend).set_clip_on(False)
    ax.legend(drawn, map(literal, lines), loc="lower left", bbox_to_anchor=(0, 1), frameon=False, fontsize="small")
    return ax


def against_prediction(measured: xr.DataArray, predicted: xr.DataArray, ax: Axes | None = None, *, x: str) -> Axes:
    """Draw `measured` as dots along `x`, and `predicted` as lines of the same colours.

    `measured` may have one more dimension, as in `curves`, and `predicted` broadcasts to it.
    """
    before = 0 if ax is None else len(ax.lines)
    ax = curves(measured, ax, x=x, log=False, linestyle="", marker="o", markersize=3)
    dots = list(ax.lines)[before:]
    lines = ax.plot(measured[x].values, predicted.broadcast_like(measured).transpose(x, ...).values, linewidth=1)
    for line, dot in zip(lines, dots, strict=True):
        line.set_color(dot.get_color())
    return ax


def bifurcation(values: xr.DataArray, ax: Axes | None = None) -> Axes:
    """Draw a dot for each of a quantity's late values, over its first dimension and `step`."""
    if values.ndim != 2 or values.dims[1] != "step":
        raise ValueError(
            f"A bifurcation diagram needs one axis and then `step`, but {values.name!r} has {values.dims}."
        )
    ax, across = axes_or_new(ax), values[values.dims[0]]
    dots = across.values.repeat(values.sizes["step"]), values.values.ravel()
    ax.plot(*dots, ".", color="black", markersize=0.8, markeredgewidth=0, rasterized=True)
    ax.set(xlabel=caption(across), ylabel=caption(values))
    return ax
