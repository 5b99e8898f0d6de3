"""`stabilize`: keep any optax optimiser training when its learning rate is too large."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from cgd_jax.control.governor import Governor, after_scaled_step, after_secant_step, free_governor, notice_batch
from cgd_jax.control.probe import Point, Search, backtrack, dot, point_at, scaled
from cgd_jax.control.secants import Secants, close_pair, no_secants, odd_part, open_pair, same, secant_step
from cgd_jax.run import LossFn, PyTree, real_params, scalar_loss

_CALL = "tx.update(grads, state, params, value_fn=lambda params: loss(params, batch))"


class StabilizeReport(NamedTuple):
    """What `stabilize` has done so far, as scalar arrays.

    Attributes:
        steps: Calls of `update`.
        repaired: Steps at which the base's update was changed.
        skipped: Batches passed over because the loss or the gradient was not finite.
        stuck_for: Steps in a row, up to the last, that left every parameter where it was. If this grows,
            the run is over: it has converged, or it cannot move.
        scale: The multiple of the base's learning rate at the last step.
        effective_rate: ‖step‖ / ‖gradient‖ at the last step: the rate of an SGD step as long.
        curvature: The loss's second derivative along the last step.
    """

    steps: jax.Array
    repaired: jax.Array
    skipped: jax.Array
    stuck_for: jax.Array
    scale: jax.Array
    effective_rate: jax.Array
    curvature: jax.Array

    @property
    def repaired_share(self) -> jax.Array:
        """The share of all steps that were repaired."""
        return self.repaired / jnp.maximum(self.steps, 1)


class StabilizeState(NamedTuple):
    """The base's state and the controller's. Read it with `stabilize_report`."""

    base_state: optax.OptState
    governor: Governor
    secants: Secants
    secants_known: jax.Array  # pairs, the open one included, that belong to the present batch
    report: StabilizeReport


def stabilize(optimizer: optax.GradientTransformation, *, memory: int = 4) -> optax.GradientTransformationExtraArgs:
    """DOC"""
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"optimizer must be an optax transformation such as optax.adam(1.0), got {optimizer!r}.")
    if not isinstance(memory, int) or memory < 0:
        raise ValueError(f"memory must be a Python int of at least 0, got {memory!r}.")
    base = optax.with_extra_args_support(optimizer)

    def init(params: PyTree) -> StabilizeState:
        arrays = real_params(params)
        zero = jnp.zeros((), jnp.result_type(jnp.float32, *jax.tree.leaves(arrays)))
        report = StabilizeReport(*(jnp.int32(0) for _ in range(4)), zero + 1, zero + 0, zero + 0)
        return StabilizeState(base.init(params), free_governor(zero), no_secants(arrays, memory), jnp.int32(0), report)

    def update(
        updates: PyTree, state: Any, params: PyTree = None, *, value_fn: LossFn | None = None, **extra: Any
    ) -> tuple[PyTree, StabilizeState]:
        point = _point(updates, params, value_fn, extra)
        extra |= {"value_fn": value_fn, "value": point.value, "grad": point.grad}

        def base_update(grad: PyTree, params: PyTree) -> tuple[PyTree, optax.OptState]:
            step, base_state = base.update(optax.tree.cast_like(grad, updates), state.base_state, params, **extra)
            return optax.tree.cast_like(step, point.params), base_state

        return _update(base_update, jax.tree.map(jnp.asarray, updates), state, point)

    return optax.GradientTransformationExtraArgs(init, update)


def stabilize_report(state: optax.OptState) -> StabilizeReport:
    """Read what `stabilize` has done, from its state or from any tree that holds it once.

    Example:
        >>> import optax, cgd_jax
        >>> run = cgd_jax.Run(lambda x: 2 * x**2, 1.0, cgd_jax.stabilize(optax.sgd(2.0)))
        >>> _, final = cgd_jax.trajectory(run, steps=1)
        >>> report = cgd_jax.stabilize_report(final.opt_state)
        >>> print(report.repaired_share, report.curvature, report.effective_rate)
        1.0 4.0 0.25
    """
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, StabilizeReport))
    reports = [node for node in nodes if isinstance(node, StabilizeReport)]
    if len(reports) != 1:
        raise ValueError(f"Expected the state of one stabilize(...), but found {len(reports)}.")
    return jax.tree.unflatten(jax.tree.structure(StabilizeReport(*range(7))), jax.tree.leaves(reports[0]))


def _point(updates: PyTree, params: PyTree, value_fn: LossFn | None, extra: dict[str, Any]) -> Point:
    if params is None:
        raise ValueError(f"stabilize needs the parameters: call {_CALL}.")
    if not callable(value_fn):
        raise TypeError(
            f"stabilize needs the loss on this batch as a function of the parameters: call {_CALL}. "
            "flax's TrainState.apply_gradients does not pass value_fn on, so call state.tx.update yourself."
        )
    named = list(inspect.signature(value_fn).parameters)[1:]
    loss = scalar_loss(functools.partial(value_fn, **{name: extra[name] for name in named if name in extra}))
    params, value, grad = real_params(params), extra.get("value"), extra.get("grad")
    value = loss(params) if value is None else scalar_loss(lambda _: value)(params)
    return point_at(loss, params, value, jax.tree.map(jnp.asarray, updates if grad is None else grad))


def _update(
    base_update: Callable[[PyTree, PyTree], tuple[PyTree, optax.OptState]],
    updates: PyTree,
    state: StabilizeState,
    point: Point,
) -> tuple[PyTree, StabilizeState]:
    base_step, base_state = base_update(updates, point.params)
    governor = notice_batch(state.governor, point.value)
    finite = jnp.isfinite(point.rounding)
    learning = finite & (governor.engaged_for > 0) & (governor.secants_off_for == 0)
    step, multiple, secants = scaled(governor.scale, base_step), jnp.zeros_like(governor.scale), state.secants

    def with_secants() -> tuple[PyTree, jax.Array, Secants]:
        def step_for(grad: PyTree, params: PyTree = point.params) -> PyTree:
            return base_update(grad, params)[0]

        closed = close_pair(state.secants, point.params, point.grad)
        newton, multiple = secant_step(closed, state.secants_known, point.grad, functools.partial(odd_part, step_for))
        # A pull on the parameters, such as weight decay, is not in the loss, and Newton steps would undo it.
        no_pull = same(step_for(updates), step_for(updates, optax.tree.zeros_like(point.params)))
        multiple = jnp.where(no_pull, multiple, 0).astype(governor.scale.dtype)
        return optax.tree.where(multiple > 0, newton, step), multiple, open_pair(closed, point.params, point.grad)

    if secants.moves:
        step, multiple, secants = jax.lax.cond(learning, with_secants, lambda: (step, multiple, secants))
    search = backtrack(point, step, jnp.where(multiple > 0, 0, governor.allowance))
    steered = optax.tree.where(
        multiple > 0, after_secant_step(governor, search, multiple), after_scaled_step(governor, search)
    )._replace(expected=search.trial.value, tolerance=point.rounding / 2 + search.trial.gross / 1000)
    scale = search.share * jnp.where(multiple > 0, multiple, governor.scale)
    new_state = StabilizeState(
        optax.tree.where(finite, base_state, state.base_state),
        optax.tree.cast_like(optax.tree.where(search.share > 0, steered, state.governor), state.governor),
        secants,
        jnp.where(learning, jnp.minimum(state.secants_known + 1, len(secants.moves)), 0),
        _record(state.report, point, search, scale),
    )
    return scaled(search.share, step), new_state


def _record(report: StabilizeReport, point: Point, search: Search, scale: jax.Array) -> StabilizeReport:
    finite, trial = jnp.isfinite(point.rounding), search.trial
    moved = (search.share > 0) & (trial.length > 0)

    def counted(count: jax.Array, happened: jax.Array) -> jax.Array:
        return jnp.where(happened, optax.safe_increment(count), count)

    recorded = StabilizeReport(
        steps=optax.safe_increment(report.steps),
        repaired=counted(report.repaired, finite & (scale != 1)),
        skipped=counted(report.skipped, ~finite),
        stuck_for=jnp.where(moved, 0, optax.safe_increment(report.stuck_for)),
        scale=scale,
        effective_rate=jnp.where(moved, trial.length / jnp.sqrt(dot(point.grad, point.grad)), 0),
        curvature=jnp.where(moved, 2 * trial.bend / trial.length / trial.length, report.curvature),
    )
    return optax.tree.cast_like(recorded, report)
