"""A grid of runs that has been traced and checked: how it is laid out, and what tells it from any other."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Collection, Generator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from cgd_jax._core import PyTree
from cgd_jax._core.checks import as_count
from cgd_jax._core.jax_internals import array_digest
from cgd_jax.sweeps.engine.backends import choose_backend
from cgd_jax.sweeps.engine.blocks import Rules, padded
from cgd_jax.sweeps.engine.kernels import from_signature, signature
from cgd_jax.sweeps.engine.layout import Layout, choose_layout
from cgd_jax.sweeps.engine.program import Program
from cgd_jax.sweeps.engine.sizes import Sizes, current_sizes, workers
from cgd_jax.sweeps.engine.tiles import SharedAndOwn
from cgd_jax.sweeps.resources import sweep_devices
from cgd_jax.sweeps.training import Training


@contextlib.contextmanager
def without_mesh() -> Generator[None]:
    """The devices share out the cells, not the arrays of a run."""
    with jax.set_mesh(None):
        yield


@dataclasses.dataclass(frozen=True)
class Job:
    """Train a run in each cell of a grid.

    Attributes:
        training: What each cell computes.
        rules: When a run is finished, and what is reported of it.
        data: The arrays that `training` closed over.
        grid: The length of each dimension.
        values: The arguments of `make_run`. The leading axes of each broadcast to the grid.
        round_ends: The steps at which the runs are reviewed.
        common: The names of the values that are worth keeping once, since all cells have the same.
        backend: As for `sweep`.
        tile_size: As for `sweep`.
    """

    training: Training
    rules: Rules
    data: PyTree
    grid: tuple[int, ...]
    values: Mapping[str, np.ndarray]
    round_ends: Sequence[int]
    common: Collection[str] = ()
    backend: str = "auto"
    tile_size: int | None = None
    sizes: Sizes = dataclasses.field(default_factory=current_sizes)

    @property
    def cells(self) -> int:
        return math.prod(self.grid)

    @functools.cached_property
    def inputs(self) -> PyTree:
        """What every cell reads, besides its values."""
        return self.data, np.int32(self.round_ends[-1])

    @functools.cached_property
    @without_mesh()
    def program(self) -> Program:
        any_cell = {name: array[(0,) * len(self.grid)] for name, array in self.values.items()}
        return _program(self.training, signature((self.inputs, any_cell)))

    @functools.cached_property
    def backend_name(self) -> str:
        return choose_backend(self.backend, self.program, self.cells * self.round_ends[-1])

    def identity(self) -> dict[str, Any]:
        """All that decides the result, under the names by which a user knows it."""
        return {
            "grid": [[name, array_digest(array)] for name, array in self.values.items()],
            "number of steps": array_digest(np.array(self.round_ends)),
            "set of observers": [[name, str(shapes)] for name, shapes in sorted(self.training.observed_shapes.items())],
            "back end or JAX version": [self.backend_name, jax.__version__],
            "data or starting point": [array_digest(leaf) for leaf in jax.tree.leaves(self.data)],
            "loss, optimiser, observer, precision or stop_early": self.training.result_digests,
        }

    def first_layout(self) -> Layout:
        """The layout that estimates suggest. A device's memory can still make it smaller."""
        devices, hosts = sweep_devices(), jax.process_count()
        return choose_layout(
            self.grid,
            lambda grouped: self.program.footprint(self.shared_values(grouped)),
            self.sizes,
            devices=len(devices) * hosts,
            threads=len(workers(devices)) * hosts,
            tile_size=None if self.tile_size is None else as_count("tile_size", self.tile_size),
        )

    def order(self, layout: Layout) -> list[int]:
        """The dimensions of the grid, in the order in which the cells are numbered."""
        return sorted(range(len(self.grid)), key=lambda dimension: dimension in layout.grouped)

    def block_values(self, layout: Layout, cells: range) -> SharedAndOwn:
        """The values of these cells, with as many rows as a block has."""
        order, shared = self.order(layout), self.shared_values(layout.grouped)
        numbers = np.arange(cells.start, cells.stop, cells.step)
        places = np.unravel_index(numbers, [self.grid[dimension] for dimension in order]) if order else ()
        along = dict(zip(order, places, strict=True))
        values = SharedAndOwn({}, {})
        for name, array in self.values.items():
            index = tuple(along[axis] if array.shape[axis] > 1 else 0 for axis in range(len(self.grid)))
            rows = np.broadcast_to(array[index], (len(cells), *array.shape[len(self.grid) :]))
            if name in shared:
                values.shared[name] = rows[0]
            else:
                values.own[name] = padded(rows, layout.block_size)
        return values

    def shared_values(self, grouped: Collection[int]) -> frozenset[str]:
        """The names of the values that are the same throughout a block, if these dimensions are grouped."""

        def dimensions(array: np.ndarray) -> set[int]:
            return {dimension for dimension in range(len(self.grid)) if array.shape[dimension] > 1}

        in_groups = [name for name, array in self.values.items() if set() < dimensions(array) <= set(grouped)]
        return frozenset([*self.common, *in_groups])


@functools.lru_cache(maxsize=64)
def _program(training: Training, inputs: tuple[Any, ...]) -> Program:
    return Program(training, *from_signature(inputs))
