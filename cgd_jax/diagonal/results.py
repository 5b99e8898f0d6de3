"""An analysis as a dataset, with NaN wherever a quantity does not apply."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from cgd_jax.diagonal.regimes import Columns, Regime
from cgd_jax.sweeps.labels import with_words

if TYPE_CHECKING:
    import xarray as xr

LONG_NAMES = {
    "mu": "μ",
    "eta": "learning rate η",
    "alpha": "initial scale α",
    "beta": "β",
    "error": "error ‖β − β*‖",
    "final_eta_sharpness": "final η·sharpness",
    "peak_eta_sharpness": "peak η·sharpness",
    "steps_to_tol": "steps to converge",
    "steps_above_edge": "steps with η·sharpness > 2",
    "lyapunov": "Lyapunov exponent",
    "convergence_rate": "convergence factor per step",
}


def dataset(
    runs: Columns, beta_star: np.ndarray, coords: Mapping[str, np.ndarray], attrs: Mapping[str, Any]
) -> "xr.Dataset":
    """`runs`, which has one row for each cell, over the 1-D `coords`."""
    import xarray as xr

    dims = [name for name, values in coords.items() if values.ndim]
    grid = tuple(len(coords[name]) for name in dims)
    beta = np.where(runs["diverged"][:, None], np.nan, runs["beta"]).reshape(*grid, -1)
    result = xr.Dataset(
        {
            "regime": (dims, runs["regime"].reshape(grid), Regime.attributes()),
            "beta": ([*dims, "feature"], beta),
            "error": (dims, np.sqrt(np.einsum("...i,...i", *[beta - beta_star] * 2))),
            **{name: (dims, values.reshape(grid)) for name, values in _where_they_apply(runs, attrs).items()},
        },
        {name: (name if values.ndim else (), values) for name, values in coords.items()},
        dict(attrs),
    )
    for name in LONG_NAMES.keys() & result.variables.keys():
        result.variables[name].attrs["long_name"] = LONG_NAMES[name]
    return with_words(result)


def _where_they_apply(runs: Columns, attrs: Mapping[str, Any]) -> dict[str, np.ndarray]:
    finite, settled = ~runs["diverged"], runs["settled"]
    applies = {
        "final_eta_sharpness": finite,
        "peak_eta_sharpness": finite,
        "steps_to_tol": runs["converged"] & bool(attrs["can_interpolate"]),
        "t0": finite & (runs["t0"] < np.minimum(runs["steps_to_tol"], attrs["max_steps"])),
        "t_conv": settled & (runs["t_conv"] > 0),
        "steps_above_edge": settled,
        "period": runs["regime"] == Regime.periodic,
        "lyapunov": finite,
        "convergence_rate": settled,
    }
    values = {**runs, "lyapunov": np.where(settled, 0, runs["lyapunov"])}
    return {name: np.where(mask, values[name], np.float64(np.nan)) for name, mask in applies.items()}
