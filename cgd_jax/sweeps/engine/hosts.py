"""Messages between the processes that `jax.distributed` has joined.

They go through its key-value store. A collective would give up on a host that is 30 s late, and needs the
same number of devices on each.
"""

import contextlib
import io
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

_PATIENCE_MS = 365 * 24 * 3600 * 1000  # A host that dies is noticed by its heartbeat, not by this.
_MESSAGE_BYTES = 2**25
_FAILED = -1
_exchanges = itertools.count()  # Every host makes the same calls, so they number them alike.


def exchange(arrays: Mapping[str, np.ndarray] | None) -> Iterator[dict[str, np.ndarray]]:
    """Send `arrays`, or None after a failure. Then wait for every host's, and yield them in the hosts' order."""
    from jax._src.distributed import global_state  # JAX has no public name for the store.

    store: Any = global_state.client
    folder, mine = f"cgd_jax/{next(_exchanges)}", jax.process_index()
    if arrays is None:
        store.key_value_set(f"{folder}/{mine}/parts", str(_FAILED))
        return
    np.savez(file := io.BytesIO(), allow_pickle=False, **{str(n): array for n, array in enumerate(arrays.values())})
    starts = range(0, file.tell(), _MESSAGE_BYTES)
    for part, start in enumerate(starts):
        store.key_value_set_bytes(f"{folder}/{mine}/{part}", bytes(file.getbuffer()[start : start + _MESSAGE_BYTES]))
    store.key_value_set(f"{folder}/{mine}/parts", str(len(starts)))
    for host in range(jax.process_count()):
        parts = int(store.blocking_key_value_get(f"{folder}/{host}/parts", _PATIENCE_MS))
        if parts == _FAILED:
            raise RuntimeError(f"The sweep failed on host {host}. Its own output has the cause.")
        read = [store.blocking_key_value_get_bytes(f"{folder}/{host}/{part}", _PATIENCE_MS) for part in range(parts)]
        with np.load(io.BytesIO(b"".join(read))) as stored:
            yield {name: stored[str(n)] for n, name in enumerate(arrays)}
    store.wait_at_barrier(folder, _PATIENCE_MS)
    store.key_value_delete(f"{folder}/{mine}")


@contextlib.contextmanager
def failing_together() -> Iterator[None]:
    """If the block fails, so does the next exchange of the other hosts, which would otherwise wait for ever."""
    try:
        yield
    except BaseException:
        if jax.process_count() > 1:
            list(exchange(None))
        raise


def first_hosts(numbers: tuple[int, ...]) -> tuple[int, ...]:
    """The `numbers` of the first host."""
    if jax.process_count() == 1:
        return numbers
    first, *_ = exchange({"numbers": np.array(numbers, np.int64)})
    return tuple(first["numbers"].tolist())


def gather_rows(outputs: dict[str, np.ndarray], blocks: int) -> dict[str, np.ndarray]:
    """Fill in the rows that other processes ran. Row r is in block r % blocks, and the processes take turns."""
    if jax.process_count() == 1:
        return outputs
    owners = np.arange(len(next(iter(outputs.values())))) % blocks % jax.process_count()
    mine = {name: array[owners == jax.process_index()] for name, array in outputs.items()}
    for host, theirs in enumerate(exchange(mine)):
        for name, array in outputs.items():
            array[owners == host] = theirs[name].view(array.dtype)  # NumPy's format does not know bfloat16.
    return outputs
