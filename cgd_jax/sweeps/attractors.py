"""Observers of what a run settles into: its largest Lyapunov exponent, and its period.

Both treat the parameters and the optimiser's floating-point state as one dynamical system.
"""

import dataclasses
import math
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax

from cgd_jax._core import trees
from cgd_jax._core.checks import as_count
from cgd_jax._core.linear_step import UpdatePoint, is_float, linearize_step, update_at
from cgd_jax._core.precision import underflow_level, widen
from cgd_jax.curvature.products import with_true_second_derivative
from cgd_jax.run import PyTree, Run, take_step


class _Tangent(NamedTuple):
    """A perturbation of the run, whose true size is `_rescaling(...) ** rescalings` times larger."""

    params: PyTree
    floats: list[jax.Array]
    rescalings: jax.Array
    first_size: jax.Array  # at `measured_from`
    follows_from: jax.Array
    measured_from: jax.Array


@dataclasses.dataclass(frozen=True)
class Lyapunov:
    """Record the largest Lyapunov exponent: the mean growth, in nats a step, of a small change to the run.

    It is positive for chaos, negative at a stable point or cycle, and zero where minimisers lie side by side. With
    minibatches it compares two runs that see the same batches. It is NaN for a run that diverged.

    Args:
        burn_in: The share of the steps that is left out, so that the run can settle first.

    Example:
        >>> import optax, cgd_jax
        >>> make_run = lambda a: cgd_jax.Run(lambda w: (w**2 - a) ** 2 / 4, 0.5, optax.sgd(1.0))
        >>> observe = {"exponent": cgd_jax.Lyapunov(), "period": cgd_jax.Period()}
        >>> result = cgd_jax.sweep(make_run, {"a": [0.25, 1.1, 1.5]}, steps=2000, observe=observe)
        >>> (result.exponent > 0).values.tolist(), result.period.values.tolist()
        ([False, False, True], [1.0, 2.0, nan])
    """

    burn_in: float = 0.5
    needs_whole_run: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if not 0 <= self.burn_in < 1:
            raise ValueError(f"burn_in is a share of the steps, at least 0 and below 1, got {self.burn_in}.")

    def init(self, run: Run, steps: jax.Array) -> _Tangent:
        skipped, zero = (jnp.float32(steps) * self.burn_in).astype(jnp.int32), jnp.zeros_like(trees.largest(run.params))
        # The state is perturbed only through the parameters: a constant in it, such as a rate, would never shrink.
        floats = optax.tree.zeros_like(_floats(run))
        # In the second half of the burn-in the tangent turns towards the direction that grows fastest.
        return _Tangent(trees.random_like(run.params), floats, zero, zero, run.step + skipped // 2, run.step + skipped)

    def update(self, state: _Tangent, run: Run) -> _Tangent:
        size, base, begins = _size(state), _rescaling(run), run.step == state.measured_from
        follows = run.step >= state.follows_from
        # Powers of two keep it in range exactly, and need no logarithm.
        is_large, is_small = size > base, size < 1 / base
        factor = jnp.where(is_large, 1 / base, jnp.where(is_small, base, 1.0))
        old = optax.tree.cast_like(optax.tree.scale(factor, state[:2]), state[:2])
        params, floats = optax.tree.where(follows, _pushed_forward(run, *old), old)
        rescalings = jnp.where(begins, 0, state.rescalings) + jnp.where(is_large, 1, jnp.where(is_small, -1, 0))
        return _Tangent(params, floats, rescalings, jnp.where(begins, size, state.first_size), *state[-2:])

    def result(self, state: _Tangent, run: Run) -> jax.Array:
        size, steps = _size(state), run.step - state.measured_from
        growth = jnp.log(size) - jnp.log(state.first_size) + state.rescalings * math.log(_rescaling(run))
        exponent = jnp.where(size == 0, -jnp.inf, growth / steps.astype(size.dtype))
        return jnp.where((steps > 0) & trees.all_finite(run.params), exponent, jnp.nan)


def _pushed_forward(run: Run, d_params: PyTree, d_floats: list[jax.Array]) -> tuple[PyTree, list[jax.Array]]:
    """The step's Jacobian times a tangent."""
    leaves, structure = jax.tree.flatten(run.opt_state)
    value_fn = with_true_second_derivative(run.value_fn())

    def update(point: UpdatePoint) -> tuple[PyTree, list[jax.Array]]:
        return update_at(run.optimizer, structure, point, point.keywords(value_fn))

    at = UpdatePoint(None, list(map(jnp.asarray, leaves)), run.params, None, run.step)
    d_params, d_floats = optax.tree.cast_like((d_params, d_floats), (run.params, _floats(run)))
    step, d_grad = linearize_step(value_fn, update, at, d_params, d_floats)
    d_params = optax.tree.add(d_params, step.d_updates)
    # Adam's square root has no derivative at an entry that the loss has never used. Such an entry is left out.
    return jax.tree.map(lambda dw, dg: jnp.where(jnp.isnan(dw) & (dg == 0), 0, dw), d_params, d_grad), step.d_floats


def _size(tangent: _Tangent) -> jax.Array:
    # A part of the state that has no derivative matters only if it reaches the parameters.
    floats = [jnp.where(jnp.isfinite(leaf), leaf, 0) for leaf in tangent.floats]
    return trees.total(jnp.abs, (tangent.params, floats)).astype(tangent.first_size.dtype)


def _rescaling(run: Run) -> float:
    return 2.0 ** min(64, *(jnp.finfo(leaf.dtype).maxexp // 4 for leaf in jax.tree.leaves((run.params, _floats(run)))))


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


class _Recurrence(NamedTuple):
    """How the run returns to a reference point, which is its state 2·`span` steps before the end."""

    reference: list[PyTree]  # the parameters, then each array of the state. Before `first_step` it is the start
    travel: list[jax.Array]  # the furthest that each has been from its reference
    amplitude: jax.Array  # the same for the parameters, since `first_step`
    return_error: jax.Array  # the furthest that they have been after a whole number of periods
    began_on_cycle: jax.Array  # they have come back to their start exactly
    period: jax.Array  # the lag of the first return, or 0
    due: jax.Array  # the lag of the next
    envelope: tuple[PyTree, PyTree]  # each parameter's largest size in the first `span` steps, and in the second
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
        reference, span, none = [run.params, *_floats(run)], jnp.minimum(self.longest, steps // 4), jnp.int32(0)
        travel = [jnp.zeros_like(trees.largest(part)) for part in reference]
        envelope, first_step = optax.tree.zeros_like(run.params), run.step + steps - 2 * span
        zero = travel[0]
        return _Recurrence(reference, travel, zero, zero, zero, none, none, (envelope, envelope), first_step, span)

    def update(self, state: _Recurrence, run: Run) -> _Recurrence:
        now, lag, near = [run.params, *_floats(run)], run.step - state.first_step, _tolerances(run).first_return
        gaps = [trees.largest(optax.tree.sub(*pair)) for pair in zip(now, state.reference, strict=True)]
        travel = jax.tree.map(jnp.maximum, state.travel, gaps)
        away = jnp.array([False, *(gap > near * most for gap, most in zip(gaps[1:], travel[1:], strict=True))]).any()
        amplitude = jnp.where(lag > 0, jnp.maximum(state.amplitude, gaps[0]), 0)
        is_first = (state.period == 0) & (lag <= state.span) & (gaps[0] < near * amplitude) & ~away
        period, is_due = jnp.where(is_first, lag, state.period), is_first | ((lag > 0) & (lag == state.due))
        early, late = state.envelope
        return state._replace(
            reference=optax.tree.where(lag == 0, optax.tree.cast_like(now, state.reference), state.reference),
            travel=travel,
            amplitude=amplitude,
            return_error=jnp.where(
                is_due, jnp.where(away, jnp.inf, jnp.maximum(state.return_error, gaps[0])), state.return_error
            ),
            began_on_cycle=jnp.where((lag <= 0) & (gaps[0] == 0) & (travel[0] > 0), 1, state.began_on_cycle),
            period=period,
            due=jnp.where(is_due, lag + period, state.due),
            envelope=(
                extend_envelope(early, run.params, (lag >= 0) & (lag <= state.span)),
                extend_envelope(late, run.params, lag > state.span),
            ),
        )

    def result(self, state: _Recurrence, run: Run) -> jax.Array:
        state, limits, size = self.update(state, run), _tolerances(run), trees.largest(run.params)
        ulps = _ROUNDING_ULPS * float(jnp.finfo(size.dtype).eps)
        rests = state.amplitude <= limits.rest * state.travel[0] + ulps * size
        cycles = (state.period > 0) & (state.amplitude > limits.first_return * size)
        cycles &= state.return_error <= limits.every_return * state.amplitude + ulps * size
        # Chaos in float32 can fall onto a short cycle, which only rounding sustains.
        cycles &= (state.began_on_cycle > 0) | _attracts(
            run, state.due - state.period, limits.first_return * state.amplitude
        )
        # A parameter may still rise by about as much as the run is still settling.
        settling = jnp.where(rests, state.amplitude, state.return_error) / jnp.maximum(size, state.travel[0])
        grows = exceeds_envelope(
            state.envelope[1], state.envelope[0], 1 + 10 * (jnp.where(settling > 0, settling, 0) + ulps)
        )
        is_whole = (state.span > 0) & (run.step >= state.first_step + 2 * state.span) & (size < jnp.inf)
        period = jnp.where(rests, 1, state.period).astype(size.dtype)
        return jnp.where(is_whole & (rests | cycles) & ~grows, period, jnp.nan)


def _attracts(run: Run, steps: jax.Array, distance: jax.Array) -> jax.Array:
    """Does a copy that is perturbed by a small part of `distance` stay within it in size, after whole periods?"""

    def step(taken: jax.Array, state: tuple[PyTree, PyTree]) -> tuple[PyTree, PyTree]:
        after = take_step(run.replace(params=state[0], opt_state=state[1], step=run.step + taken)).run
        return after.params, after.opt_state

    # In proportion to each entry, so that one which has died out is not revived.
    share = _PERTURBATION * distance / trees.largest(run.params)
    perturbed = jax.tree.map(
        lambda w, z: w + (share * z * w).astype(w.dtype), run.params, trees.random_like(run.params)
    )
    end, _ = jax.lax.fori_loop(0, steps, step, (perturbed, run.opt_state))
    return trees.largest(optax.tree.sub(jax.tree.map(jnp.abs, end), jax.tree.map(jnp.abs, run.params))) <= distance


def extend_envelope(envelope: PyTree, params: PyTree, counts: jax.Array) -> PyTree:
    """Each entry's largest size, with `params` taken in if it `counts`."""
    return jax.tree.map(lambda most, w: jnp.where(counts & (jnp.abs(w) > most), jnp.abs(w), most), envelope, params)


def exceeds_envelope(params: PyTree, envelope: PyTree, factor: jax.Array | float) -> jax.Array:
    """Is some entry more than `factor` times its `envelope`?"""

    def any_entry(w: jax.Array, most: jax.Array) -> jax.Array:
        return jnp.any(widen(jnp.abs(w)) > factor * widen(most) + underflow_level(widen(w).dtype))

    return jax.tree.reduce(jnp.logical_or, jax.tree.map(any_entry, params, envelope))


def _tolerances(run: Run) -> _Tolerances:
    return _FLOAT64 if all(leaf.dtype == jnp.float64 for leaf in jax.tree.leaves(run.params)) else _FLOAT32


def _floats(run: Run) -> list[jax.Array]:
    return [jnp.asarray(leaf) for leaf in jax.tree.leaves(run.opt_state) if is_float(leaf)]
