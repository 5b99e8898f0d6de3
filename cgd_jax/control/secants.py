"""A low-rank gain on the step, from the changes of the gradient while the batch repeats."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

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


def secant_pair(old_params: PyTree, old_grad: PyTree, params: PyTree, grad: PyTree) -> Pair:
    """The pair between two points of one loss."""
    move, change = add(params, -1, old_params), add(grad, -1, old_grad)
    descent, curvature = -dot(old_grad, move), dot(move, change)
    shortfall = jnp.where(descent > 0, jnp.maximum(_LEAST_CURVATURE - curvature / descent, 0), 0)
    weight = 1 / (curvature + shortfall * descent)
    usable = jnp.isfinite(weight) & (weight > 0)
    return scaled(usable, Pair(move, add(change, -shortfall, old_grad), weight))


def secant_step(
    pairs: Pair, grad: PyTree, respond: Callable[[PyTree], PyTree], guess: jax.Array
) -> tuple[PyTree, jax.Array]:
    """The Newton step along the pairs, stacked newest first, and a multiple of the base's response elsewhere.

    This is the two-loop recursion of L-BFGS, with the base optimiser as the first guess at the inverse
    Hessian. So Adam keeps its scaling, and a frozen parameter stays frozen. The multiple is `guess` if the
    newest pair is of no use, as at a minimum, where the base's own step would leave on stale momentum.

    Returns:
        The step, and the multiple, which is 0 if the step is of no use.
    """

    def remove(rest: PyTree, pair: Pair) -> tuple[PyTree, jax.Array]:
        length = pair.weight * dot(pair.move, rest)
        return add(rest, -length, pair.change), length

    def restore(step: PyTree, removed: tuple[Pair, jax.Array]) -> tuple[PyTree, None]:
        pair, length = removed
        return add(step, -length - pair.weight * dot(pair.change, step), pair.move), None

    rest, lengths = jax.lax.scan(remove, grad, pairs)
    newest = jax.tree.map(lambda stack: stack[0], pairs)
    multiple = -1 / (newest.weight * dot(newest.change, respond(newest.change)))
    multiple = jnp.where(newest.weight > 0, multiple, guess)
    step, _ = jax.lax.scan(restore, scaled(multiple, respond(rest)), (pairs, lengths), reverse=True)
    descent = -dot(grad, step)
    downhill = jnp.isfinite(descent) & ((descent > 0) | (dot(grad, grad) == 0))
    return step, jnp.where(downhill & jnp.isfinite(multiple) & (multiple > 0), multiple, 0)
