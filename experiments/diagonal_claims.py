"""When the diagonal network stays at the edge: quadratic against subquadratic loss, Claim 1 and Theorem 2."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import output
import xarray as xr
from absl import app, flags

from cgd_jax import Mean, Run, Static, diagonal, plots, sweep, trajectory
from cgd_jax.cli.counts import define_count

X = flags.DEFINE_float("x", 0.5, "The sample is (1, x), where it has two features.")
SIDE = define_count("side", 64, "The cells along each side of a map.", least=9)
STEPS = define_count("steps", 5000, "The most steps of each run.", least=100)
ETA = flags.DEFINE_float("eta", 1.1, "The rate of the run that shows Theorem 2's phases.")
LOSSES = {0.0: "quadratic", 1.0: "subquadratic"}


def residual_loss(r: jax.Array, flattening: jax.Array) -> jax.Array:
    """r²/4 for a flattening of 0, and (√(1 + r²) − 1)/2 for 1. They have the same curvature at r = 0."""
    return r**2 / (2 + 2 * jnp.sqrt(1 + flattening * r**2))


def level(x: float, run: Run) -> jax.Array:
    """ηS with the residual taken as zero. Under a subquadratic loss, S itself is small at the ends of a swing."""
    masses = run.params.plus**2 + run.params.minus**2
    return 2 * run.opt_state.hyperparams["learning_rate"] * (masses @ np.array([1, x**2])[: len(masses)])


def loss_maps(x: float, etas: np.ndarray, alphas: np.ndarray, steps: int) -> xr.Dataset:
    """For both losses and d = 1 and 2: how long each run that converges is above the edge, and where it ends."""

    def make_run(features: int, flattening: jax.Array, eta: jax.Array, alpha: jax.Array) -> Run:
        options = {"optimizer": optax.inject_hyperparams(optax.sgd), "loss": lambda r: residual_loss(r, flattening)}
        return diagonal.make_run([1.0, x][:features], 1.0, eta=eta, alpha=alpha, **options)

    grid = {"features": Static([1, 2]), "flattening": list(LOSSES), "eta": etas, "alpha": alphas}
    data = sweep(
        make_run, grid, steps, observe={"share": Mean(lambda run: level(x, run) > 2), "end": partial(level, x)}
    )
    data = data.assign(above=(data.share * (steps + 1)).round())[["above", "end"]].where(data.outcome == "converged")
    data["critical"] = ("features", "alpha"), [diagonal.critical_rate([1, x][:d], 1, alpha=alphas) for d in (1, 2)]
    for name, text in {"eta": "learning rate η", "alpha": "initial scale α", "above": "steps above the edge"}.items():
        data[name].attrs["long_name"] = text
    return data


def compare_losses() -> None:
    data = loss_maps(X.value, np.geomspace(0.02, 2, SIDE.value), np.geomspace(0.05, 6, SIDE.value), STEPS.value)
    figure, axes = plots.subplots(2, 2, size=(4.9, 3.4))
    for (row, column), ax in np.ndenumerate(axes):
        panel = data.isel(flattening=row, features=column)
        title = f"{LOSSES[float(panel.flattening)]}, d = {int(panel.features)}"
        past = panel.where(panel.eta > panel.critical)
        stays = past.where(past.above > 20)
        print(f"{title}: {int(past.critical.count())} runs are above the critical rate")
        print(f"  {int(past.above.count())} converge, {int(stays.above.count())} after over 20 steps above the edge")
        print(f"  Their median ηS at the end is {stays.end.median():.2f}")
        plots.value_map(panel.above.clip(min=1), ax, log=True, vmin=1, vmax=1000).set_title(title, loc="right")
        plots.boundaries({"critical rate": panel.critical}, ax)
    figure.suptitle("Runs that converge, by their time above the edge. Grey runs have not converged")
    output.save("diagonal_losses", figure, data)


def longest_stays(x: float, steps: int) -> dict[str, float]:
    """Claim 1: the most steps above the edge of a run that converges, from 1.01 to 1.9 times the critical rate."""
    settings = {
        "all three conditions": (x, 1.0, (1, 1)),
        "d = 1": (0.0, 1.0, (1, 1)),
        "x = 1": (1.0, 1.0, (1, 1)),
        "y = 0": (x, 0.0, (2, 1)),
        "y = 0, from beside an interpolator": (x, 0.0, (1.02, 1)),
    }
    stays = {}
    for name, (feature, mu, scales) in settings.items():
        etas = np.linspace(1.01, 1.9, 30) * diagonal.critical_rate([1, feature], mu, alpha=0.01, scales=scales)
        result = diagonal.one_sample(x=feature, mu=mu, eta=etas, alpha=0.01, scales=scales, steps=steps)
        stays[name] = float(result.steps_above_edge.fillna(0).max())
    return stays


def regime_onsets(x: float, steps: int) -> tuple[float, float]:
    """The least rates at which the residual ends up changing sign at every step, and at which ηS passes 2."""
    data = diagonal.one_sample(x=x, mu=1.0, eta=np.arange(300, 1000, 2) / 1000, alpha=0.01, steps=steps)
    return float(data.t0.notnull().idxmax()), float((data.steps_above_edge > 0).idxmax())


def three_phases(xs: list[float], steps: int) -> xr.Dataset:
    """Theorem 2, over 1 < ημ < 2: which runs converge, in which phases, and with what error for two small starts."""
    data = diagonal.one_sample(x=xs, mu=1.0, eta=np.linspace(1.05, 1.95, 10), alpha=[1e-4, 1e-12], steps=steps)
    data["converges"] = data.convergence_rate < 1
    data["in_order"] = (data.t0 > 0) & (data.t0 < data.t_conv) & (data.t_conv < data.steps_to_tol)
    floor = xr.apply_ufunc(lambda x, eta: diagonal.error_floor(x=x, mu=1.0, eta=eta), data.x, data.eta)
    return data.assign(over_floor=(data.error / floor).where(data.converges))


def draw_phases() -> None:
    marks = diagonal.one_sample(x=X.value, mu=1.0, eta=ETA.value, alpha=1e-6, steps=STEPS.value)
    run = diagonal.make_run([1.0, X.value], 1.0, eta=ETA.value, alpha=1e-6)
    history, _ = trajectory(run, int(marks.steps_to_tol.fillna(STEPS.value)))
    figure, ax = plots.subplots(size=(6.5, 3.4))
    size = (2 * history.loss**0.5).assign_attrs(long_name="|residual|")
    plots.curves(size.where(size.step > 0), ax, linestyle="", marker=".", markersize=2, color="black")
    ends = [1, float(marks.t0), float(marks.t_conv), history.sizes["step"]]
    for phase, name in enumerate(["no oscillation", "swings above the edge", "linear convergence"]):
        ax.axvspan(*ends[phase : phase + 2], color=plots.LINE_COLORS[phase], alpha=0.2, linewidth=0, label=name)
    ax.set(xscale="log", xlim=(1, ends[-1]), title=f"x = {X.value:g}, η = {ETA.value:g}, α = 1e-6")
    ax.legend(loc="lower left")
    output.save("diagonal_phases", figure, history)


def main(_: list[str]) -> None:
    jax.config.update("jax_enable_x64", True)
    compare_losses()
    for name, stay in longest_stays(X.value, STEPS.value).items():
        print(f"Claim 1, {name}: at most {stay:.0f} steps above the edge before converging")
    print("Signs alternate from η = {:.3f}, and ηS passes 2 from {:.3f}".format(*regime_onsets(X.value, STEPS.value)))
    data = three_phases([0.1, 0.2, 0.3, 0.5], 10 * STEPS.value)
    print(
        "Theorem 2, of 8 runs at each rate:",
        data[["converges", "in_order"]].drop_vars("mu").sum(["x", "alpha"]).to_pandas().T.to_string(),
        sep="\n",
    )
    print(f"Errors are from {data.over_floor.min():.3f} to {data.over_floor.max():.3f} times the floor")
    draw_phases()


if __name__ == "__main__":
    app.run(main)
