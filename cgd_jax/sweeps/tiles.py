"""A program's three functions over a tile of cells, in the form that is fastest on each platform."""

import functools
import hashlib
import math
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
from cgd_jax.tracing import Traced, array_digest, exact_products, trace

# What storing a value costs, in operations. In a review, which runs rarely, the cost is compilation.
_STEP_STORE_COST = 4
_REVIEW_STORE_COST = 16
_BURST = 24
_UNROLLS = (24, 12, 8, 4, 2)
# Against unroll × operations². On an H100, a step of 50 operations did best at 24, and Adam's at 4.
_UNROLL_BUDGET = 100_000


class TileProgram:
    """`program` over many cells. In a tile, the leaves that `varies` marks have the cells as first axis."""

    def __init__(self, program: Program, data: PyTree, values: dict[str, jax.ShapeDtypeStruct], platform: str) -> None:
        self.platform = platform
        count: Any = jax.ShapeDtypeStruct((), jnp.int32)
        with exact_products():
            self._start = trace(program.start, data, values)
            self.shapes: Cell = self._start[0].out_shapes
            self._step = trace(program.step, self.shapes.constants, self.shapes.carry, count)
            self._review = trace(functools.partial(_review, program), self.shapes, Round(count, count, count))
        self.output_shapes: dict[str, jax.ShapeDtypeStruct] = self._review[0].out_shapes[2]
        self.varies = self._find_varying(len(jax.tree.leaves(data)), len(values))
        self._review_varies = self.varies[1:], True, dict.fromkeys(self.output_shapes, True)
        self._step_lanes = self._expand(self._step[0], _STEP_STORE_COST)
        self._review_lanes = self._expand(self._review[0], _REVIEW_STORE_COST) if self._step_lanes else None
        self.expanded = self._step_lanes is not None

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

    def run(self, tile: Cell, ended: Round, size: int) -> Any:
        """Take the tile through a round. Returns its carry and memory, which cells are finished, and the outputs."""
        if self._step_lanes is None:
            carry = self._advance(tile, ended, size)
        else:
            carry = self._advance_scalars(self._step_lanes, tile, ended, size)
        tile = tile._replace(carry=carry)
        if self._review_lanes is not None:
            return self._review_scalars(self._review_lanes, tile, ended, size)
        (function, closure), axes = self._review, (_axes(self.varies), None)
        return jax.vmap(functools.partial(function, closure), axes, _axes(self._review_varies), axis_size=size)(
            tile, ended
        )

    def _advance(self, tile: Cell, ended: Round, size: int) -> PyTree:
        function, closure = self._step
        constants, carry, _ = _axes(self.varies)
        step = jax.vmap(functools.partial(function, closure), (constants, carry, None), carry, axis_size=size)
        return self._loop(lambda t, carry: step(tile.constants, carry, t), tile.carry, ended, unroll=1)

    def _advance_scalars(self, scalar: lanes.Lanes, tile: Cell, ended: Round, size: int) -> PyTree:
        (function, closure), graph = self._step, scalar.graph
        fixed = jax.tree.leaves((closure, tile.constants))
        *moving, clock = lanes.entries(graph.inputs[len(fixed) :])
        unroll = next((n for n in _UNROLLS if n * len(scalar.needed) ** 2 <= _UNROLL_BUDGET), 1)

        def loop(constants: dict[int, jax.Array], carry: list[jax.Array], ended: Round) -> list[jax.Array]:
            def step(t: jax.Array, carry: list[jax.Array]) -> list[jax.Array]:
                new = scalar.evaluate({**constants, **dict(zip(moving, carry, strict=True)), clock: t})
                return [lanes.spread(value, old.shape) for value, old in zip(new, carry, strict=True)]

            return self._loop(step, carry, ended, unroll)

        constants = lanes.split(fixed, graph.inputs[: len(fixed)], scalar.needed)
        carry = list(lanes.split(jax.tree.leaves(tile.carry), graph.inputs[len(fixed) : -1], moving).values())
        carry = self._whole(loop, ended.span, constants, carry, ended)
        leading = [(size,) * flag for flag in jax.tree.leaves(self.varies.carry)]
        return jax.tree.unflatten(function.out_tree, lanes.join(carry, graph.outputs, leading))

    def _review_scalars(self, scalar: lanes.Lanes, tile: Cell, ended: Round, size: int) -> Any:
        (function, closure), graph = self._review, scalar.graph
        leading = [(size,) * flag for flag in jax.tree.leaves(self._review_varies)]

        def review(arrays: list[jax.Array]) -> list[jax.Array]:
            return lanes.join(scalar.evaluate(lanes.split(arrays, graph.inputs, scalar.needed)), graph.outputs, leading)

        results = self._whole(review, ended.span, jax.tree.leaves((closure, tile, ended)))
        return jax.tree.unflatten(function.out_tree, results)

    def _loop(self, step: Callable[[jax.Array, Any], Any], carry: Any, ended: Round, unroll: int) -> Any:
        """Take the round's steps.

        An accelerator asks its host whether to go on after each pass of a loop of unknown length. So it
        takes fixed bursts, and `unroll` steps in each launch, which keeps the state in registers.
        """
        reached = ended.step - ended.span
        if self.platform != "cpu":

            def burst(at: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
                return lax.scan(lambda at, _: ((at[0] + 1, step(*at)), None), at, length=_BURST, unroll=unroll)[0]

            reached, carry = lax.while_loop(lambda at: at[0] <= ended.step - _BURST, burst, (reached, carry))
        return lax.fori_loop(reached, ended.step, step, carry)

    def _expand(self, function: Traced, store_cost: float) -> lanes.Lanes | None:
        graph = expand(function)
        return None if graph is None else lanes.Lanes(graph, store_cost if self.platform == "cpu" else math.inf)

    def _whole(self, function: Callable[..., list[jax.Array]], span: jax.Array, *args: PyTree) -> list[Any]:
        """`function(*args)`. On a CPU, XLA compiles it into one kernel in place of dispatching each operation."""
        if self.platform != "cpu":
            return function(*args)

        @jax.jit
        def kernel(span: jax.Array, args: PyTree) -> list[jax.Array]:
            # The XLA of JAX 0.10 aborts if such a kernel has an unused argument. So all of them feed a
            # branch that is never taken, which it cannot know: a span is never negative.
            *results, last = function(*args)
            firsts = [lax.reshape(lax.slice(x, (0,) * x.ndim, (1,) * x.ndim), ()) for x in jax.tree.leaves(args)]
            never = sum(first.astype(jnp.float32) for first in firsts).astype(last.dtype)  # pyrefly: ignore
            return [*results, jnp.where(span < 0, never, last)]

        *results, last = kernel(span, args)
        # The tag reaches the call through one of its results.
        return [*results, set_xla_metadata(last, xla_cpu_small_call="true", inlineable="false")]

    def _find_varying(self, data_leaves: int, axes: int) -> Cell:
        """Which leaves can differ between cells. Data, counters and shared minibatches cannot."""
        (start, start_closure), (step, step_closure), (review, review_closure) = self._start, self._step, self._review
        varies = start.depends_on([False] * (len(start_closure) + data_leaves) + [True] * axes)
        while True:
            carry = step.depends_on(jax.tree.leaves(([False] * len(step_closure), varies[:2], False)))
            reviewed = review.depends_on(jax.tree.leaves(([False] * len(review_closure), varies, [False] * 3)))[0]
            changed = varies._replace(carry=carry), Cell(varies.constants, *reviewed)
            wider = jax.tree.map(lambda *flags: any(flags), varies, *changed)
            if jax.tree.leaves(wider) == jax.tree.leaves(varies):
                return varies
            varies = wider


def _axes(varies: PyTree) -> PyTree:
    return jax.tree.map(lambda flag: 0 if flag else None, varies)


def _review(program: Program, cell: Cell, ended: Round) -> Any:
    (_, *state), finished, outputs = program.review(cell, ended)
    return tuple(state), finished, outputs
