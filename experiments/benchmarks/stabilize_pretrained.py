"""Held-out loss of three pretrained transformers, fine-tuned with AdamW at multiples of its best rate.

About 10 minutes on one core. The models are downloaded. Each loss is kept in --record, and a rerun adds the missing.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
import optax
from absl import app, flags, logging
from pretrained import Params, Pretrained, Rows, distilgpt2, minilm, reranker
from records import best_rate, recorded
from timing import print_table, sized
from training_tasks import adamw, descend

from cgd_jax import stabilize


class Study(NamedTuple):
    load: Callable[[], Pretrained]
    use: str
    lengths: tuple[int, int]  # of the two runs
    rows: int  # in a batch


MODELS = {
    "MiniLM": Study(minilm, "used for tuning", (100, 30), 8),
    "reranker": Study(reranker, "unseen", (40, 15), 8),
    "DistilGPT2": Study(distilgpt2, "unseen", (24, 10), 4),
}
MULTIPLES = (1, 3, 5, 10, 30, 100)
HELD_OUT_ROWS, FIRST_RATE = sized(128, 8), 4e-4

CHOSEN = flags.DEFINE_multi_enum("model", sized(list(MODELS), ["MiniLM"]), list(MODELS), "The models.")
RECORD = flags.DEFINE_string("record", "results/stabilize_pretrained.jsonl", "The losses. Delete it to start again.")


def without_unused_words(model: Pretrained) -> Pretrained:
    """The model with only the tokens that the text holds, which halves the cost of a step."""
    used, tokens = np.unique(model.data.tokens, return_inverse=True)
    table = next(name for name in model.params if "word_embeddings" in name or ".wte" in name)
    data = model.data._replace(tokens=tokens.reshape(model.data.tokens.shape))
    return model._replace(params=model.params | {table: model.params[table][used]}, data=data)


def cosine(peak: float, steps: int) -> optax.Schedule:
    """A warm-up over a tenth of the run, and a cosine down to a tenth of the peak. `steps` may be traced."""

    def schedule(step: jax.Array) -> jax.Array:
        progress = 10 * step / steps
        return peak * jax.numpy.where(progress < 1, progress, 0.55 + 0.45 * jax.numpy.cos(np.pi * (progress - 1) / 9))

    return schedule


def fine_tuning(name: str, model: Pretrained, method: str) -> Callable[[int, float], float]:
    """A function from the steps and the peak rate to the held-out loss."""

    def optimizer(steps: int, rate: float) -> optax.GradientTransformation:
        base = adamw(cosine(rate, steps))
        return stabilize(base) if method == "stabilize" else base

    @jax.jit(donate_argnums=(2, 3))
    def step(
        steps: int, rate: float, params: Params, state: optax.OptState, rows: Rows
    ) -> tuple[Params, optax.OptState]:
        return descend(optimizer(steps, rate), functools.partial(model.loss, rows=rows), params, state)

    def held_out_loss(steps: int, rate: float) -> float:
        rng = np.random.default_rng(0)
        params, state = jax.tree.map(jax.numpy.copy, model.params), optimizer(steps, rate).init(model.params)
        for picked in rng.integers(HELD_OUT_ROWS, len(model.data.tokens), (sized(steps, 2), MODELS[name].rows)):
            params, state = step(steps, rate, params, state, Rows(*(column[picked] for column in model.data)))
        return float(jax.jit(model.loss)(params, model.batch(HELD_OUT_ROWS)))

    def from_record(steps: int, rate: float) -> float:
        job = {"model": name, "method": method, "steps": steps, "rate": f"{rate:.6g}"}
        return recorded(RECORD.value, job, functools.partial(held_out_loss, steps, rate))

    return from_record


def measure(name: str) -> list[dict[str, str]]:
    model, rows = without_unused_words(MODELS[name].load()), []
    base, stabilized = (fine_tuning(name, model, method) for method in ("base", "stabilize"))
    for steps in MODELS[name].lengths:
        rate = best_rate(functools.partial(base, steps), FIRST_RATE)
        tuned = base(steps, rate)
        row = {"Model": name, "Use": MODELS[name].use, "Steps": steps, "Tuned rate": f"{rate:g}", "Its loss": tuned}
        row |= {f"× {times}": f"{stabilized(steps, times * rate) / tuned:.3f}" for times in MULTIPLES}
        rows.append(row)
        logging.info("%s", row)
    return rows


def main(_: list[str]) -> None:
    print_table([row for name in CHOSEN.value for row in measure(name)])


if __name__ == "__main__":
    app.run(main)
