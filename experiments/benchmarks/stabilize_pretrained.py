"""Held-out loss of two pretrained transformers, fine-tuned with AdamW at multiples of its best rate.

About 20 minutes on one core. The models are downloaded.
"""

import functools
import time
from collections.abc import Callable
from statistics import median

import jax
import optax
from absl import app, flags, logging
from pretrained import Params, Pretrained, Rows, distilgpt2, minilm
from timing import print_table
from training_tasks import adamw, cosine

from cgd_jax import stabilize

MODELS = {"minilm": (minilm, 150), "distilgpt2": (distilgpt2, 60)}  # with their steps
CHOSEN = flags.DEFINE_multi_enum("model", list(MODELS), list(MODELS), "The models.")
BATCH, HELD_OUT_BATCHES = 8, 12
FIRST_RATE = 2e-4


def fine_tuning(model: Pretrained, steps: int, wrap: Callable, times: list[float]) -> Callable[[float], float]:
    """A function from the peak rate to the held-out loss. It adds each step's time to `times`."""
    training_batches = len(model.data.tokens) // BATCH - HELD_OUT_BATCHES

    def optimizer(rate: float) -> optax.GradientTransformation:
        return wrap(adamw(cosine(rate, steps)))

    @jax.jit(donate_argnums=(1, 2))
    def step(rate: float, params: Params, opt_state: optax.OptState, rows: Rows) -> tuple[Params, optax.OptState]:
        loss = functools.partial(model.loss, rows=rows)
        value, grads = jax.value_and_grad(loss)(params)
        updates, opt_state = optimizer(rate).update(grads, opt_state, params, value=value, value_fn=loss)
        return optax.apply_updates(params, updates), opt_state

    @functools.cache
    def held_out_loss(rate: float) -> float:
        carry = jax.tree.map(jax.numpy.copy, model.params), optimizer(rate).init(model.params)
        for index in range(steps):
            rows = model.batch(BATCH, HELD_OUT_BATCHES + index % training_batches)
            began = time.perf_counter()
            carry = jax.block_until_ready(step(rate, *carry, rows))
            times.append(time.perf_counter() - began)
        loss = float(jax.jit(model.loss)(carry[0], model.batch(BATCH * HELD_OUT_BATCHES)))
        logging.info("At a rate of %g the loss is %.4f.", rate, loss)
        return loss

    return held_out_loss


def measure(name: str) -> dict[str, str]:
    load, steps = MODELS[name]
    model, rate = load(), FIRST_RATE
    base = fine_tuning(model, steps, lambda tx: tx, base_times := [])
    stabilized = fine_tuning(model, steps, stabilize, stabilized_times := [])
    while (better := min((rate, 2 * rate, rate / 2), key=base)) != rate:
        rate = better
    row = {"Model": name, "Tuned rate": f"{rate:g}", "Its loss": f"{base(rate):.3f}"}
    row |= {f"× {multiple}": f"{stabilized(multiple * rate) / base(rate):.3f}" for multiple in (1, 10, 100)}
    row["Base, × 10"] = f"{base(10 * rate) / base(rate):.2f}"
    return row | {"A step, over the base's": f"{median(stabilized_times) / median(base_times):.1f}"}


def main(_: list[str]) -> None:
    print_table([measure(name) for name in CHOSEN.value])


if __name__ == "__main__":
    app.run(main)
