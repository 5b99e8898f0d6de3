"""The paper's continuous theory, on losses whose answers are known."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

from cgd_jax import MatrixGain, Trailing, flow_stability, integrate_flow, remark2_gains
from cgd_jax.stability.modes import sort_modes


def quadratic(eigenvalues, seed=0):
    """A loss with these curvatures along random axes, and its Hessian."""
    axes = np.linalg.qr(np.random.default_rng(seed).normal(size=(len(eigenvalues),) * 2))[0]
    hessian = axes @ np.diag(eigenvalues) @ axes.T
    matrix = jnp.asarray(hessian)
    return lambda x: x @ matrix @ x / 2, hessian


@pytest.mark.parametrize("scale", [1e-8, 1.0, 1e8])
@pytest.mark.parametrize(
    ("curvatures", "linear", "verdict", "blocks"),
    [
        ([4.0, 1.0, 1e-3], "stable", "inconclusive", (1, 1, 1)),
        ([4.0, 1.0, 0.0], "unstable", "inconclusive", (2, 1, 1)),
        ([4.0, 0.0, 0.0], "unstable", "inconclusive", (2, 2, 1)),
        ([-4.0, -1.0, -2.0], "unstable", "unstable", (1, 1, 1)),
        ([4.0, 1.0, -1e-3], "unstable", "unstable", (1, 1, 1)),
    ],
)
def test_table_1_holds_of_the_lifted_linearisation_at_any_scale(dtype, scale, curvatures, linear, verdict, blocks):
    loss, _ = quadratic(scale * np.array(curvatures))
    lifted = flow_stability(loss, jnp.zeros(3))
    assert (lifted.linear_verdict, lifted.verdict, lifted.jordan_blocks) == (linear, verdict, {0: blocks})
    assert not lifted.meets_definition4

    k1, k2 = remark2_gains(loss, jnp.zeros(3), mu=scale**2, margin=scale)
    controlled = flow_stability(loss, jnp.zeros(3), k1=k1, k2=k2)
    assert controlled.verdict == controlled.linear_verdict == "asymptotically_stable"
    assert controlled.meets_definition4


def test_gradient_flow_itself_is_asymptotically_stable_on_a_strongly_convex_loss(dtype):
    loss, hessian = quadratic([4.0, 1.0, 0.5])
    result = flow_stability(loss, jnp.zeros(3), order=1)
    np.testing.assert_allclose(result.jacobian, -hessian, atol=1e-6)
    assert result.verdict == "asymptotically_stable"
    assert flow_stability(loss, jnp.ones(3), order=1).verdict == "not_an_equilibrium"


@pytest.mark.parametrize("seed", range(4))
def test_the_jacobian_has_the_papers_blocks_and_the_quadratic_problems_roots(float64, seed):
    rng = np.random.default_rng(seed)
    loss, hessian = quadratic(rng.normal(size=3), seed)
    k1, k2 = rng.normal(size=(2, 3, 3))
    result = flow_stability(loss, jnp.zeros(3), k1=MatrixGain(k1), k2=MatrixGain(k2))
    np.testing.assert_allclose(result.jacobian, np.block([[0 * k1, np.eye(3)], [-k1, -hessian - k2]]), atol=1e-14)
    assert len(result.quadratic_roots) == 6
    for root in result.quadratic_roots:
        assert scipy.linalg.svdvals(root**2 * np.eye(3) + root * (hessian + k2) + k1)[-1] < 1e-12
    np.testing.assert_allclose(result.quadratic_roots.real, result.eigenvalues.real, atol=1e-12)


def test_the_controlled_system_rests_at_the_setpoint_and_not_at_the_minimum(dtype):
    loss = lambda x: 1e4 * (x - 3) ** 2
    assert flow_stability(loss, 3.0, k1=1.0).verdict == "not_an_equilibrium"
    assert flow_stability(loss, 3.0, k1=1.0).residual == pytest.approx(3)
    assert flow_stability(loss, 0.0, k1=1.0).verdict == "asymptotically_stable"
    assert flow_stability(loss, 3.0, k1=1.0, setpoint=3.0).verdict == "asymptotically_stable"


def test_definition_4_needs_a_symmetric_stiffness():
    result = flow_stability(lambda x: 0.05 * x @ x, jnp.zeros(2), k1=MatrixGain(np.array([[1.0, 2.0], [-2.0, 1.0]])))
    assert (result.meets_definition4, result.verdict) == (False, "unstable")


def test_an_undamped_oscillation_is_stable_only_in_the_linearisation(dtype):
    result = flow_stability(lambda x: x @ x, jnp.zeros(2), k1=4.0, k2=-2.0)
    assert (result.linear_verdict, result.verdict) == ("stable", "inconclusive")
    assert {round(point.imag, 4): sizes for point, sizes in result.jordan_blocks.items()} == {2: (1, 1), -2: (1, 1)}


@pytest.mark.parametrize("seed", range(10))
def test_jordan_blocks_survive_a_change_of_basis_and_rounding(seed):
    rotation = np.array([[0.0, 1.0], [-1.0, 0.0]])
    resonance = np.block([[rotation, np.eye(2)], [0 * rotation, rotation]])
    jordan = scipy.linalg.block_diag(np.eye(3, k=1), np.eye(2, k=1), 0.0, -1.0, resonance)
    axes = np.linalg.qr(np.random.default_rng(seed).normal(size=jordan.shape))[0]
    modes = sort_modes((axes @ jordan @ axes.T).astype(np.float32).astype(float), 2e-6, discrete=False)
    assert modes.eigenvalues.real.max() > 1e-4  # so the eigenvalues alone would claim growth
    assert modes.growing == 0
    blocks = {round(complex(point).imag): sizes for point, sizes in modes.jordan_blocks.items()}
    assert blocks == {0: (3, 2, 1), 1: (2,), -1: (2,)}


@pytest.mark.parametrize("order", [1, 2])
def test_a_loss_without_a_hessian_gets_no_verdict(order):
    result = flow_stability(lambda w: jnp.linalg.norm(w) ** 2, jnp.zeros(2), order=order)
    assert (result.verdict, result.linear_verdict) == ("inconclusive", None)
    assert np.isnan(result.eigenvalues).all()


def test_a_kink_is_not_certified_by_definition_4():
    result = flow_stability(lambda x: x**2 - 9 * jax.nn.relu(x) ** 2, 0.0, k1=1.0)
    assert result.verdict == "inconclusive"


def test_trajectories_match_the_matrix_exponential(dtype):
    loss, hessian = quadratic([300.0, 1.0, -0.5])
    start, times = np.array([1.0, -2.0, 0.5]), np.linspace(0, 3, 7)
    close = {"atol": 2e-3 if dtype is np.float32 else 1e-7, "rtol": 0}
    descent = np.array([scipy.linalg.expm(-hessian * t) @ start for t in times])
    np.testing.assert_allclose(integrate_flow(loss, jnp.array(start), times, order=1).params, descent, **close)
    np.testing.assert_allclose(integrate_flow(loss, jnp.array(start), times).params, descent, **close)

    system = np.block([[0 * hessian, np.eye(3)], [-2 * np.eye(3), -hessian - np.eye(3)]])
    expected = np.array([scipy.linalg.expm(system * t) @ np.r_[start - 1, 0.5, 0.5, 0.5] for t in times])
    flow = integrate_flow(loss, jnp.array(start), times, k1=2.0, k2=1.0, setpoint=1.0, velocity=0.5)
    np.testing.assert_allclose(np.hstack([flow.params - 1, flow.velocity]), expected, **close)
    assert flow.loss[0] == pytest.approx(start @ hessian @ start / 2, rel=1e-5)


def test_the_lifted_quartic_stays_near_the_origin_despite_its_jordan_block(float64):
    # θ' + 4θ³ is conserved, so from θ = 0 at speed v the state stops at ∛(v/4).
    flow = integrate_flow(lambda x: x**4, 0.0, [0, 1e6], velocity=4e-6)
    assert flow.params[-1, 0] == pytest.approx(0.01, rel=1e-4)


def test_a_blow_up_ends_in_nan_and_says_so(dtype):
    flow = integrate_flow(lambda x: -(x**4), 1.0, [0, 0.1, 1], order=1)  # θ = (1 − 8t)^(−1/2)
    assert flow.params[1, 0] == pytest.approx(5**0.5, rel=1e-3)
    assert np.isnan(flow.params[2, 0])
    assert flow.status != "finished"


def test_a_large_flow_needs_no_jacobian():
    flow = integrate_flow(lambda p: p["w"] @ p["w"] / 2, {"w": jnp.ones(50_000)}, [0, 1], order=1)
    np.testing.assert_allclose(flow.params[-1], np.exp(-1), rtol=1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda f: flow_stability(f, 0.0, k1=lambda step: 1.0), "must be constant"),
        (lambda f: flow_stability(f, 0.0, k2=np.nan), "must be finite"),
        (lambda f: flow_stability(f, 0.0, k2=1.0, order=1), "no controller"),
        (lambda f: flow_stability(f, 0.0, order=3), "order must be"),
        (lambda f: flow_stability(f, jnp.zeros(2000)), "limited to 2,048"),
        (lambda f: jax.jit(lambda x: flow_stability(f, x))(0.0), "under jit"),
        (lambda f: remark2_gains(f, 0.0, mu=0), "positive"),
        (lambda f: integrate_flow(f, 0.0, 5.0), "increasing"),
        (lambda f: integrate_flow(f, 0.0, [0, 1], order=1, velocity=1.0), "own velocity"),
    ],
)
def test_bad_input_to_a_flow_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(lambda x: jnp.sum(x**2))


def test_a_trailing_setpoint_is_refused_by_the_flows():
    with pytest.raises(TypeError, match="fixed setpoint"):
        flow_stability(jnp.square, 0.0, k1=1.0, setpoint=Trailing(0.5))
