"""How a run ended.

A run gets a label other than `diverged` or `undecided` only if it passes three tests. It has all but stopped,
or its parameters repeat. A slightly perturbed copy of it stays close, which shows that rounding did not put it
there. And, if it is at rest, a Newton step shows how far it is from a stationary point.

Distances are relative: each entry's is divided by its `unit`, the larger of its size and the distance that the run
has travelled. `near` is the relative distance within which two points count as one.
"""

from typing import Any

import numpy as np

from cgd_jax._core.precision import underflow_level
from cgd_jax.sweeps import flat_runs, reviews
from cgd_jax.sweeps.engine import arrays
from cgd_jax.sweeps.engine.arrays import Array, blockwise, largest
from cgd_jax.sweeps.engine.cells import Cells
from cgd_jax.sweeps.engine.program import FIRST_SPAN
from cgd_jax.sweeps.labels import Label
from cgd_jax.sweeps.stationarity import Neighbourhood, ZeroSearch, find_zero, perturbed

_LEAST_NEAR = 1e-6
_SHARE_OF_TRAVEL = 0.05  # A run that has hardly moved is not near its goal just because its parameters are large.
_DRIFT = 0.1  # × `near`: how far a run at rest may move, at its last speed, in as many steps again
_PERTURBATION = 1 / 32  # × `near`. Momentum can magnify a perturbation 32 times before it decays
_CHECK_STEPS = (1, 13, 48)  # the steps after which the perturbed copy is looked at. Growth of 8% a step shows by then
_UNEVEN_CHECK_STEPS = (1, 2, 3, 5, 8, 13, 21, 48)  # for a run that depends on the time, and so can pause
_CYCLE_STEPS = 480
_LEAST_SURE_AMPLITUDE = 0.03  # relative. No rounding sustains a cycle this large


class Outcome(Label):
    """How a run of a sweep ended.

    - `converged`: at rest near a stationary point of the loss.
    - `stalled`: at rest at a fixed point of the optimiser that is far from any stationary point.
    - `periodic`: on a cycle with a period of 2 or more.
    - `diverged`: non-finite, or a million times larger than at the start.
    - `undecided`: none of these could be shown within the steps given.
    """

    converged = 0
    stalled = 1
    periodic = 2
    diverged = 3
    undecided = 4


