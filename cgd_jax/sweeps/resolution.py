"""Refuse an axis whose values are one number in the precision in which the run uses them."""

from collections.abc import Mapping

import jax
import numpy as np

from cgd_jax._core.jax_internals import follow_weak_inputs
from cgd_jax.sweeps.grid import check_distinct
from cgd_jax.sweeps.training import Training


def check_resolved(axes: Mapping[str, np.ndarray], traced: list[str], program: Training) -> None:
    """An axis is weakly typed, so it takes the precision of the arrays that it meets, such as bfloat16 weights."""
    narrowest = min(leaf.dtype.itemsize for leaf in jax.tree.leaves(program.train.out_shapes.state.params))
    first_axis = len(program.setup.inputs) - len(traced) - 1
    for name, values in axes.items():
        if values.dtype.kind == "f" and narrowest < values.dtype.itemsize:
            met, outputs = follow_weak_inputs(program.setup.jaxpr, {first_axis + sorted(traced).index(name)})
            closure = len(program.setup.out_shapes[0].step)
            met |= follow_weak_inputs(program.train.jaxpr, {position for position in outputs if position < closure})[0]
            widest = max(met, key=lambda dtype: dtype.itemsize, default=values.dtype)
            check_distinct(name, values, widest, f"Use fewer values, or parameters wider than {widest}.")
