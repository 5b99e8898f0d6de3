"""Davidson's iteration: the largest eigenpairs of a symmetric operator, refined from a block of guesses.

Each product adds one Ritz pair's residual to a basis. From one vector that is Lanczos. Unlike Lanczos it
can start from several, and spend its products on those that need them.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from cgd_jax.curvature.products import Product, safe_norm


class Ritz(NamedTuple):
    """Approximate eigenpairs, largest first, with a flat vector in each row."""

    values: jax.Array
    vectors: jax.Array
    residuals: jax.Array
    tolerances: jax.Array  # the residual at which each pair counts as converged
    hvps: jax.Array


class _Search(NamedTuple):
    basis: jax.Array  # orthonormal rows; those from `size` on are unused
    images: jax.Array  # the operator applied to each
    projection: jax.Array  # basis @ images.T
    size: jax.Array
    values: jax.Array
    weights: jax.Array  # the Ritz vectors in terms of the basis, one a row
    errors: jax.Array  # the residual vectors of the block
    residuals: jax.Array
    radius: jax.Array  # the largest magnitude among the Ritz values so far
    hvps: jax.Array


def tolerances(values: jax.Array, radius: jax.Array, tol: float) -> jax.Array:
    """`tol` relative to each value, or the rounding error of a product where that is larger."""
    return jnp.maximum(tol * jnp.abs(values), 32 * jnp.finfo(values.dtype).eps * radius)


def descending_eigh(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Eigenvalues from the largest down, and eigenvectors as rows. All NaN if an entry is not finite."""
    largest = jnp.max(jnp.abs(matrix))
    finite = jnp.isfinite(matrix).all()
    scale = jnp.where(finite & (largest > 0), largest, 1)
    values, vectors = jnp.linalg.eigh(jnp.where(finite, matrix / scale, 0))
    return jnp.where(finite, scale * values[::-1], jnp.nan), jnp.where(finite, vectors.T[::-1], jnp.nan)


def refine(product: Product, start: jax.Array, k: int, *, tol: float, max_hvps: jax.Array, capacity: int) -> Ritz:
    """Refine the rows of `start` until the top `k` pairs have converged.

    The other rows are guards against an eigenvalue that is about to cross: each is refined until it has
    converged too, or is too low to reach the k-th. The basis restarts when it has `capacity` rows.
    """
    block, n = start.shape
    capacity = min(capacity, n)

    def unsettled(search: _Search) -> jax.Array:
        values = search.values[:block]
        within_reach = (jnp.arange(block) < k) | (values + search.residuals > values[k - 1])
        return within_reach & (search.residuals > tolerances(values, search.radius, tol))

    def unfinished(search: _Search) -> jax.Array:
        return (search.size < block) | (unsettled(search).any() & (search.hvps < max_hvps) & (search.size < n))

    def step(search: _Search) -> _Search:
        worst = jnp.argmax(jnp.where(unsettled(search), search.residuals, -1))
        candidate = jnp.where(search.size < block, start[jnp.minimum(search.size, block - 1)], search.errors[worst])
        search = _extend(search, product, candidate)
        return _rayleigh_ritz(search)

    def cycle(search: _Search) -> _Search:
        search = jax.lax.while_loop(lambda s: unfinished(s) & (s.size < capacity), step, search)
        return _restart(search, max(block, capacity // 2))

    zeros = lambda *shape: jnp.zeros(shape, start.dtype)
    rows, square, count = zeros(capacity, n), zeros(capacity, capacity), jnp.zeros((), jnp.int32)
    search = _Search(rows, rows, square, count, zeros(capacity), square, zeros(block, n), zeros(block), zeros(), count)
    search = jax.lax.while_loop(lambda s: unfinished(s) & ((capacity < n) | (s.hvps == 0)), cycle, search)
    values = search.values[:block]
    return Ritz(values, search.basis[:block], search.residuals, tolerances(values, search.radius, tol), search.hvps)


def _extend(search: _Search, product: Product, candidate: jax.Array) -> _Search:
    """Add to the basis the part of `candidate` that is outside it."""
    used = jnp.arange(len(search.basis)) < search.size

    def outside(vector: jax.Array) -> jax.Array:
        return vector - jnp.where(used, search.basis @ vector, 0) @ search.basis

    vector = outside(candidate / safe_norm(candidate))
    # A start may be zero, NaN or a repeat. Any other direction will do in its place.
    vector = jax.lax.cond(
        jnp.linalg.norm(vector) > 1e-3,
        lambda: vector,
        lambda: outside(jax.random.normal(jax.random.key(search.hvps), vector.shape, vector.dtype)),
    )
    vector = outside(vector)
    vector /= jnp.linalg.norm(vector)
    image = product(vector)
    basis = search.basis.at[search.size].set(vector)
    column = basis @ image
    return search._replace(
        basis=basis,
        images=search.images.at[search.size].set(image),
        projection=search.projection.at[search.size].set(column).at[:, search.size].set(column),
        size=search.size + 1,
        hvps=search.hvps + 1,
    )


def _rayleigh_ritz(search: _Search) -> _Search:
    used = jnp.arange(len(search.basis)) < search.size
    projection = jnp.where(used & used[:, None], search.projection, 0)
    # Shapes are fixed, so the unused rows get an eigenvalue below all the real ones.
    below = -2 * jnp.max(jnp.sum(jnp.abs(projection), axis=1))
    values, weights = descending_eigh(projection + jnp.diag(jnp.where(used, 0, jnp.where(below < 0, below, -1))))
    values, weights = jnp.where(used, values, 0), jnp.where(used & used[:, None], weights, 0)
    block = len(search.errors)
    errors = weights[:block] @ search.images - (values[:block, None] * weights[:block]) @ search.basis
    radius = jnp.maximum(search.radius, jnp.max(jnp.abs(values)))
    return search._replace(values=values, weights=weights, errors=errors, residuals=safe_norm(errors), radius=radius)


def _restart(search: _Search, keep: int) -> _Search:
    """Make the top `keep` Ritz vectors the basis."""
    return search._replace(
        basis=search.basis.at[:keep].set(search.weights[:keep] @ search.basis),
        images=search.images.at[:keep].set(search.weights[:keep] @ search.images),
        projection=jnp.diag(search.values),
        size=jnp.minimum(search.size, keep),
    )
