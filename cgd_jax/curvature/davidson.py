"""Davidson's iteration: the largest eigenpairs of a symmetric operator, refined from a block of guesses.

Each product adds one Ritz pair's residual to a basis. From one vector that is Lanczos. Unlike Lanczos it
can start from several, and spend its products on those that need them.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cgd_jax.curvature.products import Product, safe_norm


class Ritz(NamedTuple):
    """Approximate eigenpairs, largest first, with a flat vector in each row."""

    values: jax.Array
    vectors: jax.Array
    residuals: jax.Array
    tolerances: jax.Array  # the error allowed in each value
    converged: jax.Array  # whether the wanted pairs have met the goal
    hvps: jax.Array


class Goal(NamedTuple):
    """When to stop refining."""

    tol: Any  # the error allowed in an eigenvalue, relative to it
    max_hvps: Any
    # The error is at most the residual r, and about r²/gap with the gap measured to the last guard. A pair
    # may stop on the second estimate once r is within this multiple of `tol`.
    slack: Any = 1


class _Basis(NamedTuple):
    vectors: jax.Array  # orthonormal rows; those from `size` on are unused
    images: jax.Array  # the operator applied to each
    projection: jax.Array  # vectors @ images.T
    size: jax.Array


class _Estimate(NamedTuple):
    values: jax.Array
    weights: jax.Array  # the Ritz vectors in terms of the basis, one a row
    residuals: jax.Array
    radius: jax.Array  # the largest magnitude among the Ritz values so far
    candidate: jax.Array  # the direction to add next
    settled: jax.Array
    unfinished: jax.Array


_Search = tuple[_Basis, _Estimate, jax.Array]


def tolerances(values: jax.Array, radius: jax.Array, tol: jax.Array) -> jax.Array:
    """`tol` relative to each value, or the rounding error of a product where that is larger."""
    return jnp.maximum(tol * jnp.abs(values), 32 * jnp.finfo(values.dtype).eps * radius)


def descending_eigh(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Eigenvalues from the largest down, and eigenvectors as rows. All NaN if an entry is not finite."""
    largest = jnp.max(jnp.abs(matrix))
    finite = jnp.isfinite(matrix).all()
    scale = jnp.where(finite & (largest > 0), largest, 1)
    values, vectors = jnp.linalg.eigh(jnp.where(finite, matrix / scale, 0))
    return jnp.where(finite, scale * values[::-1], jnp.nan), jnp.where(finite, vectors.T[::-1], jnp.nan)


def scattered(seed: jax.Array, like: jax.Array) -> jax.Array:
    """A pseudo-random vector with entries in [−1, 1], from MurmurHash3's mixing of each index.

    `jax.random` would add a fifth to the solver's compile time, and these only need to favour no direction.
    """
    bits = jnp.arange(like.size, dtype=jnp.uint32) + (seed.astype(jnp.uint32) + 1) * np.uint32(0x9E3779B9)
    for shift, factor in [(16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)]:
        bits = (bits ^ (bits >> shift)) * np.uint32(factor)
    return bits.astype(like.dtype) / 2.0**31 - 1


