"""How a run ended, judged from its state at the ends of rounds.

A run counts as at rest once a round leaves its state where it was, to rounding. Only that, or
divergence, ends it early: a small gradient does not, since it can grow again.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from cgd_jax.run import PyTree, widen
from cgd_jax.sweeps.labels import Label
from cgd_jax.sweeps.program import Round

_DIVERGENCE_FACTOR = 1e6
_REST_ULPS = 8
_ROUNDING_ULPS = 64
# A value that decays to zero never repeats. It is at rest once it has fallen by this factor.
_NEGLIGIBLE = 1e-15
_VANISHED = 1e-11


class Outcome(Label):
    """How a run of a sweep ended.

    - `converged`: the gradient has vanished, and is not growing again.
    - `stalled`: the parameters have stopped where the gradient is not zero.
    - `periodic`: the state repeats with a period of 2 or more.
    - `diverged`: non-finite, or a million times larger than at the start.
    - `undecided`: none of these within the steps given.
    """

    converged = 0
    stalled = 1
    periodic = 2
    diverged = 3
    undecided = 4


class Probe(NamedTuple):
    """A run at the end of a round."""

    params: PyTree
    opt_state: PyTree
    loss: jax.Array
    grad: PyTree
    next_params: PyTree
    nudged_grad: PyTree  # the gradient at `nudge(params)`
    longest_move: jax.Array | None  # of the round's steps, if they depend on the time


class Scales(NamedTuple):
    """Sizes at a review, and those against which they are measured. Each is a largest absolute entry."""

    start_size: jax.Array
    start_loss: jax.Array
    start_slope: jax.Array
    peak_slope: jax.Array
    peak_travel: jax.Array
    slope: jax.Array
    move: jax.Array
    cycled: jax.Array  # 1 once the state has been seen to repeat


class Past(NamedTuple):
    """What the earlier reviews saw."""

    params: list[jax.Array]
    opt_state: list[jax.Array]
    extent: list[jax.Array]  # the largest size that each parameter has had
    scales: jax.Array


def no_past(params: PyTree, opt_state: PyTree) -> Past:
    leaves = jax.tree.leaves(params)
    scales = jnp.zeros(len(Scales._fields), jnp.result_type(*leaves, jnp.float32))
    return Past(leaves, _repeating_state(opt_state), [jnp.abs(leaf) for leaf in leaves], scales)


def last_span(steps: int) -> int:
    """The length of the last round: short, and a multiple of as many periods as can be."""
    return next((span for span in (120, 24, 12, 4) if 4 * span <= steps), min(steps, 2))


def has_counter(opt_state: PyTree) -> bool:
    """Can the optimiser tell the time? Then it may leave a state in which it seemed at rest."""
    return any(not jnp.issubdtype(leaf.dtype, jnp.inexact) for leaf in jax.tree.leaves(opt_state))


def nudge(params: PyTree) -> PyTree:
    """Each parameter changed by a small share of itself. The shares are irregular, so that they do not cancel."""
    leaves, structure = jax.tree.flatten(params)
    share = _epsilon(leaves) ** 0.5

    def nudged(number: int, leaf: jax.Array) -> jax.Array:
        pattern = jnp.cos(2.4 * (jnp.arange(leaf.size, dtype=leaf.dtype) + 1.3 * number))
        return leaf + share * pattern.reshape(leaf.shape) * leaf

    return jax.tree.unflatten(structure, [nudged(number, leaf) for number, leaf in enumerate(leaves)])


def judge(now: Probe, past: Past, ended: Round) -> tuple[jax.Array, jax.Array, Past]:
    """The outcome if the run ended here, whether it would end in this same state anyway, and the new past."""
    params, opt_state = jax.tree.leaves(now.params), _repeating_state(now.opt_state)
    epsilon, before = _epsilon(params), Scales(*past.scales)
    extent = [jnp.maximum(old, jnp.abs(leaf)) for old, leaf in zip(past.extent, params, strict=True)]
    moves = [jnp.abs(new - old) for new, old in zip(jax.tree.leaves(now.next_params), params, strict=True)]
    size, travel = _largest(params), distance(params, past.params)
    scales = _measure(before, ended, size, jnp.abs(now.loss), _largest(now.grad), _largest(moves), travel)

    def repeats(negligible: float) -> jax.Array:
        """Has each parameter come back over this round, or shrunk by a `negligible` share of its extent?"""
        leaves = [
            _same(new, old, ended) | ((jnp.abs(new) <= jnp.abs(old)) & (jnp.abs(new - old) <= negligible * largest))
            for new, old, largest in zip(params, past.params, extent, strict=True)
        ]
        return _all(leaves) & (ended.span > 0)

    def moves_within(bound: Callable[[jax.Array, jax.Array], jax.Array]) -> jax.Array:
        return _all([move <= bound(leaf, largest) for move, leaf, largest in zip(moves, params, extent, strict=True)])

    at_rest = repeats(_NEGLIGIBLE)
    state_repeats = _all([_same(new, old, ended) for new, old in zip(opt_state, past.opt_state, strict=True)])
    still = moves_within(lambda leaf, largest: jnp.maximum(epsilon**0.6 * jnp.abs(leaf), _NEGLIGIBLE * largest))
    quiet = moves_within(lambda _, largest: jnp.maximum(epsilon**0.5 * largest, _REST_ULPS * epsilon * size))
    vanished, vanishing = _gradient_tests(now, before, scales, size)
    settling = vanishing & (travel <= epsilon**0.5 * _largest(extent))
    swings = (scales.move > epsilon**0.5 * size) | ~quiet
    if now.longest_move is not None:
        still &= now.longest_move <= jnp.maximum(epsilon**0.6 * size, _NEGLIGIBLE * _largest(extent))
        hidden_swing = at_rest & (now.longest_move > epsilon**0.5 * _largest(extent))
        quiet, swings = quiet & ~hidden_swing, swings | hidden_swing
    # The first that holds is the outcome.
    verdicts = {
        Outcome.diverged: _diverged(now, scales, size),
        Outcome.converged: jnp.where(at_rest, vanished, settling) & quiet,
        Outcome.stalled: at_rest & still,
        Outcome.periodic: (repeats(max(epsilon, _NEGLIGIBLE)) & state_repeats & swings) | (before.cycled > 0),
    }
    outcome = jnp.int8(Outcome.undecided)
    for label, holds in reversed(verdicts.items()):
        outcome = jnp.where(holds, np.int8(label), outcome)
    settled = at_rest & state_repeats
    if now.longest_move is None:  # it will stay in a cycle, whose period may not divide a later round
        scales = scales._replace(cycled=jnp.where(settled & (outcome == Outcome.periodic), 1, before.cycled))
    in_phase = still | (ended.remaining % jnp.maximum(ended.span, 1) == 0)
    return outcome, settled & in_phase, Past(params, opt_state, extent, jnp.stack(scales).astype(past.scales.dtype))


def _measure(
    before: Scales, ended: Round, size: jax.Array, loss: jax.Array, slope: jax.Array, move: jax.Array, travel: jax.Array
) -> Scales:
    starts = [jnp.where(ended.step == 0, new, old) for new, old in zip((size, loss, slope), before, strict=False)]
    peaks = jnp.maximum(before.peak_slope, slope), jnp.maximum(before.peak_travel, travel)
    return Scales._make([*starts, *peaks, slope, move, before.cycled])


def _gradient_tests(now: Probe, before: Scales, scales: Scales, size: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Whether the gradient is zero for a run at rest, and whether it is vanishing for one that is not."""
    params = jax.tree.leaves(now.params)
    epsilon, slope = _epsilon(params), scales.slope
    tolerance = epsilon**0.6
    # The gradient that moving every parameter by its own size would make. It does not depend on how
    # steep the start was, and tells rounding from a real gradient.
    stiffness = distance(now.nudged_grad, now.grad) / epsilon**0.5
    rounding = slope <= min(_ROUNDING_ULPS * epsilon, tolerance) * stiffness
    near_zero = slope <= tolerance * stiffness * jnp.minimum(1, scales.peak_travel / size)
    vanished = rounding | near_zero | (slope <= _VANISHED * scales.peak_slope)
    underflow = max(float(jnp.finfo(leaf.dtype).tiny / jnp.finfo(leaf.dtype).eps) for leaf in params)
    # Under momentum the gradient and the step pass through zero in turn. Real growth raises both.
    growing = (slope > before.slope) & (scales.move >= before.move) & ~rounding & (size > underflow)
    return vanished, (vanished | (slope <= tolerance * scales.peak_slope)) & ~growing


