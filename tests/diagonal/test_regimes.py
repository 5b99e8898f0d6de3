import json
from pathlib import Path

import jax
import numpy as np
import pytest

import cgd_jax
from cgd_jax import diagonal
from cgd_jax.diagonal import Regime

CASES = json.loads((Path(__file__).parents[1] / "data" / "diagonal_one_sample.json").read_text())["cases"]
DEFAULTS = {"x": 0.5, "mu": 1.0, "alpha": 0.01}


def run(**inputs):
    return diagonal.one_sample(**DEFAULTS | inputs)


def names(result):
    return [Regime(label).name for label in result.regime.values.ravel()]


@pytest.mark.parametrize("case", CASES, ids=[case["name"] for case in CASES])
def test_runs_match_fifty_digit_references_without_the_float64_flag(case):
    with jax.enable_x64(False):
        result = diagonal.one_sample(**case["inputs"])
    expected = dict(case["outputs"])
    regime = expected.pop("regime")
    assert names(result) == [regime]
    for name, value in expected.items():
        np.testing.assert_allclose(result[name], value, rtol=0, atol=1 if name == "steps_to_tol" else 1e-9)
    for name in {"t0", "t_conv", "steps_to_tol", "period"} - expected.keys() if regime != "chaotic" else ():
        assert np.isnan(result[name])


@pytest.mark.parametrize(
    ("inputs", "regime"),
    [
        ({"alpha": 1e-12, "eta": 0.1, "steps": 180}, "undecided"),  # flat, with r = −1
        ({"alpha": 1e-12, "eta": 0.1, "steps": 600}, "gf"),
        ({"alpha": 1e-30, "eta": 1.1, "steps": 2000}, "undecided"),  # looks periodic
        ({"alpha": 1e-30, "eta": 1.1, "steps": 6000}, "eos_sustained"),
        ({"alpha": 1e-30, "eta": 1.5, "steps": 300}, "undecided"),  # looks chaotic
        ({"alpha": 1e-30, "eta": 1.5, "steps": 3000}, "eos_sustained"),
        ({"alpha": 1e-200, "eta": 1.5, "steps": 2500}, "undecided"),  # chaos that a growing weight will end
        ({"eta": 1.1, "steps": 1800}, "undecided"),  # r repeats to 1e-9, but only because it is almost zero
        ({"x": 1e-9, "eta": 1.1, "steps": 2000}, "undecided"),  # a weight grows by 1e-10 a step
        ({"x": 0.908, "eta": 1.1, "steps": 400_000}, "eos_sustained"),
        ({"x": 0.910, "eta": 1.1, "steps": 400_000}, "periodic"),
        ({"alpha": 1e5, "mu": 1 / 3, "eta": 3.9e-11, "steps": 3000}, "undecided"),  # r is lost in rounding
    ],
)
def test_runs_that_simple_rules_mislabel(inputs, regime):
    assert names(run(**inputs)) == [regime]


def test_a_cycle_has_its_least_period_however_long_the_run():
    for steps in range(200, 1400, 37):
        period = run(x=0.0, eta=[1.1, 1.23, 1.26, 1.292], steps=steps).period.values
        assert (np.isnan(period) | (period == [2, 2, 4, 8])).all()
    assert period[[0, 2, 3]].tolist() == [2, 4, 8]


def test_regimes_follow_the_known_order_in_eta():
    result = run(eta=[0.5, 0.505, 0.885, 0.895, 0.99, 1.02, 2.6], steps=20_000)
    assert names(result) == ["gf", *["oscillating"] * 2, *["eos_transient"] * 2, "eos_sustained", "diverged"]


def test_a_grid_has_one_axis_for_each_array_and_agrees_with_single_runs():
    axes = {"x": [0.3, -2.0], "mu": [1.0, -0.5, 0.0], "eta": [0.2, 1.1], "alpha": [1e-3, 0.1]}
    grid = diagonal.one_sample(**axes, steps=3000)
    assert grid.beta.dims == (*axes, "feature")
    rng = np.random.default_rng(0)
    for _ in range(8):
        point = {name: rng.choice(values) for name, values in axes.items()}
        single = diagonal.one_sample(**point, steps=3000)
        for name in single.data_vars.keys() - {"lyapunov"}:
            np.testing.assert_allclose(
                grid[name].sel(point), single[name], atol=1e-9, err_msg=f"{name} at {point}", equal_nan=True
            )


@pytest.mark.parametrize("s", [1e-12, -1.0, 1e12])
def test_scaling_the_target_scales_beta_and_nothing_else(s):
    etas = np.array([0.3, 0.95, 1.1, 2.6])
    base, scaled = (
        run(eta=etas, steps=3000),
        run(mu=s, x=-0.5, alpha=0.01 * abs(s) ** 0.5, eta=etas / abs(s), steps=3000),
    )
    np.testing.assert_allclose(scaled.beta, base.beta * [s, -s], rtol=1e-8, equal_nan=True)
    for name in ("regime", "t0", "t_conv", "steps_to_tol", "peak_eta_sharpness"):
        np.testing.assert_allclose(scaled[name], base[name], rtol=1e-9, equal_nan=True)


