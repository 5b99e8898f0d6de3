"""The whole spectrum of an operator from random vectors: its density, and its trace.

matfree's estimators flatten the pytree, keep the Lanczos basis, and hold every sample at once. These take one
sample at a time, and hold a few vectors at any depth.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from cgd_jax._core import PyTree, trees
from cgd_jax._core.checks import as_count
from cgd_jax._core.precision import full_precision
from cgd_jax._core.tracing import Traced
from cgd_jax.curvature import lanczos
from cgd_jax.curvature.dense import descending_eigh
from cgd_jax.curvature.operators import trace_operator
from cgd_jax.curvature.products import Operator, warn_if_nan
from cgd_jax.curvature.stacks import on_packed, to_packed


class SpectralDensity(NamedTuple):
    """An approximation to the distribution of the eigenvalues: the mean of f(λ) is about Σ weights·f(nodes).

    Attributes:
        nodes: 1-D, in ascending order.
        weights: The share of the eigenvalues that each node stands for. They sum to 1.
    """

    nodes: jax.Array
    weights: jax.Array


class TraceEstimate(NamedTuple):
    """An unbiased estimate of a trace.

    Attributes:
        value: The mean of the samples.
        standard_error: Their standard deviation over the square root of their number.
    """

    value: jax.Array
    standard_error: jax.Array


def spectral_density(
    matvec: Operator, like: PyTree, *, key: jax.Array, depth: int = 64, samples: int = 8
) -> SpectralDensity:
    """The distribution of a symmetric operator's eigenvalues, by stochastic Lanczos quadrature.

    It takes depth × samples products. `plots.spectral_density` draws the result.

    Args:
        matvec: A linear function from a pytree to one like it, such as `hessian_operator` returns.
        like: A pytree with the operator's shapes, dtypes and shardings.
        key: The source of the random vectors.
        depth: Lanczos steps, and so nodes, for each vector. It sets the resolution.
        samples: The number of vectors. A share of m eigenvalues is off by about √(2/(m·samples)) of itself.

    Example:
        >>> import jax, jax.numpy as jnp, cgd_jax
        >>> diagonal = jnp.where(jnp.arange(100) < 10, 5.0, 1.0)
        >>> nodes, weights = cgd_jax.spectral_density(lambda v: diagonal * v, diagonal, key=jax.random.key(0))
        >>> print(f"{weights[nodes > 3].sum():.3f}")
        0.100
    """
    depth = as_count("depth", depth)
    samples = as_count("samples", samples)
    operator, like = trace_operator(matvec, like)
    density = _density(operator, like, key, min(depth, optax.tree.size(like)), samples)
    warn_if_nan("The spectral density", density.weights)
    return density


def estimate_trace(matvec: Operator, like: PyTree, *, key: jax.Array, samples: int = 100) -> TraceEstimate:
    """The trace of an operator, as the mean of vᵀAv over vectors of random signs (Hutchinson's estimator).

    Args:
        matvec: A linear function from a pytree to one like it, such as `hessian_operator` returns.
        like: A pytree with the operator's shapes, dtypes and shardings.
        key: The source of the random vectors.
        samples: The number of vectors, and of products. At least 2.

    Example:
        >>> import jax, jax.numpy as jnp, cgd_jax
        >>> matvec = cgd_jax.hessian_operator(lambda x: jnp.sum(x**2) + jnp.sum(x) ** 2 / 2, jnp.ones(50))
        >>> value, standard_error = cgd_jax.estimate_trace(matvec, jnp.ones(50), key=jax.random.key(0), samples=5000)
        >>> print(f"{value:.0f} ± {standard_error:.0f}")  # it is 150
        1... ± 1
    """
    samples = as_count("samples", samples, least=2)  # One sample has no standard error.
    estimate = _trace(*trace_operator(matvec, like), key, samples)
    warn_if_nan("The trace", estimate.value)
    return estimate


@functools.partial(jax.jit, static_argnames=("depth", "samples"))
def _density(matvec: Traced, like: PyTree, key: jax.Array, depth: int, samples: int) -> SpectralDensity:
    operator, like = on_packed(matvec, like), to_packed(like)

    def step(last: lanczos.Recurrence, _: None) -> tuple[lanczos.Recurrence, tuple[jax.Array, jax.Array]]:
        now = lanczos.advance(operator, last)
        return now, (now.alpha, now.beta)

    def gauss_rule(seed: jax.Array) -> tuple[jax.Array, jax.Array]:
        alphas, betas = jax.lax.scan(step, lanczos.begin(_signs(like, seed)), length=depth)[1]
        # After a β of zero the vectors are zero. Those steps get a node of no weight inside the spectrum.
        alphas = jnp.where(jnp.cumsum(betas == 0) > (betas == 0), alphas[0], alphas)
        nodes, vectors = descending_eigh(jnp.diag(alphas) + jnp.diag(betas[:-1], 1) + jnp.diag(betas[:-1], -1))
        return nodes, vectors[:, 0] ** 2

    with full_precision():
        nodes, weights = jax.lax.map(gauss_rule, jax.random.bits(key, (samples,), jnp.uint32))
        nodes, weights = jax.lax.sort_key_val(nodes.ravel(), weights.ravel())
        return SpectralDensity(nodes, weights / weights.sum())


@functools.partial(jax.jit, static_argnames="samples")
def _trace(matvec: Traced, like: PyTree, key: jax.Array, samples: int) -> TraceEstimate:
    operator, like = on_packed(matvec, like), to_packed(like)

    def sample(seed: jax.Array) -> jax.Array:
        signs = _signs(like, seed)
        return trees.dot(signs, operator(signs))

    with full_precision():
        found = jax.lax.map(sample, jax.random.bits(key, (samples,), jnp.uint32))
        return TraceEstimate(found.mean(), trees.norm(found - found.mean()) / (samples * (samples - 1)) ** 0.5)


def _signs(like: PyTree, seed: jax.Array) -> PyTree:
    return jax.tree.map(lambda x: jnp.where(x < 0, -jnp.ones_like(x), 1), trees.random_like(like, seed))
