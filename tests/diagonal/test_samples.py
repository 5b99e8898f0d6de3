import jax
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

import cgd_jax
from cgd_jax import diagonal
from cgd_jax.diagonal import Regime, Weights


def sparse_problem(n, d, seed):
    beta_star = np.r_[1.0, -0.7, np.zeros(d - 2)]
    X = np.random.default_rng(seed).normal(size=(n, d))
    return X, X @ beta_star, beta_star


def by_hand(X, y, eta, alpha, steps):
    """Every step's residual, β and η·sharpness, from NumPy and the dense Hessian."""
    plus = minus = np.full(X.shape[1], alpha)
    A, states = np.tile(X.T @ X / len(X), (2, 2)), []
    for _ in range(steps + 1):
        r = X @ (plus**2 - minus**2) - y
        g, v = X.T @ r / len(X), np.r_[plus, -minus]
        states.append((r, plus**2 - minus**2, 2 * np.outer(v, v) * A + np.diag(np.r_[g, -g])))
        plus, minus = plus * (1 - eta * g), minus * (1 + eta * g)
    r, beta, hessians = map(np.array, zip(*states, strict=True))
    return r, beta, eta * np.linalg.eigvalsh(hessians)[:, -1]


def assert_sharpness_is_tracked(result, X, y, steps):
    for eta, alpha in np.broadcast(result.eta.values[:, None], result.alpha.values):
        cell = result.sel(eta=eta, alpha=alpha)
        _, beta, sharpness = by_hand(X, y, eta, alpha, steps)
        np.testing.assert_allclose(cell.beta, beta[-1], atol=1e-7)
        np.testing.assert_allclose(cell.peak_eta_sharpness, sharpness.max(), rtol=1e-7)
        np.testing.assert_allclose(cell.final_eta_sharpness, sharpness[-1], rtol=1e-7)
        if np.isfinite(cell.t_conv):
            assert cell.t_conv == np.flatnonzero(sharpness > 2)[-1] + 1


@pytest.mark.parametrize("shape", [(1, 2), (4, 7)])
def test_sharpness_is_the_top_eigenvalue_of_jax_hessian(shape, dtype):
    rng = np.random.default_rng(0)

    @jax.jit
    def dense(X, y, weights):
        flat, unravel = ravel_pytree(weights)
        loss = diagonal.make_run(X, y, eta=1.0, alpha=1.0).loss_fn
        return jax.hessian(lambda flat: loss(unravel(flat)))(flat)

    for _ in range(40):
        X, y = rng.normal(size=shape).astype(dtype), rng.normal(size=shape[0]).astype(dtype)
        weights = Weights(*(rng.normal(size=(2, shape[1])) * 10 ** rng.uniform(-4, 1, (2, shape[1]))).astype(dtype))
        expected = np.linalg.eigvalsh(dense(X, y, weights))[-1]
        np.testing.assert_allclose(
            diagonal.sharpness(X, y, weights), expected, rtol=5e-4 if dtype == np.float32 else 1e-9
        )
    assert diagonal.sharpness(X, 0 * y, Weights(0 * weights.plus, 0 * weights.plus)) == 0
    assert np.isnan(diagonal.sharpness(X, y, Weights(np.nan * weights.plus, weights.plus)))


def test_the_one_sample_peak_is_that_of_the_dense_hessian():
    rng = np.random.default_rng(1)
    for x in [0.0, 1.0, 1 - 1e-5, *rng.uniform(-2, 2, 5)]:
        eta, alpha = rng.uniform(0.05, 1.25, 4) / max(1, abs(x)), 10 ** rng.uniform(-6, -0.5, 4)
        for steps in (0, 7, 60):
            result = diagonal.one_sample(x=x, mu=1.0, eta=eta, alpha=alpha, steps=steps)
            assert_sharpness_is_tracked(result, np.array([[1, x]]), np.ones(1), steps)


