"""How a run ended.

A run gets a label other than `diverged` or `undecided` only if it passes three tests. It has all but stopped,
or its parameters repeat. A slightly perturbed copy of it stays close, which shows that rounding did not put it
there. And, if it is at rest, a Newton step shows how far it is from a stationary point.

Distances are relative to the scales of a `Neighbourhood`.
"""

import dataclasses
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cgd_jax._core.precision import underflow_level
from cgd_jax.sweeps import reviews
from cgd_jax.sweeps.engine.blocks import Round
from cgd_jax.sweeps.engine.cells import Cells
from cgd_jax.sweeps.engine.tiles import Measurement, largest_entry
from cgd_jax.sweeps.labels import Label
from cgd_jax.sweeps.reviews import BATCHES, ESCAPE_FACTOR, Memory
from cgd_jax.sweeps.rounds import FIRST_SPAN
from cgd_jax.sweeps.stationarity import Neighbourhood, find_zero, nearness, nudged

_DRIFT = 0.1  # × `near`: how far a run at rest may move, at its last speed, in as many steps again
_PERTURBATION = 1 / 32  # × `near`. Momentum can magnify a perturbation 32 times before it decays
_CHECK_STEPS = (1, 13, 48)  # the steps after which the perturbed copy is looked at. Growth of 8% a step shows by then
_UNEVEN_CHECK_STEPS = (1, 2, 3, 5, 8, 13, 21, 48)  # for a run that depends on the time, and so can pause
# Rounding can wipe out one perturbation of a chaotic run, where its path contracts for a few steps. So a cycle is
# perturbed again at each of these steps, which fall in different phases, and must be back at the last.
_CYCLE_STEPS = (48, 51, 151, 251, 480)
_PHASE_STEPS = (0, 3, 7)  # It must stay back over these, since chaos in narrow bands looks like a cycle at one phase.
# Noise makes a run grow by fits and starts. It is far out once a quadratic loss would have grown by the whole factor.
_NOISY_FAR = ESCAPE_FACTOR**0.5
_LEAST_SURE_AMPLITUDE = 0.03  # relative. No rounding sustains a cycle this large
_LEAST_SURE_ULPS = 16  # of the largest parameter. Its rounding can shake the others by less than this


class Outcome(Label):
    """How a run of a sweep ended.

    - `converged`: at rest near a stationary point of the loss.
    - `stalled`: at rest at a fixed point of the optimiser that is far from any stationary point.
    - `periodic`: on a cycle with a period of 2 or more.
    - `diverged`: non-finite, or its loss is a million times what it was and its parameters have grown too.
    - `undecided`: none of these could be shown within the steps given.
    """

    converged = 0
    stalled = 1
    periodic = 2
    diverged = 3
    undecided = 4


@dataclasses.dataclass(frozen=True)
class Judge:
    """The rules of `sweep`: stop the runs that have diverged or that repeat, and give each an `Outcome`."""

    remember = staticmethod(reviews.first_memory)
    review = staticmethod(reviews.review)

    def report(self, cells: Cells, memory: Memory, last: Round) -> dict[str, Any]:
        epsilon, has_batches, measured = cells.training.epsilon, cells.training.has_batches, cells.measure()
        numbers = {"near": nearness(epsilon), "epsilon": epsilon, "span": float(last.span)}
        numbers["far"] = _NOISY_FAR if has_batches else ESCAPE_FACTOR
        travel, ending = cells.each(_look_at_end, memory, measured, cells.carry.taken, **numbers)
        ending, loss, grad_norm = cells.fetch(ending), measured.loss, measured.grad_norm
        del measured
        # Minibatch noise moves a run in and out, so a fall since the last review does not show that it is coming back.
        is_leaving = ending.is_far & (ending.is_outbound | has_batches)
        diverged = ending.has_blown_up | reviews.ran_away(cells.where(is_leaving & ~ending.has_blown_up), memory.start)
        outcome = np.where(diverged, np.int8(Outcome.diverged), np.int8(Outcome.undecided))
        if settling := cells.where(~diverged & (ending.is_slow | ending.repeats)):
            around = Neighbourhood(cells.position, memory.start.position, memory.past.reach, travel)
            for label, holds in _label_settling(settling, memory, around, ending, last.step).items():
                outcome[holds] = label
        outputs = {"outcome": outcome, "steps": cells.carry.taken, "loss": loss, "grad_norm": grad_norm}
        return outputs | {"start_loss": memory.start.loss} | cells.observe()


