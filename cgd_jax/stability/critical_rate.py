"""The learning rate at which a step stops being stable."""

import functools
import inspect
from collections.abc import Callable
from typing import Self

import numpy as np
import optax
import scipy.optimize

from cgd_jax._core.checks import warn_inconclusive
from cgd_jax.curvature.products import working_params
from cgd_jax.run import LossFn, PyTree
from cgd_jax.stability import spectra
from cgd_jax.stability.fields import Precision, generic_vector
from cgd_jax.stability.from_run import takes_run
from cgd_jax.stability.landscape import NO_HESSIAN, Landscape
from cgd_jax.stability.modes import growth
from cgd_jax.stability.spectra import MakeOptimizer, StepSpectrum
from cgd_jax.stability.step_map import StepMap

# The search needs the eigenvalues at a dozen rates, so it gives up dense matrices well before `step_stability`.
_PREFER_DENSE_UP_TO, _DENSE_UP_TO = 256, 1024
# The search covers this many factors of 4 on each side of 1/λmax.
_FACTORS = 24
FIRST_RATE = 0.71  # over λmax. At a round number, two groups' rates might happen to agree.

_ADAPTIVE = (
    "The limit of an adaptive optimiser, such as Adam, moves with the gradients seen so far. "
    "diagnose(run) gives it for a run's own state."
)


class CriticalRate(float):
    """A float, with a `reason` that says what it means at this point."""

    reason: str

    def __new__(cls, rate: float, reason: str = "") -> Self:
        self = super().__new__(cls, rate)
        self.reason = reason
        return self


class UnknownRateError(Exception):
    """There is no one critical rate, or it was not found. The message says why."""


@takes_run()
def critical_learning_rate(make_optimizer: MakeOptimizer, loss_fn: LossFn, params: PyTree) -> CriticalRate:
    """The rate above which the optimiser amplifies small errors at this point, for a model of any size.

    With λ the sharpness, that is 2/λ for gradient descent, 2(1 + β)/λ for heavy ball, and 2/(λ − k₂) for
    `cgd` at its setpoint. It is found from the optimiser's own step, not from a list of formulas.

    Flat directions set no limit. Away from a stationary point, the answer is for a minimum of the same
    curvature, and directions in which the loss curves down count as flat: moving along them is progress.

    `critical_learning_rate(run)` takes all three arguments from a `Run`, and varies the rate of its optimiser.

    Args:
        make_optimizer: `make_optimizer(rate)` returns an optax transformation, as `optax.sgd` does.
        loss_fn: `loss_fn(params)` returns a real scalar.
        params: Any pytree of real floating-point arrays. Half precision is widened to float32.

    Returns:
        A float with a `reason`. It is 0 if no rate is stable (a saddle, or a gain that pushes outward) and
        `inf` if none is unstable (no curvature). It is NaN, with a warning, if there is no one limit, as
        for Adam, Adagrad or a schedule.

    Example:
        >>> import optax, cgd_jax
        >>> rate = cgd_jax.critical_learning_rate(lambda rate: optax.sgd(rate, momentum=0.9), lambda x: x**2, 0.0)
        >>> print(f"{rate:.4f}")
        1.9000
        >>> cgd_jax.critical_learning_rate(optax.sgd, lambda x: -(x**2), 0.0).reason
        'No rate is stable: this is a saddle or a maximum, with curvature down to -2.'
    """
    check_maker(make_optimizer, params, "critical_learning_rate(make_optimizer, loss_fn, params)")
    return rate_or_warning(lambda: noiseless_rate(make_optimizer, Landscape(loss_fn, working_params(params))))


def check_maker(make_optimizer: MakeOptimizer, params: PyTree, order: str) -> None:
    """Refuse an optimiser in place of a function that makes one, and arguments in another order."""
    if not callable(make_optimizer) or inspect.isroutine(params) or not hasattr(make_optimizer(1.0), "update"):
        raise TypeError(
            f"The order is {order}, and make_optimizer must be a function of the rate that returns an optimiser, "
            "such as lambda rate: optax.sgd(rate, momentum=0.9)."
        )


def rate_or_warning(find: Callable[[], CriticalRate]) -> CriticalRate:
    """The rate, or NaN with a warning if there is none."""
    try:
        return find()
    except UnknownRateError as error:
        warn_inconclusive(f"There is no critical rate to report. {error}")
        return CriticalRate(np.nan, str(error))


