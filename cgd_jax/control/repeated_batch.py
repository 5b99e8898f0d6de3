"""What `stabilize` does while the batch repeats: the base runs until it overshoots, and L-BFGS takes over from there.

Every step is then tried by the line search. The limiter's scale is 1 just while the base is in control.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from cgd_jax._core.jax_internals import run_if
from cgd_jax._core.precision import working_dtype
from cgd_jax._core.trees import dot, largest
from cgd_jax.control.batch import Point, scaled
from cgd_jax.control.lbfgs import Pairs, close_pair, init_pairs, lbfgs_step, open_pair
from cgd_jax.control.limiter import LimiterState
from cgd_jax.control.line_search import Search, backtrack, rounding_error
from cgd_jax.control.report import Decision
from cgd_jax.control.step_readings import weighted_size
from cgd_jax.run import PyTree

RETRY_EVERY = 20  # steps between trials once the batch has changed
PAUSE = 20  # steps without L-BFGS after it has stalled
STALLED = 1 / 32  # the share of the limiter's scale below which L-BFGS has stalled
SAME_LOSS = 1 / 1024  # of a step's Σ|gᵢpᵢ|: the most by which the loss may differ if the batch repeats
PATIENCE = 20  # too short steps in a row, after which control changes sides
MAX_STEP_RATIO = 0.98  # just short of 1, at which a run would oscillate for ever
MIN_STEP_RATIO = 0.005  # that of a hundredth of Newton's step

StepFor = Callable[[PyTree, PyTree], PyTree]  # the base's next step, were it given this gradient and these parameters


class SearchState(NamedTuple):
    """What the last line searches showed."""

    pairs: Pairs
    expected_loss: jax.Array  # its bounds at the next step if the batch is the same. Empty if no step was tried
    mean_loss: jax.Array
    oscillated: jax.Array  # whether a step of the base has passed MAX_STEP_RATIO since the base last took control
    lbfgs_paused_for: jax.Array  # steps
    too_short_for: jax.Array  # steps in a row at which the base's own step was far shorter than it could be


class _Proposal(NamedTuple):
    """The step to try. If it is neither the base's nor that of L-BFGS, it is the limiter's."""

    step: PyTree
    multiple: jax.Array  # of the base's step
    by_base: jax.Array
    by_lbfgs: jax.Array
    lbfgs_was_due: jax.Array
    lbfgs_multiple: jax.Array
    length: jax.Array  # Σ|gᵢpᵢ|, for the step p
    square: jax.Array  # Σpᵢ²


def init_search(params: PyTree, memory: int) -> SearchState:
    """The state before the first step, whose batch is assumed to repeat."""
    dtype = working_dtype(params)
    return SearchState(
        pairs=init_pairs(params, memory),
        expected_loss=jnp.finfo(dtype).max * jnp.array([-1, 1], dtype),
        mean_loss=jnp.zeros((), dtype),
        oscillated=jnp.zeros((), bool),
        lbfgs_paused_for=jnp.zeros((), jnp.int32),
        too_short_for=jnp.zeros((), jnp.int32),
    )


def has_changed(state: SearchState, loss: jax.Array) -> jax.Array:
    """Did the last search expect another loss?"""
    low, high = state.expected_loss
    return (low <= high) & ((loss < low) | (high < loss))


def search_if_due(
    limited: Decision,
    state: SearchState,
    point: Point,
    step: PyTree,
    step_for: StepFor,
    limiter: LimiterState,
    retry: bool,
) -> tuple[Decision, SearchState]:
    """Revise the `limited` form of the base's `step` by a line search, if the batch repeats.

    It does if the loss is the one that the last search found. Once it has changed, a step is tried now and then only
    with `retry`: batches that lack a rare signal look alike, and L-BFGS would unlearn that signal on them.
    `limiter` is the limiter's state before this step.
    """
    repeats = (state.expected_loss[0] <= point.value) & (point.value <= state.expected_loss[1])
    empty = jnp.array([1, 0], state.expected_loss.dtype)
    state = state._replace(expected_loss=jnp.where(limited.skipped, state.expected_loss, empty))
    limited = limited._replace(curvature=jnp.full_like(limited.curvature, jnp.nan))

    def search(carry: tuple[Decision, SearchState]) -> tuple[Decision, SearchState]:
        limited, state = carry
        pairs = close_pair(state.pairs, point.grad)
        state = state._replace(
            pairs=pairs._replace(weights=jnp.where(repeats, pairs.weights, 0)),
            mean_loss=state.mean_loss + (point.value - state.mean_loss) / (limiter.steps + 1).astype(empty.dtype),
        )
        proposal = _propose(limited, state, repeats, point, step, step_for, limiter.scalars.scale)
        return _try(proposal, limited, state, repeats, point, step, limiter.scalars.scale)

    is_due = repeats | (retry & (limiter.steps % RETRY_EVERY == 0))
    return run_if(~limited.skipped & is_due, search, (limited, state))


def _propose(
    limited: Decision,
    state: SearchState,
    repeats: jax.Array,
    point: Point,
    step: PyTree,
    step_for: StepFor,
    scale: jax.Array,
) -> _Proposal:
    quasi_newton, lbfgs_multiple = _quasi_newton(state.pairs, point, step_for, scale)
    by_base, due = repeats & (scale == 1), repeats & (scale < 1) & (state.lbfgs_paused_for == 0)
    # Where the loss has a kink, L-BFGS sees ever more curvature, and the limiter's steps do better.
    by_lbfgs = due & (lbfgs_multiple >= scale * STALLED)
    step = optax.tree.where(by_lbfgs, quasi_newton, optax.tree.where(by_base, step, limited.step))
    multiple = jnp.select([by_lbfgs, by_base], [lbfgs_multiple, limited.multiple / limited.scale], limited.multiple)
    return _Proposal(
        step, multiple, by_base, by_lbfgs, due, lbfgs_multiple, weighted_size(point.grad, step), dot(step, step)
    )


def _quasi_newton(pairs: Pairs, point: Point, step_for: StepFor, scale: jax.Array) -> tuple[PyTree, jax.Array]:
    """`lbfgs_step`, preconditioned by the base. Its multiple is 0 if the base's step depends on the parameters."""

    def precondition(vector: PyTree) -> PyTree:
        """The part of the base's step that changes sign with the gradient: its scaling, without its momentum."""
        steps = step_for(vector, point.params), step_for(jax.tree.map(jnp.negative, vector), point.params)
        return jax.tree.map(lambda a, b: (a - b) / 2, *steps)

    step, multiple = lbfgs_step(pairs, point.grad, precondition, scale)
    # Weight decay in the base is not in the loss, so quasi-Newton steps would undo it.
    elsewhere = jax.tree.map(lambda x: 2 * x + 1, point.params)
    decay = largest(optax.tree.sub(step_for(point.grad, elsewhere), step_for(point.grad, point.params)))
    return step, jnp.where(decay == 0, multiple, 0)


