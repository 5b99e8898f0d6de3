"""Some cells of a grid on one device: their arrays, and the compiled functions that act on them."""

import dataclasses
from typing import Any

import jax
import numpy as np

from cgd_jax.run import PyTree
from cgd_jax.sweeps.engine import arrays
from cgd_jax.sweeps.engine.arrays import Array, Rows
from cgd_jax.sweeps.engine.program import CellFunction
from cgd_jax.sweeps.engine.tiles import Target, TileProgram, merge, partition


@dataclasses.dataclass(frozen=True)
class Cells:
    """`count` cells. The fields from `constants` on have a row for each."""

    tiles: TileProgram
    target: Target
    shared: list[Any]  # the constants that are the same in every cell
    count: int
    constants: list[Any]
    carry: PyTree
    steps: Array  # taken so far
    memory: PyTree = None

    @classmethod
    def start(
        cls, tiles: TileProgram, target: Target, data: PyTree, values: dict[str, np.ndarray], count: int, on_host: bool
    ) -> "Cells":
        """The cells at these `values` of the axes."""
        steps = np.zeros(count, np.int32)
        if not on_host:
            padded = jax.tree.map(lambda rows: np.resize(rows, target.size), (values, steps))
            values, steps = jax.device_put(padded, target.device)
        shared, (own, carry) = tiles.start_kernel(target)(data, values, count, on_host)
        inputs = jax.tree.leaves((data, values))
        given = partition(tiles.varies[0], [None if source is None else inputs[source] for source in tiles.sources])
        shared, own = map(merge, (shared, own), given)
        cells = cls(tiles, target, shared, count, own, tiles.carry_structure.unflatten(carry), steps)
        return cells.replace(memory=tiles.program.remember(cells))

    @property
    def on_host(self) -> bool:
        return isinstance(self.steps, np.ndarray)

    @property
    def state(self) -> PyTree:
        """All that changes as the cells run."""
        return self.carry, self.steps, self.memory

    def with_state(self, state: PyTree) -> "Cells":
        carry, steps, memory = state
        return self.replace(carry=carry, steps=steps, memory=memory)

    def replace(self, **changes: Any) -> "Cells":
        return dataclasses.replace(self, **changes)

    def select(self, mask: Array) -> Rows:
        return arrays.select(mask, self.count)

    def take(self, rows: Rows) -> "Cells":
        if rows.count == self.count:
            return self
        constants, state = arrays.take((self.constants, self.state), rows.index)
        return self.replace(count=rows.count, constants=constants).with_state(state)

    def advance(self, first: int, last: int) -> "Cells":
        """The cells after the steps from `first` up to `last`."""
        counters, own = partition(self.tiles.varies[1], jax.tree.leaves(self.carry))
        shared = self.shared, _first_rows(counters), np.int32(first), np.int32(last)
        counters, own = self.tiles.step_kernel(self.target)(shared, (self.constants, own), self.count, self.on_host)
        counters, steps = _after(jax.device_get(counters) if self.on_host else counters, self.steps, last - first)
        return self.replace(carry=self.tiles.carry_structure.unflatten(merge(counters, own)), steps=steps)

    def map(self, function: CellFunction) -> PyTree:
        """`function(constants, carry, steps)` of each cell. It must be a method of the program."""
        own = self.constants, jax.tree.leaves(self.carry), self.steps
        return self.tiles.map_kernel(function, self.target)(self.shared, own, self.count, self.on_host)[1]


@arrays.blockwise
def _first_rows(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[0], tree)


@arrays.blockwise
def _after(counters: PyTree, steps: Array, taken: int) -> tuple[PyTree, Array]:
    xp = arrays.namespace(steps)
    return jax.tree.map(lambda leaf: xp.broadcast_to(leaf, (len(steps), *leaf.shape)), counters), steps + taken
