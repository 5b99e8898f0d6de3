"""The form in which the edge ratio's iterations hold a pytree: one array on one device, and the tree on several.

They take dozens of sums and updates for each Hessian-vector product. Leaf by leaf, each is a kernel to compile,
which took three quarters of a first call. `curvature.packing` does the same only for small trees, since its
solvers take few.
"""

import jax
import optax

from cgd_jax.run import PyTree
from cgd_jax.trees import flatten, unflatten


def pack(tree: PyTree, dtype: jax.typing.DTypeLike) -> PyTree:
    tree = optax.tree.cast(tree, dtype)
    # Without the barrier, XLA computes the leaves inside the concatenation, several times more slowly.
    return flatten(jax.lax.optimization_barrier(tree)) if _is_flat(tree) else tree


def unpack(packed: PyTree, like: PyTree) -> PyTree:
    if not _is_flat(like):
        return optax.tree.cast_like(packed, like)
    return optax.tree.cast_like(unflatten(packed, optax.tree.cast(like, packed.dtype)), like)


def _is_flat(like: PyTree) -> bool:
    # A tracer does not show how an automatic mesh shards it, so any second device rules a copy out.
    return jax.device_count() == 1 and len(jax.tree.leaves(like)) > 1
