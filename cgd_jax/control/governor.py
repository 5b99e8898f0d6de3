"""What `stabilize` decides from step to step: when to step in, how far to scale the base's steps, when to let go."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from cgd_jax.control.gauges import (
    SPELL,
    Gauges,
    after_trial,
    climbing,
    crawling,
    cycling,
    rescaled_gauges,
    thrashing,
)
from cgd_jax.control.noise import Noise, after_batch, rescaled_noise
from cgd_jax.control.probe import Point, Search
from cgd_jax.control.response import Response

_FIRST_SCALE = 0.25  # of the first step that passes, since momentum has yet to build up
_JAMMED = 1 / 16  # of the scale: secant steps so much shorter have met a kink, not curvature
_CALM = 0.5  # a load under which the base's own rate is well within bounds


class Governor(NamedTuple):
    """What the loop remembers. All are scalars."""

    engaged_for: jax.Array  # steps since the base failed, or 0 while it runs free
    noisy_for: jax.Array  # steps for which the batch is still taken to change
    jammed_for: jax.Array  # steps until secants are tried again
    calm_for: jax.Array  # steps in a row at which the base's own rate would have done
    reviewed_for: jax.Array  # steps for which `response` and `size` are taken as known
    scale: jax.Array  # the multiple of the base's step to take
    allowance: jax.Array  # the bend that recent descents excuse
    expected: jax.Array  # the loss at the next step, if the batch is the same
    tolerance: jax.Array  # how near to `expected` counts as the same
    size: jax.Array  # the norm of the parameters
    first_size: jax.Array
    overreached: jax.Array  # the base has taken a step that passed, but was too long for the shape of the loss
    response: Response
    gauges: Gauges
    noise: Noise

    @property
    def starting(self) -> jax.Array:
        """Whether no step has been taken yet."""
        return self.gauges.steps == 0

    @property
    def engaged(self) -> jax.Array:
        """Whether the base has failed."""
        return self.engaged_for > 0

    @property
    def noisy(self) -> jax.Array:
        """Whether the batch changes."""
        return self.noisy_for > 0


def free_governor(dtype: jnp.dtype) -> Governor:
    """The governor at the start."""
    zero = jnp.zeros((), dtype)
    scalars = (jnp.int32(0) if name.endswith("_for") else zero for name in Governor._fields[:-3])
    parts = (
        Response(zero, zero, jnp.array(False)),
        *(kind._make(zero for _ in kind._fields) for kind in (Gauges, Noise)),
    )
    return Governor._make([*scalars, *parts])._replace(scale=zero + 1, overreached=jnp.array(False))


def pack(governor: Governor) -> jax.Array:
    """As one vector. Each array in an optimiser's state costs a buffer and a kernel at every step."""
    return ravel_pytree(governor)[0]


def unpack(vector: jax.Array) -> Governor:
    """The inverse of `pack`."""
    return ravel_pytree(free_governor(vector.dtype))[1](vector)


def notice_batch(governor: Governor, point: Point) -> Governor:
    """The batch has changed if the loss is not the one measured here at the last step."""
    repeats = (jnp.abs(point.value - governor.expected) <= governor.tolerance) | governor.starting
    return governor._replace(noisy_for=jnp.where(repeats, jnp.maximum(governor.noisy_for - 1, 0), SPELL))


def before_noisy_step(governor: Governor, jitter: jax.Array, pull: jax.Array) -> Governor:
    """Set the scale for this batch. The arguments are those of `after_batch`."""
    noise, load = after_batch(governor.noise, governor.gauges, governor.response, jitter, pull)
    calm_for = jnp.where(load < _CALM * governor.scale, governor.calm_for + 1, 0)
    scale = jnp.minimum(governor.scale / jnp.maximum(load, 0.25), 1)
    return _rescaled(governor._replace(noise=noise, calm_for=calm_for), scale)


