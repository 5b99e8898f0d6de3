"""A block of cells on one device: filled from the grid, then advanced round by round.

The cells that are still running stay packed at the front of the block, so a round costs only what they
need. All shapes are fixed, and one compiled round serves the whole sweep.
"""

import dataclasses
from collections import OrderedDict
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from cgd_jax.run import PyTree
from cgd_jax.sweeps.program import Cell, Round
from cgd_jax.sweeps.tiles import TileProgram


class Block(NamedTuple):
    cells: Cell
    slots: jax.Array  # the row of `outputs` of each cell, or the block's size if the cell is finished
    running: jax.Array  # how many cells are not
    outputs: dict[str, jax.Array]


@dataclasses.dataclass(frozen=True)
class BlockProgram:
    """`tiles` over a block of `size` cells, `tile_size` at a time."""

    tiles: TileProgram
    tile_size: int
    size: int

    def fill(self, data: PyTree, axes: OrderedDict[str, jax.Array], share: jax.Array) -> Block:
        """The block of `count` cells numbered `first`, `first + stride`, …, where `share` holds those three."""
        first, stride, count = share
        rows = jnp.arange(self.size, dtype=jnp.int32)
        # Spare lanes repeat the last cell, so that they meet no value that the user did not ask for.
        number, values = first + stride * jnp.minimum(rows, count - 1), {}
        for name, axis in reversed(axes.items()):
            length = jnp.int32(len(axis))
            values[name] = axis.at[lax.rem(number, length)].get(mode="promise_in_bounds", wrap_negative_indices=False)
            number = lax.div(number, length)
        outputs = {
            name: jnp.zeros((self.size, *output.shape), output.dtype)
            for name, output in self.tiles.output_shapes.items()
        }
        return Block(
            self.tiles.start(data, values, self.size), jnp.where(rows < count, rows, self.size), count, outputs
        )

    def round(self, block: Block, clock: jax.Array) -> Block:
        """Take the running cells through the `Round` whose fields `clock` holds."""
        ended = Round(*clock)
        if self.size == self.tile_size:
            return self._round_in_place(block, ended)
        count = lax.div(block.running + (self.tile_size - 1), jnp.int32(self.tile_size))
        return lax.fori_loop(
            jnp.int32(0),
            count,
            lambda index, packed: self._round_of_tile(block, packed, index * self.tile_size, ended),
            block._replace(running=jnp.int32(0)),
        )

    def _run(self, tile: Cell, ended: Round) -> tuple[Cell, jax.Array, dict[str, jax.Array]]:
        tile = self.tiles.advance(tile, ended.step - ended.span, ended.step, self.tile_size)
        return self.tiles.review(tile, ended, self.tile_size)

    def _round_in_place(self, block: Block, ended: Round) -> Block:
        """With a single tile there is nothing to gain by packing, which takes time to compile."""
        cells, finished, outputs = self._run(block.cells, ended)
        was_running = block.slots < self.size
        outputs = jax.tree.map(lambda new, old: jax.vmap(jnp.where)(was_running, new, old), outputs, block.outputs)
        slots = jnp.where(finished, self.size, block.slots)
        return Block(cells, slots, jnp.sum(slots < self.size, dtype=jnp.int32), outputs)

    def _round_of_tile(self, before: Block, packed: Block, offset: jax.Array, ended: Round) -> Block:
        """Run the tile at `offset`, and put its survivors behind those of the earlier tiles."""
        lanes = jnp.arange(self.tile_size, dtype=jnp.int32)

        def read(leaf: jax.Array) -> jax.Array:
            return lax.dynamic_slice_in_dim(leaf, offset, self.tile_size, allow_negative_indices=False)

        varies = self.tiles.varies
        tile = jax.tree.map(lambda flag, now, old: read(now) if flag else old, varies, packed.cells, before.cells)
        slots = jnp.where(offset + lanes < before.running, read(packed.slots), self.size)
        tile, finished, outputs = self._run(tile, ended)
        outputs = jax.tree.map(lambda old, new: _scatter(old, slots, new), packed.outputs, outputs)

        survives = ~finished & (slots < self.size)
        ranks = jnp.cumsum(survives, dtype=jnp.int32)
        order = _scatter(lanes, jnp.where(survives, ranks - 1, self.tile_size), lanes)

        def write(leaf: jax.Array, new: jax.Array) -> jax.Array:
            # The spare lanes land on rows that this round has already read.
            moved = new.at[order].get(mode="promise_in_bounds", wrap_negative_indices=False)
            return lax.dynamic_update_slice_in_dim(leaf, moved, packed.running, 0, allow_negative_indices=False)

        cells = jax.tree.map(lambda flag, leaf, new: write(leaf, new) if flag else new, varies, packed.cells, tile)
        return Block(cells, write(packed.slots, slots), packed.running + ranks[-1], outputs)


def _scatter(array: jax.Array, rows: jax.Array, values: jax.Array) -> jax.Array:
    return array.at[rows].set(values, mode="drop", wrap_negative_indices=False)
