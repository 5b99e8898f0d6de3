"""A user's `make_run` as a program for the engine."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from cgd_jax._core import jax_internals
from cgd_jax._core.precision import full_precision, widen
from cgd_jax._core.tracing import Traced, trace
from cgd_jax.run import PyTree, Run
from cgd_jax.sweeps.observers import History, Observer, one_array
from cgd_jax.sweeps.stepping import State, Stepped, trace_result, trace_step, trace_update


class Closures(NamedTuple):
    """The arrays that the traced functions read."""

    step: list[Any]
    updates: list[list[Any]]
    results: list[list[Any]]


class Carry(NamedTuple):
    state: State
    records: list[PyTree]


class TracedObserver(NamedTuple):
    name: str
    update: Traced
    result: Traced
    every: int | None  # for a history


@dataclasses.dataclass(frozen=True)
class Training:
    """Train and observe one run. It holds traces only, so it equals any that computes the same."""

    setup: Traced  # from the grid point and the steps, to the closures and the first carry
    train: Traced
    observers: tuple[TracedObserver, ...]
    has_batches: bool
    depends_on_time: bool  # through minibatches or a step counter
    stops_at_rest: bool

    @classmethod
    def of(
        cls,
        make_run: Callable[..., Run],
        values: Mapping[str, jax.ShapeDtypeStruct],
        observers: Mapping[str, Observer],
        stop_early: bool | None,
        check_result: Callable[[Any], PyTree] = one_array,
    ) -> tuple["Training", list[Any]]:
        """The program, and the arrays that `make_run` closed over."""
        found: dict[str, Any] = {}

        # Tracing the step inside `make_run`'s trace turns what it closes over into plain values. So what
        # `make_run` computes, such as data from a seed, is computed once and not at every step.
        def setup(values: Mapping[str, jax.Array], steps: jax.Array) -> tuple[Closures, Carry]:
            run = make_run(**values)
            if not isinstance(run, Run):
                raise TypeError(f"make_run must return a cgd_jax.Run, got {type(run).__name__}.")
            state, train, closure = trace_step(run)
            closures, carry, traced = Closures(closure, [], []), Carry(state, []), []
            for name, observer in observers.items():
                record, update, update_closure = trace_update(name, observer, run, state, steps)
                result, result_closure = trace_result(name, observer, run, state, record, check_result)
                traced.append(
                    TracedObserver(name, update, result, observer.every if isinstance(observer, History) else None)
                )
                closures.updates.append(update_closure)
                closures.results.append(result_closure)
                carry.records.append(record)
            has_counter = any(not jnp.issubdtype(leaf.dtype, jnp.inexact) for leaf in jax.tree.leaves(state))
            has_batches = run.batch_fn is not None
            found.update(
                train=train,
                observers=tuple(traced),
                has_batches=has_batches,
                depends_on_time=has_batches or has_counter,
            )
            return closures, carry

        with full_precision(unless_chosen=True):
            traced, data = trace(setup, dict(values), jax.ShapeDtypeStruct((), jnp.int32))
        may_stop = not found["depends_on_time"] if stop_early is None else bool(stop_early)
        stops_at_rest = may_stop and not any(observer.needs_whole_run for observer in observers.values())
        return cls(traced, **found, stops_at_rest=stops_at_rest), data

    @property
    def result_digests(self) -> list[str | None]:
        """What the program computes, in terms that hold in any process. None stands for a callback."""
        functions = [
            self.setup,
            self.train,
            *(function for each in self.observers for function in (each.update, each.result)),
        ]
        settings = self.has_batches, self.stops_at_rest, [(each.name, each.every) for each in self.observers]
        return [*(function.result_digest for function in functions), str(settings)]

    @property
    def shares_counters(self) -> bool:
        # The runs that have come to rest are advanced together once more, to judge them.
        return not (self.depends_on_time and self.stops_at_rest)

    @property
    def histories(self) -> dict[str, int]:
        """The steps between the rows of each observer that keeps a history."""
        return {each.name: each.every for each in self.observers if each.every is not None}

    @property
    def observed_shapes(self) -> dict[str, PyTree]:
        """The result of each observer. Of a history, it is one row."""
        return {each.name: each.result.out_shapes for each in self.observers}

    @property
    def epsilon(self) -> float:
        """The machine epsilon of the coarsest parameter."""
        return max(float(jnp.finfo(leaf.dtype).eps) for leaf in jax.tree.leaves(self.train.out_shapes.state.params))

    def rings(self, carry: Carry) -> dict[str, Any]:
        """The buffer that holds the latest rows of each history."""
        pairs = zip(self.observers, carry.records, strict=True)
        return {each.name: record.ring for each, record in pairs if each.every is not None}

    def start(self, data: PyTree, values: Mapping[str, jax.Array]) -> tuple[Closures, Carry]:
        closure, steps = data
        return _replay(self.setup, closure, values, steps)

    def step(self, closures: Closures, carry: Carry, step: jax.Array) -> Carry:
        parts = zip(self.observers, closures.updates, carry.records, strict=True)
        records = [_replay(each.update, closure, record, carry.state, step) for each, closure, record in parts]
        return Carry(_replay(self.train, closures.step, carry.state, step).state, records)

    def measure(self, closures: Closures, carry: Carry, step: jax.Array, batches: jax.Array) -> tuple[PyTree, ...]:
        """The loss, the gradient and the update, as their means over the next `batches` batches if there are any."""

        def on_batch(ahead: Any) -> tuple[PyTree, ...]:
            wanted = Stepped(state=False, loss=True, grad=True, updates=True)
            found = _replay(self.train, closures.step, carry.state, step + ahead, wanted=wanted)
            return found.loss, found.grad, found.updates

        def add_batch(ahead: jax.Array, means: tuple[PyTree, ...]) -> tuple[PyTree, ...]:
            return jax.tree.map(
                lambda mean, new: mean + widen(new) / batches.astype(mean.dtype), means, on_batch(ahead)
            )

        if not self.has_batches:
            return on_batch(0)
        shapes = self.train.out_shapes
        zeros = widen(jax.tree.map(jnp.zeros_like, (shapes.loss, shapes.grad, shapes.updates)))
        loss, grad, updates = jax.lax.fori_loop(jnp.int32(0), batches, add_batch, zeros)
        return loss.astype(shapes.loss.dtype), grad, updates

    def observed(self, closures: Closures, carry: Carry, step: jax.Array) -> dict[str, jax.Array]:
        parts = zip(self.observers, closures.results, carry.records, strict=True)
        return {each.name: _replay(each.result, closure, record, carry.state, step) for each, closure, record in parts}


def _replay(function: Traced, closure: Sequence[Any], *args: PyTree, wanted: PyTree = True) -> PyTree:
    """`function(closure, *args)` for one cell: on one device, and with no part in any other cell.

    `wanted` is a prefix of the outputs. Those under a False are None, and are not computed.
    """
    flags = jax.tree.leaves(jax.tree.broadcast(wanted, function.out_shapes))
    # A debug callback should fire in a training step, and not in a review.
    jaxpr = function.jaxpr if all(flags) else jax_internals.silently_computing(function.jaxpr, flags)
    outputs = iter(jax_internals.evaluate_alone(jaxpr, [*closure, *jax.tree.leaves(args)]))
    return function.out_tree.unflatten([jnp.asarray(next(outputs)) if flag else None for flag in flags])
