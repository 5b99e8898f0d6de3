"""Between rounds: has a run diverged, or does its state repeat?

Only those two end a run early. A small gradient does not, since it can grow again.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cgd_jax._core.precision import underflow_level
from cgd_jax.sweeps.engine.blocks import Round
from cgd_jax.sweeps.engine.cells import Cells
from cgd_jax.sweeps.engine.tiles import largest_entry

ESCAPE_FACTOR = 1e6
# One batch can have no loss, or no gradient along a direction, where others do. So a verdict rests on several.
BATCHES = 12
_REST_ULPS = 8
# A value that decays to zero never repeats. It is at rest once it has fallen by this factor.
_NEGLIGIBLE = 1e-15


class Start(NamedTuple):
    """A run before its first step."""

    position: Any
    loss: Any
    size: Any  # of the largest parameter


class Past(NamedTuple):
    """What the reviews so far have seen of a run."""

    reach: Any  # the largest size of each parameter, also after the first step
    size: Any  # of the largest parameter, at the last review
    peak: Any  # the largest such size
    moments_peak: Any  # likewise for the optimiser's state
    repeating_since: Any  # the step, or 0 if the parameters do not repeat


class Memory(NamedTuple):
    start: Start
    past: Past
    position: Any  # at the last review
    moments: Any  # likewise, or None if they need not repeat before the run may stop
    before: Any  # the position one review earlier


class _Signs(NamedTuple):
    has_overflowed: Any
    is_at_rest: Any
    is_leaving: Any  # it is far out, and not on its way back


def first_memory(cells: Cells) -> Memory:
    measured, moments = cells.measure(), _moments(cells)
    past = cells.each(_first_look, cells.position, moments, measured.update)
    start = Start(cells.position, measured.loss, past.size)
    return Memory(start, past, cells.position, moments, cells.position)


def review(cells: Cells, memory: Memory, ended: Round) -> tuple[Memory, np.ndarray]:
    """The memory after a round, and which runs end here."""
    training, moments = cells.training, _moments(cells)
    ulps = min(_REST_ULPS, ended.span // 4)  # less than a drift of one unit a step would make
    past, signs = cells.each(
        _compare,
        cells.position,
        moments,
        cells.carry.taken,
        memory,
        rounding=ulps * training.epsilon,
        depends_on_time=training.depends_on_time,
    )
    memory, signs = Memory(memory.start, past, cells.position, moments, memory.position), cells.fetch(signs)
    may_rest = training.stops_at_rest and ended.remaining % max(1, ended.span) == 0
    finished = signs.has_overflowed | (signs.is_at_rest & may_rest)
    # A run that depends on the time can come back from far away, so only overflow ends it early.
    if ended.remaining and not training.depends_on_time:
        finished |= ran_away(cells.where(signs.is_leaving & ~finished), memory.start)
    return memory, finished


def is_far(size: jax.Array, start: Start, factor: Any = ESCAPE_FACTOR) -> jax.Array:
    # The bound is never below the factor, so that a run which starts near zero can grow.
    return size > factor * jnp.maximum(start.size, 1)


def ran_away(far_out: Cells, start: Start) -> np.ndarray:
    """Which of these runs have diverged. The loss and the gradient must have grown too: a minimiser can be far away."""
    if not far_out:
        return far_out.mask

    def loss_and_slope(runs: Cells) -> tuple[np.ndarray, np.ndarray]:
        measured = runs.measure(BATCHES)
        loss, slope = runs.fetch((measured.loss, measured.slope))
        return abs(loss[far_out.mask].astype(float)), slope[far_out.mask]

    (loss, slope), (first_loss, first_slope) = map(loss_and_slope, (far_out, far_out.moved_to(start.position)))
    has_grown = far_out.mask.copy()
    has_grown[far_out.mask] = ~(loss / ESCAPE_FACTOR <= first_loss) & (slope >= first_slope)
    return has_grown


def _moments(cells: Cells) -> Any:
    return cells.carry.moments if cells.training.stops_at_rest else None


def _first_look(position: jax.Array, moments: jax.Array | None, update: jax.Array) -> Past:
    size = largest_entry(position)
    reach = jnp.maximum(jnp.abs(position), jnp.abs(position + update))
    moments_peak = None if moments is None else largest_entry(moments)
    return Past(reach, size, size, moments_peak, jnp.int32(0))


def _compare(
    position: jax.Array,
    moments: jax.Array | None,
    taken: jax.Array,
    memory: Memory,
    *,
    rounding: jax.Array,
    depends_on_time: jax.Array,
) -> tuple[Past, _Signs]:
    past, size = memory.past, largest_entry(position)
    peak = jnp.maximum(past.peak, size)
    is_at_rest = repeats = _repeats(position, memory.position, peak, rounding)
    moments_peak = None
    if moments is not None:
        moments_peak = jnp.maximum(past.moments_peak, largest_entry(moments))
        is_at_rest &= _repeats(moments, memory.moments, moments_peak, rounding)
    # A run that does not depend on the time stays in its cycle, whose period may not divide a later round.
    stays = ~depends_on_time & (past.repeating_since > 0)
    since = jnp.where(stays, past.repeating_since, jnp.where(repeats, taken, 0))
    signs = _Signs(size == jnp.inf, is_at_rest, is_far(size, memory.start) & (size >= past.size))
    return Past(jnp.maximum(past.reach, jnp.abs(position)), size, peak, moments_peak, since), signs


def _repeats(new: jax.Array, old: jax.Array, peak: jax.Array, rounding: jax.Array) -> jax.Array:
    """Does every entry equal the old one to rounding, unless it has decayed to nothing?"""
    size, change = jnp.abs(new), jnp.abs(new - old)
    is_dying = (size <= jnp.abs(old) + underflow_level(new.dtype)) & (change <= _NEGLIGIBLE * peak)
    return jnp.all((change <= rounding * size) | is_dying | (new == old))
