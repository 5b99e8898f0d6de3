"""The feedback loop of `stabilize`: when to step in, how far to scale the base's steps, and when to let go."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from cgd_jax.control.probe import NEWTON, Point, Search

_SMOOTHING = 0.1  # of the running means
_SPELL = 20  # steps for which one piece of evidence counts
_FIRST_SCALE = 0.25  # of the first step that passes, since momentum has yet to build up
_THRASHING = 0.2  # mean bend over mean descent at which momentum under noise does more harm than good
_OPTIMISM = 0.2  # a step that is neither long nor short grows, or long runs would anneal too soon
_JAMMED = 1 / 16  # of the scale: secant steps so much shorter have met a kink, not curvature


class Governor(NamedTuple):
    """What the loop remembers. All are scalars."""

    moved_for: jax.Array  # steps taken in all
    engaged_for: jax.Array  # steps since the base first failed, or 0 while it runs free
    noisy_for: jax.Array  # steps for which the batch is still taken to change
    jammed_for: jax.Array  # steps until secants are tried again
    calm_for: jax.Array  # secant steps in a row at which the base's own rate would have done
    scale: jax.Array  # the multiple of the base's step to take
    last_share: jax.Array
    allowance: jax.Array  # the bend that recent descents excuse
    mean_descent: jax.Array
    mean_gross: jax.Array
    mean_bend: jax.Array
    recent_value: jax.Array  # mean loss of the last few steps
    past_value: jax.Array  # mean loss of about the last quarter of the run
    usual_gain: jax.Array  # mean size of `gain` in `after_scaled_step`
    expected: jax.Array  # the loss at the next step, if the batch is the same
    tolerance: jax.Array  # how near to `expected` counts as the same


def free_governor(dtype: jnp.dtype) -> Governor:
    """The governor at the start. No two fields share a buffer, so that the state can be donated."""
    starts = {"scale": 1, "last_share": 1, "tolerance": jnp.inf}
    return Governor(
        *(jnp.full((), starts.get(name, 0), jnp.int32 if name.endswith("_for") else dtype) for name in Governor._fields)
    )


def notice_batch(governor: Governor, point: Point) -> Governor:
    """The batch has changed if the loss is not the one measured here at the last step."""
    repeats = jnp.abs(point.value - governor.expected) <= governor.tolerance
    return governor._replace(noisy_for=jnp.where(repeats, jnp.maximum(governor.noisy_for - 1, 0), _SPELL))


def after_any_step(governor: Governor, point: Point, search: Search, stretch: jax.Array) -> Governor:
    """Update the running means. A scaled step would have been `stretch` times as long as this one."""
    trial, horizon = search.trial, 4 / (governor.moved_for + 4.0).astype(point.value.dtype)
    # Momentum's swings and the chatter at a kink bend no more than recent steps descended. An unstable
    # mode climbs at every step, so it earns nothing while its bend grows.
    earned = jnp.where(trial.bend < trial.descent, 2 * stretch * trial.descent, 0)
    return governor._replace(
        moved_for=optax.safe_increment(governor.moved_for),
        recent_value=_blend(governor.recent_value, point.value, jnp.maximum(_SMOOTHING, horizon)),
        past_value=_blend(governor.past_value, point.value, horizon),
        allowance=jnp.maximum(0.95 * governor.allowance, earned),
        mean_descent=_blend(governor.mean_descent, trial.descent),
        mean_gross=_blend(governor.mean_gross, trial.gross),
        mean_bend=_blend(governor.mean_bend, trial.bend),
        expected=trial.value,
        tolerance=point.rounding / 2 + trial.gross / 1000,
    )


def after_scaled_step(governor: Governor, point: Point, search: Search, gain: jax.Array) -> Governor:
    """Engage if the base has failed, and then steer the scale by `gain`: positive if longer steps would pay."""
    engaged, noisy, cut = governor.engaged_for > 0, governor.noisy_for > 0, search.share < 1
    age = jnp.maximum(governor.engaged_for, 1)
    usual_gain = _blend(governor.usual_gain, jnp.abs(gain), jnp.maximum(_SMOOTHING, 1 / age))
    signal = jnp.nan_to_num(gain / usual_gain)
    error = jnp.where(noisy, _noisy_error(governor, signal), _repeated_error(governor, point, signal))
    one_odd_batch = noisy & (governor.last_share == 1)
    steered = jnp.exp(jnp.minimum(0.1, 3 / age) * error) * jnp.where(one_odd_batch, 1, jnp.maximum(search.share, 0.5))
    failed = cut | jnp.where(noisy, _thrashing(governor), _cycling(governor, point))
    factor = jnp.where(engaged, steered, jnp.where(failed, _FIRST_SCALE * search.share, 1))
    scale = jnp.minimum(factor * governor.scale, 1)
    # The means are restated at the new scale, or their lag would wind the loop up.
    ratio = scale / governor.scale / jnp.where(engaged, 1, search.share)
    return governor._replace(
        engaged_for=jnp.where(engaged | failed, optax.safe_increment(governor.engaged_for), 0),
        jammed_for=jnp.maximum(governor.jammed_for - 1, 0),
        scale=scale,
        last_share=search.share,
        mean_descent=ratio * governor.mean_descent,
        mean_gross=ratio * governor.mean_gross,
        mean_bend=ratio**2 * governor.mean_bend,
        usual_gain=usual_gain,
    )


def after_secant_step(governor: Governor, multiple: jax.Array, base_is_shorter: jax.Array) -> Governor:
    """Let go once the base's own rate would do, and fall back on scaling if the secants have jammed."""
    calm_for = jnp.where((multiple >= 1) & base_is_shorter, governor.calm_for + 1, 0)
    released = calm_for >= _SPELL
    return governor._replace(
        engaged_for=jnp.where(released, 0, optax.safe_increment(governor.engaged_for)),
        jammed_for=jnp.where(multiple < _JAMMED * governor.scale, _SPELL, 0),
        calm_for=jnp.where(released, 0, calm_for),
        scale=jnp.where(released, 1, governor.scale),
    )


