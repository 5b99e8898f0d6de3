"""Sort the modes of a linear system into those that grow, those that decay, and those on the boundary.

A flow is z' = Dz and a step is z ← z + Dz. Working with D, not with the step's Jacobian I + D, keeps
the digits of a small learning rate.
"""

import enum
from typing import NamedTuple

import numpy as np


class LinearVerdict(enum.StrEnum):
    """The paper's Theorem 1 applied to the Jacobian: what the linearised system does."""

    asymptotically_stable = enum.auto()
    stable = enum.auto()
    unstable = enum.auto()


class Modes(NamedTuple):
    """The eigenvalues of D, least stable first, how many of them grow, and the Jordan blocks on the boundary."""

    eigenvalues: np.ndarray
    growing: int
    jordan_blocks: dict[complex, tuple[int, ...]]

    @property
    def marginal(self) -> int:
        return sum(map(sum, self.jordan_blocks.values()))

    @property
    def largest_block(self) -> int:
        return max(map(max, self.jordan_blocks.values()), default=0)

    @property
    def linear_verdict(self) -> LinearVerdict:
        if self.growing or self.largest_block > 1:
            return LinearVerdict.unstable
        return LinearVerdict.stable if self.marginal else LinearVerdict.asymptotically_stable


def growth(eigenvalues: np.ndarray, discrete: bool) -> np.ndarray:
    """How far outside the boundary each eigenvalue μ of D lies: Re μ, or |1 + μ| − 1 without its cancellation."""
    if not discrete:
        return eigenvalues.real
    return (2 * eigenvalues.real + np.abs(eigenvalues) ** 2) / (np.abs(1 + eigenvalues) + 1)


def sort_modes(matrix: np.ndarray, tolerance: float, discrete: bool) -> Modes:
    """Classify the modes of D = `matrix`, whose error has a norm of at most `tolerance`.

    Rounding moves the eigenvalues of a Jordan block of size k by about the k-th root of the error, so `eig`
    cannot tell what lies on the boundary. Ranks can: they only need the error itself.
    """
    if np.abs(matrix - matrix.T).max() <= tolerance / 4:
        values = np.linalg.eigvalsh((matrix + matrix.T) / 2)
        blocks = {point: (1,) * int((np.abs(values - point) <= tolerance).sum()) for point in _real_points(discrete)}
        return _collect(values, values[np.abs(growth(values, discrete)) > tolerance], blocks, discrete)

    values = others = np.linalg.eigvals(matrix)
    size = np.linalg.norm(matrix, np.inf)
    blocks, rest = {}, matrix
    for point in _real_points(discrete):
        if (np.abs(values - point) <= np.cbrt(tolerance * size**2)).any():
            blocks[point], rest = _deflate(rest, point, tolerance)
    if len(rest) < len(matrix):
        others = np.linalg.eigvals(rest).astype(complex)
    oscillating, others = _complex_blocks(rest, others, tolerance, np.sqrt(tolerance * size), discrete)
    return _collect(values, others, blocks | oscillating, discrete)


def _real_points(discrete: bool) -> tuple[complex, ...]:
    return (0.0, -2.0) if discrete else (0.0,)


def _collect(values: np.ndarray, others: np.ndarray, blocks: dict[complex, tuple[int, ...]], discrete: bool) -> Modes:
    order = np.argsort(-growth(values, discrete), kind="stable")
    growing = int((growth(others, discrete) > 0).sum())
    return Modes(values[order].astype(complex), growing, {point: sizes for point, sizes in blocks.items() if sizes})


def _deflate(matrix: np.ndarray, point: complex, tolerance: float) -> tuple[tuple[int, ...], np.ndarray]:
    """The sizes of the Jordan blocks at `point`, and a smaller matrix that has the other eigenvalues.

    This is Kublanovskaya's staircase: the k-th null space has a dimension for each block of size k or more.
    The ranks of powers would say the same, but a power also squares small eigenvalues into the tolerance.
    """
    nullities = []
    while len(matrix):
        _, singular, rows = np.linalg.svd(matrix - point * np.eye(len(matrix)))
        kept = rows[singular > tolerance]
        if len(kept) == len(matrix):
            break
        nullities.append(len(matrix) - len(kept))
        matrix = kept @ matrix @ kept.conj().T
    return tuple(sum(nullity > i for nullity in nullities) for i in range(max(nullities, default=0))), matrix


def _complex_blocks(
    matrix: np.ndarray, values: np.ndarray, tolerance: float, spread: float, discrete: bool
) -> tuple[dict[complex, tuple[int, ...]], np.ndarray]:
    """The Jordan blocks of the undamped oscillations among `values`, and the eigenvalues off the boundary."""
    blocks, marginal = {}, np.zeros(len(values), bool)
    for i in np.flatnonzero(np.abs(growth(values, discrete)) <= spread):
        cluster = ~marginal & (np.abs(values - values[i]) <= 2 * spread)
        if marginal[i]:
            continue
        # Rounding scatters the eigenvalues of a block, but hardly moves their mean.
        center = values[cluster].mean()
        if cluster.sum() > 1 and abs(growth(center, discrete)) <= tolerance:
            sizes, _ = _deflate(matrix, center, tolerance)
            if sum(sizes) == cluster.sum():
                blocks[complex(center)] = sizes
                marginal |= cluster
                continue
        if abs(growth(values[i], discrete)) <= tolerance:
            blocks[complex(values[i])] = (*blocks.get(complex(values[i]), ()), 1)
            marginal[i] = True
    return blocks, values[~marginal]
