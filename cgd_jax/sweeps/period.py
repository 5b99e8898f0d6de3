"""The period with which a run ends."""

import dataclasses
import functools
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax

from cgd_jax._core import PyTree, trees
from cgd_jax._core.checks import as_count
from cgd_jax._core.precision import underflow_level, widen
from cgd_jax.run import Run, take_step
from cgd_jax.sweeps.lyapunov import state_floats


class _Tolerances(NamedTuple):
    """A loose test of the first return proposes the period, and a strict test of every later one confirms it.

    With one tolerance, a run that spirals in on a 2-cycle would show period 4 on the way.
    """

    first_return: float  # as a share of the amplitude. Also the least amplitude that rounding cannot explain
    every_return: float  # as a share of the amplitude
    rest: float  # the amplitude at rest, as a share of the distance travelled


_FLOAT64, _FLOAT32 = _Tolerances(1e-6, 1e-9, 1e-6), _Tolerances(1e-3, 2e-5, 1e-4)
_ROUNDING_ULPS = 8
_PERTURBATION = 1 / 32
_PERTURBED_STEPS = 6  # Rounding can wipe out one perturbation of a chaotic run, where its path contracts.


class _Recurrence(NamedTuple):
    """How the run returns to a reference point, which is its state 2·`span` steps before the end."""

    reference: list[PyTree]  # the parameters, then each array of the state. Before `first_step` it is the start
    travel: list[jax.Array]  # the furthest that each has been from its reference
    amplitude: jax.Array  # the same for the parameters, since `first_step`
    swings: PyTree  # that amplitude, for each parameter
    reach: PyTree  # the largest size that each parameter has had
    return_error: jax.Array  # the furthest that they have been after a whole number of periods
    began_on_cycle: jax.Array  # they have come back to their start exactly
    period: jax.Array  # the lag of the first return, or 0
    due: jax.Array  # the lag of the next
    early_sizes: PyTree  # each parameter's largest size in the first `span` steps
    late_sizes: PyTree  # and in the second
    first_step: jax.Array
    span: jax.Array


