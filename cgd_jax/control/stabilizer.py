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
from cgd_jax.control.batch import Point, like, read_point, scaled
from cgd_jax.control.limiter import LimiterState, Scalars, Sums, init_limiter, is_outlier, limit
from cgd_jax.control.repeated_batch import SearchState, StepFor, init_search, search_if_due
from cgd_jax.control.report import Decision, PackedReport, Reason, StabilizeReport, init_report, record
from cgd_jax.control.step_readings import WINDOW
from cgd_jax.run import PyTree, real_params

MEMORY = 4  # L-BFGS pairs for a small model. More gain little
LARGE_MODEL = 50_000  # parameters. From here on, full batches are rare and eight more copies are costly


class StabilizeState(NamedTuple):
    """The base's state, and that of each part. Read it with `stabilize_report`."""

    base_state: optax.OptState
    limiter: LimiterState
    search: SearchState | None
    report: PackedReport


def stabilize(
    optimizer: optax.GradientTransformation, *, memory: int | None = None, axis_name: Hashable | None = None
) -> optax.GradientTransformationExtraArgs:
    """Wrap an optimiser so that it trains at any learning rate that is too large. Not the paper's method.

    A healthy step is returned untouched. If the weights move too far for their size, each step is multiplied by a
    scale below 1. A spike is cut, and a batch whose gradient is not finite or is an extreme outlier is skipped. If
    the batch repeats and the wrapped optimiser, the base, overshoots, the update is an L-BFGS step. Every update
    vanishes where the base comes to rest, so the minimiser does not move. `stabilize_report` tells what was done.

    `update(grads, opt_state, params, value_fn=...)` needs the loss on this batch as a function of the parameters, with
    the batch and any dropout key held fixed, or passed as keywords that it names. It is never differentiated. Pass
    `value=` too, to save a forward pass, and `grad=` if `grads` is no longer the gradient of `value_fn`. Call it
    under `jax.jit`, and put clipping, weight decay and schedules inside `optimizer`.

    Args:
        optimizer: Any optax transformation that ends in a learning rate.
        memory: The number of past steps that give curvature when the batch repeats. Each adds two copies of the
            parameters to the two that are always kept. With 0 no step is tried and nothing branches, which suits
            minibatches. The default is 0 from 50,000 parameters on, and 4 below that.
        axis_name: Under `pmap` or `shard_map`, the axes over which the gradients are averaged, or `()` if each
            device has a run of its own. It is not needed if `value_fn` takes the `pmean` itself.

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
    memory = None if memory is None else as_count("memory", memory, least=0)

    def init(params: PyTree) -> StabilizeState:
        if not jax.tree.leaves(params):
            # `optax.tree.map_params` passes a placeholder to find what is shaped like the parameters. The L-BFGS
            # pairs have one more axis, so a plain leaf takes the place of the search's state.
            return StabilizeState(optimizer.init(params), init_limiter(params), 0, init_report(float))  # pyrefly: ignore
        arrays = real_params(jax.tree.map(lambda x: jnp.zeros_like(x) if hasattr(x, "dtype") else x, params))
        pairs = (MEMORY if optax.tree.size(arrays) < LARGE_MODEL else 0) if memory is None else memory
        search = init_search(arrays, pairs) if pairs else None
        return StabilizeState(optimizer.init(params), init_limiter(arrays), search, init_report(working_dtype(arrays)))

    def update(updates: PyTree, state: Any, params: PyTree = None, **extra: Any) -> tuple[PyTree, StabilizeState]:
        point = read_point(updates, params, extra, axis_name)
        extra |= {"value": point.value, "grad": point.grad}

        def base_update(grad: PyTree, base_state: optax.OptState, params: PyTree) -> tuple[PyTree, optax.OptState]:
            step, base_state = call_update(optimizer, grad, base_state, params, **extra)
            return like(point.params, step), base_state

        step, base_state = base_update(updates, state.base_state, params)
        return _control(step, base_state, point, lambda grad, x: base_update(grad, base_state, x)[0], state)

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


def take_over(optimizer: optax.GradientTransformation, opt_state: PyTree, params: PyTree) -> StabilizeState:
    """The state with which `optimizer`, which is `stabilize(base)`, continues a run in progress.

    `opt_state` is the state of the plain base, or of `stabilize(base)` in any version. It may also be the nested
    dictionaries that a checkpoint library restores without a template, or the flat list of its leaves. The base's
    moments and its place in the schedule carry over, and the rest starts afresh from `params`.

    Example:
        >>> import optax, cgd_jax
        >>> base = optax.adam(0.1)
        >>> _, run = cgd_jax.trajectory(cgd_jax.Run(lambda x: x**2, 1.0, base), steps=3)
        >>> print(optax.tree.get(cgd_jax.take_over(cgd_jax.stabilize(base), run.opt_state, run.params), "count"))
        3
    """
    fresh = optimizer.init(params)
    if not isinstance(fresh, StabilizeState):
        raise TypeError("take_over needs the wrapped optimiser: call take_over(stabilize(base), opt_state, params).")
    wanted, structure = jax.tree.flatten_with_path(fresh.base_state)
    if isinstance(opt_state, list) and jax.tree_util.all_leaves(opt_state):
        saved = dict(zip((_name(path) for path, _ in wanted), opt_state, strict=False))  # the base's leaves are first
    else:
        saved = {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(opt_state)}
        saved |= {name[1:]: leaf for name, leaf in saved.items() if name[:1] == ("base_state",)}
    for path, leaf in wanted:
        if getattr(saved.get(_name(path)), "shape", None) != jnp.shape(leaf):
            raise ValueError(f"opt_state is not this base's: it has no {jax.tree_util.keystr(path)} of {leaf.shape}.")
    return fresh._replace(base_state=structure.unflatten([jnp.asarray(saved[_name(path)]) for path, _ in wanted]))


def _name(path: jax.tree_util.KeyPath) -> tuple[str, ...]:
    """Checkpoint libraries turn attributes and positions into keys, so a leaf is found by the bare names."""
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def _control(
    step: PyTree, base_state: optax.OptState, point: Point, step_for: StepFor, last: StabilizeState
) -> tuple[PyTree, StabilizeState]:
    """The update and the next state, given the base's `step` and its state after that."""
    limiter, cut, sums = limit(last.limiter, point, step)
    # If a window of gradients in a row are outliers, the loss has changed for good.
    outlier = is_outlier(sums, last.limiter) & (last.report.unpacked.stuck_for < WINDOW)
    skipped = outlier | ~jnp.isfinite(point.value + sums.size + sums.step + sums.path)
    skipped = computed_once(skipped.astype(cut.dtype)) > 0
    decision, search = _limited(step, cut, skipped, point, limiter.scalars, sums), last.search
    if search is not None:
        revise = functools.partial(search_if_due, decision, search, point, scaled(cut, step), step_for, last.limiter)
        decision, search = revise() if is_traced(cut) else _compiled_once(revise)
    report = record(last.report, decision, _reason(decision, cut, last.limiter))
    # A skipped batch changes nothing. This selects, since on an accelerator a branch would wait for the host.
    after = base_state, limiter._replace(start=None, packed=limiter.packed.at[0].set(decision.scale))
    base_state, kept = optax.tree.where(skipped, (last.base_state, last.limiter._replace(start=None)), after)
    return decision.step, StabilizeState(base_state, kept._replace(start=limiter.start), search, report)


