"""Evaluate a traced function for one cell of a sweep: on one device, and with no part in any other cell."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr

from cgd_jax._core.jax_internals import as_function, called_jaxpr, equations, interpret, is_key
from cgd_jax._core.tracing import Traced
from cgd_jax.run import PyTree

_PLACEMENTS = ("reshard", "sharding_constraint", "mesh_cast", "device_put")


def replay(function: Traced, closure: Sequence[Any], *args: PyTree, wanted: PyTree = True) -> PyTree:
    """`function(closure, *args)`, without the shardings of a mesh, and safe under `vmap`.

    `wanted` is a prefix of the outputs. Those under a False are None, and are not computed.
    """
    jaxpr = function.jaxpr
    flags = jax.tree.leaves(jax.tree.broadcast(wanted, function.out_shapes))
    if not all(flags):
        # A debug callback has no outputs. It should fire in a training step, and not in a review.
        silent = jaxpr.replace(eqns=[equation for equation in jaxpr.eqns if equation.outvars])
        jaxpr, _ = dce_jaxpr(silent, flags, instantiate=True)
    outputs = iter(_evaluate(jaxpr, [*closure, *jax.tree.leaves(args)]))
    return jax.tree.unflatten(function.out_tree, [jnp.asarray(next(outputs)) if flag else None for flag in flags])


def _evaluate(jaxpr: Any, inputs: Sequence[Any]) -> list[Any]:
    if any(_draws_with_rbg(each) or _is_on_a_mesh(each) for each in equations(jaxpr.eqns)):
        return interpret(jaxpr, inputs, functools.partial(_apply, jaxpr))

    def opened(equation: Any, args: list[Any]) -> list[Any]:
        """The gradient is one call on some versions of JAX. Tiles are sized and laid out by what is inside."""
        inner = called_jaxpr(equation)
        return (
            jax.core.eval_jaxpr(inner.jaxpr, inner.consts, *args)
            if inner is not None
            else as_function(jaxpr, equation)(*args)
        )

    return interpret(jaxpr, inputs, opened, lambda value, _: value)


def _apply(jaxpr: Any, equation: Any, args: list[Any]) -> list[Any]:
    if (inner := called_jaxpr(equation)) is not None:
        return _evaluate(inner.jaxpr, [*map(_off_mesh, inner.consts), *args])
    if equation.primitive.name in _PLACEMENTS:
        return args
    if equation.primitive.name == "shard_map":
        raise ValueError("A run in a sweep has one device to itself, so its loss cannot call shard_map.")
    params = {name: _off_mesh(value) for name, value in equation.params.items()}
    # Tracing an operation anew is the public way to a context that has no mesh.
    apply = as_function(jaxpr, equation.replace(params=params, ctx=jax.make_jaxpr(jax.lax.neg)(0.0).eqns[0].ctx))
    # Under vmap, `rbg` draws every cell's numbers from the first cell's key.
    return (jax.custom_batching.sequential_vmap(apply) if _draws_with_rbg(equation) else apply)(*args)


def _off_mesh(value: Any) -> Any:
    """A parameter of an operation, with no mesh in it."""
    if isinstance(value, core.ClosedJaxpr | core.Jaxpr):
        inner: Any = getattr(value, "jaxpr", value)
        consts = list(map(_off_mesh, getattr(value, "consts", [])))
        shapes = [jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype) for var in inner.invars]
        closed = jax.make_jaxpr(lambda *args: _evaluate(inner, [*consts, *args]))(*shapes)
        return closed if isinstance(value, core.ClosedJaxpr) else closed.jaxpr
    if type(value) is tuple:
        return tuple(map(_off_mesh, value))
    if isinstance(value, jax.Array):
        return jax.device_put(value, jax.local_devices()[0])
    return None if isinstance(value, jax.sharding.NamedSharding) else value


def _draws_with_rbg(equation: Any) -> bool:
    draws = equation.primitive.name in ("random_bits", "random_split", "random_fold_in")
    keys = [var.aval for var in equation.invars if draws and is_key(var.aval)]
    return equation.primitive.name == "rng_bit_generator" or any("rbg" in str(key.dtype) for key in keys)


def _is_on_a_mesh(equation: Any) -> bool:
    return any(not var.aval.sharding.mesh.empty for var in equation.outvars if hasattr(var.aval, "sharding"))
