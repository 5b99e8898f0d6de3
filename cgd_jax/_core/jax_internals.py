"""All that the package assumes of JAX and XLA beyond their stable interfaces.

No other module names a private or experimental part of JAX, reads the inside of a jaxpr, or matches a primitive's
name. `tests/core/test_jax_internals.py` tests each assumption, so after an upgrade of JAX it shows what has changed.

An unstable module is imported inside the function that needs it. If it moves, only that function's feature fails.
"""

import functools
import hashlib
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cgd_jax._core import PyTree

# Tracers and arrays


def is_traced(tree: PyTree) -> bool:
    """Is some leaf a tracer, as under `jit`, `vmap` or `grad`, so that its value cannot be read?"""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_key(array: Any) -> bool:
    """Is this an array of random keys?"""
    return hasattr(array, "dtype") and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def host_array(array: Any) -> np.ndarray:
    """An array's contents in NumPy. A random key gives its bits."""
    return np.asarray(jax.random.key_data(array) if is_key(array) else array)


def array_digest(array: Any) -> str:
    """A hash of an array's dtype, shape and contents."""
    values = host_array(array)
    return f"{values.dtype}{values.shape}{hashlib.sha256(values.tobytes()).hexdigest()}"


# What XLA does with a program


def run_if(condition: jax.Array, action: Callable[[PyTree], PyTree], carry: PyTree) -> PyTree:
    """`action(carry)` if `condition` holds, and otherwise `carry`.

    It is a loop of one turn or none. `lax.cond` may copy the carry, where a loop updates it in place. Under vmap,
    `cond` would also act every time and discard the result, where a loop acts only if some condition holds.
    """
    return jax.lax.while_loop(lambda turn: turn[0], lambda turn: (False, action(turn[1])), (condition, carry))[1]


def computed_once(x: jax.Array) -> jax.Array:
    """`x`, unchanged, for a few numbers that every leaf of a pytree will use.

    XLA copies cheap arithmetic, such as a sum over all leaves, into each kernel that uses its result. The time to
    compile then grows as the square of the number of leaves. It never copies a quotient, and the barrier hides that
    this one is by 1. A barrier alone does not serve, since it is removed before kernels are formed.
    """
    return x / jax.lax.optimization_barrier(jnp.ones((), x.dtype))


# Walking and evaluating a jaxpr

_CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}


def is_literal(var: Any) -> bool:
    """Is this operand a value that is written into the jaxpr, and not a variable?"""
    return hasattr(var, "val")


def input_variables(jaxpr: Any) -> list[Any]:
    """The variables of the closure, then those of the flattened arguments."""
    return [*jaxpr.constvars, *jaxpr.invars]


def output_shapes(jaxpr: Any) -> list[jax.ShapeDtypeStruct]:
    """The shape and dtype of each output."""
    return [jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype) for var in jaxpr.outvars]


def equations(outer: Iterable[Any]) -> Iterator[Any]:
    """These equations, and all those nested in them."""
    for equation in outer:
        yield equation
        for value in equation.params.values():
            for inner in filter(_is_jaxpr, value if isinstance(value, tuple) else [value]):
                yield from equations(inner.eqns)


def called_jaxpr(equation: Any) -> Any:
    """The closed jaxpr that `equation` merely calls, or None."""
    return equation.params[_CALLS[equation.primitive.name]] if equation.primitive.name in _CALLS else None


def evaluate(jaxpr: Any, inputs: Sequence[Any]) -> list[Any]:
    """The outputs of `jaxpr`, for these values of its `input_variables`."""
    closure_size = len(jaxpr.constvars)
    return list(jax.core.eval_jaxpr(jaxpr, inputs[:closure_size], *inputs[closure_size:]))


def interpret(
    jaxpr: Any,
    inputs: Sequence[Any],
    apply: Callable[[Any, list[Any]], Sequence[Any]],
    literal: Callable[[Any, Any], Any] = lambda value, aval: jnp.asarray(value, aval.dtype),
) -> list[Any]:
    """The outputs of `jaxpr`, with `apply(equation, operands)` for each of its equations."""
    values = dict(zip(input_variables(jaxpr), inputs, strict=True))

    def read(var: Any) -> Any:
        return literal(var.val, var.aval) if is_literal(var) else values[var]

    for equation in jaxpr.eqns:
        values.update(zip(equation.outvars, apply(equation, list(map(read, equation.invars))), strict=True))
    return list(map(read, jaxpr.outvars))


