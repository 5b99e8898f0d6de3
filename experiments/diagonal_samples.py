"""Does the diagonal network need more features than samples to settle past the edge, and what does it then find?"""

import numpy as np
import output
import xarray as xr
from absl import app, flags
from matplotlib.figure import Figure

from cgd_jax import diagonal, plots
from cgd_jax.cli.counts import define_count

SAMPLES = define_count("samples", 10, "n.", least=2)
FEATURES = flags.DEFINE_list("features", ["5", "10", "11", "20", "40"], "The values of d, each at least 2.")
SEEDS = define_count("seeds", 6, "How many Gaussian data sets.")
STEPS = define_count("steps", 5000, "The most steps of each run.")
SHARES = np.array([0.5, 0.8, 0.95, 1.05, 1.1, 1.2, 1.3, 1.5])
ALPHAS = (0.001, 0.01, 0.1)


def runs(features: int, alpha: float, seed: int) -> xr.Dataset:
    """One 2-sparse problem, at multiples of its own critical rate."""
    widest = max(map(int, FEATURES.value))
    # Features that are zero never move. Padding with them lets every d share one compiled program.
    X = np.random.default_rng(seed).normal(size=(SAMPLES.value, widest)) * (np.arange(widest) < features)
    beta_star = np.r_[1.0, -1.0, np.zeros(widest - 2)]
    y = X @ beta_star
    etas = SHARES * diagonal.critical_rate(X, y, alpha=alpha)
    result = diagonal.analyze(X, y, eta=etas, alpha=alpha, steps=STEPS.value, beta_star=beta_star, progress=False)
    # Features near zero converge too slowly for the regimes' 1e-10, but a cycle's residual is far above 1e-2.
    fits = np.linalg.norm(result.beta.values @ X.T - y, axis=1) < 1e-2 * np.linalg.norm(y)
    result["settles"] = (fits & (result.final_eta_sharpness < 2)).astype(float)
    result["l1_error"] = np.linalg.norm(diagonal.least_l1(X, y) - beta_star)
    result = result[["regime", "error", "settles", "l1_error"]].rename(eta="share")
    return result.assign_coords(share=("share", SHARES, {"long_name": "η / critical rate"}))


def across_seeds(features: int, alpha: float) -> xr.Dataset:
    return xr.concat([runs(features, alpha, seed) for seed in range(SEEDS.value)], "seed")


def draw(data: xr.Dataset) -> Figure:
    figure, (left, right) = plots.subplots(1, 2, size=(5.0, 3.6))
    plots.value_map(data.settled_share.T, left, vmin=0, vmax=1).set_title(f"n = {SAMPLES.value}, α = {ALPHAS[1]}")
    plots.curves(data.median_error, right, x="share", marker="o")
    right.axvline(1, color="grey", linestyle="--", linewidth=1)
    right.set_title(f"d = {FEATURES.value[-1]}")
    return figure


def main(_: list[str]) -> None:
    features = list(map(int, FEATURES.value))
    by_width = [across_seeds(d, ALPHAS[1]) for d in features]
    by_scale = [by_width[-1] if alpha == ALPHAS[1] else across_seeds(features[-1], alpha) for alpha in ALPHAS]
    ratios = xr.DataArray(np.divide(features, SAMPLES.value), dims="ratio", attrs={"long_name": "d / n"})
    widths, scales = xr.concat(by_width, ratios).drop_vars("alpha"), xr.concat(by_scale, "alpha")
    # The error of a run that never settles depends on where it was stopped.
    errors = scales.error.where(scales.settles == 1)
    data = widths[["regime", "settles"]].assign(
        error=errors,
        settled_share=widths.settles.mean("seed").assign_attrs(long_name="share of seeds that settle"),
        median_error=errors.median("seed").assign_attrs(long_name="median error ‖β − β*‖ of those that settle"),
    )
    print("Seeds that settle:", widths.settles.sum("seed").astype(int).to_pandas(), sep="\n")
    print("Median error:", data.median_error.to_pandas().round(4), sep="\n")
    print(f"Median error of the least-ℓ1 interpolator: {float(by_width[-1].l1_error.median()):.1e}")
    output.save("diagonal_samples", draw(data), data)


if __name__ == "__main__":
    app.run(main)
