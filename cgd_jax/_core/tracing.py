"""Functions traced to jaxprs and compared by what they compute.

A cache keyed on the user's function would miss for every new lambda, and would return stale results
once a global that the function reads had changed. A cache keyed on the trace does neither.
"""

import dataclasses
import functools
import hashlib
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from cgd_jax._core import PyTree, jax_internals
from cgd_jax._core.jax_internals import CUSTOM_RULE, DEBUG_CODE, HIDDEN_CODE, HIDDEN_RULE
from cgd_jax._core.precision import full_precision

_HIGHEST_ORDER = 3  # The central flow takes third derivatives of the loss, and so does the sharpness's gradient.


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True)
class Traced:
    """A traced function, whose first argument is the list of arrays that it closed over.

    Until `bind` fills that argument in, it holds no arrays and can be a cache's key. After that it is a pytree of
    those arrays, so `jax.jit` can take it and compiles once for all their values.

    Attributes:
        digest: Equal only for traces that may share compiled code. One with a callback equals no other.
        result_digest: Equal in any process for traces with equal results. None if Python code takes part in them.
        has_custom_derivative: If so, equal results of `trace` can still differentiate differently.
        has_hidden_rule: `trace_differentiable` met a custom derivative that it could not read, such as one that
            closes over a tracer. The trace equals no other, and must not outlive that tracer.
        facts: Anything hashable that its maker has found out about it, and that must still be known under `jit`.
    """

    digest: str
    out_tree: Any
    jaxpr: Any = dataclasses.field(compare=False)
    result_digest: str | None = dataclasses.field(compare=False)
    has_custom_derivative: bool
    has_hidden_rule: bool
    facts: Any = None
    bound: tuple[Any, ...] = ()

    def __call__(self, *args: PyTree) -> PyTree:
        outputs = jax_internals.evaluate(self.jaxpr, jax.tree.leaves((self.bound, args)))
        # A constant output comes back as it was written, perhaps as a Python number.
        return jax.tree.unflatten(self.out_tree, map(jnp.asarray, outputs))

    def bind(self, leading: Sequence[Any]) -> "Traced":
        """The function with these values for its first `inputs`."""
        return dataclasses.replace(self, bound=tuple(leading))

    def tree_flatten(self) -> tuple[tuple[Any, ...], "Traced"]:
        return self.bound, self.bind(()) if self.bound else self

    @classmethod
    def tree_unflatten(cls, unbound: "Traced", leading: Sequence[Any]) -> "Traced":
        return unbound.bind(leading) if leading else unbound

    @property
    def inputs(self) -> list[Any]:
        """The variables of the closure, then those of the flattened arguments."""
        return jax_internals.input_variables(self.jaxpr)

    def reached_from(self, marked: Sequence[bool]) -> set[Any]:
        """The variables that may depend on the marked `inputs`."""
        return jax_internals.reached_from(self.jaxpr, marked)

    def depends_on(self, marked: Sequence[bool]) -> PyTree:
        """Which outputs may depend on the marked `inputs`."""
        return jax.tree.unflatten(self.out_tree, jax_internals.outputs_reached_from(self.jaxpr, marked))

    @functools.cached_property
    def out_shapes(self) -> PyTree:
        """The shape and dtype of each output."""
        return jax.tree.unflatten(self.out_tree, jax_internals.output_shapes(self.jaxpr))


def trace(function: Callable[..., PyTree], *args: PyTree) -> tuple[Traced, list[Any]]:
    """Trace `function` at the shapes of `args`. Returns it and the arrays that it closed over."""
    return _trace_to_order(function, args, order=0)


def trace_differentiable(function: Callable[..., PyTree], *args: PyTree) -> Traced:
    """Trace `function` at full precision, and bind its closure. Equal traces have equal derivatives too."""
    # With tracers, the caller may take a derivative more. Without them it cannot, and each order can double the time.
    order = _HIGHEST_ORDER + jax_internals.is_traced(args)
    with full_precision():
        traced, closure = _trace_to_order(function, args, order)
    return traced.bind(closure)


def _trace_to_order(function: Callable[..., PyTree], args: tuple[PyTree, ...], order: int) -> tuple[Traced, list[Any]]:
    # The lambda is new each time, because JAX keeps the traces of a function that it has seen.
    closed, shapes = jax.make_jaxpr(lambda *inputs: function(*inputs), return_shape=True)(*args)
    jaxpr, closure = jax_internals.split_trace(closed)
    text = "\n".join(jax_internals.describe(jaxpr, order))
    digest = hashlib.sha256(f"{text} {jax.config.jax_threefry_partitionable}".encode()).hexdigest()  # pyrefly: ignore
    is_opaque = any(mark in text for mark in (HIDDEN_CODE, DEBUG_CODE, HIDDEN_RULE))
    traced = Traced(
        digest=uuid.uuid4().hex if is_opaque else digest,
        out_tree=jax.tree.structure(shapes),
        jaxpr=jaxpr,
        result_digest=None if HIDDEN_CODE in text else digest,
        has_custom_derivative=CUSTOM_RULE in text,
        has_hidden_rule=HIDDEN_RULE in text,
    )
    return traced, closure
