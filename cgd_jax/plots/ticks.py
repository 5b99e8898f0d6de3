"""Ticks for logarithmic axes, which stay readable however far a figure is zoomed in."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axis import Axis
from matplotlib.ticker import AutoLocator, Formatter, LogFormatterSciNotation, LogLocator, NullFormatter

# By the least ratio of an axis's limits at which they give two ticks.
_MULTIPLES = {100: (1.0,), 10: (1.0, 3.0), 5: (1.0, 2.0, 5.0)}


def unevenness(values: np.ndarray) -> float:
    """The widest gap between increasing `values`, over the narrowest."""
    gaps = np.diff(values)
    return float(gaps.max() / gaps.min())


def is_geometric(values: np.ndarray) -> bool:
    """Are these positive numbers that a logarithmic scale spaces more evenly than a linear one?"""
    if values.dtype.kind not in "iuf" or not np.isfinite(values).all():
        return False
    values = np.unique(values).astype(float)
    return len(values) > 2 and values[0] > 0 and unevenness(np.log(values)) < unevenness(values)


def set_log_scale(axis: Axis) -> None:
    """Make `axis` logarithmic, with readable ticks."""
    axis.axes.set(**{f"{axis.axis_name}scale": "log"})  # pyrefly: ignore
    use_readable_log_ticks(axis)


def use_readable_log_ticks(axis: Axis) -> None:
    """Matplotlib labels a narrow logarithmic axis by its minor ticks, as "4×10⁰", and they overprint."""
    axis.set_major_locator(_Locator())
    axis.set_major_formatter(_Formatter())
    axis.set_minor_formatter(NullFormatter())


class _Locator(LogLocator):
    """Powers of ten, with multiples of them as the range narrows, and evenly spaced round numbers at last."""

    axis: Any

    def tick_values(self, vmin: float, vmax: float) -> Sequence[float]:
        low, high = sorted((vmin, vmax))
        for ratio, multiples in _MULTIPLES.items():
            if high >= ratio * low:
                self.set_params(subs=multiples)
                return super().tick_values(low, high)
        # Matplotlib allows a label the width of about four digits, and a deep zoom needs more.
        even = AutoLocator()
        digits = max(map(len, _texts(even.tick_values(low, high)))) if self.axis.axis_name == "x" else 0
        room = self.axis.get_tick_space() * 4 / max(digits, 4) * math.sqrt(low / high)
        even.set_params(nbins=int(np.clip(room, 2, 8)))
        return [tick for tick in even.tick_values(low, high) if tick > 0]


class _Formatter(Formatter):
    """Plain numbers, unless they span decades and would be long."""

    axis: Any

    def __call__(self, x: float, pos: int | None = None) -> str:
        return f"{x:.6g}"

    def format_ticks(self, values: Sequence[float]) -> list[str]:
        low, high = sorted(self.axis.get_view_interval())
        if high < 100 * low or (low > 5e-4 and high < 2e4):
            return _texts(values)
        powers = LogFormatterSciNotation()
        powers.set_axis(self.axis)
        return powers.format_ticks(list(values))


def _texts(values: Sequence[float]) -> list[str]:
    """Round numbers, without the last digits that arithmetic has spoiled."""
    return [f"{value:.12g}".replace("e-0", "e-") for value in values]
