import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

import cgd_jax
from cgd_jax import Run, central_flow, diagonal, trajectory
from cgd_jax.flows.complementarity import Complementarity, from_triangle, to_triangle
from cgd_jax.problems.network import init_mlp, mlp

POINT = {"point": lambda run: ravel_pytree(run.params)[0]}


def flow_on_a_matrix(push, start, steps, rate=1.0):
    """L = xᵀAx/2 − ⟨push, A⟩ at x = 0. The Hessian in x is A, which `push` raises until x oscillates."""
    push, start = jnp.asarray(push), jnp.asarray(start)
    loss = lambda p: p["x"] @ from_triangle(p["A"]) @ p["x"] / 2 - to_triangle(push) @ p["A"]
    history, final = central_flow(loss, {"x": jnp.zeros(len(push)), "A": to_triangle(start)}, rate, steps)
    return history, from_triangle(final["A"])


@pytest.mark.full
def test_the_oscillation_takes_the_covariance_that_balances_the_sharpening():
    # The balance is Σ = 2·push wherever that is positive. The third direction flattens, and the fourth never arrives.
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(4, 4)))[0]
    push = rotation @ np.diag([0.02, 0.01, -0.01, 0.001]) @ rotation.T
    history, matrix = flow_on_a_matrix(push, 3.5 * np.eye(4), 200, rate=0.5)
    np.testing.assert_allclose(rotation.T @ matrix @ rotation, np.diag([4, 4, 2.5, 3.6]), atol=2e-3)
    assert history.at_edge[[0, 60, 200]].values.tolist() == [0, 1, 2]
    np.testing.assert_allclose(history.amplitude[[0, 60, 200]] ** 2, [0, 0, 0.06], atol=1e-6, rtol=5e-3)
    np.testing.assert_allclose((history.mean_loss - history.loss)[-1], 0.06 / 0.5, rtol=5e-3)
    np.testing.assert_allclose(history.sharpness, np.minimum(3.5 + 0.01 * history.step, 4), rtol=1e-3)
    assert history.loss.dtype == matrix.dtype == np.float32


@pytest.mark.full
def test_the_oscillation_grows_from_rounding_errors_as_gradient_descents_does(dtype):
    loss, start = lambda p: p[1] * (p[0] - 1) ** 2 / 2 - 0.002 * p[1], jnp.array([1.0, 1.9])
    flow, _ = central_flow(loss, start, 1.0, 300)
    nudged = start.at[0].add(8 * np.finfo(dtype).eps).at[1].set(2)  # the flow is at the edge after 50 steps
    descent, _ = trajectory(Run(loss, nudged, optax.sgd(1.0)), 250, observe=POINT)
    onset = 50 + int((abs(descent.point[:, 0] - 1) > 0.03).argmax("step"))
    assert int((flow.amplitude > 0.03).argmax("step")) == pytest.approx(onset, abs=15) and onset > 150


@pytest.mark.full
def test_past_the_most_eigenvalues_that_it_follows_it_is_nan():
    with pytest.warns(cgd_jax.InconclusiveWarning, match="at most 31"):
        history, final = central_flow(lambda x: x @ x, jnp.ones(40), 0.99, 5)
    assert np.isnan(final).all() and history.loss.isnull().all() and history.sizes["step"] == 6


@pytest.mark.full
def test_more_eigenvalues_at_the_edge_than_are_first_followed_and_one_that_rises_from_far_below():
    start, push = np.r_[np.full(9, 1.8), np.full(20, 1.0), 0.1], np.r_[np.full(9, 0.01), np.zeros(20), 0.03]
    loss = lambda p: jnp.sum(p[1] * p[0] ** 2 / 2 - push * p[1])
    history, final = central_flow(loss, jnp.stack([jnp.zeros(30), start]), 1.0, 100)
    np.testing.assert_allclose(final[1], np.where(push > 0, 2, 1), atol=0.01)
    assert (history.sharpness < 2.01).all() and history.at_edge[-1] == 10
    assert history.amplitude[-1].item() ** 2 == pytest.approx(2 * push.sum(), rel=0.02)


