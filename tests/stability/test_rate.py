"""Critical learning rates and gain design, against closed forms and against runs."""

import math
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import cgd_jax
from cgd_jax import MatrixGain, Run, cgd, critical_learning_rate, design_gains, step_stability
from cgd_jax.run import take_step

heavy_ball = lambda rate: optax.sgd(rate, momentum=0.9)


def bowl(curvatures):
    curvatures = jnp.array(curvatures)
    return lambda x: jnp.sum(curvatures * x**2) / 2


@pytest.mark.parametrize(
    ("make_optimizer", "expected"),
    [
        (optax.sgd, 2 / 4),
        (heavy_ball, 2 * 1.9 / 4),
        (lambda rate: optax.sgd(rate, 0.9, nesterov=True), 2 * 1.9 / (2.8 * 4)),
        (lambda rate: cgd(rate, 0.3, 0.5), 2 / 3.5),
        (lambda rate: cgd(rate, 0.0, jnp.array([3.5, 0.0])), 2 / 1),
        (lambda rate: cgd(rate, 0.0, 4 * rate), 1 / 4),  # the gain outgrows λmin before the step overshoots
        (lambda rate: optax.chain(optax.add_decayed_weights(0.5), heavy_ball(rate)), 2 * 1.9 / 4.5),
        (lambda rate: cgd(rate, 0.3, 0.6, setpoint=cgd_jax.Trailing(0.5)), 2 / (4 - 2 * 0.6 / 1.5)),
        (optax.inject_hyperparams(optax.sgd), 2 / 4),
        (optax.optimistic_gradient_descent, 2 / (3 * 4)),
        (optax.rmsprop, 2 * 1e-8**0.5 / 4),
    ],
)
def test_critical_rates_match_their_closed_forms(dtype, make_optimizer, expected):
    rate = critical_learning_rate(make_optimizer, bowl([4.0, 1.0]), jnp.zeros(2))
    assert rate == pytest.approx(expected, rel=3e-5 if dtype is np.float32 else 1e-12)


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_the_rate_follows_the_scale_of_the_loss(scale):
    rate = critical_learning_rate(heavy_ball, bowl([4 * scale, 0.0]), jnp.zeros(2))
    assert rate * scale == pytest.approx(0.95, rel=1e-5)


def test_make_optimizer_may_need_a_python_number():
    rate = critical_learning_rate(lambda rate: optax.sgd(math.sqrt(rate)), bowl([4.0, 1.0]), jnp.zeros(2))
    assert rate == pytest.approx(0.25, rel=1e-5)
    assert pickle.loads(pickle.dumps(rate)).reason == rate.reason


@pytest.mark.parametrize(
    ("make_optimizer", "curvatures", "at", "expected", "reason"),
    [
        (optax.sgd, [4.0, 0.0], 0.0, 0.5, "grow above"),
        (optax.sgd, [0.0, 0.0], 0.0, np.inf, "No rate amplifies"),
        (optax.sgd, [4.0, -1.0], 0.0, 0.0, "saddle"),
        (heavy_ball, [4.0, -1e-3], 0.0, 0.0, "saddle"),
        (optax.sgd, [-4.0, -1.0], 1.0, 0.0, "maximum"),
        (optax.sgd, [4.0, -1.0], 1.0, 0.5, "gradient is not zero"),
        (lambda rate: optax.chain(optax.clip(1e-2), optax.sgd(rate)), [4.0, 1.0], 1.0, 0.5, "gradient is not zero"),
        (lambda rate: cgd(rate, 0.0, 0.1), [4.0, 0.0], 0.0, 0.0, "pushes outward"),
        (lambda rate: cgd(rate, 0.0, -2.0), [4.0, -1.0], 0.0, 1 / 3, "grow above"),
        (lambda rate: cgd(rate, 0.0, jnp.array([0.0, 2.0])), [4.0, 1.0], 1.0, 0.0, "pushes outward"),
        (lambda rate: optax.sgd(-rate), [4.0, 1.0], 1.0, 0.0, "pushes outward"),
    ],
)
def test_flat_directions_saddles_and_slopes(make_optimizer, curvatures, at, expected, reason):
    rate = critical_learning_rate(make_optimizer, bowl(curvatures), jnp.full(2, at))
    assert rate == pytest.approx(expected, rel=1e-5, abs=0)
    assert reason in rate.reason


