"""How much of a proposed step `stabilize` takes: one trial as a rule, and a closer look when in doubt."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from cgd_jax.control.gauges import SPELL, scrambling
from cgd_jax.control.governor import Governor
from cgd_jax.control.probe import EDGE, Point, Search, acceptable, backtrack, first_trial, length, only_if
from cgd_jax.control.response import Response, StepFor, measure_response
from cgd_jax.run import PyTree


class Verdict(NamedTuple):
    """The search along the step, and what was learnt on the way."""

    search: Search
    scrambled: jax.Array  # the base is stable, but noisy enough to harm a network
    response: Response
    size: jax.Array


def review(
    step: PyTree, allowance: jax.Array, base_step: PyTree, step_for: StepFor, point: Point, governor: Governor
) -> tuple[Search, jax.Array, Governor]:
    """The search along `step`, whether the base scrambles the weights, and the governor with its facts renewed."""
    free, finite, starting = ~governor.engaged, jnp.isfinite(point.rounding), governor.gauges.steps == 0

    def suspect(verdict: Verdict) -> jax.Array:
        return free & governor.noisy & scrambling(governor.gauges, verdict.response, verdict.size, governor.first_size)

    def renew(verdict: Verdict) -> Verdict:
        return verdict._replace(response=measure_response(step_for, base_step, point), size=length(point.params))

    def look_closer(verdict: Verdict) -> Verdict:
        verdict = only_if(due | (free & ~passed), renew, verdict)
        suspected = due & suspect(verdict)
        search = backtrack(point, step, verdict.search, allowance, insist=suspected)
        # On a quadratic loss, linear theory is exact, and noise does no lasting harm.
        whole = search.whole
        stable = free & search.quadratic & (whole.bend * verdict.response.edge_rate < EDGE * whole.square)
        all_of_it = search._replace(share=jnp.ones_like(search.share), trial=whole)
        return verdict._replace(
            search=optax.tree.where(stable | acceptable(whole, allowance), all_of_it, search),
            scrambled=suspected & ~search.quadratic,
        )

    verdict = Verdict(first_trial(point, step), jnp.array(False), governor.response, governor.size)
    passed = acceptable(verdict.search.whole, allowance)
    due = (governor.reviewed_for == 0) & (suspect(verdict) | governor.engaged | starting)
    search, scrambled, response, size = only_if(finite & (due | ~passed | verdict.search.blurred), look_closer, verdict)
    wait = jnp.minimum(governor.gauges.steps / 4, SPELL).astype(jnp.int32) + 1
    governor = governor._replace(
        response=response,
        size=size,
        first_size=jnp.where(starting, size, governor.first_size),
        reviewed_for=jnp.where(due, wait, governor.reviewed_for),
    )
    return search._replace(share=jnp.where(finite, search.share, 0)), scrambled, governor
