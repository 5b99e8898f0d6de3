"""The feedback loop of `stabilize`: when to step in, how far to scale the base's steps, and when to let go."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from cgd_jax.control.probe import Search

_TARGET = 0.25
_PACE = 2.0
_FASTEST = 0.3
_SMOOTHING = 0.1
_FADE = 0.95
_ALLOW = 2.0
_WORST_CUT = 0.5
_SPELL = 20
_JAMMED = 1 / 16


class Governor(NamedTuple):
    """What the loop remembers. All are scalars."""

    scale: jax.Array  # the multiple of the base's step to take; 1 until a step fails
    engaged_for: jax.Array  # steps since one failed, or 0 while the base runs free
    allowance: jax.Array  # the bend that is excused by recent descents
    mean_descent: jax.Array
    mean_bend: jax.Array
    expected: jax.Array  # the loss at the next step, if the batch is the same
    tolerance: jax.Array  # how near to `expected` counts as the same
    secants_off_for: jax.Array
    calm_for: jax.Array  # secant steps in a row at which the base's own rate would have done


def free_governor(zero: jax.Array) -> Governor:
    """The governor at the start, with numbers of the type of `zero`."""
    counts = {name: jnp.int32(0) for name in ("engaged_for", "secants_off_for", "calm_for")}
    numbers = {name: jnp.zeros_like(zero) for name in Governor._fields if name not in counts}
    return Governor(**counts, **numbers)._replace(scale=zero + 1, tolerance=jnp.full_like(zero, jnp.inf))


def notice_batch(governor: Governor, value: jax.Array) -> Governor:
    """Turn secants off for a spell if the loss is not the one measured here at the last step."""
    repeats = jnp.abs(value - governor.expected) <= governor.tolerance
    return governor._replace(secants_off_for=jnp.where(repeats, jnp.maximum(governor.secants_off_for - 1, 0), _SPELL))


def after_scaled_step(governor: Governor, search: Search) -> Governor:
    """Steer the scale so that the steps bend by `_TARGET` of their descent on average."""
    trial, engaged = search.trial, governor.engaged_for > 0
    weight = jnp.where(engaged, _SMOOTHING, 1)
    descent = governor.mean_descent + weight * (trial.descent - governor.mean_descent)
    bend = governor.mean_bend + weight * (trial.bend - governor.mean_bend)
    error = jnp.where(bend > 0, jnp.clip(jnp.log(_TARGET * jnp.abs(descent) / bend), -1, 1), 1)
    pace = jnp.minimum(_FASTEST, _PACE / jnp.maximum(governor.engaged_for, 1))
    steered = governor.scale * jnp.exp(pace * error) * jnp.maximum(search.share, _WORST_CUT)
    scale = jnp.minimum(jnp.where(engaged, steered, search.share), 1)
    return governor._replace(
        scale=scale,
        engaged_for=jnp.where(scale < 1, optax.safe_increment(governor.engaged_for), 0),
        allowance=_allowance(governor, search, 1),
        mean_descent=descent,
        mean_bend=bend,
    )


def after_secant_step(governor: Governor, search: Search, multiple: jax.Array) -> Governor:
    """Let go once the base's own rate would do, and fall back on scaling if the secants have jammed."""
    multiple = multiple * search.share
    calm_for = jnp.where(multiple >= 1, governor.calm_for + 1, 0)
    released = calm_for >= _SPELL
    return governor._replace(
        scale=jnp.where(released, 1, governor.scale),
        engaged_for=jnp.where(released, 0, optax.safe_increment(governor.engaged_for)),
        allowance=_allowance(governor, search, jnp.maximum(governor.scale / multiple, 1)),
        secants_off_for=jnp.where(multiple < _JAMMED * governor.scale, _SPELL, 0),
        calm_for=jnp.where(released, 0, calm_for),
    )


def _allowance(governor: Governor, search: Search, stretch: jax.Array | int) -> jax.Array:
    trial = search.trial
    earned = jnp.where(trial.bend < trial.descent, _ALLOW * stretch * trial.descent, 0)
    return jnp.maximum(_FADE * governor.allowance, earned)
