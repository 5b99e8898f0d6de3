import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import cgd_jax
from cgd_jax import problems
from cgd_jax.curvature import dense
from cgd_jax.curvature.products import hessian_product

both_paths = pytest.mark.parametrize("method", ["dense", "matrix_free"])
N = 120  # one size, so that the tests share compiled code


def quadratic(head, rest=0.0, n=N):
    """A loss whose Hessian is diag(head..., rest...), and a point."""
    return quadratic_form(np.diag(np.concatenate([head, np.broadcast_to(rest, n - len(head))])))


def quadratic_form(matrix):
    matrix = jnp.asarray(matrix)
    return lambda x: 0.5 * x @ matrix @ x, jnp.ones(len(matrix))


def network(widths, rows, activation=jnp.tanh, criterion=problems.squared_error):
    """A loss that follows its parameters' dtype, and float32 parameters drawn on the host."""
    rng = np.random.default_rng(0)
    x, labels = rng.normal(size=(rows, widths[0])).astype("f4"), rng.integers(widths[-1], size=rows, dtype="i4")
    params = [
        {"w": (rng.normal(size=(a, b)) / a**0.5).astype("f4"), "b": np.zeros(b, "f4")}
        for a, b in itertools.pairwise(widths)
    ]
    return lambda p: criterion(problems.mlp(p, jnp.asarray(x, p[0]["w"].dtype), activation), labels), params


@both_paths
@pytest.mark.parametrize(
    ("head", "rest", "expected"),
    [
        ([3, -5], 1.0, 3),
        ([], -np.arange(1.0, N + 1), -1),
        ([1, 0.99], 0.5, 1),
        ([1, -1], 0.0, 1),
        ([], 0.0, 0),
        ([], 2.0, 2),
        ([7, 4], 0.0, 7),
        ([-7, -4], 0.0, 0),
    ],
    ids=["indefinite", "concave", "close", "plus-minus", "zero", "identity", "low-rank", "flat-top"],
)
def test_sharpness_is_the_largest_algebraic_eigenvalue_at_any_scale(head, rest, expected, method, dtype):
    for scale in [1.0, 1e-25, 1e25] + [1e-200, 1e200] * (dtype is np.float64):
        loss, x = quadratic(scale * np.array(head), scale * rest)
        found = float(cgd_jax.sharpness(loss, x, method=method)) / scale
        assert found == pytest.approx(expected, abs=5e-5 if dtype is np.float32 else 1e-9)


@both_paths
def test_the_diagonal_networks_start_has_a_plus_minus_pair_and_the_plus_wins(method):
    loss = lambda w: (jnp.array([1.0, 0.5]) @ (w[0] ** 2 - w[1] ** 2) - 1) ** 2 / 4
    assert cgd_jax.sharpness(loss, jnp.full((2, 2), 0.01), method=method) == pytest.approx(1.0002, abs=2e-6)


@both_paths
@pytest.mark.parametrize("n", [1, 2])
def test_tiny_problems_are_exact(n, method):
    assert cgd_jax.sharpness(*quadratic([-2.0, 3.0][:n], n=n), method=method) == pytest.approx([-2, 3][n - 1], 1e-6)


@both_paths
def test_repeated_eigenvalues_count_at_either_end(method):
    loss, x = quadratic([3, 3, 3, -4, -4], np.linspace(-1, 1, N - 5))
    for which, expected in [("largest", [3, 3, 3]), ("smallest", [-4, -4, -1])]:
        pairs = cgd_jax.eigenpairs(loss, x, 3, which=which, method=method)
        assert pairs.converged
        np.testing.assert_allclose(pairs.values, expected, rtol=1e-5)
        np.testing.assert_allclose(np.asarray(pairs.vectors) @ np.asarray(pairs.vectors).T, np.eye(3), atol=1e-5)


@pytest.mark.parametrize("second", [0.5, 0.999])
def test_a_start_on_the_wrong_eigenvectors_still_gives_the_first(second):
    loss, x = quadratic([1, second, 0.45, 0.44], np.linspace(-0.4, 0.4, N - 4))
    for start in [jnp.eye(N)[1], jnp.eye(N)[1:4], jnp.zeros(N), jnp.full(N, jnp.nan), jnp.eye(N)[np.array([1, 1, 1])]]:
        assert cgd_jax.sharpness(loss, x, start=start) == pytest.approx(1, rel=2e-5)


def test_a_good_start_saves_products():
    loss, x = quadratic([1, 0.8], np.linspace(0, 0.7, N - 2))
    cold = cgd_jax.eigenpairs(loss, x)
    warm = cgd_jax.eigenpairs(loss, x, start=cold.vectors[0])
    assert warm.converged and warm.hvps < 0.7 * cold.hvps


