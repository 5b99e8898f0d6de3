"""Outcomes over rate × gain on each toy loss, with its minimum at the origin and off it, for each controller."""

import functools

import jax
import numpy as np
import output
import xarray as xr
from absl import app, flags
from matplotlib.figure import Figure

from cgd_jax import plots, sweep
from cgd_jax.cli.counts import define_count
from cgd_jax.problems import TOY_PROBLEMS, ToyProblem

MIN_ETA = flags.DEFINE_float("min_eta", 0.05, "The least learning rate.")
MAX_ETA = flags.DEFINE_float("max_eta", 5.0, "The greatest learning rate.")
MAX_GAIN = flags.DEFINE_float("max_gain", 1.0, "The greatest k1 = k2. The least is 0.")
RATES = define_count("rates", 160, "How many learning rates.", least=2)
GAINS = define_count("gains", 51, "How many gains.", least=2)
SHIFT = flags.DEFINE_float("shift", 1.0, "How far the minimum moves in each coordinate.")
STEPS = define_count("steps", 2000, "The most steps of each run.")


def outcomes(problem: ToyProblem) -> xr.Dataset:
    """Each optimiser's outcome and final loss, as `cgd_outcome`, `cgd_loss` and so on."""
    grid = {"center": [0.0, SHIFT.value], "eta": np.geomspace(MIN_ETA.value, MAX_ETA.value, RATES.value)}
    gains = {"k": np.linspace(0, MAX_GAIN.value, GAINS.value)}
    variables = {}
    for optimizer, axes in {"cgd": grid | gains, "trailing": grid | gains, "stabilize": grid}.items():
        result = sweep(functools.partial(problem.make_run, optimizer=optimizer), axes, STEPS.value)
        variables |= {f"{optimizer}_{name}": result[name] for name in ("outcome", "loss")}
    # With no gain, cgd is gradient descent.
    variables |= {f"sgd_{name}": variables[f"cgd_{name}"].isel(k=0, drop=True) for name in ("outcome", "loss")}
    return xr.Dataset(variables)


def draw(data: xr.Dataset) -> Figure:
    figure, rows = plots.subplots(8, len(TOY_PROBLEMS), size=(4.0, 1.1), height_ratios=[7, 7, 1, 1] * 2)
    for column, (name, problem) in enumerate(TOY_PROBLEMS.items()):
        for i, center in enumerate(data.center.values):
            panel = data.sel(problem=name).isel(center=i)
            axes = rows[4 * i : 4 * i + 4, column]
            titles = {
                "cgd": "cgd,\ngain k",
                "trailing": "cgd, trailing,\ngain k",
                "sgd": "GD",
                "stabilize": "stabilize",
            }
            for ax, (optimizer, title) in zip(axes, titles.items(), strict=True):
                plots.label_map(panel[f"{optimizer}_outcome"], ax, legend=False)
                ax.set(xlabel="", ylabel="")
                ax.tick_params(labelbottom=ax is axes[-1], which="both")
                if column == 0:
                    ax.set_ylabel(title, rotation=0, ha="right", va="center")
            axes[0].set_title(f"{problem.formula}, moved by {center:g}" if center else problem.formula)
            axes[-1].set_xlabel("learning rate η")
    plots.label_legend([data[name] for name in data if name.endswith("outcome")], rows[0, 0])
    return figure


def print_summary(data: xr.Dataset) -> None:
    print("The rate up to which every run ends with a loss below 1e-4 (cgd at its best gain):")
    for name in TOY_PROBLEMS:
        for i, center in enumerate(data.center.values):
            panel = data.sel(problem=name).isel(center=i)
            best = {
                optimizer: float(panel.eta.where((panel[f"{optimizer}_loss"] < 1e-4).cumprod("eta")).max())
                for optimizer in ("sgd", "cgd", "trailing", "stabilize")
            }
            print(f"{name:<8} minimum at {center:g}: " + ", ".join(f"{key} {eta:.3g}" for key, eta in best.items()))


def main(_: list[str]) -> None:
    with jax.enable_x64(True):
        results = [outcomes(problem).assign_coords(problem=name) for name, problem in TOY_PROBLEMS.items()]
    data = xr.concat(results, "problem")
    print_summary(data)
    output.save("cgd_outcome_maps", draw(data), data)


if __name__ == "__main__":
    app.run(main)
