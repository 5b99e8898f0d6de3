"""The compiled programs behind `eigenpairs`, `sharpness` and `track_sharpness`, and their derivatives."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from cgd_jax._core import PyTree, trees
from cgd_jax._core.precision import full_precision
from cgd_jax._core.tracing import Traced
from cgd_jax.curvature import stacks
from cgd_jax.curvature.certificate import top_pairs
from cgd_jax.curvature.davidson import RitzPairs
from cgd_jax.curvature.dense import dense_matrix, descending_eigh
from cgd_jax.curvature.lanczos import Goal, TopValue, top_eigenvalue
from cgd_jax.curvature.products import Operator, hessian_product, product_rounding
from cgd_jax.curvature.stacks import from_packed, on_packed, to_packed


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Eigenproblem:
    """A request for the top k eigenvalues of ±P^(−1/2) A P^(−1/2). Its static fields shape the compiled program."""

    function: Traced
    params: PyTree
    tol: Any
    k: int = dataclasses.field(metadata={"static": True})
    max_products: int = dataclasses.field(metadata={"static": True})
    dense: bool = dataclasses.field(metadata={"static": True})
    of_hessian: bool = dataclasses.field(default=True, metadata={"static": True})  # If not, `function` is A itself.
    preconditioner: PyTree = None
    sign: Any = 1.0

    @property
    def goal(self) -> Goal:
        return Goal(self.tol, product_rounding(self.function, self.params), self.max_products)

    def operator(self) -> Operator:
        """The product with a packed vector."""
        product = hessian_product(self.function, self.params) if self.of_hessian else self.function
        product = on_packed(product, self.params)
        return lambda vector: optax.tree.scale(self.sign, self._scaled(product(self._scaled(vector))))

    def _scaled(self, vector: PyTree) -> PyTree:
        if self.preconditioner is None:
            return vector
        diagonal = to_packed(optax.tree.cast_like(self.preconditioner, self.params))
        return jax.tree.map(lambda x, p: x * jax.lax.rsqrt(p), vector, diagonal)


@jax.jit
def solve_pairs(problem: Eigenproblem, guesses: PyTree) -> RitzPairs:
    """The k pairs, without the problem's sign. No residual is given as less than the products' rounding error."""
    with full_precision():
        ritz = _dense_pairs(problem) if problem.dense else _iterated_pairs(problem, guesses)
        return ritz._replace(
            values=problem.sign * ritz.values,
            vectors=jax.vmap(lambda packed: from_packed(packed, problem.params))(ritz.vectors),
            residuals=jnp.maximum(ritz.residuals, problem.goal.rounding * ritz.radius),
        )


@jax.jit
def solve_top_value(problem: Eigenproblem, bound: float, seed: jax.Array | int) -> TopValue:
    """The top eigenvalue alone, which needs no basis. No eigenvalue is more than `bound` of it higher."""
    with full_precision():
        return _lanczos_value(problem, bound, seed)


@jax.jit
def top_if_converged(ritz: RitzPairs) -> TopValue:
    """The top value, or NaN in it and in its derivative."""
    return TopValue(ritz.values[0] * jnp.where(ritz.converged, 1.0, jnp.nan), ritz.radius, ritz.products)


@functools.partial(jax.jit, static_argnums=(1, 3))
def first_guesses(params: PyTree, k: int, start: PyTree = None, stacked: bool = False) -> PyTree:
    """`start` in a shape that lets cold and warm calls share one compiled solver."""
    guesses = stacks.zeros(to_packed(params), k)  # The solver draws a row of zeros at random.
    if start is None:
        return guesses
    given = stacks.take(start, slice(k)) if stacked else jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], start)
    given = jax.tree.map(trees.sharded_like, optax.tree.cast_like(given, params), params)
    return stacks.put(guesses, 0, jax.vmap(to_packed)(given))


def _dense_pairs(problem: Eigenproblem) -> RitzPairs:
    like = to_packed(problem.params)
    matrix = dense_matrix(problem.operator(), like, problem.function)
    spectrum, vectors = descending_eigh(matrix)
    values, vectors = spectrum[: problem.k], vectors[: problem.k]
    radius = jnp.max(jnp.abs(spectrum))
    residuals = jax.vmap(trees.norm)(vectors @ matrix - values[:, None] * vectors)
    converged = (residuals <= problem.goal.allowed(values, radius)).all()
    vectors = jax.vmap(lambda vector: trees.unflatten(vector, like))(vectors)
    return RitzPairs(values, vectors, residuals, radius, converged, products=jnp.int32(len(matrix)))


@jax.custom_jvp
def _iterated_pairs(problem: Eigenproblem, guesses: PyTree) -> RitzPairs:
    return top_pairs(problem.operator(), guesses, problem.k, problem.goal, capacity=2 * problem.k + 2)


@_iterated_pairs.defjvp
def _pairs_jvp(primals: tuple, tangents: tuple) -> tuple[RitzPairs, RitzPairs]:
    """dλ = vᵀ(dA)v. The vectors' derivatives would take a linear solve each, and are NaN."""
    with full_precision():
        ritz = _iterated_pairs(*primals)

        def quotients(problem: Eigenproblem) -> jax.Array:
            operator = problem.operator()
            return jax.lax.map(lambda vector: trees.dot(vector, operator(vector)), ritz.vectors)

        slopes = jax.jvp(quotients, primals[:1], tangents[:1])[1]
        unknown = jax.tree.map(lambda rows: jnp.zeros_like(rows) + jnp.nan * slopes[0], ritz.vectors)
    zeros = jax.tree.map(jax.custom_derivatives.zero_from_primal, ritz)
    return ritz, zeros._replace(values=slopes, vectors=unknown)


@jax.custom_jvp
def _lanczos_value(problem: Eigenproblem, bound: float, seed: jax.Array) -> TopValue:
    seed = jax.lax.optimization_barrier(seed)  # XLA would build a constant into a kernel of its own for every leaf.
    return top_eigenvalue(problem.operator(), to_packed(problem.params), problem.goal._replace(tol=bound), seed)


@_lanczos_value.defjvp
def _value_jvp(primals: tuple, tangents: tuple) -> tuple[TopValue, TopValue]:
    """Only a derivative needs the eigenvector, and pays for it."""

    def value(problem: Eigenproblem) -> TopValue:
        return top_if_converged(_iterated_pairs(problem, guesses))

    guesses = first_guesses(primals[0].params, 1)
    return jax.jvp(value, primals[:1], tangents[:1])
