"""`trajectory`: one run, step by step."""

import dataclasses
import functools
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from cgd_jax._core import trees
from cgd_jax._core.checks import as_count
from cgd_jax._core.precision import full_precision, working_dtype
from cgd_jax._core.tracing import Traced
from cgd_jax.run import PyTree, Run
from cgd_jax.sweeps.observers import Final, Reading, own_dims, read_observers
from cgd_jax.sweeps.resources import check_fits, progress_bar, tree_bytes
from cgd_jax.sweeps.stepping import State, trace_result, trace_step
from cgd_jax.sweeps.storage import storable

if TYPE_CHECKING:
    import xarray as xr

_CALL_SECONDS = 0.25  # between chances to interrupt and to move the progress bar
_CALL_BYTES = 2**22
_CALL_ROWS = 2**14


def trajectory(
    run: Run,
    steps: int,
    *,
    observe: Mapping[str, Reading] | None = None,
    every: int = 1,
    progress: bool | None = None,
) -> tuple["xr.Dataset", Run]:
    """Take `steps` steps, and record the run on the way.

    Args:
        run: Where to start.
        steps: How many steps to take. All are taken, even if the run diverges.
        observe: Further records by name, each a function of the `Run` that returns an array.
        every: Record the start, every `every`-th step from there, and the end.
        progress: Whether to show a progress bar. By default one appears after two seconds.

    Returns:
        A dataset over `step` with `loss`, `grad_norm` and what `observe` asks for, and the final `Run`,
        which continues exactly where this one stopped. With minibatches, the loss and the gradient at
        a step are those of the batch that the step uses.

    Example:
        >>> import optax, cgd_jax
        >>> run = cgd_jax.Run(lambda x: x**2, 1.0, optax.sgd(0.25))
        >>> history, final = cgd_jax.trajectory(run, steps=2, observe={"x": lambda run: run.params})
        >>> history.x.values.tolist(), history.loss.values.tolist()
        ([1.0, 0.5, 0.25], [1.0, 0.25, 0.0625])
    """
    import xarray as xr

    if not isinstance(run, Run):
        raise TypeError(f"trajectory takes a cgd_jax.Run, got {type(run).__name__}.")
    steps, every = as_count("steps", steps, least=0), as_count("every", every)
    observers = read_observers(observe, {"step", "loss", "grad_norm"})
    if reductions := [name for name, observer in observers.items() if type(observer) is not Final]:
        raise TypeError(f"observe[{reductions[0]!r}] must be a plain function: a trajectory keeps every reading.")
    # As an array, the step is data and not a part of the program, so a continued run compiles nothing.
    start = dataclasses.replace(run, step=jnp.asarray(run.step, jnp.int32))
    with full_precision(unless_chosen=True):
        state, train, closure = trace_step(start)
        readings = {name: trace_result(name, observer, start, state, None) for name, observer in observers.items()}
    recorder = _Recorder(train, tuple((name, read) for name, (read, _) in readings.items()))
    closures = closure, {name: closure for name, (_, closure) in readings.items()}
    check_fits(steps // every + 2, tree_bytes(recorder.row))
    marks = np.append(np.arange(0, steps, every), steps)
    state, records = _record(recorder, closures, state, steps, every, progress)
    variables = {
        name: (["step", *own_dims(name, records[name].ndim - 1)], storable(records[name]))
        for name in ("loss", "grad_norm", *observers)
    }
    final = run.replace(params=state.params, opt_state=state.opt_state, step=run.step + steps)
    return xr.Dataset(variables, {"step": int(run.step) + marks}), final


@dataclasses.dataclass(frozen=True)
class _Recorder:
    """A step, and what to read before it. Equal recorders share compiled code."""

    train: Traced
    readings: tuple[tuple[str, Traced], ...]

    @property
    def row(self) -> dict[str, jax.ShapeDtypeStruct]:
        stepped = self.train.out_shapes
        dtype = working_dtype(stepped.grad)
        shapes = {name: read.out_shapes for name, read in self.readings}
        return {"loss": stepped.loss, "grad_norm": jax.ShapeDtypeStruct((), dtype), **shapes}


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _run_chunk(recorder: _Recorder, rows: int, thinned: bool, closures: PyTree, state: State, clock: jax.Array) -> Any:
    """Take the steps from `first` up to `last`, and record the one at `mark` and every `every`-th after it."""
    first, last, mark, every = clock
    closure, reading_closures = closures
    empty = jax.tree.map(lambda cell: jnp.zeros(cell.shape, cell.dtype), recorder.row)

    def step(taken: jax.Array, carry: tuple[State, PyTree]) -> tuple[State, PyTree]:
        state, records = carry
        stepped = recorder.train(closure, state, taken)

        def read() -> dict[str, jax.Array]:
            observed = {name: each(reading_closures[name], state, taken) for name, each in recorder.readings}
            return {"loss": stepped.loss, "grad_norm": trees.norm(stepped.grad), **observed}

        if thinned:  # the spare last row takes the writes of the steps in between
            due = (taken - mark) % every == 0
            index = jnp.where(due, (taken - mark) // every, rows)
            values = lax.cond(due, read, lambda: empty)
        else:
            index, values = taken - mark, read()
        write = functools.partial(lax.dynamic_update_index_in_dim, index=index, axis=0, allow_negative_indices=False)
        return stepped.state, jax.tree.map(write, records, values)

    records = jax.tree.map(lambda cell: jnp.broadcast_to(cell, (rows + 1, *cell.shape)), empty)
    return lax.fori_loop(first, last, step, (state, records))


def _record(
    recorder: _Recorder, closures: PyTree, state: State, steps: int, every: int, progress: bool | None
) -> tuple[State, dict[str, np.ndarray]]:
    """Every step goes through one compiled loop, so that where a run is cut cannot change its rounding."""
    rows = int(np.clip(_CALL_BYTES // tree_bytes(recorder.row), 1, _CALL_ROWS))
    chunk = functools.partial(_run_chunk, recorder, rows, every > 1, jax.tree.map(jnp.asarray, closures))
    parts, first, length = [], 0, 16
    with progress_bar(steps, "steps", progress) as bar:
        while first < steps:
            began = time.perf_counter()
            last = min(steps, first + length, first + rows * every)
            mark = first + -first % every  # the next multiple
            state, records = chunk(state, np.array([first, last, min(mark, steps), every], np.int32))
            recorded = len(range(mark, last, every))
            parts.append({name: np.asarray(array)[:recorded].copy() for name, array in records.items()})
            bar.update(last - first)
            length = max(16, int((last - first) * _CALL_SECONDS / (time.perf_counter() - began)))
            first = last
    _, records = chunk(state, np.array([steps, steps + 1, steps, every], np.int32))
    parts.append({name: np.asarray(array)[:1] for name, array in records.items()})
    return state, jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)
