"""The two passes of an analysis, as programs for the sweep engine.

Every run takes the first. Only the few that neither converge nor diverge repeat their second half in the
other, so that the rest never pay for a tangent and a search for cycles.
"""

import dataclasses
import math
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cgd_jax.diagonal import attractor, tracking
from cgd_jax.diagonal.model import Weights
from cgd_jax.diagonal.setting import Setting
from cgd_jax.sweeps.checkpoint import Checkpoint
from cgd_jax.sweeps.engine import GridJob, progress_bar
from cgd_jax.sweeps.program import Cell, Program, Round, round_ends

MOST_PADDED = 2**14  # runs
TINY_SIZES = (32, 2**9, MOST_PADDED)  # one sample of two features is cheap to run, and slow to compile

Review = tuple[Cell, jax.Array, dict[str, jax.Array]]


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


@dataclasses.dataclass(frozen=True)
class _Descent:
    """A cell's memory holds its weights at the halfway point."""

    warm: bool

    def start(self, data: Any, values: Mapping[str, jax.Array]) -> Cell:
        setting, start = data[0].take(values["run"])
        weights = Weights(*jnp.broadcast_to(start, (2, setting.X.shape[1])))
        return Cell(setting, (weights, tracking.start_record(setting, self.warm)), jnp.stack(weights))

    def step(self, constants: Setting, carry: Any, step: jax.Array) -> Any:
        weights, record = carry
        # The state that is left is recorded, not the one reached, since the step computes its residual anyway.
        return constants.descend(weights), tracking.observe(constants, record, weights, step)

    def review(self, cell: Cell, ended: Round) -> Review:
        setting, (weights, record), halfway = cell
        halfway = jnp.where(ended.step <= ended.remaining, jnp.stack(weights), halfway)
        outputs = tracking.summary(setting, tracking.observe(setting, record, weights, ended.step), ended.step)
        outputs |= {"weights": jnp.stack(weights), "halfway": halfway}
        return cell._replace(memory=halfway), outputs["settled"] | outputs["diverged"], outputs


@dataclasses.dataclass(frozen=True)
class _SecondHalf:
    def start(self, data: Any, values: Mapping[str, jax.Array]) -> Cell:
        batch, steps = data
        setting, halfway = batch.take(values["run"])
        return Cell((setting, steps), attractor.start_watch(setting, Weights(*halfway)), ())

    def step(self, constants: Any, carry: attractor.Watch, step: jax.Array) -> attractor.Watch:
        setting, steps = constants
        return attractor.watch_step(setting, carry, step, steps)

    def review(self, cell: Cell, ended: Round) -> Review:
        return cell, jnp.isnan(cell.carry.weights.plus[0]), attractor.findings(cell.carry, ended.step)


def run_batch(
    batch: Batch, steps: int, warm: bool, checkpoint: str | os.PathLike[str] | None, progress: bool | None
) -> dict[str, np.ndarray]:
    """The outputs of both passes, with one row for each run. Those of the second are NaN where it was skipped."""
    descent = _prepare(_Descent(warm), batch, sorted({*round_ends(steps), steps // 2}))
    store = None if checkpoint is None else Checkpoint(checkpoint, descent.identity())

    def finish(job: GridJob, count: int, part: int) -> dict[str, np.ndarray]:
        with progress_bar(count, "unsettled runs" if part else "runs", progress) as bar:
            return {name: values[:count] for name, values in job.run(bar, store, part).items()}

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
    job = GridJob.prepare(*arguments, None)
    # Spare lanes would cost as much as real runs.
    return GridJob.prepare(*arguments, batch.size) if batch.size < job.layout.tile_size else job


def _padded(batch: Batch) -> Batch:
    """`batch` in one of a few standard shapes, filled with runs that end at once, since each shape is compiled."""
    count, is_tiny = batch.size, tracking.is_tiny(batch.setting.X)
    if count > MOST_PADDED:
        return batch
    size = next(size for size in TINY_SIZES if size >= count) if is_tiny else 2 ** math.ceil(math.log2(count))
    X, *rest = batch.setting
    *rest, weights = (np.resize(array, (size, *array.shape[1:])) for array in (*rest, batch.weights))
    weights[count:] = np.nan
    return Batch(Setting(np.resize(X, (size, *X.shape[1:])) if is_tiny else X, *rest), weights)
