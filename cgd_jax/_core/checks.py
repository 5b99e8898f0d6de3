"""Errors for bad arguments, and the warning that explains a NaN."""

import inspect
import traceback
import warnings
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np

from cgd_jax._core import PyTree
from cgd_jax._core.jax_internals import is_traced

_MOST = 2**31 - 1  # Counters are int32.
_OWN_FOLDER = Path(__file__).parents[1]


class InconclusiveWarning(RuntimeWarning):
    """The method could not answer, so the result is NaN or incomplete. The message gives the reason.

    To stop at one, call `warnings.simplefilter("error", cgd_jax.InconclusiveWarning)`.
    """


def warn_inconclusive(reason: str) -> None:
    """Say why the method could not answer."""
    warn_at_caller(InconclusiveWarning(reason))


def warn_at_caller(warning: Warning) -> None:
    """Warn at the user's line, however deep in the package this is called."""
    files = [Path(frame.f_code.co_filename) for frame, _ in traceback.walk_stack(inspect.currentframe())]
    # A decorator of the standard library can stand between the user and the package.
    is_ours = [file.is_relative_to(_OWN_FOLDER) or file.stem in ("contextlib", "functools") for file in files]
    warnings.warn(warning, stacklevel=1 + is_ours.index(False))


def as_count(name: str, value: float, least: int = 1) -> int:
    """`value` as an int. A whole float, such as 1e4, will do."""
    if is_traced(value):
        raise TypeError(f"{name} must be known before tracing. In a sweep, wrap its axis in cgd_jax.Static.")
    if np.ndim(value) != 0 or not (type(value) is int or np.asarray(value).dtype.kind in "iuf"):
        raise TypeError(f"{name} must be a whole number, got {value!r}.")
    if not float(value).is_integer():
        raise ValueError(f"{name} must be a whole number, got {value}.")
    if not least <= int(value) <= _MOST:
        limit = f"at least {least}" if value < least else f"at most {_MOST:,}"
        raise ValueError(f"{name} must be {limit}, got {value}.")
    return int(value)


def check_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    """Refuse a value that is not among the choices."""
    if value not in choices:
        raise ValueError(f"{name} must be one of {choices}, got {value!r}.")


def check_finite(name: str, tree: PyTree) -> None:
    """Refuse anything but finite real numbers. Traced values and schedules cannot be seen yet."""
    for leaf in jax.tree.leaves(tree, is_leaf=lambda node: node is None and node is tree):
        if is_traced(leaf) or callable(leaf):
            continue
        if np.asarray(leaf).dtype.kind in "OSUc":
            raise TypeError(f"{name} must be made of real numbers, got {leaf!r}.")
        if not np.isfinite(leaf).all():
            raise ValueError(f"{name} must be finite, got {leaf}.")


def check_like(name: str, tree: PyTree, like: PyTree, of: str = "the parameters", *, leading_axes: int = 0) -> None:
    """Refuse a pytree that, but for its leading axes, has other leaves or shapes than `like`."""
    if difference := shape_difference(tree, like, leading_axes):
        raise ValueError(f"{name} must be a pytree like {of}. {difference}")


def shape_difference(tree: PyTree, like: PyTree, leading_axes: int = 0) -> str:
    """Where the two trees differ in structure or in a leaf's shape. Empty if they do not."""
    leading = next((jnp.shape(leaf)[:leading_axes] for leaf in jax.tree.leaves(tree)), ())
    found = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(np.shape(leaf), float), tree)
    wanted = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leading + np.shape(leaf), float), like)
    try:
        chex.assert_trees_all_equal_shapes(found, wanted)
    except AssertionError as error:
        return str(error)
    return ""
