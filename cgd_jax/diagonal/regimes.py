"""The regimes, and the rules that name a run's."""

from collections.abc import Mapping, Sequence

import numpy as np

from cgd_jax.diagonal.tracking import CRITICAL_ETA_SHARPNESS
from cgd_jax.sweeps.labels import Label

CATAPULT_STEPS = 10  # a catapult has ηS above 2 for a few steps, and a stay at the edge for dozens
CHAOS_LEAST_STEPS = 2000
CHAOS_LEAST_EXPONENT = 0.05

Columns = Mapping[str, np.ndarray]


class Regime(Label):
    """How a run of the diagonal network ends. S is the sharpness, and a run has converged once r is zero.

    Attributes:
        gf: Converged with ηS ≤ 1, as gradient flow does, and never passed ηS = 2.
        oscillating: Converged with ηS > 1, so that r changes sign at every step, and never passed ηS = 2.
        eos_transient: Converged after passing ηS = 2, briefly or at a rate at which the flow's limit is stable.
        eos_sustained: Converged after more than 10 steps with ηS > 2, at a rate at which the flow's limit is unstable.
        periodic: On a cycle of 2 to 64 steps, over which no weight grows.
        chaotic: A Lyapunov exponent above 0.05 in a run of 2,000 steps or more, and no weight still growing.
        diverged: Some |ηr| passed 1e6.
        unstable_interpolator: Landed on r = 0 where ηS ≥ 2, which any perturbation would leave.
        least_squares: Converged to a least-squares fit, since no β gives Xβ = y.
        undecided: None of these within the steps taken, or float32 cannot tell.
    """

    gf = 0
    oscillating = 1
    eos_transient = 2
    eos_sustained = 3
    periodic = 4
    chaotic = 5
    diverged = 6
    unstable_interpolator = 7
    least_squares = 8
    undecided = 9


def classify(runs: Columns, steps: int, can_interpolate: bool) -> np.ndarray:
    """Each run's regime. The first rule that holds decides."""
    settled, peak = runs["settled"], runs["peak_eta_sharpness"]
    is_chaotic = (steps >= CHAOS_LEAST_STEPS) & (runs["lyapunov"] > CHAOS_LEAST_EXPONENT) & (runs["doubled"] == 0)
    is_brief = runs["steps_above_edge"] <= CATAPULT_STEPS
    rules = {
        Regime.diverged: runs["diverged"],
        Regime.least_squares: settled & (not can_interpolate),
        Regime.undecided: runs["converged"] & (not can_interpolate),
        Regime.unstable_interpolator: runs["converged"] & ~settled,
        Regime.eos_sustained: settled & ~is_brief & (runs["flow_eta_sharpness"] > CRITICAL_ETA_SHARPNESS),
        Regime.eos_transient: settled
        & (peak > CRITICAL_ETA_SHARPNESS)
        & (is_brief | (runs["flow_eta_sharpness"] <= CRITICAL_ETA_SHARPNESS)),
        Regime.oscillating: settled & (peak <= CRITICAL_ETA_SHARPNESS) & (runs["final_eta_sharpness"] > 1),
        Regime.gf: settled & (peak <= CRITICAL_ETA_SHARPNESS),
        Regime.periodic: runs["period"] > 1,
        Regime.chaotic: is_chaotic,
    }
    return np.select(list(rules.values()), list(map(np.int8, rules)), np.int8(Regime.undecided))


def confirmed_in_float32(runs: Columns, repeats: Sequence[Columns]) -> np.ndarray:
    """The regimes that hold when the run is repeated at slightly different rates, and `undecided` for the rest.

    Near a boundary, or after a chaotic transient, rounding chooses the regime, and then the repeats disagree.
    Float32 can tell no cycle, chaos or unstable point from a slow escape, so it never names those.
    """
    sure = ~np.isin(runs["regime"], [Regime.periodic, Regime.chaotic, Regime.unstable_interpolator])
    for repeat in repeats:
        same_end = np.abs(repeat["beta"] - runs["beta"]).max(axis=-1) <= 0.02 * np.abs(runs["beta"]).max(axis=-1)
        same_end &= (repeat["t0"] == runs["t0"]) | (runs["peak_eta_sharpness"] <= CRITICAL_ETA_SHARPNESS)
        same_escape = repeat["t_conv"] == runs["t_conv"]
        sure &= (repeat["regime"] == runs["regime"]) & np.where(runs["diverged"], same_escape, same_end)
    return np.where(sure, runs["regime"], np.int8(Regime.undecided))
