"""A run is a pytree, and never holds the state of another optimiser unasked."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from cgd_jax import Run, take_step, trajectory

REPLACE = pytest.mark.parametrize("replace", [Run.replace, dataclasses.replace])


def square(x):
    return jnp.sum(x**2)


def noisy_run():
    loss = lambda x, noise: square(x - noise)
    batch_fn = lambda key, _: jax.random.normal(key, (2,))
    return Run(loss, jnp.ones(2), optax.adam(0.1), batch_fn=batch_fn, key=jax.random.key(3))


def test_a_jitted_step_compiles_once_and_gives_the_known_values(dtype):
    traces = []
    step = jax.jit(lambda run: traces.append(None) or take_step(run))
    run = Run(square, 1.0, optax.sgd(0.25))
    for _ in range(3):
        run, loss, grad = step(run)
    assert (run.params, loss, grad, run.step, len(traces)) == (0.125, 0.0625, 0.5, 3, 1)
    assert run.params.dtype == dtype


def test_a_scan_over_a_run_is_its_trajectory(dtype):
    run = noisy_run()
    end, losses = jax.lax.scan(lambda run, _: take_step(run)[:2], run, length=5)
    history, final = trajectory(run, 5)
    np.testing.assert_allclose(losses, history.loss[:5], rtol=1e-5)
    np.testing.assert_allclose(end.params, final.params, rtol=1e-5)
    assert end.step == 5


def test_runs_that_share_their_functions_are_mapped_over():
    run, keys = noisy_run(), jax.random.split(jax.random.key(0), 3)
    runs = jax.vmap(lambda key: run.replace(key=key))(keys)
    alone = [take_step(run.replace(key=key)).loss for key in keys]
    np.testing.assert_allclose(jax.vmap(take_step)(runs).loss, alone, rtol=1e-6)
    assert len(set(np.asarray(alone))) == 3


def test_a_loss_with_no_hash_passes_through_jit_and_is_told_from_another():
    @dataclasses.dataclass
    class Distance:
        center: np.ndarray

        def __call__(self, x):
            return square(x - self.center)

    step, run = jax.jit(take_step), Run(square, jnp.zeros(2), optax.sgd(0.1))
    assert [step(run.replace(loss_fn=Distance(np.full(2, center)))).loss for center in (1.0, 2.0)] == [2, 8]


def test_the_leaves_are_named_after_the_fields_and_may_be_anything():
    run = Run(square, {"w": 1.0}, optax.sgd(0.1, momentum=0.9), key=jax.random.key(0))
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(run)]
    assert paths == [".params['w']", ".opt_state[0].trace['w']", ".key", ".step"]
    assert jax.tree.map(lambda _: "text", run).params == {"w": "text"}


@REPLACE
def test_the_state_is_kept_unless_the_optimiser_changes(replace):
    run = jax.jit(take_step)(Run(square, 1.0, optax.sgd(0.25, momentum=0.5))).run
    slower = optax.sgd(0.125, momentum=0.5)
    momentum = lambda **changes: replace(run, **changes).opt_state[0].trace
    assert momentum(params=3.0) == momentum(optimizer=run.optimizer) == 2
    assert momentum(optimizer=slower, opt_state=run.opt_state) == 2
    assert momentum(optimizer=slower) == momentum(opt_state=None) == 0
    assert take_step(replace(run, optimizer=optax.adam(0.125))).run.params == pytest.approx(0.375, rel=1e-4)


@REPLACE
def test_a_state_that_does_not_fit_the_new_optimiser_is_refused(replace):
    run = Run(square, 1.0, optax.sgd(0.25, momentum=0.5))
    with pytest.raises(ValueError, match="state of the new optimiser"):
        replace(run, optimizer=optax.adam(0.1), opt_state=run.opt_state)


def test_a_run_is_frozen_and_a_replaced_field_is_checked():
    run = Run(square, 1.0, optax.sgd(0.25))
    for name in "params", "opt_state":
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(run, name, 2.0)
    with pytest.raises(TypeError, match="floating-point"):
        run.replace(params=1)
    with pytest.raises(TypeError, match="learning_rate"):
        run.replace(learning_rate=0.1)


def test_the_leaves_of_a_run_restore_it():
    run = take_step(noisy_run()).run
    leaves, structure = jax.tree.flatten(run)
    restored = structure.unflatten(pickle.loads(pickle.dumps(leaves)))
    assert (take_step(restored).run.params == take_step(run).run.params).all()
