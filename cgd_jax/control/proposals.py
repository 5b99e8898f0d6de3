"""The step that `stabilize` tries next: the base's own, a multiple of it, or one corrected by secants."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from cgd_jax.control.governor import Governor
from cgd_jax.control.probe import Point, add, dot, scaled
from cgd_jax.control.secants import Pair, secant_pair, secant_step
from cgd_jax.run import PyTree

StepFor = Callable[[PyTree, PyTree], PyTree]  # the base's step from its present state, given a gradient and parameters


class Trail(NamedTuple):
    """Where the run has been since the base failed."""

    anchor: PyTree  # the mean of the parameters under noise, and otherwise their last value
    last_grad: PyTree  # None if secants are not wanted
    pairs: tuple[Pair, ...]  # newest first
    known: jax.Array  # how many pairs, counting the one that ends at the next point, are of the present batch


class Proposal(NamedTuple):
    """A step to try, and the trail that leads to it."""

    step: PyTree
    multiple: jax.Array  # of the base's rate in a secant step; 0 in any other
    base_is_shorter: jax.Array  # than the secant step; stale momentum can make it long at any rate
    gain: jax.Array  # positive if longer steps would have paid
    trail: Trail


def empty_trail(params: PyTree, memory: int) -> Trail:
    """Room for `memory` pairs, with each leaf shaped and sharded like its parameter."""
    zeros = functools.partial(optax.tree.zeros_like, params)
    pairs = tuple(Pair(zeros(), zeros()) for _ in range(memory - 1))
    return Trail(zeros(), zeros() if memory else None, pairs, jnp.zeros((), jnp.int32))


def propose(base_step: PyTree, step_for: StepFor, point: Point, governor: Governor, trail: Trail) -> Proposal:
    """Choose the step. While the base runs free its scale is 1, and nothing else is computed."""
    zero = jnp.zeros_like(governor.scale)
    step = scaled(governor.scale, base_step)
    engaged = jnp.isfinite(point.rounding) & (governor.engaged_for > 0)

    def follow_trail() -> tuple[jax.Array, PyTree]:
        gain, anchor = _gain_and_anchor(step, point, governor, trail.anchor)
        return gain.astype(zero.dtype), anchor

    def with_secants(_: Proposal) -> Proposal:
        return _with_secants(step, step_for, point, trail)

    proposal = Proposal(step, zero, jnp.array(False), zero, trail._replace(known=jnp.zeros_like(trail.known)))
    if trail.last_grad is not None:
        learning = engaged & (governor.noisy_for == 0) & (governor.jammed_for == 0)
        proposal = jax.lax.cond(learning, with_secants, lambda same: same, proposal)
    gain, anchor = jax.lax.cond(engaged, follow_trail, lambda: (zero, trail.anchor))
    return proposal._replace(gain=gain, trail=proposal.trail._replace(anchor=anchor))


def _gain_and_anchor(step: PyTree, point: Point, governor: Governor, anchor: PyTree) -> tuple[jax.Array, PyTree]:
    """Ask whether to go on the way that the run has come.

    Under noise the fresh batch's gradient answers, about the whole way: asked about the last step alone
    it would anneal too soon. On a repeated batch the step answers, since it knows of weight decay too.
    """
    noisy, way = governor.noisy_for > 0, add(point.params, -1, anchor)
    gain = jnp.where(noisy, -dot(point.grad, way), _cosine(step, way))
    mean = add(anchor, 1 / jnp.maximum(governor.engaged_for, 1), way)
    first = governor.engaged_for == 1
    return jnp.where(first, 0, gain), optax.tree.where(noisy & ~first, mean, point.params)


def _cosine(a: PyTree, b: PyTree) -> jax.Array:
    return jnp.nan_to_num(dot(a, b) / jnp.sqrt(dot(a, a)) / jnp.sqrt(dot(b, b)), posinf=0, neginf=0)


def _with_secants(fallback: PyTree, step_for: StepFor, point: Point, trail: Trail) -> Proposal:
    params, grad = point.params, point.grad

    def respond(vector: PyTree) -> PyTree:
        """The part of the base's step that changes sign with the gradient: its scaling, without stale momentum."""
        steps = step_for(vector, params), step_for(jax.tree.map(jnp.negative, vector), params)
        return jax.tree.map(lambda a, b: (a - b) / 2, *steps)

    pairs = (secant_pair(trail.anchor, trail.last_grad, params, grad), *trail.pairs)
    step, multiple = secant_step(pairs, trail.known, grad, respond)
    # A pull on the parameters, such as weight decay, is not in the loss, so Newton steps would undo it.
    base_step = step_for(grad, params)
    unchanged = jax.tree.map(jnp.array_equal, base_step, step_for(grad, optax.tree.zeros_like(params)))
    multiple = jnp.where(jnp.array(jax.tree.leaves(unchanged)).all(), multiple, 0).astype(point.value.dtype)
    trail = Trail(trail.anchor, grad, pairs[:-1], jnp.minimum(trail.known + 1, len(pairs)))
    shorter = dot(base_step, base_step) <= dot(step, step)
    return Proposal(optax.tree.where(multiple > 0, step, fallback), multiple, shorter, jnp.zeros_like(multiple), trail)
