"""The verdict on an equilibrium of a flow or of an optimiser's step."""

import dataclasses
import enum
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax

from cgd_jax._core.checks import as_count, check_like
from cgd_jax.curvature.products import working_params
from cgd_jax.run import LossFn, PyTree, Run
from cgd_jax.stability.fields import (
    NOT_FINITE,
    Precision,
    VectorField,
    check_concrete,
    check_dense_size,
    offset_to_root,
    uncertainty,
)
from cgd_jax.stability.from_run import takes_run
from cgd_jax.stability.modes import LinearVerdict, Modes, sort_modes
from cgd_jax.stability.step_map import StepMap


class Verdict(enum.StrEnum):
    """What follows for the real system. On the stability boundary, a linearisation decides nothing."""

    asymptotically_stable = enum.auto()
    unstable = enum.auto()
    inconclusive = enum.auto()
    not_an_equilibrium = enum.auto()


@dataclasses.dataclass(frozen=True, eq=False)
class Stability:
    """The linearisation at a point, and what it shows. Print it for the verdict and the reason.

    The stability boundary is the imaginary axis for a flow, and the unit circle for a step.

    Attributes:
        verdict: What follows for the real system.
        linear_verdict: What the linearised system does. None if the Jacobian is not finite.
        reason: Why, in a sentence or two.
        residual: The norm of the flow's velocity, or of the step's change to the state. Zero at an equilibrium.
        jacobian: Over the flattened parameters, followed by the rest of the state.
        eigenvalues: The Jacobian's, least stable first.
        jordan_blocks: The sizes of the Jordan blocks, largest first, of each eigenvalue on the boundary.
        discrete: True for a step, False for a flow.
    """

    verdict: Verdict
    linear_verdict: LinearVerdict | None
    reason: str
    residual: float
    jacobian: np.ndarray = dataclasses.field(repr=False)
    eigenvalues: np.ndarray = dataclasses.field(repr=False)
    jordan_blocks: dict[complex, tuple[int, ...]] = dataclasses.field(repr=False)
    discrete: bool = dataclasses.field(repr=False)

    @property
    def spectral_radius(self) -> float:
        """The largest modulus of an eigenvalue: for a step, the factor by which the slowest error shrinks."""
        return float(np.abs(self.eigenvalues).max())

    def __str__(self) -> str:
        return f"{self.verdict}: {self.reason}"


@takes_run()
def step_stability(
    optimizer: optax.GradientTransformation,
    loss_fn: LossFn,
    params: PyTree,
    *,
    opt_state: PyTree = None,
    period: int = 1,
) -> Stability:
    """Does the optimiser return to this point after a small disturbance?

    The Jacobian is that of one whole step, (params, state) ↦ (params, state). For gradient descent it
    is I − ηH, and for `cgd` it is I − η(H − 2K₁diag e − K₂). State that never changes, such as injected
    hyperparameters, is left out, and so are counters.

    The verdict is `inconclusive`, with the reason, if an eigenvalue lies on the unit circle and none
    outside it, as at a minimum with flat directions. So it is if the step is not a fixed smooth map: Adam
    at a zero gradient, a schedule, `MultiSteps`, a line search, `sign`.

    `step_stability(run)` takes the optimiser, its state, the loss and the point from a `Run`.

    Args:
        optimizer: Any optax transformation.
        loss_fn: `loss_fn(params)` returns a real scalar.
        params: Any pytree of real floating-point arrays. Half precision is widened to float32.
        opt_state: The optimiser's state, such as a final `Run`'s. Defaults to a fresh one.
        period: Judge the cycle of this many steps that passes through the point and the state. The Jacobian is
            then that of the whole cycle, and its eigenvalues are the cycle's multipliers.

    Raises:
        ValueError: If parameters and state have over 2,048 entries. `critical_learning_rate` has no limit.

    Example:
        >>> import optax, cgd_jax
        >>> print(cgd_jax.step_stability(optax.sgd(1.01), lambda x: x**2, 0.0))
        unstable: Errors grow in 1 of 1 modes (spectral radius 1.02). The step overshoots: lower the learning rate.
        >>> print(cgd_jax.step_stability(cgd_jax.cgd(1.01, k1=0.1, k2=0.1), lambda x: x**2, 0.0))
        asymptotically_stable: Every small error decays (spectral radius 0.919).
    """
    if not hasattr(optimizer, "update"):
        raise TypeError(
            f"optimizer must be an optax transformation such as optax.sgd(0.1), got {type(optimizer).__name__}. "
            "The order is step_stability(optimizer, loss_fn, params)."
        )
    check_concrete(params)
    period = as_count("period", period)
    run = Run(loss_fn, working_params(params), optimizer)
    if opt_state is not None:
        check_like("opt_state", opt_state, run.opt_state, "the state of this optimiser for these parameters")
        # In the dtypes of a fresh state, which goes with the widened parameters.
        cast = jax.tree.map(lambda leaf, like: jnp.asarray(leaf, jnp.result_type(like)), opt_state, run.opt_state)
        run = run.replace(opt_state=cast)
    precision = Precision.at(run.params)
    check_dense_size(precision.count)
    step = StepMap(lambda: run, (), precision, period)
    check_dense_size(step.size)
    field = step.field()
    return verdicts_on(field, objection=step.objection or field.why_not_smooth(precision.count), period=period)


def verdicts_on(
    field: VectorField,
    find_root: Callable[[np.ndarray, np.ndarray, Precision], np.ndarray | None] = offset_to_root,
    objection: str | None = None,
    period: int = 1,
) -> Stability:
    """An `objection` is a reason why the field's Jacobian, even if finite, proves nothing.

    A discrete field may be that of a cycle of `period` steps.
    """
    value, matrix, precision = field.value(), field.matrix(), field.precision
    finite = np.isfinite(value).all() and np.isfinite(matrix).all()
    if finite and objection is None:
        offset = find_root(matrix, value, precision)
    else:  # Newton's step means nothing, so only a clear move of the parameters counts.
        offset = None if np.abs(value[: precision.count]).max() > precision.nearby else np.zeros_like(value)
    modes = sort_modes(matrix, uncertainty(matrix, field.matrix, offset, precision), field.discrete) if finite else None

    residual = float(np.linalg.norm(value * field.units))
    if offset is None:
        verdict, reason = Verdict.not_an_equilibrium, _how_it_moves(residual, field.discrete, period)
    elif objection is not None or modes is None:
        verdict, reason = Verdict.inconclusive, objection or NOT_FINITE
    else:
        verdict, reason = _conclude(modes, field.discrete, period)
    shift = float(field.discrete)  # A step's Jacobian is I + D.
    return Stability(
        verdict,
        modes.linear_verdict if modes else None,
        reason,
        residual,
        jacobian=matrix * np.outer(field.units, 1 / field.units) + shift * np.eye(len(matrix)),
        eigenvalues=modes.eigenvalues + shift if modes else np.full(len(matrix), np.nan, complex),
        jordan_blocks={point + shift: sizes for point, sizes in modes.jordan_blocks.items()} if modes else {},
        discrete=field.discrete,
    )


def _how_it_moves(residual: float, discrete: bool, period: int) -> str:
    if period > 1:
        return f"The state is not back after {period} steps (residual {residual:.3g}), so it is on no such cycle."
    reason = f"The state moves from here (residual {residual:.3g}), so this is no point to return to."
    return f"{reason} A critical rate does not need an equilibrium." if discrete else reason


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
