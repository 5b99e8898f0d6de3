"""Plots of regimes: predicted boundaries, measurements beside predictions, and bifurcations."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.patheffects import withStroke

from cgd_jax.plots.lines import curves
from cgd_jax.plots.style import axes_or_new, caption, literal
from cgd_jax.plots.ticks import is_geometric, set_log_scale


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


def bifurcation(values: xr.DataArray, ax: Axes | None = None, *, burn_in: float | None = None, **options: Any) -> Axes:
    """Draw a dot for each of a quantity's late values: one at rest, p on a cycle of period p, and a band in chaos.

    Args:
        values: A `History` from a sweep over one axis, which runs across.
        ax: Where to draw. Defaults to a new figure.
        burn_in: The share of the steps that is left out. By default it is the first half of a history that begins
            at step 0, and nothing of one that has been cut already.
        **options: Passed to `plot`, such as `alpha`, `markersize` and `color`.

    Example:
        >>> import numpy as np, optax, cgd_jax
        >>> make_run = lambda eta: cgd_jax.Run(lambda w: (w**2 - 1) ** 2 / 4, 0.5, optax.sgd(eta))
        >>> observe = {"w": cgd_jax.History(lambda run: run.params)}
        >>> result = cgd_jax.sweep(make_run, {"eta": np.linspace(0.5, 2, 100)}, steps=400, observe=observe)
        >>> cgd_jax.plots.bifurcation(result.w).get_xlabel()
        'eta'
    """
    across, steps = _axis_and_steps(values)
    if burn_in is None:
        burn_in = 0.5 if steps[0] == 0 else 0.0
    if not 0 <= burn_in < 1:
        raise ValueError(f"burn_in is a share of the steps, at least 0 and below 1, got {burn_in}.")
    late = values.transpose(across.name, steps.name).values[:, int(burn_in * len(steps)) :]
    # A run that is diverging would set the scale for all the others.
    late = np.where(np.isfinite(late).all(axis=1, keepdims=True), late, np.nan)
    ax, size = axes_or_new(ax), float(np.clip(300 / len(across), 0.8, 5))
    dots = across.values.repeat(late.shape[1]), late.ravel()
    # The dots of a cycle coincide and stay black, while a chaotic band shows its density.
    style: Any = {
        "color": "black",
        "markersize": size,
        "alpha": min(1, 60 / late.shape[1] + 0.02),
        "markeredgewidth": 0,
    }
    ax.plot(*dots, ".", rasterized=True, **{**style, **options})
    if is_geometric(across.values):
        set_log_scale(ax.xaxis)
    ax.set(xlabel=caption(across), ylabel=caption(values))
    return ax


def _axis_and_steps(values: xr.DataArray) -> tuple[xr.DataArray, xr.DataArray]:
    if not isinstance(values, xr.DataArray):
        raise TypeError(f"Pass one History of a result, such as result.w, not a {type(values).__name__}.")
    times = [dim for dim in values.dims if dim in ("step", f"{values.name}_step")]
    if values.ndim != 2 or len(times) != 1:
        raise ValueError(
            f"A bifurcation diagram needs one axis and `step`, but {values.name!r} has {values.dims}. "
            "Record it with History, and choose among the other axes with .sel."
        )
    return values[next(dim for dim in values.dims if dim != times[0])], values[times[0]]
