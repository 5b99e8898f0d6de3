"""Hessian-vector products of a traced loss, from a pytree to a pytree."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from cgd_jax._core import trees
from cgd_jax._core.jaxprs import uses_primitive
from cgd_jax._core.precision import full_precision, widen
from cgd_jax.curvature.traced_loss import TracedLoss
from cgd_jax.run import PyTree, real_params

Operator = Callable[[PyTree], PyTree]


def working_params(params: PyTree) -> PyTree:
    """`params`, checked, with half precision widened to float32."""
    return widen(real_params(params))


def hessian_product(loss: TracedLoss, params: PyTree) -> Operator:
    """v ↦ Hv, as a pytree of the arrays that it keeps. It is NaN where the loss is not finite.

    The forward and backward passes at `params` are done once, here, and shared by all products.
    """
    axes = _mapped_axes(loss)

    def gradient(x: PyTree) -> PyTree:
        value, pull_back = jax.vjp(loss, x)
        # Where the loss is undefined, a NaN cotangent makes every product NaN, with no test in the products.
        defined = jnp.isfinite(value) & _same_on_all_devices(params, axes)
        (grad,) = pull_back(jnp.where(defined, jnp.ones_like(value), jnp.nan))
        return jax.lax.pmean(grad, axes)

    with full_precision():
        linear = jax.linearize(gradient, params)[1]
        if loss.program.has_custom_derivative and lacks_forward_mode(linear, params):
            return jax.tree_util.Partial(_only_output, jax.vjp(gradient, params)[1])
    return linear


def lacks_forward_mode(linear: Operator, tangent: PyTree) -> bool:
    """Does this result of `jax.linearize` pass through a `custom_vjp`, so that only its transpose can be run?"""
    return uses_primitive(jax.make_jaxpr(linear)(tangent).eqns, "custom_lin")


def _only_output(pull_back: Callable[[PyTree], tuple[PyTree]], vector: PyTree) -> PyTree:
    return pull_back(vector)[0]


def _mapped_axes(loss: TracedLoss) -> tuple[Any, ...]:
    """The axes of `pmap` or `shard_map` across which the loss communicates.

    Under `pmap` a derivative of such a loss is each device's own, and only their mean is the loss's.
    """
    jaxpr = loss.program.jaxpr
    varying = {axis for var in [*jaxpr.invars, *jaxpr.outvars] for axis in var.aval.manual_axis_type.varying}
    if varying:
        raise ValueError(
            f"Inside shard_map, the parameters and the loss must be the same on every device, but they vary over "
            f"{sorted(varying)}. Take the pmean of the loss. For sharded parameters, make the call outside "
            "shard_map, where nothing is gathered."
        )
    return tuple(sorted({effect.name for effect in jaxpr.effects if hasattr(effect, "name")}, key=str))


def _same_on_all_devices(params: PyTree, axes: tuple[Any, ...]) -> jax.Array | bool:
    """`pmap` does not say which leaves are shared, so a Hessian over parameters that differ cannot be formed."""
    if not axes:
        return True
    params = jax.lax.stop_gradient(params)
    return trees.largest(optax.tree.sub(jax.lax.pmax(params, axes), jax.lax.pmin(params, axes))) == 0