@pytest.mark.parametrize(
    ("make_optimizer", "loss", "reason"),
    [
        (optax.adam, jnp.square, "diagnose"),
        (optax.rmsprop, jnp.square, "diagnose"),
        (lambda rate: optax.sgd(optax.cosine_decay_schedule(rate, 100)), jnp.square, "schedule"),
        (optax.sign_sgd, jnp.square, "jump"),
        (optax.rprop, jnp.square, "size of the gradient"),
        (optax.sgd, lambda x: jnp.sqrt(x - 1), "not finite"),
    ],
)
def test_without_one_limit_the_rate_is_nan_and_says_why(make_optimizer, loss, reason):
    with pytest.warns(cgd_jax.InconclusiveWarning, match=reason):
        assert math.isnan(critical_learning_rate(make_optimizer, loss, 1.0))


@pytest.mark.parametrize(
    ("make_optimizer", "reason"),
    [
        (optax.adagrad, "never forgets"),
        (lambda rate: optax.chain(optax.scale_by_rss(), heavy_ball(rate)), "never forgets"),
        (lambda rate: optax.rmsprop(rate, initial_scale=1.0), "changes with time"),
        (optax.contrib.schedule_free_sgd, "changes with time"),
    ],
)
def test_a_step_that_changes_with_time_has_no_limit_even_at_the_minimum(make_optimizer, reason):
    with pytest.warns(cgd_jax.InconclusiveWarning, match=reason):
        assert math.isnan(critical_learning_rate(make_optimizer, bowl([4.0, 1.0]), jnp.zeros(2)))


def test_a_trailing_setpoint_that_lags_too_far_sets_the_limit():
    """Stability needs ηk₂ < a as well as no overshoot."""
    make = lambda rate: cgd(rate, 0.0, 2.0, setpoint=cgd_jax.Trailing(0.5))
    assert critical_learning_rate(make, bowl([4.0, 0.0]), jnp.ones(2)) == pytest.approx(0.25, rel=1e-3)


def moving_target(size):
    return lambda w: jnp.sum((w - jax.lax.stop_gradient(0.9 * jnp.roll(w, 1))) ** 2) / 2, jnp.zeros(size)


def test_a_moving_target_is_judged_by_its_complex_eigenvalues(dtype):
    modes = 1 - 0.9 * np.exp(2j * np.pi * np.arange(3) / 3)
    rate = critical_learning_rate(optax.sgd, *moving_target(3))
    assert rate == pytest.approx(np.min(2 * modes.real / abs(modes) ** 2), rel=1e-4)
    assert "stop_gradient" in rate.reason
    rate = critical_learning_rate(heavy_ball, *moving_target(3))
    verdicts = [step_stability(heavy_ball(factor * rate), *moving_target(3)).verdict for factor in (0.98, 1.02)]
    assert verdicts == ["asymptotically_stable", "unstable"]


def test_what_needs_a_symmetric_hessian_refuses_a_moving_target():
    with pytest.warns(cgd_jax.InconclusiveWarning, match="not symmetric"):
        assert math.isnan(critical_learning_rate(optax.sgd, *moving_target(3000)))
    for function in (lambda *problem: design_gains(*problem, 0.1), cgd_jax.remark2_gains):
        with pytest.raises(ValueError, match="not symmetric"):
            function(*moving_target(3))


@pytest.mark.parametrize("size", [4, 3000], ids=["dense", "matrix_free"])
def test_groups_with_their_own_rates(size):
    """The flatter group sets the limit, since its rate is ten times the other's."""
    sharp, flat = bowl(np.r_[4.0, np.linspace(-0.1, 3, size)]), bowl(np.r_[1.0, np.linspace(0, 0.7, size)])
    make = lambda rate: optax.partition({"a": heavy_ball(rate), "b": optax.sgd(10 * rate)}, {"a": "a", "b": "b"})
    params = {"a": jnp.ones(size + 1), "b": jnp.ones(size + 1)}
    assert critical_learning_rate(make, lambda p: sharp(p["a"]) + flat(p["b"]), params) == pytest.approx(0.2, rel=1e-4)