def test_random_spectra_match_numpy(dtype):
    rng = np.random.default_rng(0)
    for _ in range(12):
        rotation = np.linalg.qr(rng.normal(size=(N, N)))[0]
        spectrum = np.sort(rng.standard_t(rng.uniform(2, 20), N).round(rng.integers(0, 4)) + rng.normal())[::-1]
        matrix = rotation * spectrum @ rotation.T
        pairs = cgd_jax.eigenpairs(*quadratic_form(matrix), k=3)
        assert pairs.converged and pairs.values.dtype == dtype
        np.testing.assert_allclose(pairs.values, spectrum[:3], rtol=1e-4 if dtype is np.float32 else 1e-8)
        vectors, values = np.asarray(pairs.vectors, float), np.asarray(pairs.values)
        true_residuals = np.linalg.norm(vectors @ matrix - values[:, None] * vectors, axis=1)
        np.testing.assert_allclose(pairs.residuals, true_residuals, atol=50 * np.finfo(dtype).eps * abs(spectrum).max())


def test_running_out_of_products_is_reported():
    loss, x = quadratic([], np.linspace(0, 1, N))
    pairs = cgd_jax.eigenpairs(loss, x, max_hvps=8)
    assert not pairs.converged and pairs.hvps == 8 and pairs.residuals[0] > 1e-3
    assert np.isnan(cgd_jax.sharpness(loss, x, max_hvps=8))
    # An exact eigenvector is not enough, if no products are left to show that it is the top one.
    assert not cgd_jax.eigenpairs(loss, x, max_hvps=8, start=jnp.eye(N)[-2]).converged


@both_paths
def test_undefined_curvature_is_nan_and_not_converged(method):
    pairs = cgd_jax.eigenpairs(lambda w: jnp.linalg.norm(w) ** 2, jnp.zeros(4), method=method)
    assert np.isnan(pairs.values).all() and not pairs.converged
    loss, x = quadratic([], 1.0)
    assert np.isnan(cgd_jax.sharpness(loss, x.at[0].set(jnp.nan), method=method))


@both_paths
def test_jit_and_vmap_over_data_and_parameters(method):
    read = lambda a, x: cgd_jax.sharpness(lambda x: a * jnp.sum(x**4) / 12, x, method=method)
    points = jnp.outer(jnp.array([1.0, 2.0, jnp.nan]), jnp.linspace(0, 1, 30))
    np.testing.assert_allclose(jax.jit(jax.vmap(read))(jnp.array([1.0, 3.0, 1.0]), points), [1, 12, np.nan], 1e-5)


def test_a_networks_pairs_are_pytrees_that_match_the_dense_hessian(monkeypatch):
    loss, params = network([6, 10, 3], 32, jax.nn.relu, problems.cross_entropy)
    matrix = np.asarray(cgd_jax.hessian(loss, params))
    pairs = cgd_jax.eigenpairs(loss, params, k=2)
    np.testing.assert_allclose(pairs.values, np.linalg.eigvalsh(matrix)[:-3:-1], rtol=1e-5)
    assert pairs.vectors[0]["w"].shape == (2, 6, 10)
    top = np.asarray(ravel_pytree(jax.tree.map(lambda leaf: leaf[0], pairs.vectors))[0])
    np.testing.assert_allclose(matrix @ top, pairs.values[0] * top, atol=2e-4)

    monkeypatch.setattr(dense, "_BYTES_IN_FLIGHT", 2**17)
    in_blocks = cgd_jax.hessian(lambda p: 2 * loss(p), params)
    np.testing.assert_allclose(in_blocks, 2 * matrix, atol=1e-5)


def test_half_precision_and_none_leaves():
    params = {"w": jnp.ones(3, jnp.bfloat16), "static": None}
    pairs = cgd_jax.eigenpairs(lambda p: 0.5005 * jnp.sum(p["w"] ** 2), params)
    assert pairs.values[0] == pytest.approx(1.001, rel=1e-6) and pairs.vectors["static"] is None


@pytest.mark.parametrize("criterion", [problems.squared_error, problems.cross_entropy])
def test_float32_products_match_a_float64_reference_on_the_accelerator_and_the_cpu(criterion):
    """Within 5e-6 of one reference, any two devices are within 1e-5. TF32 would be off by about 5e-4."""
    loss, params = network([64, 128, 128, 16], 256, criterion=criterion)
    vector = np.random.default_rng(1).normal(size=ravel_pytree(params)[0].size).astype("f4")
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        flat, unravel = ravel_pytree(jax.tree.map(lambda leaf: leaf.astype("f8"), params))
        by_hand = jax.jit(lambda v: jax.jvp(jax.grad(lambda x: loss(unravel(x))), (flat,), (v,))[1])
        reference = np.asarray(by_hand(vector.astype("f8")))
    for device in {jax.devices()[0], jax.devices("cpu")[0]}:
        with jax.default_device(device), jax.default_matmul_precision("tensorfloat32"):
            found = jax.jit(lambda p, v: hessian_product(loss, p)(v))(params, vector)
        assert (found.dtype, reference.dtype, found.device) == (np.float32, np.float64, device)
        error = np.linalg.norm(np.asarray(found) - reference) / np.linalg.norm(reference)
        print(f"{device.device_kind}: relative error {error:.1e}")
        assert error < 5e-6


