"""What a run that has not converged does in its second half: a cycle, chaos, or a slow escape."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from cgd_jax.diagonal.matrix_free import cold_start
from cgd_jax.diagonal.model import Weights
from cgd_jax.diagonal.setting import Setting

LONGEST_PERIOD = 64
# Fractions of the residual's swing in one step. A near return settles the lag, and only a close one makes it a
# period. Otherwise a run that spirals in on a 2-cycle would show period 4 on the way.
NEAR, CLOSE = 1e-6, 1e-9
LEAST_KICK = 1e-6  # a smaller cycle may be made of rounding errors
# The tangent is kept in range by powers of two, which are exact and need no logarithm.
RESCALE = 2.0**24


class Tangent(NamedTuple):
    """A perturbation of the weights, whose true size is RESCALE**rescalings times larger."""

    vector: Weights
    rescalings: jax.Array


class Return(NamedTuple):
    """The search for the first return to `anchor`. `period` is 0 until it ends, and NaN if it fails."""

    anchor: Weights
    swing: jax.Array
    period: jax.Array


class Watch(NamedTuple):
    """`reach` is each weight's largest size in the third quarter of the run."""

    weights: Weights
    tangent: Tangent
    search: Return
    reach: Weights
    doubled: jax.Array


def underflow_noise(dtype: Any) -> float:
    """A dying weight never reaches zero: its updates underflow first, and it rattles about below this size."""
    return float(jnp.finfo(dtype).tiny) ** 0.9


def start_watch(setting: Setting, weights: Weights) -> Watch:
    """The watch at the run's halfway point."""
    zero = jnp.zeros_like(setting.eta)
    tangent = Tangent(Weights(*cold_start(setting.X)), zero)
    return Watch(weights, tangent, Return(weights, zero, zero), jax.tree.map(jnp.abs, weights), zero)


def watch_step(setting: Setting, watch: Watch, t: jax.Array, steps: jax.Array) -> Watch:
    """Step `t` of the `steps` that are watched."""
    weights, vector = jax.jvp(setting.descend, (watch.weights,), (watch.tangent.vector,))
    is_late = 2 * t >= steps
    reach = jax.tree.map(lambda most, w: jnp.where(is_late, most, jnp.maximum(most, jnp.abs(w))), watch.reach, weights)
    doubled = jnp.where(_any_outgrows(watch.weights, watch.reach, 2), 1, watch.doubled)
    lag = t - jnp.maximum(steps - 1 - LONGEST_PERIOD, steps // 2)
    search = _seek_return(setting, watch.search, watch.weights, lag)
    return Watch(weights, _rescaled(vector, watch.tangent), search, reach, doubled)


def findings(watch: Watch, steps: jax.Array) -> dict[str, jax.Array]:
    """The period or NaN, the Lyapunov exponent, and whether a weight is still on its way up."""
    size = jnp.linalg.norm(jnp.stack(watch.tangent.vector))
    steps = jnp.where(steps > 0, steps.astype(size.dtype), jnp.nan)
    return {
        "period": jnp.where(watch.search.period > 0, watch.search.period, jnp.nan),
        "lyapunov": (jnp.log(size) + watch.tangent.rescalings * jnp.log(RESCALE)) / steps,
        "doubled": watch.doubled,
    }


def _rescaled(vector: Weights, before: Tangent) -> Tangent:
    size = jnp.sum(jnp.abs(before.vector.plus) + jnp.abs(before.vector.minus))
    is_large, is_small = size > RESCALE, size < 1 / RESCALE
    factor = jnp.where(is_large, 1 / RESCALE, jnp.where(is_small, RESCALE, 1))
    return Tangent(jax.tree.map(lambda v: factor * v, vector), before.rescalings + is_large - is_small)


def _seek_return(setting: Setting, search: Return, weights: Weights, lag: jax.Array) -> Return:
    """`weights` comes `lag` steps after the anchor."""
    gap = setting.relative_residual(weights) - setting.relative_residual(search.anchor)
    distance = jnp.sum(jnp.abs(gap))
    swing = jnp.where(lag == 1, jnp.where(setting.kick(gap) > LEAST_KICK, distance, 0), search.swing)
    has_returned = (lag > 1) & (search.period == 0) & (distance < NEAR * search.swing)
    # However small a weight is, it will end the cycle if it grows by more than the cycle is still settling.
    grows = _any_outgrows(weights, search.anchor, 1 + 1e-12 + 10 * setting.kick(gap))
    verdict = jnp.where((distance < CLOSE * search.swing) & ~grows, lag, jnp.nan)
    anchor = jax.tree.map(lambda new, old: jnp.where(lag == 0, new, old), weights, search.anchor)
    return Return(anchor, swing, jnp.where(has_returned, verdict, search.period))


def _any_outgrows(weights: Weights, bounds: Weights, factor: jax.Array | float) -> jax.Array:
    noise = underflow_noise(weights.plus.dtype)
    return jnp.any(jnp.abs(jnp.stack(weights)) > factor * jnp.abs(jnp.stack(bounds)) + noise)
