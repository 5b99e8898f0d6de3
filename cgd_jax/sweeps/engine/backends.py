"""The two ways to step a tile of cells: `jax.vmap`, and scalar arithmetic over the lanes."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

from cgd_jax._core.tracing import Traced
from cgd_jax.sweeps.engine import cells_last, lanes
from cgd_jax.sweeps.engine.scalars import Graph

BACKENDS = ("auto", "scalar", "vmap")
# Compiler options and fusion hints are no part of XLA's stable interface. Add a version once
# tests/test_sweep_backends.py and the sweep benchmark have passed on it.
TESTED_JAX_VERSIONS = frozenset({"0.10.2", "0.11.2", "0.12.2"})

BURST = 24  # steps that an accelerator takes without asking its host
_UNROLLS = (24, 12, 8, 4, 2)
# The most for unroll × operations². On an H100, a step of 50 operations did best at 24, and Adam's at 4.
_UNROLL_BUDGET = 100_000
_STORE_COST = 4  # the cost of writing a value to memory, in operations

Leaves = Sequence[jax.Array]


class Backend(Protocol):
    """A step, from the leaves of the constants and the carry and the time to the next carry, over a tile."""

    name: str
    compiler_options: dict[str, Any]

    def advance(self, constants: Leaves, carry: Leaves, first: jax.Array, last: jax.Array, size: int) -> Leaves:
        """The carry after the steps from `first` up to `last`. Leaves that differ between cells have `size` rows."""
        ...


def compiler_options(platform: str) -> dict[str, Any]:
    """For a CPU: LLVM's higher levels take up to half of the compile time and gain nothing, and wide vectors do."""
    if platform != "cpu" or jax.__version__ not in TESTED_JAX_VERSIONS:
        return {}
    return {"xla_backend_optimization_level": 1, "xla_cpu_prefer_vector_width": 512}


class VmapBackend:
    """Any step. `varies` marks the leaves of the constants, and of the carry, that differ between cells."""

    name = "vmap"

    def __init__(self, step: Traced, closure: list[Any], varies: tuple[list[bool], list[bool]], platform: str) -> None:
        self.step, self.closure, self.varies, self.platform = step, closure, varies, platform
        self.compiler_options = compiler_options(platform)
        marked = jax.tree.leaves(([False] * len(closure), varies, False))
        self.cells_last = platform == "cpu" and cells_last.gains(step, marked)

    def advance(self, constants: Leaves, carry: Leaves, first: jax.Array, last: jax.Array, size: int) -> Leaves:
        if self.cells_last:
            return self._advance_cells_last(constants, carry, first, last, size)
        axes = [[0 if flag else None for flag in flags] for flags in self.varies]
        step = jax.vmap(functools.partial(self.step, self.closure), (*axes, None), axes[1], axis_size=size)
        return _loop(lambda t, carry: step(constants, carry, t), carry, first, last, self.platform, unroll=1)

    def _advance_cells_last(
        self, constants: Leaves, carry: Leaves, first: jax.Array, last: jax.Array, size: int
    ) -> Leaves:
        def moved(flags: list[bool], leaves: Leaves, source: int, destination: int) -> Leaves:
            return [jnp.moveaxis(x, source, destination) if flag else x for flag, x in zip(flags, leaves, strict=True)]

        def step(t: jax.Array, carry: Leaves) -> Leaves:
            results = cells_last.evaluate(self.step.jaxpr, [*self.closure, *constants, *carry, t], size)
            parts = zip(self.varies[1], results, self.step.out_shapes, strict=True)
            return [cells_last.in_every_cell(new, like.shape, size) if flag else new for flag, new, like in parts]

        constants, carry = (moved(*pair, 0, -1) for pair in zip(self.varies, (constants, carry), strict=True))
        return moved(self.varies[1], _loop(step, carry, first, last, self.platform, unroll=1), -1, 0)


class ScalarBackend:
    """A step that has a scalar `graph`. A CPU runs its loop as one vectorised kernel, and a GPU in registers."""

    name = "scalar"

    def __init__(self, graph: Graph, closure: list[Any], varies: tuple[list[bool], list[bool]], platform: str) -> None:
        self.lanes = lanes.Lanes(graph, _STORE_COST if platform == "cpu" else math.inf)
        self.closure, self.carry_varies, self.platform = closure, varies[1], platform
        # The simplifier would undo the stores of `Lanes.evaluate`.
        self.compiler_options = compiler_options(platform) | (
            {"xla_disable_hlo_passes": "algsimp"} if platform == "cpu" else {}
        )

    def advance(self, constants: Leaves, carry: Leaves, first: jax.Array, last: jax.Array, size: int) -> Leaves:
        graph, needed, fixed = self.lanes.graph, self.lanes.needed, [*self.closure, *constants]
        *moving, clock = lanes.entries(graph.inputs[len(fixed) :])
        unroll = next((n for n in _UNROLLS if n * len(needed) ** 2 <= _UNROLL_BUDGET), 1)

        def loop(last: jax.Array, first: jax.Array, constants: dict[int, jax.Array], carry: Leaves) -> Leaves:
            def step(t: jax.Array, carry: Leaves) -> Leaves:
                new = self.lanes.evaluate({**constants, **dict(zip(moving, carry, strict=True)), clock: t})
                return [lanes.spread(value, old.shape) for value, old in zip(new, carry, strict=True)]

            return _loop(step, carry, first, last, self.platform, unroll)

        scalars = lanes.split(fixed, graph.inputs[: len(fixed)], needed)
        entries = list(lanes.split(carry, graph.inputs[len(fixed) : -1], moving).values())
        entries = (_as_one_kernel(loop) if self.platform == "cpu" else loop)(last, first, scalars, entries)
        return lanes.join(entries, graph.outputs, [(size,) * flag for flag in self.carry_varies])


def _loop(
    step: Callable[[jax.Array, Any], Any], carry: Any, first: jax.Array, last: jax.Array, platform: str, unroll: int
) -> Any:
    """Take the steps from `first` up to `last`.

    An accelerator asks its host whether to go on after each pass of a loop of unknown length. So it
    takes fixed bursts, and `unroll` steps in each launch, which keeps the state in registers.
    """
    if platform != "cpu":

        def burst(at: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
            return lax.scan(lambda at, _: ((at[0] + 1, step(*at)), None), at, length=BURST, unroll=unroll)[0]

        first, carry = lax.while_loop(lambda at: at[0] <= last - BURST, burst, (first, carry))
    return lax.fori_loop(first, last, step, carry)


def _as_one_kernel(function: Callable[..., Leaves]) -> Callable[..., Leaves]:
    """Have XLA compile `function(count, ...)` whole for a CPU, in place of dispatching each of its operations."""

    @jax.jit
    def kernel(count: jax.Array, *args: Any) -> Leaves:
        # The XLA of JAX 0.10 aborts if such a kernel has an unused argument. So all of them feed a
        # branch that is never taken, which it cannot know: a count is never negative.
        *results, last = function(count, *args)
        firsts = [lax.reshape(lax.slice(x, (0,) * x.ndim, (1,) * x.ndim), ()) for x in jax.tree.leaves(args)]
        never = sum(first.astype(jnp.float32) for first in firsts).astype(last.dtype)  # pyrefly: ignore
        return [*results, jnp.where(count < 0, never, last)]

    def tagged(*args: Any) -> list[Any]:
        *results, last = kernel(*args)
        # The tag reaches the call through one of its results.
        return [*results, set_xla_metadata(last, xla_cpu_small_call="true", inlineable="false")]

    return tagged