def _compiled_once(function: Callable[[], PyTree]) -> PyTree:
    """`function()`, compiled once for all equal traces. Outside `jit`, JAX would compile its loops at every step."""
    return _evaluate(*trace(function))


@functools.partial(jax.jit, static_argnums=0)
def _evaluate(program: Traced, closure: list[jax.Array]) -> PyTree:
    return program(closure)


def _limited(step: PyTree, cut: jax.Array, skipped: jax.Array, point: Point, now: Scalars, sums: Sums) -> Decision:
    """The limiter's decision."""
    multiple = computed_once(jnp.where(skipped, 0, cut * now.scale))
    return Decision(
        scaled(multiple, step),
        multiple,
        now.scale,
        skipped,
        overshot=False,
        effective_rate=multiple * sums.step_square / sums.step,
        curvature=jnp.where(
            skipped, jnp.nan, 2 * (now.first_loss - point.value - sums.gain) / sums.displacement_square
        ),
        trials=jnp.int32(0),
    )


def _reason(decision: Decision, cut: jax.Array, last: LimiterState) -> jax.Array:
    """The gravest cause of an intervention that arose at this step."""
    causes = {
        Reason.bad_batch: decision.skipped,
        Reason.overshoot: decision.overshot,
        Reason.spike: cut < 1,
        Reason.travel: (decision.scale < 1) & (last.scalars.scale == 1),
    }
    reason = jnp.int32(Reason.none)
    for code, holds in reversed(causes.items()):  # `jnp.select` would cost a reduction
        reason = jnp.where(holds, jnp.int32(code), reason)
    return reason