def noiseless_rate(make_optimizer: MakeOptimizer, landscape: Landscape) -> CriticalRate:
    """The critical rate, or an `UnknownRateError`."""
    curvature = landscape.unit
    if np.isnan(curvature):
        raise UnknownRateError("The Hessian is not finite here, or its largest eigenvalue was not found.")
    first = FIRST_RATE / curvature
    quadratic = spectra.quadratic_step(make_optimizer, landscape, first, curvature)
    adaptive = is_adaptive(quadratic, first, curvature)
    _check_has_limit(quadratic, landscape, first, curvature, adaptive)

    if not landscape.has_hessian:
        spectrum = _unsymmetric_spectrum(make_optimizer, landscape, quadratic, first)
    elif spectra.treats_all_alike(quadratic, first, curvature):
        spectrum = spectra.modal_spectrum(
            quadratic, _lowest_that_counts(landscape, quadratic, first), landscape.highest
        )
    else:
        spectrum = _general_spectrum(make_optimizer, landscape, quadratic, first, curvature)
    rate = _first_unstable_rate(spectrum, first, landscape.precision)
    if not landscape.has_hessian:
        limit = f"Small errors grow above a rate of {rate:.6g}." if rate else "No rate is stable."
        return CriticalRate(rate, f"{limit} {NO_HESSIAN} So its own eigenvalues decide, and not a sharpness.")
    return CriticalRate(rate, _rate_in_words(rate, landscape, adaptive))


def is_adaptive(quadratic: StepMap, rate: float, curvature: float) -> bool:
    """Does the response to a gradient depend on the optimiser's state, as it does on RMSProp's second moment?"""
    count = quadratic.precision.count
    direction = _along_params(quadratic)
    shift = np.pad(np.ones(quadratic.size - count), (count, 0))
    curved, flat = quadratic.field(rate, curvature), quadratic.field(rate, 0.0)
    here, there = ((curved.slope(direction, at) - flat.slope(direction, at))[:count] for at in (0.0, shift))
    return not np.abs(there - here).max() <= 1e-3 * np.abs(here).max()


def _along_params(step: StepMap) -> np.ndarray:
    """A tangent that moves the parameters, and not the state."""
    return np.pad(generic_vector(step.precision.count), (0, step.size - step.precision.count))


def _check_has_limit(quadratic: StepMap, landscape: Landscape, rate: float, curvature: float, adaptive: bool) -> None:
    count = landscape.precision.count
    field = quadratic.field(rate, curvature)
    objection = quadratic.objection or field.why_not_smooth(count)
    if objection:
        raise UnknownRateError(f"{objection} {_ADAPTIVE}" if adaptive else objection)
    direction = generic_vector(quadratic.size)
    if np.array_equal(field.slope(direction), quadratic.field(rate, 0.0).slope(direction)):
        raise UnknownRateError("The update does not depend on the size of the gradient.")
    if not adaptive:
        return
    if not landscape.is_stationary_for(curvature):
        raise UnknownRateError(_ADAPTIVE)
    if field.value()[count:].any():
        raise UnknownRateError(f"The state that sets the step's size changes with time, even here. {_ADAPTIVE}")
    if not field.slope(np.pad(np.ones(quadratic.size - count), (count, 0)))[count:].all():
        raise UnknownRateError(
            "The optimiser never forgets a gradient, so an error that grows shortens the step for good, as with "
            f"Adagrad. It can converge far above the rate at which a fresh state is unstable. {_ADAPTIVE}"
        )


def _pushes_outward(quadratic: StepMap, rate: float, curvature: float) -> bool:
    """Does the optimiser itself move a displaced parameter farther away, as a positive gain does where H = 0?"""
    direction = _along_params(quadratic)
    return bool((direction * quadratic.field(rate, curvature).slope(direction) > 0).any())


def _lowest_that_counts(landscape: Landscape, quadratic: StepMap, rate: float) -> float:
    if landscape.saddle_curvature or not _pushes_outward(quadratic, rate, 0.0):
        return landscape.saddle_curvature  # if a flat direction is harmless, the smallest eigenvalue is not needed
    value, error = landscape.lowest
    at_best, at_worst = (_pushes_outward(quadratic, rate, max(end, 0.0)) for end in (value, value - error))
    if np.isnan(value) or at_best != at_worst:
        raise UnknownRateError("The optimiser pushes outward, and the least curvature to resist it was not found.")
    return max(value, 0.0)


