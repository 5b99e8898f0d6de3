"""The mean-square limit under minibatch noise."""

import itertools
import math

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from threadpoolctl import threadpool_limits

from cgd_jax import stochastic_critical_rate

heavy_ball = lambda rate: optax.sgd(rate, momentum=0.9)
least_squares = lambda w, x: jnp.mean((x @ w) ** 2) / 2
ROWS = np.random.default_rng(0).normal(size=(5, 3)) * [2.0, 1.0, 0.5]


@pytest.fixture(autouse=True)
def one_thread():
    with threadpool_limits(1):  # on a busy machine, BLAS threads spend their time waiting for each other
        yield


def growth_of_the_second_moment(rate, momentum, nesterov, decay, batch_size):
    """The spectral radius of E[J ⊗ J], over every batch that can be drawn."""
    one, total = np.eye(3), 0
    batches = list(itertools.product(ROWS, repeat=batch_size))
    for batch in map(np.array, batches):
        h = batch.T @ batch / batch_size + decay * one
        buffer = np.hstack([h, momentum * one])
        step = np.hstack([h, 0 * one]) + momentum * buffer if nesterov else buffer
        jacobian = np.vstack([np.hstack([one, 0 * one]) - rate * step, buffer])
        total = total + np.kron(jacobian, jacobian)
    return np.abs(np.linalg.eigvals(total / len(batches))).max()


@pytest.mark.parametrize("batch_size", [1, 4, 1000])
def test_one_dimension_has_its_closed_form(dtype, batch_size):
    a = np.array([0.5, 1.0, 7.5], dtype)
    rate = stochastic_critical_rate(optax.sgd, lambda w, a: jnp.mean(a) * w**2 / 2, dtype(0), a, batch_size)
    assert rate == pytest.approx(
        2 * a.mean() / (a.mean() ** 2 + a.var() / batch_size), rel=300 * float(np.finfo(dtype).eps)
    )


@pytest.mark.parametrize(("momentum", "nesterov", "decay"), [(0.0, False, 0.0), (0.9, False, 0.3), (0.9, True, 0.0)])
@pytest.mark.parametrize("batch_size", [1, 2])
def test_at_the_limit_the_second_moment_neither_grows_nor_shrinks(float64, momentum, nesterov, decay, batch_size):
    make = lambda rate: optax.chain(optax.add_decayed_weights(decay), optax.sgd(rate, momentum, nesterov))
    rate = stochastic_critical_rate(make, least_squares, jnp.zeros(3), ROWS, batch_size)
    below, at, above = (
        growth_of_the_second_moment(factor * rate, momentum, nesterov, decay, batch_size) for factor in (0.99, 1, 1.01)
    )
    assert below < at < above
    assert at == pytest.approx(1, abs=1e-9)


@pytest.mark.full
def test_flat_directions_set_no_limit():
    """Orthogonal rows do not feel each other, so each has the closed form of one dimension."""
    lengths = np.linspace(1, 2, 6)
    rows = lengths[:, None] * np.linalg.qr(np.random.default_rng(0).normal(size=(10, 6)))[0].T
    rate = stochastic_critical_rate(optax.sgd, least_squares, jnp.zeros(10), rows.astype("f"), 2)
    assert rate == pytest.approx(2 / (4 * (1 / 6 + (1 - 1 / 6) / 2)), rel=1e-4)


def test_without_noise_the_limit_is_the_usual_one():
    rate = stochastic_critical_rate(heavy_ball, least_squares, jnp.zeros(3), np.ones((4, 3), "f"), 1)
    assert rate == pytest.approx(2 * 1.9 / 3, rel=1e-4)


@pytest.mark.parametrize("make", [pytest.param(optax.sgd, marks=pytest.mark.full), heavy_ball])
def test_a_large_model_gets_the_limit_of_the_small_one_inside_it(make):
    rng = np.random.default_rng(1)
    small = (rng.normal(size=(30, 12)) / np.arange(1, 13) ** 0.5).astype("f")
    large = small @ np.linalg.qr(rng.normal(size=(400, 12)))[0].T.astype("f")
    exact = stochastic_critical_rate(make, least_squares, jnp.zeros(12), small, 2)
    found = stochastic_critical_rate(make, least_squares, jnp.zeros(400), large, 2)
    assert "estimated" in found.reason and "estimated" not in exact.reason
    assert found == pytest.approx(exact, rel=0.05)


@pytest.mark.full
def test_a_sum_over_the_batch_is_not_taken_for_a_mean():
    a = np.array([0.5, 1.0, 7.5], "f")
    summed = lambda w, a: jnp.sum(a) * w**2 / 2
    rate = stochastic_critical_rate(optax.sgd, summed, 0.0, a, 8)
    assert rate == pytest.approx(2 * a.mean() / (a.mean() ** 2 + a.var() / 8) / 8, rel=0.05)
    with pytest.raises(ValueError, match="mean over independent rows"):
        stochastic_critical_rate(optax.sgd, summed, 0.0, a, 8, method="exact")


@pytest.mark.full
def test_on_a_slope_that_curves_down_the_estimate_is_withheld():
    axes = np.linalg.qr(np.random.default_rng(0).normal(size=(4, 4)))[0].astype("f")
    loss = lambda w, x: least_squares(axes[:3] @ w, x) - (axes[3] @ w - 2) ** 2 / 4
    arguments = heavy_ball, loss, jnp.zeros(4), ROWS.astype("f"), 2
    assert growth_of_the_second_moment(stochastic_critical_rate(*arguments), 0.9, False, 0, 2) == pytest.approx(1, 1e-4)
    with pytest.warns(RuntimeWarning, match="curves down"):
        assert math.isnan(stochastic_critical_rate(*arguments, method="matrix_free"))


@pytest.mark.parametrize("make", [optax.adam, optax.rmsprop])
def test_an_adaptive_optimiser_has_no_such_limit(make):
    with pytest.warns(RuntimeWarning, match="diagnose"):
        assert math.isnan(stochastic_critical_rate(make, least_squares, jnp.zeros(3), ROWS.astype("f"), 2))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"make_optimizer": optax.sgd(0.1)}, TypeError, "function of the rate"),
        ({"batch_size": 0}, ValueError, "batch_size must be at least 1"),
        ({"data": (ROWS, ROWS[:2])}, ValueError, "one number of rows"),
        ({"method": "dense"}, ValueError, "method must be one of"),
    ],
)
def test_bad_input_is_named(changes, error, message):
    arguments = {"make_optimizer": optax.sgd, "params": jnp.zeros(3), "data": ROWS, "batch_size": 2}
    with pytest.raises(error, match=message):
        stochastic_critical_rate(batch_loss=least_squares, **arguments | changes)
