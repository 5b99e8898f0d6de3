"""A block of cells on one device, taken round by round from its start to its outputs.

Finished cells are set aside after each round, so that the next costs only what the rest need.
"""

import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from cgd_jax.run import PyTree
from cgd_jax.sweeps.engine import arrays
from cgd_jax.sweeps.engine.backends import BURST
from cgd_jax.sweeps.engine.cells import Cells
from cgd_jax.sweeps.engine.checkpoint import BlockFile
from cgd_jax.sweeps.engine.program import Round

_CHUNK_SECONDS = 0.5  # between chances to interrupt, to save, and to move the progress bar


class Block:
    """Fills `outputs`, which has a row for each of the cells that `start` returns."""

    def __init__(
        self, start: Callable[[], Cells], ends: Sequence[int], outputs: dict[str, np.ndarray], file: BlockFile | None
    ) -> None:
        self.start, self.ends, self.outputs, self.file = start, ends, outputs, file
        self.step = 0
        self.aside: PyTree = None  # a state with a row for every cell, which is right for the finished ones

    def run(self, stopping: threading.Event, show: Callable[[float], None]) -> None:
        """Run until every cell is finished, or `stopping` is set. `show` is told of each cell's worth of work."""
        count = len(next(iter(self.outputs.values())))
        if self.file is not None and self.file.is_finished:
            self._fill(self.file.load(self.outputs))
            show(count)
            return
        self._begin()
        shown, chunk = 0.0, BURST
        while self.running.count:
            chunk = self._advance(chunk)
            if self.step in self.ends:
                self._review()
            done = count - self.running.count * (1 - self.step / max(1, self.ends[-1]))
            show(done - shown)
            shown, leaving = done, stopping.is_set() and self.running.count > 0
            if self.file is not None and self.running.count and (leaving or self.file.is_due):
                self.file.save(self._progress, finished=False)
            if leaving:
                return
        self._report()
        if self.file is not None:
            self.file.save(lambda: self.outputs, finished=True)

    def _begin(self) -> None:
        self.everyone = self.running = self.start()
        self.program = self.everyone.tiles.program
        self.slots = arrays.namespace(self.everyone.steps).arange(len(self.everyone.steps), dtype=np.int32)
        for name in self.program.logs:
            self.outputs[name][:] = np.nan
        if self.file is not None and self.file.exists:
            step, state, is_running, logs = self.file.load(self._progress())
            if not self.everyone.on_host:
                state, is_running = jax.device_put((state, is_running), self.everyone.target.device)
            self._fill(logs)
            self.step, self.aside, self.running = int(step), arrays.writable(state), self.everyone.with_state(state)
            self._keep(is_running)

    def _advance(self, most: int) -> int:
        """Take up to `most` steps of the present round. Returns how many fit in the next chunk."""
        began, first = time.perf_counter(), self.step
        rings = [log.ring(self.running.carry).shape[1] * log.every for log in self.program.logs.values()]
        self.step = min(first + min([most, *rings]), next((end for end in self.ends if end > first), first))
        self.running = self.running.advance(first, self.step)
        self._drain_logs(first)
        # Whole bursts, so that where a round is cut cannot change the rounding.
        return BURST * max(1, int((self.step - first) * _CHUNK_SECONDS / (time.perf_counter() - began) / BURST))

    def _review(self) -> None:
        """End a round, and set the finished cells aside."""
        before = max((end for end in self.ends if end < self.step), default=0)
        ended = Round(self.step, self.step - before, self.ends[-1] - self.step)
        memory, finished = self.program.review(self.running, ended)
        self.running = self.running.replace(memory=memory)
        if not ended.remaining:
            self.aside = self.running.state if self.aside is None else self._with_running()
            self.running = self.running.replace(count=0)
        elif (rows := self.running.select(finished)).count:
            if self.aside is None:
                self.aside = arrays.writable(self.running.state)
            else:
                slots = arrays.take(self.slots, rows.index)
                self.aside = arrays.put(self.aside, slots, self.running.take(rows).state)
            self._keep(~finished)

    def _keep(self, mask: Any) -> None:
        rows = self.running.select(mask)
        self.running, self.slots = self.running.take(rows), arrays.take(self.slots, rows.index)

    def _with_running(self) -> PyTree:
        return arrays.put(self.aside, self.slots, self.running.state)

    def _progress(self) -> PyTree:
        is_running = np.zeros(len(self.everyone.steps), bool)
        is_running[np.asarray(self.slots)[: self.running.count]] = True
        state = self.running.state if self.aside is None else self._with_running()
        return np.int64(self.step), state, is_running, {name: self.outputs[name] for name in self.program.logs}

    def _drain_logs(self, first: int) -> None:
        for name, log in self.program.logs.items():
            ring = np.asarray(log.ring(self.running.carry))[: self.running.count]
            slots = np.asarray(self.slots)[: self.running.count]
            rows = slice(-(-first // log.every), -(-self.step // log.every))
            # Not `take(mode="wrap")`, which wraps by repeated subtraction, and so slows down as the run goes on.
            self.outputs[name][slots, rows] = ring.take(np.arange(rows.start, rows.stop) % ring.shape[1], 1)

    def _report(self) -> None:
        cells = self.everyone.with_state(self.aside)
        report, steps = self.program.report(cells, self.ends[-1]), cells.steps
        if cells.target.device.platform == "gpu" and not cells.on_host:  # A plain copy takes as long as the sweep.
            report = jax.device_put(report, steps.sharding.with_memory_kind("pinned_host"))
        report = {name: np.asarray(array)[: cells.count] for name, array in report.items()}
        for name, log in self.program.logs.items():
            row, beyond = np.divmod(np.asarray(steps)[: cells.count], log.every)
            due = np.flatnonzero(beyond == 0)
            self.outputs[name][due, row[due]] = report.pop(name)[due]
        self._fill(report)

    def _fill(self, outputs: dict[str, np.ndarray]) -> None:
        for name, array in outputs.items():
            self.outputs[name][:] = array