def refine(product: Product, start: jax.Array, k: int, goal: Goal, capacity: int) -> Ritz:
    """Refine the rows of `start` until the top `k` pairs have converged.

    The other rows are guards against an eigenvalue that is about to cross: each is refined until its
    residual cannot lift it past the k-th. The basis restarts when it has `capacity` rows.
    """
    block, n = start.shape
    capacity = min(capacity, n)

    def assess(basis: _Basis, last: _Estimate, hvps: jax.Array) -> _Estimate:
        values, weights = _rayleigh_ritz(basis)
        top, radius = values[:block], jnp.maximum(last.radius, jnp.max(jnp.abs(values)))
        errors = weights[:block] @ basis.images - (top[:, None] * weights[:block]) @ basis.vectors
        residuals = safe_norm(errors)
        unsettled = _unsettled(top, residuals, tolerances(top, radius, goal.tol), k, goal.slack)
        candidate = errors[jnp.argmax(jnp.where(unsettled, residuals, -1))]
        settled = ~unsettled.any() & jnp.isfinite(residuals).all()
        unfinished = unsettled.any() & (hvps < goal.max_hvps) & (basis.size < n)
        return _Estimate(values, weights, residuals, radius, candidate, settled, unfinished)

    def step(search: _Search) -> _Search:
        basis, last, hvps = search
        basis = _extend(basis, product, _new_direction(basis, last.candidate, seed=hvps))
        estimate = jax.lax.cond(
            basis.size < block,
            lambda: last._replace(candidate=start[basis.size]),
            lambda: assess(basis, last, hvps + 1),
        )
        return basis, estimate, hvps + 1

    def cycle(search: _Search) -> _Search:
        basis, estimate, hvps = search
        # A loop of at most one turn updates the basis in place, where a `cond` may copy it.
        restart = functools.partial(_restart, estimate=estimate, keep=capacity // 2)
        search = jax.lax.while_loop(lambda basis: basis.size == capacity, restart, basis), estimate, hvps
        return jax.lax.while_loop(lambda s: s[1].unfinished & (s[0].size < capacity), step, search)

    zeros = functools.partial(jnp.zeros, dtype=start.dtype)
    rows, square, none = zeros((capacity, n)), zeros((capacity, capacity)), jnp.int32(0)
    first = _Estimate(zeros(capacity), square, zeros(block), zeros(()), start[0], jnp.array(False), jnp.array(True))
    search = _Basis(rows, rows, square, none), first, none
    basis, estimate, hvps = jax.lax.while_loop(lambda search: search[1].unfinished, cycle, search)
    values = estimate.values[:block]
    allowed = tolerances(values, estimate.radius, goal.tol)
    vectors = estimate.weights[:block] @ basis.vectors
    return Ritz(values, vectors, estimate.residuals, allowed, estimate.settled, hvps)


def _unsettled(values: jax.Array, residuals: jax.Array, allowed: jax.Array, k: int, slack: Any) -> jax.Array:
    """Which of the top `k` pairs are not yet accurate, and which guards might still overtake them."""
    by_gap = jnp.sqrt(allowed) * jnp.sqrt(values - values[-1])
    inaccurate = residuals > jnp.clip(by_gap, allowed, slack * allowed)
    # A small residual is made of nearby eigenvalues, so it says less about how far the guard could rise.
    reach = values + residuals + jnp.minimum(residuals, slack * allowed)
    return jnp.where(np.arange(len(values)) < k, inaccurate, reach > values[k - 1] + allowed[k - 1])


def _new_direction(basis: _Basis, candidate: jax.Array, seed: jax.Array) -> jax.Array:
    """The unit vector along the part of `candidate` that is outside the basis."""
    used = np.arange(len(basis.vectors)) < basis.size

    def project(carry: tuple[jax.Array, jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array, jax.Array]:
        vector, length, passes = carry
        # A start may be zero, NaN or a repeat. Any other direction will do in its place.
        vector = jax.lax.cond(
            (length > 0) & (length < jnp.inf),
            lambda: vector / length,
            lambda: scattered(seed + (passes << 20), vector) / vector.size**0.5,
        )
        vector -= jnp.where(used, basis.vectors @ vector, 0) @ basis.vectors
        length = jnp.linalg.norm(vector)
        return vector, jnp.where(length > 1e-3, length, 0), passes + 1

    def cancelled(carry: tuple[jax.Array, jax.Array, jax.Array]) -> jax.Array:
        """Only a pass that removed much leaves rounding errors that need another."""
        _, length, passes = carry
        return (passes == 0) | ((length < 0.7) & (passes < 8))

    vector, length, _ = jax.lax.while_loop(cancelled, project, (candidate, safe_norm(candidate), jnp.int32(0)))
    return vector / length


def _extend(basis: _Basis, product: Product, vector: jax.Array) -> _Basis:
    image = product(vector)
    vectors = basis.vectors.at[basis.size].set(vector)
    column = vectors @ image
    new = np.arange(len(vectors)) == basis.size
    projection = jnp.where(new, column[:, None], jnp.where(new[:, None], column, basis.projection))
    return _Basis(vectors, basis.images.at[basis.size].set(image), projection, basis.size + 1)


def _rayleigh_ritz(basis: _Basis) -> tuple[jax.Array, jax.Array]:
    used = np.arange(len(basis.vectors)) < basis.size
    projection = jnp.where(used & used[:, None], basis.projection, 0)
    # Shapes are fixed, so the unused rows get an eigenvalue below all the real ones.
    below = -2 * jnp.max(jnp.sum(jnp.abs(projection), axis=1))
    values, weights = descending_eigh(projection + jnp.diag(jnp.where(used, 0, jnp.where(below < 0, below, -1))))
    return jnp.where(used, values, 0), jnp.where(used & used[:, None], weights, 0)


def _restart(basis: _Basis, estimate: _Estimate, keep: int) -> _Basis:
    """Make the top `keep` Ritz vectors the basis."""
    vectors, images = (estimate.weights[:keep] @ rows for rows in (basis.vectors, basis.images))
    # Rounding changes a converged vector's length in the same way at every restart, and that would add up.
    lengths = jnp.linalg.norm(vectors, axis=1, keepdims=True)
    values = estimate.values.at[:keep].divide(lengths[:, 0] ** 2)
    vectors, images = basis.vectors.at[:keep].set(vectors / lengths), basis.images.at[:keep].set(images / lengths)
    return _Basis(vectors, images, jnp.diag(values), jnp.int32(keep))
