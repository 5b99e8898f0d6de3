import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from curvature_problems import N, assert_close, flat, network, quadratic, quadratic_form
from jax.flatten_util import ravel_pytree

import cgd_jax
from cgd_jax import InconclusiveWarning, problems
from cgd_jax._core import trees
from cgd_jax.curvature import dense, lanczos

both_paths = pytest.mark.parametrize("method", ["dense", "matrix_free"])
every_path = pytest.mark.parametrize("path", ["dense", "lanczos", "davidson"])


def top(path, loss, x, **options):
    """The sharpness by each of the solvers. A `start` of zeros is a random one."""
    start = jnp.zeros_like(x) if path == "davidson" else None
    return cgd_jax.sharpness(loss, x, method="dense" if path == "dense" else "matrix_free", start=start, **options)


@every_path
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
def test_sharpness_is_the_largest_algebraic_eigenvalue_at_any_scale(head, rest, expected, path, dtype):
    for scale in [1.0, 1e-25, 1e25] + [1e-200, 1e200] * (dtype is np.float64):
        loss, x = quadratic(scale * np.array(head), scale * rest)
        found = float(top(path, loss, x)) / scale
        assert found == pytest.approx(expected, abs=5e-5 if dtype is np.float32 else 1e-9)


@every_path
@pytest.mark.full
def test_the_diagonal_networks_start_has_a_plus_minus_pair_and_the_plus_wins(path):
    loss = lambda w: (jnp.array([1.0, 0.5]) @ (w[0] ** 2 - w[1] ** 2) - 1) ** 2 / 4
    assert top(path, loss, jnp.full((2, 2), 0.01)) == pytest.approx(1.0002, abs=2e-6)


@every_path
@pytest.mark.parametrize("n", [1, 2])
@pytest.mark.full
def test_tiny_problems_are_exact(n, path):
    assert top(path, *quadratic([-2.0, 3.0][:n], n=n)) == pytest.approx([-2, 3][n - 1], 1e-6)


@both_paths
def test_repeated_eigenvalues_count_at_either_end(method):
    loss, x = quadratic([3, 3, 3, -4, -4], np.linspace(-1, 1, N - 5))
    for which, expected in [("largest", [3, 3, 3]), ("smallest", [-4, -4, -1])]:
        pairs = cgd_jax.eigenpairs(loss, x, 3, which=which, method=method)
        assert pairs.converged
        assert_close(pairs.values, expected, rtol=1e-5)
        assert_close(np.asarray(pairs.vectors) @ np.asarray(pairs.vectors).T, np.eye(3), atol=1e-5)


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


@pytest.mark.full
def test_random_spectra_match_numpy(dtype):
    rng = np.random.default_rng(0)
    for _ in range(6):
        rotation = np.linalg.qr(rng.normal(size=(N, N)))[0]
        spectrum = np.sort(rng.standard_t(rng.uniform(2, 20), N).round(rng.integers(0, 4)) + rng.normal())[::-1]
        matrix = rotation * spectrum @ rotation.T
        pairs = cgd_jax.eigenpairs(*quadratic_form(matrix), k=3)
        assert pairs.converged and pairs.values.dtype == dtype
        assert_close(pairs.values, spectrum[:3], rtol=1e-4 if dtype is np.float32 else 1e-8)
        found = cgd_jax.sharpness(*quadratic_form(matrix))
        assert found == pytest.approx(spectrum[0], rel=1e-4 if dtype is np.float32 else 1e-8)
        vectors, values = np.asarray(pairs.vectors, float), np.asarray(pairs.values)
        true_residuals = np.linalg.norm(vectors @ matrix - values[:, None] * vectors, axis=1)
        assert_close(pairs.residuals, true_residuals, atol=50 * np.finfo(dtype).eps * abs(spectrum).max())


@pytest.mark.full
def test_running_out_of_products_is_reported():
    loss, x = quadratic([], np.linspace(0, 1, N))
    pairs = cgd_jax.eigenpairs(loss, x, max_hvps=8)
    assert not pairs.converged and pairs.hvps == 8 and pairs.residuals[0] > 1e-3
    with pytest.warns(InconclusiveWarning, match="after 8 Hessian-vector products. Raise max_hvps"):
        assert np.isnan(cgd_jax.sharpness(loss, x, max_hvps=8))
    # An exact eigenvector is not enough, if no products are left to show that it is the top one.
    second = cgd_jax.eigenpairs(loss, x, max_hvps=8, start=jnp.eye(N)[-2])
    assert not second.converged and second.values[0] == pytest.approx(1 - 1 / (N - 1))


