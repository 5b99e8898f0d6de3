import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from threadpoolctl import threadpool_limits

import cgd_jax
from cgd_jax import problems
from cgd_jax.curvature.preconditioned import preconditioner


def readings(monitor, loss, params, batches):
    """The monitor's state after each batch, at fixed parameters."""

    def step(state, batch):
        state = monitor.update(params, state, params, value_fn=loss, batch=batch, unrelated=1)[1]
        return state, state._replace(guesses=())

    return jax.device_get(jax.jit(lambda: jax.lax.scan(step, monitor.init(params), batches)[1])())


def test_crossings_at_the_edge_of_stability_are_followed_for_under_ten_products():
    rng = np.random.default_rng(0)
    x, labels = jnp.asarray(rng.normal(size=(40, 8))), jnp.asarray(rng.integers(4, size=40))
    loss = lambda p: problems.squared_error(problems.mlp(p, x), labels)
    run = cgd_jax.Run(
        loss, problems.init_mlp(jax.random.key(0), [8, 8, 4]), optax.chain(optax.sgd(1.2), cgd_jax.track_sharpness())
    )
    observe = {name: lambda run, name=name: optax.tree.get(run.opt_state, name) for name in ("sharpness", "hvps")}
    history, _ = cgd_jax.trajectory(run, 400, observe={**observe, "H": lambda run: cgd_jax.hessian(loss, run.params)})
    with threadpool_limits(1):  # on a busy machine, BLAS threads spend their time waiting for each other
        values, vectors = np.linalg.eigh(history.H.values[:-1].astype(float))
    overlaps = np.abs(np.sum(vectors[2:, :, -1] * vectors[:-2, :, -1], axis=1))
    assert np.median(1.2 * values[200:, -1]) > 1.95 and (overlaps[50:] < 0.7).any(), "no edge, or no crossing"
    np.testing.assert_allclose(history.sharpness[1:], values[:, -1], rtol=1e-3)
    assert history.hvps[1:].mean() < 10


def test_an_eigenvalue_that_rises_from_the_bottom_is_seen_at_once_and_a_bad_batch_is_survived(dtype):
    diagonals = np.tile(np.concatenate([[1, 0.9, 0.8, 0.7], np.linspace(0.5, 0, 196)]), (40, 1))
    diagonals[:, -1] = np.linspace(0, 1.5, 40)
    diagonals[10, 5] = np.nan
    loss = lambda x, batch: 0.5 * jnp.sum(batch * x**2)
    found = readings(cgd_jax.track_sharpness(), loss, jnp.ones(200), jnp.asarray(diagonals))
    np.testing.assert_allclose(found.sharpness, diagonals.max(axis=1), rtol=1e-4)
    assert found.converged.tolist() == [step != 10 for step in range(40)] and found.sharpness.dtype == dtype


def test_the_periodic_probe_finds_an_eigenvalue_that_the_moving_ones_hide():
    def loss(x, batch):
        turning = jnp.cos(batch / 10) * x[0] + jnp.sin(batch / 10) * x[1] + batch / 10 * x[2:100].mean()
        return 0.5 * turning**2 + 0.2 * jnp.sum(x[:100] ** 2) + jnp.where(batch > 4, 2, -0.1) * x[-1] ** 2

    found = readings(cgd_jax.track_sharpness(probe_every=8), loss, jnp.ones(200), jnp.arange(12.0))
    np.testing.assert_allclose(found.sharpness[8:], 4, rtol=1e-3)


def test_readings_are_held_between_every_and_the_updates_are_untouched():
    loss, params = lambda p: jnp.sum(p["w"] ** 4) / 12, {"w": jnp.array([3.0, 1.0], jnp.bfloat16), "static": None}
    monitor = cgd_jax.track_sharpness(every=3, k=2, loss_fn=loss)
    state = monitor.init(params)
    assert np.isnan(state.sharpness) and state.read_at == -1
    for step in range(5):
        updates, state = monitor.update(params, state, {"w": params["w"] + step, "static": None})
        at = step - step % 3
        assert updates is params and state.read_at == at
        np.testing.assert_allclose(state.eigenvalues, [(3 + at) ** 2, (1 + at) ** 2], rtol=1e-6)


def test_a_monitored_step_can_be_vmapped_and_differentiated():
    loss, tx = lambda x: x**4 / 12, optax.chain(cgd_jax.track_sharpness(every=2), optax.sgd(0.1))

    def step(x):
        update, state = tx.update(jax.grad(loss)(x), tx.init(x), x, value_fn=loss)
        return x + update, optax.tree.get(state, "sharpness")

    slopes, found = jax.jit(jax.vmap(jax.grad(step, has_aux=True)))(jnp.array([1.0, 2.0]))
    np.testing.assert_allclose([slopes, found], [[0.9, 0.6], [1, 4]], rtol=1e-6)


