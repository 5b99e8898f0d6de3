"""A block of cells on one device, taken round by round from its start to its outputs."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import jax
import numpy as np

from cgd_jax._core import PyTree
from cgd_jax.sweeps.engine.cells import Cells
from cgd_jax.sweeps.engine.checkpoint import BlockFile, Snapshot
from cgd_jax.sweeps.engine.kernels import Kernels
from cgd_jax.sweeps.engine.sizes import ACCELERATOR
from cgd_jax.sweeps.engine.tiles import SharedAndOwn, Tiles

_CHUNK_SECONDS = 0.5  # between chances to interrupt, to save, and to move the progress bar
_CHUNK_UNIT = ACCELERATOR.burst  # A round is cut between bursts, so that where it is cut cannot change the rounding.


class Round(NamedTuple):
    """The steps between two reviews, which have just been taken."""

    step: int  # steps taken since the start
    span: int  # steps in this round
    remaining: int  # steps still to come


class Rules(Protocol):
    """When runs are finished, and what is reported of them. Equal rules share compiled code."""

    def remember(self, cells: Cells) -> PyTree:
        """The memory of new cells, which only reviews change. Its arrays have a row for each cell."""
        ...

    def review(self, cells: Cells, memory: PyTree, ended: Round) -> tuple[PyTree, np.ndarray]:
        """The memory after a round, and which of the chosen cells are finished."""
        ...

    def report(self, cells: Cells, memory: PyTree, last: Round) -> dict[str, PyTree]:
        """The outputs of the finished cells. Of a history, it is the row at which they stopped."""
        ...


class _State(NamedTuple):
    step: int
    running: Cells
    memory: PyTree


def rehearse(
    tiles: Tiles, kernels: Kernels, rules: Rules, data: PyTree, values: SharedAndOwn, size: int
) -> dict[str, PyTree]:
    """Call every kernel that a block can need, with as much held as a block can hold. Returns a void report."""
    everyone = Cells.start(tiles, kernels, data, values, np.ones(size, bool))
    state = _State(0, everyone, rules.remember(everyone))
    ended = Round(step=1, span=1, remaining=1)
    for _ in range(3):
        state = state._replace(running=state.running.advance(0, 1))
        state = _reviewed(state._replace(running=state.running.advance(0, 1)), rules, ended)
    return rules.report(state.running, state.memory, ended)


class Block:
    """Fills `outputs`, which has a row for each of the first rows of the block."""

    def __init__(
        self, tiles: Tiles, kernels: Kernels, rules: Rules, ends: Sequence[int], outputs: dict[str, np.ndarray]
    ) -> None:
        self.tiles, self.kernels, self.rules, self.ends, self.outputs = tiles, kernels, rules, ends, outputs
        self.count = len(next(iter(outputs.values())))
        self.histories = tiles.program.training.histories
        # It changes only once the device has finished with the next one, so it outlasts a kernel that fails.
        self.state: _State | None = None

    def begin(self, data: PyTree, values: SharedAndOwn, size: int, saved: Snapshot | None) -> None:
        """Start the cells, and bring them to where they were `saved`."""
        cells = Cells.start(self.tiles, self.kernels, data, values, np.arange(size) < self.count)
        self.everyone, state = cells, _State(0, cells, self.rules.remember(cells))
        for name in self.histories:
            self.outputs[name][:] = np.nan
        if saved is not None:
            running, carry, memory, histories = saved.restore(self._saved_arrays(state))
            self._fill(histories)
            carry, memory = self.kernels.put(jax.tree.map(lambda rows: padded(rows, size), (carry, memory)))
            state = _State(saved.step or 0, cells.with_carry(carry).where(padded(running, size)), memory)
        self._commit(state)

    def run(self, file: BlockFile | None, stopping: threading.Event, show: Callable[[float], None]) -> None:
        """Run until every cell is finished, or `stopping` is set. `show` is told of each cell's worth of work."""
        shown, chunk = 0.0, _CHUNK_UNIT
        while self._state.running:
            chunk = self._take_chunk(chunk)
            left = np.count_nonzero(self._state.running.mask) * (1 - self._state.step / max(1, self.ends[-1]))
            show(self.count - left - shown)
            shown, is_leaving = self.count - left, stopping.is_set()
            if file is not None and (is_leaving or (left and file.is_due)):
                file.save(self.snapshot)
            if is_leaving:
                return
        self._report()
        if file is not None:
            file.save(lambda: Snapshot.of(None, self.outputs, self.count))

    def snapshot(self) -> Snapshot:
        return Snapshot.of(self._state.step, self._saved_arrays(self._state), self.count)

    @property
    def _state(self) -> _State:
        assert self.state is not None
        return self.state

    def _saved_arrays(self, state: _State) -> PyTree:
        histories = {name: self.outputs[name] for name in self.histories}
        return state.running.mask, state.running.carry, state.memory, histories

    def _commit(self, state: _State) -> None:
        jax.block_until_ready((state.running.carry, state.memory))
        self.state = state
        self.everyone = self.everyone.with_carry(state.running.carry)

    def _take_chunk(self, most: int) -> int:
        """Take up to `most` steps of the present round, and review it if it ends. Returns how many fit next."""
        began, first = time.perf_counter(), self._state.step
        round_end = next((end for end in self.ends if end > first), first)
        last = min(round_end, first + min([most, *self._ring_spans()]))
        state = self._state._replace(step=last, running=self._state.running.advance(first, last))
        self._drain_rings(state, first)
        self._commit(_reviewed(state, self.rules, self._round_to(last)) if last == round_end else state)
        steps_per_second = (last - first) / (time.perf_counter() - began)
        return _CHUNK_UNIT * max(1, int(steps_per_second * _CHUNK_SECONDS / _CHUNK_UNIT))

    def _round_to(self, step: int) -> Round:
        before = max((end for end in self.ends if end < step), default=0)
        return Round(step, step - before, self.ends[-1] - step)

    def _rings(self, cells: Cells) -> dict[str, PyTree]:
        return cells.training.rings(self.tiles.program.typed_carry(cells.carry.others))

    def _ring_spans(self) -> list[int]:
        """The steps after which each history's ring buffer is full, in whole units where it holds as many."""
        spans = [ring.shape[1] * self.histories[name] for name, ring in self._rings(self.everyone).items()]
        return [span - span % _CHUNK_UNIT or span for span in spans]

    def _drain_rings(self, state: _State, first: int) -> None:
        mask = state.running.mask[: self.count]
        running = slice(self.count) if mask.all() else np.flatnonzero(mask)
        for name, ring in self._to_host(self._rings(state.running)).items():
            row, end = (-(-step // self.histories[name]) for step in (first, state.step))
            while row < end:  # twice, if the rows wrap around the end of the ring
                slot = row % ring.shape[1]
                length = min(end - row, ring.shape[1] - slot)
                self.outputs[name][running, row : row + length] = ring[running, slot : slot + length]
                row += length

    def _report(self) -> None:
        report = self._to_host(self.rules.report(self.everyone, self._state.memory, self._round_to(self.ends[-1])))
        for name, every in self.histories.items():
            row, beyond = np.divmod(self._to_host(self.everyone.carry.taken), every)
            due = np.flatnonzero(beyond == 0)
            self.outputs[name][due, row[due]] = report.pop(name)[due]
        self._fill(report)

    def _to_host(self, tree: PyTree) -> PyTree:
        if kind := self.tiles.sizes.transfer_memory:
            tree = jax.device_put(tree, self.everyone.position.sharding.with_memory_kind(kind))
        return jax.tree.map(lambda rows: np.asarray(rows)[: self.count], tree)

    def _fill(self, outputs: dict[str, np.ndarray]) -> None:
        for name, array in outputs.items():
            self.outputs[name][:] = array


def padded(rows: np.ndarray, size: int) -> np.ndarray:
    """`size` rows. The last is repeated, so that spare lanes meet no value that the user did not ask for."""
    return np.concatenate([rows, np.broadcast_to(rows[-1:], (size - len(rows), *rows.shape[1:]))])


def _reviewed(state: _State, rules: Rules, ended: Round) -> _State:
    memory, finished = rules.review(state.running, state.memory, ended)
    return _State(state.step, state.running.where(~finished & (ended.remaining > 0)), memory)
