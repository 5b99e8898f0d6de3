"""Stretches of training for `sharpness.py` to read."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pretrained
from timing import sized

from cgd_jax import problems
from cgd_jax.run import LossFn, PyTree

SETTLING = 2  # readings before the clock starts: every method is measured warm


class Workload(NamedTuple):
    loss: LossFn
    points: list[PyTree]
    lag: int  # the best warm start is from this many steps before: 2 where the parameters alternate


def network(activation: str, width: int, rate: float, skipped: int, readings: int) -> Workload:
    """Full-batch gradient descent at the edge of stability, on 256 digits, with two hidden layers."""
    x, labels = problems.digits(256)[0]
    function, criterion = jnp.tanh, problems.squared_error
    if activation == "relu":
        # On separable data cross-entropy flattens and leaves the edge, so each image also gets a random label.
        noise = jnp.asarray(np.random.default_rng(0).integers(10, size=128))
        x, labels = jnp.tile(x[:128], (2, 1)), jnp.concatenate([labels[:128], noise])
        function, criterion = jax.nn.relu, problems.cross_entropy

    def loss(params: PyTree) -> jax.Array:
        return criterion(problems.mlp(params, x, function), labels)

    start = problems.init_mlp(jax.random.key(0), [64, width, width, 10])
    return Workload(loss, _points(lambda params, _: loss(params), start, optax.sgd(rate), skipped, readings), lag=2)


def factorization() -> Workload:
    """A matrix of rank 3, factorised from small weights. Its top eigenvalue rises from the bottom of the spectrum."""
    rng = np.random.default_rng(0)
    left, right = (np.linalg.qr(rng.normal(size=(100, 3)))[0] for _ in range(2))
    target = jnp.asarray(left * [6, 3, 1] @ right.T, jnp.float32)
    start = [jnp.asarray(rng.normal(size=shape) * 3e-3, jnp.float32) for shape in [(100, 50), (50, 100)]]

    def loss(factors: PyTree) -> jax.Array:
        return jnp.sum((factors[0] @ factors[1] - target) ** 2) / 2

    return Workload(loss, _points(lambda factors, _: loss(factors), start, optax.sgd(0.02), 0, sized(100, 2)), lag=1)


def fine_tuning() -> Workload:
    """MiniLM under AdamW on batches of 8 rows, read on one other batch at every sixth step."""
    model = pretrained.minilm()
    data = jax.tree.map(lambda column: jnp.asarray(column[: 8 * 64].reshape(64, 8, *column.shape[1:])), model.data)

    def loss_at(params: PyTree, step: int) -> jax.Array:
        return model.loss(params, jax.tree.map(lambda batches: batches[step], data))

    points = _points(loss_at, model.params, optax.adamw(1e-4), 0, 3, every=6)
    return Workload(functools.partial(loss_at, step=63), points, lag=1)


def _points(
    loss_at: LossFn, point: PyTree, tx: optax.GradientTransformation, skipped: int, readings: int, every: int = 1
) -> list:
    @jax.jit
    def step(params: PyTree, state: optax.OptState, index: int) -> tuple[PyTree, optax.OptState]:
        updates, state = tx.update(jax.grad(loss_at)(params, index), state, params)
        return optax.apply_updates(params, updates), state

    state, points = tx.init(point), []
    for index in range(skipped + every * (SETTLING + readings - 1) + 1):
        point, state = step(point, state, index)
        points += [point] * (index >= skipped and (index - skipped) % every == 0)
    return points


RUNS: dict[str, Callable[[], Workload]] = {
    "Small tanh": functools.partial(network, "tanh", 70, 0.4, 200, 300),
    "Small ReLU": functools.partial(network, "relu", 70, 0.5, 200, 300),
    "Factors": factorization,
    "Large tanh": functools.partial(network, "tanh", 965, 0.04, 238, 12),
    "Large ReLU": functools.partial(network, "relu", 965, 0.2, 156, 12),
    "MiniLM": fine_tuning,
}
