"""An operator as a matrix, for few parameters."""

import jax
import jax.numpy as jnp
import optax

from cgd_jax._core import PyTree
from cgd_jax._core.jax_internals import intermediate_size
from cgd_jax._core.memory import memory_limit
from cgd_jax._core.precision import full_precision, widen, working_dtype
from cgd_jax._core.tracing import Traced
from cgd_jax._core.trees import flatten, unflatten
from cgd_jax.curvature.products import Operator, hessian_product, trace_loss, warn_if_nan
from cgd_jax.run import LossFn, real_params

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
    params = real_params(params)
    check_dense_fits(params)
    matrix = _hessian(trace_loss(loss_fn, params), widen(params))
    warn_if_nan("An entry of the Hessian", matrix)
    return matrix


def dense_matrix(operator: Operator, like: PyTree, source: Traced) -> jax.Array:
    """The operator's images of the unit vectors, one a row. `source` shows how much memory each takes."""
    size, dtype = optax.tree.size(like), working_dtype(like)
    bytes_per_row = dtype.itemsize * (1 + intermediate_size(source.jaxpr))
    rows_at_once = max(1, _BYTES_IN_FLIGHT // bytes_per_row)

    def row(index: jax.Array) -> jax.Array:
        return flatten(operator(unflatten(jax.nn.one_hot(index, size, dtype=dtype), like)))

    return jax.lax.map(row, jnp.arange(size), batch_size=min(rows_at_once, size))


def descending_eigh(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Eigenvalues from the largest down, and eigenvectors as rows. All NaN if an entry is not finite."""
    largest = jnp.max(jnp.abs(matrix))
    finite = jnp.isfinite(matrix).all()
    scale = jnp.where(finite & (largest > 0), largest, 1)
    values, vectors = jnp.linalg.eigh(jnp.where(finite, matrix / scale, 0))
    return jnp.where(finite, scale * values[::-1], jnp.nan), jnp.where(finite, vectors.T[::-1], jnp.nan)


@jax.jit
def _hessian(loss: Traced, params: PyTree) -> jax.Array:
    with full_precision():
        return dense_matrix(hessian_product(loss, params), params, loss).T


def check_dense_fits(params: PyTree) -> None:
    """Refuse a matrix that leaves no room for the copies that any use of it makes."""
    size = optax.tree.size(params)
    needed, memory = size**2 * working_dtype(params).itemsize, _device_memory()
    if needed > memory / 4:
        raise MemoryError(
            f"A dense Hessian of {size:,} parameters takes {needed / 2**30:,.1f} GiB, and the limit is a quarter of "
            f"the device's {memory / 2**30:,.1f} GiB. Use sharpness or eigenpairs, which by default are matrix-free."
        )


def _device_memory() -> int:
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", memory_limit())
