"""The largest Lyapunov exponent of a run, whose parameters and floating-point optimiser state are one system."""

import dataclasses
import math
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax

from cgd_jax._core import linear_step, trees
from cgd_jax._core.linear_step import UpdatePoint, linearize_step, update_at
from cgd_jax.curvature.products import with_true_second_derivative
from cgd_jax.run import PyTree, Run


class _Tangent(NamedTuple):
    """A perturbation of the run, whose true size is `_rescaling(...) ** rescalings` times larger."""

    params: PyTree
    floats: list[jax.Array]
    rescalings: jax.Array
    first_size: jax.Array  # at `measured_from`
    follows_from: jax.Array
    measured_from: jax.Array


@dataclasses.dataclass(frozen=True)
class Lyapunov:
    """Record the largest Lyapunov exponent: the mean growth, in nats a step, of a small change to the run.

    It is positive for chaos, negative at a stable point or cycle, and zero where minimisers lie side by side. With
    minibatches it compares two runs that see the same batches. It is NaN for a run that diverged.

    Args:
        burn_in: The share of the steps that is left out, so that the run can settle first.

    Example:
        >>> import optax, cgd_jax
        >>> make_run = lambda a: cgd_jax.Run(lambda w: (w**2 - a) ** 2 / 4, 0.5, optax.sgd(1.0))
        >>> observe = {"exponent": cgd_jax.Lyapunov(), "period": cgd_jax.Period()}
        >>> result = cgd_jax.sweep(make_run, {"a": [0.25, 1.1, 1.5]}, steps=2000, observe=observe)
        >>> (result.exponent > 0).values.tolist(), result.period.values.tolist()
        ([False, False, True], [1.0, 2.0, nan])
    """

    burn_in: float = 0.5
    needs_whole_run: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if not 0 <= self.burn_in < 1:
            raise ValueError(f"burn_in is a share of the steps, at least 0 and below 1, got {self.burn_in}.")

    def init(self, run: Run, steps: jax.Array) -> _Tangent:
        skipped = (jnp.float32(steps) * self.burn_in).astype(jnp.int32)
        zero = jnp.zeros_like(trees.largest(run.params))
        # The state is perturbed only through the parameters: a constant in it, such as a rate, would never shrink.
        floats = optax.tree.zeros_like(state_floats(run))
        # In the second half of the burn-in the tangent turns towards the direction that grows fastest.
        return _Tangent(trees.random_like(run.params), floats, zero, zero, run.step + skipped // 2, run.step + skipped)

    def update(self, state: _Tangent, run: Run) -> _Tangent:
        size, base = _size(state), _rescaling(run)
        # Powers of two keep it in range exactly, and need no logarithm.
        is_large, is_small = size > base, size < 1 / base
        factor = jnp.where(is_large, 1 / base, jnp.where(is_small, base, 1.0))
        rescaled = jnp.where(is_large, 1, jnp.where(is_small, -1, 0))
        tangent = state.params, state.floats
        tangent = optax.tree.cast_like(optax.tree.scale(factor, tangent), tangent)
        params, floats = optax.tree.where(run.step >= state.follows_from, _pushed_forward(run, *tangent), tangent)
        begins = run.step == state.measured_from
        return state._replace(
            params=params,
            floats=floats,
            rescalings=jnp.where(begins, 0, state.rescalings) + rescaled,
            first_size=jnp.where(begins, size, state.first_size),
        )

    def result(self, state: _Tangent, run: Run) -> jax.Array:
        size, steps = _size(state), run.step - state.measured_from
        growth = jnp.log(size) - jnp.log(state.first_size) + state.rescalings * math.log(_rescaling(run))
        exponent = jnp.where(size == 0, -jnp.inf, growth / steps.astype(size.dtype))
        return jnp.where((steps > 0) & trees.all_finite(run.params), exponent, jnp.nan)


def _pushed_forward(run: Run, d_params: PyTree, d_floats: list[jax.Array]) -> tuple[PyTree, list[jax.Array]]:
    """The step's Jacobian times a tangent."""
    leaves, structure = jax.tree.flatten(run.opt_state)
    value_fn = with_true_second_derivative(run.value_fn())

    def update(point: UpdatePoint) -> tuple[PyTree, list[jax.Array]]:
        return update_at(run.optimizer, structure, point, point.keywords(value_fn))

    at = UpdatePoint(None, list(map(jnp.asarray, leaves)), run.params, None, run.step)
    d_params, d_floats = optax.tree.cast_like((d_params, d_floats), (run.params, state_floats(run)))
    step, d_grad = linearize_step(value_fn, update, at, d_params, d_floats)
    d_params = optax.tree.add(d_params, step.d_updates)
    # Adam's square root has no derivative at an entry that the loss has never used. Such an entry is left out.
    return jax.tree.map(lambda dw, dg: jnp.where(jnp.isnan(dw) & (dg == 0), 0, dw), d_params, d_grad), step.d_floats


def _size(tangent: _Tangent) -> jax.Array:
    # A part of the state that has no derivative matters only if it reaches the parameters.
    floats = [jnp.where(jnp.isfinite(leaf), leaf, 0) for leaf in tangent.floats]
    return trees.total(jnp.abs, (tangent.params, floats)).astype(tangent.first_size.dtype)


def _rescaling(run: Run) -> float:
    return 2.0 ** min(
        64, *(jnp.finfo(leaf.dtype).maxexp // 4 for leaf in jax.tree.leaves((run.params, state_floats(run))))
    )


def state_floats(run: Run) -> list[jax.Array]:
    """The floating-point arrays of the optimiser's state."""
    return list(map(jnp.asarray, linear_step.floats(jax.tree.leaves(run.opt_state))))
