"""The precision in which the package computes: float32 at least, with float32 matrix products."""

import contextlib
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from cgd_jax._core import PyTree


@contextlib.contextmanager
def full_precision(*, unless_chosen: bool = False) -> Iterator[None]:
    """Keep float32 products in float32, and use NumPy's promotion rules, which the package's own code assumes.

    Recent GPUs default to TF32. Its three digits make no eigenvalue, and their noise would read as a stall or a cycle.

    Args:
        unless_chosen: Keep a matmul precision that the user set, as a training run should.
    """
    chosen = unless_chosen and jax.config.jax_default_matmul_precision  # pyrefly: ignore
    with (
        jax.default_matmul_precision(chosen or "highest"),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        yield


def working_dtype(tree: PyTree) -> jnp.dtype:
    """The widest of float32 and the leaves' own dtypes. Sums in half precision are too coarse to compare."""
    wide = any(jnp.result_type(leaf) == jnp.float64 for leaf in jax.tree.leaves(tree))
    return jnp.dtype(jnp.float64 if wide else jnp.float32)


def widen(tree: PyTree) -> PyTree:
    """`tree`, with each leaf in float32 at least."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, working_dtype(leaf)), tree)


def underflow_level(dtype: jax.typing.DTypeLike) -> float:
    """A decaying parameter never reaches zero: its updates underflow first, and it wanders below this size."""
    limits = jnp.finfo(dtype)
    return float(limits.tiny / limits.eps)