@pytest.mark.full
@pytest.mark.parametrize("design", ["gaussian", "orthogonal groups"])
def test_many_samples_match_a_numpy_loop_with_the_dense_hessian(design):
    for seed in range(3):
        X, y, _ = sparse_problem(4, 18, seed)
        if design == "orthogonal groups":  # their eigenvalues cross without meeting
            X[:2, ::2] = X[2:, 1::2] = 0
        etas = diagonal.critical_rate(X, y, alpha=0.01) * np.array([0.3, 0.7, 0.95, 1.05])
        result = diagonal.analyze(X, y, eta=etas, alpha=[1e-4, 0.05], steps=300)
        assert_sharpness_is_tracked(result, X, y, 300)


@pytest.mark.full
def test_many_samples_pass_through_every_converged_regime_at_the_stated_rate():
    X, y, beta_star = sparse_problem(4, 18, seed=0)
    etas = diagonal.critical_rate(X, y, alpha=0.05) * np.array([0.2, 0.3, 0.6, 0.7, 1.05, 1.1, 5, 9])
    result = diagonal.analyze(X, y, eta=etas, alpha=0.05, steps=20_000, beta_star=beta_star)
    assert result.regime.values.tolist() == np.repeat([0, 1, Regime.eos_sustained, Regime.diverged], 2).tolist()
    np.testing.assert_allclose(result.error[:6], np.linalg.norm(result.beta[:6] - beta_star, axis=-1))
    assert result.error[6:].isnull().all()
    for cell in (result.isel(eta=1), result.isel(eta=5)):
        r = by_hand(X, y, float(cell.eta), 0.05, int(cell.steps_to_tol))[0]
        size = np.linalg.norm(r, axis=1) / np.linalg.norm(y)
        assert size[-1] < 1e-10 < size[-2]
        assert (size[-1] / size[-21]) ** (1 / 20) == pytest.approx(float(cell.convergence_rate), rel=1e-3)
    assert cell.t0 == np.flatnonzero(np.sum(r[1:] * r[:-1], axis=1) >= 0)[-1] + 1


@pytest.mark.full
def test_repeating_a_sample_changes_nothing_and_contradicting_it_is_named():
    X, inputs = [[1.0, 0.5]] * 3, {"eta": [0.1, 0.95, 1.1, 2.6], "alpha": 0.01, "steps": 3000}
    once = diagonal.one_sample(x=0.5, mu=1.0, **inputs)
    thrice = diagonal.analyze(X, [1.0, 1.0, 1.0], beta_star=[1.0, 0.0], **inputs)
    assert once[["beta", "error", "peak_eta_sharpness", "steps_to_tol"]].isel(eta=slice(3)).notnull().to_array().all()
    for name in once.data_vars:  # NaN marks what does not apply to a run, such as the limit of one that diverged.
        np.testing.assert_allclose(thrice[name], once[name], atol=1e-8, err_msg=name, equal_nan=True)
    torn = diagonal.analyze(X, [0.0, 1.0, 2.0], **inputs)
    assert cgd_jax.count_labels(torn.regime) == {"least_squares": 3, "diverged": 1}
    np.testing.assert_allclose(torn.beta[:3], once.beta[:3], atol=1e-8)
    assert torn.error.isnull().all() and torn.steps_to_tol.isnull().all()


def test_make_run_takes_the_stated_step_with_any_loss_and_optimizer(dtype):
    X, y, _ = sparse_problem(3, 5, seed=0)
    _, final = cgd_jax.trajectory(diagonal.make_run(X, y, eta=0.1, alpha=0.1), steps=30)
    np.testing.assert_allclose(final.params.beta, by_hand(X, y, 0.1, 0.1, 30)[1][-1], atol=200 * np.finfo(dtype).eps)
    run = diagonal.make_run([1.0, 0.5], 0.0, alpha=1.0, scales=(2, 1), optimizer=optax.sgd(0.1), loss=abs)
    assert run.loss_fn(run.params) == 4.5
    np.testing.assert_allclose(cgd_jax.run.take_step(run).run.params, [[1.6, 1.8], [1.2, 1.1]], rtol=1e-6)


