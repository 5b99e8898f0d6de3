"""Arrays with one row for each cell of a block, kept in NumPy or on a device.

Between steps a block is reviewed, judged and thinned out. Compiling that work takes longer than most sweeps
run, so it is done in NumPy. Only a large block on an accelerator stays there, to save the transfers. Its
arrays keep the block's full length, since each shape would be compiled, and the first `count` rows are real.
"""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cgd_jax._core import trees
from cgd_jax.run import PyTree

Array = Any  # of NumPy or of JAX

# NumPy is slow along a short last axis, so an array with fewer columns is stored column by column.
_FEW_COLUMNS = 8


class Rows(NamedTuple):
    """Some rows of a block. On a device, `index` is padded with rows past its end."""

    index: Array
    count: int  # pyrefly: ignore


def namespace(array: Array) -> Any:
    """NumPy or `jax.numpy`, whichever holds `array`."""
    return jnp if isinstance(array, jax.Array) else np


def blockwise(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` as it is for NumPy arrays, and compiled into one launch for JAX's. Its keywords are static."""
    parameters = inspect.signature(function).parameters.values()
    compiled = jax.jit(function, static_argnames=[each.name for each in parameters if each.kind is each.KEYWORD_ONLY])

    @functools.wraps(function)
    def dispatch(*args: PyTree, **static: Any) -> Any:
        on_device = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(args))
        return (compiled if on_device else function)(*args, **static)

    return dispatch


def select(mask: Array, count: int) -> Rows:
    """The rows, of the first `count`, where `mask` holds. This waits for the device."""
    if isinstance(mask, np.ndarray):
        index = np.flatnonzero(mask)
        return Rows(index, len(index))
    index, selected = _padded_index(mask, np.int32(count))
    return Rows(index, int(selected))


@jax.jit
def _padded_index(mask: jax.Array, count: jax.Array) -> tuple[jax.Array, jax.Array]:
    mask &= jnp.arange(len(mask)) < count
    return jnp.nonzero(mask, size=len(mask), fill_value=len(mask))[0], mask.sum()


@blockwise
def take(tree: PyTree, index: Array) -> PyTree:
    """Those rows of every leaf. Padding repeats the first, so that it meets no value of its own."""

    def rows(leaf: Array) -> Array:
        if not isinstance(leaf, np.ndarray):
            return leaf[jnp.where(index < len(leaf), index, index[0])]
        return leaf.T.take(index, -1).T if leaf.flags.fnc else leaf.take(index, 0)

    return jax.tree.map(rows, tree)


@blockwise
def put(tree: PyTree, index: Array, values: PyTree) -> PyTree:
    """`tree` with `values` in those rows. It may be written in place."""

    def write(leaf: Array, new: Array) -> Array:
        if not isinstance(leaf, np.ndarray):
            return leaf.at[index].set(new, mode="drop")
        leaf[index] = new
        return leaf

    return jax.tree.map(write, tree, values)


def writable(tree: PyTree) -> PyTree:
    """A tree that `put` may write to without changing `tree`."""
    return jax.tree.map(lambda leaf: leaf.copy("K") if isinstance(leaf, np.ndarray) else leaf, tree)


@blockwise
def as_rows(tree: PyTree) -> Array:
    """One row of all the entries of each cell, in float32 at least."""
    leaves = jax.tree.leaves(tree)
    dtype = np.float64 if any(leaf.dtype == np.float64 for leaf in leaves) else np.float32
    if not isinstance(leaves[0], np.ndarray):
        return trees.flatten(leaves, 1, dtype=dtype)
    cells, columns = len(leaves[0]), sum(math.prod(leaf.shape[1:]) for leaf in leaves)
    if len(leaves) == 1 and columns >= _FEW_COLUMNS:
        return leaves[0].reshape(cells, columns).astype(dtype, copy=False)
    out = np.empty((cells, columns), dtype, "F" if columns < _FEW_COLUMNS else "C")
    return trees.flatten(leaves, 1, out=out, casting="unsafe")


from_rows = blockwise(trees.unflatten)


def largest(flat: Array) -> Array:
    """Each row's largest magnitude."""
    return namespace(flat).maximum(flat.max(1), -flat.min(1))  # `abs` would write a copy.


def holds_in_every_column(test: Callable[..., Array], *flats: Array) -> Array:
    """`test(*flats).all(1)`. NumPy tries a few columns first, which rules out most rows at no cost."""
    stride = flats[0].shape[1] // _FEW_COLUMNS
    if stride < 2 or not isinstance(flats[0], np.ndarray):
        return test(*flats).all(1)
    holds = test(*(np.asfortranarray(flat[:, ::stride]) if flat.ndim > 1 else flat for flat in flats)).all(1)
    rows = np.flatnonzero(holds)
    return put(holds, rows, test(*take(flats, rows)).all(1))
