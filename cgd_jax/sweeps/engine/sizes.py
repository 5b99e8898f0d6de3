"""All that differs between a CPU and an accelerator: sizes, and hints for the compiler."""

import contextlib
import contextvars
import dataclasses
import math
import os
from collections.abc import Generator
from typing import Any

from cgd_jax.sweeps.resources import sweep_devices


@dataclasses.dataclass(frozen=True)
class Sizes:
    """A tile is the cells that step together. A block is the cells that are reviewed together, in whole tiles.

    Attributes:
        most_lanes: The most cells in a tile.
        tile_bytes: The most that the arrays of one step of a tile may hold.
        tiles_per_device: The fewest tiles to cut a device's cells into, so that its cores can share them.
        block_cells: The most cells in a block.
        block_bytes: The most that the state of a block may hold.
        least_group: The fewest cells that repay a block of their own, in which they share their batches.
        burst: The steps that a loop takes between tests of whether to go on.
        store_cost: The cost of writing a scalar to memory, in operations.
        lays_out_products: Whether to choose the layout of arrays and matrix products, which XLA does badly for a CPU.
        transfer_memory: The kind of memory through which results reach the host.
    """

    most_lanes: int
    tile_bytes: int
    tiles_per_device: int
    block_cells: int
    block_bytes: int
    least_group: int
    burst: int
    store_cost: float
    lays_out_products: bool
    transfer_memory: str | None


CPU = Sizes(
    most_lanes=256,
    tile_bytes=2**21,  # Most of these arrays are fused away, and the rest fit one core's cache.
    tiles_per_device=8,
    block_cells=2**14,
    block_bytes=2**21,
    least_group=16,
    burst=1,
    store_cost=4,
    lays_out_products=True,
    transfer_memory=None,
)
ACCELERATOR = Sizes(
    most_lanes=2**19,
    tile_bytes=2**33,
    tiles_per_device=1,
    block_cells=2**22,
    block_bytes=2**30,
    least_group=2**14,
    burst=24,  # Each test waits for the host.
    store_cost=math.inf,  # A fused kernel keeps its values in registers.
    lays_out_products=False,
    transfer_memory="pinned_host",
)

_imposed: contextvars.ContextVar[Sizes | None] = contextvars.ContextVar("sizes", default=None)


def current_sizes() -> Sizes:
    """The sizes for the devices that a sweep would use."""
    return _imposed.get() or (CPU if sweep_devices()[0].platform == "cpu" else ACCELERATOR)


@contextlib.contextmanager
def imposed_sizes(sizes: Sizes) -> Generator[None]:
    """Use these sizes on any device. This is how a machine with no accelerator tests an accelerator's."""
    token = _imposed.set(sizes)
    try:
        yield
    finally:
        _imposed.reset(token)


def workers(devices: list[Any]) -> list[Any]:
    """A device for each thread. One XLA loop keeps one core busy, so a CPU gets a thread a core."""
    if devices[0].platform != "cpu":
        return devices
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return [devices[index % len(devices)] for index in range(max(cores, len(devices)))]