@every_path
def test_undefined_curvature_is_nan(path, recwarn):
    warnings.simplefilter("always")
    loss, x = quadratic([], 1.0)
    assert np.isnan(top(path, loss, x.at[0].set(jnp.nan)))
    assert np.isnan(top(path, lambda w: jnp.linalg.norm(w) ** 2, jnp.zeros(2)))
    assert ["not finite" in str(each.message) for each in recwarn] == [True] * 2


def test_other_results_without_a_flag_warn_once_of_a_nan(recwarn):
    loss, x, key = lambda w: jnp.linalg.norm(w) ** 2, jnp.zeros(2), jax.random.key(0)
    matvec = cgd_jax.hessian_operator(loss, x)
    assert not cgd_jax.eigenpairs(loss, x).converged and not recwarn
    assert np.isnan(cgd_jax.hessian(loss, x)).all() and np.isnan(cgd_jax.estimate_trace(matvec, x, key=key).value)
    assert np.isnan(cgd_jax.spectral_density(matvec, x, key=key).nodes).all()
    assert np.isnan(cgd_jax.estimate_diagonal(matvec, x, key=key).value).all()
    assert [(each.category, each.filename) for each in recwarn] == [(InconclusiveWarning, __file__)] * 4


@pytest.mark.full
def test_a_call_gives_the_same_with_and_without_jit():
    loss, x = quadratic([3, 3, 2.9], np.linspace(0, 0.01, N - 3))
    read = lambda x: (cgd_jax.sharpness(loss, x), cgd_jax.eigenpairs(loss, x, k=2))
    for sharpness, pairs in read(x), jax.jit(read)(x):
        assert_close([sharpness, *pairs.values], 3, rtol=1e-5)
        assert pairs.hvps == read(x)[1].hvps


def test_lanczos_goes_over_its_earlier_steps_only_a_few_times(monkeypatch):
    """On a GPU, each turn of a loop of unknown length waits for the host."""
    turns, take_turn = [], lanczos.Polynomials.next

    def counted(*args):
        jax.debug.callback(lambda: turns.append(1))
        return take_turn(*args)

    monkeypatch.setattr(lanczos.Polynomials, "next", counted)
    crowded, goal = jnp.linspace(0, 1, 2000), lanczos.Goal(tol=1e-3, rounding=4e-6, max_products=1000)
    found = lanczos.top_eigenvalue(lambda vector: crowded * vector, crowded, goal, seed=0)
    jax.effects_barrier()
    assert found.value == pytest.approx(1, rel=1e-4)
    assert 100 < found.products < len(turns) < 5 * found.products


def test_an_eigenvalue_that_the_start_barely_touches_overtakes_the_upper_bound():
    """The start's part along it is so small that the first products rule it out."""
    start = np.asarray(trees.random_like(jnp.ones(N)), float)
    start, direction = start / np.linalg.norm(start), np.eye(N)[0]
    direction += (1e-6 - direction @ start) * start
    rest = np.eye(N) - np.outer(direction, direction) / (direction @ direction)
    matrix = rest @ np.diag(np.linspace(0, 1, N)) @ rest + 3 * (np.eye(N) - rest)
    assert cgd_jax.sharpness(*quadratic_form(matrix)) == pytest.approx(3, rel=1e-5)


@every_path
def test_a_gradient_whose_jacobian_is_not_symmetric_has_no_sharpness(path, recwarn):
    matrix = jnp.asarray(np.random.default_rng(0).normal(size=(N, N)), jnp.float32)
    loss = jax.custom_jvp(lambda x: x @ x)
    loss.defjvps(lambda tangent, _, x: tangent @ (matrix @ x))
    assert np.isnan(top(path, loss, jnp.ones(N)))
    assert ["symmetric" in str(each.message) for each in recwarn] == [True]


