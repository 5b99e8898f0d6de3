"""Runs that are not long and steady supervised learning. They were used to tune `stabilize`.

In `IRREGULAR` the signal is rare, the data change, or the loss's value says nothing of progress. Those in `SHORT` are
best at rates that would ruin a long run.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits
from training_tasks import (
    Loop,
    Params,
    Setting,
    adamw,
    batch_norm,
    constant,
    cosine,
    cross_entropy,
    descend,
    gaussians,
    held_out_key,
    momentum,
    ngram,
    noise_like,
    regression,
    softmax,
    teacher,
)

Layers = list[tuple[jax.Array, jax.Array]]


def init_layers(key: jax.Array, widths: list[int]) -> Layers:
    draw = jax.nn.initializers.variance_scaling(1.0, "fan_in", "normal")
    shapes = itertools.pairwise(widths)
    return [(draw(jax.random.fold_in(key, i), shape), jnp.zeros(shape[1])) for i, shape in enumerate(shapes)]


def forward(layers: Layers, x: jax.Array, activation: Callable[[jax.Array], jax.Array] = jnp.tanh) -> jax.Array:
    for depth, (weight, bias) in enumerate(layers):
        x = (activation(x) if depth else x) @ weight + bias
    return x


def plain_loop(init: Callable, loss: Callable, judge: Callable[[Params], jax.Array]) -> Loop:
    """One step on `loss(params, key, step)` at a time. The score is `judge` of the final parameters."""

    def score(optimizer: optax.GradientTransformation, steps: int, seed: Any) -> tuple[jax.Array, Any]:
        init_key, batch_key = jax.random.split(jax.random.key(seed))

        def advance(step: jax.Array, carry: tuple[Params, Any]) -> tuple[Params, Any]:
            return descend(optimizer, lambda p: loss(p, jax.random.fold_in(batch_key, step), step), *carry)

        params = init(init_key)
        params, state = jax.lax.fori_loop(0, steps, advance, (params, optimizer.init(params)))
        return judge(params), state

    return Loop(score)


def lock(length: int = 10, tries: int = 8) -> Loop:
    """REINFORCE with an entropy bonus, rewarded only for a whole code of bits. The score is 2 − P(success)."""
    code = jax.nn.one_hot(np.random.default_rng(0).integers(2, size=length), 2)

    def init(key: jax.Array) -> Params:
        return {"places": jax.random.normal(key, (length, 32)), "head": 0.01 * noise_like(key, (32, 2))}

    def log_policy(p: Params) -> jax.Array:
        return jax.nn.log_softmax(jnp.tanh(p["places"]) @ p["head"])

    def loss(p: Params, key: jax.Array, step: jax.Array) -> jax.Array:
        log_odds = log_policy(p)
        guesses = jax.nn.one_hot(jax.random.categorical(key, log_odds, shape=(tries, length)), 2)
        success_rate = jnp.mean(jnp.all(guesses == code, axis=(1, 2)))
        entropy = -jnp.sum(jnp.exp(log_odds) * log_odds) / length
        return -success_rate * jnp.sum(code * log_odds) - 0.01 * entropy

    return plain_loop(init, loss, lambda p: 2 - jnp.exp(jnp.sum(code * log_policy(p))))


def rare_class(rows: int = 20_000, positives: int = 20) -> Loop:
    """Logistic regression from zero. One row in a thousand is positive, and weighs as much as all the others."""
    labels = jnp.float32(np.arange(rows) < positives)
    x = np.random.default_rng(0).normal(size=(rows, 4)) + 2 * labels[:, None]
    weights = jnp.where(labels, rows / positives, 1)

    def loss_on(p: Params, picked: Any) -> jax.Array:
        logits = x[picked] @ p["slopes"] + p["bias"]
        return jnp.mean(weights[picked] * optax.sigmoid_binary_cross_entropy(logits, labels[picked]))

    return plain_loop(
        lambda _: {"slopes": jnp.zeros(4), "bias": jnp.zeros(())},
        lambda p, key, _: loss_on(p, jax.random.randint(key, (16,), 0, rows)),
        lambda p: loss_on(p, slice(None)),
    )


def ising_chain(sites: int = 8, samples: int = 128) -> Loop:
    """Variational Monte Carlo, whose loss has only the energy's gradient. The score is 0.01 + the excess energy."""
    states, masks = np.arange(2**sites), 2 ** np.arange(sites)
    spins = np.where(states[:, None] & masks, -1.0, 1.0)
    hamiltonian = np.diag(-np.sum(spins * np.roll(spins, 1, axis=1), axis=1))
    hamiltonian[states[:, None], states[:, None] ^ masks] = -1
    ground_energy = np.linalg.eigvalsh(hamiltonian)[0]

    def log_amplitudes(p: Params) -> jax.Array:
        fields = spins @ p["couplings"] + p["bias"]
        return jnp.logaddexp(fields, -fields).sum(axis=1)

    def local_energies(logs: jax.Array) -> jax.Array:
        return np.diag(hamiltonian) - jnp.exp(logs[states[:, None] ^ masks] - logs[:, None]).sum(axis=1)

    def loss(p: Params, key: jax.Array, step: jax.Array) -> jax.Array:
        logs = log_amplitudes(p)
        drawn = jax.random.choice(key, len(states), (samples,), p=jax.nn.softmax(2 * logs))
        energies = jax.lax.stop_gradient(local_energies(logs)[drawn])
        return 2 * jnp.mean((energies - energies.mean()) * logs[drawn])

    def judge(p: Params) -> jax.Array:
        logs = log_amplitudes(p)
        return 0.01 + jnp.sum(jax.nn.softmax(2 * logs) * local_energies(logs)) - ground_energy

    def init(key: jax.Array) -> Params:
        return {"couplings": 0.01 * jax.random.normal(key, (sites, 16)), "bias": 0.01 * noise_like(key, (16,))}

    return plain_loop(init, loss, judge)