def test_a_tiny_weight_keeps_its_gradient_beside_a_large_one():
    loss = diagonal.make_run([1.0], 0.0, eta=1.0, alpha=1.0).loss_fn
    assert jax.grad(loss)(Weights(np.ones(1), np.full(1, 1e-20))).minus[0] == pytest.approx(-1e-20, rel=1e-6, abs=0)


def test_make_run_can_be_swept():
    make_run = lambda eta, alpha, x: diagonal.make_run([[1.0, x]], 1.0, eta=eta, alpha=alpha)
    result = cgd_jax.sweep(make_run, {"eta": [0.3, 2.6], "alpha": [0.01], "x": [0.5]}, steps=300)
    assert cgd_jax.count_labels(result.outcome) == {"converged": 1, "diverged": 1}


@pytest.mark.parametrize("function", [diagonal.make_run, lambda *a, **k: diagonal.analyze(*a, **k, steps=1)])
@pytest.mark.parametrize(
    ("X", "y", "eta", "message"),
    [
        (np.ones((3, 2)), np.ones(2), 0.1, r"y must have shape \(3,\)"),
        (np.ones((3, 2)), np.ones((3, 1)), 0.1, r"y must have shape \(3,\)"),
        (np.ones((0, 2)), np.ones(0), 0.1, "at least one"),
        ([[1.0, np.inf]], [1.0], 0.1, "X must be finite"),
        ([[1.0, 1.0]], [np.nan], 0.1, "y must be finite"),
        ([[1j, 1.0]], [1.0], 0.1, "X must hold real numbers"),
        ([[1.0, 1.0]], [1.0], -0.1, "eta must be positive"),
    ],
)
def test_bad_data_is_refused_by_name(function, X, y, eta, message):
    with pytest.raises((ValueError, TypeError), match=message):
        function(X, y, eta=eta, alpha=0.1)


def test_arguments_that_would_be_misread_are_refused():
    with pytest.raises(ValueError, match="beta_star must have shape"):
        diagonal.analyze([1.0, 0.5], 1.0, eta=0.1, alpha=0.1, steps=1, beta_star=[1.0])
    with pytest.raises(ValueError, match="eta would be ignored"):
        diagonal.make_run([1.0, 0.5], 1.0, eta=0.1, alpha=0.1, optimizer=optax.adam(1.0))
    with pytest.raises(ValueError, match="one number"):
        diagonal.make_run([1.0, 0.5], 1.0, eta=[0.1, 0.2], alpha=0.1)


@pytest.mark.full
@pytest.mark.parametrize("depth", [1, 2, 3, 4])
def test_a_step_at_any_depth_on_a_minibatch_is_the_one_derived_by_hand(depth, dtype):
    rng = np.random.default_rng(depth)
    X, y, key = rng.normal(size=(6, 4)), rng.normal(size=6), jax.random.key(1)
    run = diagonal.make_run(X, y, eta=0.1, alpha=0.3, scales=(2, 1), depth=depth, batch_size=3, key=key)
    rows = np.asarray(run.batch_fn(jax.random.fold_in(key, 0), 0))
    slope = X[rows].T @ (X[rows].sum(1) * (0.6**depth - 0.3**depth) - y[rows]) / 6
    plus, minus = 0.6 - 0.1 * depth * 0.6 ** (depth - 1) * slope, 0.3 + 0.1 * depth * 0.3 ** (depth - 1) * slope
    np.testing.assert_allclose(cgd_jax.run.take_step(run).run.params.beta, plus**depth - minus**depth, atol=1e-6)


def test_bad_depths_and_batch_sizes_are_refused_by_name():
    for name in ("depth", "batch_size"):
        with pytest.raises(ValueError, match=f"{name} must be (at least 1|a whole number)"):
            diagonal.make_run([1.0], 1.0, eta=0.1, alpha=0.1, **{name: 0})
    with pytest.raises(ValueError, match="sharpness at depth 2, not 3"):
        diagonal.sharpness([1.0], 1.0, diagonal.make_run([1.0], 1.0, eta=0.1, alpha=0.1, depth=3).params)
