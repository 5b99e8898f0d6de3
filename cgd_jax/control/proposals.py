"""The step that `stabilize` tries next: the base's own, a multiple of it, or one corrected by secants."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from cgd_jax.control.governor import Governor
from cgd_jax.control.probe import Point, add, dot, scaled
from cgd_jax.control.secants import Pair, secant_pair, secant_step
from cgd_jax.run import PyTree

StepFor = Callable[[PyTree, PyTree], PyTree]  # the base's next step, were it given this gradient and these parameters


class Trail(NamedTuple):
    """Where the run has been since the base failed."""

    anchor: PyTree  # the mean of the parameters under noise, and otherwise their last value
    last_grad: PyTree  # None if secants are not wanted
    pairs: Pair | None  # stacked, newest first; one more is made at each step from the two fields above
    unbroken: jax.Array  # whether all of these come from the last step, and from the present batch


class Proposal(NamedTuple):
    """A step to try, and the trail that leads to it."""

    step: PyTree
    multiple: jax.Array  # of the base's rate in a secant step; 0 in any other
    base_is_shorter: jax.Array  # than the secant step; stale momentum can make it long at any rate
    gain: jax.Array  # positive if longer steps would have paid
    trail: Trail


def empty_trail(params: PyTree, memory: int, dtype: jnp.dtype) -> Trail:
    """Room for `memory` pairs, with each leaf sharded like its parameter."""
    anchor, unbroken = optax.tree.zeros_like(params), jnp.zeros((), bool)
    if memory == 0:
        return Trail(anchor, None, None, unbroken)
    pair = Pair(anchor, anchor, jnp.zeros((), dtype))
    pairs = jax.tree.map(lambda zeros: jnp.broadcast_to(zeros, (memory - 1, *zeros.shape)), pair)
    return Trail(anchor, optax.tree.zeros_like(params), pairs, unbroken)


def propose(base_step: PyTree, step_for: StepFor, point: Point, governor: Governor, trail: Trail) -> Proposal:
    """Choose the step. While the base runs free it is the base's, and nothing is computed."""
    finite, zero = jnp.isfinite(point.rounding), jnp.zeros_like(governor.scale)
    learning = (governor.noisy_for == 0) & (governor.jammed_for == 0) & (governor.engaged_for > 0)

    def repair(proposal: Proposal) -> Proposal:
        if trail.pairs is not None:
            proposal = only_if(learning, lambda plain: _corrected(plain, step_for, point, governor.scale), proposal)
        step = scaled(jnp.where(proposal.multiple > 0, 1, governor.scale), proposal.step)
        gain, anchor = _gain_and_anchor(step, point, governor, proposal.trail.anchor)
        return proposal._replace(step=step, gain=gain, trail=proposal.trail._replace(anchor=anchor))

    trail = trail._replace(unbroken=trail.unbroken & (learning | ~finite))
    return only_if(
        finite & (governor.engaged_for > 0), repair, Proposal(base_step, zero, jnp.array(False), zero, trail)
    )


def only_if(wanted: jax.Array, change: Callable[[PyTree], PyTree], tree: PyTree) -> PyTree:
    """`change(tree)` or `tree`, by a loop of one turn or none. That works in place, where `lax.cond` copies."""
    return jax.lax.while_loop(lambda turn: turn[0], lambda turn: (False, change(turn[1])), (wanted, tree))[1]


def _gain_and_anchor(step: PyTree, point: Point, governor: Governor, anchor: PyTree) -> tuple[jax.Array, PyTree]:
    """Ask whether to go on the way that the run has come.

    Under noise the fresh batch's gradient answers, about the whole way: asked about the last step alone
    it would anneal too soon. On a repeated batch the step answers, since it knows of weight decay too.
    """
    noisy, first, way = governor.noisy_for > 0, governor.engaged_for == 1, add(point.params, -1, anchor)
    gain = dot(optax.tree.where(noisy, jax.tree.map(jnp.negative, point.grad), step), way)
    gain = jnp.where(first, 0, jnp.where(noisy, gain, jnp.sign(gain)))
    mean = add(anchor, 1 / jnp.maximum(governor.engaged_for, 1), way)
    return gain, optax.tree.where(noisy & ~first, mean, point.params)


def _corrected(proposal: Proposal, step_for: StepFor, point: Point, scale: jax.Array) -> Proposal:
    params, grad, trail = point.params, point.grad, proposal.trail

    def respond(vector: PyTree) -> PyTree:
        """The part of the base's step that changes sign with the gradient: its scaling, without stale momentum."""
        steps = step_for(vector, params), step_for(jax.tree.map(jnp.negative, vector), params)
        return jax.tree.map(lambda a, b: (a - b) / 2, *steps)

    newest = secant_pair(trail.anchor, trail.last_grad, params, grad)
    pairs = jax.tree.map(lambda new, old: jnp.concatenate([new[None], old]), newest, trail.pairs)
    pairs = pairs._replace(weight=jnp.where(trail.unbroken, pairs.weight, 0))
    step, multiple = secant_step(pairs, grad, respond, jnp.where(trail.unbroken, scale, 0))
    # A pull on the parameters, such as weight decay, is not in the loss, so Newton steps would undo it.
    pull = add(step_for(grad, params), -1, step_for(grad, optax.tree.zeros_like(params)))
    multiple = jnp.where(dot(pull, pull) == 0, multiple, 0)
    return proposal._replace(
        step=optax.tree.where(multiple > 0, step, proposal.step),
        multiple=multiple,
        base_is_shorter=dot(proposal.step, proposal.step) <= dot(step, step),
        trail=Trail(trail.anchor, grad, jax.tree.map(lambda stack: stack[:-1], pairs), jnp.array(True)),
    )
