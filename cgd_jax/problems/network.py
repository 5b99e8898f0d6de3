"""A fully connected network in plain JAX, and its losses."""

import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import optax

from cgd_jax._core.checks import as_count

Layers = list[dict[str, jax.Array]]


def init_mlp(key: jax.Array, widths: Sequence[int]) -> Layers:
    """Layers from `widths[0]` inputs to `widths[-1]` outputs: weights of variance 1/fan-in, zero biases."""
    widths = [as_count("Each width", width) for width in widths]
    keys = jax.random.split(key, len(widths) - 1)
    return [
        {"w": jax.random.normal(layer_key, (fan_in, fan_out)) / fan_in**0.5, "b": jnp.zeros(fan_out)}
        for layer_key, (fan_in, fan_out) in zip(keys, itertools.pairwise(widths), strict=True)
    ]


def mlp(layers: Layers, x: jax.Array, activation: Callable[[jax.Array], jax.Array] = jnp.tanh) -> jax.Array:
    """The network's outputs for the rows of `x`. The last layer is linear."""
    for layer in layers[:-1]:
        x = activation(x @ layer["w"] + layer["b"])
    return x @ layers[-1]["w"] + layers[-1]["b"]


def squared_error(outputs: jax.Array, labels: jax.Array) -> jax.Array:
    """Half the squared distance to the one-hot label, averaged over rows."""
    targets = jax.nn.one_hot(labels, outputs.shape[-1], dtype=outputs.dtype)
    return 0.5 * jnp.mean(jnp.sum((outputs - targets) ** 2, axis=-1))


def cross_entropy(outputs: jax.Array, labels: jax.Array) -> jax.Array:
    """Softmax cross-entropy, averaged over rows."""
    return jnp.mean(optax.softmax_cross_entropy_with_integer_labels(outputs, labels))


def accuracy(outputs: jax.Array, labels: jax.Array) -> jax.Array:
    """The share of rows whose largest output is the label's. NaN if an output is not finite."""
    hits = jnp.mean(jnp.argmax(outputs, axis=-1) == labels)
    return jnp.where(jnp.isfinite(outputs).all(), hits, jnp.nan)
