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
EARLY_STEPS = 30  # one burst and a few single steps
TOLERANCE = 1e-3
# Chaos magnifies rounding. So a loss is compared only if this change to the first axis leaves it well within that.
NUDGE = 1e-5
LEAST_AGREEMENT = 0.99


def passes_tests() -> bool:
    options = ["-q", "-n", "auto", "--maxprocesses", "4", "--accelerator-sizes"]
    return subprocess.run([sys.executable, "-m", "pytest", *options, *DEVICE_TESTS], cwd=ROOT).returncode == 0


def agreement_with_cpu(name: str) -> tuple[float, float]:
    """The shares of the calm cells whose early losses agree, and of all cells whose outcomes do not contradict."""
    make_run, grid, steps, x64 = workload_named(name)

    def run(steps: int, on_cpu: bool, grid: dict[str, np.ndarray] = grid) -> Any:
        device, sizes = (jax.devices("cpu")[0], CPU) if on_cpu else (jax.devices()[0], ACCELERATOR)
        with jax.enable_x64(x64), jax.default_device(device), imposed_sizes(sizes):
            return sweep(make_run, grid, steps, progress=False)

    def error(result: Any) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            return (
                abs(result.loss.values - reference.loss.values)
                / (abs(reference.loss) + abs(reference.start_loss)).values
            )

    axis, reference = next(iter(grid)), run(EARLY_STEPS, on_cpu=True)
    is_calm = error(run(EARLY_STEPS, True, grid | {axis: grid[axis] * (1 + NUDGE)})) < TOLERANCE / 4
    losses_agree = error(run(EARLY_STEPS, on_cpu=False)) < TOLERANCE
    ours, cpus = (run(steps, on_cpu).outcome for on_cpu in (False, True))
    outcomes_agree = (ours == cpus) | (ours == "undecided") | (cpus == "undecided")
    return float(losses_agree[is_calm].mean()), float(outcomes_agree.mean())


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
        if not (losses >= LEAST_AGREEMENT and labels >= LEAST_AGREEMENT):
            failures.append(name)
        print(f"Checked {name}.", flush=True)
    print_table(with_mean(rows))
    if failures:
        sys.exit(f"FAILED: {', '.join(failures)}")


if __name__ == "__main__":
    app.run(main)
