"""Trial steps on a copy of a run, and what they show."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from cgd_jax._core.precision import widen
from cgd_jax._core.tracing import Traced, trace
from cgd_jax._core.trees import dot
from cgd_jax.control.step_readings import Trial, extend_path, relative_travel, try_step
from cgd_jax.curvature.products import trace_loss
from cgd_jax.run import PyTree, Run
from cgd_jax.stability.stages import zeros_like
from cgd_jax.stability.traced_update import Point, next_update, trace_update, value_and_grad

LEAST_STEPS = 4


class RunCopy(NamedTuple):
    """A run in float32 at least, and without its monitors. The loss takes the parameters and the step's number."""

    loss: Traced
    update: Traced
    point: Point

    @classmethod
    def of(cls, run: Run) -> "RunCopy":
        step, params = np.int32(run.step), widen(run.params)
        loss = trace_loss(lambda x, step: run.replace(step=step).value_fn()(x), run.params, step)
        update, state = trace_update(
            run.optimizer, run.opt_state, params, lambda at: at.keywords(lambda x: loss(x, at.step))
        )
        loss, update = jax.device_put((loss, update))  # or NumPy data would be copied at every call
        return cls(loss, update, Point(None, state, params, None, step)).evaluated()

    def evaluated(self, **changes: Any) -> "RunCopy":
        """The copy with these changes to its point, and with the loss and the gradient there."""
        point = self.point._replace(**changes)
        value, grad = value_and_grad(self.loss, point.params, point.step)
        return self._replace(point=point._replace(value=value, grad=grad))

    def called(self, calls: int = 1) -> "RunCopy":
        """The copy after this many calls of the optimiser."""
        copy = self
        for _ in range(calls):
            updates, state = next_update(copy.update, copy.point, 1.0)
            params = _add_scaled(copy.point.params, 1.0, updates)
            copy = copy.evaluated(params=params, state=state, step=copy.point.step + np.int32(1))
        return copy

    def step_shares(self, after: "RunCopy") -> PyTree:
        """Each leaf's share of the curvature along the way to `after`. It needs no second derivative."""
        return _curvature_shares(self.point, self.evaluated(params=after.point.params).point)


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


class _Sums(NamedTuple):
    path: PyTree
    mean_grad: PyTree
    mean_params: PyTree


def try_steps(copy: RunCopy, steps: int, calls: int) -> tuple[Trials, RunCopy]:
    """Take `steps` steps of `calls` calls each. Each is tried on the batch of its last call."""
    sums, rows = _Sums(*(zeros_like(copy.point.params) for _ in _Sums._fields)), []
    for taken in range(steps):
        start, last = copy, copy.called(calls - 1)
        start, copy = start if calls == 1 else start.evaluated(step=last.point.step), last.called()
        value = _value(copy.loss, copy.point.params, start.point.step)
        sums, readings, no_gradient = _read(start.point._replace(state=[]), copy.point.params, value, sums, taken + 1)
        # This waits, so that few copies of the parameters exist at once.
        rows.append((start.point.step, *np.asarray(readings), np.asarray(no_gradient)))
    return Trials(*map(np.array, zip(*rows, strict=True))), copy


def loss_of_scaling(copy: RunCopy, trials: Trials, factor: float) -> int:
    """With every weight times `factor`, is the loss on the trial batches clearly higher (1), lower (−1), or neither?

    Clearly means by two standard errors of the mean loss. A few batches are enough to show a rise, as is usual.
    """
    scaled, rises = _add_scaled(copy.point.params, factor - 1, copy.point.params), []

    def margin() -> float:
        return 2 * trials.loss.std(dtype=float) / len(rises) ** 0.5 + trials.rounding

    for step, loss in zip(trials.step, trials.loss, strict=True):
        rises.append(float(_value(copy.loss, scaled, step)) - loss)
        if len(rises) >= LEAST_STEPS and not np.mean(rises) <= margin():  # NaN too, as where a norm is zero
            return 1
    return -int(np.mean(rises) < -margin())


def is_collapsed(copy: RunCopy, trials: Trials) -> bool:
    """Do dead leaves hold most of the parameters that the loss could train?

    A dead leaf has no gradient on most of the later trial batches, and the loss is no higher with zeros in its place.
    That tells it from one at its minimum, or one that serves only some batches.
    """
    later = slice(len(trials.step) // 2, None)
    (leaves, structure), idle = jax.tree.flatten(copy.point.params), trials.no_gradient[later].mean(axis=0) > 0.5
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


_add_scaled = jax.jit(optax.tree.add_scale)
_value = jax.jit(Traced.__call__)


@jax.jit(donate_argnames="sums")
def _read(start: Point, end: PyTree, value: jax.Array, sums: _Sums, count: int) -> tuple[_Sums, jax.Array, jax.Array]:
    step = optax.tree.sub(end, start.params)
    trial = try_step(lambda _: value, start.params, start.value, start.grad, step)
    # Welford's recurrence, which keeps the digits of a small spread.
    grad, params = optax.tree.sub((start.grad, start.params), (sums.mean_grad, sums.mean_params))
    means = optax.tree.add_scale((sums.mean_grad, sums.mean_params), 1 / count, (grad, params))
    sums = _Sums(extend_path(sums.path, step), *means)
    travel, covariance = relative_travel(start.grad, sums.path, start.params), (1 - 1 / count) * dot(grad, params)
    no_gradient = jnp.stack([~leaf.any() for leaf in jax.tree.leaves(start.grad)])
    return sums, jnp.stack([start.value, *trial, travel, covariance]), no_gradient


@jax.jit
def _curvature_shares(start: Point, end: Point) -> PyTree:
    step, change = optax.tree.sub((end.params, end.grad), (start.params, start.grad))
    parts = jax.tree.map(lambda p, y: jnp.abs(dot(p, y)), step, change)
    return optax.tree.scale(1 / optax.tree.sum(parts), parts)
