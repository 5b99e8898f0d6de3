"""A low-rank gain on the step, from the changes of the gradient while the batch repeats."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from cgd_jax.control.probe import dot
from cgd_jax.run import PyTree

# A pair that shows less than this share of the curvature expected of it is raised to that share (Powell's
# damping). Dropping it instead leaves the steps short for ever where the loss is concave.
_LEAST_CURVATURE = 0.2


class Secants(NamedTuple):
    """Moves of the parameters and the changes of the gradient over them, newest first.

    The first pair is still open: it holds the last parameters and gradient themselves.
    """

    moves: tuple[PyTree, ...]
    changes: tuple[PyTree, ...]


def no_secants(params: PyTree, memory: int) -> Secants:
    """Room for `memory` pairs, each leaf shaped and sharded like its parameter."""
    return Secants(*(tuple(optax.tree.zeros_like(params) for _ in range(memory)) for _ in range(2)))


def close_pair(secants: Secants, params: PyTree, grad: PyTree) -> Secants:
    """Finish the open pair, now that its far end is known."""
    move, old_grad = _add(params, -1, secants.moves[0]), secants.changes[0]
    change = _add(grad, -1, old_grad)
    descent = -dot(old_grad, move)
    shortfall = jnp.where(descent > 0, jnp.maximum(_LEAST_CURVATURE - dot(move, change) / descent, 0), 0)
    return Secants((move, *secants.moves[1:]), (_add(change, -shortfall, old_grad), *secants.changes[1:]))


def open_pair(secants: Secants, params: PyTree, grad: PyTree) -> Secants:
    """Start a pair here, in place of the oldest."""
    return Secants((params, *secants.moves[:-1]), (optax.tree.cast_like(grad, params), *secants.changes[:-1]))


def secant_step(
    secants: Secants, known: jax.Array, grad: PyTree, respond: Callable[[PyTree], PyTree]
) -> tuple[PyTree, jax.Array]:
    """The Newton step along the newest `known` pairs, and a multiple of the base's response elsewhere.

    This is the two-loop recursion of L-BFGS, with the base optimiser as the first guess at the inverse
    Hessian. So Adam keeps its scaling, and a frozen parameter stays frozen.

    Returns:
        The step, and the multiple, which is not a positive number if the step is of no use.
    """
    pairs = list(zip(secants.moves, secants.changes, strict=True))
    curvatures = [dot(move, change) for move, change in pairs]
    inverses = [jnp.where((age < known) & (c > 0), 1 / c, 0) for age, c in enumerate(curvatures)]
    rest, lengths = grad, []
    for (move, change), inverse in zip(pairs, inverses, strict=True):
        lengths.append(inverse * dot(move, rest))
        rest = _add(rest, -lengths[-1], change)
    multiple = -curvatures[0] / dot(secants.changes[0], respond(secants.changes[0]))
    multiple = jnp.where((inverses[0] > 0) & jnp.isfinite(multiple), multiple, 0)
    step = _add(optax.tree.zeros_like(rest), multiple, respond(rest))
    for (move, change), inverse, length in reversed(list(zip(pairs, inverses, lengths, strict=True))):
        step = _add(step, -length - inverse * dot(change, step), move)
    return step, jnp.where(dot(grad, step) < 0, multiple, 0)


def odd_part(step_for: Callable[[PyTree], PyTree], grad: PyTree) -> PyTree:
    """The part of a step that changes sign with the gradient: stale momentum cancels, and scaling stays."""
    return jax.tree.map(lambda a, b: (a - b) / 2, step_for(grad), step_for(jax.tree.map(jnp.negative, grad)))


def same(a: PyTree, b: PyTree) -> jax.Array:
    """Whether two trees hold equal values."""
    return functools.reduce(jnp.logical_and, jax.tree.leaves(jax.tree.map(jnp.array_equal, a, b)))


def _add(tree: PyTree, factor: jax.Array | int, other: PyTree) -> PyTree:
    return jax.tree.map(lambda x, y: (x + factor * y).astype(y.dtype), tree, other)