def last_span(steps: int) -> int:
    """The length of the last round: about an eighth of the run, and a multiple of as many periods as can be."""
    if steps >= 480:
        return 120 * 2 ** max(0, (steps // 960).bit_length() - 1)
    return next((span for span in (24, 12, 4) if 8 * span <= steps), min(steps, 2))


def judge(cells: Cells, steps: int) -> dict[str, Any]:
    """The outcome of each finished run, with the other outputs. None took more than `steps`."""
    near = max(flat_runs.epsilon(cells) ** 0.5 / 2, _LEAST_NEAR)
    loss, grad = flat_runs.loss_and_gradient(cells)
    outcome, grad_norm, settling = _first_test(loss, grad, cells.memory, cells.steps, near)
    if (rows := cells.select(settling)).count:
        found = _judge_settling(cells.take(rows), arrays.take(loss, rows.index), steps, near)
        outcome = arrays.put(outcome, rows.index, found)
    start_loss = cells.memory.start_loss
    return {"outcome": outcome, "steps": cells.steps, "loss": loss, "grad_norm": grad_norm, "start_loss": start_loss}


@blockwise
def _first_test(
    loss: Array, grad: Array, memory: reviews.Memory, steps: Array, near: float
) -> tuple[Array, Array, Array]:
    """The outcome if it is `diverged`, the gradient's norm, and which runs are slow or repeat."""
    xp, gradient_size, now = arrays.namespace(grad), largest(grad), memory.params
    diverged = memory.ran_away | ~(
        (now.size < np.inf) & (gradient_size < np.inf) & (abs(loss.astype(gradient_size.dtype)) < np.inf)
    )
    # Scaled, so that the squares neither underflow nor overflow.
    scale = xp.where((gradient_size > 0) & (gradient_size < np.inf), gradient_size, 1)
    grad_norm = scale * xp.sqrt(xp.square(grad / scale[:, None]).sum(1))
    # This sum bounds every entry's `unit`, so the cheap test here keeps every run that the exact one would.
    limit = _drift_limit(memory, steps, near) * (now.size + memory.start_size)
    slow = arrays.holds_in_every_column(
        lambda a, b, limit: abs(a - b) <= limit[:, None], now.value, memory.before, limit
    )
    return _labelled(diverged, Outcome.diverged.value), grad_norm, ~diverged & (slow | (memory.repeating_since > 0))


def _drift_limit(memory: reviews.Memory, steps: Array, near: float) -> Array:
    """The relative distance that a run at rest may have moved in its last round. NaN if it has taken no step."""
    return _DRIFT * near * memory.span.astype(memory.start.dtype) / steps.astype(memory.start.dtype)


def _judge_settling(cells: Cells, loss: Array, steps: int, near: float) -> Array:
    training, epsilon = flat_runs.training_of(cells), flat_runs.epsilon(cells)
    perturbation = max(_PERTURBATION * near, epsilon)
    around, slow = _neighbourhood(cells.memory, cells.steps, near)
    point, amplitude, outcome = _perturb(around, cells.memory, perturbation)
    copy, checks, amplitudes = (
        flat_runs.moved_to(cells, point),
        _UNEVEN_CHECK_STEPS if training.depends_on_time else _CHECK_STEPS,
        [amplitude],
    )
    for first, last in zip([0, *checks], checks, strict=False):
        copy = copy.advance(steps + first, steps + last)
        amplitudes.append(_largest_amplitude(amplitudes[-1], around, flat_runs.position(copy)))
    # A cycle shows its amplitude at once. Movement that shows only later is the perturbation growing.
    own_amplitude = amplitudes[-2] if training.depends_on_time else amplitudes[1]
    rests, cycles = _at_rest_or_cycling(
        amplitudes[-1], own_amplitude, slow, cells.memory.repeating_since, near, epsilon
    )
    if not training.has_batches and (rows := cells.select(cycles)).count:
        end = flat_runs.position(copy.take(rows).advance(steps + checks[-1], steps + _CYCLE_STEPS))
        outcome = arrays.put(outcome, rows.index, _cycle_outcome(arrays.take(around, rows.index), end, perturbation))
    if (rows := cells.select(rests)).count:
        found = _judge_at_rest(cells.take(rows), arrays.take(around, rows.index), arrays.take(loss, rows.index), near)
        outcome = arrays.put(outcome, rows.index, found)
    return outcome


@blockwise
def _neighbourhood(memory: reviews.Memory, steps: Array, near: float) -> tuple[Neighbourhood, Array]:
    """What counts as near each run's end, and whether the run has all but stopped."""
    params, xp = memory.params.value, arrays.namespace(steps)
    travel = largest(params - memory.start)[:, None]
    extent = xp.maximum(abs(params), abs(memory.start))
    unit = xp.maximum(extent, xp.maximum(travel, underflow_level(params.dtype)))
    around = Neighbourhood(params, extent, unit, xp.minimum(near * unit, _SHARE_OF_TRAVEL * travel))
    is_slow = largest((params - memory.before) / unit) <= _drift_limit(memory, steps, near)
    # What moves a run that has repeated is rounding, which does not add up.
    return around, is_slow | (memory.repeating_since > 0)


@blockwise
def _perturb(around: Neighbourhood, memory: reviews.Memory, perturbation: float) -> tuple[Array, Array, Array]:
    xp, since = arrays.namespace(around.center), memory.repeating_since
    # A run that began on an unstable point or cycle is held there by exact arithmetic, not by luck.
    began_on_cycle = (since > 0) & ((since <= FIRST_SPAN) | (around.center == memory.start).all(1))
    point = perturbed(around.center, around.extent * ~began_on_cycle[:, None], perturbation)
    return point, xp.zeros_like(point[:, 0]), xp.full(len(point), Outcome.undecided, np.int8)


@blockwise
def _largest_amplitude(amplitude: Array, around: Neighbourhood, params: Array) -> Array:
    return arrays.namespace(amplitude).maximum(amplitude, largest((params - around.center) / around.unit))


@blockwise
def _at_rest_or_cycling(
    amplitude: Array, own_amplitude: Array, slow: Array, since: Array, near: float, epsilon: float
) -> tuple[Array, Array]:
    """Which runs are at rest, and which may be on a cycle."""
    # An amplitude that decays by less than a unit in the last place each step stops decaying.
    sustained_by_rounding = arrays.namespace(amplitude).minimum(epsilon * since, _LEAST_SURE_AMPLITUDE)
    return slow & (amplitude <= near), (since > 0) & (own_amplitude > near) & (own_amplitude > sustained_by_rounding)


@blockwise
def _cycle_outcome(around: Neighbourhood, end: Array, perturbation: float) -> Array:
    returned = largest((end - around.center) / around.unit) <= 2 * perturbation
    return _labelled(returned, Outcome.periodic.value)


def _judge_at_rest(cells: Cells, around: Neighbourhood, loss: Array, near: float) -> Array:
    training, epsilon, memory = flat_runs.training_of(cells), flat_runs.epsilon(cells), cells.memory
    found = find_zero(flat_runs.gradient_at, cells, around, near, epsilon)
    outcome, on_a_plateau = _rest_outcome(found, around.center, memory, near)
    if (rows := cells.select(on_a_plateau)).count:
        flat, start, loss = arrays.take((found.flat, memory.start, loss), rows.index)
        first_grad = flat_runs.gradient_at(cells.take(rows), start)
        outcome = arrays.put(outcome, rows.index, _plateau_outcome(flat, first_grad, loss, not training.has_batches))
    if not training.has_batches and (rows := cells.select(found.far)).count:
        fixed = find_zero(
            flat_runs.negative_update_at, cells.take(rows), arrays.take(around, rows.index), near, epsilon
        ).near
        outcome = arrays.put(outcome, rows.index, _labelled(fixed, Outcome.stalled.value))
    return outcome


@blockwise
def _rest_outcome(found: ZeroSearch, params: Array, memory: reviews.Memory, near: float) -> tuple[Array, Array]:
    # However small an entry is, it will end the rest if a real gradient keeps it growing.
    growing = abs(params) > (1 + near) * abs(memory.before) + underflow_level(params.dtype)
    converged = found.near & ~(growing & found.significant).any(1)
    return _labelled(converged, Outcome.converged.value), converged & found.flat.any(1)


@blockwise
def _plateau_outcome(flat: Array, first_grad: Array, loss: Array, is_full_batch: bool) -> Array:
    """A gradient that has become exactly zero nearby may have underflowed. Then only a loss of zero shows a minimum."""
    lost = (flat & (first_grad != 0)).any(1) | (first_grad == 0).all(1)
    return _labelled(~lost | ((loss == 0) & is_full_batch), Outcome.converged.value)


@blockwise
def _labelled(holds: Array, label: int) -> Array:
    return arrays.namespace(holds).where(holds, label, Outcome.undecided.value).astype(np.int8)
