"""The mean-square limit without a matrix: follow copies of a small error, each on batches of its own.

The mean square is carried by rare copies that grow fast, which a plain average would lose. So after each step the
copies are resampled in proportion to their squares, and scaled to one length, as in a particle filter. The mean
square of the lengths is then that step's growth. The rate is moved in ever smaller increments to where that is zero.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from cgd_jax._core.linear_step import UpdatePoint, linearize_update
from cgd_jax._core.precision import full_precision
from cgd_jax._core.tracing import Traced
from cgd_jax._core.trees import dot, random_like
from cgd_jax.curvature import stacks
from cgd_jax.run import PyTree
from cgd_jax.stability.critical_rate import UnknownRateError
from cgd_jax.stability.heavy_rows import RowSplit, batch_product, draw_heavy, split_rows
from cgd_jax.stability.landscape import Landscape
from cgd_jax.stability.step_map import StepMap
from cgd_jax.stability.traced_run import TracedRun

_STAGES, _PARTS = 100, 4  # the rate is fixed within a stage, whose parts show how far the growth scatters
_INCREMENTS = 0.5, 0.005  # the first and the last, in the rate's logarithm
_MOST_HALVINGS = 40
_GOLDEN_RATIO = (1 + 5**0.5) / 2  # Its multiples are spread evenly modulo 1.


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
    errors = quadratic.apply(_RandomErrors(sampling.copies), (float(first), 1.0))
    split = jax.device_put(split_rows(batch_loss, landscape.params, data, sampling.batch_size))
    keys = (jax.random.fold_in(sampling.key, index) for index in itertools.count())

    def growth_at(rate: float) -> tuple[float, float]:
        """The log growth in one more stage: as it steers the rate, and as it was seen."""
        nonlocal errors
        errors, parts, curves_down = quadratic.apply(stage, (rate, 1.0), batch_loss, data, split, errors, next(keys))
        parts = np.asarray(parts, float)
        if np.isnan(parts).any():
            raise UnknownRateError("The Hessian of some batch is not finite.")
        # With few copies the growth scatters, and the mean of its log is below the log of its mean by this much.
        growth = parts.sum() + _PARTS * parts.var(ddof=1) / 2
        growth -= stage.steps * landscape.precision.eps  # or a flat direction would grow by its rounding
        # Growth along a direction that curves down is progress, and no sign of too high a rate.
        return -abs(growth) if curves_down else growth, parts.sum()

    # The limit can be any number of times below the noiseless one, so the rate is first halved until the errors shrink.
    halved = (float(first) / 2**times for times in range(_MOST_HALVINGS))
    rate = next((rate for rate in halved if growth_at(rate)[0] <= 0), float(first))
    usual, rates, growths = 0.0, [], []
    for index, increment in enumerate(np.geomspace(*_INCREMENTS, _STAGES)):
        growth, seen = growth_at(rate)
        rates.append(rate)
        growths.append(seen)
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
    """Some steps at one rate. Returns the errors, their log growth in each part, and whether they lie downhill."""

    batch_size: int
    copies: int
    steps: int

    @full_precision()
    def __call__(
        self, start: TracedRun, batch_loss: Traced, data: PyTree, split: RowSplit, errors: PyTree, key: jax.Array
    ) -> Any:
        _, update, point = start.evaluated()
        product = functools.partial(batch_product, batch_loss, point.params, data)

        def move(error: PyTree, rows: jax.Array, heavy: Any, weight: Any) -> tuple[PyTree, jax.Array]:
            offset, state = error
            change = product(rows, offset)
            if heavy is not None:
                extra = optax.tree.sub(product(rows.at[0].set(heavy), offset), change)
                change = optax.tree.cast_like(optax.tree.add_scale(change, weight, extra), offset)
            moved = linearize_update(update, point, grad=change, state=state, params=offset)
            from_rest = linearize_update(update, point, grad=change, params=offset)
            pulls = jnp.stack([dot(offset, change), -dot(offset, from_rest.d_updates)])
            return (optax.tree.add(offset, moved.d_updates), moved.d_floats), pulls

        def step(errors: PyTree, draws: tuple[Any, ...]) -> tuple[PyTree, tuple[jax.Array, jax.Array]]:
            *batches, phase = draws
            errors, pulls = jax.vmap(move, (0, 0, None, 0))(errors, *batches)
            squares = square_lengths(errors)
            chosen = _resample(squares, phase)
            errors = jax.vmap(optax.tree.scale)(jax.lax.rsqrt(squares[chosen]), stacks.take(errors, chosen))
            return errors, (jnp.log(squares.mean()), pulls.mean(axis=0))

        square_lengths = _measure(update, point, errors)
        errors, (growths, pulls) = jax.lax.scan(step, errors, self._draws(split, key))
        # The errors lie downhill if the loss clearly pushes them out, and weight decay does not pull them back.
        curves_down = (pulls.mean(axis=0) < -2 * pulls.std(axis=0) / self.steps**0.5).all()
        return errors, growths.reshape(_PARTS, -1).sum(axis=1), curves_down

    def _draws(self, split: RowSplit, key: jax.Array) -> tuple[Any, ...]:
        """For each step: the copies' light rows, a heavy row and its weights if there are any, and a phase."""
        light_key, phase_key, heavy_key = jax.random.split(key, 3)
        # Each copy's rows are independent draws. Together the copies cover the data evenly, which lowers the scatter.
        rows = len(split.light)
        shifts = jax.random.randint(light_key, (self.steps, 1, self.batch_size), 0, rows)
        spread = (np.arange(self.copies)[:, None] * _GOLDEN_RATIO % 1 * rows).astype(np.int32)
        light = split.light[(shifts + spread) % rows]
        heavy = (
            draw_heavy(heavy_key, split, self.batch_size, self.steps, self.copies) if len(split.heavy) else (None,) * 2
        )
        return light, *heavy, jax.random.uniform(phase_key, (self.steps,))


def _measure(update: Traced, point: UpdatePoint, errors: PyTree) -> Callable[[PyTree], jax.Array]:
    """A function from the copies to their square lengths, whose mean is 1 for these `errors`.

    Copies are best chosen by what they will grow into, which a damped oscillator's energy shows. With x the error,
    v the velocity that momentum gives it, f the friction and ω² the ratio of their mean squares, that energy is
    (ω² + f²/2)x² + fxv + v².
    """

    @jax.vmap
    def products(error: PyTree) -> jax.Array:
        x, state = error
        coasting = linearize_update(update, point, state=state)
        v, next_v = coasting.d_updates, linearize_update(update, point, state=coasting.d_floats).d_updates
        return jnp.stack([dot(x, x), dot(x, v), dot(v, v), dot(v, next_v)])

    xx, xv, vv, kept = products(errors).mean(axis=0)
    friction = 1 - kept / vv
    weights = jnp.where(vv > 0, jnp.array([vv / xx + friction**2 / 2, friction, 1]), jnp.array([1, 0, 0]))
    weights /= weights @ jnp.array([xx, xv, vv])
    return lambda errors: products(errors)[:, :3] @ weights


def _resample(weights: jax.Array, phase: jax.Array) -> jax.Array:
    """Systematic resampling: evenly spaced points on the weights laid end to end."""
    ends = jnp.cumsum(weights)
    points = (jnp.arange(len(weights)) + phase) / len(weights) * ends[-1]
    return jnp.minimum(jnp.searchsorted(ends, points, side="right", method="compare_all"), len(weights) - 1)
