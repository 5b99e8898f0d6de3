"""A rate limiter: the multiple of the base's step that keeps the weights from travelling too far for their size."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from cgd_jax.control.batch import Point, scaled
from cgd_jax.precision import working_dtype
from cgd_jax.run import PyTree
from cgd_jax.step_readings import WINDOW, extend_path, typical_travel

TARGET = 1.7  # times the typical travel: the middle of the range at which tuned runs peak
TOLERANCE = 1.3  # times the target passes untouched, since near its best rate a run gains nothing from help
WARM_UP = 40  # steps to half the target. Attention does not recover from a faster start
HEAD_START = 0.3  # more travel passes meanwhile, since a short run is best at a rate that needs it
GAIN = 15  # on the agreement, which is near 0 at the best rate and near −0.05 at four times it
LEAST = 0.25  # share of the target that disagreement leaves, or a run that overshot could never come back
GROWTH = 0.15  # share of a weight's growth that counts as size, or too large a rate would make room for itself
LOSS_FLOOR = 4  # size over loss in a freshly initialised network. It stands in for weights that start near zero
NEAR_ZERO = 0.05  # size over loss below which that begins. Small but working weights need no stand-in
SPIKE = 5  # times the longest recent step is more than noise or a schedule gives
SPAN = 4  # the agreement is a mean over the last 1 / SPAN of the run, so that it suits a run of any length


class Gauges(NamedTuple):
    """The limiter's scalars."""

    scale: jax.Array  # 1 while the base runs free
    agreement: jax.Array  # mean of backing / size: above 0 if the gradients favour the way travelled
    usual_step: jax.Array  # the longest recent step, over the size
    first_step: jax.Array
    first_loss: jax.Array
    shortfall: jax.Array  # the share of the first loss by which the size fell short of it


class LimiterState(NamedTuple):
    """Two copies of the parameters, and a few scalars."""

    start: PyTree
    path: PyTree  # of the base's steps, before scaling
    steps: jax.Array
    gauges: jax.Array  # stacked, since each array of a state is one more kernel to compile and launch

    @property
    def scale(self) -> jax.Array:
        """The first of the gauges."""
        return self.gauges[0]


class Sums(NamedTuple):
    """All that is read from the gradient g, the base's step p and the way d = θ − start."""

    size: jax.Array  # Σ|gᵢθᵢ|, mostly at the weights' first values
    step: jax.Array  # Σ|gᵢpᵢ|
    path: jax.Array  # the same for the path, with p in it
    backing: jax.Array  # −g·d
    step_square: jax.Array
    way_square: jax.Array


def init_limiter(params: PyTree) -> LimiterState:
    """The state before the first step, which notes the start."""
    start, path = optax.tree.zeros_like(params), optax.tree.zeros_like(params)
    return LimiterState(start, path, jnp.zeros((), jnp.int32), jnp.array([1, 0, 0, 0, 0, 0], working_dtype(params)))


def limit(state: LimiterState, point: Point, step: PyTree) -> tuple[LimiterState, jax.Array, Sums]:
    """Take in the base's step. The step to take is the new scale times the cut, which is below 1 for a spike."""
    first, t, last = state.steps == 0, state.steps.astype(state.gauges.dtype), Gauges(*state.gauges)
    start, loss = optax.tree.where(first, point.params, state.start), jnp.abs(point.value)
    sums = _sums(point, step, extend_path(state.path, step), start, last.shortfall)
    size = sums.size + jnp.finfo(loss.dtype).tiny
    first_loss = jnp.where(first, point.value, last.first_loss)
    shortfall = jnp.where(first, jnp.maximum(1 - size / (NEAR_ZERO * loss), 0), last.shortfall)
    size += LOSS_FLOOR * shortfall * jnp.minimum(loss, jnp.abs(first_loss))

    agreement = last.agreement + SPAN / (t + SPAN) * (sums.backing / size - last.agreement)
    cut, usual_step = _cut_spike(sums.step / size, last, t)
    first_step = jnp.where(first, sums.step / size, last.first_step)
    now = Gauges(last.scale, agreement, usual_step, first_step, first_loss, shortfall)
    scale = _next_scale(now, t, travel=sums.path / size, reversal=sums.step / sums.path)
    gauges = jnp.stack(now._replace(scale=jnp.where(cut < 1, last.scale, scale)))
    path = extend_path(state.path, scaled(cut, step))
    return LimiterState(start, path, optax.safe_increment(state.steps), gauges), cut, sums


def _sums(point: Point, step: PyTree, path: PyTree, start: PyTree, shortfall: jax.Array) -> Sums:
    """One stacked reduction for each leaf: separate ones are slower."""

    def of_leaf(*leaves: jax.Array) -> jax.Array:
        g, x, p, m, x0 = (jnp.asarray(leaf, point.value.dtype) for leaf in leaves)
        own = jnp.maximum(jnp.abs(x0), shortfall * jnp.abs(x))  # weights that start near zero have to grow
        weight = GROWTH * jnp.abs(x) + (1 - GROWTH) * own
        terms = Sums(jnp.abs(g) * weight, jnp.abs(g * p), jnp.abs(g * m), g * (x0 - x), p * p, (x - x0) ** 2)
        return jnp.stack(terms).sum(axis=range(1, g.ndim + 1))

    return Sums(*jax.tree.reduce(jnp.add, jax.tree.map(of_leaf, point.grad, point.params, step, path, start)))


def _cut_spike(step: jax.Array, last: Gauges, t: jax.Array) -> tuple[jax.Array, jax.Array]:
    """An outlying step is cut to the usual length and leaves the scale alone, so control returns as the spike ends."""
    harmless = jnp.maximum(last.usual_step, typical_travel(t) / (SPIKE * last.scale))
    spike = (t > WINDOW) & (step > SPIKE * harmless)
    usual = jnp.where(spike, harmless * (1 + SPAN / t), jnp.maximum((1 - 1 / WINDOW) * last.usual_step, step))
    return jnp.where(spike, harmless / step, 1), usual


def _next_scale(now: Gauges, t: jax.Array, travel: jax.Array, reversal: jax.Array) -> jax.Array:
    """`reversal` is the step's length over the path's. It passes 1 if each step undoes the last."""
    trust, warmed = jnp.maximum(1 + GAIN * now.agreement, LEAST), (t + 1) / (t + 1 + WARM_UP)
    target = TARGET * typical_travel(t) * trust
    # A run that starts gently and reaches the ceiling within a window is on a ramp to far beyond it.
    ramp = jnp.minimum((t + 1) / WINDOW + WINDOW * now.first_step, 1)
    ceiling = ramp * (TOLERANCE * target + HEAD_START * (1 - warmed) * jnp.maximum(trust, 1))
    # Fold-back: just past the ceiling the scale is still near 1, and far past it the travel is held at the target.
    wanted = jnp.maximum(warmed * target / travel, (ceiling / travel) ** 2)
    # After the warm-up the scale grows at most as about √t: enough for a false alarm, too little to undo a schedule.
    cycling = jnp.where((now.scale < 1) & (reversal > 1), jnp.minimum(reversal - 1, 1), 0)
    released = now.scale * (1 + 1 / (t + WINDOW)) ** (trust / 2 + WINDOW * ((1 - warmed) ** 2 - cycling))
    return jnp.clip(jnp.fmin(wanted, released), jnp.finfo(t.dtype).tiny, 1)
