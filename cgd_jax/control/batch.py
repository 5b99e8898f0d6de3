"""The arguments of one call of `update`, checked, and tree arithmetic that keeps each leaf's dtype."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from cgd_jax._core.jax_internals import collective_axes
from cgd_jax._core.precision import working_dtype
from cgd_jax.run import LossFn, PyTree, bind_named, real_params, scalar_loss

CALL = "tx.update(grads, opt_state, params, value=loss)"


class Point(NamedTuple):
    """The loss on this batch, and its value and gradient at the parameters. The loss is the mean over replicas."""

    value_fn: Callable[[PyTree], jax.Array] | None
    value: jax.Array
    params: PyTree
    grad: PyTree


def read_point(updates: PyTree, params: PyTree, extra: dict[str, Any], axis_name: Hashable | None) -> Point:
    """Check the arguments of `update`. Under `pmap` or `shard_map`, average the loss over the replicas."""
    value, value_fn, grad = extra.get("value"), extra.get("value_fn"), extra.get("grad")
    if params is None:
        raise ValueError(f"stabilize needs the parameters: call {CALL}.")
    if value is None and value_fn is None:
        raise TypeError(
            f"stabilize needs the loss on this batch: call {CALL}. "
            "flax's TrainState.apply_gradients does not pass it on, so call state.tx.update yourself."
        )
    params, loss = real_params(params), value_fn and scalar_loss(bind_named(value_fn, extra))
    axes = _replica_axes(loss, params) if axis_name is None else axis_name
    value = loss(params) if loss and value is None else scalar_loss(lambda _: value)(params)
    return Point(
        value_fn=loss and (lambda params: jax.lax.pmean(loss(params), axes)),
        value=jnp.asarray(jax.lax.pmean(value, axes), working_dtype(params)),
        params=params,
        grad=like(params, _loss_gradient(updates if grad is None else grad, params)),
    )


def like(model: PyTree, tree: PyTree) -> PyTree:
    """`tree` in the dtypes of `model`."""
    return jax.tree.map(lambda x, leaf: jnp.asarray(leaf, x.dtype), model, tree)


def scaled(factor: jax.Array, tree: PyTree) -> PyTree:
    """`factor * tree` in each leaf's dtype, with the product in the factor's. Zero times infinity is zero."""
    return jax.tree.map(lambda x: jnp.where(factor == 0, 0, factor * x.astype(factor.dtype)).astype(x.dtype), tree)


def _loss_gradient(grad: PyTree, params: PyTree) -> PyTree:
    """Lookahead is given the gradient of its fast parameters alone, and `dpsgd` one gradient for each example."""
    if isinstance(params, optax.LookaheadParams) and not isinstance(grad, optax.LookaheadParams):
        return optax.LookaheadParams(fast=grad, slow=optax.tree.zeros_like(grad))
    if jax.tree.structure(grad) != jax.tree.structure(params):
        raise TypeError("These gradients are not laid out like the parameters. Pass the loss's gradient as grad=.")
    return jax.tree.map(lambda x, g: g.mean(axis=0) if jnp.ndim(g) > x.ndim else g, params, grad)


def _replica_axes(loss: LossFn | None, params: PyTree) -> tuple[Hashable, ...]:
    """The mapped axes over which the loss communicates. With none, replicas cannot be told from separate runs."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return ()
    if loss and (shared := collective_axes(jax.make_jaxpr(loss)(params))):
        return shared
    raise ValueError(
        "Under pmap or shard_map, each device may have a loss of its own, on which replicas would drift apart. "
        "Pass stabilize the axis_name over which you average the gradients, or axis_name=() for separate runs."
    )
