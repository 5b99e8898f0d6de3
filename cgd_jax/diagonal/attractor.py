"""What a run that has not converged does in its second half: a cycle, chaos, or a slow escape."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from cgd_jax.diagonal.model import Weights
from cgd_jax.diagonal.setting import Setting
from cgd_jax.run import PyTree, Run
from cgd_jax.sweeps.attractors import Lyapunov, Period, exceeds_envelope, extend_envelope

LYAPUNOV, PERIOD = Lyapunov(burn_in=0), Period()


class Observed(NamedTuple):
    """The two observers' states. `envelope` is each weight's largest size in the third quarter of the run."""

    weights: Weights
    tangent: PyTree
    recurrence: PyTree
    envelope: Weights
    doubled: jax.Array


def start_observing(setting: Setting, weights: Weights, steps: jax.Array) -> Observed:
    """The observers' states at the run's halfway point, with `steps` to go."""
    run = setting.run(weights)
    sizes = _unsigned(run)
    return Observed(
        weights, LYAPUNOV.init(run, steps), PERIOD.init(sizes, steps), sizes.params, jnp.zeros_like(setting.eta)
    )


def observe_step(setting: Setting, state: Observed, t: jax.Array, steps: jax.Array) -> Observed:
    """Step `t` of the `steps` that are watched."""
    run = setting.run(state.weights, t)
    return Observed(
        setting.descend(state.weights),
        LYAPUNOV.update(state.tangent, run),
        PERIOD.update(state.recurrence, _unsigned(run)),
        extend_envelope(state.envelope, state.weights, 2 * t <= steps),
        jnp.where((2 * t > steps) & exceeds_envelope(state.weights, state.envelope, 2), 1, state.doubled),
    )


def results(setting: Setting, state: Observed, t: jax.Array) -> dict[str, jax.Array]:
    """The period or NaN, the Lyapunov exponent, and whether a weight has doubled, and so is still growing."""
    run = setting.run(state.weights, t)
    period = PERIOD.result(state.recurrence, _unsigned(run))
    return {"period": period, "lyapunov": LYAPUNOV.result(state.tangent, run), "doubled": state.doubled}


def _unsigned(run: Run) -> Run:
    """A weight's sign changes neither β nor what follows, so a flip of it does not lengthen a cycle."""
    return dataclasses.replace(run, params=jax.tree.map(jnp.abs, run.params))
