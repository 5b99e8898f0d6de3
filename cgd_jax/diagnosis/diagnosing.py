"""`diagnose`: is this run stable, how close is it, and which layer?"""

import dataclasses
import functools
import itertools
import textwrap
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from cgd_jax._core.checks import as_count
from cgd_jax._core.linear_step import UpdatePoint, floats
from cgd_jax._core.precision import full_precision
from cgd_jax._core.tracing import Traced, trace
from cgd_jax._core.trees import all_finite, largest
from cgd_jax.control.step_readings import typical_travel
from cgd_jax.diagnosis import judgement
from cgd_jax.diagnosis.edge import mode_shares, read_edge, step_hessian, unread_edge
from cgd_jax.diagnosis.judgement import Judgement
from cgd_jax.diagnosis.report import Diagnosis
from cgd_jax.diagnosis.step_kind import Cycle, as_whole_step, find_cycle, objections
from cgd_jax.diagnosis.trials import LEAST_STEPS, is_collapsed, loss_of_scaling, step_shares, try_steps
from cgd_jax.run import PyTree, Run
from cgd_jax.stability.fields import as_learning_rate, check_concrete
from cgd_jax.stability.response import NoDerivativeError, as_vector
from cgd_jax.stability.traced_run import TracedRun, needs

_MOST_RESIDUAL = 0.25  # over the edge ratio

_NO_LIMIT = "The edge ratio is no limit here, so the step ratio decides: the optimiser"
_OBJECTIONS = {
    "climbs": f"{_NO_LIMIT} goes uphill first, as SAM does.",
    "reads_loss": f"{_NO_LIMIT} sets its step from the loss's value, as a line search does.",
    "normalizes": f"{_NO_LIMIT} normalises its step, as Lion, Muon, LAMB and hard clipping do.",
}
_NO_CURVATURE = "There is no edge ratio: the loss or the update has no finite derivative of the order that it needs."
_NOT_FOUND = (
    "There is no edge ratio: the search found no real eigenvalue. Either max_hvps is too low, "
    "or the eigenvalue is complex, as it can when stop_gradient hides a target that moves."
)


class _EdgeReading(NamedTuple):
    """The edge ratio and the shares of its mode, or why there is none."""

    ratio: float = np.nan
    shares: PyTree = None
    note: str = ""


@full_precision()
def diagnose(run: Run, *, learning_rate: float | None = None, trial_steps: int = 24, max_hvps: int = 20) -> Diagnosis:
    """Is this run stable, how close to the edge is it, and in which layer? Print the result for a report.

    It works on a copy, for any optax optimiser, from what that optimiser's `update` does. From a loop of your
    own, call `diagnose(Run(loss, params, tx, opt_state=opt_state, batch_fn=batch_fn, step=step))`. Without a
    `batch_fn`, the loss is taken to be that of a full batch.

    Args:
        run: The run as it is now.
        learning_rate: The rate, or a schedule's peak, in whose terms to give `critical_rate`. By default it is
            the `learning_rate` of `optax.inject_hyperparams`, if the state holds just one.
        trial_steps: How many steps the copy takes, at least 4.
        max_hvps: The most Hessian-vector products for the edge ratio. It keeps one vector for each.

    Example:
        >>> import jax.numpy as jnp, optax, cgd_jax
        >>> loss = lambda p: 2 * p["sharp"] ** 2 + p["flat"] ** 2 / 2
        >>> found = cgd_jax.diagnose(cgd_jax.Run(loss, {"sharp": 1.0, "flat": 1.0}, optax.sgd(0.6)), learning_rate=0.6)
        >>> print(found.verdict, f"{found.edge_ratio:.3f} {found.critical_rate:.3f} {found.shares['sharp']:.0%}")
        unstable 1.200 0.500 100%
    """
    _check(run)
    trial_steps, max_hvps = as_count("trial_steps", trial_steps, LEAST_STEPS), as_count("max_hvps", max_hvps)
    rate = _injected_rate(run.opt_state) if learning_rate is None else as_learning_rate(learning_rate)
    copy = TracedRun.of(run)
    # Without this, NumPy data would be copied to the device at every call.
    copy = copy._replace(loss=jax.device_put(copy.loss), update=jax.device_put(copy.update)).evaluated()
    if not _is_finite(copy.point):
        found = _without_readings(judgement.DIVERGED, run.params)
    elif (cycle := find_cycle(copy.update, copy.point)) is None:
        found = _without_readings(judgement.IDLE, run.params)
    else:
        found = _from_trials(copy.called(cycle.wait), cycle, run.batch_fn is not None, trial_steps, max_hvps)
    factor = _critical_factor(found.edge_ratio, run, copy.update)
    return dataclasses.replace(found, critical_factor=factor, learning_rate=rate)


