"""Expand a function of small arrays into a graph of scalar operations.

Under vmap, a `sum` or a `dot` over four entries is a reduction along a short last axis, which XLA
neither vectorises nor fuses. Written out entry by entry, the same function is element-wise over the
cells, however the user spelled it.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cgd_jax._core import jax_internals
from cgd_jax._core.jax_internals import (
    ADD,
    MULTIPLY,
    Elementwise,
    Indices,
    Operation,
    Product,
    Rearrangement,
    Reduction,
)
from cgd_jax._core.tracing import Traced

# Past these sizes, compiling the graph takes longer than running it saves.
_MAX_ENTRIES = 64
_MAX_NODES = 2500


class Node(NamedTuple):
    """One scalar: an operation on earlier nodes or, with no operation, an input or a constant."""

    operation: Elementwise | None
    args: tuple[int, ...]
    dtype: np.dtype
    source: Any = None  # what tells one input or constant from another


class _NoExpansionError(Exception):
    """The function is too large, or uses an operation that has no scalar form here."""


class Graph:
    """Scalar operations in the order of their evaluation. An array is a NumPy array of node numbers."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.constants: dict[int, np.generic] = {}
        self.inputs: list[np.ndarray] = []
        self.outputs: list[np.ndarray] = []
        self._numbers: dict[Node, int] = {}

    @functools.cached_property
    def needed(self) -> set[int]:
        """The nodes that the outputs depend on."""
        needed = {number for output in self.outputs for number in output.ravel().tolist()}
        for number in reversed(range(len(self.nodes))):
            if number in needed:
                needed.update(self.nodes[number].args)
        return needed

    def add(self, node: Node) -> int:
        """The number of `node`. Equal operations share one."""
        if node not in self._numbers:
            if len(self.nodes) == _MAX_NODES:
                raise _NoExpansionError
            self._numbers[node] = len(self.nodes)
            self.nodes.append(node)
        return self._numbers[node]

    def input(self, like: Any) -> np.ndarray:
        entries = [self.add(Node(None, (), like.dtype, (len(self.inputs), entry))) for entry in range(_entries(like))]
        self.inputs.append(np.array(entries, int).reshape(like.shape))
        return self.inputs[-1]

    def constant(self, value: Any, like: Any) -> np.ndarray:
        numbers = np.empty(_entries(like), int)
        for entry, scalar in enumerate(np.asarray(value, like.dtype).flat):
            numbers[entry] = self.add(Node(None, (), like.dtype, scalar.tobytes()))
            self.constants[int(numbers[entry])] = scalar
        return numbers.reshape(like.shape)

    def apply(self, operation: Elementwise, dtype: np.dtype, *arrays: np.ndarray) -> np.ndarray:
        """An element-wise operation, with broadcasting."""

        def one(*args: int) -> int:
            # A gradient is full of these: it starts from 1, and each index is padded with zeros.
            if operation.identity is not None:
                for kept, other in (args, args[::-1]):
                    if self.constants.get(other) == operation.identity and self.nodes[kept].dtype == dtype:
                        return kept
            if operation.is_cast and self.nodes[args[0]].dtype == dtype:
                return args[0]
            return self.add(Node(operation, args, dtype))

        entries = np.broadcast(*arrays, 0)
        return np.array([one(*map(int, args[:-1])) for args in entries], int).reshape(entries.shape)

    def reduce(self, operation: Elementwise, dtype: np.dtype, array: np.ndarray, axes: Sequence[int]) -> np.ndarray:
        moved = np.moveaxis(array, axes, range(len(axes)))
        terms = moved.reshape(-1, *moved.shape[len(axes) :])
        return functools.reduce(functools.partial(self.apply, operation, dtype), terms)


def expand(function: Traced) -> Graph | None:
    """The scalar graph of `function`, or None if it has none."""
    graph = Graph()
    try:
        inputs = list(map(graph.input, jax_internals.input_shapes(function.jaxpr)))
        apply = functools.partial(_expand_operation, graph)
        graph.outputs = jax_internals.interpret_operations(function.jaxpr, inputs, apply, graph.constant)
    except _NoExpansionError:
        return None
    return graph


def _entries(like: Any) -> int:
    size = math.prod(like.shape)
    if not 0 < size <= _MAX_ENTRIES or not isinstance(like.dtype, np.dtype) or like.dtype.kind not in "fiub":
        raise _NoExpansionError
    return size


def _expand_operation(graph: Graph, operation: Operation, args: list[np.ndarray]) -> list[np.ndarray]:
    if operation.kind is None:
        raise _NoExpansionError
    for result in operation.results:
        _entries(result)
    like = operation.results[0]
    match operation.kind:
        case Elementwise():
            found = graph.apply(operation.kind, like.dtype, *args)
        case Reduction(combine, axes):
            found = graph.reduce(combine, like.dtype, args[0], axes)
        case Product() if all(operand.dtype == like.dtype != bool for operand in operation.operands):
            found = _product(graph, like.dtype, args[0], args[1], operation.kind)
        case Indices(axis):
            found = graph.constant(np.indices(like.shape)[axis], like)
        case Rearrangement(move):
            found = move(*args)
        case _:
            raise _NoExpansionError
    return list(map(np.asarray, found if isinstance(found, list) else [found]))


def _product(graph: Graph, dtype: np.dtype, left: np.ndarray, right: np.ndarray, product: Product) -> np.ndarray:
    (left_summed, right_summed), (left_batch, right_batch) = product.summed, product.batch
    shared = len(left_summed) + len(left_batch)
    left = np.moveaxis(left, [*left_summed, *left_batch], range(shared))
    right = np.moveaxis(right, [*right_summed, *right_batch], range(shared))
    rows = left.reshape(left.shape + (1,) * (right.ndim - shared))
    columns = np.expand_dims(right, tuple(range(shared, left.ndim)))
    return graph.reduce(ADD, dtype, graph.apply(MULTIPLY, dtype, rows, columns), range(len(left_summed)))
