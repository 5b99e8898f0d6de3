"""The semidefinite complementarity problem: X ⪰ 0 with a slack a + B[X] ⪰ 0 that is orthogonal to it.

A symmetric matrix is packed into a vector, column by column, so that its leading blocks come first. Entries off
the diagonal are multiplied by √2, which keeps inner products.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

_TOLERANCE = 1e-3
_NEGLIGIBLE = 1e-5  # a violation of the slack
_MOST_ITERATIONS = 300
_RELAXATION = 1.6


def triangle_indices(size: int) -> tuple[np.ndarray, np.ndarray]:
    """The two indices of each packed entry, the larger first."""
    return np.tril_indices(size)


def to_triangle(matrix: jax.Array) -> jax.Array:
    """A symmetric matrix as a vector."""
    i, j = triangle_indices(len(matrix))
    return matrix[i, j] * np.where(i == j, 1, 2**0.5).astype(matrix.dtype)


def from_triangle(packed: jax.Array) -> jax.Array:
    """The inverse of `to_triangle`."""
    i, j = np.indices((math.isqrt(2 * len(packed)),) * 2)
    high, low = np.maximum(i, j), np.minimum(i, j)
    return packed[high * (high + 1) // 2 + low] * np.where(i == j, 1, 0.5**0.5).astype(packed.dtype)


class Complementarity(NamedTuple):
    """The problem for one B ⪰ 0, ready to be solved for many offsets a.

    The solver is Douglas–Rachford splitting, on the minimum of ⟨a, X⟩ + ⟨X, B[X]⟩/2 over X ⪰ 0. Projected gradients
    would take as many iterations as B's condition number, and this about its square root.
    """

    gram: jax.Array  # B
    scale: jax.Array  # of X = DYD, which keeps the cone and gives every direction the same weight in B
    penalty: jax.Array
    resolvent: jax.Array

    @classmethod
    def of(cls, gram: jax.Array) -> "Complementarity":
        i, j = triangle_indices(math.isqrt(2 * len(gram)))
        own = jnp.diag(gram)[i == j]
        factors = jnp.where(own > 0, own, 1) ** -0.25
        scale = factors[i] * factors[j]
        values, vectors = jnp.linalg.eigh(scale[:, None] * gram * scale)
        top = jnp.maximum(values[-1], 1)
        penalty = jnp.sqrt(top * jnp.min(jnp.where(values > 1e-5 * top, values, top)))
        return cls(gram, scale, penalty, (vectors / (values + penalty)) @ vectors.T)

    def solve(self, offset: jax.Array, guess: jax.Array) -> jax.Array:
        """The packed X, or NaN if no X ⪰ 0 makes the slack so too."""

        def iterate(carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            point, _, _, count = carry
            inside = _nearest_semidefinite(point)
            gap = self.resolvent @ (self.penalty * (2 * inside - point) - self.scale * offset) - inside
            return point + _RELAXATION * gap, inside, jnp.abs(gap).max(), count + 1

        def unfinished(carry: tuple[jax.Array, ...]) -> jax.Array:
            _, inside, error, count = carry
            return (error > _TOLERANCE * jnp.abs(inside).max()) & (count < _MOST_ITERATIONS) & (violation > 0)

        violation = _violation(offset)
        point = guess / self.scale - self.scale * (offset + self.gram @ guess) / self.penalty
        first = point, jnp.zeros_like(guess), jnp.full_like(violation, jnp.inf), jnp.int32(0)
        solution = self.scale * jax.lax.while_loop(unfinished, iterate, first)[1]
        return jnp.where(_violation(offset + self.gram @ solution) <= violation / 2 + _NEGLIGIBLE, solution, jnp.nan)


def _violation(slack: jax.Array) -> jax.Array:
    return jnp.maximum(-jnp.linalg.eigvalsh(from_triangle(slack))[0], 0)


def _nearest_semidefinite(packed: jax.Array) -> jax.Array:
    values, vectors = jnp.linalg.eigh(from_triangle(packed))
    return to_triangle((vectors * jnp.maximum(values, 0)) @ vectors.T)
