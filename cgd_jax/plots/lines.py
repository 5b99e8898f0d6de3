"""Curves of a result along one of its axes."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from cgd_jax.plots.style import LINE_COLORS, axes_or_new, caption, check_variable, literal
from cgd_jax.plots.ticks import is_geometric, set_log_scale


def curves(values: xr.DataArray, ax: Axes | None = None, *, x: str = "step", log: bool = True, **options: Any) -> Axes:
    """Draw `values` along `x`, with one line and legend entry for each value of its other dimension, if any.

    Over seven lines are shaded in order, and the legend names an evenly spaced few.

    Args:
        values: One variable of a history or a sweep, with one or two dimensions.
        ax: Where to draw. Defaults to a new figure.
        x: The dimension that runs across. It is logarithmic if its values are spaced that way.
        log: Use a logarithmic vertical scale, provided that no value is negative.
        **options: Passed to `plot`.
    """
    check_variable(values)
    others = [dim for dim in values.dims if dim != x]
    if x not in values.dims or len(others) > 1:
        raise ValueError(f"Curves need the axis {x!r} and at most one more, but {values.name!r} has {values.dims}.")
    ax = axes_or_new(ax)
    lines = ax.plot(values[x].values, values.transpose(x, ...).values, **options)
    if others:
        _name_lines(ax, lines, values[others[0]])
    ax.set(xlabel=caption(values[x]), ylabel=caption(values))
    if x != "step" and is_geometric(values[x].values) and values[x].max() >= 10 * values[x].min():
        set_log_scale(ax.xaxis)
    if log and np.any(values.values > 0) and not np.any(values.values < 0):
        set_log_scale(ax.yaxis)
    return ax


def brackets(found: xr.Dataset, ax: Axes | None = None) -> Axes:
    """Draw the result of `find_boundary` along its grid's first axis, with a bar from `low` to `high` at each point.

    A second axis, such as a seed, gets a line for each of its values. A point with no bracket is left out.

    Example:
        >>> import optax, cgd_jax
        >>> make_run = lambda eta, curvature: cgd_jax.Run(lambda x: curvature * x**2 / 2, 1.0, optax.sgd(eta))
        >>> found = cgd_jax.find_boundary(make_run, "eta", (0.01, 3), 10_000, grid={"curvature": [1, 4]})
        >>> cgd_jax.plots.brackets(found).get_ylabel()
        'eta at the boundary'
    """
    if not isinstance(found, xr.Dataset) or not {"low", "high"} <= found.data_vars.keys():
        raise TypeError("Pass the whole result of find_boundary.")
    found = found if found.low.ndim else found.expand_dims(setting=[found.attrs["axis"]])
    middle = (found.low + found.high) / 2
    x, drawn = str(middle.dims[0]), 0 if ax is None else len(ax.lines)
    ax = curves(middle.rename(f"{found.attrs['axis']} at the boundary"), ax, x=x, marker="o", markersize=3)
    lows, highs = (end.values.reshape(middle.sizes[x], -1).T for end in (found.low, found.high))
    for line, low, high in zip(list(ax.lines)[drawn:], lows, highs, strict=True):
        ax.vlines(found[x].values, low, high, color=line.get_color())
    return ax


def _name_lines(ax: Axes, lines: list[Line2D], coordinate: xr.DataArray) -> None:
    names = [literal(value) for value in coordinate.values.tolist()]
    for line, name in zip(lines, names, strict=True):
        line.set_label(name)
    stride = -(-len(lines) // len(LINE_COLORS))
    if stride > 1:  # The line colours would repeat.
        for line, color in zip(lines, colormaps["viridis"](np.linspace(0, 0.9, len(lines))), strict=True):
            line.set_color(tuple(color))
    ax.legend(lines[::stride], names[::stride], title=caption(coordinate), fontsize="small")
