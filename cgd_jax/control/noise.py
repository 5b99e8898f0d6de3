"""The scale of the base's steps when the batch changes: small enough for the curvature, and for the noise."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from cgd_jax.control.gauges import Gauges, blend
from cgd_jax.control.response import Response

# The first four, and the weights in `after_batch`, were fitted to the held-out loss of small networks.
_REACH = 3.0  # in units of the radius
_DECAY = 0.6  # above a half, the squares of the steps have a finite sum, so a constant rate converges
_HEAD_START = 16  # steps' worth of noise counted beforehand, so that the first few cannot use up the reach
_RADIUS_PACE = 1.5
_RADIUS_RANGE = (1.5, 300.0)  # in Newton steps, for parameters that start at the origin or very far from it
_OUTLIER = 25  # times the mean noise is the most that one batch adds for good
_FORGOTTEN = 1e5  # times the recent noise is the most that the past counts for, or a steep start would stall the run


class Noise(NamedTuple):
    """What is known of the minibatch noise since `stabilize` took over. All are scalars."""

    steps: jax.Array
    radius: jax.Array  # a guess at the distance to a minimum
    mean: jax.Array  # squared distance that one batch's noise moves the run in the end, at the present scale
    recent: jax.Array  # the same, over the last few steps
    usual_pull: jax.Array  # mean size of `pull` in `after_batch`
    trend: jax.Array  # near 1 while every batch pulls onward, and near −1 while every batch pulls back


def first_noise(size: jax.Array, gauges: Gauges) -> Noise:
    """A network learns by moving about as far as its weights are long, so `size`, their norm, is the first radius."""
    low, high = (multiple * gauges.newton_length for multiple in _RADIUS_RANGE)
    zero = jnp.zeros_like(size)
    return Noise(zero + 1, jnp.nan_to_num(jnp.clip(size, low, high)), zero, zero, zero, zero)


def after_batch(
    noise: Noise, gauges: Gauges, response: Response, jitter: jax.Array, pull: jax.Array
) -> tuple[Noise, jax.Array]:
    """Take in a batch, and find the load: by how many times the present scale is too large.

    The load is the sum of a term for curvature and one for noise, as in the best step size for a smooth
    convex loss, 1 / (L + σ√t / D). The noise is a mean over the whole run, so the scale does not rise to
    undo a decaying schedule, nor to chase a vanishing loss, which overfits.

    Args:
        noise: What was known before.
        gauges: The recent trials.
        response: The base's.
        jitter: The square of the change of the base's step since the last batch, at the present scale.
        pull: The descent that this batch would gain by going on the way that the run has come.
    """
    t = noise.steps
    kick = jitter * response.persistence / (1 - response.momentum)
    lasting = jnp.where(noise.mean > 0, jnp.minimum(kick, _OUTLIER * noise.mean), kick)
    recent = blend(noise.recent, lasting, t)
    mean = jnp.minimum(noise.mean + (lasting - noise.mean) / t, _FORGOTTEN * recent)
    usual_pull = blend(noise.usual_pull, jnp.abs(pull), t)
    trend = noise.trend + (jnp.clip(jnp.nan_to_num(pull / usual_pull), -3, 3) - noise.trend) / 20
    # The cube ignores the weak trends of ordinary training, and corrects a radius that is far off.
    radius = jnp.nan_to_num(noise.radius * jnp.exp(_RADIUS_PACE * trend**3 / (t + 30)))

    curvature_load = (0.8 + 0.3 * response.momentum) * jnp.abs(gauges.bend) / gauges.gross
    horizon = t + _HEAD_START
    noise_load = jnp.sqrt(mean + (kick - lasting) / horizon) * horizon**_DECAY / (_REACH * radius)
    warm_up = (t + 5) / (t + 14)
    load = (jnp.nan_to_num(curvature_load) + jnp.nan_to_num(noise_load)) / warm_up
    return Noise(t + 1, radius, mean, recent, usual_pull, trend), load


def rescaled_noise(noise: Noise, factor: jax.Array) -> Noise:
    """The same noise, for steps `factor` times as long."""
    return noise._replace(mean=factor**2 * noise.mean, recent=factor**2 * noise.recent)
