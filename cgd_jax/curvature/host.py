"""Eigenpairs by SciPy's `eigsh`, for a small problem on a CPU outside `jit`.

Only the product is compiled then, which takes a fifth of the time that a whole solver does. The pairs must pass
the same tests as those of the compiled solvers.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from scipy.sparse.linalg import ArpackError, LinearOperator, eigsh

from cgd_jax.curvature.certificate import look_for_missed
from cgd_jax.curvature.davidson import Ritz
from cgd_jax.curvature.lanczos import Goal

MAX_SIZE = 2**15  # parameters. Above this, a compiled solver soon repays its compilation
_SPARE_VECTORS = 10  # in ARPACK's basis, beyond two for each pair
_MAX_RESTARTS = 40  # by then the products have taken as long as compiling a solver would


class _NotFiniteError(ArithmeticError):
    """ARPACK must not be given a NaN."""


def top_pairs(
    product: Callable[[np.ndarray], jax.Array], size: int, dtype: np.dtype, k: int, goal: Goal, bound: float
) -> Ritz | None:
    """The top `k` pairs, with no eigenvalue missed that is more than `bound` of itself above the last.

    None if ARPACK does not deliver them, as it may not for an eigenvalue that is repeated or is zero.
    """
    products = 0

    def operator(vector: np.ndarray) -> np.ndarray:
        nonlocal products
        products += 1
        image = np.asarray(product(vector))
        if not np.isfinite(image).all():
            raise _NotFiniteError
        return image

    basis_size = 2 * k + _SPARE_VECTORS
    restarts = min(_MAX_RESTARTS, goal.max_products // basis_size - 1)
    if restarts < 1 or size <= basis_size:
        return None
    matrix = LinearOperator(shape=(size, size), matvec=operator, dtype=dtype)  # pyrefly: ignore
    starts = np.random.default_rng(0).normal(size=(2, size)).astype(dtype)
    try:
        tol = max(goal.tol, goal.rounding)
        values, vectors = eigsh(matrix, k, which="LA", v0=starts[0], ncv=basis_size, maxiter=restarts, tol=tol)
        with np.errstate(all="ignore"):
            ritz, errors = _with_residuals(operator, values[::-1], vectors.T[::-1].copy(), goal)
            left = goal._replace(tol=bound, max_products=(goal.max_products - products) * ritz.converged)
            check = look_for_missed(operator, ritz, errors, k, left, starts[1])
    except (ArpackError, _NotFiniteError):
        return None
    return ritz._replace(products=np.int32(products)) if check.polynomials.rule_out(size) else None


def _with_residuals(
    operator: Callable[[np.ndarray], np.ndarray], values: Any, vectors: Any, goal: Goal
) -> tuple[Ritz, np.ndarray]:
    """The pairs, and their residual vectors over the radius. ARPACK only estimates those, and assumes symmetry."""
    radius = np.abs(values).max()
    errors = (np.stack([operator(vector) for vector in vectors]) - values[:, None] * vectors) / radius
    residuals = radius * np.linalg.norm(errors, axis=1)
    converged = (residuals <= goal.allowed(values, radius)).all()
    return Ritz(values, vectors, residuals, radius, converged, 0), errors
