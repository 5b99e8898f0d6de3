"""Apply a function to some rows of a block, a tile at a time. A cell keeps its row for as long as the block lives."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from cgd_jax._core import PyTree


class Rows(NamedTuple):
    """The chosen rows of a block."""

    which: Any  # a mask, if the block is one tile. Otherwise their numbers, and then distinct numbers past its end
    total: Any
    first: Any

    @classmethod
    def of(cls, mask: np.ndarray, tile_size: int) -> "Rows":
        which, total = mask, np.count_nonzero(mask)
        if len(mask) > tile_size:
            which = np.arange(len(mask), 2 * len(mask), dtype=np.int32)
            which[:total] = np.flatnonzero(mask)
        return cls(which, np.int32(total), np.int32(mask.argmax()))


def over_tiles(function: Callable[[PyTree], PyTree], block: PyTree, rows: Rows, tile_size: int, into: PyTree) -> PyTree:
    """`into`, with `function` of the chosen rows of `block` in those rows. If it is None, the other rows are void."""
    if len(rows.which) == tile_size:
        results = function(block)
        return results if into is None else jax.tree.map(lambda *pair: _select(rows.which, *pair), results, into)
    traced_once = jax.jit(function, inline=True)
    if into is None:
        tile = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((tile_size, *leaf.shape[1:]), leaf.dtype), block)
        shapes = traced_once.eval_shape(tile)
        into = jax.tree.map(lambda leaf: jnp.zeros((len(rows.which), *leaf.shape[1:]), leaf.dtype), shapes)

    def run_tile(index: jax.Array, written: PyTree) -> PyTree:
        numbers = lax.dynamic_slice_in_dim(rows.which, index * tile_size, tile_size, allow_negative_indices=False)
        # Spare lanes read a chosen row, so that they meet no value of their own. They write nowhere.
        sources = jnp.where(numbers < len(rows.which), numbers, rows.first)
        results = traced_once(jax.tree.map(lambda leaf: _read(leaf, sources), block))
        return jax.tree.map(lambda leaf, new: _write(leaf, numbers, new), written, results)

    tiles = lax.div(rows.total + np.int32(tile_size - 1), np.int32(tile_size))
    return lax.fori_loop(np.int32(0), tiles, run_tile, into)


def _select(mask: jax.Array, new: jax.Array, old: jax.Array) -> jax.Array:
    return lax.select(lax.broadcast_in_dim(mask, new.shape, (0,)), new, old)


def _read(leaf: jax.Array, numbers: jax.Array) -> jax.Array:
    return leaf.at[numbers].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _write(leaf: jax.Array, numbers: jax.Array, new: jax.Array) -> jax.Array:
    return leaf.at[numbers].set(new, mode="drop", unique_indices=True, wrap_negative_indices=False)
