"""Tools for an iteration that is written once, and serves both outside and inside `jit`.

XLA compiles a function again at each place that calls it, with kernels for every leaf. So each costly stage is
jitted by itself, and outside `jit` Python drives the loops: a stage is then compiled once, however often it is used.
"""

import contextlib
import math
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import optax

from cgd_jax._core.jax_internals import is_traced
from cgd_jax.curvature import stacks
from cgd_jax.run import PyTree


class NoDerivativeError(TypeError):
    """JAX cannot differentiate the function, as with a callback or a foreign kernel."""


@contextlib.contextmanager
def differentiating() -> Iterator[None]:
    """For one derivative of a program that has been traced already, so that nothing but the derivative can fail."""
    try:
        yield
    except (NotImplementedError, TypeError, ValueError) as error:  # JAX has no class of its own for this
        raise NoDerivativeError(str(error)) from error


def while_loop(unfinished: Callable[[PyTree], jax.Array], turn: Callable[[PyTree], PyTree], carry: PyTree) -> PyTree:
    """`lax.while_loop` if the carry is traced, and otherwise a Python loop."""
    while not is_traced(carry):
        if not unfinished(carry):
            return carry
        carry = turn(carry)
    return jax.lax.while_loop(unfinished, turn, carry)


zeros_like = jax.jit(optax.tree.zeros_like, keep_unused=True)  # and so with its sharding


@jax.jit
def leaf_sums(tree: PyTree) -> jax.Array:
    """The sum of each leaf."""
    return jnp.stack([leaf.sum() for leaf in jax.tree.leaves(tree)])


@jax.jit
def pack(tree: PyTree) -> PyTree:
    """`stacks.to_packed` at any size. These iterations take so many operations that a copy always pays."""
    # Without the barrier, XLA computes the leaves inside the concatenation, several times more slowly.
    return stacks.to_packed(jax.lax.optimization_barrier(tree), flat_up_to=math.inf)


unpack = jax.jit(stacks.from_packed)
