"""Full-batch training at the edge of stability, after Cohen et al. (2021): plain, with cgd, and with stabilize.

It trains on digits, or with --data on an .npz file that holds `x`, a row for each example, and `y`.
Integers or strings in `y` are classes, and floating-point numbers are regression targets.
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
from cgd_jax.curvature.preconditioned import preconditioner
from cgd_jax.curvature.products import flatten
from cgd_jax.run import LossFn, PyTree

DATA = flags.DEFINE_string("data", None, "An .npz file with the arrays x and y. By default, 256 digits.")
ACTIVATION = flags.DEFINE_enum("activation", "tanh", ["tanh", "relu"], "The hidden layers' function.")
LOSS = flags.DEFINE_enum("loss", "squared_error", ["squared_error", "cross_entropy"], "The training loss.")
WIDTH = flags.DEFINE_integer("width", 32, "The units in each of two hidden layers.", lower_bound=1)
STEPS = flags.DEFINE_integer("steps", 800, "The steps of each run.", lower_bound=1)
READINGS = flags.DEFINE_integer("readings", 14, "About how many times a run's eigenvalues are read.", lower_bound=1)
TOP = flags.DEFINE_integer("top", 2, "The eigenvalues in a reading.", lower_bound=1, upper_bound=8)
GAIN = flags.DEFINE_float("gain", 0.01, "cgd's k1 and k2.")
SEED = flags.DEFINE_integer("seed", 0, "The seed of the initial weights.")
RATES = {
    "GD": flags.DEFINE_multi_float("gd_rate", [0.3, 0.5, 1.5], "A rate for gradient descent"),
    "momentum": flags.DEFINE_multi_float("momentum_rate", [0.45, 0.7, 2.0], "A rate for heavy-ball momentum"),
    "Adam": flags.DEFINE_multi_float("adam_rate", [0.01, 0.05, 1.0], "A rate for Adam"),
}
for holder in RATES.values():
    flags.register_validator(holder, lambda rates: all(0 < r < np.inf for r in rates), "Rates must be positive.")
flags.register_validator(GAIN, np.isfinite, "The gain must be finite.")

B2, EPS = 0.999, 1e-8
OPTIMIZERS = {"GD": ("sgd", 0.0), "momentum": ("sgd", 0.9), "Adam": ("adam", 0.9)}  # optax's name, and β
LOSSES_PER_READING = 8
CONTROLS: dict[str, Callable[[optax.GradientTransformation], optax.GradientTransformation]] = {
    "plain": lambda base: base,
    "cgd": lambda base: optax.chain(cgd_jax.add_control(GAIN.value, GAIN.value), base),
    "stabilize": cgd_jax.stabilize,
}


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
    if y.dtype.kind != "f" and y.size != len(y):
        raise ValueError(f"y must hold one class for each row, but has shape {y.shape}. Give targets as floats.")
    if len(np.unique(y)) < 2:
        raise ValueError("y has only one value, so there is nothing to learn.")
    if y.dtype.kind == "f" and LOSS.value == "cross_entropy":
        raise ValueError("cross-entropy needs classes, but y holds floats. Save it as integers.")
    return standardized(x), standardized(y) if y.dtype.kind == "f" else np.unique(y.ravel(), return_inverse=True)[1]


def standardized(array: np.ndarray) -> np.ndarray:
    rows = array.reshape(len(array), -1).astype(np.float64)
    deviation = rows.std(axis=0)
    return ((rows - rows.mean(axis=0)) / np.where(deviation > 0, deviation, 1)).astype(np.float32)


def make_problem() -> tuple[LossFn, PyTree]:
    try:
        arrays = problems.digits(256)[0] if DATA.value is None else load_arrays(Path(DATA.value).expanduser())
    except (ValueError, OSError, zipfile.BadZipFile) as error:
        sys.exit(f"Cannot use {DATA.value}: {error}")
    x, y = map(jnp.asarray, arrays)
    outputs = y.shape[1] if y.ndim == 2 else int(y.max()) + 1
    print(f"{len(x)} rows of {x.shape[1]} features, {outputs} {'regression targets' if y.ndim == 2 else 'classes'}")

    def loss(params: PyTree) -> jax.Array:
        predicted = problems.mlp(params, x, getattr(jax.nn, ACTIVATION.value))
        if y.ndim == 2:
            return jnp.mean(jnp.sum(optax.l2_loss(predicted, y), axis=1))
        return getattr(problems, LOSS.value)(predicted, y)

    return loss, problems.init_mlp(jax.random.key(SEED.value), [x.shape[1], WIDTH.value, WIDTH.value, outputs])


def make_reader(loss: LossFn, params: PyTree) -> Callable[[np.ndarray, np.ndarray], jax.Array]:
    """The top eigenvalues at a flat point, under a flat preconditioner. One compiled solver serves all runs."""
    _, unravel = ravel_pytree(params)

    @jax.jit
    def read(point: np.ndarray, diagonal: np.ndarray) -> jax.Array:
        pairs = cgd_jax.eigenpairs(loss, unravel(point), TOP.value, tol=1e-2, preconditioner=unravel(diagonal))
        return jnp.where(pairs.converged, pairs.values, jnp.nan)

    return read


def train(loss: LossFn, params: PyTree, read: Callable, control: str, name: str, rate: float) -> xr.Dataset:
    """One run's loss and eigenvalues, and the threshold of its base optimiser."""
    kind, beta = OPTIMIZERS[name]

    def diagonal(run: cgd_jax.Run) -> jax.Array:
        adaptive = kind == "adam"
        return flatten(preconditioner(run.opt_state, b2=B2, eps=EPS) if adaptive else optax.tree.ones_like(run.params))

    def make(rate: float, beta: float) -> optax.GradientTransformation:
        return optax.adam(rate, beta, B2, EPS) if kind == "adam" else optax.sgd(rate, beta)

    # With the rate and β in the state, runs share their compiled code.
    base = optax.inject_hyperparams(make)(rate, beta)
    history, _ = cgd_jax.trajectory(
        cgd_jax.Run(loss, params, CONTROLS[control](base)),
        STEPS.value,
        observe={"point": lambda run: flatten(run.params), "diagonal": diagonal},
        every=max(1, STEPS.value // (READINGS.value * LOSSES_PER_READING)),
        progress=False,
    )
    thinned = history.isel(step=slice(None, None, max(1, history.sizes["step"] // READINGS.value)))
    values = [read(*snapshot) for snapshot in zip(thinned.point.values, thinned.diagonal.values, strict=True)]
    threshold = cgd_jax.stability_threshold(kind, rate, momentum=beta)
    labels = {"optimizer": name, "rate": rate, "read_at": thinned.step.values}
    return xr.Dataset(
        {"loss": history.loss, "eigenvalues": (["read_at", "rank"], values), "threshold": threshold}, labels
    )


def summary(run: xr.Dataset) -> str:
    late = run.eigenvalues.isel(rank=0, read_at=slice(run.sizes["read_at"] // 2, None)).values / float(run.threshold)
    start = f"{run.optimizer.item():9} η = {float(run.rate):<6g}"
    if not np.isfinite(run.loss[-1]):
        return f"{start} diverged"
    return f"{start} final loss {float(run.loss[-1]):<9.3g} sharpness / threshold {np.median(late):.2f}"


def draw(result: xr.Dataset, title: str) -> Figure:
    figure, axes = plots.subplots(2, len(OPTIMIZERS), size=(4.2, 3.2), sharex=True)
    for name, (above, below) in zip(OPTIMIZERS, axes.T, strict=True):
        runs = result.isel(run=result.optimizer.values == name)
        fates = np.where(np.isfinite(runs.loss.isel(step=-1)), "", " (diverges)")
        labels = [f"{rate:g}{fate}" for rate, fate in zip(runs.rate.values, fates, strict=True)]
        runs = runs.assign_coords(run=("run", labels, {"long_name": "rate η"}))
        plots.curves(runs.loss, above, linewidth=1).set(title=name, xlabel="")
        above.set_ylim(top=min(above.get_ylim()[1], 100 * float(runs.loss[0, 0])), bottom=float(runs.loss.min()) / 2)
        quantity = "eigenvalues of P⁻¹H" if OPTIMIZERS[name][0] == "adam" else "eigenvalues of H"
        eigenvalues = runs.eigenvalues.rename(read_at="step").assign_attrs(long_name=quantity)
        plots.edge_of_stability(eigenvalues, runs.threshold, below)
        below.get_legend().remove()
    figure.suptitle(title)
    return figure


def main(_: list[str]) -> None:
    loss, params = make_problem()
    read = make_reader(loss, params)
    print("Sharpness is the median over the second half of a run, and preconditioned for Adam.")
    for control in CONTROLS:
        title = {"plain": "No control", "cgd": f"cgd's term, k₁ = k₂ = {GAIN.value:g}"}.get(control, control)
        print(title)
        runs = []
        for name, rates in RATES.items():
            for rate in sorted(set(rates.value)):
                runs.append(train(loss, params, read, control, name, rate))
                print(" ", summary(runs[-1]), flush=True)
        result = xr.concat(runs, "run", data_vars="all", coords=["optimizer", "rate"])
        figure = draw(result, f"{title}: {ACTIVATION.value} network, full batch")
        output.save("edge_of_stability" + f"_{control}" * (control != "plain"), figure, result)


if __name__ == "__main__":
    app.run(main)
