"""The form in which the solvers hold a vector: a pytree in one dtype, or one array if the leaves are small."""

import math

import jax
import optax

from cgd_jax._core.precision import working_dtype
from cgd_jax._core.trees import flatten, unflatten
from cgd_jax.curvature.products import Operator
from cgd_jax.run import PyTree

# Every operation on a leaf is a kernel to compile and to launch. Up to this mean size, that costs more than a copy.
_FLAT_UP_TO = 2**15


def is_flat(like: PyTree, flat_up_to: float = _FLAT_UP_TO) -> bool:
    """Is it packed as one array? Never with several devices: a tracer does not show an automatic mesh's shards."""
    return optax.tree.size(like) <= flat_up_to * len(jax.tree.leaves(like)) and jax.device_count() == 1


def pack(tree: PyTree, flat_up_to: float = _FLAT_UP_TO) -> PyTree:
    """`tree` as the solvers hold it."""
    return flatten(tree) if is_flat(tree, flat_up_to) else optax.tree.cast(tree, working_dtype(tree))


def unpack(packed: PyTree, like: PyTree) -> PyTree:
    """The inverse of `pack`."""
    return unflatten(packed, like) if _was_flattened(packed, like) else optax.tree.cast_like(packed, like)


def on_packed(operator: Operator, like: PyTree) -> Operator:
    """The operator, from a packed vector to one that is packed in the same way."""

    def product(packed: PyTree) -> PyTree:
        image = optax.tree.cast_like(operator(unpack(packed, like)), like)
        return pack(image, math.inf if _was_flattened(packed, like) else 0)

    return product


def _was_flattened(packed: PyTree, like: PyTree) -> bool:
    return isinstance(packed, jax.Array) and (not jax.tree_util.all_leaves([like]) or packed.shape != like.shape)
