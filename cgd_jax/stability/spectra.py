"""The eigenvalues of a step at any rate, where the Hessian is the loss's and the gradient is zero.

A spectrum is a function from a rate to eigenvalues of D = Jacobian − I.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax

from cgd_jax._core.precision import full_precision, working_dtype
from cgd_jax._core.trees import dot, flatten, flatten_on_host, unflatten
from cgd_jax.curvature.dense import hessian
from cgd_jax.curvature.spectrum import eigenpairs
from cgd_jax.run import LossFn, PyTree, Run
from cgd_jax.stability.fields import VectorField, generic_vector
from cgd_jax.stability.landscape import Landscape
from cgd_jax.stability.response import alternating_response
from cgd_jax.stability.step_map import StepMap
from cgd_jax.stability.traced_run import TracedRun

MakeOptimizer = Callable[..., optax.GradientTransformation]
StepSpectrum = Callable[[float], np.ndarray]


def quadratic_step(make_optimizer: MakeOptimizer, landscape: Landscape, rate: float, curvature: float) -> StepMap:
    """The step at the minimum of an isotropic quadratic, H = curvature·I, with the settings (rate, curvature)."""

    def make_loss(curvature: float) -> LossFn:
        def quadratic(params: PyTree) -> jax.Array:
            offset = jax.tree.map(jnp.subtract, params, landscape.params)
            return curvature / 2 * dot(offset, offset)

        return quadratic

    return _step(make_optimizer, make_loss, landscape, (rate, curvature))


def tilted_step(make_optimizer: MakeOptimizer, landscape: Landscape, rate: float) -> StepMap:
    """The step on the loss itself, tilted so that its gradient is zero, with the setting (rate,)."""
    return _step(make_optimizer, lambda: lambda x: landscape.loss(x) - dot(landscape.gradient, x), landscape, (rate,))


def convex_step(make_optimizer: MakeOptimizer, landscape: Landscape, rate: float) -> StepMap:
    """The same on the quadratic with the loss's Hessian, but with its negative eigenvalues set to zero."""
    values, vectors = np.linalg.eigh(np.asarray(hessian(landscape.loss, landscape.params), float))
    root = (vectors * np.sqrt(np.maximum(values, 0))).astype(working_dtype(landscape.params))

    def convex(params: PyTree) -> jax.Array:
        return jnp.sum((flatten(optax.tree.sub(params, landscape.params)) @ root) ** 2) / 2

    return _step(make_optimizer, lambda: convex, landscape, (rate,))


def treats_all_alike(quadratic: StepMap, rate: float, curvature: float) -> bool:
    """Is D = M ⊗ I, for a small M with a row for the parameters and one for each buffer, such as momentum?"""
    return all(_is_kronecker(quadratic.field(rate, value)) for value in (0.0, curvature))


def _is_kronecker(field: VectorField) -> bool:
    blocks, left_over = divmod(len(field.units), field.precision.count)
    direction = generic_vector(field.precision.count)

    def scales_evenly(unit: np.ndarray) -> bool:
        tangent = np.outer(unit, direction).ravel()
        ratios = field.evaluate(np.zeros_like(tangent), tangent)[1].reshape(blocks, -1) / direction
        # A buffer's change is found as new − old, so it is only as exact as the buffer itself.
        size = np.abs(ratios).max(axis=1) + unit * (np.arange(blocks) > 0)
        return bool((np.ptp(ratios, axis=1) <= field.precision.rounding * size).all())

    return not left_over and all(map(scales_evenly, np.eye(blocks)))


def modal_spectrum(quadratic: StepMap, lowest: float, highest: float) -> StepSpectrum:
    """If all parameters are treated alike, each eigenvector of H moves as on a quadratic with its eigenvalue.

    The Hessian's two ends decide: with one buffer, the stable curvatures are an interval. With more, a few
    in between are checked too.
    """
    curvatures = np.linspace(lowest, highest, 2 if quadratic.size <= 2 * quadratic.precision.count else 9).tolist()
    return lambda rate: np.concatenate(
        [_eigenvalues_or_nan(quadratic.first_parameter(rate, value)) for value in curvatures]
    )