@pytest.mark.full
def test_on_a_tanh_network_it_follows_gradient_descent_and_predicts_its_loss_and_amplitude():
    rng, rate, steps = np.random.default_rng(0), 0.35, 1000
    X = rng.normal(size=(64, 8)).astype(np.float32)
    y = np.sin(0.7 * X @ rng.normal(size=(8, 3)).astype(np.float32))
    loss, params = lambda p: jnp.sum((mlp(p, X) - y) ** 2) / 128, init_mlp(jax.random.key(0), [8, 16, 16, 3])
    flow, final = central_flow(loss, params, rate, steps, observe=POINT)
    descent, _ = trajectory(Run(loss, params, optax.sgd(rate)), steps, observe=POINT)
    _, plain = trajectory(Run(loss, params, optax.sgd(rate / 8)), 8 * steps)
    assert (flow.point.values[-1] == ravel_pytree(final)[0]).all()
    gap, plain_gap = (np.linalg.norm(ravel_pytree(end)[0] - descent.point.values[-1]) for end in (final, plain.params))
    assert 5 * gap < plain_gap
    late = slice(steps // 2, None)
    assert flow.at_edge[late].max() >= 2
    np.testing.assert_allclose(rate * flow.sharpness[late], 2, rtol=2e-3)
    np.testing.assert_allclose(flow.mean_loss.values[late].mean(), descent.loss.values[late].mean(), rtol=0.05)
    squares = (descent.point.diff("step") ** 2).values.sum(axis=1) / 4
    np.testing.assert_allclose((flow.amplitude.values[late] ** 2).mean(), squares[late].mean(), rtol=0.2)


@pytest.mark.filterwarnings("ignore:At step 7")
@pytest.mark.full
def test_it_ends_on_the_diagonal_network_s_error_floor_and_below_the_edge_it_is_gradient_descent(float64):
    for eta in (1.05, 1.1, 0.5):
        run = diagonal.make_run([1.0, 0.5], 1.0, eta=eta, alpha=0.01)
        history, final = central_flow(run, 3000)
        error = np.linalg.norm(final.beta - np.array([1, 0]))
        if eta > 1:
            assert error == pytest.approx(diagonal.error_floor(x=0.5, mu=1.0, eta=eta), rel=2e-3)
    np.testing.assert_allclose(final, trajectory(run, 3000)[1].params, rtol=1e-9)
    assert (history.amplitude == 0).all()


@pytest.mark.full
def test_where_gradient_descent_diverges_or_leaps_it_predicts_nothing():
    with pytest.warns(cgd_jax.InconclusiveWarning, match="NaN from step 0: nothing holds"):
        history, final = central_flow(lambda x: x**2, jnp.bfloat16(1), 1.02, 40)
    assert np.isnan(final) and history.mean_loss.isnull().all() and history.sizes["step"] == 41
    with pytest.warns(cgd_jax.InconclusiveWarning, match="At step 0, η·sharpness is 3"):
        history, _ = flow_on_a_matrix(np.zeros((4, 4)), np.diag([3.0, 1, 1, 1]), 20)
    assert np.isnan(history.amplitude[0]) and history.sharpness[-1].item() == pytest.approx(2, rel=1e-3)


@pytest.mark.full
def test_the_complementarity_solver_finds_planted_solutions(dtype):
    rng, solve = np.random.default_rng(0), jax.jit(lambda a, B, guess: Complementarity.of(B).solve(a, guess))
    for rank in [0, 1, 2, 3, 4] * 4:
        basis, sizes = np.linalg.qr(rng.normal(size=(4, 4)))[0], rng.uniform(0.1, 1, 4)
        solution, slack = (
            to_triangle(jnp.asarray(basis * (sizes * used) @ basis.T))
            for used in np.eye(2)[:, 1 * (np.arange(4) >= rank)]
        )
        slopes = rng.normal(size=(10, 30)) * np.geomspace(1, 1e-2, 30) * 10 ** rng.uniform(-1, 1)
        gram = jnp.asarray(slopes @ slopes.T)
        np.testing.assert_allclose(solve(slack - gram @ solution, gram, 0 * slack), solution, atol=0.02)
    assert np.isnan(solve(-to_triangle(jnp.eye(4)), 0 * gram, 0 * slack)).all()


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"learning_rate": 0.0}, "one positive number"),
        ({"learning_rate": optax.constant_schedule(0.1)}, "not a schedule"),
        ({"steps": -1}, "steps must be at least 0"),
        ({"params": 1}, "real floating-point"),
        ({"observe": {"loss": lambda run: run.params}}, "Rename it"),
        ({"observe": {"x": cgd_jax.Period()}}, "plain function"),
    ],
)
def test_bad_input_is_refused_by_name(inputs, message):
    with pytest.raises((TypeError, ValueError), match=message):
        central_flow(**{"loss_fn": lambda x: x**2, "params": 1.0, "learning_rate": 0.1, "steps": 5} | inputs)
