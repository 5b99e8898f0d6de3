"""A rate limiter: the multiple of the base optimiser's step that keeps the relative travel near that of tuned runs.

`cgd_jax.control.step_readings` defines the relative travel. docs/stabilize.md has the whole method.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from cgd_jax._core.jax_internals import computed_once
from cgd_jax._core.precision import working_dtype
from cgd_jax.control.batch import Point, scaled
from cgd_jax.control.step_readings import WINDOW, extend_path, typical_travel
from cgd_jax.run import PyTree

TARGET = 1.7  # the target over the typical travel: the middle of the range in which tuned runs peak
TOLERANCE = 1.3  # travel up to this multiple of the target is left alone, since a nearly tuned run needs no help
WARM_UP = 40  # steps until the target is half its full value. Attention does not recover from a faster start
HEAD_START = 0.3  # more travel that is left alone during the warm-up, since a short run is best at a high rate
TRUST_GAIN = 15  # on the agreement, which is near 0 at the best rate and near −0.05 at four times that rate
MIN_TRUST = 0.25  # without a least value, a run that had overshot could never come back
GROWTH = 0.15  # the share of the weights' growth that counts as size. With all, a large rate would raise its own limit
SIZE_PER_LOSS = 4  # in a freshly initialised network. Weights that start near zero are given this size
MAX_SIZE_PER_LOSS = 12  # the most that small networks sustain. A pretrained encoder reaches 300
NEAR_ZERO = 0.05  # the size per loss below which weights are near zero. Small weights above it still work as a scale
FIRST_GAIN = 1e-4  # the share of the loss that a step is assumed to gain at first. Float32 hardly resolves less
SPIKE = 5  # neither noise nor a schedule makes a step this many times longer than all recent ones
SPAN = 4  # long-term means cover the last 1 / SPAN of the run, so that they suit a run of any length

_STACKED_UP_TO = 2**16  # entries in a leaf. A stack of the terms is summed faster only while it fits the cache


class Scalars(NamedTuple):
    """The limiter's state, but for its two copies of the parameters."""

    scale: jax.Array  # 1 while the base's steps are left alone
    agreement: jax.Array  # the mean of gain / size: above 0 if new gradients favour the displacement so far
    longest_step: jax.Array  # among recent ones, over the size
    largest_grad_square: jax.Array
    largest_gain: jax.Array
    mean_size: jax.Array  # a geometric mean, which one huge gradient hardly moves
    largest_loss: jax.Array  # the most that there is to gain. Infinite if zero is not the floor
    near_zero: jax.Array  # from 0 for an ordinary initialisation to 1 for weights that start at zero
    first_step: jax.Array  # over the size
    first_size: jax.Array
    first_loss: jax.Array


class LimiterState(NamedTuple):
    """Two copies of the parameters, and a few scalars."""

    start: PyTree
    path: PyTree  # the sum of the base's recent steps, before scaling
    steps: jax.Array
    packed: jax.Array  # the `Scalars` in one array, since each array of a state is a kernel to compile and launch

    @property
    def scalars(self) -> Scalars:
        return Scalars(*self.packed)


class Sums(NamedTuple):
    """The sums over the parameters θ, with the gradient g, the base's step p and the displacement d = θ − start."""

    size: jax.Array  # Σ|gᵢθᵢ|, with θ mostly at its first value
    step: jax.Array  # Σ|gᵢpᵢ|
    path: jax.Array  # the same for the path, with p in it
    gain: jax.Array  # −g·d. If this batch's loss is convex, it has fallen by at least this much since the start
    grad_square: jax.Array
    step_square: jax.Array
    displacement_square: jax.Array


def init_limiter(params: PyTree) -> LimiterState:
    """The state before the first step, at which the start is recorded."""
    start, path = optax.tree.zeros_like(params), optax.tree.zeros_like(params)
    scalars = [1 if name == "scale" else 0 for name in Scalars._fields]
    return LimiterState(start, path, jnp.zeros((), jnp.int32), jnp.array(scalars, working_dtype(params)))


