"""The peak memory of `sweep` against the number of cells and of steps, each in a process of its own."""

import multiprocessing
import resource
from typing import Any

import jax
import numpy as np
import optax
from absl import app
from timing import print_table, seconds, sized

import cgd_jax


def measure(size: tuple[int, int]) -> dict[str, Any]:
    cells, steps = size
    ellipse = cgd_jax.problems.TOY_PROBLEMS["ellipse"]
    grid = {"eta": np.linspace(0.01, 0.6, 1000), "k": np.linspace(0, 0.3, cells // 1000)}

    def make_run(eta: jax.Array, k: jax.Array) -> cgd_jax.Run:
        return ellipse.run(optax.chain(cgd_jax.cgd(eta, k, k)))

    with jax.enable_x64(True):
        time = seconds(lambda: cgd_jax.sweep(make_run, grid, steps, stop_early=False, progress=False))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Linux counts kibibytes
    return {"Cells": f"{cells:,}", "Steps": f"{steps:,}", "First call, s": time, "Peak memory, GB": peak / 1e9}


def main(_: list[str]) -> None:
    sizes = sized([(10**4, 10**3), (10**4, 10**6), (10**6, 10**3), (10**7, 10**3)], [(10**3, 2)])
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        print_table(pool.map(measure, sizes, chunksize=1))


if __name__ == "__main__":
    app.run(main)
