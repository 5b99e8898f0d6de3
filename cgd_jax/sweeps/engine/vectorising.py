"""`jax.vmap`, with the cells on the same axis of every array, and matrix products that need no transposes.

vmap leaves the cells wherever a product puts them, and a gradient transposes its products. XLA then fuses those
transposes into the arithmetic around them, which keeps a CPU from vectorising it.

The cells come first, unless most of the work is in short rows or small matrices. A CPU cannot vectorise along such
rows, and multiplies each cell's matrices by a call of its own. With the cells last, every operation is on whole
vectors, and a small product is a short sum of element-wise terms.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from cgd_jax._core import jax_internals
from cgd_jax._core.jax_internals import Elementwise, Operation, Product, Rearrangement, Reduction, Window, stored
from cgd_jax._core.tracing import Traced

FIRST, LAST = 0, -1

_VECTOR = 16  # entries
_MOST_TERMS = 32  # in a sum that is written out. Each takes time to compile
_MOST_MULTIPLICATIONS = 2**13  # in a product that is written out. A larger one repays its own call


class Tile(NamedTuple):
    """An array that differs between the `size` cells has one more axis than in one cell, which is `axis`."""

    size: int
    axis: int
    lays_out_products: bool

    def with_cells(self, per_axis: Sequence[Any], for_cells: Any) -> tuple[Any, ...]:
        return (for_cells, *per_axis) if self.axis == FIRST else (*per_axis, for_cells)

    def in_every_cell(self, array: Any, shape: tuple[int, ...], wanted: tuple[int, ...] | None = None) -> jax.Array:
        """`array`, of that `shape` in one cell, with an axis for the cells. A scalar can become any `wanted` shape."""
        wanted = shape if wanted is None else wanted
        has_cells, axes = jnp.ndim(array) > len(shape), range(len(shape))
        if self.axis == FIRST:
            return lax.broadcast_in_dim(array, (self.size, *wanted), [0] * has_cells + [axis + 1 for axis in axes])
        return lax.broadcast_in_dim(array, (*wanted, self.size), [*axes] + [len(wanted)] * has_cells)


def varying_operations(function: Traced, varies: Sequence[bool]) -> list[tuple[Operation, bool]]:
    """The operations that differ between cells, each with whether all its operands do."""
    found = []

    def follow(operation: Operation, operands_vary: list[bool]) -> list[bool]:
        if any(operands_vary):
            found.append((operation, all(operands_vary)))
        return [any(operands_vary)] * len(operation.results)

    jax_internals.interpret_operations(function.jaxpr, varies, follow, lambda value, like: False)
    return found


def cell_axis(operations: Sequence[tuple[Operation, bool]], size: int) -> int:
    """The axis that suits a CPU for a tile of `size` cells."""
    products = [operation for operation, all_vary in operations if all_vary and isinstance(operation.kind, Product)]
    if size < _VECTOR or not all(map(_is_small, products)):
        return FIRST
    arrays = [like for operation, _ in operations for like in operation.results if like.ndim]
    in_long_rows = sum(like.size for like in arrays if like.shape[-1] >= _VECTOR)
    in_short_rows = sum(like.size for like in arrays) - in_long_rows
    return LAST if in_short_rows + sum(map(_multiplications, products)) > in_long_rows else FIRST


def evaluate_on_tile(function: Traced, inputs: Sequence[Any], tile: Tile) -> list[Any]:
    """The outputs of `function` in every cell of the tile."""
    products: dict[int, tuple[jax.Array, Operation, list[Any]]] = {}

    def apply(operation: Operation, args: list[Any]) -> list[Any]:
        kind = operation.kind
        if isinstance(kind, Rearrangement) and kind.swaps_two_axes and id(args[0]) in products:
            _, product, factors = products[id(args[0])]
            return _apply(_transposed(product), factors[::-1], tile)  # XLA drops the first product if it is unused.
        results = _apply(operation, args, tile)
        if tile.lays_out_products and isinstance(kind, Product) and _is_of_two_matrices(operation):
            products[id(results[0])] = results[0], operation, args
        return results

    return jax_internals.interpret_operations(function.jaxpr, inputs, apply)


def _apply(operation: Operation, args: list[Any], tile: Tile) -> list[Any]:
    kind, shapes = operation.kind, [like.shape for like in operation.operands]
    axes = [tile.axis if jnp.ndim(arg) > len(shape) else None for arg, shape in zip(args, shapes, strict=True)]
    if all(axis is None for axis in axes):
        return [kind(*args)] if isinstance(kind, Product) else operation.apply(*args)
    if isinstance(kind, Elementwise):
        wanted = operation.results[0].shape
        return [kind(*(tile.in_every_cell(arg, shape, wanted) for arg, shape in zip(args, shapes, strict=True)))]
    if isinstance(kind, Product):
        return [_multiply(operation, args[0], args[1], tile)]
    if isinstance(kind, Window) and shapes[0] and all(axis is None for axis in axes[1 + kind.writes :]):
        return [_at_window(operation, args, tile)]
    if (
        isinstance(kind, Reduction)
        and tile.axis == LAST
        and _is_full_precision(operation)
        and 0 < _terms(operation) <= _VECTOR
    ):
        return [stored(functools.reduce(kind.combine, _unstacked(args[0], kind.axes)))]
    return jax.vmap(operation.apply, axes, tile.axis)(*args)


def _at_window(operation: Operation, args: list[Any], tile: Tile) -> jax.Array:
    """Read or write the same slice in every cell. vmap would scatter, and copy a history's buffer at every step."""
    count = len(args) - operation.operands[0].ndim
    arrays = [tile.in_every_cell(arg, like.shape) for arg, like in zip(args[:count], operation.operands, strict=False)]
    starts = tile.with_cells(args[count:], jnp.zeros_like(args[-1], shape=()))
    if count == 2:
        return lax.dynamic_update_slice(arrays[0], arrays[1], starts, allow_negative_indices=False)
    sizes = tile.with_cells(operation.results[0].shape, tile.size)
    return lax.dynamic_slice(arrays[0], starts, sizes, allow_negative_indices=False)


