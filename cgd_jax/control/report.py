"""The record of what `stabilize` has done."""

import enum
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from cgd_jax._core.jax_internals import is_traced
from cgd_jax.run import PyTree


class Reason(enum.IntEnum):
    """Why `stabilize` stepped in."""

    none = 0
    bad_batch = 1  # the loss, the gradient or the base's step was not finite, or the gradient was an outlier
    overshoot = 2  # a step that was tried on its own batch raised the loss
    spike = 3  # a step was far longer than those before it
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
        skipped: Batches passed over because the loss, the gradient or the base's step was not finite, or the
            gradient was 20 times as large as any before.
        trials: Times the loss was evaluated to try a step. With `memory=0` there are none.
        stuck_for: Steps in a row, up to the last, that were zero. If this grows, the run is over.
        scale: The multiple of the base's learning rate at the last step.
        effective_rate: Σsᵢ² / Σ|gᵢsᵢ| for the last step s. For SGD this is the learning rate in effect.
        curvature: The loss's second derivative along the last step that was tried. With `memory=0`, along
            the line from the start.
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


class PackedReport(NamedTuple):
    """The report as it is kept in the state: stacked, so that it costs two kernels and not ten."""

    counts: jax.Array
    readings: jax.Array

    @property
    def unpacked(self) -> StabilizeReport:
        """The report itself. In a sweep, the arrays have leading axes."""
        counts, readings = (jnp.unstack(stack, axis=-1) for stack in self)
        return StabilizeReport(*counts[:5], *readings, *counts[5:])


def init_report(dtype: jnp.dtype) -> PackedReport:
    """Before the first step."""
    return PackedReport(jnp.array([0, 0, 0, 0, 0, -1, Reason.none], jnp.int32), jnp.array([1, 0, 0], dtype))


def record(packed: PackedReport, decision: Decision, reason: jax.Array) -> PackedReport:
    """Add one step to the report. `reason` is `none` if the step only continues an intervention."""
    last, skipped = packed.unpacked, decision.skipped
    begins = (reason != Reason.none) & ((last.scale == 1) | (reason != last.reason))
    increments = jnp.array([1, ~skipped & (decision.multiple != 1), skipped, decision.trials], jnp.int32)
    rest = [
        jnp.where(decision.effective_rate > 0, 0, optax.safe_increment(last.stuck_for)),
        jnp.where(begins, last.steps, last.stepped_in_at),
        jnp.where(begins, reason, last.reason),
    ]
    totals = jnp.maximum(packed.counts[:4] + increments, packed.counts[:4])  # stops short of overflow
    readings = jnp.stack([decision.multiple, decision.effective_rate, decision.curvature])
    readings = jnp.where(jnp.isfinite(readings), readings, jnp.stack([0, 0, last.curvature]))
    return PackedReport(jnp.concatenate([totals, jnp.stack(rest)]), readings)