def changing_teacher(change_at: int = 1500) -> Loop:
    """Regression on one random network, and then on another."""
    first, second = (init_layers(jax.random.key(seed), [8, 16, 1]) for seed in (20, 21))

    def loss(p: Params, key: jax.Array, step: Any, rows: int = 64) -> jax.Array:
        x = jax.random.normal(key, (rows, 8))
        y = forward(optax.tree.where(step < change_at, first, second), 2 * x) + 0.05 * noise_like(key, (rows, 1))
        return jnp.mean((forward(p, x, jax.nn.gelu) - y) ** 2)

    init = functools.partial(init_layers, widths=[8, 48, 48, 1])
    return plain_loop(init, loss, lambda p: loss(p, held_out_key(), change_at, rows=4096))


def shuffled_pixels(change_at: int = 2000) -> Loop:
    """Noisy digits, whose pixels change places late in the run."""
    images, labels = (jnp.asarray(array) for array in load_digits(return_X_y=True))
    versions = jnp.stack([images, images[:, np.random.default_rng(0).permutation(64)]]) / 16

    def loss(p: Params, key: jax.Array, step: Any, rows: int = 32) -> jax.Array:
        picked = jax.random.randint(key, (rows,), 0, len(labels))
        x = versions[jnp.int32(step >= change_at), picked] + 0.2 * noise_like(key, (rows, 64))
        return cross_entropy(forward(p, x, jax.nn.relu), labels[picked])

    init = functools.partial(init_layers, widths=[64, 48, 48, 10])
    return plain_loop(init, loss, lambda p: loss(p, held_out_key(), change_at, rows=8192))


