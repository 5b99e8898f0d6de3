"""Controlled gradient descent: Algorithm 1 of the paper, as optax transformations."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from cgd_jax._core.checks import check_finite
from cgd_jax._core.jax_internals import is_traced
from cgd_jax._core.precision import widen
from cgd_jax.control.gains import Gain, apply_gain, is_function, offset_from, per_leaf
from cgd_jax.run import PyTree, real_params


@dataclasses.dataclass(frozen=True, eq=False)
class Trailing:
    """A setpoint that follows the parameters: a washout filter. It is this project's variant, not the paper's.

        e = θ − s,   s ← s + a·e,   with s = θ at the start.

    At rest e = 0, so the control term vanishes and every minimiser stays where it is. For a scalar k₂ ≥ 0, a minimum
    of curvature λ is stable if ηk₂ < a and ηλ < 2 + 2ηk₂/(2 − a). With a = 1 and K₁ = 0 the step is the heavy ball's,
    with momentum ηk₂. The state holds one copy of the parameters, in float32 at least.

    Args:
        rate: a, the share of the gap that the setpoint closes at each step, with 0 < a ≤ 1.

    Example:
        >>> import cgd_jax
        >>> tx = cgd_jax.cgd(1.1, k1=0.2, k2=0.2, setpoint=cgd_jax.Trailing(0.5))  # GD diverges above a rate of 1
        >>> _, final = cgd_jax.trajectory(cgd_jax.Run(lambda x: (x - 5) ** 2, 5.1, tx), steps=200)
        >>> print(f"{final.params:.3f}")
        5.000
    """

    rate: jax.typing.ArrayLike

    def __post_init__(self) -> None:
        check_finite("The rate of Trailing", self.rate)
        traced = is_traced(self.rate)
        if not jnp.isscalar(self.rate) or not (traced or 0 < np.asarray(self.rate) <= 1):
            raise ValueError(f"The rate of Trailing must be one number above 0 and at most 1, got {self.rate!r}.")


class ControlState(NamedTuple):
    """The step at which gain schedules are read.

    It is None for constant gains, since a sweep cannot stop a run early if it carries a counter.
    It is not named `count`, which would make `optax.tree.get(state, "count")` ambiguous.
    """

    gain_step: jax.Array | None


class TrailingState(NamedTuple):
    """The `gain_step` of a `ControlState`, and the present value of a `Trailing` setpoint."""

    gain_step: jax.Array | None
    setpoint: PyTree


def add_control(k1: Gain, k2: Gain, *, setpoint: PyTree = None, mask: Any = None) -> optax.GradientTransformation:
    """Replace the gradient g by g − K₁e² − K₂e, where e = params − setpoint and e² is element-wise.

    A fixed setpoint moves the optimiser's fixed points to where ∇L = K₁e² + K₂e, and a `Trailing` one
    leaves them in place. Put this first in a chain: after the learning rate, the term would have the
    wrong sign and scale. The arguments are those of `cgd`.

    Example:
        >>> import jax.numpy as jnp, optax, cgd_jax
        >>> tx = optax.chain(cgd_jax.add_control(0.1, 0.2), optax.sgd(0.1, momentum=0.9))
        >>> params = jnp.array(2.0)
        >>> update, _ = tx.update(jnp.array(4.0), tx.init(params), params)
        >>> print(f"{update:.2f}")
        -0.32
    """
    check_finite("k1", k1)
    check_finite("k2", k2)
    trailing = isinstance(setpoint, Trailing)
    if setpoint is not None and not trailing:
        check_finite("setpoint", setpoint)

    def init(params: PyTree) -> ControlState | TrailingState:
        step = jnp.zeros((), jnp.int32) if is_function(k1, params) or is_function(k2, params) else None
        return TrailingState(step, jax.tree.map(_wide_copy, params)) if trailing else ControlState(step)

    def update(updates: PyTree, state: Any, params: PyTree = None) -> tuple[PyTree, Any]:
        if params is None:
            raise ValueError("The controller needs the parameters: call update(grads, opt_state, params).")
        params = _trained(params, updates)
        if not jax.tree.leaves(params):  # an empty group of optax.partition
            return updates, state
        gain1, gain2 = (k(state.gain_step) if is_function(k, params) else k for k in (k1, k2))
        offset = offset_from(_trained(state.setpoint, updates) if trailing else setpoint, real_params(params))
        if trailing:
            state = state._replace(setpoint=_followed(state.setpoint, offset, setpoint.rate))
        if state.gain_step is not None:
            state = state._replace(gain_step=optax.safe_increment(state.gain_step))
        offset = _masked(offset, mask, params)
        quadratic = apply_gain("k1", gain1, offset, squared=True)
        control = _masked(jax.tree.map(jnp.add, quadratic, apply_gain("k2", gain2, offset)), mask, params)
        return jax.tree.map(lambda g, u: (g - u).astype(jnp.result_type(g)), updates, control), state

    return optax.GradientTransformation(init, update)  # pyrefly: ignore[bad-argument-type]


def cgd(
    learning_rate: optax.ScalarOrSchedule, k1: Gain, k2: Gain, *, setpoint: PyTree = None, mask: Any = None
) -> optax.GradientTransformationExtraArgs:
    """Controlled gradient descent. Its fixed points solve ∇L = K₁e² + K₂e, not ∇L = 0.

    So it finds a minimiser only if that is the setpoint, which by default is the origin. The step is

        θ ← θ − η(∇L − K₁e² − K₂e),   e = θ − setpoint,   e² element-wise.

    K₂ is subtracted from the Hessian here, whereas the paper's controlled ODE (`flow_stability`) adds
    it. They are different systems, and the theorem about the ODE does not cover this step: ask
    `step_stability`. On a network, pass `setpoint=Trailing(0.5)`, which moves no minimiser. It can at most
    double the stable rate: to train at any rate, use `stabilize`.

    Args:
        learning_rate: η, a number or a schedule.
        k1: K₁. A number of either sign, a schedule, a pytree like the parameters (element-wise), or a
            `MatrixGain`.
        k2: K₂, in the same forms.
        setpoint: A number, a pytree like the parameters, or `Trailing(a)`.
        mask: A pytree of booleans, or a function of the parameters that returns one. Where it is False,
            the step is plain gradient descent. Under `optax.inject_hyperparams`, name a mask function
            or an equinox-shaped tree in `static_args`, or optax will call it as a schedule.

    Example:
        >>> import jax.numpy as jnp, optax, cgd_jax
        >>> tx = optax.chain(cgd_jax.cgd(0.1, k1=0.1, k2=0.2))
        >>> params = jnp.array(2.0)
        >>> update, _ = tx.update(jnp.array(4.0), tx.init(params), params)
        >>> print(f"{update:.2f}")
        -0.32

    Source: Algorithm 1 of "Stabilizing Gradient Descent via Second-Order Control-Theoretic Dynamics".
    """
    check_finite("learning_rate", learning_rate)
    if not (callable(learning_rate) or jnp.isscalar(learning_rate)):
        raise ValueError(f"learning_rate must be a number or a schedule, got {learning_rate!r}.")
    return optax.chain(
        add_control(k1, k2, setpoint=setpoint, mask=mask),
        optax.scale_by_learning_rate(learning_rate),
        # A float32 array for a rate would otherwise promote a bfloat16 update.
        optax.stateless(_cast_like),
    )


def _trained(params: PyTree, updates: PyTree) -> PyTree:
    """`params` with None wherever the update is None, which is how equinox marks what it does not train."""
    return jax.tree.map(lambda g, x: None if g is None else x, updates, params, is_leaf=lambda g: g is None)


def _wide_copy(leaf: Any) -> Any:
    """A copy, since state that aliases the parameters cannot be donated. Half precision would round its steps away."""
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf.update(dtype=jnp.promote_types(leaf.dtype, jnp.float32))
    return None if callable(leaf) else jnp.copy(widen(leaf))  # an equinox model has functions among its leaves


def _followed(setpoint: PyTree, offset: PyTree, rate: jax.typing.ArrayLike) -> PyTree:
    def follow(e: jax.Array | None, s: jax.Array) -> jax.Array:
        return s if e is None else (s + rate * e).astype(s.dtype)

    return jax.tree.map(follow, offset, setpoint, is_leaf=lambda e: e is None)


def _cast_like(updates: PyTree, params: PyTree) -> PyTree:
    return jax.tree.map(lambda update, x: update.astype(jnp.result_type(x)), updates, _trained(params, updates))


def _masked(tree: PyTree, mask: Any, params: PyTree) -> PyTree:
    if mask is None:
        return tree
    keep = per_leaf("mask", mask(params) if is_function(mask, params) else mask, params)
    if any(jnp.issubdtype(jnp.result_type(on), jnp.inexact) for on in jax.tree.leaves(keep)):
        raise TypeError("mask must be made of booleans. To weight the parameters, give a pytree of gains.")
    return jax.tree.map(lambda on, x: jnp.where(on, x, 0), keep, tree)
