"""A user's `make_run` as a program for the engine."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from cgd_jax.run import PyTree, Run, take_step
from cgd_jax.sweeps import outcomes
from cgd_jax.sweeps.observers import Final, History, Mean, read_array
from cgd_jax.sweeps.outcomes import Outcome, Probe
from cgd_jax.sweeps.program import Cell, Round
from cgd_jax.tracing import Traced, exact_products, trace


class State(NamedTuple):
    """The part of a `Run` that a step changes."""

    params: PyTree
    opt_state: PyTree


def resume(run: Run, state: State, taken: jax.Array) -> Run:
    """`run` in `state`, `taken` steps later."""
    return dataclasses.replace(run, params=state.params, opt_state=state.opt_state, step=run.step + taken)


def trace_step(run: Run) -> tuple[State, Traced, list[Any]]:
    """The run's state, and its step as a function of the state and the number of steps taken.

    The step returns the next state, the loss and the gradient, and reads the arrays returned last.
    """

    def step(state: State, taken: jax.Array) -> tuple[State, jax.Array, PyTree]:
        after, loss, grad = take_step(resume(run, state, taken))
        return State(after.params, after.opt_state), loss, grad

    state = State(run.params, jax.tree.map(jnp.asarray, run.opt_state))
    function, closure = trace(step, state, jnp.int32(0))
    # A step can widen the state, as a float32 rate does to bfloat16 momentum. A loop cannot.
    after = function.out_shapes[0]
    if any(old.dtype != new.dtype for old, new in zip(jax.tree.leaves(state), jax.tree.leaves(after), strict=True)):
        state = jax.tree.map(lambda old, new: old.astype(new.dtype), state, after)
        function, closure = trace(step, state, jnp.int32(0))
    return state, function, closure


@dataclasses.dataclass(frozen=True)
class Training:
    """Train, observe and judge one run. It holds traces only, so it equals any that computes the same."""

    setup: Traced  # grid point -> the first state, and the arrays that the step and the observers read
    train: Traced
    observers: tuple[tuple[str, Any], ...]  # each a `Final` or its like, whose `read` is traced
    history_steps: int
    timed: bool  # whether a step depends on the time, through minibatches or a counter
    stops_at_rest: bool

    @classmethod
    def of(
        cls,
        make_run: Callable[..., Run],
        values: Mapping[str, jax.ShapeDtypeStruct],
        observers: Mapping[str, Final],
        steps: int,
        stop_early: bool | None,
    ) -> tuple["Training", list[Any]]:
        """The program, and the data that it needs."""
        found: dict[str, Any] = {}

        # Tracing the step inside `make_run`'s trace turns what it closes over into plain values. So what
        # `make_run` computes, such as data from a seed, is computed once and not at every step.
        def setup(values: Mapping[str, jax.Array]) -> tuple[State, list[Any], dict[str, list[Any]]]:
            run = make_run(**values)
            if not isinstance(run, Run):
                raise TypeError(f"make_run must return a cgd_jax.Run, got {type(run).__name__}.")
            state, train, closure = trace_step(run)
            readings = {name: trace_reading(name, observer, run, state) for name, observer in observers.items()}
            found.update(train=train, readings=readings, timed=run.batch_fn or outcomes.has_counter(state.opt_state))
            return state, closure, {name: closure for name, (_, closure) in readings.items()}

        with exact_products():
            traced, data = trace(setup, dict(values))
        kinds = {type(observer) for observer in observers.values()}
        program = cls(
            traced,
            found["train"],
            tuple(
                (name, dataclasses.replace(observers[name], read=read)) for name, (read, _) in found["readings"].items()
            ),
            steps if History in kinds else 0,
            bool(found["timed"]),
            not kinds & {Mean, History} and (not found["timed"] if stop_early is None else stop_early),
        )
        return program, data

    def start(self, data: PyTree, values: Mapping[str, jax.Array]) -> Cell:
        state, *closures = self.setup(data, values)
        records = {name: each.begin(each.read.out_shapes, self.history_steps) for name, each in self.observers}
        past = outcomes.no_past(*state)
        # A timed run can pause between moves, as under MultiSteps, so one step cannot show that it is still.
        longest_move = jnp.zeros((), past.scales.dtype) if self.timed else None
        return Cell(closures, (state, records, longest_move), past)

    def step(self, constants: PyTree, carry: PyTree, step: jax.Array) -> PyTree:
        (closure, closures), (state, records, longest_move) = constants, carry
        records = {
            name: each.add(records[name], functools.partial(each.read, closures[name], state, step), step)
            for name, each in self.observers
        }
        after, _, _ = self.train(closure, state, step)
        if longest_move is not None:
            longest_move = jnp.maximum(longest_move, outcomes.distance(after.params, state.params))
        return after, records, longest_move

    def review(self, cell: Cell, ended: Round) -> tuple[Cell, jax.Array, dict[str, jax.Array]]:
        (closure, closures), (state, records, longest_move) = cell.constants, cell.carry
        after, loss, grad = self.train(closure, state, ended.step)
        _, _, nudged_grad = self.train(closure, state._replace(params=outcomes.nudge(state.params)), ended.step)
        probe = Probe(state.params, state.opt_state, loss, grad, after.params, nudged_grad, longest_move)
        outcome, settled, past = outcomes.judge(probe, cell.memory, ended)
        finished = (outcome == Outcome.diverged) | (self.stops_at_rest & settled & (outcome != Outcome.undecided))
        outputs = {"outcome": outcome, "steps": ended.step, "loss": loss, "grad_norm": outcomes.norm(grad)}
        for name, each in self.observers:
            outputs[name] = each.end(records[name], each.read(closures[name], state, ended.step), ended.step)
        return Cell(cell.constants, (state, records, optax.tree.zeros_like(longest_move)), past), finished, outputs


def trace_reading(name: str, observer: Final, run: Run, state: State) -> tuple[Traced, list[Any]]:
    """What the observer reads, as a function of the state and the number of steps taken."""
    return trace(lambda state, taken: read_array(name, observer.read, resume(run, state, taken)), state, jnp.int32(0))
