"""The one look of every figure, and the colour of every label."""

from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from cgd_jax.sweeps.storage import PathLike, atomic_write

# Paul Tol's "bright" scheme for lines and "muted" scheme for labels, both made for colour-blind readers.
LINE_COLORS = ("#4477AA", "#EE6677", "#228833", "#CCBB44", "#66CCEE", "#AA3377", "#000000")

# Outcomes and regimes never share a map, so a colour can serve one of each.
LABEL_COLORS = {
    "converged": "#88CCEE",
    "stalled": "#117733",
    "periodic": "#DDCC77",
    "diverged": "#882255",
    "undecided": "#DDDDDD",
    "gf": "#88CCEE",
    "oscillating": "#44AA99",
    "eos_transient": "#117733",
    "eos_sustained": "#332288",
    "unstable_interpolator": "#999933",
    "chaotic": "#CC6677",
    "least_squares": "#AA4499",
}


def subplots(rows: int = 1, columns: int = 1, *, size: Sequence[float] = (4.0, 3.2), **options: Any) -> tuple[Any, Any]:
    """`plt.subplots` in the package's style, with `size` in inches for each panel. It changes no global setting."""
    options = {"figsize": (size[0] * columns, size[1] * rows), "layout": "constrained", **options}
    figure, axes = plt.subplots(rows, columns, **options)
    # Not `rc_context`, which on exit would undo a notebook's switch to showing figures inline.
    for ax in figure.axes:
        ax.set_prop_cycle(color=LINE_COLORS)
        ax.spines[["top", "right"]].set_visible(False)
    return figure, axes


def axes_or_new(ax: Axes | None) -> Axes:
    """`ax`, or the axes of a new figure if it is None."""
    return subplots(size=(6.0, 4.0))[1] if ax is None else ax


def save_figure(figure: Figure, path: PathLike, *, overwrite: bool = False) -> None:
    """Write a figure atomically, in the format that the path's suffix names."""
    with atomic_write(path, overwrite) as temporary:
        figure.savefig(temporary, dpi=130, format=temporary.suffix[1:] or "png")


def check_variable(array: Any) -> None:
    if not isinstance(array, xr.DataArray):
        raise TypeError(f"Pass one variable of a result, such as result.loss, not a {type(array).__name__}.")


def caption(array: xr.DataArray) -> str:
    """What to call a variable or an axis: its `long_name` attribute, or else its name."""
    return literal(array.attrs.get("long_name", array.name or ""))


def literal(value: Any) -> str:
    """A value as text that matplotlib draws as it is, not as mathematics between dollar signs."""
    return f"{value:.6g}" if isinstance(value, float) else str(value).replace("$", r"\$")