@pytest.mark.full
def test_masked_decay_and_frozen_parameters_agree_with_the_dense_jacobian(monkeypatch):
    monkeypatch.setattr("cgd_jax.stability.critical_rate._PREFER_DENSE_UP_TO", 0)
    loss, center = random_problem(0, np.linspace(0.1, 2, 12) ** 2)
    params = dict(zip("abc", jnp.split(center, [4, 8]), strict=True))
    joined = lambda p: loss(jnp.concatenate([p["a"], p["b"], p["c"]]))

    def make(rate):
        decayed = optax.chain(optax.add_decayed_weights(2.0), heavy_ball(rate))
        groups = {"a": decayed, "b": optax.sgd(rate, 0.5, nesterov=True), "c": optax.set_to_zero()}
        return optax.partition(groups, {name: name for name in groups})

    rate = critical_learning_rate(make, joined, params)
    assert step_stability(make(0.9995 * rate), joined, params).linear_verdict == "stable"
    assert step_stability(make(1.0005 * rate), joined, params).linear_verdict == "unstable"


def test_a_large_coupled_optimiser_gets_a_reason():
    centered = lambda rate: optax.chain(optax.stateless(lambda g, _: g - g.mean() / 2), optax.sgd(rate))
    with pytest.warns(cgd_jax.InconclusiveWarning, match="limited to 1,024"):
        assert math.isnan(
            critical_learning_rate(centered, bowl(np.r_[4.0, 1.0, np.linspace(2, 3, 3000)]), jnp.ones(3002))
        )


def test_a_saddle_is_seen_without_a_dense_hessian():
    assert critical_learning_rate(optax.sgd, bowl(np.r_[4.0, -0.05, np.linspace(0, 3, 3000)]), jnp.zeros(3002)) == 0


@jax.default_matmul_precision("highest")
@pytest.mark.full
def test_a_trained_equinox_model_loses_stability_at_the_critical_rate():
    params, static = eqx.partition(
        eqx.nn.MLP(3, "scalar", 24, 1, jnp.tanh, key=jax.random.key(0)), eqx.is_inexact_array
    )
    x = jax.random.normal(jax.random.key(1), (6, 3))
    loss = lambda p: jnp.mean((jax.vmap(eqx.combine(p, static))(x) - jnp.sin(x[:, 0])) ** 2)
    trained = cgd_jax.trajectory(Run(loss, params, heavy_ball(0.1)), 150)[1].params
    rate = critical_learning_rate(heavy_ball, loss, trained)
    make_run = lambda factor: Run(loss, trained, heavy_ball(factor * rate))
    peak = cgd_jax.sweep(
        make_run, {"factor": [0.98, 1.02]}, 300, observe={"peak": cgd_jax.Max(lambda r: loss(r.params))}
    )
    assert peak.peak[0] < 1e-5 < 1e-3 < peak.peak[1]


@pytest.mark.parametrize(
    "arguments",
    [(optax.sgd(0.1), jnp.square, 0.0), (lambda rate: optax.sgd, jnp.square, 0.0), (jnp.square, 0.0, optax.sgd)],
)
def test_a_wrong_maker_or_order_is_named(arguments):
    with pytest.raises(TypeError, match="function of the rate"):
        critical_learning_rate(*arguments)


def random_problem(seed, curvatures):
    rng = np.random.default_rng(seed)
    axes = np.linalg.qr(rng.normal(size=(len(curvatures),) * 2))[0]
    matrix, center = jnp.asarray(axes @ np.diag(curvatures) @ axes.T), jnp.asarray(rng.normal(size=len(curvatures)))
    return lambda x: (x - center) @ matrix @ (x - center) / 2, center


