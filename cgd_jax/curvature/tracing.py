"""A loss as a value that `jax.jit` can take as an argument.

Passing `loss_fn` as a static argument would compile again for each new lambda, and would answer for
stale data once a variable that the function reads is rebound. So the loss is traced at every call,
and compiled code is shared between losses that do the same operations.
"""

import dataclasses
import hashlib
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
from jax.extend import core

from cgd_jax.run import LossFn, PyTree, scalar_loss


@dataclasses.dataclass(frozen=True)
class _Program:
    jaxpr: core.Jaxpr = dataclasses.field(compare=False)
    fingerprint: Hashable


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TracedLoss:
    """A loss function whose pytree leaves are the arrays that it closed over."""

    constants: list[Any]
    program: _Program = dataclasses.field(metadata={"static": True})

    def __call__(self, params: PyTree) -> jax.Array:
        return jax.core.eval_jaxpr(self.program.jaxpr, self.constants, *jax.tree.leaves(params))[0]


def full_precision() -> Any:
    """A context in which float32 products are float32. GPUs default to TF32, which has three digits."""
    return jax.default_matmul_precision("highest")


def trace_loss(loss_fn: LossFn, params: PyTree) -> TracedLoss:
    """Trace `loss_fn` for parameters of these shapes and dtypes."""
    if not callable(loss_fn):
        raise TypeError(f"loss_fn must be a function, got {type(loss_fn).__name__}.")
    with full_precision():
        traced = jax.make_jaxpr(scalar_loss(loss_fn))(params)
        rules: list[str] = []
        fingerprint = _fingerprint(traced.jaxpr, rules)
        if rules:
            # A custom derivative is a Python function, and shows what it does only when it is applied.
            gradient = jax.grad(lambda x, constants: jax.core.eval_jaxpr(traced.jaxpr, constants, *x)[0])
            applied = jax.make_jaxpr(gradient)(jax.tree.leaves(params), traced.consts)
            fingerprint = (fingerprint, _fingerprint(applied, []))
    return TracedLoss(list(traced.consts), _Program(traced.jaxpr, fingerprint))


def _fingerprint(value: Any, rules: list[str]) -> Hashable:
    """A key that is equal only for equal computations. Adds the custom derivatives it meets to `rules`."""
    if isinstance(value, core.ClosedJaxpr):
        return _fingerprint((value.jaxpr, value.consts), rules)
    if isinstance(value, core.Jaxpr):
        return _jaxpr_fingerprint(value, rules)
    if isinstance(value, tuple | list):
        return tuple(_fingerprint(item, rules) for item in value)
    if isinstance(value, jax.core.Tracer):
        return object()
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        return value.dtype, _fingerprint(jax.random.key_data(value), rules)
    if hasattr(value, "__array__") and not isinstance(value, type):
        array = np.asarray(value)
        return array.dtype, array.shape, hashlib.blake2b(array.tobytes()).digest()
    return (type(value), value) if isinstance(value, Hashable) else object()


def _jaxpr_fingerprint(jaxpr: core.Jaxpr, rules: list[str]) -> Hashable:
    numbers: dict[Any, int] = {}

    def name(atom: Any) -> Hashable:
        if isinstance(atom, core.Literal):
            return atom.aval, _fingerprint(atom.val, rules)
        return atom.aval, numbers.setdefault(atom, len(numbers))

    def operation(eqn: core.JaxprEqn) -> Hashable:
        settings = eqn.params
        if eqn.primitive.name.startswith(("custom_jvp_call", "custom_vjp_call")):
            rules.append(eqn.primitive.name)
            settings = {key: value for key, value in settings.items() if key == "call_jaxpr"}
        atoms = tuple(name(atom) for atom in [*eqn.invars, *eqn.outvars])
        return eqn.primitive, atoms, _fingerprint(list(settings.items()), rules)

    inputs = tuple(name(atom) for atom in [*jaxpr.constvars, *jaxpr.invars])
    return inputs, tuple(operation(eqn) for eqn in jaxpr.eqns), tuple(name(atom) for atom in jaxpr.outvars)
