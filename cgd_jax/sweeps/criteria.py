"""What a run must do to pass, for `find_boundary`."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from cgd_jax._core.precision import widen
from cgd_jax.run import Run
from cgd_jax.sweeps.outcomes import Outcome

if TYPE_CHECKING:
    import xarray as xr

Test = Callable[["xr.Dataset"], "xr.DataArray"]

_TRAINED_SHARE = 0.9  # of the largest fall in the loss
_BATCHES = 16  # One batch's loss is too noisy to compare runs by.
_MEAN_LOSS = "mean loss at the end"


@dataclasses.dataclass(frozen=True)
class Criterion:
    test_for: Callable[["xr.Dataset", str], Test]  # from the result of the scan, and the name of its axis
    observe: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    needs_time: bool = False  # a run at a small rate can fail just because it is slow
    doubts_undecided: bool = False  # a run that is `undecided` may in truth have passed


def read_criterion(passes: str | Test) -> Criterion:
    if callable(passes):
        return Criterion(lambda *_: passes)
    if passes not in _NAMED:
        raise ValueError(f"passes must be one of {tuple(_NAMED)}, or a function of the result, got {passes!r}.")
    return _NAMED[passes]


def _mean_loss(run: Run) -> jax.Array:
    def loss(ahead: jax.Array) -> jax.Array:
        return widen(dataclasses.replace(run, step=run.step + ahead).value_fn()(run.params))

    return jax.lax.map(loss, jnp.arange(1 if run.batch_fn is None else _BATCHES, dtype=jnp.int32)).mean()


def _trained(scan: "xr.Dataset", axis: str) -> Test:
    def fall(result: "xr.Dataset") -> "xr.DataArray":
        return (result["start_loss"] - result[_MEAN_LOSS]).where(result["outcome"] != Outcome.diverged)

    needed = _TRAINED_SHARE * fall(scan).fillna(0).max(axis)
    return lambda result: (fall(result) > 0) & (fall(result) >= needed.variable)


_NAMED = {
    "converged": Criterion(
        lambda *_: lambda result: result["outcome"] == Outcome.converged, needs_time=True, doubts_undecided=True
    ),
    "bounded": Criterion(lambda *_: lambda result: result["outcome"] != Outcome.diverged),
    "trained": Criterion(_trained, {_MEAN_LOSS: _mean_loss}, needs_time=True),
}
