"""Davidson's iteration: the largest eigenpairs of a symmetric operator, refined from a block of guesses.

Each product adds one Ritz pair's residual to a basis. From one vector that is Lanczos. Unlike Lanczos it
can start from several, and spend its products on those that need them.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from cgd_jax._core import PyTree
from cgd_jax._core.jax_internals import run_if
from cgd_jax._core.precision import working_dtype
from cgd_jax.curvature import stacks
from cgd_jax.curvature.basis import Basis, extend, rayleigh_ritz, residual_vectors, restart
from cgd_jax.curvature.lanczos import Goal
from cgd_jax.curvature.products import Operator

_PATIENCE = 30  # Up to this many products without progress do not count as a stall.


class RitzPairs(NamedTuple):
    """Approximate eigenpairs, largest first, with the vectors in a stack."""

    values: jax.Array
    vectors: PyTree
    residuals: jax.Array
    radius: jax.Array  # the largest magnitude among the Ritz values so far
    converged: jax.Array  # whether the wanted pairs have met the goal
    products: Any


class _Estimate(NamedTuple):
    values: jax.Array
    weights: jax.Array  # the Ritz vectors in terms of the basis, one a row
    earlier: jax.Array  # the weights of the pair that was refined last, from before that refinement
    target: jax.Array  # the pair to refine next
    residuals: jax.Array
    radius: jax.Array
    converged: jax.Array
    failed: jax.Array


class _Milestone(NamedTuple):
    """The last time that the values rose or the residuals fell."""

    products: jax.Array
    value: jax.Array
    residual: jax.Array


class _Iteration(NamedTuple):
    basis: Basis  # its unused rows hold the guesses that are still to come
    estimate: _Estimate
    candidate: PyTree  # the direction to add next
    progress: _Milestone
    products: jax.Array


def refine(
    operator: Operator, start: PyTree, extra: PyTree, has_extra: jax.Array, k: int, goal: Goal, capacity: int
) -> tuple[RitzPairs, PyTree]:
    """Refine the rows of `start`, and perhaps one `extra` guess, until the top `k` pairs converge or stall.

    Further rows are guard vectors, against an eigenvalue that is about to cross: each is refined until its
    residual cannot lift it past the k-th. The basis restarts when it has `capacity` rows. Returns the pairs,
    and their residual vectors over the radius.
    """
    block, size = stacks.count(start), optax.tree.size(extra)
    capacity = min(capacity, size)
    keep = min(max(block, capacity // 2), capacity - 1)

    def step(search: _Iteration) -> _Iteration:
        search = _make_room(search, keep)
        basis = extend(search.basis, operator, search.candidate, seed=search.products)
        search = search._replace(basis=basis, products=search.products + 1)
        # The basis is left out of the branches' results, because a `cond` would copy it.
        estimate, candidate, progress = jax.lax.cond(
            basis.size < block + has_extra,
            lambda: (search.estimate, stacks.take(basis.vectors, basis.size), search.progress),
            lambda: _assess(search, k, goal),
        )
        return search._replace(estimate=estimate, candidate=candidate, progress=progress)

    def unfinished(search: _Iteration) -> jax.Array:
        # Convergence may be slow but it is steady, so a wait as long as all the progress so far is a stall.
        patience = jnp.minimum(goal.max_products, 2 * search.progress.products + block + _PATIENCE)
        failed = search.estimate.failed | (search.products >= patience)
        return ~search.estimate.converged & ~failed & (search.basis.size < size)

    last = jax.lax.while_loop(unfinished, step, _first_search(start, extra, capacity))
    found = last.estimate
    values, weights = found.values[:block], found.weights[:block]
    vectors = stacks.combine(weights, last.basis.vectors)
    ritz = RitzPairs(values, vectors, found.residuals, found.radius, found.converged, last.products)
    return ritz, residual_vectors(last.basis, values, weights, found.radius)


def _first_search(start: PyTree, extra: PyTree, capacity: int) -> _Iteration:
    start = jax.tree.map(lambda rows: jnp.where(jnp.isfinite(rows), rows, 0), start)
    block, first = stacks.count(start), stacks.take(start, 0)
    zeros = functools.partial(jnp.zeros, dtype=working_dtype(start))
    none, no = jnp.int32(0), jnp.array(False)
    empty = stacks.zeros(first, capacity)
    guesses = stacks.put(stacks.put(empty, block, extra), 0, start)
    basis = Basis(guesses, images=empty, projection=zeros((capacity, capacity)), size=none)
    estimate = _Estimate(
        values=zeros(capacity),
        weights=zeros((capacity, capacity)),
        earlier=zeros(capacity),
        target=none,
        residuals=zeros(block),
        radius=zeros(()),
        converged=no,
        failed=no,
    )
    progress = _Milestone(products=none, value=zeros(()), residual=zeros(()) + jnp.inf)
    return _Iteration(basis, estimate, candidate=first, progress=progress, products=none)


def _make_room(search: _Iteration, keep: int) -> _Iteration:
    """Restart the basis if it is full."""
    last = search.estimate
    is_full = search.basis.size == len(last.values)
    shrink = functools.partial(restart, values=last.values, weights=last.weights, earlier=last.earlier, keep=keep)
    basis = run_if(is_full, shrink, search.basis)
    # After a restart, the Ritz vectors are the basis itself.
    weights = jnp.where(is_full, jnp.eye(len(last.values), dtype=last.weights.dtype), last.weights)
    return search._replace(basis=basis, estimate=last._replace(weights=weights))


def _assess(search: _Iteration, k: int, goal: Goal) -> tuple[_Estimate, PyTree, _Milestone]:
    """Find the Ritz pairs, the residual to add next, and the progress made."""
    last, block = search.estimate, len(search.estimate.residuals)
    values, weights = rayleigh_ritz(search.basis)
    top = values[:block]
    radius = jnp.maximum(last.radius, jnp.max(jnp.abs(values)))
    errors = residual_vectors(search.basis, top, weights[:block], radius)
    residuals = jnp.where(radius > 0, radius, 1) * jnp.sqrt(stacks.dots(errors, errors))
    allowed = goal.allowed(top, radius)
    pending = residuals > allowed + jnp.maximum(top[k - 1] - top, 0)
    target = jnp.argmax(jnp.where(pending, residuals, -1)).astype(jnp.int32)
    candidate = stacks.take(errors, target)
    # A residual is orthogonal to the basis, but for noise in the products or an operator that is not symmetric.
    asymmetry = jnp.linalg.norm(jnp.where(search.basis.used, stacks.dots(search.basis.vectors, candidate), 0))
    failed = ~(asymmetry <= jnp.maximum(goal.tol, goal.rounding))
    converged = ~pending.any() & jnp.isfinite(residuals).all()
    estimate = _Estimate(values, weights, last.weights[last.target], target, residuals, radius, converged, failed)

    now = _Milestone(search.products, top.sum(), jnp.sum(residuals, where=pending))
    has_risen = now.value > search.progress.value + allowed[:k].sum()
    has_sharpened = now.residual < 0.9 * search.progress.residual
    return estimate, candidate, optax.tree.where(has_risen | has_sharpened, now, search.progress)
