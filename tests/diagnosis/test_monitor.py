"""`track_edge`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from all_optimizers import sam

import cgd_jax
from cgd_jax import Run, problems, track_edge, trajectory

CURVATURES = np.array([4.0, 1.0], "f")
bowl = lambda x: jnp.sum(CURVATURES * x**2) / 2
NAMES = ("edge_ratio", "step_ratio", "relative_travel", "edge_read_at")
READINGS = {name: lambda run, name=name: optax.tree.get(run.opt_state, name) for name in NAMES}


@pytest.mark.full
def test_the_updates_are_untouched_and_the_readings_are_held_between_every(dtype):
    optimizer, quartic = optax.sgd(0.01, 0.5), lambda x: x**4 / 12
    observe = {"x": lambda run: run.params}
    plain, _ = trajectory(Run(quartic, 3.0, optimizer), 12, observe=observe)
    history, final = trajectory(Run(quartic, 3.0, track_edge(optimizer, every=5)), 12, observe=observe | READINGS)
    np.testing.assert_allclose(history.x, plain.x, rtol=4 * np.finfo(dtype).eps)
    read_at = [0] * 5 + [5] * 5 + [10] * 2
    assert history.edge_read_at.values.tolist() == [-1, *read_at]
    np.testing.assert_allclose(history.edge_ratio[1:], 0.01 * plain.x.values[read_at] ** 2 / 3, rtol=1e-5)
    assert np.isnan(history.edge_ratio[0]) and final.opt_state.edge_ratio.dtype == dtype


def test_on_a_line_the_step_ratio_and_the_travel_have_closed_forms():
    history, _ = trajectory(Run(lambda x: 2 * x**2, 1.0, track_edge(optax.sgd(0.05), every=4)), 9, observe=READINGS)
    np.testing.assert_allclose(history.step_ratio[1:], 0.1, rtol=1e-4)
    steps = 0.2 * 0.8 ** np.arange(9)
    assert history.relative_travel[-1] == pytest.approx(steps @ 0.95 ** np.arange(8, -1, -1) / 0.8**8, rel=1e-5)


@pytest.mark.full
def test_a_network_is_followed_through_the_edge_of_stability():
    rng = np.random.default_rng(0)
    x, labels = jnp.asarray(rng.normal(size=(40, 8)), jnp.float32), jnp.asarray(rng.integers(4, size=40))
    loss = lambda p: problems.squared_error(jnp.tanh(x @ p[:8]) @ p[8:].T, labels)
    run = Run(loss, jnp.asarray(rng.normal(size=(12, 8)) / 4, jnp.float32), track_edge(optax.sgd(1.0), every=1))
    observe = {"H": lambda run: jax.hessian(loss)(run.params).reshape(96, 96), **READINGS}
    history, _ = trajectory(run, 200, observe=observe)
    exact = 0.5 * np.linalg.eigvalsh(history.H.values[:-1:5])[:, -1]
    assert np.median(exact[20:]) == pytest.approx(1, abs=0.05), "no edge"
    errors = np.abs(history.edge_ratio.values[1::5] / exact - 1)
    assert np.median(errors) < 0.015 and errors.max() < 0.15  # The worst is at a crossing, which rounding moves.


@pytest.mark.full
@pytest.mark.parametrize(
    "optimizer",
    [
        track_edge(optax.MultiSteps(optax.sgd(0.3), 3), every=2),
        optax.MultiSteps(track_edge(optax.sgd(0.3), every=2), 3),
        track_edge(optax.sgd(lambda step: 0.3 * (step > 0)), every=1),
    ],
    ids=["outside", "inside", "warm-up"],
)
def test_calls_that_move_nothing_are_told_apart(optimizer):
    history, _ = trajectory(Run(bowl, jnp.ones(2), optimizer), 15, observe=READINGS)
    ratios = history.edge_ratio.values
    np.testing.assert_allclose(ratios[np.isfinite(ratios)], 0.6, rtol=1e-5)
    assert np.isfinite(ratios[6:]).all()


@pytest.mark.full
@pytest.mark.parametrize(("optimizer", "has_step_ratio"), [(optax.lion(0.01), True), (sam(0.1), False)])
def test_where_the_ratio_is_no_limit_it_is_nan(optimizer, has_step_ratio):
    history, _ = trajectory(Run(bowl, jnp.ones(2), track_edge(optimizer, every=1)), 6, observe=READINGS)
    assert np.isnan(history.edge_ratio).all()
    assert np.isfinite(history.step_ratio[-1]) == has_step_ratio


def test_a_loop_of_ones_own_with_donation_half_precision_and_a_bad_batch():
    optimizer = track_edge(optax.apply_if_finite(optax.sgd(0.25), 5), every=1)
    loss = lambda p, batch: batch * jnp.sum(p["w"].astype(jnp.float32) ** 2) / 2

    @jax.jit(donate_argnums=(0, 1))
    def step(params, state, batch):
        updates, state = optimizer.update(jax.grad(loss)(params, batch), state, params, value_fn=loss, batch=batch)
        return optax.apply_updates(params, updates), state

    params = {"w": jnp.ones(3, jnp.bfloat16), "static": None}
    state = optimizer.init(params)
    for batch in [2.0, np.nan, 2.0, 2.0, 2.0]:
        params, state = step(params, state, batch)
    assert params["w"].dtype == jnp.bfloat16
    np.testing.assert_allclose([state.edge_ratio, state.step_ratio, state.shares["w"]], [0.25, 0.25, 1], rtol=1e-5)


def test_a_monitored_step_can_be_vmapped_and_differentiated():
    loss = lambda x: x**4 / 12
    optimizer = track_edge(optax.sgd(0.1), loss_fn=loss)

    def step(x):
        update, state = optimizer.update(jax.grad(loss)(x), optimizer.init(x), x)
        return x + update, state.edge_ratio

    slopes, found = jax.jit(jax.vmap(jax.grad(step, has_aux=True)))(jnp.array([1.0, 2.0]))
    np.testing.assert_allclose([slopes, found], [[0.9, 0.6], [0.05, 0.2]], rtol=1e-5)


def test_the_monitor_says_what_it_lacks():
    optimizer = track_edge(optax.sgd(0.1))
    with pytest.raises(ValueError, match="value_fn=loss"):
        optimizer.update(1.0, optimizer.init(1.0), 1.0)
    with pytest.raises(ValueError, match="every must be at least 1"):
        track_edge(optax.sgd(0.1), every=0)
    with pytest.raises(TypeError, match="wraps an optimiser"):
        cgd_jax.track_edge(10)
