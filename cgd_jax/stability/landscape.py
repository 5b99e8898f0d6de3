"""The loss near a point: its gradient, and the two ends of its Hessian's spectrum."""

import functools
import warnings
from typing import Any

import jax
import numpy as np

from cgd_jax._core.checks import InconclusiveWarning
from cgd_jax._core.jax_internals import stops_gradient
from cgd_jax._core.precision import full_precision
from cgd_jax._core.tracing import Traced
from cgd_jax._core.trees import flatten, flatten_on_host, unflatten
from cgd_jax.curvature.products import hessian_product, product_rounding, trace_loss, with_true_second_derivative
from cgd_jax.curvature.spectrum import eigenpairs, sharpness
from cgd_jax.run import LossFn, PyTree
from cgd_jax.stability.fields import NotApplicableError, Precision, check_concrete, generic_vector

# The most Hessian-vector products to spend on the smallest eigenvalue.
_SHORT_SEARCH, _LONG_SEARCH = 60, 1000

NO_HESSIAN = (
    "The gradient's Jacobian is not symmetric or not the Hessian, as when stop_gradient hides a target that moves."
)


class Landscape:
    """The gradient and the extreme curvatures at a point. It forms no large matrix, and finds each end only if asked.

    An eigenvalue is NaN if it is not finite or was not found, and exactly zero if it is only rounding error.
    """

    def __init__(self, loss_fn: LossFn, params: PyTree) -> None:
        check_concrete(params)
        self.loss = jax.device_put(trace_loss(loss_fn, params))
        self.params, self.precision = params, Precision.at(params)
        directions = generic_vector(3 * self.precision.count).reshape(3, -1).astype(flatten_on_host(params).dtype)
        results = [_gradient_and_products(self.loss, params, direction) for direction in directions]
        self.gradient, product, _ = results[0]
        slopes = np.array([slope for _, _, slope in results], float)
        self.gradient_norm = float(np.linalg.norm(flatten_on_host(self.gradient).astype(float)))
        # About the root mean square of the eigenvalues, and never above the largest magnitude.
        self.typical = float(np.linalg.norm(slopes) / np.linalg.norm(directions))
        # Is the gradient's Jacobian symmetric, and the one that `eigenpairs` sees? In float32, to within 0.4%.
        with np.errstate(invalid="ignore"):
            forms = directions @ slopes.T
            mismatch = max(np.abs(forms - forms.T).max(), np.linalg.norm(np.asarray(product) - slopes[0]))
        self.has_hessian = not mismatch > 2 * product_rounding(self.loss, params) ** 0.5 * np.linalg.norm(slopes[0])

    def check_hessian(self) -> None:
        """Refuse a loss whose gradient has no symmetric Jacobian."""
        if not self.has_hessian:
            raise NotApplicableError(
                f"{NO_HESSIAN} Gains are chosen from a Hessian. step_stability can judge a given one."
            )

    @functools.cached_property
    def highest(self) -> float:
        return self._round(self._sharpness)

    @property
    def unit(self) -> float:
        """A positive curvature of the loss's own size, at which to try an optimiser."""
        return abs(self.highest if self.has_hessian else self.typical) or 1.0

    @functools.cached_property
    def lowest(self) -> tuple[float, float]:
        """The smallest eigenvalue, and how far below that it may be: a network's lies in a cluster near zero."""
        value, error = self._smallest(_LONG_SEARCH)
        return (self._round(value) if error <= 1e-2 * self._scale else np.nan), error

    @functools.cached_property
    def saddle_curvature(self) -> float:
        """The negative curvature if this is a saddle or a maximum, else 0. On a slope, it marks no saddle."""
        if self.typical <= self.highest and not self.is_stationary_for(10 * self.highest):
            return 0.0
        # Unless the gradient is tiny, only strong negative curvature would count, and that is quickly found.
        budget = _LONG_SEARCH if self.is_stationary_for(0.01 * self.highest) else _SHORT_SEARCH
        # Converged or not, the estimate is never below the truth.
        value = self._round(self._smallest(budget)[0])
        return value if value < 0 and (self.highest <= 0 or self.is_stationary_for(-value)) else 0.0

    def is_stationary_for(self, curvature: float) -> bool:
        """Would this much curvature cancel the gradient within a negligible distance?"""
        return self.gradient_norm <= self.precision.nearby * curvature

    @functools.cached_property
    def _sharpness(self) -> float:
        with warnings.catch_warnings(action="ignore", category=InconclusiveWarning):  # the caller gives the reason
            return float(sharpness(self.loss, self.params))

    @property
    def _scale(self) -> float:
        return float(np.fmax(abs(self._sharpness), self.typical))

    def _smallest(self, max_hvps: int) -> tuple[float, float]:
        """An estimate, and its residual if it did not converge."""
        pairs = eigenpairs(self.loss, self.params, which="smallest", max_hvps=max_hvps)
        return float(np.asarray(pairs.values)[0]), 0.0 if pairs.converged else float(np.asarray(pairs.residuals)[0])

    def _round(self, value: float) -> float:
        return 0.0 if abs(value) <= self.precision.rounding * self._scale else value


@jax.jit
def _gradient_and_products(loss: Traced, params: PyTree, direction: jax.Array) -> tuple[Any, ...]:
    """The gradient, the Hessian's product with `direction`, and the gradient's true slope along it."""
    with full_precision():
        tangent = unflatten(direction, params)
        product = slope = hessian_product(loss, params)(tangent)
        if stops_gradient(loss.jaxpr):
            moving = with_true_second_derivative(loss, straight_through=True)
            slope = jax.jvp(jax.grad(moving), (params,), (tangent,))[1]
        return jax.grad(loss)(params), flatten(product), flatten(slope)
