"""The Hessian as a matrix."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import psutil
from jax.extend import core
from jax.flatten_util import ravel_pytree

from cgd_jax.curvature.products import count_params, hessian_product, working_params
from cgd_jax.curvature.traced_loss import TracedLoss, full_precision, trace_loss
from cgd_jax.run import LossFn, PyTree

# Every row of the Hessian in flight has its own copy of the loss's intermediate arrays.
_BYTES_IN_FLIGHT = 2**26


def hessian(loss_fn: LossFn, params: PyTree) -> jax.Array:
    """The (n, n) Hessian of the loss, over the parameters in the order of `jax.flatten_util.ravel_pytree`.

    This is `jax.hessian` at full matmul precision. Where that would hold large activations for all n
    rows at once, the same derivative is taken a few rows at a time.

    Args:
        loss_fn: `loss_fn(params)` returns a real scalar.
        params: Any pytree of real floating-point arrays. Half precision is widened to float32.

    Raises:
        MemoryError: At once, if the matrix would take over a quarter of the device's memory.

    Example:
        >>> import cgd_jax
        >>> cgd_jax.hessian(lambda p: p["a"] ** 2 * p["b"], {"a": 1.0, "b": 3.0}).tolist()
        [[6.0, 2.0], [2.0, 0.0]]
    """
    params = working_params(params)
    check_dense_fits(params)
    return dense_hessian(trace_loss(loss_fn, params), params)


@jax.jit
def dense_hessian(loss: TracedLoss, params: PyTree) -> jax.Array:
    """`hessian`, for checked arguments. It is NaN where the loss is."""
    flat, unravel = ravel_pytree(params)
    rows_at_once = max(1, _BYTES_IN_FLIGHT // (flat.itemsize * _intermediate_size(loss.program.jaxpr)))
    if rows_at_once >= flat.size:
        with full_precision():
            return jnp.where(jnp.isnan(loss(params)), jnp.nan, jax.hessian(lambda x: loss(unravel(x)))(flat))
    product = hessian_product(loss, params)
    unit = functools.partial(jax.nn.one_hot, num_classes=flat.size, dtype=flat.dtype)
    return jax.lax.map(lambda row: product(unit(row)), jnp.arange(flat.size), batch_size=rows_at_once)


def check_dense_fits(params: PyTree) -> None:
    """Refuse a matrix that leaves no room for the copies that any use of it makes."""
    size = count_params(params)
    needed, memory = size**2 * max(leaf.dtype.itemsize for leaf in jax.tree.leaves(params)), _device_memory()
    if needed > memory / 4:
        raise MemoryError(
            f"A dense Hessian of {size:,} parameters takes {needed / 2**30:,.1f} GiB, and the limit is a quarter of "
            f"the device's {memory / 2**30:,.1f} GiB. Use sharpness or eigenpairs, which by default are matrix-free."
        )


def _device_memory() -> int:
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", psutil.virtual_memory().total)


def _intermediate_size(jaxpr: Any) -> int:
    """The number of entries in the arrays that the loss computes, with a loop's body counted once."""
    own = sum(math.prod(getattr(var.aval, "shape", ())) for eqn in jaxpr.eqns for var in eqn.outvars)
    nested = jax.tree.leaves([eqn.params for eqn in jaxpr.eqns])
    bodies = [value for value in nested if isinstance(value, core.Jaxpr | core.ClosedJaxpr)]
    return 1 + own + sum(_intermediate_size(body) for body in bodies)
