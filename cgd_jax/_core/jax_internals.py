"""All that the package assumes of JAX and XLA beyond their stable interfaces.

No other module names a private or experimental part of JAX, reads the inside of a jaxpr, or matches a primitive's
name. `tests/core/test_jax_internals.py` tests each assumption, so after an upgrade of JAX it shows what has changed.

An unstable module is imported inside the function that needs it. If it moves, only that function's feature fails.
"""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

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
    return list(map(_shape_of, jaxpr.outvars))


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


# What a sweep asks of a jaxpr


def forwarded_arguments(jaxpr: Any) -> list[int | None]:
    """For each output, the position of the argument that it merely passes on, or None."""
    positions = {var: position for position, var in enumerate(jaxpr.invars)}
    return [None if is_literal(var) else positions.get(var) for var in jaxpr.outvars]


def bytes_reached_from(jaxpr: Any, marked: Sequence[bool]) -> int:
    """The bytes of the arrays that may depend on the marked `input_variables`, with a loop's body counted once."""
    reached = reached_from(jaxpr, marked)
    dependent = [equation for equation in jaxpr.eqns if reached.intersection(equation.outvars)]
    reached.update(var for equation in equations(dependent) for var in equation.outvars)
    return sum(var.aval.size * var.aval.dtype.itemsize for var in reached if hasattr(var.aval, "dtype"))


def follow_weak_inputs(jaxpr: Any, positions: set[int]) -> tuple[set[np.dtype], set[int]]:
    """The dtypes that the weakly typed inputs at `positions` end up in, and the outputs that are still weak."""
    inputs, met = input_variables(jaxpr), set()
    weak = {inputs[position] for position in positions}

    def among_weak(variables: list[Any]) -> set[int]:
        return {number for number, is_weak in enumerate(_reads(variables, weak)) if is_weak}

    for equation in jaxpr.eqns:
        if not (used := among_weak(equation.invars)):
            continue
        if (inner := called_jaxpr(equation)) is not None:
            inside, outputs = follow_weak_inputs(inner.jaxpr, {len(inner.consts) + number for number in used})
            met |= inside
            weak.update(equation.outvars[number] for number in outputs)
            continue
        floats = [var for var in equation.outvars if jnp.issubdtype(var.aval.dtype, jnp.floating)]
        weak.update(var for var in floats if var.aval.weak_type)
        met.update(var.aval.dtype for var in floats if not var.aval.weak_type)
    return met, among_weak(jaxpr.outvars)


def silently_computing(jaxpr: Any, wanted: Sequence[bool]) -> Any:
    """The jaxpr of the `wanted` outputs, with the same inputs, and without the debug callbacks."""
    silent = jaxpr.replace(eqns=[equation for equation in jaxpr.eqns if equation.outvars])
    return without_dead_code(silent, wanted, kept=True)[0]


def evaluate_alone(jaxpr: Any, inputs: Sequence[Any]) -> list[Any]:
    """`evaluate` for one cell of a sweep: with its calls opened, on no mesh, and safe under `vmap`."""
    if any(_draws_with_rbg(each) or _is_on_a_mesh(each) for each in equations(jaxpr.eqns)):
        return interpret(jaxpr, inputs, functools.partial(_apply_alone, jaxpr))

    def opened(equation: Any, args: list[Any]) -> list[Any]:
        inner = called_jaxpr(equation)
        return as_function(jaxpr, equation)(*args) if inner is None else _call(inner, *args)

    return interpret(jaxpr, inputs, opened, lambda value, _: value)


