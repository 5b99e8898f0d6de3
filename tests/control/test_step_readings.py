"""The step ratio and the relative travel, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np

from cgd_jax.control.step_readings import WINDOW, extend_path, relative_travel, try_step


def test_the_step_ratio_of_gradient_descent_is_half_the_rate_times_the_curvature(dtype):
    loss = lambda x: 2 * jnp.sum(x**2)
    x = jnp.array([1.0, -2.0])
    trial = try_step(loss, x, loss(x), 4 * x, -0.1 * 4 * x)
    np.testing.assert_allclose([trial.descent, trial.step_ratio], [8, 0.1 * 4 / 2], rtol=1e-5)
    assert trial.remainder.dtype == dtype


def test_a_step_that_is_rounded_away_predicts_no_descent():
    x = jnp.ones(2, jnp.bfloat16)
    assert try_step(jnp.sum, x, x.sum(), x, -1e-4 * x) == (0, 0)


def test_steady_steps_add_up_to_a_window_of_them():
    path = jax.lax.fori_loop(0, 500, lambda _, path: extend_path(path, jnp.array(0.5)), jnp.zeros(()))
    np.testing.assert_allclose(path, 0.5 * WINDOW, rtol=1e-5)


def test_relative_travel_ignores_the_units_of_a_parameter_and_those_that_do_not_matter():
    grad, path, params = np.random.default_rng(0).normal(size=(3, 5))
    units, wanted = np.geomspace(0.01, 100, 5), np.abs(grad * path).sum() / np.abs(grad * params).sum()
    reading = relative_travel([grad / units, 0.0], [path * units, 7.0], [params * units, 9.0])
    np.testing.assert_allclose(reading, wanted, rtol=1e-5)
