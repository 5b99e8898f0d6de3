"""The axes of a sweep, checked and sorted into those that are vmapped and those that are looped over."""

import dataclasses
import numbers
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from cgd_jax.sweeps.resources import check_fits

_USE_FLOAT64 = "Run the sweep under jax.enable_x64(True), or with --float64."


@dataclasses.dataclass(frozen=True)
class Static:
    """An axis whose values reach `make_run` as they are, one after another: widths, schedules, optimisers.

    Args:
        values: The values, or a mapping from the labels that the result should show to the values.

    Example:
        >>> import jax.numpy as jnp, optax, cgd_jax
        >>> def make_run(width, optimizer):
        ...     return cgd_jax.Run(lambda x: x @ x, jnp.ones(width), optimizer(0.1))
        >>> grid = {"width": cgd_jax.Static([2, 3]), "optimizer": cgd_jax.Static({"gd": optax.sgd})}
        >>> cgd_jax.sweep(make_run, grid, steps=0).loss.sel(optimizer="gd").values.tolist()
        [2.0, 3.0]
    """

    values: Iterable[Any] | Mapping[Any, Any]


class Axis(NamedTuple):
    labels: np.ndarray  # the coordinate in the result
    static_values: list[Any] | None  # None if the labels themselves are vmapped


def read_axes(grid: Mapping[str, Any]) -> dict[str, Axis]:
    """The axes of `grid`, or an error that names the axis at fault."""
    if not isinstance(grid, Mapping) or not grid or not all(isinstance(name, str) for name in grid):
        raise ValueError(f'grid must map at least one name to its values, as in {{"eta": [0.1, 0.2]}}, got {grid!r}.')
    return {name: read_axis(name, values) for name, values in grid.items()}


def traced_values(labels: np.ndarray) -> np.ndarray:
    """A numeric axis in JAX's default float or integer type. Unsigned seeds stay unsigned."""
    widest = {"f": float, "i": int, "u": np.uint64}[labels.dtype.kind]
    with np.errstate(over="ignore"):
        return labels.astype(jax.dtypes.canonicalize_dtype(widest))


def check_distinct(name: str, values: np.ndarray, dtype: np.dtype, remedy: str) -> None:
    """Refuse an axis in which two different values are the same in `dtype`."""
    if values.dtype.kind != "f" or dtype.itemsize >= values.dtype.itemsize:
        return
    ordered = np.unique(values)
    held = ordered.astype(dtype)
    if len(same := np.flatnonzero(held[1:] == held[:-1])):
        first, second = ordered[same[0] : same[0] + 2]
        raise ValueError(f"Axis {name!r} holds {first} and {second}, which are the same number in {dtype}. {remedy}")


def read_axis(name: str, axis: Any) -> Axis:
    values = axis.values if isinstance(axis, Static) else axis
    if isinstance(values, str) or not isinstance(values, Iterable) or getattr(values, "ndim", 1) != 1:
        raise ValueError(f"Axis {name!r} must be a list or a 1-D array of values, got {values!r}.")
    if isinstance(values, range):
        check_fits(len(values), 8)
    if hasattr(values, "dtype") and np.asarray(values).dtype.kind in "iuf" and not isinstance(axis, Static):
        return Axis(_numeric(name, np.asarray(values)), None)
    items = np.asarray(values).tolist() if hasattr(values, "dtype") else list(values)
    if isinstance(axis, Static) or any(isinstance(item, str | bool | np.bool_) for item in items):
        _check_present(name, items)
        return Axis(_labels(items), list(values.values()) if isinstance(values, Mapping) else items)
    if not all(isinstance(item, numbers.Real) or getattr(item, "shape", None) == () for item in items):
        raise ValueError(f"Axis {name!r} holds values that are not real numbers. Wrap it in cgd_jax.Static.")
    return Axis(_numeric(name, np.asarray(items)), None)


def _check_present(name: str, values: Any) -> None:
    if len(values) == 0:
        raise ValueError(f"Axis {name!r} is empty.")
    if isinstance(values, list) and any(isinstance(value, float) and np.isnan(value) for value in values):
        raise ValueError(f"Axis {name!r} holds NaN.")


def _numeric(name: str, values: np.ndarray) -> np.ndarray:
    _check_present(name, values)
    if values.dtype.kind not in "iuf":
        raise ValueError(f"Axis {name!r} must hold real numbers, got dtype {values.dtype}.")
    if not np.isfinite(values).all():
        raise ValueError(f"Axis {name!r} must be finite, but it holds NaN or infinity.")
    held = traced_values(values)
    if values.dtype.kind == "f":
        lost = np.isinf(held) | ((values != 0) & (np.abs(held) < np.finfo(held.dtype).tiny))
    else:
        lost = held != values
    if lost.any():
        raise ValueError(f"Axis {name!r} holds {values[lost][0]}, which {held.dtype} cannot represent. {_USE_FLOAT64}")
    check_distinct(name, values, held.dtype, _USE_FLOAT64)
    return values


def _labels(items: list[Any]) -> np.ndarray:
    if all(isinstance(item, numbers.Real | np.bool_) for item in items):
        return np.asarray(items)
    names = [str(getattr(item, "__name__", item)) for item in items]
    # Schedules and lambdas all have one name, so their positions tell them apart.
    return np.array(names if len(set(names)) == len(names) else [f"{i}: {name}" for i, name in enumerate(names)])
