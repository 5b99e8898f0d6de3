"""The mean-square limit of SGD and momentum, over the measured outcomes of runs at each rate and batch size.

The problem is least squares with an exact fit, so a stable run converges in spite of the noise.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import output
import xarray as xr
from absl import app
from matplotlib.colors import ListedColormap

import cgd_jax
from cgd_jax import plots
from cgd_jax.cli.counts import define_count

FEATURES = define_count("features", 16, "The unknowns. Feature i has a variance of 1/i.")
ROWS = define_count("rows", 128, "The rows of data.")
STEPS = define_count("steps", 2000, "The steps of each run.")
RATES = define_count("rates", 120, "The rates in the map.", least=9)
BATCH_SIZES = np.array([1, 2, 3, 4, 6, 8, 11, 16, 23, 32, 45, 64])
MOMENTA = {"SGD": 0.0, "momentum 0.9": 0.9}


def batch_loss(weights: jax.Array, rows: jax.Array) -> jax.Array:
    return jnp.mean((rows @ weights) ** 2) / 2


def measure(data: jax.Array, rates: np.ndarray) -> xr.DataArray:
    """The loss over all rows at the end of each run, over that at its start."""
    start = jnp.ones(data.shape[1])

    def make_run(momentum: jax.Array, batch_size: jax.Array, rate: jax.Array) -> cgd_jax.Run:
        def draw(key: jax.Array, _: jax.Array) -> jax.Array:
            # Rows past the batch size are zeroed, so that one compiled step serves every size.
            most = BATCH_SIZES[-1]
            weights = (jnp.arange(most) < batch_size) * jnp.sqrt(most / batch_size)
            return weights[:, None] * data[jax.random.randint(key, (most,), 0, len(data))]

        return cgd_jax.Run(batch_loss, start, optax.sgd(rate, momentum), batch_fn=draw)

    grid = {"momentum": list(MOMENTA.values()), "batch_size": BATCH_SIZES.astype(float), "rate": rates}
    observe = {"change": lambda run: batch_loss(run.params, data) / batch_loss(start, data)}
    return cgd_jax.sweep(make_run, grid, STEPS.value, observe=observe, progress=False).change


def predict(data: jax.Array, momentum: float) -> xr.Dataset:
    def make(rate: float) -> optax.GradientTransformation:
        return optax.sgd(rate, momentum)

    minimum = jnp.zeros(data.shape[1])
    noisy = [cgd_jax.stochastic_critical_rate(make, batch_loss, minimum, data, int(size)) for size in BATCH_SIZES]
    noiseless = cgd_jax.critical_learning_rate(make, lambda weights: batch_loss(weights, data), minimum)
    return xr.Dataset({"limit": ("batch_size", np.array(noisy, float)), "noiseless": float(noiseless)})


def main(_: list[str]) -> None:
    spreads = np.arange(1, FEATURES.value + 1) ** -0.5
    data = jnp.asarray(spreads * np.random.default_rng(0).normal(size=(ROWS.value, FEATURES.value)), jnp.float32)
    result = xr.concat([predict(data, momentum) for momentum in MOMENTA.values()], "momentum", data_vars="all")
    rates = np.geomspace(float(result.limit.min()) / 3, 1.5 * float(result.noiseless.max()), RATES.value)
    result["grew"] = ~(measure(data, rates) < 1)
    result["measured"] = result.rate.where(result.grew).min("rate")

    figure, axes = plots.subplots(1, len(MOMENTA), size=(4.8, 3.8), sharey=True)
    for index, (ax, name) in enumerate(zip(axes, MOMENTA, strict=True)):
        one = result.isel(momentum=index)
        colors = ListedColormap([plots.LABEL_COLORS[label] for label in ("converged", "diverged")])
        ax.pcolormesh(BATCH_SIZES, rates, one.grew.T, cmap=colors, vmin=0, vmax=1)
        ax.plot(BATCH_SIZES, one.limit, "o-", color="black", markersize=3, label="stochastic_critical_rate")
        ax.axhline(float(one.noiseless), color="#DDCC77", linestyle="--", label="critical_learning_rate")
        ax.set(title=name, xscale="log", yscale="log", xlabel="batch size", xlim=(0.8, 72))
        ax.set_xticks([1, 4, 16, 64], ["1", "4", "16", "64"])
        over, without = one.measured / one.limit, one.noiseless / one.measured
        print(
            f"{name}: runs first grow at {float(over.min()):.2f} to {float(over.max()):.2f} times the mean-square "
            f"limit. The noiseless limit is up to {float(without.max()):.0f} times that rate."
        )
    axes[0].set_ylabel("learning rate (dark: the loss grew)")
    axes[0].legend(loc="lower right", fontsize="small")
    output.save("stability_minibatches", figure, result)


if __name__ == "__main__":
    app.run(main)