def _from_trials(copy: TracedRun, cycle: Cycle, minibatches: bool, trial_steps: int, max_hvps: int) -> Diagnosis:
    reading = _edge_reading(copy, cycle, max_hvps)
    # A step of several calls is tried whole, from the call after one that moved.
    start = copy if cycle.calls == 1 else copy.called()
    trials, end = try_steps(start, trial_steps, cycle.calls)
    if is_collapsed(end, trials):
        return _without_readings(judgement.COLLAPSED, copy.point.params)
    if np.isnan(reading.ratio) and _is_finite(end.point):
        # Adam's first step is the gradient's sign. It has an edge only once it has a second moment.
        later = _edge_reading(end.called(cycle.calls - 1), cycle, max_hvps)
        note = f"The edge ratio is from {trial_steps} steps on, since the present state has none."
        reading = reading if np.isnan(later.ratio) else later._replace(note=note)
    step = int(end.point.step) // cycle.calls
    scaling = functools.partial(loss_of_scaling, start, trials)
    verdict, reason = judgement.judge_run(reading.ratio, trials, step, minibatches, scaling)
    shares = step_shares(start, cycle.calls) if reading.shares is None else reading.shares
    found = Diagnosis(
        verdict,
        f"{reason} {reading.note}".strip(),
        jax.tree.map(float, jax.device_get(shares)),
        edge_ratio=reading.ratio,
        step_ratio=trials.step_ratio,
        relative_travel=float(trials.travel[-1]) if minibatches else np.nan,
        typical_travel=float(typical_travel(step)) if minibatches else np.nan,
        mean_loss=float(trials.loss.mean(dtype=float)),
    )
    # Only a steady run jitters about a mean.
    is_steady = minibatches and step >= judgement.SETTLED and not found.alarm
    return dataclasses.replace(found, noise_loss=trials.noise_loss) if is_steady else found


def _check(run: Run) -> None:
    if not isinstance(run, Run):
        raise TypeError(
            f"diagnose takes a Run, got {type(run).__name__}. From a loop of your own, "
            "pass cgd_jax.Run(loss_fn, params, optimizer, opt_state=opt_state)."
        )
    check_concrete((run.params, run.opt_state))


def _injected_rate(opt_state: PyTree) -> float:
    found = optax.tree.get_all_with_path(opt_state, "learning_rate")
    rates = [rate for _, rate in found if jax.tree_util.all_leaves([rate]) and np.shape(rate) == ()]
    return float(rates[0]) if len(rates) == 1 else np.nan


def _critical_factor(edge_ratio: float, run: Run, update: Traced) -> float:
    """The ratio follows the rate, unless the step also pulls on a stored copy of the parameters."""
    init, constants = trace(run.optimizer.init, run.params)
    copies = init.depends_on([False] * len(constants) + [True] * len(jax.tree.leaves(run.params)))
    if any(itertools.compress(jax.tree.leaves(copies), needs(update).leaves)):
        return np.nan
    return np.inf if edge_ratio <= 0 else 1 / edge_ratio


def _without_readings(judged: Judgement, params: PyTree) -> Diagnosis:
    return Diagnosis(*judged, shares=jax.tree.map(lambda _: np.nan, params))


def _edge_reading(copy: TracedRun, cycle: Cycle, max_hvps: int) -> _EdgeReading:
    loss, update, point = copy
    if cycle.calls > 1 and not cycle.climbs:
        point = as_whole_step(update, point, cycle.calls)
    if causes := ["climbs"] if cycle.climbs else objections(update, point):
        return _EdgeReading(note=_OBJECTIONS[causes[0]])
    try:
        hessian = step_hessian(loss, point.params, point.step)
        edge = read_edge(hessian, update, point, cycle.calls, unread_edge(point.params), max_hvps)
    except NoDerivativeError as error:
        return _EdgeReading(note=f"{_NO_CURVATURE} JAX says: {textwrap.shorten(str(error), 160)}")
    ratio, residual = float(edge.ratio), float(edge.residual)
    if np.isnan(ratio):
        return _EdgeReading(note=_NO_CURVATURE)
    is_found = residual <= _MOST_RESIDUAL * abs(ratio) + 1e-4
    return _EdgeReading(ratio, mode_shares(edge)) if is_found else _EdgeReading(note=_NOT_FOUND)


@jax.jit
def _is_finite(point: UpdatePoint) -> jax.Array:
    # The state may hold an infinity, such as the best loss so far.
    has_nan = jnp.isnan(largest(as_vector((point.value, floats(point.state)))))
    return all_finite(as_vector((point.value, point.grad, point.params))) & ~has_nan
