"""Maps of a result's labels over one or two of its axes."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, ListedColormap, Normalize
from matplotlib.patches import Patch

from cgd_jax.plots.cells import draw_cells, drawable
from cgd_jax.plots.style import LABEL_COLORS, LINE_COLORS, axes_or_new, literal
from cgd_jax.sweeps.labels import count_labels, label_meanings

_LEAST_SHARE = 1e-6  # of the first loss. Any smaller share has the darkest shade
_SHADES = LinearSegmentedColormap.from_list("undecided", [LABEL_COLORS["undecided"], "#1A1A1A"])


def label_map(labels: xr.DataArray | xr.Dataset, ax: Axes | None = None, *, legend: bool = True) -> Axes:
    """Colour each cell by its `outcome` or `regime`. A label has the same colour in every figure.

    Given a sweep's whole result, it shades the undecided cells by how far their loss fell: the darker, the further.
    With its own legend, the largest fall is black. Without, a millionfold fall is, so that panels can be compared.

    The first dimension runs across, and the second, if any, up. An axis is drawn linear, logarithmic or
    as a list, to suit its values. One of more than 1,024 values is thinned evenly.

    Args:
        labels: A result, or its `outcome` or `regime`. Reduce it to two dimensions with `.sel`.
        ax: Where to draw. Defaults to a new figure.
        legend: List the labels that occur, to the right. For one legend on many maps, see `label_legend`.

    Example:
        >>> import optax, cgd_jax
        >>> make_run = lambda eta: cgd_jax.Run(lambda x: x**2, 1.0, optax.sgd(eta))
        >>> result = cgd_jax.sweep(make_run, {"eta": [0.25, 1.0, 1.5]}, steps=200)
        >>> ax = cgd_jax.plots.label_map(result)
        >>> [text.get_text() for text in ax.get_legend().get_texts()]
        ['converged', 'periodic', 'diverged']
    """
    given, labels = labels, _labels_of(labels)
    meanings, cells = label_meanings(labels), drawable(labels)
    index = np.full(cells.shape, np.nan, np.float32)
    for position, value in enumerate(meanings):
        index[cells.values == value] = position
    colors, least = list(_colors(labels).values()), _LEAST_SHARE
    if (share := _share_of_loss_left(given)) is not None:
        least = min(float(share.min()), 0.9) if legend else least
        shade = np.round(_darkness(drawable(share).values, least) * (_SHADES.N - 1))
        index = np.where(np.isnan(shade), index, len(colors) + shade)
        colors += list(_SHADES(np.arange(_SHADES.N)))
    ax = axes_or_new(ax)
    draw_cells(ax, cells.copy(data=index), cmap=ListedColormap(colors), norm=Normalize(-0.5, len(colors) - 0.5))
    if legend:
        ax.legend(handles=_patches([given], least), loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    return ax


def label_legend(labels: Iterable[xr.DataArray | xr.Dataset], ax: Axes) -> Axes:
    """Add one legend, to the right of the figure that holds `ax`, for every label that occurs in any of `labels`."""
    ax.figure.legend(handles=_patches(labels, _LEAST_SHARE), loc="outside right center", frameon=False)
    return ax


def _colors(labels: xr.DataArray) -> dict[str, str]:
    names = label_meanings(labels).values()
    return {name: LABEL_COLORS.get(name, LINE_COLORS[i % len(LINE_COLORS)]) for i, name in enumerate(names)}


def _patches(maps: Iterable[xr.DataArray | xr.Dataset], least: float) -> list[Patch]:
    colors, present, is_shaded = {}, set(), False
    for result in maps:
        colors.update(_colors(_labels_of(result)))
        present.update(count_labels(_labels_of(result)))
        is_shaded |= _share_of_loss_left(result) is not None
    if is_shaded:
        present.remove("undecided")
    patches = [Patch(color=color, label=literal(name)) for name, color in colors.items() if name in present]
    falls = {
        1.0: "did not fall",
        least**0.25: f"fell {least**-0.25:.3g}×",
        least: f"fell {float(f'{1 / least:.3g}'):,g}×",
    }
    falls |= {_LEAST_SHARE: "fell 10⁶× or more"} if least == _LEAST_SHARE else {}
    shades = [
        Patch(color=_SHADES(_darkness(share, least)), label=f"undecided: loss {text}") for share, text in falls.items()
    ]
    return patches + shades * is_shaded


def _labels_of(result: xr.DataArray | xr.Dataset) -> xr.DataArray:
    if not isinstance(result, xr.Dataset):
        return result
    if not (names := [name for name in ("regime", "outcome") if name in result]):
        raise ValueError(f"This result has no `outcome` or `regime`, only {list(result.data_vars)}.")
    return result[names[0]]


def _share_of_loss_left(result: xr.DataArray | xr.Dataset) -> xr.DataArray | None:
    """The last loss over the first in undecided cells, or None if the result has no such cell or no first loss."""
    if not isinstance(result, xr.Dataset) or not {"outcome", "loss", "start_loss"} <= result.data_vars.keys():
        return None
    undecided = next((value for value, name in label_meanings(result.outcome).items() if name == "undecided"), None)
    loss, first = result.loss.astype(float), result.start_loss.astype(float)
    # A loss that can be negative has no natural zero, so only its fall is set against its size.
    share = (loss / first).where((loss >= 0) & (first > 0), np.exp(((loss - first) / abs(first)).clip(max=0)))
    share = share.fillna(1).clip(_LEAST_SHARE, 1).where(result.outcome == undecided)
    return share.transpose(*result.outcome.dims) if share.notnull().any() else None


def _darkness(share: Any, least: float) -> Any:
    """Logarithmic twice over, since on a network the loss may fall by a half, and on a toy by many decades."""
    return np.log1p(-np.log(share)) / np.log1p(-np.log(least))
