"""The sweeps on which the engine's sizes and rules were chosen."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import cgd_jax
from cgd_jax import Run, problems


class Workload(NamedTuple):
    make_run: Callable[..., Run]
    grid: dict[str, np.ndarray]
    steps: int
    x64: bool = False


def normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def diagonal(side: int, steps: int = 5000, optimizer: Callable[..., Any] = optax.sgd, top: float = 2) -> Workload:
    def make_run(eta: jax.Array, alpha: jax.Array) -> Run:
        def loss(w: jax.Array) -> jax.Array:
            return (jnp.dot(jnp.array([1.0, 0.5]), w[:2] ** 2 - w[2:] ** 2) - 1) ** 2 / 4

        return Run(loss, alpha * jnp.ones(4), optimizer(eta))

    grid = {"eta": np.linspace(top / 40, top, side), "alpha": np.geomspace(1e-4, 0.5, side)}
    return Workload(make_run, grid, steps, x64=True)


def toy(name: str) -> Workload:
    def make_run(eta: jax.Array, k: jax.Array) -> Run:
        return problems.TOY_PROBLEMS[name].run(cgd_jax.cgd(eta, k, k))

    return Workload(make_run, {"eta": np.linspace(0.03, 1.2, 256), "k": np.linspace(0, 0.3, 256)}, 5000, x64=True)


def diagonal_quadratic(size: int, cells: int, steps: int) -> Workload:
    curvatures = np.geomspace(1e-4, 1, size, dtype=np.float32)

    def make_run(eta: jax.Array) -> Run:
        return Run(lambda w: jnp.sum(curvatures * w**2) / 2, jnp.ones(size), optax.sgd(eta))

    return Workload(make_run, {"eta": np.linspace(0.02, 1, cells)}, steps)


def network(
    widths: list[int], optimizer: Callable[..., Any], rates: np.ndarray, steps: int, batch: int = 0
) -> Workload:
    data = problems.digits(512)[0]

    def make_run(eta: jax.Array, seed: jax.Array) -> Run:
        def loss(layers: Any, rows: problems.Split = data) -> jax.Array:
            return problems.cross_entropy(problems.mlp(layers, rows.x), rows.labels)

        layers = problems.init_mlp(jax.random.key(seed), [64, *widths, 10])
        return Run(loss, layers, optimizer(eta), batch_fn=problems.minibatches(data, batch) if batch else None)

    return Workload(make_run, {"eta": rates, "seed": np.arange(4)}, steps)


def ridge() -> Workload:
    x, y = normal(100, 20), normal(100)

    def make_run(eta: jax.Array, decay: jax.Array) -> Run:
        return Run(lambda w: jnp.mean((x @ w - y) ** 2) + decay * w @ w, jnp.zeros(20), optax.sgd(eta))

    return Workload(make_run, {"eta": np.geomspace(1e-3, 1, 64), "decay": np.geomspace(1e-4, 1, 32)}, 1000)


def low_rank() -> Workload:
    target, left, right = normal(8, 8), normal(8, 3), normal(3, 8)

    def make_run(eta: jax.Array, scale: jax.Array) -> Run:
        return Run(lambda w: jnp.sum((w[0] @ w[1] - target) ** 2), (scale * left, scale * right), optax.sgd(eta))

    return Workload(make_run, {"eta": np.geomspace(1e-4, 0.2, 64), "scale": np.geomspace(0.01, 1, 32)}, 1000)


def tiny_network(width: int, rows: int) -> Workload:
    x, y = normal(rows, 2), normal(rows, 1)

    def make_run(eta: jax.Array, seed: jax.Array) -> Run:
        layers = problems.init_mlp(jax.random.key(seed), [2, width, width, 1])
        return Run(lambda layers: jnp.mean((problems.mlp(layers, x) - y) ** 2), layers, optax.sgd(eta))

    return Workload(make_run, {"eta": np.geomspace(0.01, 1, 128), "seed": np.arange(8)}, 500)


def matrix_chain() -> Workload:
    target, start = normal(8, 8), np.eye(8, dtype=np.float32) + 0.1 * normal(4, 8, 8)

    def make_run(eta: jax.Array, scale: jax.Array) -> Run:
        def loss(matrices: list[jax.Array]) -> jax.Array:
            return jnp.mean((functools.reduce(jnp.matmul, matrices) - target) ** 2)

        return Run(loss, list(scale * start), optax.sgd(eta))

    return Workload(make_run, {"eta": np.geomspace(1e-3, 0.3, 64), "scale": np.linspace(0.5, 1, 16)}, 1000)


def noisy_quadratic() -> Workload:
    curvatures = np.geomspace(0.01, 1, 8, dtype=np.float32)

    def make_run(eta: jax.Array, seed: jax.Array) -> Run:
        def loss(w: jax.Array, noise: jax.Array) -> jax.Array:
            return jnp.sum(curvatures * (w - noise) ** 2) / 2

        def draw(key: jax.Array, step: jax.Array) -> jax.Array:
            return jax.random.normal(key, 8)

        return Run(loss, jnp.ones(8), optax.sgd(eta, 0.9), batch_fn=draw, key=jax.random.key(seed))

    return Workload(make_run, {"eta": np.geomspace(1e-3, 3, 20), "seed": np.arange(200)}, 1000)


def softmax_regression() -> Workload:
    x = normal(150, 4)
    labels = (x @ normal(4, 3)).argmax(1)

    def make_run(eta: jax.Array, decay: jax.Array) -> Run:
        def loss(w: tuple[jax.Array, jax.Array]) -> jax.Array:
            return problems.cross_entropy(x @ w[0] + w[1], labels)

        return Run(loss, (jnp.zeros((4, 3)), jnp.zeros(3)), optax.adamw(eta, weight_decay=decay))

    return Workload(make_run, {"eta": np.geomspace(1e-3, 3, 32), "decay": np.geomspace(1e-3, 1, 16)}, 500)


def beale() -> Workload:
    def loss(w: jax.Array) -> jax.Array:
        return sum((c - w[0] + w[0] * w[1] ** n) ** 2 for n, c in [(1, 1.5), (2, 2.25), (3, 2.625)])

    def make_run(eta: jax.Array, beta: jax.Array) -> Run:
        return Run(loss, jnp.array([1.0, 1.0]), optax.sgd(eta, beta))

    return Workload(make_run, {"eta": np.geomspace(1e-4, 0.2, 400), "beta": np.linspace(0, 0.98, 250)}, 3000)


def himmelblau() -> Workload:
    def make_run(eta: jax.Array) -> Run:
        return Run(lambda w: (w[0] ** 2 + w[1] - 11) ** 2 + (w[0] + w[1] ** 2 - 7) ** 2, jnp.zeros(2), optax.adam(eta))

    return Workload(make_run, {"eta": np.geomspace(1e-3, 10, 40)}, 2000)


def chained_rosenbrock() -> Workload:
    def make_run(eta: jax.Array, b2: jax.Array) -> Run:
        def loss(w: jax.Array) -> jax.Array:
            return jnp.sum(100 * (w[1:] - w[:-1] ** 2) ** 2 + (1 - w[:-1]) ** 2)

        return Run(loss, jnp.zeros(10), optax.adam(eta, b2=b2))

    return Workload(make_run, {"eta": np.geomspace(1e-3, 1, 100), "b2": np.linspace(0.9, 0.999, 100)}, 2000)


def camel() -> Workload:
    def loss(w: jax.Array) -> jax.Array:
        return 2 * w[0] ** 2 - 1.05 * w[0] ** 4 + w[0] ** 6 / 6 + w[0] * w[1] + w[1] ** 2

    return Workload(lambda eta: Run(loss, jnp.ones(2), optax.adam(eta)), {"eta": np.geomspace(1e-3, 3, 40)}, 1000)


def deep_chain() -> Workload:
    def make_run(eta: jax.Array, scale: jax.Array) -> Run:
        return Run(lambda w: (jnp.prod(w) - 1) ** 2 / 2, scale * jnp.linspace(0.8, 1.2, 6), optax.sgd(eta))

    return Workload(make_run, {"eta": np.linspace(0.005, 0.6, 400), "scale": np.linspace(0.5, 1.3, 250)}, 3000)


def matrix_completion() -> Workload:
    target, seen = normal(10, 2) @ normal(2, 10), normal(10, 10) > 0

    def make_run(eta: jax.Array, seed: jax.Array) -> Run:
        start = tuple(0.1 * jax.random.normal(jax.random.key(seed), (2, 10, 4)))
        return Run(lambda w: jnp.sum(seen * (w[0] @ w[1].T - target) ** 2), start, optax.adam(eta))

    return Workload(make_run, {"eta": np.geomspace(1e-3, 3, 100), "seed": np.arange(20)}, 1000)


def logistic() -> Workload:
    x = normal(1000, 50)
    batch_fn = problems.minibatches((x, np.sign(x[:, 0] + normal(1000))), 32)

    def make_run(eta: jax.Array, seed: jax.Array) -> Run:
        def loss(w: jax.Array, batch: Any) -> jax.Array:
            return jnp.mean(jax.nn.softplus(-batch[1] * (batch[0] @ w)))

        return Run(loss, jnp.zeros(50), optax.sgd(eta), batch_fn=batch_fn, key=jax.random.key(seed))

    return Workload(make_run, {"eta": np.geomspace(1e-3, 30, 128), "seed": np.arange(8)}, 1000)


def phase_retrieval() -> Workload:
    x = normal(400, 100)
    y = (x @ normal(100)) ** 2 / 100

    def make_run(eta: jax.Array, seed: jax.Array) -> Run:
        start = jax.random.normal(jax.random.key(seed), 100) / 10
        return Run(lambda w: jnp.mean(((x @ w) ** 2 - y) ** 2) / 4, start, optax.sgd(eta))

    return Workload(make_run, {"eta": np.geomspace(0.01, 2, 50), "seed": np.arange(20)}, 1000)


def teacher() -> Workload:
    x = normal(64, 8)

    def make_run(eta: jax.Array, scale: jax.Array) -> Run:
        def loss(w: Any) -> jax.Array:
            return jnp.mean((jnp.tanh(x @ w[0]) @ w[1] - np.sin(x[:, 0])) ** 2)

        return Run(loss, (scale * normal(8, 32), scale * normal(32)), optax.sgd(eta, 0.9))

    return Workload(make_run, {"eta": np.geomspace(1e-3, 3, 32), "scale": np.geomspace(0.03, 1, 16)}, 1000)


TUNED: dict[str, Callable[[], Workload]] = {
    "diagonal": functools.partial(diagonal, 256),
    "diagonal-small": functools.partial(diagonal, 10),
    "diagonal-adam": functools.partial(diagonal, 128, optimizer=optax.adam, top=0.02),
    "ellipse": functools.partial(toy, "ellipse"),
    "quartic": functools.partial(toy, "quartic"),
    "himmelblau": himmelblau,
    "beale": beale,
    "rosenbrock": chained_rosenbrock,
    "ridge": ridge,
    "low-rank": low_rank,
    "matrix-chain": matrix_chain,
    "noisy-quadratic": noisy_quadratic,
    "softmax": softmax_regression,
    "network-8": functools.partial(tiny_network, 8, 16),
    "network-16": functools.partial(tiny_network, 16, 32),
    "quadratic-100": functools.partial(diagonal_quadratic, 100, 2048, 5000),
    "quadratic-1e5": functools.partial(diagonal_quadratic, 100_000, 40, 300),
    "network": functools.partial(network, [32, 32], optax.sgd, np.geomspace(0.01, 0.5, 16), 100),
    "network-batches": functools.partial(network, [32, 32], optax.adam, np.geomspace(1e-4, 0.1, 16), 300, 32),
    "camel": camel,
    "deep-chain": deep_chain,
    "matrix-completion": matrix_completion,
    "logistic": logistic,
    "phase-retrieval": phase_retrieval,
    "teacher": teacher,
    "digits-adamw": functools.partial(network, [128], optax.adamw, np.geomspace(1e-4, 1, 25), 500, 16),
    "digits-wide": functools.partial(network, [280, 280], optax.adam, np.geomspace(1e-4, 0.1, 10), 200, 64),
}
