"""The training runs of a block, with each run's parameters as one row."""

from typing import Any

import jax
import jax.numpy as jnp

from cgd_jax.sweeps.engine import arrays
from cgd_jax.sweeps.engine.arrays import Array
from cgd_jax.sweeps.engine.cells import Cells

# One batch can have no gradient along a direction that others do, so stationarity is tested on a sum of batches.
_BATCHES = 12


def training_of(cells: Cells) -> Any:
    return cells.tiles.program


def position(cells: Cells) -> Array:
    return arrays.as_rows(cells.carry.state.params)


def moved_to(cells: Cells, point: Array) -> Cells:
    """The runs with other parameters, and all else as it was."""
    state = cells.carry.state
    return cells.replace(carry=cells.carry._replace(state=state._replace(params=arrays.from_rows(point, state.params))))


def loss_and_gradient(cells: Cells) -> tuple[Array, Array]:
    """On the batch of the next step."""
    loss, grad = cells.map(training_of(cells).loss_and_grad)
    return loss, arrays.as_rows(grad)


def gradient_at(cells: Cells, point: Array) -> Array:
    """The gradient, summed over the next few batches if there are any."""
    cells = moved_to(cells, point)
    total = loss_and_gradient(cells)[1]
    for ahead in range(1, _BATCHES if training_of(cells).has_batches else 1):
        total = total + loss_and_gradient(cells.replace(steps=cells.steps + ahead))[1]
    return total


def negative_update_at(cells: Cells, point: Array) -> Array:
    """Minus the optimiser's update. It is zero at a fixed point, as the gradient is at a minimum."""
    return -arrays.as_rows(moved_to(cells, point).map(training_of(cells).updates))


def epsilon(cells: Cells) -> float:
    """The machine epsilon of the coarsest parameter."""
    return max(float(jnp.finfo(leaf.dtype).eps) for leaf in jax.tree.leaves(cells.carry.state.params))
