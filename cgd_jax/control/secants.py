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


def secant_pair(old_params: PyTree, old_grad: PyTree, params: PyTree, grad: PyTree) -> Pair:
    """The pair between two points of one loss."""
    move, change = add(params, -1, old_params), add(grad, -1, old_grad)
    descent = -dot(old_grad, move)
    shortfall = jnp.where(descent > 0, jnp.maximum(_LEAST_CURVATURE - dot(move, change) / descent, 0), 0)
    return Pair(move, add(change, -shortfall, old_grad))


def secant_step(
    pairs: tuple[Pair, ...], known: jax.Array, grad: PyTree, respond: Callable[[PyTree], PyTree]
) -> tuple[PyTree, jax.Array]:
    """The Newton step along the newest `known` pairs, and a multiple of the base's response elsewhere.

    This is the two-loop recursion of L-BFGS, with the base optimiser as the first guess at the inverse
    Hessian. So Adam keeps its scaling, and a frozen parameter stays frozen.

    Returns:
        The step, and the multiple, which is 0 if the step is of no use.
    """
    # A forgotten pair may hold anything, infinities included.
    pairs = tuple(scaled(age < known, pair) for age, pair in enumerate(pairs))
    curvatures = [dot(move, change) for move, change in pairs]
    inverses = [jnp.where(curvature > 0, 1 / curvature, 0) for curvature in curvatures]
    rest, lengths = grad, []
    for (move, change), inverse in zip(pairs, inverses, strict=True):
        lengths.append(inverse * dot(move, rest))
        rest = add(rest, -lengths[-1], change)
    multiple = -curvatures[0] / dot(pairs[0].change, respond(pairs[0].change))
    multiple = jnp.where((inverses[0] > 0) & jnp.isfinite(multiple), multiple, 0)
    step = scaled(multiple, respond(rest))
    for (move, change), inverse, length in reversed(list(zip(pairs, inverses, lengths, strict=True))):
        step = add(step, -length - inverse * dot(change, step), move)
    return step, jnp.where((dot(grad, step) < 0) & (multiple > 0), multiple, 0)