def _apply_alone(jaxpr: Any, equation: Any, args: list[Any]) -> list[Any]:
    if (inner := called_jaxpr(equation)) is not None:
        return evaluate_alone(inner.jaxpr, [*map(_off_mesh, inner.consts), *args])
    if equation.primitive.name in ("reshard", "sharding_constraint", "mesh_cast", "device_put"):
        return args
    if equation.primitive.name == "shard_map":
        raise ValueError("A run in a sweep has one device to itself, so its loss cannot call shard_map.")
    params = {name: _off_mesh(value) for name, value in equation.params.items()}
    # Tracing an operation anew is the public way to a context that has no mesh.
    context = jax.make_jaxpr(jax.lax.neg)(0.0).eqns[0].ctx
    apply = as_function(jaxpr, equation.replace(params=params, ctx=context))
    # Under vmap, `rbg` draws every cell's numbers from the first cell's key.
    return (jax.custom_batching.sequential_vmap(apply) if _draws_with_rbg(equation) else apply)(*args)


def _off_mesh(value: Any) -> Any:
    """A parameter of an operation, with no mesh in it."""
    if _is_jaxpr(value):
        inner: Any = getattr(value, "jaxpr", value)
        consts = list(map(_off_mesh, getattr(value, "consts", [])))
        closed = jax.make_jaxpr(lambda *args: evaluate_alone(inner, [*consts, *args]))(*map(_shape_of, inner.invars))
        return closed if hasattr(value, "consts") else closed.jaxpr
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


def _shape_of(var: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype)


# The operations of a jaxpr, by kind


@dataclasses.dataclass(frozen=True)
class Elementwise:
    """An operation that acts on each entry alone. Equal ones compute the same."""

    primitive: Any
    params: tuple[tuple[str, Any], ...] = ()

    def __call__(self, *args: Any) -> jax.Array:
        if self.primitive.name in ("select_n", "clamp"):  # The others take a scalar beside an array.
            args = tuple(jnp.broadcast_to(arg, max(map(np.shape, args))) for arg in args)
        return self.primitive.bind(*args, **dict(self.params))

    @property
    def identity(self) -> int | None:
        """The operand that leaves the other as it is."""
        return {"add": 0, "mul": 1}.get(self.primitive.name)

    @property
    def is_cast(self) -> bool:
        return self.primitive.name == "convert_element_type"


ADD, MULTIPLY = Elementwise(jax.lax.add_p), Elementwise(jax.lax.mul_p)


class Reduction(NamedTuple):
    combine: Elementwise
    axes: tuple[int, ...]


class Product(NamedTuple):
    """A matrix product. The first two fields have the axes of the left operand, then those of the right."""

    summed: tuple[Sequence[int], Sequence[int]]
    batch: tuple[Sequence[int], Sequence[int]]
    precision: Any
    dtype: Any

    def __call__(self, left: jax.Array, right: jax.Array) -> jax.Array:
        return jax.lax.dot_general(left, right, (self.summed, self.batch), self.precision, self.dtype)

    def swapped(self) -> "Product":
        """The product with its operands in the other order."""
        precision = self.precision[::-1] if type(self.precision) is tuple else self.precision
        return Product(self.summed[::-1], self.batch[::-1], precision, self.dtype)


class Rearrangement(NamedTuple):
    """It only moves entries about, as `move` does to NumPy arrays."""

    move: Callable[..., Any]
    swaps_two_axes: bool  # it is the transpose of a matrix


class Indices(NamedTuple):
    """Each entry of its result is its own index along `axis`."""

    axis: int


class Window(NamedTuple):
    """It reads or writes a slice. Its last operands, one for each axis, say where that begins."""

    writes: bool


class Operation(NamedTuple):
    """One equation. Its `kind` is None if it is none of the above, or has a side effect."""

    kind: Elementwise | Reduction | Product | Rearrangement | Indices | Window | None
    apply: Callable[..., list[Any]]
    operands: list[jax.ShapeDtypeStruct]
    results: list[jax.ShapeDtypeStruct]


def input_shapes(jaxpr: Any) -> list[jax.ShapeDtypeStruct]:
    """The shape and dtype of each of the `input_variables`."""
    return list(map(_shape_of, input_variables(jaxpr)))


