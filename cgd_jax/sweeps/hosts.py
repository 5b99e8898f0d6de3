"""Bring together the results of the processes that `jax.distributed` has joined."""

import jax
import numpy as np


def gather_rows(outputs: dict[str, np.ndarray], blocks: int) -> dict[str, np.ndarray]:
    """Fill in the rows that other processes ran. Row r is in block r % blocks, and the processes take turns."""
    processes = jax.process_count()
    if processes == 1:
        return outputs
    from jax.experimental import multihost_utils

    cells = len(next(iter(outputs.values())))
    owners = np.arange(cells) % blocks % processes
    rows = [np.flatnonzero(owners == process) for process in range(processes)]
    padded = np.resize(rows[jax.process_index()], max(map(len, rows)))
    for array in outputs.values():
        # As bytes, so that float64 survives whatever JAX's precision flag says.
        mine = array[padded].reshape(len(padded), -1).view(np.uint8)
        for theirs, part in zip(rows, multihost_utils.process_allgather(mine), strict=True):
            array[theirs] = part[: len(theirs)].view(array.dtype).reshape(len(theirs), *array.shape[1:])
    return outputs
