"""Run a program in every cell of a grid, on all devices and hosts."""

import dataclasses
import functools
import itertools
import math
import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from cgd_jax.run import PyTree
from cgd_jax.sweeps.blocks import Block, BlockProgram, Progress
from cgd_jax.sweeps.checkpoint import Checkpoint
from cgd_jax.sweeps.hosts import gather_rows
from cgd_jax.sweeps.layout import Layout, check_fits, choose_layout, sweep_devices, tree_bytes, workers
from cgd_jax.sweeps.program import Program
from cgd_jax.sweeps.tiles import TileProgram
from cgd_jax.tracing import array_digest

# The simplifier would undo `lanes.evaluate`'s stores, and the rest of LLVM's passes gain nothing here.
_CPU_SCALAR_OPTIONS: dict[str, Any] = {"xla_disable_hlo_passes": "algsimp", "xla_backend_optimization_level": 1}
_BYTES_PER_COPY = 2**22


def progress_bar(total: int, unit: str, progress: bool | None) -> tqdm:
    """A bar that appears once the work has taken two seconds, on the first host."""
    hidden = progress is False or jax.process_index() > 0
    layout = "{l_bar}{bar}| " + f"{total:,} {unit}" + " [{elapsed}<{remaining}]"
    return tqdm(total=total, bar_format=layout, delay=0 if progress else 2, disable=hidden, leave=bool(progress))


@dataclasses.dataclass(frozen=True)
class GridJob:
    """A grid that has been traced and checked, and is ready to run. Its cells are reviewed at `round_ends`."""

    tiles: TileProgram
    data: PyTree
    axes: OrderedDict[str, np.ndarray]
    round_ends: Sequence[int]
    cells: int
    layout: Layout

    @classmethod
    def prepare(
        cls, program: Program, data: PyTree, axes: Mapping[str, np.ndarray], ends: Sequence[int], tile_size: int | None
    ) -> "GridJob":
        if tile_size is not None and tile_size < 1:
            raise ValueError(f"tile_size must be at least 1, got {tile_size}.")
        devices = sweep_devices()
        axes = OrderedDict((name, np.asarray(axis, jax.typeof(axis).dtype)) for name, axis in axes.items())
        values = {name: axis[0] for name, axis in axes.items()}
        tiles = _tile_program(program, _signature((data, values)), devices[0].platform, jax.enable_x64.value)
        cells = math.prod(map(len, axes.values()))
        check_fits(cells, tree_bytes(tiles.output_shapes))
        return cls(tiles, data, axes, ends, cells, choose_layout(tiles, cells, devices, tile_size))

    def identity(self) -> dict[str, Any]:
        """All that decides the result, under the names by which a user knows it."""
        return {
            "grid": [[name, array_digest(axis)] for name, axis in self.axes.items()],
            "number of steps": array_digest(np.array(self.round_ends)),
            "loss, optimiser, observers, precision or JAX version": self.tiles.digest,
            "data or starting point": [array_digest(leaf) for leaf in jax.tree.leaves(self.data)],
        }

    def run(self, bar: tqdm, checkpoint: Checkpoint | None = None, part: int = 0) -> dict[str, np.ndarray]:
        """Each output, with the grid's axes first. `part` tells the jobs that share a checkpoint apart."""
        layout = self.layout if checkpoint is None else checkpoint.layout(part, self.layout)
        outputs = _Run(self, layout, bar, checkpoint, part).all_blocks()
        grid = tuple(map(len, self.axes.values()))
        return {name: array.reshape(grid + array.shape[1:]) for name, array in outputs.items()}


