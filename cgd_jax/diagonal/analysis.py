"""`one_sample` and `analyze`: the regime and the bias of gradient descent, over a grid."""

import os
from typing import TYPE_CHECKING, Any

import numpy as np

from cgd_jax.diagonal.inputs import checked_data, checked_scales, finite, grid_axes, positive
from cgd_jax.diagonal.interpolators import row_space
from cgd_jax.diagonal.matrix_free import features_are_coupled
from cgd_jax.diagonal.results import dataset
from cgd_jax.diagonal.study import Regressions, study
from cgd_jax.sweeps.watching import together

if TYPE_CHECKING:
    import xarray as xr


@together()
def one_sample(
    *,
    x: Any,
    mu: Any,
    eta: Any,
    alpha: Any,
    steps: int,
    scales: tuple[float, float] = (1.0, 1.0),
    dtype: Any = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
) -> "xr.Dataset":
    """Gradient descent on the paper's one sample: X = (1, x), y = μ, with the sparse solution β* = (μ, 0).

    Each of `x`, `mu`, `eta` and `alpha` is a number, or a 1-D array that becomes an axis of the result.
    The other arguments and the result are those of `analyze`.

    Example:
        >>> import cgd_jax
        >>> result = cgd_jax.diagonal.one_sample(x=0.5, mu=1.0, eta=[0.1, 1.1, 2.6], alpha=0.01, steps=3000)
        >>> result.regime.astype(str).values.tolist()
        ['gf', 'eos_sustained', 'diverged']
        >>> result.beta.sel(eta=1.1).values.round(3)
        array([0.807, 0.386])
    """
    coords = {"x": finite("x", x), "mu": finite("mu", mu), "eta": positive("eta", eta)}
    coords["alpha"] = positive("alpha", alpha)
    x, mu, eta, alpha = grid_axes(coords, features=2)
    X, y = np.stack([np.ones_like(x), x], axis=-1)[..., None, :], mu[..., None]
    problem = Regressions(X, y, X, y, eta, alpha, checked_scales(scales))
    runs, attrs = study(problem, steps, dtype, checkpoint, progress)
    return dataset(runs, np.stack([mu, np.zeros_like(mu)], axis=-1), coords, attrs)


@together()
def analyze(
    X: Any,
    y: Any,
    *,
    eta: Any,
    alpha: Any,
    steps: int,
    beta_star: Any = None,
    scales: tuple[float, float] = (1.0, 1.0),
    dtype: Any = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
) -> "xr.Dataset":
    """Gradient descent on L = ‖Xβ − y‖²/4n with β = w₊² − w₋²: its regime, its limit and its sharpness S.

    Args:
        X: The data, of shape (n, d). A 1-D array is one sample.
        y: The n targets.
        eta: The learning rate: a number, or a 1-D array that becomes an axis of the result.
        alpha: The size of the start, likewise.
        steps: The most steps that a run takes.
        beta_star: The vector from which `error` is measured.
        scales: The start is w₊ = scales[0]·α and w₋ = scales[1]·α.
        dtype: The precision. By default it is float64 if the device has it, whatever JAX's flag says.
            Float32 leaves `undecided` what it cannot be sure of.
        checkpoint: A folder for the progress. The same call resumes from it.
        progress: Whether to show a progress bar. By default one appears after two seconds.

    Returns:
        A dataset with these variables, each NaN where it does not apply. A run has converged once its
        residual r is below 1e-10 of ‖y‖, or of the first residual if that is larger.

        - `regime`: a `Regime`.
        - `beta`, `error`: the last β, and ‖β − β*‖.
        - `final_eta_sharpness`, `peak_eta_sharpness`: ηS at the end, and its maximum over every step.
        - `steps_to_tol`: the first step from which the run stays converged.
        - `t0`: the first step from which r changes sign at every step, until it has converged.
        - `t_conv`: one more than the last step of a converged run with ηS > 2.
        - `steps_above_edge`: the number of such steps.
        - `period`: the least period of a cycle.
        - `lyapunov`: the largest Lyapunov exponent over the second half of the run. It is zero at a stable
          minimiser, since its neighbours include other minimisers.
        - `convergence_rate`: the factor by which r shrinks at each step near the limit.

    Example:
        >>> import cgd_jax
        >>> X, y = [[1.0, 0.5, 0.0], [0.0, 0.5, 1.0]], [1.0, -1.0]
        >>> result = cgd_jax.diagonal.analyze(X, y, eta=0.5, alpha=0.01, steps=500)
        >>> result.regime.astype(str).item(), result.beta.values.round(3) + 0
        ('gf', array([ 1.,  0., -1.]))
    """
    X, y = checked_data(X, y)
    beta_star = np.full(X.shape[1], np.nan) if beta_star is None else finite("beta_star", beta_star)
    if beta_star.shape != X.shape[1:]:
        raise ValueError(f"beta_star must have shape {X.shape[1:]} to match X, got {beta_star.shape}.")
    coords = {"eta": positive("eta", eta), "alpha": positive("alpha", alpha)}
    eta, alpha = grid_axes(coords, features=X.shape[1])
    space = row_space(X, y)
    fit = space.basis @ (space.sizes * space.target)
    can_interpolate = bool(np.linalg.norm(y - fit) <= 1e-11 * np.linalg.norm(y))
    # The gradient sees only the part of y that X can reach, so with that for y the run is the same.
    arrays = X, y if can_interpolate else fit, space.factor, space.sizes * space.target / np.sqrt(len(X))
    problem = Regressions(*arrays, eta, alpha, checked_scales(scales), can_interpolate, features_are_coupled(X))
    runs, attrs = study(problem, steps, dtype, checkpoint, progress)
    return dataset(runs, beta_star, coords, attrs)
