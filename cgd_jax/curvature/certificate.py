"""A check that no eigenvalue was missed. A small residual shows an eigenpair, but not that it is the top one."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from cgd_jax._core import PyTree, trees
from cgd_jax._core.precision import working_dtype
from cgd_jax.curvature import lanczos, stacks
from cgd_jax.curvature.davidson import Ritz, refine
from cgd_jax.curvature.lanczos import Goal, Polynomials
from cgd_jax.curvature.numpy_or_jax import namespace, while_loop
from cgd_jax.curvature.products import Operator


class Check(NamedTuple):
    """The state of `look_for_missed`. Its polynomials show a missed eigenvalue, or rule one out, or neither."""

    recurrence: lanczos.Recurrence
    polynomials: Polynomials
    direction: PyTree  # if an eigenvalue was missed, this has a Rayleigh quotient above the k-th Ritz value
    products: Any


class _Attempt(NamedTuple):
    ritz: Ritz
    missed_direction: PyTree
    missed: jax.Array


def top_pairs(
    operator: Operator, start: PyTree, k: int, goal: Goal, capacity: int, *, certify: Any = True, seed: Any = 0
) -> Ritz:
    """Refine the stack `start` by Davidson's iteration, and again whenever an eigenvalue turns out to be missed.

    If `certify` is false, none is looked for, and small residuals alone count as convergence.
    """
    block, like = stacks.count(start), stacks.take(start, 0)
    size = optax.tree.size(like)

    def attempt(last: _Attempt) -> _Attempt:
        left = goal._replace(max_products=goal.max_products - last.ritz.products)
        ritz, errors = refine(operator, last.ritz.vectors, last.missed_direction, last.missed, k, left, capacity)
        products, needs_check = last.ritz.products + ritz.products, ritz.converged & certify & (block < size)
        left = goal._replace(max_products=jnp.where(needs_check, goal.max_products - products, 0))
        random = trees.random_like(like, ~((seed << 12) + products))  # a negative seed, which `refine` never draws
        check = look_for_missed(operator, ritz, errors, k, left, random)
        converged = ritz.converged & (~needs_check | check.polynomials.rule_out(size))
        ritz = ritz._replace(converged=converged, products=products + check.products)
        return _Attempt(ritz, check.direction, check.polynomials.crossed)

    def again(last: _Attempt) -> jax.Array:
        return (last.ritz.products == 0) | (last.missed & (last.ritz.products + block < goal.max_products))

    blank, no = jnp.zeros(block, working_dtype(start)), jnp.array(False)
    first = _Attempt(Ritz(blank, start, blank, blank[0], no, jnp.int32(0)), optax.tree.zeros_like(like), no)
    return jax.lax.while_loop(again, attempt, first).ritz


def look_for_missed(operator: Operator, ritz: Ritz, errors: PyTree, k: int, goal: Goal, random: PyTree) -> Check:
    """Look for an eigenvalue above a level, the k-th Ritz value plus its allowed error, by Lanczos from `random`.

    Deflating the Ritz vectors saves products, but would hide an eigenvector that lies partly in their span.
    So Lanczos runs on the Schur complement, which adds rrᵀ/(level − θ) for each pair (θ, residual r). That
    has an eigenvalue above the level if and only if one was missed, however rough the pairs are.

    `errors` are the residual vectors over the radius. The arrays are all JAX's or all NumPy's.
    """
    xp, size = namespace(random), optax.tree.size(random)
    allowed = goal.allowed(ritz.values, ritz.radius)
    level = ritz.values[k - 1] + allowed[k - 1]
    clearance = xp.maximum(level - ritz.values, allowed)
    gains = xp.where(clearance > 0, ritz.radius * (ritz.radius / clearance), 0)

    def complement(vector: PyTree) -> PyTree:
        return optax.tree.add(operator(vector), stacks.combine(gains * stacks.dots(errors, vector), errors))

    def deflate(vector: PyTree) -> PyTree:
        return optax.tree.sub(vector, stacks.combine(stacks.dots(ritz.vectors, vector), ritz.vectors))

    def undecided(check: Check) -> jax.Array:
        decided = check.polynomials.crossed | check.polynomials.rule_out(size)
        return ~decided & xp.isfinite(check.recurrence.beta) & (check.products < goal.max_products)

    def step(check: Check) -> Check:
        # Σpⱼ(level)qⱼ, over the Lanczos vectors q, has a Rayleigh quotient above the level once a p is negative.
        newest = optax.tree.scale(check.polynomials.newest, check.recurrence.vector)
        now = lanczos.advance(complement, check.recurrence, deflate)
        polynomials = check.polynomials.next(level, now.alpha, now.beta)
        return Check(now, polynomials, optax.tree.add(check.direction, newest), check.products + 1)

    first = lanczos.begin(deflate(random))
    return while_loop(undecided, step, Check(first, Polynomials.first(level), first.previous, np.int32(0)))
