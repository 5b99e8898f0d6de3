"""A rate limiter: the multiple of the base optimiser's step that keeps the relative travel near that of tuned runs.

`step_readings` defines the relative travel, and `limits` has the rules. This file keeps the state that they read.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from cgd_jax._core.jax_internals import computed_once
from cgd_jax._core.precision import working_dtype
from cgd_jax.control import limits
from cgd_jax.control.batch import Point, scaled
from cgd_jax.control.limits import Scalar, Settings
from cgd_jax.control.step_readings import WINDOW, extend_path, typical_travel
from cgd_jax.run import PyTree

SLOPE_STEPS = 10  # over which the gain per step is averaged, so that little noise passes for gain
LOSS_TO_GAIN = 0.4  # the share of the first loss that stands in for the gain until some is measured
STEP_TO_GAIN = 0.01  # the same for the first step's Σ|gᵢpᵢ|, since a loss may be zero or negative


class Scalars(NamedTuple):
    """The limiter's state, but for its two copies of the parameters."""

    scale: Scalar  # 1 while the base's steps are left alone
    held: Scalar  # the most that the scale may be
    cut: Scalar  # the factor that cut the last step if it was a spike, and otherwise 1
    seen: Scalar  # the steps so far, each counted by its evidence
    age: Scalar  # the same, less what new gain has undone
    slope: Scalar  # the gain per step that fresh gradients credit to the recent steps
    gain: Scalar  # the sum of the slope, where that is positive
    agreement: Scalar  # the mean of pull / size
    mean_pull: Scalar
    mean_log_size: Scalar  # for a geometric mean, which one huge gradient hardly moves
    at_stake: Scalar
    longest_gradient: Scalar
    longest_step: Scalar  # over the size
    first_travel: Scalar
    first_guess: Scalar  # of the gain
    first_size: Scalar
    first_loss: Scalar


class LimiterState(NamedTuple):
    """Two copies of the parameters, and a few scalars."""

    start: PyTree
    path: PyTree  # the sum of the base's recent steps, before scaling
    steps: jax.Array  # those at which the base moved a weight that has a gradient
    packed: jax.Array  # the `Scalars` in one array, since each array of a state is a kernel to compile and launch

    @property
    def scalars(self) -> Scalars:
        return Scalars._make(self.packed)


class Sums(NamedTuple):
    """Sums over the parameters θ, with their start θ₀, the gradient g, the base's step p and its path m."""

    initial_size: Scalar  # Σ|gᵢθ₀ᵢ|
    present_size: Scalar  # Σ|gᵢθᵢ|
    step: Scalar  # Σ|gᵢpᵢ|
    path: Scalar  # Σ|gᵢmᵢ|, with p in m
    credit: Scalar  # −g·m, without p, so that g is fresh
    pull: Scalar  # −g·(θ − θ₀). If this batch's loss is convex, it has fallen by at least this much since the start
    step_square: Scalar
    displacement_square: Scalar


def init_limiter(params: PyTree) -> LimiterState:
    """The state before the first step, at which the start is recorded."""
    start, path = optax.tree.zeros_like(params), optax.tree.zeros_like(params)
    scalars = [1 if name in ("scale", "held", "cut") else 0 for name in Scalars._fields]
    return LimiterState(start, path, jnp.zeros((), jnp.int32), jnp.array(scalars, working_dtype(params)))


def shorten_outlier(state: LimiterState, gradient: PyTree, settings: Settings) -> tuple[Scalar, Scalar]:
    """The factor that shortens an outlying gradient, and the length that is left, which raises the next bound.

    Cutting its step would not do: it would stay in the base's momentum, and in Adam's variance for far longer.
    """
    # Σ|gᵢ|, in two parts. For a single sum, XLA would store its terms.
    parts = _sum_terms(
        lambda g: (jnp.maximum(_finite(g), 0), jnp.maximum(-_finite(g), 0)), state.packed.dtype, gradient
    )
    length = computed_once(parts.sum())
    bound = jnp.where(state.steps > WINDOW, settings.outlier * state.scalars.longest_gradient, jnp.inf)
    return computed_once(jnp.where(length > bound, bound / length, 1)), jnp.minimum(length, bound)


