"""`cgd` with minibatches on handwritten digits, over setpoint × rate × gain × seed. A gain of 0 is plain SGD."""

import functools

import output
import xarray as xr
from absl import app, flags
from matplotlib.axes import Axes

from cgd_jax import Static, plots, sweep
from cgd_jax.cli.counts import define_count
from cgd_jax.problems import DigitsProblem

ETAS = flags.DEFINE_multi_float("eta", [0.03, 0.1, 0.3, 1.0, 3.0, 10.0], "A learning rate")
GAINS = flags.DEFINE_multi_float("gain", [-0.001, 0.0001, 0.001, 0.01, 0.05, 0.1, 0.2], "k1 and k2, besides 0")
SEEDS = define_count("seeds", 5, "The runs at each rate and gain.")
STEPS = define_count("steps", 600, "The steps of each run.")
WIDTH = define_count("width", 32, "The hidden units.")
BATCH_SIZE = define_count("batch_size", 32, "The rows of a minibatch.")

SETPOINTS = {"cgd": "Algorithm 1: the setpoint is the origin", "trailing": "The setpoint trails, a = 0.5"}


def draw(accuracy: xr.DataArray, diverged: xr.DataArray, ax: Axes) -> None:
    """Mean accuracy where every seed survives, and elsewhere how many did not."""
    mean = accuracy.mean("seed", skipna=False).assign_attrs(long_name="held-out accuracy, mean over seeds")
    gains = [f"{k:g}" if k else "0 (SGD)" for k in mean.k.values]
    plots.value_map(mean.assign_coords(eta=[f"{eta:g}" for eta in mean.eta.values], k=gains), ax, vmin=0, vmax=1)
    for column, row in ((i, j) for i in range(mean.sizes["eta"]) for j in range(mean.sizes["k"])):
        value, lost = float(mean[column, row]), int(diverged[column, row].sum())
        text = f"{lost} of {SEEDS.value}\ndiverge" if lost else f"{value:.3f}"
        ax.text(column, row, text, ha="center", va="center", size="small", color="white" if value < 0.5 else "black")
    ax.set(xlabel="learning rate η", ylabel="gain k₁ = k₂")


def print_summary(accuracy: xr.DataArray) -> None:
    print("Held-out accuracy at each gain's best rate: mean (least to greatest) over seeds")
    for k, runs in accuracy.groupby("k"):
        mean = runs.mean(["seed", "k"], skipna=False)
        if mean.isnull().all():
            print(f"k = {k:<7g} some seed diverges at every rate")
            continue
        best = runs.sel(eta=mean.idxmax())
        print(f"k = {k:<7g} η = {best.eta:<5g} {best.mean():.3f} ({best.min():.3f} to {best.max():.3f})")


def main(_: list[str]) -> None:
    problem = DigitsProblem()
    make_run = functools.partial(problem.make_run, width=WIDTH.value, batch_size=BATCH_SIZE.value)
    grid = {"eta": sorted(set(ETAS.value)), "k": sorted({0.0, *GAINS.value}), "seed": range(SEEDS.value)}
    observe = {"held_out_accuracy": problem.held_out_accuracy}
    result = sweep(make_run, {"optimizer": Static(list(SETPOINTS))} | grid, STEPS.value, observe=observe)
    figure, axes = plots.subplots(1, 2, size=(6.5, 4.2))
    for (name, title), ax in zip(SETPOINTS.items(), axes, strict=True):
        runs = result.sel(optimizer=name)
        diverged = runs.outcome == "diverged"
        accuracy = runs.held_out_accuracy.where(~diverged)
        print(title)
        print_summary(accuracy)
        draw(accuracy, diverged, ax)
        ax.set_title(title)
    output.save("cgd_digits", figure, result)


if __name__ == "__main__":
    app.run(main)
