"""Verdicts on one optimiser step."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import cgd_jax
from cgd_jax import Run, cgd, step_stability

ellipse = cgd_jax.problems.TOY_PROBLEMS["ellipse"].loss
HESSIAN = np.diag([4.0, 1.0])


def test_the_jacobian_of_heavy_ball_includes_its_momentum(dtype):
    result = step_stability(optax.sgd(0.1, momentum=0.9), ellipse, jnp.zeros(2))
    one = np.eye(2)
    np.testing.assert_allclose(
        result.jacobian, np.block([[one - 0.1 * HESSIAN, -0.09 * one], [HESSIAN, 0.9 * one]]), 1e-6
    )
    assert result.spectral_radius == pytest.approx(0.9**0.5)
    assert (result.verdict, result.residual) == ("asymptotically_stable", 0)


def test_the_jacobian_of_cgd_has_both_gains_and_the_minimum_is_not_its_fixed_point(dtype):
    result = step_stability(cgd(0.4, 0.1, 0.1), lambda x: (x - 3) ** 2, 3.0)
    assert result.jacobian.item() == pytest.approx(1 - 0.4 * (2 - 2 * 0.1 * 3 - 0.1))
    assert (result.verdict, result.residual) == ("not_an_equilibrium", pytest.approx(0.48))
    assert step_stability(cgd(0.4, 0.1, 0.1), lambda x: (x - 3) ** 2, 4.0).verdict == "asymptotically_stable"


def test_constant_state_is_no_part_of_the_jacobian():
    injected = optax.apply_if_finite(optax.inject_hyperparams(optax.sgd)(0.1, momentum=0.9), 3)
    result = step_stability(injected, ellipse, jnp.zeros(2))
    assert (result.jacobian.shape, result.verdict) == ((4, 4), "asymptotically_stable")


def test_the_given_state_sets_the_hyperparameters():
    optimizer = optax.inject_hyperparams(optax.sgd)(0.1)
    state = optax.tree.set(optimizer.init(jnp.zeros(2)), learning_rate=0.6)
    assert step_stability(optimizer, ellipse, jnp.zeros(2), opt_state=state).verdict == "unstable"


@pytest.mark.parametrize("sign", [1, -1])
def test_on_the_boundary_the_linearisation_decides_nothing(dtype, sign):
    result = step_stability(optax.sgd(1.0), lambda x: x**2 + sign * x**4, 0.0)
    assert (result.linear_verdict, result.verdict, result.jordan_blocks) == ("stable", "inconclusive", {-1: (1,)})


@pytest.mark.parametrize("scale", [1e-8, 1e8])
@pytest.mark.parametrize(("rate", "verdict"), [(0.949, "asymptotically_stable"), (0.951, "unstable")])
def test_the_verdict_does_not_depend_on_the_scale_of_the_loss(scale, rate, verdict):
    assert step_stability(optax.sgd(rate / scale, 0.9), lambda x: scale * ellipse(x), jnp.zeros(2)).verdict == verdict


def test_an_update_too_small_to_change_a_float32_parameter_still_counts():
    loss = lambda x: (x - 1) ** 2
    assert step_stability(optax.sgd(1e-10), loss, 1.0).verdict == "asymptotically_stable"
    assert step_stability(optax.sgd(1e-10), loss, 2.0).verdict == "not_an_equilibrium"


@pytest.mark.parametrize(("rate", "verdict"), [(0.1, "inconclusive"), (0.9, "unstable")])
def test_a_valley_of_minima_is_inconclusive_unless_the_step_overshoots(dtype, rate, verdict):
    result = step_stability(optax.sgd(rate, 0.5), lambda x: (x[0] * x[1] - 1) ** 2 / 2, jnp.array([3.0, 1 / 3]))
    assert (result.verdict, result.jordan_blocks) == (verdict, {1: (1,)})


@pytest.mark.parametrize("power", [3, 4])
@pytest.mark.parametrize("side", [1e-7, -1e-7])
def test_curvature_just_beside_a_flat_point_proves_nothing(float64, power, side):
    assert step_stability(optax.sgd(0.1), lambda x: x**power, side).verdict == "inconclusive"


def test_a_constant_slope_is_not_an_equilibrium():
    assert step_stability(optax.sgd(1e-3), lambda x: x[0] ** 2 + x[1], jnp.zeros(2)).verdict == "not_an_equilibrium"


def test_the_end_of_a_converged_run_is_an_equilibrium(dtype):
    loss = lambda x: jnp.sum(jnp.cosh(x - jnp.array([30.0, -0.7])))
    _, run = cgd_jax.trajectory(Run(loss, jnp.array([31.0, 0.0]), optax.sgd(0.1, 0.8)), 400)
    assert (
        step_stability(run.optimizer, run.loss_fn, run.params, opt_state=run.opt_state).verdict
        == "asymptotically_stable"
    )


@pytest.mark.parametrize(
    ("optimizer", "reason"),
    [
        (optax.adam(0.1), "step counter"),
        (optax.sgd(optax.piecewise_constant_schedule(0.1, {10_000: 100.0})), "step counter"),
        (optax.sgd(optax.linear_schedule(0.0, 1.0, 10)), "step counter"),
        (optax.MultiSteps(optax.sgd(0.1), 2), "step counter"),
        (optax.sgd(0.1, 0.9, accumulator_dtype=jnp.bfloat16), "half precision"),
        (optax.polyak_sgd(), "loss's value"),
        (optax.lion(1e-5, weight_decay=1.0), "jump or a kink"),
    ],
)
def test_a_step_that_is_no_fixed_smooth_map_is_inconclusive(optimizer, reason):
    result = step_stability(optimizer, ellipse, jnp.zeros(2))
    assert result.verdict == "inconclusive"
    assert reason in result.reason


@pytest.mark.parametrize("loss", [lambda x: x**2 - 9 * jax.nn.relu(x) ** 2, lambda x: jnp.linalg.norm(x[None]) ** 2])
def test_a_loss_that_is_not_twice_differentiable_is_inconclusive(loss):
    assert step_stability(optax.sgd(0.1), loss, 0.0).verdict == "inconclusive"


def test_half_precision_and_its_state_are_widened():
    optimizer, params = optax.sgd(0.1, 0.9), {"w": jnp.zeros(2, jnp.bfloat16), "unused": None}
    result = step_stability(optimizer, lambda p: ellipse(p["w"]), params, opt_state=optimizer.init(params))
    assert result.spectral_radius == pytest.approx(0.9**0.5)


def test_a_large_model_and_a_foreign_state_are_refused():
    with pytest.raises(ValueError, match="critical_learning_rate"):
        step_stability(optax.sgd(0.1), jnp.sum, jnp.zeros(10**6))
    with pytest.raises(ValueError, match="opt_state must be a pytree like the state"):
        step_stability(optax.sgd(0.1), ellipse, jnp.zeros(2), opt_state=optax.adam(0.1).init(jnp.zeros(2)))


@pytest.mark.parametrize(
    ("a", "verdict"), [(1.1, "asymptotically_stable"), (1.23, "asymptotically_stable"), (1.24, "unstable")]
)
def test_a_two_cycle_is_stable_until_its_period_doubles(dtype, a, verdict):
    """z = w² − a moves as z((z + a)(z − 2) + 1), whose 2-cycle is stable for 1 < a < √5 − 1."""
    a, cycle = dtype(a), (1 - a + np.array([1, -1]) * np.sqrt((a - 1) * (a + 3))) / 2
    result = step_stability(optax.sgd(1.0), lambda w: (w**2 - a) ** 2 / 4, dtype(np.sqrt(cycle[0] + a)), period=2)
    assert result.verdict == verdict
    assert ("period has doubled" in result.reason) == (verdict == "unstable")
    multiplier = np.prod(3 * cycle**2 + 2 * (a - 2) * cycle + 1 - 2 * a)
    assert result.jacobian.item() == pytest.approx(multiplier, abs=1e-4)


def test_the_balanced_cycle_of_a_product_is_a_cycle_of_two_steps_and_of_no_odd_number():
    rate, loss = 1.1, lambda p: (p[0] * p[1] - 1) ** 2 / 2
    point = jnp.full(2, np.sqrt(np.roots([1, -1 - 1 / rate, 1 / rate**2])[0]))
    verdicts = [step_stability(optax.sgd(rate), loss, point, period=period).verdict for period in (1, 2, 3, 4)]
    assert verdicts == ["not_an_equilibrium", "asymptotically_stable"] * 2


def test_a_cycle_includes_the_momentum(float64):
    optimizer, loss = optax.sgd(1.65, 0.5), lambda w: (w**2 - 1) ** 2 / 4
    _, run = cgd_jax.trajectory(Run(loss, 1.05, optimizer), 500)
    assert (
        step_stability(optimizer, loss, run.params, opt_state=run.opt_state, period=2).verdict
        == "asymptotically_stable"
    )
    assert "no such cycle" in step_stability(optimizer, loss, run.params, period=2).reason
    with pytest.raises(ValueError, match="period must be at least 1"):
        step_stability(optimizer, loss, 1.0, period=0)


@pytest.mark.parametrize("monitored", [lambda tx: optax.chain(cgd_jax.track_sharpness(), tx), cgd_jax.track_edge])
def test_a_monitor_changes_no_answer(monitored):
    make = lambda rate: monitored(optax.sgd(rate, 0.5))
    plain, watched = (step_stability(tx, ellipse, jnp.zeros(2)) for tx in (optax.sgd(0.8, 0.5), make(0.8)))
    assert watched.jacobian.tolist() == plain.jacobian.tolist()
    assert watched.reason == plain.reason
    assert cgd_jax.critical_learning_rate(make, ellipse, jnp.zeros(2)) == pytest.approx(0.75, rel=1e-5)
    reports = [str(cgd_jax.diagnose(Run(ellipse, jnp.ones(2), tx))) for tx in (optax.sgd(0.8, 0.5), make(0.8))]
    assert reports[0] == reports[1]


@pytest.mark.parametrize(("rate", "verdict"), [(1.15, "asymptotically_stable"), (1.16, "unstable")])
def test_a_trailing_setpoint_is_part_of_the_state(rate, verdict):
    optimizer = cgd(rate, 0.2, 0.2, setpoint=cgd_jax.Trailing(0.5))
    result = step_stability(optimizer, lambda x: (x - 5) ** 2, 5.0)
    assert (result.verdict, result.jacobian.shape) == (verdict, (2, 2))
