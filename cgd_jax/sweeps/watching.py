"""A sweep for the package's own analyses: one observer watches each run and says when to stop it."""

import dataclasses
import functools
import os
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import numpy as np

from cgd_jax.run import Run
from cgd_jax.sweeps.engine import hosts
from cgd_jax.sweeps.engine.blocks import Round
from cgd_jax.sweeps.engine.cells import Cells
from cgd_jax.sweeps.engine.job import Job
from cgd_jax.sweeps.engine.kernels import from_signature, signature
from cgd_jax.sweeps.engine.running import Share, open_sweep
from cgd_jax.sweeps.observers import Observer
from cgd_jax.sweeps.resources import progress_bar
from cgd_jax.sweeps.rounds import round_ends
from cgd_jax.sweeps.training import Training

together = hosts.together

_NAME = "watcher"


def watch(
    make_run: Callable[..., Run],
    observer: Observer,
    settings: Mapping[str, np.ndarray],
    steps: int,
    *,
    common: Collection[str],
    checkpoint: str | os.PathLike[str] | None,
    progress: bool | None,
) -> dict[str, np.ndarray]:
    """Train a run for each row of the `settings`. With several hosts, call this inside `together`.

    Args:
        make_run: Takes one row of each setting. It is traced once for each shape, so it must read nothing else.
        observer: Its result is a dict of arrays. If that has a "stop", the run ends at the first review where it holds.
        settings: Arrays with a row for each run, or one row for all.
        steps: The most steps that a run takes.
        common: The names of the settings with one row that are too large to copy for each run.
        checkpoint: As for `sweep`.
        progress: As for `sweep`.

    Returns:
        The observer's results, and the flat parameters at the `end` and `halfway`, with a row for each run.
    """
    runs = max(map(len, settings.values()))
    training, data = _traced(make_run, observer, signature({name: array[0] for name, array in settings.items()}))
    ends = sorted({*round_ends(steps), steps // 2})
    job = Job(training, _StopRule(), data, (runs,), settings, ends, common, backend="scalar if possible")
    share = Share(job, open_sweep([job], checkpoint, {}))
    share.fit()
    with progress_bar(runs, "runs", progress) as bar:
        return share.run(bar)


@functools.lru_cache(maxsize=32)
def _traced(make_run: Callable[..., Run], observer: Observer, settings: tuple[Any, ...]) -> tuple[Training, list[Any]]:
    def as_arrays(results: dict[str, Any]) -> dict[str, jax.Array]:
        return jax.tree.map(jax.numpy.asarray, results)

    return Training.of(make_run, from_signature(settings), {_NAME: observer}, False, as_arrays)


@dataclasses.dataclass(frozen=True)
class _StopRule:
    """Its memory is the position at the last review in the first half of the steps."""

    def remember(self, cells: Cells) -> Any:
        return cells.position

    def review(self, cells: Cells, memory: Any, ended: Round) -> tuple[Any, np.ndarray]:
        halfway = cells.position if ended.step <= ended.remaining else memory
        if "stop" not in cells.training.observed_shapes[_NAME]:
            return halfway, ~cells.mask
        return halfway, cells.fetch(cells.observe()[_NAME]["stop"])

    def report(self, cells: Cells, memory: Any, last: Round) -> dict[str, Any]:
        return cells.observe()[_NAME] | {"end": cells.position, "halfway": memory}