def test_the_monitor_says_what_it_lacks():
    monitor = cgd_jax.track_sharpness()
    with pytest.raises(ValueError, match="value_fn=loss"):
        monitor.update(1.0, monitor.init(1.0), 1.0)
    with pytest.raises(ValueError, match="every must be at least 1"):
        cgd_jax.track_sharpness(every=0)
    with pytest.raises(ValueError, match="only 1 eigenvalues"):
        cgd_jax.track_sharpness(k=2).init(1.0)


@pytest.mark.parametrize(
    ("optimizer", "settings"),
    [
        (optax.adam(1.0, b1=0.0, b2=0.9, eps=0.1), {"b2": 0.9, "eps": 0.1}),
        (optax.inject_hyperparams(optax.adam)(1.0, b1=0.0), {"b2": 0.999, "eps": 1e-8}),
        (optax.rmsprop(1.0, eps=0.1), {"eps": 0.1}),
        (
            optax.rmsprop(1.0, eps=0.1, eps_in_sqrt=False, bias_correction=True),
            {"b2": 0.9, "eps": 0.1, "eps_in_sqrt": False},
        ),
    ],
)
def test_the_preconditioner_is_what_optax_divided_by(optimizer, settings):
    rng = np.random.default_rng(0)
    x, root, update = jnp.ones(120), rng.normal(size=(120, 120)).astype("f4"), jax.jit(optimizer.update)
    matrix = jnp.asarray(root + root.T)
    loss, state = lambda x: 0.5 * x @ matrix @ x, optimizer.init(x)
    assert np.isnan(cgd_jax.preconditioned_sharpness(loss, x, state, **settings))
    for grad in rng.normal(size=(3, 120)).astype("f4"):
        step, state = update(grad, state, x)
    diagonal = -grad / np.asarray(step)
    np.testing.assert_allclose(preconditioner(state, **settings), diagonal, rtol=1e-4)
    expected = np.linalg.eigvals((root + root.T) / diagonal[:, None]).real.max()
    for method in ["dense", "matrix_free"]:
        found = cgd_jax.preconditioned_sharpness(loss, x, state, method=method, **settings)
        assert found == pytest.approx(expected, rel=1e-4)


def test_a_state_that_does_not_fix_the_preconditioner_is_refused():
    with pytest.raises(TypeError, match="b2 is needed"):
        preconditioner(optax.adam(0.1).init(1.0), eps=1e-8)
    with pytest.raises(ValueError, match="holds 0"):
        preconditioner(optax.rmsprop(0.1, centered=True).init(1.0), eps=1e-8)


@pytest.mark.parametrize("nesterov", [False, True])
@pytest.mark.parametrize(
    ("name", "settings", "ours"),
    [
        ("sgd", {}, {}),
        ("sgd", {"momentum": 0.8}, {"momentum": 0.8}),
        # An eps that swamps the second moment holds the preconditioner at 1.
        ("rmsprop", {"momentum": 0.5, "eps": 1.0}, {"momentum": 0.5}),
        ("adam", {"eps": 1.0}, {}),
        ("adamw", {"b1": 0.5, "eps": 1.0, "weight_decay": 2.0}, {"momentum": 0.5, "weight_decay": 2.0}),
    ],
)
def test_optax_is_stable_just_below_each_threshold_and_not_just_above(name, settings, ours, nesterov, float64):
    tx = getattr(optax, name)(0.1, nesterov=nesterov, **settings)
    curvatures = cgd_jax.stability_threshold(name, 0.1, nesterov=nesterov, **ours) * np.array([0.99, 1.01])

    def step(_, carry):
        x, state = carry
        update, state = tx.update(curvatures * x, state, x)
        return x + update, state

    start = np.full(2, 1e-100)
    below, above = np.abs(jax.lax.fori_loop(0, 5000, step, (start, tx.init(start)))[0])
    assert below < 1e-103 and not above < 1e-70


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (("lion", 0.1), {}, "one of the names"),
        ((optax.sgd(0.1), 0.1), {}, "one of the names"),
        (("sgd", 0.0), {}, "positive"),
        (("sgd", 0.1), {"momentum": 1.0}, "below 1"),
        (("adam", 0.1), {"weight_decay": 0.1}, "adamw"),
    ],
)
def test_a_threshold_is_refused_where_there_is_no_formula(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        cgd_jax.stability_threshold(*arguments, **options)
