"""The limiter's rules, one function each. All work on scalars. docs/stabilize.md tells how they fit together."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from cgd_jax.control.step_readings import WINDOW, typical_travel

Scalar = jax.Array

SPAN = 4  # long-term means and records cover the last 1 / SPAN of the run, so that they suit a run of any length
FORGETTING = 6  # a new gain of a sixth of all the gain so far divides the age by e
FULL_EVIDENCE = 1 / 3  # a gradient this long, beside the longest, counts as a whole step. Steady noise stays above it
GROWTH = 0.15  # the share of the weights' growth that counts as size. With all, a large rate would raise its own limit
NEAR_ZERO = 0.3  # the first size per gain, below which weights started near zero. Usual initial weights are above 1
SIZE_PER_GAIN = 5  # as in a freshly initialised network. Weights that start near zero are lent this size
LOAN_STEPS = 40  # until half of that loan is called in, since by then the weights have a size of their own
EXCUSED = 0.6  # of the travel that fresh gradients agree with. With all, a steady slope would lift the limit
TRUST_GAIN = 30  # on the agreement, which is near 0 at the best rate and near −0.05 at four times that rate
TRUST_RANGE = (0.5, 4)  # with less, a run that had overshot could not come back. With more, it would overshoot
FIRST_BATCHES = 10  # which show the loss at the start
REGRET_GAIN = 3  # so a run that has lost a third of its first loss to noise keeps 1 / e of its budget
HEAD_START = 0.3  # more travel that is left alone during the warm-up, since a short run is best at a high rate
RAMP_STEPS = 40  # a base that warms up, and reaches the ceiling sooner than this, is on its way to far above it
STEEPNESS = 3  # of the fall from the ceiling to the target. It has no jump, which noise would cross to and fro
LASTING = 6  # an excess is remembered in full once it has lasted for about 1 / LASTING of the run
RECOVERY = 1.1  # per step. A scale that followed each gradient closely would bias the steps, and could cycle
SPIKE = 5  # neither noise nor a schedule makes a step this many times longer than all recent ones
SPIKE_END = 1.5  # a spike lasts until the steps are back to this multiple, so that one short step does not end it


class Settings(NamedTuple):
    """The keywords of `stabilize`, which explains them."""

    target: float
    slack: float
    warm_up: float
    loss_budget: float
    outlier: float


def long_mean(mean: Scalar, value: Scalar, t: Scalar) -> Scalar:
    """The mean over the last part of the run, after one more value."""
    return mean + SPAN / (t + SPAN) * (value - mean)


def long_record(record: Scalar, value: Scalar, t: Scalar) -> Scalar:
    """The largest value in the last part of the run, after one more."""
    return jnp.maximum(t / (t + SPAN) * record, value)


def warmed(t: Scalar, warm_up: float) -> Scalar:
    """The share of the target that applies at step t. Attention does not recover from a fast start."""
    return (t + 1) / (t + 1 + warm_up)


def evidence(gradient: Scalar, longest: Scalar) -> Scalar:
    """The share of a step that a batch counts as. Where rare batches hold the signal, the others tell nothing."""
    return jnp.minimum(gradient / (FULL_EVIDENCE * longest), 1)


def rejuvenate(age: Scalar, new_gain: Scalar, gain: Scalar) -> Scalar:
    """New progress makes the run young again, by its share of all progress. That reopens the limit for new data."""
    return age * jnp.exp(-FORGETTING * new_gain / gain)


def weight_size(initial: Scalar, present: Scalar, first_size: Scalar, gain: Scalar, t: Scalar) -> Scalar:
    """The size against which travel is measured, from Σ|gᵢθᵢ| for the initial and the present weights.

    Weights that start near zero have to grow, so all their growth counts, and at first the gain lends them a size.
    """
    near_zero = jnp.maximum(1 - first_size / (NEAR_ZERO * gain), 0)
    grown = initial + (GROWTH + (1 - GROWTH) * near_zero) * (present - initial)
    loan = SIZE_PER_GAIN * gain * LOAN_STEPS / (t + LOAN_STEPS)
    return grown + near_zero * loan + jnp.finfo(t.dtype).tiny


def counted_path(path: Scalar, agreed: Scalar) -> Scalar:
    """The length of the path, less most of the part that fresh gradients agree with."""
    return path - EXCUSED * jnp.clip(agreed, 0, path)


def trust(agreement: Scalar) -> Scalar:
    """A factor on the limit. Fresh gradients favour the way travelled if the rate is low, and point back if high."""
    return jnp.clip(1 + TRUST_GAIN * agreement, *TRUST_RANGE)


def loss_at_stake(last: Scalar, loss: Scalar, mean_gain: Scalar, t: Scalar) -> Scalar:
    """The largest of the first losses. It is infinite once the run shows that there is more than that to gain.

    A later rise does not count, or steps that are too long would make room for longer ones.
    """
    largest = jnp.where(t < FIRST_BATCHES, jnp.maximum(last, loss), last)
    is_floor = (loss >= -(jnp.finfo(loss.dtype).eps ** 0.5) * largest) & (mean_gain <= largest)
    return jnp.where(is_floor, largest, jnp.inf)


def loss_limit(at_stake: Scalar, mean_size: Scalar, mean_pull: Scalar, budget: float) -> Scalar:
    """The travel that changes the loss by `budget` times all that is at stake. It binds in pretrained networks.

    It shrinks while the gradients point back to the start.
    """
    regret = jnp.clip(-mean_pull / at_stake, 0, 1 / 2)  # one rare batch can point back by far more
    least = jnp.finfo(at_stake.dtype).eps ** 0.5  # shorter steps could be lost in rounding, and never show a gain
    return jnp.fmax(budget * at_stake / mean_size * jnp.exp(-REGRET_GAIN * regret), least)


def opening_ceiling(ceiling: Scalar, trusted: Scalar, warmth: Scalar, first_step: Scalar, t: Scalar) -> Scalar:
    """The ceiling of a network that has little to lose: it has no warm-up, unless the base has, and a head start."""
    ramp = jnp.minimum((t + 1) / RAMP_STEPS + WINDOW * first_step, 1)
    return ramp * (ceiling + HEAD_START * (1 - warmth) * jnp.maximum(trusted, 1))


def wanted_scale(travel: Scalar, target: Scalar, ceiling: Scalar) -> Scalar:
    """At least 1 up to the ceiling. Far above it, the scale that brings the travel down to the target."""
    return jnp.maximum(target / travel, (ceiling / travel) ** STEEPNESS)


def release(age: Scalar, trusted: Scalar, warmth: Scalar, oscillation: Scalar) -> Scalar:
    """The factor by which the held scale may rise in one step.

    After the warm-up it grows about as √age: enough to undo a false alarm, but not a schedule's decay.
    """
    power = trusted / 2 + WINDOW * ((1 - warmth) ** 2 - oscillation)
    return (1 + 1 / (age + WINDOW)) ** power


def oscillation(step: Scalar, path: Scalar) -> Scalar:
    """From 0 to 1. A step is longer than the path if each undoes the last, which travel alone would not show."""
    return jnp.clip(step / path - 1, 0, 1)


def hold(held: Scalar, scale: Scalar, seen: Scalar) -> Scalar:
    """The held scale sinks towards the one in use. So a brief excess is cut while it lasts, and then forgotten."""
    return held * (scale / held) ** jnp.minimum(LASTING / (seen + LASTING), 1)


def cut_spike(
    step: Scalar, longest: Scalar, last_cut: Scalar, scale: Scalar, age: Scalar, t: Scalar
) -> tuple[Scalar, Scalar]:
    """The factor that cuts an outlying step to the usual length, and the new `longest` step."""
    usual = jnp.maximum(longest, typical_travel(age) / (SPIKE * scale))
    is_spike = (t > WINDOW) & (step > jnp.where(last_cut < 1, SPIKE_END, SPIKE) * usual)
    longest = jnp.where(is_spike, usual * (1 + SPAN / t), jnp.maximum((1 - 1 / WINDOW) * longest, step))
    return jnp.where(is_spike, usual / step, 1), longest