def measure(state: LimiterState, point: Point, step: PyTree) -> tuple[LimiterState, Sums]:
    """The state with its start recorded, and the sums. They are finite whenever the step is."""
    state = state._replace(start=optax.tree.where(state.steps == 0, point.params, state.start))

    def terms(g: jax.Array, x: jax.Array, x0: jax.Array, p: jax.Array, m: jax.Array) -> Sums:
        g, x, x0 = _finite(g), _finite(x), _finite(x0)
        return Sums(
            initial_size=jnp.abs(g * x0),
            present_size=jnp.abs(g * x),
            step=jnp.abs(g * p),
            path=jnp.abs(g * extend_path(m, p)),
            credit=-g * m,
            pull=g * (x0 - x),
            step_square=p**2,
            displacement_square=(x - x0) ** 2,
        )

    trees = point.grad, point.params, state.start, step, state.path
    return state, Sums._make(_sum_terms(terms, state.packed.dtype, *trees))


def limit(state: LimiterState, sums: Sums, loss: Scalar, gradient: Scalar, settings: Settings) -> Scalars:
    """The scalars after the base's step. `gradient` is the length that `shorten_outlier` left."""
    t, last = state.steps.astype(loss.dtype), state.scalars
    guess = jnp.maximum(LOSS_TO_GAIN * loss, STEP_TO_GAIN * sums.step)
    first = last._replace(first_guess=guess, first_size=sums.initial_size, first_loss=loss)
    now = _count_progress(optax.tree.where(t == 0, first, last), sums, gradient, t, settings)
    size = limits.weight_size(sums.initial_size, sums.present_size, now.first_size, _assumed_gain(now, t), t)
    now = now._replace(first_travel=jnp.where(t == 0, sums.step / size, last.first_travel))
    now = _weigh_loss(now, sums.pull, size, loss, t)
    # A record gradient explains a record step.
    explained = jnp.where(t > 0, jnp.maximum(gradient / last.longest_gradient, 1), 1)
    longest_step = explained * last.longest_step
    cut, longest_step = limits.cut_spike(sums.step / size, longest_step, last.cut, last.scale, now.age, t)
    limited = _rescale(last, now, sums, size, t, settings)
    # A spike leaves the scale alone, so the base is back in control as soon as it ends.
    now = optax.tree.where(cut < 1, now, limited)
    return now._replace(longest_step=longest_step, cut=cut)


def advance(state: LimiterState, scalars: Scalars, sums: Sums, step: PyTree, cut: Scalar) -> LimiterState:
    """The state after a step. A `cut` of 0 stands for a call without a step, as while the base accumulates."""
    counts = (cut > 0) & (sums.step > 0)
    path = optax.tree.where(cut > 0, extend_path(state.path, scaled(cut, step)), state.path)
    steps = jnp.where(counts, optax.safe_increment(state.steps), state.steps)
    return LimiterState(state.start, path, steps, jnp.where(counts, jnp.stack(scalars), state.packed))


def overrule(state: LimiterState, scale: Scalar) -> LimiterState:
    """The state with the scale that a line search chose. If that is not the limiter's own, it is held too."""
    now = state.scalars
    held = jnp.where(scale == now.scale, now.held, scale)
    return state._replace(packed=jnp.stack(now._replace(scale=scale, held=held)))


def let_go(state: LimiterState, condition: jax.Array | bool) -> LimiterState:
    """Stop holding the scale, if the condition holds. The scale itself stays, since the gain is read with it."""
    now = state.scalars
    return state._replace(packed=jnp.stack(now._replace(held=jnp.where(condition, 1, now.held))))


def _count_progress(last: Scalars, sums: Sums, gradient: Scalar, t: Scalar, settings: Settings) -> Scalars:
    gained = last.scale * sums.credit / _steps_in_path(t)
    slope = last.slope + (gained - last.slope) / jnp.minimum(t + 1, SLOPE_STEPS)
    longest = limits.long_record(last.longest_gradient, gradient, t)
    evidence, new_gain = limits.evidence(gradient, longest), jnp.maximum(slope, 0)
    now = last._replace(slope=slope, gain=last.gain + new_gain, longest_gradient=longest, seen=last.seen + evidence)
    late_gain = jnp.where(t > settings.warm_up, new_gain, 0)  # at first, all gain is a large share of the whole
    return now._replace(age=limits.rejuvenate(last.age + evidence, late_gain, _assumed_gain(now, t)))