@pytest.mark.full
def test_an_easy_float32_problem_with_many_parameters_converges():
    diagonal = jnp.linspace(0.1, 1, 300_000).at[5].set(2.0).reshape(2, -1)
    loss, x = lambda x: 0.5 * jnp.sum(diagonal[0] * x[0] ** 2 + diagonal[1] * x[1] ** 2), list(jnp.zeros_like(diagonal))
    pairs = cgd_jax.eigenpairs(loss, x)
    assert pairs.converged and pairs.hvps < 30 and pairs.values[0] == pytest.approx(2, rel=2e-6)
    assert cgd_jax.sharpness(loss, x) == pytest.approx(2, rel=2e-6)


def test_sharpness_holds_a_few_copies_of_the_parameters():
    like = [jax.ShapeDtypeStruct((500, 500), jnp.float32)] * 2
    loss = lambda p: jnp.sum(jnp.tanh(p[0][:8] @ p[1]) ** 2)
    program = jax.jit(lambda p: cgd_jax.sharpness(loss, p)).lower(like).compile()
    assert program.memory_analysis().temp_size_in_bytes < 8 * (2 * 500 * 500 * 4)


@pytest.mark.full
@pytest.mark.parametrize("size", [4, N])
def test_the_gradient_of_the_sharpness_in_parameters_and_in_data(size, dtype):
    rng = np.random.default_rng(0)
    data, x = jnp.asarray(rng.normal(size=(20, size)) / size**0.5), jnp.asarray(rng.normal(size=size))
    read = lambda x, data: cgd_jax.sharpness(lambda x: jnp.sum((data @ x) ** 4) / 12, x)
    exact = lambda x, data: jnp.linalg.eigvalsh(data.T * (data @ x) ** 2 @ data)[-1]
    found, expected = (jax.jit(jax.value_and_grad(f, (0, 1)))(x, data) for f in (read, exact))
    assert_close(flat(found), flat(expected), atol=(1e-3 if dtype is np.float32 else 1e-5) * expected[0])


@pytest.mark.full
def test_iterated_eigenvalues_have_derivatives_and_their_vectors_say_that_they_have_none():
    x = jnp.linspace(0, 1, N).at[:2].set(jnp.array([3.0, 2.0]))
    pairs = lambda x: cgd_jax.eigenpairs(lambda x: -jnp.sum(x**4) / 12, x, k=2, which="smallest")[:2]
    values, vectors = jax.jvp(pairs, (x,), (jnp.ones(N),))[1]
    assert_close(values, [-6, -4], rtol=1e-4)
    assert np.isnan(vectors).all()


@both_paths
def test_jit_and_vmap_over_data_and_parameters(method):
    read = lambda a, x: cgd_jax.sharpness(lambda x: a * jnp.sum(x**4) / 12, x, method=method)
    points = jnp.outer(jnp.array([1.0, 2.0, jnp.nan]), jnp.linspace(0, 1, 30))
    found = jax.jit(jax.vmap(read))(jnp.array([1.0, 3.0, 1.0]), points)
    assert_close(found[:2], [1, 12], rtol=1e-5)
    assert np.isnan(found[2])


@pytest.mark.full
def test_a_networks_pairs_are_pytrees_that_match_the_dense_hessian(monkeypatch):
    loss, params = network([6, 10, 3], 32, jax.nn.relu, problems.cross_entropy)
    matrix = np.asarray(cgd_jax.hessian(loss, params))
    pairs = cgd_jax.eigenpairs(loss, params, k=2)
    assert_close(pairs.values, np.linalg.eigvalsh(matrix)[:-3:-1], rtol=1e-5)
    assert pairs.vectors[0]["w"].shape == (2, 6, 10)
    first = flat(jax.tree.map(lambda leaf: leaf[0], pairs.vectors))
    assert_close(matrix @ first, pairs.values[0] * first, atol=2e-4)

    monkeypatch.setattr(dense, "_BYTES_IN_FLIGHT", 2**17)
    in_blocks = cgd_jax.hessian(lambda p: 2 * loss(p), params)
    assert_close(in_blocks, 2 * matrix, atol=1e-5)