def _multiply(operation: Operation, left: jax.Array, right: jax.Array, tile: Tile) -> jax.Array:
    product: Any = operation.kind
    left_like, right_like = operation.operands
    left_varies, right_varies = left.ndim > left_like.ndim, right.ndim > right_like.ndim
    # A shared matrix times every cell's vector is one large product, which is faster than any sum written out.
    is_many_products = (left_varies and right_varies) or _is_of_two_matrices(operation)
    if tile.axis == LAST and is_many_products and _is_small(operation) and _is_full_precision(operation):
        # XLA would compute a factor again inside every term, and a sum wherever it is read.
        left = stored(tile.in_every_cell(left, left_like.shape).astype(product.dtype))
        right = stored(tile.in_every_cell(right, right_like.shape).astype(product.dtype))
        return stored(_written_out(left, right, product))
    if tile.axis == LAST and not right_varies and _is_of_two_matrices(operation):
        return jnp.swapaxes(_multiply(_transposed(operation), right, left, tile), 0, 1)
    if tile.lays_out_products and left_like.ndim == 2 and product.summed[0] == (0,) and not product.batch[0]:
        # XLA's fast product sums along the rows of its left factor. The barrier keeps it from undoing the transpose.
        first = int(left_varies and tile.axis == FIRST)
        left = lax.optimization_barrier(jnp.swapaxes(left, first, first + 1))
        product = product._replace(summed=((1,), product.summed[1]))
    if tile.size == 1:  # XLA would take a slower way for a batch of one.
        left = jnp.squeeze(left, tile.axis) if left_varies else left
        right = jnp.squeeze(right, tile.axis) if right_varies else right
        return jnp.expand_dims(product(left, right), tile.axis)
    axes = tile.axis if left_varies else None, tile.axis if right_varies else None
    return jax.vmap(product, axes, tile.axis)(left, right)


def _written_out(left: jax.Array, right: jax.Array, product: Product) -> jax.Array:
    (left_summed, right_summed), (left_batch, right_batch) = product.summed, product.batch
    shared = len(left_summed) + len(left_batch)
    left = jnp.moveaxis(left, [*left_summed, *left_batch], range(shared))
    right = jnp.moveaxis(right, [*right_summed, *right_batch], range(shared))
    rows = jnp.expand_dims(left, tuple(range(left.ndim - 1, left.ndim - 1 + right.ndim - 1 - shared)))
    columns = jnp.expand_dims(right, tuple(range(shared, left.ndim - 1)))
    terms = (_unstacked(array, range(len(left_summed))) for array in (rows, columns))
    return functools.reduce(lax.add, map(lax.mul, *terms))


def _unstacked(array: jax.Array, axes: Sequence[int]) -> list[jax.Array]:
    terms = [array]
    for axis in sorted(axes, reverse=True):
        terms = [lax.index_in_dim(term, index, axis, False) for term in terms for index in range(array.shape[axis])]
    return terms


def _transposed(operation: Operation) -> Operation:
    """The product of two matrices that gives the transpose of this one, from its operands in the other order."""
    product: Any = operation.kind
    result = jax.ShapeDtypeStruct(operation.results[0].shape[::-1], product.dtype)
    return operation._replace(kind=product.swapped(), operands=operation.operands[::-1], results=[result])


def _is_of_two_matrices(operation: Operation) -> bool:
    """Does each operand give the product one of its two axes?"""
    product: Any = operation.kind
    return not product.batch[0] and all(like.ndim == len(product.summed[0]) + 1 for like in operation.operands)


def _terms(operation: Operation) -> int:
    """The length of each sum in a product or a reduction."""
    kind: Any = operation.kind
    axes = kind.summed[0] if isinstance(kind, Product) else kind.axes
    return math.prod(operation.operands[0].shape[axis] for axis in axes)


def _multiplications(product: Operation) -> int:
    return _terms(product) * product.results[0].size


def _is_small(product: Operation) -> bool:
    return 0 < _terms(product) <= _MOST_TERMS and _multiplications(product) <= _MOST_MULTIPLICATIONS


def _is_full_precision(operation: Operation) -> bool:
    """In half precision, a sum that is written out would round after every term."""
    return operation.results[0].dtype in ("f4", "f8")
