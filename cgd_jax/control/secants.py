"""A low-rank gain on the step, from the changes of the gradient while the batch repeats."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from cgd_jax.control.probe import add, dot, scaled
from cgd_jax.run import PyTree

# A pair that shows less than this share of the curvature expected of it is raised to that share (Powell's
# damping). Dropping it instead leaves the steps short for ever where the loss is concave.
_LEAST_CURVATURE = 0.2


class Pair(NamedTuple):
    """A move of the parameters, and the change of the gradient over it: nearly the Hessian times the move."""

    move: PyTree
    change: PyTree
    weight: jax.Array  # 1 / (move · change), or 0 if the pair is of no use


class Ring(NamedTuple):
    """Earlier pairs, stacked. The oldest is overwritten in place, since shifting them would copy them all."""

    pairs: Pair
    newest: jax.Array


def empty_ring(params: PyTree, size: int, dtype: jnp.dtype) -> Ring:
    """Room for `size` pairs, with each leaf sharded like its parameter."""
    pair = Pair(optax.tree.zeros_like(params), optax.tree.zeros_like(params), jnp.zeros((), dtype))
    stacked = jax.tree.map(lambda zeros: jnp.broadcast_to(zeros, (size, *zeros.shape)), pair)
    return Ring(stacked, jnp.zeros((), jnp.int32))


def secant_pair(old_params: PyTree, old_grad: PyTree, params: PyTree, grad: PyTree) -> Pair:
    """The pair between two points of one loss."""
    move, change = add(params, -1, old_params), add(grad, -1, old_grad)
    descent, curvature = -dot(old_grad, move), dot(move, change)
    shortfall = jnp.where(descent > 0, jnp.maximum(_LEAST_CURVATURE - curvature / descent, 0), 0)
    weight = 1 / (curvature + shortfall * descent)
    usable = jnp.isfinite(weight) & (weight > 0)
    return scaled(usable, Pair(move, add(change, -shortfall, old_grad), weight))


def secant_step(
    pair: Pair, ring: Ring, grad: PyTree, respond: Callable[[PyTree], PyTree], guess: jax.Array
) -> tuple[PyTree, jax.Array, Ring]:
    """The Newton step along `pair` and the earlier ones, and a multiple of the base's response elsewhere.

    This is the two-loop recursion of L-BFGS, with the base optimiser as the first guess at the inverse
    Hessian. So Adam keeps its scaling, and a frozen parameter stays frozen. The multiple is `guess` if
    `pair` is of no use, as at a minimum, where the base's own step would leave on stale momentum.

    Returns:
        The step; the multiple, which is 0 if the step is of no use; and the ring with `pair` in it.
    """
    size = len(ring.pairs.weight)

    def aged(age: jax.Array) -> Pair:
        if size == 0:
            return pair
        slot = (ring.newest + 1 - age) % size
        return optax.tree.where(age == 0, pair, jax.tree.map(lambda stack: stack[slot], ring.pairs))

    def remove(rest: PyTree, age: jax.Array) -> tuple[PyTree, jax.Array]:
        move, change, weight = aged(age)
        length = weight * dot(move, rest)
        return add(rest, -length, change), length

    def restore(step: PyTree, removed: tuple[jax.Array, jax.Array]) -> tuple[PyTree, None]:
        (move, change, weight), length = aged(removed[0]), removed[1]
        return add(step, -length - weight * dot(change, step), move), None

    ages = jnp.arange(size + 1, dtype=jnp.int32)
    rest, lengths = jax.lax.scan(remove, grad, ages)
    multiple = jnp.where(pair.weight > 0, -1 / (pair.weight * dot(pair.change, respond(pair.change))), guess)
    step, _ = jax.lax.scan(restore, scaled(multiple, respond(rest)), (ages, lengths), reverse=True)
    descent = -dot(grad, step)
    downhill = jnp.isfinite(descent) & ((descent > 0) | (dot(grad, grad) == 0))
    multiple = jnp.where(downhill & jnp.isfinite(multiple) & (multiple > 0), multiple, 0)
    if size > 0:
        # The slot depends on the step, which tells XLA that the ring has been read and need not be copied.
        slot = (ring.newest + (multiple > 0)) % size
        ring = Ring(jax.tree.map(lambda stack, x: stack.at[slot].set(x), ring.pairs, pair), slot)
    return step, multiple, ring
