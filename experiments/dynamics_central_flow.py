"""The central flow of a tanh network beside gradient descent and gradient flow, and its end on the diagonal network."""

import warnings

import jax.numpy as jnp
import numpy as np
import optax
import output
import tanh_network
import xarray as xr
from absl import app, flags
from jax.flatten_util import ravel_pytree
from matplotlib.figure import Figure

from cgd_jax import Run, central_flow, diagonal, plots, trajectory
from cgd_jax.cli.counts import define_count

RATES = flags.DEFINE_list("etas", ["0.35", "0.25", "0.45"], "The network's learning rates. The first is drawn.")
SEEDS = define_count("seeds", 3, "How many networks and data sets.")
STEPS = define_count("steps", 1000, "The steps of gradient descent.", least=100)
DIAGONAL_RATES = flags.DEFINE_list("diagonal_etas", ["1.05", "1.1", "1.2"], "The diagonal network's rates.")
FINE = 16  # Euler steps of gradient flow to one of gradient descent


def three_paths(rate: float, seed: int, steps: int) -> xr.Dataset:
    """The central flow's history, with what gradient descent really does, and each flow's distance from it."""
    (loss, params), observe = tanh_network.regression(seed), {"point": lambda run: ravel_pytree(run.params)[0]}
    flow, _ = central_flow(loss, params, rate, steps, observe=observe)
    descent, _ = trajectory(Run(loss, params, optax.sgd(jnp.asarray(rate))), steps, observe=observe)
    plain, _ = trajectory(
        Run(loss, params, optax.sgd(jnp.asarray(rate / FINE))), FINE * steps, observe=observe, every=FINE
    )
    points = descent.point.values
    measured = {
        "descent_loss": descent.loss.values,
        "plain_loss": plain.loss.values,
        "descent_amplitude": np.linalg.norm(np.pad(np.diff(points, 2, axis=0), [(1, 1), (0, 0)], "edge"), axis=1) / 4,
        "gap": np.linalg.norm(flow.point.values - points, axis=1),
        "plain_gap": np.linalg.norm(plain.point.values - points, axis=1),
    }
    return flow.drop_vars("point").assign({name: ("step", values) for name, values in measured.items()})


def scores(run: xr.Dataset) -> dict[str, float]:
    """Over the second half: how much nearer the central flow is, and its predictions over the truth."""
    late = run.isel(step=slice(run.sizes["step"] // 2, None))
    return {
        "times nearer": float(late.plain_gap.mean() / late.gap.mean()),
        "loss": float(late.mean_loss.mean() / late.descent_loss.mean()),
        "amplitude": float((late.amplitude**2).mean() / (late.descent_amplitude**2).mean()) ** 0.5,
        "at the edge": float(late.at_edge.max()),
    }


def draw(run: xr.Dataset) -> Figure:
    figure, axes = plots.subplots(1, 3, size=(4.2, 3.3))
    colors = {
        "gradient descent": "#BBBBBB",
        "central flow": plots.LINE_COLORS[0],
        "gradient flow": plots.LINE_COLORS[1],
    }
    panels = {
        "loss": ("descent_loss", "mean_loss", "plain_loss"),
        "amplitude of the oscillation": ("descent_amplitude", "amplitude", None),
        "distance from gradient descent": (None, "gap", "plain_gap"),
    }
    for ax, (title, names) in zip(axes, panels.items(), strict=True):
        for (label, color), name in zip(colors.items(), names, strict=True):
            if name is not None:
                plots.curves(run[name], ax, log=title == "loss", color=color, label=label, linewidth=1.2)
        ax.set_ylabel(title)
    axes[0].legend()
    return figure


def main(_: list[str]) -> None:
    settings = [(float(rate), seed) for rate in RATES.value for seed in range(SEEDS.value)]
    runs = [three_paths(rate, seed, STEPS.value).assign_coords(rate=rate, seed=seed) for rate, seed in settings]
    for (rate, seed), run in zip(settings, runs, strict=True):
        print(f"η = {rate}, seed {seed}:", ", ".join(f"{name} {value:.3g}" for name, value in scores(run).items()))
    for eta in map(float, DIAGONAL_RATES.value):
        run = diagonal.make_run([1.0, 0.5], 1.0, eta=eta, alpha=0.01)
        with warnings.catch_warnings(action="ignore"):  # The escape from the small start overshoots the edge once.
            ends = central_flow(run, 2000)[1], trajectory(run, 5000)[1].params
        flow, descent = (np.linalg.norm(end.beta - np.array([1, 0])) for end in ends)
        floor = diagonal.error_floor(x=0.5, mu=1.0, eta=eta)
        print(f"Diagonal network, η = {eta}: error {flow:.4f}, floor {floor:.4f}, gradient descent {descent:.4f}")
    output.save("dynamics_central_flow", draw(runs[0]), xr.concat(runs, "run", coords="all").drop_attrs(deep=False))


if __name__ == "__main__":
    app.run(main)
