"""What `diagnose` returns, and how it prints."""

import dataclasses
import textwrap

import jax
import numpy as np

from cgd_jax.run import PyTree
from cgd_jax.stability.judgement import Health

_SHOWN = 5  # leaves in the report, at most


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Diagnosis:
    """The readings of a run, and the verdict. It prints as a short report. A reading that does not apply is NaN.

    Attributes:
        verdict: "stable", "marginal", "inconclusive", or one of the alarms "unstable", "collapsed" and "diverged".
        reason: Why, and what to do.
        shares: Each leaf's share of the critical mode, in the structure of the parameters. Without an edge ratio,
            its share of the curvature along the next step.
        edge_ratio: 1 where an error along the critical mode flips sign at each step and keeps its size. On
            minibatches it is that of the next batch.
        step_ratio: The share of the predicted fall of the loss that curvature takes back, over the trial steps.
        relative_travel: How far the trial steps moved the weights that matter, over their size. For minibatches.
        typical_travel: The yardstick for that at this step.
        noise_loss: What the jitter of the parameters about their mean adds to the loss. For minibatches, from step
            100, and without an alarm.
        mean_loss: The mean loss of the trial steps.
        critical_factor: The multiple of the present rate at which the edge ratio would be 1. NaN for an optimiser
            that keeps a copy of the parameters, since its pull towards that copy need not follow the rate.
        learning_rate: The rate that was given, or found in the state.
    """

    verdict: Health
    reason: str
    shares: PyTree
    edge_ratio: float = np.nan
    step_ratio: float = np.nan
    relative_travel: float = np.nan
    typical_travel: float = np.nan
    noise_loss: float = np.nan
    mean_loss: float = np.nan
    critical_factor: float = np.nan
    learning_rate: float = np.nan

    @property
    def alarm(self) -> bool:
        """Does the run need a lower rate, or a restart?"""
        return self.verdict in (Health.unstable, Health.collapsed, Health.diverged)

    @property
    def critical_rate(self) -> float:
        """`critical_factor` times `learning_rate`."""
        return self.learning_rate * self.critical_factor

    @property
    def ranked_shares(self) -> dict[str, float]:
        """The shares by each leaf's path, largest first."""
        leaves = sorted(jax.tree.leaves_with_path(self.shares), key=lambda leaf: -leaf[1])
        return {jax.tree_util.keystr(path, simple=True, separator="/") or "params": share for path, share in leaves}

    def rows(self) -> dict[str, str]:
        """The report, by heading."""
        rows = {"diagnosis": f"{self.verdict}\n{self.reason}"}
        if not np.isnan(self.edge_ratio):
            rows["edge ratio"] = f"{self.edge_ratio:.3g}"
        if np.isfinite(self.critical_factor):
            rate = "" if np.isnan(self.learning_rate) else f"a rate of {self.critical_rate:.3g}, "
            rows["edge ratio"] += f". It would be 1 at {rate}{self.critical_factor:.3g} times the present rate."
            if not np.isnan(self.typical_travel):
                rows["edge ratio"] += "\nThat is for one batch. Noise usually limits the rate long before."
        if not np.isnan(self.step_ratio):
            rows["step ratio"] = f"{self.step_ratio:.3g}"
        if not np.isnan(self.relative_travel):
            rows["travel"] = f"{self.relative_travel:.3g}, beside a typical {self.typical_travel:.3g}"
        if not np.isnan(self.noise_loss):
            rows["noise"] = f"{self.noise_loss:.2g} of a mean loss of {self.mean_loss:.3g}. A lower rate removes it."
        shares = [f"{share:4.0%} {path}" for path, share in self.ranked_shares.items() if share >= 0.005]
        if shares and len(jax.tree.leaves(self.shares)) > 1:
            rows["step curvature" if np.isnan(self.edge_ratio) else "critical mode"] = "\n".join(shares[:_SHOWN])
        return rows

    def __repr__(self) -> str:
        return "\n".join(format_row(*row) for row in self.rows().items())


def format_row(heading: str, text: str) -> str:
    """A heading, with its text wrapped in a column beside it."""
    lines = [line for paragraph in text.splitlines() for line in textwrap.wrap(paragraph, 85, break_long_words=False)]
    return f"{heading:<15}" + ("\n" + " " * 15).join(lines)
