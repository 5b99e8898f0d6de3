"""The two ways to step a tile of cells: `jax.vmap`, and scalar arithmetic over the lanes."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import lax

from cgd_jax._core import jax_internals
from cgd_jax._core.checks import warn_at_caller
from cgd_jax._core.jax_internals import Elementwise
from cgd_jax.sweeps.engine import lanes, vectorising
from cgd_jax.sweeps.engine.program import Program, Varies
from cgd_jax.sweeps.engine.sizes import Sizes

BACKENDS = ("auto", "scalar", "vmap")

_UNROLLS = (24, 12, 8, 4, 2)
# The most for unroll × operations². On an H100, a step of 50 operations did best at 24, and Adam's at 4.
_UNROLL_BUDGET = 100_000
_MOST_FUSED_STEPS = 4  # of whole arrays
# Compiling takes about a millisecond for each scalar operation. Above this many, only a long job repays it.
_CHEAP_OPERATIONS = 250
_LONG_JOB = 10**7  # cells × steps


class Backend(Protocol):
    """The step of a program, over a tile."""

    hints: tuple[str, ...]  # for the compiler

    def advance(
        self, constants: Sequence[Any], carry: Sequence[Any], first: jax.Array, last: jax.Array
    ) -> Sequence[Any]:
        """The carry after the steps from `first` up to `last`. A leaf that varies has a row for each cell."""
        ...


def choose_backend(wanted: str, program: Program, work: int) -> str:
    """The scalar back end where it can be had, and is asked for or worth compiling for `work` steps in all.

    Besides the `BACKENDS`, `wanted` can be "scalar if possible", which falls back without a warning.
    """
    if wanted == "vmap":
        return "vmap"
    if not jax_internals.can_steer_xla():
        obstacle = f"it has not been tested with JAX {jax.__version__}"
    elif (graph := program.scalar_graph) is None:
        obstacle = "the step is too large, or has an operation with no scalar form, such as a random draw or a loop"
    else:
        is_worth_it = work >= _LONG_JOB or len(graph.needed) <= _CHEAP_OPERATIONS
        return "scalar" if wanted != "auto" or is_worth_it else "vmap"
    if wanted == "scalar":
        warn_at_caller(UserWarning(f'backend="scalar" cannot be had, because {obstacle}. The sweep uses "vmap".'))
    return "vmap"


class VmapBackend:
    """Any step."""

    def __init__(self, program: Program, varies: Varies, size: int, sizes: Sizes, platform: str) -> None:
        self.program, self.varies = program, varies
        operations = vectorising.varying_operations(program.step, program.step_inputs(varies))
        may_steer = sizes.lays_out_products and jax_internals.can_steer_xla()
        axis = vectorising.cell_axis(operations, size) if may_steer else vectorising.FIRST
        self.tile = vectorising.Tile(size, axis, may_steer)
        self.hints: tuple[str, ...] = ("as written",) if axis == vectorising.LAST else ()
        # An element-wise step waits for memory. XLA fuses several in a row into one pass over it.
        is_elementwise = all(isinstance(operation.kind, Elementwise) for operation, _ in operations)
        self.unroll = min(_MOST_FUSED_STEPS, _unroll(len(operations))) if is_elementwise else 1
        self.burst = max(sizes.burst, self.unroll)

    def advance(
        self, constants: Sequence[Any], carry: Sequence[Any], first: jax.Array, last: jax.Array
    ) -> Sequence[Any]:
        program, varies, tile = self.program, self.varies, self.tile
        constants = _move_cells(varies.constants, constants, 0, tile.axis)

        def step(t: jax.Array, carry: Sequence[Any]) -> Sequence[Any]:
            results = vectorising.evaluate_on_tile(program.step, [*program.step_closure, *constants, *carry, t], tile)
            parts = zip(varies.carry, results, program.carry, strict=True)
            return [tile.in_every_cell(new, like.shape) if flag else new for flag, new, like in parts]

        carry = _loop(step, _move_cells(varies.carry, carry, 0, tile.axis), first, last, self.burst, self.unroll)
        return _move_cells(varies.carry, carry, tile.axis, 0)


class ScalarBackend:
    """A step that has a scalar graph. A CPU runs its loop as one vectorised kernel, and a GPU in registers."""

    hints: tuple[str, ...] = ("as written",)

    def __init__(self, program: Program, varies: Varies, size: int, sizes: Sizes, platform: str) -> None:
        assert program.scalar_graph is not None
        self.lanes = lanes.Lanes(program.scalar_graph, sizes.store_cost)
        self.closure, self.varies, self.size = program.step_closure, varies, size
        self.burst, self.platform = sizes.burst, platform

    def advance(
        self, constants: Sequence[Any], carry: Sequence[Any], first: jax.Array, last: jax.Array
    ) -> Sequence[Any]:
        graph, fixed = self.lanes.graph, [*self.closure, *constants]
        *moving, clock = lanes.entries(graph.inputs[len(fixed) :])

        def loop(
            last: jax.Array, first: jax.Array, constants: dict[int, jax.Array], carry: Sequence[Any]
        ) -> Sequence[Any]:
            def step(t: jax.Array, carry: Sequence[Any]) -> Sequence[Any]:
                new = self.lanes.evaluate({**constants, **dict(zip(moving, carry, strict=True)), clock: t})
                return [lanes.spread(value, old.shape) for value, old in zip(new, carry, strict=True)]

            return _loop(step, carry, first, last, self.burst, _unroll(len(graph.needed)))

        scalars = lanes.split(fixed, graph.inputs[: len(fixed)], graph.needed)
        entries = list(lanes.split(carry, graph.inputs[len(fixed) : -1], moving).values())
        entries = jax_internals.as_one_kernel(loop, self.platform)(last, first, scalars, entries)
        return lanes.join(entries, graph.outputs, [(self.size,) * flag for flag in self.varies.carry])


def _unroll(operations: int) -> int:
    return next((steps for steps in _UNROLLS if steps * operations**2 <= _UNROLL_BUDGET), 1)


def _move_cells(varies: list[bool], leaves: Sequence[Any], source: int, destination: int) -> Sequence[Any]:
    pairs = zip(varies, leaves, strict=True)
    return [jnp.moveaxis(leaf, source, destination) if flag else leaf for flag, leaf in pairs]


def _loop(
    step: Callable[[jax.Array, Any], Any], carry: Any, first: jax.Array, last: jax.Array, burst: int, unroll: int
) -> Any:
    """Take the steps from `first` up to `last`: in whole bursts, with `unroll` steps to a kernel, and then singly."""

    def take_burst(at: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
        return lax.scan(lambda at, _: ((at[0] + 1, step(*at)), None), at, length=burst, unroll=unroll)[0]

    if burst > 1:
        first, carry = lax.while_loop(lambda at: at[0] <= last - burst, take_burst, (first, carry))
    return lax.fori_loop(first, last, step, carry)
