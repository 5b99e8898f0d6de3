"""The devices and the memory that a sweep may use, and the bar that shows how far it has come."""

from typing import Any

import jax
from tqdm import tqdm

from cgd_jax._core import PyTree
from cgd_jax._core.memory import memory_limit

MAX_CELLS = 2**31 - 1  # cells are numbered in int32


def sweep_devices() -> list[Any]:
    """This process's devices, or the one that the user made the default."""
    chosen = jax.config.jax_default_device  # pyrefly: ignore
    if chosen is None or isinstance(chosen, str):
        return jax.local_devices(backend=chosen)
    return [chosen]


def free_bytes(device: Any) -> int:
    """The memory that is left on a device. A CPU does not say, and has all that the process may use."""
    stats = device.memory_stats() or {}
    return stats.get("bytes_limit", memory_limit()) - stats.get("bytes_in_use", 0)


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


def progress_bar(total: int, unit: str, progress: bool | None) -> tqdm:
    """A bar that appears once the work has taken two seconds, on the first host."""
    hidden = progress is False or jax.process_index() > 0
    layout = "{l_bar}{bar}| {n:,.0f} of " + f"{total:,} {unit}" + " [{elapsed}<{remaining}]"
    return tqdm(total=total, bar_format=layout, delay=0 if progress else 2, disable=hidden, leave=bool(progress))
