"""The compiled programs behind `eigenpairs` and `sharpness`, and their derivatives."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from cgd_jax._core import PyTree, trees
from cgd_jax._core.jax_internals import is_traced
from cgd_jax._core.precision import full_precision, working_dtype
from cgd_jax._core.tracing import Traced
from cgd_jax._core.trees import unflatten
from cgd_jax.curvature import host, lanczos, stacks
from cgd_jax.curvature.certificate import top_pairs
from cgd_jax.curvature.davidson import Ritz
from cgd_jax.curvature.dense import dense_matrix, descending_eigh
from cgd_jax.curvature.lanczos import Goal, TopValue
from cgd_jax.curvature.numpy_or_jax import namespace
from cgd_jax.curvature.products import Operator, hessian_product, product_rounding
from cgd_jax.curvature.stacks import from_packed, on_packed, to_packed


class Plan(NamedTuple):
    """The part of a request that shapes the program."""

    of_hessian: bool  # the function is a loss, and not the operator itself
    k: int
    dense: bool
    max_products: int


class Problem(NamedTuple):
    """The part of a request that is data."""

    function: Traced
    params: PyTree
    preconditioner: PyTree
    sign: Any  # −1 for the lower end of the spectrum
    tol: Any


@functools.partial(jax.jit, static_argnums=0)
def solve(plan: Plan, problem: Problem, guesses: PyTree) -> Ritz:
    """The k pairs at the end of the spectrum that the problem's sign chooses."""
    with full_precision():
        ritz = _dense_pairs(plan, problem) if plan.dense else _iterated_pairs(plan, problem, guesses)
        vectors = jax.vmap(lambda packed: from_packed(packed, problem.params))(ritz.vectors)
        return _as_asked(ritz._replace(vectors=vectors), problem.sign, _goal(plan, problem))


def solve_on_host(plan: Plan, problem: Problem, bound: float) -> Ritz | None:
    """`solve` by SciPy, in NumPy arrays, if that is the quicker way and it succeeds. `bound` is as in `top_value`."""
    size, dtype = optax.tree.size(problem.params), working_dtype(problem.params)
    if plan.dense or size > host.MAX_SIZE or jax.default_backend() != "cpu" or jax.device_count() > 1:
        return None
    data = jax.device_put(problem)  # under jit, this makes tracers of constants too
    if is_traced(data):
        return None
    goal, product = _goal(plan, problem), functools.partial(_flat_product, plan.of_hessian, data)
    ritz = host.top_pairs(product, size, dtype, plan.k, goal, bound)
    if ritz is None:
        return None
    like = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((plan.k, *leaf.shape), leaf.dtype), problem.params)
    return _as_asked(ritz._replace(vectors=unflatten(ritz.vectors, like)), problem.sign, goal)


@functools.partial(jax.jit, static_argnums=0)
def top_value(plan: Plan, problem: Problem, bound: float) -> TopValue:
    """The top eigenvalue alone, which needs no basis. None is more than `bound` of it higher."""
    with full_precision():
        return _lanczos_value(plan, problem, bound)


@jax.jit
def top_if_converged(ritz: Ritz) -> TopValue:
    """The top value, or NaN in it and in its derivative."""
    return TopValue(ritz.values[0] * jnp.where(ritz.converged, 1.0, jnp.nan), ritz.radius, ritz.products)


@functools.partial(jax.jit, static_argnums=(1, 3))
def first_guesses(params: PyTree, k: int, start: PyTree = None, stacked: bool = False) -> PyTree:
    """`start` in a shape that lets cold and warm calls share one compiled solver."""
    # A row of zeros is drawn at random.
    guesses = stacks.zeros(to_packed(params), k)
    if start is None:
        return guesses
    given = stacks.take(start, slice(k)) if stacked else jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], start)
    given = jax.tree.map(trees.sharded_like, optax.tree.cast_like(given, params), params)
    return stacks.put(guesses, 0, jax.vmap(to_packed)(given))


@functools.partial(jax.jit, static_argnums=0)
def _flat_product(of_hessian: bool, problem: Problem, vector: jax.Array) -> jax.Array:
    with full_precision():
        return _operator(of_hessian, problem)(vector)


