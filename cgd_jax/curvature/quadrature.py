"""The whole spectrum of an operator from random vectors: its density, its trace and its diagonal.

matfree's estimators flatten the pytree, keep the Lanczos basis, and hold every sample at once. These take one
sample at a time, and hold a few vectors at any depth.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from cgd_jax._core import PyTree, trees
from cgd_jax._core.checks import as_count
from cgd_jax._core.precision import full_precision, working_dtype
from cgd_jax._core.tracing import Traced
from cgd_jax.curvature.dense import descending_eigh
from cgd_jax.curvature.lanczos import Recurrence
from cgd_jax.curvature.operators import trace_operator
from cgd_jax.curvature.products import Operator, warn_if_nan
from cgd_jax.curvature.stacks import from_packed, on_packed, to_packed


class SpectralDensity(NamedTuple):
    """An approximation to the distribution of the eigenvalues: the mean of f(λ) is about Σ weights·f(nodes).

    Attributes:
        nodes: 1-D, in ascending order.
        weights: The share of the eigenvalues that each node stands for. They sum to 1.
    """

    nodes: jax.Array
    weights: jax.Array


class TraceEstimate(NamedTuple):
    """An unbiased estimate of a trace. With `by_leaf`, each field is a pytree of one number for each leaf.

    Attributes:
        value: The mean of the samples.
        standard_error: Their standard deviation over the square root of their number.
    """

    value: PyTree
    standard_error: PyTree


class DiagonalEstimate(NamedTuple):
    """An unbiased estimate of an operator's diagonal.

    Attributes:
        value: The mean of the samples, as a pytree like the operator's vectors.
        standard_error: For each entry, their standard deviation over the square root of their number.
    """

    value: PyTree
    standard_error: PyTree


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


def estimate_trace(
    matvec: Operator, like: PyTree, *, key: jax.Array, samples: int = 100, by_leaf: bool = False
) -> TraceEstimate:
    """The trace of an operator, as the mean of vᵀAv over vectors of random signs (Hutchinson's estimator).

    Args:
        matvec: A linear function from a pytree to one like it, such as `hessian_operator` returns.
        like: A pytree with the operator's shapes, dtypes and shardings.
        key: The source of the random vectors.
        samples: The number of vectors, and of products. At least 2.
        by_leaf: Give each leaf's share, which is the trace of its own block. For one `key`, they sum to the whole.

    Example:
        >>> import jax, jax.numpy as jnp, cgd_jax
        >>> matvec = cgd_jax.hessian_operator(lambda x: jnp.sum(x**2) + jnp.sum(x) ** 2 / 2, jnp.ones(50))
        >>> value, standard_error = cgd_jax.estimate_trace(matvec, jnp.ones(50), key=jax.random.key(0), samples=5000)
        >>> print(f"{value:.0f} ± {standard_error:.0f}")  # it is 150
        1... ± 1
    """
    return TraceEstimate(*_hutchinson("The trace", matvec, like, key, samples, _leaf_sums if by_leaf else _whole_sum))


def estimate_diagonal(matvec: Operator, like: PyTree, *, key: jax.Array, samples: int = 100) -> DiagonalEstimate:
    """The diagonal of an operator, as the mean of v ⊙ Av over vectors of random signs.

    An entry's standard error is the length of the rest of its row, over the square root of `samples`.

    Args:
        matvec: A linear function from a pytree to one like it, such as `hessian_operator` returns.
        like: A pytree with the operator's shapes, dtypes and shardings.
        key: The source of the random vectors.
        samples: The number of vectors, and of products. At least 2.

    Example:
        >>> import jax, cgd_jax
        >>> params = {"a": 1.0, "b": 1.0}
        >>> matvec = cgd_jax.hessian_operator(lambda p: p["a"] ** 2 + 3 * p["b"] ** 2, params)
        >>> jax.tree.map(float, cgd_jax.estimate_diagonal(matvec, params, key=jax.random.key(0)).value)
        {'a': 2.0, 'b': 6.0}
    """
    return DiagonalEstimate(*_hutchinson("The diagonal", matvec, like, key, samples, from_packed))


def _hutchinson(
    name: str, matvec: Operator, like: PyTree, key: jax.Array, samples: int, summary: Callable[..., PyTree]
) -> tuple[PyTree, PyTree]:
    """The mean and the standard error of `summary(v ⊙ Av, like)`, whose first argument is packed."""
    samples = as_count("samples", samples, least=2)  # One sample has no standard error.
    operator, like = trace_operator(matvec, like)
    mean, standard_error = _mean_over_signs(operator, like, key, samples, summary)
    warn_if_nan(name, mean)
    return mean, standard_error


def _whole_sum(packed: PyTree, like: PyTree) -> jax.Array:
    return trees.total(jnp.positive, packed)


def _leaf_sums(packed: PyTree, like: PyTree) -> PyTree:
    return jax.tree.map(jnp.sum, from_packed(packed, like))


@functools.partial(jax.jit, static_argnames=("depth", "samples"))
def _density(matvec: Traced, like: PyTree, key: jax.Array, depth: int, samples: int) -> SpectralDensity:
    operator, like = on_packed(matvec, like), to_packed(like)

    def step(last: Recurrence, _: None) -> tuple[Recurrence, tuple[jax.Array, jax.Array]]:
        now = last.next(operator)
        return now, (now.alpha, now.beta)

    def gauss_rule(seed: jax.Array) -> tuple[jax.Array, jax.Array]:
        alphas, betas = jax.lax.scan(step, Recurrence.first(_signs(like, seed)), length=depth)[1]
        # After a β of zero the vectors are zero. Those steps get a node of no weight inside the spectrum.
        is_past_the_end = jnp.cumsum(betas == 0) > (betas == 0)
        alphas = jnp.where(is_past_the_end, alphas[0], alphas)
        nodes, vectors = descending_eigh(jnp.diag(alphas) + jnp.diag(betas[:-1], 1) + jnp.diag(betas[:-1], -1))
        return nodes, vectors[:, 0] ** 2

    with full_precision():
        nodes, weights = jax.lax.map(gauss_rule, jax.random.bits(key, (samples,), jnp.uint32))
        nodes, weights = jax.lax.sort_key_val(nodes.ravel(), weights.ravel())
        return SpectralDensity(nodes, weights / weights.sum())


@functools.partial(jax.jit, static_argnames=("samples", "summary"))
def _mean_over_signs(
    matvec: Traced, like: PyTree, key: jax.Array, samples: int, summary: Callable[..., PyTree]
) -> tuple[PyTree, PyTree]:
    """The mean and its standard error."""
    operator, packed = on_packed(matvec, like), to_packed(like)
    seeds = jax.random.bits(key, (samples,), jnp.uint32)

    def add_sample(seen: jax.Array, moments: tuple[PyTree, PyTree]) -> tuple[PyTree, PyTree]:
        """Welford's update. It keeps the root of the sum of squares, which neither overflows nor underflows."""
        mean, spread = moments
        signs = _signs(packed, seeds[seen])
        deviation = optax.tree.sub(summary(optax.tree.mul(signs, operator(signs)), like), mean)
        weight = 1 / (seen + 1).astype(working_dtype(like))
        spread = jax.tree.map(jnp.hypot, spread, optax.tree.scale(jnp.sqrt(1 - weight), deviation))
        return optax.tree.cast_like((optax.tree.add_scale(mean, weight, deviation), spread), moments)

    with full_precision():
        zeros = jax.tree.map(lambda leaf: trees.sharded_like(jnp.zeros_like(leaf), leaf), summary(packed, like))
        mean, spread = jax.lax.fori_loop(0, samples, add_sample, (zeros, zeros))
        return mean, optax.tree.scale((samples * (samples - 1)) ** -0.5, spread)


def _signs(like: PyTree, seed: jax.Array) -> PyTree:
    return jax.tree.map(lambda x: jnp.where(x < 0, -jnp.ones_like(x), 1), trees.random_like(like, seed))