def _try(
    proposal: _Proposal,
    limited: Decision,
    state: SearchState,
    repeats: jax.Array,
    point: Point,
    base_step: PyTree,
    last_scale: jax.Array,
) -> tuple[Decision, SearchState]:
    """Search along the proposal, and decide who is in control at the next step."""
    slope = jnp.where(proposal.by_lbfgs, -dot(point.grad, proposal.step), proposal.length)
    # Momentum and the edge of stability raise the loss for a while. That is allowed if the run has gained as much.
    gained = jnp.select([proposal.by_lbfgs, repeats], [0, 2 * (state.mean_loss - point.value)], jnp.inf)
    rounding = rounding_error(point)
    search = backtrack(point, proposal.step, slope, jnp.maximum(MAX_STEP_RATIO * slope, gained), rounding)
    step = scaled(search.share, proposal.step)
    length, square = search.share * proposal.length, search.share**2 * proposal.square
    too_short_for = jnp.where(_too_short(proposal, search, state, base_step), state.too_short_for + 1, 0)
    switch = too_short_for == PATIENCE
    stalled = proposal.lbfgs_was_due & (search.share * proposal.lbfgs_multiple < last_scale * STALLED)
    tolerance = (rounding + SAME_LOSS * length) * jnp.array([-1, 1], length.dtype)
    state = state._replace(
        pairs=open_pair(state.pairs, step, point.grad),
        expected_loss=point.value - search.trial.descent + search.trial.remainder + tolerance,
        oscillated=proposal.by_base & (state.oscillated | (search.trial.remainder > MAX_STEP_RATIO * slope + rounding)),
        lbfgs_paused_for=jnp.where(stalled, PAUSE, jnp.maximum(state.lbfgs_paused_for - 1, 0)),
        too_short_for=too_short_for % PATIENCE,
    )
    decision = limited._replace(
        step=step,
        multiple=search.share * proposal.multiple,
        scale=_next_scale(proposal, search, switch, last_scale, limited.scale),
        overshot=(last_scale == 1) & ((search.share < 1) | switch),
        effective_rate=square / length,
        curvature=2 * search.trial.remainder / square,
        trials=search.trials,
    )
    return decision, state


def _too_short(proposal: _Proposal, search: Search, state: SearchState, base_step: PyTree) -> jax.Array:
    """Was the base's own step far shorter than it could be?

    A base in control is then slow because of a steep slope that it met, as Adam is for thousands of steps. Under
    L-BFGS, it means that the base's rate has decayed to a safe one.
    """
    slowed = state.oscillated & (jnp.abs(search.trial.remainder) < MIN_STEP_RATIO * proposal.length)
    decayed = (proposal.lbfgs_multiple >= 1) & (dot(base_step, base_step) <= search.share**2 * proposal.square)
    return (proposal.by_base & slowed) | (proposal.by_lbfgs & decayed)


def _next_scale(
    proposal: _Proposal, search: Search, switch: jax.Array, last: jax.Array, limited: jax.Array
) -> jax.Array:
    """The limiter's scale, lowered by any share that was cut from the base's step or the limiter's."""
    scale = jnp.where(proposal.by_lbfgs | proposal.by_base, last, limited)
    scale *= jnp.where(proposal.by_lbfgs | (search.share == 0), 1, search.share)
    return jnp.where(switch, jnp.where(proposal.by_base, 1 / 2, 1), jnp.maximum(scale, jnp.finfo(scale.dtype).tiny))
