"""The paper's three differential equations, as vector fields on a flat state."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from cgd_jax._core.checks import check_finite
from cgd_jax._core.precision import full_precision
from cgd_jax._core.tracing import Traced
from cgd_jax._core.trees import flatten, unflatten
from cgd_jax.control.controller import Trailing
from cgd_jax.control.gains import Gain, apply_gain, is_function, offset_from
from cgd_jax.curvature.products import trace_loss, with_true_second_derivative, working_params
from cgd_jax.run import LossFn, PyTree
from cgd_jax.stability.linearization import check_concrete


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
def vector_field(system: System, state: jax.Array) -> jax.Array:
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
    """`vector_field`, and its derivative along `tangent`."""
    return jax.jvp(lambda z: vector_field(system, z), (state,), (tangent,))


@jax.jit
def loss_at(system: System, position: jax.Array) -> jax.Array:
    """The loss at flattened parameters."""
    return system.loss(unflatten(position, system.params))