def dense_spectrum(step: StepMap, may_drift: bool) -> StepSpectrum:
    """Every eigenvalue, for any optimiser.

    Unless a saddle or a gain may push the state away, one to the right of zero can only be the loss curving
    down, which counts as flat.
    """

    def spectrum(rate: float) -> np.ndarray:
        values = _eigenvalues_or_nan(step.field(rate).matrix())
        return values if may_drift else np.where(values.real > 0, 0, values)

    return spectrum


class SeparableSpectrum:
    """A spectrum for a large model whose parameters are treated differently: one value, which passes −2 at the limit.

    Masked weight decay, frozen layers and per-layer rates all act on each parameter separately. An error that
    flips sign at every step then solves (a − b ⊙ H)v = 0 for two vectors a and b, so the step overshoots once
    the Hessian preconditioned by a/b has an eigenvalue of 1. That is a symmetric problem. Arnoldi's iteration
    on the step itself needs no such structure, but is about ten times slower on a million parameters.
    """

    def __init__(self, quadratic: StepMap, landscape: Landscape, curvature: float) -> None:
        self._quadratic, self._landscape, self._curvature = quadratic, landscape, curvature
        self._ones = np.ones(landscape.precision.count)
        self._weights = self._squares = np.zeros_like(self._ones)
        self._start = None
        self._value = np.nan

    def applies(self, rate: float) -> bool:
        """Does the step act on each parameter separately, linearly in its gradient, with one buffer at most?"""
        direction = generic_vector(len(self._ones))
        flat, curved = (self._response(rate, value, self._ones) for value in (0.0, self._curvature))
        between = self._response(rate, self._curvature / 2, direction) / direction
        separate = np.allclose(between, (flat + curved) / 2, rtol=1e-3, atol=1e-5 * np.abs(curved).max())
        return separate and self._quadratic.size <= 2 * len(self._ones)

    def __call__(self, rate: float) -> np.ndarray:
        flat, curved = (self._response(rate, value, self._ones) for value in (0.0, self._curvature))
        if flat.min() <= -2:  # weight decay overshoots even without the loss
            return flat.min(keepdims=True)
        weights = np.maximum(flat - curved, 0) / self._curvature / (2 + flat)
        top = self._top_eigenvalue(weights) if weights.any() else 0.0
        return np.minimum(flat.min(keepdims=True), -2 * top)

    def _response(self, rate: float, curvature: float, error: np.ndarray) -> np.ndarray:
        """The update for an error that flips sign at every step, once the state flips with it."""
        errors = np.array([curvature * error, error], self._quadratic.dtype)
        return np.asarray(self._quadratic.apply(_flipping_update, (rate, curvature), *errors), float)

    def _top_eigenvalue(self, weights: np.ndarray) -> float:
        if np.array_equal(weights > 0, self._weights > 0):
            # Between rates the weights mostly just scale. The last eigenvector then serves, to second order.
            ratios = self._weights[weights > 0] / weights[weights > 0]
            if np.ptp(ratios) <= 1e-3 * ratios.min():
                return self._value / np.sum(self._squares[weights > 0] * ratios)
        params = self._landscape.params
        with np.errstate(divide="ignore"):  # a frozen parameter is infinitely stiff
            stiffness = unflatten(1 / weights, params)
        pairs = eigenpairs(self._landscape.loss, params, start=self._start, preconditioner=stiffness)
        self._weights, self._start = weights, pairs.vectors
        self._squares = flatten_on_host(pairs.vectors).astype(float) ** 2
        self._squares /= self._squares.sum()
        self._value = float(np.asarray(pairs.values)[0]) if pairs.converged else np.nan
        return self._value


@full_precision()
def _flipping_update(start: TracedRun, change: jax.Array, offset: jax.Array) -> jax.Array:
    _, update, point = start.evaluated()
    return flatten(
        alternating_response(update, point, unflatten(change, point.params), unflatten(offset, point.params))
    )


def _eigenvalues_or_nan(matrix: np.ndarray) -> np.ndarray:
    return np.linalg.eigvals(matrix) if np.isfinite(matrix).all() else np.array([np.nan])


def _step(make_optimizer: MakeOptimizer, make_loss: Callable[..., LossFn], at: Landscape, settings: tuple) -> StepMap:
    def make_run(rate: float, *rest: float) -> Run:
        return Run(make_loss(*rest), at.params, make_optimizer(rate))

    return StepMap(make_run, settings, at.precision)
