"""What the engine runs in each cell of a grid."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

import jax

from cgd_jax.run import PyTree


class Cell(NamedTuple):
    """The state of one cell. Each part is a pytree of arrays, and keeps its shapes and dtypes."""

    constants: PyTree  # never changes; what is the same in every cell is stored once
    carry: PyTree  # changes at every step
    memory: PyTree  # changes only in a review


class Round(NamedTuple):
    """The stretch of steps that has just ended, as int32 scalars."""

    step: jax.Array  # steps taken since the start
    span: jax.Array  # steps in this round
    remaining: jax.Array  # steps still to come


class Program(Protocol):
    """Three JAX functions of one cell. Equal programs share compiled code: use a frozen dataclass."""

    def start(self, data: PyTree, values: Mapping[str, jax.Array]) -> Cell:
        """The cell at its grid point, given the `data` of the whole grid."""
        ...

    def step(self, constants: PyTree, carry: PyTree, step: jax.Array) -> PyTree:
        """The carry after one more step, when `step` steps have been taken."""
        ...

    def review(self, cell: Cell, ended: Round) -> tuple[Cell, jax.Array, dict[str, jax.Array]]:
        """The cell for the next round, whether it is finished, and its outputs if this review is its last."""
        ...


def round_ends(steps: int, last_span: int = 0) -> list[int]:
    """The steps at which to review a run: 0, then ever more rarely, and `steps`.

    A review costs as much as a hundred steps of a small problem, so rounds are long, but at most half of
    the steps before them. A round's length divides the steps that remain: a cell that repeats over it
    would end in that same state. Only the first round, and those cut to make the last one `last_span`
    long, can be exceptions.
    """
    shortest, longest = 96, 768
    ends = [0, steps % shortest + shortest * (steps % shortest < shortest // 2)]
    span = shortest
    while span < longest and (remaining := steps - ends[-1]) > 0:
        if 4 * span <= ends[-1] and remaining % (2 * span) == 0:
            span *= 2
        else:
            ends.append(ends[-1] + span)
    before_last = steps - last_span
    ends = [end for end in ends if end < before_last] + list(range(ends[-1] + span, before_last, span))
    return ends + sorted({before_last, steps})
