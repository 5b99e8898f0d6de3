"""What can be derived for the one sample X = (1, x), y = μ, started small.

Write k = η|μ| and c = |x|(1 − |x|). The formulas are derived here, not quoted from the paper. Arguments
broadcast, and the result is NaN wherever a formula does not apply.
"""

from typing import Any

import numpy as np

from cgd_jax.diagonal.inputs import finite, positive

PERIOD_DOUBLING = 5**0.5 - 1  # the k at which the 2-cycle loses stability


def two_cycle(*, mu: Any, eta: Any) -> np.ndarray:
    """The two residuals between which a run with one feature alternates, along a last axis.

        ηr = sign(μ)·[1 − k ± √((k − 1)(k + 3))]/2,   for k > 1. It is stable for k < √5 − 1.

    Example:
        >>> from cgd_jax import diagonal
        >>> diagonal.two_cycle(mu=1.0, eta=1.1).round(4)
        array([ 0.2456, -0.3365])
    """
    k = _eta_mu(mu, eta)
    root = np.sqrt(_only((k - 1) * (k + 3), k > 1))
    return np.stack([1 - k + root, 1 - k - root], axis=-1) * (np.sign(mu) / (2 * np.asarray(eta)))[..., None]


def error_exponent(*, x: Any, mu: Any, eta: Any) -> np.ndarray:
    """C in ‖β − β*‖ ∝ α^C, for 0 < k < 1 and 0 < |x| < 1.

        C = 2(1 − ln(1 + k|x|)/ln(1 + k))

    Example:
        >>> from cgd_jax import diagonal
        >>> print(f"{diagonal.error_exponent(x=0.5, mu=1.0, eta=0.3):.3f}")
        0.935
    """
    k = _eta_mu(mu, eta)
    return _second_feature_exponent(_weaker_feature(x), _only(k, (k > 0) & (k < 1)))


def error_floor(*, x: Any, mu: Any, eta: Any) -> np.ndarray:
    """The least ‖β − β*‖ of any stable interpolator, whatever α is, for 0 < |x| < 1.

        √(1 + x²)(|μ| − 1/η)/c   for 1 < k ≤ 1/|x|,   and zero for k ≤ 1.

    Example:
        >>> from cgd_jax import diagonal
        >>> print(f"{diagonal.error_floor(x=0.5, mu=1.0, eta=1.1):.3f}")
        0.407
    """
    x, k = _weaker_feature(x), _eta_mu(mu, eta)
    return _only(np.hypot(1, x) * np.maximum(k - 1, 0) / (np.asarray(eta) * x * (1 - x)), k * x <= 1)


def delay_slope(*, x: Any, mu: Any, eta: Any) -> np.ndarray:
    """How much `t_conv − t0` grows for each unit of ln(1/α), for 1 < k < √5 − 1 and 0 < |x| < 1/k.

        C/ln(1 + (k − 1)c),   with the C of `error_exponent`.

    The second feature is α^C when the 2-cycle begins, and grows by 1 + (k − 1)c a step until it ends it.

    Example:
        >>> from cgd_jax import diagonal
        >>> print(f"{diagonal.delay_slope(x=0.5, mu=1.0, eta=1.1):.2f}")
        33.15
    """
    x, k = _weaker_feature(x), _eta_mu(mu, eta)
    k = _only(k, (k > 1) & (k < PERIOD_DOUBLING) & (k * x < 1))
    return _second_feature_exponent(x, k) / np.log1p((k - 1) * x * (1 - x))


def largest_stable_rate(*, x: Any, mu: Any) -> np.ndarray:
    """The rate above which no interpolator is stable: 1/(|μ|·min(1, |x|)), or 1/|μ| for x = 0.

    Example:
        >>> from cgd_jax import diagonal
        >>> float(diagonal.largest_stable_rate(x=0.5, mu=1.0))
        2.0
    """
    x = np.abs(finite("x", x))
    with np.errstate(divide="ignore"):
        return 1 / (np.abs(finite("mu", mu)) * np.where(x == 0, 1, np.minimum(x, 1)))


def _eta_mu(mu: Any, eta: Any) -> np.ndarray:
    return np.abs(finite("mu", mu)) * positive("eta", eta)


def _weaker_feature(x: Any) -> np.ndarray:
    x = np.abs(finite("x", x))
    return _only(x, (x > 0) & (x < 1))


def _second_feature_exponent(x: np.ndarray, k: np.ndarray) -> np.ndarray:
    """The power of α to which β₂ has grown by the time that β₁ is of order one."""
    return 2 * (1 - np.log1p(k * x) / np.log1p(k))


def _only(value: np.ndarray, applies: np.ndarray) -> np.ndarray:
    return np.where(applies, value, np.nan)[()]