@both_paths
def test_a_preconditioner_divides_the_hessian_and_an_infinite_entry_freezes_its_parameter(method):
    loss, x = quadratic([9, 4, 3], 1.0)
    diagonal = jnp.ones(N).at[:2].set(jnp.array([jnp.inf, 0.5]))
    assert cgd_jax.sharpness(loss, x, preconditioner=diagonal, method=method) == pytest.approx(8, rel=1e-5)


def test_half_precision_and_none_leaves():
    params = {"w": jnp.ones(3, jnp.bfloat16), "static": None}
    pairs = cgd_jax.eigenpairs(lambda p: 0.5005 * jnp.sum(p["w"] ** 2), params)
    assert pairs.values[0] == pytest.approx(1.001, rel=1e-6) and pairs.vectors["static"] is None


@pytest.mark.parametrize("criterion", [problems.squared_error, problems.cross_entropy])
@pytest.mark.full
def test_float32_products_match_a_float64_reference_on_the_accelerator_and_the_cpu(criterion):
    """Within 5e-6 of one reference, any two devices are within 1e-5. TF32 would be off by about 5e-4."""
    loss, params = network([64, 128, 128, 16], 256, criterion=criterion)
    vector = np.random.default_rng(1).normal(size=ravel_pytree(params)[0].size).astype("f4")
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        point, unravel = ravel_pytree(jax.tree.map(lambda leaf: leaf.astype("f8"), params))
        by_hand = jax.jit(lambda v: jax.jvp(jax.grad(lambda x: loss(unravel(x))), (point,), (v,))[1])
        reference = np.asarray(by_hand(vector.astype("f8")))
    for device in {jax.devices()[0], jax.devices("cpu")[0]}:
        with jax.default_device(device), jax.default_matmul_precision("tensorfloat32"):
            found = jax.jit(lambda p, v: ravel_pytree(cgd_jax.hessian_operator(loss, p)(ravel_pytree(p)[1](v)))[0])(
                params, vector
            )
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


def test_a_new_lambda_with_new_data_does_not_compile_again(caplog):
    def read(data):
        return cgd_jax.hessian(lambda x: jnp.sum(jax.nn.relu(data * x) ** 2), jnp.ones(2))[0, 0]

    with jax.log_compiles():
        assert read(np.full(2, 1.0, "f")) == 2 and "Compiling" in caplog.text
        caplog.clear()
        assert read(np.full(2, 2.0, "f")) == 8 and "Compiling" not in caplog.text


def test_a_dense_request_that_cannot_fit_names_the_alternative():
    for request in [cgd_jax.hessian, lambda *args: cgd_jax.eigenpairs(*args, method="dense")]:
        with pytest.raises(MemoryError, match=r"1,000,000 parameters.*sharpness or eigenpairs"):
            request(jnp.sum, jnp.zeros(10**6))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"k": 0}, ValueError, "at least 1"),
        ({"k": 4}, ValueError, "only 3 eigenvalues"),
        ({"k": 1.5}, ValueError, "whole number"),
        ({"which": "LM"}, ValueError, "largest"),
        ({"method": "lanczos"}, ValueError, "matrix_free"),
        ({"tol": 0.0}, ValueError, "tol"),
        ({"preconditioner": np.ones(4)}, ValueError, "preconditioner must be a pytree like"),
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


@pytest.mark.full
def test_the_memory_of_a_product_does_not_grow_with_the_data():
    params = problems.init_mlp(jax.random.key(0), [4, 256, 1])

    def working_bytes(rows):
        def product(data, vector):
            loss = cgd_jax.dataset_loss(lambda p, x: jnp.mean(problems.mlp(p, x) ** 2), data, 100)
            return cgd_jax.hessian_operator(loss, params)(vector)

        program = jax.jit(product).lower(np.zeros((rows, 4), "f4"), params).compile()
        return program.memory_analysis().temp_size_in_bytes

    assert working_bytes(20_050) < 1.5 * working_bytes(1_050)


@pytest.mark.parametrize("data", [(np.ones(3), np.ones(4)), np.ones(0), 1.0, {}])
def test_data_without_one_number_of_rows_is_refused(data):
    with pytest.raises(ValueError, match="number of rows"):
        cgd_jax.dataset_loss(lambda w, x: w, data, 2)
