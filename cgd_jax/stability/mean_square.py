"""The exact mean-square limit, from the Hessian of every row.

Along an eigenvector j of the mean Hessian, an error and the optimiser's buffers move as z ← (I + Dⱼ)z + bξ, where
ξ is the noise in the gradient. Noise of covariance Ξ keeps up errors of covariance K ⊙ Ξ, where Kⱼₖ solves a small
Lyapunov equation. Errors of covariance X make noise of covariance E[SᵢXSᵢ]/B, where Sᵢ is a row's Hessian less
the mean. The run is stable while this feedback loop shrinks X. For SGD that is the criterion of Wu, Ma and E (2018).
"""

import types
from collections.abc import Callable

import jax
import numpy as np
import scipy.optimize
import scipy.sparse.linalg

from cgd_jax._core.tracing import Traced
from cgd_jax.curvature import stacks
from cgd_jax.curvature.dense import hessian
from cgd_jax.run import PyTree
from cgd_jax.stability import spectra
from cgd_jax.stability.landscape import Landscape
from cgd_jax.stability.modes import growth
from cgd_jax.stability.step_map import StepMap

# For one pass round the loop, which takes rows × parameters³ operations, and for the Hessians that it keeps.
_MOST_OPERATIONS, _MOST_ENTRIES = 10**9, 5 * 10**7


class NotExactError(ValueError):
    """The exact method does not apply."""


def row_hessians(loss_on: Callable[[int], Traced], landscape: Landscape, data: PyTree, batch_size: int) -> np.ndarray:
    """The Hessian of each row. `loss_on(size)` is the loss for batches of that size."""
    rows, count = len(jax.tree.leaves(data)[0]), landscape.precision.count
    if rows * count**3 > _MOST_OPERATIONS or rows * count**2 > _MOST_ENTRIES:
        raise NotExactError(f"The exact method cannot hold {rows:,} Hessians of {count:,} parameters.")
    hessians = np.asarray(_hessians(loss_on(1), landscape.params, data, np.arange(rows)[:, None]), float)
    picked = np.arange(min(batch_size, 2)) % rows
    pair = np.asarray(_hessians(loss_on(len(picked)), landscape.params, data, picked[None])[0], float)
    if not np.abs(pair - hessians[picked].mean(axis=0)).max() <= 0.02 * np.abs(pair).max():
        raise NotExactError("The exact method needs a mean over independent rows, which a sum or batch norm is not.")
    return hessians


def exact_limit(quadratic: StepMap, settings: tuple, hessians: np.ndarray, noiseless: float, batch_size: int) -> float:
    """The rate at which the loop's gain is 1. `settings` are a rate and a curvature at which to try the `quadratic`."""
    if not spectra.treats_all_alike(quadratic, *settings):
        raise NotExactError("The exact method needs an optimiser that treats all parameters alike.")
    curvatures, axes = np.linalg.eigh(hessians.mean(axis=0))
    test_rate, typical = settings
    # The optimiser adds to every curvature, as weight decay does. D is singular where the sum is zero.
    singular, regular = (np.linalg.det(quadratic.first_parameter(test_rate, value)) for value in (0.0, typical))
    added = typical * singular / (regular - singular) if singular else 0.0
    curved = curvatures + added > quadratic.precision.rounding * (typical + abs(added))
    curvatures, axes = curvatures[curved], axes[:, curved]
    noise = (axes.T @ hessians @ axes - np.diag(curvatures)) / np.sqrt(len(hessians) * batch_size)
    tol = 100 * quadratic.precision.eps
    loop = _FeedbackLoop(noise, tol)

    def margin(rate: float) -> float:
        """From 1 at a gain of zero, through 0, to −1 where even the mean grows."""
        flat, sharp = (quadratic.first_parameter(rate, value) for value in (0.0, typical))
        coupling = (sharp - flat) / typical
        steps = flat + curvatures[:, None, None] * coupling
        if (growth(np.linalg.eigvals(steps), discrete=True) >= 0).any():
            return -1.0
        gain = loop.gain(_covariances(steps, coupling[:, 0]))
        return (1 - gain) / (1 + gain)

    low, high = 1e-12 * noiseless, 1.01 * noiseless
    if margin(low) <= 0:
        return 0.0
    if margin(high) > 0:
        raise NotExactError("The rows' Hessians do not add up to that of the whole loss.")
    return min(scipy.optimize.root_scalar(margin, bracket=(low, high), xtol=low, rtol=tol).root, float(noiseless))


class _FeedbackLoop:
    """X ↦ K ⊙ Σ SᵢXSᵢ. It keeps covariances positive, so its rightmost eigenvalue is real, and the largest."""

    def __init__(self, noise: np.ndarray, tol: float) -> None:
        self._rank, self._tol = noise.shape[1], tol
        self._stacked = noise.reshape(-1, self._rank)
        self._start = np.eye(self._rank).ravel()

    def gain(self, covariances: np.ndarray) -> float:
        def turn(errors: np.ndarray) -> np.ndarray:
            halves = (self._stacked @ errors.reshape(self._rank, -1)).reshape(-1, self._rank, self._rank)
            return (covariances * (halves.mT.reshape(self._stacked.shape).T @ self._stacked)).ravel()

        size = len(self._start)
        if not self._stacked.any():
            return 0.0
        if size <= 16:
            return float(np.linalg.eigvals([turn(unit) for unit in np.eye(size)]).real.max())
        operator = types.SimpleNamespace(shape=(size, size), dtype=self._start.dtype, matvec=turn)
        values, vectors = scipy.sparse.linalg.eigs(operator, 1, which="LR", v0=self._start, tol=self._tol)
        self._start = vectors[:, 0].real
        return float(values[0].real)


def _covariances(steps: np.ndarray, drive: np.ndarray) -> np.ndarray:
    """K: the covariance of the errors along j and k under one unit noise. In D, so that small rates keep digits."""
    count, size, _ = steps.shape
    one = np.broadcast_to(np.eye(size), steps.shape)
    change = np.einsum("jab,kcd->jkacbd", steps, one + steps) + np.einsum("jab,kcd->jkacbd", one, steps)
    return np.linalg.solve(-change.reshape(count, count, size**2, size**2), np.outer(drive, drive).ravel())[..., 0]


@jax.jit
def _hessians(batch_loss: Traced, params: PyTree, data: PyTree, batches: jax.Array) -> jax.Array:
    return jax.lax.map(lambda rows: hessian(lambda x: batch_loss(x, stacks.take(data, rows)), params), batches)
