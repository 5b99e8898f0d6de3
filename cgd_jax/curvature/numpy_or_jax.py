"""The few operations that differ between NumPy and JAX, so that one Lanczos loop serves both. See `host`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cgd_jax._core import PyTree, trees


def namespace(tree: PyTree) -> Any:
    """`numpy` if every leaf is NumPy's, and otherwise `jax.numpy`."""
    return np if all(isinstance(leaf, np.ndarray | np.generic) for leaf in jax.tree.leaves(tree)) else jnp


def dot(a: PyTree, b: PyTree) -> Any:
    """The inner product. In NumPy it avoids BLAS, whose threads would compete with XLA's."""
    return (a * b).sum() if isinstance(a, np.ndarray) else trees.dot(a, b)


def while_loop(condition: Callable[[Any], Any], step: Callable[[Any], Any], carry: Any) -> Any:
    """`lax.while_loop`, or a Python loop if the carry is NumPy's."""
    if namespace(carry) is jnp:
        return jax.lax.while_loop(condition, step, carry)
    while condition(carry):
        carry = step(carry)
    return carry