@dataclasses.dataclass(frozen=True)
class Period:
    """Record the least period with which the run ends: 1 at rest, and NaN if it does not repeat, or not yet.

    It watches the last 2·`longest` steps. In them the parameters must stay still, or come back at every multiple of
    the period together with the optimiser's state. None may be growing, however small, since that would end it.

    Args:
        longest: The longest period to look for. It is at most a quarter of the steps.

    Example:
        >>> import optax, cgd_jax
        >>> make_run = lambda beta: cgd_jax.Run(lambda x: x**2 / 2, 1.0, optax.sgd(1.0, momentum=beta))
        >>> cgd_jax.sweep(make_run, {"beta": [0.5, 1.0]}, 200, observe={"p": cgd_jax.Period()}).p.values.tolist()
        [1.0, 6.0]
    """

    longest: int = 64
    needs_whole_run: ClassVar[bool] = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "longest", as_count("longest", self.longest))

    def init(self, run: Run, steps: jax.Array) -> _Recurrence:
        reference, span = [run.params, *state_floats(run)], jnp.minimum(self.longest, steps // 4)
        travel = [jnp.zeros_like(trees.largest(part)) for part in reference]
        return _Recurrence(
            reference=reference,
            travel=travel,
            **dict.fromkeys(("amplitude", "return_error", "began_on_cycle"), travel[0]),
            **dict.fromkeys(("swings", "reach", "early_sizes", "late_sizes"), optax.tree.zeros_like(run.params)),
            period=jnp.int32(0),
            due=jnp.int32(0),
            first_step=run.step + steps - 2 * span,
            span=span,
        )

    def update(self, state: _Recurrence, run: Run) -> _Recurrence:
        return _take_in(state, [run.params, *state_floats(run)], run.step, _tolerances(run).first_return)

    def result(self, state: _Recurrence, run: Run) -> jax.Array:
        state, limits, size = self.update(state, run), _tolerances(run), trees.largest(run.params)
        ulps = _ROUNDING_ULPS * float(jnp.finfo(size.dtype).eps)
        rests = state.amplitude <= limits.rest * state.travel[0] + ulps * size
        # One parameter that has travelled far must not hide the cycle of another.
        rests &= ~exceeds_envelope(state.swings, state.reach, limits.first_return)
        cycles = _cycles(state, run, ulps) & (state.amplitude > ulps * size)
        # A parameter may still rise by about as much as the run is still settling.
        settling = jnp.where(rests, state.amplitude, state.return_error) / jnp.maximum(size, state.travel[0])
        allowed_rise = 10 * (jnp.where(settling > 0, settling, 0) + ulps)
        grows = exceeds_envelope(state.late_sizes, state.early_sizes, 1 + allowed_rise)
        is_whole = (state.span > 0) & (run.step >= state.first_step + 2 * state.span) & (size < jnp.inf)
        period = jnp.where(rests, 1, state.period).astype(size.dtype)
        return jnp.where(is_whole & (rests | cycles) & ~grows, period, jnp.nan)


@functools.partial(jax.jit, static_argnums=3)  # so that it is traced once, and not at every sweep
def _take_in(state: _Recurrence, now: list[PyTree], step: jax.Array, near: float) -> _Recurrence:
    """Take in the parameters and the arrays of the state, as they are `now`."""
    params, lag = now[0], step - state.first_step
    offsets = optax.tree.sub(now, state.reference)
    gaps = list(map(trees.largest, offsets))
    travel = jax.tree.map(jnp.maximum, state.travel, gaps)
    state_gaps = zip(gaps[1:], travel[1:], strict=True)
    state_is_away = jnp.array([False, *(gap > near * most for gap, most in state_gaps)]).any()
    amplitude = jnp.where(lag > 0, jnp.maximum(state.amplitude, gaps[0]), 0)
    is_first = (state.period == 0) & (lag <= state.span) & (gaps[0] < near * amplitude) & ~state_is_away
    period = jnp.where(is_first, lag, state.period)
    is_due = is_first | ((lag > 0) & (lag == state.due))
    error = jnp.where(state_is_away, jnp.inf, jnp.maximum(state.return_error, gaps[0]))
    is_back_at_start = (lag <= 0) & (gaps[0] == 0) & (travel[0] > 0)
    return state._replace(
        reference=optax.tree.where(lag == 0, optax.tree.cast_like(now, state.reference), state.reference),
        travel=travel,
        amplitude=amplitude,
        swings=extend_envelope(state.swings, optax.tree.cast_like(offsets[0], params), lag > 0),
        reach=extend_envelope(state.reach, params, True),
        return_error=jnp.where(is_due, error, state.return_error),
        began_on_cycle=jnp.where(is_back_at_start, 1, state.began_on_cycle),
        period=period,
        due=jnp.where(is_due, lag + period, state.due),
        early_sizes=extend_envelope(state.early_sizes, params, (lag >= 0) & (lag <= state.span)),
        late_sizes=extend_envelope(state.late_sizes, params, lag > state.span),
    )


def _cycles(state: _Recurrence, run: Run, ulps: float) -> jax.Array:
    """Has the run come back at every multiple of its period, on a cycle that rounding does not explain?"""
    limits = _tolerances(run)
    # A parameter that stands still adds no rounding to the cycle, however large it is.
    moving = jax.tree.map(lambda size, swing: jnp.where(swing > ulps * size, size, 0), state.late_sizes, state.swings)
    size = trees.largest(moving)
    is_large = state.amplitude > limits.first_return * size
    returns = (state.period > 0) & (state.return_error <= limits.every_return * state.amplitude + ulps * size)
    # Chaos in float32 can fall onto a short cycle, which only rounding sustains.
    attracts = _attracts(run, state, limits.first_return * state.amplitude, size)
    return is_large & returns & ((state.began_on_cycle > 0) | attracts)


def _attracts(run: Run, state: _Recurrence, distance: jax.Array, size: jax.Array) -> jax.Array:
    """Does a copy that is perturbed by a small part of `distance` come back within it in size, after every period?"""
    directions = trees.random_like(run.params)

    def step(taken: jax.Array, copy: tuple[PyTree, PyTree, jax.Array]) -> tuple[PyTree, PyTree, jax.Array]:
        params, opt_state, has_stayed = copy
        share = jnp.where(taken < _PERTURBED_STEPS, _PERTURBATION * distance, 0)
        # The change is in proportion to each entry, so that one which has died out is not revived.
        changes = jax.tree.map(lambda w, z: share * z * jnp.clip(w / size, -1, 1), params, directions)
        params = optax.apply_updates(params, changes)
        after = take_step(run.replace(params=params, opt_state=opt_state, step=run.step + taken)).run
        gap = trees.largest(jax.tree.map(lambda a, b: jnp.abs(a) - jnp.abs(b), after.params, run.params))
        is_due = jax.lax.rem(taken + 1, jnp.maximum(state.period, 1)) == 0
        return after.params, after.opt_state, has_stayed & (~is_due | (gap <= distance))

    return jax.lax.fori_loop(0, state.due, step, (run.params, run.opt_state, jnp.array(True)))[-1]


def extend_envelope(envelope: PyTree, params: PyTree, counts: jax.Array | bool) -> PyTree:
    """Each entry's largest size, with `params` taken in if it `counts`."""
    return jax.tree.map(lambda most, w: jnp.where(counts & (jnp.abs(w) > most), jnp.abs(w), most), envelope, params)


def exceeds_envelope(params: PyTree, envelope: PyTree, factor: jax.Array | float) -> jax.Array:
    """Is some entry more than `factor` times its `envelope`?"""

    def any_entry(w: jax.Array, most: jax.Array) -> jax.Array:
        return jnp.any(widen(jnp.abs(w)) > factor * widen(most) + underflow_level(widen(w).dtype))

    return jax.tree.reduce(jnp.logical_or, jax.tree.map(any_entry, params, envelope))


def _tolerances(run: Run) -> _Tolerances:
    return _FLOAT64 if all(leaf.dtype == jnp.float64 for leaf in jax.tree.leaves(run.params)) else _FLOAT32
