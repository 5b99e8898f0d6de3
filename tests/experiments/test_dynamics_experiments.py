"""The published results that the experiments reproduce, through the experiments' own functions."""

import importlib
import sys
from pathlib import Path

import numpy as np
import pytest
from absl import flags

import cgd_jax

pytestmark = pytest.mark.usefixtures("float64")


@pytest.fixture
def load(monkeypatch):
    """Import a script. Its flags are taken back at once, since other scripts use the same names."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "experiments")

    def module(name):
        script = importlib.import_module(name)
        for flag in flags.FLAGS.flags_by_module_dict().pop(name):
            delattr(flags.FLAGS, flag.name)
        return sys.modules.pop(script.__name__)

    return module


def test_the_catapult_follows_its_recursion_begins_at_2_and_diverges_at_4(load):
    script, rates, n = load("dynamics_catapult"), np.array([1.0, 1.98, 2.02, 3.0, 3.98, 4.02]), 1000
    data = script.phases(rates, n, seed=0, steps=200)
    assert script.thresholds(data) == (2.02, 4.02)
    f, kernel = data.f.values[:-1, :20], data.kernel.values[:-1, :20] * data.first_kernel
    eta = rates[:-1, None] / data.first_kernel
    np.testing.assert_allclose(f[:, 1:], ((1 - eta * kernel + eta**2 * f**2 / n) * f)[:, :-1], atol=1e-10)
    np.testing.assert_allclose(kernel[:, 1:], (kernel + eta * f**2 * (eta * kernel - 4) / n)[:, :-1], atol=1e-10)


@pytest.mark.full
def test_periods_double_at_the_published_points(load):
    script = load("dynamics_chaos")
    found = script.onsets(script.route(np.arange(0.901, 2.05, 0.002), 20_000))
    for name, published in script.PUBLISHED.items():
        assert 0 < found[name] - published < 0.002
    assert found["period 4"] < found["period 8"] < found["chaos"] < 1.31


@pytest.mark.full
def test_sam_s_edge_and_its_unnormalised_critical_rate_are_the_published_ones(load):
    script, radii = load("dynamics_sam"), np.array([0.01, 0.3, 5.0])
    np.testing.assert_allclose(script.first_rise(0.3, radii, normalized=True), script.edge(0.3, radii, 1), rtol=1e-3)
    curvature = script.first_rise(0.3, radii, normalized=False)
    np.testing.assert_allclose(2 / (curvature * (1 + radii * curvature)), 0.3, rtol=2e-3)
    late = script.on_the_network(0.3, [0.03], steps=1000, seed=0).sel(step=slice(500, None))
    assert np.median((late.sharpness / late.edge).values) == pytest.approx(1, abs=0.05)
    assert (0.3 * late.sharpness < 1.5).all()


@pytest.mark.full
def test_box_counting_tells_a_curve_from_a_fractal_and_trainability_is_one(load):
    script, (x, y) = load("dynamics_fractal"), np.indices((512, 512))
    assert script.box_dimension(np.hypot(x, y) < 400) == pytest.approx(1, abs=0.03)
    assert script.box_dimension(x & y == 0) == pytest.approx(np.log2(3), abs=0.08)  # Sierpiński's triangle
    assert np.isnan(script.box_dimension(x < 0))
    window = np.array([[1.0, 1e4], [3.0, 30.0]])
    for _ in range(2):
        fails = script.trainability(window, side=64, width=4, steps=100, seed=0).fails
        assert 1.17 < script.box_dimension(fails.values) < 1.98
        window = script.next_window(fails)


def test_one_feature_stays_at_the_edge_only_under_a_subquadratic_loss(load):
    data = load("diagonal_claims").loss_maps(0.5, np.linspace(0.2, 1.2, 11), np.geomspace(0.05, 4, 10), 3000)
    stays = (data.above > 20) & (data.eta > data.critical)
    assert stays.any(["eta", "alpha"]).transpose("flattening", "features").values.tolist() == [
        [False, True],
        [True] * 2,
    ]
    assert np.median(data.end.values[stays.transpose(*data.end.dims).values]) > 1.9


def test_claim_1_and_theorem_2(load):
    script = load("diagonal_claims")
    stays = script.longest_stays(0.5, 5000)
    assert stays["all three conditions"] > 500 and stays["d = 1"] == stays["x = 1"] == 0 and stays["y = 0"] <= 10
    data = script.three_phases([0.2], 20_000).sel(eta=slice(1.8))
    assert data.in_order.all() and (data.over_floor > 1).all()
    assert cgd_jax.count_labels(data.regime).keys() == {"eos_sustained"}
