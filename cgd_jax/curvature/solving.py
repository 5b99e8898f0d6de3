"""The compiled programs behind `eigenpairs` and `sharpness`, and their derivatives."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from cgd_jax import trees
from cgd_jax.curvature import host, lanczos, stacks
from cgd_jax.curvature.certificate import top_pairs
from cgd_jax.curvature.davidson import Ritz
from cgd_jax.curvature.dense import dense_matrix, descending_eigh
from cgd_jax.curvature.lanczos import Goal
from cgd_jax.curvature.packing import is_flat, on_packed, pack, unpack
from cgd_jax.curvature.products import Operator, hessian_product
from cgd_jax.curvature.traced_loss import TracedLoss
from cgd_jax.precision import full_precision, working_dtype
from cgd_jax.run import PyTree
from cgd_jax.trees import unflatten


class Plan(NamedTuple):
    """The part of a request that shapes the program."""

    of_hessian: bool  # the function is a loss, and not the operator itself
    k: int
    dense: bool
    max_products: int


class Problem(NamedTuple):
    """The part of a request that is data."""

    function: TracedLoss
    params: PyTree
    preconditioner: PyTree
    sign: Any  # −1 for the lower end of the spectrum
    tol: Any
    seed: Any = 0  # not a constant, for the reason in `trees.random_like`


@functools.partial(jax.jit, static_argnums=0)
def solve(plan: Plan, problem: Problem, guesses: PyTree) -> Ritz:
    """The top k pairs of the signed operator. No residual is given as less than the products' rounding error."""
    with full_precision():
        ritz = _dense_pairs(plan, problem) if plan.dense else _iterated_pairs(plan, problem, guesses)
        residuals = jnp.maximum(ritz.residuals, _goal(plan, problem).rounding * ritz.radius)
        vectors = jax.vmap(lambda packed: unpack(packed, problem.params))(ritz.vectors)
        return ritz._replace(values=problem.sign * ritz.values, vectors=vectors, residuals=residuals)


def top_value(plan: Plan, problem: Problem, bound: float) -> jax.Array:
    """The top eigenvalue alone, which needs no basis, to within `bound` of itself. NaN if that fails."""
    goal = _goal(plan, problem)._replace(tol=bound)
    if is_flat(problem.params) and jax.default_backend() == "cpu":
        problem = jax.device_put(problem)  # under jit, this makes tracers of constants too
        if not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(problem)):
            size, dtype = optax.tree.size(problem.params), working_dtype(problem.params)
            value = host.top_eigenvalue(lambda vector: _flat_product(plan, problem, vector.astype(dtype)), size, goal)
            return jax.device_put(np.asarray(value, dtype))
    return _compiled_value(plan, problem, bound)


@jax.jit
def trusted_top(values: jax.Array, converged: jax.Array) -> jax.Array:
    """The top value, or NaN in it and in its derivative."""
    return values[0] * jnp.where(converged, 1.0, jnp.nan)


@functools.partial(jax.jit, static_argnums=(1, 3))
def first_guesses(params: PyTree, k: int, start: PyTree = None, stacked: bool = False) -> PyTree:
    """`start` in a shape that lets cold and warm calls share one compiled solver."""
    # A row of zeros is drawn at random. The one after the k-th is where a missed pair enters.
    rows = min(k + 1, optax.tree.size(params))
    guesses = stacks.zeros(pack(params), rows)
    if start is None:
        return guesses
    given = stacks.take(start, slice(rows)) if stacked else jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], start)
    given = jax.tree.map(trees.sharded_like, optax.tree.cast_like(given, params), params)
    return stacks.put(guesses, 0, jax.vmap(pack)(given))


@functools.partial(jax.jit, static_argnums=0)
def _flat_product(plan: Plan, problem: Problem, vector: jax.Array) -> jax.Array:
    with full_precision():
        return _operator(plan, problem)(vector)


