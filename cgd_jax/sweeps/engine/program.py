"""What the engine runs in each cell of a grid, and when it reviews the cells, to stop those that are finished."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax

from cgd_jax.run import PyTree

CellFunction = Callable[..., PyTree]  # of one cell's constants, carry and steps taken

FIRST_SPAN = 24
_SHORTEST_SPAN = 96


class Round(NamedTuple):
    """The steps between two reviews, which have just been taken."""

    step: int  # steps taken since the start
    span: int  # steps in this round
    remaining: int  # steps still to come


class Log(NamedTuple):
    """An output with a row for every `every`-th step. The latest rows are in a ring buffer in the carry."""

    every: int
    ring: Callable[[PyTree], Any]  # finds the buffer in the carry


class Program(Protocol):
    """A computation in each cell. Equal programs share compiled code: use a frozen dataclass.

    `start` and `step` are JAX functions of one cell. `remember`, `review` and `report` take the `Cells` of a block.
    """

    @property
    def shares_counters(self) -> bool:
        """Whether cells that are advanced together may share their counters."""
        ...

    @property
    def logs(self) -> Mapping[str, Log]:
        """The outputs that grow with the steps."""
        ...

    @property
    def mapped(self) -> Sequence[CellFunction]:
        """The methods that every block will be mapped through, which are compiled ahead."""
        ...

    def output_shapes(self, shapes_of: Callable[[CellFunction], PyTree]) -> dict[str, jax.ShapeDtypeStruct]:
        """What `report` returns for one cell."""
        ...

    def start(self, data: PyTree, values: Mapping[str, jax.Array], /) -> tuple[PyTree, PyTree]:
        """The constants and the carry at a grid point, given the `data` of the whole grid."""
        ...

    def step(self, constants: PyTree, carry: PyTree, step: jax.Array, /) -> PyTree:
        """The carry after one more step, when `step` steps have been taken."""
        ...

    def remember(self, cells: Any) -> PyTree:
        """The memory of new cells, which only reviews change."""
        ...

    def review(self, cells: Any, ended: Round) -> tuple[PyTree, Any]:
        """The memory after a round, and which cells are finished."""
        ...

    def report(self, cells: Any, steps: int) -> dict[str, Any]:
        """The outputs of finished cells, which could take `steps` steps. Of a log, the row where they stopped."""
        ...


def round_ends(steps: int, last_span: int = 0) -> list[int]:
    """The steps at which to review a run: ever more rarely, so that their number grows as the logarithm.

    A round is at most about as long as the run before it, and its length divides the steps that remain: a cell
    that repeats over it would end in that same state. Only the first two rounds, and those cut to make the
    last one `last_span` long, can be exceptions.
    """
    span = _SHORTEST_SPAN
    ends = [FIRST_SPAN, steps % span + span * (steps % span < 2 * FIRST_SPAN)]
    while (remaining := steps - ends[-1]) > 0:
        if 2 * span <= ends[-1] + 2 * FIRST_SPAN and remaining % (2 * span) == 0:
            span *= 2
        else:
            ends.append(ends[-1] + span)
    before_last = steps - last_span
    return sorted({*(end for end in ends if end < before_last), before_last or steps, steps})