class _Run:
    """One job's blocks on their way through this host's threads."""

    def __init__(self, job: GridJob, layout: Layout, bar: tqdm, checkpoint: Checkpoint | None, part: int) -> None:
        self.job, self.layout, self.bar, self.checkpoint, self.part = job, layout, bar, checkpoint, part
        self.outputs = {
            name: np.empty((job.cells, *output.shape), output.dtype) for name, output in job.tiles.output_shapes.items()
        }
        self.stopping, self.bar_lock = threading.Event(), threading.Lock()
        self.x64 = jax.enable_x64.value  # thread-local, so each worker must set it again

    def all_blocks(self) -> dict[str, np.ndarray]:
        mine = range(jax.process_index(), self.layout.blocks, jax.process_count())
        devices = workers(sweep_devices())[: len(mine)]
        program = BlockProgram(self.job.tiles, self.layout.tile_size, self.layout.block_size)
        inputs = (self.job.data, self.job.axes)
        ready = {
            device: (*_compile(program, _signature(inputs), device), jax.device_put(inputs, device))
            for device in set(devices)
        }
        numbers = iter(mine)
        with ThreadPoolExecutor(max(1, len(devices))) as threads:
            try:
                work = [threads.submit(self._work, numbers, device, *ready[device]) for device in devices]
                for finished in wait(work, return_when=FIRST_EXCEPTION).done:
                    finished.result()
            finally:
                self.stopping.set()
        return gather_rows(self.outputs, self.layout.blocks)

    def _work(self, numbers: Any, device: Any, fill: Any, advance: Any, inputs: PyTree) -> None:
        with jax.enable_x64(self.x64), jax.default_device(device):
            spare = None
            for number in itertools.takewhile(lambda _: not self.stopping.is_set(), numbers):
                count = len(range(number, self.job.cells, self.layout.blocks))
                start = functools.partial(fill, *inputs, np.array([number, self.layout.blocks, count], np.int32))
                block, spare = self._finish(advance, start(), spare or start().progress, number, count)
                self._collect(block.outputs, number, count, device)

    def _collect(self, outputs: dict[str, jax.Array], number: int, count: int, device: Any) -> None:
        """Copy a block's outputs to their rows. On a GPU, a plain copy would take as long as the sweep."""
        if device.platform == "gpu":
            outputs = jax.device_put(outputs, _on(device).with_memory_kind("pinned_host"))
        for name, array in outputs.items():
            source, target = np.asarray(array)[:count], self.outputs[name][number :: self.layout.blocks]
            pieces = 1 + source.nbytes // _BYTES_PER_COPY
            with ThreadPoolExecutor() as threads:
                each = threads.map if pieces > 1 else map
                list(each(np.copyto, np.array_split(target, pieces), np.array_split(source, pieces)))

    def _finish(self, advance: Any, block: Block, spare: Progress, number: int, count: int) -> tuple[Block, Progress]:
        """Take a block through the rounds that its checkpoint has not seen. Returns it, and the spare buffers."""
        ends, checkpoint, name = self.job.round_ends, self.checkpoint, f"{self.part}-{number}"
        rounds, block = (0, block) if checkpoint is None else checkpoint.restore(name, block)
        shown = 0.0
        while True:
            running = 0 if rounds == len(ends) else int(block.progress.running)
            step = ends[rounds - 1] if rounds else 0
            done = count - running * (1 - step / max(1, ends[-1]))
            with self.bar_lock:
                self.bar.update(min((done - shown) * jax.process_count(), self.bar.total - self.bar.n))
            shown, leaving = done, self.stopping.is_set() or not running
            if checkpoint is not None:
                checkpoint.save(name, rounds, block, finished=not running, urgent=leaving)
            if leaving:
                return block, spare
            clock = np.array([ends[rounds], ends[rounds] - step, ends[-1] - ends[rounds]], np.int32)
            progress, outputs = advance(block.constants, block.progress, spare, block.outputs, clock)
            block, spare = Block(block.constants, progress, outputs), block.progress
            rounds += 1


def _on(device: Any) -> jax.sharding.Sharding:
    # JAX's constructor for this has a different name in each supported version.
    return jax.device_put(0, device).sharding


def _signature(tree: PyTree) -> tuple[Any, tuple[jax.ShapeDtypeStruct, ...]]:
    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple(jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in map(jax.typeof, leaves))


@functools.lru_cache(maxsize=64)
def _tile_program(program: Program, signature: Any, platform: str, x64: bool) -> TileProgram:
    data, values = jax.tree.unflatten(*signature)
    return TileProgram(program, data, values, platform)


@functools.lru_cache(maxsize=256)
def _compile(program: BlockProgram, signature: Any, device: Any) -> tuple[Any, Any]:
    """`fill` and `round` for one device. The first compiles while the second is traced."""
    here = _on(device)
    triple = jax.ShapeDtypeStruct((3,), np.int32)
    options = _CPU_SCALAR_OPTIONS if device.platform == "cpu" and program.tiles.expanded else {}
    fill = jax.jit(program.fill, in_shardings=here, out_shardings=here).lower(*jax.tree.unflatten(*signature), triple)
    with ThreadPoolExecutor(1) as thread:
        compiled_fill = thread.submit(fill.compile)
        advance = jax.jit(program.round, in_shardings=here, out_shardings=here, donate_argnums=(2, 3))
        constants, progress, outputs = fill.out_info
        compiled_advance = advance.lower(constants, progress, progress, outputs, triple).compile(options)
    return compiled_fill.result(), compiled_advance
