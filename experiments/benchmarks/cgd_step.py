"""One jitted `cgd` step beside SGD with weight decay, which reads and writes the same memory."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import optax
from absl import app, flags
from timing import print_table, side_by_side, sized

from cgd_jax import cgd

SIZE = flags.DEFINE_integer("size", sized(10_000_000, 100), "The number of parameters.")
REPEATS = flags.DEFINE_integer("repeats", sized(101, 1), "The steps timed for each optimiser.")

OPTIMIZERS = {
    "sgd": optax.chain(optax.add_decayed_weights(0.01), optax.sgd(1e-3)),
    "cgd": cgd(1e-3, k1=0.01, k2=0.01),
}


def stepper(optimizer: optax.GradientTransformation, leaves: int) -> Callable[[], Any]:
    """A job that takes one step in place, as a training loop with donated buffers does."""
    params, grads = (list(jax.random.normal(jax.random.key(i), (leaves, SIZE.value // leaves))) for i in range(2))
    carry = params, optimizer.init(params)

    @functools.partial(jax.jit, donate_argnums=(1, 2))
    def step(grads: Any, params: Any, state: Any) -> Any:
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    def job() -> Any:
        nonlocal carry
        carry = step(grads, *carry)
        return carry

    return job


def main(_: list[str]) -> None:
    rows = []
    for leaves in (1, sized(100, 2)):
        times = side_by_side({name: stepper(tx, leaves) for name, tx in OPTIMIZERS.items()}, REPEATS.value)
        rows.append(
            {
                "Arrays": leaves,
                "SGD with decay, ms": 1e3 * times["sgd"],
                "cgd, ms": 1e3 * times["cgd"],
                "Ratio": times["cgd"] / times["sgd"],
            }
        )
    print_table(rows)


if __name__ == "__main__":
    app.run(main)
