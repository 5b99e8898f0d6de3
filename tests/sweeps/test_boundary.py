import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from cgd_jax import InconclusiveWarning, Outcome, Run, Static, cgd, find_boundary, sharpness, trajectory
from cgd_jax.problems import minibatches


def heavy_ball(eta, beta=0.0, curvature=4.0):
    return Run(lambda x: curvature * (x - 1) ** 2 / 2, 0.0, optax.sgd(eta, beta))


@pytest.mark.parametrize("passes", ["converged", "bounded"])
def test_the_critical_rate_is_bracketed_for_a_twentieth_of_a_grids_runs(dtype, passes):
    grid = {"beta": [0.0, 0.5], "curvature": Static([1.0, 40.0])}
    found = find_boundary(heavy_ball, "eta", (1e-5, 10), 100_000, grid=grid, passes=passes)
    exact = 2 * (1 + found.beta) / found.curvature
    np.testing.assert_allclose(found.low, exact, rtol=1.5e-3)
    assert ((found.low < found.high) & (found.high - found.low <= 1e-3 * exact)).all()
    assert (found.crossings == 1).all()
    assert found.passes_below.all()
    assert passes == "converged" or (found.failure == Outcome.diverged).all()
    assert found.attrs["runs"] <= 50


def test_interleaved_outcomes_are_counted_and_the_first_failure_is_bracketed():
    make_run = lambda c: Run(lambda x: (x - jnp.sin(c)) ** 2, 0.0, optax.sgd(0.5))
    with pytest.warns(InconclusiveWarning, match="in turn"):
        found = find_boundary(make_run, "c", (1, 10), 1, observe={"x": lambda r: r.params}, passes=lambda r: r.x > 0)
    assert found.low <= np.pi <= found.high < np.pi * 1.001
    assert found.crossings == 3


def test_a_setting_that_cures_a_failure_is_bracketed_too():
    make_run = lambda k: Run(lambda x: x**2, 1.0, cgd(1.1, 0.0, k))
    found = find_boundary(make_run, "k", (0, 1), 50_000)
    np.testing.assert_allclose(found.high, 2 - 2 / 1.1, rtol=3e-3)
    assert not found.passes_below


def test_a_range_with_no_boundary_gives_nan_even_if_its_first_runs_are_slow():
    with pytest.warns(InconclusiveWarning, match="1 of 2 points, no run fails.*1 of 2 points, no run passes"):
        found = find_boundary(heavy_ball, "eta", (1e-5, 0.4), 1000, grid={"curvature": [4.0, 1e7]})
    assert found.low.isnull().all()
    assert found.crossings.values.tolist() == [0, 0]
    assert found.passes_below.values.tolist() == [True, False]


def test_runs_that_rounding_keeps_moving_do_not_end_the_search_early():
    x, y = np.array([0.5, 1.0, 2.0]), np.array([0.9, 0.7, 1.6])
    loss = lambda p: jnp.mean(jnp.log1p((p[1] * jnp.tanh(p[0] * x) - y) ** 2)) / 2 + 0.02 * p @ p
    make_run = lambda eta, beta: Run(loss, jnp.array([0.8, 1.2]), optax.sgd(eta, beta))
    beta = np.linspace(0, 0.6, 13)
    found = find_boundary(make_run, "eta", (0.1, 9), 50_000, grid={"beta": beta})
    minimum = trajectory(make_run(1.0, 0.0), 1000)[1].params
    np.testing.assert_allclose(found.high, 2 * (1 + beta) / sharpness(loss, minimum), rtol=3e-3)


def test_a_noisy_run_has_trained_if_its_loss_fell_nearly_as_far_as_the_best():
    # The loss starts at 1 + 1, and levels off at 1 + η/(2 − η), which takes back a tenth of its fall at η = 2/11.
    def make_run(eta):
        noise = lambda key, step: jax.random.rademacher(key, (2000,), float)
        return Run(lambda x, z: jnp.mean((x - z) ** 2), jnp.ones(2000), optax.sgd(1000 * eta), batch_fn=noise)

    found = find_boundary(make_run, "eta", (1e-3, 1), 500, passes="trained", tol=0.02, scan=12)
    np.testing.assert_allclose(found.low, 2 / 11, rtol=0.15)
    assert (found.crossings, found.passes_below, found.failure) == (1, True, Outcome.undecided)


def test_minibatch_runs_stop_being_bounded_near_where_their_exponent_turns_positive():
    def noisy(eta, seed):  # Each step multiplies a change in x by 1 − η or by 1 − 3η, whose product is 1 at η = 4/3.
        loss, batch_fn = lambda x, h: h[0] * (x - h[0]) ** 2 / 2, minibatches(jnp.array([1.0, 3.0]), 1)
        return Run(loss, 0.0, optax.sgd(eta), batch_fn=batch_fn, key=jax.random.key(seed))

    found = find_boundary(noisy, "eta", (1.05, 3), 1000, grid={"seed": range(8)}, passes="bounded", tol=0.01)
    np.testing.assert_allclose(found.low.median(), 4 / 3, rtol=0.05)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"bounds": (1, 0.1)}, "bounds"),
        ({"bounds": (0, np.nan)}, "bounds"),
        ({"grid": {"eta": [0.1]}}, "the one to search"),
        ({"passes": "stable"}, "passes must be"),
        ({"passes": lambda result: result.loss}, "one boolean for each run"),
        ({"tol": 0}, "tol"),
        ({"scan": 1}, "scan"),
    ],
)
def test_bad_input_names_its_cause(change, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        find_boundary(**{"make_run": heavy_ball, "axis": "eta", "bounds": (0.1, 1), "steps": 10, **change})
