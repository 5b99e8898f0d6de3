"""The paper's continuous theory: the stability of its flows, and the gains that it asks for."""

import dataclasses
import functools

import numpy as np

from cgd_jax._core.checks import warn_inconclusive
from cgd_jax._core.trees import flatten_on_host
from cgd_jax.control.gains import Gain
from cgd_jax.curvature.products import working_params
from cgd_jax.flows.odes import System, linearized_field, make_system
from cgd_jax.run import LossFn, PyTree
from cgd_jax.stability.fields import Precision, VectorField, check_dense_size, offset_to_root
from cgd_jax.stability.from_run import takes_run
from cgd_jax.stability.landscape import Landscape
from cgd_jax.stability.modes import LinearVerdict
from cgd_jax.stability.verdicts import Stability, Verdict, verdicts_on


@dataclasses.dataclass(frozen=True, eq=False)
class FlowStability(Stability):
    """The `Stability` of θ'' + Cθ' + K₁e = 0, with the parts of Section 5 of the paper.

    Attributes:
        damping: C = H + K₂.
        stiffness: K₁.
        meets_definition4: Whether K₁ is symmetric positive definite, and C positive definite, at this point.
    """

    damping: np.ndarray = dataclasses.field(repr=False)
    stiffness: np.ndarray = dataclasses.field(repr=False)
    meets_definition4: bool

    @functools.cached_property
    def quadratic_roots(self) -> np.ndarray:
        """The roots of det(λ²I + λC + K₁) = 0, least stable first. The paper shows that they are `eigenvalues`."""
        identity, zero = np.eye(len(self.damping)), np.zeros_like(self.damping)
        roots = np.linalg.eigvals(np.block([[-self.damping, -self.stiffness], [identity, zero]])).astype(complex)
        return roots[np.argsort(-roots.real, kind="stable")]


@takes_run()
def flow_stability(
    loss_fn: LossFn, params: PyTree, *, k1: Gain = 0.0, k2: Gain = 0.0, setpoint: PyTree = None, order: int = 2
) -> Stability:
    """The stability of the paper's controlled ODE (Eq. 4), at rest at `params`.

        θ'' = −(H + K₂)θ' − K₁e,   e = θ − setpoint.

    Zero gains give the lifted system (Eq. 2–3), for which every point at rest is an equilibrium. With
    K₁ ≻ 0 the only equilibrium is the setpoint, whatever the loss.

    K₂ is added to the Hessian here, whereas Algorithm 1 (`cgd`) subtracts it. They are different systems,
    and this verdict says nothing about that optimiser: ask `step_stability`.

    `flow_stability(run, ...)` takes the loss and the point from a `Run`.

    Args:
        loss_fn: `loss_fn(params)` returns a real scalar.
        params: Any pytree of real floating-point arrays, with at most 1,024 entries (2,048 for order 1).
        k1: K₁. A number, a pytree like the parameters (element-wise), or a `MatrixGain`.
        k2: K₂, in the same forms.
        setpoint: A number or a pytree like the parameters. Defaults to the origin, as in the paper.
        order: 1 for gradient flow itself, θ' = −∇L (Eq. 1), which takes no gains.

    Returns:
        A `Stability`. For order 2 it also has `damping`, `stiffness`, `quadratic_roots` and `meets_definition4`.

    Example:
        >>> import cgd_jax
        >>> lifted = cgd_jax.flow_stability(lambda x: x**4, 0.0)
        >>> print(lifted.linear_verdict, lifted.verdict, lifted.jordan_blocks)
        unstable inconclusive {0.0: (2,)}
        >>> controlled = cgd_jax.flow_stability(lambda x: x**4, 0.0, k1=2.0, k2=3.0)
        >>> print(controlled.verdict, controlled.meets_definition4, controlled.quadratic_roots.real.round(6))
        asymptotically_stable True [-1. -2.]
    """
    system = make_system(loss_fn, params, k1, k2, setpoint, order)
    precision = Precision.at(system.params)
    n = precision.count
    check_dense_size(order * n)
    field = _field(system, precision, order)
    if order == 1:
        return verdicts_on(field, objection=field.why_not_smooth(n))

    stiffness, damping = np.hsplit(-field.matrix()[n:], 2)
    # Measure velocity on the system's own time scale, so that the verdict holds at any scale of the loss.
    speed = max(np.abs(damping).max(), np.abs(stiffness).max() ** 0.5)
    field = dataclasses.replace(field, units=np.repeat([1.0, speed if 0 < speed < np.inf else 1.0], n))
    objection = field.why_not_smooth(2 * n)
    # Only K₁e keeps a state at rest from being an equilibrium, however weak K₁ is beside the damping.
    result = verdicts_on(field, functools.partial(_offset_to_setpoint, n), objection)
    definition4 = _is_definite(stiffness, precision, symmetric=True) and _is_definite(damping, precision)
    result = FlowStability(**vars(result), damping=damping, stiffness=stiffness, meets_definition4=definition4)
    return _explain(result) if objection is None else result


