"""The three-term Lanczos recurrence on pytrees. It holds three vectors, however long it runs.

From a random start it bounds the top eigenvalue from both sides. If one of its polynomials pⱼ is negative at some
level, an eigenvalue lies above that level. While they are all positive, the start's squared component along the
eigenvectors above the level is at most 1/Σpⱼ(level)², the Christoffel function. For n parameters that component
would be about 1/n. Both bounds survive the loss of orthogonality, so no basis is kept.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from cgd_jax._core import PyTree, trees
from cgd_jax.curvature.products import Operator

# A random direction is close enough to orthogonal to an eigenvector to overlook it about this often.
MISS_PROBABILITY = 1e-3
_LADDER_BITS = 10
_RUNGS = 2**_LADDER_BITS  # the number of levels at which the polynomials are followed
_LEAST_RUNGS = 32  # With fewer than this between the bounds, a finer ladder would save products.


class Goal(NamedTuple):
    """When a solver stops."""

    tol: Any  # the error allowed in an eigenvalue, relative to it
    rounding: float  # the error of a product, relative to the operator's norm
    max_products: Any

    def allowed(self, values: jax.Array, radius: jax.Array) -> jax.Array:
        """The error allowed in each value, for an operator of norm `radius`."""
        return jnp.maximum(self.tol * jnp.abs(values), self.rounding * radius)


class Recurrence(NamedTuple):
    """After a step, A·previous = α·previous + β·vector + the last β times the vector before."""

    previous: PyTree
    vector: PyTree
    alpha: jax.Array
    beta: jax.Array

    @classmethod
    def first(cls, start: PyTree) -> "Recurrence":
        """The recurrence before its first step, from a vector with entries of order one."""
        length = jnp.sqrt(trees.dot(start, start))
        zero = jnp.zeros_like(length)
        return cls(optax.tree.zeros_like(start), optax.tree.scale(1 / length, start), zero, zero)

    def next(self, operator: Operator, project: Callable[[PyTree], PyTree] = lambda x: x) -> "Recurrence":
        """Take one product. `project` keeps the vectors in a subspace."""
        image = operator(self.vector)
        alpha = trees.dot(self.vector, image)
        # The rest is in units of the operator's size, so that one pass finds its length without overflow or underflow.
        unit = jnp.abs(alpha) + self.beta
        unit = jnp.where(unit > 0, unit, 1)
        # XLA would copy the sum that gives α into the kernel of every leaf, but it never copies a quotient.
        along, behind = alpha / unit, self.beta / unit
        rest = jax.tree.map(lambda w, v, u: w / unit - along * v - behind * u, image, self.vector, self.previous)
        rest = project(rest)
        length = jnp.sqrt(trees.dot(rest, rest))
        vector = optax.tree.scale(jnp.where(length > 0, 1 / length, 0), rest)
        return Recurrence(self.vector, vector, alpha, length * unit)


class Polynomials(NamedTuple):
    """The Lanczos polynomials at one level, or at several."""

    levels: jax.Array
    newest: jax.Array
    ratio: jax.Array  # β times the one before, over the newest. Unlike them, it neither overflows nor underflows.
    sum_of_squares: jax.Array
    crossed: jax.Array  # A sign has changed, so there is an eigenvalue above the level.

    @classmethod
    def first(cls, levels: jax.Array) -> "Polynomials":
        ones = jnp.ones_like(levels)
        return cls(levels, ones, jnp.zeros_like(levels), ones, jnp.zeros_like(levels, bool))

    def next(self, alpha: jax.Array, beta: jax.Array) -> "Polynomials":
        pivot = self.levels - alpha - self.ratio
        # At β = 0 the Krylov space is invariant, so the Ritz values are exact and the pivot's sign decides.
        newest = jnp.where(beta == 0, jnp.inf, self.newest * (pivot / beta))
        ratio = beta * (beta / pivot)
        return Polynomials(self.levels, newest, ratio, self.sum_of_squares + newest**2, self.crossed | (pivot < 0))

    def rule_out(self, size: int) -> jax.Array:
        """Is an eigenvalue above the level ruled out, for a random start with `size` entries?"""
        return ~self.crossed & (self.sum_of_squares > size / MISS_PROBABILITY**2)

    def highest_crossed(self, at_least: jax.Array) -> jax.Array:
        return jnp.max(jnp.where(self.crossed, self.levels, at_least))


class TopValue(NamedTuple):
    """What `top_eigenvalue` found."""

    value: jax.Array  # NaN if a higher one could not be ruled out
    radius: jax.Array  # about the operator's norm
    products: jax.Array


class _TopBracket(NamedTuple):
    """The top eigenvalue is between `low` and `high`."""

    recurrence: Recurrence
    entries: jax.Array  # α and β of each step
    steps: jax.Array
    low: jax.Array
    earlier_low: jax.Array  # from before the last product
    high: jax.Array
    radius: jax.Array
    failed: jax.Array

    def is_tight(self, goal: Goal) -> jax.Array:
        # A value that is still rising must not pass, unless β = 0 shows that it can rise no further.
        low = jnp.where(self.recurrence.beta == 0, self.low, self.earlier_low)
        return ~self.failed & (self.high - low <= goal.allowed(self.low, self.radius))


def top_eigenvalue(operator: Operator, like: PyTree, goal: Goal, seed: jax.Array) -> TopValue:
    """The largest eigenvalue, once any above the allowed error is ruled out.

    The polynomials are followed on a ladder of levels between the two bounds, which each product brings closer. A new
    ladder means running through all the earlier steps again, and on a GPU each of those waits for the host. So one is
    built only when the bounds have closed in by a fixed factor, which happens a few times however many steps there are.
    """
    size = optax.tree.size(like)

    def is_open(bracket: _TopBracket) -> jax.Array:
        return ~bracket.is_tight(goal) & ~bracket.failed & (bracket.steps < goal.max_products)

    def is_resolved(carry: tuple[_TopBracket, Polynomials]) -> jax.Array:
        bracket, ladder = carry
        spacing = (ladder.levels[-1] - ladder.levels[0]) / _RUNGS
        is_covered = bracket.high <= ladder.levels[-1]
        width = jnp.maximum(bracket.high - bracket.low, goal.allowed(bracket.low, bracket.radius))
        return is_open(bracket) & is_covered & (width >= _LEAST_RUNGS * spacing)

    def step(carry: tuple[_TopBracket, Polynomials]) -> tuple[_TopBracket, Polynomials]:
        bracket, ladder = carry
        bracket = _after_product(bracket, operator, goal)
        ladder = ladder.next(bracket.recurrence.alpha, bracket.recurrence.beta)
        return _tightened(bracket, ladder, size), ladder

    def on_new_ladder(bracket: _TopBracket) -> _TopBracket:
        ladder = _ladder(bracket)
        return jax.lax.while_loop(is_resolved, step, (_tightened(bracket, ladder, size), ladder))[0]

    first = _first_bracket(trees.random_like(like, seed), goal.max_products)
    last = jax.lax.while_loop(is_open, on_new_ladder, first)
    return TopValue(jnp.where(last.is_tight(goal), _top_ritz_value(last), jnp.nan), last.radius, last.steps)


def _first_bracket(start: PyTree, max_products: int) -> _TopBracket:
    recurrence = Recurrence.first(start)
    zero = recurrence.beta
    huge = zero + jnp.finfo(zero.dtype).max / 4  # An infinite bracket could not be divided into rungs.
    entries = jnp.zeros((max_products, 2), zero.dtype)
    steps, failed = jnp.int32(0), jnp.array(False)
    return _TopBracket(recurrence, entries, steps, low=-huge, earlier_low=-huge, high=huge, radius=zero, failed=failed)


def _after_product(bracket: _TopBracket, operator: Operator, goal: Goal) -> _TopBracket:
    last = bracket.recurrence
    now = last.next(operator)
    low = jnp.maximum(bracket.low, now.alpha)  # α is a Rayleigh quotient.
    radius = jnp.maximum(bracket.radius, jnp.maximum(jnp.abs(low), jnp.hypot(now.alpha, now.beta)))
    # Noise, or an operator that is not symmetric, shows as a part along the vector before last.
    asymmetry = now.beta * trees.dot(now.vector, last.previous) * (last.beta / radius)
    failed = ~jnp.isfinite(now.beta) | (jnp.abs(asymmetry) > goal.allowed(radius, radius))
    entries = bracket.entries.at[bracket.steps].set(jnp.stack([now.alpha, now.beta]))
    return _TopBracket(now, entries, bracket.steps + 1, low, bracket.low, bracket.high, radius, failed)


def _tightened(bracket: _TopBracket, ladder: Polynomials, size: int) -> _TopBracket:
    """The bracket with the bounds that the ladder shows."""
    low = jnp.maximum(bracket.low, ladder.highest_crossed(bracket.low))
    # The first polynomial alone rules out this much. It stands in for an upper bound that has been overtaken.
    ceiling = low + bracket.radius * (size**0.5 / MISS_PROBABILITY)
    high = jnp.where(bracket.high > low, jnp.minimum(bracket.high, ceiling), ceiling)
    high = jnp.min(jnp.where(ladder.rule_out(size), jnp.minimum(ladder.levels, high), high))
    return bracket._replace(low=low, high=jnp.where(bracket.steps > 0, high, bracket.high))


def _ladder(bracket: _TopBracket) -> Polynomials:
    """The polynomials of all the steps so far, at levels that divide the bracket evenly."""
    depths = np.arange(_RUNGS, dtype=bracket.low.dtype)[::-1] / _RUNGS
    levels = bracket.high - depths * (bracket.high - bracket.low)

    def step(index: jax.Array, ladder: Polynomials) -> Polynomials:
        return ladder.next(*bracket.entries[index])

    return jax.lax.fori_loop(0, bracket.steps, step, Polynomials.first(levels))


def _top_ritz_value(bracket: _TopBracket) -> jax.Array:
    """The tridiagonal matrix's top eigenvalue, by ever finer ladders. `eigh` would need a size fixed in advance."""

    def narrow(_: int, bounds: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        low, high = bounds
        crossed = _ladder(bracket._replace(low=low, high=high)).highest_crossed(low)
        return crossed, crossed + (high - low) / _RUNGS

    rounds = jnp.finfo(bracket.low.dtype).nmant // _LADDER_BITS
    return jax.lax.fori_loop(0, rounds, narrow, (bracket.low, bracket.high))[0]