@functools.partial(jax.jit, static_argnums=0)
def _compiled_value(plan: Plan, problem: Problem, bound: float) -> jax.Array:
    with full_precision():
        return _lanczos_value(plan, problem, bound)


def _operator(plan: Plan, problem: Problem) -> Operator:
    """±P^(−1/2) A P^(−1/2), on packed vectors."""
    function, params = problem.function, problem.params
    product = on_packed(hessian_product(function, params) if plan.of_hessian else function, params)

    def scaled(vector: PyTree) -> PyTree:
        if problem.preconditioner is None:
            return vector
        diagonal = pack(optax.tree.cast_like(problem.preconditioner, params))
        return jax.tree.map(lambda x, p: x * jax.lax.rsqrt(p), vector, diagonal)

    return lambda vector: optax.tree.scale(problem.sign, scaled(product(scaled(vector))))


def _goal(plan: Plan, problem: Problem) -> Goal:
    return Goal(problem.tol, problem.function.rounding(problem.params), plan.max_products)


def _dense_pairs(plan: Plan, problem: Problem) -> Ritz:
    operator, like = _operator(plan, problem), pack(problem.params)
    matrix = dense_matrix(operator, like, problem.function)
    spectrum, vectors = descending_eigh(matrix)
    values, vectors, radius = spectrum[: plan.k], vectors[: plan.k], jnp.max(jnp.abs(spectrum))
    residuals = jax.vmap(trees.norm)(vectors @ matrix - values[:, None] * vectors)
    converged = (residuals <= _goal(plan, problem).allowed(values, radius)).all()
    vectors = jax.vmap(lambda vector: unflatten(vector, like))(vectors)
    return Ritz(values, vectors, residuals, radius, converged, jnp.int32(len(matrix)))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _iterated_pairs(plan: Plan, problem: Problem, guesses: PyTree) -> Ritz:
    k = plan.k
    ritz = top_pairs(_operator(plan, problem), guesses, k, _goal(plan, problem), capacity=2 * k + 6)
    values, vectors, residuals = stacks.take((ritz.values, ritz.vectors, ritz.residuals), slice(k))
    return ritz._replace(values=values, vectors=vectors, residuals=residuals)


@_iterated_pairs.defjvp
def _pairs_jvp(plan: Plan, primals: tuple[Problem, PyTree], tangents: tuple[Problem, PyTree]) -> tuple[Ritz, Ritz]:
    """dλ = vᵀ(dA)v. The vectors' derivatives would take a linear solve each, and are NaN."""
    with full_precision():
        ritz = _iterated_pairs(plan, *primals)

        def quotients(problem: Problem) -> jax.Array:
            operator = _operator(plan, problem)
            return jax.lax.map(lambda vector: trees.dot(vector, operator(vector)), ritz.vectors)

        slopes = jax.jvp(quotients, primals[:1], tangents[:1])[1]
        unknown = jax.tree.map(lambda rows: jnp.zeros_like(rows) + jnp.nan * slopes[0], ritz.vectors)
    zeros = jax.tree.map(jax.custom_derivatives.zero_from_primal, ritz)
    return ritz, zeros._replace(values=slopes, vectors=unknown)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _lanczos_value(plan: Plan, problem: Problem, bound: float) -> jax.Array:
    goal = _goal(plan, problem)._replace(tol=bound)
    return lanczos.top_eigenvalue(_operator(plan, problem), pack(problem.params), goal, problem.seed).value


@_lanczos_value.defjvp
def _value_jvp(
    plan: Plan, primals: tuple[Problem, float], tangents: tuple[Problem, float]
) -> tuple[jax.Array, jax.Array]:
    """Only a derivative needs the eigenvector, and pays for it."""
    guesses = first_guesses(primals[0].params, 1)

    def value(problem: Problem) -> jax.Array:
        ritz = _iterated_pairs(plan, problem, guesses)
        return trusted_top(ritz.values, ritz.converged)

    return jax.jvp(value, primals[:1], tangents[:1])
