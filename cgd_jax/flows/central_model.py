"""The top of the Hessian's spectrum along a central flow, in units of 2/η, so that the edge is at 1.

Eigenvectors and third derivatives cost far more than gradients. So the Hessian on the top eigenvectors' span is
taken to be linear in the parameters for a stride of several steps, as many as the last such model's error allows.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from cgd_jax._core import trees
from cgd_jax._core.precision import working_dtype
from cgd_jax._core.tracing import Traced
from cgd_jax.curvature import stacks
from cgd_jax.curvature.certificate import top_pairs
from cgd_jax.curvature.products import hessian_product, product_rounding
from cgd_jax.flows.complementarity import from_triangle, triangle_indices
from cgd_jax.run import PyTree

NEAR_EDGE = 0.97  # an eigenvalue is constrained if it is above this, or will be within two strides
LONGEST_STRIDE = 8
_MODEL_ERROR = 1e-3  # in an eigenvalue, at the end of a stride
_RESIDUAL = 3e-3  # of an eigenpair near the top, relative to the Hessian's norm
_CHECK_EVERY = 16  # steps between searches for a missed eigenvalue
_MOST_PRODUCTS = 2000


class TopSpectrum(NamedTuple):
    """The top eigenpairs at some step, and what their model expects of the values `stride` steps later."""

    values: jax.Array
    vectors: PyTree
    stride: jax.Array
    forecast: jax.Array  # NaN for those that the model leaves out


class Model(NamedTuple):
    """UᵀHU = diag(values) + mixing @ slopes·(θ − origin), packed, on the eigenvectors U that are `included`."""

    origin: PyTree
    values: jax.Array
    last_error: jax.Array  # the values, less what the model before expected
    included: jax.Array
    slopes: PyTree
    mixing: jax.Array
    is_near_edge: jax.Array

    def change(self, move: PyTree) -> jax.Array:
        """What a move of the parameters adds to the packed UᵀHU."""
        return self.mixing @ stacks.dots(self.slopes, move)

    def values_at(self, params: PyTree) -> jax.Array:
        """The eigenvalues that it expects, from the largest down."""
        change = from_triangle(self.change(optax.tree.sub(params, self.origin)))
        lowest = jnp.min(self.values) - jnp.abs(change).sum()
        values = jnp.linalg.eigvalsh(jnp.diag(jnp.where(self.included, self.values, lowest)) + change)[::-1]
        return jnp.where(self.included, values, jnp.nan)


class _Accuracy(NamedTuple):
    """A `Goal` under which a pair well below `level` need only be shown to be so."""

    tol: float
    rounding: float
    max_products: Any
    level: jax.Array

    def allowed(self, values: jax.Array, radius: jax.Array) -> jax.Array:
        return jnp.maximum(max(self.tol, self.rounding) * radius, (self.level - values) / 4)


def unknown_spectrum(params: PyTree, rows: int, earlier: TopSpectrum | None = None) -> TopSpectrum:
    """Room for `rows` eigenpairs. Those that `earlier` lacks start at random."""
    vectors, unknown = stacks.zeros(params, rows), jnp.full(rows, jnp.nan, working_dtype(params))
    vectors = vectors if earlier is None else stacks.put(vectors, 0, earlier.vectors)
    return TopSpectrum(unknown, vectors, jnp.int32(1), unknown)


def next_spectrum(loss: Traced, rate: jax.Array, params: PyTree, last: TopSpectrum, step: jax.Array) -> TopSpectrum:
    """The top eigenpairs, refined from the `last`, and NaN if they did not converge. It has no forecast yet."""
    product, rows, is_cold = hessian_product(loss, params), len(last.values), jnp.isnan(last.values[0])
    level = jnp.where(is_cold, -jnp.inf, jnp.minimum(last.values[0], NEAR_EDGE))
    goal: Any = _Accuracy(_RESIDUAL, product_rounding(loss, params), _MOST_PRODUCTS, level)
    # Now and then, Lanczos from a random start looks for an eigenvalue that has risen in another direction.
    options = {"capacity": 2 * rows + 6, "certify": is_cold | (step % _CHECK_EVERY < last.stride), "seed": step}
    ritz = top_pairs(lambda vector: optax.tree.scale(rate / 2, product(vector)), last.vectors, rows, goal, **options)
    values = jnp.where(ritz.converged, ritz.values, jnp.nan)
    # The error of a linear model grows as the square of the stride.
    stride = last.stride * jnp.sqrt(_MODEL_ERROR / jnp.nanmax(jnp.abs(values - last.forecast)))
    is_calm = (stride >= 1) & (values[0] < 1 + 4 * _MODEL_ERROR)
    stride = jnp.where(is_calm, jnp.minimum(stride, jnp.minimum(2 * last.stride, LONGEST_STRIDE)), 1)
    return TopSpectrum(values, ritz.vectors, stride.astype(jnp.int32), last.forecast)


def linear_model(loss: Traced, rate: jax.Array, params: PyTree, now: TopSpectrum, last: TopSpectrum) -> Model:
    """The model of the top eigenvalue, and of all that may reach the edge within the stride."""
    rise = jnp.where(now.values > last.values, now.values - last.values, 0) * now.stride / last.stride
    places = jnp.arange(len(rise), dtype=jnp.int32)
    near = jnp.max(jnp.where(now.values + 2 * rise > NEAR_EDGE, places + 1, 0))
    slopes, mixing = _curvature_slopes(loss, params, now.vectors, jnp.maximum(near, 1))
    last_error = jnp.where(jnp.isnan(last.forecast), 0, now.values - last.forecast)
    return Model(params, now.values, last_error, places < jnp.maximum(near, 1), slopes, rate / 2 * mixing, near > 0)


def _curvature_slopes(loss: Traced, params: PyTree, vectors: PyTree, count: jax.Array) -> tuple[PyTree, jax.Array]:
    """∇(vᵀHv) for v = uᵢ + uⱼ over the first `count` vectors, and the matrix that makes them the packed ∇(UᵀHU).

    One direction taken twice is cheaper to differentiate along than two.
    """
    i, j = triangle_indices(stacks.count(vectors))
    units = jnp.eye(stacks.count(vectors), dtype=working_dtype(params))

    def add(row: jax.Array, slopes: PyTree) -> PyTree:
        direction = stacks.combine((units[i] + units[j])[row], vectors)
        slope = jax.grad(lambda params: trees.dot(direction, hessian_product(loss, params)(direction)))(params)
        return stacks.put(slopes, row, slope)

    used, rows = count * (count + 1) // 2, np.eye(len(i))
    slopes = jax.lax.fori_loop(0, used, add, stacks.zeros(params, len(i)))
    own = rows[i == j] / 4
    mixing = np.where((i == j)[:, None], own[i], (rows - own[i] - own[j]) / 2**0.5)
    return slopes, jnp.asarray(mixing, units.dtype) * (jnp.arange(len(i)) < used)[:, None]