class _Ending(NamedTuple):
    has_blown_up: Any  # something is not finite, or the loss alone shows divergence
    is_far: Any
    is_outbound: Any
    is_slow: Any
    repeats: Any
    began_on_cycle: Any
    has_no_loss: Any
    one_moves: Any  # the next step moves some parameter by more than `near` of its own reach
    one_swings: Any  # and by more than any rounding could


class _Departure(NamedTuple):
    """How far a perturbed copy is from where its run ended."""

    has_left: Any
    is_beyond_rounding: Any
    is_back: Any


def _look_at_end(
    memory: Memory, measured: Measurement, taken: jax.Array, *, near: Any, epsilon: Any, span: Any, far: Any
) -> tuple[jax.Array, _Ending]:
    """The furthest that any parameter has travelled, and the first tests."""
    start, past, dtype = memory.start, memory.past, memory.position.dtype
    loss = measured.loss.astype(dtype)
    is_finite = (past.size < jnp.inf) & (measured.slope < jnp.inf) & jnp.isfinite(loss)
    # A quadratic loss grows by this much on the way out. A deep network's does while its weights are still small.
    has_soared = loss > ESCAPE_FACTOR**2 * jnp.maximum(jnp.abs(start.loss.astype(dtype)), 1)
    around = Neighbourhood(memory.position, start.position, past.reach, largest_entry(memory.position - start.position))
    drift = largest_entry((memory.position - memory.before) / around.unit)
    next_move, repeats = jnp.abs(measured.update), past.repeating_since > 0
    sure_move = jnp.maximum(_LEAST_SURE_AMPLITUDE * past.reach, _LEAST_SURE_ULPS * epsilon * past.size)
    ending = _Ending(
        has_blown_up=~is_finite | has_soared,
        is_far=reviews.is_far(past.size, start, far),
        is_outbound=past.size >= largest_entry(memory.before),
        is_slow=drift <= _DRIFT * near * span / taken.astype(dtype),
        repeats=repeats,
        began_on_cycle=repeats & ((past.repeating_since <= FIRST_SPAN) | (around.travel == 0)),
        has_no_loss=loss == 0,
        one_moves=jnp.any(next_move > near * past.reach + underflow_level(dtype)),
        one_swings=jnp.any(next_move > sure_move),
    )
    return around.travel, ending


@dataclasses.dataclass(frozen=True)
class _Probe:
    """Perturbs copies of the runs that have ended at `steps`, takes them further, and sees where they go."""

    around: Neighbourhood
    repeating_since: Any
    is_free: np.ndarray
    steps: int
    epsilon: float

    @property
    def perturbation(self) -> float:
        return max(_PERTURBATION * nearness(self.epsilon), self.epsilon)

    def perturbed(self, copy: Cells, sized_by: Any) -> Cells:
        return copy.moved_to(
            copy.each(nudged, copy.position, sized_by, self.is_free, share=self.perturbation, phase=0.0)
        )

    def advance(self, copy: Cells, first: int, last: int) -> Cells:
        return copy.advance(self.steps + first, self.steps + last)

    def follow(self, copy: Cells, original: Cells, checks: tuple[int, ...]) -> tuple[Cells, list[_Departure]]:
        """The copy after the last of the `checks`, and its departure at each."""
        seen = []
        for first, last in itertools.pairwise((0, *checks)):
            copy = self.advance(copy, first, last)
            seen.append(self.departure(copy, original))
        return copy, seen

    def departure(self, copy: Cells, original: Cells) -> _Departure:
        around, tolerance = self.around._replace(center=original.position), len(_CYCLE_STEPS) * self.perturbation
        numbers = {"near": nearness(self.epsilon), "epsilon": self.epsilon, "tolerance": tolerance}
        return copy.fetch(copy.each(_departure, around, copy.position, self.repeating_since, **numbers))