def physics_informed(wave_number: float = 3 * np.pi) -> Loop:
    """A network that solves u″ = −k² sin kx with u(±1) = 0. The score is 0.01 + its relative error."""

    def solution(p: Params, x: jax.Array) -> jax.Array:
        return forward(p, x[..., None])[..., 0]

    def loss(p: Params, key: jax.Array, step: jax.Array) -> jax.Array:
        x = jax.random.uniform(key, (32,), minval=-1)
        bend = jax.vmap(jax.jacfwd(jax.jacfwd(functools.partial(solution, p))))(x)
        at_ends = solution(p, jnp.array([-1.0, 1.0]))
        return jnp.mean((bend + wave_number**2 * jnp.sin(wave_number * x)) ** 2) + 100 * jnp.sum(at_ends**2)

    def judge(p: Params) -> jax.Array:
        x = jnp.linspace(-1, 1, 200)
        exact = jnp.sin(wave_number * x)
        return 0.01 + jnp.linalg.norm(solution(p, x) - exact) / jnp.linalg.norm(exact)

    return plain_loop(functools.partial(init_layers, widths=[1, 24, 24, 1]), loss, judge)


def large_units() -> Loop:
    """Linear regression from zero, towards weights of 300."""

    def loss(w: Params, key: jax.Array, step: Any, rows: int = 32) -> jax.Array:
        errors = jax.random.normal(key, (rows, 8)) @ (w - 300) + 50 * noise_like(key, (rows,))
        return jnp.mean(errors**2)

    return plain_loop(lambda _: jnp.zeros(8), loss, lambda w: loss(w, held_out_key(), 0, rows=8192))


def matrix_completion() -> Loop:
    """Two factors, which start at a saddle near zero, fit random entries of a matrix. The score is 0.01 + the error."""
    rng = np.random.default_rng(0)
    matrix = rng.normal(size=(20, 3)) * [10, 3, 1] @ rng.normal(size=(3, 20))

    def errors(p: Params) -> jax.Array:
        return (p["left"] @ p["right"] - matrix) ** 2

    return plain_loop(
        lambda key: gaussians(key, {"left": (20, 3), "right": (3, 20)}, std=0.01),
        lambda p, key, _: jnp.mean(errors(p), where=jax.random.bernoulli(key, 0.3, matrix.shape)),
        lambda p: 0.01 + errors(p).mean(),
    )


def deep_cosine(peak: Any, steps: int) -> optax.ScalarOrSchedule:
    """A warm-up over a twentieth of the run, and a cosine down to a hundredth of the peak."""
    shape = optax.warmup_cosine_decay_schedule(0.0, 1.0, steps // 20, steps, 0.01)
    return lambda step: peak * shape(step)


def two_cosines(peak: Any, steps: int) -> optax.ScalarOrSchedule:
    """In each half of the run, a warm-up of 50 steps and a cosine down to a hundredth of the peak."""
    shape = optax.warmup_cosine_decay_schedule(0.0, 1.0, 50, steps // 2, 0.01)
    return lambda step: peak * shape(step % (steps // 2))


IRREGULAR = {
    "sparse reward": Setting(lock, optax.adam, constant, 3000, 0.01),
    "rare class": Setting(rare_class, optax.adam, constant, 5000, 0.1),
    "surrogate loss": Setting(ising_chain, optax.adam, deep_cosine, 600, 0.1),
    "new data, second warm-up": Setting(changing_teacher, optax.adam, two_cosines, 3000, 0.03),
    "new data, constant rate": Setting(shuffled_pixels, optax.adam, constant, 2600, 0.003),
    "physics-informed network": Setting(physics_informed, optax.adam, deep_cosine, 3000, 0.03),
    "large units": Setting(large_units, optax.adam, deep_cosine, 600, 10.0),
}
SHORT = {
    "teacher, 150 steps": Setting(teacher, optax.adam, constant, 150, 0.02),
    "n-gram, 200 steps": Setting(ngram, adamw, cosine, 200, 0.02),
    "softmax from zero, 100 steps": Setting(softmax, optax.adam, constant, 100, 0.03),
    "batch norm, 150 steps": Setting(batch_norm, momentum, cosine, 150, 0.2),
    "regression from zero, 150 steps": Setting(regression, optax.sgd, constant, 150, 0.2),
    "matrix completion, 300 steps": Setting(matrix_completion, optax.adam, cosine, 300, 0.8),
}