def as_function(jaxpr: Any, equation: Any) -> Callable[..., list[Any]]:
    """One equation of `jaxpr`, from its operands to its results."""
    from jax.extend.core import Var

    inputs = [Var(var.aval) for var in equation.invars]
    alone = jaxpr.replace(constvars=[], invars=inputs, outvars=equation.outvars, eqns=[equation.replace(invars=inputs)])
    return lambda *args: evaluate(alone, args)


def split_trace(closed: Any) -> tuple[Any, list[Any]]:
    """A result of `jax.make_jaxpr` as a jaxpr that holds no arrays, and the arrays that it closed over.

    A jaxpr of JAX 0.12 holds those arrays, which a cache would then keep alive. That is more than a leak: while one
    lives, JAX reads the same NumPy array in its old precision.
    """
    jaxpr = closed.jaxpr
    if hasattr(jaxpr, "with_consts"):
        jaxpr = jaxpr.with_consts([None] * len(jaxpr.consts))
    return jaxpr, list(closed.consts)


def _is_jaxpr(value: Any) -> bool:
    return hasattr(value, "eqns")


def _uses(outer: Iterable[Any], *names: str) -> bool:
    return any(equation.primitive.name in names for equation in equations(outer))


def _reads(variables: Iterable[Any], among: set[Any]) -> list[bool]:
    return [not is_literal(var) and var in among for var in variables]


# Questions about a jaxpr


def reached_from(jaxpr: Any, marked: Sequence[bool]) -> set[Any]:
    """The variables that may depend on the marked `input_variables`."""
    reached = {var for var, mark in zip(input_variables(jaxpr), marked, strict=True) if mark}
    for equation in jaxpr.eqns:
        if any(_reads(equation.invars, reached)):
            reached.update(equation.outvars)
    return reached


def outputs_reached_from(jaxpr: Any, marked: Sequence[bool]) -> list[bool]:
    """Which outputs may depend on the marked `input_variables`."""
    return _reads(jaxpr.outvars, reached_from(jaxpr, marked))


def stops_gradient(jaxpr: Any) -> bool:
    """Is there a `stop_gradient` anywhere in it?"""
    return _uses(jaxpr.eqns, "stop_gradient")


def lacks_forward_mode(linear: Callable[[PyTree], PyTree], tangent: PyTree) -> bool:
    """Does this result of `jax.linearize` pass through a `custom_vjp`, so that only its transpose can be run?"""
    return _uses(jax.make_jaxpr(linear)(tangent).eqns, "custom_lin")


def intermediate_size(jaxpr: Any) -> int:
    """The number of entries in the arrays that it computes, with a loop's body counted once."""
    results = (var.aval for equation in equations(jaxpr.eqns) for var in equation.outvars)
    return sum(math.prod(getattr(aval, "shape", ())) for aval in results)


def narrowed_dtypes(jaxpr: Any) -> list[np.dtype]:
    """The floating-point types to which it rounds a value that depends on its arguments."""
    reached = reached_from(jaxpr, [False] * len(jaxpr.constvars) + [True] * len(jaxpr.invars))
    dependent = [equation for equation in jaxpr.eqns if reached.intersection(equation.outvars)]
    return [equation.outvars[0].aval.dtype for equation in equations(dependent) if _narrows(equation)]


def _narrows(equation: Any) -> bool:
    if equation.primitive.name != "convert_element_type":
        return False
    old, new = equation.invars[0].aval, equation.outvars[0].aval
    floats = all(jnp.issubdtype(aval.dtype, jnp.floating) for aval in (old, new))
    return floats and not old.weak_type and new.dtype.itemsize < old.dtype.itemsize


def last_factors(jaxpr: Any, inputs: Sequence[Any]) -> list[Any]:
    """For outputs that all have the form `number * array`, those numbers at these `inputs`. Otherwise none."""
    products = (equation for equation in jaxpr.eqns if equation.primitive.name == "mul")
    factors = {product.outvars[0]: product.invars[0] for product in products if not product.invars[0].aval.shape}
    if not all(_reads(jaxpr.outvars, set(factors))):
        return []
    of_factors = jaxpr.replace(outvars=[factors[output] for output in jaxpr.outvars])
    return evaluate(without_dead_code(of_factors, [True] * len(jaxpr.outvars), kept=True)[0], inputs)


