"""Hessian-vector products on flat vectors, in full precision."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from cgd_jax.curvature.traced_loss import full_precision
from cgd_jax.run import LossFn, PyTree, real_params, widen

Product = Callable[[jax.Array], jax.Array]


def working_params(params: PyTree) -> PyTree:
    """`params`, checked, with half precision widened to float32: three digits make no eigenvalue."""
    return jax.tree.map(widen, real_params(params))


def count_params(params: PyTree) -> int:
    """The length of the flattened parameters."""
    return sum(leaf.size for leaf in jax.tree.leaves(params))


def flatten(tree: PyTree) -> jax.Array:
    """The vector of `ravel_pytree`. On CPU, XLA's fused `concatenate` made a large product three times slower."""
    leaves = jax.tree.leaves(tree)
    flat, first = jnp.zeros(count_params(tree), jnp.result_type(*leaves)), 0
    for leaf in leaves:
        flat = jax.lax.dynamic_update_slice(flat, leaf.ravel().astype(flat.dtype), (first,))
        first += leaf.size
    return flat


def hessian_product(loss_fn: LossFn, params: PyTree) -> Product:
    """v ↦ Hv, in the order of `ravel_pytree(params)`. It is NaN where the loss or its gradient is undefined.

    The forward and backward passes at `params` are done once, here, and shared by all products.
    """
    _, unravel = ravel_pytree(params)
    with full_precision():
        grad, linear, loss = jax.linearize(lambda x: jax.value_and_grad(loss_fn)(x)[::-1], params, has_aux=True)
    defined = ~jnp.isnan(loss) & jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(grad)]).all()

    def product(vector: jax.Array) -> jax.Array:
        return jnp.where(defined, flatten(linear(unravel(vector))), jnp.nan)

    return product


def safe_norm(vectors: jax.Array) -> jax.Array:
    """The norm along the last axis, also where the squares would underflow or overflow."""
    largest = jnp.max(jnp.abs(vectors), axis=-1)
    return largest * jnp.linalg.norm(vectors / jnp.where(largest > 0, largest, 1)[..., None], axis=-1)
