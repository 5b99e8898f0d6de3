"""Share the blocks of a job among the hosts, and among the threads of each."""

import dataclasses
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from cgd_jax._core import jax_internals
from cgd_jax._core.checks import warn_at_caller
from cgd_jax.sweeps.engine import hosts
from cgd_jax.sweeps.engine.blocks import Block
from cgd_jax.sweeps.engine.checkpoint import BlockFile, Checkpoint, Snapshot
from cgd_jax.sweeps.engine.job import Job, without_mesh
from cgd_jax.sweeps.engine.layout import Layout
from cgd_jax.sweeps.engine.plans import Fitted, fit_to_memory, plan_for
from cgd_jax.sweeps.engine.sizes import workers
from cgd_jax.sweeps.resources import sweep_devices


def open_sweep(
    jobs: Sequence[Job], path: str | os.PathLike[str] | None, description: Mapping[str, Any]
) -> Checkpoint | None:
    """Check that the other hosts and the checkpoint at `path` are of these same jobs, and return that checkpoint."""
    if path is None and jax.process_count() == 1:
        return None
    identities = [job.identity() for job in jobs]
    identity = {**description, **{aspect: [each[aspect] for each in identities] for aspect in identities[0]}}
    hosts.check_same(identity)
    if path is None:
        return None
    checkpoint = Checkpoint(path, identity)
    if any(None in job.training.result_digests for job in jobs):
        cause = "the run gets values from a Python callback, which cannot be checked."
        if checkpoint.has_progress:
            raise ValueError(f"The checkpoint {checkpoint.folder} cannot be resumed: {cause} Delete it to start again.")
        warn_at_caller(UserWarning(f"This sweep cannot resume: {cause}"))
    return checkpoint


class Share:
    """This host's blocks of a job. Making it starts the compiler. `part` tells the jobs of a checkpoint apart.

    `compiled` is the layout of a larger job of the same program. Its kernels serve again if the tiles are alike.
    """

    def __init__(
        self, job: Job, checkpoint: Checkpoint | None = None, part: int = 0, compiled: Layout | None = None
    ) -> None:
        self.job, self.checkpoint, self.part = job, checkpoint, part
        stored = None if checkpoint is None else checkpoint.stored_layout(part)
        layout = stored or job.first_layout()
        if compiled is not None and compiled.tile_size == layout.tile_size:
            layout = layout._replace(block_size=compiled.block_size)
        self.layout = Layout(*hosts.first_hosts(layout))
        self.numbers = range(jax.process_index(), self.layout.blocks, jax.process_count())
        self.threads = Counter(workers(sweep_devices())[: max(1, len(self.numbers))])
        self._plans = {device: plan_for(job, self.layout, device) for device in self.threads}

    def fit(self) -> None:
        """Find the layout that each device has the memory for. This waits for the compiler."""
        self.fitted = {
            device: fit_to_memory(self.job, self.layout, device, self.threads[device], plan)
            for device, plan in self._plans.items()
        }

    def run(self, bar: tqdm) -> dict[str, np.ndarray]:
        """Each output for the cells of all hosts, with the grid's axes first."""
        outputs = self._empty_outputs()
        if self.checkpoint is not None:
            self.checkpoint.fix_layout(self.part, self.layout)
        self._run_blocks(outputs, bar)
        hosts.gather_rows(outputs, self.layout.blocks)
        order = self.job.order(self.layout)
        numbered = [self.job.grid[dimension] for dimension in order]
        shaped = {
            name: rows.reshape(*numbered, *rows.shape[1:]) if order else rows[0] for name, rows in outputs.items()
        }
        return {name: np.moveaxis(array, range(len(order)), order) for name, array in shaped.items()}

    def _empty_outputs(self) -> dict[str, np.ndarray]:
        job, outputs = self.job, {}
        for name, (shape, dtype) in next(iter(self.fitted.values())).plan.reported.items():
            times = [job.round_ends[-1] // job.training.histories[name] + 1] if name in job.training.histories else []
            outputs[name] = np.empty((job.cells, *times, *shape), dtype)
        return outputs

    def _run_blocks(self, outputs: dict[str, np.ndarray], bar: tqdm) -> None:
        stopping, bar_lock, numbers = threading.Event(), threading.Lock(), iter(self.numbers)

        def show(cells: float) -> None:
            with bar_lock:
                bar.update(min(cells * jax.process_count(), bar.total - bar.n))

        team = []
        for device, fitted in self.fitted.items():
            with without_mesh():
                data = jax.device_put(self.job.inputs, device)
            threads = min(self.threads[device], fitted.side_by_side)
            team += [_Worker(self, device, fitted, data, outputs, stopping, show) for _ in range(threads)]
        with ThreadPoolExecutor(len(team)) as pool:
            try:
                working = [pool.submit(worker.work, numbers, jax.enable_x64.value) for worker in team]
                for finished in wait(working, return_when=FIRST_EXCEPTION).done:
                    finished.result()
            finally:
                stopping.set()


@dataclasses.dataclass
class _Worker:
    """One thread, which takes blocks until none is left."""

    share: Share
    device: Any
    fitted: Fitted
    data: Any
    outputs: dict[str, np.ndarray]
    stopping: threading.Event
    show: Callable[[float], None]

    def work(self, numbers: Iterator[int], x64: bool) -> None:
        with jax.enable_x64(x64), jax.default_device(self.device):  # Both are local to a thread.
            for number in numbers:
                self._run(range(number, self.share.job.cells, self.share.layout.blocks), None)

    def _run(self, cells: range, saved: Snapshot | None) -> None:
        """Run these cells on from `saved`, or from their own file. If they are too many, run each half."""
        if self.stopping.is_set():
            return
        checkpoint = self.share.checkpoint
        file = None if checkpoint is None else checkpoint.block_file(self.share.part, cells)
        saved = (file and file.load()) or saved
        outputs = {name: rows[cells.start :: cells.step] for name, rows in self.outputs.items()}
        if saved is not None and saved.step is None:
            for name, rows in saved.restore(outputs).items():
                outputs[name][:] = rows
            self.show(len(cells))
        elif len(cells) > self.fitted.layout.block_size or (file is not None and file.was_split):
            for half in slice(0, None, 2), slice(1, None, 2):
                self._run(cells[half], saved and saved.rows_at(half))
        else:
            is_done, saved = self._try_block(cells, saved, outputs, file)
            if not is_done:
                self.fitted = fit_to_memory(self.share.job, self.fitted.layout.halved(), self.device, threads=1)
                self._run(cells, saved)

    def _try_block(
        self, cells: range, saved: Snapshot | None, outputs: dict[str, np.ndarray], file: BlockFile | None
    ) -> tuple[bool, Snapshot | None]:
        """Whether the device had the memory for it, and if not, how far the cells came."""
        job, layout, plan = self.share.job, self.fitted.layout, self.fitted.plan
        block = Block(plan.tiles, plan.kernels, job.rules, job.round_ends, outputs)
        try:
            block.begin(self.data, job.block_values(layout, cells), layout.block_size, saved)
            block.run(file, self.stopping, self.show)
        except Exception as error:
            if layout.block_size == 1 or not jax_internals.is_out_of_memory(error):
                raise
            if file is not None and block.state is not None:
                file.save(block.snapshot)
            return False, saved if block.state is None else block.snapshot()
        return True, None
