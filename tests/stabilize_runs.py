"""Problems and a training loop for the tests of `stabilize`."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

from cgd_jax.run import take_step

BASES = {
    "sgd": optax.sgd,
    "momentum": functools.partial(optax.sgd, momentum=0.9),
    "nesterov": functools.partial(optax.sgd, momentum=0.9, nesterov=True),
    "adam": optax.adam,
}
LARGE_RATES = [1.0, 10.0, 100.0, 1000.0]

RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 12))
Y = X @ np.r_[3, -2, 1, np.zeros(9)] + 0.5 * RNG.normal(size=60)


def train(make_run, values, steps):
    """The final parameters and report of `make_run(value)`, for each value, from one compilation."""

    def final(value):
        run = make_run(value)

        def step(index, carry):
            after = take_step(dataclasses.replace(run, params=carry[0], opt_state=carry[1], step=index)).run
            return after.params, after.opt_state

        return jax.lax.fori_loop(0, steps, step, (run.params, run.opt_state))

    return jax.jit(lambda values: jax.lax.map(final, values))(jnp.asarray(values))


def least_squares(w, rows=slice(None)):
    return jnp.mean((jnp.asarray(X)[rows] @ w - jnp.asarray(Y)[rows]) ** 2) / 2


def distance(points, solution):
    return np.abs(np.asarray(points) - solution).max(axis=-1)
