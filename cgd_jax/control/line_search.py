"""A backtracking line search, on the batch that gave the gradient. It evaluates the loss, and never its gradient."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from cgd_jax.control.batch import Point, scaled
from cgd_jax.control.step_readings import Trial, try_step, weighted_size
from cgd_jax.run import PyTree

MAX_TRIALS = 40  # enough to shorten a step past the range of float32
MAX_SHRINK = 32  # at one trial, since a parabola fitted to a far too long step is a poor model of the loss


class Search(NamedTuple):
    """What `backtrack` found."""

    share: jax.Array  # of the step. It is 0 if no length was accepted
    trial: Trial  # at that length
    trials: jax.Array


def rounding_error(point: Point) -> jax.Array:
    """The error to expect in a difference of two losses, from rounding them and the parameters."""
    return 8 * jnp.finfo(point.value.dtype).eps * (jnp.abs(point.value) + weighted_size(point.grad, point.params))


def backtrack(point: Point, step: PyTree, slope: jax.Array, allowance: jax.Array, rounding: jax.Array) -> Search:
    """Accept the whole `step` if its trial's remainder is under `allowance`, or else shorten it to about Newton's.

    `slope` is the fall of the loss over the whole step, to first order.
    """
    value_fn = point.value_fn
    assert value_fn is not None

    def accepted(search: Search) -> jax.Array:
        short = search.trial.remainder <= search.share * slope / 2 + rounding
        whole = (search.share == 1) & (search.trial.remainder < allowance)
        return jnp.isfinite(search.trial.remainder) & (short | whole)

    def unfinished(carry: tuple[Search, Trial]) -> jax.Array:
        return ~accepted(carry[0]) & (carry[0].trials < MAX_TRIALS)

    def try_next(carry: tuple[Search, Trial]) -> tuple[Search, Trial]:
        last, whole = carry
        to_minimum = jnp.nan_to_num(last.share * slope / (2 * last.trial.remainder))  # of the fitted parabola
        share = jnp.where(last.trials == 0, 1, last.share * jnp.clip(to_minimum, 1 / MAX_SHRINK, 1 / 2))
        trial = try_step(value_fn, point.params, point.value, point.grad, scaled(share, step))
        return Search(share, trial, last.trials + 1), optax.tree.where(last.trials == 0, trial, whole)

    one, untried = jnp.ones_like(slope), Trial(jnp.zeros_like(slope), jnp.full_like(slope, jnp.inf))
    last, whole = jax.lax.while_loop(unfinished, try_next, (Search(one, untried, jnp.int32(0)), untried))
    found = scaled(accepted(last).astype(slope.dtype), (last.share, last.trial))
    # If no shorter step did better, the loss is piecewise constant, as with quantised weights, and is no guide.
    no_guide = (last.share * slope <= 2 * rounding) & (whole.remainder < 2 * slope)
    share, trial = optax.tree.where(no_guide, (one, whole), found)
    return Search(share, trial, last.trials)
