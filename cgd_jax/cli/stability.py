"""`cgd-jax stability`: is this rate stable, why not, and which gains would make it so?"""

import warnings
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from absl import flags

from cgd_jax._core.checks import InconclusiveWarning
from cgd_jax._core.trees import flatten_on_host, unflatten
from cgd_jax.cli.options import RATE_NAMES
from cgd_jax.cli.problem import CommandProblem, load_problem
from cgd_jax.control.gains import MatrixGain
from cgd_jax.curvature.spectrum import sharpness
from cgd_jax.diagnosis.diagnosing import diagnose
from cgd_jax.diagnosis.report import format_row
from cgd_jax.problems import TOY_PROBLEMS
from cgd_jax.run import Run
from cgd_jax.stability.critical_rate import critical_learning_rate
from cgd_jax.stability.design import design_gains
from cgd_jax.stability.fields import NotApplicableError
from cgd_jax.stability.verdicts import step_stability
from cgd_jax.sweeps.trajectories import trajectory


def execute(options: flags.FlagValues) -> None:
    problem = load_problem(options)
    rate_name = _rate_name(options, problem)
    rate = problem.settings[rate_name]
    run, place = _point(options, problem)
    loss_fn = run.value_fn()
    if not np.isfinite(loss := float(loss_fn(run.params))):
        raise ValueError(f"The loss is {loss} at {place}. Try --at=start, or fewer --steps.")

    def largest_rate() -> str:
        with warnings.catch_warnings(action="ignore", category=InconclusiveWarning):  # It repeats the reason.
            critical = critical_learning_rate(run, lambda rate: problem.make_run(**{rate_name: rate}).optimizer)
        return f"{critical:.6g}\n{critical.reason}"

    def verdict() -> str:
        found = step_stability(run)
        return f"{found}\nThis is about returning to this very point. The diagnosis is about training on from it."

    def gains() -> str:
        design = design_gains(run, rate)
        k2 = "H − I/η" if isinstance(design.k2, MatrixGain) else f"{design.k2:.6g}"
        advice = f"k1 = {design.k1:g}, k2 = {k2} would" if design.feasible else "none would"
        return f"{advice} let the optimiser cgd hold this point at this rate.\n{design.reason}"

    _report("point", lambda: f"{place}, with loss {loss:.6g}" + (" on one batch" if run.batch_fn else ""))
    _report("rate", lambda: f"{rate:.6g}")
    print(diagnose(run, learning_rate=rate if rate > 0 else None), flush=True)
    _report("sharpness", lambda: f"{sharpness(loss_fn, run.params):.6g}")
    _report("critical rate", largest_rate)
    if run.batch_fn is None:  # Both are about an equilibrium, and minibatches have none.
        _report("verdict", verdict)
        _report("gains", gains)


def _rate_name(options: flags.FlagValues, problem: CommandProblem) -> str:
    names = [options.rate_name] if options.rate_name else RATE_NAMES
    for name in names:
        if name in problem.settings:
            return name
    raise ValueError(
        f"{options.problem} has no setting {' or '.join(map(repr, names))}. Name its rate with --rate_name."
    )


def _report(name: str, answer: Callable[[], str]) -> None:
    """Print one answer. A refusal, as of a dense Jacobian for a large model, must not cost the others."""
    try:
        text = answer()
    except NotApplicableError as error:
        text = f"not computed: {error}"
    print(format_row(name, text), flush=True)


def _point(options: flags.FlagValues, problem: CommandProblem) -> tuple[Run, str]:
    """The run, moved to the point that --at names, and that point in words."""
    run = problem.make_run()
    if not isinstance(run, Run):
        raise ValueError(f"{options.problem} must return a cgd_jax.Run, got a {type(run).__name__}.")
    at = options.at or ("start" if run.batch_fn else "minimum")
    if at == "start":
        return run, "the start"
    if at == "end":
        return _end(run, options.steps)
    if run.batch_fn:
        raise ValueError("A run with minibatches has no one loss to minimise. Use --at=start or --at=end.")
    if options.problem in TOY_PROBLEMS:  # No solver reaches the quartic's flat minimum.
        minimum = jnp.full_like(run.params, problem.settings["center"])
        return run.replace(params=minimum, opt_state=None), "the minimum"
    # Minima differ in sharpness, and L-BFGS can leap from the start to one that the run would never see.
    end, place = _end(run, options.steps)
    if not end.value_fn()(end.params) < run.value_fn()(run.params):
        end, place = run, "the start"
    return _minimized(end, options.steps), f"where L-BFGS stops, from {place}"


def _end(run: Run, steps: int) -> tuple[Run, str]:
    return trajectory(run, steps, every=steps)[1], f"step {steps} of the run"


def _minimized(run: Run, steps: int) -> Run:
    value_and_grad = jax.jit(jax.value_and_grad(lambda flat: run.value_fn()(unflatten(flat, run.params))))

    def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        value, grad = value_and_grad(flat)
        return float(value), np.asarray(grad, float)

    limits = {"maxiter": steps, "ftol": 0.0, "gtol": 0.0}
    start = flatten_on_host(run.params).astype(float)
    found = scipy.optimize.minimize(objective, start, method="L-BFGS-B", jac=True, options=limits)
    return run.replace(params=unflatten(found.x, run.params), opt_state=None)
