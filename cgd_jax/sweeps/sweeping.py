"""`sweep`: a grid of runs, and how each ended."""

import contextlib
import functools
import importlib
import math
import os
import warnings
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal

import jax
import numpy as np

from cgd_jax._core.checks import as_count
from cgd_jax.run import Run
from cgd_jax.sweeps.datasets import OUTPUTS, check_shapes, extra_dims, to_dataset
from cgd_jax.sweeps.engine import hosts
from cgd_jax.sweeps.engine.checkpoint import Checkpoint
from cgd_jax.sweeps.engine.job import GridJob, progress_bar
from cgd_jax.sweeps.engine.layout import CPU_LARGE_GRID, check_fits, sweep_devices, tree_bytes
from cgd_jax.sweeps.engine.program import round_ends
from cgd_jax.sweeps.grid import Axis, read_axes, traced_values
from cgd_jax.sweeps.observers import Observer, for_large_grid, read_observers
from cgd_jax.sweeps.outcomes import last_span
from cgd_jax.sweeps.resolution import check_resolved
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
        backend: How runs step together. "scalar" writes a small step out entry by entry, and falls back to
            "vmap" where it cannot. "auto" takes it where the job repays its compilation.
        tile_size: How many runs step together. The default comes from the device and the run's memory.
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
    options = {"stop_early": stop_early, "backend": backend, "tile_size": tile_size, "progress": progress}
    return sweep_points(make_run, read_axes(grid), {}, steps, observe=observe, checkpoint=checkpoint, **options)


def sweep_points(
    make_run: Callable[..., Run],
    axes: Mapping[str, Axis],
    pointwise: Mapping[str, np.ndarray],
    steps: int,
    *,
    observe: Mapping[str, Any] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    stop_early: bool | None = None,
    backend: str = "auto",
    tile_size: int | None = None,
    progress: bool | None = None,
    traces: dict[tuple[int, ...], tuple[Training, list[Any]]] | None = None,
) -> "xr.Dataset":
    """`sweep`, where `make_run` also takes the `pointwise` settings, which have a value at each point of the grid.

    Calls that differ only in the values of their numeric settings can share one dict of `traces`, which they fill.
    """
    steps, lengths = as_count("steps", steps, least=0), [len(axis.labels) for axis in axes.values()]
    if clashes := [name for name in axes if name in OUTPUTS]:
        raise ValueError(f"Axis {clashes[0]!r} has the name of an output. Rename it: the outputs are {OUTPUTS}.")
    observers = read_observers(observe, {*OUTPUTS, *axes})
    check_fits(cells := math.prod(lengths))
    if cells >= CPU_LARGE_GRID and sweep_devices()[0].platform == "cpu":
        observers = for_large_grid(observers)
    traces = {} if traces is None else traces
    looped = {name: axis.static_values for name, axis in axes.items() if axis.static_values is not None}
    mapped = {name: traced_values(axis.labels) for name, axis in axes.items() if name not in looped}
    ends = round_ends(steps, last_span(steps))

    def prepare(position: tuple[int, ...]) -> GridJob:
        chosen = dict(zip(looped, position, strict=True))
        here = tuple(chosen.get(name, slice(None)) for name in axes)
        points = {name: traced_values(values[here]).ravel() for name, values in pointwise.items()}
        bound = functools.partial(make_run, **{name: looped[name][index] for name, index in chosen.items()})
        if position not in traces:
            traces[position] = _trace(bound, mapped | points, observers, stop_early)
        program, data = traces[position]
        check_resolved(mapped, [*mapped, *points], program)
        return GridJob.prepare(program, (data, np.int32(steps)), mapped, ends, tile_size, backend, points)

    # Every job is traced before any runs, so that a mistake in the last costs no work.
    jobs = [prepare(position) for position in np.ndindex(*map(len, looped.values()))]
    check_shapes(jobs)
    check_fits(cells, tree_bytes(jobs[0].output_shapes))
    dims = extra_dims(jobs[0], observers, axes)
    with hosts.failing_together():
        store = None if checkpoint is None else _open_checkpoint(checkpoint, jobs, axes)
    jobs = [job.compiling(store, part) for part, job in enumerate(jobs)]
    importlib.import_module("xarray")  # It takes as long as a small compilation, and can pass beside it.
    with progress_bar(cells, "runs", progress) as bar:
        parts = [job.run(bar, store, part) for part, job in enumerate(jobs)]
    return to_dataset(parts, axes, [*looped, *mapped], dims, observers, steps)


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
            plain = {name: axis[0].item() for name, axis in axes.items() if name not in traced}
            with contextlib.suppress(TypeError, IndexError):
                Training.of(functools.partial(make_run, **plain), {n: values[n] for n in traced}, observers, None)
                return True
            return False

        if axes and builds_with([]):
            raise TracedAxisError([name for name in axes if not builds_with([name])] or list(axes)) from error
        raise


def _open_checkpoint(path: str | os.PathLike[str], jobs: list[GridJob], axes: Mapping[str, Axis]) -> Checkpoint:
    identities = [job.identity() for job in jobs]
    static = [[name, axis.static_values and axis.labels.astype(str).tolist()] for name, axis in axes.items()]
    digests = [digest for job in jobs for digest in job.tiles.program.result_digests]  # pyrefly: ignore
    identity: dict[str, Any] = {"set of axes": static}
    identity |= {aspect: [each[aspect] for each in identities] for aspect in identities[0]}
    identity["loss, optimiser, observer, precision or stop_early"] = digests
    checkpoint = Checkpoint(path, identity)
    if None in digests:
        cause = "the run gets values from a Python callback, which cannot be checked."
        if checkpoint.has_progress:
            raise ValueError(f"The checkpoint {checkpoint.folder} cannot be resumed: {cause} Delete it to start again.")
        warnings.warn(f"This sweep cannot resume: {cause}", stacklevel=4)
    return checkpoint
