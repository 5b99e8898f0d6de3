"""Curvature matrices as functions from a pytree to a pytree."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from cgd_jax._core import PyTree, trees
from cgd_jax._core.checks import check_like
from cgd_jax._core.jax_internals import lacks_forward_mode
from cgd_jax._core.precision import full_precision, widen
from cgd_jax._core.tracing import Traced
from cgd_jax.curvature.dataset import dataset_loss
from cgd_jax.curvature.products import Operator, hessian_product, trace_loss, trace_widened
from cgd_jax.run import LossFn, real_params


def hessian_operator(loss_fn: LossFn, params: PyTree) -> Operator:
    """The function v ↦ Hv, for the Hessian H of the loss at `params`.

    The loss's forward and backward passes are done once, here, and their activations are kept for the
    products. A `dataset_loss` keeps none. The result is itself a pytree, so it can be an argument of `jax.jit`.

    Args:
        loss_fn: `loss_fn(params)` returns a real scalar.
        params: Any pytree of real floating-point arrays. Half precision is widened to float32.

    Example:
        >>> import cgd_jax
        >>> matvec = cgd_jax.hessian_operator(lambda p: p["a"] ** 2 * p["b"], {"a": 1.0, "b": 3.0})
        >>> image = matvec({"a": 1.0, "b": 0.0})
        >>> float(image["a"]), float(image["b"])
        (6.0, 2.0)
    """
    params = real_params(params)
    loss, params = trace_loss(loss_fn, params), widen(params)
    return jax.tree_util.Partial(_checked_product, _linearize(loss, params), params)


def gauss_newton_operator(
    model_fn: Callable[..., PyTree],
    output_loss: LossFn,
    params: PyTree,
    *,
    data: PyTree = None,
    batch_size: int | None = None,
) -> Operator:
    """The function v ↦ Jᵀ∇²ℓJv, for the model's Jacobian J and the loss ℓ of its outputs.

    This is the Hessian without the model's own curvature, so it has no negative eigenvalue if ℓ is convex.
    For softmax cross-entropy it is the Fisher matrix.

    Args:
        model_fn: `model_fn(params)` returns the outputs, as any pytree. Its integer leaves, such as labels, are fixed.
        output_loss: `output_loss(outputs)` returns a real scalar.
        params: Any pytree of real floating-point arrays. Half precision is widened to float32.
        data: As for `dataset_loss`. The calls are then `model_fn(params, batch)` and `output_loss(outputs, batch)`.
        batch_size: The most rows of `data` in a batch.

    Example:
        >>> import cgd_jax
        >>> matvec = cgd_jax.gauss_newton_operator(lambda w: w**2, lambda y: (y - 1) ** 2 / 2, 3.0)
        >>> float(matvec(1.0))  # J = 6
        36.0
    """
    params = real_params(params)
    if (data is None) != (batch_size is None):
        raise TypeError("Give both data and batch_size, or neither.")

    def linearized_loss(x: PyTree, *batch: PyTree) -> jax.Array:
        origin = optax.tree.cast_like(params, x)
        return _linearized(lambda x: model_fn(x, *batch), lambda y: output_loss(y, *batch), origin, x)

    loss_fn = linearized_loss if batch_size is None else dataset_loss(linearized_loss, data, batch_size)
    return hessian_operator(loss_fn, params)


def trace_operator(matvec: Operator, like: PyTree) -> tuple[Traced, PyTree]:
    """A user's operator, checked and traced, and arrays in the shapes and shardings of its vectors."""
    if not callable(matvec):
        raise TypeError(f"matvec must be a function, got {type(matvec).__name__}.")
    like = real_params(jax.tree.map(_concrete, like))
    operator = trace_widened(matvec, like)
    check_like("The result of matvec", operator.out_shapes, like, of="its argument")
    return operator, widen(like)


def _concrete(leaf: Any) -> Any:
    return jnp.zeros(leaf.shape, leaf.dtype, device=leaf.sharding) if isinstance(leaf, jax.ShapeDtypeStruct) else leaf


def _linearized(model: Operator, output_loss: LossFn, origin: PyTree, x: PyTree) -> jax.Array:
    """A function of x whose Hessian at `origin` is the Gauss-Newton matrix."""

    def floats_of_model(x: PyTree) -> tuple[PyTree, PyTree]:
        outputs = model(x)
        return jax.tree.map(lambda leaf: leaf if _has_derivative(leaf) else None, outputs), outputs

    floats, push_forward, outputs = jax.linearize(floats_of_model, origin, has_aux=True)

    def loss_of(floats: PyTree) -> jax.Array:
        return output_loss(jax.tree.map(lambda old, new: old if new is None else new, outputs, floats))

    if not lacks_forward_mode(push_forward, origin):
        return loss_of(optax.tree.add(floats, push_forward(optax.tree.sub(x, origin))))
    # The model's curvature enters through the loss's slope, so taking the slope away removes it too.
    slope = jax.grad(loss_of)(floats)
    moved, _ = floats_of_model(x)
    return loss_of(moved) - trees.dot(slope, moved)


def _has_derivative(output: Any) -> bool:
    """Labels, masks and random keys have none."""
    return jnp.issubdtype(jnp.result_type(output), jnp.inexact)


_linearize = jax.jit(hessian_product)


@jax.jit
def _checked_product(product: Operator, params: PyTree, vector: PyTree) -> PyTree:
    check_like("vector", vector, params)
    with full_precision():
        return product(optax.tree.cast_like(vector, params))