@pytest.mark.parametrize("seed", range(4))
def test_the_predicted_interval_is_the_measured_one(float64, seed):
    rng = np.random.default_rng(seed)
    loss, center = random_problem(seed, rng.uniform(-1, 4, 3))
    rates, gains = np.linspace(0.15, 1.5, 12), np.linspace(-8, 3, 23)
    make_run = lambda eta, k2: Run(loss, center + 1e-3, cgd(eta, 0.2, k2, setpoint=center))
    measured = cgd_jax.sweep(make_run, {"eta": rates, "k2": gains}, 6000).outcome == "converged"

    designs = [design_gains(loss, center, rate) for rate in rates]
    low, high = np.array([design.interval or (np.inf, np.inf) for design in designs]).T[..., None]
    clear = rates[:, None] * np.minimum(abs(gains - low), abs(gains - high)) > 0.01  # else too slow to settle
    np.testing.assert_array_equal(measured.values[clear], ((low < gains) & (gains < high))[clear])
    assert clear.mean() > 0.9
    assert 10 < measured.sum() < measured.size - 10


def test_the_fastest_gain_beats_its_neighbours(dtype):
    loss, center = random_problem(0, [4.0, 2.0, 1.0])
    design = design_gains(loss, center, 0.6)
    assert (design.k2, design.spectral_radius) == pytest.approx((2.5 - 1 / 0.6, 0.9), rel=1e-5)
    assert (design.feasible, design.is_minimum) == (True, True)
    assert step_stability(design.optimizer(), loss, center).spectral_radius == pytest.approx(0.9, rel=1e-5)
    for change in (-0.01, 0.01):
        assert step_stability(cgd(0.6, 0.0, design.k2 + change, setpoint=center), loss, center).spectral_radius > 0.905


def test_a_matrix_gain_takes_one_step_where_no_scalar_is_stable(dtype):
    loss, center = random_problem(1, [4.0, 2.0, 1.0])
    design = design_gains(loss, center, 5.0)
    assert (design.interval, design.feasible, type(design.k2)) == (None, True, MatrixGain)
    with jax.default_matmul_precision("highest"):
        after = take_step(Run(loss, center + 1, design.optimizer())).run
    np.testing.assert_allclose(after.params, center, atol=200 * np.finfo(dtype).eps)


@pytest.mark.full
@pytest.mark.parametrize("size", [0, 3000], ids=["dense", "matrix_free"])
@pytest.mark.parametrize(
    ("lowest", "at", "feasible", "is_minimum"),
    [(1.0, 0.0, True, True), (-1.0, 0.0, True, False), (0.0, 0.0, True, None), (1.0, 0.1, False, False)],
)
def test_the_design_says_when_the_setpoint_is_not_a_minimum(size, lowest, at, feasible, is_minimum):
    design = design_gains(bowl(np.r_[4.0, lowest, np.linspace(2, 3, size)]), jnp.full(size + 2, at), 0.25)
    assert design.interval == pytest.approx((-4, lowest), abs=1e-4)
    assert (design.feasible, design.is_minimum) == (feasible, is_minimum)
    assert ("not a minimum" in design.reason) == (is_minimum is False)


@pytest.mark.parametrize("side", [1e-8, -1e-8])
def test_a_point_just_beside_a_valley_of_minima_is_not_called_a_saddle(float64, side):
    assert design_gains(lambda x: (x[0] * x[1] - 1) ** 2, jnp.array([1.0, 1.0 + side]), 0.1).is_minimum is None


def test_gains_for_a_hessian_that_is_not_finite_are_nan():
    design = design_gains(jnp.sqrt, 0.0, 0.1)
    assert math.isnan(design.k2) and not design.feasible and "not finite" in design.reason
    with pytest.warns(cgd_jax.InconclusiveWarning, match="not finite"):
        assert math.isnan(cgd_jax.remark2_gains(jnp.sqrt, 0.0)[1])


def test_no_matrix_gain_is_offered_for_a_large_model():
    design = design_gains(bowl(np.r_[4.0, 1.0, np.linspace(2, 3, 3000)]), jnp.zeros(3002), 1.0)
    assert (design.feasible, design.spectral_radius) == (False, pytest.approx(1.5, rel=1e-4))
    assert "limited to 2,048" in design.reason


@pytest.mark.parametrize("rate", [0.0, -1.0, np.nan, [0.1, 0.2], optax.constant_schedule(0.1)])
def test_a_design_needs_one_positive_rate(rate):
    with pytest.raises(ValueError, match="learning_rate"):
        design_gains(jnp.square, 0.0, rate)
