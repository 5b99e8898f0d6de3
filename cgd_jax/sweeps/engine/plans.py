"""The kernels of a layout on one device, at the largest size that XLA says will fit there."""

import dataclasses
import functools
from typing import Any

import jax

from cgd_jax._core import PyTree, jax_internals
from cgd_jax.sweeps import resources
from cgd_jax.sweeps.engine.blocks import Rules, rehearse
from cgd_jax.sweeps.engine.job import Job, without_mesh
from cgd_jax.sweeps.engine.kernels import Kernels, from_signature, signature
from cgd_jax.sweeps.engine.layout import Layout
from cgd_jax.sweeps.engine.tiles import Tiles

_USABLE_SHARE = 0.8  # of the free memory. An allocator loses some to gaps, and libraries keep buffers of their own.


class Plan:
    """All that is compiled for blocks of one size. Making it starts the compiler, and does not wait for it."""

    def __init__(self, tiles: Tiles, rules: Rules, inputs: PyTree, size: int, device: Any) -> None:
        self.tiles, self.kernels = tiles, Kernels(device)
        data, values = inputs
        report = rehearse(tiles, self.kernels, rules, data, values, size)
        self.kernels.is_rehearsing = False
        self.reported = {name: (array.shape[1:], array.dtype) for name, array in report.items()}

    @functools.cached_property
    def peak_bytes(self) -> int:
        return self.kernels.peak_bytes()


@without_mesh()
def plan_for(job: Job, layout: Layout, device: Any) -> Plan:
    shared = job.shared_values(layout.grouped)
    tiles = Tiles(job.program, shared, layout.tile_size, job.backend_name, job.sizes, device.platform)
    inputs = signature((job.inputs, job.block_values(layout, range(1))))
    return _cached_plan(tiles, job.rules, inputs, layout.block_size, device)


@functools.lru_cache(maxsize=64)
def _cached_plan(tiles: Tiles, rules: Rules, inputs: tuple[Any, ...], size: int, device: Any) -> Plan:
    return Plan(tiles, rules, from_signature(inputs), size, device)


@dataclasses.dataclass(frozen=True)
class Fitted:
    """A layout that fits a device, its plan, and how many of its blocks fit there side by side."""

    layout: Layout
    plan: Plan
    side_by_side: int


def fit_to_memory(job: Job, layout: Layout, device: Any, threads: int, plan: Plan | None = None) -> Fitted:
    """Halve the layout until a block for each thread fits. If not even single runs do, use fewer threads.

    `plan` is that of `layout`, if it has been begun.
    """
    data = [
        leaf for leaf in jax.tree.leaves(job.data) if not (isinstance(leaf, jax.Array) and device in leaf.devices())
    ]
    free = max(1, resources.free_bytes(device) - resources.tree_bytes(data))
    room = _USABLE_SHARE * free
    while True:
        try:
            plan = plan or plan_for(job, layout, device)
            excess = threads * plan.peak_bytes / room
        except Exception as error:  # A GPU's compiler tries kernels out, and can run out of memory itself.
            if layout.block_size == 1 or not jax_internals.is_out_of_memory(error):
                raise
            layout, plan = layout.halved(), None
            continue
        if excess <= 1 or layout.block_size == 1:
            break
        while excess > 1 and layout.block_size > 1:
            layout, excess = layout.halved(), excess / 2
        plan = None
    if plan.peak_bytes > free:
        raise ValueError(
            f"One run needs {plan.peak_bytes / 1e9:,.2f} GB, with its observers and the tests of its outcome, and "
            f"{device} has {free / 1e9:,.2f} GB free beside the data. Use smaller batches, or observe less."
        )
    return Fitted(layout, plan, max(1, int(room // plan.peak_bytes)))
