"""The two passes of an analysis, each of which is an observer on gradient descent.

Every run takes the first. Only the few that neither converge nor diverge repeat their second half in the
other, so that the rest never pay for a Lyapunov exponent and a period.
"""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from cgd_jax._core import PyTree
from cgd_jax.diagonal.model import Weights
from cgd_jax.diagonal.setting import Setting
from cgd_jax.diagonal.tracking import Tracker, has_closed_form
from cgd_jax.run import Run
from cgd_jax.sweeps.lyapunov import Lyapunov
from cgd_jax.sweeps.period import Period, exceeds_envelope, extend_envelope
from cgd_jax.sweeps.watching import watch

_LYAPUNOV, _PERIOD = Lyapunov(burn_in=0), Period()


def run_passes(
    settings: Mapping[str, np.ndarray],
    steps: int,
    warm_start: bool,
    checkpoint: str | os.PathLike[str] | None,
    progress: bool | None,
) -> dict[str, np.ndarray]:
    """The outputs of both passes, with one row for each run. Those of the second are NaN where it was skipped."""
    # One sample is so small that every run has its own, and all grids share their compiled code.
    common = () if has_closed_form(settings["X"]) else ("X", "y")
    options: dict[str, Any] = {"common": common, "progress": progress}
    runs = watch(_descent, Tracker(warm_start), settings, steps, checkpoint=checkpoint, **options)
    count = len(runs["stop"])
    runs["weights"], halfway = (runs.pop(name).reshape(count, 2, -1) for name in ("end", "halfway"))
    late = {name: np.full(count, np.nan) for name in ("period", "lyapunov", "doubled")}
    if len(rows := np.flatnonzero(~runs["stop"])):
        unsettled = {name: array[rows] if len(array) > 1 else array for name, array in settings.items()}
        unsettled["weights"] = halfway[rows]
        folder = None if checkpoint is None else Path(checkpoint) / "second-half"
        found = watch(_descent, _Attractor(), unsettled, steps - steps // 2, checkpoint=folder, **options)
        for name, column in late.items():
            column[rows] = found[name]
    return runs | late


def _descent(weights: jax.Array, **fields: jax.Array) -> Run:
    """`weights` has a row for w₊ and one for w₋. One column will do if all features start alike."""
    setting = Setting(**fields)
    return Run(setting, Weights(*jnp.broadcast_to(weights, (2, setting.X.shape[1]))), optax.sgd(setting.eta))


class _Observed(NamedTuple):
    tangent: PyTree
    recurrence: PyTree
    envelope: Weights  # each weight's largest size in the third quarter of the run
    doubled: jax.Array
    steps: jax.Array


@dataclasses.dataclass(frozen=True)
class _Attractor:
    """What a run that has not converged does in its second half: a cycle, chaos, or a slow escape."""

    needs_whole_run = True

    def init(self, run: Run, steps: jax.Array) -> _Observed:
        sizes = _unsigned(run)
        doubled = jnp.zeros_like(run.params.plus[0])
        return _Observed(_LYAPUNOV.init(run, steps), _PERIOD.init(sizes, steps), sizes.params, doubled, steps)

    def update(self, state: _Observed, run: Run) -> _Observed:
        is_early = jnp.asarray(run.step) <= state.steps // 2
        return state._replace(
            tangent=_LYAPUNOV.update(state.tangent, run),
            recurrence=_PERIOD.update(state.recurrence, _unsigned(run)),
            envelope=extend_envelope(state.envelope, run.params, is_early),
            doubled=jnp.where(~is_early & exceeds_envelope(run.params, state.envelope, 2), 1, state.doubled),
        )

    def result(self, state: _Observed, run: Run) -> Any:
        """The period or NaN, the Lyapunov exponent, and whether a weight has doubled, and so is still growing."""
        return {
            "period": _PERIOD.result(state.recurrence, _unsigned(run)),
            "lyapunov": _LYAPUNOV.result(state.tangent, run),
            "doubled": state.doubled,
        }


def _unsigned(run: Run) -> Run:
    """A weight's sign changes neither β nor what follows, so a flip of it does not lengthen a cycle."""
    return run.replace(params=jax.tree.map(jnp.abs, run.params))
