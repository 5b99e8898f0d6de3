"""A loss as a value that `jax.jit` can take as an argument."""

import dataclasses
from typing import Any

import jax

from cgd_jax.run import LossFn, PyTree, scalar_loss
from cgd_jax.tracing import Traced, array_digest, trace


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TracedLoss:
    """A loss function whose pytree leaves are the arrays that it closed over."""

    constants: list[Any]
    program: Traced = dataclasses.field(metadata={"static": True})

    def __call__(self, params: PyTree) -> jax.Array:
        return self.program(self.constants, params)


def full_precision() -> Any:
    """A context in which float32 products are float32. GPUs default to TF32, which has three digits."""
    return jax.default_matmul_precision("highest")


def trace_loss(loss_fn: LossFn, params: PyTree) -> TracedLoss:
    """Trace `loss_fn` for parameters of these shapes and dtypes."""
    if not callable(loss_fn):
        raise TypeError(f"loss_fn must be a function, got {type(loss_fn).__name__}.")
    with full_precision():
        program, constants = trace(scalar_loss(loss_fn), params)
        if program.has_custom_derivative:
            # A custom derivative is a Python function, and shows what it does only when it is applied.
            gradient, closure = trace(jax.grad(program, argnums=1), constants, params)
            digest = " ".join([program.digest, gradient.digest, *map(array_digest, closure)])
            program = dataclasses.replace(program, digest=digest)
    return TracedLoss(constants, program)
