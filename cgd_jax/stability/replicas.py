"""The mean-square limit without a matrix: follow copies of a small error, each on batches of its own.

The mean square is carried by rare copies that grow fast, which a plain average would lose. So after each step the
copies are resampled in proportion to their squares, and scaled to one length, as in a particle filter. The mean
square of the lengths is then that step's growth. The rate is moved in ever smaller increments to where that is zero.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from cgd_jax._core.linear_step import linearize_update
from cgd_jax._core.precision import full_precision
from cgd_jax._core.tracing import Traced
from cgd_jax._core.trees import dot, random_like
from cgd_jax.curvature import stacks
from cgd_jax.curvature.products import hessian_product, trace_loss
from cgd_jax.run import PyTree
from cgd_jax.stability.critical_rate import UnknownRateError
from cgd_jax.stability.landscape import Landscape
from cgd_jax.stability.step_map import StepMap
from cgd_jax.stability.traced_run import TracedRun

_STAGES, _PARTS = 100, 4  # the rate is fixed within a stage, whose parts show how far the growth scatters
_INCREMENTS = 0.5, 0.005  # the first and the last, in the rate's logarithm


class Sampling(NamedTuple):
    batch_size: int
    copies: int
    steps: int
    key: jax.Array


def estimated_limit(
    quadratic: StepMap, landscape: Landscape, batch_loss: Traced, data: PyTree, first: float, sampling: Sampling
) -> tuple[float, float]:
    """The rate at which the copies neither grow nor shrink, and its relative scatter over the last stages."""
    stage = _Stage(sampling.batch_size, sampling.copies, _PARTS * math.ceil(sampling.steps / _STAGES / _PARTS))
    errors = quadratic.apply(_RandomErrors(sampling.copies), (float(first), landscape.highest))
    rate, usual, rates, growths = float(first), 0.0, [], []
    for index, increment in enumerate(np.geomspace(*_INCREMENTS, _STAGES)):
        key = jax.random.fold_in(sampling.key, index)
        errors, parts, curvature = quadratic.apply(stage, (rate, landscape.highest), batch_loss, data, errors, key)
        parts = np.asarray(parts, float)
        if np.isnan(parts).any():
            raise UnknownRateError("The Hessian of some batch is not finite.")
        rates.append(rate)
        growths.append(parts.sum())
        # With few copies the growth scatters, and the mean of its log is below the log of its mean by this much.
        growth = parts.sum() + _PARTS * parts.var(ddof=1) / 2
        # Growth along a direction that curves down is progress, and no sign of too high a rate.
        growth = growth if curvature > 0 else -abs(growth)
        usual = min(0.7 * usual + 0.3 * abs(growth), 5 * abs(growth)) if index else abs(growth)
        rate = float(rate * np.exp(-increment * np.clip(growth / (usual or 1), -2, 2)))
    late, left = np.log(rates[-_STAGES // 4 :]), np.array(growths[-_STAGES // 4 :])
    if left.mean() > 2 * left.std():
        raise UnknownRateError(
            "Errors grew at every rate that was tried, as they do where the loss curves down, and that hides the "
            "noise. Ask nearer a minimum."
        )
    return float(np.exp(late.mean())), float(late.std())


class _RandomErrors(NamedTuple):
    copies: int

    def __call__(self, start: TracedRun) -> PyTree:
        params, state = start.variables()
        return random_like(stacks.zeros(params, self.copies)), stacks.zeros(state, self.copies)


class _Stage(NamedTuple):
    """Some steps at one rate. Returns the errors, their log growth in each part, and their mean curvature."""

    batch_size: int
    copies: int
    steps: int

    def __call__(self, start: TracedRun, batch_loss: Traced, data: PyTree, errors: PyTree, key: jax.Array) -> Any:
        rows, (_, update, point) = len(jax.tree.leaves(data)[0]), start.evaluated()

        def respond(change: PyTree, state: list[jax.Array], offset: PyTree) -> tuple[PyTree, list[jax.Array]]:
            linear = linearize_update(update, point, grad=change, state=state, params=offset)
            return linear.d_updates, linear.d_floats

        def move(error: PyTree, picked: jax.Array) -> tuple[PyTree, jax.Array]:
            offset, state = error
            loss = trace_loss(lambda x: batch_loss(x, stacks.take(data, picked)), point.params)
            change = hessian_product(loss, point.params)(offset)
            step, state = respond(change, state, offset)
            return (optax.tree.add(offset, step), state), dot(offset, change)

        @jax.vmap
        def energies(error: PyTree) -> jax.Array:
            (offset, state), still = error, optax.tree.zeros_like(point.params)
            velocity = respond(still, state, still)[0]
            return jnp.stack([dot(offset, offset), dot(velocity, velocity)])

        def step(errors: PyTree, draws: tuple[jax.Array, jax.Array]) -> tuple[PyTree, tuple[jax.Array, jax.Array]]:
            errors, curvatures = jax.vmap(move)(errors, draws[0])
            squares = energies(errors) @ weights
            chosen = _resample(squares, draws[1])
            errors = jax.vmap(optax.tree.scale)(jax.lax.rsqrt(squares[chosen]), stacks.take(errors, chosen))
            return errors, (jnp.log(squares.mean()), curvatures.mean())

        with full_precision():
            # Momentum carries a large error through zero, so a copy's length counts velocity as much as position.
            means = energies(errors).mean(axis=0)
            weights = jnp.where(means > 0, 1 / means, 0) / jnp.sum(means > 0)
            first, second = jax.random.split(key)
            picked = jax.random.randint(first, (self.steps, self.copies, self.batch_size), 0, rows)
            phases = jax.random.uniform(second, (self.steps,))
            errors, (growths, curvatures) = jax.lax.scan(step, errors, (picked, phases))
        return errors, growths.reshape(_PARTS, -1).sum(axis=1), curvatures.mean()


def _resample(weights: jax.Array, phase: jax.Array) -> jax.Array:
    """Systematic resampling: evenly spaced points on the weights laid end to end."""
    ends = jnp.cumsum(weights)
    points = (jnp.arange(len(weights)) + phase) / len(weights) * ends[-1]
    return jnp.minimum(jnp.searchsorted(ends, points, side="right", method="compare_all"), len(weights) - 1)