def collective_axes(jaxpr: Any) -> tuple[Hashable, ...]:
    """The axes of an enclosing `pmap` or `shard_map` across which it communicates."""
    return tuple(sorted({effect.name for effect in jaxpr.effects if hasattr(effect, "name")}, key=str))


def varying_axes(jaxpr: Any) -> set[Hashable]:
    """The axes of an enclosing `shard_map` along which an argument or an output differs between devices."""
    return {axis for var in [*jaxpr.invars, *jaxpr.outvars] for axis in var.aval.manual_axis_type.varying}


# Rewriting a jaxpr

_STEP_FUNCTIONS = ("round", "floor", "ceil", "sign")


def without_dead_code(jaxpr: Any, wanted: Sequence[bool], kept: Sequence[bool] | bool = False) -> tuple[Any, list]:
    """The jaxpr of the `wanted` outputs alone, and which arguments it takes: those that it reads, and the `kept`."""
    from jax.interpreters.partial_eval import dce_jaxpr

    return dce_jaxpr(jaxpr, wanted, instantiate=kept)


def without_derivative_rules(function: Callable[..., PyTree], *, straight_through: bool) -> Callable[..., PyTree]:
    """`function`, with each `stop_gradient` and `custom_vjp` in it replaced by the value that it computes.

    With `straight_through`, an equation that applies a step function, or that depends on one, stays as it is.
    """

    def plain(*args: PyTree) -> PyTree:
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        outputs = _call(_plain_jaxpr(closed, _STEP_FUNCTIONS if straight_through else ()), *jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return plain


def _call(closed: Any, *args: Any) -> list[Any]:
    return evaluate(closed.jaxpr, [*closed.consts, *args])


def _plain_jaxpr(value: Any, kept: tuple[str, ...]) -> Any:
    """Rewrite a jaxpr, or those in a parameter of an equation."""
    if type(value) is tuple:
        return tuple(_plain_jaxpr(item, kept) for item in value)
    if not _is_jaxpr(value):
        return value
    if getattr(value, "jaxpr", value) is not value:  # a closed jaxpr, where JAX has a separate class for those
        return value.replace(jaxpr=_plain_jaxpr(value.jaxpr, kept))
    rewritten, downstream = [], set()
    for equation in value.eqns:
        if any(_reads(equation.invars, downstream)) or _uses([equation], *kept):
            downstream.update(equation.outvars)
            rewritten.append(equation)
        else:
            rewritten.append(_plain_equation(equation, kept))
    return value.replace(eqns=rewritten)


def _plain_equation(equation: Any, kept: tuple[str, ...]) -> Any:
    if equation.primitive.name == "stop_gradient":
        return equation.replace(primitive=jax.lax.copy_p)
    if equation.primitive.name == "custom_vjp_call":
        inner = functools.partial(_call, _plain_jaxpr(called_jaxpr(equation), kept))
        (call,) = jax.make_jaxpr(jax.jit(inner))(*(var.aval for var in equation.invars)).eqns
        return equation.replace(primitive=call.primitive, params=call.params)
    if not _uses([equation], "stop_gradient", "custom_vjp_call"):
        return equation
    return equation.replace(params={name: _plain_jaxpr(value, kept) for name, value in equation.params.items()})


# Describing a jaxpr

# These lines stand for Python code that a trace cannot see into. A debug callback, at least, changes no result.
HIDDEN_CODE, DEBUG_CODE, HIDDEN_RULE = "<hidden code>", "<debug code>", "<hidden rule>"
CUSTOM_RULE = "\ncustom_"  # how the line of an equation with a custom derivative begins
# These parameters are Python functions that only differentiation would call, or whose trace stands beside them.
_UNCALLED_FUNCTIONS = {"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees", "policy", "computation"}
_dtype_name = functools.cache(str)  # NumPy spells it out anew each time, which would be a fifth of a trace.


def describe(jaxpr: Any, order: int = 0) -> Iterator[str]:
    """Lines that are equal for two jaxprs only if their values and their first `order` derivatives are.

    `str(jaxpr)` would be shorter, but it is slow, and leaves out the data inside a nested jit.
    """
    numbers: dict[Any, int] = {}

    def name(var: Any) -> str:
        aval = var.aval
        if is_literal(var):
            value = np.asarray(var.val, aval.dtype)
            return array_digest(value) if value.ndim else f"{_dtype_name(aval.dtype)}={value.tobytes().hex()}"
        return f"{numbers.setdefault(var, len(numbers))}:{_dtype_name(aval.dtype)}{aval.shape}"

    yield " ".join(map(name, input_variables(jaxpr)))
    for equation in jaxpr.eqns:
        yield " ".join([equation.primitive.name, *map(name, [*equation.invars, *equation.outvars])])
        if "callback" in equation.params:
            yield HIDDEN_CODE if equation.outvars else DEBUG_CODE
        elif order > 0 and equation.primitive.name in _RULE_TRACERS:
            # A rule replaces the derivative of the function's body, so the rules inside the body never apply.
            yield from _describe_parameters(equation, order=0)
            yield from _describe_rule(jaxpr, equation, order)
        elif order > 0 and equation.primitive.name == "shard_map":
            yield from _describe_shard_map(equation, order)
        else:
            yield from _describe_parameters(equation, order)
    yield " ".join(map(name, jaxpr.outvars))


def _describe_parameters(equation: Any, order: int) -> Iterator[str]:
    for key, value in equation.params.items():
        if key not in _UNCALLED_FUNCTIONS:
            yield from _describe_parameter(value, order)


def _describe_shard_map(equation: Any, order: int) -> list[str]:
    """The rules in its body can be traced only where its axes are in scope."""
    from jax._src.config import _check_vma
    from jax._src.core import extend_axis_env_nd

    with extend_axis_env_nd(equation.params["mesh"].shape.items()), _check_vma(equation.params["check_vma"]):
        return list(_describe_parameters(equation, order))


def _describe_parameter(value: Any, order: int) -> Iterator[str]:
    if type(value).__name__ == "PRNGImpl":  # its functions' reprs hold addresses, which differ between processes
        yield value.name
    elif isinstance(value, tuple | list):
        yield f"{len(value)} items"
        for item in value:
            yield from _describe_parameter(item, order)
    elif _is_jaxpr(value):
        yield from map(array_digest, getattr(value, "consts", ()))
        yield from describe(getattr(value, "jaxpr", value), order)
    elif isinstance(value, np.ndarray | jax.Array):
        yield array_digest(value)
    else:  # An address says nothing of what stands there, and can be used again.
        yield HIDDEN_CODE if " at 0x" in (text := repr(value)) else text


def _describe_rule(jaxpr: Any, equation: Any, order: int) -> list[str]:
    """A custom derivative is a Python function, so it has to be traced. It may call functions with further rules."""
    try:
        with equation.ctx.manager:
            rule, closure = _RULE_TRACERS[equation.primitive.name](jaxpr, equation)
        return [*map(array_digest, closure), *describe(rule, order - 1)]
    except Exception:
        # The rule reads a tracer, or refuses a derivative that perhaps nobody will take. If one is, JAX raises again.
        return [HIDDEN_RULE]


def _trace_jvp_rule(jaxpr: Any, equation: Any) -> tuple[Any, list[Any]]:
    is_zero = [False] * (len(equation.invars) - equation.params["num_consts"])
    rule, closure, _ = equation.params["jvp_jaxpr_fun"].call_wrapped(*is_zero)
    return rule, closure


def _trace_vjp_rule(jaxpr: Any, equation: Any) -> tuple[Any, list[Any]]:
    function, avals = as_function(jaxpr, equation), [var.aval for var in equation.invars]

    def both_passes(fixed: list[Any], moving: list[Any]) -> PyTree:
        outputs, pull_back = jax.vjp(functools.partial(function, *fixed), *moving)
        return outputs, pull_back(list(map(_as_cotangent, outputs)))

    # The first operands are the function's closure, which JAX refuses to differentiate. An equation that has been
    # traced twice has forgotten how many they are.
    closure_size = equation.params["num_consts"]
    while True:
        try:
            return split_trace(jax.make_jaxpr(both_passes)(avals[:closure_size], avals[closure_size:]))
        except Exception as error:
            if type(error).__name__ != "CustomVJPException" or closure_size + 1 >= len(avals):
                raise
            closure_size += 1


def _as_cotangent(output: jax.Array) -> Any:
    return output if jnp.issubdtype(output.dtype, jnp.inexact) else jax.custom_derivatives.zero_from_primal(output)


_RULE_TRACERS = {"custom_jvp_call": _trace_jvp_rule, "custom_vjp_call": _trace_vjp_rule}
