"""What `stabilize` and its peers pay to reach a target, at rates from 1e-4 to 1000.

About 15 minutes on one core. Each measurement is kept in --record, and a rerun adds only what is missing.
"""

import functools
import statistics
from typing import Any

import numpy as np
from absl import app, flags
from records import recorded
from stabilize_methods import METHODS, STABILIZED, TUNED_PEERS, UNTUNED_PEERS, trainer
from stabilize_problems import PROBLEMS
from timing import print_table, sized

CHOSEN = flags.DEFINE_multi_enum("problems", sized(list(PROBLEMS), ["quartic"]), list(PROBLEMS), "The problems to run.")
RECORD = flags.DEFINE_string("record", "results/stabilize_robustness.jsonl", "Measurements. A rerun adds the missing.")

RATES = [10 ** (half_decades / 2) for half_decades in range(-8, 7)]
LARGE_RATES = [1.0, 10.0, 100.0, 1000.0]
COMPARED = sized(list(METHODS), ["stabilize(Adam)", "Polyak"])

Record = dict[str, Any]


def measure(problem_name: str, name: str) -> Record:
    """One method on one problem: its cost to the target at each rate."""
    problem = PROBLEMS[problem_name]()
    train, costs = trainer(problem, name), {}
    for rate in RATES if name in TUNED_PEERS else LARGE_RATES if name in STABILIZED else [1000.0]:
        end = train(rate)
        if end.loss <= problem.target:
            costs[str(rate)] = float(end.gradients)
    return {"method": name, "costs": costs}


def record_of(problem: str, name: str) -> Record:
    return recorded(RECORD.value, {"problem": problem, "method": name}, functools.partial(measure, problem, name))


def cost_of(record: Record) -> float:
    """The cost to the target: of `stabilize` at rate 1000, and of a peer at its best rate."""
    rates = ["1000.0"] if record["method"] in STABILIZED else record["costs"]
    return min((record["costs"][rate] for rate in rates if rate in record["costs"]), default=np.inf)


def cost_table(records: dict[str, dict[str, Record]]) -> list[Record]:
    """Each method's cost, and the geometric mean of `stabilize(Adam)`'s over it where both reach the target."""
    costs = {name: np.array([cost_of(methods[name]) for methods in records.values()]) for name in COMPARED}
    costs["best untuned"] = np.min([costs[name] for name in COMPARED if name in UNTUNED_PEERS], axis=0)
    ours, rows = costs["stabilize(Adam)"], []
    for name, theirs in costs.items():
        both = np.isfinite(theirs) & np.isfinite(ours)
        cells = [(f"{cost:.0f}" if cost >= 10 else cost) if cost < np.inf else "–" for cost in theirs]
        ratio = statistics.geometric_mean(ours[both] / theirs[both]) if both.any() else "–"
        rows.append({"Gradients": name} | dict(zip(records, cells, strict=True)) | {"stabilize(Adam) / this": ratio})
    return rows


def main(_: list[str]) -> None:
    records = {problem: {name: record_of(problem, name) for name in COMPARED} for problem in CHOSEN.value}
    reached = [len(record["costs"]) for row in records.values() for name, record in row.items() if name in STABILIZED]
    print(f"stabilize reached the target in {sum(reached)} of {len(reached) * len(LARGE_RATES)} runs.")
    print_table(cost_table(records))


if __name__ == "__main__":
    app.run(main)
