"""The edge of stability of sharpness-aware minimisation (Long and Bartlett), on a quadratic and on a network."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import output
import tanh_network
import xarray as xr
from absl import app, flags

from cgd_jax import Run, plots, sharpness, sweep, trajectory
from cgd_jax.cli.counts import define_count

RATE = flags.DEFINE_float("eta", 0.3, "The learning rate η.")
RADII = flags.DEFINE_list("radii", ["0.01", "0.03", "0.1"], "The radii ρ on the network.")
STEPS = define_count("steps", 2000, "The network's steps.", least=100)
SEED = flags.DEFINE_integer("seed", 0, "The seed of the network and its data.")


def sam(rate: Any, radius: Any, normalized: bool = True) -> optax.GradientTransformation:
    ascent = optax.chain(optax.contrib.normalize(), optax.sgd(radius)) if normalized else optax.sgd(radius)
    return optax.contrib.sam(optax.sgd(rate), ascent, opaque_mode=True)


def edge(rate: Any, radius: Any, grad_norm: Any) -> Any:
    """The published sharpness above which a step raises the loss, if the gradient is along the top eigenvector."""
    return grad_norm / (2 * radius) * (np.sqrt(1 + 8 * radius / (rate * grad_norm)) - 1)


def first_rise(rate: float, radii: np.ndarray, normalized: bool) -> xr.DataArray:
    """The least curvature of a quadratic at which a step from a gradient of 1 raises the loss, to 0.05%."""

    def make_run(radius: jax.Array, curvature: jax.Array) -> Run:
        return Run(lambda x: curvature * x**2 / 2, 1 / curvature, sam(rate, radius, normalized))

    result = sweep(make_run, {"radius": radii, "curvature": np.geomspace(0.1, 2.1, 6000) / rate}, steps=1)
    return (result.loss > result.start_loss).idxmax("curvature")


def on_the_network(rate: float, radii: list[float], steps: int, seed: int) -> xr.Dataset:
    loss, params = tanh_network.regression(seed)
    observe = {"sharpness": lambda run: sharpness(loss, run.params)}
    runs = [Run(loss, params, sam(rate, jnp.asarray(radius))) for radius in radii]
    data = xr.concat([trajectory(run, steps, observe=observe, every=steps // 100)[0] for run in runs], "radius")
    data = data.assign_coords(radius=("radius", radii, {"long_name": "ρ"}))
    return data.assign(edge=edge(rate, data.radius, data.grad_norm))


def main(_: list[str]) -> None:
    rate, radii = RATE.value, np.geomspace(0.01, 10, 13)
    measured = first_rise(rate, radii, normalized=True)
    print(f"Quadratic: the measured edge is within {abs(measured / edge(rate, radii, 1) - 1).max():.2%} of the formula")
    data = on_the_network(rate, list(map(float, RADII.value)), STEPS.value, SEED.value)
    late = data.sel(step=slice(STEPS.value // 2, None))
    for radius, run in late.groupby("radius"):
        ratio, level = (run.sharpness / run.edge).median(), (rate * run.sharpness).median()
        print(f"Network, ρ = {radius:g}: sharpness is {ratio:.3f} of SAM's edge, and ηS = {level:.2f}")
    figure, (left, right) = plots.subplots(1, 2, size=(4.8, 3.4))
    measured.radius.attrs["long_name"], measured.attrs["long_name"] = "ρ", "curvature at which the loss rises"
    plots.against_prediction(measured, edge(rate, measured.radius, 1), left, x="radius")
    left.set(xscale="log", title="A quadratic. Line: SAM's edge")
    plots.against_prediction(data.sharpness, data.edge, right, x="step").set_title("A network. Lines: SAM's edge")
    for ax in (left, right):
        ax.axhline(2 / rate, color="black", linestyle="--", linewidth=1)
        ax.annotate("2/η", (0.9, 2 / rate), (0, 3), ("axes fraction", "data"), "offset points")
        ax.set_ylim(0, 2.3 / rate)
    output.save("dynamics_sam", figure, data.assign(quadratic=measured.rename(radius="quadratic_radius")))


if __name__ == "__main__":
    app.run(main)
