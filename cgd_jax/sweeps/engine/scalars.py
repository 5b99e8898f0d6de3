"""Expand a function of small arrays into a graph of scalar operations.

Under vmap, a `sum` or a `dot` over four entries is a reduction along a short last axis, which XLA
neither vectorises nor fuses. Written out entry by entry, the same function is element-wise over the
cells, however the user spelled it.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from cgd_jax._core.jax_internals import called_jaxpr, interpret
from cgd_jax._core.tracing import Traced

# Past these sizes, compiling the graph takes longer than running it saves.
_MAX_ENTRIES = 64
_MAX_NODES = 2500

ELEMENTWISE = frozenset(
    """abs add and atan2 ceil clamp convert_element_type cos div eq exp exp2 expm1 floor ge gt integer_pow is_finite
    le log log1p logistic lt max min mul ne neg not one_minus_square or pow rem round rsqrt select_n sign sin
    sqrt square sub tanh xor""".split()  # noqa: SIM905
)
_REDUCTIONS = {
    "reduce_sum": lax.add_p,
    "reduce_prod": lax.mul_p,
    "reduce_max": lax.max_p,
    "reduce_min": lax.min_p,
    "reduce_and": lax.and_p,
    "reduce_or": lax.or_p,
}


class Node(NamedTuple):
    """One scalar: an operation on earlier nodes or, with no primitive, an input or a constant."""

    primitive: Any
    params: tuple[tuple[str, Any], ...]
    args: tuple[int, ...]
    dtype: np.dtype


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

    def add(self, node: Node) -> int:
        """The number of `node`. Equal operations share one."""
        if node not in self._numbers:
            if len(self.nodes) == _MAX_NODES:
                raise _NoExpansionError
            self._numbers[node] = len(self.nodes)
            self.nodes.append(node)
        return self._numbers[node]

    def input(self, aval: Any) -> np.ndarray:
        entries = [
            self.add(Node(None, (("input", (len(self.inputs), entry)),), (), aval.dtype))
            for entry in range(_entries(aval))
        ]
        self.inputs.append(np.array(entries, int).reshape(aval.shape))
        return self.inputs[-1]

    def constant(self, value: Any, aval: Any) -> np.ndarray:
        numbers = np.empty(_entries(aval), int)
        for entry, scalar in enumerate(np.asarray(value, aval.dtype).flat):
            numbers[entry] = self.add(Node(None, (("bits", scalar.tobytes()),), (), aval.dtype))
            self.constants[int(numbers[entry])] = scalar
        return numbers.reshape(aval.shape)

    def apply(self, primitive: Any, params: dict[str, Any], dtype: np.dtype, *arrays: np.ndarray) -> np.ndarray:
        """An element-wise operation, with broadcasting."""

        def one(*args: int) -> int:
            # A gradient is full of these: it starts from 1, and each index is padded with zeros.
            identity = {"add": 0, "mul": 1}.get(primitive.name)
            if identity is not None:
                for kept, other in (args, args[::-1]):
                    if self.constants.get(other) == identity and self.nodes[kept].dtype == dtype:
                        return kept
            if primitive is lax.convert_element_type_p and self.nodes[args[0]].dtype == dtype:
                return args[0]
            return self.add(Node(primitive, tuple(params.items()), args, dtype))

        entries = np.broadcast(*arrays, 0)
        return np.array([one(*map(int, args[:-1])) for args in entries], int).reshape(entries.shape)

    def reduce(self, primitive: Any, dtype: np.dtype, array: np.ndarray, axes: Sequence[int]) -> np.ndarray:
        moved = np.moveaxis(array, axes, range(len(axes)))
        terms = moved.reshape(-1, *moved.shape[len(axes) :])
        return functools.reduce(functools.partial(self.apply, primitive, {}, dtype), terms)


def expand(function: Traced) -> Graph | None:
    """The scalar graph of `function`, or None if it has none."""
    graph = Graph()
    try:
        graph.outputs = _evaluate(graph, function.jaxpr, [graph.input(var.aval) for var in function.inputs])
    except _NoExpansionError:
        return None
    return graph


def _entries(aval: Any) -> int:
    size = math.prod(aval.shape)
    if not 0 < size <= _MAX_ENTRIES or not isinstance(aval.dtype, np.dtype) or aval.dtype.kind not in "fiub":
        raise _NoExpansionError
    return size


def _evaluate(graph: Graph, jaxpr: Any, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    if jaxpr.effects:
        raise _NoExpansionError

    def apply(equation: Any, args: list[np.ndarray]) -> list[np.ndarray]:
        for var in equation.outvars:
            _entries(var.aval)
        results = _equation(graph, equation, args)
        return list(map(np.asarray, results if equation.primitive.multiple_results else [results]))

    return interpret(jaxpr, inputs, apply, graph.constant)


def _equation(graph: Graph, equation: Any, args: list[np.ndarray]) -> Any:
    name, params = equation.primitive.name, equation.params
    if (inner := called_jaxpr(equation)) is not None:
        closure = [graph.constant(value, jax.typeof(value)) for value in inner.consts]
        return _evaluate(graph, inner.jaxpr, closure + args)
    aval = equation.outvars[0].aval
    if name in ELEMENTWISE:
        return graph.apply(equation.primitive, params, aval.dtype, *args)
    if name == "add_any":
        return graph.apply(lax.add_p, {}, aval.dtype, *args)
    if name in _REDUCTIONS:
        return graph.reduce(_REDUCTIONS[name], aval.dtype, args[0], params["axes"])
    if name == "dot_general" and all(var.aval.dtype == aval.dtype != bool for var in equation.invars):
        return _product(graph, aval.dtype, args[0], args[1], params["dimension_numbers"])
    if name == "iota":
        return graph.constant(np.indices(aval.shape)[params["dimension"]], aval)
    if name in _MOVES:
        return _MOVES[name](params, *args)
    raise _NoExpansionError


def _product(graph: Graph, dtype: np.dtype, left: np.ndarray, right: np.ndarray, dimensions: Any) -> np.ndarray:
    (left_summed, right_summed), (left_batch, right_batch) = dimensions
    shared = len(left_summed) + len(left_batch)
    left = np.moveaxis(left, [*left_summed, *left_batch], range(shared))
    right = np.moveaxis(right, [*right_summed, *right_batch], range(shared))
    rows = left.reshape(left.shape + (1,) * (right.ndim - shared))
    columns = np.expand_dims(right, tuple(range(shared, left.ndim)))
    return graph.reduce(lax.add_p, dtype, graph.apply(lax.mul_p, {}, dtype, rows, columns), range(len(left_summed)))


def _broadcast(params: dict[str, Any], array: np.ndarray) -> np.ndarray:
    new_axes = tuple(axis for axis in range(len(params["shape"])) if axis not in params["broadcast_dimensions"])
    return np.broadcast_to(np.expand_dims(array, new_axes), params["shape"])


def _slice(params: dict[str, Any], array: np.ndarray) -> np.ndarray:
    strides = params["strides"] or [1] * array.ndim
    return array[tuple(map(slice, params["start_indices"], params["limit_indices"], strides))]


def _pad(params: dict[str, Any], array: np.ndarray, fill: np.ndarray) -> np.ndarray:
    for axis, (low, high, gap) in enumerate(params["padding_config"]):
        size = array.shape[axis]
        array = np.insert(array, [0] * low + list(range(1, size)) * gap + [size] * high, fill, axis)
        array = array.take(range(max(0, -low), array.shape[axis] + min(0, high)), axis)  # negative padding trims
    return array


# Operations that only rearrange entries.
_MOVES: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda params, *arrays: np.concatenate(arrays, params["dimension"]),
    "copy": lambda params, array: array,
    "pad": _pad,
    "reshape": lambda params, array: np.transpose(array, params["dimensions"] or range(array.ndim)).reshape(
        params["new_sizes"]
    ),
    "rev": lambda params, array: np.flip(array, params["dimensions"]),
    "slice": _slice,
    "split": lambda params, array: np.split(array, np.cumsum(params["sizes"])[:-1], params["axis"]),
    "squeeze": lambda params, array: np.squeeze(array, tuple(params["dimensions"])),
    "stack": lambda params, *arrays: np.stack(arrays, params["axis"]),
    "stop_gradient": lambda params, array: array,
    "transpose": lambda params, array: np.transpose(array, params["permutation"]),
    "unstack": lambda params, array: list(np.moveaxis(array, params["axis"], 0)),
}
