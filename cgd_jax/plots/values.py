"""Maps of a result's numbers over one or two of its axes."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, LogNorm, Normalize, TwoSlopeNorm
from matplotlib.patches import Patch

from cgd_jax.plots.cells import draw_cells, drawable
from cgd_jax.plots.style import LABEL_COLORS, axes_or_new, caption
from cgd_jax.plots.ticks import use_readable_log_ticks

# By the longest period of each class.
_CYCLES = {
    1: ("at rest", LABEL_COLORS["converged"]),
    2: ("period 2", "#4477AA"),
    4: ("period 3 or 4", "#44AA99"),
    8: ("period 5 to 8", "#117733"),
    np.inf: ("longer period", "#332288"),
}


def value_map(values: xr.DataArray, ax: Axes | None = None, *, log: bool = False, **options: Any) -> Axes:
    """Colour each cell by a number, with a colour bar. The axes are those of `label_map`.

    Values of both signs, such as Lyapunov exponents, are blue below zero and red above, unless `options` say otherwise.

    Args:
        values: One variable of a result. Cells that are not finite are grey.
        ax: Where to draw. Defaults to a new figure.
        log: Use a logarithmic colour scale. Zero takes its lowest colour, and a negative value is an error.
        **options: Passed to `pcolormesh`: `vmin`, `vmax`, `cmap`.
    """
    cells = drawable(values).astype(float)
    cells = cells.where(np.isfinite(cells))
    if log and (cells < 0).any():
        raise ValueError(f"{values.name!r} has negative values, which a logarithmic scale cannot show.")
    log = log and bool((cells > 0).any())
    signed = bool(cells.min() < 0 < cells.max()) and not {"vmin", "vmax", "cmap"} & options.keys()
    limits = options.pop("vmin", None), options.pop("vmax", None)
    if log:
        cells = cells.clip(min=cells.where(cells > 0).min())
    norm = TwoSlopeNorm(0) if signed else (LogNorm if log else Normalize)(*limits)
    colors = colormaps["RdBu_r" if signed else "viridis"]
    options.setdefault("cmap", colors.with_extremes(bad="0.5" if signed else LABEL_COLORS["undecided"]))
    ax = axes_or_new(ax)
    mesh = draw_cells(ax, cells, norm=norm, **options)
    is_grey = bool(cells.isnull().any()) and mesh.cmap.get_bad()[3] > 0
    bar = ax.figure.colorbar(mesh, ax=ax, label=caption(values) + " (grey: not finite)" * int(is_grey))
    if log:
        use_readable_log_ticks(bar.ax.yaxis)
    return ax


def chaos_map(exponent: xr.DataArray, period: xr.DataArray, ax: Axes | None = None) -> Axes:
    """Colour each cell by its period, or by its Lyapunov exponent if it has none: the redder, the more chaotic.

    Args:
        exponent: The output of `Lyapunov()`. A cell where it is NaN has diverged, and is black.
        period: The output of `Period()` in the same sweep.
        ax: Where to draw. Defaults to a new figure.

    Example:
        >>> import optax, cgd_jax
        >>> make_run = lambda a: cgd_jax.Run(lambda w: (w**2 - a) ** 2 / 4, 0.5, optax.sgd(1.0))
        >>> observe = {"exponent": cgd_jax.Lyapunov(), "period": cgd_jax.Period()}
        >>> result = cgd_jax.sweep(make_run, {"a": [0.25, 1.1, 1.5]}, steps=2000, observe=observe)
        >>> ax = cgd_jax.plots.chaos_map(result.exponent, result.period)
        >>> [text.get_text() for text in ax.get_legend().get_texts()]
        ['at rest', 'period 2']
    """
    exponent, period = drawable(exponent).astype(float), drawable(period)
    exponent, period = xr.align(exponent, period.transpose(*exponent.dims), join="exact")
    classes = [*_CYCLES.values(), ("diverged", "black")]
    index = period.copy(data=np.searchsorted(list(_CYCLES), period.fillna(1)).astype(float)).where(period.notnull())
    index = index.where(exponent.notnull() | period.notnull(), len(_CYCLES))
    growth = exponent.where(index.isnull()).clip(min=0)
    ax = axes_or_new(ax)
    mesh = draw_cells(ax, growth, cmap="YlOrRd", norm=Normalize(0, float(growth.fillna(0).max()) or 1))
    ax.figure.colorbar(mesh, ax=ax, label="no period: Lyapunov exponent")
    draw_cells(
        ax, index, cmap=ListedColormap([color for _, color in classes]), norm=Normalize(-0.5, len(_CYCLES) + 0.5)
    )
    patches = [
        Patch(color=color, label=name) for number, (name, color) in enumerate(classes) if (index == number).any()
    ]
    ax.legend(handles=patches, loc="lower left", bbox_to_anchor=(0, 1), ncols=2, frameon=False, fontsize="small")
    return ax
