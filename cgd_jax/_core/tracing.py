"""Functions traced to jaxprs and compared by what they compute.

A cache keyed on the user's function would miss for every new lambda, and would return stale results
once a global that the function reads had changed. A cache keyed on the trace does neither.
"""

import dataclasses
import functools
import hashlib
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from cgd_jax._core.precision import PyTree

# Python functions that only differentiation would call, or whose trace stands beside them.
_UNUSED_FUNCTIONS = {"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees", "policy", "computation"}
# Stand for Python code that the trace cannot see into. A debug callback, at least, changes no result.
_HIDDEN_CODE, _DEBUG_CODE = "<hidden code>", "<debug code>"
_dtype_name = functools.cache(str)  # NumPy spells it out anew each time, which was a fifth of a trace.


@dataclasses.dataclass(frozen=True)
class Traced:
    """A traced function without the arrays that it closed over, which become its first argument."""

    digest: str  # equal only for traces that may share compiled code: one with a callback equals no other
    out_tree: Any
    jaxpr: Any = dataclasses.field(compare=False)
    has_custom_derivative: bool  # if so, equal traces can still differentiate differently
    # Equal in any process for traces with equal results. None if Python code takes part in them.
    result_digest: str | None = dataclasses.field(compare=False)

    def __call__(self, closure: Sequence[Any], *args: PyTree) -> PyTree:
        outputs = jax.core.eval_jaxpr(self.jaxpr, closure, *jax.tree.leaves(args))
        # A constant output comes back as it was written, perhaps as a Python number.
        return jax.tree.unflatten(self.out_tree, map(jnp.asarray, outputs))

    @property
    def inputs(self) -> list[Any]:
        """The variables of the closure, then those of the flattened arguments."""
        return [*self.jaxpr.constvars, *self.jaxpr.invars]

    def reached_from(self, marked: Sequence[bool]) -> set[Any]:
        """The variables that may depend on the marked `inputs`."""
        reached = {var for var, mark in zip(self.inputs, marked, strict=True) if mark}
        for equation in self.jaxpr.eqns:
            if any(isinstance(var, core.Var) and var in reached for var in equation.invars):
                reached.update(equation.outvars)
        return reached

    def depends_on(self, marked: Sequence[bool]) -> PyTree:
        """Which outputs may depend on the marked `inputs`."""
        reached = self.reached_from(marked)
        outputs = [isinstance(var, core.Var) and var in reached for var in self.jaxpr.outvars]
        return jax.tree.unflatten(self.out_tree, outputs)

    @functools.cached_property
    def out_shapes(self) -> PyTree:
        """The shape and dtype of each output."""
        shapes = [jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype) for var in self.jaxpr.outvars]
        return jax.tree.unflatten(self.out_tree, shapes)


def trace(function: Callable[..., PyTree], *args: PyTree) -> tuple[Traced, list[Any]]:
    """Trace `function` at the shapes of `args`. Returns it and the arrays that it closed over."""
    # A new lambda, because JAX keeps the traces of a function that it has seen.
    closed, shapes = jax.make_jaxpr(lambda *inputs: function(*inputs), return_shape=True)(*args)
    text = "\n".join(_describe(closed.jaxpr))
    digest = hashlib.sha256(f"{text} {jax.config.jax_threefry_partitionable}".encode()).hexdigest()  # pyrefly: ignore
    traced = Traced(
        uuid.uuid4().hex if _HIDDEN_CODE in text or _DEBUG_CODE in text else digest,
        jax.tree.structure(shapes),
        _without_values(closed.jaxpr),
        "\ncustom_" in text,
        None if _HIDDEN_CODE in text else digest,
    )
    return traced, list(closed.consts)


def _without_values(jaxpr: Any) -> Any:
    """A jaxpr of JAX 0.12 holds the arrays that it closed over, which a cache would then keep alive.

    That is more than a leak: while it lives, JAX reads the same NumPy array in its old precision.
    """
    return jaxpr.with_consts([None] * len(jaxpr.consts)) if hasattr(jaxpr, "with_consts") else jaxpr


def host_array(array: Any) -> np.ndarray:
    """An array's contents in NumPy. A random key gives its bits."""
    return np.asarray(jax.random.key_data(array) if is_key(array) else array)


def is_key(array: Any) -> bool:
    return hasattr(array, "dtype") and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def array_digest(array: Any) -> str:
    """A hash of an array's dtype, shape and contents."""
    values = host_array(array)
    return f"{values.dtype}{values.shape}{hashlib.sha256(values.tobytes()).hexdigest()}"


def _describe(jaxpr: Any) -> Iterator[str]:
    # str(jaxpr) would be shorter, but it is slow, and leaves out the data inside a nested jit.
    numbers: dict[Any, int] = {}

    def name(var: Any) -> str:
        aval: Any = var.aval
        if isinstance(var, core.Literal):
            value = np.asarray(var.val, aval.dtype)
            return array_digest(value) if value.ndim else f"{_dtype_name(aval.dtype)}={value.tobytes().hex()}"
        return f"{numbers.setdefault(var, len(numbers))}:{_dtype_name(aval.dtype)}{aval.shape}"

    yield " ".join(map(name, [*jaxpr.constvars, *jaxpr.invars]))
    for equation in jaxpr.eqns:
        yield " ".join([equation.primitive.name, *map(name, [*equation.invars, *equation.outvars])])
        if "callback" in equation.params:
            yield _HIDDEN_CODE if equation.outvars else _DEBUG_CODE
            continue
        for key, value in equation.params.items():
            if key not in _UNUSED_FUNCTIONS:
                yield from _describe_parameter(value)
    yield " ".join(map(name, jaxpr.outvars))


def _describe_parameter(value: Any) -> Iterator[str]:
    if isinstance(value, core.ClosedJaxpr):
        yield from map(array_digest, value.consts)
        yield from _describe(value.jaxpr)
    elif isinstance(value, core.Jaxpr):
        yield from _describe(value)
    elif type(value).__name__ == "PRNGImpl":  # its functions' reprs hold addresses, which differ between processes
        yield value.name
    elif isinstance(value, tuple | list):
        yield f"{len(value)} items"
        for item in value:
            yield from _describe_parameter(item)
    elif isinstance(value, np.ndarray | jax.Array):
        yield array_digest(value)
    else:  # An address says nothing of what stands there, and can be used again.
        yield _HIDDEN_CODE if " at 0x" in (text := repr(value)) else text
