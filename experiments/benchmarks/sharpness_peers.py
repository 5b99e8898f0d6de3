"""Ways to follow the sharpness along a run: ours, and each peer with a ladder of settings.

Every peer gets what helps ours: products that share one forward and backward pass, our faster
flattening, and a warm start from two steps before, where the oscillating parameters last were.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.sparse.linalg import lobpcg_standard
from jax.flatten_util import ravel_pytree
from matfree import decomp
from scipy.sparse.linalg import LinearOperator, eigsh

import cgd_jax
from cgd_jax.curvature.products import count_params, flatten
from cgd_jax.run import PyTree

Loss = Callable[[PyTree], jax.Array]


class Tracker(NamedTuple):
    """`start(x, vectors)` makes a state, given the top eigenvectors. `read(state, x)` gives (state, λ, products)."""

    start: Callable[[PyTree, jax.Array], Any]
    read: Callable[[Any, PyTree], tuple[Any, Any, Any]]


def ours(loss: Loss) -> Tracker:
    monitor = cgd_jax.track_sharpness()

    @jax.jit
    def read(state: Any, x: PyTree) -> tuple[Any, jax.Array, jax.Array]:
        _, state = monitor.update(x, state, x, value_fn=loss)
        return state, state.sharpness, state.hvps

    return Tracker(lambda x, vectors: monitor.init(x), read)


def scipy_eigsh(loss: Loss, k: int, ncv: int, tol: float) -> Tracker:
    def read(guess: np.ndarray, x: PyTree) -> tuple[np.ndarray, float, int]:
        linear, products = _linearize(loss, x), 0

        def product(vector: np.ndarray) -> np.ndarray:
            nonlocal products
            products += 1
            return np.asarray(_apply(linear, x, vector))

        operator = LinearOperator((guess.size, guess.size), product, dtype=guess.dtype)
        values, vectors = eigsh(operator, k, which="LA", v0=guess, ncv=ncv, tol=tol)
        return vectors.sum(axis=1), values.max(), products

    return _alternating(lambda vectors: np.asarray(vectors[:k].sum(axis=0)), read)


def jax_lobpcg(loss: Loss, k: int, tol: float) -> Tracker:
    @jax.jit
    def read(guess: jax.Array, x: PyTree) -> tuple[jax.Array, jax.Array, jax.Array]:
        products = jax.vmap(functools.partial(_apply, _linearize(loss, x), x), in_axes=1, out_axes=1)
        # It multiplies its tolerance by 10n, and by twice the eigenvalue.
        values, vectors, iterations = lobpcg_standard(products, guess, m=100, tol=tol / (20 * count_params(x)))
        return vectors, values.max(), k + 4 * k * iterations

    return _alternating(lambda vectors: vectors[:k].T, read)


def matfree_lanczos(loss: Loss, k: int, depth: int) -> Tracker:
    tridiagonalize = decomp.tridiag_sym(depth, reortho="none")  # the cheaper of its two modes

    @jax.jit
    def read(guess: jax.Array, x: PyTree) -> tuple[jax.Array, jax.Array, int]:
        linear = _linearize(loss, x)
        basis, tridiagonal, *_ = tridiagonalize(lambda vector: _apply(linear, x, vector), guess)
        values, weights = jnp.linalg.eigh(tridiagonal)
        return weights[:, -k:].sum(axis=1) @ basis, values[-1], depth

    return _alternating(lambda vectors: vectors[:k].sum(axis=0), read)


_TOLERANCES = (1e-2, 5e-3, 2e-3, 1e-3, 3e-4, 1e-4)
_DEPTHS = (4, 6, 8, 10, 12, 14, 17, 20, 24, 28, 34, 40)

# For each peer: how to make it, and ladders of settings from the cheapest up. `k` is the number of top
# eigenvectors that its warm start carries.
PEERS = {
    "SciPy eigsh": (
        scipy_eigsh,
        [[{"k": k, "ncv": ncv, "tol": tol} for tol in _TOLERANCES] for k, ncv in [(1, 6), (2, 8)]],
    ),
    "JAX LOBPCG": (jax_lobpcg, [[{"k": k, "tol": tol} for tol in _TOLERANCES] for k in (1, 2)]),
    "matfree Lanczos": (matfree_lanczos, [[{"k": k, "depth": depth} for depth in _DEPTHS] for k in (3, 1)]),
}


def _alternating(first_guess: Callable[[jax.Array], Any], read: Callable[..., tuple[Any, Any, Any]]) -> Tracker:
    def read_older(guesses: tuple[Any, Any], x: PyTree) -> tuple[Any, Any, Any]:
        guess, value, products = read(guesses[0], x)
        return (guesses[1], guess), value, products

    return Tracker(lambda x, vectors: (first_guess(vectors),) * 2, read_older)


@functools.partial(jax.jit, static_argnums=0)
def _linearize(loss: Loss, x: PyTree) -> Callable[[PyTree], PyTree]:
    return jax.linearize(jax.grad(loss), x)[1]


@jax.jit
def _apply(linear: Callable[[PyTree], PyTree], x: PyTree, vector: jax.Array) -> jax.Array:
    return flatten(linear(ravel_pytree(x)[1](vector)))
