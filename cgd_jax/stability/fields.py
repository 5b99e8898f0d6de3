"""A flow or a step near a point, as a function on the host, and what rounding lets it show."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cgd_jax._core.jax_internals import is_traced
from cgd_jax.run import PyTree

# All the eigenvalues and ranks of a larger unsymmetric matrix take minutes.
DENSE_LIMIT = 2048

NOT_FINITE = "The loss or the update has no finite derivative here, as √x and ‖x‖ have none at zero."
NOT_SMOOTH = "The gradient or the update has a jump or a kink here, as sign and relu have at zero."


class NotApplicableError(ValueError):
    """The problem is past a stated limit of this analysis, though others may take it."""


@dataclasses.dataclass(frozen=True)
class Precision:
    """What can be resolved around a point, given its dtype and size."""

    eps: float
    count: int
    largest: float

    @classmethod
    def at(cls, params: PyTree) -> "Precision":
        leaves = [np.asarray(leaf) for leaf in jax.tree.leaves(params)]
        return cls(
            eps=max(float(jnp.finfo(leaf.dtype).eps) for leaf in leaves),
            count=sum(leaf.size for leaf in leaves),
            largest=max(float(np.abs(leaf).max(initial=0.0)) for leaf in leaves),
        )

    @property
    def magnitude(self) -> float:
        """The size against which distances are judged. A point near the origin gives none of its own."""
        return max(self.largest, 1.0)

    @property
    def rounding(self) -> float:
        """The error of a computed Jacobian or Hessian, relative to its norm."""
        return self.eps * (16 + min(self.count, DENSE_LIMIT) ** 0.5)

    @property
    def nearby(self) -> float:
        """A point this close to an equilibrium counts as one. A converged run is seldom exactly on one."""
        return max(self.eps**0.5, 1e-6) + 256 * self.eps * self.magnitude


@dataclasses.dataclass(frozen=True)
class VectorField:
    """F near a point z, for a flow z' = F(z) or a step z ← z + F(z). The parameters come first in z.

    Attributes:
        evaluate: `evaluate(offset, tangent)` gives F(z + offset), and its derivative along `tangent`.
        units: The size of each entry of z, relative to a parameter's. Momentum and velocity grow with the
            scale of the loss, and one tolerance can only serve the whole matrix once that is divided out.
    """

    evaluate: Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
    units: np.ndarray
    precision: Precision
    discrete: bool

    def value(self, offset: np.ndarray | float = 0.0) -> np.ndarray:
        """F(z + offset). Here and below, every vector is measured in `units`."""
        return self.evaluate(offset * self.units, np.zeros_like(self.units))[0] / self.units

    def slope(self, tangent: np.ndarray, offset: np.ndarray | float = 0.0) -> np.ndarray:
        return self.evaluate(offset * self.units, tangent * self.units)[1] / self.units

    def matrix(self, offset: np.ndarray | float = 0.0) -> np.ndarray:
        """D = ∂F/∂z, a column at a time: one compilation and one product's memory serve every size."""
        return np.stack([self.slope(column, offset) for column in np.eye(len(self.units))], axis=1)

    def why_not_smooth(self, entries: int) -> str | None:
        """Why the derivative does not predict F on both sides of z, over its first `entries`. None if it does.

        Autodiff gives `sign` and `relu` a derivative at zero as well. Rounding and higher-order terms
        spoil the prediction at some distances, but a jump or a kink spoils it at all of them.
        """
        direction = np.where(np.arange(len(self.units)) < entries, generic_vector(len(self.units)), 0.0)
        here, slope = self.value()[:entries], self.slope(direction)[:entries]
        if not np.isfinite([here, slope]).all():
            return NOT_FINITE
        allowed = 0.02 * np.abs(slope).max() or self.precision.eps**0.5

        def predicts(distance: float) -> bool:
            quotient = (self.value(distance * direction)[:entries] - here) / distance
            return bool(np.abs(quotient - slope).max() <= allowed)

        longest = 8 * self.precision.eps**0.5 * self.precision.magnitude
        distances = longest / 8.0 ** np.arange(8)
        distances = distances[distances > 2 * self.precision.eps * self.precision.largest]  # less would round away
        return None if any(predicts(distance) and predicts(-distance) for distance in distances) else NOT_SMOOTH


def check_concrete(params: PyTree) -> None:
    """Refuse to run under `jit` or `vmap`: verdicts and their reasons are worked out on the host."""
    if is_traced(params):
        raise TypeError("The stability functions cannot run under jit or vmap. Call them in a loop, or use sharpness.")


def as_learning_rate(value: Any) -> float:
    """`value` as a float, or an error if it is a schedule or is not positive."""
    if callable(value) or np.ndim(value) != 0 or not 0 < value < np.inf:
        raise ValueError(f"learning_rate must be one positive number, and not a schedule, got {value!r}.")
    return float(value)


def check_dense_size(size: int) -> None:
    """Refuse a Jacobian too large to analyse whole."""
    if size > DENSE_LIMIT:
        raise NotApplicableError(
            f"A dense Jacobian is limited to {DENSE_LIMIT:,} rows, and this one has at least {size:,}. "
            "critical_learning_rate and eigenpairs have no such limit."
        )


def generic_vector(size: int) -> np.ndarray:
    """A fixed vector in general position, with no entry near zero."""
    uniform = np.random.default_rng(0).uniform(-0.5, 0.5, size)
    return uniform + np.copysign(0.5, uniform)


def offset_to_root(matrix: np.ndarray, value: np.ndarray, precision: Precision) -> np.ndarray | None:
    """Newton's step to the nearest zero of `value + matrix @ offset`, or None if there is none nearby."""
    if not value.any():
        return np.zeros_like(value)
    most = precision.nearby + precision.rounding * precision.magnitude * len(value) ** 0.5
    if np.linalg.norm(value) > most * np.linalg.norm(matrix):  # too far in any case, so spare the decomposition
        return None
    left, singular, right = np.linalg.svd(matrix)
    components, noise = left.T @ value, precision.rounding * singular[0]
    reachable = (singular > noise) & (np.abs(components) <= precision.nearby * singular)
    if not (reachable | (np.abs(components) <= noise * precision.magnitude)).all():
        return None
    return -right[reachable].T @ (components[reachable] / singular[reachable])


def _spectral_norm(matrix: np.ndarray) -> float:
    """By a few power iterations. A tolerance is not worth a singular value decomposition."""
    vector, norm = generic_vector(len(matrix)), 0.0
    for factor in (matrix, matrix.T) * 4:
        vector = factor @ (vector / (np.linalg.norm(vector) or 1.0))
        norm = np.linalg.norm(vector)
    return float(norm)


def uncertainty(
    matrix: np.ndarray, matrix_at: Callable[[np.ndarray], np.ndarray], offset: np.ndarray | None, precision: Precision
) -> float:
    """How far a Jacobian may be from that at the equilibrium itself, which Newton's step puts at `offset`."""
    error = precision.rounding * _spectral_norm(matrix)
    if offset is not None and offset.any():
        # Just beside the minimum of θ⁴ the curvature is positive, yet at it there is none. Newton's step
        # removes at least half of such curvature, whatever the power.
        error += 4 * _spectral_norm(np.nan_to_num(matrix_at(offset) - matrix, nan=np.abs(matrix).max()))
    return error
