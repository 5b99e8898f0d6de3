"""Check the sweeps on the local accelerator against the CPU, and time them beside plain vmap.

`make accelerator` runs this with --tests. Without an accelerator, it uses an accelerator's sizes on the CPU.
"""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np
from absl import app, flags
from sweep_speed import measure, with_mean, workload_named
from sweep_unseen import UNSEEN
from timing import print_table, sized

from cgd_jax import sweep
from cgd_jax.sweeps.engine.sizes import ACCELERATOR, CPU, imposed_sizes

TESTS = flags.DEFINE_bool("tests", False, "First run the tests that depend on the device.")

ROOT = Path(__file__).parents[2]
DEVICE_TESTS = [
    "tests/sweeps/engine/test_layouts.py",
    "tests/sweeps/engine/test_memory.py",
    "tests/sweeps/engine/test_checkpoint.py",
    "tests/sweeps/test_outcomes.py",
    "tests/diagonal/test_regimes.py",
]
WORKLOADS = sized([*UNSEEN, "ellipse"], ["ellipse"])
# Chaos magnifies rounding, so the losses are compared after few steps. At the highest rates even those are too many.
EARLY_STEPS, TOLERANCE, LEAST_AGREEMENT = 24, 1e-3, 0.9
LEAST_LABEL_AGREEMENT = 0.99


def passes_tests() -> bool:
    options = ["-q", "-n", "auto", "--maxprocesses", "4", "--accelerator-sizes"]
    return subprocess.run([sys.executable, "-m", "pytest", *options, *DEVICE_TESTS], cwd=ROOT).returncode == 0


def agreement_with_cpu(name: str) -> tuple[float, float]:
    """The shares of the cells whose early losses agree, and whose outcomes do not contradict each other."""
    workload = workload_named(name)

    def results(device: Any, sizes: Any) -> list[Any]:
        with jax.enable_x64(workload.x64), jax.default_device(device), imposed_sizes(sizes):
            return [sweep(*workload[:2], steps, progress=False) for steps in (EARLY_STEPS, workload.steps)]

    (early, late), (cpu_early, cpu_late) = results(jax.devices()[0], ACCELERATOR), results(jax.devices("cpu")[0], CPU)
    is_close = np.abs(early.loss - cpu_early.loss) <= TOLERANCE * (abs(cpu_early.loss) + abs(cpu_early.start_loss))
    both_diverged = (early.outcome == "diverged") & (cpu_early.outcome == "diverged")
    is_undecided = (late.outcome == "undecided") | (cpu_late.outcome == "undecided")
    return float((is_close | both_diverged).mean()), float(((late.outcome == cpu_late.outcome) | is_undecided).mean())


def main(_: list[str]) -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The tests' processes share the device.
    if jax.default_backend() == "cpu":
        print(
            "There is no accelerator here. The CPU runs with an accelerator's sizes, so the times say nothing of one."
        )
    failures = [] if not TESTS.value or passes_tests() else ["the tests"]
    rows = []
    for name in WORKLOADS:
        with imposed_sizes(ACCELERATOR):
            row = measure(name, repeats=1)
        losses, labels = agreement_with_cpu(name)
        rows.append(row | {"Early losses as on the CPU": f"{losses:.1%}", "Outcomes as on the CPU": f"{labels:.1%}"})
        if not (losses >= LEAST_AGREEMENT and labels >= LEAST_LABEL_AGREEMENT):
            failures.append(name)
        print(f"Checked {name}.", flush=True)
    print_table(with_mean(rows))
    if failures:
        sys.exit(f"FAILED: {', '.join(failures)}")


if __name__ == "__main__":
    app.run(main)
