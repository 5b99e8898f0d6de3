"""The two passes of an analysis, as programs for the sweep engine.

Every run takes the first. Only the few that neither converge nor diverge repeat their second half in the
other, so that the rest never pay for a Lyapunov exponent and a period.
"""

import dataclasses
import math
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cgd_jax.diagonal import attractor, tracking
from cgd_jax.diagonal.model import Weights
from cgd_jax.diagonal.setting import Setting
from cgd_jax.sweeps.engine.arrays import Array, namespace
from cgd_jax.sweeps.engine.cells import Cells
from cgd_jax.sweeps.engine.checkpoint import Checkpoint
from cgd_jax.sweeps.engine.job import GridJob, progress_bar
from cgd_jax.sweeps.engine.program import CellFunction, Log, Program, Round, round_ends

MOST_PADDED = 2**14  # runs
CLOSED_FORM_SIZES = (32, 2**9, MOST_PADDED)  # one sample of two features is cheap to run, and slow to compile


class Batch(NamedTuple):
    """Runs along a first axis. An array that all of them share has one row."""

    setting: Setting
    weights: Any  # (runs, 2, features), or (runs, 2, 1) if all features start alike

    @property
    def size(self) -> int:
        return max(map(len, jax.tree.leaves(self)))

    def take(self, rows: Any) -> "Batch":
        """The runs at `rows`."""
        first = slice(1) if np.ndim(rows) else 0
        return jax.tree.map(lambda array: array[rows if len(array) > 1 else first], self)


class _Pass:
    """The base of the two programs. Each computes all its outputs in one function of a cell."""

    shares_counters = True
    outputs: Callable[..., dict[str, jax.Array]]

    @property
    def logs(self) -> Mapping[str, Log]:
        return {}

    @property
    def mapped(self) -> list[CellFunction]:
        return [self.outputs]


@dataclasses.dataclass(frozen=True)
class _Descent(_Pass):
    """The first pass. Between reviews it keeps each cell's weights at the halfway point, where the second starts."""

    warm_start: bool

    def start(self, data: Any, values: Mapping[str, jax.Array]) -> Any:
        setting, start = data[0].take(values["run"])
        weights = Weights(*jnp.broadcast_to(start, (2, setting.X.shape[1])))
        return setting, (weights, tracking.start_record(setting, self.warm_start))

    def step(self, constants: Setting, carry: Any, step: jax.Array) -> Any:
        weights, record = carry
        # The state that is left is recorded, not the one reached, since the step computes its residual anyway.
        return constants.descend(weights), tracking.observe(constants, record, weights, step)

    def outputs(self, setting: Setting, carry: Any, step: jax.Array) -> dict[str, jax.Array]:  # pyrefly: ignore
        weights, record = carry
        return tracking.summary(setting, tracking.observe(setting, record, weights, step), step)

    def output_shapes(self, shapes_of: Callable[[CellFunction], Any]) -> dict[str, jax.ShapeDtypeStruct]:
        weights = shapes_of(lambda _, carry, step: jnp.stack(carry[0]))
        return shapes_of(self.outputs) | {"weights": weights, "halfway": weights}

    def remember(self, cells: Cells) -> Array:
        return namespace(cells.steps).stack(cells.carry[0], 1)

    def review(self, cells: Cells, ended: Round) -> tuple[Array, Array]:
        outputs = cells.map(self.outputs)
        halfway = self.remember(cells) if ended.step <= ended.remaining else cells.memory
        return halfway, outputs["settled"] | outputs["diverged"]

    def report(self, cells: Cells, steps: int) -> dict[str, Array]:
        return cells.map(self.outputs) | {"weights": self.remember(cells), "halfway": cells.memory}


@dataclasses.dataclass(frozen=True)
class _SecondHalf(_Pass):
    def start(self, data: Any, values: Mapping[str, jax.Array]) -> Any:
        batch, steps = data
        setting, halfway = batch.take(values["run"])
        return (setting, steps), attractor.start_observing(setting, Weights(*halfway), steps)

    def step(self, constants: Any, carry: attractor.Observed, step: jax.Array) -> attractor.Observed:
        setting, steps = constants
        return attractor.observe_step(setting, carry, step, steps)

    def outputs(self, constants: Any, carry: attractor.Observed, step: jax.Array) -> dict[str, jax.Array]:  # pyrefly: ignore
        return attractor.results(constants[0], carry, step)

    def output_shapes(self, shapes_of: Callable[[CellFunction], Any]) -> dict[str, jax.ShapeDtypeStruct]:
        return shapes_of(self.outputs)

    def remember(self, cells: Cells) -> None:
        return None

    def review(self, cells: Cells, ended: Round) -> tuple[None, Array]:
        return None, namespace(cells.steps).isnan(cells.carry.weights.plus[:, 0])

    def report(self, cells: Cells, steps: int) -> dict[str, Array]:
        return cells.map(self.outputs)


def run_batch(
    batch: Batch, steps: int, warm_start: bool, checkpoint: str | os.PathLike[str] | None, progress: bool | None
) -> dict[str, np.ndarray]:
    """The outputs of both passes, with one row for each run. Those of the second are NaN where it was skipped."""
    descent = _prepare(_Descent(warm_start), batch, sorted({*round_ends(steps), steps // 2}))
    store = None if checkpoint is None else Checkpoint(checkpoint, descent.identity() | {"model": descent.tiles.digest})

    def finish(job: GridJob, count: int, part: int) -> dict[str, np.ndarray]:
        with progress_bar(count, "unsettled runs" if part else "runs", progress) as bar:
            return {name: values[:count] for name, values in job.compiling(store, part).run(bar, store, part).items()}

    runs = finish(descent, batch.size, part=0)
    halfway = runs.pop("halfway")
    runs |= {name: np.full(batch.size, np.nan) for name in ("period", "lyapunov", "doubled")}
    rows = np.flatnonzero(~runs["diverged"] & ~runs["settled"])
    if len(rows):
        rest = Batch(batch.take(rows).setting, halfway[rows])
        for name, values in finish(_prepare(_SecondHalf(), rest, round_ends(steps - steps // 2)), len(rows), 1).items():
            runs[name][rows] = values
    return runs


def _prepare(program: Program, batch: Batch, ends: list[int]) -> GridJob:
    batch = _padded(batch)
    arguments = program, (batch, np.int32(ends[-1])), {"run": np.arange(batch.size, dtype=np.int32)}, ends
    job = GridJob.prepare(*arguments, backend="scalar")
    # Spare lanes would cost as much as real runs.
    return GridJob.prepare(*arguments, batch.size, "scalar") if batch.size < job.layout.tile_size else job


def _padded(batch: Batch) -> Batch:
    """`batch` in one of a few standard shapes, filled with runs that end at once, since each shape is compiled."""
    count, has_closed_form = batch.size, tracking.has_closed_form(batch.setting.X)
    if count > MOST_PADDED:
        return batch
    size = (
        next(size for size in CLOSED_FORM_SIZES if size >= count)
        if has_closed_form
        else 2 ** math.ceil(math.log2(count))
    )
    X, *rest = batch.setting
    *rest, weights = (np.resize(array, (size, *array.shape[1:])) for array in (*rest, batch.weights))
    weights[count:] = np.nan
    return Batch(Setting(np.resize(X, (size, *X.shape[1:])) if has_closed_form else X, *rest), weights)
