"""Eigenvalues against the stability boundary, and the stable gains over a map."""

import itertools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Circle

from cgd_jax.plots.style import axes_or_new, literal

if TYPE_CHECKING:  # Drawing a stored result should not load JAX.
    from cgd_jax.stability.design import GainDesign
    from cgd_jax.stability.verdicts import Stability

_STABLE_SIDE = "0.92"


def eigenvalues(results: Mapping[str, "Stability"], ax: Axes | None = None) -> Axes:
    """Draw each result's eigenvalues in the complex plane, with the stable side shaded.

    Args:
        results: Results of `step_stability`, or of `flow_stability`, by their names in the legend.
        ax: Where to draw. Defaults to a new figure.

    Example:
        >>> import optax, cgd_jax
        >>> result = cgd_jax.step_stability(optax.sgd(0.1, momentum=0.9), lambda x: x**2, 0.0)
        >>> cgd_jax.plots.eigenvalues({"heavy ball": result}).get_xlabel()
        'real part'
    """
    if not isinstance(results, Mapping) or len({result.discrete for result in results.values()}) != 1:
        raise ValueError('Pass results by name, as {"name": result}, and either all of steps or all of flows.')
    ax = axes_or_new(ax)
    lines = []
    # Systems often share an eigenvalue, so the markers are hollow and differ in shape.
    for (name, result), marker in zip(results.items(), itertools.cycle("osD^v"), strict=False):
        values = result.eigenvalues
        lines += ax.plot(values.real, values.imag, marker, fillstyle="none", ms=8, mew=1.5, label=literal(name))
    if next(iter(results.values())).discrete:
        ax.add_patch(Circle((0, 0), 1, facecolor=_STABLE_SIDE, edgecolor="0.4", zorder=0))
        ax.set_aspect("equal", adjustable="datalim")
    else:
        reach = 1.15 * max(np.nan_to_num(result.spectral_radius) for result in results.values()) or 1.0
        ax.axvspan(-reach, 0, color=_STABLE_SIDE, zorder=0)
        ax.axvline(0, color="0.4", lw=1, zorder=1)
        ax.set(xlim=(-reach, reach), ylim=(-reach, reach))
    ax.set(xlabel="real part", ylabel="imaginary part")
    ax.legend(lines, [line.get_label() for line in lines], fontsize="small")
    return ax


def stable_gains(designs: Sequence["GainDesign"], ax: Axes | None = None) -> Axes:
    """Draw the interval of stabilising scalar gains, and the fastest one, against the learning rate.

    Args:
        designs: Results of `design_gains` at several rates.
        ax: Where to draw. On a `label_map` over rate × gain, with more than 8 of each, it keeps the limits.
    """
    ax = axes_or_new(ax)
    if ax.has_data():
        ax.set(xlim=ax.get_xlim(), ylim=ax.get_ylim())
    else:
        ax.set(xlabel="learning rate η", ylabel="gain k₂")
    rows = [(design.learning_rate, *design.interval, design.k2) for design in designs if design.interval]
    rates, low, high, fastest = np.array(sorted(rows)).reshape(-1, 4).T
    ax.plot(np.r_[rates, np.nan, rates], np.r_[low, np.nan, high], color="black", label="predicted boundary")
    ax.plot(rates, fastest, "--", color="black", lw=1, label="fastest gain")
    return ax
