"""Trial steps on a copy of a run, and what they show."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from cgd_jax._core.linear_step import UpdatePoint
from cgd_jax._core.tracing import Traced, trace
from cgd_jax._core.trees import dot
from cgd_jax.control.step_readings import Trial, extend_path, relative_travel, try_step
from cgd_jax.run import PyTree
from cgd_jax.stability.response import zeros_like
from cgd_jax.stability.traced_run import TracedRun, add_scaled

LEAST_STEPS = 4


class Trials(NamedTuple):
    """What the trial steps show. Each array has a row for each step.

    Attributes:
        step: The number of its batch.
        loss: The loss before it.
        descent, remainder: The two parts of its `Trial`.
        travel: The relative travel so far.
        covariance: Its term in the covariance of gradient and position.
        no_gradient: For each leaf, whether its gradient is zero.
    """

    step: np.ndarray
    loss: np.ndarray
    descent: np.ndarray
    remainder: np.ndarray
    travel: np.ndarray
    covariance: np.ndarray
    no_gradient: np.ndarray

    @property
    def rounding(self) -> float:
        """That of the loss."""
        return 4 * float(np.finfo(self.loss.dtype).eps * np.abs(self.loss).max())

    @property
    def step_ratio(self) -> float:
        """NaN if the steps do not point downhill, or change the loss by no more than its rounding."""
        mean = Trial(self.descent.mean(dtype=float), self.remainder.mean(dtype=float))  # pyrefly: ignore
        return float(mean.step_ratio) if mean.descent > self.rounding else np.nan

    @property
    def noise_loss(self) -> float:
        """The mean loss, less the loss at the mean of the parameters. On a quadratic it is half the covariance."""
        return float(np.maximum(self.covariance.mean(dtype=float) / 2, 0))


class _Running(NamedTuple):
    path: PyTree
    mean_grad: PyTree
    mean_params: PyTree


def try_steps(copy: TracedRun, steps: int, calls: int) -> tuple[Trials, TracedRun]:
    """Take `steps` steps of `calls` calls each. Each is tried on the batch of its last call."""
    sums, rows = _Running(*(zeros_like(copy.point.params) for _ in _Running._fields)), []
    for taken in range(steps):
        last = copy.called(calls - 1)
        start = copy if calls == 1 else copy.evaluated(step=last.point.step)
        copy = last.called()
        value = _value(copy.loss, copy.point.params, start.point.step)
        sums, readings, no_gradient = _read_trial(
            start.point._replace(state=[]), copy.point.params, value, sums, taken + 1
        )
        # This waits, so that few copies of the parameters exist at once.
        rows.append((start.point.step, *np.asarray(readings), np.asarray(no_gradient)))
    return Trials(*map(np.array, zip(*rows, strict=True))), copy


def step_shares(copy: TracedRun, calls: int) -> PyTree:
    """Each leaf's share of the curvature along the next step, on its batch. It needs no second derivative."""
    end = copy.evaluated(params=copy.called(calls).point.params)
    return _curvature_shares(copy.point, end.point)


def loss_of_scaling(copy: TracedRun, trials: Trials, factor: float) -> int:
    """With every weight times `factor`, is the loss on the trial batches clearly higher (1), lower (−1), or neither?

    Clearly means by two standard errors of the mean loss. A few batches are enough to show a rise, as is usual.
    """
    scaled, rises = add_scaled(copy.point.params, factor - 1, copy.point.params), []

    def margin() -> float:
        return 2 * trials.loss.std(dtype=float) / len(rises) ** 0.5 + trials.rounding

    for step, loss in zip(trials.step, trials.loss, strict=True):
        rises.append(float(_value(copy.loss, scaled, step)) - loss)
        if len(rises) >= LEAST_STEPS and not np.mean(rises) <= margin():  # NaN too, as where a norm is zero
            return 1
    return -int(np.mean(rises) < -margin())


def is_collapsed(copy: TracedRun, trials: Trials) -> bool:
    """Do dead leaves hold most of the parameters that the loss could train?

    A dead leaf has no gradient on most of the later trial batches, and the loss is no higher with zeros in its place.
    That tells it from one at its minimum, or one that serves only some batches.
    """
    later = slice(len(trials.step) // 2, None)
    leaves, structure = jax.tree.flatten(copy.point.params)
    idle = trials.no_gradient[later].mean(axis=0) > 0.5
    if not idle.any():
        return False
    # A leaf that is unused, or behind stop_gradient, has a gradient that depends on nothing.
    gradient, _ = trace(jax.grad(copy.loss), copy.point.params, copy.point.step)
    depends = jax.tree.leaves(gradient.depends_on([True] * len(gradient.inputs)))
    sizes = np.array([leaf.size for leaf in leaves]) * depends
    dead = [bool(is_idle and size and leaf.any()) for is_idle, size, leaf in zip(idle, sizes, leaves, strict=True)]
    if 2 * sizes[dead].sum() <= sizes.sum():
        return False
    without = structure.unflatten(0 * leaf if is_dead else leaf for is_dead, leaf in zip(dead, leaves, strict=True))
    losses = [[_value(copy.loss, x, step) for x in (copy.point.params, without)] for step in trials.step[later]]
    return bool(np.median(np.diff(losses)) <= trials.rounding)


_value = jax.jit(Traced.__call__)


@jax.jit(donate_argnames="sums")
def _read_trial(
    start: UpdatePoint, end: PyTree, value: jax.Array, sums: _Running, count: int
) -> tuple[_Running, jax.Array, jax.Array]:
    step = optax.tree.sub(end, start.params)
    trial = try_step(lambda _: value, start.params, start.value, start.grad, step)
    # Welford's recurrence, which keeps the digits of a small spread.
    grad, params = optax.tree.sub((start.grad, start.params), (sums.mean_grad, sums.mean_params))
    means = optax.tree.add_scale((sums.mean_grad, sums.mean_params), 1 / count, (grad, params))
    sums = _Running(extend_path(sums.path, step), *means)
    travel = relative_travel(start.grad, sums.path, start.params)
    covariance = (1 - 1 / count) * dot(grad, params)
    no_gradient = jnp.stack([~leaf.any() for leaf in jax.tree.leaves(start.grad)])
    return sums, jnp.stack([start.value, *trial, travel, covariance]), no_gradient


@jax.jit
def _curvature_shares(start: UpdatePoint, end: UpdatePoint) -> PyTree:
    step, change = optax.tree.sub((end.params, end.grad), (start.params, start.grad))
    parts = jax.tree.map(lambda p, y: jnp.abs(dot(p, y)), step, change)
    return optax.tree.scale(1 / optax.tree.sum(parts), parts)
