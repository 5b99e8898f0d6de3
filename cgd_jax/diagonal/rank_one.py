"""Sharpness for one sample of one or two features, where the Hessian is diagonal plus rank one.

With poles ±r·xᵢ and residues 2(xᵢw±ᵢ)², the top eigenvalue is where f(S) = Σ residue/(S − pole) falls to 1, above
every pole. This is straight-line code with few divisions, so that a grid of runs compiles to vector loops.

Nothing here branches on the sign of r. XLA may compute r afresh, and round it differently, for each use.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from cgd_jax.diagonal.model import Weights

MOST_FEATURES = 2  # with more, the common denominator could overflow
NEWTON_STEPS = 3  # two leave errors of 2e-5 in some peaks


class Feature(NamedTuple):
    """One feature's part of f, which is plus/(S − pole) + minus/(S + pole)."""

    pole: jax.Array
    plus: jax.Array
    minus: jax.Array


class _Fraction(NamedTuple):
    """f = numerator/denominator, and the derivatives of both."""

    numerator: jax.Array
    denominator: jax.Array
    numerator_slope: jax.Array
    denominator_slope: jax.Array | float


def rank_one_hessian(x: jax.Array, r: jax.Array, weights: Weights, eta: jax.Array) -> list[Feature]:
    """η times the Hessian, for the sample `x` with the residual `r`."""
    gain = 2 * x * x * eta
    return list(map(Feature, x * (eta * r), gain * weights.plus**2, gain * weights.minus**2))


def top_estimate(hessian: list[Feature], threshold: float) -> jax.Array:
    """The top eigenvalue: always on the correct side of `threshold`, and precise at a run's peak.

    One value answers both questions, so that XLA needs one loop for them.
    """
    estimate, f = _newton_estimate(hessian), _secular(hessian, threshold)
    is_above = (_top_pole(hessian) > threshold) | (f.numerator > f.denominator)
    past_threshold = threshold * (1 + jnp.finfo(estimate.dtype).eps)
    return jnp.where(is_above == (estimate > threshold), estimate, jnp.where(is_above, past_threshold, threshold))


def _newton_estimate(hessian: list[Feature]) -> jax.Array:
    """A lower bound that is tight where the residues outweigh the poles, as they do at a peak.

    It is Newton's method on 1/f, which is concave, and linear if one pole holds all the residue.
    """
    top = _top_pole(hessian)
    least = top * (1 + jnp.finfo(top.dtype).eps ** (2 / 3))  # nearer to a pole, f is lost in rounding
    estimate = bound = top + sum(plus + minus for _, plus, minus in hessian)
    for _ in range(NEWTON_STEPS):
        level = jnp.where(estimate > least, estimate, least)
        f = _secular(hessian, level)
        estimate = level + f.numerator * (f.numerator - f.denominator) / (
            f.numerator * f.denominator_slope - f.denominator * f.numerator_slope
        )
    return jnp.where(estimate < bound, estimate, bound)  # residues that underflow give NaN, but then the bound is exact


def _top_pole(hessian: list[Feature]) -> jax.Array:
    return functools.reduce(jnp.maximum, [jnp.abs(feature.pole) for feature in hessian])


def _secular(hessian: list[Feature], level: jax.Array | float) -> _Fraction:
    def add(a: _Fraction, b: _Fraction) -> _Fraction:
        return _Fraction(
            a.numerator * b.denominator + b.numerator * a.denominator,
            a.denominator * b.denominator,
            a.numerator_slope * b.denominator
            + b.numerator_slope * a.denominator
            + (a.numerator + b.numerator) * 2 * level,
            (a.denominator + b.denominator) * 2 * level,
        )

    def part(pole: jax.Array, plus: jax.Array, minus: jax.Array) -> _Fraction:
        near, far = level - pole, level + pole
        return _Fraction(plus * far + minus * near, near * far, plus + minus, 2 * level)

    return functools.reduce(add, [part(*feature) for feature in hessian])
