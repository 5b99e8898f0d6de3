"""A check that no eigenvalue was missed. A small residual shows an eigenpair, but not that it is the top one."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from cgd_jax._core import PyTree, trees
from cgd_jax._core.precision import working_dtype
from cgd_jax.curvature import stacks
from cgd_jax.curvature.davidson import RitzPairs, refine
from cgd_jax.curvature.lanczos import Goal, Polynomials, Recurrence
from cgd_jax.curvature.products import Operator


class _Check(NamedTuple):
    """The state of `_look_for_missed`. Its polynomials show a missed eigenvalue, or rule one out, or neither."""

    recurrence: Recurrence
    polynomials: Polynomials
    direction: PyTree  # If an eigenvalue was missed, this has a Rayleigh quotient above the k-th Ritz value.
    products: jax.Array


class _Attempt(NamedTuple):
    ritz: RitzPairs
    missed_direction: PyTree
    missed: jax.Array


def top_pairs(
    operator: Operator, start: PyTree, k: int, goal: Goal, capacity: int, *, certify: Any = True, seed: Any = 0
) -> RitzPairs:
    """Refine the stack `start` by Davidson's iteration, and again whenever an eigenvalue turns out to be missed.

    If `certify` is false, none is looked for, and small residuals alone count as convergence.
    """
    block, like = stacks.count(start), stacks.take(start, 0)
    size = optax.tree.size(like)

    def attempt(last: _Attempt) -> _Attempt:
        left = goal._replace(max_products=goal.max_products - last.ritz.products)
        ritz, errors = refine(operator, last.ritz.vectors, last.missed_direction, last.missed, k, left, capacity)
        products = last.ritz.products + ritz.products
        needs_check = ritz.converged & certify & (block < size)
        left = goal._replace(max_products=jnp.where(needs_check, goal.max_products - products, 0))
        random = trees.random_like(like, ~((seed << 12) + products))  # `refine` never draws a negative seed.
        check = _look_for_missed(operator, ritz, errors, k, left, random)
        converged = ritz.converged & (~needs_check | check.polynomials.rule_out(size))
        ritz = ritz._replace(converged=converged, products=products + check.products)
        return _Attempt(ritz, check.direction, check.polynomials.crossed)

    def again(last: _Attempt) -> jax.Array:
        can_afford = last.ritz.products + block < goal.max_products
        return (last.ritz.products == 0) | (last.missed & can_afford)

    zeros, no = jnp.zeros(block, working_dtype(start)), jnp.array(False)
    unrefined = RitzPairs(zeros, start, residuals=zeros, radius=zeros[0], converged=no, products=jnp.int32(0))
    return jax.lax.while_loop(again, attempt, _Attempt(unrefined, optax.tree.zeros_like(like), missed=no)).ritz


def _look_for_missed(operator: Operator, ritz: RitzPairs, errors: PyTree, k: int, goal: Goal, random: PyTree) -> _Check:
    """Look for an eigenvalue above a level, the k-th Ritz value plus its allowed error, by Lanczos from `random`.

    Deflating the Ritz vectors saves products, but would hide an eigenvector that lies partly in their span.
    So Lanczos runs on the Schur complement, which adds rrᵀ/(level − θ) for each pair (θ, residual r). That
    has an eigenvalue above the level if and only if one was missed, however rough the pairs are.

    `errors` are the residual vectors over the radius.
    """
    allowed = goal.allowed(ritz.values, ritz.radius)
    level = ritz.values[k - 1] + allowed[k - 1]
    clearance = jnp.maximum(level - ritz.values, allowed)
    gains = jnp.where(clearance > 0, ritz.radius * (ritz.radius / clearance), 0)

    def complement(vector: PyTree) -> PyTree:
        return optax.tree.add(operator(vector), stacks.combine(gains * stacks.dots(errors, vector), errors))

    def deflate(vector: PyTree) -> PyTree:
        return optax.tree.sub(vector, stacks.combine(stacks.dots(ritz.vectors, vector), ritz.vectors))

    def undecided(check: _Check) -> jax.Array:
        decided = check.polynomials.crossed | check.polynomials.rule_out(optax.tree.size(random))
        return ~decided & jnp.isfinite(check.recurrence.beta) & (check.products < goal.max_products)

    def step(check: _Check) -> _Check:
        # Σpⱼ(level)qⱼ, over the Lanczos vectors q, has a Rayleigh quotient above the level once a p is negative.
        direction = optax.tree.add_scale(check.direction, check.polynomials.newest, check.recurrence.vector)
        now = check.recurrence.next(complement, deflate)
        return _Check(now, check.polynomials.next(now.alpha, now.beta), direction, check.products + 1)

    first = Recurrence.first(deflate(random))
    return jax.lax.while_loop(undecided, step, _Check(first, Polynomials.first(level), first.previous, jnp.int32(0)))
