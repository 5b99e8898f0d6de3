"""What a stability analysis returns."""

import dataclasses
import enum

import numpy as np


class LinearVerdict(enum.StrEnum):
    """The paper's Theorem 1 applied to the Jacobian: what the linearised system does."""

    asymptotically_stable = enum.auto()
    stable = enum.auto()
    unstable = enum.auto()


class Verdict(enum.StrEnum):
    """What follows for the real system. On the stability boundary, a linearisation decides nothing."""

    asymptotically_stable = enum.auto()
    unstable = enum.auto()
    inconclusive = enum.auto()
    not_an_equilibrium = enum.auto()


@dataclasses.dataclass(frozen=True, eq=False)
class Stability:
    """The linearisation at a point, and what it shows. Print it for the verdict and the reason.

    The stability boundary is the imaginary axis for a flow, and the unit circle for a step.

    Attributes:
        verdict: What follows for the real system.
        linear_verdict: What the linearised system does. None if the Jacobian is not finite.
        reason: Why, in a sentence or two.
        residual: The norm of the flow's velocity, or of the step's change to the state. Zero at an equilibrium.
        jacobian: Over the flattened parameters, followed by the rest of the state.
        eigenvalues: The Jacobian's, least stable first.
        jordan_blocks: The sizes of the Jordan blocks, largest first, of each eigenvalue on the boundary.
        discrete: True for a step, False for a flow.
    """

    verdict: Verdict
    linear_verdict: LinearVerdict | None
    reason: str
    residual: float
    jacobian: np.ndarray = dataclasses.field(repr=False)
    eigenvalues: np.ndarray = dataclasses.field(repr=False)
    jordan_blocks: dict[complex, tuple[int, ...]] = dataclasses.field(repr=False)
    discrete: bool = dataclasses.field(repr=False)

    @property
    def spectral_radius(self) -> float:
        """The largest modulus of an eigenvalue: for a step, the factor by which the slowest error shrinks."""
        return float(np.abs(self.eigenvalues).max())

    def __str__(self) -> str:
        return f"{self.verdict}: {self.reason}"
