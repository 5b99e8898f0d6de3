"""`stabilize`: keep any optax optimiser training when its learning rate is too large."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from cgd_jax._core.checks import as_count
from cgd_jax._core.jax_internals import computed_once, is_traced
from cgd_jax._core.precision import working_dtype
from cgd_jax._core.tracing import Traced, trace
from cgd_jax._core.updating import call_update
from cgd_jax.control import base_step, limiter
from cgd_jax.control.batch import Point, like, read_point, scaled
from cgd_jax.control.limits import Settings
from cgd_jax.control.repeated_batch import SearchState, has_changed, init_search, search_if_due
from cgd_jax.control.report import Decision, PackedReport, Reason, StabilizeReport, init_report, record
from cgd_jax.run import PyTree, real_params

MEMORY = 4  # L-BFGS pairs. More gain little
LARGE_MODEL = 50_000  # parameters. From here on, full batches are rare and eight more copies are costly


class StabilizeState(NamedTuple):
    """The base's state, and that of each part. Read it with `stabilize_report`."""

    base_state: optax.OptState
    limiter: limiter.LimiterState
    search: SearchState | None
    report: PackedReport


def stabilize(
    optimizer: optax.GradientTransformation,
    *,
    full_batch: bool | None = None,
    memory: int | None = None,
    target: float = 0.25,
    slack: float = 1.4,
    warm_up: float = 40,
    loss_budget: float = 3.0,
    outlier: float = 20.0,
    axis_name: Hashable | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Wrap an optimiser so that it trains at any learning rate that is too large. Not the paper's method.

    If the weights move too far for their size, each step of the wrapped optimiser, the base, is multiplied by a scale
    below 1. A spike is cut, and a batch that is not finite is skipped. Every update vanishes where the base comes to
    rest, so the minimiser does not move. `stabilize_report` tells what was done.

    Call `update(grads, opt_state, params, value=loss)` under `jax.jit`, and pass `grad=` if `grads` is no longer the
    loss's gradient. Put clipping, weight decay, schedules and accumulation inside `optimizer`.

    Args:
        optimizer: Any optax transformation that ends in a learning rate.
        full_batch: Whether to try each step while the batch repeats, and to take L-BFGS steps once the base has
            overshot. `update` then needs `value_fn=`, the loss as a function of the parameters. By default this is
            done if `value_fn` is passed and the model has under 50,000 parameters, until the batch first changes.
        memory: The L-BFGS pairs to keep, 4 by default. Each is two copies of the parameters. Giving a number also
            turns the full-batch method on at any size, or with 0 off.
        target: The share of their size by which the weights of a limited run move in 20 steps, early in the run.
        slack: The multiple of the target up to which a run is left alone.
        warm_up: The steps until the target is half its full value.
        loss_budget: The most that 20 steps may change the loss, to first order and without regard to sign, as a
            multiple of the loss. It protects pretrained networks. `math.inf` turns it off.
        outlier: A gradient is shortened to this multiple of the longest recent one. `math.inf` turns that off.
        axis_name: Under `pmap` or `shard_map`, the axes over which the gradients are averaged, or `()` if each
            device has a run of its own. It is not needed if a `value_fn` takes the `pmean` itself.

    Example:
        >>> import jax.numpy as jnp, optax, cgd_jax
        >>> def loss(x):
        ...     return jnp.sum(jnp.array([1.0, 1000.0]) * (x - 5) ** 2)
        >>> run = cgd_jax.Run(loss, jnp.array([0.0, 1.0]), cgd_jax.stabilize(optax.adam(1000.0)))
        >>> print(cgd_jax.trajectory(run, steps=50)[1].params.round(2))
        [5. 5.]
    """
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"optimizer must be an optax transformation such as optax.adam(1.0), got {optimizer!r}.")
    settings = Settings(target=target, slack=slack, warm_up=warm_up, loss_budget=loss_budget, outlier=outlier)
    for name, value in settings._asdict().items():
        if not (is_traced(value) or value > 0):
            raise ValueError(f"{name} must be above 0, got {value}.")
    pairs = MEMORY if memory is None else as_count("memory", memory, least=1 if full_batch else 0)

    def init(params: PyTree) -> StabilizeState:
        if not jax.tree.leaves(params):
            # `optax.tree.map_params` passes a placeholder to find what is shaped like the parameters. The L-BFGS
            # pairs have one more axis, so a plain leaf takes the place of the search's state.
            return StabilizeState(optimizer.init(params), limiter.init_limiter(params), 0, init_report(float))  # pyrefly: ignore
        arrays = real_params(jax.tree.map(lambda x: jnp.zeros_like(x) if hasattr(x, "dtype") else x, params))
        by_default = optax.tree.size(arrays) < LARGE_MODEL if memory is None else pairs > 0
        search = init_search(arrays, pairs) if (by_default if full_batch is None else full_batch) else None
        report = init_report(working_dtype(arrays))
        return StabilizeState(optimizer.init(params), limiter.init_limiter(arrays), search, report)

    def update(updates: PyTree, state: Any, params: PyTree = None, **extra: Any) -> tuple[PyTree, StabilizeState]:
        if full_batch and extra.get("value_fn") is None:
            raise TypeError("The full-batch method tries steps: pass update value_fn=lambda params: loss(params).")
        point = read_point(updates, params, extra, axis_name)
        extra |= {"value": point.value, "grad": point.grad}
        base = base_step.Base(optimizer.init, functools.partial(call_update, optimizer, **extra))
        updates = base_step.past_stale_nans(updates, point.grad)
        return _control(base, updates, point, state, settings, retry=bool(full_batch))

    return optax.GradientTransformationExtraArgs(init, update)  # pyrefly: ignore[bad-argument-type]


def stabilize_report(opt_state: optax.OptState) -> StabilizeReport:
    """Read what `stabilize` has done, from its state or from any tree that holds it once.

    Example:
        >>> import optax, cgd_jax
        >>> run = cgd_jax.Run(lambda x: 2 * x**2, 1.0, cgd_jax.stabilize(optax.sgd(2.0)))
        >>> report = cgd_jax.stabilize_report(cgd_jax.trajectory(run, steps=1)[1].opt_state)
        >>> print(report.why, report.stepped_in_at, report.curvature, report.effective_rate)
        overshoot 0 4.0 0.25
        >>> print(report)
        stabilize changed 1 of 1 steps, and skipped 0. It last stepped in at step 0, for overshoot.
        The last was at 0.125 times the base's rate.
    """
    nodes = jax.tree.leaves(opt_state, is_leaf=lambda node: isinstance(node, PackedReport))
    reports = [node.unpacked for node in nodes if isinstance(node, PackedReport)]
    if len(reports) != 1:
        raise ValueError(f"Expected the state of one stabilize(...), but found {len(reports)}.")
    return reports[0]


def _control(
    base: base_step.Base, updates: PyTree, point: Point, last: StabilizeState, settings: Settings, retry: bool
) -> tuple[PyTree, StabilizeState]:
    """The update and the next state."""
    shortening, length = limiter.shorten_outlier(last.limiter, updates, settings)
    updates = scaled(shortening, updates)
    proposal = base_step.propose(base, last.base_state, updates, point.params)
    step = proposal.step
    started, sums = limiter.measure(last.limiter, point._replace(grad=scaled(shortening, point.grad)), step)
    # A scale that suited one batch says nothing of the minibatches that follow.
    is_over = last.search is not None and not retry and has_changed(last.search, point.value)
    released = limiter.let_go(started, is_over)
    scalars = limiter.limit(released, sums, point.value, length, settings)
    skipped = ~jnp.isfinite(point.value + sums.present_size + sums.step + sums.path)
    skipped = computed_once(skipped.astype(length.dtype)) > 0
    cut = computed_once(jnp.where(skipped | (sums.step_square == 0), 0, scalars.cut))
    after = limiter.advance(started, scalars, sums, step, cut)
    decision, search = _limited(step, cut, skipped, point, after.scalars, sums), last.search
    if search is not None and point.value_fn is not None and base_step.is_like(updates, point.grad):
        step_for = functools.partial(base.step, proposal.state)
        revise = functools.partial(
            search_if_due, decision, search, point, scaled(cut, step), step_for, last.limiter, retry
        )
        decision, search = revise() if is_traced(cut) else _compiled_once(revise)
        after = limiter.overrule(after, decision.scale)
    reason = _reason(decision, (shortening < 1) | ((cut > 0) & (cut < 1)), last.limiter.scalars.scale)
    # A base that takes signs steps past an infinite entry, which must not stay in its momentum.
    bounded = like(updates, jax.tree.map(lambda g: jnp.clip(g, -length, length), updates))
    step, base_state = base_step.conclude(base, last.base_state, bounded, point.params, proposal, decision)
    return step, StabilizeState(base_state, after, search, record(last.report, decision, reason))


def _compiled_once(function: Callable[[], PyTree]) -> PyTree:
    """`function()`, compiled once for all equal traces. Outside `jit`, JAX would compile its loops at every step."""
    traced, closure = trace(function)
    return _evaluate(traced.bind(closure))


_evaluate = jax.jit(Traced.__call__)


def _limited(
    step: PyTree, cut: jax.Array, skipped: jax.Array, point: Point, now: limiter.Scalars, sums: limiter.Sums
) -> Decision:
    """The limiter's decision."""
    multiple = computed_once(jnp.where(skipped, 0, jnp.where(cut > 0, cut, 1) * now.scale))
    bend = now.first_loss - point.value - sums.pull
    return Decision(
        step=scaled(multiple, step),
        multiple=multiple,
        scale=now.scale,
        skipped=skipped,
        overshot=False,
        effective_rate=multiple * sums.step_square / sums.step,
        curvature=jnp.where(skipped, jnp.nan, 2 * bend / sums.displacement_square),
        trials=jnp.int32(0),
    )


def _reason(decision: Decision, is_spike: jax.Array, last_scale: jax.Array) -> jax.Array:
    """The gravest cause of an intervention that arose at this step."""
    causes = {
        Reason.bad_batch: decision.skipped,
        Reason.overshoot: decision.overshot,
        Reason.spike: is_spike,
        Reason.travel: (decision.scale < 1) & (last_scale == 1),
    }
    reason = jnp.int32(Reason.none)
    for code, holds in reversed(causes.items()):  # `jnp.select` would cost a reduction
        reason = jnp.where(holds, jnp.int32(code), reason)
    return reason
