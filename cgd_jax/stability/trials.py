"""Trial steps on a copy of a run, and what they show."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from cgd_jax.curvature.traced_loss import TracedLoss, trace_loss
from cgd_jax.precision import full_precision, widen, working_dtype
from cgd_jax.run import PyTree, Run
from cgd_jax.stability.gain import STAND_IN, general_direction
from cgd_jax.stability.traced_update import Point, TracedUpdate, is_counter, trace_update
from cgd_jax.step_readings import Trial, extend_path, relative_travel, try_step
from cgd_jax.tracing import trace
from cgd_jax.trees import dot, largest


class Copy(NamedTuple):
    """A run in float32 at least, and without its monitors. The loss takes the parameters and the step's number."""

    loss: TracedLoss
    update: TracedUpdate
    point: Point

    @classmethod
    def of(cls, run: Run) -> "Copy":
        step, params = jnp.asarray(run.step, jnp.int32), widen(run.params)
        loss = trace_loss(lambda x, step: dataclasses.replace(run, step=step).value_fn()(x), run.params, step)
        update, state = trace_update(
            run.optimizer, run.opt_state, params, lambda at: at.keywords(lambda x: loss(x, at.step))
        )
        return cls(loss, update, Point(None, state, params, None, step)).evaluated()

    def evaluated(self, **changes: PyTree) -> "Copy":
        """The copy with these changes to its point, and with the loss and the gradient there."""
        point = self.point._replace(**changes)
        value, grad = _value_and_grad(self.loss, point.params, point.step)
        return self._replace(point=point._replace(value=value, grad=grad))

    def called(self, calls: int = 1) -> "Copy":
        """The copy after this many calls of the optimiser."""
        copy = self
        for _ in range(calls):
            copy = copy._replace(point=_call(copy.update, copy.point)[0]).evaluated()
        return copy

    def rehearsed(self) -> tuple["Copy", bool, bool]:
        """The same on the old gradient, which is cheaper. Also: would a gradient move anything? Does a counter wrap?"""
        point, _, wraps = _call(self.update, self.point)
        return self._replace(point=point), bool(_call(self.update, _nudged(self.point))[1]), bool(wraps)

    def is_mostly_dead(self, silent: np.ndarray, nearby: bool) -> bool:
        """Do the `silent` leaves hold most of the parameters that the loss could train?

        With `nearby`, a leaf must have no gradient beside the point either, or it may just be at its minimum.
        """
        sizes = np.array([leaf.size for leaf in jax.tree.leaves(self.point.params)])
        if not silent.any():
            return False
        if nearby:
            silent = silent & np.asarray(_silent(self.evaluated(params=_near(self.point.params)).point.grad))
        # A leaf that is unused, or behind stop_gradient, has a gradient that depends on nothing.
        gradient, _ = trace(jax.grad(self.loss), self.point.params, self.point.step)
        trainable = sizes * jax.tree.leaves(gradient.depends_on([True] * len(gradient.inputs)))
        return bool(2 * trainable[silent].sum() > trainable.sum())

    def step_shares(self, after: "Copy") -> PyTree:
        """Each leaf's share of the curvature along the way to `after`. It needs no second derivative."""
        return _curvature_shares(self.point, self.evaluated(params=after.point.params).point)


class Trials(NamedTuple):
    """For each trial step, the loss before it and the two parts of its `Trial`. The rest are of all the steps.

    `noise_share` is the mean loss, less the loss at the mean of the parameters, over the mean loss. It comes from
    the covariance of gradient and position, which on a quadratic is twice that difference.
    """

    loss: np.ndarray
    descent: np.ndarray
    remainder: np.ndarray
    travel: float
    noise_share: float
    rounding: float  # of the loss
    silent: np.ndarray  # for each leaf, whether it never had a gradient

    @property
    def step_ratio(self) -> float:
        """NaN if the steps do not point downhill, or change the loss by no more than its rounding."""
        total = Trial(self.descent.sum(), self.remainder.sum())  # pyrefly: ignore
        return float(total.step_ratio) if self.descent.mean() > self.rounding else np.nan


