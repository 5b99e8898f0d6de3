"""A block of cells on one device: filled from the grid, then advanced round by round.

A round gathers the cells that are still running into tiles, so it costs only what they need. All shapes
are fixed, and one compiled round serves the whole sweep.
"""

import dataclasses
import functools
from collections import OrderedDict
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from cgd_jax.run import PyTree
from cgd_jax.sweeps.program import Cell, Round
from cgd_jax.sweeps.tiles import TileProgram


class Progress(NamedTuple):
    """The part of a block that a round rewrites."""

    state: PyTree  # the cells' carry and memory
    slots: jax.Array  # for each row of `state`, the cell's row in the block's constants and outputs
    queue: jax.Array  # the rows of `state` that are still running, and then rows of no meaning
    running: jax.Array


class Block(NamedTuple):
    constants: PyTree
    progress: Progress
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
            values[name] = _gather(axis, lax.rem(number, length))
            number = lax.div(number, length)
        outputs = {
            name: jnp.zeros((self.size, *output.shape), output.dtype)
            for name, output in self.tiles.output_shapes.items()
        }
        constants, *state = self.tiles.start(data, values, self.size)
        return Block(constants, Progress(tuple(state), jnp.where(rows < count, rows, self.size), rows, count), outputs)

    def round(self, constants: PyTree, before: Progress, spare: Progress, outputs: PyTree, clock: jax.Array) -> Any:
        """The progress and the outputs after the `Round` whose fields `clock` holds.

        They are written over `spare` and `outputs`. Writing over `before` would make XLA copy the whole
        block for every tile, since it cannot tell that the reads and the writes never meet.
        """
        ended, varies = Round(*clock), self.tiles.varies
        lanes = jnp.arange(self.tile_size, dtype=jnp.int32)

        if self.size == self.tile_size:  # nothing to gain by gathering, which takes time to compile
            state, finished, results = self.tiles.run(Cell(constants, *before.state), ended, self.size)
            was_running = before.slots < self.size
            outputs = jax.tree.map(functools.partial(jax.vmap(jnp.where), was_running), results, outputs)
            slots = jnp.where(finished, self.size, before.slots)
            return Progress(state, slots, before.queue, jnp.sum(slots < self.size, dtype=jnp.int32)), outputs

        def run_tile(index: jax.Array, written: tuple[Progress, PyTree]) -> tuple[Progress, PyTree]:
            (after, outputs), offset = written, index * self.tile_size
            rows = _gather(before.queue, jnp.minimum(offset + lanes, before.running - 1))
            slots = _gather(before.slots, rows)
            tile = Cell(_pick(varies.constants, constants, slots), *_pick(varies[1:], before.state, rows))
            state, finished, results = self.tiles.run(tile, ended, self.tile_size)

            def write(leaf: jax.Array, new: jax.Array) -> jax.Array:
                return lax.dynamic_update_slice_in_dim(leaf, new, offset, 0, allow_negative_indices=False)

            state = jax.tree.map(
                lambda flag, old, new: write(old, new) if flag else new, varies[1:], after.state, state
            )
            survives = ~finished & (offset + lanes < before.running)
            counts = after.running + jnp.cumsum(survives, dtype=jnp.int32)
            queue = _scatter(after.queue, jnp.where(survives, counts - 1, self.size), offset + lanes)
            outputs = jax.tree.map(lambda old, new: _scatter(old, slots, new), outputs, results)
            return Progress(state, write(after.slots, slots), queue, counts[-1]), outputs

        tiles = lax.div(before.running + (self.tile_size - 1), jnp.int32(self.tile_size))
        return lax.fori_loop(jnp.int32(0), tiles, run_tile, (spare._replace(running=jnp.int32(0)), outputs))


def _pick(varies: PyTree, tree: PyTree, rows: jax.Array) -> PyTree:
    return jax.tree.map(lambda flag, leaf: _gather(leaf, rows) if flag else leaf, varies, tree)


def _gather(array: jax.Array, rows: jax.Array) -> jax.Array:
    return array.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _scatter(array: jax.Array, rows: jax.Array, values: jax.Array) -> jax.Array:
    return array.at[rows].set(values, mode="drop", wrap_negative_indices=False)
