"""Run a grid of problems in the device's best precision, and name the regimes."""

import math
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from cgd_jax._core.checks import as_count
from cgd_jax.diagonal.interpolators import curvatures, flow_end
from cgd_jax.diagonal.matrix_free import sharpness_of_each
from cgd_jax.diagonal.passes import run_passes
from cgd_jax.diagonal.regimes import classify, confirmed_in_float32
from cgd_jax.diagonal.tracking import CRITICAL_ETA_SHARPNESS, tolerance
from cgd_jax.sweeps.resources import sweep_devices

FLOAT32_RATE_FACTORS = (1.0, 0.999, 1.001)  # Each run is repeated at rates ten tolerances above and below its own.
HOST_ENTRIES = 2**22


class Regressions(NamedTuple):
    """Arrays whose leading axes broadcast to the grid.

    `factor @ beta == target` holds the independent constraints of Xβ = y, scaled as in `RowSpace.factor`.
    """

    X: np.ndarray
    y: np.ndarray
    factor: np.ndarray
    target: np.ndarray
    eta: np.ndarray
    alpha: np.ndarray
    scales: tuple[float, float]
    can_interpolate: bool = True
    is_coupled: bool = False

    @property
    def grid(self) -> tuple[int, ...]:
        return np.broadcast_shapes(self.X.shape[:-2], self.y.shape[:-1], self.eta.shape, self.alpha.shape)

    def rows(self, array: np.ndarray, own_dims: int = 0) -> np.ndarray:
        """`array` with one row for each cell, or a single row if the cells all share it."""
        own = array.shape[array.ndim - own_dims :]
        if array.size == math.prod(own):
            return array.reshape(1, *own)
        return np.broadcast_to(array, self.grid + own).reshape(-1, *own)


def study(
    problem: Regressions, steps: int, dtype: Any, checkpoint: str | os.PathLike[str] | None, progress: bool | None
) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Every run's records and regime, one row for each cell, and the attributes that describe them."""
    steps, dtype = as_count("steps", steps, least=0), _precision(dtype)
    if dtype == np.float32:
        factors = np.reshape(FLOAT32_RATE_FACTORS, (-1,) + (1,) * len(problem.grid))
        problem = problem._replace(eta=factors * problem.eta)
    # Diverged runs hold infinities, on which NumPy would remark.
    with jax.enable_x64(dtype == np.float64), np.errstate(over="ignore", invalid="ignore"):
        runs = run_passes(_settings(problem, dtype), steps, problem.is_coupled, checkpoint, progress)
        runs["weights"] = runs["weights"].astype(float, copy=False)
        runs["beta"] = runs["weights"][:, 0] ** 2 - runs["weights"][:, 1] ** 2
        runs["final_eta_sharpness"], runs["convergence_rate"] = _final_curvature(problem, runs)
        runs["peak_eta_sharpness"] = np.maximum(runs["peak_eta_sharpness"], runs["final_eta_sharpness"])
        runs["flow_eta_sharpness"] = _flow_eta_sharpness(problem, runs)
        runs["regime"] = classify(runs, steps, problem.can_interpolate)
        if dtype == np.float32:
            runs, *repeats = ({name: np.split(runs[name], 3)[repeat] for name in runs} for repeat in range(3))
            runs["regime"] = confirmed_in_float32(runs, repeats)
    attrs = {"max_steps": steps, "precision": dtype.name, "tolerance": tolerance(dtype), "scales": problem.scales}
    return runs, attrs | {"can_interpolate": int(problem.can_interpolate)}


def _precision(dtype: Any) -> np.dtype:
    if dtype is None:
        has_float64 = sweep_devices()[0].platform in ("cpu", "gpu", "cuda", "rocm")
        return np.dtype(np.float64 if has_float64 else np.float32)
    if np.dtype(dtype) not in (np.float32, np.float64):
        raise ValueError(f"dtype must be float32 or float64, got {np.dtype(dtype)}.")
    return np.dtype(dtype)


def _settings(problem: Regressions, dtype: np.dtype) -> dict[str, np.ndarray]:
    """The fields of each run's `Setting`, and its first weights. An array that all runs share has one row."""
    plus, minus = problem.scales
    first_beta = (plus**2 - minus**2) * problem.alpha[..., None] ** 2 if plus != minus else 0.0
    first_residual = first_beta * problem.X.sum(axis=-1) - problem.y
    size = np.maximum(np.hypot.reduce(np.abs(problem.y), axis=-1), np.hypot.reduce(np.abs(first_residual), axis=-1))
    size = np.where(size > 0, size, 1)
    start = np.multiply.outer(problem.alpha, problem.scales)[..., None]
    limits = np.finfo(dtype)
    for name, sizes in {"X": np.abs(problem.X).max() or 1, "y": size, "eta": problem.eta, "alpha": start}.items():
        # Each is squared, and must not overflow. Only the square of α may underflow.
        least, most = limits.tiny ** (0.9 if name == "alpha" else 0.5), limits.max**0.5
        if np.min(sizes) < least or np.max(sizes) > most:
            raise ValueError(f"The size of {name} must be from {least:.0e} to {most:.0e} in {dtype}. Rescale it.")
    settings = {
        "X": problem.rows(problem.X, 2),
        "y": problem.rows(problem.y, 1),
        "eta": problem.rows(problem.eta),
        "residual_scale": problem.rows(1 / size),
        "weights": problem.rows(start, 2),
    }
    return {name: array.astype(dtype, copy=False) for name, array in settings.items()}


def _final_curvature(problem: Regressions, runs: dict[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """ηS at each run's end, and the rate of the settled: near a minimiser, a mode of r shrinks by |1 − ηλ| a step."""
    weights = runs["weights"]
    final, rates = np.full((2, len(weights)), np.nan)
    arrays = problem.rows(problem.factor, 2), problem.rows(problem.target, 1), problem.rows(problem.eta)

    def in_parts(chosen: np.ndarray, entries: int) -> Iterator[tuple[np.ndarray, ...]]:
        rows = np.flatnonzero(chosen)
        for first in range(0, len(rows), size := 1 + HOST_ENTRIES // (1 + entries)):
            part = rows[first : first + size]
            yield part, *(array[part] if len(array) > 1 else array for array in arrays)

    for part, factor, _, eta in in_parts(runs["settled"], arrays[0][0].size):
        values = eta[:, None] * curvatures(factor, np.einsum("rsd,rsd->rd", weights[part], weights[part]))
        final[part], rates[part] = values.max(axis=-1, initial=0), np.abs(1 - values).max(axis=-1, initial=0)
    for part, factor, target, eta in in_parts(~runs["settled"] & ~runs["diverged"], weights[0].size ** 2):
        # The factor's rows are scaled for a sum, and the loss takes their mean.
        final[part] = eta * factor.shape[1] * sharpness_of_each(factor, target, weights[part])
    return final, rates


def _flow_eta_sharpness(problem: Regressions, runs: dict[str, np.ndarray]) -> np.ndarray:
    """ηS at the limit of gradient flow, if any run needs it to tell the two kinds of EoS apart."""
    if not (runs["settled"] & (runs["peak_eta_sharpness"] > CRITICAL_ETA_SHARPNESS)).any():
        return np.full(len(runs["beta"]), np.nan)
    plus, minus = problem.scales
    mass = flow_end(problem.factor, problem.target, plus * problem.alpha, minus * problem.alpha).mass
    return np.broadcast_to(problem.eta * curvatures(problem.factor, mass)[..., -1], problem.grid).ravel()