def _as_asked(ritz: Ritz, sign: Any, goal: Goal) -> Ritz:
    """The pairs of the operator without its sign. No residual is given as less than the products' rounding error."""
    residuals = namespace(ritz.residuals).maximum(ritz.residuals, goal.rounding * ritz.radius)
    return ritz._replace(values=sign * ritz.values, residuals=residuals)


def _operator(of_hessian: bool, problem: Problem) -> Operator:
    """±P^(−1/2) A P^(−1/2), on packed vectors."""
    function, params = problem.function, problem.params
    product = on_packed(hessian_product(function, params) if of_hessian else function, params)

    def scaled(vector: PyTree) -> PyTree:
        if problem.preconditioner is None:
            return vector
        diagonal = to_packed(optax.tree.cast_like(problem.preconditioner, params))
        return jax.tree.map(lambda x, p: x * jax.lax.rsqrt(p), vector, diagonal)

    return lambda vector: optax.tree.scale(problem.sign, scaled(product(scaled(vector))))


def _goal(plan: Plan, problem: Problem) -> Goal:
    return Goal(problem.tol, product_rounding(problem.function, problem.params), plan.max_products)


def _dense_pairs(plan: Plan, problem: Problem) -> Ritz:
    operator, like = _operator(plan.of_hessian, problem), to_packed(problem.params)
    matrix = dense_matrix(operator, like, problem.function)
    spectrum, vectors = descending_eigh(matrix)
    values, vectors, radius = spectrum[: plan.k], vectors[: plan.k], jnp.max(jnp.abs(spectrum))
    residuals = jax.vmap(trees.norm)(vectors @ matrix - values[:, None] * vectors)
    converged = (residuals <= _goal(plan, problem).allowed(values, radius)).all()
    vectors = jax.vmap(lambda vector: unflatten(vector, like))(vectors)
    return Ritz(values, vectors, residuals, radius, converged, jnp.int32(len(matrix)))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _iterated_pairs(plan: Plan, problem: Problem, guesses: PyTree) -> Ritz:
    return top_pairs(
        _operator(plan.of_hessian, problem), guesses, plan.k, _goal(plan, problem), capacity=2 * plan.k + 2
    )


@_iterated_pairs.defjvp
def _pairs_jvp(plan: Plan, primals: tuple[Problem, PyTree], tangents: tuple[Problem, PyTree]) -> tuple[Ritz, Ritz]:
    """dλ = vᵀ(dA)v. The vectors' derivatives would take a linear solve each, and are NaN."""
    with full_precision():
        ritz = _iterated_pairs(plan, *primals)

        def quotients(problem: Problem) -> jax.Array:
            operator = _operator(plan.of_hessian, problem)
            return jax.lax.map(lambda vector: trees.dot(vector, operator(vector)), ritz.vectors)

        slopes = jax.jvp(quotients, primals[:1], tangents[:1])[1]
        unknown = jax.tree.map(lambda rows: jnp.zeros_like(rows) + jnp.nan * slopes[0], ritz.vectors)
    zeros = jax.tree.map(jax.custom_derivatives.zero_from_primal, ritz)
    return ritz, zeros._replace(values=slopes, vectors=unknown)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _lanczos_value(plan: Plan, problem: Problem, bound: float) -> TopValue:
    goal = _goal(plan, problem)._replace(tol=bound)
    seed = jax.lax.optimization_barrier(0)  # XLA would build a constant into a kernel of its own for every leaf
    return lanczos.top_eigenvalue(_operator(plan.of_hessian, problem), to_packed(problem.params), goal, seed)


@_lanczos_value.defjvp
def _value_jvp(
    plan: Plan, primals: tuple[Problem, float], tangents: tuple[Problem, float]
) -> tuple[TopValue, TopValue]:
    """Only a derivative needs the eigenvector, and pays for it."""
    guesses = first_guesses(primals[0].params, 1)
    return jax.jvp(lambda problem: top_if_converged(_iterated_pairs(plan, problem, guesses)), primals[:1], tangents[:1])
