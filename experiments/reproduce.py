"""Run every experiment in this folder and write the figures and data to --out_dir."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from absl import app, flags

from cgd_jax.cli.counts import define_count

OUT_DIR = flags.DEFINE_string("out_dir", None, "The folder for figures and data: results, or results/full with --full.")
FULL = flags.DEFINE_bool("full", False, "Use longer runs, finer grids and more seeds.")
OVERWRITE = flags.DEFINE_bool("overwrite", False, "Replace results that were made with other flags.")
ONLY = flags.DEFINE_list("only", [], "Run just these scripts, named without .py.")
JOBS = define_count("jobs", 2, "How many scripts run at a time.")

FULL_FLAGS = {
    "cgd_digits": "--steps=3000 --seeds=10",
    "cgd_outcome_maps": "--steps=2e4",
    "diagonal_regime_maps": "--side=400 --steps=2e4",
    "diagonal_samples": "--steps=2e4 --seeds=12",
    "diagonal_variants": "--steps=2e4",
    "dynamics_central_flow": "--steps=3000",
    "dynamics_chaos": "--cells=1e4 --steps=1e5",
    "dynamics_fractal": "--width=16 --side=128",
    "edge_of_stability": "--steps=4000",
    "stability_minibatches": "--steps=2e4",
    "stabilize_rates": "--steps=4000",
}
ENVIRONMENT = {
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # The first script would take most of a GPU's memory.
    "TQDM_MININTERVAL": "inf",  # A progress bar is only noise in captured output.
    "PYTHONUTF8": "1",
}


def experiments() -> dict[str, Path]:
    """The scripts beside this one, without the modules that they share."""
    this = Path(__file__).resolve()
    others = (path for path in sorted(this.parent.glob("*.py")) if path != this)
    return {path.stem: path for path in others if "app.run(" in path.read_text(encoding="utf-8")}


def out_dir() -> str:
    return OUT_DIR.value or ("results/full" if FULL.value else "results")


def succeeds(script: Path) -> bool:
    """Run one script, then print all its output at once, so that two reports do not interleave."""
    start = time.perf_counter()
    longer = FULL_FLAGS.get(script.stem, "").split() if FULL.value else []
    done = subprocess.run(
        [sys.executable, script, f"--out_dir={out_dir()}", f"--overwrite={OVERWRITE.value}", *longer],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        env=os.environ | ENVIRONMENT,
    )
    verdict = f"FAILED with status {done.returncode}" if done.returncode else "done"
    print(f"== {script.name}: {verdict}, {time.perf_counter() - start:.0f} s\n{done.stdout}", flush=True)
    return done.returncode == 0


def main(argv: list[str]) -> None:
    scripts = experiments()
    names = ONLY.value or list(scripts)
    if argv[1:] or not scripts.keys() >= set(names):
        raise app.UsageError(f"Choose experiments with --only, from: {', '.join(scripts)}.")
    start = time.perf_counter()
    print(f"Running, {JOBS.value} at a time: {', '.join(names)}\n", flush=True)
    with ThreadPoolExecutor(JOBS.value) as pool:
        passed = list(pool.map(succeeds, (scripts[name] for name in names)))
    if not all(passed):
        sys.exit("FAILED: " + ", ".join(name for name, ok in zip(names, passed, strict=True) if not ok))
    print(f"All done in {time.perf_counter() - start:.0f} s. The figures and data are in {out_dir()}.")


if __name__ == "__main__":
    app.run(main)
