import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from all_optimizers import OPTIMIZERS, REFUSED, sam

from cgd_jax import Run, trajectory
from cgd_jax.run import take_step

START = {"w": np.array([[1.0, -2.0], [0.5, 1.5]], "f"), "b": np.array([1.0, 2.0], "f")}


def loss(params):
    return sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(params))


def test_the_table_holds_every_optimiser_that_takes_a_rate():
    members = [*inspect.getmembers(optax, inspect.isfunction), *inspect.getmembers(optax.contrib, inspect.isfunction)]
    names = {name for name, f in members if "learning_rate" in inspect.signature(f).parameters and "scale_" not in name}
    assert names - {*OPTIMIZERS, *REFUSED} <= {"optimistic_adam", "_deprecated_dpsgd"}  # both deprecated


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimiser_lowers_the_loss(name):
    history, _ = trajectory(Run(loss, START, OPTIMIZERS[name](0.05)), 20)
    assert history.loss[-1] < history.loss[0]


@pytest.mark.parametrize("options, steps", [({}, 2), ({"opaque_mode": True}, 1)], ids=["transparent", "opaque"])
def test_sam_descends_by_the_gradient_one_radius_uphill(dtype, options, steps):
    _, final = trajectory(Run(lambda x: x**2, 1.0, sam(0.1, **options)), steps)
    np.testing.assert_allclose(final.params, 1 - 0.1 * 2 * 1.01, rtol=1e-6)


def test_lookahead_runs_on_its_own_parameters():
    start = optax.LookaheadParams.init_synced(jnp.float32(1))
    _, final = trajectory(Run(lambda params: params.fast**2, start, REFUSED["lookahead"](0.25)), 2)
    assert final.params == (0.625, 0.625)


@pytest.mark.parametrize("params", [START, 1.0, np.ones(3), {"a": np.ones(2), "b": np.ones(3)}])
@pytest.mark.parametrize("name, cause", [("dpsgd", "each example"), ("lookahead", "LookaheadParams")])
def test_an_optimiser_with_another_convention_is_refused(name, cause, params):
    with pytest.raises(TypeError, match=cause):
        trajectory(Run(loss, params, REFUSED[name](0.1)), 1)


def test_keywords_that_a_chain_drops_are_explained():
    with pytest.raises(TypeError, match="outermost"):
        take_step(Run(loss, START, optax.chain(OPTIMIZERS["accumulated lbfgs"](0.1))))


def test_an_optimisers_own_type_error_is_not_hidden_by_offering_less():
    def update(updates, state, params, value_fn=None, **_):
        return (updates if value_fn is None else value_fn(params, "a second argument")), state

    with pytest.raises(TypeError, match="positional"):
        take_step(Run(loss, START, optax.GradientTransformationExtraArgs(lambda _: (), update)))


def test_a_line_search_is_traced_once_and_its_errors_are_not_blamed_on_a_keyword():
    calls = []

    def update(*args, **keywords):
        calls.append(keywords)
        return optax.lbfgs().update(*args, **keywords)

    def fails_in_the_search(params):
        if calls:
            raise TypeError("the loss's own")
        return loss(params)

    counted = optax.GradientTransformationExtraArgs(optax.lbfgs().init, update)
    jax.eval_shape(lambda: take_step(Run(loss, START, counted)).loss)
    assert len(calls) == 1
    calls.clear()
    with pytest.raises(TypeError, match="the loss's own"):
        jax.eval_shape(lambda: take_step(Run(fails_in_the_search, START, counted)).loss)
