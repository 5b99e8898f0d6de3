"""A run's step and its observers, traced as functions of the run's state."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from cgd_jax._core.tracing import Traced, trace
from cgd_jax.run import PyTree, Run, step_and_updates
from cgd_jax.sweeps.observers import Observer, one_array

_TAKEN = jax.ShapeDtypeStruct((), jnp.int32)


class State(NamedTuple):
    """The part of a `Run` that a step changes."""

    params: PyTree
    opt_state: PyTree


class Stepped(NamedTuple):
    """The state after a step, and what led to it."""

    state: Any  # a `State`
    loss: Any
    grad: PyTree
    updates: PyTree


def trace_step(run: Run) -> tuple[State, Traced, list[Any]]:
    """The run's state, its step as a function of that and of the steps taken, and the arrays that the step reads."""

    def step(state: State, taken: jax.Array) -> Stepped:
        (after, loss, grad), updates = step_and_updates(_resume(run, state, taken), _cached_value_and_grad)
        # `apply_updates` would broadcast an update, but a review compares the two entry by entry.
        updates = jax.tree.map(lambda update, w: jnp.broadcast_to(update, w.shape), updates, state.params)
        return Stepped(State(after.params, after.opt_state), loss, grad, updates)

    return _trace_for_a_loop(step, State(run.params, run.opt_state), lambda stepped: stepped.state)


def trace_update(name: str, observer: Observer, run: Run, state: State, steps: jax.Array) -> Any:
    """The observer's first record, its update of a record given the state and the steps taken, and what that reads."""

    def update(record: PyTree, state: State, taken: jax.Array) -> PyTree:
        return observer.update(record, _resume(run, state, taken))

    with _blamed_on(name):
        return _trace_for_a_loop(update, observer.init(run, steps), lambda record: record, state)


def trace_result(
    name: str, observer: Observer, run: Run, state: State, record: PyTree, check: Callable[[Any], PyTree] = one_array
) -> tuple[Traced, list[Any]]:
    """The observer's result as a function of its record, the state and the steps taken, and what that reads."""

    def result(record: PyTree, state: State, taken: jax.Array) -> PyTree:
        return check(observer.result(record, _resume(run, state, taken)))

    with _blamed_on(name):
        return trace(result, record, state, _TAKEN)


def _cached_value_and_grad(value_fn: Callable[[PyTree], jax.Array]) -> Callable[[PyTree], tuple[jax.Array, PyTree]]:
    """`jax.value_and_grad`, which is most of the time of a trace, done once for all losses with the same trace."""

    def value_and_grad(params: PyTree) -> tuple[jax.Array, PyTree]:
        loss, closure = trace(value_fn, params)
        differentiate = _differentiate if loss.has_custom_derivative else _differentiate_once
        return differentiate(loss, closure, params)

    return value_and_grad


def _differentiate(loss: Traced, closure: list[Any], params: PyTree) -> tuple[jax.Array, PyTree]:
    return jax.value_and_grad(loss, argnums=1)(closure, params)


_differentiate_once = jax.jit(_differentiate, static_argnums=0, inline=True)


def _resume(run: Run, state: State, taken: jax.Array) -> Run:
    return run.replace(params=state.params, opt_state=state.opt_state, step=run.step + taken)


def _trace_for_a_loop(
    function: Callable[..., PyTree], state: PyTree, state_of: Callable[[PyTree], PyTree], *others: PyTree
) -> tuple[PyTree, Traced, list[Any]]:
    """Trace `function`, with `state` in the dtypes that it returns: a float32 rate widens bfloat16 momentum."""
    state = jax.tree.map(jnp.asarray, state)
    traced, closure = trace(function, state, *others, _TAKEN)
    before, after = jax.tree.leaves(state), jax.tree.leaves(state_of(traced.out_shapes))
    if (old := [leaf.shape for leaf in before]) != (new := [leaf.shape for leaf in after]):
        raise ValueError(f"An update must keep the shapes of its state, but they went from {old} to {new}.")
    if any(old.dtype != new.dtype for old, new in zip(before, after, strict=True)):
        state = jax.tree.map(lambda old, new: old.astype(new.dtype), state, state_of(traced.out_shapes))
        traced, closure = trace(function, state, *others, _TAKEN)
    return state, traced, closure


@contextlib.contextmanager
def _blamed_on(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"This arose in observe[{name!r}].")
        raise
