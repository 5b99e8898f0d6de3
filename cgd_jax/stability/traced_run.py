"""A run as a value that `jax.jit` can take, with its optimiser cut down to what decides the step."""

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
from cgd_jax._core.linear_step import UpdatePoint, floats, is_float, update_at
from cgd_jax._core.precision import widen, working_dtype
from cgd_jax._core.tracing import Traced, trace_differentiable
from cgd_jax.curvature.products import trace_loss
from cgd_jax.run import PyTree, Run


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
    """What the steps of a result of `trace_optimizer` can depend on."""
    return update.facts


class TracedRun(NamedTuple):
    """A run in float32 at least, and without its monitors. The loss takes the parameters and the step's number."""

    loss: Traced
    update: Traced
    point: UpdatePoint

    @classmethod
    def of(cls, run: Run) -> "TracedRun":
        """The run, not yet `evaluated`."""
        step, params = np.int32(run.step), widen(run.params)
        loss = trace_loss(lambda x, step: run.replace(step=step).value_fn()(x), run.params, step)
        update, state = trace_optimizer(
            run.optimizer, run.opt_state, params, lambda at: at.keywords(lambda x: loss(x, at.step))
        )
        return cls(loss, update, UpdatePoint(None, state, params, None, step))

    def evaluated(self, **changes: Any) -> "TracedRun":
        """The run with these changes to its point, and with the loss and the gradient there."""
        point = self.point._replace(**changes)
        value, grad = _value_and_grad(self.loss, point.params, point.step)
        return self._replace(point=point._replace(value=value, grad=grad))

    def called(self, calls: int = 1) -> "TracedRun":
        """The run after this many calls of the optimiser."""
        run = self
        for _ in range(calls):
            updates, state = next_update(run.update, run.point, 1.0)
            params = add_scaled(run.point.params, 1.0, updates)
            run = run.evaluated(params=params, state=state, step=run.point.step + np.int32(1))
        return run

    def variables(self) -> tuple[PyTree, list[jax.Array]]:
        """The parameters, and the floating-point part of the state."""
        return self.point.params, floats(self.point.state)


add_scaled = jax.jit(optax.tree.add_scale)


@jax.jit
def _value_and_grad(loss: Traced, params: PyTree, step: jax.Array) -> tuple[jax.Array, PyTree]:
    value, grad = jax.value_and_grad(loss)(params, step)
    return value.astype(working_dtype(params)), grad


@jax.jit
def next_update(update: Traced, point: UpdatePoint, factor: float) -> tuple[PyTree, list[jax.Array]]:
    """The updates and the next state, for this multiple of the gradient."""
    return update(point._replace(grad=optax.tree.scale(factor, point.grad)))


def trace_optimizer(
    optimizer: optax.GradientTransformation,
    opt_state: PyTree,
    params: PyTree,
    keywords_at: Callable[[UpdatePoint], Mapping[str, Any]],
) -> tuple[Traced, list[jax.Array]]:
    """Trace the optimiser, with half-precision state widened.

    Returns a function from a point to the updates and the next state, and the leaves of the state that can reach a
    step. A monitor in the chain is no part of either.
    """
    given, structure = jax.tree.flatten(opt_state)
    leaves = [widen(leaf) if is_float(leaf) else jnp.asarray(leaf) for leaf in given]

    # The shift is always zero. It is there to show whether values of the loss reach the step.
    def update(shift: jax.Array, point: UpdatePoint) -> tuple[PyTree, list[jax.Array]]:
        keywords = dict(keywords_at(point))
        if value_fn := keywords.get("value_fn"):
            keywords["value_fn"] = functools.wraps(value_fn)(lambda *args, **named: value_fn(*args, **named) + shift)
        return update_at(optimizer, structure, point, keywords)

    zero = np.zeros((), working_dtype(params))
    point = UpdatePoint(grad=params, state=leaves, params=params, value=zero, step=np.int32(0))
    whole = trace_differentiable(update, zero, point)
    pruned, found = _prune(whole.bind(()))
    given, leaves = (list(itertools.compress(each, found.leaves)) for each in (given, leaves))
    half_precision = any(is_float(leaf) and jnp.result_type(leaf).itemsize < 4 for leaf in given)
    pruned = dataclasses.replace(pruned, facts=found._replace(half_precision=half_precision))
    return pruned.bind([*whole.bound, zero]), leaves


@functools.lru_cache(maxsize=64)
def _prune(program: Traced) -> tuple[Traced, Needs]:
    """The program without the state that no later step can feel, and what is left."""
    updates, state = program.out_shapes
    all_updates = [True] * len(jax.tree.leaves(updates))
    inputs = jax.tree.structure((0, UpdatePoint(grad=updates, state=state, params=updates, value=0, step=0)))
    live: list[Any] = [False] * len(state)
    while True:
        shift_is_read, is_read = inputs.unflatten(without_dead_code(program.jaxpr, all_updates + live)[1])
        if is_read.state == live:
            break
        live = is_read.state
    kept = jax.tree.leaves((True, UpdatePoint(grad=all_updates, state=live, params=all_updates, value=True, step=True)))
    jaxpr, _ = without_dead_code(program.jaxpr, all_updates + live, kept)
    out_tree = jax.tree.structure((updates, list(itertools.compress(state, live))))
    found = Needs(leaves=tuple(live), value=is_read.value, value_fn=shift_is_read)
    return dataclasses.replace(program, jaxpr=jaxpr, out_tree=out_tree), found
