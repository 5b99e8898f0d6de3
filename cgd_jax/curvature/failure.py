"""The warning that comes with a curvature reading that is NaN."""

from collections.abc import Callable

import jax
import numpy as np

from cgd_jax._core.inconclusive import warn_inconclusive
from cgd_jax.curvature.lanczos import TopValue

_NOT_FINITE = "a product was not finite, as where the loss or its first two derivatives are not"


def warn_if_nan(name: str, value: jax.Array, reason: Callable[[], str] = lambda: _NOT_FINITE) -> None:
    """Warn if `value` holds a NaN. Under `jit` or `vmap` that is not known yet."""
    if not isinstance(value, jax.core.Tracer) and np.isnan(np.asarray(value)).any():
        warn_inconclusive(f"{name} is NaN: {reason()}.")


def why_unconverged(top: TopValue, max_products: int | None) -> str:
    """Why a solver with this budget, if it had one, gave up."""
    if not np.isfinite(top.radius):
        return _NOT_FINITE
    if max_products is not None and int(top.products) + 2 >= max_products:  # Davidson needs two to go on
        return f"it had not converged after {top.products} Hessian-vector products. Raise max_hvps, or tol"
    return (
        "the Hessian-vector products are not those of a symmetric matrix. A custom derivative or a stop_gradient "
        "can cause that, and so can rounding noise that is larger than tol"
    )
