"""Sharpness for one sample, where the Hessian is a diagonal matrix plus one of rank one.

With poles ±r·xᵢ and masses 2(xᵢw±ᵢ)², the top eigenvalue is the root of Σ mass/(S − pole) = 1 that lies
above every pole. All of this is straight-line code, so that a grid of runs compiles to vector loops.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from cgd_jax.diagonal.model import Weights

# The error is squared by each refinement. Random masses over eight decades need eight to reach rounding.
FULL_PRECISION = 10


class RankOne(NamedTuple):
    """Each feature has a pole at `height` with mass `upper`, and one at `-height` with mass `lower`."""

    height: jax.Array
    upper: jax.Array
    lower: jax.Array
    is_top: jax.Array


def rank_one_hessian(x: jax.Array, r: jax.Array, weights: Weights, eta: jax.Array | float) -> RankOne:
    """η times the Hessian, for the sample `x` with the residual `r`."""
    pole = eta * x * r
    plus, minus = (2 * eta * x * x * (w * w) for w in weights)
    is_top = jnp.abs(x) == jnp.max(jnp.abs(x))
    return RankOne(jnp.abs(pole), jnp.where(pole > 0, plus, minus), jnp.where(pole > 0, minus, plus), is_top)


def top_eigenvalue(hessian: RankOne, refinements: int = FULL_PRECISION) -> jax.Array:
    """A lower bound that converges quadratically, by the fixed-weight method of LAPACK's `dlaed4`.

    The top pole is kept exact. The others are replaced by one pole that has their value and slope at the
    current estimate, which leaves a quadratic equation.
    """
    top = jnp.max(hessian.height)
    top_mass = jnp.sum(jnp.where(hessian.is_top, hessian.upper, 0))
    masses = jnp.concatenate([jnp.where(hessian.is_top, 0, hessian.upper), hessian.lower])
    depths = jnp.concatenate([top - hessian.height, top + hessian.height])
    precision = jnp.finfo(top.dtype)
    least = precision.eps * top + precision.tiny  # an estimate on a pole would divide by zero
    excess = top_mass + jnp.sum(masses) + least  # of the eigenvalue over the top pole: first, a bound from above
    for _ in range(refinements):
        nearness = 1 / (depths + excess)
        value = jnp.sum(masses * nearness)
        distance = value / (jnp.sum(masses * nearness * nearness) + precision.tiny)
        depth = jnp.maximum(distance - excess, 0)
        half = (top_mass + value * distance - depth) / 2
        excess = jnp.maximum(half + jnp.sqrt(half * half + top_mass * depth), least)
    return top + excess


def exceeds(hessian: RankOne, level: float) -> jax.Array:
    """Whether the top eigenvalue is above `level`. This needs no root, so it is exact."""
    below, above = level - hessian.height, level + hessian.height
    secular = jnp.sum((hessian.upper * above + hessian.lower * below) / (below * above))
    return (jnp.max(hessian.height) > level) | (secular > 1)
