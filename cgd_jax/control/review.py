"""How much of a proposed step `stabilize` takes: one trial as a rule, and a closer look when in doubt."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from cgd_jax.control.gauges import SPELL, scrambling
from cgd_jax.control.governor import Governor
from cgd_jax.control.probe import EDGE, Point, Search, acceptable, backtrack, first_trial, length, only_if
from cgd_jax.control.response import StepFor, measure_response
from cgd_jax.run import PyTree

# Shares of the bend at half a step that the parabola through the whole step misses.
_QUADRATIC = 1e-3
_FAR_FROM_QUADRATIC = 0.03


class Review(NamedTuple):
    """The search along the step, and the governor with what was learnt on the way."""

    search: Search
    governor: Governor


def review(
    step: PyTree, allowance: jax.Array, base_step: PyTree, step_for: StepFor, point: Point, governor: Governor
) -> Review:
    """Try `step`. Now and then, and if it fails, measure the base and the loss as well."""
    free, finite, starting = ~governor.engaged, jnp.isfinite(point.rounding), governor.starting
    first = first_trial(point, step)
    passed = acceptable(first.whole, allowance)

    def suspicious(governor: Governor) -> jax.Array:
        """Whether the step is too long unless the loss is quadratic: too noisy, or an adaptive base's overshoot."""
        swings = (first.whole.value > point.value) & (governor.response.edge == 0) & ~governor.overreached
        noise = scrambling(governor.gauges, governor.response, governor.size, governor.first_size)
        return free & jnp.where(governor.noisy, noise, swings)

    def measured(governor: Governor) -> Governor:
        response, size = measure_response(step_for, base_step, point), length(point.params)
        # Adam looks linear in a gradient far smaller than those it remembers.
        edge = jnp.where(starting | (governor.response.edge > 0), response.edge, 0)
        return governor._replace(
            response=response._replace(edge=edge),
            size=size,
            first_size=jnp.where(starting, size, governor.first_size),
            reviewed_for=jnp.minimum(governor.gauges.steps / 4, SPELL).astype(jnp.int32) + 1,
        )

    def look_closer(before: Review) -> Review:
        governor = only_if(due | (free & ~passed), measured, before.governor)
        suspected = due & suspicious(governor)
        search = backtrack(point, step, first, allowance, insist=suspected)
        # On a quadratic loss, linear theory is exact, and a long step does no lasting harm.
        whole = search.whole
        stable = free & (search.misfit < _QUADRATIC) & (2 * whole.bend < EDGE * governor.response.edge * whole.square)
        misshapen = search.misfit > jnp.where(governor.noisy, _QUADRATIC, _FAR_FROM_QUADRATIC)
        all_of_it = search._replace(share=first.share, trial=whole)
        return Review(
            optax.tree.where(stable | acceptable(whole, allowance), all_of_it, search),
            governor._replace(overreached=governor.overreached | (suspected & misshapen)),
        )

    due = (governor.reviewed_for == 0) & (starting | governor.engaged | suspicious(governor))
    search, after = only_if(finite & (due | ~passed | first.blurred), look_closer, Review(first, governor))
    return Review(search._replace(share=jnp.where(finite, search.share, 0)), after)
