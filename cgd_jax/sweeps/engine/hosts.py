"""Messages between the processes that `jax.distributed` has joined.

They go through its key-value store. A collective would give up on a host that is 30 s late, and needs the
same number of devices on each.
"""

import contextlib
import contextvars
import dataclasses
import io
import itertools
import json
from collections.abc import Generator, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from cgd_jax._core import jax_internals

_PATIENCE_MS = 365 * 24 * 3600 * 1000  # A host that dies is noticed by its heartbeat, not by this.
_MESSAGE_BYTES = 2**25
_FAILED = -1


@dataclasses.dataclass
class _Meeting:
    """The exchanges of one call. They are numbered within it, so one that fails cannot put the next out of step."""

    number: int
    stage: int = 0

    def exchange(self, message: bytes) -> Iterator[bytes]:
        """Send a message. Then wait for every host's, and yield them in the hosts' order."""
        store, stage, mine = jax_internals.distributed_store(), self.stage, jax.process_index()
        starts = range(0, len(message), _MESSAGE_BYTES)
        for part, start in enumerate(starts):
            store.key_value_set_bytes(self._key(stage, mine, part), message[start : start + _MESSAGE_BYTES])
        self.announce(len(starts))
        for host in range(jax.process_count()):
            parts = int(store.blocking_key_value_get(self._key(stage, host, "parts"), _PATIENCE_MS))
            if parts == _FAILED:
                raise RuntimeError(f"The sweep failed on host {host}. Its own output has the cause.")
            keys = [self._key(stage, host, part) for part in range(parts)]
            yield b"".join(store.blocking_key_value_get_bytes(key, _PATIENCE_MS) for key in keys)
        if stage:  # Every host has sent this message, so it has read the one before.
            store.key_value_delete(self._key(stage - 1, mine, ""))

    def announce(self, parts: int) -> None:
        jax_internals.distributed_store().key_value_set(self._key(self.stage, jax.process_index(), "parts"), str(parts))
        self.stage += 1

    def _key(self, stage: int, host: int, name: int | str) -> str:
        return f"cgd_jax/{self.number}/{stage}/{host}/{name}"


_calls = itertools.count()  # Every host makes the same calls, so they number them alike.
_meeting: contextvars.ContextVar[_Meeting | None] = contextvars.ContextVar("meeting", default=None)


@contextlib.contextmanager
def together() -> Generator[None]:
    """Wraps the whole of a call that every host makes. If it fails on one, it fails on all."""
    if jax.process_count() == 1 or _meeting.get() is not None:
        yield
        return
    token = _meeting.set(meeting := _Meeting(next(_calls)))
    try:
        yield
        list(meeting.exchange(b""))
    except BaseException:
        meeting.announce(_FAILED)
        raise
    finally:
        _meeting.reset(token)


def check_same(identity: Mapping[str, Any]) -> None:
    """Refuse, on every host, a sweep that differs between them."""
    first, *others = _everyones(identity)
    for host, theirs in enumerate(others, 1):
        if aspects := [aspect for aspect in [*first, *theirs] if first.get(aspect) != theirs.get(aspect)]:
            raise ValueError(
                f"Hosts 0 and {host} were given sweeps with a different {aspects[0]}. Every host must make the same "
                "call, so seed any random draw, and do not rely on the order of a set."
            )


def first_hosts(value: Any) -> Any:
    """The `value` of the first host, which must be one that JSON can hold."""
    return _everyones(value)[0]


def gather_rows(outputs: Mapping[str, np.ndarray], blocks: int) -> None:
    """Fill in the rows that other processes ran. Row r is in block r % blocks, and the processes take turns."""
    if (meeting := _meeting.get()) is None:
        return
    arrays = [outputs[name] for name in sorted(outputs)]
    owners = np.arange(len(arrays[0])) % blocks % jax.process_count()
    np.savez(file := io.BytesIO(), *(array[owners == jax.process_index()] for array in arrays), allow_pickle=False)
    for host, message in enumerate(meeting.exchange(file.getvalue())):
        with np.load(io.BytesIO(message)) as theirs:
            for array, rows in zip(arrays, theirs.values(), strict=True):
                array[owners == host] = rows.view(array.dtype)  # NumPy's format does not know bfloat16.


def _everyones(value: Any) -> list[Any]:
    if (meeting := _meeting.get()) is None:
        return [value]
    return [json.loads(message) for message in meeting.exchange(json.dumps(value).encode())]
