"""Timing and tables, shared by the benchmarks."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax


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
    """Print rows as a Markdown table, under the device and the JAX version."""
    columns = list(dict.fromkeys(name for row in rows for name in row))
    cells = [[row.get(name, "–") for name in columns] for row in rows]
    print(f"\n{jax.devices()[0].device_kind}, JAX {jax.__version__}\n")
    for line in [columns, ["---"] * len(columns), *cells]:
        print("| " + " | ".join(f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in line) + " |")
