"""The paper's three differential equations, as vector fields on a flat state, and their trajectories."""

from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.integrate

from cgd_jax._core.checks import check_finite
from cgd_jax._core.precision import full_precision
from cgd_jax._core.tracing import Traced
from cgd_jax._core.trees import flatten, flatten_on_host, unflatten
from cgd_jax.control.controller import Trailing
from cgd_jax.control.gains import Gain, apply_gain, is_function, offset_from, per_leaf
from cgd_jax.curvature.products import trace_loss, with_true_second_derivative, working_params
from cgd_jax.run import LossFn, PyTree
from cgd_jax.stability.fields import DENSE_LIMIT, Precision, check_concrete
from cgd_jax.stability.from_run import takes_run

if TYPE_CHECKING:
    import xarray as xr

# A state this many times the start's size has escaped. Following it to overflow can take for ever.
_ESCAPE = 1e8


class System(NamedTuple):
    """A loss with its controller. A state of n entries is θ, and one of 2n is (θ, θ')."""

    loss: Traced
    params: PyTree
    k1: Gain
    k2: Gain
    setpoint: PyTree


def make_system(loss_fn: LossFn, params: PyTree, k1: Gain, k2: Gain, setpoint: PyTree, order: int) -> System:
    """A `System`, or an error that names the argument that does not fit."""
    check_concrete(params)
    params = working_params(params)
    if order not in (1, 2):
        raise ValueError(f"order must be 1 (gradient flow) or 2 (the lifted or controlled system), got {order!r}.")
    for name, gain in (("k1", k1), ("k2", k2)):
        if is_function(gain, params):
            raise TypeError(f"{name} must be constant: the theory of the flow does not cover a schedule.")
        check_finite(name, gain)
        if order == 1 and any(np.any(leaf) for leaf in jax.tree.leaves(gain)):
            raise ValueError(f"Gradient flow has no controller, but {name} is not zero. Use order=2.")
    if isinstance(setpoint, Trailing):
        raise TypeError("The paper's flow has a fixed setpoint. For Trailing, use step_stability on cgd.")
    if setpoint is not None:
        check_finite("setpoint", setpoint)
    return System(jax.device_put(trace_loss(loss_fn, params)), params, k1, k2, setpoint)


@jax.jit
def time_derivative(system: System, state: jax.Array) -> jax.Array:
    """θ' = −∇L for the state θ (Eq. 1), and (θ', −(H + K₂)θ' − K₁e) for the state (θ, θ') (Eq. 3 and 4)."""
    size = optax.tree.size(system.params)
    params = unflatten(state[:size], system.params)
    with full_precision():
        gradient = jax.grad(with_true_second_derivative(system.loss, straight_through=True))
        if state.size == size:
            return -flatten(gradient(params))
        velocity = unflatten(state[size:], system.params)
        curvature = jax.jvp(gradient, (params,), (velocity,))[1]
    damping = apply_gain("k2", system.k2, velocity)
    stiffness = apply_gain("k1", system.k1, offset_from(system.setpoint, params))
    force = sum(map(flatten, (curvature, damping, stiffness)))
    return jnp.concatenate([state[size:], -force])


@jax.jit
def linearized_field(system: System, state: jax.Array, tangent: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`time_derivative`, and its derivative along `tangent`."""
    return jax.jvp(lambda z: time_derivative(system, z), (state,), (tangent,))


@jax.jit
def _loss_at(system: System, position: jax.Array) -> jax.Array:
    """The loss at flattened parameters."""
    return system.loss(unflatten(position, system.params))


@takes_run()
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

    `integrate_flow(run, times)` takes the loss and the start from a `Run`.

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
    states, status = _follow(system, start, times)
    position, speed = np.hsplit(states, [len(start) // order])
    loss = np.array([_loss_at(system, row.astype(start.dtype)) for row in position], float)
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
        return np.concatenate([position, time_derivative(system, position)])
    spread = per_leaf("velocity", velocity, system.params)
    speed = flatten_on_host(jax.tree.map(lambda v, x: np.broadcast_to(v, x.shape), spread, system.params))
    return np.concatenate([position, speed.astype(position.dtype)])


def _follow(system: System, start: np.ndarray, times: np.ndarray) -> tuple[np.ndarray, str]:
    def field(time: float, state: np.ndarray) -> np.ndarray:
        return np.asarray(time_derivative(system, state.astype(start.dtype)), float)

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
        before = solver.t
        message = solver.step()
        if solver.status == "failed" or solver.t == before:
            return states, f"failed at t = {solver.t:.6g}: {message or 'the step size fell to zero'}"
        if not np.abs(solver.y).max() < _ESCAPE * max(size, 1.0):
            return states, f"escaped at t = {solver.t:.6g}"
        reached = np.searchsorted(times, solver.t, side="right")
        states[reported:reached] = solver.dense_output()(times[reported:reached]).T
        reported = reached
    return states, "finished"


_jacobian = jax.jit(jax.jacfwd(time_derivative, argnums=1))