def test_a_zero_target_needs_unequal_scales_to_move():
    still, moving = (run(mu=0.0, eta=1.0, alpha=0.1, scales=scales, steps=2000) for scales in [(1, 1), (2, 1)])
    assert (int(still.steps_to_tol), float(still.error)) == (0, 0.0)
    assert names(moving) == ["gf"]
    np.testing.assert_allclose(moving.beta, diagonal.gradient_flow_limit([1, 0.5], 0, alpha=0.1, scales=(2, 1)), 0.05)


@pytest.mark.parametrize(("mu", "alpha", "scales"), [(0.0, 0.01, (2, 1)), (0.0, 0.01, (1.2, 1)), (1.0, 1.0, (1, 1))])
def test_a_catapult_above_the_critical_rate_is_not_sustained(mu, alpha, scales):
    etas = np.array([1.01, 1.1, 1.3]) * diagonal.critical_rate([1, 0.5], mu, alpha=alpha, scales=scales)
    result = run(mu=mu, alpha=alpha, scales=scales, eta=etas, steps=3000)
    assert names(result) == ["eos_transient"] * 3
    assert ((result.steps_above_edge >= 1) & (result.steps_above_edge <= 4)).all()


def test_the_paper_s_regime_of_alternating_signs_is_that_of_a_limit_with_eta_sharpness_above_one():
    result = run(eta=np.linspace(0.05, 1.3, 26), steps=20_000).dropna("eta", subset=["steps_to_tol"])
    np.testing.assert_array_equal(result.t0.notnull(), result.final_eta_sharpness > 1)
    assert set(names(result.dropna("eta", subset=["t0"]))) == {"oscillating", "eos_transient", "eos_sustained"}


def test_the_lyapunov_exponent_of_the_two_cycle_is_that_of_its_multipliers():
    eta = 1.22
    a, b = eta * diagonal.two_cycle(mu=1.0, eta=eta)
    along, across = (1 - 2 * eta - 3 * a) * (1 - 2 * eta - 3 * b), (1 + a) * (1 + b)
    result = diagonal.analyze([1.0], 1.0, eta=eta, alpha=0.01, steps=20_000)
    assert float(result.lyapunov) == pytest.approx(np.log(max(abs(along), abs(across))) / 2, abs=3e-4)


def test_the_lyapunov_exponent_of_chaos_is_the_mean_log_slope_of_the_map():
    eta, w, logs = 1.45, 0.3, []
    for _ in range(100_000):  # once w₋ has died out, one feature leaves a map of w₊ alone
        logs.append(np.log(abs(1 + eta - 3 * eta * w * w)))
        w *= 1 - eta * (w * w - 1)
    result = run(x=0.0, eta=eta, steps=100_000)
    assert names(result) == ["chaotic"]
    assert float(result.lyapunov) == pytest.approx(np.mean(logs), abs=0.01)


@pytest.mark.full
@pytest.mark.parametrize("axis", [{"alpha": np.geomspace(1e-20, 1, 30)}, {"x": np.linspace(0, 1.5, 30)}])
def test_float32_labels_are_right_or_undecided(axis):
    grid = {**axis, "eta": np.linspace(0.02, 2.3, 130)}
    single, double = run(**grid, steps=3000, dtype=np.float32), run(**grid, steps=12_000)
    decided = (single.regime != Regime.undecided).values
    np.testing.assert_array_equal(single.regime.values[decided], double.regime.values[decided])
    assert single.attrs["precision"] == "float32"
    assert {"gf", "oscillating", "eos_transient", "eos_sustained", "diverged"} < cgd_jax.count_labels(
        single.regime
    ).keys()
    assert decided.mean() > 0.5


def test_a_checkpoint_resumes_the_same_grid_and_refuses_another(tmp_path):
    inputs = {"x": 0.0, "eta": [0.2, 1.1], "steps": 600, "checkpoint": tmp_path / "progress"}
    first = run(**inputs)
    assert names(first) == ["gf", "periodic"]
    assert run(**inputs).identical(first)
    with pytest.raises(ValueError, match="different"):
        run(**inputs | {"eta": [0.2, 1.2]})


def test_a_result_survives_a_file(tmp_path):
    result = run(eta=[0.2, 1.1], steps=100)
    cgd_jax.save_result(result, tmp_path / "map.nc")
    assert cgd_jax.load_result(tmp_path / "map.nc").equals(result)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"eta": 0.0}, "eta must be positive"),
        ({"eta": [0.1, -1.0]}, "eta must be positive"),
        ({"alpha": 0.0}, "alpha must be positive"),
        ({"x": np.nan}, "x must be finite"),
        ({"mu": [[1.0]]}, "mu must be a number or a 1-D array"),
        ({"eta": []}, "not empty"),
        ({"eta": "fast"}, "eta must hold real numbers"),
        ({"steps": -1}, "steps must be at least 0"),
        ({"scales": (1.0,)}, "scales must be two numbers"),
        ({"dtype": np.float16}, "float32 or float64"),
        ({"alpha": 1e-50, "dtype": np.float32}, "size of alpha"),
        ({"eta": np.ones(10**5), "alpha": np.ones(10**5)}, "too large"),
    ],
)
def test_bad_input_is_refused_by_name(inputs, message):
    with pytest.raises((ValueError, TypeError), match=message):
        run(**{"eta": 0.1, "steps": 10} | inputs)
