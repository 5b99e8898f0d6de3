"""The derivative of an optimiser's step. Verdicts, critical rates, edge ratios and Lyapunov exponents all use this one.

The optimiser's state is a list of leaves. Only the floating-point ones have a derivative, so counters are held.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from cgd_jax._core import PyTree
from cgd_jax._core.updating import call_update, optimizer_gradient, update_keywords

Leaves = list[jax.Array]


class UpdatePoint(NamedTuple):
    """The inputs of one call of an optimiser's `update`."""

    grad: PyTree
    state: Leaves
    params: PyTree
    value: Any
    step: Any

    def keywords(self, value_fn: Callable[[PyTree], jax.Array]) -> dict[str, Any]:
        """What a `Run` offers to `update` here."""
        return update_keywords(value_fn, self.value, self.grad)


Update = Callable[[UpdatePoint], tuple[PyTree, Leaves]]


class Linearized(NamedTuple):
    """The updates and the next state, and their derivatives along a tangent. `d_floats` is that of `floats(state)`."""

    updates: PyTree
    state: Leaves
    d_updates: PyTree
    d_floats: Leaves


def update_at(
    optimizer: optax.GradientTransformation, structure: Any, point: UpdatePoint, keywords: Mapping[str, Any]
) -> tuple[PyTree, Leaves]:
    """The updates and the next state, in the dtypes of the point. `structure` is that of the optimiser's state."""
    opt_state = structure.unflatten(point.state)
    updates, after = call_update(optimizer, optimizer_gradient(point.grad), opt_state, point.params, **keywords)
    # An optimiser may round its state to half precision again, and a loop must carry one type.
    return jax.tree.map(_typed_like, (updates, jax.tree.leaves(after)), (point.params, point.state))


def linearize_update(update: Update, point: UpdatePoint, **tangents: PyTree) -> Linearized:
    """`update` at the point, and its derivative along tangents of any of `grad`, `state`, `params` and `value`."""
    start = point._replace(state=floats(point.state))

    def moved(changes: dict[str, PyTree]) -> tuple[tuple[PyTree, Leaves], Leaves]:
        there = start._replace(**changes)
        updates, state = update(there._replace(state=with_floats(point.state, there.state)))
        return (updates, floats(state)), state

    primals = {name: getattr(start, name) for name in tangents}
    (updates, _), slopes, state = jax.jvp(moved, (primals,), (tangents,), has_aux=True)
    return Linearized(updates, state, *slopes)


def linearize_step(
    value_fn: Callable[[PyTree], jax.Array], update: Update, at: UpdatePoint, d_params: PyTree, d_floats: Leaves
) -> tuple[Linearized, PyTree]:
    """The same for a whole step, in which the loss and the gradient follow the parameters. Also returns δ(gradient)."""
    (value, grad), (d_value, d_grad) = jax.jvp(jax.value_and_grad(value_fn), (at.params,), (d_params,))
    point = at._replace(value=value, grad=grad)
    return linearize_update(update, point, grad=d_grad, state=d_floats, params=d_params, value=d_value), d_grad


def is_float(leaf: Any) -> bool:
    """Is this a floating-point leaf, and not a counter, a flag or a random key?"""
    return jnp.issubdtype(jnp.result_type(leaf), jnp.floating)


def floats(state: Leaves) -> Leaves:
    """The floating-point leaves."""
    return list(filter(is_float, state))


def with_floats(state: Leaves, values: Leaves) -> Leaves:
    """`state` with its floating-point leaves replaced in order."""
    remaining = iter(values)
    return [next(remaining) if is_float(leaf) else leaf for leaf in state]


def _typed_like(leaf: jax.Array, old: jax.Array) -> jax.Array:
    return jnp.asarray(leaf, old.dtype) if is_float(old) else leaf
