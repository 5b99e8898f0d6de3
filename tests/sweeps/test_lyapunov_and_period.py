import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from all_optimizers import OPTIMIZERS

import cgd_jax
from cgd_jax import Lyapunov, Period, Run

OBSERVE = {"exponent": Lyapunov(), "period": Period()}


def watch(make_run, steps, **axes):
    return cgd_jax.sweep(make_run, axes, steps, observe=OBSERVE)


def double_well(a):
    return Run(lambda w: (w**2 - a) ** 2 / 4, 0.5, optax.sgd(1.0))


def residuals(a, steps):
    """The late values of z = w² − a, from its own map."""
    z, late = 0.25 - a, []
    for _ in range(steps):
        late.append(z := z * ((z + a) * (z - 2) + 1))
    return np.array(late[steps // 2 :])


def test_the_route_to_chaos_has_its_published_periods_and_exponents(dtype):
    a = np.array([0.3, 0.99, 1.01, 1.23, 1.24, 1.292, 1.45, 1.9, 2.05])
    result = watch(double_well, 40_000, a=a)
    np.testing.assert_array_equal(result.period, [1, 1, 2, 2, 4, 8, np.nan, np.nan, np.nan])
    z, a = residuals(a[:-1], 40_000), a[:-1]
    errors = abs(result.exponent[:-1] - np.log(abs(3 * z**2 + 2 * (a - 2) * z + 1 - 2 * a)).mean(0))
    assert errors[:6].max() < 2e-4 and errors[6:].max() < 0.02
    assert np.isnan(result.exponent[-1])


def test_a_period_is_never_wrong_however_short_the_run(dtype):
    a = np.r_[np.linspace(0.02, 1.28, 300), np.linspace(0.995, 1.005, 50), np.linspace(1.23, 1.24, 50)]
    truth = np.select([a < 1, a < 5**0.5 - 1], [1, 2], 4)
    for steps in (0, 3, 20, 100, 333, 2000):
        period = watch(double_well, steps, a=a).period.values
        assert (np.isnan(period) | (period == truth)).all()
    assert (period == truth)[:300].mean() > 0.97


def test_chaos_has_no_period_and_a_cycle_no_positive_exponent(dtype):
    result = watch(double_well, 4000, a=np.linspace(1.3, 2, 400))
    assert (result.exponent.where(result.period > 0) > 0.005).sum() == 0
    assert (result.exponent > 0.1).sum() > 300 and (result.period > 2).sum() > 5


def test_a_run_that_begins_on_an_unstable_cycle_has_its_period_and_its_exponent():
    result = watch(lambda eta: Run(lambda x: x**4, 1.0, optax.sgd(eta)), 200, eta=[0.5])
    assert result.period == 2 and result.exponent.item() == pytest.approx(np.log(5))


def test_the_heavy_ball_s_exponent_and_period_count_its_momentum(dtype):
    def make_run(eta, beta):
        # The injected rates are constants of the state, whose own exponent would be zero.
        return Run(lambda x: x**2 / 2, 1.0, optax.inject_hyperparams(optax.sgd)(eta, momentum=beta))

    result = watch(make_run, 3000, eta=[0.02, 1.0, 2.0], beta=[0.0, 0.5, 1.0])
    for eta, beta in [(0.02, 0.0), (0.02, 0.5), (1.0, 0.5), (2.0, 0.5), (1.0, 1.0)]:
        radius = abs(np.roots([1, eta - 1 - beta, beta])).max()
        assert float(result.exponent.sel(eta=eta, beta=beta)) == pytest.approx(np.log(radius), abs=1e-3)
    assert result.exponent.sel(eta=1.0, beta=0.0) == -np.inf
    # At η = 1 and β = 1 the parameter goes 1, 0, −1, −1, 0, 1, and so comes back after five steps too.
    np.testing.assert_array_equal(result.period, [[1, 1, np.nan], [1, 1, 6], [2, 1, 4]])


@pytest.mark.full
def test_adam_s_exponent_is_that_of_two_nearby_runs_despite_an_unused_parameter(float64):
    def make_run(shift):
        params = {"used": jnp.array([0.5 + shift, -0.3]), "unused": jnp.ones(2)}
        return Run(lambda p: jnp.sum((p["used"] ** 2 - 1) ** 2) + p["used"].prod(), params, optax.adam(0.5, 0.3, 0.6))

    exponent = watch(make_run, 4000, shift=np.linspace(0, 0.01, 8)).exponent.mean()
    run = make_run(0.0)

    def step(state):
        after = cgd_jax.run.take_step(Run(run.loss_fn, state[0], run.optimizer, opt_state=state[1])).run
        return after.params, after.opt_state

    def pair_step(pair, _):
        state, twin = map(step, pair)
        gap = jnp.linalg.norm(twin[0]["used"] - state[0]["used"]) / 1e-9
        return (state, jax.tree.map(lambda a, b: (a + (b - a) / gap).astype(a.dtype), state, twin)), jnp.log(gap)

    pair = [(each.params, each.opt_state) for each in (run, make_run(1e-9))]
    growth = jax.lax.scan(pair_step, tuple(pair), length=20_000)[1].mean()
    assert growth > 0.05 and float(exponent) == pytest.approx(float(growth), abs=0.02)


def test_parameters_at_rest_have_period_1_while_adam_s_second_moment_still_decays():
    assert watch(lambda eta: Run(lambda x: x**2, 1.0, optax.adam(eta)), 600, eta=[0.05]).period == 1


def test_with_minibatches_the_exponent_is_the_mean_log_of_the_contractions():
    curvatures = jnp.asarray(np.random.default_rng(0).choice([1.0, 3.0], 600))

    def make_run(eta):
        draw = lambda key, step: curvatures[step - 1000]
        return Run(lambda x, h: h * (x - h) ** 2 / 2, 0.0, optax.sgd(eta), batch_fn=draw, step=1000)

    result = watch(make_run, 600, eta=[0.2, 0.8])
    contractions = abs(1 - np.outer([0.2, 0.8], curvatures[300:]))
    np.testing.assert_allclose(result.exponent, np.log(contractions).mean(1), rtol=1e-5)
    assert result.period.isnull().all()


def test_the_exponent_follows_a_stopped_target_and_a_custom_gradient():
    @jax.custom_vjp
    def double(x):
        return 2 * x

    double.defvjp(lambda x: (double(x), None), lambda _, g: (g,))  # half of the true derivative

    def loss(x):
        target = jax.lax.scan(lambda x, _: (jax.jit(jax.lax.stop_gradient)(x) / 2, None), x, length=1)[0]
        return (double(x) - target) ** 2 / 2  # The gradient is 1.5x.

    result = watch(lambda eta: Run(loss, 1.0, optax.sgd(eta)), 100, eta=[0.2, 1.0])
    np.testing.assert_allclose(result.exponent, np.log([0.7, 0.5]), rtol=1e-5)


def test_what_only_looks_settled_has_no_period(dtype):
    def make_run(eta, y):
        return Run(lambda p: p[0] ** 2 - 0.01 * p[1] ** 2, jnp.array([1.0, y]), optax.sgd(eta))

    # The first rate is too small to get anywhere. With the others, a tiny y is leaving a saddle.
    result = watch(make_run, 600, eta=[1e-6, 0.25, 1.0], y=[0.0, 1e-25])
    np.testing.assert_array_equal(result.period, [[np.nan] * 2, [1, np.nan], [2, np.nan]])
    np.testing.assert_allclose(result.exponent[1:, 0], np.log([1.005, 1.02]), atol=2e-3)


def test_half_precision_parameters_get_full_precision_results():
    result = watch(lambda eta: Run(lambda x: x**2, jnp.bfloat16(1), optax.sgd(eta)), 400, eta=[0.25, 1.0])
    np.testing.assert_allclose(result.exponent, [np.log(0.5), 0], atol=1e-6)
    assert result.period.values.tolist() == [1, 2]


@pytest.mark.parametrize("name", ["adafactor", "lbfgs", "noisy_sgd", "opaque sam", "accumulated sam", "sophia"])
def test_optimisers_with_counters_keys_and_line_searches_can_be_watched(name):
    def watched(params):
        run = Run(lambda x: jnp.sum(x**4), params, OPTIMIZERS[name](0.1))
        return [each.result(each.update(each.init(run, jnp.int32(8)), run), run) for each in OBSERVE.values()]

    assert [(each.shape, each.dtype) for each in jax.eval_shape(watched, jnp.ones(3))] == [((), jnp.float32)] * 2


def test_bad_settings_are_refused_by_name():
    with pytest.raises(ValueError, match="burn_in is a share"):
        Lyapunov(burn_in=100)
    with pytest.raises(ValueError, match="longest"):
        Period(longest=0)
