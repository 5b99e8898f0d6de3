"""A function of one tile of cells, compiled for one device and applied to any number of cells."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from cgd_jax.run import PyTree

# From what the cells share and what each has of its own, to results of the same two kinds.
TileFunction = Callable[[PyTree, PyTree], tuple[PyTree, PyTree]]

# XLA compiles without holding the interpreter, so one kernel compiles while the next is traced.
_COMPILER = ThreadPoolExecutor(thread_name_prefix="cgd_jax_compiler")


class Kernel:
    """`function` at fixed shapes: `size` cells to a launch, `tile_size` at a time. `own` describes one cell."""

    def __init__(
        self,
        function: TileFunction,
        shared: PyTree,
        own: PyTree,
        *,
        tile_size: int,
        size: int,
        device: Any,
        options: dict[str, Any],
    ) -> None:
        self.tile_size, self.size = tile_size, size
        here = device_sharding(device)
        launch = jax.jit(_over_tiles(function, tile_size, size), in_shardings=here, out_shardings=here)
        own = jax.tree.map(lambda cell: jax.ShapeDtypeStruct((size, *cell.shape), cell.dtype), own)
        self._compiled = _COMPILER.submit(launch.lower(shared, own, np.int32(0)).compile, options)

    def __call__(self, shared: PyTree, own: PyTree, count: int, on_host: bool) -> tuple[PyTree, PyTree]:
        if not on_host:
            return self.launch(shared, own, count)
        parts = []
        for first in range(0, count, self.size):
            real = min(self.size, count - first)
            rows = jax.tree.map(lambda leaf: self._padded(leaf[first : first + real]), own)  # noqa: B023
            shared_results, results = self.launch(shared, rows, real)
            parts.append(jax.tree.map(lambda leaf: np.asarray(leaf)[:real], results))  # noqa: B023
        joined = parts[0] if len(parts) == 1 else jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)
        return shared_results, joined  # pyrefly: ignore

    def launch(self, shared: PyTree, own: PyTree, count: int) -> tuple[PyTree, PyTree]:
        return self._compiled.result()(shared, own, np.int32(count))

    def _padded(self, rows: np.ndarray) -> np.ndarray:
        if len(rows) == self.size:
            return np.ascontiguousarray(rows)
        padded = np.empty((self.size, *rows.shape[1:]), rows.dtype)
        padded[: len(rows)] = rows
        # Spare lanes repeat the last cell, so that they meet no value that the user did not ask for.
        padded[len(rows) : len(rows) + -len(rows) % self.tile_size] = rows[-1]
        return padded


def device_sharding(device: Any) -> jax.sharding.Sharding:
    # JAX's constructor for this has a different name in each supported version.
    return jax.device_put(np.int32(0), device).sharding


def _over_tiles(function: TileFunction, tile_size: int, size: int) -> Callable[..., tuple[PyTree, PyTree]]:
    def launch(shared: PyTree, own: PyTree, count: jax.Array) -> tuple[PyTree, PyTree]:
        if size == tile_size:
            return function(shared, own)

        def tile(offset: Any) -> PyTree:
            read = lambda leaf: lax.dynamic_slice_in_dim(leaf, offset, tile_size, allow_negative_indices=False)  # noqa: E731
            return jax.tree.map(read, own)

        def run_tile(index: jax.Array, written: tuple[PyTree, PyTree]) -> tuple[PyTree, PyTree]:
            def write(leaf: jax.Array, new: jax.Array) -> jax.Array:
                return lax.dynamic_update_slice_in_dim(leaf, new, index * tile_size, 0, allow_negative_indices=False)

            shared_results, results = traced_once(shared, tile(index * tile_size))
            return shared_results, jax.tree.map(write, written[1], results)

        traced_once = jax.jit(function, inline=True)
        shared_shapes, shapes = traced_once.eval_shape(shared, tile(jnp.int32(0)))
        empty = (
            jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shared_shapes),
            jax.tree.map(lambda leaf: jnp.zeros((size, *leaf.shape[1:]), leaf.dtype), shapes),
        )
        tiles = lax.div(count + np.int32(tile_size - 1), np.int32(tile_size))
        return lax.fori_loop(np.int32(0), tiles, run_tile, empty)

    return launch