def after_any_step(governor: Governor, point: Point, search: Search, stretch: jax.Array) -> Governor:
    """Note where the step leads. A scaled step would have been `stretch` times as long as this one."""
    trial = search.trial
    # Momentum's swings and the chatter at a kink bend no more than recent steps descended. An unstable
    # mode climbs at every step, so it earns nothing while its bend grows.
    earned = jnp.where(trial.bend < trial.descent, 2 * stretch * trial.descent, 0)
    return governor._replace(
        reviewed_for=jnp.maximum(governor.reviewed_for - 1, 0),
        allowance=jnp.maximum(0.95 * governor.allowance, earned),
        expected=trial.value,
        tolerance=point.rounding / 2 + trial.gross / 1000,
        noise=governor.noise._replace(steps=jnp.where(governor.noisy, governor.noise.steps, 0)),
    )


def after_scaled_step(governor: Governor, point: Point, search: Search, onward: jax.Array) -> Governor:
    """Engage if the base has failed. On a repeated batch, steer by `onward`: 1 if the step kept its course, or −1."""
    engaged, noisy, intended = governor.engaged, governor.noisy, governor.scale
    governor = _rescaled(governor, intended * search.share)
    gauges = after_trial(governor.gauges, point, search.trial)
    failed_on_minibatches = governor.overreached | thrashing(gauges) | climbing(gauges)
    failed_on_one_batch = cycling(gauges, point) | (governor.overreached & crawling(gauges))
    failed = (search.share < 1) | jnp.where(noisy, failed_on_minibatches, failed_on_one_batch)

    pace = jnp.minimum(0.1, 3 / jnp.maximum(governor.engaged_for, 1))
    steered = intended * jnp.maximum(search.share, 0.5) * jnp.exp(pace * _error(governor, gauges, point, onward))
    first = jnp.where(failed, _FIRST_SCALE, 1) * governor.scale
    scale = jnp.where(engaged, jnp.where(noisy, governor.scale, jnp.minimum(steered, 1)), first)
    governor = governor._replace(
        engaged_for=jnp.where(engaged | failed, governor.engaged_for + 1, 0),
        jammed_for=jnp.maximum(governor.jammed_for - 1, 0),
        gauges=gauges,
    )
    return _released_if_calm(_rescaled(governor, scale))


def after_secant_step(
    governor: Governor, point: Point, search: Search, multiple: jax.Array, base_is_shorter: jax.Array
) -> Governor:
    """Let go once the base's own rate would do, and fall back on scaling if the secants have jammed."""
    return _released_if_calm(
        governor._replace(
            engaged_for=governor.engaged_for + 1,
            jammed_for=jnp.where(multiple < _JAMMED * governor.scale, SPELL, 0),
            calm_for=jnp.where((multiple >= 1) & base_is_shorter, governor.calm_for + 1, 0),
            gauges=after_trial(governor.gauges, point, search.trial),
        )
    )


def _released_if_calm(governor: Governor) -> Governor:
    gauges = governor.gauges
    free = governor._replace(
        engaged_for=jnp.int32(0),
        calm_for=jnp.int32(0),
        overreached=jnp.array(False),
        scale=jnp.ones_like(governor.scale),
        gauges=gauges._replace(high_value=jnp.maximum(gauges.high_value, gauges.recent_value)),
        noise=governor.noise._replace(steps=jnp.zeros_like(gauges.steps)),
    )
    return optax.tree.where(governor.calm_for >= SPELL, free, governor)


def _rescaled(governor: Governor, scale: jax.Array) -> Governor:
    """Means are kept at the scale in use, since at the base's own they could overflow."""
    factor = scale / governor.scale
    return governor._replace(
        scale=scale, gauges=rescaled_gauges(governor.gauges, factor), noise=rescaled_noise(governor.noise, factor)
    )


def _error(governor: Governor, gauges: Gauges, point: Point, onward: jax.Array) -> jax.Array:
    """Follow `onward`; but at a kink, where steps chatter at any scale, grow as long as the loss falls.

    At a pace of 3/t, an error of −1/3 lowers the scale as 1/t, so the steps still add up to any distance.
    """
    progress = jnp.nan_to_num((gauges.past_value - point.value) / jnp.abs(gauges.bend))
    return jnp.where(governor.jammed_for > 0, jnp.clip(progress, -1, 1) - 1 / 3, onward / 3)
