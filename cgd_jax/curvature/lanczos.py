"""The three-term Lanczos recurrence on pytrees. It holds three vectors, however long it runs.

From a random start it bounds the top eigenvalue from both sides. The top Ritz value is below it.
And while its polynomials pⱼ are positive at some level, the start's squared component along all eigenvectors
above that level is at most 1/Σpⱼ(level)², the Christoffel function. For n parameters that component would be
about 1/n. Both bounds survive the loss of orthogonality, so no basis is kept.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from cgd_jax._core import PyTree, trees
from cgd_jax.curvature.numpy_or_jax import dot, namespace
from cgd_jax.curvature.products import Operator

# A random direction is close enough to orthogonal to an eigenvector to overlook it about this often.
MISS_PROBABILITY = 1e-3
_SECTION_BITS = 6  # each round of multisection cuts a Ritz value's bracket into 2⁶ parts


class Goal(NamedTuple):
    """When a solver stops."""

    tol: Any  # the error allowed in an eigenvalue, relative to it
    rounding: float  # the error of a product, relative to the operator's norm
    max_products: Any

    def allowed(self, values: jax.Array, radius: jax.Array) -> jax.Array:
        """The error allowed in each value, for an operator of norm `radius`."""
        return namespace(values).maximum(self.tol * abs(values), self.rounding * radius)


class Recurrence(NamedTuple):
    """After a step: A·previous = α·previous + β·vector + the last β times the vector before."""

    previous: PyTree
    vector: PyTree
    alpha: jax.Array
    beta: jax.Array


class Polynomials(NamedTuple):
    """The Lanczos polynomials at one level, or at several."""

    newest: jax.Array
    ratio: jax.Array  # β times the one before, over the newest. Unlike them, it neither overflows nor underflows
    sum_of_squares: jax.Array
    crossed: jax.Array  # a sign has changed: there is an eigenvalue above the level

    @classmethod
    def first(cls, levels: jax.Array) -> "Polynomials":
        xp = namespace(levels)
        return cls(xp.ones_like(levels), xp.zeros_like(levels), xp.ones_like(levels), xp.zeros_like(levels, bool))

    def next(self, levels: jax.Array, alpha: jax.Array, beta: jax.Array) -> "Polynomials":
        pivot = levels - alpha - self.ratio
        # At β = 0 the Krylov space is invariant, so the Ritz values are exact and the pivot's sign decides.
        newest = namespace(beta).where(beta == 0, np.inf, self.newest * (pivot / beta))
        return Polynomials(newest, beta * (beta / pivot), self.sum_of_squares + newest**2, self.crossed | (pivot < 0))

    def rule_out(self, size: int) -> jax.Array:
        """Is an eigenvalue above the level ruled out, for a random start with `size` entries?"""
        return ~self.crossed & (self.sum_of_squares > size / MISS_PROBABILITY**2)


def begin(start: PyTree) -> Recurrence:
    """The recurrence before its first step, from a vector with entries of order one."""
    xp = namespace(start)
    length = xp.sqrt(dot(start, start))
    zero = xp.zeros_like(length)
    return Recurrence(jax.tree.map(xp.zeros_like, start), optax.tree.scale(1 / length, start), zero, zero)


def advance(operator: Operator, last: Recurrence, project: Callable[[PyTree], PyTree] = lambda x: x) -> Recurrence:
    """Take one product. `project` keeps the vectors in a subspace."""
    xp, image = namespace(last.beta), operator(last.vector)
    alpha = dot(last.vector, image)
    # In units of the operator's size, so that one pass finds the length without overflow or underflow.
    unit = abs(alpha) + last.beta
    unit = xp.where(unit > 0, unit, 1)
    # Divided out here: XLA would copy the sum that gives α into the kernel of every leaf, but never a quotient.
    along, behind = alpha / unit, last.beta / unit
    rest = project(jax.tree.map(lambda w, v, u: w / unit - along * v - behind * u, image, last.vector, last.previous))
    length = xp.sqrt(dot(rest, rest))
    return Recurrence(last.vector, optax.tree.scale(xp.where(length > 0, 1 / length, 0), rest), alpha, length * unit)


class TopValue(NamedTuple):
    """What `top_eigenvalue` found."""

    value: jax.Array  # NaN if a higher one could not be ruled out
    radius: jax.Array  # about the operator's norm
    products: jax.Array


class _Search(NamedTuple):
    recurrence: Recurrence
    entries: jax.Array  # (α, β) of each step
    steps: jax.Array
    value: jax.Array
    radius: jax.Array
    certified: jax.Array
    failed: jax.Array


def top_eigenvalue(operator: Operator, like: PyTree, goal: Goal, seed: jax.Array) -> TopValue:
    """The largest eigenvalue, once any above the allowed error is ruled out."""

    def step(last: _Search) -> _Search:
        now = advance(operator, last.recurrence)
        entries, steps = last.entries.at[last.steps].set(jnp.stack([now.alpha, now.beta])), last.steps + 1
        # The level is from before this step, so that a value that is still rising cannot pass.
        level = last.value + goal.allowed(last.value, last.radius)
        value, at_level = _top_ritz_value(
            entries, steps, jnp.maximum(last.value, now.alpha), last.recurrence.beta, level
        )
        radius = jnp.maximum(last.radius, jnp.maximum(jnp.abs(value), jnp.hypot(now.alpha, now.beta)))
        # Noise, or an operator that is not symmetric, shows as a part along the vector before last.
        asymmetry = now.beta * trees.dot(now.vector, last.recurrence.previous) * (last.recurrence.beta / radius)
        failed = ~jnp.isfinite(now.beta) | (jnp.abs(asymmetry) > goal.allowed(radius, radius))
        certified = at_level.rule_out(optax.tree.size(like)) | (now.beta == 0)
        return _Search(now, entries, steps, value, radius, certified & ~failed, failed)

    first = begin(trees.random_like(like, seed))
    zero, no = first.beta, jnp.array(False)
    search = _Search(first, jnp.zeros((goal.max_products, 2), zero.dtype), jnp.int32(0), zero - jnp.inf, zero, no, no)
    search = jax.lax.while_loop(lambda s: ~s.certified & ~s.failed & (s.steps < goal.max_products), step, search)
    return TopValue(jnp.where(search.certified, search.value, jnp.nan), search.radius, search.steps)


def _top_ritz_value(
    entries: jax.Array, steps: jax.Array, low: jax.Array, width: jax.Array, level: jax.Array
) -> tuple[jax.Array, Polynomials]:
    """The tridiagonal matrix's top eigenvalue, which is within `width` above `low`, and the polynomials at `level`.

    By multisection on the polynomials' signs (a Sturm sequence), because `eigh` needs a size that is fixed in advance.
    """
    parts = 2**_SECTION_BITS
    fractions = np.arange(1, parts + 1, dtype=entries.dtype) / parts

    def narrow(
        _round: int, carry: tuple[jax.Array, jax.Array, Polynomials]
    ) -> tuple[jax.Array, jax.Array, Polynomials]:
        low, width, _ = carry
        levels = jnp.where(fractions < 1, low + width * fractions, level)
        found = jax.lax.fori_loop(0, steps, lambda j, p: p.next(levels, *entries[j]), Polynomials.first(levels))
        low = jnp.max(jnp.where(found.crossed & (fractions < 1), levels, low))
        return low, width / parts, jax.tree.map(lambda lanes: lanes[-1], found)

    rounds = jnp.finfo(entries.dtype).nmant // _SECTION_BITS + 1
    value, _, at_level = jax.lax.fori_loop(0, rounds, narrow, (low, width, Polynomials.first(level)))
    return value, at_level