def _diverged(now: Probe, scales: Scales, size: jax.Array) -> jax.Array:
    # All three must have grown: a minimiser can be far away, and a catapult can be steep.
    escaped = (
        (size > _DIVERGENCE_FACTOR * jnp.maximum(scales.start_size, 1))
        & (jnp.abs(now.loss) > _DIVERGENCE_FACTOR * scales.start_loss)
        & (scales.slope >= scales.start_slope)
    )
    return escaped | ~_all([jnp.isfinite(leaf) for leaf in jax.tree.leaves((now.params, now.grad, now.loss))])


def norm(tree: PyTree) -> jax.Array:
    """The Euclidean norm, scaled so that its squares neither underflow nor overflow."""
    largest = _largest(tree)
    scale = jnp.where((largest > 0) & jnp.isfinite(largest), largest, 1)
    return scale * jnp.sqrt(sum(jnp.sum(jnp.square(leaf / scale)) for leaf in jax.tree.leaves(tree)))


def _repeating_state(opt_state: PyTree) -> list[jax.Array]:
    """The state that must repeat for a run to be at rest. Momentum only echoes the parameters' own moves."""
    nodes = jax.tree.leaves(opt_state, is_leaf=lambda node: isinstance(node, optax.TraceState))
    return [node for node in nodes if not isinstance(node, optax.TraceState) and not has_counter(node)]


def _same(new: jax.Array, old: jax.Array, ended: Round) -> jax.Array:
    ulps = jnp.minimum(_REST_ULPS, ended.span // 4)  # less than a drift of one unit a step would make
    return (new == old) | (jnp.abs(new - old) <= ulps.astype(new.dtype) * jnp.finfo(new.dtype).eps * jnp.abs(old))


def _epsilon(leaves: list[jax.Array]) -> float:
    return max(float(jnp.finfo(leaf.dtype).eps) for leaf in leaves)


def _largest(tree: PyTree) -> jax.Array:
    largest = functools.reduce(jnp.maximum, [jnp.max(jnp.abs(leaf)) for leaf in jax.tree.leaves(tree) if leaf.size])
    return widen(largest)


def distance(a: PyTree, b: PyTree) -> jax.Array:
    """The largest difference of any entry."""
    return _largest([x - y for x, y in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True)])


def _all(arrays: list[jax.Array]) -> jax.Array:
    return functools.reduce(jnp.logical_and, map(jnp.all, arrays), jnp.bool_(True))
