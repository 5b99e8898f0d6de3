"""A program's three functions over a tile of cells, in the form that is fastest on each platform."""

import functools
import hashlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

from cgd_jax.run import PyTree
from cgd_jax.sweeps import lanes
from cgd_jax.sweeps.program import Cell, Program, Round
from cgd_jax.sweeps.scalars import expand
from cgd_jax.sweeps.tracing import array_digest, exact_products, trace

_STEPS_PER_LAUNCH = 12
_MAX_NODES_PER_LAUNCH = 1200


class TileProgram:
    """`program` over many cells. In a tile, the leaves that `varies` marks have the cells as first axis."""

    def __init__(self, program: Program, data: PyTree, values: dict[str, jax.ShapeDtypeStruct], platform: str) -> None:
        self.platform = platform
        count = jax.ShapeDtypeStruct((), jnp.int32)
        with exact_products():
            self._start = trace(program.start, data, values)
            self.shapes: Cell = self._start[0].out_shapes
            self._step = trace(program.step, self.shapes.constants, self.shapes.carry, count)
            self._review = trace(program.review, self.shapes, Round(count, count, count))
        self.output_shapes: dict[str, jax.ShapeDtypeStruct] = self._review[0].out_shapes[2]
        self.varies = self._find_varying(len(jax.tree.leaves(data)), len(values))
        self._step_graph = expand(self._step[0])
        self._review_graph = expand(self._review[0]) if self._step_graph else None
        self.expanded = self._step_graph is not None

    @functools.cached_property
    def digest(self) -> str:
        """A hash of all that the program computes."""
        functions = (self._start, self._step, self._review)
        parts = [part for function, closure in functions for part in (function.digest, *map(array_digest, closure))]
        return hashlib.sha256(" ".join(parts).encode()).hexdigest()

    def step_bytes(self) -> int:
        """The bytes of the arrays that one step makes for one cell: a guide to its memory and its time."""
        function, closure = self._step
        marked = [False] * len(closure) + jax.tree.leaves((self.varies.constants, self.varies.carry, False))
        return sum(var.aval.size * var.aval.dtype.itemsize for var in function.reached_from(marked))

    def start(self, data: PyTree, values: dict[str, jax.Array], size: int) -> Cell:
        function, closure = self._start
        start = jax.vmap(lambda cell: function(closure, data, cell), out_axes=_axes(self.varies), axis_size=size)
        return start(values)

    def advance(self, tile: Cell, first: jax.Array, last: jax.Array, size: int) -> Cell:
        """Take the steps from `first` up to `last`."""
        if self.expanded:
            return tile._replace(carry=self._advance_scalars(tile, first, last, size))
        function, closure = self._step
        constants, carry, _ = _axes(self.varies)
        step = jax.vmap(functools.partial(function, closure), (constants, carry, None), carry, axis_size=size)
        return tile._replace(carry=lax.fori_loop(first, last, lambda t, c: step(tile.constants, c, t), tile.carry))

    def review(self, tile: Cell, ended: Round, size: int) -> tuple[Cell, jax.Array, dict[str, jax.Array]]:
        function, closure = self._review
        if self._review_graph is None:
            axes = _axes(self.varies)
            return jax.vmap(functools.partial(function, closure), (axes, None), (axes, 0, 0), axis_size=size)(
                tile, ended
            )
        varies = jax.tree.leaves(([False] * len(closure), self.varies, [False] * len(ended)))
        inputs = lanes.to_scalars(jax.tree.leaves((closure, tile, ended)), varies)
        outputs = lanes.evaluate(self._review_graph, inputs, store_shared=False)
        leading = [(size,) * flag for flag in jax.tree.leaves((self.varies, [True] * (1 + len(self.output_shapes))))]
        return jax.tree.unflatten(function.out_tree, lanes.from_scalars(outputs, self._review_graph.outputs, leading))

    def _advance_scalars(self, tile: Cell, first: jax.Array, last: jax.Array, size: int) -> PyTree:
        (function, closure), graph = self._step, self._step_graph
        assert graph is not None
        fixed = jax.tree.leaves(([False] * len(closure), self.varies.constants))
        moving = jax.tree.leaves(self.varies.carry)
        constants = lanes.to_scalars(jax.tree.leaves((closure, tile.constants)), fixed)

        def step(constants: list[jax.Array], t: jax.Array, carry: list[jax.Array]) -> list[jax.Array]:
            new = lanes.evaluate(graph, [*constants, *carry, t], store_shared=self.platform == "cpu")
            return [jnp.broadcast_to(value, old.shape) for value, old in zip(new, carry, strict=True)]

        unroll = max(1, min(_STEPS_PER_LAUNCH, _MAX_NODES_PER_LAUNCH // len(graph.nodes)))
        loop = _one_function_loop if self.platform == "cpu" else functools.partial(_unrolled_loop, unroll)
        carry = loop(step, constants, first, last, lanes.to_scalars(jax.tree.leaves(tile.carry), moving))
        leading = [(size,) * flag for flag in moving]
        return jax.tree.unflatten(function.out_tree, lanes.from_scalars(carry, graph.outputs, leading))

    def _find_varying(self, data_leaves: int, axes: int) -> Cell:
        """Which leaves can differ between cells. Data, counters and shared minibatches cannot."""
        (start, start_closure), (step, step_closure), (review, review_closure) = self._start, self._step, self._review
        varies = start.depends_on([False] * (len(start_closure) + data_leaves) + [True] * axes)
        while True:
            carry = step.depends_on(jax.tree.leaves(([False] * len(step_closure), varies[:2], False)))
            reviewed = review.depends_on(jax.tree.leaves(([False] * len(review_closure), varies, [False] * 3)))[0]
            wider = jax.tree.map(lambda *flags: any(flags), varies, varies._replace(carry=carry), reviewed)
            if jax.tree.leaves(wider) == jax.tree.leaves(varies):
                return varies
            varies = wider


def _axes(varies: PyTree) -> PyTree:
    return jax.tree.map(lambda flag: 0 if flag else None, varies)


def _one_function_loop(step: Callable[..., Any], constants: Any, first: Any, last: Any, carry: Any) -> list[jax.Array]:
    """Have XLA compile the whole loop to one function, in place of one dispatch for each operation."""

    @jax.jit
    def loop(constants: Any, first: Any, last: Any, carry: Any) -> tuple[jax.Array, list[jax.Array]]:
        return lax.while_loop(lambda at: at[0] < last, lambda at: (at[0] + 1, step(constants, *at)), (first, carry))

    _, (head, *rest) = loop(constants, first, last, carry)
    return [set_xla_metadata(head, xla_cpu_small_call="true", inlineable="false"), *rest]


def _unrolled_loop(unroll: int, step: Callable[..., Any], constants: Any, first: Any, last: Any, carry: Any) -> Any:
    """Take several steps in each launch, which keeps the state in registers between them."""
    launches = (last - first) // unroll

    def several(launch: jax.Array, carry: Any) -> Any:
        for offset in range(unroll):
            carry = step(constants, first + launch * unroll + offset, carry)
        return carry

    carry = lax.fori_loop(jnp.int32(0), launches, several, carry)
    return lax.fori_loop(first + launches * unroll, last, functools.partial(step, constants), carry)