def limit(state: LimiterState, point: Point, step: PyTree) -> tuple[LimiterState, jax.Array, Sums]:
    """The state after the base's `step`, the factor that cuts that step if it is a spike, and the sums.

    The step to take is `step` times that factor and the new state's scale.
    """
    first, t, last = state.steps == 0, state.steps.astype(state.packed.dtype), state.scalars
    start = optax.tree.where(first, point.params, state.start)
    sums = _sums(point, step, extend_path(state.path, step), start, last.near_zero)
    size, now = _size(sums, point.value, last, t)
    # An outlier's state is kept only if the loss has changed for good.
    size, now, lifted_by = _cap_size(size, point.value, now, t, is_new_loss=first | is_outlier(sums, state))
    cut, longest_step = _cut_spike(sums.step / size, last, t)
    now = now._replace(
        agreement=last.agreement + SPAN / (t + SPAN) * (sums.gain / size - last.agreement),
        longest_step=longest_step,
        largest_grad_square=jnp.maximum(t / (t + SPAN) * last.largest_grad_square, sums.grad_square),
        first_step=jnp.where(first, sums.step / size, last.first_step),
    )
    scale = _next_scale(now, t, lifted_by, travel=sums.path / size, step=sums.step / size)
    packed = jnp.stack(now._replace(scale=jnp.where(cut < 1, last.scale, scale)))
    path = extend_path(state.path, scaled(cut, step))
    return LimiterState(start, path, optax.safe_increment(state.steps), packed), cut, sums


def is_outlier(sums: Sums, last: LimiterState) -> jax.Array:
    """Does this one gradient outweigh a whole window of the largest ones so far?

    Cutting its step would not do: it would stay in the base's momentum, and in Adam's variance for far longer.
    """
    return (last.steps > WINDOW) & (sums.grad_square > WINDOW**2 * last.scalars.largest_grad_square)


def _sums(point: Point, step: PyTree, path: PyTree, start: PyTree, near_zero: jax.Array) -> Sums:
    def of_leaf(*leaves: jax.Array) -> jax.Array:
        g, x, p, m, x0 = (jnp.asarray(leaf, point.value.dtype) for leaf in leaves)
        initial = jnp.maximum(jnp.abs(x0), near_zero * jnp.abs(x))  # weights that start near zero have to grow
        weight = GROWTH * jnp.abs(x) + (1 - GROWTH) * initial
        terms = Sums(jnp.abs(g) * weight, jnp.abs(g * p), jnp.abs(g * m), g * (x0 - x), g * g, p * p, (x - x0) ** 2)
        if g.size > _STACKED_UP_TO:
            # One pass that stores no term. Rows are summed first, which keeps the digits of a long sum.
            zeros = Sums(*[g.dtype.type(0)] * len(terms))
            terms = jax.lax.reduce(terms, zeros, optax.tree.add, [g.ndim - 1])
        return jnp.stack(terms).sum(axis=range(1, terms.size.ndim + 1))

    parts = jax.tree.leaves(jax.tree.map(of_leaf, point.grad, point.params, step, path, start))
    # One reduction. XLA would copy a chain of additions, or a sum over a `jnp.stack`, into every kernel after it.
    return Sums(*jnp.concatenate(parts).reshape(len(parts), -1).sum(axis=0))


def _size(sums: Sums, loss: jax.Array, last: Scalars, t: jax.Array) -> tuple[jax.Array, Scalars]:
    """The size of the weights, against which travel is measured, and the scalars that it depends on.

    Weights near zero have no size of their own, and are given one from the loss. But the loss may hold a constant,
    so it counts only as far as the run could reduce it in `WARM_UP` more steps at its mean rate of gain.
    """
    size = sums.size + jnp.finfo(loss.dtype).tiny
    first_size, first_loss = jnp.where(t == 0, size, last.first_size), jnp.where(t == 0, loss, last.first_loss)
    largest_gain = jnp.maximum(last.largest_gain, sums.gain)
    gain_per_step = (FIRST_GAIN * jnp.abs(first_loss) + largest_gain) / (t + 1)
    reducible = jnp.minimum(jnp.abs(first_loss), WARM_UP * gain_per_step)
    near_zero = jnp.maximum(last.near_zero, 1 - first_size / (NEAR_ZERO * reducible))
    now = last._replace(largest_gain=largest_gain, near_zero=near_zero, first_size=first_size, first_loss=first_loss)
    return size + SIZE_PER_LOSS * near_zero * jnp.minimum(jnp.abs(loss), reducible), now


