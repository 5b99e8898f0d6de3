"""Between rounds: has a run diverged, or does its state repeat?

Only those two end a run early. A small gradient does not, since it can grow again.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cgd_jax._core.precision import underflow_level
from cgd_jax.sweeps import flat_runs
from cgd_jax.sweeps.engine import arrays
from cgd_jax.sweeps.engine.arrays import Array, blockwise, largest
from cgd_jax.sweeps.engine.cells import Cells
from cgd_jax.sweeps.engine.program import Round

_ESCAPE_FACTOR = 1e6
# Minibatch noise can carry a run a long way out and back. This is where a float32 loss overflows.
_NOISY_ESCAPE_FACTOR = 1e18
_REST_ULPS = 8
# A value that decays to zero never repeats. It is at rest once it has fallen by this factor.
_NEGLIGIBLE = 1e-15


class Snapshot(NamedTuple):
    """Some of the state, as it was at the last review."""

    value: Array
    size: Array  # of its largest entry
    peak: Array  # the largest such size at any review


class Memory(NamedTuple):
    start: Array
    start_size: Array  # of its largest entry
    start_loss: Array
    start_gradient: Array  # the largest entry of the first gradient
    params: Snapshot
    opt_state: Snapshot | None  # only if it must repeat too, before the run may stop
    before: Array  # the parameters one review earlier
    span: Array  # the steps between the two
    repeating_since: Array  # the step, or 0 if the parameters do not repeat
    ran_away: Array


def first_memory(cells: Cells) -> Memory:
    loss, grad = flat_runs.loss_and_gradient(cells)
    return _first_memory(flat_runs.position(cells), loss, grad, _optimizer_floats(cells), cells.steps)


def review(cells: Cells, ended: Round) -> tuple[Memory, Array]:
    """The memory after a round, and which runs end here."""
    training, is_last = flat_runs.training_of(cells), ended.remaining == 0
    ulps = min(_REST_ULPS, ended.span // 4)  # less than a drift of one unit a step would make
    memory, ends, far = _compare(
        cells.memory,
        flat_runs.position(cells),
        _optimizer_floats(cells),
        ended,
        ulps * flat_runs.epsilon(cells),
        training.stops_at_rest and ended.remaining % max(1, ended.span) == 0,
        factor=_NOISY_ESCAPE_FACTOR if training.has_batches else _ESCAPE_FACTOR,
        depends_on_time=training.depends_on_time,
    )
    # A run that depends on the time can come back from far away, so only overflow ends it early.
    if (is_last or not training.depends_on_time) and (rows := cells.select(far)).count:
        suspects = cells.take(rows)
        found = _ran_away(*flat_runs.loss_and_gradient(suspects), suspects.memory)
        memory = memory._replace(ran_away=arrays.put(far, rows.index, found))
        ends = ends | memory.ran_away
    return memory, ends


@blockwise
def _first_memory(start: Array, loss: Array, grad: Array, floats: Array | None, zeros: Array) -> Memory:
    params, opt_state = (None if flat is None else Snapshot(flat, *[largest(flat)] * 2) for flat in (start, floats))
    assert params is not None
    return Memory(start, params.size, loss, largest(grad), params, opt_state, start, zeros, zeros, zeros > 0)


@blockwise
def _compare(
    memory: Memory,
    params: Array,
    floats: Array | None,
    ended: Round,
    rounding: float,
    may_stop: bool,
    *,
    factor: float,
    depends_on_time: bool,
) -> tuple[Memory, Array, Array]:
    """The new memory, which runs have overflowed or come to rest, and which are far out and not on their way back."""
    xp = arrays.namespace(params)
    now, repeats = _snapshot_and_repeats(params, memory.params, rounding)
    at_rest, opt_state = repeats & may_stop, None
    if memory.opt_state is not None:
        opt_state, floats_repeat = _snapshot_and_repeats(floats, memory.opt_state, rounding)
        at_rest &= floats_repeat
    since = repeats * xp.full_like(memory.span, ended.step)
    if not depends_on_time:  # It stays in its cycle, whose period may not divide a later round.
        since = xp.where(memory.repeating_since > 0, memory.repeating_since, since)
    finite = now.size < np.inf
    # The bound is never below the factor, so that a run which starts near zero can grow.
    far = finite & (now.size > factor * xp.maximum(memory.start_size, 1)) & (now.size >= memory.params.size)
    span = xp.full_like(memory.span, ended.span)
    changes = {"params": now, "opt_state": opt_state, "before": memory.params.value, "span": span}
    return memory._replace(**changes, repeating_since=since), ~finite | at_rest, far


@blockwise
def _ran_away(loss: Array, grad: Array, memory: Memory) -> Array:
    # The loss and the gradient must have grown too: a minimiser can be far away.
    now, first = (abs(each.astype(grad.dtype)) for each in (loss, memory.start_loss))
    return ~(now <= _ESCAPE_FACTOR * first) & ~(largest(grad) < memory.start_gradient)


def _snapshot_and_repeats(value: Array, old: Snapshot, rounding: float) -> tuple[Snapshot, Array]:
    """The new snapshot, and whether every entry equals the old one to rounding, or has decayed to nothing."""
    size = largest(value)
    peak = arrays.namespace(value).maximum(old.peak, size)

    def repeats(new: Array, old: Array, peak: Array) -> Array:
        magnitude, change = abs(new), abs(new - old)
        dying = (magnitude <= abs(old) + underflow_level(new.dtype)) & (change <= _NEGLIGIBLE * peak[:, None])
        return (change <= rounding * magnitude) | dying | (new == old)

    return Snapshot(value, size, peak), arrays.holds_in_every_column(repeats, value, old.value, peak)


def _optimizer_floats(cells: Cells) -> Array | None:
    leaves = jax.tree.leaves(cells.carry.state.opt_state)
    floats = [leaf for leaf in leaves if leaf.size and jnp.issubdtype(leaf.dtype, jnp.floating)]
    return arrays.as_rows(floats) if floats and flat_runs.training_of(cells).stops_at_rest else None
