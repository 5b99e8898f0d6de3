import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from curvature_problems import assert_close
from jax.flatten_util import ravel_pytree
from threadpoolctl import threadpool_limits

import cgd_jax
from cgd_jax import problems

modes = pytest.mark.parametrize("k", [1, 2], ids=["lanczos", "davidson"])


def readings(monitor, loss, points, batches=None):
    """The monitor's state at each point, on each batch."""

    def step(state, inputs):
        params, batch = inputs
        state = monitor.update(params, state, params, value_fn=loss, batch=batch, unrelated=1)[1]
        return state, state._replace(guesses=())

    return jax.device_get(jax.lax.scan(step, monitor.init(points[0]), (points, batches))[1])


def descent(loss, start, rate, steps):
    """The points of gradient descent, and the Hessian's spectrum at each."""
    step = lambda x, _: (x - rate * jax.grad(loss)(x), (x, jax.hessian(loss)(x)))
    points, hessians = jax.lax.scan(step, start, length=steps)[1]
    with threadpool_limits(1):  # on a busy machine, BLAS threads spend their time waiting for each other
        return points, *np.linalg.eigh(np.asarray(hessians, float))


@pytest.mark.full
def test_crossings_at_the_edge_of_stability_are_followed():
    rng = np.random.default_rng(0)
    x, labels = jnp.asarray(rng.normal(size=(40, 8))), jnp.asarray(rng.integers(4, size=40))
    start, unravel = ravel_pytree(problems.init_mlp(jax.random.key(0), [8, 8, 4]))
    loss = lambda p: problems.squared_error(problems.mlp(unravel(p), x), labels)
    points, values, vectors = descent(loss, start, 1.2, 400)
    overlaps = np.abs(np.sum(vectors[2:, :, -1] * vectors[:-2, :, -1], axis=1))
    assert np.median(1.2 * values[200:, -1]) > 1.95 and (overlaps[50:] < 0.7).any(), "no edge, or no crossing"
    assert_close(readings(cgd_jax.track_sharpness(), loss, points).sharpness, values[:, -1], rtol=1e-3)


@modes
@pytest.mark.full
def test_a_factorisations_top_eigenvalue_is_seen_as_it_rises_from_the_bottom(k):
    rng = np.random.default_rng(0)
    left, right = (np.linalg.qr(rng.normal(size=(10, 3)))[0] for _ in range(2))
    target = jnp.asarray(left * [6, 3, 1] @ right.T)
    loss = lambda w: jnp.sum((w[:50].reshape(10, 5) @ w[50:].reshape(5, 10) - target) ** 2) / 2
    points, values, _ = descent(loss, jnp.asarray(rng.normal(size=100) * 1e-2), 0.02, 100)
    found = readings(cgd_jax.track_sharpness(k=k), loss, points)
    assert values[-1, -1] == pytest.approx(12, rel=0.02)
    assert_close(found.eigenvalues, values[:, : -k - 1 : -1], rtol=1e-3)


@pytest.mark.full
@modes
def test_no_uncoupled_eigenvalue_is_missed_at_any_speed_and_a_bad_batch_is_survived(k, dtype):
    rng, runs = np.random.default_rng(0), []
    for run in range(30):
        top = [1 - 0.012 * np.arange(15), 0.8 ** np.arange(15)][run % 2]  # crowded, or spread out
        runs.append(np.tile(np.concatenate([top, rng.uniform(-0.05, 0.1, 185)]), (10, 1)))
        runs[-1][:, rng.integers(15, 200)] = 1 + 10 ** rng.uniform(-2.5, 0) * (np.arange(10) - 7 + rng.uniform())
    diagonals = np.concatenate(runs)
    diagonals[12, 5] = np.nan
    loss = lambda x, batch: 0.5 * jnp.sum(batch * x**2)
    found = readings(cgd_jax.track_sharpness(k=k), loss, jnp.ones(diagonals.shape), jnp.asarray(diagonals))
    assert_close(np.delete(found.sharpness, 12), np.delete(diagonals.max(axis=1), 12), rtol=1e-3)
    assert np.isnan(found.sharpness[12])
    assert np.flatnonzero(~found.converged).tolist() == [12] and found.sharpness.dtype == dtype


def test_readings_are_held_between_every_and_the_updates_are_untouched():
    loss, params = lambda p: jnp.sum(p["w"] ** 4) / 12, {"w": jnp.array([3.0, 1.0], jnp.bfloat16), "static": None}
    monitor = cgd_jax.track_sharpness(every=3, k=2, loss_fn=loss)
    state = monitor.init(params)
    assert np.isnan(state.sharpness) and state.read_at == -1
    for step in range(5):
        updates, state = monitor.update(params, state, {"w": params["w"] + step, "static": None})
        at = step - step % 3
        assert updates is params and state.read_at == at
        assert_close(state.eigenvalues, [(3 + at) ** 2, (1 + at) ** 2], rtol=1e-6)


def test_a_monitored_step_can_be_vmapped_and_differentiated():
    loss, tx = lambda x: x**4 / 12, optax.chain(cgd_jax.track_sharpness(every=2), optax.sgd(0.1))

    def step(x):
        update, state = tx.update(jax.grad(loss)(x), tx.init(x), x, value_fn=loss)
        return x + update, optax.tree.get(state, "sharpness")

    slopes, found = jax.jit(jax.vmap(jax.grad(step, has_aux=True)))(jnp.array([1.0, 2.0]))
    assert_close([slopes, found], [[0.9, 0.6], [1, 4]], rtol=1e-6)


def test_the_monitor_says_what_it_lacks():
    monitor = cgd_jax.track_sharpness()
    with pytest.raises(ValueError, match="value_fn=loss"):
        monitor.update(1.0, monitor.init(1.0), 1.0)
    with pytest.raises(ValueError, match="every must be at least 1"):
        cgd_jax.track_sharpness(every=0)
    with pytest.raises(ValueError, match="only 1 eigenvalues"):
        cgd_jax.track_sharpness(k=2).init(1.0)


def test_init_takes_abstract_parameters_and_map_params_finds_the_guesses():
    monitor, params = cgd_jax.track_sharpness(k=2), {"w": jax.ShapeDtypeStruct((100, 3), jnp.bfloat16)}
    state = jax.eval_shape(monitor.init, params)
    assert jax.tree.structure(monitor.init(params)) == jax.tree.structure(state)
    marked = optax.tree.map_params(
        monitor, lambda _, name: name, state, {"w": "rows"}, transform_non_params=lambda _: None
    )
    assert jax.tree.leaves(marked) == ["rows"] * 8
    assert cgd_jax.track_sharpness().init(params).guesses == ()


def test_a_state_saved_by_the_first_release_is_upgraded_as_the_changelog_says():
    params, monitor = jnp.ones(100), cgd_jax.track_sharpness(every=3, loss_fn=lambda x: jnp.sum(x**2))
    saved = {"sharpness": 7.0, "eigenvalues": np.full(1, 7.0), "converged": True, "hvps": 5, "read_at": 3}
    saved |= {"updates_seen": 5, "guesses": (np.zeros((3, 100)),) * 2, "careful": False}

    fresh = monitor.init(params)
    kept = ("sharpness", "eigenvalues", "converged", "hvps", "read_at", "updates_seen")
    state = fresh._replace(**{name: jnp.asarray(saved[name], getattr(fresh, name).dtype) for name in kept})

    for expected, read_at in [(7, 3), (2, 6)]:
        state = monitor.update(params, state, params)[1]
        assert state.sharpness == pytest.approx(expected) and state.read_at == read_at