def _cap_size(
    size: jax.Array, loss: jax.Array, last: Scalars, t: jax.Array, is_new_loss: jax.Array
) -> tuple[jax.Array, Scalars, jax.Array]:
    """The size that counts, the new scalars, and the factor by which the size grows if this step lifts the cap.

    In a large or pretrained network, a small relative change of the weights can change the loss by far more than
    there is to gain. So, as in Polyak's step size, the loss bounds the step. It stops doing so once the run shows that
    zero is not the loss's floor, by passing it or by gaining more than the whole loss.
    """
    precision = jnp.finfo(size.dtype)
    weight = jnp.where(size > precision.eps * last.mean_size, SPAN / (t + SPAN), 0)  # a batch may have no gradient
    mean_size = last.mean_size ** (1 - weight) * size**weight

    def share(largest_loss: jax.Array) -> jax.Array:
        # With less, the steps could be lost in rounding, and so never show that there is more to gain.
        return jnp.clip(MAX_SIZE_PER_LOSS * largest_loss / mean_size, precision.eps**0.5, 1)

    # A lasting rise of the loss counts, but not a burst: steps that are too long would make room for longer ones.
    rise = jnp.where(is_new_loss, loss, jnp.minimum(loss, last.largest_loss * (1 + SPAN / t)))
    before, largest = share(last.largest_loss), jnp.maximum(last.largest_loss, rise)
    mean_gain = last.agreement * before * last.mean_size
    largest = jnp.where((loss >= -(precision.eps**0.5) * largest) & (mean_gain < largest), largest, jnp.inf)
    now = last._replace(mean_size=mean_size, largest_loss=largest)
    lifted_by = jnp.where((t > 0) & jnp.isinf(largest), 1 / before, 1)
    return share(largest) * size + precision.tiny, now, lifted_by


def _cut_spike(step: jax.Array, last: Scalars, t: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The factor that cuts an outlying step to the usual length, and the new `longest_step`.

    A spike leaves the scale alone, so the base is back in control as soon as it ends.
    """
    usual = jnp.maximum(last.longest_step, typical_travel(t) / (SPIKE * last.scale))
    spike = (t > WINDOW) & (step > SPIKE * usual)
    longest = jnp.where(spike, usual * (1 + SPAN / t), jnp.maximum((1 - 1 / WINDOW) * last.longest_step, step))
    return computed_once(jnp.where(spike, usual / step, 1)), longest


def _next_scale(now: Scalars, t: jax.Array, lifted_by: jax.Array, travel: jax.Array, step: jax.Array) -> jax.Array:
    """`travel` and `step` are the lengths of the base's path and of its step, over the size.

    The scale may rise at once by `lifted_by`, which is above 1 only as the cap on the size is lifted.
    """
    trust, warmed = jnp.maximum(1 + TRUST_GAIN * now.agreement, MIN_TRUST), (t + 1) / (t + 1 + WARM_UP)
    target = TARGET * typical_travel(t) * trust
    # A base that is warming up, and reaches the ceiling within a window, is on its way to far above it.
    ramp = jnp.minimum((t + 1) / WINDOW + WINDOW * now.first_step, 1)
    ceiling = ramp * (TOLERANCE * target + HEAD_START * (1 - warmed) * jnp.maximum(trust, 1))
    # Just above the ceiling the scale is still near 1. Far above it, the travel is held at the target.
    wanted = jnp.maximum(warmed * target / travel, (ceiling / travel) ** 2)
    # After the warm-up the scale grows at most as about √t: enough to undo a false alarm, but not a schedule's decay.
    # A step that is lost in rounding cannot show an instability, so the scale would grow far past one unnoticed.
    growth = jnp.where(now.scale * step > jnp.finfo(t.dtype).eps, trust / 2, 0)
    # A step is longer than the path if each undoes the last.
    oscillation = jnp.where((now.scale < 1) & (step > travel), jnp.minimum(step / travel - 1, 1), 0)
    highest = lifted_by * now.scale * (1 + 1 / (t + WINDOW)) ** (growth + WINDOW * ((1 - warmed) ** 2 - oscillation))
    return jnp.clip(jnp.fmin(wanted, highest), jnp.finfo(t.dtype).tiny, 1)
