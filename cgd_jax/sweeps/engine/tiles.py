"""A program traced for one cell, and its functions over tiles of cells."""

import functools
import hashlib
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from cgd_jax._core.jax_internals import array_digest, is_key
from cgd_jax._core.precision import full_precision
from cgd_jax._core.tracing import trace
from cgd_jax.run import PyTree
from cgd_jax.sweeps.engine.backends import TESTED_JAX_VERSIONS, Backend, ScalarBackend, VmapBackend, compiler_options
from cgd_jax.sweeps.engine.kernels import Kernel, TileFunction
from cgd_jax.sweeps.engine.program import CellFunction, Program
from cgd_jax.sweeps.engine.scalars import expand

_COUNT = jax.ShapeDtypeStruct((), jnp.int32)
# Compiling takes about a millisecond for each scalar operation. Above this many, only a long job repays it.
_CHEAP_OPERATIONS = 250
_LONG_JOB = 10**7  # cells × steps


class Target(NamedTuple):
    """All that a kernel is compiled for, besides its function."""

    backend: Backend
    tile_size: int
    size: int
    device: Any


class TileProgram:
    """`program` over many cells.

    Constants and carry are lists of leaves here, with random keys as their bits, which NumPy can hold.
    `varies` marks those that can differ between cells. Data, counters and shared minibatches cannot.
    """

    def __init__(self, program: Program, data: PyTree, values: PyTree, platform: str) -> None:
        self.program, self.platform, self._inputs = program, platform, (data, values)
        self._kernels: dict[Any, Kernel] = {}
        self._lock = threading.Lock()

        def start(data: PyTree, values: PyTree) -> PyTree:
            self._typed = jax.tree.map(jax.typeof, cell := jax.tree.map(jnp.asarray, program.start(data, values)))
            return tuple(map(_raw, cell))

        with full_precision(unless_chosen=True):
            self._start = trace(start, data, values)
        self.constants, self.carry = self._start[0].out_shapes
        self._step = self._trace(lambda *cell: _raw(program.step(*cell)))
        self.varies = self._find_varying(program.shares_counters)
        self.output_shapes = program.output_shapes(lambda function: self._trace(function)[0].out_shapes)
        self.carry_structure = jax.tree.structure(self._typed[1])
        # A constant that is one of the inputs, as data and axes are, need not be computed or copied.
        inputs = self._start[0].inputs[len(self._start[1]) :]
        outputs = self._start[0].jaxpr.outvars[: len(self.constants)]
        self.sources = [next((n for n, source in enumerate(inputs) if source is var), None) for var in outputs]

    @functools.cached_property
    def digest(self) -> str:
        """A hash of what the start and the step compute."""
        parts = [[function.digest, *map(array_digest, closure)] for function, closure in (self._start, self._step)]
        return hashlib.sha256(str(parts).encode()).hexdigest()

    @functools.cached_property
    def step_bytes(self) -> int:
        """The bytes of the arrays that one step makes for one cell: a guide to its memory and its time."""
        function, closure = self._step
        marked = [False] * len(closure) + [*self.varies[0], *self.varies[1], False]
        return sum(var.aval.size * var.aval.dtype.itemsize for var in function.reached_from(marked))

    def choose_backend(self, wanted: str, work: int) -> Backend:
        """The scalar back end where it is safe, and asked for or worth compiling for `work` steps in all."""
        if wanted == "vmap" or jax.__version__ not in TESTED_JAX_VERSIONS or self._scalar is None:
            return self._vmap
        worth_it = len(self._scalar.lanes.needed) <= _CHEAP_OPERATIONS or work >= _LONG_JOB
        return self._scalar if wanted == "scalar" or worth_it else self._vmap

    def start_kernel(self, target: Target) -> Kernel:
        """From the data and each cell's values, to the constants that are not inputs and the carry."""
        (function, closure), computed = self._start, [source is None for source in self.sources]

        def start(data: PyTree, values: PyTree) -> PyTree:
            def one(cell: PyTree) -> PyTree:
                constants, carry = function(closure, data, cell)
                shared, own = partition(self.varies[0], partition(computed, constants)[1])
                return shared, (own, carry)

            return jax.vmap(one, out_axes=(None, 0), axis_size=target.tile_size)(values)

        return self._kernel("start", target, start, *self._inputs)

    def step_kernel(self, target: Target) -> Kernel:
        """From the constants, the carry and the first and last step, to the carry."""

        def advance(shared: PyTree, own: PyTree) -> PyTree:
            *cell, first, last = shared
            constants, carry = map(merge, cell, own)
            return partition(self.varies[1], target.backend.advance(constants, carry, first, last, target.tile_size))

        shared, own = zip(*map(partition, self.varies, (self.constants, self.carry)), strict=True)
        return self._kernel("step", target, advance, (*shared, _COUNT, _COUNT), own, target.backend.compiler_options)

    def map_kernel(self, function: CellFunction, target: Target) -> Kernel:
        """From the constants, and each cell's whole carry and steps taken, to `function` of them."""

        def mapped(shared: PyTree, own: PyTree) -> PyTree:
            def one(constants: PyTree, carry: PyTree, step: jax.Array) -> PyTree:
                return function(*self._typed_cell(merge(shared, constants), carry), step)

            with full_precision(unless_chosen=True):
                return None, jax.vmap(one)(*own)

        shared, own = partition(self.varies[0], self.constants)
        return self._kernel(function.__name__, target, mapped, shared, (own, self.carry, _COUNT))

    def _kernel(
        self, name: str, target: Target, function: TileFunction, shared: PyTree, own: PyTree, options: Any = None
    ) -> Kernel:
        with self._lock:
            if (name, target) not in self._kernels:
                self._kernels[name, target] = Kernel(
                    function,
                    shared,
                    own,
                    tile_size=target.tile_size,
                    size=target.size,
                    device=target.device,
                    options=options or compiler_options(self.platform),
                )
            return self._kernels[name, target]

    @functools.cached_property
    def _vmap(self) -> Backend:
        return VmapBackend(self._step[0], self._step[1], self.varies, self.platform)

    @functools.cached_property
    def _scalar(self) -> ScalarBackend | None:
        graph = expand(self._step[0])
        return None if graph is None else ScalarBackend(graph, self._step[1], self.varies, self.platform)

    def _trace(self, function: CellFunction) -> Any:
        with full_precision(unless_chosen=True):
            typed = lambda constants, carry, step: function(*self._typed_cell(constants, carry), step)  # noqa: E731
            return trace(typed, self.constants, self.carry, _COUNT)

    def _typed_cell(self, constants: Sequence[jax.Array], carry: Sequence[jax.Array]) -> PyTree:
        types, structure = jax.tree.flatten(self._typed)
        wrap: Callable[..., jax.Array] = jax.random.wrap_key_data
        pairs = zip([*constants, *carry], types, strict=True)
        return structure.unflatten([wrap(leaf, dtype=like.dtype) if is_key(like) else leaf for leaf, like in pairs])

    def _find_varying(self, shares_counters: bool) -> tuple[list[bool], list[bool]]:
        (start, start_closure), (step, closure) = self._start, self._step
        data, values = map(jax.tree.leaves, self._inputs)
        constants, carry = start.depends_on([False] * (len(start_closure) + len(data)) + [True] * len(values))
        # A program may change a cell's numbers between steps. Its counters are shared while the cells keep in step.
        wider = [
            flag or not shares_counters or leaf.dtype.kind not in "iub"
            for flag, leaf in zip(carry, self.carry, strict=True)
        ]
        carry = None
        while wider != carry:
            carry = wider
            stepped = step.depends_on([False] * len(closure) + [*constants, *carry, False])
            wider = [before or after for before, after in zip(carry, stepped, strict=True)]
        return constants, wider


def partition(flags: Sequence[bool], leaves: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """The unmarked leaves and the marked ones, each with None in place of the others."""
    pairs = list(zip(flags, leaves, strict=True))
    return [None if flag else leaf for flag, leaf in pairs], [leaf if flag else None for flag, leaf in pairs]


def merge(first: Sequence[Any], second: Sequence[Any]) -> list[Any]:
    """The inverse of `partition`."""
    return [other if leaf is None else leaf for leaf, other in zip(first, second, strict=True)]


def _raw(tree: PyTree) -> list[jax.Array]:
    return [jax.random.key_data(leaf) if is_key(leaf) else leaf for leaf in jax.tree.leaves(tree)]
