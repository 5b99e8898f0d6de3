"""Sizes, timing and tables, shared by the benchmarks."""

import os
import platform
import re
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import jax
from absl import flags

Size = TypeVar("Size")

flags.DEFINE_bool("tiny", False, "Only check that the benchmark runs. Its figures then mean nothing.")
# The flag is read before absl parses it, so that constants and other flags' defaults can depend on it.
TINY = "--tiny" in sys.argv


def sized(full: Size, tiny: Size) -> Size:
    """`full`, or `tiny` under --tiny. It can be called as a script is imported."""
    return tiny if TINY else full


def seconds(job: Callable[[], Any]) -> float:
    """The wall time of one call, until its arrays are ready."""
    start = time.perf_counter()
    jax.block_until_ready(job())
    return time.perf_counter() - start


def first_and_warm(job: Callable[[], Any], repeats: int = 3) -> tuple[float, float]:
    """The time of the first call, compilation included, and the median of the later ones."""
    return seconds(job), statistics.median(seconds(job) for _ in range(repeats))


def side_by_side(jobs: Mapping[str, Callable[[], Any]], repeats: int = 3) -> dict[str, float]:
    """Each job's median warm time. The jobs take turns, so that drift in the machine hits all alike."""
    for job in jobs.values():
        seconds(job)
    rounds = [{name: seconds(job) for name, job in jobs.items()} for _ in range(repeats)]
    return {name: statistics.median(times[name] for times in rounds) for name in jobs}


def print_table(rows: Sequence[Mapping[str, Any]]) -> None:
    """Print rows as a Markdown table, with the machine and the JAX version below it."""
    columns = list(dict.fromkeys(name for row in rows for name in row))
    cells = [[row.get(name, "–") for name in columns] for row in rows]
    print()
    for line in [columns, ["---"] * len(columns), *cells]:
        print("| " + " | ".join(f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in line) + " |")
    print(f"\nMeasured on {_machine()}, with JAX {jax.__version__}.\n", flush=True)


def _machine() -> str:
    if jax.default_backend() != "cpu":
        return f"{jax.device_count()} × {jax.devices()[0].device_kind}"
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return f"{cores} cores of {model[1] if model else platform.processor() or platform.machine()}"
