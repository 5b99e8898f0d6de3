"""From the readings of a run to a verdict in words."""

import enum
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cgd_jax.control.step_readings import typical_travel
from cgd_jax.diagnosis.trials import Trials

# Minibatches. Of each pair, tuned runs stay below the first figure, and the second is an alarm by itself.
_STEP_RATIO = 0.5, 0.7
_TRAVEL = 3.5, 5.0  # times the typical
# Inflated weights are blamed on the present rate only with this much travel.
_INFLATING_TRAVEL = 1.0, 2.0
# Before this step, weights may be growing from zero, or shrinking from a large start.
SETTLED = 100

# A full batch. A network at the edge of stability moves between these edge ratios while its loss falls.
_EDGE_RATIO = 0.95, 1.2


class Health(enum.StrEnum):
    """The verdict of `diagnose`. `unstable`, `collapsed` and `diverged` are alarms."""

    stable = enum.auto()
    marginal = enum.auto()
    unstable = enum.auto()
    collapsed = enum.auto()
    diverged = enum.auto()
    inconclusive = enum.auto()


class Judgement(NamedTuple):
    verdict: Health
    reason: str


_RESTART = "Go back to an earlier checkpoint with a lower rate, or wrap the optimiser in stabilize."
DIVERGED = Judgement(Health.diverged, f"The loss, its gradient or the optimiser's state is not finite. {_RESTART}")
COLLAPSED = Judgement(
    Health.collapsed,
    f"Most of the model gets no gradient on most batches, as when a layer's units have died. {_RESTART}",
)
IDLE = Judgement(
    Health.inconclusive,
    "The optimiser takes no step downhill from here. Is the rate zero or negative, or is every parameter frozen?",
)
_INFLATED = "The weights are too large: halving them all lowers the loss."
_NO_BETTER = "The loss is no lower than with all weights zero."
_DAMAGED_OR_SLOW = (
    "The steps are small now. If the loss has jumped or stalled, earlier steps were too long and did harm: "
    "start again with a lower rate. If it is falling steadily, the run is only slow."
)


def judge_run(
    edge_ratio: float, trials: Trials, step: int, minibatches: bool, scaling: Callable[[float], int]
) -> Judgement:
    """The verdict at `step`, the number of steps up to the end of the trials. A NaN is a reading that is absent.

    `scaling(factor)` is the sign of the change in the loss if all weights are scaled. No reading that the verdict
    rests on changes if a constant is added to the loss.
    """
    if not np.isfinite([trials.loss, trials.remainder]).all():
        return _too_high(f"The loss is not finite within {len(trials.loss)} more steps.", edge_ratio)
    if not np.isnan(trials.step_ratio):
        if minibatches:
            return _judge_minibatches(edge_ratio, trials, step, scaling)
        return _judge_full_batch(edge_ratio, trials)
    # The run is at rest. On one batch of many, an edge ratio under 1 proves nothing.
    if edge_ratio > 1 or not (minibatches or np.isnan(edge_ratio)):
        return _judge_full_batch(edge_ratio, trials)
    return Judgement(Health.inconclusive, "The steps go too little downhill to be judged.")


def _judge_minibatches(edge_ratio: float, trials: Trials, step: int, scaling: Callable[[float], int]) -> Judgement:
    ratio, travel = trials.step_ratio, trials.travel[-1] / float(typical_travel(step)) if step >= SETTLED else np.nan
    overshoots = f"Curvature takes back {ratio:.0%} of what each step should gain on its own batch."
    travels = f"The weights move {travel:.2g} times as far, for their size, as is typical at this step."
    if ratio > _STEP_RATIO[1]:
        return _too_high(overshoots, ratio / _STEP_RATIO[0])
    if travel > _TRAVEL[1]:
        return _too_high(travels, travel / _TRAVEL[0])
    if ratio > _STEP_RATIO[0] and travel > _TRAVEL[0]:
        return _too_high(f"{overshoots} {travels}")
    inflated = step >= SETTLED and scaling(0.5) < 0
    if inflated and travel > _INFLATING_TRAVEL[1]:
        return _too_high(f"{_INFLATED} {travels}")
    warnings = {
        overshoots: ratio > _STEP_RATIO[0],
        travels: travel > _TRAVEL[0],
        _INFLATED: inflated and travel > _INFLATING_TRAVEL[0],
        "On this batch alone, the step is past the edge of stability.": edge_ratio > 1,
    }
    found = " ".join(text for text, holds in warnings.items() if holds)
    has_trained = step >= 2 * len(trials.loss)  # for as long as the trials took, before they began
    learnt_nothing = has_trained and scaling(0.0) <= 0
    if found and learnt_nothing:  # With steps this long, it is not merely slow.
        return Judgement(Health.unstable, f"{found} {_NO_BETTER} {_RESTART}")
    if found:
        return Judgement(Health.marginal, f"{found} Do not raise the rate, and try half of it.")
    if inflated:
        return Judgement(Health.inconclusive, f"{_INFLATED} {_DAMAGED_OR_SLOW}")
    if learnt_nothing:
        return Judgement(Health.inconclusive, f"{_NO_BETTER} {_DAMAGED_OR_SLOW}")
    return Judgement(Health.stable, "The steps overshoot no more, and move the weights no further, than in tuned runs.")


def _judge_full_batch(edge_ratio: float, trials: Trials) -> Judgement:
    losses, descents, remainders = (np.array_split(x, 2) for x in (trials.loss, trials.descent, trials.remainder))
    predicted = np.abs(descents[1]).mean()
    falls = losses[0].mean() - losses[1].mean() > 1e-3 * predicted + trials.rounding
    # Clipping or a normalised step can sustain an oscillation that no linearisation shows: each step undoes the last.
    taken_back = remainders[1].mean()
    oscillates = predicted > trials.rounding and taken_back > 0.9 * max(predicted, remainders[0].mean())
    grows = "The step overshoots, so an error along the critical mode grows."
    if edge_ratio > (_EDGE_RATIO[1] if falls else 1):
        return _too_high(grows, edge_ratio, least=1.0)
    if edge_ratio > _EDGE_RATIO[0]:
        return Judgement(
            Health.marginal,
            f"The run is at the edge of stability. {grows + ' ' if edge_ratio > 1 else ''}A network can train here, "
            "as oscillation lowers its sharpness. For a smooth descent, or if the sharpness is fixed, lower the rate.",
        )
    if oscillates and not falls:
        return _too_high("The steps oscillate, and the loss does not fall.")
    if oscillates:
        return Judgement(Health.marginal, "The steps oscillate, though the loss falls. Do not raise the rate.")
    if np.isnan(edge_ratio):
        return Judgement(Health.stable, "The trial steps do not oscillate. The rate is not too high.")
    return Judgement(Health.stable, "The step does not overshoot in any direction. The rate is not too high.")


def _too_high(cause: str, factor: float = 2.0, least: float = 2.0) -> Judgement:
    factor = np.fmax(factor, least)
    advice = f"Divide the rate by more than {factor:.3g} and ask again, or wrap the optimiser in stabilize."
    return Judgement(Health.unstable, f"{cause} {advice}")
