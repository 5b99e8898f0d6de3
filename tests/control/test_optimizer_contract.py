"""What every optimiser here must do to be at home in optax.

Each takes one step on x² from 2. The controller's is −0.1(4 − 0.1·2² − 0.2·2) = −0.32. A trailing setpoint
starts at the parameters, so its first step is plain. `stabilize` is given a rate of 4, eight times the Newton step's,
so that it has to repair: its step is −2.
"""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen
from flax.training.train_state import TrainState

from cgd_jax import Trailing, add_control, cgd, stabilize


class Case(NamedTuple):
    make: Callable  # from a rate and a gain
    rate: float
    first_update: Callable  # from a rate and a gain


def controlled(rate, gain):
    return -rate * (4 - 4 * gain - 2 * 2 * gain)


def newton_if_unstable(rate, gain):
    return -4 * rate if rate < 0.9 else -2.0


CASES = {
    "cgd": Case(lambda rate, gain: cgd(rate, gain, 2 * gain), 0.1, controlled),
    "add_control": Case(
        lambda rate, gain: optax.chain(add_control(gain, 2 * gain), optax.sgd(rate, momentum=0.5)), 0.1, controlled
    ),
    "trailing": Case(
        lambda rate, gain: cgd(rate, gain, 2 * gain, setpoint=Trailing(0.5)), 0.1, lambda rate, gain: -4 * rate
    ),
    "stabilize": Case(lambda rate, gain: stabilize(optax.sgd(rate, momentum=gain)), 4.0, newton_if_unstable),
}
GAIN = 0.1


@pytest.fixture(params=CASES)
def case(request):
    return CASES[request.param]


@pytest.fixture
def tx(case):
    return optax.with_extra_args_support(case.make(case.rate, GAIN))


@pytest.fixture
def moved(case):
    return 2 + case.first_update(case.rate, GAIN)


def loss(params):
    return sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(params))


def step(tx, params, state):
    updates, state = tx.update(jax.grad(loss)(params), state, params, value_fn=loss)
    return optax.apply_updates(params, updates), state


def first_step(tx):
    x = jnp.array([2.0])
    return step(optax.with_extra_args_support(tx), x, tx.init(x))[0]


def types(tree):
    return jax.tree.map(lambda leaf: (leaf.shape, leaf.dtype, leaf.weak_type), tree)


@pytest.mark.full
def test_it_works_without_jit_in_a_chain_and_ignores_unknown_keywords(tx, moved):
    chain, x = optax.chain(optax.identity(), tx, optax.identity()), jnp.array(2.0)
    update, _ = chain.update(2 * x, chain.init(x), x, value_fn=loss, unheard_of=1)
    np.testing.assert_allclose(x + update, moved, atol=1e-6)


@pytest.mark.full
def test_a_scan_agrees_with_a_jitted_loop_that_donates_its_buffers(tx):
    start = lambda: {"a": jnp.array([2.0, -1.0]), "b": (jnp.ones((2, 2)),)}
    scanned, _ = jax.lax.scan(lambda carry, _: (step(tx, *carry), None), (start(), tx.init(start())), length=3)
    traces = []
    jitted = jax.jit(lambda *carry: traces.append(None) or step(tx, *carry), donate_argnums=(0, 1))
    params = start()
    carry = params, tx.init(params)
    for _ in range(3):
        carry = jitted(*carry)
    assert len(traces) == 1
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), carry[0], scanned[0])
    assert loss(carry[0]) < loss(start()) / 2


def test_rate_and_gains_can_be_vmapped(case):
    rates, gains = [0.1, 0.3, 4.0], [0.1, -0.2, 0.0]
    ends = jax.jit(jax.vmap(lambda rate, gain: first_step(case.make(rate, gain))))(jnp.array(rates), jnp.array(gains))
    np.testing.assert_allclose(ends[:, 0] - 2, list(map(case.first_update, rates, gains)), rtol=1e-5)


def test_injected_hyperparameters_can_be_changed(case, moved):
    tx, x = optax.inject_hyperparams(case.make)(rate=1e-3, gain=0.0), jnp.array([2.0])
    state = tx.init(x)
    state.hyperparams.update(rate=jnp.array(case.rate), gain=jnp.array(GAIN))
    np.testing.assert_allclose(jax.jit(lambda: step(tx, x, state)[0])(), moved, atol=1e-6)


def test_multi_steps_moves_at_every_second_call(tx, moved):
    accumulating, x = optax.MultiSteps(tx, 2), jnp.array([2.0])
    jitted = jax.jit(lambda *carry: step(accumulating, *carry))
    first = jitted(x, accumulating.init(x))
    np.testing.assert_allclose([first[0], jitted(*first)[0]], [[2], [moved]], atol=1e-6)


def test_bfloat16_leaves_keep_their_type(tx, moved):
    params = {"half": jnp.array([2.0], jnp.bfloat16), "full": jnp.array([2.0], jnp.float32)}
    state = tx.init(params)
    updates, after = jax.jit(lambda: tx.update(jax.grad(loss)(params), state, params, value_fn=loss))()
    assert types((updates, after)) == types((params, state))
    np.testing.assert_allclose([2 + float(leaf[0]) for leaf in updates.values()], moved, atol=0.01)


def test_the_state_can_be_laid_out_from_abstract_parameters(tx):
    params = {"half": jnp.ones(2, jnp.bfloat16), "full": jnp.ones((2, 3))}
    state = tx.init(params)
    assert types(tx.init(jax.eval_shape(lambda: params))) == types(state)
    assert types(optax.tree.map_params(tx, lambda leaf, _: leaf, state, params)) == types(state)


def test_the_bases_count_can_still_be_found(case):
    tx = optax.chain(optax.scale_by_adam(), case.make(case.rate, GAIN))
    assert optax.tree.get(tx.init(jnp.ones(2)), "count") == 0


def test_an_equinox_model_keeps_its_none_leaves(tx, moved):
    class Model(eqx.Module):
        weight: jax.Array
        activation: Callable

    params, _ = eqx.partition(Model(jnp.array([2.0]), jax.nn.relu), eqx.is_array)
    after, _ = eqx.filter_jit(step)(tx, params, tx.init(params))
    assert after.activation is None
    np.testing.assert_allclose(after.weight, moved, atol=1e-6)


def test_a_flax_train_state_carries_it(tx, moved):
    model = linen.Dense(1, use_bias=False, kernel_init=linen.initializers.constant(2.0))
    state = TrainState.create(apply_fn=model.apply, params=model.init(jax.random.key(0), jnp.ones(1)), tx=tx)

    @jax.jit
    def train(state, batch):
        batch_loss = lambda params, batch: loss(state.apply_fn(params, batch))
        grads = jax.grad(batch_loss)(state.params, batch)
        updates, opt_state = state.tx.update(grads, state.opt_state, state.params, value_fn=batch_loss, batch=batch)
        return state.replace(params=optax.apply_updates(state.params, updates), opt_state=opt_state)

    np.testing.assert_allclose(train(state, jnp.ones(1)).params["params"]["kernel"], moved, atol=1e-6)


def test_a_flax_nnx_optimizer_carries_it(tx, moved):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    model = nnx.Linear(1, 1, use_bias=False, kernel_init=nnx.initializers.constant(2.0), rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

    @nnx.jit
    def train(model, optimizer):
        graph, params = nnx.split(model)
        value_fn = lambda params: loss(nnx.merge(graph, params)(jnp.ones(1)))
        optimizer.update(model, jax.grad(value_fn)(params), value_fn=value_fn)

    train(model, optimizer)
    np.testing.assert_allclose(model.kernel[...], moved, atol=1e-6)
