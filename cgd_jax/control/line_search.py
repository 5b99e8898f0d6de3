"""Steps that are tried on their own batch. While it repeats, the base runs until it overshoots, and L-BFGS after."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from cgd_jax.control.batch import Point, scaled
from cgd_jax.control.limiter import LimiterState
from cgd_jax.control.secants import Pairs, close_pair, init_pairs, open_pair, secant_step
from cgd_jax.loops import run_if
from cgd_jax.precision import working_dtype
from cgd_jax.run import PyTree
from cgd_jax.step_readings import WINDOW, Trial, try_step, weighted_size
from cgd_jax.trees import dot, largest

EDGE = 0.98  # a step ratio just short of 1, at which a run would cycle for ever
CRAWL = 0.005  # the step ratio of a hundredth of Newton's step
DEEPEST_CUT = 32  # a parabola fitted to a wild step is trusted no further than this factor

StepFor = Callable[[PyTree, PyTree], PyTree]  # the base's next step, were it given this gradient and these parameters


class SearchState(NamedTuple):
    """What the last trials showed."""

    pairs: Pairs
    expected: jax.Array  # the range of the loss at the next step, if the batch is the same; empty if none was tried
    mean_loss: jax.Array
    swung: jax.Array  # whether the base has passed the edge since it last took control
    stalled_for: jax.Array  # steps until L-BFGS is tried again
    short_for: jax.Array  # steps in a row at which the base's own step was far shorter than it could be


class Decision(NamedTuple):
    """The step to take, which is about `multiple` times the base's, and what becomes of the limiter's scale."""

    state: SearchState | None
    step: PyTree
    multiple: jax.Array
    scale: jax.Array
    overshot: jax.Array | bool
    rate: jax.Array
    curvature: jax.Array  # NaN if the step does not tell
    trials: jax.Array


def init_search(params: PyTree, memory: int) -> SearchState:
    """The state before the first step, whose batch is taken to repeat."""
    dtype = working_dtype(params)
    zeros = (jnp.zeros((), kind) for kind in (dtype, bool, jnp.int32, jnp.int32))
    return SearchState(init_pairs(params, memory), jnp.finfo(dtype).max * jnp.array([-1, 1], dtype), *zeros)


def try_if_due(
    limited: Decision, finite: jax.Array, point: Point, step: PyTree, step_for: StepFor, last: LimiterState
) -> Decision:
    """Try a step if the batch repeats. Once it has changed, a trial now and then finds out whether it still does."""
    assert limited.state is not None
    expected = limited.state.expected
    same = (expected[0] <= point.value) & (point.value <= expected[1])
    state = limited.state._replace(expected=jnp.where(finite, jnp.array([1, 0], expected.dtype), expected))
    untried = limited._replace(state=state, curvature=jnp.full_like(limited.curvature, jnp.nan))
    due = finite & (same | (last.steps % WINDOW == 0))
    return run_if(due, lambda untried: _search(untried, same, point, step, step_for, last), untried)


def _search(
    limited: Decision, same: jax.Array, point: Point, step: PyTree, step_for: StepFor, last: LimiterState
) -> Decision:
    """Try the base's `step`, or the `limited` one, or a quasi-Newton step."""
    state, engaged = limited.state, last.scale < 1
    assert state is not None
    pairs = close_pair(state.pairs, point.grad)
    pairs = pairs._replace(weights=jnp.where(same, pairs.weights, 0))
    newton, multiple = _quasi_newton(pairs, point, step_for, last.scale)
    least = last.scale / DEEPEST_CUT  # at a kink, secants see ever more curvature, and scaled steps do better
    due = same & engaged & (state.stalled_for == 0)
    by_secants, free = due & (multiple >= least), same & ~engaged
    proposal = optax.tree.where(by_secants, newton, optax.tree.where(free, step, limited.step))

    # Momentum and the edge of stability raise the loss for a while, which passes if the run has gained as much.
    mean_loss = state.mean_loss + (point.value - state.mean_loss) / jnp.asarray(last.steps + 1, point.value.dtype)
    gross = weighted_size(point.grad, proposal)
    slope = jnp.where(by_secants, -dot(point.grad, proposal), gross)
    allowance = jnp.maximum(EDGE * slope, jnp.select([by_secants, same], [0, 2 * (mean_loss - point.value)], jnp.inf))
    rounding = 8 * jnp.finfo(gross.dtype).eps * (jnp.abs(point.value) + weighted_size(point.grad, point.params))
    share, trial, trials = _backtrack(point, proposal, slope, allowance, rounding)
    taken, square = scaled(share, proposal), share**2 * dot(proposal, proposal)

    # Adam crawls for long after it has met a steep slope. Under L-BFGS, short steps mean that its rate has decayed.
    crawls = free & state.swung & (jnp.abs(trial.remainder) < CRAWL * gross)
    calm = by_secants & (multiple >= 1) & (dot(step, step) <= square)
    short_for = jnp.where(crawls | calm, state.short_for + 1, 0)
    changes_hands = short_for == WINDOW
    scale = jnp.where(by_secants | free, last.scale, limited.scale) * jnp.where(by_secants | (share == 0), 1, share)
    tolerance = rounding + share * gross / DEEPEST_CUT**2
    state = SearchState(
        open_pair(pairs, taken, point.grad),
        expected=point.value - trial.descent + trial.remainder + jnp.stack([-tolerance, tolerance]),
        mean_loss=mean_loss,
        swung=free & (state.swung | (trial.remainder > EDGE * gross + rounding)),
        stalled_for=jnp.where(due & (share * multiple < least), WINDOW, jnp.maximum(state.stalled_for - 1, 0)),
        short_for=short_for % WINDOW,
    )
    multiple = share * jnp.select([by_secants, free], [multiple, limited.multiple / limited.scale], limited.multiple)
    scale = jnp.where(changes_hands, jnp.where(free, 1 / 2, 1), jnp.maximum(scale, jnp.finfo(scale.dtype).tiny))
    overshot = ~engaged & ((share < 1) | changes_hands)
    return Decision(
        state, taken, multiple, scale, overshot, square / (share * gross), 2 * trial.remainder / square, trials
    )


