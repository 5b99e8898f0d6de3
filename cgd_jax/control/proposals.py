"""The step that `stabilize` tries next: the base's own, a multiple of it, or one corrected by secants."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from cgd_jax.control.governor import Governor, before_noisy_step
from cgd_jax.control.noise import first_noise
from cgd_jax.control.probe import Point, add, dot, only_if, scaled
from cgd_jax.control.response import StepFor
from cgd_jax.control.secants import Pair, Ring, empty_ring, secant_pair, secant_step
from cgd_jax.run import PyTree

_REWIND = 30  # a base that fails on minibatches within this many steps starts again


class Trail(NamedTuple):
    """Where the run has been."""

    anchor: PyTree  # the start; once the base has failed, a mean of the parameters under noise, or their last value
    last: PyTree  # the base's last step under noise, and otherwise the last gradient
    ring: Ring | None  # None if secants are not wanted; one more pair is made at each step from the fields above
    unbroken: jax.Array  # whether all of these come from the last step, and from the present batch


class Proposal(NamedTuple):
    """A step to try, and the state that goes with it."""

    step: PyTree
    trail: Trail
    governor: Governor
    multiple: jax.Array  # of the base's rate in a secant step; 0 in any other
    onward: jax.Array  # on a repeated batch, 1 if the step keeps the last one's course, and −1 if it turns back
    base_is_shorter: jax.Array  # than the secant step; stale momentum can make it long at any rate
    rewinds: jax.Array  # whether the step leads back to the start


def empty_trail(params: PyTree, memory: int, dtype: jnp.dtype) -> Trail:
    """Room for `memory` pairs."""
    ring = empty_ring(params, memory - 1, dtype) if memory else None
    return Trail(optax.tree.zeros_like(params), optax.tree.zeros_like(params), ring, jnp.zeros((), bool))


def propose(base_step: PyTree, step_for: StepFor, point: Point, governor: Governor, trail: Trail) -> Proposal:
    """Choose the step. While the base runs free it is the base's, and nothing is computed."""
    finite, zero, no = jnp.isfinite(point.rounding), jnp.zeros_like(governor.scale), jnp.array(False)
    # A pull on the parameters, such as weight decay, is not in the loss, so Newton steps would undo it.
    learning = governor.engaged & ~governor.noisy & (governor.jammed_for == 0) & ~governor.response.reads_params

    def on_one_batch(proposal: Proposal) -> Proposal:
        # The step is asked, not the gradient, since it knows of weight decay too.
        onward = jnp.sign(dot(proposal.step, add(point.params, -1, proposal.trail.anchor)))
        proposal = proposal._replace(onward=jnp.where(governor.engaged_for > 1, onward, 0))
        if trail.ring is not None:
            proposal = only_if(learning, lambda plain: _corrected(plain, step_for, point), proposal)
        return proposal._replace(
            step=scaled(jnp.where(proposal.multiple > 0, 1, governor.scale), proposal.step),
            trail=proposal.trail._replace(anchor=point.params, last=point.grad),
        )

    def change(proposal: Proposal) -> Proposal:
        proposal = only_if(~governor.noisy, on_one_batch, proposal)
        return only_if(governor.noisy, lambda plain: _on_minibatches(plain, point), proposal)

    trail = trail._replace(unbroken=(trail.unbroken & (learning | ~finite)) | governor.starting)
    plain = Proposal(base_step, trail, governor, zero, zero, no, no)
    # The first step counts as on one batch, which notes the start.
    return only_if(finite & (governor.engaged | governor.starting), change, plain)


def _on_minibatches(proposal: Proposal, point: Point) -> Proposal:
    """Scale the step to the noise, and lead it by its last change, which is zero wherever the base is at rest."""
    before, base_step = proposal.governor, proposal.step
    anchor, last_step = proposal.trail.anchor, proposal.trail.last
    way, change = add(point.params, -1, anchor), scaled(before.scale, add(base_step, -1, last_step))
    # The fresh batch is asked about the whole way: about the last step alone, it would call any noise too much.
    governor = before_noisy_step(before, jitter=dot(change, change), pull=-dot(point.grad, way))

    # The first such step only sets things up. What a network lost in its first wild steps it would not get back.
    settling = before.noise.steps == 0
    rewinds = settling & (before.engaged_for == 1) & (before.gauges.steps <= _REWIND)
    noise = first_noise(jnp.where(rewinds, before.first_size, before.size), before.gauges)
    governor = optax.tree.where(settling, before._replace(noise=noise), governor)

    # A lead damps the swings of momentum, as in Nesterov's method. Plain SGD gets a lag, which damps its zigzag.
    lead = jnp.where(settling | (governor.scale == 1), 0, 2.2 * governor.response.momentum - 0.4)
    step = add(scaled(governor.scale, base_step), 1, scaled(lead * governor.scale / before.scale, change))
    anchor = add(anchor, jnp.where(settling, ~rewinds, 2 / governor.noise.steps), way)
    return proposal._replace(
        step=optax.tree.where(rewinds, jax.tree.map(jnp.negative, way), step),
        trail=proposal.trail._replace(anchor=anchor, last=base_step),
        governor=governor,
        rewinds=rewinds,
    )


def _corrected(proposal: Proposal, step_for: StepFor, point: Point) -> Proposal:
    trail = proposal.trail
    assert trail.ring is not None

    def respond(vector: PyTree) -> PyTree:
        """The part of the base's step that changes sign with the gradient: its scaling, without stale momentum."""
        steps = step_for(vector, point.params), step_for(jax.tree.map(jnp.negative, vector), point.params)
        return jax.tree.map(lambda a, b: (a - b) / 2, *steps)

    def if_unbroken(pair: Pair) -> Pair:
        return pair._replace(weight=jnp.where(trail.unbroken, pair.weight, 0))

    pair = if_unbroken(secant_pair(trail.anchor, trail.last, point.params, point.grad))
    earlier = trail.ring._replace(pairs=if_unbroken(trail.ring.pairs))
    guess = jnp.where(trail.unbroken, proposal.governor.scale, 0)
    step, multiple, ring = secant_step(pair, earlier, point.grad, respond, guess)
    return proposal._replace(
        step=optax.tree.where(multiple > 0, step, proposal.step),
        multiple=multiple,
        base_is_shorter=dot(proposal.step, proposal.step) <= dot(step, step),
        trail=trail._replace(ring=ring, unbroken=jnp.array(True)),
    )
