"""Run a program in every cell of a grid, on all devices and hosts."""

import contextlib
import dataclasses
import functools
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from cgd_jax._core.checks import as_count, check_choice
from cgd_jax._core.jax_internals import array_digest
from cgd_jax.run import PyTree
from cgd_jax.sweeps.engine import hosts
from cgd_jax.sweeps.engine.backends import BACKENDS, Backend
from cgd_jax.sweeps.engine.blocks import Block
from cgd_jax.sweeps.engine.cells import Cells
from cgd_jax.sweeps.engine.checkpoint import Checkpoint
from cgd_jax.sweeps.engine.layout import Layout, check_fits, choose_layout, sweep_devices, tree_bytes, workers
from cgd_jax.sweeps.engine.program import Program
from cgd_jax.sweeps.engine.tiles import Target, TileProgram


def progress_bar(total: int, unit: str, progress: bool | None) -> tqdm:
    """A bar that appears once the work has taken two seconds, on the first host."""
    hidden = progress is False or jax.process_index() > 0
    layout = "{l_bar}{bar}| {n:,.0f} of " + f"{total:,} {unit}" + " [{elapsed}<{remaining}]"
    return tqdm(total=total, bar_format=layout, delay=0 if progress else 2, disable=hidden, leave=bool(progress))


@contextlib.contextmanager
def _without_mesh() -> Iterator[None]:
    """The devices share out the cells, not the arrays of a run."""
    with jax.set_mesh(None):
        yield


