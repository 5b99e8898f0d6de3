"""The outputs of a sweep as an xarray dataset."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from cgd_jax.sweeps.engine.job import GridJob
from cgd_jax.sweeps.grid import Axis
from cgd_jax.sweeps.labels import with_words
from cgd_jax.sweeps.observers import History, Observer, own_dims
from cgd_jax.sweeps.outcomes import Outcome
from cgd_jax.sweeps.storage import storable

if TYPE_CHECKING:
    import xarray as xr

OUTPUTS = ("outcome", "steps", "loss", "grad_norm", "start_loss")


def check_shapes(jobs: list[GridJob]) -> None:
    for name in jobs[0].output_shapes:
        shapes = {job.output_shapes[name].shape for job in jobs}
        if len(shapes) > 1:
            raise ValueError(f"observe[{name!r}] changes its shape along a static axis: {sorted(shapes)}.")


def extra_dims(job: GridJob, observers: Mapping[str, Observer], axes: Mapping[str, Axis]) -> dict[str, list[str]]:
    """Each output's dimensions after the grid's. Histories share `step` if they are thinned alike."""
    strides = {observer.every for observer in observers.values() if isinstance(observer, History)}
    dims = {}
    for name in [*OUTPUTS, *observers]:
        time = ["step" if len(strides) == 1 else f"{name}_step"] if isinstance(observers.get(name), History) else []
        dims[name] = time + own_dims(name, job.output_shapes[name].ndim - len(time))
        if clashes := [dim for dim in dims[name] if dim in axes or dim in observers]:
            raise ValueError(f"{clashes[0]!r} is the name of a dimension of observe[{name!r}]. Rename it.")
    return dims


def to_dataset(
    parts: list[dict[str, np.ndarray]],
    axes: Mapping[str, Axis],
    order: list[str],
    dims: Mapping[str, list[str]],
    observers: Mapping[str, Observer],
    steps: int,
) -> "xr.Dataset":
    import xarray as xr

    coords = {name: axis.labels for name, axis in axes.items()}
    grid = tuple(len(coords[name]) for name in order)
    variables = {}
    for name, extra in dims.items():
        values = parts[0][name] if len(parts) == 1 else np.stack([part[name] for part in parts])
        values = values.reshape(grid + values.shape[values.ndim - len(extra) :])
        variables[name] = xr.Variable(order + extra, storable(values)).transpose(*axes, *extra)
        if isinstance(observer := observers.get(name), History):
            coords[extra[0]] = np.arange(0, steps + 1, observer.every)
    variables["outcome"].attrs = Outcome.attributes()
    return with_words(xr.Dataset(variables, coords, {"max_steps": steps}))
