"""What `diagnose` returns, and how it prints."""

import collections
import dataclasses
import re
import textwrap
from collections.abc import Iterator

import jax
import numpy as np

from cgd_jax.diagnosis.judgement import Health
from cgd_jax.run import PyTree

_SHOWN = 5  # leaves or modules in the report, at most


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

    @property
    def module_shares(self) -> dict[str, float]:
        """The shares summed by module, largest first. A module that holds over half is given as its parts."""
        return dict(sorted(_by_module(self.ranked_shares, 0), key=lambda module: -module[1]))

    def rows(self) -> dict[str, str]:
        """The report, by heading."""
        rows = {"diagnosis": f"{self.verdict}\n{self.reason}"}
        if not np.isnan(self.edge_ratio):
            rows["edge ratio"] = f"{self.edge_ratio:.3g}"
        if np.isfinite(self.critical_factor):
            rates = f": {self.critical_rate:.3g} in place of {self.learning_rate:.3g}" if self.learning_rate > 0 else ""
            rows["edge ratio"] += f". It would be 1 at {self.critical_factor:.3g} times the rate{rates}."
            if not np.isnan(self.typical_travel):
                rows["edge ratio"] += "\nThat is for one batch. Noise usually limits the rate long before."
        if not np.isnan(self.step_ratio):
            rows["step ratio"] = f"{self.step_ratio:.3g}"
        if not np.isnan(self.relative_travel):
            rows["travel"] = f"{self.relative_travel:.3g}, beside a typical {self.typical_travel:.3g}"
        if self.noise_loss > 0:
            rows["noise"] = f"{self.noise_loss:.2g} of a mean loss of {self.mean_loss:.3g}. A lower rate removes it."
        ranked = self.ranked_shares if len(self.ranked_shares) <= _SHOWN else self.module_shares
        shares = [f"{share:4.0%} {path}" for path, share in ranked.items() if share >= 0.005]
        if shares and len(ranked) > 1:
            rows["step curvature" if np.isnan(self.edge_ratio) else "critical mode"] = "\n".join(shares[:_SHOWN])
        return rows

    def __repr__(self) -> str:
        return "\n".join(format_row(*row) for row in self.rows().items())


def _by_module(shares: dict[str, float], start: int) -> Iterator[tuple[str, float]]:
    """Group paths, which agree up to `start`, by their next part. Checkpoints join the parts of a name with dots."""
    modules = collections.defaultdict(dict)
    for path, share in shares.items():
        modules[path[:start] + re.split(r"[/.]", path[start:])[0]][path] = share
    for module, leaves in modules.items():
        if len(leaves) == 1:
            yield from leaves.items()
        elif sum(leaves.values()) > 0.5 and len(module) < max(map(len, leaves)):
            yield from _by_module(leaves, len(module) + 1)
        else:
            yield module, sum(leaves.values())


def format_row(heading: str, text: str) -> str:
    """A heading, with its text wrapped in a column beside it."""
    lines = [line for paragraph in text.splitlines() for line in textwrap.wrap(paragraph, 85, break_long_words=False)]
    return f"{heading:<15}" + ("\n" + " " * 15).join(lines)
