"""An orthonormal basis of fixed capacity, with an operator's images of it and the Ritz pairs that they give."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from cgd_jax._core import PyTree, trees
from cgd_jax.curvature import stacks
from cgd_jax.curvature.dense import descending_eigh
from cgd_jax.curvature.products import Operator


class Basis(NamedTuple):
    """Stacks of vectors and of their images. The rows from `size` on are unused."""

    vectors: PyTree
    images: PyTree
    projection: jax.Array  # vectors @ images.T
    size: jax.Array

    @property
    def used(self) -> jax.Array:
        return jnp.arange(len(self.projection)) < self.size


def extend(basis: Basis, operator: Operator, candidate: PyTree, seed: jax.Array) -> Basis:
    """Add the part of `candidate` that is outside the basis, for one product."""
    vector = _new_direction(basis, candidate, seed)
    image, vectors = operator(vector), stacks.put(basis.vectors, basis.size, vector)
    column = stacks.dots(vectors, image)
    new = np.arange(len(column)) == basis.size
    projection = jnp.where(new, column[:, None], jnp.where(new[:, None], column, basis.projection))
    return Basis(vectors, stacks.put(basis.images, basis.size, image), projection, basis.size + 1)


def rayleigh_ritz(basis: Basis) -> tuple[jax.Array, jax.Array]:
    """The Ritz values, largest first, and each vector's weights on the basis, one a row."""
    used = basis.used
    projection = jnp.where(used & used[:, None], basis.projection, 0)
    # Shapes are fixed, so the unused rows get an eigenvalue below all the real ones.
    bound = jnp.max(jnp.sum(jnp.abs(projection), axis=1))
    below = jnp.where(bound > 0, -2 * bound, -1)
    values, weights = descending_eigh(projection + jnp.diag(jnp.where(used, 0, below)))
    return jnp.where(used, values, 0), jnp.where(used & used[:, None], weights, 0)


def residual_vectors(basis: Basis, values: jax.Array, weights: jax.Array, radius: jax.Array) -> PyTree:
    """Av − λv for each pair, in units of `radius` so that their squares are in range."""
    weights = weights / jnp.where(radius > 0, radius, 1)
    scaled = stacks.combine(values[:, None] * weights, basis.vectors)
    return optax.tree.sub(stacks.combine(weights, basis.images), scaled)


def restart(basis: Basis, values: jax.Array, weights: jax.Array, earlier: jax.Array, keep: int) -> Basis:
    """Shrink the basis to the span of the top `keep` Ritz vectors and of the vector with the weights `earlier`.

    If that is a Ritz vector of the step before, it does what the last direction does for conjugate gradients:
    a small basis is then nearly as good as one that never restarts (Stathopoulos's GD+k).
    """
    moved = (weights @ earlier)[keep:]
    length = jnp.linalg.norm(moved)
    moved = jnp.where(length > 0, moved / length, np.arange(len(moved)) == 0)
    kept = jnp.vstack([weights[:keep], moved @ weights[keep:]])
    vectors, images = (stacks.put(rows, 0, stacks.combine(kept, rows)) for rows in (basis.vectors, basis.images))
    # Rounding changes a converged vector's length in the same way at every restart, and that would add up.
    squares = jnp.where(np.arange(len(values)) <= keep, stacks.dots(vectors, vectors), 1)
    vectors, images = (jax.vmap(optax.tree.scale)(squares**-0.5, rows) for rows in (vectors, images))
    diagonal = values.at[keep].set(moved**2 @ values[keep:]) / squares
    return Basis(vectors, images, jnp.diag(diagonal), jnp.int32(keep + 1))


def _new_direction(basis: Basis, candidate: PyTree, seed: jax.Array) -> PyTree:
    def project(carry: tuple[PyTree, jax.Array, jax.Array]) -> tuple[PyTree, jax.Array, jax.Array]:
        vector, length, passes = carry
        # A guess may be zero or a repeat. Any other direction will do in its place.
        vector = jax.lax.cond(
            (length > 0) & (length < jnp.inf),
            lambda: optax.tree.scale(1 / length, vector),
            lambda: optax.tree.scale(optax.tree.size(vector) ** -0.5, trees.random_like(vector, seed + (passes << 20))),
        )
        inside = jnp.where(basis.used, stacks.dots(basis.vectors, vector), 0)
        vector = optax.tree.sub(vector, stacks.combine(inside, basis.vectors))
        length = jnp.sqrt(trees.dot(vector, vector))
        return vector, jnp.where(length > 1e-3, length, 0), passes + 1

    def cancelled(carry: tuple[PyTree, jax.Array, jax.Array]) -> jax.Array:
        """Gram-Schmidt needs another pass only if this one removed most of the vector."""
        _, length, passes = carry
        return (passes == 0) | ((length < 0.7) & (passes < 8))

    first = candidate, jnp.sqrt(trees.dot(candidate, candidate)), jnp.int32(0)
    vector, length, _ = jax.lax.while_loop(cancelled, project, first)
    return optax.tree.scale(1 / length, vector)
