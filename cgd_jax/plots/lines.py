"""Curves of a result along one of its axes."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from cgd_jax.plots.style import axes_or_new, caption, literal


def curves(values: xr.DataArray, ax: Axes | None = None, *, x: str = "step", log: bool = True, **options: Any) -> Axes:
    """Draw `values` along `x`, with one line and legend entry for each value of its other dimension, if any.

    Args:
        values: One variable of a history or a sweep, with one or two dimensions.
        ax: Where to draw. Defaults to a new figure.
        x: The dimension that runs across.
        log: Use a logarithmic vertical scale, provided that no value is negative.
        **options: Passed to `plot`.
    """
    others = [dim for dim in values.dims if dim != x]
    if x not in values.dims or len(others) > 1:
        raise ValueError(f"Curves need the axis {x!r} and at most one more, but {values.name!r} has {values.dims}.")
    ax = axes_or_new(ax)
    lines = ax.plot(values[x].values, values.transpose(x, ...).values, **options)
    if others:
        names = [literal(value) for value in values[others[0]].values.tolist()]
        for line, name in zip(lines, names, strict=True):
            line.set_label(name)
        ax.legend(lines, names, title=caption(values[others[0]]), fontsize="small")
    ax.set(xlabel=caption(values[x]), ylabel=caption(values))
    if log and np.any(values.values > 0) and not np.any(values.values < 0):
        ax.set_yscale("log")
    return ax
