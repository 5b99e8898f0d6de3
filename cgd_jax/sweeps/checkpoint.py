"""A sweep's progress on disk: a folder with a description of the sweep, and one file for each block."""

import json
import os
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

from cgd_jax.sweeps.blocks import Block
from cgd_jax.sweeps.layout import Layout
from cgd_jax.sweeps.storage import atomic_write
from cgd_jax.tracing import host_array, is_key

_DESCRIPTION = "sweep.json"
_SECONDS_BETWEEN_SAVES = 2.0
_MAX_SHARE_OF_TIME_SAVING = 0.05


class Checkpoint:
    """The folder at `path`, which must be new, empty, or left by a sweep of this same `identity`."""

    def __init__(self, path: str | os.PathLike[str], identity: dict[str, Any]) -> None:
        self.folder = Path(path).expanduser()
        self._next_save: dict[str, float] = {}
        # Hidden files are those of a write that was killed.
        occupied = self.folder.is_file() or any(self.folder.glob("[!.]*"))
        if occupied and not (self.folder / _DESCRIPTION).is_file():
            raise ValueError(f"{self.folder} exists and is not a checkpoint. Choose a new path, or an empty folder.")
        self.folder.mkdir(parents=True, exist_ok=True)
        stored = self._first_written(_DESCRIPTION, identity)
        for aspect, value in identity.items():
            if stored.get(aspect) != value:
                raise ValueError(
                    f"The checkpoint {self.folder} is from a sweep with a different {aspect}. "
                    "Choose another path, or delete it to start again."
                )

    def layout(self, part: int, proposed: Layout) -> Layout:
        """The layout with which the sweep began. It may resume on other devices, but its blocks are fixed."""
        return Layout(**self._first_written(f"layout-{part}.json", proposed._asdict()))

    def restore(self, name: str, fresh: Block) -> tuple[int, Block]:
        """How many rounds the block has been through, and the block after them."""
        path = self.folder / f"block-{name}.npz"
        if not path.exists():
            self._next_save[name] = time.monotonic() + _SECONDS_BETWEEN_SAVES
            return 0, fresh
        try:
            with np.load(path) as stored:
                block = jax.tree.map_with_path(
                    lambda key, leaf: _from_bytes(stored.get(jax.tree_util.keystr(key)), leaf), fresh
                )
                rounds = int(stored["rounds"])
        except Exception as error:
            raise ValueError(f"{path} is damaged ({error}). Delete that file to run its cells again.") from error
        self._next_save[name] = time.monotonic() + _SECONDS_BETWEEN_SAVES
        return rounds, block

    def save(self, name: str, rounds: int, block: Block, *, finished: bool, urgent: bool) -> None:
        """Store the block if that is `urgent` or due. Of a `finished` one, only the outputs matter."""
        began = time.monotonic()
        if not urgent and began < self._next_save[name]:
            return
        kept = Block(None, block.progress._replace(state=None), block.outputs) if finished else block
        # As bytes, because NumPy's format does not know bfloat16.
        arrays: dict[str, Any] = {
            jax.tree_util.keystr(key): host_array(leaf).ravel().view(np.uint8)
            for key, leaf in jax.tree.leaves_with_path(kept)
        }
        with atomic_write(self.folder / f"block-{name}.npz", overwrite=True) as temporary, temporary.open("wb") as file:
            np.savez(file, rounds=rounds, **arrays)
        pause = max(_SECONDS_BETWEEN_SAVES, (time.monotonic() - began) / _MAX_SHARE_OF_TIME_SAVING)
        self._next_save[name] = time.monotonic() + pause

    def _first_written(self, name: str, content: dict[str, Any]) -> dict[str, Any]:
        """The file's content, which is `content` unless another call or host wrote it first."""
        path = self.folder / name
        try:
            with atomic_write(path, overwrite=False) as temporary:
                temporary.write_text(json.dumps(content))
        except FileExistsError:
            pass
        return json.loads(path.read_text())


def _from_bytes(stored: np.ndarray | None, like: jax.Array) -> jax.Array:
    if stored is None:
        return like
    bits = jax.random.key_data(like) if is_key(like) else like
    array = jax.device_put(stored.view(bits.dtype).reshape(bits.shape), like.sharding)
    return jax.random.wrap_key_data(array, impl=jax.random.key_impl(like)) if is_key(like) else array
