"""Full-batch training at the edge of stability, after Cohen et al. (2021), for many optimisers on one axis.

The first figure reads the edge ratio at every step. The second has the losses of three optimisers at several
rates: plain, with cgd's term around a fixed and a trailing setpoint, and with stabilize.

It trains on digits, or with --data on an .npz file that holds `x`, a row for each example, and `y`.
Integers, strings or one-hot rows in `y` are classes, and other floating-point numbers are regression targets.
"""

import sys
import zipfile
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import output
import xarray as xr
from absl import app, flags
from jax.flatten_util import ravel_pytree
from matplotlib.figure import Figure

import cgd_jax
from cgd_jax import plots, problems
from cgd_jax.cli.counts import define_count
from cgd_jax.run import LossFn, PyTree

DATA = flags.DEFINE_string("data", None, "An .npz file with the arrays x and y. By default, 256 digits.")
ACTIVATION = flags.DEFINE_enum("activation", "tanh", ["tanh", "relu"], "The hidden layers' function.")
LOSS = flags.DEFINE_enum("loss", "squared_error", ["squared_error", "cross_entropy"], "The training loss.")
WIDTH = define_count("width", 32, "The units in each of two hidden layers.")
STEPS = define_count("steps", 800, "The steps of each run.")
GAIN = flags.DEFINE_float("gain", 0.01, "k1 and k2 of cgd's term in the second figure.")
SEED = flags.DEFINE_integer("seed", 0, "The seed of the initial weights.")
flags.register_validator(GAIN, np.isfinite, "The gain must be finite.")


def rates_flag(name: str, default: list[float]) -> flags.FlagHolder:
    holder = flags.DEFINE_multi_float(f"{name}_rate", default, "A rate to train at. The first figure has the first.")
    flags.register_validator(holder, lambda rates: all(0 < r < np.inf for r in rates), "Rates must be positive.")
    return holder


def sgd(momentum: float) -> Callable[[float], optax.GradientTransformation]:
    # With the momentum as data too, gradient descent and the heavy ball share their compiled code.
    return lambda rate: optax.sgd(rate, jnp.float32(momentum))


OPTIMIZERS = {
    "GD": (sgd(0.0), rates_flag("gd", [0.5, 0.3, 1.5])),
    "momentum": (sgd(0.9), rates_flag("momentum", [0.7, 0.45, 2.0])),
    "Adam": (optax.adam, rates_flag("adam", [0.01, 0.05, 1.0])),
    "Nesterov": (lambda rate: optax.sgd(rate, 0.9, nesterov=True), rates_flag("nesterov", [0.3])),
    "RMSProp": (lambda rate: optax.rmsprop(rate, decay=0.99), rates_flag("rmsprop", [0.002])),
    "Adagrad": (optax.adagrad, rates_flag("adagrad", [0.2])),
    "trailing cgd": (
        lambda rate: cgd_jax.cgd(rate, k1=0.0, k2=0.25 / rate, setpoint=cgd_jax.Trailing(0.5)),
        rates_flag("trailing", [0.5]),
    ),
}
CONTROLLED = ("GD", "momentum", "Adam")
CONTROLS: dict[str, Callable[[optax.GradientTransformation], optax.GradientTransformation]] = {
    "plain": lambda base: base,
    "cgd, fixed": lambda base: optax.chain(cgd_jax.add_control(GAIN.value, GAIN.value), base),
    "cgd, trailing": lambda base: optax.chain(
        cgd_jax.add_control(GAIN.value, GAIN.value, setpoint=cgd_jax.Trailing(0.5)), base
    ),
    "stabilize": cgd_jax.stabilize,
}
CLOSE_UP = 100  # steps


