"""Evaluate a scalar graph on a tile of cells, one lane each.

A scalar that differs between cells is a vector over the lanes. One that they share stays a scalar, so
that a schedule or Adam's bias correction is computed once a step, not once a cell.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from cgd_jax.sweeps.scalars import Graph

# Storing a value and loading it again costs about as much as this many operations.
_STORE_COST = 4


def to_scalars(arrays: Sequence[jax.Array], varies: Sequence[bool]) -> list[jax.Array]:
    """Every entry of `arrays`, in order. An array that `varies` has the lanes as its first axis."""
    scalars = []
    for array, has_lanes in zip(arrays, varies, strict=True):
        if array.ndim == has_lanes:
            scalars.append(array)
        else:
            flat = array.reshape(*array.shape[:has_lanes], -1)
            scalars += [lax.index_in_dim(flat, entry, flat.ndim - 1, keepdims=False) for entry in range(flat.shape[-1])]
    return scalars


def from_scalars(scalars: Sequence[jax.Array], like: Sequence[np.ndarray], lanes: Sequence[tuple]) -> list[jax.Array]:
    """The inverse of `to_scalars`: arrays with the shapes of `like`, each after its own `lanes` shape."""
    remaining = iter(scalars)
    arrays = []
    for template, leading in zip(like, lanes, strict=True):
        entries = [jnp.broadcast_to(next(remaining), leading) for _ in range(template.size)]
        arrays.append(jnp.stack(entries, -1).reshape(*leading, *template.shape) if template.ndim else entries[0])
    return arrays


def evaluate(graph: Graph, scalars: Sequence[jax.Array], *, store_shared: bool) -> list[jax.Array]:
    """The entries of the graph's outputs, from those of its inputs."""
    inputs = [number for array in graph.inputs for number in array.ravel().tolist()]
    outputs = [number for array in graph.outputs for number in array.ravel().tolist()]
    values = {**graph.constants, **dict(zip(inputs, scalars, strict=True))}
    for number, stored in _schedule(graph, outputs):
        primitive, params, arguments, dtype = graph.nodes[number]
        args = [values[argument] for argument in arguments]
        if primitive in (lax.select_n_p, lax.clamp_p):
            args = jnp.broadcast_arrays(*args)
        value = primitive.bind(*args, **dict(params))
        if stored and store_shared and value.ndim:
            # XLA's CPU backend makes one loop for each output, and copies every cheap operation into
            # each. It does not copy a division, and LLVM then removes this one.
            value = lax.div(value, np.ones((), dtype))
        values[number] = value
    return [jnp.asarray(values[number]) for number in outputs]


def _schedule(graph: Graph, outputs: Sequence[int]) -> list[tuple[int, bool]]:
    """The operations that the outputs need, in order, and whether each is cheaper stored than repeated."""
    costs: list[int] = []
    for node in graph.nodes:
        costs.append(min(_STORE_COST, bool(node.args) + sum(costs[argument] for argument in set(node.args))))
    loops = {number: {number} for number in outputs}
    schedule = []
    for number, node in reversed(list(enumerate(graph.nodes))):
        if number in loops and node.args:
            stored = node.dtype.kind == "f" and (len(loops[number]) - 1) * costs[number] >= _STORE_COST
            schedule.append((number, stored))
            for argument in node.args:
                loops.setdefault(argument, set()).update({number} if stored else loops[number])
    return schedule[::-1]
