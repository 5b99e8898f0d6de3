"""Operators, and the solvers that take any operator, against dense answers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from curvature_problems import N, assert_close, flat, layers_and_rows
from jax.flatten_util import ravel_pytree

import cgd_jax
from cgd_jax import problems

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
    assert_close(flat(image), matrix @ flat(PARAMS), atol=2e-6)


@pytest.mark.parametrize("reverse_only", [False, True])
def test_gauss_newton_with_integer_outputs_and_through_a_custom_vjp(reverse_only, matrices):
    tanh = jax.custom_vjp(jnp.tanh)
    tanh.defvjp(lambda x: (tanh(x), x), lambda x, g: (g / jnp.cosh(x) ** 2,))

    def outputs(params):
        logits = problems.mlp(params, X, tanh if reverse_only else jnp.tanh)
        return {"logits": logits, "labels": LABELS, "guesses": logits.argmax(1), "mask": LABELS >= 0, "key": KEY}

    matvec = cgd_jax.gauss_newton_operator(outputs, lambda y: criterion(y["logits"], (X, y["labels"])), PARAMS)
    assert_close(flat(matvec(PARAMS)), matrices["gauss_newton"] @ flat(PARAMS), atol=2e-6)


@pytest.mark.full
def test_an_operators_eigenpairs_from_abstract_shapes(case):
    matvec, matrix = case
    pairs = cgd_jax.operator_eigenpairs(matvec, jax.eval_shape(lambda: PARAMS), k=2)
    assert pairs.converged and pairs.vectors[0]["w"].shape == (2, 6, 10)
    assert_close(pairs.values, np.linalg.eigvalsh(matrix)[:-3:-1], rtol=1e-5)


@pytest.mark.full
def test_the_density_has_the_spectrums_ends_and_distribution(case):
    matvec, matrix = case
    spectrum = np.linalg.eigvalsh(matrix)
    nodes, weights = map(np.asarray, cgd_jax.spectral_density(matvec, PARAMS, key=KEY, depth=24, samples=50))
    assert nodes.shape == weights.shape == (1200,) and weights.sum() == pytest.approx(1, abs=1e-5)
    assert_close(nodes[[0, -1]], spectrum[[0, -1]], atol=2e-3)
    grid = np.linspace(spectrum[0], spectrum[-1], 1000)[:, None]
    earth_movers = np.abs((nodes < grid) @ weights - (spectrum < grid).mean(axis=1)).mean()
    assert earth_movers < 0.25 / 24  # of the range: the resolution goes as one over the depth


def test_the_trace_and_its_standard_error_are_those_of_the_matrix(case):
    matvec, matrix = case
    value, error = cgd_jax.estimate_trace(matvec, PARAMS, key=KEY, samples=2000)
    variance = 2 * (np.sum(matrix**2) - np.sum(np.diag(matrix) ** 2))
    assert error == pytest.approx(np.sqrt(variance / 2000), rel=0.1)
    assert abs(value - np.trace(matrix)) < 4 * error
    other = cgd_jax.estimate_trace(matvec, PARAMS, key=jax.random.key(1), samples=2000)
    assert 0 < abs(other.value - value) < 6 * error


@pytest.mark.parametrize("case", ["hessian"], indirect=True)
def test_the_diagonal_and_each_leafs_trace_are_those_of_the_matrix_with_honest_errors(case):
    (matvec, matrix), options = case, {"key": KEY, "samples": 2000}
    off_diagonal = matrix - np.diag(np.diag(matrix))
    diagonal = cgd_jax.estimate_diagonal(matvec, PARAMS, **options)
    assert jax.tree.map(jnp.shape, diagonal.value) == jax.tree.map(jnp.shape, PARAMS)
    assert_close(flat(diagonal.standard_error), np.linalg.norm(off_diagonal, axis=1) / 2000**0.5, rtol=0.1)
    scores = (flat(diagonal.value) - np.diag(matrix)) / flat(diagonal.standard_error)
    assert np.abs(scores).max() < 4.5 and 0.6 < scores.std() < 1.4

    shares = cgd_jax.estimate_trace(matvec, PARAMS, by_leaf=True, **options)
    assert jax.tree.structure(shares.value) == jax.tree.structure(PARAMS)
    assert_close(flat(shares.value), flat(jax.tree.map(jnp.sum, diagonal.value)), rtol=1e-4)
    assert_close(flat(shares.value).sum(), cgd_jax.estimate_trace(matvec, PARAMS, **options).value, rtol=1e-4)
    owners = np.repeat(np.arange(4), [leaf.size for leaf in jax.tree.leaves(PARAMS)])
    for leaf, error in enumerate(flat(shares.standard_error)):
        rows = off_diagonal[owners == leaf]
        variance = np.sum(rows**2) + np.sum(rows[:, owners == leaf] ** 2)
        assert error == pytest.approx(np.sqrt(variance / 2000), rel=0.1)


def test_the_diagonals_error_neither_underflows_nor_overflows(dtype):
    for scale in jnp.array([1e-25, 1e25], dtype):
        value, error = cgd_jax.estimate_diagonal(lambda v, scale=scale: scale * v.sum() + 0 * v, jnp.ones(2), key=KEY)
        assert value.dtype == error.dtype == dtype
        assert_close(error / scale, 0.1, rtol=0.05)
        assert_close(value / scale, 1, atol=0.4)


@pytest.mark.parametrize("levels", [[0.0], [2.0], [1e-25, 3e-25], [-1.0, 0.0, 5.0]])
def test_few_distinct_eigenvalues_do_not_break_the_quadrature(levels, dtype):
    diagonal = jnp.asarray(np.resize(levels, N), dtype)
    nodes, weights = map(np.asarray, cgd_jax.spectral_density(lambda v: diagonal * v, diagonal, key=KEY, depth=10))
    slack = 1e-4 * max(levels)
    assert nodes.dtype == dtype and min(levels) - slack <= nodes.min() and nodes.max() <= max(levels) + slack
    assert_close([weights[abs(nodes - level) <= slack].sum() for level in levels], 1 / len(levels), 1e-4)
    value, error = cgd_jax.estimate_trace(lambda v: diagonal * v, diagonal, key=KEY)
    assert value == pytest.approx(N * np.mean(levels), rel=1e-5, abs=0) and error <= slack


def test_a_solver_gives_up_soon_on_noise_that_it_cannot_get_below():
    diagonal = jnp.linspace(0, 1, N).at[0].set(2.0)
    pairs = cgd_jax.operator_eigenpairs(lambda v: diagonal * v + 1e-2 * jnp.sin(1e4 * v[::-1]), diagonal)
    assert not pairs.converged and pairs.hvps < 200 and np.isfinite(pairs.values).all()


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
    ],
)
def test_bad_requests_name_the_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()
