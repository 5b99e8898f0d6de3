"""The cells of a map, on axes that suit their coordinates: linear, logarithmic or listed."""

from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.collections import QuadMesh
from matplotlib.scale import FuncScale

from cgd_jax.plots.style import caption, check_variable, literal
from cgd_jax.plots.ticks import is_geometric, set_log_scale, unevenness

# Up to this many values, each gets a cell of equal width and a tick of its own.
MOST_LISTED = 8
# More cells than this along an axis cannot be seen in a figure, and drawing them takes minutes.
MOST_DRAWN = 1024


def drawable(array: xr.DataArray) -> xr.DataArray:
    """`array` over one or two dimensions, with numeric axes sorted and long ones thinned."""
    check_variable(array)
    if array.ndim > 2:
        array = array.squeeze() if array.size > 1 else array.squeeze(array.dims[1:])
    if array.ndim not in (1, 2) or array.size == 0:
        raise ValueError(f"A map needs one or two axes, but {array.name!r} has {dict(array.sizes)}. Choose with .sel.")
    for dim, size in dict(array.sizes).items():
        values = array[dim].values
        order = np.argsort(values, kind="stable") if values.dtype.kind in "iuf" else np.arange(size)
        array = array.isel({dim: order[:: -(-size // MOST_DRAWN)]})
    return array


def draw_cells(ax: Axes, cells: xr.DataArray, **options: Any) -> QuadMesh:
    """Colour the `drawable` cells by `pcolormesh`, and lay out the axes."""
    across = _lay_out(ax, ax.xaxis, cells[cells.dims[0]])
    if cells.ndim == 2:
        up = _lay_out(ax, ax.yaxis, cells[cells.dims[1]])
    else:
        up = np.array([0.0, 1.0])
        ax.set_yticks([])
    return ax.pcolormesh(across, up, np.atleast_2d(cells.values.T), rasterized=True, **options)


def _lay_out(ax: Axes, axis: Axis, coordinate: xr.DataArray) -> np.ndarray:
    """Give an axis its label, scale and ticks, and return the edges of its cells."""
    axis.set_label_text(caption(coordinate))
    values = coordinate.values
    if values.dtype.kind not in "iuf" or len(values) <= MOST_LISTED or not _spreads(values):
        positions, edges = _equal_cells(axis, values)
        shown = np.arange(len(values))[:: -(-len(values) // (2 * MOST_LISTED))]
        texts = [literal(value) for value in values[shown].tolist()]
        crowded = axis is ax.xaxis and len(texts) * max(map(len, texts)) > 40
        align = "right" if crowded or axis is ax.yaxis else "center"
        axis.set_ticks(positions[shown], texts, rotation=45 if crowded else 0, ha=align)
        return edges
    values = values.astype(float)
    if is_geometric(values):
        set_log_scale(axis)
        return np.exp(_edges(np.log(values)))
    return _edges(values)


def _equal_cells(axis: Axis, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The centres and edges of cells of equal width. Numbers keep their coordinates, so that a line can be overlaid."""
    places = np.arange(len(values), dtype=float)
    if values.dtype.kind not in "iuf" or not _increases(values := values.astype(float)):
        return places, np.append(places, len(values)) - 0.5
    if len(values) == 1:
        return values, values + np.array([-0.5, 0.5]) * (abs(values[0]) or 1)
    functions = _piecewise_linear(values, places), _piecewise_linear(places, values)
    axis.axes.set(**{f"{axis.axis_name}scale": FuncScale(axis, functions)})  # pyrefly: ignore
    return values, _edges(values)


def _piecewise_linear(xs: np.ndarray, ys: np.ndarray) -> Callable[[Any], np.ndarray]:
    """Through these points, and on beyond the outer ones. SciPy's takes a fifth of a second to import."""

    def function(x: Any) -> np.ndarray:
        piece = np.clip(np.searchsorted(xs, x) - 1, 0, len(xs) - 2)
        return ys[piece] + (x - xs[piece]) * (np.diff(ys) / np.diff(xs))[piece]

    return function


def _increases(values: np.ndarray) -> bool:
    return bool(np.isfinite(values).all() and (np.diff(values) > 0).all())


def _spreads(values: np.ndarray) -> bool:
    """Would every cell be visible on a linear or a logarithmic scale? Not for 0, 1e-6, 1e-5, ..., 1."""
    values = values.astype(float)
    if not _increases(values):
        return False
    return unevenness(values) < 20 or (values[0] > 0 and unevenness(np.log(values)) < 20)


def _edges(centers: np.ndarray) -> np.ndarray:
    middles = (centers[1:] + centers[:-1]) / 2
    return np.concatenate([[2 * centers[0] - middles[0]], middles, [2 * centers[-1] - middles[-1]]])
