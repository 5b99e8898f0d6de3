"""How a grid is cut into blocks and tiles, from the device and the memory that one run needs."""

import math
import os
from typing import Any, NamedTuple

import jax
import psutil

from cgd_jax.run import PyTree
from cgd_jax.sweeps.tiles import TileProgram

MAX_CELLS = 2**31 - 1  # cells are numbered in int32

_CPU_SCALAR_LANES = 256
_CPU_MAX_LANES = 64
_CPU_TILE_BYTES = 2**20  # about one core's cache
_CPU_BLOCK_TILES = 64
_CPU_BLOCK_BYTES = 2**25
_ACCELERATOR_MAX_LANES = 2**19
_ACCELERATOR_BLOCK_TILES = 8


class Layout(NamedTuple):
    """Block b holds the cells b, b + blocks, b + 2·blocks, …, which spreads the slow regions evenly."""

    tile_size: int
    block_size: int
    blocks: int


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


def choose_layout(tiles: TileProgram, cells: int, devices: list[Any], tile_size: int | None) -> Layout:
    """Sizes for a grid of `cells`. On a CPU the tile depends on the program alone, and so does the rounding."""
    varying = jax.tree.map(lambda flag, leaf: leaf if flag else None, tiles.varies, tiles.shapes)
    state_bytes = max(1, tree_bytes((varying, tiles.output_shapes)))
    work_bytes = max(1, tiles.step_bytes())
    threads = len(workers(devices)) * jax.process_count()
    if tiles.platform == "cpu":
        lanes = _CPU_SCALAR_LANES if tiles.expanded else min(_CPU_MAX_LANES, _floor_pow2(_CPU_TILE_BYTES / work_bytes))
        tile_size = tile_size or lanes
        most_tiles = min(_CPU_BLOCK_TILES, _CPU_BLOCK_BYTES // (tile_size * max(state_bytes, work_bytes // 4)))
    else:
        room = (devices[0].memory_stats() or {}).get("bytes_limit", 2**33) // 4
        fit = min(_ACCELERATOR_MAX_LANES, _floor_pow2(room / (state_bytes + work_bytes)))
        tile_size = tile_size or min(fit, 2 ** math.ceil(math.log2(math.ceil(cells / threads))))
        most_tiles = min(_ACCELERATOR_BLOCK_TILES, room // (tile_size * state_bytes))
    needed = math.ceil(cells / tile_size)
    block_tiles = 1 if needed <= threads or tile_size == 1 else max(1, most_tiles)
    rounds_of_threads = math.ceil(needed / (block_tiles * threads))
    return Layout(tile_size, tile_size * block_tiles, min(needed, rounds_of_threads * threads))


def check_fits(cells: int, bytes_per_cell: int = 0) -> None:
    """Refuse a grid whose result this machine could not hold."""
    if cells > MAX_CELLS:
        raise ValueError(f"The grid is too large: it has {cells:,} cells, and the limit is {MAX_CELLS:,}.")
    needed, memory = cells * bytes_per_cell, psutil.virtual_memory().total
    if needed > memory / 2:
        raise ValueError(
            f"The grid is too large for memory: the result of {cells:,} cells needs {needed / 1e9:,.1f} GB, and the "
            f"limit is half of this machine's {memory / 1e9:,.1f} GB. Use fewer cells, or observe less."
        )


def tree_bytes(shapes: PyTree) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))


def _floor_pow2(value: float) -> int:
    return 2 ** max(0, math.floor(math.log2(value)))