def _general_spectrum(
    make_optimizer: MakeOptimizer, landscape: Landscape, quadratic: StepMap, rate: float, curvature: float
) -> StepSpectrum:
    is_saddle = landscape.saddle_curvature < 0
    may_drift = is_saddle or any(_pushes_outward(quadratic, rate, value) for value in (0.0, curvature))
    if quadratic.size > _PREFER_DENSE_UP_TO and not may_drift:
        separable = spectra.SeparableSpectrum(quadratic, landscape, curvature)
        if separable.applies(rate):
            return separable
    cause = "a saddle or a gain pushes outward" if may_drift else "it couples them or keeps several buffers"
    _check_dense(quadratic, f"The optimiser treats parameters differently, and {cause}.")
    # A gain's outward push could not be told from that of a slope that curves down, so the slope is made flat first.
    make_step = spectra.convex_step if may_drift and not is_saddle else spectra.tilted_step
    return spectra.dense_spectrum(make_step(make_optimizer, landscape, rate), may_drift)


def _unsymmetric_spectrum(
    make_optimizer: MakeOptimizer, landscape: Landscape, quadratic: StepMap, rate: float
) -> StepSpectrum:
    _check_dense(quadratic, NO_HESSIAN)
    is_stationary, pushes = landscape.is_stationary_for(landscape.typical), _pushes_outward(quadratic, rate, 0.0)
    if pushes and not is_stationary:
        descent = spectra.dense_spectrum(spectra.tilted_step(optax.sgd, landscape, rate), may_drift=True)(rate)
        if descent.real.max() > landscape.precision.rounding * np.abs(descent).max():
            raise UnknownRateError(
                f"{NO_HESSIAN} It pushes outward on this slope, which hides the optimiser's own push."
            )
    return spectra.dense_spectrum(spectra.tilted_step(make_optimizer, landscape, rate), is_stationary or pushes)


def _check_dense(quadratic: StepMap, cause: str) -> None:
    if quadratic.size > _DENSE_UP_TO:
        raise UnknownRateError(
            f"{cause} That takes a dense Jacobian at each rate, which is limited to {_DENSE_UP_TO:,} rows."
        )


def _first_unstable_rate(spectrum: StepSpectrum, first: float, precision: Precision) -> float:
    spectrum = functools.cache(spectrum)

    def noise(rate: float) -> float:
        return precision.rounding * np.abs(spectrum(rate)).max() + np.finfo(float).tiny

    def excess(rate: float) -> float:
        """Positive if some mode grows. A neutral mode must not hide how close the others are to −1."""
        values = spectrum(rate)
        if not np.isfinite(values).all():
            raise UnknownRateError(f"The step's eigenvalues at rate {rate:.3g} are not finite, or were not found.")
        flips_sign = (values.real <= -1) & (values.imag == 0)
        excesses = growth(values, discrete=True) - noise(rate) * ~flips_sign
        overshoot = max(-values.real.min() - 2, -2.0)
        return excesses.max() if (excesses > 0).any() else overshoot - np.finfo(float).tiny

    stable = excess(first) <= 0
    rates = (first * (4.0 if stable else 0.25) ** np.arange(_FACTORS + 1)).tolist()
    crossed = next((i for i, rate in enumerate(rates) if (excess(rate) <= 0) != stable), None)
    if crossed is None:
        return np.inf if stable else 0.0
    low, high = sorted(rates[crossed - 1 : crossed + 1])
    rate = scipy.optimize.root_scalar(excess, bracket=(low, high), xtol=2 * low * precision.eps).root
    # Growth in proportion to the rate never ends: at small rates it only sinks below the noise.
    overshoots = spectrum(rate).real.min() < -1.99
    return rate if overshoots or growth(spectrum(rate / 2), discrete=True).max() < noise(rate) / 8 else 0.0


def _rate_in_words(rate: float, landscape: Landscape, adaptive: bool) -> str:
    if rate == 0:
        if lowest := landscape.saddle_curvature:
            return f"No rate is stable: this is a saddle or a maximum, with curvature down to {lowest:.6g}."
        return "No rate is stable: the optimiser itself pushes outward, harder than the least curvature pulls back."
    if rate == np.inf:
        return f"No rate amplifies small errors here, where the sharpness is {landscape.highest:.6g}."
    reason = f"Small errors grow above a rate of {rate:.6g}, where the sharpness is {landscape.highest:.6g}."
    if adaptive:
        return f"{reason} That is for a fresh state and a vanishing gradient. {_ADAPTIVE}"
    if not landscape.is_stationary_for(abs(landscape.highest)):
        return (
            f"{reason} The gradient is not zero (norm {landscape.gradient_norm:.3g}), so the limit will move as "
            "training goes on, and directions of negative curvature count as flat."
        )
    return reason
