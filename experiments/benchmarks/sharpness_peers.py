"""Ways to follow the sharpness along a run: ours, and each peer with a ladder of settings.

Every peer gets products that share one forward and backward pass, a fast flattening, and its choice of start:
random, or warm from the step at which the parameters were last nearby.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental.sparse.linalg import lobpcg_standard
from jax.flatten_util import ravel_pytree
from matfree import decomp
from scipy.sparse.linalg import LinearOperator, eigsh

import cgd_jax
from cgd_jax.run import PyTree

Loss = Callable[[PyTree], jax.Array]


class Tracker(NamedTuple):
    """`start(x, vectors, lag)` makes a state from the top eigenvectors. `read(state, x)` gives (state, λ, products)."""

    start: Callable[[PyTree, jax.Array, int], Any]
    read: Callable[[Any, PyTree], tuple[Any, Any, Any]]


def ours(loss: Loss) -> Tracker:
    monitor = cgd_jax.track_sharpness()

    @jax.jit
    def read(state: Any, x: PyTree) -> tuple[Any, jax.Array, jax.Array]:
        _, state = monitor.update(x, state, x, value_fn=loss)
        return state, state.sharpness, state.hvps

    return Tracker(lambda x, vectors, lag: monitor.init(x), read)


def scipy_eigsh(loss: Loss, k: int, ncv: int, tol: float) -> Tracker:
    def read(guess: np.ndarray, x: PyTree) -> tuple[np.ndarray, float, int]:
        linear, products = _linearize(loss, x), 0

        def product(vector: np.ndarray) -> np.ndarray:
            nonlocal products
            products += 1
            return np.asarray(_apply(linear, x, vector))

        operator = LinearOperator((guess.size, guess.size), product, dtype=guess.dtype)
        values, vectors = eigsh(operator, max(k, 1), which="LA", v0=guess, ncv=ncv, tol=tol)
        return vectors.sum(axis=1), values.max(), products

    return _warm(lambda vectors: np.asarray(vectors[:k].sum(axis=0)), read, cold=k == 0)


def jax_lobpcg(loss: Loss, k: int, tol: float) -> Tracker:
    @jax.jit
    def read(guess: jax.Array, x: PyTree) -> tuple[jax.Array, jax.Array, jax.Array]:
        products = jax.vmap(functools.partial(_apply, _linearize(loss, x), x), in_axes=1, out_axes=1)
        # It multiplies its tolerance by 10n, and by twice the eigenvalue.
        values, vectors, iterations = lobpcg_standard(products, guess, m=100, tol=tol / (20 * optax.tree.size(x)))
        return vectors, values.max(), k + 4 * k * iterations

    return _warm(lambda vectors: vectors[:k].T, read)


def matfree_lanczos(loss: Loss, k: int, depth: int) -> Tracker:
    tridiagonalize = decomp.tridiag_sym(depth, reortho="none")  # the cheaper of its two modes

    @jax.jit
    def read(guess: jax.Array, x: PyTree) -> tuple[jax.Array, jax.Array, int]:
        linear = _linearize(loss, x)
        basis, tridiagonal, *_ = tridiagonalize(lambda vector: _apply(linear, x, vector), guess)
        values, weights = jnp.linalg.eigh(tridiagonal)
        return weights[:, -k:].sum(axis=1) @ basis if k else guess, values[-1], depth

    return _warm(lambda vectors: vectors[:k].sum(axis=0), read, cold=k == 0)


_TOLERANCES = (1e-2, 5e-3, 2e-3, 1e-3, 3e-4, 1e-4, 1e-5)
_DEPTHS = (2, 4, 6, 8, 10, 12, 14, 17, 20, 24, 28, 34, 40, 48, 56)

# For each peer: how to make it, and ladders of settings from the cheapest up. `k` is the number of top
# eigenvectors that its warm start carries, and 0 for a random start.
PEERS = {
    "SciPy eigsh": (
        scipy_eigsh,
        [[{"k": k, "ncv": ncv, "tol": tol} for tol in _TOLERANCES] for k, ncv in [(1, 6), (2, 8), (0, 12)]],
    ),
    "JAX LOBPCG": (jax_lobpcg, [[{"k": k, "tol": tol} for tol in _TOLERANCES] for k in (1, 2)]),
    "matfree Lanczos": (matfree_lanczos, [[{"k": k, "depth": depth} for depth in _DEPTHS] for k in (1, 3, 0)]),
}


def flatten(tree: PyTree) -> jax.Array:
    """The vector of `ravel_pytree`. On CPU, XLA's fused `concatenate` made a large product three times slower."""
    flat, first = jnp.zeros(optax.tree.size(tree), jnp.float32), 0
    for leaf in jax.tree.leaves(tree):
        flat, first = jax.lax.dynamic_update_slice(flat, leaf.ravel(), (first,)), first + leaf.size
    return flat


def _warm(first_guess: Callable[[jax.Array], Any], read: Callable[..., tuple], cold: bool = False) -> Tracker:
    def start(x: PyTree, vectors: jax.Array, lag: int) -> tuple[Any, ...]:
        return (
            np.random.default_rng(0).standard_normal(vectors.shape[1], np.float32) if cold else first_guess(vectors),
        ) * lag

    def read_oldest(guesses: tuple[Any, ...], x: PyTree) -> tuple[Any, Any, Any]:
        guess, value, products = read(guesses[0], x)
        return guesses if cold else (*guesses[1:], guess), value, products

    return Tracker(start, read_oldest)


@functools.partial(jax.jit, static_argnums=0)
def _linearize(loss: Loss, x: PyTree) -> Callable[[PyTree], PyTree]:
    return jax.linearize(jax.grad(loss), x)[1]


@jax.jit
def _apply(linear: Callable[[PyTree], PyTree], x: PyTree, vector: jax.Array) -> jax.Array:
    return flatten(linear(ravel_pytree(x)[1](vector)))