def _thrashing(governor: Governor) -> jax.Array:
    """Whether a minibatch run that does not diverge is still spending its steps on fitting noise."""
    # In few dimensions the mean descent is often near zero by chance; about half the gross is its usual size.
    descent = jnp.maximum(governor.mean_descent, governor.mean_gross / 2)
    has_momentum = governor.mean_gross > 1.2 * governor.mean_descent
    return governor.mean_bend > jnp.where(has_momentum, _THRASHING, NEWTON) * descent


def _cycling(governor: Governor, point: Point) -> jax.Array:
    """Whether a run on one batch swings to and fro and no longer gets anywhere."""
    swings = governor.mean_bend > jnp.maximum(governor.mean_gross / 4, 10 * point.rounding)
    stalled = governor.past_value - governor.recent_value < governor.mean_bend / 100
    return swings & stalled & (governor.moved_for > 5 * _SPELL)


def _repeated_error(governor: Governor, point: Point, signal: jax.Array) -> jax.Array:
    """Follow the signal; but at a kink, where steps chatter at any scale, grow as long as the loss falls.

    At a pace of 3/t, an error of −1/3 lowers the scale as 1/t, so the steps still add up to any distance.
    """
    progress = jnp.nan_to_num((governor.past_value - point.value) / jnp.abs(governor.mean_bend))
    return jnp.where(governor.jammed_for > 0, jnp.clip(progress, -1, 1) - 1 / 3, jnp.clip(signal, -1 / 3, 1 / 3))


def _noisy_error(governor: Governor, signal: jax.Array) -> jax.Array:
    """Follow the signal, but never past the batches' mean Newton step."""
    error = jnp.clip(signal, -3, 3) + _OPTIMISM
    excess = governor.mean_bend / (NEWTON * jnp.abs(governor.mean_descent))
    return jnp.where(excess > 1, jnp.minimum(error, 0) - jnp.minimum(jnp.log(excess), 1) / 2, error)


def _blend(mean: jax.Array, sample: jax.Array, weight: jax.Array | float = _SMOOTHING) -> jax.Array:
    return mean + weight * (sample - mean)
