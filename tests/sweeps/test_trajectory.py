import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray as xr

from cgd_jax import Max, Run, trajectory


def noisy_run():
    batch_fn = lambda key, step: jax.random.normal(key, 3) / (1 + step)
    loss = lambda w, noise: jnp.sum(jnp.sin(w - noise) ** 2)
    return Run(loss, jnp.ones(3), optax.adam(optax.linear_schedule(0.1, 0, 90)), batch_fn=batch_fn)


def test_history_has_the_closed_form(dtype):
    history, final = trajectory(Run(lambda x: x**2, 1.0, optax.sgd(0.01)), 205, every=50)
    assert history.step.values.tolist() == [0, 50, 100, 150, 200, 205]
    np.testing.assert_allclose(history.loss, 0.98 ** (2 * history.step), rtol=300 * np.finfo(dtype).eps)
    np.testing.assert_allclose(history.grad_norm, 2 * 0.98**history.step, rtol=300 * np.finfo(dtype).eps)
    assert final.step == 205
    assert final.params.dtype == dtype


def test_a_continued_run_equals_an_unbroken_one(dtype):
    observe = {"w": lambda run: run.params, "seen": lambda run: run.step}
    whole, end = trajectory(noisy_run(), 70, observe=observe)
    first, middle = trajectory(noisy_run(), 33, observe=observe)
    second, continued = trajectory(middle, 37, observe=observe)
    xr.testing.assert_identical(xr.concat([first.drop_sel(step=33), second], "step"), whole)
    jax.tree.map(np.testing.assert_array_equal, (continued.params, continued.opt_state), (end.params, end.opt_state))
    np.testing.assert_array_equal(whole.seen, whole.step)


def test_batches_get_a_new_key_at_each_step():
    key = jax.random.key(3)
    run = Run(lambda x, b: x * b, 1.0, optax.sgd(0.0), batch_fn=lambda k, _: jax.random.uniform(k), key=key)
    expected = [jax.random.uniform(jax.random.fold_in(key, step)) for step in range(4)]
    np.testing.assert_array_equal(trajectory(run, 3)[0].loss, expected)


def test_long_runs_are_recorded_whole():
    history, _ = trajectory(Run(lambda x: -x, 0.0, optax.sgd(1.0)), 100_000, observe={"x": lambda run: run.params})
    np.testing.assert_array_equal(history.x, np.arange(100_001))


def test_zero_steps_record_the_start():
    history, final = trajectory(Run(lambda x: x**2, 3.0, optax.sgd(0.1)), 0)
    assert (history.loss.values.tolist(), float(final.params)) == ([9], 3)


def test_tiny_gradients_keep_their_norm():
    history, _ = trajectory(Run(lambda x: x @ x / 2, jnp.array([3e-25, 4e-25]), optax.sgd(0.1)), 0)
    np.testing.assert_allclose(history.grad_norm, [5e-25], rtol=1e-6)


@pytest.mark.full
def test_an_equinox_model_trains_once_it_is_partitioned():
    model = eqx.nn.MLP(2, "scalar", 4, 1, key=jax.random.key(0))
    with pytest.raises(TypeError, match=r"activation.*partition"):
        Run(lambda m: m(jnp.ones(2)), model, optax.sgd(0.1))
    params, static = eqx.partition(model, eqx.is_array)
    history, _ = trajectory(Run(lambda p: (eqx.combine(p, static)(jnp.ones(2)) - 3) ** 2, params, optax.lbfgs()), 10)
    assert history.loss[-1] < 1e-8 < history.loss[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"every": 0}, "every"),
        ({"observe": {"loss": lambda run: 0.0}}, "name of"),
        ({"observe": {"x": Max(lambda run: run.params)}}, "plain function"),
    ],
)
def test_bad_input_names_its_cause(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        trajectory(Run(lambda x: x**2, 1.0, optax.sgd(0.1)), 3, **options)
