"""The rightmost eigenvalue of an operator on pytrees that need not be symmetric, by Arnoldi's iteration."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from cgd_jax._core.precision import working_dtype
from cgd_jax._core.trees import dot
from cgd_jax.curvature import stacks
from cgd_jax.run import PyTree
from cgd_jax.stability.response import repeat_while

_SQUARINGS = 24
# A start that is nearly an eigenvector has a small residual, whether or not that is the rightmost one.
_LEAST_PRODUCTS = 3


class ArnoldiPair(NamedTuple):
    """An estimate (μ, v) with ‖v‖ = 1, and its residual ‖Av − μv‖. That of a complex pair stays above |Im μ|."""

    value: jax.Array
    vector: PyTree
    residual: jax.Array


class _Krylov(NamedTuple):
    basis: PyTree  # each leaf has a leading axis, of which `size` rows are filled
    hessenberg: jax.Array
    next_vector: PyTree
    size: jax.Array
    ritz: ArnoldiPair  # with the vector's coordinates in the basis
    unfinished: jax.Array


def rightmost_pair(matvec: Callable[[PyTree], PyTree], start: PyTree, most_products: int, tol: float) -> ArnoldiPair:
    """Iterate until the residual is under `tol` times the value, or the products are spent. It keeps a vector each."""

    def extend(krylov: _Krylov) -> _Krylov:
        return _add_direction(krylov, matvec(krylov.next_vector), tol)

    last = repeat_while(lambda krylov: krylov.unfinished, extend, _empty(start, most_products))
    return last.ritz._replace(vector=_combine(last.ritz.vector, last.basis))


_combine = jax.jit(stacks.combine)


@jax.jit(static_argnums=1)
def _empty(start: PyTree, rows: int) -> _Krylov:
    length, dtype = jnp.sqrt(dot(start, start)), working_dtype(start)
    return _Krylov(
        basis=stacks.zeros(start, rows),
        hessenberg=jnp.zeros((rows + 1, rows), dtype),
        next_vector=optax.tree.scale(1 / length, start),
        size=jnp.int32(0),
        ritz=ArnoldiPair(jnp.zeros((), dtype), jnp.zeros(rows, dtype), jnp.zeros((), dtype)),
        unfinished=length > 0,
    )


@jax.jit(donate_argnames="krylov")
def _add_direction(krylov: _Krylov, product: PyTree, tol: float) -> _Krylov:
    basis, size = stacks.put(krylov.basis, krylov.size, krylov.next_vector), krylov.size + 1

    def orthogonalize(j: jax.Array, carry: tuple[PyTree, jax.Array]) -> tuple[PyTree, jax.Array]:
        (remainder, column), row = carry, stacks.take(basis, j)
        overlap = dot(row, remainder)
        return optax.tree.add_scale(remainder, -overlap, row), column.at[j].set(overlap)

    remainder, column = jax.lax.fori_loop(0, size, orthogonalize, (product, krylov.hessenberg[:, krylov.size]))
    length = jnp.sqrt(dot(remainder, remainder))
    hessenberg = krylov.hessenberg.at[:, krylov.size].set(column.at[size].set(length))
    ritz = _small_pair(hessenberg, size)
    rough = (size < _LEAST_PRODUCTS) | (ritz.residual > tol * jnp.abs(ritz.value))
    can_grow = (size < len(ritz.vector)) & (length > 100 * jnp.finfo(length.dtype).eps * jnp.abs(hessenberg).max())
    return _Krylov(basis, hessenberg, optax.tree.scale(1 / length, remainder), size, ritz, rough & can_grow)


def _small_pair(hessenberg: jax.Array, size: jax.Array) -> ArnoldiPair:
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
    return ArnoldiPair(value, weights, jnp.linalg.norm(image - value * jnp.append(weights, 0)))
