"""Running means of the trials of `stabilize`, and the signs of trouble that they show."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from cgd_jax.control.probe import Point, Trial
from cgd_jax.control.response import Response

SPELL = 20  # steps for which one piece of evidence counts
_SMOOTHING = 0.1
_THRASHING = 0.95  # mean bend over gross slope at which SGD does no more than fit each batch's noise
_SCRAMBLING = 0.015  # on small networks, passed between one and three times the best constant rate


class Gauges(NamedTuple):
    """Scalars. The first three are means over the last few trials, restated at the present scale."""

    gross: jax.Array
    bend: jax.Array
    square: jax.Array
    steps: jax.Array
    recent_value: jax.Array  # mean loss of the last few steps
    past_value: jax.Array  # mean loss of about the last quarter of the run
    low_value: jax.Array  # the range of the loss over the first steps
    high_value: jax.Array

    @property
    def newton_length(self) -> jax.Array:
        """The length of a Newton step along the recent steps."""
        return jnp.sqrt(self.square) * self.gross / jnp.abs(2 * self.bend)


def blend(mean: jax.Array, sample: jax.Array, count: jax.Array) -> jax.Array:
    """The mean of the last few samples, of which this is number `count`."""
    return mean + jnp.maximum(_SMOOTHING, 1 / count) * (sample - mean)


def after_trial(gauges: Gauges, point: Point, trial: Trial) -> Gauges:
    """Take in a step, which must be at the present scale."""
    steps = gauges.steps + 1
    early = steps <= SPELL
    low, high = (jnp.where(steps == 1, point.value, bound) for bound in (gauges.low_value, gauges.high_value))
    return Gauges(
        gross=blend(gauges.gross, trial.gross, steps),
        bend=blend(gauges.bend, trial.bend, steps),
        square=blend(gauges.square, trial.square, steps),
        steps=steps,
        recent_value=blend(gauges.recent_value, point.value, (steps + 3) / 4),
        past_value=gauges.past_value + (point.value - gauges.past_value) * 4 / (steps + 3),
        low_value=jnp.where(early, jnp.minimum(low, point.value), low),
        high_value=jnp.where(early, jnp.maximum(high, point.value), high),
    )


def rescaled_gauges(gauges: Gauges, factor: jax.Array) -> Gauges:
    """The same means, for steps `factor` times as long."""
    return gauges._replace(gross=factor * gauges.gross, bend=factor**2 * gauges.bend, square=factor**2 * gauges.square)


def cycling(gauges: Gauges, point: Point) -> jax.Array:
    """Whether a run on one batch swings to and fro and no longer gets anywhere."""
    swings = gauges.bend > jnp.maximum(gauges.gross / 4, 10 * point.rounding)
    stalled = gauges.past_value - gauges.recent_value < gauges.bend / 100
    return swings & stalled & (gauges.steps > 5 * SPELL)


def crawling(gauges: Gauges) -> jax.Array:
    """Whether steps are under a hundredth of Newton's. Adam's are for long after it has met a steep slope."""
    return (jnp.abs(gauges.bend) < gauges.gross / 200) & (gauges.steps > 5 * SPELL)


def climbing(gauges: Gauges) -> jax.Array:
    """Whether the loss is far above where it began. Under noise, momentum can diverge by steps that all pass."""
    return gauges.recent_value > gauges.high_value + 2 * (gauges.high_value - gauges.low_value)


def thrashing(gauges: Gauges) -> jax.Array:
    """Whether the mean step on minibatches is at the edge of stability."""
    return gauges.bend > _THRASHING * gauges.gross


def scrambling(gauges: Gauges, response: Response, size: jax.Array, first_size: jax.Array) -> jax.Array:
    """Whether steps that bend have lately moved the weights by much of their own length, `size`.

    A network does not recover from that, though its loss stays finite. A model that starts within a
    Newton step or so of the origin is not one, and its length is no measure of anything.
    """
    travelled = (jnp.minimum(gauges.steps, 100) + 4) * response.persistence * gauges.square / size**2
    return (travelled * gauges.bend > _SCRAMBLING * gauges.gross) & (first_size > gauges.newton_length / 2)
