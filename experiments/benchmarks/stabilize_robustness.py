"""What `stabilize` and its peers pay to reach a target, and their held-out loss, at rates from 1e-4 to 1000.

About 25 minutes of CPU in all: use --workers, or choose --problems.
"""

import itertools
import json
import multiprocessing
import os
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from absl import app, flags
from stabilize_methods import BASES, METHODS, STABILIZED, TUNED_PEERS, UNTUNED_PEERS, Progress, trainer
from stabilize_problems import DEVELOPMENT, UNSEEN, Problem
from timing import first_and_warm, print_table

from cgd_jax import stabilize_report

PROBLEMS = DEVELOPMENT | UNSEEN
CHOSEN = flags.DEFINE_multi_enum("problems", list(PROBLEMS), list(PROBLEMS), "The problems to run.")
WORKERS = flags.DEFINE_integer("workers", 1, "Processes, each on one core of its own.", lower_bound=1)
RECORD = flags.DEFINE_string("record", "results/stabilize_robustness.jsonl", "Measurements. A rerun adds the missing.")

RATES = [10 ** (half_decades / 2) for half_decades in range(-8, 7)]
LARGE_RATES = [1.0, 10.0, 100.0, 1000.0]
SEEDS = 10

Record = dict[str, Any]


def score(problem: Problem, name: str, train: Callable[..., Progress], rate: float) -> Record:
    """The held-out loss for each seed, and the number of seeds at which the base was left alone."""
    ends = [train(rate, seed, min(problem.steps, 600), False) for seed in range(SEEDS)]
    untouched = sum(name not in STABILIZED or int(stabilize_report(end.state).repaired) == 0 for end in ends)
    loss = jax.jit(problem.loss_fn)
    return {"losses": [float(loss(end.params, problem.held_out)) for end in ends], "untouched": untouched}


def measure(job: tuple[str, str]) -> Record:
    """One method on one problem: its cost to the target at each rate, and its held-out loss."""
    problem, name = PROBLEMS[job[0]](), job[1]
    train, costs, held_out = trainer(problem, name), {}, {}
    for rate in RATES if name in TUNED_PEERS else LARGE_RATES if name in STABILIZED else [1000.0]:
        end = train(rate, 0, problem.steps, True)
        if end.loss <= problem.target:
            steps = int(end.step)
            seconds = first_and_warm(lambda rate=rate, steps=steps: train(rate, 0, steps, False), repeats=1)
            costs[rate] = {"steps": steps, "gradients": float(end.gradients), "ms": 1000 * min(seconds)}
    if problem.batch_fn is not None and name in BASES | STABILIZED:
        rates = RATES[1:] if name in STABILIZED else RATES[2:10]
        held_out = {rate: score(problem, name, train, rate) for rate in rates}
    return {"problem": job[0], "method": name, "costs": costs, "held_out": held_out}


def cost_of(record: Record, unit: str) -> float:
    """The cost to the target: of `stabilize` at rate 1000, and of a peer at its best rate."""
    rates = ["1000.0"] if record["method"] in STABILIZED else record["costs"]
    return min((record["costs"][rate][unit] for rate in rates if rate in record["costs"]), default=np.inf)


def cost_table(records: dict[str, dict[str, Record]], unit: str) -> list[Record]:
    """Each method's cost, and the geometric mean of `stabilize(Adam)`'s over it where both reach the target."""
    costs = {name: np.array([cost_of(methods[name], unit) for methods in records.values()]) for name in METHODS}
    costs["best untuned"] = np.min([costs[name] for name in UNTUNED_PEERS], axis=0)
    ours, rows = costs["stabilize(Adam)"], []
    for name, theirs in costs.items():
        both = np.isfinite(theirs) & np.isfinite(ours)
        cells = [(f"{cost:.0f}" if cost >= 10 else cost) if cost < np.inf else "–" for cost in theirs]
        ratio = statistics.geometric_mean(ours[both] / theirs[both]) if both.any() else "–"
        rows.append({unit: name} | dict(zip(records, cells, strict=True)) | {"stabilize(Adam) / this": ratio})
    return rows


def held_out_table(records: dict[str, dict[str, Record]]) -> list[Record]:
    """The held-out loss of `stabilize` over that of its tuned base, at every rate from the tuned one up."""
    rows = []
    for (problem, methods), base in itertools.product(records.items(), BASES):
        plain, ours = methods[base]["held_out"], methods[f"stabilize({base})"]["held_out"]
        if not plain:
            continue
        tuned = min(plain, key=lambda rate: np.nan_to_num(np.mean(plain[rate]["losses"]), nan=np.inf))
        best, index = np.array(plain[tuned]["losses"]), list(ours).index(tuned)
        losses = {float(rate): np.array(ours[rate]["losses"]) for rate in list(ours)[index:]}
        ratios = {rate: loss.mean() / best.mean() for rate, loss in losses.items()}
        worst = max(ratios, key=ratios.__getitem__)
        error = np.std(losses[worst] - best, ddof=1) / np.sqrt(SEEDS) / best.mean()
        untouched = [str(scores["untouched"]) for scores in list(ours.values())[index - 1 : index + 2]]
        rows.append(
            {"problem": problem, "base": base, "tuned rate": float(tuned), "its loss": best.mean()}
            | {"at tuned": ratios[float(tuned)], "at 1000": ratios[1000.0]}
            | {"median": statistics.median(ratios.values()), "worst": f"{ratios[worst]:.2f} ± {error:.2f}"}
            | {"at rate": worst, "left alone": ", ".join(untouched)}
        )
    return rows


def take_one_core(cores: Any) -> None:
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[cores.get() % len(os.sched_getaffinity(0))]})


def read(path: Path) -> dict[tuple[str, str], Record]:
    return {(row["problem"], row["method"]): row for row in map(json.loads, path.read_text().splitlines())}


def main(_: list[str]) -> None:
    path, context = Path(RECORD.value), multiprocessing.get_context("spawn")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    done, cores = read(path), context.Queue()
    jobs = [(problem, name) for name in METHODS for problem in reversed(CHOSEN.value) if (problem, name) not in done]
    for core in range(WORKERS.value):
        cores.put(core)
    with context.Pool(WORKERS.value, take_one_core, (cores,)) as pool, path.open("a") as file:
        for record in pool.imap_unordered(measure, jobs):
            print(json.dumps(record), file=file, flush=True)
    done = read(path)
    records = {problem: {name: done[problem, name] for name in METHODS} for problem in CHOSEN.value}
    reached = sum(len(methods[name]["costs"]) for methods in records.values() for name in STABILIZED)
    print(f"stabilize reached the target in {reached} of {len(records) * len(STABILIZED) * len(LARGE_RATES)} runs.")
    for table in (cost_table(records, "gradients"), cost_table(records, "ms"), held_out_table(records)):
        if table:
            print_table(table)


if __name__ == "__main__":
    app.run(main)
