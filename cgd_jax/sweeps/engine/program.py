"""A training run as functions of plain arrays, and which of those arrays the cells of a tile can share."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from cgd_jax._core import PyTree, jax_internals
from cgd_jax._core.jax_internals import is_key
from cgd_jax._core.linear_step import is_float
from cgd_jax._core.precision import full_precision, working_dtype
from cgd_jax._core.tracing import trace
from cgd_jax.sweeps.engine.layout import Footprint
from cgd_jax.sweeps.engine.scalars import Graph, expand
from cgd_jax.sweeps.resources import tree_bytes
from cgd_jax.sweeps.training import Training


class Packed(NamedTuple):
    """The carry of a run between launches. Two flat arrays are quicker to move and to review than many small ones."""

    position: Any  # the parameters, in float32 at least
    moments: Any  # the floating-point state of the optimiser, likewise, or None
    others: list[Any]  # the other leaves of the carry, with None in place of those above
    taken: Any  # the steps so far


class Varies(NamedTuple):
    """Marks the leaves that can differ between the cells of a block. Data, counters and shared batches cannot."""

    constants: list[bool]
    carry: list[bool]


class Program:
    """`training` for one cell. Its constants and carry are lists of leaves here, with random keys as their bits."""

    def __init__(self, training: Training, data: PyTree, values: dict[str, Any]) -> None:
        self.training, self._data, self._names = training, data, sorted(values)

        def start(data: PyTree, values: PyTree) -> PyTree:
            cell = jax.tree.map(jnp.asarray, training.start(data, values))
            self._typed = jax.tree.map(jax.typeof, cell)
            return tuple(map(_raw, cell))

        with full_precision(unless_chosen=True):
            self.start, self.start_closure = trace(start, data, values)
            self.constants, self.carry = self.start.out_shapes
            step = self.on_leaves(lambda *cell: _raw(training.step(*cell)))
            self.step, self.step_closure = trace(step, self.constants, self.carry, jax.ShapeDtypeStruct((), jnp.int32))
        # The step computes the loss on the way to its gradient. That would count as work, though XLA drops it.
        live, _ = jax_internals.without_dead_code(self.step.jaxpr, [True] * len(self.carry), kept=True)
        self.step = dataclasses.replace(self.step, jaxpr=live)
        # A constant that is one of the inputs, as the data is, need not be computed or copied.
        self.sources = jax_internals.forwarded_arguments(self.start.jaxpr)[: len(self.constants)]
        numbers = self.typed_carry(range(len(self.carry)))
        self._position = jax.tree.leaves(numbers.state.params)
        state = jax.tree.leaves(numbers.state.opt_state)
        self._moments = [number for number in state if self.carry[number].size and is_float(self.carry[number])]
        self.varies = functools.cache(self._find_varying)
        self.footprint = functools.cache(self._measure_footprint)

    @functools.cached_property
    def scalar_graph(self) -> Graph | None:
        return expand(self.step)

    def on_leaves(self, function: Callable[..., PyTree]) -> Callable[..., PyTree]:
        """A method of `Training`, for constants and a carry that are lists of leaves."""
        types, structure = jax.tree.flatten(self._typed)
        wrap: Callable[..., jax.Array] = jax.random.wrap_key_data

        def typed(constants: Sequence[Any], carry: Sequence[Any], *args: Any) -> PyTree:
            pairs = zip([*constants, *carry], types, strict=True)
            leaves = [wrap(leaf, dtype=like.dtype) if is_key(like) else leaf for leaf, like in pairs]
            return function(*structure.unflatten(leaves), *args)

        return typed

    def typed_carry(self, leaves: Any) -> PyTree:
        return jax.tree.structure(self._typed[1]).unflatten(leaves)

    def pack(self, carry: Sequence[Any], taken: jax.Array) -> Packed:
        """The carry of a tile, in which every leaf has a row for each cell."""
        position, moments = (flat_rows([carry[n] for n in numbers]) for numbers in (self._position, self._moments))
        flattened = {*self._position, *self._moments}
        return Packed(position, moments, [None if n in flattened else leaf for n, leaf in enumerate(carry)], taken)

    def unpack(self, packed: Packed) -> list[jax.Array]:
        carry = list(packed.others)
        for flat, numbers in (packed.position, self._position), (packed.moments, self._moments):
            offset = 0
            for number in numbers:
                like = self.carry[number]
                columns = jax.lax.slice_in_dim(flat, offset, offset + like.size, axis=1)
                carry[number] = columns.reshape(len(flat), *like.shape).astype(like.dtype)
                offset += like.size
        return carry

    def step_inputs(self, varies: Varies) -> list[bool]:
        """Marks the inputs of `step` that differ between cells."""
        return [*[False] * len(self.step_closure), *varies.constants, *varies.carry, False]

    def _find_varying(self, shared_values: Collection[str]) -> Varies:
        fixed = [False] * len(jax.tree.leaves((self.start_closure, self._data)))
        constants, carry = self.start.depends_on(fixed + [name not in shared_values for name in self._names])
        # A review may perturb a cell's numbers. Only its counters can be shared, while the cells keep in step.
        can_share = [self.training.shares_counters and leaf.dtype.kind in "iub" for leaf in self.carry]
        carry = [flag or not sharing for flag, sharing in zip(carry, can_share, strict=True)]
        while True:
            stepped = self.step.depends_on(self.step_inputs(Varies(constants, carry)))
            wider = [before or after for before, after in zip(carry, stepped, strict=True)]
            if wider == carry:
                return Varies(constants, carry)
            carry = wider

    def _measure_footprint(self, shared_values: Collection[str]) -> Footprint:
        varies = self.varies(shared_values)
        work = jax_internals.bytes_reached_from(self.step.jaxpr, self.step_inputs(varies))
        _, own_constants = partition(varies.constants, self.constants)
        return Footprint(max(1, work), max(1, tree_bytes((own_constants, self.carry))))


def flat_rows(tree: PyTree) -> Any:
    """One row of all the entries of each cell, in float32 at least. None if there are no leaves."""
    leaves = jax.tree.leaves(tree)
    rows = [leaf.reshape(len(leaf), math.prod(leaf.shape[1:])).astype(working_dtype(leaves)) for leaf in leaves]
    return jax.lax.concatenate(rows, 1) if rows else None


def partition(flags: Sequence[bool], leaves: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """The unmarked leaves and the marked ones, each with None in place of the others."""
    pairs = list(zip(flags, leaves, strict=True))
    return [None if flag else leaf for flag, leaf in pairs], [leaf if flag else None for flag, leaf in pairs]


def merge(first: Sequence[Any], second: Sequence[Any]) -> list[Any]:
    """The inverse of `partition`."""
    return [other if leaf is None else leaf for leaf, other in zip(first, second, strict=True)]


def _raw(tree: PyTree) -> list[jax.Array]:
    return [jax.random.key_data(leaf) if is_key(leaf) else leaf for leaf in jax.tree.leaves(tree)]
