"""Trajectories of the paper's differential equations."""

from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import scipy.integrate

from cgd_jax._core.trees import flatten_on_host
from cgd_jax.control.gains import Gain, per_leaf
from cgd_jax.flows.systems import System, loss_at, make_system, vector_field
from cgd_jax.run import LossFn, PyTree
from cgd_jax.stability.linearization import DENSE_LIMIT, Precision

if TYPE_CHECKING:
    import xarray as xr

# A state this many times the start's size has escaped. Following it to overflow can take for ever.
_ESCAPE = 1e8


def integrate_flow(
    loss_fn: LossFn,
    params: PyTree,
    times: Any,
    *,
    k1: Gain = 0.0,
    k2: Gain = 0.0,
    setpoint: PyTree = None,
    order: int = 2,
    velocity: PyTree = None,
) -> "xr.Dataset":
    """Solve the controlled ODE θ'' = −(H + K₂)θ' − K₁(θ − setpoint), or gradient flow, with SciPy.

    The solver is LSODA, which copes with stiffness, or RK45 for a state of over 2,048 entries. Its
    tolerance follows the dtype: about 1e-5 in float32 and 1e-10 in float64.

    Args:
        loss_fn: `loss_fn(params)` returns a real scalar.
        params: θ at `times[0]`.
        times: Two or more increasing times at which to report.
        k1, k2, setpoint, order: As for `flow_stability`. Zero gains give the lifted system (Eq. 2–3).
        velocity: θ' at the start, a number or a pytree like the parameters. Defaults to −∇L, from
            which the lifted system follows gradient flow.

    Returns:
        `loss` over `time`, with the flattened `params` and (for order 2) `velocity` over `time` and `index`.
        If the state escapes to 1e8 times its size or the solver fails, the rest is NaN, and the attribute
        `status` is not "finished" but says why.

    Example:
        >>> import cgd_jax
        >>> flow = cgd_jax.integrate_flow(lambda x: x**2 / 2, 1.0, [0.0, 1.0], order=1)
        >>> print(f"{flow.params.values[-1, 0]:.4f}", flow.status)
        0.3679 finished
    """
    import xarray as xr

    system = make_system(loss_fn, params, k1, k2, setpoint, order)
    times = np.asarray(times, float)
    if times.ndim != 1 or len(times) < 2 or not (np.isfinite(times).all() and (np.diff(times) > 0).all()):
        raise ValueError(f"times must be two or more increasing numbers, such as np.linspace(0, 10, 101). Got {times}.")
    start = _start(system, velocity, order)
    states, status = _solve(system, start, times)
    position, speed = np.hsplit(states, [len(start) // order])
    loss = np.array([loss_at(system, row.astype(start.dtype)) for row in position], float)
    variables = {"loss": ("time", loss), "params": (("time", "index"), position)}
    if order == 2:
        variables["velocity"] = (("time", "index"), speed)
    return xr.Dataset(variables, {"time": times}, {"status": status})


def _start(system: System, velocity: PyTree, order: int) -> np.ndarray:
    position = flatten_on_host(system.params)
    if order == 1:
        if velocity is not None:
            raise ValueError("Gradient flow sets its own velocity, −∇L. To choose one, use order=2.")
        return position
    if velocity is None:
        return np.concatenate([position, vector_field(system, position)])
    spread = per_leaf("velocity", velocity, system.params)
    speed = flatten_on_host(jax.tree.map(lambda v, x: np.broadcast_to(v, x.shape), spread, system.params))
    return np.concatenate([position, speed.astype(position.dtype)])


def _solve(system: System, start: np.ndarray, times: np.ndarray) -> tuple[np.ndarray, str]:
    def field(time: float, state: np.ndarray) -> np.ndarray:
        return np.asarray(vector_field(system, state.astype(start.dtype)), float)

    if not (np.isfinite(start).all() and np.isfinite(field(times[0], start)).all()):
        raise ValueError("The state or the loss's derivatives are not finite at the start.")
    size = float(np.abs(start).max()) or 1.0
    tolerance = max(10 * Precision.at(system.params).eps, 1e-11)
    options: dict[str, Any] = {"rtol": tolerance, "atol": tolerance * 1e-3 * size}
    method = scipy.integrate.RK45
    if len(start) <= DENSE_LIMIT:
        # SciPy's finite differences take steps too small for float32 to notice.
        options["jac"] = lambda time, state: np.asarray(_jacobian(system, state.astype(start.dtype)), float)
        method = scipy.integrate.LSODA
    solver = method(field, times[0], start.astype(float), times[-1], **options)

    states, reported = np.full((len(times), len(start)), np.nan), 1
    states[0] = start
    while solver.status == "running":
        before, message = solver.t, solver.step()
        if solver.status == "failed" or solver.t == before:
            return states, f"failed at t = {solver.t:.6g}: {message or 'the step size fell to zero'}"
        if not np.abs(solver.y).max() < _ESCAPE * max(size, 1.0):
            return states, f"escaped at t = {solver.t:.6g}"
        reached = np.searchsorted(times, solver.t, side="right")
        states[reported:reached] = solver.dense_output()(times[reported:reached]).T
        reported = reached
    return states, "finished"


_jacobian = jax.jit(jax.jacfwd(vector_field, argnums=1))
