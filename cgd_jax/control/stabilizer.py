"""`stabilize`: keep any optax optimiser training when its learning rate is too large."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from cgd_jax.control.governor import (
    after_any_step,
    after_scaled_step,
    after_secant_step,
    free_governor,
    notice_batch,
    pack,
    unpack,
)
from cgd_jax.control.probe import Point, Search, only_if, point_at, scaled
from cgd_jax.control.proposals import Trail, empty_trail, propose
from cgd_jax.control.response import StepFor
from cgd_jax.control.review import review
from cgd_jax.run import LossFn, PyTree, bind_named, real_params, scalar_loss

_CALL = "tx.update(grads, state, params, value_fn=lambda params: loss(params, batch))"


class StabilizeReport(NamedTuple):
    """What `stabilize` has done so far, as scalar arrays.

    Attributes:
        steps: Calls of `update`.
        repaired: Steps at which the base's update was changed.
        skipped: Batches passed over because the loss or the gradient was not finite.
        trials: Times the loss was evaluated to try a step.
        stuck_for: Steps in a row, up to the last, that left every parameter where it was. If this grows,
            the run is over: it has converged, or it cannot move.
        scale: The multiple of the base's learning rate at the last step.
        effective_rate: Σsᵢ² / Σ|gᵢsᵢ| for the last step s. For SGD this is the learning rate in effect.
        curvature: The loss's second derivative along the last step.
    """

    steps: jax.Array
    repaired: jax.Array
    skipped: jax.Array
    trials: jax.Array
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
    governor: jax.Array  # packed
    trail: Trail
    report: StabilizeReport


def stabilize(optimizer: optax.GradientTransformation, *, memory: int = 4) -> optax.GradientTransformationExtraArgs:
    """Wrap an optimiser so that it trains at any learning rate that is too large. Not the paper's method.

    Each step s of the base is tried on its own batch, where the loss f bends along it by

        R(s) = f(θ + s) − f(θ) − g·s.

    While R is small beside the slope, s is returned untouched. Once the base has failed, the update on
    minibatches is c·s, with c ≤ 1 set by the curvature and the noise, and a failure in the first 30 steps
    first takes the parameters back to their start. If the batch repeats, the update is a quasi-Newton step
    built on the base. Either vanishes where the base comes to rest, so the minimiser does not move. A batch
    whose loss or gradient is not finite is skipped. `stabilize_report` tells what was done.

    `update(grads, state, params, value_fn=...)` needs the loss on this batch as a function of the
    parameters, with the batch and any dropout key held fixed, or passed as keywords that it names. Pass
    `value=` too, to save a forward pass, and `grad=` if `grads` is no longer the gradient of `value_fn`.
    Call it under `jax.jit`, and put clipping, weight decay and schedules inside `optimizer`.

    Args:
        optimizer: Any optax transformation that ends in a learning rate.
        memory: The number of past steps that give curvature when the batch repeats. Each keeps two copies
            of the parameters. With 0 only c is used and two copies are kept, which loses nothing on minibatches.

    Example:
        >>> import jax, jax.numpy as jnp, optax, cgd_jax
        >>> def loss(x):
        ...     return jnp.sum(jnp.array([1.0, 1000.0]) * (x - 5) ** 2)
        >>> tx = cgd_jax.stabilize(optax.adam(1000.0))
        >>> @jax.jit
        ... def step(x, state):
        ...     value, grads = jax.value_and_grad(loss)(x)
        ...     updates, state = tx.update(grads, state, x, value=value, value_fn=loss)
        ...     return optax.apply_updates(x, updates), state
        >>> x = jnp.array([0.0, 1.0])
        >>> state = tx.init(x)
        >>> for _ in range(50):
        ...     x, state = step(x, state)
        >>> print(x.round(2))
        [5. 5.]
    """
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"optimizer must be an optax transformation such as optax.adam(1.0), got {optimizer!r}.")
    if not isinstance(memory, int) or memory < 0:
        raise ValueError(f"memory must be a Python int of at least 0, got {memory!r}.")
    base = optax.with_extra_args_support(optimizer)

    def init(params: PyTree) -> StabilizeState:
        arrays = real_params(params)
        dtype = jnp.result_type(jnp.float32, *jax.tree.leaves(arrays))
        types = [jnp.int32] * 5 + [dtype] * 3
        report = StabilizeReport._make(jnp.zeros((), kind) for kind in types)._replace(scale=jnp.ones((), dtype))
        return StabilizeState(base.init(params), pack(free_governor(dtype)), empty_trail(arrays, memory, dtype), report)

    def update(
        updates: PyTree, state: Any, params: PyTree = None, *, value_fn: LossFn | None = None, **extra: Any
    ) -> tuple[PyTree, StabilizeState]:
        point = _point(updates, params, value_fn, extra)
        extra |= {"value_fn": value_fn, "value": point.value, "grad": point.grad}

        def base_update(grad: PyTree, base_state: optax.OptState, params: PyTree) -> tuple[PyTree, optax.OptState]:
            step, base_state = base.update(grad, base_state, params, **extra)
            return _like(point.params, step), base_state

        def advance(held: tuple[PyTree, optax.OptState]) -> tuple[PyTree, optax.OptState]:
            return base_update(updates, held[1], params)

        def step_for(grad: PyTree, params: PyTree) -> PyTree:
            return base_update(grad, base_state, params)[0]

        held = optax.tree.zeros_like(point.params), state.base_state
        held = _like(jax.eval_shape(advance, held), held)  # a base may widen its state's types at the first step
        base_step, base_state = only_if(jnp.isfinite(point.rounding), advance, held)
        return _control(base_step, step_for, point, state._replace(base_state=base_state))

    return optax.GradientTransformationExtraArgs(init, update)  # pyrefly: ignore[bad-argument-type]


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
    return reports[0]


def _point(updates: PyTree, params: PyTree, value_fn: LossFn | None, extra: dict[str, Any]) -> Point:
    if params is None:
        raise ValueError(f"stabilize needs the parameters: call {_CALL}.")
    if not callable(value_fn):
        raise TypeError(
            f"stabilize needs the loss on this batch as a function of the parameters: call {_CALL}. "
            "flax's TrainState.apply_gradients does not pass value_fn on, so call state.tx.update yourself."
        )
    loss = scalar_loss(bind_named(value_fn, extra))
    params, value, grad = real_params(params), extra.get("value"), extra.get("grad")
    value = loss(params) if value is None else scalar_loss(lambda _: value)(params)
    return point_at(loss, params, value, _like(params, updates if grad is None else grad))


def _control(
    base_step: PyTree, step_for: StepFor, point: Point, state: StabilizeState
) -> tuple[PyTree, StabilizeState]:
    governor = notice_batch(unpack(state.governor), point)
    proposal = propose(base_step, step_for, point, governor, state.trail)
    by_secants = proposal.multiple > 0
    allowance = jnp.select([by_secants, proposal.rewinds], [0, jnp.inf], proposal.governor.allowance)
    search, governor = review(proposal.step, allowance, base_step, step_for, point, proposal.governor)
    scale = search.share * jnp.where(by_secants, proposal.multiple, governor.scale)
    stretch = jnp.where(by_secants, jnp.maximum(governor.scale / scale, 1), 1)
    governor = after_any_step(governor, point, search, stretch)
    stepped = optax.tree.where(
        by_secants,
        after_secant_step(governor, point, search, scale, proposal.base_is_shorter),
        after_scaled_step(governor, point, search, proposal.onward),
    )
    governor = optax.tree.where(proposal.rewinds, governor._replace(allowance=jnp.zeros_like(scale)), stepped)
    return scaled(search.share, proposal.step), StabilizeState(
        state.base_state,
        jnp.where(search.share > 0, pack(governor), state.governor),
        proposal.trail,
        _record(state.report, point, search, scale),
    )


def _record(report: StabilizeReport, point: Point, search: Search, scale: jax.Array) -> StabilizeReport:
    finite, trial = jnp.isfinite(point.rounding), search.trial
    moved = (search.share > 0) & (trial.square > 0)

    def counted(count: jax.Array, happened: jax.Array) -> jax.Array:
        return jnp.where(happened, optax.safe_increment(count), count)

    return StabilizeReport(
        steps=optax.safe_increment(report.steps),
        repaired=counted(report.repaired, finite & (scale != 1)),
        skipped=counted(report.skipped, ~finite),
        trials=jnp.maximum(report.trials + search.trials, report.trials),  # stops short of overflow
        stuck_for=jnp.where(moved, 0, optax.safe_increment(report.stuck_for)),
        scale=scale,
        effective_rate=jnp.where(moved, trial.square / trial.gross, 0),
        curvature=jnp.where(moved, 2 * trial.bend / trial.square, report.curvature),
    )


def _like(model: PyTree, tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x, leaf: jnp.asarray(leaf, x.dtype), model, tree)
