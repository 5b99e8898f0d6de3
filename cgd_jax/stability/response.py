"""How an optimiser responds to small changes of the gradient, found from its own `update`.

With counters held, one step responds to changes in the state s, the gradient g and the parameters θ as

    δs′ = A δs + B δg + E δθ,    δu = C δs + D δg + F δθ.

At the edge of stability everything changes sign at each step. Then δs = −(I + A)⁻¹(B δg + E δθ), which leaves
δu = −(G δg + W δθ). G is the gain on an alternating gradient, and W comes from weight decay.

XLA compiles a function again at each place that calls it, with kernels for every leaf. So here and in the diagnosis,
each costly stage is jitted by itself, and outside `jit` Python drives the loops. A stage is then compiled only once.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from cgd_jax._core.jax_internals import is_traced
from cgd_jax._core.linear_step import UpdatePoint, floats, is_float, linearize_update
from cgd_jax._core.tracing import Traced
from cgd_jax._core.trees import largest, random_like, total
from cgd_jax.curvature import stacks
from cgd_jax.run import PyTree

_MOST_ITERATIONS = 40  # each shrinks the error of the solve with I + A about threefold, or more


class NoDerivativeError(TypeError):
    """JAX cannot differentiate the function, as with a callback or a foreign kernel."""


@contextlib.contextmanager
def differentiating() -> Iterator[None]:
    """For one derivative of a program that has been traced already, so that nothing but the derivative can fail."""
    try:
        yield
    except (NotImplementedError, TypeError, ValueError) as error:  # JAX has no class of its own for this
        raise NoDerivativeError(str(error)) from error


def repeat_while(unfinished: Callable[[PyTree], jax.Array], turn: Callable[[PyTree], PyTree], carry: PyTree) -> PyTree:
    """`lax.while_loop` if the carry is traced, and otherwise a Python loop."""
    while not is_traced(carry):
        if not unfinished(carry):
            return carry
        carry = turn(carry)
    return jax.lax.while_loop(unfinished, turn, carry)


zeros_like = jax.jit(optax.tree.zeros_like, keep_unused=True)  # and so with its sharding


@jax.jit
def as_vector(tree: PyTree) -> PyTree:
    """`stacks.to_packed` at any size. These iterations take so many operations that a copy always pays."""
    # Without the barrier, XLA computes the leaves inside the concatenation, several times more slowly.
    return stacks.to_packed(jax.lax.optimization_barrier(tree), flat_up_to=math.inf)


as_tree = jax.jit(stacks.from_packed)


class _Richardson(NamedTuple):
    """Richardson's iteration for (I + A)δs = −(B δg + E δθ). It keeps δu in place of δs."""

    updates: PyTree
    residual: list[jax.Array]
    size: jax.Array  # of the residual
    allowed: jax.Array
    count: jax.Array


def alternating_response(update: Traced, point: UpdatePoint, change: PyTree, offset: PyTree) -> PyTree:
    """δu = −(G δg + W δθ), for δg = `change` and δθ = `offset`. It is NaN if the state has no steady oscillation."""

    def iterate(solve: _Richardson) -> _Richardson:
        return _relax(solve, mean_slope(update, point, state=solve.residual))

    updates, residual = mean_slope(update, point, grad=change, params=offset)
    if not residual:
        return updates
    first = _Richardson(updates, residual, *_first_sizes(residual))
    return repeat_while(_is_unsolved, iterate, first).updates


@jax.jit
def generic_direction(like: PyTree, seed: int = 0) -> PyTree:
    """A fixed pseudo-random tree with no entry near zero."""
    return jax.tree.map(lambda x: x / 2 + jnp.where(x < 0, -0.5, 0.5), random_like(like, seed))


def mean_slope(update: Traced, point: UpdatePoint, **tangents: PyTree) -> tuple[PyTree, list[jax.Array]]:
    """(δu, δs′) for tangents of some of `grad`, `state` and `params`.

    It is the mean over the gradient and its opposite, which are the two phases of an oscillation. That leaves second
    moments undriven, counts active clipping, and bounds the gain of a rarely seen entry.
    """

    def add_phase(carry: tuple[float, PyTree]) -> tuple[float, PyTree]:
        sign, mean = carry
        return sign - 2, _add_half_slope(update, point, tangents, sign, mean)

    # It is a loop over the signs 1 and −1, so that under `jit` the update is compiled once for both.
    zeros = zeros_like(point.params), zeros_like(floats(point.state))
    return repeat_while(lambda carry: carry[0] >= -1, add_phase, (1.0, zeros))[1]


@jax.jit(donate_argnames="mean")
def _add_half_slope(update: Traced, point: UpdatePoint, tangents: dict, sign: float, mean: PyTree) -> PyTree:
    state = [_away_from_zero(leaf) if is_float(leaf) else leaf for leaf in point.state]
    phase = point._replace(grad=optax.tree.scale(sign, point.grad), state=state)
    with differentiating():
        linear = linearize_update(update, phase, **tangents)
    return optax.tree.add_scale(mean, 0.5, (linear.d_updates, linear.d_floats))


def _away_from_zero(leaf: jax.Array) -> jax.Array:
    """The root of a second moment has no derivative at zero, as in an unused row."""
    floor = jnp.finfo(leaf.dtype).tiny ** 0.5
    return jnp.where(jnp.abs(leaf) < floor, floor, leaf)


@jax.jit
def _first_sizes(residual: list[jax.Array]) -> tuple[jax.Array, jax.Array, jax.Array]:
    size = largest(residual)
    return size, 100 * jnp.finfo(size.dtype).eps * size, jnp.int32(0)


@jax.jit
def _is_unsolved(solve: _Richardson) -> jax.Array:
    """A residual that is not finite gets one turn, which makes the updates NaN."""
    return (solve.size > solve.allowed) | (~jnp.isfinite(solve.size) & (solve.count == 0))


@jax.jit(donate_argnames="solve")
def _relax(solve: _Richardson, slope: tuple[PyTree, list[jax.Array]]) -> _Richardson:
    """The weight is exact for one momentum. Averages have eigenvalues in [0, 1], so any weight in [½, 1] converges."""
    (moved, kept), old = slope, solve.residual

    def overlap(other: list[jax.Array]) -> jax.Array:
        return total(lambda a, b: (a / solve.size) * (b / solve.size), old, other)

    weight = jnp.clip(overlap(old) / (overlap(old) + overlap(kept)), 0.5, 1)
    weight = jnp.where(solve.count < _MOST_ITERATIONS, weight, jnp.nan)
    after = optax.tree.add_scale((solve.updates, old), -weight, (moved, optax.tree.add(old, kept)))
    updates, residual = optax.tree.cast_like(after, slope)
    return _Richardson(updates, residual, largest(residual), solve.allowed, solve.count + 1)
