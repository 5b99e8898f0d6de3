"""How close a large model is to overshooting, under an optimiser that treats its parameters differently.

Masked weight decay, frozen layers and per-layer rates all act on each parameter separately. An error that
flips sign at every step then solves (a − b ⊙ H)v = 0 for two vectors a and b, so the step overshoots once
the Hessian preconditioned by a/b has an eigenvalue of 1. That is a symmetric problem. Arnoldi's iteration
on the step itself needs no such structure, but took ten times as long on a million parameters.
"""

import numpy as np

from cgd_jax.curvature.spectrum import eigenpairs
from cgd_jax.stability.landscape import Landscape
from cgd_jax.stability.linearization import probe
from cgd_jax.stability.step_map import StepMap
from cgd_jax.trees import flatten_on_host, unflatten


class Overshoot:
    """Called with a rate, gives one stand-in eigenvalue of D that passes −2 when the step starts to overshoot."""

    def __init__(self, bowl: StepMap, landscape: Landscape, curvature: float) -> None:
        self._bowl, self._landscape, self._curvature = bowl, landscape, curvature
        self._ones = np.ones(landscape.precision.count)
        self._weights = self._squares = np.zeros_like(self._ones)
        self._start = None
        self._value = np.nan

    def applies(self, rate: float) -> bool:
        """Does the step act on each parameter separately, linearly in its gradient, with one buffer at most?"""
        direction = probe(len(self._ones))
        flat, curved = (self._response(rate, value, self._ones) for value in (0.0, self._curvature))
        between = self._response(rate, self._curvature / 2, direction) / direction
        separate = np.allclose(between, (flat + curved) / 2, rtol=1e-3, atol=1e-5 * np.abs(curved).max())
        return separate and self._bowl.size <= 2 * len(self._ones)

    def __call__(self, rate: float) -> np.ndarray:
        flat, curved = (self._response(rate, value, self._ones) for value in (0.0, self._curvature))
        if flat.min() <= -2:  # weight decay overshoots even without the loss
            return flat.min(keepdims=True)
        weights = np.maximum(flat - curved, 0) / self._curvature / (2 + flat)
        top = self._top_eigenvalue(weights) if weights.any() else 0.0
        return np.minimum(flat.min(keepdims=True), -2 * top)

    def _response(self, rate: float, curvature: float, error: np.ndarray) -> np.ndarray:
        return self._bowl.alternating_response(error, rate, curvature)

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
