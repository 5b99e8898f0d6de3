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
from cgd_jax.diagonal.regimes import has_settled
from cgd_jax.diagonal.setting import Setting
from cgd_jax.sweeps.checkpoint import Checkpoint
from cgd_jax.sweeps.engine import GridJob, progress_bar
from cgd_jax.sweeps.program import Cell, Program, Round, round_ends

Review = tuple[Cell, jax.Array, dict[str, jax.Array]]


class Batch(NamedTuple):
    """Runs along a first axis. An array that all of them share has one row."""

    setting: Setting
    weights: Any  # (runs, 2, features), or (runs, 2, 1) if all features start alike

    def take(self, rows: Any) -> "Batch":
        """The runs at `rows`."""
        return jax.tree.map(lambda array: array[rows if len(array) > 1 else np.zeros(np.ndim(rows) * (1,), int)], self)


def _read(data: tuple[Batch, jax.Array], values: Mapping[str, jax.Array]) -> tuple[Setting, jax.Array, Weights]:
    batch, steps = data
    setting, weights = batch.take(values["run"])
    return setting, steps, Weights(*jnp.broadcast_to(weights, (2, setting.X.shape[1])))


@dataclasses.dataclass(frozen=True)
class _Descent:
    warm: bool

    def start(self, data: Any, values: Mapping[str, jax.Array]) -> Cell:
        setting, steps, weights = _read(data, values)
        return Cell((setting, steps), tracking.start_progress(setting, weights, self.warm), ())

    def step(self, constants: Any, carry: tracking.Progress, step: jax.Array) -> tracking.Progress:
        setting, steps = constants
        return tracking.advance(setting, carry, step, steps)

    def review(self, cell: Cell, ended: Round) -> Review:
        return cell, *tracking.summary(cell.constants[0], cell.carry, ended.step)


@dataclasses.dataclass(frozen=True)
class _SecondHalf:
    def start(self, data: Any, values: Mapping[str, jax.Array]) -> Cell:
        setting, steps, weights = _read(data, values)
        return Cell((setting, steps), attractor.start_watch(setting, weights), ())

    def step(self, constants: Any, carry: attractor.Watch, step: jax.Array) -> attractor.Watch:
        setting, steps = constants
        return attractor.watch_step(setting, carry, step, steps)

    def review(self, cell: Cell, ended: Round) -> Review:
        return cell, jnp.isnan(cell.carry.weights.plus[0]), attractor.findings(cell.carry, ended.step)


def run_batch(
    batch: Batch, steps: int, warm: bool, checkpoint: str | os.PathLike[str] | None, progress: bool | None
) -> dict[str, np.ndarray]:
    """The outputs of `tracking.summary` and `attractor.findings`, with one row for each run."""
    count = max(map(len, jax.tree.leaves(batch)))
    descent = _prepare(_Descent(warm), batch, count, steps)
    store = None if checkpoint is None else Checkpoint(checkpoint, descent.identity())
    with progress_bar(count, "runs", progress) as bar:
        runs = descent.run(bar, store)
    halfway = runs.pop("halfway")
    runs |= {"period": np.full(count, np.nan), "lyapunov": np.full(count, np.nan), "doubled": np.zeros(count, bool)}
    rows = np.flatnonzero(~runs["diverged"] & ~has_settled(runs))
    if len(rows) and steps:
        # Each number of runs would be compiled anew, so it is rounded up with runs that end at once.
        padded = np.resize(rows, _ceil_power_of_two(len(rows)))
        weights = halfway[padded]
        weights[len(rows) :] = np.nan
        job = _prepare(_SecondHalf(), Batch(batch.take(padded).setting, weights), len(padded), steps - steps // 2)
        with progress_bar(len(padded), "unsettled runs", progress) as bar:
            for name, values in job.run(bar, store, part=1).items():
                runs[name][rows] = values[: len(rows)]
    return runs


def _prepare(program: Program, batch: Batch, count: int, steps: int) -> GridJob:
    arguments = program, (batch, np.int32(steps)), {"run": np.arange(count, dtype=np.int32)}, round_ends(steps)
    job = GridJob.prepare(*arguments, None)
    if count < job.layout.tile_size:  # spare lanes would cost as much as real runs
        return GridJob.prepare(*arguments, _ceil_power_of_two(count))
    return job


def _ceil_power_of_two(count: int) -> int:
    return 2 ** math.ceil(math.log2(count))
