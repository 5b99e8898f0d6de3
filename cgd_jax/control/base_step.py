"""What `stabilize` gives its base optimiser, and how the base's state follows a step that was shortened."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from cgd_jax._core.tracing import trace
from cgd_jax.control.batch import like
from cgd_jax.control.report import Decision
from cgd_jax.run import PyTree


class Base(NamedTuple):
    """The base optimiser, with this call's keywords filled in."""

    init: Callable[[PyTree], optax.OptState]
    update: Callable[[PyTree, optax.OptState, PyTree], tuple[PyTree, optax.OptState]]

    def step(self, state: optax.OptState, grad: PyTree, params: PyTree) -> PyTree:
        return like(params, self.update(grad, state, params)[0])


class Proposal(NamedTuple):
    """What the base would do."""

    step: PyTree
    state: optax.OptState
    moves: list[jax.Array | None]  # of each leaf of the state that is a copy of the weights
    has_copies: bool


def is_like(updates: PyTree, grad: PyTree) -> bool:
    """Does the base take the loss's gradient in its own layout?"""
    return jax.tree.map(jnp.shape, updates) == jax.tree.map(jnp.shape, grad)


def past_stale_nans(updates: PyTree, grad: PyTree) -> PyTree:
    """`updates`, with `grad` in place of any NaN. One bad batch stays in an outer `MultiSteps`'s sum for ever."""
    if not is_like(updates, grad):
        return jax.tree.map(jnp.asarray, updates)
    return jax.tree.map(lambda u, g: g if u is g else jnp.where(jnp.isnan(u), g, u), updates, grad)


def propose(base: Base, last: optax.OptState, updates: PyTree, params: PyTree) -> Proposal:
    """The base's step, were all its copies of the weights to coincide. Only this part follows its rate.

    Schedule-free optimisers and lookahead also draw their copies together. Scaling that would ruin their averages.
    """
    iterates = _own_iterates(base.init, params, lambda grad: base.update(grad, last, params)[1], updates)
    is_lookahead = isinstance(params, optax.LookaheadParams)
    if any(iterates):
        marks = jax.tree.structure(last).unflatten(iterates)
        joined = jax.tree.map(lambda mark, fresh, old: fresh if mark else old, marks, base.init(params), last)
    else:
        joined = last
    step, state = base.update(updates, joined, params._replace(slow=params.fast) if is_lookahead else params)
    leaves = zip(iterates, jax.tree.leaves(joined), jax.tree.leaves(state), strict=True)
    moves = [new - old if is_iterate else None for is_iterate, old, new in leaves]
    return Proposal(like(params, step), state, moves, has_copies=is_lookahead or any(iterates))


def conclude(
    base: Base, last: optax.OptState, updates: PyTree, params: PyTree, proposal: Proposal, decision: Decision
) -> tuple[PyTree, optax.OptState]:
    """The update and the base's next state, in which each copy of the weights has made the same share of its move.

    This second call of the base also lets XLA write the state in place. Otherwise it would hold the old state and
    the new one until it knows whether the batch is skipped.
    """

    def follow(old: jax.Array, new: jax.Array, move: jax.Array | None) -> jax.Array:
        new = new if move is None else (new - (1 - decision.multiple) * move).astype(new.dtype)
        return jnp.where(decision.skipped, old, new)  # on an accelerator, a branch would wait for the host

    whole, state = base.update(updates, last, params)
    state = jax.tree.map(follow, last, state, jax.tree.structure(last).unflatten(proposal.moves))
    if not proposal.has_copies:
        return decision.step, state
    together = jax.tree.map(lambda a, b: jnp.where(decision.skipped, 0, a - b), like(params, whole), proposal.step)
    return optax.tree.add(decision.step, together), state


def _own_iterates(init: Callable, params: PyTree, advance: Callable, grad: PyTree) -> list[bool]:
    """Which leaves of the state start from the parameters and move with the gradient, as schedule-free's z does."""
    shapes = {leaf.shape for leaf in jax.tree.leaves(params)}
    copies = _dependent_leaves(init, params, shapes)
    if not any(copies):
        return copies
    return [copy and moves for copy, moves in zip(copies, _dependent_leaves(advance, grad, shapes), strict=True)]


def _dependent_leaves(function: Callable, argument: PyTree, shapes: set[tuple[int, ...]]) -> list[bool]:
    """Which leaves of the result have one of the shapes, and depend on the argument."""
    traced, closure = trace(function, argument)
    depends = traced.depends_on([False] * len(closure) + [True] * len(jax.tree.leaves(argument)))
    return jax.tree.leaves(jax.tree.map(lambda on, leaf: on and leaf.shape in shapes, depends, traced.out_shapes))
