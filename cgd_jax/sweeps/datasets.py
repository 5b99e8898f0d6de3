"""The outputs of a sweep as an xarray dataset."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from cgd_jax.sweeps.grid import Axis
from cgd_jax.sweeps.labels import with_words
from cgd_jax.sweeps.observers import own_dims
from cgd_jax.sweeps.outcomes import Outcome
from cgd_jax.sweeps.resources import tree_bytes
from cgd_jax.sweeps.storage import storable
from cgd_jax.sweeps.training import Training

if TYPE_CHECKING:
    import xarray as xr

OUTPUTS = ("outcome", "steps", "loss", "grad_norm", "start_loss")


def check_shapes(trainings: list[Training]) -> None:
    for name in trainings[0].observed_shapes:
        shapes = {training.observed_shapes[name].shape for training in trainings}
        if len(shapes) > 1:
            raise ValueError(f"observe[{name!r}] changes its shape along a static axis: {sorted(shapes)}.")


def result_bytes(training: Training, steps: int) -> int:
    """The size of one cell's outputs."""
    rows = {name: steps // every + 1 for name, every in training.histories.items()}
    observed = [rows.get(name, 1) * tree_bytes(shape) for name, shape in training.observed_shapes.items()]
    return len(OUTPUTS) * tree_bytes(training.train.out_shapes.loss) + sum(observed)


def extra_dims(training: Training, axes: Mapping[str, Axis]) -> dict[str, list[str]]:
    """Each output's dimensions after the grid's. Histories share `step` if they are thinned alike."""
    are_alike = len(set(training.histories.values())) == 1
    dims: dict[str, list[str]] = {name: [] for name in OUTPUTS}
    for name, shape in training.observed_shapes.items():
        time = ["step" if are_alike else f"{name}_step"] if name in training.histories else []
        dims[name] = time + own_dims(name, shape.ndim)
        if clashes := [dim for dim in dims[name] if dim in axes or dim in training.observed_shapes]:
            raise ValueError(f"{clashes[0]!r} is the name of a dimension of observe[{name!r}]. Rename it.")
    return dims


def to_dataset(
    parts: list[dict[str, np.ndarray]],
    axes: Mapping[str, Axis],
    order: list[str],
    dims: Mapping[str, list[str]],
    histories: Mapping[str, int],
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
        if name in histories:
            coords[extra[0]] = np.arange(0, steps + 1, histories[name])
    variables["outcome"].attrs = Outcome.attributes()
    return with_words(xr.Dataset(variables, coords, {"max_steps": steps}))