def _quasi_newton(pairs: Pairs, point: Point, step_for: StepFor, guess: jax.Array) -> tuple[PyTree, jax.Array]:
    def respond(vector: PyTree) -> PyTree:
        """The part of the base's step that changes sign with the gradient: its scaling, without stale momentum."""
        steps = step_for(vector, point.params), step_for(jax.tree.map(jnp.negative, vector), point.params)
        return jax.tree.map(lambda a, b: (a - b) / 2, *steps)

    step, multiple = secant_step(pairs, point.grad, respond, guess)
    # A pull on the parameters, such as weight decay, is not in the loss, so Newton steps would undo it.
    elsewhere = jax.tree.map(lambda x: 2 * x + 1, point.params)
    pull = largest(optax.tree.sub(step_for(point.grad, elsewhere), step_for(point.grad, point.params)))
    return step, jnp.where(pull == 0, multiple, 0)


def _backtrack(
    point: Point, step: PyTree, slope: jax.Array, allowance: jax.Array, rounding: jax.Array
) -> tuple[jax.Array, Trial, jax.Array]:
    """All of `step` if its remainder is under `allowance`, or else a share about as long as Newton's, or none."""

    def passes(share: jax.Array, trial: Trial) -> jax.Array:
        short = trial.remainder <= share * slope / 2 + rounding
        whole = (share == 1) & (trial.remainder < allowance)
        return jnp.isfinite(trial.remainder) & (short | whole)

    def try_next(carry: tuple) -> tuple:
        share, last, whole, trials = carry
        newton = jnp.nan_to_num(share * slope / (2 * last.remainder))
        share = jnp.where(trials == 0, 1, share * jnp.clip(newton, 1 / DEEPEST_CUT, 1 / 2))
        trial = try_step(point.value_fn, point.params, point.value, point.grad, scaled(share, step))
        return share, trial, optax.tree.where(trials == 0, trial, whole), trials + 1

    untried = Trial(jnp.zeros_like(slope), jnp.full_like(slope, jnp.inf))
    start = jnp.ones_like(slope), untried, untried, jnp.int32(0)
    share, trial, whole, trials = jax.lax.while_loop(lambda c: ~passes(*c[:2]) & (c[3] < 2 * WINDOW), try_next, start)
    # If no length did better, the loss is a staircase, as with rounded weights, and says nothing against the step.
    flat = (share * slope <= 2 * rounding) & (whole.remainder < 2 * slope)
    share, trial = optax.tree.where(
        flat, (start[0], whole), scaled(passes(share, trial).astype(share.dtype), (share, trial))
    )
    return share, trial, trials
