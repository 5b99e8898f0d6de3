"""Handwritten digits, and minibatches of any data."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cgd_jax._core.checks import as_count
from cgd_jax.run import PyTree


class Split(NamedTuple):
    """Rows of features, and an integer label for each."""

    x: jax.Array
    labels: jax.Array


def digits(train_size: int = 1280) -> tuple[Split, Split]:
    """The 1,797 8 × 8 digits in a fixed shuffle: `train_size` rows to train on, and the rest held out.

    Each pixel is standardised by its mean and deviation over the training rows. The data are Alpaydin
    and Kaynak's "Optical Recognition of Handwritten Digits", as shipped with scikit-learn, which the
    `experiments` extra installs.
    """
    from sklearn.datasets import load_digits

    x, labels = (np.asarray(array) for array in load_digits(return_X_y=True))
    if (train_size := as_count("train_size", train_size)) >= len(x):
        raise ValueError(f"train_size must be at most {len(x) - 1}, got {train_size}.")
    train, held_out = np.split(np.random.default_rng(0).permutation(len(x)), [train_size])
    deviation = x[train].std(axis=0)
    x = (x - x[train].mean(axis=0)) / np.where(deviation > 0, deviation, 1)
    return (
        Split(jnp.asarray(x[train]), jnp.asarray(labels[train])),
        Split(jnp.asarray(x[held_out]), jnp.asarray(labels[held_out])),
    )


def minibatches(data: PyTree, batch_size: int) -> Callable[[jax.Array, jax.Array], PyTree]:
    """A `batch_fn` for `Run` that draws `batch_size` rows of `data` with replacement."""
    lengths = {len(leaf) for leaf in jax.tree.leaves(data)}
    if len(lengths) != 1:
        raise ValueError(f"The arrays in data must have one number of rows, got {sorted(lengths)}.")
    (rows,), batch_size = lengths, as_count("batch_size", batch_size)
    data = jax.tree.map(jnp.asarray, data)

    def batch_fn(key: jax.Array, step: jax.Array) -> PyTree:
        chosen = jax.random.randint(key, (batch_size,), 0, rows)
        return jax.tree.map(lambda leaf: leaf[chosen], data)

    return batch_fn