def monitored(loss, params):
    monitor = cgd_jax.track_sharpness()
    return monitor.update(params, monitor.init(params), params, value_fn=loss)[1]


@pytest.mark.parametrize("function", [cgd_jax.hessian, cgd_jax.sharpness, monitored])
def test_every_matrix_product_asks_for_full_precision(function):
    """A CPU computes the same either way, so read the request from the lowered program."""
    loss, params = network([6, 10, 3], 32)
    loss = jax.jit(loss)
    loss(params)  # a trace at the default precision must not be reused
    text = jax.jit(lambda p: function(loss, p)).lower(params).as_text()
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert len(products) > 5 and all("HIGHEST, HIGHEST" in line for line in products)


def test_rebound_data_and_new_derivative_rules_are_seen():
    loss = lambda x: number * jnp.sum(array * x**2) / 2
    for number, array in [(1.0, np.ones(2)), (1.0, np.full(2, 3.0)), (2.0, np.full(2, 3.0))]:
        assert cgd_jax.sharpness(loss, jnp.ones(2)) == pytest.approx(number * array[0])
        assert cgd_jax.sharpness(jax.jit(lambda x: loss(x)), jnp.ones(2)) == pytest.approx(number * array[0])
    for slope in [2.0, 5.0]:
        square = jax.custom_jvp(lambda x: x**2)
        square.defjvps(lambda tangent, _, x, slope=slope: slope * x * tangent)
        assert cgd_jax.hessian(square, 1.0) == slope


def test_a_new_lambda_with_new_data_does_not_compile_again():
    def read(data):
        return cgd_jax.hessian(lambda x: jnp.sum(jax.nn.relu(data * x) ** 2), jnp.ones(2))[0, 0]

    assert read(jnp.ones(2)) == 2
    compiled = dense.dense_hessian._cache_size()
    assert read(2 * jnp.ones(2)) == 8
    assert dense.dense_hessian._cache_size() == compiled


def test_a_dense_request_that_cannot_fit_names_the_alternative():
    for request in [cgd_jax.hessian, lambda *args: cgd_jax.eigenpairs(*args, method="dense")]:
        with pytest.raises(MemoryError, match=r"1,000,000 parameters.*sharpness or eigenpairs"):
            request(jnp.sum, jnp.zeros(10**6))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"k": 0}, ValueError, "at least 1"),
        ({"k": 4}, ValueError, "only 3 eigenvalues"),
        ({"k": 1.5}, TypeError, "integer"),
        ({"which": "LM"}, ValueError, "largest"),
        ({"method": "lanczos"}, ValueError, "matrix_free"),
        ({"tol": 0.0}, ValueError, "tol"),
        ({"start": np.ones(4)}, ValueError, "start must be a pytree like"),
        ({"params": np.ones(3, complex)}, TypeError, "real floating-point"),
        ({"loss_fn": jnp.square}, ValueError, "real scalar"),
    ],
)
def test_bad_requests_name_the_cause(options, error, message):
    with pytest.raises(error, match=message):
        cgd_jax.eigenpairs(**{"loss_fn": jnp.sum, "params": jnp.ones(3), **options})


@both_paths
def test_a_short_last_batch_is_weighted_by_its_rows(method):
    for batch_size in [2, 5] if method == "dense" else [2]:
        loss = cgd_jax.dataset_loss(
            lambda w, b: jnp.mean((b["x"] * w) ** 2) / 2, {"x": np.array([1.0, 1, 4])}, batch_size
        )
        assert cgd_jax.sharpness(loss, 1.0, method=method) == pytest.approx(6, rel=1e-6)


def test_the_memory_of_a_product_does_not_grow_with_the_data():
    params = problems.init_mlp(jax.random.key(0), [4, 256, 1])

    def working_bytes(rows):
        def product(data, vector):
            loss = cgd_jax.dataset_loss(lambda p, x: jnp.mean(problems.mlp(p, x) ** 2), data, 100)
            return hessian_product(loss, params)(vector)

        program = jax.jit(product).lower(np.zeros((rows, 4), "f4"), ravel_pytree(params)[0]).compile()
        return program.memory_analysis().temp_size_in_bytes

    assert working_bytes(20_050) < 1.5 * working_bytes(1_050)


@pytest.mark.parametrize("data", [(np.ones(3), np.ones(4)), np.ones(0), 1.0, {}])
def test_data_without_one_number_of_rows_is_refused(data):
    with pytest.raises(ValueError, match="number of rows"):
        cgd_jax.dataset_loss(lambda w, x: w, data, 2)
