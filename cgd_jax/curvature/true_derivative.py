"""A loss whose gradient can be differentiated as the function that it is.

`stop_gradient` and `custom_vjp` shape a loss's gradient. Differentiating that gradient again, JAX would still hold a
stopped target fixed, although it moves with the parameters, and would refuse the custom rule.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from cgd_jax._core import trees
from cgd_jax._core.jaxprs import called_jaxpr, uses_primitive
from cgd_jax.run import LossFn, PyTree, scalar_loss

_STEP_FUNCTIONS = ("round", "floor", "ceil", "sign")


def with_true_second_derivative(loss_fn: LossFn, *, straight_through: bool = False) -> LossFn:
    """`loss_fn`, with the same value and gradient.

    Args:
        loss_fn: `loss_fn(params)` or `loss_fn(params, batch)`.
        straight_through: Keep straight-through estimators of rounding. The true slope is zero, and holds only for
            a change too small to cross a rounding level.
    """
    kept = _STEP_FUNCTIONS if straight_through else ()

    def loss(params: PyTree, *batch: PyTree) -> jax.Array:
        on_batch = scalar_loss(lambda params: loss_fn(params, *batch))

        def rule(primals: tuple[PyTree], tangents: tuple[PyTree]) -> tuple[jax.Array, jax.Array]:
            closed, shapes = jax.make_jaxpr(jax.value_and_grad(on_batch), return_shape=True)(*primals)
            outputs = core.jaxpr_as_fun(_transparent(closed, kept))(*jax.tree.leaves(primals))
            value, grad = jax.tree.unflatten(jax.tree.structure(shapes), outputs)
            return value, jnp.asarray(trees.dot(grad, *tangents), value.dtype)

        function = jax.custom_jvp(on_batch)
        function.defjvp(rule)
        return function(params)

    return loss


def _transparent(value: Any, kept: tuple[str, ...]) -> Any:
    """A jaxpr, or any parameter of an equation, with no `stop_gradient` or `custom_vjp` in it.

    An equation that applies one of the `kept` primitives, or that depends on one, stays as it is.
    """
    if type(value) is tuple:
        return tuple(_transparent(item, kept) for item in value)
    if not isinstance(value, core.Jaxpr):
        return value.replace(jaxpr=_transparent(value.jaxpr, kept)) if isinstance(value, core.ClosedJaxpr) else value
    rewritten, downstream = [], set()
    for equation in value.eqns:
        inputs = {var for var in equation.invars if isinstance(var, core.Var)}
        if stays := bool(inputs & downstream) or uses_primitive([equation], *kept):
            downstream.update(equation.outvars)
        rewritten.append(equation if stays else _plain(equation, kept))
    return value.replace(eqns=rewritten)


def _plain(equation: Any, kept: tuple[str, ...]) -> Any:
    if equation.primitive.name == "stop_gradient":
        return equation.replace(primitive=jax.lax.copy_p)
    if equation.primitive.name == "custom_vjp_call":
        inner = core.jaxpr_as_fun(_transparent(called_jaxpr(equation), kept))
        (call,) = jax.make_jaxpr(jax.jit(inner))(*(var.aval for var in equation.invars)).eqns
        return equation.replace(primitive=call.primitive, params=call.params)
    if not uses_primitive([equation], "stop_gradient", "custom_vjp_call"):
        return equation
    return equation.replace(params={name: _transparent(value, kept) for name, value in equation.params.items()})
