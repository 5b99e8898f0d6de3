"""What is recorded at every step of a run: its sharpness, its sign changes and its convergence."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from cgd_jax.diagonal import matrix_free, rank_one
from cgd_jax.diagonal.model import Weights, residual
from cgd_jax.diagonal.setting import Setting
from cgd_jax.run import Run

CRITICAL_ETA_SHARPNESS = 2.0  # the edge of stability
DIVERGED_STEP = 1e6


def tolerance(dtype: Any) -> float:
    """The relative residual below which a run has converged. Float32 runs can cycle in rounding near 1e-5."""
    return 1e-10 if dtype == jnp.float64 else 1e-4


class Record(NamedTuple):
    """The states seen so far. Steps are counted in floats, so that all of a step is vectorised at one width.

    Attributes:
        residual: The last relative residual.
        peak: The largest η·sharpness.
        t_conv: One more than the last step with η·sharpness above 2.
        steps_above_edge: How many steps had that.
        steps_to_tol: One more than the last step with a residual above the tolerance.
        t0: The last step, up to `steps_to_tol`, whose residual had not changed sign.
        eigenvectors: Those of the last two steps, older first. An oscillating run is nearest to the older.
        mean_squares: Each feature's mean square, kept because XLA would compute it at every step.
    """

    residual: jax.Array
    peak: jax.Array
    t_conv: jax.Array
    steps_above_edge: jax.Array
    steps_to_tol: jax.Array
    t0: jax.Array
    eigenvectors: tuple[jax.Array, ...]
    mean_squares: Any


@dataclasses.dataclass(frozen=True)
class Tracker:
    """The observer of every run. If `warm_start`, each search for the sharpness starts from an earlier one's result."""

    warm_start: bool
    needs_whole_run = False

    def init(self, run: Run, steps: jax.Array) -> Record:
        setting: Any = run.loss_fn
        zero, is_searched = jnp.zeros_like(setting.eta), not has_closed_form(setting.X)
        eigenvectors = (matrix_free.cold_start(setting.X),) * 2 if self.warm_start and is_searched else ()
        mean_squares = jnp.mean(setting.X**2, axis=0) if is_searched else None
        return Record(jnp.zeros_like(setting.y), zero, zero, zero, zero, zero, eigenvectors, mean_squares)

    def update(self, state: Record, run: Run) -> Record:
        setting: Any = run.loss_fn
        return _add_state(setting, state, run.params, run.step)

    def result(self, state: Record, run: Run) -> Any:
        setting: Any = run.loss_fn
        return _summary(setting, self.update(state, run), run.step)


def _add_state(setting: Setting, record: Record, weights: Weights, t: Any) -> Record:
    """Add the state at step `t`."""
    t = jnp.asarray(t, setting.eta.dtype)
    relative = setting.relative_residual(weights)
    value, eigenvectors = _read_sharpness(setting, record, weights)
    is_small = jnp.sum(relative * relative) < tolerance(t.dtype) ** 2
    keeps_sign = (record.steps_to_tol == t) & (jnp.sum(relative * record.residual) >= 0)
    return record._replace(
        residual=relative,
        peak=jnp.maximum(record.peak, value),
        t_conv=jnp.where(value > CRITICAL_ETA_SHARPNESS, t + 1, record.t_conv),
        steps_above_edge=jnp.where(
            value > CRITICAL_ETA_SHARPNESS, record.steps_above_edge + 1, record.steps_above_edge
        ),
        steps_to_tol=jnp.where(is_small, record.steps_to_tol, t + 1),
        t0=jnp.where(keeps_sign, t, record.t0),
        eigenvectors=eigenvectors,
    )


def _summary(setting: Setting, record: Record, t: Any) -> dict[str, jax.Array]:
    """The results of a run that ends at step `t`. More steps would not change one that has settled or diverged."""
    # Past a step of this relative size the weights grow faster than exponentially, so no step needs to look for it.
    diverged = ~(setting.relative_step(record.residual) <= DIVERGED_STEP)
    converged = ~diverged & (record.steps_to_tol <= t)
    settled = converged & (record.t_conv <= t)
    return {
        "stop": settled | diverged,
        "diverged": diverged,
        "converged": converged,
        "settled": settled,
        "peak_eta_sharpness": record.peak,
        "t_conv": record.t_conv,
        "steps_above_edge": record.steps_above_edge,
        "steps_to_tol": record.steps_to_tol,
        "t0": record.t0,
    }


def has_closed_form(X: Any) -> bool:
    """Whether the sharpness has the closed form of `rank_one`."""
    return X.shape[-2] == 1 and X.shape[-1] <= rank_one.MOST_FEATURES


def _read_sharpness(setting: Setting, record: Record, weights: Weights) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    """η·sharpness, precise where it is near 2 or may be the peak, and the next searches' starts."""
    r = residual(setting.X, setting.y, weights)
    if has_closed_form(setting.X):
        return rank_one.top_estimate(
            rank_one.rank_one_hessian(setting.X[0], r[0], weights, setting.eta), CRITICAL_ETA_SHARPNESS
        ), ()

    def slack(value: jax.Array) -> jax.Array:
        """A value that is far from both the peak and the edge changes no result."""
        margin = jnp.minimum(
            record.peak - value, jnp.where(value > CRITICAL_ETA_SHARPNESS, jnp.inf, CRITICAL_ETA_SHARPNESS - value)
        )
        # The error is the square of the residual over the gap, so this much is precise to about 1e-8.
        return jnp.maximum(0.01 * margin, 4 * jnp.finfo(r.dtype).eps ** (1 / 3) * value)

    start = record.eigenvectors[0] if record.eigenvectors else matrix_free.cold_start(setting.X)
    hessian = matrix_free.structured_hessian(setting.X, record.mean_squares, r, weights, setting.eta)
    value, vector = matrix_free.top_eigenpair(hessian, start, slack)
    return value, record.eigenvectors and (record.eigenvectors[1], vector)
