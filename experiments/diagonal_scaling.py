"""Figures 4 and 5 and Theorem 1 on the diagonal network: how the delay, the error and the rate depend on α and η."""

import jax
import numpy as np
import output
import xarray as xr
from absl import app, flags
from scipy.stats import linregress

from cgd_jax import diagonal, plots, trajectory
from cgd_jax.cli.counts import define_count

X = flags.DEFINE_float("x", 0.5, "The sample is (1, x), with 0 < |x| < 1.")
DELAY_ETA = flags.DEFINE_float("delay_eta", 1.1, "The rate of Figure 4.")
SMALL_ETAS = flags.DEFINE_list("small_etas", ["0.3", "0.6", "0.9"], "Rates below 1, for Figure 5 and Theorem 1.")
LARGE_ETAS = flags.DEFINE_list("large_etas", ["1.05", "1.1", "1.2"], "Rates above 1, for Figure 5.")
STEPS = define_count("steps", 20_000, "The most steps of each run.")


def converged(eta: float | list[str], alpha: np.ndarray | float, x: float) -> xr.Dataset:
    result = diagonal.one_sample(x=x, mu=1.0, eta=np.array(eta, float), alpha=alpha, steps=STEPS.value)
    if result.convergence_rate.isnull().any():
        raise app.UsageError(f"Some run at x = {x}, η = {eta} has not converged within --steps.")
    return result


def figure4() -> None:
    data = converged(DELAY_ETA.value, np.geomspace(1e-12, 1e-2, 31), X.value)
    data["delay"] = (data.t_conv - data.t0).assign_attrs(long_name="steps at the edge, t_conv − t0")
    depth, slope = -np.log(data.alpha), diagonal.delay_slope(x=X.value, mu=1.0, eta=DELAY_ETA.value)
    fit = linregress(depth, data.delay)
    print(f"Figure 4: slope {fit.slope:.2f} (predicted {slope:.2f})")
    print(f"Figure 4: intercept {fit.intercept:.0f}, R² {fit.rvalue**2:.4f}")
    data["predicted"] = slope * depth + (data.delay - slope * depth).mean()
    figure, ax = plots.subplots(size=(5.0, 3.4))
    plots.against_prediction(data.delay, data.predicted, ax, x="alpha").set(xscale="log", ylim=(0, None))
    ax.legend(ax.lines, [f"measured, slope {fit.slope:.2f}", f"predicted slope {slope:.2f}, offset fitted"])
    output.save("diagonal_figure4", figure, data)


def figure5() -> None:
    alphas = np.geomspace(1e-8, 1e-3, 16)
    large, small = (converged(flag.value, alphas, X.value) for flag in (LARGE_ETAS, SMALL_ETAS))
    large["predicted"] = large.eta.copy(data=diagonal.error_floor(x=X.value, mu=1.0, eta=large.eta))
    exponents = small.eta.copy(data=diagonal.error_exponent(x=X.value, mu=1.0, eta=small.eta))
    small["predicted"] = small.error.isel(alpha=0, drop=True) * (small.alpha / alphas[0]) ** exponents
    for eta, errors, floor in zip(large.eta.values, large.error.values, large.predicted.values, strict=True):
        print(f"Figure 5, η = {eta}: error from {errors.min():.3f} to {errors.max():.3f} (floor {floor:.3f})")
    for eta, errors, exponent in zip(small.eta.values, small.error.values, exponents.values, strict=True):
        slope = linregress(np.log(alphas), np.log(errors)).slope
        print(f"Figure 5, η = {eta}: error ∝ α^{slope:.3f} (predicted {exponent:.3f})")
    figure, (left, right) = plots.subplots(1, 2, size=(4.6, 3.4))
    plots.against_prediction(large.error, large.predicted, left, x="alpha")
    left.set(xscale="log", ylim=(0, 1.3), title="ημ > 1. Lines: predicted floors")
    plots.against_prediction(small.error, small.predicted, right, x="alpha")
    right.set(xscale="log", yscale="log", title="ημ < 1. Lines: predicted slopes")
    output.save("diagonal_figure5", figure, xr.concat([small, large], "eta", data_vars="all"))


def theorem1() -> None:
    limits, distances, sample = converged(SMALL_ETAS.value, 0.01, X.value), [], jax.numpy.array([1.0, X.value])
    for eta in limits.eta.values:
        run = diagonal.make_run(sample, 1.0, eta=eta, alpha=0.01)
        beta = trajectory(run, STEPS.value, observe={"beta": lambda run: run.params.beta})[0].beta.values
        distances.append(np.linalg.norm(beta - beta[-1], axis=1)[: int(limits.steps_to_tol.max())])
    distance = xr.DataArray(distances, {"eta": limits.eta, "step": np.arange(len(distances[0]))})
    data = xr.Dataset({"distance": distance.where((distance > 1e-11).cumprod("step")), "rate": limits.convergence_rate})
    data.distance.attrs["long_name"] = "distance to the limit ‖β − β∞‖"
    end = data.distance.idxmin("step")
    data["predicted"] = (data.distance.min("step") * data.rate ** (data.step - end)).where(data.distance < 1e-1)
    for eta in data.eta.values:
        tail = data.distance.sel(eta=eta).where(lambda distance: distance < 1e-4, drop=True)
        measured = np.exp(linregress(tail.step, np.log(tail)).slope)
        print(f"Theorem 1, η = {eta}: factor {measured:.4f} a step (predicted {float(data.rate.sel(eta=eta)):.4f})")
    errors = converged(0.1, np.array([1e-2, 1e-8]), x=2.0).error.values
    print(f"Theorem 1 at x = 2, η = 0.1: error {errors[0]:.3f} for α = 1e-2, and {errors[1]:.3f} for 1e-8")
    figure, ax = plots.subplots(size=(5.0, 3.4))
    plots.against_prediction(data.distance, data.predicted, ax, x="step").set(yscale="log", title="Lines: |1 − ηS|ᵗ")
    output.save("diagonal_theorem1", figure, data)


def main(_: list[str]) -> None:
    jax.config.update("jax_enable_x64", True)
    figure4()
    figure5()
    theorem1()


if __name__ == "__main__":
    app.run(main)
