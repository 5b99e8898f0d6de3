"""The rightmost eigenvalue of an operator on pytrees that need not be symmetric, by Arnoldi's iteration."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from cgd_jax.curvature import stacks
from cgd_jax.precision import working_dtype
from cgd_jax.run import PyTree
from cgd_jax.trees import dot

_SQUARINGS = 24
# A start that is nearly an eigenvector has a small residual, whether or not that is the rightmost one.
_LEAST_PRODUCTS = 3


class Ritz(NamedTuple):
    """An estimate (μ, v) with ‖v‖ = 1, and its residual ‖Av − μv‖. That of a complex pair stays above |Im μ|."""

    value: jax.Array
    vector: PyTree
    residual: jax.Array
    products: jax.Array


class _Krylov(NamedTuple):
    basis: PyTree  # each leaf has a leading axis, of which `size` rows are filled
    hessenberg: jax.Array
    remainder: PyTree  # the next basis vector, times `length`
    length: jax.Array
    size: jax.Array
    value: jax.Array
    weights: jax.Array
    residual: jax.Array


def rightmost_pair(matvec: Callable[[PyTree], PyTree], start: PyTree, most_products: int, tol: float) -> Ritz:
    """Iterate until the residual is under `tol` times the value, or the products are spent. It keeps a vector each."""
    dtype = working_dtype(start)
    zero, rounding = jnp.zeros((), dtype), 100 * jnp.finfo(dtype).eps
    basis = stacks.zeros(start, most_products)
    hessenberg, weights = jnp.zeros((most_products + 1, most_products), dtype), jnp.zeros(most_products, dtype)
    first = _Krylov(basis, hessenberg, start, jnp.sqrt(dot(start, start)), jnp.int32(0), zero, weights, zero)

    def unfinished(krylov: _Krylov) -> jax.Array:
        rough = (krylov.size < _LEAST_PRODUCTS) | (krylov.residual > tol * jnp.abs(krylov.value))
        return rough & (krylov.size < most_products) & (krylov.length > rounding * jnp.abs(krylov.hessenberg).max())

    last = jax.lax.while_loop(unfinished, lambda krylov: _extend(matvec, krylov), first)
    vector = jax.lax.fori_loop(
        0,
        last.size,
        lambda j, total: optax.tree.add_scale(total, last.weights[j], stacks.take(last.basis, j)),
        optax.tree.zeros_like(start),
    )
    return Ritz(last.value, vector, last.residual, last.size)


def _extend(matvec: Callable[[PyTree], PyTree], krylov: _Krylov) -> _Krylov:
    vector, size = optax.tree.scale(1 / krylov.length, krylov.remainder), krylov.size + 1
    basis = stacks.put(krylov.basis, krylov.size, vector)

    def orthogonalize(j: jax.Array, carry: tuple[PyTree, jax.Array]) -> tuple[PyTree, jax.Array]:
        (remainder, column), row = carry, stacks.take(basis, j)
        overlap = dot(row, remainder)
        return optax.tree.add_scale(remainder, -overlap, row), column.at[j].set(overlap)

    remainder, column = jax.lax.fori_loop(0, size, orthogonalize, (matvec(vector), krylov.hessenberg[:, krylov.size]))
    length = jnp.sqrt(dot(remainder, remainder))
    hessenberg = krylov.hessenberg.at[:, krylov.size].set(column.at[size].set(length))
    return _Krylov(basis, hessenberg, remainder, length, size, *_small_pair(hessenberg, size))


def _small_pair(hessenberg: jax.Array, size: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The rightmost pair of the filled square, and its residual. By squaring, since a TPU has no `eig`."""
    filled = (jnp.arange(hessenberg.shape[1]) < size).astype(hessenberg.dtype)
    square = filled[:, None] * hessenberg[:-1]

    def squared(_: jax.Array, power: jax.Array) -> jax.Array:
        power = power / jnp.abs(power).max()
        return power @ power

    shift = jnp.linalg.norm(square)
    power = jax.lax.fori_loop(0, _SQUARINGS, squared, square + jnp.diag(filled) * jnp.where(shift > 0, 2 * shift, 1))
    weights = power[:, jnp.argmax(jnp.linalg.norm(power, axis=0))]
    weights = weights / jnp.linalg.norm(weights)
    image = hessenberg @ weights
    value = weights @ image[:-1]
    return value, weights, jnp.linalg.norm(image - value * jnp.append(weights, 0))
