"""Several vectors in one pytree, whose leaves have a leading axis that is never sharded."""

import operator
from typing import Any

import jax
import jax.numpy as jnp

from cgd_jax._core import trees
from cgd_jax.curvature.fusion import computed_once
from cgd_jax.curvature.numpy_or_jax import namespace
from cgd_jax.run import PyTree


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

    Not as a matrix product, whose long sums lose most of float32's digits on a CPU.
    """
    parts = jax.tree.map(lambda rows, x: (rows * x).sum(axis=tuple(range(1, rows.ndim))), stack, other)
    total: Any = jax.tree.reduce(operator.add, parts)
    return computed_once(total) if len(jax.tree.leaves(parts)) > 1 else total


def combine(weights: jax.Array, stack: PyTree) -> PyTree:
    """`weights @ stack`: a vector for 1-D weights, and a stack for 2-D ones."""
    formula = "i,i...->..." if weights.ndim == 1 else "ji,i...->j..."  # NumPy's `einsum` starts no BLAS threads
    return jax.tree.map(lambda rows: namespace(rows).einsum(formula, weights, rows), stack)
