"""Gains with which `cgd` holds a given point at a given learning rate."""

import dataclasses

import numpy as np
import optax

from cgd_jax._core.trees import flatten_on_host, unflatten
from cgd_jax.control.controller import cgd
from cgd_jax.control.gains import MatrixGain
from cgd_jax.curvature.dense import hessian
from cgd_jax.curvature.products import working_params
from cgd_jax.run import LossFn, PyTree
from cgd_jax.stability.fields import DENSE_LIMIT, as_learning_rate, offset_to_root, uncertainty
from cgd_jax.stability.from_run import takes_run
from cgd_jax.stability.landscape import Landscape


@dataclasses.dataclass(frozen=True, eq=False)
class GainDesign:
    """Gains for `cgd`, and what they achieve. Print it for the reason.

    Attributes:
        k1: Always 0. K₁ has no part in the Jacobian at the setpoint, and only limits the basin around it.
        k2: The fastest scalar gain, or a `MatrixGain` if no scalar is stabilising. NaN if the curvature is unknown.
        setpoint: The point to hold.
        learning_rate: The rate that the gains are for.
        spectral_radius: Of the step's Jacobian with these gains: the factor by which errors shrink.
        feasible: Whether these gains make the setpoint an asymptotically stable fixed point.
        interval: The open interval of stabilising scalar gains, or None if there is none.
        is_minimum: Whether the setpoint is a local minimum. None if a flat direction leaves that open.
        reason: All this in words.
    """

    k1: float
    k2: float | MatrixGain
    setpoint: PyTree = dataclasses.field(repr=False)
    learning_rate: float
    spectral_radius: float
    feasible: bool
    interval: tuple[float, float] | None
    is_minimum: bool | None
    reason: str

    def optimizer(self) -> optax.GradientTransformationExtraArgs:
        """`cgd` with this rate, these gains and this setpoint."""
        return cgd(self.learning_rate, self.k1, self.k2, setpoint=self.setpoint)

    def __str__(self) -> str:
        return self.reason


@takes_run()
def design_gains(loss_fn: LossFn, params: PyTree, learning_rate: float) -> GainDesign:
    """The gains with which `cgd` returns fastest to `params`, taken as its setpoint.

    The step's Jacobian there is I − η(H − K₂). A scalar gain is stabilising if λmax − 2/η < k₂ < λmin, and
    fastest at k₂ = (λmax + λmin)/2 − 1/η. If λmax − λmin ≥ 2/η there is none, and the design is the matrix
    K₂ = H − I/η, which on a quadratic reaches the setpoint in one step. That needs at most 2,048 parameters.

    Such gains can hold a saddle or a maximum just as well, so look at `is_minimum`. To train towards a
    minimum that you do not know yet, use `stabilize`.

    `design_gains(run)` takes all three arguments from a `Run`, and `design_gains(run, learning_rate)` the first two.

    Args:
        loss_fn: `loss_fn(params)` returns a real scalar.
        params: The setpoint: any pytree of real floating-point arrays.
        learning_rate: η, a positive number.

    Example:
        >>> import jax.numpy as jnp, cgd_jax
        >>> ellipse = cgd_jax.problems.TOY_PROBLEMS["ellipse"].loss
        >>> design = cgd_jax.design_gains(ellipse, jnp.zeros(2), learning_rate=0.5)
        >>> design.interval, design.k2, design.spectral_radius, design.feasible
        ((0.0, 1.0), 0.5, 0.75, True)
    """
    rate = as_learning_rate(learning_rate)
    landscape = Landscape(loss_fn, working_params(params))
    matrix, lowest, error, highest = _curvature(landscape)
    if not np.isfinite([lowest, highest, landscape.gradient_norm]).all():
        reason = "No gain can be designed: the Hessian is not finite here, or its spectrum's ends were not found."
        return GainDesign(0.0, np.nan, landscape.params, rate, np.nan, False, None, None, reason)
    stationary, is_minimum, caveat = _kind_of_point(landscape, matrix, lowest, error, highest)
    lowest -= error
    rounding = landscape.precision.rounding

    k2: float | MatrixGain = (highest + lowest) / 2 - 1 / rate
    radius = rate * (highest - lowest) / 2
    interval = (highest - 2 / rate, lowest) if radius < 1 - rounding else None
    if interval:
        reason = f"Scalar gains between {interval[0]:.6g} and {interval[1]:.6g} are stable, and {k2:.6g} is fastest."
    else:
        reason = f"No scalar gain is stable at rates from 2/(λmax − λmin) = {2 / (highest - lowest):.6g} up."
        if matrix is None:
            reason += (
                f" A matrix gain is limited to {DENSE_LIMIT:,} parameters, so k2 is only the least unstable scalar."
            )
        else:
            k2, radius = _matrix_gain(matrix, rate, landscape)
            reason += " The matrix gain H − I/η is " + ("stable." if radius < 1 else "unstable too, by rounding.")

    feasible = stationary and radius < 1 - rounding
    return GainDesign(0.0, k2, landscape.params, rate, radius, feasible, interval, is_minimum, reason + caveat)


def _curvature(landscape: Landscape) -> tuple[np.ndarray | None, float, float, float]:
    """The Hessian, if it is small enough, its least eigenvalue with that one's error, and its greatest."""
    landscape.check_hessian()
    matrix, error = None, 0.0
    if landscape.precision.count > DENSE_LIMIT:
        lowest, error = landscape.lowest
        ends = [lowest, landscape.highest]
    else:
        matrix = np.asarray(hessian(landscape.loss, landscape.params), float)
        ends = np.linalg.eigvalsh(matrix)[[0, -1]].tolist() if np.isfinite(matrix).all() else [np.nan] * 2
    return matrix, ends[0], error, ends[1]


def _matrix_gain(matrix: np.ndarray, rate: float, landscape: Landscape) -> tuple[MatrixGain, float]:
    """H − I/η, and a bound on the spectral radius, which only rounding keeps above zero."""
    gain = (matrix - np.eye(len(matrix)) / rate).astype(flatten_on_host(landscape.params).dtype)
    return MatrixGain(gain), landscape.precision.eps * float(1 + rate * np.linalg.norm(matrix, np.inf))


def _kind_of_point(
    landscape: Landscape, matrix: np.ndarray | None, lowest: float, error: float, highest: float
) -> tuple[bool, bool | None, str]:
    """Whether the point is stationary, whether it is a minimum, and what to say if it is not."""
    precision, params = landscape.precision, landscape.params
    if matrix is None:
        noise = precision.rounding * max(highest, -lowest)
        stationary = landscape.is_stationary_for(max(abs(lowest), noise * precision.magnitude / precision.nearby))
        noise += landscape.gradient_norm / precision.nearby
    else:
        offset = offset_to_root(matrix, flatten_on_host(landscape.gradient).astype(float), precision)
        stationary = offset is not None
        noise = uncertainty(
            matrix,
            lambda step: np.asarray(hessian(landscape.loss, unflatten(flatten_on_host(params) + step, params))),
            offset,
            precision,
        )
    if not stationary:
        return (
            False,
            False,
            f" But the setpoint is not a minimum: its gradient has norm {landscape.gradient_norm:.3g}, "
            "so the step has no fixed point there.",
        )
    if lowest < -noise:
        return True, False, f" The setpoint is not a minimum but a saddle or a maximum (curvature {lowest:.6g})."
    if lowest - error <= noise:
        return True, None, " The setpoint has a flat direction, so the Hessian cannot show that it is a minimum."
    return True, True, ""
