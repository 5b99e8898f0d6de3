"""`central_flow`: the time-averaged path of gradient descent at the edge of stability."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
import optax

from cgd_jax._core.checks import as_count, warn_inconclusive
from cgd_jax._core.memory import memory_limit
from cgd_jax._core.precision import widen, working_dtype
from cgd_jax._core.tracing import Traced, trace
from cgd_jax._core.trees import flatten_on_host
from cgd_jax.curvature.products import trace_loss
from cgd_jax.flows.central_loop import MOST_CORRECTED, FlowSetting, advance_flow, start_flow
from cgd_jax.run import LossFn, PyTree, Run, real_params
from cgd_jax.stability.fields import as_learning_rate
from cgd_jax.stability.from_run import present_rate, step_on_slope, takes_run
from cgd_jax.sweeps.observers import Final, Reading, one_array, own_dims, read_observers
from cgd_jax.sweeps.resources import check_fits, progress_bar, tree_bytes
from cgd_jax.sweeps.storage import storable

if TYPE_CHECKING:
    import xarray as xr

_OUTPUTS = {
    "loss": "loss on the flow",
    "mean_loss": "predicted mean loss",
    "amplitude": "predicted amplitude",
    "sharpness": "sharpness",
    "at_edge": "eigenvalues at the edge",
}
_FIRST_ROWS, _MOST_ROWS = 8, 32  # eigenpairs that are followed. Each number of them is compiled


def _descent_rate(run: Run) -> float:
    """The run's rate, if its updates are minus that times the gradient: first a huge one, and then a small one."""
    rate, probe = present_rate(run), run
    for slope in 1e6, 1e-3:
        (probe, *_), updates = step_on_slope(probe, slope)
        if run.batch_fn or not np.allclose(flatten_on_host(updates), -rate * slope, rtol=1e-5, atol=0):
            raise ValueError(
                "The central flow is that of full-batch gradient descent at a constant rate, and this run is not. "
                "To follow gradient descent from its point, pass learning_rate= too."
            )
    return rate


@takes_run(learning_rate=_descent_rate)
def central_flow(
    loss_fn: LossFn,
    params: PyTree,
    learning_rate: float,
    steps: int,
    *,
    observe: Mapping[str, Reading] | None = None,
    progress: bool | None = None,
) -> tuple["xr.Dataset", PyTree]:
    """Integrate the path about which full-batch gradient descent oscillates, one unit of time for each of its steps.

        θ′ = −η(∇L + ∇⟨Σ, H⟩/2)

    Σ ⪰ 0 is the covariance of the oscillation. It lies in the span of the eigenvectors at 2/η, and is just what keeps
    them from passing it. Below the edge it is zero. The integrator shares the drift that finite steps give gradient
    descent, so there the two paths are the same.

    `central_flow(run, steps)` takes the loss, the start and the present rate from a `Run` of plain gradient descent.

    Args:
        loss_fn: `loss_fn(params)` returns a real scalar, and has three derivatives.
        params: Where to start: any pytree of real floating-point arrays. Half precision is widened.
        learning_rate: Gradient descent's constant rate η.
        steps: The number of its steps to follow.
        observe: Further records by name, each a function of a `Run` at the flow's point, as for `trajectory`.
        progress: Whether to show a progress bar. By default one appears after two seconds.

    Returns:
        A dataset over `step`, and the last parameters. Both turn NaN, with an `InconclusiveWarning`, if nothing can
        hold the sharpness at 2/η, as on a quadratic, or if more eigenvalues reach it than the flow can follow.

        - `loss`, `sharpness`: at the flow's point.
        - `amplitude`: gradient descent's root-mean-square distance from the flow. It is √tr Σ, or less while the
          oscillation is still growing from rounding errors.
        - `mean_loss`: its loss averaged over the oscillation, L + amplitude²/η.
        - `at_edge`: the rank of Σ.

    Example:
        >>> import jax.numpy as jnp, cgd_jax
        >>> loss = lambda p: p[1] * p[0] ** 2 / 2 - 0.01 * p[1]  # the sharpness p[1] rises until it meets 2/η
        >>> history, final = cgd_jax.central_flow(loss, jnp.array([0.0, 1.5]), 1.0, steps=150)
        >>> print(f"{final[1]:.3f} {history.amplitude[-1] ** 2:.3f}")
        2.000 0.020

    Source: Cohen et al., "Understanding Optimization in Deep Learning with Central Flows", 2024.
    """
    steps, rate = as_count("steps", steps, least=0), as_learning_rate(learning_rate)
    params = real_params(params)
    own_loss = trace_loss(loss_fn, params)
    dtype, like = working_dtype(params), widen(params)
    params = optax.tree.cast(params, dtype)  # the solvers need one dtype
    loss = trace_loss(lambda x: own_loss(optax.tree.cast_like(x, like)), params)
    setting = FlowSetting(
        loss, jnp.asarray(rate, dtype), _trace_readings(loss_fn, params, rate, observe), np.int32(steps)
    )
    check_fits(steps + 1, tree_bytes(setting.read.out_shapes) + 8 * len(_OUTPUTS))
    if objection := _why_not_followed(_FIRST_ROWS, params):
        raise ValueError(objection)
    records, params, stop = _integrate(setting._replace(loss=jax.device_put(loss)), params, progress)
    history, reasons = _history(records, rate)
    if reason := " ".join([*reasons, stop]).strip():
        warn_inconclusive(reason)
    return history.reindex(step=np.arange(steps + 1)), params


