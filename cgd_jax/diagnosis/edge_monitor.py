"""`track_edge`: the readings of `diagnose` along a run, for a logger."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from cgd_jax._core.checks import as_count
from cgd_jax._core.jax_internals import run_if
from cgd_jax._core.linear_step import UpdatePoint
from cgd_jax._core.precision import full_precision, widen, working_dtype
from cgd_jax._core.tracing import Traced
from cgd_jax._core.trees import largest
from cgd_jax._core.updating import call_update
from cgd_jax.control.step_readings import Trial, extend_path, relative_travel, try_step
from cgd_jax.curvature.products import trace_loss, working_params
from cgd_jax.diagnosis.edge import TOLERANCE, Edge, mode_shares, read_edge, step_hessian, unread_edge
from cgd_jax.diagnosis.step_kind import as_whole_step, classify_step
from cgd_jax.run import LossFn, PyTree, bind_named, real_params
from cgd_jax.stability.response import NoDerivativeError
from cgd_jax.stability.traced_run import needs, trace_optimizer

_TRIALS = 2  # steps that are tried for a reading: both phases of an oscillation
_TRIAL_DECAY = 0.8
_FIRST_ROUNDS = 5  # of `max_hvps` each, for the reading that has no mode to start from


class _Counters(NamedTuple):
    """Counts the calls of `update` that move the parameters. Under accumulation, most do not."""

    moves: jax.Array
    calls_since_move: jax.Array
    calls_per_move: jax.Array
    next_reading: jax.Array


class _EdgeMemory(NamedTuple):
    counters: _Counters
    recent_path: PyTree
    recent_trials: Trial
    last_edge: Edge
    has_climbed: jax.Array


class EdgeState(NamedTuple):
    """The latest readings of `track_edge`, which are NaN at first. Get one with `optax.tree.get(state, "edge_ratio")`.

    Attributes:
        edge_ratio: 1 at the edge of stability. NaN where it is no limit, or the loss has no second derivative.
        edge_residual: How far the ratio may be from an eigenvalue, when `max_hvps` cut the search short.
        step_ratio: The share of the predicted fall of the loss that curvature takes back.
        relative_travel: How far about the last 20 steps moved the weights that matter, over their size.
        shares: Each leaf's share of the critical mode, in the structure of the parameters.
        edge_read_at: The number of steps before the reading. −1 at first.
        inner_state: The optimiser's own state.
        memory: What the next reading starts from: the recent steps, the last mode and counters.
    """

    edge_ratio: jax.Array
    edge_residual: jax.Array
    step_ratio: jax.Array
    relative_travel: jax.Array
    shares: PyTree
    edge_read_at: jax.Array
    inner_state: optax.OptState
    memory: _EdgeMemory


class _WatchedCall(NamedTuple):
    """One call of the optimiser. `value` and `grad` are those of `loss`, or None if they were not given."""

    loss: Traced
    update: Traced
    point: UpdatePoint
    updates: PyTree
    value: jax.Array | None
    grad: PyTree


def track_edge(
    optimizer: optax.GradientTransformation, *, every: int = 50, loss_fn: LossFn | None = None, max_hvps: int = 3
) -> optax.GradientTransformationExtraArgs:
    """`optimizer` with the same updates, and the readings of `diagnose` in an `EdgeState`.

    Wrap the whole chain, with its clipping and its rate. Call `update(grads, state, params, value_fn=loss)`,
    as `Run` does. Passing `value=` too saves a few forward passes.

    Args:
        optimizer: Any optax transformation.
        every: Read at every `every`-th step, starting with the first. Calls that only accumulate do not count.
        loss_fn: The loss to read in place of `value_fn`, where that is not passed on or is too noisy.
        max_hvps: The most Hessian-vector products in a reading. Each starts from the last one's mode. On
            minibatches the mode is new each time, so a reading is rough, and it takes about 10 to converge.

    Example:
        >>> import optax, cgd_jax
        >>> tx = cgd_jax.track_edge(optax.sgd(0.3))
        >>> _, state = tx.update(4.0, tx.init(1.0), 1.0, value_fn=lambda x: 2 * x**2)
        >>> print(f"{state.edge_ratio:.3f}, {state.step_ratio:.3f}")  # η λ / 2
        0.600, 0.600
    """
    if not hasattr(optimizer, "update"):
        raise TypeError(f"track_edge wraps an optimiser, as in track_edge(optax.adam(1e-3)), got {optimizer!r}.")
    every = as_count("every", every)
    max_hvps = as_count("max_hvps", max_hvps)

    def init(params: PyTree) -> EdgeState:
        return _unread(working_params(params))._replace(inner_state=optimizer.init(params))

    def update(updates: PyTree, state: Any, params: PyTree = None, **extra: Any) -> tuple[PyTree, EdgeState]:
        loss = loss_fn or extra.get("value_fn")
        if params is None or loss is None:
            raise ValueError(
                "track_edge needs the parameters and the loss: call update(grads, state, params, value_fn=loss). "
                "Where value_fn is not passed on, as in flax's TrainState, use track_edge(optimizer, loss_fn=loss)."
            )
        grads = updates
        updates, inner_state = call_update(optimizer, grads, state.inner_state, params, **extra)
        loss = trace_loss(bind_named(loss, extra), real_params(params))
        wide = working_params(params)
        traced, leaves = trace_optimizer(optimizer, state.inner_state, wide, lambda at: extra | at.keywords(loss))
        point = UpdatePoint(optax.tree.cast_like(widen(grads), wide), leaves, wide, None, jnp.int32(0))
        known = (None, None) if loss_fn else (extra.get("value"), extra.get("grad", grads))
        call = _WatchedCall(loss, traced, point, updates, *known)
        state = _watch(every, max_hvps, call, state._replace(inner_state=()))
        return updates, state._replace(inner_state=inner_state)

    return optax.GradientTransformationExtraArgs(init, update)


def _unread(params: PyTree) -> EdgeState:
    # Each leaf is an array of its own, so that the state can be donated.
    def scalars(*values: float) -> list[jax.Array]:
        return [jnp.full((), value, working_dtype(params)) for value in values]

    edge, counters = unread_edge(params), _Counters(*map(jnp.int32, (0, 0, 1, 0)))
    memory = _EdgeMemory(counters, optax.tree.zeros_like(params), Trial(*scalars(0, 0)), edge, jnp.array(False))
    ratio, residual, step_ratio, travel = scalars(*[jnp.nan] * 4)
    return EdgeState(ratio, residual, step_ratio, travel, mode_shares(edge), jnp.int32(-1), (), memory)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _watch(every: int, max_hvps: int, call: _WatchedCall, state: EdgeState) -> EdgeState:
    # The readings are no part of the dynamics, so a step that contains them can still be differentiated.
    call, state = jax.lax.stop_gradient((call, state))
    with full_precision():
        counters, old_path = state.memory.counters, state.memory.recent_path
        moved, calls = _has_moved(call), optax.safe_increment(counters.calls_since_move)
        path = optax.tree.where(moved, extend_path(old_path, call.updates), old_path)
        # Only two equal gaps between moves show how many calls are accumulated. Warm-up starts with a pause too.
        due = moved & (counters.moves >= counters.next_reading) & (calls == counters.calls_per_move)
        tried = moved & (counters.moves > counters.next_reading - _TRIALS)
        state = _remember(state, recent_path=())
        state = run_if(tried, functools.partial(_try_and_read, call, path, calls, due, max_hvps), state)
        counters = _Counters(
            moves=counters.moves + moved,
            calls_since_move=jnp.where(moved, 0, calls),
            calls_per_move=jnp.where(moved, calls, counters.calls_per_move),
            next_reading=jnp.where(due, (counters.moves // every + 1) * every, counters.next_reading),
        )
    return _remember(state, counters=counters, recent_path=path)


def _has_moved(call: _WatchedCall) -> jax.Array:
    """Is this call a step? At a zero gradient every call is. The smallest leaf nearly always settles it."""
    smallest = min(jax.tree.leaves(call.updates), key=jnp.size)
    return jax.lax.cond(
        largest(smallest) != 0, lambda: True, lambda: (largest(call.updates) != 0) | (largest(call.point.grad) == 0)
    )


def _remember(state: EdgeState, **changes: Any) -> EdgeState:
    return state._replace(memory=state.memory._replace(**changes))


def _try_and_read(
    call: _WatchedCall, path: PyTree, calls: jax.Array, due: jax.Array, max_hvps: int, state: EdgeState
) -> EdgeState:
    """Add this step to the recent trials, and take a reading if one is due."""
    params, value, grad = call.point.params, call.value, call.grad
    if grad is None:
        value, grad = jax.value_and_grad(call.loss)(params)
    value = call.loss(params) if value is None else value
    point = call.point._replace(value=jnp.asarray(value, working_dtype(params)))
    trial = try_step(call.loss, params, point.value, grad, call.updates)
    older = jax.tree.map(lambda x: jnp.nan_to_num(x, posinf=0, neginf=0), state.memory.recent_trials)
    state = _remember(state, recent_trials=optax.tree.add_scale(trial, _TRIAL_DECAY, older))

    def read(state: EdgeState) -> EdgeState:
        edge, climbed = _edge(call._replace(point=point), calls, max_hvps, state)
        return _remember(state, last_edge=edge, has_climbed=climbed)._replace(
            edge_ratio=edge.ratio,
            edge_residual=edge.residual,
            step_ratio=jnp.where(climbed, jnp.nan, state.memory.recent_trials.step_ratio),
            relative_travel=relative_travel(grad, path, params),
            shares=mode_shares(edge),
            edge_read_at=state.memory.counters.moves,
        )

    return run_if(due, read, state)


def _edge(call: _WatchedCall, calls: jax.Array, max_hvps: int, state: EdgeState) -> tuple[Edge, jax.Array]:
    """A reading, and whether the first step went uphill, as SAM's does. If so, no single call is a whole step."""
    last, climbed = state.memory.last_edge, state.memory.has_climbed
    point = run_if(calls > 1, lambda point: as_whole_step(call.update, point, calls), call.point)
    is_first = state.edge_read_at < 0
    most_rounds = jnp.where(is_first, _FIRST_ROUNDS, 1)

    def refine(carry: tuple[jax.Array, Edge]) -> tuple[jax.Array, Edge]:
        edge = read_edge(step_hessian(call.loss, point.params), call.update, point, calls, carry[1], max_hvps)
        return jnp.where(edge.residual > TOLERANCE * jnp.abs(edge.ratio), carry[0] - 1, 0), edge

    def classified(_: Any) -> tuple[jax.Array, jax.Array]:
        kind = classify_step(call.update, point)
        return kind.has_edge & ~climbed, climbed | (kind.climbs & is_first)

    try:
        # An optimiser that had an edge keeps it, unless it reads the loss.
        readable, climbed = run_if(jnp.isnan(last.ratio) | needs(call.update).value, classified, (True, climbed))
        _, edge = jax.lax.while_loop(lambda carry: carry[0] > 0, refine, (jnp.where(readable, most_rounds, 0), last))
    except NoDerivativeError:
        return last, climbed
    ratio, residual = (jnp.where(readable, x, jnp.nan) for x in (edge.ratio, edge.residual))
    return edge._replace(ratio=ratio, residual=residual), climbed
