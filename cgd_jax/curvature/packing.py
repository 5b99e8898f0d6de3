"""The form in which the solvers hold a vector: a pytree in one dtype, or one array if it is small."""

import jax
import optax

from cgd_jax.curvature.products import Operator
from cgd_jax.precision import working_dtype
from cgd_jax.run import PyTree
from cgd_jax.trees import flatten, unflatten

# Every operation on a leaf is a kernel to compile and to launch. Up to this size that costs more than a copy.
_FLAT_UP_TO = 2**15


def is_flat(like: PyTree) -> bool:
    """Is it packed as one array? Never with several devices: a tracer does not show an automatic mesh's shards."""
    return optax.tree.size(like) <= _FLAT_UP_TO and jax.device_count() == 1


def pack(tree: PyTree) -> PyTree:
    """`tree` as the solvers hold it."""
    return flatten(tree) if is_flat(tree) else optax.tree.cast(tree, working_dtype(tree))


def unpack(packed: PyTree, like: PyTree) -> PyTree:
    """The inverse of `pack`."""
    return unflatten(packed, like) if is_flat(like) else optax.tree.cast_like(packed, like)


def on_packed(operator: Operator, like: PyTree) -> Operator:
    """The operator, from a packed vector to a packed vector."""
    return lambda packed: pack(optax.tree.cast_like(operator(unpack(packed, like)), like))
