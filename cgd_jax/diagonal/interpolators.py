"""The solutions of Xβ = y that a run is compared with. All are computed on the host, in float64."""

from typing import Any, NamedTuple

import numpy as np

from cgd_jax._core.checks import warn_inconclusive
from cgd_jax.diagonal.inputs import checked_data, checked_scales, positive

TINY = 1e-300


class RowSpace(NamedTuple):
    """X = basis · diag(sizes) · rows, cut to the rank of X. Least squares means `rows @ beta == target`."""

    basis: np.ndarray
    sizes: np.ndarray
    rows: np.ndarray
    target: np.ndarray

    @property
    def factor(self) -> np.ndarray:
        """F, of full row rank, with FᵀF = XᵀX/n."""
        return self.sizes[:, None] * self.rows / np.sqrt(len(self.basis))


class FlowEnd(NamedTuple):
    """β = w₊² − w₋² and mass = w₊² + w₋²."""

    beta: np.ndarray
    mass: np.ndarray


def row_space(X: np.ndarray, y: np.ndarray) -> RowSpace:
    """The independent constraints among those of Xβ = y."""
    basis, sizes, rows = np.linalg.svd(X, full_matrices=False)
    keep = sizes > max(X.shape) * np.finfo(float).eps * sizes[0]
    return RowSpace(basis[:, keep], sizes[keep], rows[keep], y @ basis[:, keep] / sizes[keep])


def least_l2(X: Any, y: Any) -> np.ndarray:
    """The interpolator of least ℓ2 norm, which gradient flow finds from a large start.

    If no β gives Xβ = y, this and the other solutions are chosen among the least-squares fits.

    Example:
        >>> from cgd_jax import diagonal
        >>> diagonal.least_l2([1.0, 0.5], 1.0)
        array([0.8, 0.4])
    """
    space = row_space(*checked_data(X, y))
    return space.target @ space.rows


def least_l1(X: Any, y: Any) -> np.ndarray:
    """An interpolator of least ℓ1 norm, which gradient flow finds from a small start.

    Example:
        >>> from cgd_jax import diagonal
        >>> diagonal.least_l1([1.0, 0.5], 1.0)
        array([1., 0.])
    """
    from scipy.optimize import linprog  # slow to import, and needed only here

    _, _, rows, target = row_space(*checked_data(X, y))
    size = np.linalg.norm(target) or 1.0  # the solver's tolerances are absolute
    solution = linprog(np.ones(2 * rows.shape[1]), A_eq=np.hstack([rows, -rows]), b_eq=target / size)
    if not solution.success:
        warn_inconclusive(f"The linear program for the least ℓ1 norm failed: {solution.message}")
        return np.full(rows.shape[1], np.nan)
    return size * np.subtract(*solution.x.reshape(2, -1))


def gradient_flow_limit(X: Any, y: Any, *, alpha: Any, scales: tuple[float, float] = (1.0, 1.0)) -> np.ndarray:
    """Where gradient flow ends: β = 2α² sinh(Xᵀz), with z fixed by Xβ = y.

    Args:
        X: The data, of shape (n, d). A 1-D array is one sample.
        y: The n targets.
        alpha: The size of the start. An array gives one β for each entry.
        scales: As in `make_run`. With unequal scales, β = α²(s₊² exp(Xᵀz) − s₋² exp(−Xᵀz)).

    Example:
        >>> from cgd_jax import diagonal
        >>> diagonal.gradient_flow_limit([1.0, 0.5], 1.0, alpha=0.01).round(6)
        array([0.995013, 0.009974])

    Source: Woodworth et al., "Kernel and Rich Regimes in Overparametrized Models", 2020.
    """
    return _flow_end_of(row_space(*checked_data(X, y)), alpha, scales).beta


def critical_rate(X: Any, y: Any, *, alpha: Any, scales: tuple[float, float] = (1.0, 1.0)) -> np.ndarray:
    """2/S at the gradient-flow limit: above this rate gradient descent cannot end there.

    The arguments are those of `gradient_flow_limit`. For X = (1, x), |x| < 1 and small α it is 1/|y|.

    Example:
        >>> from cgd_jax import diagonal
        >>> print(f"{diagonal.critical_rate([1.0, 0.5], 1.0, alpha=0.01):.4f}")
        1.0025
    """
    space = row_space(*checked_data(X, y))
    with np.errstate(divide="ignore"):
        return 2 / curvatures(space.factor, _flow_end_of(space, alpha, scales).mass).max(axis=-1, initial=0)


def curvatures(factor: np.ndarray, mass: np.ndarray) -> np.ndarray:
    """The Hessian's non-zero eigenvalues at a minimiser, from `RowSpace.factor` and w₊² + w₋²."""
    kernel = 2 * (factor * mass[..., None, :]) @ factor.mT
    if kernel.shape[-1] == 1:
        return kernel[..., 0]
    return np.where(np.isnan(kernel).any(-1), np.nan, np.linalg.eigvalsh(np.nan_to_num(kernel)))


def _flow_end_of(space: RowSpace, alpha: Any, scales: Any) -> FlowEnd:
    alpha = positive("alpha", alpha)
    plus, minus = checked_scales(scales)
    return flow_end(space.rows, space.target, plus * alpha, minus * alpha)


def flow_end(rows: np.ndarray, target: np.ndarray, plus: np.ndarray, minus: np.ndarray) -> FlowEnd:
    """The end of the flow from the start w₊ = `plus`, w₋ = `minus`. Leading axes are batches.

    The flow keeps w₊w₋, so β = 2w₊w₋ sinh(h), and it moves h within the row space. This is Newton's method
    on h, through logarithms, since the weights span hundreds of decades when the start is small.
    """
    log_product = (np.log(plus) + np.log(minus))[..., None]
    first = np.log(plus / minus)[..., None]
    h = first + np.zeros(rows.shape[-1])
    largest = np.abs(rows).max(axis=(-2, -1), initial=TINY)[..., None]
    beta = mass = solved = np.array(False)
    for _ in range(200 + 20 * target.shape[-1]):
        level = log_product + np.abs(h)  # the logarithm of the larger square
        shortfall = -np.expm1(-2 * np.abs(h))
        beta, mass = np.sign(h) * np.exp(level) * shortfall, np.exp(level) * (2 - shortfall)
        miss = target - (rows * beta[..., None, :]).sum(axis=-1)
        missing = np.abs(miss).sum(axis=-1, keepdims=True)
        rounding = 1e-13 * np.abs(beta) + 4e-15 * mass * (np.abs(h) + np.abs(first))
        solved = missing <= (np.abs(rows) * rounding[..., None, :]).sum(axis=(-2, -1))[..., None]
        if solved.all():
            return FlowEnd(beta, mass)
        kernel = (rows * mass[..., None, :]) @ rows.mT
        # The ridge keeps the system solvable while fewer than n features have left the start.
        ridge = 1e-15 * np.trace(kernel, axis1=-2, axis2=-1) + 1e-200 * missing[..., 0] + TINY
        dual = np.linalg.solve(kernel + ridge[..., None, None] * np.eye(target.shape[-1]), miss[..., None])
        move = (dual * rows).sum(axis=-2)
        # A full step overshoots exponentially. No square may grow over e-fold, except towards the size of the miss.
        room = np.maximum(1, np.log(missing / largest + TINY) - 2 - log_product - np.sign(move) * h)
        h = h + move / np.maximum(1, (np.abs(move) / room).max(axis=-1, keepdims=True))
    warn_inconclusive("Newton's method did not reach the gradient-flow limit.")
    return FlowEnd(np.where(solved, beta, np.nan), np.where(solved, mass, np.nan))
