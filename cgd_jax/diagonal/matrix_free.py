"""Sharpness from products with the Hessian's closed form.

    H = 2vvᵀ ⊙ [[A, A], [A, A]] + diag(g, −g),   v = (w₊, −w₋),   A = XᵀX/n,   g = Xᵀr/n.

`cgd_jax.eigenpairs` solves a small dense problem at every iteration, which costs more than a step of this
network. Conjugate gradients on the Rayleigh quotient need none, and can use the Hessian's known diagonal.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cgd_jax.diagonal.inputs import checked_data
from cgd_jax.diagonal.model import DeepWeights, Weights, product, residual

MAX_PRODUCTS = 2000
MOST_DENSE_FEATURES = 16  # up to here, LAPACK on the whole Hessian is quicker than a call to the device


class Hessian(NamedTuple):
    """Vectors have the shape (2, d): a row for w₊ and a row for w₋."""

    times: Callable[[jax.Array], jax.Array]
    diagonal: jax.Array


class _Iterate(NamedTuple):
    """A unit vector v, Hv and the Rayleigh quotient, with the quotient's last gradient and search direction."""

    vector: jax.Array
    hv: jax.Array
    value: jax.Array
    gradient: jax.Array
    overlap: jax.Array  # of the last gradient with its preconditioned self, or infinity to forget the direction
    direction: jax.Array
    products: jax.Array


def sharpness(X: Any, y: Any, params: Weights) -> jax.Array:
    """The largest eigenvalue of the Hessian under the quadratic loss, without forming the Hessian.

    It is NaN where the weights are not finite. It can be traced, so it serves as an observer in `trajectory`
    and `sweep`.

    Example:
        >>> from cgd_jax import diagonal
        >>> run = diagonal.make_run([1.0, 0.5], 1.0, eta=1.1, alpha=0.01)
        >>> print(f"{diagonal.sharpness([1.0, 0.5], 1.0, run.params):.4f}")
        1.0002
    """
    X, y = checked_data(X, y)
    if isinstance(params, DeepWeights):
        raise ValueError(f"This is the sharpness at depth 2, not {params.depth}. Use cgd_jax.sharpness.")
    shapes = [np.shape(w) for w in params]
    if shapes != [X.shape[1:]] * 2:
        raise ValueError(f"params must be two vectors of {X.shape[1]} weights, got the shapes {shapes}.")
    return _sharpness(X, y, Weights(*map(jnp.asarray, params)))


@jax.jit
def _sharpness(X: jax.Array, y: jax.Array, weights: Weights) -> jax.Array:
    dtype = jnp.result_type(*weights, jnp.float32)
    X, y, weights = jax.tree.map(lambda array: array.astype(dtype), (X, y, weights))
    r = residual(X, y, weights)
    # The search squares the Hessian's entries, so it is given them at a size near one.
    largest = jnp.max(jnp.abs(X))
    size = (largest * jnp.max(jnp.abs(jnp.stack(weights)))) ** 2 + largest * jnp.max(jnp.abs(r))
    hessian = structured_hessian(X, jnp.mean(X * X, axis=0), r, weights, 1 / size)
    return jnp.where(size == 0, 0, size * top_eigenpair(hessian, cold_start(X))[0])


