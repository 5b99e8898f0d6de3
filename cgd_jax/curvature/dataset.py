"""A loss over a whole data set, a batch at a time."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from cgd_jax._core import PyTree
from cgd_jax._core.checks import as_count
from cgd_jax._core.precision import widen
from cgd_jax.run import LossFn, scalar_loss


def dataset_loss(batch_loss: LossFn, data: PyTree, batch_size: int) -> Callable[[PyTree], jax.Array]:
    """The mean loss over all rows of `data`, holding the activations of one batch at a time.

    Each batch is weighted by its number of rows, so the result does not depend on `batch_size`. The bound
    on memory holds for gradients and Hessian-vector products too, which compute each batch again.

    Args:
        batch_loss: `batch_loss(params, batch)` returns the mean over the batch's rows.
        data: A pytree of arrays with one number of rows. It is put on the device whole.
        batch_size: The most rows in a batch.

    Example:
        >>> import jax.numpy as jnp, cgd_jax
        >>> batch_loss = lambda w, x: jnp.mean((x * w) ** 2) / 2
        >>> loss = cgd_jax.dataset_loss(batch_loss, jnp.array([1.0, 1.0, 4.0]), batch_size=2)
        >>> print(f"{cgd_jax.sharpness(loss, 1.0):.4f}")
        6.0000
    """
    batch_size = as_count("batch_size", batch_size)
    data = jax.tree.map(jnp.asarray, data)
    lengths = {leaf.shape[:1] for leaf in jax.tree.leaves(data)}
    if len(lengths) != 1 or lengths & {(), (0,)}:
        raise ValueError(
            f"data must be arrays with one number of rows, at least 1. Its shapes are {jax.tree.map(jnp.shape, data)}."
        )
    ((rows,),) = lengths
    size = min(batch_size, rows)
    batches, left_over = divmod(rows, size)

    def loss_fn(params: PyTree) -> jax.Array:
        def share(first: jax.Array | int, count: int) -> jax.Array:
            batch = jax.tree.map(lambda leaf: jax.lax.dynamic_slice_in_dim(leaf, first, count), data)
            loss = scalar_loss(lambda x: batch_loss(x, batch))(params)
            return widen(loss) * (count / rows)

        total = jnp.sum(jax.lax.map(jax.checkpoint(lambda first: share(first, size)), size * jnp.arange(batches)))
        return total + share(rows - left_over, left_over) if left_over else total

    return loss_fn
