"""What minibatches and depth do to the diagonal network's regimes, and to its recovery of a sparse vector."""

import jax
import jax.numpy as jnp
import numpy as np
import output
import xarray as xr
from absl import app, flags

from cgd_jax import Run, count_labels, diagonal, plots, sweep
from cgd_jax.cli.counts import define_count
from cgd_jax.plots.ticks import set_log_scale

SAMPLES = define_count("samples", 10, "n.", least=2)
FEATURES = define_count("features", 30, "d.", least=2)
BATCH_SIZE = define_count("batch_size", 4, "The samples in a minibatch.")
DEPTH = define_count("depth", 3, "The depth that is compared with 2.", least=3)
SIZE = flags.DEFINE_float("size", 1e-4, "α to the power of the depth, which sets the scale of β at the start.")
SEEDS = define_count("seeds", 10, "How many Gaussian data sets.")
STEPS = define_count("steps", 4000, "The steps of each run.")
ENDS = {"fits": 0, "fits_at_the_edge": 1, "no_fit": 2, "diverged": 3}
TITLES = {"level": "ηS at the end", "error": "error ‖β − β*‖"}


def variant(depth: int, batch_size: int | None) -> xr.Dataset:
    """Runs on 2-sparse problems over rates and seeds: how each ends, its ηS there, and its error."""
    X = np.random.default_rng(0).normal(size=(SEEDS.value, SAMPLES.value, FEATURES.value))
    beta_star = np.r_[1.0, -1.0, np.zeros(FEATURES.value - 2)]

    def make_run(eta: jax.Array, seed: jax.Array) -> Run:
        data, options = jnp.asarray(X)[seed], {"depth": depth, "batch_size": batch_size, "key": jax.random.key(seed)}
        return diagonal.make_run(data, data @ beta_star, eta=eta, alpha=SIZE.value ** (1 / depth), **options)

    grid = {"eta": np.geomspace(0.05, 1.6, 21), "seed": np.arange(SEEDS.value)}
    result = sweep(
        make_run, grid, STEPS.value, observe={"w": lambda run: jnp.stack([run.params.plus, run.params.minus])}
    )
    diverged = (result.outcome == "diverged").values
    w = np.where(diverged[..., None, None], 0, result.w.values)
    miss = w[..., 0, :] ** depth - w[..., 1, :] ** depth - beta_star
    # Features near zero converge too slowly for a strict test, but a cycle's residual is far above 1%.
    fits = np.linalg.norm(np.einsum("snd,esd->esn", X, miss), axis=-1) < 0.01 * np.linalg.norm(X @ beta_star, axis=-1)
    kernel = np.einsum("snd,esd,smd->esnm", X, (w ** (2 * depth - 2)).sum(axis=-2), X) * depth**2 / (2 * SAMPLES.value)
    level = grid["eta"][:, None] * np.linalg.eigvalsh(kernel)[..., -1]  # ηS, wherever the residual is zero
    end = np.select([diverged, ~fits, level > 1.8], [ENDS["diverged"], ENDS["no_fit"], ENDS["fits_at_the_edge"]])
    labels = {"flag_values": np.int8([*ENDS.values()]), "flag_meanings": " ".join(ENDS)}
    values = {"level": level, "error": np.linalg.norm(miss, axis=-1)}
    data = xr.Dataset({name: (list(grid), np.where(fits, each, np.nan)) for name, each in values.items()}, grid)
    return data.assign(end=(list(grid), end.astype(np.int8), labels))


def main(_: list[str]) -> None:
    settings = [(depth, size) for depth in (2, DEPTH.value) for size in (None, BATCH_SIZE.value)]
    names = [f"depth {depth}, {f'batches of {size}' if size else 'full batch'}" for depth, size in settings]
    data = xr.concat([variant(*each) for each in settings], xr.DataArray(names, dims="network"))
    data.eta.attrs["long_name"] = "learning rate η"
    typical = data[["level", "error"]].median("seed").where(data.error.count("seed") > SEEDS.value / 2)
    for name in names:
        row = typical.sel(network=name).dropna("eta").assign_coords(eta=lambda row: row.eta.round(3))
        print(
            f"{name}: {count_labels(data.end.sel(network=name))}",
            row.drop_vars("network").to_pandas().round(3).T.to_string(),
            sep="\n",
        )
    figure, axes = plots.subplots(2, 3, size=(4.0, 3.0))
    for name, ax in zip(names, axes[:, :2].flat, strict=True):
        plots.label_map(data.end.sel(network=name), ax, legend=False).set_title(name)
    plots.label_legend([data.end], axes[0, 0])
    for ax, (name, title) in zip(axes[:, 2], TITLES.items(), strict=True):
        plots.curves(typical[name], ax, x="eta", log=name == "error", marker=".").set_ylabel(title)
        set_log_scale(ax.xaxis)
        ax.get_legend().remove()
    axes[0, 2].set_title("Medians, where most seeds fit")
    figure.legend(axes[0, 2].lines, names, loc="outside lower right", ncols=4, frameon=False)
    output.save("diagonal_variants", figure, data)


if __name__ == "__main__":
    app.run(main)