def sharpness_of_each(X: np.ndarray, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """`sharpness` of many runs' weights, of shape (runs, 2, d). `X` and `y` have a row for each run, or just one."""
    if X.shape[-1] > MOST_DENSE_FEATURES:
        X, y = np.broadcast_to(X, (len(weights), *X.shape[1:])), np.broadcast_to(y, (len(weights), y.shape[1]))
        return np.array([_sharpness(*run[:2], Weights(*run[2])) for run in zip(X, y, weights, strict=True)])
    plus, minus = np.moveaxis(weights, 1, 0)
    A = X.mT @ X / X.shape[1]
    g = (A @ (plus**2 - minus**2)[..., None] - X.mT @ y[..., None] / X.shape[1])[..., 0]
    v = np.hstack([plus, -minus])
    hessians = 2 * v[:, None] * v[..., None] * np.tile(A, (2, 2)) + np.hstack([g, -g])[..., None] * np.eye(v.shape[1])
    return np.linalg.eigvalsh(hessians)[:, -1]


def structured_hessian(
    X: jax.Array, mean_squares: jax.Array, r: jax.Array, weights: Weights, eta: jax.Array
) -> Hessian:
    """η times the Hessian, given A's diagonal and the residuals. A product costs as much as a gradient."""
    rate = eta / len(X)
    g = rate * product(r, X)
    poles, v = jnp.stack([g, -g]), jnp.stack([weights.plus, -weights.minus])

    def times(vector: jax.Array) -> jax.Array:
        change = v[0] * vector[0] + v[1] * vector[1]
        return poles * vector + v * product(2 * rate * product(X, change), X)

    return Hessian(times, poles + 2 * eta * mean_squares * v * v)


def cold_start(X: jax.Array) -> jax.Array:
    """A fixed unit vector with no pattern, so that no eigenvector is orthogonal to it by design."""
    vector = np.random.default_rng(0).normal(size=(2, X.shape[1]))
    return jnp.asarray(vector / np.linalg.norm(vector), X.dtype)


def features_are_coupled(X: np.ndarray) -> bool:
    """Whether each feature correlates with most others, so that the top eigenvector moves continuously.

    If the features fall into orthogonal groups, the groups' eigenvalues cross without meeting. The last
    step's eigenvector then stays an eigenvector, but not the top one, and is no safe place to start.
    """
    norms = np.linalg.norm(X, axis=0)
    columns = X[:, norms > 0] / norms[norms > 0]
    sample = np.random.default_rng(0).permutation(columns.shape[1])[:64]
    return bool(((np.abs(columns.T @ columns[:, sample]) > 1e-3).sum(axis=1) > 0.6 * len(sample)).all())


def top_eigenpair(
    hessian: Hessian, start: jax.Array, slack: Callable[[jax.Array], jax.Array | float] = lambda value: 0.0
) -> tuple[jax.Array, jax.Array]:
    """The top eigenvalue, or NaN if it was not found, and its vector.

    The search ends at a relative residual of √eps. A caller who needs less at some values allows a larger
    residual there with `slack`.
    """
    tolerance = jnp.finfo(start.dtype).eps ** 0.5
    # The largest diagonal entry is a lower bound. While the weights are small the eigenvectors are
    # coordinates, and it is the only sign that another eigenvalue has become the largest.
    bound = jnp.max(hessian.diagonal)

    def below_diagonal(state: _Iterate) -> jax.Array:
        return (state.products == 1) & (state.value < bound * (1 - tolerance))

    def is_unfinished(state: _Iterate) -> jax.Array:
        allowed = jnp.maximum(tolerance * state.value, slack(state.value))
        gradient = state.hv - state.value * state.vector
        return below_diagonal(state) | (jnp.sum(gradient * gradient) > allowed**2)

    def iterate(state: _Iterate) -> _Iterate:
        return _line_search(hessian, _conjugate(hessian, state, bound, below_diagonal(state)))

    vector = start / jnp.linalg.norm(start)
    hv = hessian.times(vector)
    state = _Iterate(vector, hv, jnp.sum(vector * hv), vector, jnp.full_like(bound, jnp.inf), vector, jnp.int32(1))
    state = jax.lax.while_loop(lambda state: is_unfinished(state) & (state.products < MAX_PRODUCTS), iterate, state)
    return jnp.where(state.products < MAX_PRODUCTS, state.value, jnp.nan), state.vector


def _conjugate(hessian: Hessian, state: _Iterate, bound: jax.Array, below_diagonal: jax.Array) -> _Iterate:
    """The next direction by Polak and Ribière's rule, with the diagonal as preconditioner."""
    gradient = state.hv - state.value * state.vector
    scaled = gradient / jnp.maximum(state.value - hessian.diagonal, 0.05 * bound)
    momentum = jnp.maximum(jnp.sum(scaled * (gradient - state.gradient)) / state.overlap, 0)
    top_coordinate = jnp.where(hessian.diagonal == bound, cold_start(gradient), 0)
    direction = jnp.where(below_diagonal, top_coordinate, scaled + momentum * state.direction)
    return state._replace(
        gradient=gradient, overlap=jnp.where(below_diagonal, jnp.inf, jnp.sum(scaled * gradient)), direction=direction
    )


def _line_search(hessian: Hessian, state: _Iterate) -> _Iterate:
    """Move to the best vector in the plane of the present one and the direction."""
    orthogonal = state.direction - jnp.sum(state.direction * state.vector) * state.vector
    hv = hessian.times(orthogonal)
    length = jnp.sqrt(jnp.sum(orthogonal * orthogonal))
    coupling, far_value = jnp.sum(orthogonal * state.gradient) / length, jnp.sum(orthogonal * hv) / length**2
    angle = jnp.arctan2(2 * coupling, state.value - far_value) / 2
    keep, add = jnp.cos(angle), jnp.sin(angle) / length
    vector, hv = keep * state.vector + add * orthogonal, keep * state.hv + add * hv
    overlap = jnp.where(keep > 0.9, state.overlap, jnp.inf)  # A large rotation spoils conjugacy, so restart.
    return _Iterate(vector, hv, jnp.sum(vector * hv), state.gradient, overlap, orthogonal, state.products + 1)
