"""Where the controller paper's continuous theory and its Algorithm 1 part ways. docs/what-holds.md cites each line."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import output
import xarray as xr
from absl import app
from matplotlib.figure import Figure

from cgd_jax import History, Run, cgd, critical_learning_rate, flow_stability, plots, step_stability, sweep
from cgd_jax.problems import TOY_PROBLEMS
from cgd_jax.run import LossFn


def theorem3() -> None:
    for place, setpoint in ((3.0, None), (0.0, None), (3.0, 3.0)):
        verdict = flow_stability(lambda theta: (theta - 3) ** 2, place, k1=1.0, k2=1.0, setpoint=setpoint).verdict
        print(f"Theorem 3 on (θ − 3)², at θ = {place:g} with setpoint {setpoint or 0:g}: {verdict}")


def any_curvature() -> None:
    for name, loss in {"θ²": jnp.square, "θ⁴": lambda theta: theta**4, "−θ²": lambda theta: -(theta**2)}.items():
        flow, step = flow_stability(loss, 0.0, k1=1.0, k2=3.0), step_stability(cgd(0.1, 1.0, 3.0), loss, 0.0)
        print(f"Same gains (1, 3) on {name}: the ODE is {flow.verdict}, Algorithm 1 at η = 0.1 is {step.verdict}")


def higher_rate() -> None:
    for name, problem in TOY_PROBLEMS.items():
        rates = [
            f"k = {k:g}: {critical_learning_rate(lambda eta, k=k: cgd(eta, k, k), problem.loss, jnp.zeros(2)):.4g}"
            for k in (0.0, 0.2)
        ]
        print(f"Critical rate on the {name}. " + "; ".join(rates))


def equation5() -> None:
    """Eq. 5 as written has the opposite signs to Algorithm 1, and half the K₁."""

    def make_run(name: str, k: float) -> Run:
        problem = TOY_PROBLEMS[name]
        return problem.run(cgd(problem.learning_rate, -k / 2, -k))

    result = sweep(make_run, {"name": list(TOY_PROBLEMS), "k": [0.05, 0.1, 0.2]}, 1000)
    for name in TOY_PROBLEMS:
        print(f"Eq. 5 on the {name}, k = 0.05, 0.1, 0.2: {', '.join(outcome_names(result.sel(name=name)))}")


def fixed_points() -> xr.DataArray:
    def make_run(c: float) -> Run:
        return Run(lambda theta: (theta - c) ** 2, c + 0.9, cgd(0.4, 0.1, 0.1))

    result = sweep(make_run, {"c": np.arange(-60, 101) / 20}, 1000, observe={"theta": lambda run: run.params})
    shown = result.sel(c=[0, 1, 3, 5])
    for c, theta, outcome in zip(shown.c.values, shown.theta.values, outcome_names(shown), strict=True):
        print(f"Algorithm 1 on (θ − {c:g})²: {outcome}" + (f" at {theta:.6f}" if outcome != "diverged" else ""))
    return result.theta.where(np.array(outcome_names(result)) != "diverged").assign_attrs(long_name="final θ")


def boundary() -> xr.DataArray:
    def make_loss(sign: float) -> LossFn:
        return lambda theta: theta**2 + sign * theta**4

    observe = {"curve": History(lambda run: run.loss_fn(run.params))}
    result = sweep(lambda sign: Run(make_loss(sign), 0.1, optax.sgd(1.0)), {"sign": [1, -1]}, 1000, observe=observe)
    for sign, outcome, loss in zip(result.sign.values, outcome_names(result), result.loss.values, strict=True):
        jacobian = step_stability(optax.sgd(1.0), make_loss(float(sign)), 0.0).jacobian.item()
        ending = outcome if outcome == "diverged" else f"loss 0.01 falls to {loss:.2g}"
        print(f"Gradient descent on θ² {sign:+d}·θ⁴ at η = 1: Jacobian {jacobian:g}, {ending}")
    return (
        result.curve.assign_coords(sign=["θ² + θ⁴", "θ² − θ⁴"]).rename(sign="function").assign_attrs(long_name="loss")
    )


def outcome_names(result: xr.Dataset) -> list[str]:
    return result.outcome.astype(str).values.tolist()


def draw(data: xr.Dataset) -> Figure:
    figure, (left, right) = plots.subplots(1, 2)
    left.plot(data.c, data.c, "--", color="0.5", label="the minimum")
    plots.curves(data.fixed_points, left, x="c", log=False, label="where it ends, unless it diverges")
    left.set(title="Algorithm 1 on (θ − c)², k = 0.1")
    left.legend(fontsize="small")
    plots.curves(data.boundary.clip(max=10), right).set(title="One Jacobian, two fates: GD at η = 1", ylim=(1e-5, 1))
    return figure


def main(_: list[str]) -> None:
    with jax.enable_x64(True):
        theorem3()
        any_curvature()
        higher_rate()
        equation5()
        data = xr.Dataset({"fixed_points": fixed_points(), "boundary": boundary()})
    output.save("stability_claims", draw(data), data)


if __name__ == "__main__":
    app.run(main)
