import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray as xr

from cgd_jax import History, Max, Mean, Min, Outcome, Run, Static, cgd, count_labels, sweep, trajectory
from cgd_jax.problems import init_mlp, minibatches, mlp


def parabola(eta):
    return Run(lambda x: x**2, 1.0, optax.sgd(eta))


def in_bfloat16(eta):
    return Run(lambda x: x**2, jnp.bfloat16(1), optax.sgd(eta))


def diagonal(eta, alpha):
    loss = lambda w: (jnp.sum(jnp.array([1.0, 0.5]) * (w["plus"] ** 2 - w["minus"] ** 2)) - 1) ** 2 / 4
    return Run(loss, {"plus": jnp.full(2, alpha), "minus": jnp.full(2, alpha)}, optax.sgd(eta))


def network(eta, seed):
    x = np.random.default_rng(0).normal(size=(40, 3))
    loss = lambda layers, batch: jnp.mean((mlp(layers, batch[0])[:, 0] - batch[1]) ** 2)
    first, batches = jax.random.split(jax.random.key(seed))
    batch_fn = minibatches((x, np.sin(x[:, 0])), 8)
    return Run(loss, init_mlp(first, [3, 8, 1]), optax.adam(eta), batch_fn=batch_fn, key=batches)


@contextlib.contextmanager
def compilations():
    seen = []
    listener = lambda event, *_, **__: seen.append(event) if event.endswith("backend_compile_duration") else None
    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)


def test_result_is_labelled_by_the_grid(dtype):
    result = sweep(lambda eta, k: Run(lambda x: x**2, 2.0, cgd(eta, 0.0, k)), {"eta": [0.1, 0.2], "k": [0, 0.5, 1]}, 3)
    assert result.loss.dims == ("eta", "k")
    expected = 4 * (1 - result.eta * (2 - result.k)) ** 6
    xr.testing.assert_allclose(result.loss, expected.astype(dtype), rtol=1e-6)
    assert result.sel(eta=0.1, k=0.5).steps == 3
    assert result.outcome.attrs["flag_meanings"].split() == [outcome.name for outcome in Outcome]
    assert count_labels(result.outcome) == {"undecided": 6}


def test_results_do_not_depend_on_tile_size_cell_order_or_neighbours(float64):
    # The grid holds chaotic cells, which would magnify any difference in rounding, and diverging ones.
    grid = {"eta": np.linspace(0.05, 2.6, 61), "alpha": np.geomspace(1e-4, 0.5, 37)}
    whole = sweep(diagonal, grid, 600)
    assert {"converged", "diverged", "undecided"} <= set(count_labels(whole.outcome))
    xr.testing.assert_identical(sweep(diagonal, grid, 600, tile_size=32), whole)
    shuffled = {name: np.random.default_rng(0).permutation(grid[name]) for name in ("alpha", "eta")}
    xr.testing.assert_identical(sweep(diagonal, shuffled, 600).sel(grid).transpose(*grid), whole)
    few = {"eta": grid["eta"][::9], "alpha": grid["alpha"][:1]}
    xr.testing.assert_identical(sweep(diagonal, few, 600), whole.sel(few))


@pytest.mark.full
def test_minibatch_cells_match_their_own_trajectories(float64):
    result = sweep(network, {"eta": [0.01, 0.03, 1e300], "seed": [0, 7]}, 110, tile_size=2)
    history, _ = trajectory(network(0.03, 7), 110)
    np.testing.assert_allclose(result.loss.sel(eta=0.03, seed=7), history.loss[-1], rtol=1e-8)
    np.testing.assert_allclose(result.grad_norm.sel(eta=0.03, seed=7), history.grad_norm[-1], rtol=1e-8)
    assert (result.outcome[2] == Outcome.diverged).all()
    assert (result.steps[:2] == 110).all()