def interpret_operations(
    jaxpr: Any,
    inputs: Sequence[Any],
    apply: Callable[[Operation, list[Any]], Sequence[Any]],
    constant: Callable[[Any, Any], Any] = lambda value, like: jnp.asarray(value, like.dtype),
) -> list[Any]:
    """The outputs of `jaxpr`, with `apply(operation, operands)` for each operation, and its calls opened."""

    def step(equation: Any, args: list[Any]) -> Sequence[Any]:
        if (inner := called_jaxpr(equation)) is not None:
            closure = [constant(value, jax.typeof(value)) for value in inner.consts]
            return interpret_operations(inner.jaxpr, [*closure, *args], apply, constant)
        shapes = list(map(_shape_of, equation.invars)), list(map(_shape_of, equation.outvars))
        return apply(Operation(_kind_of(equation), as_function(jaxpr, equation), *shapes), args)

    return interpret(jaxpr, inputs, step, constant)


def _kind_of(equation: Any) -> Any:
    name, params = equation.primitive.name, equation.params
    if name in _ELEMENTWISE:
        return Elementwise(equation.primitive, tuple(params.items()))
    if name == "add_any":
        return ADD
    if name in _REDUCTIONS:
        return Reduction(Elementwise(_REDUCTIONS[name]), tuple(params["axes"]))
    if name == "dot_general":
        summed, batch = params["dimension_numbers"]
        return Product(summed, batch, params["precision"], equation.outvars[0].aval.dtype)
    if name in ("dynamic_slice", "dynamic_update_slice"):
        return Window(writes=name == "dynamic_update_slice")
    if name == "iota":
        return Indices(params["dimension"])
    if name in _MOVES:
        swaps_two_axes = name == "transpose" and tuple(params["permutation"]) == (1, 0)
        return Rearrangement(functools.partial(_MOVES[name], params), swaps_two_axes)
    return None


_ELEMENTWISE = frozenset(
    """abs add and atan2 ceil clamp convert_element_type cos div eq exp exp2 expm1 floor ge gt integer_pow is_finite
    le log log1p logistic lt max min mul ne neg not one_minus_square or pow rem round rsqrt select_n sign sin
    sqrt square sub tanh xor""".split()  # noqa: SIM905
)
_REDUCTIONS = {
    "reduce_sum": jax.lax.add_p,
    "reduce_prod": jax.lax.mul_p,
    "reduce_max": jax.lax.max_p,
    "reduce_min": jax.lax.min_p,
    "reduce_and": jax.lax.and_p,
    "reduce_or": jax.lax.or_p,
}


def _broadcast(params: dict[str, Any], array: np.ndarray) -> np.ndarray:
    new_axes = tuple(axis for axis in range(len(params["shape"])) if axis not in params["broadcast_dimensions"])
    return np.broadcast_to(np.expand_dims(array, new_axes), params["shape"])


def _slice(params: dict[str, Any], array: np.ndarray) -> np.ndarray:
    strides = params["strides"] or [1] * array.ndim
    return array[tuple(map(slice, params["start_indices"], params["limit_indices"], strides))]


def _pad(params: dict[str, Any], array: np.ndarray, fill: np.ndarray) -> np.ndarray:
    for axis, (low, high, gap) in enumerate(params["padding_config"]):
        size = array.shape[axis]
        array = np.insert(array, [0] * low + list(range(1, size)) * gap + [size] * high, fill, axis)
        array = array.take(range(max(0, -low), array.shape[axis] + min(0, high)), axis)  # negative padding trims
    return array


