"""Linearise a flow or a step at a point, and decide how far the linearisation can be trusted."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cgd_jax._core.jax_internals import is_traced
from cgd_jax.run import PyTree
from cgd_jax.stability.modes import Modes, sort_modes
from cgd_jax.stability.verdicts import Stability, Verdict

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
class Field:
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


def assess(
    field: Field,
    find_root: Callable[[np.ndarray, np.ndarray, Precision], np.ndarray | None] = offset_to_root,
    objection: str | None = None,
    period: int = 1,
) -> Stability:
    """The verdicts on `field`. An `objection` is a reason why its Jacobian, even if finite, proves nothing.

    A discrete field may be that of a cycle of `period` steps.
    """
    value, matrix, precision = field.value(), field.matrix(), field.precision
    residual = float(np.linalg.norm(value * field.units))
    shift = float(field.discrete)
    jacobian = matrix * np.outer(field.units, 1 / field.units) + shift * np.eye(len(matrix))

    finite = np.isfinite(value).all() and np.isfinite(matrix).all()
    if finite and objection is None:
        offset = find_root(matrix, value, precision)
    else:  # Newton's step means nothing, so only a clear move of the parameters counts.
        offset = None if np.abs(value[: precision.count]).max() > precision.nearby else np.zeros_like(value)
    modes = sort_modes(matrix, uncertainty(matrix, field.matrix, offset, precision), field.discrete) if finite else None

    if offset is None and period > 1:
        verdict = Verdict.not_an_equilibrium
        reason = f"The state is not back after {period} steps (residual {residual:.3g}), so it is on no such cycle."
    elif offset is None:
        verdict = Verdict.not_an_equilibrium
        reason = f"The state moves from here (residual {residual:.3g}), so this is no point to return to."
        reason += " A critical rate does not need an equilibrium." if field.discrete else ""
    elif objection is not None or modes is None:
        verdict = Verdict.inconclusive
        reason = objection or NOT_FINITE
    else:
        verdict, reason = _conclude(modes, field.discrete, period)
    linear, eigenvalues, blocks = None, np.full(len(matrix), np.nan, complex), {}
    if modes is not None:
        linear, eigenvalues = modes.linear_verdict, modes.eigenvalues + shift
        blocks = {point + shift: sizes for point, sizes in modes.jordan_blocks.items()}
    return Stability(verdict, linear, reason, residual, jacobian, eigenvalues, blocks, field.discrete)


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


def _conclude(modes: Modes, discrete: bool, period: int) -> tuple[Verdict, str]:
    worst, total = modes.eigenvalues[0], len(modes.eigenvalues)
    figure = f"spectral radius {abs(1 + worst):.6g}" if discrete else f"largest real part {worst.real:.6g}"
    figure += f" over {period} steps" if period > 1 else ""
    if modes.growing:
        cause = ""
        if period > 1:
            cause = " An error flips sign at each turn, as it does once the period has doubled." * bool(worst.real < -1)
        elif discrete and worst.real < -1:
            cause = " The step overshoots: lower the learning rate."
        elif worst.imag == 0:
            cause = " The state is pushed straight away, as it is from a saddle or a maximum."
        return Verdict.unstable, f"Errors grow in {modes.growing} of {total} modes ({figure}).{cause}"
    if not modes.marginal:
        return Verdict.asymptotically_stable, f"Every small error decays ({figure})."
    neutral = sum(modes.jordan_blocks.get(0.0, ()))
    detail = f" The state is free to drift along {neutral} of them, as along a flat direction." if neutral else ""
    if modes.largest_block > 1:
        detail = f" A Jordan block of size {modes.largest_block} makes the linearised system unstable."
    return Verdict.inconclusive, (
        f"No mode grows exponentially, but the stability boundary holds {modes.marginal} of {total}, "
        f"and there higher-order terms decide.{detail}"
    )
