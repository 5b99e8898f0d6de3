"""Table 1 of the controller paper: verdicts, eigenvalues and trajectories of its flows, with and without control."""

import jax
import jax.numpy as jnp
import numpy as np
import output
import xarray as xr
from absl import app, flags
from matplotlib.figure import Figure

from cgd_jax import Stability, flow_stability, integrate_flow, plots, remark2_gains
from cgd_jax.problems import TOY_PROBLEMS
from cgd_jax.run import LossFn

MU = flags.DEFINE_float("mu", 1.0, "Remark 2's K1 = mu I.")
MARGIN = flags.DEFINE_float("margin", 1.0, "The least eigenvalue of H + K2 is at least this.")
START = flags.DEFINE_float("start", 0.05, "Each coordinate's start, and its velocity in the second-order systems.")
DURATION = flags.DEFINE_float("duration", 30.0, "How long to integrate.")

LOSSES = {
    "strongly convex: 2θ₁² + 0.5θ₂²": TOY_PROBLEMS["ellipse"].loss,
    "merely convex: θ₁⁴ + θ₂⁴": TOY_PROBLEMS["quartic"].loss,
    "concave: −2θ₁² − 0.5θ₂²": lambda theta: -TOY_PROBLEMS["ellipse"].loss(theta),
}


def analyze(loss: LossFn) -> tuple[dict[str, Stability], xr.Dataset]:
    """The three systems' stability at the origin, and their distance from it after a small kick."""
    k1, k2 = remark2_gains(loss, jnp.zeros(2), mu=MU.value, margin=MARGIN.value)
    systems = {"gradient flow (Eq. 1)": {"order": 1}, "lifted (Eq. 3)": {}, "controlled (Eq. 4)": {"k1": k1, "k2": k2}}
    results, rows = {}, []
    for name, options in systems.items():
        result = results[name] = flow_stability(loss, jnp.zeros(2), **options)
        kick = None if "order" in options else START.value
        times = np.linspace(0, DURATION.value, 301)
        flow = integrate_flow(loss, jnp.full(2, START.value), times, velocity=kick, **options)
        row = {
            "distance": np.sqrt((flow.params**2).sum("index", skipna=False)).assign_attrs(long_name="‖θ‖"),
            "linear_verdict": str(result.linear_verdict),
            "verdict": str(result.verdict),
            "largest_real_part": result.eigenvalues[0].real + 0.0,
            "largest_jordan_block": max(result.jordan_blocks.get(0, [0])),
        }
        rows.append(xr.Dataset(row, {"system": name}))
    return results, xr.concat(rows, "system")


def draw(results: list[dict[str, Stability]], data: xr.Dataset) -> Figure:
    figure, axes = plots.subplots(2, len(LOSSES))
    for name, systems, (top, bottom) in zip(LOSSES, results, axes.T, strict=True):
        plots.eigenvalues(systems, top).set_title(name)
        plots.curves(data.distance.sel(loss=name), bottom, x="time").set_ylim(START.value * 1e-4, START.value * 1e3)
        bottom.get_legend().remove()
    return figure


def print_table(data: xr.Dataset) -> None:
    table = data.drop_dims("time").assign(final_distance=data.distance.isel(time=-1, drop=True))
    print(table.to_dataframe(["loss", "system"]).to_string(float_format="{:.3g}".format, na_rep="escaped"))


def main(_: list[str]) -> None:
    with jax.enable_x64(True):
        results, tables = zip(*map(analyze, LOSSES.values()), strict=True)
    data = xr.concat(tables, "loss").assign_coords(loss=list(LOSSES))
    print_table(data)
    output.save("stability_table1", draw(list(results), data), data)


if __name__ == "__main__":
    app.run(main)