_MOVES: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda params, *arrays: np.concatenate(arrays, params["dimension"]),
    "copy": lambda params, array: array,
    "pad": _pad,
    "reshape": lambda params, array: np.transpose(array, params["dimensions"] or range(array.ndim)).reshape(
        params["new_sizes"]
    ),
    "rev": lambda params, array: np.flip(array, params["dimensions"]),
    "slice": _slice,
    "split": lambda params, array: np.split(array, np.cumsum(params["sizes"])[:-1], params["axis"]),
    "squeeze": lambda params, array: np.squeeze(array, tuple(params["dimensions"])),
    "stack": lambda params, *arrays: np.stack(arrays, params["axis"]),
    "stop_gradient": lambda params, array: array,
    "transpose": lambda params, array: np.transpose(array, params["permutation"]),
    "unstack": lambda params, array: list(np.moveaxis(array, params["axis"], 0)),
}


# Steering XLA

# Compiler options and fusion hints are no part of XLA's stable interface. Add a minor version of JAX once
# tests/sweeps/engine and the sweep benchmark have passed on it.
STEERED_JAX_VERSIONS = ((0, 10), (0, 11), (0, 12))


def can_steer_xla() -> bool:
    """Are this section's hints known to work with this JAX?"""
    return jax.__version_info__[:2] in STEERED_JAX_VERSIONS


def compile_with_hints(lowered: Any, platform: str, hints: Collection[str]) -> Any:
    """Compile a program that will have one core or one device to itself.

    The hint "quick" puts the time to compile before the time to run. "as written" keeps XLA from simplifying.
    """
    if platform != "cpu" or not can_steer_xla():
        return lowered.compile()
    # The other cores are busy with programs of their own. Sharing out a large `as_one_kernel` also crashes XLA.
    skipped = ["cpu-parallel-task-assigner", *["algsimp"] * ("as written" in hints)]
    options: dict[str, Any] = {
        "xla_disable_hlo_passes": ",".join(skipped),
        "xla_backend_optimization_level": 1,  # LLVM's higher levels take up to half of the time, and gain nothing.
        "xla_cpu_prefer_vector_width": 512,
    }
    if "quick" in hints:
        options["xla_cpu_parallel_codegen_split_count"] = 1
    if "quick" in hints and jax.__version_info__[:2] == (0, 10):
        options["xla_cpu_use_fusion_emitters"] = False
    return lowered.compile(options)


def stored(x: jax.Array) -> jax.Array:
    """`x`, which XLA then writes to memory and does not compute again wherever it is read. It needs "as written".

    XLA does not copy a division, and LLVM then removes this one.
    """
    return jax.lax.div(x, np.ones((), x.dtype))


def as_one_kernel(function: Callable[..., Sequence[jax.Array]], platform: str) -> Callable[..., Sequence[jax.Array]]:
    """Have XLA compile `function(count, ...)` whole for a CPU, in place of dispatching each of its operations."""
    if platform != "cpu":
        return function
    from jax.experimental.xla_metadata import set_xla_metadata

    @jax.jit
    def kernel(count: jax.Array, *args: Any) -> list[jax.Array]:
        # The XLA of JAX 0.10 aborts if such a kernel has an unused argument. So all of them feed a
        # branch that is never taken, which it cannot know: a count is never negative.
        *results, last = function(count, *args)
        firsts = [jax.lax.slice(x, (0,) * x.ndim, (1,) * x.ndim).reshape(()) for x in jax.tree.leaves(args)]
        never = sum(first.astype(jnp.float32) for first in firsts).astype(last.dtype)  # pyrefly: ignore
        return [*results, jnp.where(count < 0, never, last)]

    def tagged(*args: Any) -> list[Any]:
        *results, last = kernel(*args)
        # The tag reaches the call through one of its results.
        return [*results, set_xla_metadata(last, xla_cpu_small_call="true", inlineable="false")]

    return tagged


def is_out_of_memory(error: Exception) -> bool:
    """XLA has no class for this error, and words it differently on each platform."""
    text = str(error).lower()
    return isinstance(error, jax.errors.JaxRuntimeError) and ("resource_exhausted" in text or "out of memory" in text)


def distributed_store() -> Any:
    """The key-value store of the processes that `jax.distributed` has joined."""
    from jax._src.distributed import global_state

    return global_state.client
