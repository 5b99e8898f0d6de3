import numpy as np
import pytest
from scipy.integrate import solve_ivp

from cgd_jax import diagonal

SAMPLE = {"x": 0.5, "mu": 1.0}


def random_problem(n, d, seed):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(n, d)), rng.normal(size=n)


@pytest.mark.parametrize(("n", "d", "scales"), [(1, 2, (1, 1)), (3, 8, (1, 1)), (3, 8, (2, 1)), (6, 3, (1, 1))])
def test_the_flow_limit_is_where_the_flow_ends(n, d, scales):
    X, y = random_problem(n, d, seed=n)

    def velocity(_, w):
        g = X.T @ (X @ (w[:d] ** 2 - w[d:] ** 2) - y) / n
        return w * np.r_[-g, g]

    w = solve_ivp(velocity, (0, 1e5), 0.1 * np.repeat(scales, d), method="LSODA", rtol=1e-10, atol=1e-14).y[:, -1]
    limit = diagonal.gradient_flow_limit(X, y, alpha=0.1, scales=scales)
    np.testing.assert_allclose(limit, w[:d] ** 2 - w[d:] ** 2, atol=1e-7)


@pytest.mark.parametrize("seed", range(8))
def test_the_flow_limit_runs_from_least_l1_to_least_l2(seed):
    X, y = random_problem(6, 20, seed)
    y *= 10.0 ** (3 * seed - 12)
    limits = diagonal.gradient_flow_limit(X, y, alpha=np.array([1e-200, 1e-8, 1e-2, 1e6]) * np.abs(y).max() ** 0.5)
    np.testing.assert_allclose(limits @ X.T, [y] * 4, atol=1e-9 * np.abs(y).max())
    assert np.abs(limits[0]).sum() == pytest.approx(np.abs(diagonal.least_l1(X, y)).sum(), rel=1e-3, abs=0)
    np.testing.assert_allclose(limits[-1], np.linalg.pinv(X) @ y, rtol=1e-8)
    np.testing.assert_allclose(diagonal.least_l2(X, y), np.linalg.pinv(X) @ y, rtol=1e-10)


def test_least_l1_recovers_a_sparse_vector():
    X, beta = random_problem(20, 60, seed=0)[0], np.r_[2.0, -1.0, np.zeros(58)]
    np.testing.assert_allclose(diagonal.least_l1(X, X @ beta), beta, atol=1e-9)


def test_the_flow_limit_of_the_default_sample_and_its_critical_rate():
    beta = diagonal.gradient_flow_limit([1, 0.5], 1, alpha=0.01)
    np.testing.assert_allclose(beta, [0.9950129843, 0.0099740313], atol=1e-10)
    sharpness = 2 * np.hypot(beta, 2 * 0.01**2) @ [1, 0.25]
    assert diagonal.critical_rate([1, 0.5], 1, alpha=0.01) == pytest.approx(2 / sharpness, rel=1e-10)


@pytest.mark.parametrize("mu", [1.0, -2.0])
def test_one_feature_ends_on_the_two_cycle(mu):
    eta = np.array([1.05, 1.1, 1.2]) / abs(mu)
    ends = [diagonal.one_sample(x=0.0, mu=mu, eta=eta, alpha=0.01, steps=steps).beta[:, 0] - mu for steps in (900, 901)]
    np.testing.assert_allclose(np.sort(np.transpose(ends)), np.sort(diagonal.two_cycle(mu=mu, eta=eta)), atol=1e-9)


def test_the_error_follows_the_predicted_power_of_alpha():
    eta = np.array([0.3, 0.6, 0.9])
    result = diagonal.one_sample(**SAMPLE, eta=eta, alpha=np.geomspace(1e-8, 1e-3, 10), steps=3000)
    slopes = np.polyfit(np.log(result.alpha), np.log(result.error.T), 1)[0]
    np.testing.assert_allclose(slopes, diagonal.error_exponent(**SAMPLE, eta=eta), atol=0.005)


def test_the_error_lies_just_above_the_floor():
    result = diagonal.one_sample(**SAMPLE, eta=[1.05, 1.1, 1.2], alpha=[1e-8, 1e-2], steps=10_000)
    ratio = result.error.values.T / diagonal.error_floor(**SAMPLE, eta=result.eta)
    assert ((ratio > 1) & (ratio < 1.07)).all()


def test_the_delay_grows_at_the_predicted_slope():
    result = diagonal.one_sample(**SAMPLE, eta=1.1, alpha=np.geomspace(1e-12, 1e-2, 30), steps=4000)
    slope = np.polyfit(-np.log(result.alpha), result.t_conv - result.t0, 1)[0]
    assert slope == pytest.approx(diagonal.delay_slope(**SAMPLE, eta=1.1), rel=0.01)


@pytest.mark.full
def test_no_run_converges_past_the_largest_stable_rate():
    result = diagonal.one_sample(x=np.linspace(0, 1.5, 16), mu=1.0, eta=np.linspace(0.5, 2, 32), alpha=0.01, steps=4000)
    excess = result.eta.values / diagonal.largest_stable_rate(x=result.x, mu=1.0)[:, None]
    assert 0.98 < excess[result.convergence_rate.notnull()].max() <= 1


def test_a_formula_is_nan_where_it_does_not_apply():
    assert np.isnan(diagonal.two_cycle(mu=1.0, eta=0.9)).all()
    assert np.isnan(diagonal.error_exponent(x=[0.5, 2.0, 0.0], mu=1.0, eta=[1.1, 0.3, 0.3])).all()
    assert np.isnan(diagonal.error_floor(x=[1.0, 0.95], mu=1.0, eta=1.1)).all()
    assert np.isnan(diagonal.delay_slope(**SAMPLE, eta=[0.9, 1.3])).all()
