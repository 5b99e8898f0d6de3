"""The four things that a program does to the rows of a block: start, advance, measure and observe."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from cgd_jax._core import PyTree
from cgd_jax.sweeps.engine.backends import Backend, ScalarBackend, VmapBackend
from cgd_jax.sweeps.engine.program import Packed, Program, Varies, flat_rows, merge, partition
from cgd_jax.sweeps.engine.rows import Rows, over_tiles
from cgd_jax.sweeps.engine.sizes import Sizes


class SharedAndOwn(NamedTuple):
    """Arrays that all the cells of a block share, and arrays with a row for each."""

    shared: Any
    own: Any


class Measurement(NamedTuple):
    """The loss of each run, its flat gradient, and the flat update that its optimiser would make."""

    loss: Any
    gradient: Any
    update: Any
    slope: Any  # the largest entry of the gradient
    grad_norm: Any  # It is summed in the tile, since its rounding would otherwise depend on the size of the block.


def largest_entry(flat: jax.Array) -> jax.Array:
    """The largest magnitude, with NaN as infinite. XLA's vectorised maximum need not pass a NaN on."""
    return jnp.max(jnp.where(flat == flat, jnp.abs(flat), jnp.inf), initial=0)


def _norms(rows: jax.Array, largest: jax.Array) -> jax.Array:
    scale = jnp.where((largest > 0) & (largest < jnp.inf), largest, 1)  # so that no square underflows or overflows
    squares = jnp.square(rows / scale[:, None])
    # XLA orders a sum by the shape of the tile. A small run's result should be the same in a tile of any size.
    total = functools.reduce(jnp.add, jnp.unstack(squares, axis=1)) if rows.shape[1] <= 16 else squares.sum(1)
    return scale * jnp.sqrt(total)


@dataclasses.dataclass(frozen=True)
class Tiles:
    """A program, vectorised over `size` cells that have the same `shared_values`."""

    program: Program
    shared_values: frozenset[str]
    size: int
    backend_name: str
    sizes: Sizes
    platform: str

    @functools.cached_property
    def backend(self) -> Backend:
        kind = ScalarBackend if self.backend_name == "scalar" else VmapBackend
        return kind(self.program, self._varies, self.size, self.sizes, self.platform)

    def start(self, data: PyTree, values: SharedAndOwn, taken: jax.Array, rows: Rows) -> tuple[SharedAndOwn, Packed]:
        """The constants and the first carry. A shared constant that is one of the inputs is left as None."""
        program, varies = self.program, self._varies.constants

        def one(own_values: dict[str, jax.Array]) -> tuple[SharedAndOwn, list[jax.Array]]:
            constants, carry = program.start(program.start_closure, data, values.shared | own_values)
            return SharedAndOwn(*partition(varies, constants)), carry

        def tile(inputs: tuple[PyTree, jax.Array]) -> tuple[list[Any], Packed]:
            own_values, taken = inputs
            constants, carry = jax.vmap(one, axis_size=self.size)(own_values)
            return constants.own, program.pack(carry, taken)

        own, carry = over_tiles(tile, (values.own, taken), rows, self.size, None)
        any_cell, _ = one(jax.tree.map(lambda column: column[0], values.own))
        _, computed = partition([source is None for source in program.sources], any_cell.shared)
        return SharedAndOwn(computed, own), carry

    def with_inputs(self, constants: SharedAndOwn, data: PyTree, values: SharedAndOwn) -> SharedAndOwn:
        """The constants of `start`, with the inputs filled in."""
        inputs = jax.tree.leaves((data, values.shared | values.own))
        given = [None if source is None else inputs[source] for source in self.program.sources]
        shared, _ = partition(self._varies.constants, given)
        return constants._replace(shared=merge(constants.shared, shared))

    def advance(self, constants: SharedAndOwn, carry: Packed, rows: Rows, first: jax.Array, last: jax.Array) -> Packed:
        """The carry after the steps from `first` up to `last`."""
        program, varies = self.program, self._varies.carry
        counters, _ = partition(varies, carry.others)
        counters = jax.tree.map(lambda leaf: jax.lax.dynamic_index_in_dim(leaf, rows.first, keepdims=False), counters)

        def tile(inputs: tuple[list[Any], Packed]) -> Packed:
            own, packed = inputs
            before = merge(counters, program.unpack(packed))
            after = self.backend.advance(merge(constants.shared, own), before, first, last)
            pairs = zip(varies, after, strict=True)
            whole = [leaf if flag else jax.lax.broadcast(leaf, (self.size,)) for flag, leaf in pairs]
            return program.pack(whole, packed.taken + (last - first))

        return over_tiles(tile, (constants.own, carry), rows, self.size, carry)

    def measure(self, constants: SharedAndOwn, carry: Packed, rows: Rows, batches: jax.Array) -> Measurement:
        """The means over the next `batches` batches, if there are any."""

        def flattened(loss: jax.Array, gradient: PyTree, update: PyTree) -> Measurement:
            gradient, update = (flat_rows(tree).astype(carry.position.dtype) for tree in (gradient, update))
            slope = jax.vmap(largest_entry)(gradient)
            return Measurement(loss, gradient, update, slope, _norms(gradient, slope))

        measure = functools.partial(self.program.training.measure, batches=batches)
        return self._map(measure, constants, carry, rows, lambda results: flattened(*results))

    def observe(self, constants: SharedAndOwn, carry: Packed, rows: Rows) -> dict[str, PyTree]:
        """What the observers would report if the runs stopped here."""
        return self._map(self.program.training.observed, constants, carry, rows, lambda results: results)

    @property
    def _varies(self) -> Varies:
        return self.program.varies(self.shared_values)

    def _map(
        self,
        method: Callable[..., PyTree],
        constants: SharedAndOwn,
        carry: Packed,
        rows: Rows,
        finish: Callable[..., PyTree],
    ) -> PyTree:
        def one(own: list[Any], leaves: list[jax.Array], taken: jax.Array) -> PyTree:
            return self.program.on_leaves(method)(merge(constants.shared, own), leaves, taken)

        def tile(inputs: tuple[list[Any], Packed]) -> PyTree:
            own, packed = inputs
            return finish(jax.vmap(one)(own, self.program.unpack(packed), packed.taken))

        return over_tiles(tile, (constants.own, carry), rows, self.size, None)