def _trace_readings(loss_fn: LossFn, params: PyTree, rate: float, observe: Mapping[str, Reading] | None) -> Traced:
    observers = read_observers(observe, {"step", *_OUTPUTS})
    if others := [name for name, observer in observers.items() if type(observer) is not Final]:
        raise TypeError(f"observe[{others[0]!r}] must be a plain function: the history keeps every reading.")

    def read(params: PyTree, step: jax.Array) -> dict[str, jax.Array]:
        run = Run(loss_fn, params, optax.sgd(rate), step=step)
        return {name: one_array(observer.result(None, run)) for name, observer in observers.items()}

    traced, closure = trace(read, params, jnp.int32(0))
    return traced.bind(closure)


def _integrate(
    setting: FlowSetting, params: PyTree, progress: bool | None
) -> tuple[dict[str, np.ndarray], PyTree, str]:
    """The records, the last parameters, and why the flow stopped early, if it did."""
    size = optax.tree.size(params)
    flow, parts, first, stop = start_flow(params, min(_FIRST_ROWS, size)), [], 0, ""
    with progress_bar(setting.steps + 1, "steps", progress) as bar:
        while first <= setting.steps and not stop:
            flow, taken, is_full, records = advance_flow(setting, flow, np.int32(first))
            parts.append({name: np.asarray(array)[: int(taken)] for name, array in records.items()})
            first += int(taken)
            bar.update(int(taken))
            rows = 2 * len(flow.spectrum.values)
            stop = _why_not_followed(rows, params) if is_full else ""
            if is_full and not stop:
                flow = start_flow(flow.params, min(rows, size), flow)
    records = jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)
    if stop:
        return records, optax.tree.full_like(params, np.nan), f"The flow is NaN from step {first}. {stop}"
    return records, flow.params, ""


def _why_not_followed(rows: int, params: PyTree) -> str:
    """Why the flow cannot follow this many eigenpairs. Empty if it can."""
    if rows > _MOST_ROWS:
        return f"It follows at most {_MOST_ROWS - 1} eigenvalues near 2/η or above it. Lower the learning rate."
    rows = min(rows, optax.tree.size(params))
    copies = rows * (rows + 1) // 2 + 8 * rows + 12
    if (needed := copies * tree_bytes(params)) > memory_limit():
        return f"The flow needs {copies} copies of the parameters, and {needed / 1e9:,.1f} GB do not fit."
    return ""


def _history(records: dict[str, np.ndarray], rate: float) -> tuple["xr.Dataset", list[str]]:
    """The dataset, and the reasons for its NaNs."""
    import xarray as xr

    reasons = []
    beyond = rate * records["sharpness"] / 2 > 1 + MOST_CORRECTED
    lost = np.isnan(records["mean_loss"])
    if beyond.any():
        reasons.append(
            f"At step {beyond.argmax()}, η·sharpness is {rate * records['sharpness'][beyond.argmax()]:.3g}. Gradient "
            "descent leaps from there, which the flow does not predict. Start from one of its later steps."
        )
    if lost.any():
        reasons.append(
            f"The flow is NaN from step {lost.argmax()}: nothing holds the sharpness at 2/η, so gradient descent "
            "diverges, or the eigenpairs were not found."
        )
    records |= {name: np.where(beyond, np.nan, records[name]) for name in ("mean_loss", "amplitude")}
    variables = {
        name: xr.Variable(["step", *own_dims(name, records[name].ndim - 1)], storable(records[name]))
        for name in dict.fromkeys([*_OUTPUTS, *records])
    }
    for name, long_name in _OUTPUTS.items():
        variables[name].attrs["long_name"] = long_name
    return xr.Dataset(variables, {"step": np.arange(len(beyond))}, {"learning_rate": rate}), reasons
