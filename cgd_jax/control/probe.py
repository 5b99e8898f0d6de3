"""Try a step on its own batch, and shorten it until the loss bends little enough along it."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from cgd_jax.run import PyTree, widen

# The bend of a step, as a share of its slope, is 0.5 for a Newton step and 1 at the edge of stability.
NEWTON = 0.5
_EDGE = 0.98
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
    """The share of a step that may be taken, which is 0 if none passed, and its last trial."""

    share: jax.Array
    trial: Trial
    trials: jax.Array
    at_kink: jax.Array


def dot(a: PyTree, b: PyTree, each: Callable[[jax.Array], jax.Array] = jnp.positive) -> jax.Array:
    """Σ each(aᵢbᵢ). Leaf by leaf and without a matrix product, it gathers no shards and never uses TF32."""
    return jnp.asarray(sum(jax.tree.leaves(jax.tree.map(lambda x, y: jnp.sum(each(widen(x) * y)), a, b))))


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


def backtrack(point: Point, step: PyTree, allowance: jax.Array) -> Search:
    """Pass all of `step` if it bends by less than its gross slope or `allowance`; else find a Newton-like share.

    The test is on the bend, not on the loss: a test on the loss would refuse the uphill steps that
    momentum needs under minibatch noise, and so move the point where the run ends.
    """

    def passed(search: Search) -> jax.Array:
        trial = search.trial
        budget = jnp.where(search.trials == 1, jnp.maximum(_EDGE * trial.gross, allowance), _RETRY * _slope(trial))
        return jnp.isfinite(trial.bend) & ((trial.bend <= budget) | search.at_kink)

    def try_shorter(search: Search) -> Search:
        newton = jnp.nan_to_num(NEWTON * _slope(search.trial) / search.trial.bend)
        # A saturated loss looks only a little too long at every length, so later cuts are deeper.
        cut = jnp.clip(newton, 1 / 32, jnp.where(search.trials < 3, 0.5, 0.25))
        share = jnp.where(search.trials == 0, 1, search.share * cut)
        trial = _measure(point, scaled(share, step))
        # From a kink the bend shrinks only as fast as the step, so no length would pass: take a harmless one.
        at_kink = (trial.bend > 0.9 * cut * search.trial.bend) & (trial.bend < jnp.abs(point.value) / 100)
        return Search(share, trial, search.trials + 1, at_kink)

    # The first trial is inside the loop too, so that the loss is compiled only once.
    unknown = jnp.full_like(point.value, jnp.nan)
    search = jax.lax.while_loop(
        lambda search: ~passed(search) & (search.trials < _MAX_TRIALS) & jnp.isfinite(point.rounding),
        try_shorter,
        Search(unknown, Trial(*[unknown] * 5), jnp.int32(0), jnp.array(False)),
    )
    return search._replace(share=jnp.where(passed(search), search.share, 0))


def _slope(trial: Trial) -> jax.Array:
    return jnp.maximum(jnp.abs(trial.descent), 0.05 * trial.gross)


def _measure(point: Point, step: PyTree) -> Trial:
    moved = optax.apply_updates(point.params, step)
    step = jax.tree.map(lambda y, x: widen(y) - x, moved, point.params)  # what rounding leaves of it
    descent, gross = -dot(point.grad, step), dot(point.grad, step, jnp.abs)
    value = jnp.asarray(point.value_fn(moved), point.value.dtype)
    bend = value - point.value + descent
    bend = jax.lax.cond(
        jnp.maximum(jnp.abs(bend), gross / 8) < point.rounding,
        lambda: (dot(jax.grad(point.value_fn)(moved), step) + descent) / 2,  # slopes outlast values
        lambda: bend,
    )
    return Trial(value, descent, gross, bend, dot(step, step))
