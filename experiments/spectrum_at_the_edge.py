"""A network's Hessian spectrum before and after gradient descent reaches the edge of stability."""

import functools

import jax
import numpy as np
import optax
import output
import xarray as xr
from absl import app, flags
from matplotlib.figure import Figure

import cgd_jax
from cgd_jax import plots, problems
from cgd_jax.cli.counts import define_count
from cgd_jax.run import LossFn, PyTree

RATE = flags.DEFINE_float("eta", 0.33, "The learning rate.")
STEPS = define_count("steps", 3000, "The length of the run.", least=2)
EARLY = define_count("early", 60, "The step of the first spectrum.")
WIDTH = define_count("width", 32, "The units in each of the two hidden layers.")

EVERY = 20
OPERATORS = ["Hessian", "Gauss-Newton"]


def train(loss: LossFn, params: PyTree) -> tuple[xr.DataArray, list[PyTree]]:
    """The sharpness along the run, and the parameters early in it and at its end."""
    run = cgd_jax.Run(loss, params, optax.chain(cgd_jax.track_sharpness(every=EVERY), optax.sgd(RATE.value)))
    observe = {"sharpness": lambda run: optax.tree.get(run.opt_state, "sharpness")}
    early, middle = cgd_jax.trajectory(run, EARLY.value, observe=observe)
    late, end = cgd_jax.trajectory(middle, STEPS.value - EARLY.value, observe=observe)
    # A reading shows in the state one update after the parameters that it is of.
    readings = xr.concat([early.sharpness, late.sharpness[1:]], "step")[1::EVERY]
    return readings.assign_coords(step=readings.step - 1), [middle.params, end.params]


def spectra(model: LossFn, criterion: LossFn, params: PyTree) -> xr.Dataset:
    key = jax.random.key(0)
    hessian = cgd_jax.hessian_operator(lambda x: criterion(model(x)), params)
    operators = [hessian, cgd_jax.gauss_newton_operator(model, criterion, params)]
    nodes, weights = np.stack([cgd_jax.spectral_density(A, params, key=key, depth=100) for A in operators], axis=1)
    trace, error = np.stack([cgd_jax.estimate_trace(A, params, key=key) for A in operators], axis=1)
    by_node = ("operator", "node")
    variables = {"nodes": (by_node, nodes), "weights": (by_node, weights), "trace": ("operator", trace)}
    return xr.Dataset({**variables, "trace_error": ("operator", error)}, {"operator": OPERATORS})


def draw(data: xr.Dataset) -> Figure:
    figure, (along, *axes) = plots.subplots(1, 3, size=(4.2, 3.4))
    edge = 2 / RATE.value
    along.plot(data.step, data.sharpness, color="black", linewidth=1)
    along.axhline(edge, color="grey", linestyle="--", linewidth=1)
    along.set(xlabel="step", ylabel="sharpness", title="Sharpness (dashed: 2/η)")
    for moment, color in zip(data.moment.values, plots.LINE_COLORS, strict=False):
        along.axvline(moment, color=color, linewidth=1.2)
        for name, ax in zip(OPERATORS, axes, strict=True):
            found = data.sel(moment=moment, operator=name)
            plots.spectral_density(found.nodes, found.weights, ax, width=edge / 100, label=f"step {moment}")
    for name, ax in zip(OPERATORS, axes, strict=True):
        ax.axvline(edge, color="grey", linestyle="--", linewidth=1)
        ax.legend(frameon=False, loc="upper center")
        ax.set(title=name, xlim=axes[0].get_xlim(), ylim=axes[0].get_ylim())
    return figure


def main(_: list[str]) -> None:
    if EARLY.value >= STEPS.value:
        raise app.UsageError("--early must be below --steps.")
    x, labels = problems.digits(256)[0]
    model, criterion = functools.partial(problems.mlp, x=x), functools.partial(problems.squared_error, labels=labels)
    start = problems.init_mlp(jax.random.key(0), [64, WIDTH.value, WIDTH.value, 10])
    sharpness, points = train(lambda params: criterion(model(params)), start)
    data = xr.concat([spectra(model, criterion, point) for point in points], "moment")
    data = data.assign_coords(moment=[EARLY.value, STEPS.value]).assign(sharpness=sharpness)
    data["near_edge"] = optax.tree.size(start) * data.weights.where(data.nodes > 0.9 * 2 / RATE.value).sum("node")
    data["lowest"], data["highest"] = data.nodes.min("node"), data.nodes.max("node")
    print(f"{optax.tree.size(start):,} parameters; 2/η = {2 / RATE.value:g}; near_edge counts eigenvalues above 1.8/η")
    print(data[["lowest", "highest", "near_edge", "trace", "trace_error"]].to_dataframe().astype(float).round(2))
    output.save("spectrum_at_the_edge", draw(data), data)


if __name__ == "__main__":
    app.run(main)
