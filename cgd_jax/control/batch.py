"""The arguments of one call of `update`, checked, and tree arithmetic that keeps each leaf's dtype."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from cgd_jax._core.jax_internals import collective_axes
from cgd_jax._core.precision import working_dtype
from cgd_jax.run import LossFn, PyTree, bind_named, real_params, scalar_loss

CALL = "tx.update(grads, opt_state, params, value_fn=lambda params: loss(params, batch))"


class Point(NamedTuple):
    """The loss on this batch, and its value and gradient at the parameters. The loss is the mean over replicas."""

    value_fn: Callable[[PyTree], jax.Array]
    value: jax.Array
    params: PyTree
    grad: PyTree


def read_point(grad: PyTree, params: PyTree, extra: dict[str, Any], axis_name: Hashable | None) -> Point:
    """Check the arguments of `update`. Under `pmap` or `shard_map`, average the loss over the replicas."""
    if params is None:
        raise ValueError(f"stabilize needs the parameters: call {CALL}.")
    if not callable(extra.get("value_fn")):
        raise TypeError(
            f"stabilize needs the loss on this batch as a function of the parameters: call {CALL}. "
            "flax's TrainState.apply_gradients does not pass value_fn on, so call state.tx.update yourself."
        )
    loss, params, value = scalar_loss(bind_named(extra["value_fn"], extra)), real_params(params), extra.get("value")
    value = loss(params) if value is None else scalar_loss(lambda _: value)(params)
    axes = _replica_axes(loss, params) if axis_name is None else axis_name
    grad = like(params, grad if extra.get("grad") is None else extra["grad"])
    value = jnp.asarray(jax.lax.pmean(value, axes), working_dtype(params))
    return Point(lambda params: jax.lax.pmean(loss(params), axes), value, params, grad)


def like(model: PyTree, tree: PyTree) -> PyTree:
    """`tree` in the dtypes of `model`."""
    return jax.tree.map(lambda x, leaf: jnp.asarray(leaf, x.dtype), model, tree)


def scaled(factor: jax.Array, tree: PyTree) -> PyTree:
    """`factor * tree` in each leaf's dtype, with the product in the factor's. Zero times infinity is zero."""
    return jax.tree.map(lambda x: jnp.where(factor == 0, 0, factor * x.astype(factor.dtype)).astype(x.dtype), tree)


def _replica_axes(loss: LossFn, params: PyTree) -> tuple[Hashable, ...]:
    """The mapped axes over which the loss communicates. With none, replicas cannot be told from separate runs."""
    mapped = jax.sharding.get_abstract_mesh().manual_axes
    if not mapped:
        return ()
    if shared := collective_axes(jax.make_jaxpr(loss)(params)):
        return shared
    raise ValueError(
        "Under pmap or shard_map, value_fn gives each device a loss of its own, on which replicas would drift apart. "
        "Pass stabilize the axis_name over which you average the gradients, or axis_name=() for separate runs."
    )
