"""Walking and interpreting jaxprs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

_CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}


def equations(outer: Iterable[Any]) -> Iterator[Any]:
    """These equations, and all those nested in them."""
    for equation in outer:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from equations(inner.eqns)


def uses_primitive(outer: Iterable[Any], *names: str) -> bool:
    """Does one of these equations, or one nested in them, apply a primitive of one of these names?"""
    return any(equation.primitive.name in names for equation in equations(outer))


def called_jaxpr(equation: Any) -> Any:
    """The closed jaxpr that `equation` merely calls, or None."""
    return equation.params[_CALLS[equation.primitive.name]] if equation.primitive.name in _CALLS else None


def interpret(
    jaxpr: Any,
    inputs: Sequence[Any],
    apply: Callable[[Any, list[Any]], Sequence[Any]],
    literal: Callable[[Any, Any], Any] = lambda value, aval: jnp.asarray(value, aval.dtype),
) -> list[Any]:
    """The outputs of `jaxpr`, with `apply(equation, operands)` for each of its equations."""
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

    def read(var: Any) -> Any:
        return literal(var.val, var.aval) if isinstance(var, core.Literal) else values[var]

    for equation in jaxpr.eqns:
        values.update(zip(equation.outvars, apply(equation, list(map(read, equation.invars))), strict=True))
    return list(map(read, jaxpr.outvars))


def as_function(jaxpr: Any, equation: Any) -> Callable[..., list[Any]]:
    """One equation of `jaxpr`, from its operands to its results."""
    inputs = [core.Var(var.aval) for var in equation.invars]
    alone = jaxpr.replace(constvars=[], invars=inputs, outvars=equation.outvars, eqns=[equation.replace(invars=inputs)])
    return lambda *args: list(jax.core.eval_jaxpr(alone, [], *args))
