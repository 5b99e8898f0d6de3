"""Two readings of the steps of any optimiser, which hold on minibatches, where the Hessian alone says little.

With f the loss on a step's own batch, g its gradient and p the step from θ:

    step ratio      = mean of (f(θ + p) − f(θ) − g·p) / mean of (−g·p)
    relative travel = Σ|gᵢmᵢ| / Σ|gᵢθᵢ|,   where m is the sum of about the last `WINDOW` steps.

The step ratio is ½ for a Newton step, and 1 for a step that gains nothing. Relative travel is how far the weights
that matter have lately moved, beside their own size. It does not change if a parameter is rescaled, ignores unused
embedding rows, and counts momentum without knowing of it.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from cgd_jax._core.precision import widen
from cgd_jax._core.trees import total
from cgd_jax.run import LossFn, PyTree

WINDOW = 20  # steps: twice the memory of the usual momentum of 0.9, so a path holds all that one gradient causes


class Trial(NamedTuple):
    """What the loss f does along a step p from θ. The sum or the mean of several trials is a `Trial` too."""

    descent: jax.Array  # −g·p, the fall that the gradient predicts
    remainder: jax.Array  # f(θ + p) − f(θ) − g·p, which is pᵀHp / 2 on a quadratic

    @property
    def step_ratio(self) -> jax.Array:
        """The share of the predicted fall that curvature takes back. It means nothing unless `descent` > 0."""
        return self.remainder / self.descent


def try_step(value_fn: LossFn, params: PyTree, value: jax.Array, grad: PyTree, step: PyTree) -> Trial:
    """Try `step` on the batch that gave `value` and `grad`, for the price of one forward pass."""
    moved = optax.apply_updates(params, step)
    # In half precision, rounding leaves another step than the one that was asked for.
    descent = total(lambda g, before, after: g * (before - after), grad, params, moved)
    return Trial(descent, jnp.asarray(value_fn(moved), descent.dtype) - jnp.asarray(value, descent.dtype) + descent)


def extend_path(path: PyTree, step: PyTree) -> PyTree:
    """The sum of about the last `WINDOW` steps, after one more. Start it at zeros like the parameters."""
    return jax.tree.map(lambda m, p: ((1 - 1 / WINDOW) * widen(m) + widen(p)).astype(m.dtype), path, step)


def weighted_size(grad: PyTree, tree: PyTree) -> jax.Array:
    """Σ|gᵢxᵢ|: the size of x in units of the loss, where each entry counts as much as it matters."""
    return total(lambda g, x: jnp.abs(g * x), grad, tree)


def relative_travel(grad: PyTree, path: PyTree, params: PyTree) -> jax.Array:
    """The length of `path` over that of the weights. It is large, and means little, while they are near zero."""
    return weighted_size(grad, path) / weighted_size(grad, params)


def typical_travel(step: jax.typing.ArrayLike) -> jax.Array:
    """A yardstick for the relative travel at this step. Tuned runs peak at 1 to 3.5 times it.

    It falls as 1/√t, as the best rate for a run of t steps does under noise.
    """
    return 1.4 / jnp.sqrt(jnp.asarray(step) + 100.0)