@takes_run()
def remark2_gains(loss_fn: LossFn, params: PyTree, *, mu: float = 1.0, margin: float = 1.0) -> tuple[float, float]:
    """Scalar gains (k₁, k₂) for the controlled ODE, as in Remark 2: K₁ = μI and K₂ ≻ −H.

    Here k₂ = margin + max(0, −λmin), so that H + K₂ ⪰ margin·I at `params`. The remark asks this of every
    θ, which no constant gain can give if the curvature is unbounded below. For `cgd`, see `design_gains`.

    `remark2_gains(run)` takes the loss and the point from a `Run`.

    Example:
        >>> import cgd_jax
        >>> cgd_jax.remark2_gains(lambda x: -(x**2), 0.0)
        (1.0, 3.0)
    """
    if not (0 < mu < np.inf and 0 < margin < np.inf):
        raise ValueError(f"mu and margin must be positive and finite, got {mu} and {margin}.")
    landscape = Landscape(loss_fn, working_params(params))
    landscape.check_hessian()
    lowest, error = landscape.lowest
    if not np.isfinite(lowest):
        warn_inconclusive("k2 is NaN: the Hessian's smallest eigenvalue is not finite here, or was not found.")
        return float(mu), np.nan
    return float(mu), margin + max(0.0, error - lowest)


def _field(system: System, precision: Precision, order: int) -> VectorField:
    position = flatten_on_host(system.params)
    state = np.pad(position, (0, (order - 1) * len(position)))

    def evaluate(offset: np.ndarray, tangent: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        value, slope = linearized_field(system, (state + offset).astype(state.dtype), tangent.astype(state.dtype))
        return np.asarray(value, float), np.asarray(slope, float)

    return VectorField(evaluate, np.ones(len(state)), precision, discrete=False)


def _offset_to_setpoint(n: int, matrix: np.ndarray, value: np.ndarray, precision: Precision) -> np.ndarray | None:
    offset = offset_to_root(matrix[n:, :n], value[n:], precision)
    return None if offset is None else np.pad(offset, (0, n))


def _is_definite(matrix: np.ndarray, precision: Precision, symmetric: bool = False) -> bool:
    if not np.isfinite(matrix).all():
        return False
    tolerance = precision.rounding * np.abs(matrix).max()
    if symmetric and np.abs(matrix - matrix.T).max() > tolerance:
        return False
    return bool(np.linalg.eigvalsh(matrix + matrix.T)[0] / 2 > tolerance)


def _explain(result: FlowStability) -> FlowStability:
    """Add what the system's structure shows, and its eigenvalues alone do not."""
    if result.verdict is Verdict.not_an_equilibrium:
        note = " The controlled system rests only where K₁(θ − setpoint) = 0, and the setpoint defaults to the origin."
        return dataclasses.replace(result, reason=result.reason + note)
    if result.meets_definition4 and result.verdict is Verdict.inconclusive:
        return dataclasses.replace(
            result,
            verdict=Verdict.asymptotically_stable,
            linear_verdict=LinearVerdict.asymptotically_stable,
            reason="The slowest decay is below rounding error, but Definition 4 holds, so every small error decays.",
            jordan_blocks={},
        )
    return result
