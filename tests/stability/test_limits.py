"""Predicted limits against the optimiser's own steps on both sides, for random gains, masks, decay and data."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

import cgd_jax
from cgd_jax import Run, Trailing, add_control, critical_learning_rate, stochastic_critical_rate, take_step

ZERO = {"a": np.zeros(2), "b": np.zeros(1)}


def seeds(count):
    return [0, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(1, count))]


def flat(params):
    return jnp.concatenate([params["a"], params["b"]])


def random_optimizer(rng, with_control):
    """A function of the rate, with momentum or not, and with decay on some leaves."""
    mask = {name: bool(rng.integers(2)) for name in ZERO}
    parts = [optax.add_decayed_weights(rng.uniform(0.05, 0.5), mask)]
    if with_control:
        gains = {name: rng.uniform(0, 1.5) for name in ZERO}
        mask = {"a": True, "b": bool(rng.integers(2))}
        parts.append(add_control(0.0, gains, setpoint=Trailing(rng.uniform(0.2, 1)), mask=mask))
    momentum = rng.choice([0.0, 0.5, 0.9])
    return lambda rate: optax.chain(*parts, optax.sgd(rate, momentum or None))


@pytest.mark.parametrize("seed", seeds(8))
def test_on_a_slope_errors_grow_only_above_the_critical_rate_once_downhill_is_made_flat(float64, seed):
    rng = np.random.default_rng(seed)
    make, axes = random_optimizer(rng, with_control=True), np.linalg.qr(rng.normal(size=(3, 3)))[0]
    curvatures = np.array([-0.05, *rng.uniform(0.5, 4, 2)])
    bowl = lambda curvatures: lambda p: curvatures @ (axes @ flat(p)) ** 2 / 2
    rate = critical_learning_rate(make, lambda p: bowl(curvatures)(p) + flat(p).sum(), ZERO)

    def distance(factor):
        start = Run(bowl(np.maximum(curvatures, 0)), {"a": np.array([1.0, -0.7]), "b": np.ones(1)}, make(factor * rate))
        size = lambda run: jnp.abs(flat(run.params)).max()
        goes_on = lambda run: (run.step < 100_000) & (size(run) < 1e6)
        return size(jax.lax.while_loop(goes_on, lambda run: take_step(run).run, start))

    below, above = jax.vmap(distance)(jnp.array([0.98, 1.02]))
    assert below < 100
    assert above >= 1e6


@pytest.mark.parametrize(
    "gain", [{"k2": {"a": 0.3, "b": 0.1}}, {"k2": 0.3, "mask": {"a": True, "b": False}}], ids=["by layer", "masked"]
)
def test_a_trailing_gain_that_differs_by_layer_has_the_limit_of_the_sharp_layer(dtype, gain):
    make = lambda rate: cgd_jax.cgd(rate, 0.0, setpoint=Trailing(0.5), **gain)
    rate = critical_learning_rate(make, lambda p: 2 * p["a"] ** 2 - 0.01 * p["b"] ** 2, {"a": 0.1, "b": 0.0})
    assert rate == pytest.approx(2 / (4 - 2 * 0.3 / 1.5), rel=1e-4)


def test_the_least_curvature_raises_a_trailing_gain_s_cap(dtype):
    make = lambda rate: cgd_jax.cgd(rate, 0.0, 2.0, setpoint=Trailing(0.5))
    rate = critical_learning_rate(make, lambda x: 2 * x[0] ** 2 + x[1] ** 2 / 2, jnp.zeros(2))
    assert rate == pytest.approx(0.5 / (2 - 0.5 * 1), rel=1e-3)


def test_a_moving_target_that_pushes_outward_on_a_slope_hides_a_gain_s_limit():
    loss = lambda w: 2 * w[0] ** 2 + w[1] * jax.lax.stop_gradient(1 + w[0] - 0.02 * w[1])
    make = lambda rate: cgd_jax.cgd(rate, 0.0, 0.3, setpoint=Trailing(0.5))
    with pytest.warns(cgd_jax.InconclusiveWarning, match="hides the optimiser's own"):
        assert np.isnan(critical_learning_rate(make, loss, jnp.zeros(2)))


def least_squares(params, rows):
    return jnp.mean((rows @ flat(params)) ** 2) / 2


def mean_square_growth(optimizer, rows):
    """The spectral radius of E[J ⊗ J], with J the Jacobian of a real step on one row."""
    run = Run(least_squares, ZERO, optimizer)
    start, unravel = ravel_pytree((run.params, run.opt_state))

    def step(variables, row):
        params, opt_state = unravel(variables)
        after = take_step(run.replace(params=params, opt_state=opt_state, batch_fn=lambda *_: row[None])).run
        return ravel_pytree((after.params, after.opt_state))[0]

    jacobians = np.asarray(jax.jit(jax.vmap(jax.jacfwd(step), (None, 0)))(start, rows))
    return np.abs(np.linalg.eigvals(np.mean([np.kron(each, each) for each in jacobians], axis=0))).max()


@pytest.mark.full
@pytest.mark.parametrize("seed", range(6))
def test_the_mean_square_grows_only_above_the_estimated_limit_despite_a_heavy_row(float64, seed):
    rng = np.random.default_rng(seed)
    make, rows = random_optimizer(rng, with_control=False), rng.normal(size=(2000, 3))
    rows[rng.integers(2000)] *= rng.uniform(1, 50)
    rate = stochastic_critical_rate(make, least_squares, ZERO, rows, 1, method="matrix_free")
    assert mean_square_growth(make(0.85 * rate), rows) < 1 < mean_square_growth(make(1.15 * rate), rows)


def diagonal_loss(w, curvatures):
    return jnp.mean(curvatures, axis=0) @ w**2 / 2


def test_one_heavy_row_in_many_sets_the_estimated_limit():
    a = np.r_[1e4, np.ones(19_999)].astype("f")
    rate = stochastic_critical_rate(optax.sgd, diagonal_loss, jnp.zeros(1), a[:, None], 8, method="matrix_free")
    assert rate == pytest.approx(2 * a.mean() / (a.mean() ** 2 + a.var() / 8), rel=0.1)


@pytest.mark.parametrize("method", ["exact", pytest.param("matrix_free", marks=pytest.mark.full)])
@pytest.mark.parametrize("rows", [[[1, 3], [1, -3]], [[1, 1], [1, -1.1]], [[0, 3], [0, -3]]], ids=str)
def test_a_direction_that_only_weight_decay_curves_sets_a_limit(method, rows):
    make, rows = lambda rate: optax.chain(optax.add_decayed_weights(0.1), optax.sgd(rate)), np.array(rows, "f")
    rate = stochastic_critical_rate(make, diagonal_loss, jnp.zeros(2), rows, 1, method=method)
    a = rows[:, 1] + 0.1
    assert rate == pytest.approx(2 * a.mean() / np.mean(a**2), rel=1e-4 if method == "exact" else 0.03)


@pytest.mark.full
def test_the_estimate_is_never_above_the_noiseless_limit():
    for seed in range(4):
        options = {"method": "matrix_free", "key": jax.random.key(seed)}
        rate = stochastic_critical_rate(optax.sgd, diagonal_loss, jnp.zeros(2), np.array([[2.0, 0]] * 4), 1, **options)
        assert 0.95 < rate <= 1 + 1e-6
