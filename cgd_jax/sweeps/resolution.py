"""Refuse an axis whose values are one number in the precision in which the run uses them."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from cgd_jax._core.jax_internals import called_jaxpr
from cgd_jax.sweeps.grid import check_distinct
from cgd_jax.sweeps.training import Training


def check_resolved(axes: Mapping[str, np.ndarray], traced: list[str], program: Training) -> None:
    """An axis is weakly typed, so it takes the precision of the arrays that it meets, such as bfloat16 weights."""
    narrowest = min(leaf.dtype.itemsize for leaf in jax.tree.leaves(program.train.out_shapes.state.params))
    first_axis = len(program.setup.inputs) - len(traced) - 1
    for name, values in axes.items():
        if values.dtype.kind == "f" and narrowest < values.dtype.itemsize:
            met, outputs = _follow(program.setup.jaxpr, {first_axis + sorted(traced).index(name)})
            closure = len(program.setup.out_shapes[0].step)
            met |= _follow(program.train.jaxpr, {position for position in outputs if position < closure})[0]
            widest = max(met, key=lambda dtype: dtype.itemsize, default=values.dtype)
            check_distinct(name, values, widest, f"Use fewer values, or parameters wider than {widest}.")


def _follow(jaxpr: Any, positions: set[int]) -> tuple[set[np.dtype], set[int]]:
    """The dtypes that the weakly typed inputs at `positions` end up in, and the outputs that are still weak."""
    inputs, met = [*jaxpr.constvars, *jaxpr.invars], set()
    weak = {inputs[position] for position in positions}

    def among_weak(variables: list[Any]) -> set[int]:
        return {number for number, var in enumerate(variables) if isinstance(var, core.Var) and var in weak}

    for equation in jaxpr.eqns:
        if not (used := among_weak(equation.invars)):
            continue
        if (inner := called_jaxpr(equation)) is not None:
            inside, outputs = _follow(inner.jaxpr, {len(inner.consts) + number for number in used})
            met |= inside
            weak.update(equation.outvars[number] for number in outputs)
            continue
        floats = [var for var in equation.outvars if jnp.issubdtype(var.aval.dtype, jnp.floating)]
        weak.update(var for var in floats if var.aval.weak_type)
        met.update(var.aval.dtype for var in floats if not var.aval.weak_type)
    return met, among_weak(jaxpr.outvars)
