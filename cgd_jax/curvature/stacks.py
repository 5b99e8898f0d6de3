"""How the solvers hold vectors.

A packed vector is a pytree in one dtype, or one array if the leaves are small. A stack is several vectors in one
pytree, whose leaves have a leading axis that is never sharded.
"""

import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
import optax

from cgd_jax._core import PyTree, trees
from cgd_jax._core.jax_internals import computed_once
from cgd_jax._core.precision import working_dtype
from cgd_jax._core.trees import flatten, unflatten
from cgd_jax.curvature.products import Operator

# Every operation on a leaf is a kernel to compile and to launch. Up to this mean size, that costs more than a copy.
_FLAT_UP_TO = 2**15


def _is_flat(like: PyTree, flat_up_to: float = _FLAT_UP_TO) -> bool:
    """Is it packed as one array? With several devices it never is, since a tracer may not show its shards."""
    return optax.tree.size(like) <= flat_up_to * len(jax.tree.leaves(like)) and jax.device_count() == 1


def to_packed(tree: PyTree, flat_up_to: float = _FLAT_UP_TO) -> PyTree:
    """`tree` as the solvers hold it."""
    return flatten(tree) if _is_flat(tree, flat_up_to) else optax.tree.cast(tree, working_dtype(tree))


def from_packed(packed: PyTree, like: PyTree) -> PyTree:
    """The inverse of `to_packed`."""
    return unflatten(packed, like) if _was_flattened(packed, like) else optax.tree.cast_like(packed, like)


def on_packed(operator: Operator, like: PyTree) -> Operator:
    """The operator, from a packed vector to one that is packed in the same way."""

    def product(packed: PyTree) -> PyTree:
        image = optax.tree.cast_like(operator(from_packed(packed, like)), like)
        return to_packed(image, math.inf if _was_flattened(packed, like) else 0)

    return product


def _was_flattened(packed: PyTree, like: PyTree) -> bool:
    return isinstance(packed, jax.Array) and (not jax.tree_util.all_leaves([like]) or packed.shape != like.shape)


def count(stack: PyTree) -> int:
    """The number of rows."""
    return len(jax.tree.leaves(stack)[0])


def zeros(like: PyTree, rows: int) -> PyTree:
    """Rows of zeros, each sharded as `like` is."""
    return jax.tree.map(lambda leaf: trees.sharded_like(jnp.zeros((rows, *leaf.shape), leaf.dtype), leaf), like)


def take(stack: PyTree, index: jax.Array | int | slice) -> PyTree:
    """One row, or a slice of them."""
    return jax.tree.map(lambda rows: rows[index], stack)


def put(stack: PyTree, first: jax.Array | int, rows: PyTree) -> PyTree:
    """`stack` with one vector, or a shorter stack, written from row `first` on."""
    return jax.tree.map(lambda old, new: jax.lax.dynamic_update_index_in_dim(old, new, first, 0), stack, rows)


def dots(stack: PyTree, other: PyTree) -> jax.Array:
    """Each row's inner product with a vector, or with the same row of another stack.

    A matrix product would not serve, because its long sums lose most of float32's digits on a CPU.
    """
    parts = jax.tree.map(lambda rows, x: (rows * x).sum(axis=tuple(range(1, rows.ndim))), stack, other)
    total: Any = jax.tree.reduce(operator.add, parts)
    return computed_once(total) if len(jax.tree.leaves(parts)) > 1 else total


def combine(weights: jax.Array, stack: PyTree) -> PyTree:
    """`weights @ stack`: a vector for 1-D weights, and a stack for 2-D ones."""
    return jax.tree.map(lambda rows: jnp.tensordot(weights, rows, axes=1), stack)
