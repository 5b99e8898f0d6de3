"""Evaluate a scalar graph on a tile of cells, one lane each.

A scalar that differs between cells is a vector over the lanes. One that they share stays a scalar, so
that a schedule or Adam's bias correction is computed once a step, not once a cell.
"""

from collections.abc import Container, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from cgd_jax._core.jax_internals import stored
from cgd_jax.sweeps.engine.scalars import Graph


class Lanes:
    """The part of `graph` that its outputs need. A value is stored if that saves `store_cost` operations."""

    def __init__(self, graph: Graph, store_cost: float) -> None:
        self.graph = graph
        costs: list[float] = []
        for node in graph.nodes:
            costs.append(min(store_cost, bool(node.args) + sum(costs[argument] for argument in set(node.args))))
        # XLA's CPU backend makes a loop for each output, and copies every cheap operation into each that
        # needs it. So find, for each node, the loops that would compute it.
        loops = {number: {number} for number in entries(graph.outputs)}
        self.stored: set[int] = set()
        for number, node in reversed(list(enumerate(graph.nodes))):
            if number in loops:
                if node.dtype.kind == "f" and (len(loops[number]) - 1) * costs[number] >= store_cost:
                    self.stored.add(number)
                for argument in node.args:
                    loops.setdefault(argument, set()).update({number} if number in self.stored else loops[number])

    def evaluate(self, inputs: Mapping[int, jax.Array]) -> list[jax.Array]:
        """The entries of the outputs, from the needed entries of the inputs."""
        values: dict[int, Any] = {**self.graph.constants, **inputs}
        for number in sorted(self.graph.needed - values.keys()):
            node: Any = self.graph.nodes[number]
            value = node.operation(*(values[argument] for argument in node.args))
            values[number] = stored(value) if number in self.stored and value.ndim else value
        return [values[number] for number in entries(self.graph.outputs)]


def entries(arrays: Sequence[np.ndarray]) -> list[int]:
    """The node numbers in `arrays`, in order."""
    return [number for array in arrays for number in array.ravel().tolist()]


def split(arrays: Sequence[jax.Array], numbers: Sequence[np.ndarray], wanted: Container[int]) -> dict[int, jax.Array]:
    """The `wanted` entries of `arrays`, by their node `numbers`. An array with one axis more has lanes."""
    scalars = {}
    for array, numbered in zip(arrays, numbers, strict=True):
        lanes = np.shape(array)[: np.ndim(array) - numbered.ndim]
        for index, number in np.ndenumerate(numbered):
            if number in wanted:
                corner, limits = (0,) * len(lanes) + index, lanes + tuple(position + 1 for position in index)
                scalars[int(number)] = lax.reshape(lax.slice(array, corner, limits), lanes) if index else array
    return scalars


def join(scalars: Sequence[jax.Array], like: Sequence[np.ndarray], lanes: Sequence[tuple[int, ...]]) -> list[jax.Array]:
    """Arrays with the shapes of `like`, each after its own `lanes` shape, from their entries in order."""
    remaining = iter(scalars)
    arrays = []
    for template, leading in zip(like, lanes, strict=True):
        columns = [spread(next(remaining), leading) for _ in range(template.size)]
        arrays.append(jnp.stack(columns, -1).reshape(leading + template.shape) if template.ndim else columns[0])
    return arrays


def spread(value: jax.Array, lanes: tuple[int, ...]) -> jax.Array:
    """`value` in every lane, if it is not there yet."""
    return value if np.shape(value) == lanes else lax.broadcast(value, lanes)
