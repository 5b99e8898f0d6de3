"""L-BFGS steps, from the changes of the gradient while the batch repeats."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from cgd_jax._core.precision import working_dtype
from cgd_jax._core.trees import dot
from cgd_jax.control.batch import like, scaled
from cgd_jax.curvature import stacks
from cgd_jax.run import PyTree

# A pair that shows less than this share of the curvature expected of it is raised to that share (Powell's
# damping). Dropping it instead leaves the steps short for ever where the loss is concave.
DAMPING = 0.2


class Pairs(NamedTuple):
    """Recent steps, newest first, and the change of the gradient over each: nearly the Hessian times the step."""

    steps: PyTree
    changes: PyTree  # until the next gradient is known, the newest row holds the last gradient
    weights: jax.Array  # 1 / (step · change), or 0 if the pair is of no use


def init_pairs(params: PyTree, memory: int) -> Pairs:
    """Room for `memory` pairs."""
    return Pairs(stacks.zeros(params, memory), stacks.zeros(params, memory), jnp.zeros(memory, working_dtype(params)))


def open_pair(pairs: Pairs, step: PyTree, grad: PyTree) -> Pairs:
    """Drop the oldest pair, and begin one with the step that is now taken."""
    return _prepend(Pairs(step, grad, jnp.zeros_like(pairs.weights[0])), stacks.take(pairs, slice(-1)))


def close_pair(pairs: Pairs, grad: PyTree) -> Pairs:
    """Finish the newest pair with the gradient at the end of its step."""
    opened = stacks.take(pairs, 0)
    step, last_grad = opened.steps, opened.changes
    change = optax.tree.sub(grad, last_grad)
    descent, curvature = -dot(last_grad, step), dot(step, change)
    damping = jnp.where(descent > 0, jnp.maximum(DAMPING - curvature / descent, 0), 0)
    weight = 1 / (curvature + damping * descent)
    usable = (jnp.isfinite(weight) & (weight > 0)).astype(weight.dtype)
    newest = scaled(usable, Pairs(step, _add_scaled(change, -damping, last_grad), weight))
    return _prepend(newest, stacks.take(pairs, slice(1, None)))


def lbfgs_step(pairs: Pairs, grad: PyTree, precondition: Callable, guess: jax.Array) -> tuple[PyTree, jax.Array]:
    """The two-loop recursion of L-BFGS, with a multiple of `precondition` as the initial estimate of −H⁻¹.

    So Adam keeps its scaling, and a frozen parameter stays frozen. Returns the step and that multiple, which is 0 if
    the step is not a descent direction. It is `guess` if the newest pair shows no curvature, as at a minimum: the
    base's own step would leave that minimum on its old momentum.
    """

    def remove(rest: PyTree, pair: Pairs) -> tuple[PyTree, jax.Array]:
        length = pair.weights * dot(pair.steps, rest)
        return _add_scaled(rest, -length, pair.changes), length

    def restore(step: PyTree, removed: tuple[Pairs, jax.Array]) -> tuple[PyTree, None]:
        pair, length = removed
        return _add_scaled(step, -length - pair.weights * dot(pair.changes, step), pair.steps), None

    rest, lengths = jax.lax.scan(remove, grad, pairs)
    newest = stacks.take(pairs, 0)
    change, weight = newest.changes, newest.weights
    multiple = jnp.where(weight > 0, -1 / (weight * dot(change, precondition(change))), guess)
    step, _ = jax.lax.scan(restore, scaled(multiple, precondition(rest)), (pairs, lengths), reverse=True)
    descent = -dot(grad, step)
    return step, jnp.where(jnp.isfinite(descent + multiple) & (descent >= 0) & (multiple > 0), multiple, 0)


def _add_scaled(tree: PyTree, factor: jax.Array, other: PyTree) -> PyTree:
    return like(tree, optax.tree.add(tree, scaled(factor, other)))


def _prepend(pair: Pairs, pairs: Pairs) -> Pairs:
    return jax.tree.map(lambda row, rows: jnp.concatenate([row[None], rows]), pair, pairs)
