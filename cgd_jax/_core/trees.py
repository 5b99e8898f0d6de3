"""Inner products, norms, flattening and pseudo-random directions for pytrees. For all else, use `optax.tree`.

Every sum here goes leaf by leaf, through element-wise operations and `jnp.sum`. So no shard is gathered,
half precision is widened, and float32 is summed pairwise. `optax.tree.vdot` and `optax.tree.norm` do not
serve: they flatten each leaf, and sum in its own precision.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cgd_jax._core import PyTree
from cgd_jax._core.precision import working_dtype


def total(term: Callable[..., jax.Array], *trees: PyTree) -> jax.Array:
    """Σ term(aᵢ, bᵢ, …) over all entries of the trees, in float32 at least."""
    return _across_leaves(jnp.add, lambda *leaves: jnp.sum(term(*leaves)), trees)


def dot(a: PyTree, b: PyTree) -> jax.Array:
    """The Euclidean inner product."""
    return total(jnp.multiply, a, b)


def largest(tree: PyTree) -> jax.Array:
    """The largest magnitude of an entry."""
    return _across_leaves(jnp.maximum, lambda leaf: jnp.max(jnp.abs(leaf), initial=0), (tree,))


def norm(tree: PyTree) -> jax.Array:
    """The Euclidean norm, also where squares would underflow or overflow. It takes two passes."""
    scale = largest(tree)
    scale = jnp.where((scale > 0) & jnp.isfinite(scale), scale, 1)
    return scale * jnp.sqrt(total(lambda leaf: jnp.square(leaf / scale), tree))


def all_finite(tree: PyTree) -> jax.Array:
    """Is every entry finite?"""
    return functools.reduce(jnp.logical_and, (jnp.isfinite(x).all() for x in jax.tree.leaves(tree)), jnp.array(True))


def flatten(tree: PyTree, batch_axes: int = 0, **options: Any) -> Any:
    """All entries along one last axis, in the order of `ravel_pytree`, and whole on every device.

    NumPy leaves give a NumPy array, and compile nothing. `options` are those of `concatenate`.
    """
    leaves = jax.tree.leaves(tree)
    on_host = all(isinstance(leaf, np.ndarray | np.generic) for leaf in leaves)
    if not on_host:
        leaves = [_resharded(leaf, leaf, whole=True) for leaf in map(jnp.asarray, leaves)]
    rows = [leaf.reshape(*leaf.shape[:batch_axes], math.prod(leaf.shape[batch_axes:])) for leaf in leaves]
    return (np if on_host else jnp).concatenate(rows, -1, **options)


def flatten_on_host(tree: PyTree) -> np.ndarray:
    """`flatten` in NumPy."""
    return flatten(jax.tree.map(np.asarray, tree))


def unflatten(flat: Any, like: PyTree) -> PyTree:
    """The inverse of `flatten`, in the shapes, dtypes and shardings of `like`."""
    leaves, structure = jax.tree.flatten(like)
    on_host = isinstance(flat, np.ndarray)
    sizes = [math.prod(leaf.shape[flat.ndim - 1 :]) for leaf in leaves]
    parts = (np if on_host else jnp).split(flat, list(itertools.accumulate(sizes[:-1])), -1)
    shaped: list[Any] = [part.reshape(leaf.shape).astype(leaf.dtype) for part, leaf in zip(parts, leaves, strict=True)]
    return structure.unflatten(shaped if on_host else map(_resharded, shaped, leaves))


def random_like(tree: PyTree, seed: jax.Array | int = 0) -> PyTree:
    """Pseudo-random entries, uniform with mean 0 and variance 1, in the shapes, dtypes and shardings of `tree`.

    They are a hash of the seed and each entry's place. `jax.random` takes longer to compile than a small
    network's Hessian does, and a starting direction only needs to favour no other.
    """
    leaves, structure = jax.tree.flatten(tree)
    offsets = np.cumsum([0] + [leaf.size for leaf in leaves[:-1]]).astype(np.uint32)
    origin = _mix(jnp.asarray(seed).astype(jnp.uint32) + np.uint32(1))

    def leaf_origin(offset: np.uint32) -> jax.Array:
        # The offset is looked up at run time. XLA would build a constant into the kernel, and compile one per leaf.
        choices = jnp.asarray(np.array([offset, offset ^ np.uint32(2**31)]))
        return origin + choices[origin & 1]

    return structure.unflatten(map(_random_leaf, leaves, map(leaf_origin, offsets)))


def sharded_like(values: jax.Array, leaf: jax.Array) -> jax.Array:
    """`values`, sharded as `leaf` is. On an automatic mesh an array that depends on no input is replicated."""
    template = jnp.broadcast_to(leaf, values.shape).astype(values.dtype)
    return jnp.where(True, values + jnp.zeros_like(template), template)  # the sum is for an explicit mesh


def _resharded(array: jax.Array, leaf: jax.Array, *, whole: bool = False) -> jax.Array:
    """On an explicit mesh JAX moves nothing unasked."""
    sharding = jax.typeof(leaf).sharding
    if not sharding.mesh.explicit_axes:
        return array
    return jax.reshard(array, sharding.update(spec=jax.P()) if whole else sharding)


def _random_leaf(leaf: jax.Array, origin: jax.Array) -> jax.Array:
    # The places are counted axis by axis, since a flat index could not be reshaped shard by shard.
    places = jnp.zeros_like(leaf, jnp.uint32) + origin
    for axis, indices in enumerate(jnp.indices(leaf.shape, jnp.uint32, sparse=True)):
        places += indices * np.uint32(math.prod(leaf.shape[axis + 1 :]))
    uniform = _mix(places).astype(working_dtype(leaf)) / 2.0**31 - 1
    return sharded_like((3**0.5 * uniform).astype(leaf.dtype), leaf)


def _mix(bits: jax.Array) -> jax.Array:
    """The finaliser of MurmurHash3."""
    for shift, factor in [(16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)]:
        bits = (bits ^ (bits >> shift)) * np.uint32(factor)
    return bits


def _across_leaves(merge: Callable, reduce_leaf: Callable[..., jax.Array], trees: tuple[PyTree, ...]) -> jax.Array:
    dtype = working_dtype(trees)
    parts = jax.tree.map(lambda *leaves: reduce_leaf(*(jnp.asarray(leaf, dtype) for leaf in leaves)), *trees)
    return jax.tree.reduce(merge, parts, jnp.zeros((), dtype))
