"""The final score of `stabilize` on 46 training runs, over that of its base. --peers does the same for two peers.

About 15 minutes on one core. Each score is kept in --record, and a rerun adds only what is missing.
"""

import functools
from collections.abc import Callable
from statistics import geometric_mean
from typing import Any

import jax
import numpy as np
import optax
from absl import app, flags
from held_out_tasks import HELD_OUT
from irregular_tasks import IRREGULAR, SHORT
from records import best_rate, recorded
from timing import print_table, sized
from training_tasks import DEVELOPMENT, Setting, adamw
from unseen_tasks import SECOND_ROUND, UNSEEN

from cgd_jax import stabilize, stabilize_report

SUPERVISED = DEVELOPMENT | SECOND_ROUND | UNSEEN
GROUPS = {"Supervised": SUPERVISED, "Irregular": IRREGULAR, "Short": SHORT, "Other kinds": HELD_OUT}
SETTINGS = SUPERVISED | IRREGULAR | SHORT | HELD_OUT
MULTIPLES = {"× ⅓": 1 / 3, "× 1": 1, "× 10": 10, "× 100": 100}
DIVERGED = 1e6  # the score of a run that is not finite

# Cheap runs and those whose seeds scatter get more seeds.
SEEDS = dict.fromkeys(SUPERVISED, 2) | dict.fromkeys(IRREGULAR | SHORT | HELD_OUT, 12)
SEEDS |= {run: 1 for run in SUPERVISED if "GPT" in run or "n-gram" in run}
SEEDS |= dict.fromkeys(["quantised teacher, Adam", "mixture density, AdaBelief", "mixer, dropout, LAMB"], 4)

RUNS = flags.DEFINE_multi_enum(
    "runs", sized(list(SETTINGS), ["regression from zero, SGD"]), list(SETTINGS), "The runs."
)
PEERS = flags.DEFINE_bool("peers", False, "Measure mechanize and Prodigy on the supervised runs, with three seeds.")
TUNE = flags.DEFINE_bool("tune", False, "Only print each base's best rate over four seeds, as for a new run.")
RECORD = flags.DEFINE_string("record", "results/stabilize_training.jsonl", "The scores. Delete it to start again.")


def prodigy(setting: Setting, rate: Any) -> optax.GradientTransformation:
    decay = 0.1 if setting.base is adamw else 0.0
    return optax.contrib.prodigy(setting.schedule(rate, setting.steps), weight_decay=decay, safeguard_warmup=True)


METHODS = {
    "base": lambda setting, rate: setting.calm.optimizer(rate),
    "stabilize": lambda setting, rate: stabilize(setting.optimizer(rate), full_batch=False),
    "mechanize": lambda setting, rate: optax.contrib.mechanize(setting.optimizer(rate)),
    "Prodigy": prodigy,
}


@functools.lru_cache(maxsize=2)
def compiled(run: str, method: str) -> Callable[[float, int], tuple[jax.Array, Any]]:
    setting = SETTINGS[run]
    task = setting.task
    return jax.jit(lambda rate, seed: task.score(METHODS[method](setting, rate), setting.steps, seed))


def outcome(run: str, method: str, rate: float, seed: int) -> dict[str, Any]:
    """The score, and whether `stabilize` changed or skipped any step."""

    def measure() -> dict[str, Any]:
        score, state = compiled(run, method)(rate, seed)
        states = state if type(state) is tuple else (state,)  # a GAN has two
        acted = method == "stabilize" and any(stabilize_report(each).stepped_in_at >= 0 for each in states)
        return {"score": float(np.fmin(score, DIVERGED)), "acted": bool(acted)}

    return recorded(RECORD.value, {"run": run, "method": method, "rate": f"{rate:.6g}", "seed": seed}, measure)


def mean_score(run: str, method: str, rate: float, seeds: int) -> float:
    return geometric_mean(outcome(run, method, rate, seed)["score"] for seed in range(sized(seeds, 1)))


def ratio(run: str, multiple: float, seed: int) -> float:
    """The score over the base's: at the same rate up to the tuned one, and at the tuned rate above it."""
    tuned = SETTINGS[run].rate
    ours = outcome(run, "stabilize", multiple * tuned, seed)
    if multiple <= 1 and not ours["acted"]:
        return 1.0  # It took the base's own steps. Two compilations of one run would part through rounding alone.
    return ours["score"] / outcome(run, "base", min(multiple, 1) * tuned, seed)["score"]


def ratios(run: str) -> dict[str, float]:
    seeds = range(sized(SEEDS[run], 1))
    return {name: geometric_mean(ratio(run, times, seed) for seed in seeds) for name, times in MULTIPLES.items()}


def summary(table: dict[str, dict[str, float]]) -> list[dict[str, str]]:
    rows = []
    for group, settings in GROUPS.items():
        found = [row for run, row in table.items() if run in settings]
        use = "unseen" if settings is HELD_OUT else "used for tuning"
        for name, statistic in {"mean": geometric_mean, "worst": max}.items() if found else ():
            cells = {column: f"{statistic(row[column] for row in found):.3f}" for column in MULTIPLES}
            rows.append({"Runs": f"{group} ({len(found)})", "Use": use, "Over the runs": name} | cells)
    return rows


def peer_row(method: str) -> dict[str, str]:
    runs = [run for run in RUNS.value if run in SUPERVISED]
    found = [mean_score(run, method, 1.0, 3) / mean_score(run, "base", SETTINGS[run].rate, 3) for run in runs]
    return {"Method": method, "Mean": f"{geometric_mean(found):.3f}", "Worst": f"{max(found):.2f}"}


def main(_: list[str]) -> None:
    if TUNE.value:
        for run in RUNS.value:
            print(run, best_rate(functools.partial(mean_score, run, "base", seeds=4), SETTINGS[run].rate))
    elif PEERS.value:
        print_table([peer_row("mechanize"), peer_row("Prodigy")])
    else:
        table = {run: ratios(run) for run in RUNS.value}
        print_table(summary(table))
        heads = {run: {"Run": run, "Tuned rate": f"{SETTINGS[run].rate:g}", "Seeds": SEEDS[run]} for run in table}
        print_table([heads[run] | {name: f"{cell:.3f}" for name, cell in row.items()} for run, row in table.items()])


if __name__ == "__main__":
    app.run(main)
