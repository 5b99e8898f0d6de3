"""The fractal boundary of trainability (Sohl-Dickstein, 2024), over the two layers' rates of a tanh network.

The paper's network has --width=16, which takes about fifty times as long.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import output
import xarray as xr
from absl import app, flags
from scipy import ndimage

from cgd_jax import Run, plots, sweep
from cgd_jax.cli.counts import define_count

WIDTH = define_count("width", 4, "The inputs, and the hidden units.")
SIDE = define_count("side", 256, "The cells along each side of a map.", least=32)
STEPS = define_count("steps", 100, "The steps of each run.")
ZOOMS = define_count("zooms", 2, "How many times to zoom in.", least=0)
SEED = flags.DEFINE_integer("seed", 0, "The seed of the network and its data.")
ZOOM = 16


def trainability(window: np.ndarray, side: int, width: int, steps: int, seed: int) -> xr.Dataset:
    """Whether the loss ends below its start, between the `window`'s least and greatest rate for each layer."""
    rng, rows = np.random.default_rng(seed), width * (width + 1)  # as many as there are parameters
    X, y, *start = (rng.normal(size=shape) for shape in [(rows, width), rows, (width, width), width])

    def loss(params: list[jax.Array]) -> jax.Array:
        return jnp.mean((jnp.tanh(X @ params[0] * (2 / width) ** 0.5) @ params[1] / width - y) ** 2)

    def make_run(input_rate: jax.Array, output_rate: jax.Array) -> Run:
        return Run(loss, start, optax.partition({0: optax.sgd(input_rate), 1: optax.sgd(output_rate)}, [0, 1]))

    grid = {"input_rate": np.geomspace(*window[0], side), "output_rate": np.geomspace(*window[1], side)}
    result = sweep(make_run, grid, steps)
    for name in grid:
        result[name].attrs["long_name"] = f"rate of the {name.removesuffix('_rate')} layer"
    labels = {"flag_values": np.int8([0, 1]), "flag_meanings": "trains fails"}
    return result.assign(fails=(~(result.loss < result.start_loss)).astype(np.int8).assign_attrs(labels))


def box_dimension(inside: np.ndarray) -> float:
    """Minus the slope, in logarithms, of the number of boxes that the set's boundary crosses against their size."""
    corners = np.stack([inside[1:, 1:], inside[1:, :-1], inside[:-1, 1:], inside[:-1, :-1]])
    cells = np.argwhere(corners.any(axis=0) != corners.all(axis=0))
    if not len(cells):
        return np.nan
    sizes = 2 ** np.arange(int(np.log2(len(inside))) - 2)  # at least eight boxes a side
    return -np.polyfit(np.log(sizes), np.log([len(np.unique(cells // size, axis=0)) for size in sizes]), 1)[0]


def next_window(fails: xr.DataArray) -> np.ndarray:
    """The part of a map that is most evenly split. To choose the roughest part would raise the dimension."""
    size = max(2, len(fails) // ZOOM)
    share = ndimage.uniform_filter(fails.values.astype(float), size + 1, origin=-(size // 2))[:-size, :-size]
    corner = np.unravel_index(np.abs(share - 0.5).argmin(), share.shape)
    return np.array([fails[dim][[first, first + size]] for dim, first in zip(fails.dims, corner, strict=True)])


def main(_: list[str]) -> None:
    jax.config.update("jax_enable_x64", True)
    figure, axes = plots.subplots(1, ZOOMS.value + 1, size=(4.2, 3.8), squeeze=False)
    window, maps = np.array([[1.0, 1e4], [3.0, 30.0]]), []
    for level, ax in enumerate(axes[0]):
        maps.append(trainability(window, SIDE.value, WIDTH.value, STEPS.value, SEED.value).fails)
        title = f"zoom {ZOOM**level:,}×: dimension {box_dimension(maps[-1].values):.2f}"
        print(title)
        plots.label_map(maps[-1], ax, legend=False).set_title(title)
        window = next_window(maps[-1])
        if level < ZOOMS.value:
            ax.plot(window[0, [0, 1, 1, 0, 0]], window[1, [0, 0, 1, 1, 0]], color="black", linewidth=1.2)
    plots.label_legend(maps, axes[0, 0])
    maps = [each.rename({dim: f"{dim}_{level}" for dim in each.dims}) for level, each in enumerate(maps)]
    output.save("dynamics_fractal", figure, xr.Dataset({f"fails_{level}": each for level, each in enumerate(maps)}))


if __name__ == "__main__":
    app.run(main)
