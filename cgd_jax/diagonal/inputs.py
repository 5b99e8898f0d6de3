"""Checks on what users pass to the diagonal network."""

import math
from typing import Any

import jax
import numpy as np

from cgd_jax._core.jax_internals import is_traced
from cgd_jax.sweeps.resources import check_fits


def checked_data(X: Any, y: Any) -> tuple[Any, Any]:
    """`X` as a matrix with one sample a row, and `y` as a vector. A 1-D `X` is one sample."""
    X, y = finite("X", X), finite("y", y)
    if X.ndim not in (1, 2) or X.size == 0:
        raise ValueError(f"X must have shape (samples, features) with at least one of each, got {X.shape}.")
    rows = X.reshape(-1, X.shape[-1])
    if y.ndim > 1 or y.size != len(rows):
        raise ValueError(f"y must have shape ({len(rows)},) to match X of shape {X.shape}, got {y.shape}.")
    return rows, y.reshape(-1)


def checked_scales(scales: Any) -> tuple[float, float]:
    """The two factors of the start w± = scale±·α."""
    scales = positive("scales", scales)
    if scales.shape != (2,):
        raise ValueError(f"scales must be two numbers, one for w₊ and one for w₋, got shape {scales.shape}.")
    return float(scales[0]), float(scales[1])


def finite(name: str, value: Any) -> Any:
    """`value` as a float64 array. Inside `jit` or a sweep there are no values to check, and it is left alone."""
    if is_traced(value):
        return jax.numpy.asarray(value)
    array = np.asarray(value)
    if not (jax.dtypes.issubdtype(array.dtype, np.floating) or array.dtype.kind in "iub"):
        raise TypeError(f"{name} must hold real numbers, got {array.dtype if array.ndim else repr(value)}.")
    array = array.astype(np.float64)
    if not np.isfinite(array).all():
        raise ValueError(f"{name} must be finite, but holds {array[~np.isfinite(array)][0]}.")
    return array


def positive(name: str, value: Any) -> Any:
    """As `finite`, and above zero."""
    array = finite(name, value)
    if isinstance(array, np.ndarray) and (array <= 0).any():
        raise ValueError(f"{name} must be positive, but holds {array.min()}.")
    return array


def one_number(name: str, value: Any) -> Any:
    """A positive scalar."""
    array = positive(name, value)
    if array.ndim:
        raise ValueError(f"{name} must be one number here, got shape {array.shape}. For a grid, use analyze or sweep.")
    return array


def grid_axes(values: dict[str, np.ndarray], features: int) -> list[np.ndarray]:
    """Each value, shaped so that together they broadcast to the grid of those that are 1-D."""
    for name, value in values.items():
        if value.ndim > 1 or value.size == 0:
            raise ValueError(f"{name} must be a number or a 1-D array that is not empty, got shape {value.shape}.")
    check_fits(math.prod(value.size for value in values.values()), 8 * (30 + 10 * features))
    grid = iter(np.ix_(*(value for value in values.values() if value.ndim)))
    return [next(grid) if value.ndim else value for value in values.values()]
