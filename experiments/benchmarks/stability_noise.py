"""The matrix-free `stochastic_critical_rate`, over the exact one, on problems small enough for both."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl import app
from timing import print_table, sized

import cgd_jax
from cgd_jax.problems import init_mlp, mlp

ROWS = 20_000
OPTIMIZERS = {"SGD": optax.sgd, "Momentum": functools.partial(optax.sgd, momentum=0.9)}


def least_squares(rows: int, unknowns: int) -> tuple[Any, ...]:
    data = np.random.default_rng(1).normal(size=(rows, unknowns)) / np.arange(1, unknowns + 1) ** 0.5
    return lambda w, x: jnp.mean((x @ w) ** 2) / 2, jnp.zeros(unknowns), data.astype(np.float32)


def heavy_tailed(draw_lengths: Callable[[np.random.Generator], np.ndarray]) -> tuple[Any, ...]:
    loss, start, data = least_squares(ROWS, 10)
    return loss, start, data * draw_lengths(np.random.default_rng(2)).astype(np.float32)[:, None]


def trained_network() -> tuple[Any, ...]:
    x = np.random.default_rng(1).normal(size=(20, 4)).astype(np.float32)
    data = x, np.sin(x[:, 0])

    def loss(params: Any, batch: Any) -> jax.Array:
        return jnp.mean((mlp(params, batch[0])[:, 0] - batch[1]) ** 2) / 2

    run = cgd_jax.Run(lambda params: loss(params, data), init_mlp(jax.random.key(1), [4, 12, 1]), optax.sgd(0.05, 0.9))
    return loss, cgd_jax.trajectory(run, 3000, every=3000, progress=False)[1].params, data


PROBLEMS = {
    "Least squares, 200 × 10": functools.partial(least_squares, 200, 10),
    "Least squares, 30 × 100": functools.partial(least_squares, 30, 100),
    "20,000 rows, one 40 times as long": lambda: heavy_tailed(lambda _: np.r_[40, np.ones(ROWS - 1)]),
    "20,000 rows of log-normal lengths": lambda: heavy_tailed(lambda rng: rng.lognormal(size=ROWS)),
    "20,000 rows of Pareto lengths": lambda: heavy_tailed(lambda rng: rng.pareto(3, ROWS)),
    "20,000 rows of Weibull lengths": lambda: heavy_tailed(lambda rng: rng.weibull(0.5, ROWS)),
    "A trained tanh network, 73 parameters": trained_network,
}


def measure(problem: tuple[Any, ...]) -> dict[str, str]:
    row = {}
    for name, make in sized(OPTIMIZERS, {"SGD": optax.sgd}).items():
        for size in sized((1, 8), (1,)):
            rate = functools.partial(cgd_jax.stochastic_critical_rate, make, *problem, size)
            row[f"{name}, batch {size}"] = f"{rate(method='matrix_free') / rate(method='exact'):.3f}"
    return row


def main(_: list[str]) -> None:
    names = sized(list(PROBLEMS), list(PROBLEMS)[:1])
    print_table([{"Problem": name} | measure(PROBLEMS[name]()) for name in names])


if __name__ == "__main__":
    app.run(main)
