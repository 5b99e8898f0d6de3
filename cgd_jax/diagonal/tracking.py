"""What is recorded at every step of a run: its sharpness, its sign changes and its convergence."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from cgd_jax.diagonal import matrix_free, rank_one
from cgd_jax.diagonal.setting import Setting
from cgd_jax.diagonal.inputs import checked_data
from cgd_jax.diagonal.model import Weights, residual

EDGE = 2.0  # of η·sharpness
DIVERGED_KICK = 1e6


def tolerance(dtype: Any) -> float:
    """The relative residual below which a run has converged. Float32 runs can cycle in rounding near 1e-5."""
    return 1e-10 if dtype == jnp.float64 else 1e-4


class Record(NamedTuple):
    """The states seen so far. Steps are counted in floats, so that all of a step is vectorised at one width.

    Attributes:
        residual: The last relative residual.
        peak: The largest η·sharpness.
        t_conv: One more than the last step with η·sharpness above 2.
        steps_to_tol: One more than the last step with a residual above the tolerance.
        t0: The last step, up to `steps_to_tol`, whose residual had not changed sign.
        eigenvectors: Those of the last two steps, older first. An oscillating run is nearest to the older.
    """

    residual: jax.Array
    peak: jax.Array
    t_conv: jax.Array
    steps_to_tol: jax.Array
    t0: jax.Array
    eigenvectors: tuple[jax.Array, ...]


class Progress(NamedTuple):
    """The weights now and at the run's halfway point, and the record of the states before now."""

    weights: Weights
    halfway: Weights
    record: Record


def start_progress(setting: Setting, weights: Weights, warm: bool) -> Progress:
    """`warm` says that each search for the sharpness may start from an earlier one's eigenvector."""
    zero = jnp.zeros_like(setting.eta)
    eigenvectors = (matrix_free.cold_start(setting.X),) * 2 if warm else ()
    return Progress(weights, weights, Record(jnp.zeros_like(setting.y), zero, zero, zero, zero, eigenvectors))


def advance(setting: Setting, progress: Progress, t: jax.Array, steps: jax.Array) -> Progress:
    """Record the state at step `t`, and leave it."""
    weights = progress.weights
    halfway = jax.tree.map(lambda new, old: jnp.where(t == steps // 2, new, old), weights, progress.halfway)
    return Progress(setting.descend(weights), halfway, _observe(setting, progress.record, weights, t))


def summary(setting: Setting, progress: Progress, t: jax.Array) -> tuple[jax.Array, dict[str, jax.Array]]:
    """Whether more steps could change nothing, and the results if the run ends at step `t`."""
    weights = progress.weights
    record = _observe(setting, progress.record, weights, t)
    final = _eta_sharpness(setting.X, residual(setting.X, setting.y, weights), weights, setting.eta)
    # Past this kick the weights grow faster than exponentially, so no step needs to look for it.
    diverged = ~(setting.kick(record.residual) <= DIVERGED_KICK)
    converged = ~diverged & (record.steps_to_tol <= t)
    return diverged | (converged & (final < EDGE)), {
        "weights": jnp.stack(weights),
        "halfway": jnp.stack(progress.halfway),
        "diverged": diverged,
        "converged": converged,
        "final_eta_sharpness": final,
        "peak_eta_sharpness": jnp.maximum(record.peak, final),
        "t_conv": record.t_conv,
        "steps_to_tol": record.steps_to_tol,
        "t0": record.t0,
    }


def sharpness(X: Any, y: Any, params: Weights) -> jax.Array:
    """The largest eigenvalue of the Hessian under the quadratic loss, without forming the Hessian.

    One sample needs only the root of a rational function, and many need products with X. It is NaN where
    the weights are not finite. It can be traced, so it serves as an observer in `trajectory` and `sweep`.

    Example:
        >>> from cgd_jax import diagonal
        >>> run = diagonal.make_run([1.0, 0.5], 1.0, eta=1.1, alpha=0.01)
        >>> print(f"{diagonal.sharpness([1.0, 0.5], 1.0, run.params):.4f}")
        1.0002
    """
    X, y = checked_data(X, y)
    params = Weights(*(jnp.asarray(w, jnp.result_type(w, 1.0)) for w in params))
    if {w.shape for w in params} != {X.shape[1:]}:
        raise ValueError(f"params must be two vectors of {X.shape[1]} weights, got {[w.shape for w in params]}.")
    return _sharpness(jnp.asarray(X, params.plus.dtype), jnp.asarray(y, params.plus.dtype), params)


@jax.jit
def _sharpness(X: jax.Array, y: jax.Array, weights: Weights) -> jax.Array:
    r = residual(X, y, weights)
    # The solvers square the Hessian's entries, so they are given it at a size near one.
    size = jnp.max(X * X) * jnp.max(jnp.abs(jnp.stack(weights))) ** 2 + jnp.max(jnp.abs(X)) * jnp.max(jnp.abs(r))
    return jnp.where(size == 0, 0, size * _eta_sharpness(X, r, weights, 1 / size))


def _eta_sharpness(X: jax.Array, r: jax.Array, weights: Weights, eta: jax.Array) -> jax.Array:
    if len(X) == 1:
        return rank_one.top_eigenvalue(rank_one.rank_one_hessian(X[0], r[0], weights, eta))
    return matrix_free.top_eigenpair(matrix_free.structured_hessian(X, r, weights, eta), matrix_free.cold_start(X))[0]


def _observe(setting: Setting, record: Record, weights: Weights, t: jax.Array) -> Record:
    t = jnp.asarray(t, setting.eta.dtype)
    relative = setting.relative_residual(weights)
    value, is_sharp, eigenvectors = _read_sharpness(setting, record, weights)
    is_small = jnp.sum(relative * relative) < tolerance(t.dtype) ** 2
    keeps_sign = (record.steps_to_tol == t) & (jnp.sum(relative * record.residual) >= 0)
    return Record(
        residual=relative,
        peak=jnp.maximum(record.peak, value),
        t_conv=jnp.where(is_sharp, t + 1, record.t_conv),
        steps_to_tol=jnp.where(is_small, record.steps_to_tol, t + 1),
        t0=jnp.where(keeps_sign, t, record.t0),
        eigenvectors=eigenvectors,
    )


def _read_sharpness(setting: Setting, record: Record, weights: Weights) -> tuple[jax.Array, jax.Array, tuple[jax.Array, ...]]:
    """η·sharpness, precise where it may be the peak; whether it is above 2; and the next searches' starts."""
    r = residual(setting.X, setting.y, weights)
    if len(setting.X) == 1:
        hessian = rank_one.rank_one_hessian(setting.X[0], r[0], weights, setting.eta)
        # At a peak the masses outweigh the poles, and with two features two refinements are enough there.
        refinements = 2 if setting.X.size <= 2 else rank_one.FULL_PRECISION
        return rank_one.top_eigenvalue(hessian, refinements), rank_one.exceeds(hessian, EDGE), ()

    def slack(value: jax.Array) -> jax.Array:
        """A value that is far from both the peak and the edge changes no result."""
        return 0.01 * jnp.minimum(record.peak - value, jnp.where(value > EDGE, jnp.inf, EDGE - value))

    start = record.eigenvectors[0] if record.eigenvectors else matrix_free.cold_start(setting.X)
    value, vector = matrix_free.top_eigenpair(matrix_free.structured_hessian(setting.X, r, weights, setting.eta), start, slack)
    return value, value > EDGE, (record.eigenvectors[1], vector) if record.eigenvectors else ()
