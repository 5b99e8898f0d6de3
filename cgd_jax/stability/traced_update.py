"""An optimiser's `update` as a value that `jax.jit` can take, cut down to what decides the step."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from cgd_jax._core.jax_internals import without_dead_code
from cgd_jax._core.precision import widen, working_dtype
from cgd_jax._core.tracing import Traced, trace_differentiable
from cgd_jax._core.updating import call_update, optimizer_gradient, update_keywords
from cgd_jax.run import LossFn, PyTree


class Point(NamedTuple):
    """The inputs of one call of `update`. `state` lists the leaves of the optimiser's state that can reach a step."""

    grad: PyTree
    state: list[jax.Array]
    params: PyTree
    value: Any
    step: Any

    def keywords(self, value_fn: LossFn) -> dict[str, Any]:
        """What a `Run` offers to `update` here."""
        return update_keywords(value_fn, self.value, self.grad)


class Needs(NamedTuple):
    """What the steps can depend on.

    Attributes:
        leaves: For each leaf of the optimiser's whole state, whether it can reach a step.
        value: The loss's value.
        value_fn: Values of the loss elsewhere, as in a line search.
        half_precision: State that the optimiser rounds to half precision.
    """

    leaves: tuple[bool, ...]
    value: bool
    value_fn: bool
    half_precision: bool = False


def needs(update: Traced) -> Needs:
    """What the steps of a result of `trace_update` can depend on."""
    return update.facts


@jax.jit
def value_and_grad(loss: Traced, params: PyTree, *args: Any) -> tuple[jax.Array, PyTree]:
    """The `value` and the `grad` of a `Point`."""
    value, grad = jax.value_and_grad(loss)(params, *args)
    return value.astype(working_dtype(params)), grad


@jax.jit
def next_update(update: Traced, point: Point, factor: float) -> tuple[PyTree, list[jax.Array]]:
    """The updates and the next state, for this multiple of the gradient."""
    return update(point._replace(grad=optax.tree.scale(factor, point.grad)))


def trace_update(
    optimizer: optax.GradientTransformation,
    opt_state: PyTree,
    params: PyTree,
    keywords_at: Callable[[Point], Mapping[str, Any]],
) -> tuple[Traced, list[jax.Array]]:
    """Trace the optimiser, with half-precision state widened.

    Returns a function from a `Point` to the updates and the next state, and the state of a `Point`. A monitor in the
    chain is no part of either.
    """
    given, structure = jax.tree.flatten(opt_state)
    leaves = [widen(leaf) if is_float(leaf) else jnp.asarray(leaf) for leaf in given]

    # The shift is always zero. It is there to show whether values of the loss reach the step.
    def update(shift: jax.Array, point: Point) -> tuple[PyTree, list[jax.Array]]:
        keywords = dict(keywords_at(point))
        if value_fn := keywords.get("value_fn"):
            keywords["value_fn"] = functools.wraps(value_fn)(lambda *args, **named: value_fn(*args, **named) + shift)
        grad, state = optimizer_gradient(point.grad), structure.unflatten(point.state)
        updates, after = call_update(optimizer, grad, state, point.params, **keywords)
        return _typed_like((updates, jax.tree.leaves(after)), (point.params, point.state))

    zero = np.zeros((), working_dtype(params))
    point = Point(grad=params, state=leaves, params=params, value=zero, step=np.int32(0))
    whole = trace_differentiable(update, zero, point)
    pruned, found = _prune(whole.bind(()))
    given, leaves = (list(itertools.compress(each, found.leaves)) for each in (given, leaves))
    half_precision = any(is_float(leaf) and jnp.result_type(leaf).itemsize < 4 for leaf in given)
    pruned = dataclasses.replace(pruned, facts=found._replace(half_precision=half_precision))
    return pruned.bind([*whole.bound, zero]), leaves


def is_float(leaf: Any) -> bool:
    """Is this a floating-point leaf, and not a counter, a flag or a random key?"""
    return jnp.issubdtype(jnp.result_type(leaf), jnp.floating)


def is_counter(leaf: jax.Array) -> bool:
    return jnp.issubdtype(leaf.dtype, jnp.signedinteger)


def floats(state: list[jax.Array]) -> list[jax.Array]:
    return list(filter(is_float, state))


def with_floats(state: list[jax.Array], values: list[jax.Array]) -> list[jax.Array]:
    """`state` with its floating-point leaves replaced in order."""
    remaining = iter(values)
    return [next(remaining) if is_float(leaf) else leaf for leaf in state]


def _typed_like(tree: PyTree, like: PyTree) -> PyTree:
    # An optimiser may round its state to half precision again, and a loop must carry one type.
    return jax.tree.map(lambda leaf, old: jnp.asarray(leaf, old.dtype) if is_float(old) else leaf, tree, like)


@functools.lru_cache(maxsize=64)
def _prune(program: Traced) -> tuple[Traced, Needs]:
    """The program without the state that no later step can feel, and what is left."""
    updates, state = program.out_shapes
    all_updates = [True] * len(jax.tree.leaves(updates))
    inputs = jax.tree.structure((0, Point(grad=updates, state=state, params=updates, value=0, step=0)))
    live: list[Any] = [False] * len(state)
    while True:
        shift_is_read, is_read = inputs.unflatten(without_dead_code(program.jaxpr, all_updates + live)[1])
        if is_read.state == live:
            break
        live = is_read.state
    kept = jax.tree.leaves((True, Point(grad=all_updates, state=live, params=all_updates, value=True, step=True)))
    jaxpr, _ = without_dead_code(program.jaxpr, all_updates + live, kept)
    out_tree = jax.tree.structure((updates, list(itertools.compress(state, live))))
    found = Needs(leaves=tuple(live), value=is_read.value, value_fn=shift_is_read)
    return dataclasses.replace(program, jaxpr=jaxpr, out_tree=out_tree), found
