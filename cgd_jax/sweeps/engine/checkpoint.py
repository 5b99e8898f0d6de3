"""A sweep's progress on disk: a folder with a description of the sweep, and one file for each block."""

import contextlib
import hashlib
import json
import os
import time
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from cgd_jax.run import PyTree
from cgd_jax.sweeps.engine.layout import Layout
from cgd_jax.sweeps.storage import atomic_write

# Raise this when the blocks' state, or what is made of it, changes.
_FORMAT = {"version of cgd_jax": 4}
_DESCRIPTION = "sweep.json"
_SECONDS_BETWEEN_SAVES = 2.0
_MAX_SHARE_OF_TIME_SAVING = 0.05


class Snapshot(NamedTuple):
    """The arrays of some cells at a `step`, or their outputs if that is None.

    Each has a row of bytes for each cell. So it does not depend on the size of a tile or a block, and it can hold
    bfloat16, which NumPy's format does not know.
    """

    step: int | None
    arrays: list[np.ndarray]

    @classmethod
    def of(cls, step: int | None, tree: PyTree, count: int) -> "Snapshot":
        """The first `count` rows of every leaf."""
        leaves = [np.array(np.asarray(leaf)[:count], order="C") for leaf in jax.tree.leaves(tree)]
        return cls(step, [leaf.reshape(count, leaf.size // count).view(np.uint8) for leaf in leaves])

    def rows_at(self, cells: slice) -> "Snapshot":
        return Snapshot(self.step, [array[cells] for array in self.arrays])

    def restore(self, like: PyTree) -> PyTree:
        """The tree that was saved, whose rows are like those of `like`."""
        leaves, structure = jax.tree.flatten(like)
        pairs = zip(self.arrays, leaves, strict=True)
        return structure.unflatten([rows.view(leaf.dtype).reshape(len(rows), *leaf.shape[1:]) for rows, leaf in pairs])


class Checkpoint:
    """The folder at `path`, which must be new, empty, or left whole by a sweep of this same `identity`.

    Every file is checked before any is written, so a refusal changes nothing.
    """

    def __init__(self, path: str | os.PathLike[str], identity: dict[str, Any]) -> None:
        self.folder, self._identity = Path(path).expanduser(), _FORMAT | identity
        # Hidden files are those of a write that was killed.
        occupied = self.folder.is_file() or any(self.folder.glob("[!.]*"))
        if occupied and not (self.folder / _DESCRIPTION).is_file():
            raise ValueError(
                f"{self.folder} exists and is not a checkpoint: it has no {_DESCRIPTION}. "
                "Choose a new path, or an empty folder."
            )
        stored = self._first_written(_DESCRIPTION, self._identity)
        for aspect, value in self._identity.items():
            if stored.get(aspect) != value:
                raise ValueError(
                    f"The checkpoint {self.folder} is from a sweep with a different {aspect}. "
                    "Choose another path, or delete it to start again."
                )
        for file in self.folder.glob("layout-*.json"):
            with _named_if_damaged(file, "Delete the folder to start again"):
                Layout(**json.loads(file.read_text()))
        blocks = list(self.folder.glob("block-*.npz"))
        for file in blocks:
            self._check_block(file)
        self.has_progress = bool(blocks)
        self._found = [tuple(map(int, file.stem.split("-")[1:])) for file in blocks]

    def stored_layout(self, part: int) -> Layout | None:
        """The layout with which the sweep began. It may resume on other devices, but its blocks are fixed."""
        path = self.folder / f"layout-{part}.json"
        return Layout(**json.loads(path.read_text())) if path.exists() else None

    def fix_layout(self, part: int, layout: Layout) -> None:
        if self._first_written(f"layout-{part}.json", layout._asdict()) != layout._asdict():
            raise ValueError(f"The checkpoint {self.folder} was not begun together with the first host's.")

    def block_file(self, part: int, cells: range) -> "BlockFile":
        path = self.folder / f"block-{part}-{cells.start}-{cells.step}.npz"
        was_split = any(
            other_part == part and step > cells.step and start % cells.step == cells.start
            for other_part, start, step in self._found
        )
        return BlockFile(path, self._fingerprint(path), was_split and len(cells) > 1)

    def _fingerprint(self, block: Path) -> str:
        """A hash that ties a block's file to its name, its layout and its sweep."""
        layout = self.folder / f"layout-{block.name.split('-')[1]}.json"
        return hashlib.sha256(json.dumps([self._identity, layout.read_text(), block.name]).encode()).hexdigest()

    def _check_block(self, path: Path) -> None:
        with _named_if_damaged(path, "Delete that file to run its cells again"), zipfile.ZipFile(path) as archive:
            if archive.testzip() is not None:
                raise ValueError("its checksum is wrong")
            with np.load(path) as stored:
                if stored["fingerprint"] != self._fingerprint(path):
                    raise ValueError("it is from another sweep")

    def _first_written(self, name: str, content: dict[str, Any]) -> dict[str, Any]:
        """The file's content, which is `content` unless another call or host wrote it first."""
        path = self.folder / name
        if not path.exists():
            with contextlib.suppress(FileExistsError), atomic_write(path, overwrite=False) as temporary:
                temporary.write_text(json.dumps(content))
        with _named_if_damaged(path, "Delete the folder to start again"):
            return dict(json.loads(path.read_text()))


class BlockFile:
    """One block's progress, or its outputs once it is finished. If it `was_split`, its parts have later files."""

    def __init__(self, path: Path, fingerprint: str, was_split: bool) -> None:
        self.path, self.fingerprint, self.was_split = path, fingerprint, was_split
        self._next_save = time.monotonic() + _SECONDS_BETWEEN_SAVES

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._next_save

    def load(self) -> Snapshot | None:
        if not self.path.exists():
            return None
        with np.load(self.path) as stored:
            arrays = [stored[name] for name in stored.files if name.startswith("arr_")]
            return Snapshot(json.loads(stored["step"].item()), arrays)

    def save(self, take_snapshot: Callable[[], Snapshot]) -> None:
        began = time.monotonic()
        step, arrays = take_snapshot()
        with atomic_write(self.path, overwrite=True) as temporary, temporary.open("wb") as file:
            np.savez(file, *arrays, fingerprint=self.fingerprint, step=json.dumps(step))
        pause = max(_SECONDS_BETWEEN_SAVES, (time.monotonic() - began) / _MAX_SHARE_OF_TIME_SAVING)
        self._next_save = time.monotonic() + pause


@contextlib.contextmanager
def _named_if_damaged(path: Path, remedy: str) -> Iterator[None]:
    try:
        yield
    except (PermissionError, MemoryError):  # Neither says anything of the file's contents.
        raise
    except Exception as error:
        raise ValueError(f"{path} is damaged ({error}). {remedy}.") from error
