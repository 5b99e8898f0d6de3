"""A loss, or an operator, as a value that `jax.jit` can take as an argument."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from cgd_jax._core.jaxprs import equations
from cgd_jax._core.precision import full_precision, widen, working_dtype
from cgd_jax._core.tracing import Traced, array_digest, trace
from cgd_jax.run import LossFn, PyTree, scalar_loss


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TracedLoss:
    """A function whose pytree leaves are the arrays that it closed over."""

    constants: list[Any]
    program: Traced = dataclasses.field(metadata={"static": True})

    def __call__(self, params: PyTree, *args: PyTree) -> Any:
        return self.program(self.constants, params, *args)

    def rounding(self, params: PyTree) -> float:
        """The error to expect of a product with a unit vector like `params`, over the operator's norm."""
        program = self.program
        reached = program.reached_from([False] * len(self.constants) + [True] * len(program.jaxpr.invars))
        steps = [step for step in program.jaxpr.eqns if reached.intersection(step.outvars)]
        casts = [step.params["new_dtype"] for step in equations(steps) if _narrows(step)]
        coarsest = max(
            map(jnp.finfo, [*(leaf.dtype for leaf in jax.tree.leaves(params)), *casts]),
            key=lambda info: float(info.eps),
        )
        # Half-precision sums accumulate in float32, so their error does not grow with their length.
        return float(coarsest.eps) * (32 if coarsest.bits >= 32 else 2)


def trace_loss(loss_fn: LossFn, params: PyTree, *args: PyTree) -> TracedLoss:
    """Trace `loss_fn(params, *args)` for arguments of these shapes, with the parameters as `widen` gives them."""
    if not callable(loss_fn):
        raise TypeError(f"loss_fn must be a function, got {type(loss_fn).__name__}.")
    loss = trace_widened(lambda params, *args: scalar_loss(lambda x: loss_fn(x, *args))(params), params, *args)
    if not loss.program.has_custom_derivative:
        return loss
    # A custom derivative is a Python function, and shows what it does only when it is applied.
    with full_precision():
        gradient, closure = trace(jax.grad(loss.program, argnums=1), loss.constants, widen(params), *args)
    digest = " ".join([loss.program.digest, gradient.digest, *map(array_digest, closure)])
    return TracedLoss(loss.constants, dataclasses.replace(loss.program, digest=digest))


def trace_widened(function: Callable[..., PyTree], tree: PyTree, *args: PyTree) -> TracedLoss:
    """Trace `function` at `widen(tree)`. If it takes only the half-precision leaves themselves, they are cast back."""

    def trace_with(cast: Callable[[PyTree], PyTree]) -> TracedLoss:
        with full_precision():
            program, constants = trace(lambda x, *args: function(cast(x), *args), widen(tree), *args)
        return TracedLoss(constants, program)

    if all(leaf.dtype == working_dtype(leaf) for leaf in jax.tree.leaves(tree)):
        return trace_with(lambda x: x)
    try:
        return trace_with(lambda x: x)
    except Exception:
        # No cause is assumed. This trace differs only in the dtypes, so any other error is raised again by it.
        return trace_with(lambda x: optax.tree.cast_like(x, tree))


def _narrows(step: Any) -> bool:
    if step.primitive.name != "convert_element_type":
        return False
    old, new = step.invars[0].aval, step.outvars[0].aval
    floats = all(jnp.issubdtype(aval.dtype, jnp.floating) for aval in (old, new))
    return floats and not old.weak_type and new.dtype.itemsize < old.dtype.itemsize
