"""Operators, and the solvers that take any operator, against dense answers."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
from curvature_problems import N, flat, layers_and_rows
from jax.flatten_util import ravel_pytree

import cgd_jax
from cgd_jax import plots, problems

PARAMS, X, LABELS = layers_and_rows([6, 10, 3], 30)
KEY = jax.random.key(0)


def model(params, batch=(X, LABELS)):
    return problems.mlp(params, batch[0])


def criterion(outputs, batch=(X, LABELS)):
    return problems.cross_entropy(outputs, batch[1])


@pytest.fixture(scope="module")
def matrices():
    point, unravel = ravel_pytree(PARAMS)
    outputs = lambda x: model(unravel(x)).ravel()
    loss = lambda outputs: criterion(outputs.reshape(-1, 3))

    def both(x):
        jacobian = jax.jacobian(outputs)(x)
        return jax.hessian(lambda x: loss(outputs(x)))(x), jacobian.T @ jax.hessian(loss)(outputs(x)) @ jacobian

    return dict(zip(["hessian", "gauss_newton"], np.asarray(jax.jit(both)(point), float), strict=True))


@pytest.fixture(scope="module", params=["hessian", "gauss_newton"])
def case(request, matrices):
    """An operator over a data set with a short last batch, and its matrix."""
    if request.param == "hessian":
        loss = cgd_jax.dataset_loss(lambda p, batch: criterion(model(p, batch), batch), (X, LABELS), 8)
        return cgd_jax.hessian_operator(loss, PARAMS), matrices["hessian"]
    return cgd_jax.gauss_newton_operator(model, criterion, PARAMS, data=(X, LABELS), batch_size=8), matrices[
        request.param
    ]


@pytest.mark.full
def test_an_operator_is_its_matrix_and_can_be_an_argument_of_jit(case):
    matvec, matrix = case
    image = jax.jit(lambda matvec, vector: matvec(vector))(matvec, PARAMS)
    assert jax.tree.structure(image) == jax.tree.structure(PARAMS)
    np.testing.assert_allclose(flat(image), matrix @ flat(PARAMS), atol=2e-6)


@pytest.mark.parametrize("reverse_only", [False, True])
def test_gauss_newton_without_batches_and_through_a_custom_vjp(reverse_only, matrices):
    tanh = jax.custom_vjp(jnp.tanh)
    tanh.defvjp(lambda x: (tanh(x), x), lambda x, g: (g / jnp.cosh(x) ** 2,))
    matvec = cgd_jax.gauss_newton_operator(
        lambda p: {"logits": problems.mlp(p, X, tanh if reverse_only else jnp.tanh)},
        lambda y: criterion(y["logits"]),
        PARAMS,
    )
    np.testing.assert_allclose(flat(matvec(PARAMS)), matrices["gauss_newton"] @ flat(PARAMS), atol=2e-6)


@pytest.mark.full
def test_an_operators_eigenpairs_from_abstract_shapes(case):
    matvec, matrix = case
    pairs = cgd_jax.operator_eigenpairs(matvec, jax.eval_shape(lambda: PARAMS), k=2)
    assert pairs.converged and pairs.vectors[0]["w"].shape == (2, 6, 10)
    np.testing.assert_allclose(pairs.values, np.linalg.eigvalsh(matrix)[:-3:-1], rtol=1e-5)


@pytest.mark.full
def test_the_density_has_the_spectrums_ends_and_distribution(case):
    matvec, matrix = case
    spectrum = np.linalg.eigvalsh(matrix)
    nodes, weights = map(np.asarray, cgd_jax.spectral_density(matvec, PARAMS, key=KEY, depth=24, samples=50))
    assert nodes.shape == weights.shape == (1200,) and weights.sum() == pytest.approx(1, abs=1e-5)
    np.testing.assert_allclose(nodes[[0, -1]], spectrum[[0, -1]], atol=2e-3)
    grid = np.linspace(spectrum[0], spectrum[-1], 1000)[:, None]
    earth_movers = np.abs((nodes < grid) @ weights - (spectrum < grid).mean(axis=1)).mean()
    assert earth_movers < 0.25 / 24  # of the range: the resolution goes as one over the depth


def test_the_trace_and_its_standard_error_are_those_of_the_matrix(case):
    matvec, matrix = case
    value, error = cgd_jax.estimate_trace(matvec, PARAMS, key=KEY, samples=2000)
    variance = 2 * (np.sum(matrix**2) - np.sum(np.diag(matrix) ** 2))
    assert error == pytest.approx(np.sqrt(variance / 2000), rel=0.1)
    assert abs(value - np.trace(matrix)) < 4 * error
    assert cgd_jax.estimate_trace(matvec, PARAMS, key=jax.random.key(1), samples=2000).value != value


@pytest.mark.parametrize("levels", [[0.0], [2.0], [1e-25, 3e-25], [-1.0, 0.0, 5.0]])
def test_few_distinct_eigenvalues_do_not_break_the_quadrature(levels, dtype):
    diagonal = jnp.asarray(np.resize(levels, N), dtype)
    nodes, weights = map(np.asarray, cgd_jax.spectral_density(lambda v: diagonal * v, diagonal, key=KEY, depth=10))
    slack = 1e-4 * max(levels)
    assert nodes.dtype == dtype and min(levels) - slack <= nodes.min() and nodes.max() <= max(levels) + slack
    np.testing.assert_allclose([weights[abs(nodes - level) <= slack].sum() for level in levels], 1 / len(levels), 1e-4)
    value, error = cgd_jax.estimate_trace(lambda v: diagonal * v, diagonal, key=KEY)
    assert value == pytest.approx(N * np.mean(levels), rel=1e-5, abs=0) and error <= slack


def test_a_solver_gives_up_soon_on_noise_that_it_cannot_get_below():
    diagonal = jnp.linspace(0, 1, N).at[0].set(2.0)
    pairs = cgd_jax.operator_eigenpairs(lambda v: diagonal * v + 1e-2 * jnp.sin(1e4 * v[::-1]), diagonal)
    assert not pairs.converged and pairs.hvps < 200


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: cgd_jax.operator_eigenpairs(np.eye(3), np.ones(3)), TypeError, "matvec must be a function"),
        (lambda: cgd_jax.operator_eigenpairs(jnp.sum, np.ones(3)), ValueError, "like its argument"),
        (lambda: cgd_jax.estimate_trace(lambda v: [v], np.ones(3), key=KEY), ValueError, "like its argument"),
        (lambda: cgd_jax.estimate_trace(lambda v: v, np.ones(3), key=KEY, samples=1), ValueError, "at least 2"),
        (lambda: cgd_jax.spectral_density(lambda v: v, np.ones(3), key=KEY, depth=0), ValueError, "depth"),
        (lambda: cgd_jax.gauss_newton_operator(model, criterion, PARAMS, batch_size=2), TypeError, "both data"),
        (lambda: cgd_jax.hessian_operator(jnp.sum, np.ones(3))(np.ones(4)), ValueError, "vector must be a pytree"),
        (lambda: plots.spectral_density([1.0, 2.0], [1.0]), ValueError, "one length"),
        (lambda: plots.spectral_density([np.nan], [1.0]), ValueError, "not finite"),
    ],
)
def test_bad_requests_name_the_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_the_drawn_density_has_unit_area_and_shows_a_lone_outlier():
    ax = plots.spectral_density([0.0, 10.0], [1 - 1e-7, 1e-7], label="$cost$")
    grid, density = ax.lines[0].get_data()
    assert np.trapezoid(density, grid) == pytest.approx(1, rel=1e-4)
    assert ax.get_yscale() == "log" and ax.get_ylim()[0] < np.interp(10, grid, density) / 10
    assert ax.get_legend().get_texts()[0].get_text() == r"\$cost\$"
    plt.close(ax.figure)