def _steps_in_path(t: Scalar) -> Scalar:
    return jnp.maximum(WINDOW * (1 - (1 - 1 / WINDOW) ** t), 1)


def _assumed_gain(now: Scalars, t: Scalar) -> Scalar:
    return now.gain + now.first_guess / (t + 1)


def _weigh_loss(last: Scalars, pull: Scalar, size: Scalar, loss: Scalar, t: Scalar) -> Scalars:
    mean_pull = limits.long_mean(last.mean_pull, pull, t)
    return last._replace(
        agreement=limits.long_mean(last.agreement, pull / size, t),
        mean_pull=mean_pull,
        mean_log_size=limits.long_mean(last.mean_log_size, jnp.log(size), t),
        at_stake=limits.loss_at_stake(last.at_stake, loss, mean_pull, t),
    )


def _target_and_ceiling(now: Scalars, t: Scalar, settings: Settings) -> tuple[Scalar, Scalar]:
    trusted, warmth = limits.trust(now.agreement), limits.warmed(t, settings.warm_up)
    by_size = settings.target * trusted * typical_travel(now.age) / typical_travel(0)
    by_loss = limits.loss_limit(now.at_stake, jnp.exp(now.mean_log_size), now.mean_pull, settings.loss_budget)
    target = warmth * jnp.minimum(by_size, by_loss)
    opening = limits.opening_ceiling(settings.slack * by_size, trusted, warmth, now.first_travel, t)
    little_to_lose = jnp.minimum(by_loss / settings.target, 1) ** 2
    return target, jnp.maximum(settings.slack * target, little_to_lose * opening)


def _rescale(last: Scalars, now: Scalars, sums: Sums, size: Scalar, t: Scalar, settings: Settings) -> Scalars:
    precision, evidence = jnp.finfo(t.dtype), now.seen - last.seen
    path = limits.counted_path(sums.path, agreed=_steps_in_path(t) * now.slope / last.scale)
    wanted = limits.wanted_scale(path / size, *_target_and_ceiling(now, t, settings))
    # A step that is lost in rounding cannot show an instability, so the scale would grow far past one unnoticed.
    trusted = jnp.where(last.scale * sums.step > precision.eps * size, limits.trust(now.agreement), 0)
    oscillation = jnp.where(last.scale < 1, limits.oscillation(sums.step, sums.path), 0)
    rise = limits.release(now.age, trusted, limits.warmed(t, settings.warm_up), oscillation) ** evidence
    rise *= typical_travel(now.age) / typical_travel(last.age + evidence)  # as far as the run has become younger
    is_lifted = jnp.isinf(now.at_stake) & jnp.isfinite(last.at_stake)
    rise = jnp.where(is_lifted, jnp.inf, rise)  # what the loss held down is free again
    held = jnp.clip(last.held * rise, precision.tiny, 1)
    highest = jnp.minimum(held, last.scale * jnp.maximum(rise, limits.RECOVERY))
    scale = jnp.maximum(jnp.fmin(wanted, highest), precision.tiny)
    return now._replace(scale=scale, held=limits.hold(held, scale, last.seen))


def _finite(x: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(x), x, 0)


def _sum_terms(terms_of: Callable[..., tuple[jax.Array, ...]], dtype: jnp.dtype, *trees: PyTree) -> jax.Array:
    """The sum of each of the terms over all entries, in one pass that stores none of them."""

    def of_leaf(*leaves: jax.Array) -> jax.Array:
        terms = tuple(terms_of(*(jnp.asarray(leaf, dtype) for leaf in leaves)))
        if terms[0].ndim > 1:  # Rows are summed first, which keeps the digits of a long sum.
            terms = jax.lax.reduce(terms, (dtype.type(0),) * len(terms), optax.tree.add, [terms[0].ndim - 1])
        return jnp.stack(terms).sum(axis=range(1, terms[0].ndim + 1))

    parts = jax.tree.leaves(jax.tree.map(of_leaf, *trees))
    # One reduction. XLA would copy a chain of additions, or a sum over a `jnp.stack`, into every kernel after it.
    return jnp.concatenate(parts).reshape(len(parts), -1).sum(axis=0)
