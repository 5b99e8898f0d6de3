"""How a grid is cut into blocks and tiles, from the device and the memory that one run needs."""

import math
import os
from typing import Any, NamedTuple

import jax

from cgd_jax._core.memory import memory_limit
from cgd_jax.run import PyTree
from cgd_jax.sweeps.engine.tiles import TileProgram, partition

MAX_CELLS = 2**31 - 1  # cells are numbered in int32

_CPU_SCALAR_LANES = (32, 256)
_CPU_VMAP_LANES = (32, 256)
CPU_LARGE_GRID = 2**10  # cells
_CPU_TILE_BYTES = 2**20  # about one core's cache
_CPU_LAUNCH_BYTES = 2**23  # of work in each step, beside which a launch costs nothing
_CPU_FEW_TILES = 16  # so few are launched one by one, which saves compiling a loop over them
_CPU_BLOCK_CELLS = 2**14
_CPU_BLOCK_BYTES = 2**21
_ACCELERATOR_MAX_LANES = 2**19
_ACCELERATOR_BLOCK_TILES = 8
_ACCELERATOR_RESIDENT_BYTES = 2**20  # a smaller block crosses to the host faster than its reviews compile


class Layout(NamedTuple):
    """Block b holds the cells b, b + blocks, b + 2·blocks, …, which spreads the slow regions evenly."""

    tile_size: int
    launch_size: int
    blocks: int
    on_host: bool  # whether a block is kept in NumPy between rounds. If not, it is one launch


def sweep_devices() -> list[Any]:
    """This process's devices, or the one that the user made the default."""
    chosen = jax.config.jax_default_device  # pyrefly: ignore
    if chosen is None or isinstance(chosen, str):
        return jax.local_devices(backend=chosen)
    return [chosen]


def workers(devices: list[Any]) -> list[Any]:
    """A device for each thread. One XLA loop keeps one core busy, so a CPU gets a thread a core."""
    if devices[0].platform != "cpu":
        return devices
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return [devices[index % len(devices)] for index in range(max(cores, len(devices)))]


def choose_layout(tiles: TileProgram, scalar: bool, cells: int, devices: list[Any], tile_size: int | None) -> Layout:
    """Sizes for a grid of `cells`."""
    state_bytes = max(1, tree_bytes((partition(tiles.varies[0], tiles.constants)[1], tiles.carry)))
    work_bytes = max(1, tiles.step_bytes)
    threads = len(workers(devices)) * jax.process_count()
    if tiles.platform != "cpu":
        room = (devices[0].memory_stats() or {}).get("bytes_limit", 2**33) // 8
        fit = min(_ACCELERATOR_MAX_LANES, _floor_pow2(room / (state_bytes + work_bytes)))
        tile_size = tile_size or min(fit, _ceil_pow2(cells / threads))
        most = tile_size * max(1, min(_ACCELERATOR_BLOCK_TILES, room // (tile_size * state_bytes)))
        blocks = _count_blocks(cells, tile_size, most, threads)
        size = min(most, tile_size * _ceil_pow2(cells / blocks / tile_size))
        return Layout(tile_size, size, blocks, size * state_bytes < _ACCELERATOR_RESIDENT_BYTES)
    if scalar:  # Its rounding is the same in a tile of any size.
        tile_size = tile_size or min(max(_ceil_pow2(cells), _CPU_SCALAR_LANES[0]), _CPU_SCALAR_LANES[1])
    else:  # Its rounding can depend on the tile, so that has only two sizes for each program.
        tile_size = tile_size or min(
            _CPU_VMAP_LANES[cells >= CPU_LARGE_GRID], _floor_pow2(_CPU_TILE_BYTES / work_bytes)
        )
    most = max(tile_size, min(_CPU_BLOCK_CELLS, _CPU_BLOCK_BYTES // state_bytes))
    launch_tiles = _floor_pow2(min(most, _CPU_LAUNCH_BYTES / work_bytes) / tile_size)
    size = tile_size * (1 if cells <= _CPU_FEW_TILES * tile_size else launch_tiles)
    return Layout(tile_size, size, _count_blocks(cells, tile_size, most, threads), True)


def check_fits(cells: int, bytes_per_cell: int = 0) -> None:
    """Refuse a grid whose result this process could not hold."""
    if cells > MAX_CELLS:
        raise ValueError(f"The grid is too large: it has {cells:,} cells, and the limit is {MAX_CELLS:,}.")
    needed, memory = cells * bytes_per_cell, memory_limit()
    if needed > memory / 2:
        raise ValueError(
            f"The grid is too large for memory: the result of {cells:,} cells needs {needed / 1e9:,.1f} GB, and the "
            f"limit is half of the {memory / 1e9:,.1f} GB that this process may use. Use fewer cells, or observe less."
        )


def tree_bytes(shapes: PyTree) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))


def _count_blocks(cells: int, tile_size: int, most: int, threads: int) -> int:
    """The same number for each thread, of at most `most` cells, but no more blocks than tiles."""
    return min(math.ceil(cells / tile_size), math.ceil(cells / (most * threads)) * threads)


def _floor_pow2(value: float) -> int:
    return 2 ** max(0, math.floor(math.log2(value)))


def _ceil_pow2(value: float) -> int:
    return 2 ** max(0, math.ceil(math.log2(value)))
