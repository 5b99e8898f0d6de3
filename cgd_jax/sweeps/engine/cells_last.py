"""`jax.vmap` with the cells as the last axis of every array, for steps that multiply small matrices.

vmap keeps the cells first, so a CPU multiplies each cell's matrices by a call of its own, and cannot vectorise
along their short rows. With the cells last, a product is a short sum of element-wise terms over whole vectors.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from cgd_jax._core.jax_internals import as_function, called_jaxpr, interpret
from cgd_jax._core.tracing import Traced
from cgd_jax.sweeps.engine.scalars import ELEMENTWISE

_MOST_PRODUCTS = 6  # two and their gradients. In a longer chain, XLA redoes more than is gained
_MOST_TERMS = 16  # of a sum that is written out
_MOST_MULTIPLICATIONS = 2**10  # in a product. A larger one repays its own call


def gains(function: Traced, varies: Sequence[bool]) -> bool:
    """Does `function` multiply matrices that differ between cells, and only small ones?

    A product with a vector rules it out: the XLA of JAX 0.10 redoes that sum wherever it is read.
    """
    reached = function.reached_from(varies)
    products = [
        equation
        for equation in function.jaxpr.eqns
        if equation.primitive is lax.dot_general_p
        and all(isinstance(var, core.Var) and var in reached for var in equation.invars)
    ]
    return 0 < len(products) <= _MOST_PRODUCTS and all(map(_is_of_small_matrices, products))


def _is_of_small_matrices(product: Any) -> bool:
    terms, entries = _terms(product), product.outvars[0].aval.size
    sizes = [var.aval.size for var in product.invars]
    return 1 < terms < min(sizes) and terms <= _MOST_TERMS and terms * entries <= _MOST_MULTIPLICATIONS


def evaluate(jaxpr: Any, inputs: Sequence[Any], size: int) -> list[Any]:
    """The outputs of `jaxpr`. An array that differs between the `size` cells has one axis more than its variable."""
    return interpret(jaxpr, inputs, functools.partial(_apply, jaxpr, size=size))


def in_every_cell(array: jax.Array, shape: tuple[int, ...], size: int) -> jax.Array:
    """`array`, of that `shape` in each cell, with an axis for the cells if it has none."""
    return array if array.ndim > len(shape) else jnp.broadcast_to(array[..., None], (*shape, size))


def _apply(jaxpr: Any, equation: Any, args: list[Any], size: int) -> list[Any]:
    name, operation = equation.primitive.name, as_function(jaxpr, equation)
    varies = [jnp.ndim(arg) > var.aval.ndim for arg, var in zip(args, equation.invars, strict=True)]
    if not any(varies):
        return operation(*args)
    if (inner := called_jaxpr(equation)) is not None:
        return evaluate(inner.jaxpr, [*inner.consts, *args], size)
    aval: Any = equation.outvars[0].aval if equation.outvars else None
    if name in ELEMENTWISE or name == "add_any":
        whole = [in_every_cell(arg, var.aval.shape, size) for arg, var in zip(args, equation.invars, strict=True)]
        return operation(*(jnp.broadcast_to(arg, (*aval.shape, size)) for arg in whole))
    if name == "dot_general" and all(varies) and 0 < _terms(equation) <= _MOST_TERMS and aval.dtype in ("f4", "f8"):
        # Without the barrier, XLA recomputes an operand inside every term.
        left, right = lax.optimization_barrier([arg.astype(aval.dtype) for arg in args])
        return [_product(left, right, equation.params["dimension_numbers"])]
    axes = [var.aval.ndim if flag else None for var, flag in zip(equation.invars, varies, strict=True)]
    return jax.vmap(operation, axes, -1)(*args)


def _terms(equation: Any) -> int:
    (summed, _), _ = equation.params["dimension_numbers"]
    return math.prod(equation.invars[0].aval.shape[axis] for axis in summed)


def _unstacked(array: jax.Array, axes: Sequence[int]) -> list[jax.Array]:
    moved = jnp.moveaxis(array, axes, range(len(axes)))
    flat = moved.reshape(-1, *moved.shape[len(axes) :])
    return [lax.index_in_dim(flat, term, keepdims=False) for term in range(len(flat))]


def _product(left: jax.Array, right: jax.Array, dimensions: Any) -> jax.Array:
    (left_summed, right_summed), (left_batch, right_batch) = dimensions
    shared = len(left_summed) + len(left_batch)
    left = jnp.moveaxis(left, [*left_summed, *left_batch], range(shared))
    right = jnp.moveaxis(right, [*right_summed, *right_batch], range(shared))
    rows = jnp.expand_dims(left, tuple(range(left.ndim - 1, left.ndim - 1 + right.ndim - 1 - shared)))
    columns = jnp.expand_dims(right, tuple(range(shared, left.ndim - 1)))
    terms = (_unstacked(array, range(len(left_summed))) for array in (rows, columns))
    return functools.reduce(lax.add, map(lax.mul, *terms))