def _label_settling(
    cells: Cells, memory: Memory, around: Neighbourhood, ending: _Ending, steps: int
) -> dict[Outcome, np.ndarray]:
    """Perturb the runs that are slow or repeat, and find those that get each label."""
    training = cells.training
    # A run that began on an unstable point or cycle is held there by exact arithmetic, not by luck.
    probe = _Probe(around, memory.past.repeating_since, ~ending.began_on_cycle, steps, training.epsilon)
    checks = _UNEVEN_CHECK_STEPS if training.depends_on_time else _CHECK_STEPS
    copy, seen = probe.follow(probe.perturbed(cells, around.start), cells, checks)
    rests = ~ending.one_moves & ~np.any([each.has_left for each in seen], 0)
    labels = {}
    if not training.has_batches and (repeating := cells.where(ending.repeats & ~rests)):
        # A cycle shows its amplitude at once, unless the run can pause. What shows only later may be the perturbation
        # growing, so such a run is followed unperturbed.
        early = probe.follow(repeating, cells, checks[:-1])[1] if training.depends_on_time else seen[:1]
        swings = ending.one_swings | np.any([each.has_left & each.is_beyond_rounding for each in early], 0)
        if cycling := repeating.where(swings):
            labels[Outcome.periodic] = _keeps_cycle(probe, copy.where(cycling.mask), cycling)
    del copy
    if resting := cells.where(rests):
        labels |= _label_resting(resting, memory, around, ending)
    return labels


def _keeps_cycle(probe: _Probe, copy: Cells, original: Cells) -> np.ndarray:
    """Which copies come back to the cycle of their run, although they are perturbed again and again."""
    for first, last in itertools.pairwise(_CYCLE_STEPS):
        copy = probe.advance(probe.perturbed(copy, copy.position), first, last)
    is_back = copy.mask & probe.departure(copy, original).is_back
    for first, last in itertools.pairwise(_PHASE_STEPS):
        copy, original = probe.advance(copy, first, last), probe.advance(original, first, last)
        is_back &= probe.departure(copy, original).is_back
    return is_back


def _departure(
    around: Neighbourhood, position: jax.Array, since: jax.Array, *, near: Any, epsilon: Any, tolerance: Any
) -> _Departure:
    move = position - around.center
    distance = largest_entry(move / around.unit)
    # An amplitude that decays by less than a unit in the last place each step stops decaying.
    sustained_by_rounding = jnp.minimum(epsilon * since, _LEAST_SURE_AMPLITUDE)
    is_back = (distance <= tolerance) & jnp.all(around.is_small(move))
    return _Departure(distance > near, distance > sustained_by_rounding, is_back)


def _label_resting(cells: Cells, memory: Memory, around: Neighbourhood, ending: _Ending) -> dict[Outcome, np.ndarray]:
    def gradient(runs: Cells) -> Any:
        return runs.measure(BATCHES).gradient

    is_full_batch, near = not cells.training.has_batches, nearness(cells.training.epsilon)
    found = find_zero(gradient, cells, around, rises=True)
    labels = {}
    if near_zero := cells.where(found.near):
        inputs = memory, found.significant, found.flat, gradient(near_zero.moved_to(around.start))
        will_move, was_lost = cells.fetch(cells.each(_doubts, *inputs, near=near))
        # A gradient that has become exactly zero nearby may have underflowed. Then only a loss of zero shows a minimum.
        is_on_plateau = was_lost & ~(ending.has_no_loss & is_full_batch)
        labels[Outcome.converged] = found.near & ~will_move & ~is_on_plateau
    if is_full_batch and (far := cells.where(found.far)):
        labels[Outcome.stalled] = find_zero(lambda runs: runs.measure().update, far, around, rises=False).near
    return labels


def _doubts(memory: Memory, significant: Any, flat: Any, first_gradient: Any, *, near: Any) -> tuple[Any, Any]:
    """Whether a real gradient keeps some entry growing, however small it is, and whether the gradient has vanished."""
    limit = (1 + near) * jnp.abs(memory.before) + underflow_level(memory.position.dtype)
    had_none = largest_entry(first_gradient) == 0
    return jnp.any((jnp.abs(memory.position) > limit) & significant), jnp.any(flat & ((first_gradient != 0) | had_none))
