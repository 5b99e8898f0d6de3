"""A user's `make_run` as a program for the engine."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from cgd_jax._core.precision import full_precision, working_dtype
from cgd_jax._core.tracing import Traced, trace
from cgd_jax.run import PyTree, Run
from cgd_jax.sweeps import outcomes, reviews
from cgd_jax.sweeps.engine.cells import Cells
from cgd_jax.sweeps.engine.program import CellFunction, Log, Round
from cgd_jax.sweeps.engine.replay import replay
from cgd_jax.sweeps.observers import History, Observer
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
    """Train, observe and judge one run. It holds traces only, so it equals any that computes the same."""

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
                result, result_closure = trace_result(name, observer, run, state, record)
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
        functions = [self.setup, self.train, *(function for each in self.observers for function in each[1:3])]
        settings = self.has_batches, self.stops_at_rest, [(each.name, each.every) for each in self.observers]
        return [*(function.result_digest for function in functions), str(settings)]

    @property
    def shares_counters(self) -> bool:
        # The runs that have come to rest are advanced together once more, to judge them.
        return not (self.depends_on_time and self.stops_at_rest)

    @property
    def logs(self) -> dict[str, Log]:
        return {
            each.name: Log(each.every, lambda carry, number=number: carry.records[number][0])
            for number, each in enumerate(self.observers)
            if each.every is not None
        }

    @property
    def mapped(self) -> list[CellFunction]:
        return [self.loss_and_grad, self.observed] if self.observers else [self.loss_and_grad]

    def output_shapes(self, shapes_of: Callable[[CellFunction], PyTree]) -> dict[str, jax.ShapeDtypeStruct]:
        stepped = self.train.out_shapes
        dtypes = {"outcome": jnp.int8, "steps": jnp.int32, "grad_norm": working_dtype(stepped.grad)}
        shapes = {name: jax.ShapeDtypeStruct((), dtype) for name, dtype in dtypes.items()}
        return (
            shapes
            | dict.fromkeys(("loss", "start_loss"), stepped.loss)
            | {each.name: each.result.out_shapes for each in self.observers}
        )

    def start(self, data: PyTree, values: Mapping[str, jax.Array]) -> tuple[Closures, Carry]:
        closure, steps = data
        return replay(self.setup, closure, values, steps)

    def step(self, closures: Closures, carry: Carry, step: jax.Array) -> Carry:
        parts = zip(self.observers, closures.updates, carry.records, strict=True)
        records = [replay(each.update, closure, record, carry.state, step) for each, closure, record in parts]
        return Carry(replay(self.train, closures.step, carry.state, step).state, records)

    def loss_and_grad(self, closures: Closures, carry: Carry, step: jax.Array) -> tuple[jax.Array, PyTree]:
        return replay(self.train, closures.step, carry.state, step, wanted=Stepped(False, True, True, False))[1:3]

    def updates(self, closures: Closures, carry: Carry, step: jax.Array) -> PyTree:
        return replay(self.train, closures.step, carry.state, step, wanted=Stepped(False, False, False, True)).updates

    def observed(self, closures: Closures, carry: Carry, step: jax.Array) -> dict[str, jax.Array]:
        parts = zip(self.observers, closures.results, carry.records, strict=True)
        return {each.name: replay(each.result, closure, record, carry.state, step) for each, closure, record in parts}

    def remember(self, cells: Cells) -> reviews.Memory:
        return reviews.first_memory(cells)

    def review(self, cells: Cells, ended: Round) -> tuple[reviews.Memory, Any]:
        return reviews.review(cells, ended)

    def report(self, cells: Cells, steps: int) -> dict[str, Any]:
        return outcomes.judge(cells, steps) | (cells.map(self.observed) if self.observers else {})
