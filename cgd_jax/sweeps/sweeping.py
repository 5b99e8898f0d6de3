"""`sweep`: a grid of runs, and how each ended."""

import contextlib
import dataclasses
import functools
import importlib
import math
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal

import jax
import numpy as np

from cgd_jax._core.checks import as_count, check_choice
from cgd_jax.run import Run
from cgd_jax.sweeps.datasets import OUTPUTS, check_shapes, extra_dims, result_bytes, to_dataset
from cgd_jax.sweeps.engine import hosts
from cgd_jax.sweeps.engine.backends import BACKENDS
from cgd_jax.sweeps.engine.job import Job
from cgd_jax.sweeps.engine.layout import Layout
from cgd_jax.sweeps.engine.running import Share, open_sweep
from cgd_jax.sweeps.grid import Axis, read_axes, traced_values
from cgd_jax.sweeps.observers import Observer, for_grid, read_observers
from cgd_jax.sweeps.outcomes import Judge
from cgd_jax.sweeps.resolution import check_resolved
from cgd_jax.sweeps.resources import check_fits, progress_bar
from cgd_jax.sweeps.rounds import last_span, round_ends
from cgd_jax.sweeps.training import Training

if TYPE_CHECKING:
    import xarray as xr


class TracedAxisError(TypeError):
    """A run cannot be built while these `axes` are traced, though it can from plain numbers."""

    def __init__(self, axes: list[str], remedy: str = "wrap the axis in cgd_jax.Static") -> None:
        self.axes = axes
        super().__init__(
            f"The run needs {' and '.join(map(repr, axes))} as a plain number, as for a shape or an `if`, but a "
            f"numeric axis is traced. To pass each value as it is, {remedy}. For the peak of an optax schedule, "
            "it is faster to scale a schedule whose peak is 1: `lambda count: peak * schedule(count)`."
        )


def sweep(
    make_run: Callable[..., Run],
    grid: Mapping[str, Any],
    steps: int,
    *,
    observe: Mapping[str, Any] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    stop_early: bool | None = None,
    backend: Literal["auto", "scalar", "vmap"] = "auto",
    tile_size: int | None = None,
    progress: bool | None = None,
) -> "xr.Dataset":
    """Train one run at every point of a grid, on all devices, and say how each ended.

    Args:
        make_run: Takes one keyword for each axis, and returns a `Run`.
        grid: The axes by name. Numbers are vmapped, so `make_run` sees them as traced scalars, and
            integers stay integers. Strings, booleans and `Static` axes reach it as they are.
        steps: The most steps that a run takes.
        observe: Further outputs by name: a function of the `Run`, one wrapped in `Max`, `Min`, `Mean` or
            `History`, or any other `Observer`.
        checkpoint: A folder for the sweep's progress. The same call resumes from it.
        stop_early: Whether a run ends once its state repeats. By default it does, unless it has
            minibatches or a step counter, with which it could move again. Divergence always ends it.
        backend: How runs step together. "scalar" writes a small step out entry by entry. Where it cannot, it
            warns and falls back to "vmap". "auto" takes it where the job repays its compilation.
        tile_size: How many runs step together. The default comes from the device and the run. A tile that does
            not fit in memory is halved until it does.
        progress: Whether to show a progress bar. By default one appears after two seconds.

    Returns:
        A dataset over the grid's axes, with `outcome` (an `Outcome`), `steps` (where the run stopped),
        the `loss` and `grad_norm` there, the `start_loss`, and what `observe` asks for.

    Example:
        >>> import optax, cgd_jax
        >>> def make_run(eta):
        ...     return cgd_jax.Run(lambda x: x**2, 1.0, optax.sgd(eta))
        >>> result = cgd_jax.sweep(make_run, {"eta": [0.25, 1.0, 1.5]}, steps=200)
        >>> result.outcome.astype(str).values.tolist()
        ['converged', 'periodic', 'diverged']
    """
    with hosts.together():
        axes = read_axes(grid)
        sweeper = Sweeper(make_run, steps, observe, stop_early=stop_early, backend=backend, tile_size=tile_size)
        return sweeper.run(axes, checkpoint=checkpoint, progress=progress)