def load_arrays(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """The file's `x` as standardised rows, and its `y`. Raises a ValueError that says what is wrong."""
    if not path.is_file():
        raise ValueError("there is no such file.")
    if not zipfile.is_zipfile(path):
        raise ValueError("it is not an .npz file. Write one with numpy.savez(path, x=x, y=y).")
    with np.load(path) as file:
        if not {"x", "y"} <= set(file):
            raise ValueError(f"it must hold arrays named x and y, but holds {list(file)}.")
        x, y = file["x"], file["y"]
    if 0 in (x.ndim, y.ndim, x.size, y.size) or len(x) != len(y) or len(x) < 2:
        raise ValueError(f"x and y need one number of rows, at least 2, but have shapes {x.shape} and {y.shape}.")
    for name, array, kinds in [("x", x, "biuf"), ("y", y, "biufUS")]:
        if array.dtype.kind not in kinds:
            raise ValueError(f"{name} must hold real numbers, but its dtype is {array.dtype}.")
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            raise ValueError(f"{name} is not finite in row {np.argwhere(~np.isfinite(array))[0, 0]}.")
    if y.ndim == 2 and y.shape[1] > 1 and np.isin(y, [0, 1]).all() and (y.sum(axis=1) == 1).all():
        y = y.argmax(axis=1)
    if y.dtype.kind != "f" and y.size != len(y):
        raise ValueError(f"y must hold one class for each row, but has shape {y.shape}. Give targets as floats.")
    if len(np.unique(y)) < 2:
        raise ValueError("y has only one value, so there is nothing to learn.")
    if y.dtype.kind == "f" and LOSS.value == "cross_entropy":
        raise ValueError("cross-entropy needs classes, but y holds floats. Save it as integers.")
    return standardized(x), standardized(y) if y.dtype.kind == "f" else np.unique(y.ravel(), return_inverse=True)[1]


def standardized(array: np.ndarray) -> np.ndarray:
    rows = array.reshape(len(array), -1).astype(np.float64)
    # By the range, since rounding can give a constant column a tiny deviation.
    deviation = np.where(np.ptp(rows, axis=0) > 0, rows.std(axis=0), np.inf)
    return ((rows - rows.mean(axis=0)) / deviation).astype(np.float32)


def make_problem() -> tuple[LossFn, PyTree]:
    try:
        arrays = problems.digits(256)[0] if DATA.value is None else load_arrays(Path(DATA.value).expanduser())
    except (ValueError, OSError, zipfile.BadZipFile) as error:
        sys.exit(f"Cannot use {DATA.value}: {error}")
    x, y = map(jnp.asarray, arrays)
    outputs = y.shape[1] if y.ndim == 2 else int(y.max()) + 1
    print(f"{len(x)} rows of {x.shape[1]} features, {outputs} {'regression targets' if y.ndim == 2 else 'classes'}")

    widths = [x.shape[1], WIDTH.value, WIDTH.value, outputs]
    # One flat leaf compiles sooner than six.
    flat, unravel = ravel_pytree(problems.init_mlp(jax.random.key(SEED.value), widths))

    def loss(params: PyTree) -> jax.Array:
        predicted = problems.mlp(unravel(params), x, getattr(jax.nn, ACTIVATION.value))
        if y.ndim == 2:
            return jnp.mean(jnp.sum(optax.l2_loss(predicted, y), axis=1))
        return getattr(problems, LOSS.value)(predicted, y)

    return loss, flat


def watch(loss: LossFn, params: PyTree, name: str) -> xr.Dataset:
    """One optimiser's loss and edge ratio at every step."""
    make, rates = OPTIMIZERS[name]
    # As an array, the rate is data, so that runs share their compiled code.
    run = cgd_jax.Run(loss, params, cgd_jax.track_edge(make(jnp.float32(rates.value[0])), every=1))
    observe = {"edge_ratio": lambda run: run.opt_state.edge_ratio}
    history, _ = cgd_jax.trajectory(run, STEPS.value, observe=observe, progress=False)
    # A reading is of the parameters before the step that made it.
    history["edge_ratio"] = history.edge_ratio.shift(step=-1).assign_attrs(long_name="edge ratio")
    late = history.edge_ratio[STEPS.value // 2 : -1]
    low, median, high = np.quantile(late, [0.1, 0.5, 0.9]) if late.size else [np.nan] * 3
    print(f"  {name:13} η = {rates.value[0]:<6g} {median:.2f} ({low:.2f} to {high:.2f})", flush=True)
    return history[["loss", "edge_ratio"]].assign_coords(optimizer=name)


def draw_edge(result: xr.Dataset) -> Figure:
    figure, ((losses, close_loss), (ratios, close_ratio)) = plots.subplots(
        2, 2, size=(5.5, 3.0), sharex="col", width_ratios=[2, 1]
    )
    plots.curves(result.loss, losses, linewidth=0.8).set(xlabel="", title=f"{ACTIVATION.value} network, full batch")
    plots.curves(result.edge_ratio, ratios, linewidth=0.8).set(yscale="linear", ylim=(0, 1.6))
    ratios.get_legend().remove()
    losses.legend(ncols=4, fontsize="small", frameon=False)
    descent = result.sel(optimizer="GD", drop=True)
    spike = int(np.argmax(np.nan_to_num(descent.loss.values / np.fmin.accumulate(descent.loss.values))))
    first = max(spike - 2 * CLOSE_UP // 3, 0)
    descent = descent.isel(step=slice(first, first + CLOSE_UP))
    for ax, name in [(close_loss, "loss"), (close_ratio, "edge_ratio")]:
        ax.plot(descent.step, descent[name], ".-", linewidth=0.8, markersize=3)
    close_loss.set(ylabel="loss", title="GD: a swing brings the ratio back")
    close_ratio.set(xlabel="step", ylabel="edge ratio")
    for ax in (ratios, close_ratio):
        ax.axhline(1, color="0.3", linestyle="--", linewidth=0.8)
    return figure


def control(loss: LossFn, params: PyTree, name: str, rate: float) -> xr.DataArray:
    """The losses of one optimiser at one rate, under each control."""
    base, every = OPTIMIZERS[name][0](jnp.float32(rate)), max(1, STEPS.value // 100)
    runs = (cgd_jax.Run(loss, params, wrap(base)) for wrap in CONTROLS.values())
    losses = xr.concat(
        [cgd_jax.trajectory(run, STEPS.value, every=every, progress=False)[0].loss for run in runs], "control"
    )
    ends = (f"{end:<14.3g}" if np.isfinite(end) else f"{'diverged':14}" for end in losses.values[:, -1])
    print(f"  {name:9} η = {rate:<6g} {''.join(ends)}", flush=True)
    return losses.assign_coords(control=list(CONTROLS), optimizer=name, rate=rate)


def draw_controls(losses: xr.DataArray) -> Figure:
    rows = max(int((losses.optimizer == name).sum()) for name in CONTROLLED)
    figure, axes = plots.subplots(rows, len(CONTROLLED), size=(3.6, 2.4), sharex=True, sharey=True, squeeze=False)
    for name, column in zip(CONTROLLED, axes.T, strict=True):
        for run, ax in zip(losses.isel(run=losses.optimizer.values == name), column, strict=False):
            plots.curves(run.drop_vars(["optimizer", "rate"]), ax, linewidth=1)
            ax.set(title=f"{name}, η = {float(run.rate):g}", ylim=(float(losses.min()) / 2, 100 * float(run[0, 0])))
            ax.label_outer()
            if ax is not axes[0, 0]:
                ax.get_legend().remove()
    return figure


def main(_: list[str]) -> None:
    loss, params = make_problem()
    print("The edge ratio over the second half of each run: the median, and the middle four fifths.")
    result = xr.concat([watch(loss, params, name) for name in OPTIMIZERS], "optimizer")
    output.save("edge_of_stability", draw_edge(result), result)
    print(f"{'The final loss:':23}{''.join(f'{name:14}' for name in CONTROLS)}")
    runs = [control(loss, params, name, rate) for name in CONTROLLED for rate in sorted(set(OPTIMIZERS[name][1].value))]
    losses = xr.concat(runs, "run", coords=["optimizer", "rate"])
    output.save("edge_of_stability_control", draw_controls(losses), losses.to_dataset())


if __name__ == "__main__":
    app.run(main)
