"""Rows that are too rare for a simulation to meet often, and yet so curved that they may set the limit.

Whether a batch holds such a row is a variable that is 1 with a small chance p, and otherwise 0. The mean square of the
errors depends only on that variable's mean and variance. So p ± √(p(1 − p)) can stand in for it at every step, and a
rare huge kick becomes many small ones, which a few copies follow well.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from cgd_jax._core import PyTree
from cgd_jax._core.precision import full_precision
from cgd_jax._core.tracing import Traced
from cgd_jax._core.trees import norm, random_like
from cgd_jax.curvature import stacks
from cgd_jax.curvature.products import hessian_product, trace_loss

# The share of the batches that hold a heavy row. Two in one batch are left out, at a cost of at most this much.
_SHARE = 1 / 32
_SHUFFLES = 3  # A light row is seldom beside a heavy one in every shuffle.


class RowSplit(NamedTuple):
    """The numbers of the light and of the heavy rows, and how often to try each heavy one."""

    light: np.ndarray
    heavy: np.ndarray
    chances: np.ndarray


def split_rows(batch_loss: Traced, params: PyTree, data: PyTree, batch_size: int) -> RowSplit:
    """The heavy rows are those whose batches are the most curved. A small data set has none."""
    rows = len(jax.tree.leaves(data)[0])
    count = int(_SHARE * rows / batch_size)
    if not count:
        return RowSplit(np.arange(rows), np.arange(0), np.zeros(0))
    rng, squares = np.random.default_rng(0), np.full(rows, np.inf)
    for _ in range(_SHUFFLES):
        batches = np.resize(rng.permutation(rows), (-(-rows // batch_size), batch_size))
        np.minimum.at(squares, batches, np.asarray(_curvatures(batch_loss, params, data, batches), float)[:, None] ** 2)
    light, heavy = np.split(np.argsort(squares), [rows - count])
    weights = squares[heavy] + squares[heavy].mean() + np.finfo(float).tiny
    return RowSplit(light, heavy, weights / weights.sum())


def draw_heavy(key: jax.Array, split: RowSplit, batch_size: int, steps: int, copies: int) -> tuple[Any, Any]:
    """For each step, a heavy row, and for each copy the weight of the batch that holds it.

    Half of the copies get each sign, which cancels most of the scatter in their mean square.
    """
    row_key, sign_key, order_key = jax.random.split(key, 3)
    picked = jax.random.choice(row_key, len(split.heavy), (steps,), p=split.chances)
    chance = batch_size / (len(split.light) + len(split.heavy)) / split.chances[picked, None]
    balanced = jax.random.rademacher(sign_key, (steps, 1)) * (-1) ** jnp.arange(copies)
    signs = jax.random.permutation(order_key, balanced, axis=1, independent=True)
    return split.heavy[picked], chance + signs * jnp.sqrt(chance * (1 - chance))


def batch_product(batch_loss: Traced, params: PyTree, data: PyTree, rows: jax.Array, vector: PyTree) -> PyTree:
    """The Hessian of the batch of these rows, times the vector."""
    return hessian_product(trace_loss(lambda x: batch_loss(x, stacks.take(data, rows)), params), params)(vector)


@jax.jit
@full_precision()
def _curvatures(batch_loss: Traced, params: PyTree, data: PyTree, batches: jax.Array) -> jax.Array:
    """The curvature of each batch, in the direction in which its product with one vector differs from the mean one.

    The length of that difference would depend on how the vector happens to lie.
    """
    product = functools.partial(batch_product, batch_loss, params, data)

    def add_share(mean: PyTree, rows: jax.Array) -> tuple[PyTree, None]:
        return optax.tree.add_scale(mean, 1 / len(batches), product(rows, random_like(params))), None

    def curvature(rows: jax.Array) -> jax.Array:
        direction = optax.tree.sub(product(rows, random_like(params)), mean)
        return jnp.where(norm(direction) == 0, 0, norm(product(rows, direction)) / norm(direction))

    mean, _ = jax.lax.scan(add_share, optax.tree.zeros_like(params), batches)
    return jax.lax.map(curvature, batches)
