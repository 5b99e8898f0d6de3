"""Try a step on its own batch, and shorten it until the loss bends little enough along it."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from cgd_jax.run import PyTree, widen

# The bend of a step, as a share of its slope, is 0.5 for a Newton step and 1 at the edge of stability.
NEWTON = 0.5
EDGE = 0.98
_RETRY = 0.6
_MAX_TRIALS = 48


class Point(NamedTuple):
    """The loss on one batch, to first order about the parameters."""

    value_fn: Callable[[PyTree], jax.Array]
    params: PyTree
    value: jax.Array
    grad: PyTree
    rounding: jax.Array  # differences of the loss below this mean nothing


class Trial(NamedTuple):
    """What the loss f does along one step p from x."""

    value: jax.Array  # f(x + p)
    descent: jax.Array  # −g·p
    gross: jax.Array  # Σ|gᵢpᵢ|, which does not vanish when momentum runs across the slope
    bend: jax.Array  # f(x + p) − f(x) − g·p
    square: jax.Array  # p·p


class Search(NamedTuple):
    """The share of a step that may be taken, which is 0 if none passed, and what the trials showed."""

    share: jax.Array
    trial: Trial  # of that share
    whole: Trial  # of all of the step
    trials: jax.Array
    blurred: jax.Array  # the last bend is lost in rounding
    at_kink: jax.Array
    misfit: jax.Array  # the share of the second trial's bend that the first one's parabola misses; NaN until then


def dot(a: PyTree, b: PyTree, each: Callable[[jax.Array], jax.Array] = jnp.positive) -> jax.Array:
    """Σ each(aᵢbᵢ). Leaf by leaf and without a matrix product, it gathers no shards and never uses TF32."""
    return jnp.asarray(sum(jax.tree.leaves(jax.tree.map(lambda x, y: jnp.sum(each(widen(x) * y)), a, b))))


def length(tree: PyTree) -> jax.Array:
    """The Euclidean norm."""
    return jnp.sqrt(dot(tree, tree))


def scaled(factor: jax.Array, tree: PyTree) -> PyTree:
    """`factor * tree` in each leaf's dtype. Zero times infinity is zero."""
    return jax.tree.map(lambda x: jnp.where(factor == 0, 0, factor * widen(x)).astype(x.dtype), tree)


def add(tree: PyTree, factor: jax.Array | int, other: PyTree) -> PyTree:
    """`tree + factor * other` in the dtypes of `tree`."""
    return jax.tree.map(lambda x, y: (x + factor * widen(y)).astype(x.dtype), tree, other)


def point_at(value_fn: Callable[[PyTree], jax.Array], params: PyTree, value: jax.Array, grad: PyTree) -> Point:
    """The loss about `params`. Its `rounding` is finite only if the value and the gradient are."""
    sensitivity = dot(grad, params, jnp.abs)
    eps = max(jnp.finfo(jnp.result_type(value)).eps, jnp.finfo(sensitivity.dtype).eps)
    value = jnp.asarray(value, sensitivity.dtype)
    return Point(value_fn, params, value, grad, 8 * float(eps) * (jnp.abs(value) + sensitivity))


def only_if(wanted: jax.Array, change: Callable[[PyTree], PyTree], tree: PyTree) -> PyTree:
    """`change(tree)` or `tree`, by a loop of one turn or none. That works in place, where `lax.cond` copies."""
    return jax.lax.while_loop(lambda turn: turn[0], lambda turn: (False, change(turn[1])), (wanted, tree))[1]


def first_trial(point: Point, step: PyTree) -> Search:
    """Try all of `step`, for the price of one forward pass."""
    trial, one, no = _measure(point, step), jnp.ones_like(point.value), jnp.array(False)
    return Search(one, trial, trial, jnp.int32(1), _blurred(point, trial), no, jnp.nan * one)


def acceptable(trial: Trial, allowance: jax.Array) -> jax.Array:
    """Whether a whole step bends by less than its gross slope or `allowance`.

    The test is on the bend, not on the loss: a test on the loss would refuse the uphill steps that
    momentum needs under minibatch noise, and so move the point where the run ends.
    """
    return jnp.isfinite(trial.bend) & (trial.bend <= jnp.maximum(EDGE * trial.gross, allowance))


def backtrack(point: Point, step: PyTree, search: Search, allowance: jax.Array, insist: jax.Array) -> Search:
    """Go on from the first trial to a Newton-like share of `step`, if all of it fails or if told to `insist`."""

    def passed(search: Search) -> jax.Array:
        trial = search.trial
        newton_like = jnp.isfinite(trial.bend) & ((trial.bend <= _RETRY * _slope(trial)) | search.at_kink)
        return ~search.blurred & jnp.where(search.trials == 1, acceptable(trial, allowance) & ~insist, newton_like)

    def try_shorter(search: Search) -> Search:
        last = search.trial
        newton = jnp.nan_to_num(NEWTON * _slope(last) / jnp.abs(last.bend))
        # A saturated loss looks only a little too long at every length, so later cuts are deeper.
        cut = jnp.clip(newton, 1 / 32, jnp.where(search.trials < 3, 0.5, 0.25))
        trial = _measure(point, scaled(cut * search.share, step))
        misfit = (jnp.abs(trial.bend - cut**2 * last.bend) - point.rounding) / jnp.abs(trial.bend)
        return search._replace(
            share=cut * search.share,
            trial=trial,
            trials=search.trials + 1,
            blurred=_blurred(point, trial),
            at_kink=_at_kink(point, trial, cut * last.bend),
            misfit=jnp.where(search.trials == 1, misfit, search.misfit),
        )

    def use_slopes(search: Search) -> Search:
        """Slopes outlast values: half the change of the slope is the bend."""
        moved, taken = _move(point, scaled(search.share, step))
        trial = search.trial._replace(bend=(dot(jax.grad(point.value_fn)(moved), taken) + search.trial.descent) / 2)
        whole = optax.tree.where(search.trials == 1, trial, search.whole)
        return search._replace(trial=trial, whole=whole, blurred=jnp.array(False))

    search = jax.lax.while_loop(
        lambda search: ~passed(search) & (search.trials < _MAX_TRIALS),
        lambda search: jax.lax.cond(search.blurred, use_slopes, try_shorter, search),
        search,
    )
    return search._replace(share=jnp.where(passed(search), search.share, 0))


def _slope(trial: Trial) -> jax.Array:
    return jnp.maximum(jnp.abs(trial.descent), 0.05 * trial.gross)


def _blurred(point: Point, trial: Trial) -> jax.Array:
    return jnp.maximum(jnp.abs(trial.bend), trial.gross / 8) < point.rounding


def _at_kink(point: Point, trial: Trial, proportional_bend: jax.Array) -> jax.Array:
    """From a kink the bend shrinks only as fast as the step, so no length would pass: take a harmless one."""
    return (trial.bend > 0.9 * proportional_bend) & (trial.bend < jnp.abs(point.value) / 100)


def _move(point: Point, step: PyTree) -> tuple[PyTree, PyTree]:
    """The parameters after `step`, and what rounding leaves of it."""
    moved = optax.apply_updates(point.params, step)
    return moved, jax.tree.map(lambda y, x: widen(y) - x, moved, point.params)


def _measure(point: Point, step: PyTree) -> Trial:
    moved, step = _move(point, step)
    descent, gross = -dot(point.grad, step), dot(point.grad, step, jnp.abs)
    value = jnp.asarray(point.value_fn(moved), point.value.dtype)
    return Trial(value, descent, gross, value - point.value + descent, dot(step, step))
