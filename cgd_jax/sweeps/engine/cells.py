"""The runs of a block, as the rules of a sweep see them.

Their state stays on the device. The rules reduce it there to a few flags for each run, and combine those on the host.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from cgd_jax._core import PyTree
from cgd_jax.sweeps.engine.kernels import Kernels
from cgd_jax.sweeps.engine.program import Packed
from cgd_jax.sweeps.engine.rows import Rows
from cgd_jax.sweeps.engine.tiles import Measurement, SharedAndOwn, Tiles
from cgd_jax.sweeps.training import Training


@dataclasses.dataclass(frozen=True)
class _Choice:
    """Some rows of a block. They are numbered only when a kernel needs them, and then once."""

    tiles: Tiles
    kernels: Kernels
    mask: np.ndarray

    def call(self, function: Callable[..., PyTree], *args: PyTree) -> PyTree:
        return self.kernels.call(function, (), *args)

    @functools.cached_property
    def rows(self) -> Rows:
        return Rows.of(self.mask, self.tiles.size)


@dataclasses.dataclass(frozen=True)
class Cells:
    """A block, of which some cells are chosen. Every array has a row for each cell of the block, chosen or not."""

    _choice: _Choice
    _constants: SharedAndOwn
    carry: Packed

    @classmethod
    def start(cls, tiles: Tiles, kernels: Kernels, data: PyTree, values: SharedAndOwn, mask: np.ndarray) -> "Cells":
        """The cells at these `values` of the axes. `mask` is false for the rows that only fill up the block."""
        choice, values = _Choice(tiles, kernels, mask), kernels.put(values)
        constants, carry = choice.call(tiles.start, data, values, np.zeros(len(mask), np.int32), choice.rows)
        return cls(choice, tiles.with_inputs(constants, data, values), carry)

    def __bool__(self) -> bool:
        """Is any cell chosen? A rehearsal takes every branch."""
        return self._choice.kernels.is_rehearsing or bool(self.mask.any())

    @property
    def mask(self) -> np.ndarray:
        return self._choice.mask

    @property
    def training(self) -> Training:
        return self._choice.tiles.program.training

    @property
    def position(self) -> Any:
        """The parameters of each run, as one row."""
        return self.carry.position

    def where(self, mask: np.ndarray) -> "Cells":
        """Those of the chosen cells where `mask` holds."""
        mask = mask & self.mask
        if np.array_equal(mask, self.mask):
            return self
        return dataclasses.replace(self, _choice=dataclasses.replace(self._choice, mask=mask))

    def with_carry(self, carry: Packed) -> "Cells":
        return dataclasses.replace(self, carry=carry)

    def moved_to(self, position: Any) -> "Cells":
        """The runs with other parameters, and all else as it was."""
        return self.with_carry(self.carry._replace(position=position))

    def advance(self, first: int, last: int) -> "Cells":
        """The block after the chosen cells have taken the steps from `first` up to `last`."""
        tiles, kernels = self._choice.tiles, self._choice.kernels
        inputs = self._constants, self.carry, self._choice.rows, np.int32(first), np.int32(last)
        return self.with_carry(kernels.call(tiles.advance, tiles.backend.hints, *inputs))

    def measure(self, batches: int = 1) -> Measurement:
        """The loss, gradient and update of the chosen runs, as the means over their next `batches` batches."""
        inputs = self._constants, self.carry, self._choice.rows, np.int32(batches)
        return self._choice.call(self._choice.tiles.measure, *inputs)

    def observe(self) -> dict[str, PyTree]:
        """The results of the observers of the chosen runs."""
        if not self.training.observers:
            return {}
        return self._choice.call(self._choice.tiles.observe, self._constants, self.carry, self._choice.rows)

    def each(self, function: Callable[..., PyTree], *rows: PyTree, **numbers: float) -> PyTree:
        """`function` of one cell, applied to every row. Its keywords are the same for all."""
        return self._choice.kernels.call(_vectorised(function), ("quick",), rows, numbers)

    def fetch(self, tree: PyTree) -> PyTree:
        """The arrays in NumPy. This waits for the device."""
        return self._choice.kernels.fetch(tree)


@functools.cache
def _vectorised(function: Callable[..., PyTree]) -> Callable[[PyTree, dict[str, Any]], PyTree]:
    def vectorised(rows: PyTree, numbers: dict[str, Any]) -> PyTree:
        return jax.vmap(functools.partial(function, **numbers))(*rows)

    vectorised.__name__ = function.__name__  # for a profile
    return vectorised