def test_optimisers_that_need_the_loss_function_work():
    make_run = lambda a: Run(lambda x: (a - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2, jnp.zeros(2), optax.lbfgs())
    result = sweep(make_run, {"a": [1.0, 1.5]}, 60, observe={"x": lambda run: run.params}, tile_size=1)
    np.testing.assert_allclose(result.x, [[1, 1], [1.5, 2.25]], atol=1e-3)


def test_observers_see_every_step(dtype):
    x = lambda run: run.params
    observe = {"end": x, "high": Max(lambda run: -run.params), "low": Min(x), "mean": Mean(x), "path": History(x, 50)}
    result = sweep(parabola, {"eta": [0.01, 0.75, 1.0, 1e6]}, 410, observe=observe)
    path = (1 - 2 * result.eta.values[:3, None]) ** np.arange(411)
    expected = {
        "end": path[:, -1],
        "high": -path.min(1),
        "low": path.min(1),
        "mean": path.mean(1),
        "path": path[:, ::50],
    }
    for name, values in expected.items():
        np.testing.assert_allclose(result[name][:3], values, rtol=1e-4, atol=1e-30, err_msg=name)
    assert result.step.values.tolist() == list(range(0, 411, 50))
    assert result.path[3, 0] == 1
    assert result.path[3, -1].isnull()


def test_static_axes_reach_make_run_as_they_are():
    seen = []

    def make_run(name, eta, width, flip, seed):
        seen.append((name, width, flip, seed.dtype))
        return Run(lambda x: x @ x, jnp.full(width, -1.0 if flip else 1.0), getattr(optax, name)(eta))

    grid = {"name": ["sgd"], "eta": [0.25, 0.5], "width": Static([1, 3]), "flip": [True], "seed": np.arange(2)}
    result = sweep(make_run, grid, 1, observe={"first": lambda run: run.params[0]})
    assert seen == [("sgd", 1, True, jnp.int32), ("sgd", 3, True, jnp.int32)]
    assert result.loss.dims == tuple(grid)
    assert result.loss.sel(name="sgd", flip=True, seed=0).values.tolist() == [[0.25, 0.75], [0, 0]]
    assert result["first"].sel(eta=0.25).max() == -0.5


def test_a_grid_of_static_axes_alone_runs():
    schedules = Static([optax.constant_schedule(0.25), optax.constant_schedule(0.5)])
    assert sweep(parabola, {"eta": schedules}, 1).loss.values.tolist() == [0.25, 0]


def test_constant_state_may_be_plain_python():
    flagged = optax.GradientTransformation(lambda _: (False, 1.0), lambda updates, state, _=None: (updates, state))
    result = sweep(lambda eta: Run(lambda x: x**2, 1.0, optax.chain(flagged, optax.sgd(eta))), {"eta": [0.25]}, 50)
    assert result.outcome.item() == Outcome.converged


def test_an_update_may_be_one_number_for_a_whole_array():
    mean_step = lambda eta: optax.stateless(lambda grad, _: jax.tree.map(lambda leaf: -eta * leaf.mean(), grad))
    make_run = lambda eta: Run(lambda p: p[0] @ p[0] + p[1] @ p[1], (jnp.ones(3), jnp.ones(2)), mean_step(eta))
    assert sweep(make_run, {"eta": [0.25]}, 100).outcome == "converged"


def test_axes_do_not_widen_the_parameters(float64):
    make_run = lambda eta: Run(lambda x: (x @ x).astype(jnp.float32), eta * jnp.ones(2, jnp.bfloat16), optax.sgd(eta))
    observe = {"bytes": lambda run: run.params.dtype.itemsize, "x": lambda run: run.params}
    result = sweep(make_run, {"eta": [0.25]}, 2, observe=observe)
    assert result.bytes.item() == 2
    assert result.x.values.tolist() == [[0.0625, 0.0625]]


def test_new_values_and_new_data_compile_nothing():
    def shifted(target):
        return lambda eta: Run(lambda x: jnp.sum((x - target) ** 2), jnp.zeros(3), optax.sgd(eta))

    with compilations() as first:
        sweep(shifted(np.ones(3)), {"eta": [0.1, 0.2]}, 10)
    with compilations() as second:
        result = sweep(shifted(np.full(3, 2.0)), {"eta": [0.25, 0.5]}, 1)
    assert first
    assert not second
    assert result.loss.values.tolist() == [3, 0]


def test_a_changed_global_is_never_served_from_the_cache():
    setting = {}

    def make_run(eta):
        scale, shift = setting["scale"], setting["shift"]
        return Run(jax.jit(lambda x: scale * jnp.sum((x - shift) ** 2)), jnp.zeros(2), optax.sgd(eta))

    for scale, shift in [(1.0, 1.0), (2.0, 1.0), (2.0, 3.0)]:
        setting.update(scale=scale, shift=jnp.full(2, shift))
        assert sweep(make_run, {"eta": [0.1]}, 0).loss.item() == 2 * scale * shift**2


def test_a_callback_is_never_served_from_the_cache():
    def minimum(target):
        data, calls = np.zeros(2000, "f"), []
        data[1000] = target  # where NumPy's repr does not show it

        def loss(x):
            jax.debug.callback(lambda: calls.append(target))
            return (x - jax.pure_callback(data.sum, jax.ShapeDtypeStruct((), "f"))) ** 2

        result = sweep(lambda eta: Run(loss, 0.0, optax.sgd(eta)), {"eta": [0.5]}, 2, observe={"x": lambda r: r.params})
        return result.x.item(), set(calls)

    assert [minimum(1), minimum(2)] == [(1, {1}), (2, {2})]


def test_a_changed_derivative_rule_is_never_served_from_the_cache():
    def end(slope):
        square = jax.custom_jvp(lambda x: x**2)
        square.defjvps(lambda tangent, _, x: slope * x * tangent)
        return sweep(lambda eta: Run(square, 1.0, optax.sgd(eta)), {"eta": [0.25]}, 1).loss.item()

    assert [end(2.0), end(4.0)] == [0.25, 0]


@pytest.mark.parametrize("impl", ["rbg", "unsafe_rbg"])
def test_a_cell_with_rbg_keys_draws_from_its_own(impl):
    def make_run(seed):
        key, draw = jax.random.key(seed, impl=impl), lambda key, _: jax.random.normal(key, 3)
        return Run(lambda x, noise: jnp.sum((x - noise) ** 2), draw(key, 0), optax.sgd(0.1), batch_fn=draw, key=key)

    alone = trajectory(make_run(2), 20)[0].loss[-1]
    np.testing.assert_allclose(sweep(make_run, {"seed": [0, 1, 2]}, 20).loss[2], alone, rtol=1e-5)


def test_an_axis_that_is_used_in_float32_may_be_finer_than_the_parameters():
    make_run = lambda scale: Run(lambda x: scale * x.astype(jnp.float32) ** 2, jnp.bfloat16(1), optax.sgd(0.0))
    np.testing.assert_allclose(sweep(make_run, {"scale": [0.5, 0.5001]}, 1).loss, [0.5, 0.5001], rtol=1e-6)


def test_a_long_history_passes_through_its_ring_buffer():
    observe = {"t": History(lambda run: run.step), "seventh": History(lambda run: run.step, every=7)}
    result = sweep(parabola, {"eta": [0.1]}, 20_000, observe=observe)
    assert result.t[0].values.tolist() == list(range(20_001))
    assert result.seventh[0].values.tolist() == list(range(0, 20_001, 7))


def test_the_start_loss_is_that_of_the_first_batch():
    make_run = lambda eta: Run(lambda x, step: x**2 + step, 2.0, optax.sgd(eta), batch_fn=lambda _, step: step)
    assert sweep(make_run, {"eta": [0.5]}, 3)[["start_loss", "loss"]].to_array().values.tolist() == [[4], [3]]


def test_progress_is_shown_on_request_and_not_for_short_work(capsys):
    sweep(parabola, {"eta": [0.1]}, 10, progress=True)
    assert "100%" in capsys.readouterr().err
    sweep(parabola, {"eta": [0.1]}, 10)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"grid": {}}, "at least one name"),
        ({"grid": {"eta": []}}, "'eta' is empty"),
        ({"grid": {"eta": [0.1, np.nan]}}, "'eta'.*NaN"),
        ({"grid": {"eta": Static([np.nan])}}, "'eta'.*NaN"),
        ({"grid": {"eta": 0.1}}, "'eta' must be a list"),
        ({"grid": {"eta": np.ones((2, 2))}}, "1-D"),
        ({"grid": {"eta": [1e-60]}}, "float32 cannot represent"),
        ({"grid": {"eta": [2**40]}}, "int32 cannot represent"),
        ({"grid": {"eta": [abs]}}, "Static"),
        ({"grid": {"loss": [0.1]}}, "'loss' has the name of an output"),
        ({"grid": {"rate": [0.1]}}, "rate"),
        ({"grid": {"a": range(10**5), "b": range(10**5)}}, "too large"),
        ({"steps": -1}, "steps must be at least 0"),
        ({"steps": 2.5}, "steps must be a whole number"),
        ({"steps": 2 * 10**9, "grid": {"eta": np.ones(999)}, "observe": {"x": History(lambda r: r.params)}}, "memory"),
        ({"grid": {"eta": 1 + np.arange(3) * 1e-9}}, "same number in float32.*enable_x64"),
        ({"make_run": in_bfloat16, "grid": {"eta": [0.5, 0.5001]}}, "same number in bfloat16"),
        ({"tile_size": 0}, "tile_size"),
        ({"backend": "numba"}, "backend must be one of"),
        ({"observe": {1: lambda run: 0.0}}, "must map names"),
        ({"observe": {"x": Max}}, "function of the Run"),
        ({"observe": {"x": lambda run: jax.random.key(0)}}, "random key"),
        ({"observe": {"eta": lambda run: 0.0}}, "name of an axis"),
        ({"observe": {"x": lambda run: {"a": run.params}}}, "one array"),
        ({"observe": {"x": 3}}, "function of the Run"),
        ({"make_run": lambda eta: None}, "must return a cgd_jax.Run"),
        ({"make_run": lambda eta: Run(lambda x: x**2, jnp.ones(2), optax.sgd(eta))}, r"scalar.*shape \(2,\)"),
        ({"make_run": lambda eta: Run(jnp.sum, None, optax.sgd(eta))}, "params is missing"),
        ({"make_run": lambda eta: Run(jnp.sum, {"w": 1}, optax.sgd(eta))}, r"params\['w'\].*floating"),
        ({"make_run": lambda eta: Run(jnp.sum, jnp.ones(2), cgd(eta, jnp.ones(3), 0.0))}, r"k1 has shape \(3,\)"),
        ({"make_run": lambda eta: Run(jnp.sum, jnp.ones(eta), optax.sgd(0.1)), "grid": {"eta": [2]}}, "Static"),
        ({"make_run": lambda eta: parabola(eta if eta > 0 else 0.0)}, "Static"),
    ],
)
def test_bad_input_names_its_cause(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sweep(**{"make_run": parabola, "grid": {"eta": [0.1]}, "steps": 10, **change})


def test_the_axis_that_cannot_be_traced_is_named():
    def make_run(peak, decay):
        return Run(jnp.square, 1.0, optax.adamw(optax.warmup_cosine_decay_schedule(0, peak, 2, 9), weight_decay=decay))

    with pytest.raises(TypeError, match=r"needs 'peak' as a plain number.*scale a schedule"):
        sweep(make_run, {"peak": [0.1], "decay": [0.1]}, 1)
