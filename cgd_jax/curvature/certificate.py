"""Evidence that no eigenvalue was missed. A small residual shows an eigenpair, not that it is the top one."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from cgd_jax import trees
from cgd_jax.curvature import lanczos, stacks
from cgd_jax.curvature.davidson import Ritz, refine
from cgd_jax.curvature.lanczos import Goal, Polynomials
from cgd_jax.curvature.products import Operator
from cgd_jax.precision import working_dtype
from cgd_jax.run import PyTree


class _Probe(NamedTuple):
    recurrence: lanczos.Recurrence
    polynomials: Polynomials
    witness: PyTree
    products: jax.Array


class _Attempt(NamedTuple):
    ritz: Ritz
    witness: PyTree
    missed: jax.Array


def top_pairs(
    operator: Operator, start: PyTree, k: int, goal: Goal, capacity: int, *, certify: Any = True, seed: Any = 0
) -> Ritz:
    """Refine the stack `start`, and again for as long as a probe shows that a value is too low.

    If `certify`, the pairs count as converged only once they have passed the probe.
    """
    block, like = stacks.count(start), stacks.take(start, 0)
    size = optax.tree.size(like)

    def attempt(last: _Attempt) -> _Attempt:
        left = goal._replace(max_products=goal.max_products - last.ritz.products)
        ritz, errors = refine(operator, last.ritz.vectors, last.witness, last.missed, k, left, capacity)
        products, needs_probe = last.ritz.products + ritz.products, ritz.converged & certify & (block < size)
        budget = jnp.where(needs_probe, goal.max_products - products, 0)
        probe = _probe(operator, ritz, errors, k, goal._replace(max_products=budget), seed=(seed << 12) + products)
        converged = ritz.converged & (~needs_probe | probe.polynomials.rule_out(size))
        ritz = ritz._replace(converged=converged, products=products + probe.products)
        return _Attempt(ritz, probe.witness, probe.polynomials.crossed)

    def again(last: _Attempt) -> jax.Array:
        return (last.ritz.products == 0) | (last.missed & (last.ritz.products + block < goal.max_products))

    blank, no = jnp.zeros(block, working_dtype(start)), jnp.array(False)
    first = _Attempt(Ritz(blank, start, blank, blank[0], no, jnp.int32(0)), optax.tree.zeros_like(like), no)
    return jax.lax.while_loop(again, attempt, first).ritz


def _probe(operator: Operator, ritz: Ritz, errors: PyTree, k: int, goal: Goal, seed: jax.Array) -> _Probe:
    """Look for an eigenvalue above the k-th Ritz value and its allowed error, by Lanczos from a random vector.

    Leaving out the Ritz vectors saves products, but would hide an eigenvector that lies partly among them.
    So Lanczos runs on the Schur complement, which adds rrᵀ/(level − θ) for each pair (θ, residual r). It
    has an eigenvalue above the level just if one was missed, however rough the pairs are.

    Once a polynomial is negative, Σpⱼ(level)qⱼ is a witness: its Rayleigh quotient is above the level.
    """
    allowed = goal.allowed(ritz.values, ritz.radius)
    level = ritz.values[k - 1] + allowed[k - 1]
    clearance = jnp.maximum(level - ritz.values, allowed)
    gains = jnp.where(clearance > 0, ritz.radius * (ritz.radius / clearance), 0)  # `errors` are in units of the radius
    like = stacks.take(errors, 0)

    def complement(vector: PyTree) -> PyTree:
        return optax.tree.add(operator(vector), stacks.combine(gains * stacks.dots(errors, vector), errors))

    def outside(vector: PyTree) -> PyTree:
        return optax.tree.sub(vector, stacks.combine(stacks.dots(ritz.vectors, vector), ritz.vectors))

    def undecided(probe: _Probe) -> jax.Array:
        decided = probe.polynomials.crossed | probe.polynomials.rule_out(optax.tree.size(like))
        return ~decided & jnp.isfinite(probe.recurrence.beta) & (probe.products < goal.max_products)

    def step(probe: _Probe) -> _Probe:
        witness = optax.tree.add_scale(probe.witness, probe.polynomials.height, probe.recurrence.vector)
        now = lanczos.advance(complement, probe.recurrence, outside)
        return _Probe(now, probe.polynomials.next(level, now.alpha, now.beta), witness, probe.products + 1)

    first = lanczos.begin(outside(trees.random_like(like, ~seed)))  # negative seeds, which `refine` never draws
    return jax.lax.while_loop(undecided, step, _Probe(first, Polynomials.first(level), first.previous, jnp.int32(0)))
