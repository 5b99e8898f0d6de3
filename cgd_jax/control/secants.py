"""A low-rank gain on the step, from the changes of the gradient while the batch repeats."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from cgd_jax.control.probe import add, dot, scaled
from cgd_jax.control.trail import Trail, read, write
from cgd_jax.run import PyTree

# A pair that shows less than this share of the curvature expected of it is raised to that share (Powell's
# damping). Dropping it instead leaves the steps short for ever where the loss is concave.
_LEAST_CURVATURE = 0.2


def close_pair(trail: Trail, params: PyTree, grad: PyTree) -> Trail:
    """Turn the open slot, which holds the last parameters and gradient, into the pair that leads to these."""
    old_params, old_grad = read(trail, trail.open)
    move, change = add(params, -1, old_params), add(grad, -1, old_grad)
    descent, curvature = -dot(old_grad, move), dot(move, change)
    shortfall = jnp.where(descent > 0, jnp.maximum(_LEAST_CURVATURE - curvature / descent, 0), 0)
    weight = 1 / (curvature + shortfall * descent)
    weight = jnp.where(jnp.isfinite(weight) & (weight > 0), weight, 0)
    trail = write(trail, scaled(weight > 0, (move, add(change, -shortfall, old_grad))))
    return trail._replace(weights=jnp.where(trail.unbroken, trail.weights.at[trail.open].set(weight), 0))


def secant_step(
    trail: Trail, grad: PyTree, respond: Callable[[PyTree], PyTree], guess: jax.Array
) -> tuple[PyTree, jax.Array]:
    """The Newton step along the pairs, of which `trail.open` is the newest, and the base's response elsewhere.

    This is the two-loop recursion of L-BFGS, with a multiple of the base optimiser as the first guess at the
    inverse Hessian. So Adam keeps its scaling, and a frozen parameter stays frozen. The multiple is `guess` if
    the newest pair is of no use, as at a minimum, where the base's own step would leave on stale momentum.

    Returns:
        The step, and the multiple, which is 0 if the step is of no use.
    """

    def remove(rest: PyTree, slot: jax.Array) -> tuple[PyTree, jax.Array]:
        (move, change), weight = read(trail, slot), trail.weights[slot]
        length = weight * dot(move, rest)
        return add(rest, -length, change), length

    def restore(step: PyTree, removed: tuple[jax.Array, jax.Array]) -> tuple[PyTree, None]:
        slot, length = removed
        (move, change), weight = read(trail, slot), trail.weights[slot]
        return add(step, -length - weight * dot(change, step), move), None

    newest_first = (trail.open - jnp.arange(len(trail.weights), dtype=trail.open.dtype)) % len(trail.weights)
    rest, lengths = jax.lax.scan(remove, grad, newest_first)
    (_, change), weight = read(trail, trail.open), trail.weights[trail.open]
    multiple = jnp.where(weight > 0, -1 / (weight * dot(change, respond(change))), guess)
    step, _ = jax.lax.scan(restore, scaled(multiple, respond(rest)), (newest_first, lengths), reverse=True)
    descent = -dot(grad, step)
    downhill = jnp.isfinite(descent) & ((descent > 0) | (dot(grad, grad) == 0))
    return step, jnp.where(downhill & jnp.isfinite(multiple) & (multiple > 0), multiple, 0)