@dataclasses.dataclass(frozen=True)
class GridJob:
    """A grid that has been traced and checked, and is ready to run. Its cells are reviewed at `round_ends`."""

    tiles: TileProgram
    backend: Backend
    data: PyTree
    axes: dict[str, np.ndarray]
    pointwise: dict[str, np.ndarray]  # further values, one for each cell
    round_ends: Sequence[int]
    layout: Layout

    @classmethod
    @_without_mesh()
    def prepare(
        cls,
        program: Program,
        data: PyTree,
        axes: Mapping[str, np.ndarray],
        ends: Sequence[int],
        tile_size: int | None = None,
        backend: str = "auto",
        pointwise: Mapping[str, np.ndarray] | None = None,
    ) -> "GridJob":
        tile_size = None if tile_size is None else as_count("tile_size", tile_size)
        check_choice("backend", backend, BACKENDS)
        devices, cells = sweep_devices(), math.prod(map(len, axes.values()))
        pointwise = dict(pointwise or {})
        signature = _signature((data, {name: values[0] for name, values in {**axes, **pointwise}.items()}))
        tiles = _tile_program(program, signature, devices[0].platform, jax.enable_x64.value)
        chosen = tiles.choose_backend(backend, cells * ends[-1])
        layout = choose_layout(tiles, chosen.name == "scalar", cells, devices, tile_size)
        job = cls(tiles, chosen, data, dict(axes), pointwise, ends, layout)
        check_fits(cells, tree_bytes(job.output_shapes))
        return job

    @property
    def cells(self) -> int:
        return math.prod(map(len, self.axes.values()))

    @property
    def output_shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        """The outputs of one cell."""
        shapes = dict(self.tiles.output_shapes)
        for name, log in self.tiles.program.logs.items():
            rows = self.round_ends[-1] // log.every + 1
            shapes[name] = jax.ShapeDtypeStruct((rows, *shapes[name].shape), shapes[name].dtype)
        return shapes

    def identity(self) -> dict[str, Any]:
        """All that decides the result but for the program, under the names by which a user knows it."""
        return {
            "grid": [[name, array_digest(axis)] for name, axis in (self.axes | self.pointwise).items()],
            "number of steps": array_digest(np.array(self.round_ends)),
            "set of observers": [[name, str(shape)] for name, shape in sorted(self.output_shapes.items())],
            "back end or JAX version": [self.backend.name, jax.__version__],
            "data or starting point": [array_digest(leaf) for leaf in jax.tree.leaves(self.data)],
        }

    @_without_mesh()
    def compiling(self, checkpoint: Checkpoint | None = None, part: int = 0) -> "GridJob":
        """The job in the layout that its checkpoint and all hosts share, with its compilation begun."""
        with hosts.failing_together():
            layout = self.layout if checkpoint is None else checkpoint.stored_layout(part) or self.layout
        *sizes, on_host = hosts.first_hosts(layout)
        job = dataclasses.replace(self, layout=Layout(*sizes, bool(on_host)))  # pyrefly: ignore
        for target in set(job._targets()):
            self.tiles.step_kernel(target)
            self.tiles.start_kernel(target)
            for function in self.tiles.program.mapped:
                self.tiles.map_kernel(function, target)
        return job

    @_without_mesh()
    def run(self, bar: tqdm, checkpoint: Checkpoint | None = None, part: int = 0) -> dict[str, np.ndarray]:
        """Each output, with the grid's axes first. `part` tells the jobs that share a checkpoint apart."""
        outputs = {name: np.empty((self.cells, *each.shape), each.dtype) for name, each in self.output_shapes.items()}
        with hosts.failing_together():
            if checkpoint is not None:
                checkpoint.fix_layout(part, self.layout)
            self._run_blocks(outputs, bar, checkpoint, part)
        grid = tuple(map(len, self.axes.values()))
        gathered = hosts.gather_rows(outputs, self.layout.blocks)
        return {name: array.reshape(grid + array.shape[1:]) for name, array in gathered.items()}

    @property
    def _my_blocks(self) -> range:
        return range(jax.process_index(), self.layout.blocks, jax.process_count())

    def _targets(self) -> list[Target]:
        """One for each of this host's threads."""
        devices = workers(sweep_devices())[: len(self._my_blocks)]
        return [Target(self.backend, self.layout.tile_size, self.layout.launch_size, device) for device in devices]

    def _run_blocks(self, outputs: dict[str, np.ndarray], bar: tqdm, checkpoint: Checkpoint | None, part: int) -> None:
        stopping, bar_lock, x64 = threading.Event(), threading.Lock(), jax.enable_x64.value

        def show(cells: float) -> None:
            with bar_lock:
                bar.update(min(cells * jax.process_count(), bar.total - bar.n))

        def work(target: Target, data: PyTree, numbers: Iterator[int]) -> None:
            # All three settings are local to a thread. Diverged runs hold infinities, on which NumPy would remark.
            with jax.enable_x64(x64), jax.default_device(target.device), np.errstate(all="ignore"):
                while not stopping.is_set() and (number := next(numbers, None)) is not None:
                    rows = {name: array[number :: self.layout.blocks] for name, array in outputs.items()}
                    file = None if checkpoint is None else checkpoint.block_file(part, number)
                    Block(self._starter(target, data, number), self.round_ends, rows, file).run(stopping, show)

        targets, numbers = self._targets(), iter(self._my_blocks)
        data = {target: jax.device_put(self.data, target.device) for target in set(targets)}
        with ThreadPoolExecutor(max(1, len(targets))) as threads:
            try:
                working = [threads.submit(work, target, data[target], numbers) for target in targets]
                for finished in wait(working, return_when=FIRST_EXCEPTION).done:
                    finished.result()
            finally:
                stopping.set()

    def _starter(self, target: Target, data: PyTree, number: int) -> Callable[[], Cells]:
        cells = np.arange(number, self.cells, self.layout.blocks)
        positions = np.unravel_index(cells, tuple(map(len, self.axes.values()))) if self.axes else ()
        values = {name: axis[position] for (name, axis), position in zip(self.axes.items(), positions, strict=True)}
        values |= {name: each[cells] for name, each in self.pointwise.items()}
        return functools.partial(Cells.start, self.tiles, target, data, values, len(cells), self.layout.on_host)


def _signature(tree: PyTree) -> tuple[Any, tuple[jax.ShapeDtypeStruct, ...]]:
    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple(jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in map(jax.typeof, leaves))


@functools.lru_cache(maxsize=64)
def _tile_program(program: Program, signature: Any, platform: str, x64: bool) -> TileProgram:
    data, values = jax.tree.unflatten(*signature)
    return TileProgram(program, data, values, platform)
