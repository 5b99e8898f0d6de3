"""The record of what `stabilize` has done."""

import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from cgd_jax._core.jax_internals import is_traced
from cgd_jax.run import PyTree


class Reason(enum.IntEnum):
    """Why `stabilize` stepped in."""

    none = 0
    bad_batch = 1  # the loss, the gradient or the base's step was not finite
    overshoot = 2  # a step that was tried on its own batch raised the loss
    spike = 3  # a step or a gradient was far longer than those before it
    travel = 4  # the weights were moving too far for their size


class Decision(NamedTuple):
    """The step to take, and what the report says of it."""

    step: PyTree
    multiple: jax.Array  # of the base's step
    scale: jax.Array  # the limiter's, for the next step
    skipped: jax.Array
    overshot: jax.Array | bool
    effective_rate: jax.Array
    curvature: jax.Array  # NaN if this step does not show it
    trials: jax.Array


class StabilizeReport(NamedTuple):
    """What `stabilize` has done so far, as scalar arrays. It prints as a sentence or two.

    Attributes:
        steps: Calls of `update`.
        repaired: Steps at which the base's update was changed.
        skipped: Batches passed over because the loss or the base's step was not finite.
        trials: Times the loss was evaluated to try a step. Only the full-batch method tries steps.
        stuck_for: Steps in a row, up to the last, that were zero. If this grows, the run is over.
        scale: The multiple of the base's learning rate at the last step.
        effective_rate: Σsᵢ² / Σ|gᵢsᵢ| for the last step s. For SGD this is the learning rate in effect.
        curvature: The loss's second derivative along the last step that was tried. Without that method,
            along the line from the start.
        stepped_in_at: The step, counted from 0, at which it last began to change or skip updates, or −1.
        reason: Why it did, as a code. `why` is its name.
    """

    steps: jax.Array
    repaired: jax.Array
    skipped: jax.Array
    trials: jax.Array
    stuck_for: jax.Array
    scale: jax.Array
    effective_rate: jax.Array
    curvature: jax.Array
    stepped_in_at: jax.Array
    reason: jax.Array

    @property
    def repaired_share(self) -> jax.Array:
        """The share of all steps that were repaired."""
        return self.repaired / jnp.maximum(self.steps, 1)

    @property
    def why(self) -> str:
        """One of "none", "bad_batch", "overshoot", "spike" and "travel". Not for use inside `jit`."""
        return Reason(int(self.reason)).name

    def __str__(self) -> str:
        if is_traced(self.reason) or jnp.ndim(self.reason):
            return repr(self)
        cause = f" It last stepped in at step {self.stepped_in_at}, for {self.why}." if self.reason else ""
        return (
            f"stabilize changed {self.repaired} of {self.steps} steps, and skipped {self.skipped}.{cause}\n"
            f"The last was at {self.scale:.3g} times the base's rate."
        )


_COUNTS = ("steps", "repaired", "skipped", "trials", "stuck_for", "stepped_in_at", "reason")
_READINGS = ("scale", "effective_rate", "curvature")


class PackedReport(NamedTuple):
    """The report as it is kept in the state: stacked, so that it costs two kernels and not ten."""

    counts: jax.Array
    readings: jax.Array

    @property
    def unpacked(self) -> StabilizeReport:
        """The report itself. In a sweep, the arrays have leading axes."""
        values = jnp.unstack(self.counts, axis=-1) + jnp.unstack(self.readings, axis=-1)
        return StabilizeReport(**dict(zip(_COUNTS + _READINGS, values, strict=True)))


def init_report(dtype: jnp.dtype) -> PackedReport:
    """Before the first step."""
    return _pack(dict.fromkeys(StabilizeReport._fields, 0) | {"scale": 1, "stepped_in_at": -1}, dtype)


def record(packed: PackedReport, decision: Decision, reason: jax.Array) -> PackedReport:
    """Add one step to the report. `reason` is `none` if the step only continues an intervention."""
    last, moved = packed.unpacked, decision.effective_rate > 0
    begins = (reason != Reason.none) & ((last.scale == 1) | (reason != last.reason))
    fields = {
        "steps": _add(last.steps, 1),
        "repaired": _add(last.repaired, ~decision.skipped & ((decision.multiple != 1) | (reason == Reason.spike))),
        "skipped": _add(last.skipped, decision.skipped),
        "trials": _add(last.trials, decision.trials),
        "stuck_for": jnp.where(moved, 0, _add(last.stuck_for, 1)),
        "stepped_in_at": jnp.where(begins, last.steps, last.stepped_in_at),
        "reason": jnp.where(begins, reason, last.reason),
        "scale": decision.multiple,
        "effective_rate": jnp.where(jnp.isfinite(decision.effective_rate), decision.effective_rate, 0),
        "curvature": jnp.where(jnp.isfinite(decision.curvature), decision.curvature, last.curvature),
    }
    return _pack(fields, packed.readings.dtype)


def _pack(fields: dict[str, Any], dtype: jnp.dtype) -> PackedReport:
    counts = jnp.array([fields[name] for name in _COUNTS], jnp.int32)
    return PackedReport(counts, jnp.array([fields[name] for name in _READINGS], dtype))


def _add(count: jax.Array, more: jax.typing.ArrayLike) -> jax.Array:
    return jnp.maximum(count + more, count)  # stops short of overflow
