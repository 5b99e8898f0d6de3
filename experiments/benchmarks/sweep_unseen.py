"""Eight sweeps that chose no size or rule of the engine. One that leads to a change belongs in sweep_workloads.py."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sweep_workloads import Workload, normal

import cgd_jax
from cgd_jax import Run, problems


def _weights(seed: Any, *shapes: tuple[int, ...]) -> list[jax.Array]:
    keys = jax.random.split(jax.random.key(seed), len(shapes))
    pairs = zip(keys, shapes, strict=True)
    return [jax.random.normal(key, shape) / np.prod(shape[:-1]) ** 0.5 for key, shape in pairs]


def styblinski_tang() -> Workload:
    def make_run(eta: jax.Array, decay: jax.Array) -> Run:
        def loss(w: jax.Array) -> jax.Array:
            return jnp.sum(w**4 - 16 * w**2 + 5 * w) / 2 + w[0] * w[2]

        return Run(loss, jnp.array([0.5, -1.0, 2.0]), optax.rmsprop(eta, decay))

    return Workload(make_run, {"eta": np.geomspace(1e-3, 3, 250), "decay": np.linspace(0.5, 0.999, 200)}, 2000)


def deep_linear() -> Workload:
    x, target = normal(20, 5), normal(5, 5)

    def make_run(eta: jax.Array, scale: jax.Array) -> Run:
        def loss(w: list[jax.Array]) -> jax.Array:
            return jnp.mean((x @ w[0] @ w[1] @ w[2] - x @ target) ** 2)

        return Run(loss, [scale * w for w in _weights(0, (5, 6), (6, 6), (6, 5))], optax.sgd(eta, 0.5))

    return Workload(make_run, {"eta": np.geomspace(1e-3, 1, 60), "scale": np.geomspace(0.05, 2, 25)}, 1000)


def poisson() -> Workload:
    x = normal(2000, 30) / 30**0.5
    batch_fn = problems.minibatches((x, np.round(np.exp(x @ normal(30)))), 64)

    def make_run(eta: jax.Array, beta: jax.Array, seed: jax.Array) -> Run:
        def loss(w: jax.Array, batch: Any) -> jax.Array:
            log_rate = batch[0] @ w
            return jnp.mean(jnp.exp(log_rate) - batch[1] * log_rate)

        return Run(loss, jnp.zeros(30), optax.sgd(eta, beta), batch_fn=batch_fn, key=jax.random.key(seed))

    grid = {"eta": np.geomspace(0.01, 30, 30), "beta": np.linspace(0, 0.95, 6), "seed": np.arange(5)}
    return Workload(make_run, grid, 1000)


def sparse_recovery() -> Workload:
    x = normal(40, 100)
    y = x[:, :3].sum(1)

    def make_run(eta: jax.Array, alpha: jax.Array) -> Run:
        def loss(w: tuple[jax.Array, jax.Array]) -> jax.Array:
            return jnp.mean((x @ (w[0] ** 2 - w[1] ** 2) - y) ** 2) / 4

        controlled = cgd_jax.cgd(eta, 0.01, 0.01, setpoint=cgd_jax.Trailing(0.5))
        return Run(loss, (jnp.full(100, alpha), jnp.full(100, alpha)), controlled)

    return Workload(make_run, {"eta": np.linspace(0.02, 1, 50), "alpha": np.geomspace(1e-4, 0.3, 20)}, 2000)


def autoencoder() -> Workload:
    x = problems.digits(256)[0].x

    def make_run(eta: jax.Array, seed: jax.Array) -> Run:
        def loss(layers: Any) -> jax.Array:
            return jnp.mean((problems.mlp(layers, x, jax.nn.relu) - x) ** 2)

        return Run(loss, problems.init_mlp(jax.random.key(seed), [64, 96, 64]), optax.sgd(eta, 0.9))

    return Workload(make_run, {"eta": np.geomspace(0.01, 3, 16), "seed": np.arange(3)}, 300)


def convolution() -> Workload:
    batch_fn = problems.minibatches(problems.digits(512)[0], 32)

    def make_run(eta: jax.Array, seed: jax.Array) -> Run:
        def loss(w: list[jax.Array], batch: problems.Split) -> jax.Array:
            images, axes = batch.x.reshape(-1, 8, 8, 1), ("NHWC", "HWIO", "NHWC")
            features = jax.lax.conv_general_dilated(images, w[0], (1, 1), "VALID", dimension_numbers=axes)
            return problems.cross_entropy(jax.nn.relu(features).reshape(32, -1) @ w[1], batch.labels)

        return Run(loss, _weights(seed, (3, 3, 1, 8), (288, 10)), optax.adam(eta), batch_fn=batch_fn)

    return Workload(make_run, {"eta": np.geomspace(1e-4, 0.3, 12), "seed": np.arange(4)}, 200)


def recurrent() -> Workload:
    inputs = normal(12, 16, 3)
    targets = inputs[:, :, 0].mean(0)

    def make_run(eta: jax.Array, clip: jax.Array) -> Run:
        def loss(w: list[jax.Array]) -> jax.Array:
            last, _ = jax.lax.scan(lambda h, x: (jnp.tanh(x @ w[0] + h @ w[1]), None), jnp.zeros((16, 12)), inputs)
            return jnp.mean(((last @ w[2])[:, 0] - targets) ** 2)

        clipped = optax.chain(optax.clip_by_global_norm(clip), optax.sgd(eta))
        return Run(loss, _weights(0, (3, 12), (12, 12), (12, 1)), clipped)

    return Workload(make_run, {"eta": np.geomspace(0.01, 3, 24), "clip": np.geomspace(0.1, 10, 8)}, 300)


def attention() -> Workload:
    def make_run(eta: jax.Array, seed: jax.Array) -> Run:
        def loss(w: list[jax.Array], tokens: jax.Array) -> jax.Array:
            queries, keys, values = (tokens @ matrix for matrix in w[:3])
            mixed = jax.nn.softmax(queries @ keys.swapaxes(1, 2) / 4) @ values
            return jnp.mean((mixed @ w[3] - tokens.max(1, keepdims=True)) ** 2)

        def draw(key: jax.Array, step: jax.Array) -> jax.Array:
            return jax.random.normal(key, (16, 8, 16))

        return Run(loss, _weights(seed, *[(16, 16)] * 4), optax.adamw(eta), batch_fn=draw, key=jax.random.key(seed))

    return Workload(make_run, {"eta": np.geomspace(1e-4, 1, 20), "seed": np.arange(4)}, 300)


UNSEEN: dict[str, Callable[[], Workload]] = {
    "styblinski-tang": styblinski_tang,
    "deep-linear": deep_linear,
    "poisson": poisson,
    "sparse-recovery": sparse_recovery,
    "autoencoder": autoencoder,
    "convolution": convolution,
    "recurrent": recurrent,
    "attention": attention,
}