class _Sums(NamedTuple):
    path: PyTree
    mean_grad: PyTree
    mean_params: PyTree


def try_steps(copy: Copy, steps: int, calls: int) -> tuple[Trials, Copy]:
    """Take `steps` steps of `calls` calls each. Each is tried on the batch of its last call."""
    sums, rows = _no_sums(copy.point.params), []
    for taken in range(steps):
        start, last = copy, copy.called(calls - 1)
        start, copy = start if calls == 1 else start.evaluated(step=last.point.step), last.called()
        sums, row = _read(copy.loss, start.point._replace(state=[]), copy.point.params, sums, taken + 1)
        rows.append(np.asarray(row, float))  # waits, so that few copies of the parameters exist at once
    loss, descent, remainder, travel, covariance = np.transpose(rows)
    noise_share = covariance.sum() / 2 / loss.sum() if (loss > 0).all() and np.isfinite(loss).all() else np.nan
    rounding = 4 * float(jnp.finfo(copy.point.value.dtype).eps) * np.abs(loss).max()
    noise_share, silent = float(np.clip(noise_share, 0, 1)), np.asarray(_silent(sums.mean_grad))
    return Trials(loss, descent, remainder, float(travel[-1]), noise_share, rounding, silent), copy


@jax.jit
def _silent(grad: PyTree) -> jax.Array:
    return jnp.stack([~leaf.any() for leaf in jax.tree.leaves(grad)])


@jax.jit
def _no_sums(params: PyTree) -> _Sums:
    return _Sums(*optax.tree.zeros_like([params] * 3))


@jax.jit
def _value_and_grad(loss: TracedLoss, params: PyTree, step: jax.Array) -> tuple[jax.Array, PyTree]:
    with full_precision():
        value, grad = jax.value_and_grad(loss)(params, step)
    return value.astype(working_dtype(params)), grad


@jax.jit
def _call(update: TracedUpdate, point: Point) -> tuple[Point, jax.Array, jax.Array]:
    updates, state = update(point)
    params = optax.apply_updates(point.params, updates)
    wraps = jnp.array([(new < old).any() for new, old in zip(state, point.state, strict=True) if is_counter(old)]).any()
    return point._replace(params=params, state=state, step=point.step + 1), largest(updates) != 0, wraps


@jax.jit
def _nudged(point: Point) -> Point:
    """A gradient that is not zero, and that does not just cancel a weight decay."""
    return point._replace(grad=jax.tree.map(lambda g: 2 * g + STAND_IN, point.grad))


@jax.jit
def _near(params: PyTree) -> PyTree:
    return jax.tree.map(lambda x, direction: x + 1e-4 * (1 + jnp.abs(x)) * direction, params, general_direction(params))


@jax.jit
def _read(loss: TracedLoss, start: Point, end: PyTree, sums: _Sums, count: int) -> tuple[_Sums, jax.Array]:
    with full_precision():
        step = optax.tree.sub(end, start.params)
        trial = try_step(lambda x: loss(x, start.step), start.params, start.value, start.grad, step)
        # Welford's recurrence, which keeps the digits of a small spread.
        grad, params = optax.tree.sub((start.grad, start.params), (sums.mean_grad, sums.mean_params))
        means = optax.tree.add_scale((sums.mean_grad, sums.mean_params), 1 / count, (grad, params))
        sums = _Sums(extend_path(sums.path, step), *means)
        travel = relative_travel(start.grad, sums.path, start.params)
        return sums, jnp.stack([start.value, *trial, travel, (1 - 1 / count) * dot(grad, params)])


@jax.jit
def _curvature_shares(start: Point, end: Point) -> PyTree:
    step, change = optax.tree.sub((end.params, end.grad), (start.params, start.grad))
    parts = jax.tree.map(lambda p, y: jnp.abs(dot(p, y)), step, change)
    return optax.tree.scale(1 / optax.tree.sum(parts), parts)
