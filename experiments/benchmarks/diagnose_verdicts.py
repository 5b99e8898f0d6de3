"""`diagnose`, a fifth of the way into runs at multiples of their tuned rate, beside how each run then ends."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
from absl import app, flags
from timing import TINY, print_table, sized
from training_tasks import DEVELOPMENT, Setting
from unseen_tasks import SECOND_ROUND, UNSEEN

import cgd_jax

RUNS = flags.DEFINE_enum("runs", "development", ["development", "unseen"], "The set of runs.")
SEED = flags.DEFINE_integer("seed", 0, "The seed of the initial weights and the batches.")
MULTIPLES = sized((1, 2, 4, 10, 100), (1, 2))
FAILING = 1.2  # times the tuned run's held-out loss
MARKS = {"stable": "", "marginal": " m", "inconclusive": " ?"}


def trainer(setting: Setting) -> Callable[[float, Any, int], cgd_jax.Run]:
    """A function that takes a run, or starts one, to a later step. One compiled loop serves every rate."""

    @jax.jit
    def advance(rate: float, carry: Any, first: int, last: int) -> Any:
        params, opt_state = carry
        run = setting.run(setting.optimizer(rate), SEED.value).replace(params=params, opt_state=opt_state, step=first)
        end = jax.lax.fori_loop(first, last, lambda _, run: cgd_jax.take_step(run).run, run)
        return end.params, end.opt_state

    def train(rate: float, run: cgd_jax.Run | None, last: int) -> cgd_jax.Run:
        # As an array, the rate is data, and `diagnose` compiles once for all of them.
        run = run or setting.run(setting.optimizer(jax.numpy.float32(rate)), SEED.value)
        params, state = advance(rate, (run.params, run.opt_state), run.step, last)
        return run.replace(params=params, opt_state=state, step=last)

    return train


def judged(setting: Setting) -> list[tuple[cgd_jax.Diagnosis, float]]:
    """For each multiple, the early diagnosis, and the final held-out loss over that at the tuned rate."""
    train, task, found = trainer(setting), setting.task, []
    for multiple in MULTIPLES:
        early = train(multiple * setting.rate, None, setting.steps // 5)
        end = train(multiple * setting.rate, early, setting.steps)
        loss = float(jax.jit(task.loss)(end.params, task.held_out))
        found.append((cgd_jax.diagnose(early), math.inf if math.isnan(loss) else loss))
    return [(diagnosis, loss / found[0][1]) for diagnosis, loss in found]


def cell(diagnosis: cgd_jax.Diagnosis, ratio: float) -> str:
    end = f"{ratio:.2f}" if ratio < 1e3 else "diverges"
    return f"**{end}**" if diagnosis.alarm else f"{end}{MARKS[diagnosis.verdict]}"


def settings() -> dict[str, Setting]:
    chosen = DEVELOPMENT if RUNS.value == "development" else SECOND_ROUND | UNSEEN
    if not TINY:
        return chosen
    with_sgd = next(name for name in chosen if "SGD" in name)  # the quickest to compile
    return {with_sgd: dataclasses.replace(chosen[with_sgd], steps=20)}


def main(_: list[str]) -> None:
    results = {}
    for name, setting in settings().items():
        results[name] = judged(setting)
        for multiple, (found, ratio) in zip(MULTIPLES, results[name], strict=True):
            travel = found.relative_travel / found.typical_travel
            print(
                f"{name:37}{multiple:4} ends {ratio:5.2f}  {found.verdict:10} edge {found.edge_ratio:<8.2g} "
                f"step {found.step_ratio:5.2f}  travel {travel:5.2f}  noise {found.noise_loss / found.mean_loss:5.2f}",
                flush=True,
            )
    headings = [f"× {multiple}" for multiple in MULTIPLES]
    print_table(
        [
            {"Run": name} | dict(zip(headings, (cell(*each) for each in row), strict=True))
            for name, row in results.items()
        ]
    )
    higher = [each for row in results.values() for each in row[1:]]
    groups = {
        "At the tuned rate": [row[0] for row in results.values()],
        "Higher, and ending under 5% worse": [each for each in higher if each[1] < 1.05],
        "Ending 5% to 20% worse": [each for each in higher if 1.05 <= each[1] < FAILING],
        "Ending at least 20% worse": [each for each in higher if each[1] >= FAILING],
    }
    print_table(
        [
            {"Runs": name, "Count": len(runs), "Alarms": sum(found.alarm for found, _ in runs)}
            | {"Called `stable`": sum(found.verdict == "stable" for found, _ in runs)}
            for name, runs in groups.items()
        ]
    )


if __name__ == "__main__":
    app.run(main)