@dataclasses.dataclass
class Sweeper:
    """Sweeps of one `make_run`, which may differ in the values of their numeric settings. It is traced only once."""

    make_run: Callable[..., Run]
    steps: int
    observe: Mapping[str, Any] | None
    stop_early: bool | None = None
    backend: str = "auto"
    tile_size: int | None = None
    _traces: dict[tuple[int, ...], tuple[Training, list[Any]]] = dataclasses.field(default_factory=dict)
    _layouts: dict[int, Layout] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        self.steps = as_count("steps", self.steps, least=0)
        self.tile_size = None if self.tile_size is None else as_count("tile_size", self.tile_size)
        check_choice("backend", self.backend, BACKENDS)

    def run(
        self,
        axes: Mapping[str, Axis],
        pointwise: Mapping[str, np.ndarray] | None = None,
        *,
        checkpoint: str | os.PathLike[str] | None = None,
        progress: bool | None = None,
    ) -> "xr.Dataset":
        """The sweep over `axes`. `make_run` also takes the `pointwise` settings, which have a value in each cell."""
        if clashes := [name for name in axes if name in OUTPUTS]:
            raise ValueError(f"Axis {clashes[0]!r} has the name of an output. Rename it: the outputs are {OUTPUTS}.")
        check_fits(cells := math.prod(len(axis.labels) for axis in axes.values()))
        observers = for_grid(read_observers(self.observe, {*OUTPUTS, *axes}), cells)
        static = {name: axis for name, axis in axes.items() if axis.static_values is not None}
        # Every job is traced before any runs, so that a mistake in the last costs no work.
        positions = np.ndindex(*(len(axis.labels) for axis in static.values()))
        jobs = [self._job(axes, dict(zip(static, at, strict=True)), pointwise or {}, observers) for at in positions]
        check_shapes([job.training for job in jobs])
        check_fits(cells, result_bytes(jobs[0].training, self.steps))
        dims = extra_dims(jobs[0].training, axes)
        names = [[name, axis.static_values and axis.labels.astype(str).tolist()] for name, axis in axes.items()]
        store = open_sweep(jobs, checkpoint, {"set of axes": names})
        shares = [Share(job, store, part, self._layouts.get(part)) for part, job in enumerate(jobs)]
        self._layouts = self._layouts or {share.part: share.layout for share in shares}
        importlib.import_module("xarray")  # It takes as long as a small compilation, and can pass beside it.
        for share in shares:
            share.fit()
        with progress_bar(cells, "runs", progress) as bar:
            parts = [share.run(bar) for share in shares]
        order = [*static, *(name for name in axes if name not in static)]
        return to_dataset(parts, axes, order, dims, jobs[0].training.histories, self.steps)

    def _job(
        self,
        axes: Mapping[str, Axis],
        chosen: Mapping[str, int],
        pointwise: Mapping[str, np.ndarray],
        observers: Mapping[str, Observer],
    ) -> Job:
        """The job for the `chosen` position on each static axis."""
        mapped = {name: traced_values(axis.labels) for name, axis in axes.items() if name not in chosen}
        values = dict(zip(mapped, np.meshgrid(*mapped.values(), indexing="ij", sparse=True), strict=True))
        here = tuple(chosen.get(name, slice(None)) for name in axes)
        values |= {name: traced_values(np.asarray(array[here])) for name, array in pointwise.items()}
        if (position := tuple(chosen.values())) not in self._traces:
            settings = {name: (axes[name].static_values or [])[index] for name, index in chosen.items()}
            make_run = functools.partial(self.make_run, **settings)
            self._traces[position] = _trace(make_run, values, observers, self.stop_early)
        training, data = self._traces[position]
        check_resolved(mapped, list(values), training)
        grid, ends = tuple(map(len, mapped.values())), round_ends(self.steps, last_span(self.steps))
        return Job(training, Judge(), data, grid, values, ends, backend=self.backend, tile_size=self.tile_size)


def _trace(
    make_run: Callable[..., Run],
    axes: Mapping[str, np.ndarray],
    observers: Mapping[str, Observer],
    stop_early: bool | None,
) -> tuple[Training, list[Any]]:
    # Weakly typed, like the Python numbers that they stand for: a rate must not widen float32 parameters.
    values = {name: jax.ShapeDtypeStruct((), axis.dtype, weak_type=True) for name, axis in axes.items()}
    try:
        return Training.of(make_run, values, observers, stop_early)
    except (TypeError, IndexError) as error:

        def builds_with(traced: list[str]) -> bool:
            plain = {name: axis.flat[0].item() for name, axis in axes.items() if name not in traced}
            with contextlib.suppress(TypeError, IndexError):
                Training.of(functools.partial(make_run, **plain), {n: values[n] for n in traced}, observers, None)
                return True
            return False

        if axes and builds_with([]):
            raise TracedAxisError([name for name in axes if not builds_with([name])] or list(axes)) from error
        raise
