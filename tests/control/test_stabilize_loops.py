"""`stabilize` around unusual bases, and on runs that are not steady supervised learning."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from stabilize_runs import X, Y, distance, least_squares

from cgd_jax import stabilize, stabilize_report

SOLUTION = np.linalg.lstsq(X, Y)[0]


def fit(tx, loss, params, steps, given=lambda grads: grads, with_grad=False):
    """A loop that passes the loss's value and no `value_fn`. `loss` takes the parameters and the step."""
    tx = optax.with_extra_args_support(tx) if not isinstance(tx, optax.MultiSteps) else tx

    def step(t, carry):
        value, grads = jax.value_and_grad(loss)(carry[0], t)
        extra = {"grad": grads} if with_grad else {}
        updates, state = tx.update(given(grads), carry[1], carry[0], value=value, **extra)
        return optax.apply_updates(carry[0], updates), state

    return jax.lax.fori_loop(0, steps, step, (params, tx.init(params)))


def noisy(w, t):
    return least_squares(w, jax.random.randint(jax.random.key(t), (8,), 0, 60))


def test_an_infinite_constant_and_a_nan_that_the_base_removes_do_not_stop_a_run():
    def loss(p, t):
        masked = jnp.exp(jax.lax.stop_gradient(p["mask"])).sum()
        return least_squares(p["w"]) + masked + jnp.where(True, 0, p["unused"] / 0)

    base = optax.chain(optax.zero_nans(), optax.adam(0.05))
    start = {"w": jnp.ones(12), "mask": jnp.array([-jnp.inf]), "unused": jnp.ones(())}
    end, state = fit(stabilize(base), loss, start, 400)
    assert distance(end["w"], SOLUTION) < 1e-3
    assert stabilize_report(state).skipped == 0


def test_an_infinite_gradient_does_not_stay_in_a_base_that_steps_past_it():
    tx, x = stabilize(optax.lion(0.01)), jnp.ones(2)
    _, state = jax.jit(tx.update)(jnp.array([jnp.inf, 1.0]), tx.init(x), x, value=1.0)
    assert np.isfinite(optax.tree.get(state, "mu")).all()


@pytest.mark.full
@pytest.mark.parametrize("rate", [0.05, 50.0])
def test_schedule_free_is_evaluated_where_it_was_trained(rate):
    end, state = fit(stabilize(optax.contrib.schedule_free_adamw(rate)), noisy, jnp.ones(12), 1500)
    assert distance(optax.contrib.schedule_free_eval_params(state.base_state, end), SOLUTION) < 0.1


@pytest.mark.parametrize("with_grad", [False, True])
def test_lookahead_at_a_huge_rate_keeps_its_slow_weights_with_the_fast(with_grad):
    tx, start = stabilize(optax.lookahead(optax.adam(100.0), 5, 0.5)), optax.LookaheadParams.init_synced(jnp.ones(12))
    end, _ = fit(tx, lambda p, t: noisy(p.fast, t), start, 1000, lambda grads: grads.fast, with_grad)
    np.testing.assert_allclose(end.slow, end.fast, atol=1e-3, equal_nan=False)
    assert distance(end.slow, SOLUTION) < 0.3


def test_a_base_may_take_one_gradient_for_each_example():
    tx = stabilize(optax.contrib.dpsgd(0.1, l2_norm_clip=100.0, noise_multiplier=0.0, seed=0))
    end, _ = fit(tx, lambda w, t: least_squares(w), jnp.ones(12), 300, lambda g: jnp.stack([0.5 * g, 1.5 * g]))
    assert distance(end, SOLUTION) < 1e-3


@pytest.mark.full
@pytest.mark.parametrize("rate", [0.05, 50.0])
def test_accumulation_gives_one_run_in_either_order(rate):
    inside, outside = stabilize(optax.MultiSteps(optax.adam(rate), 4)), optax.MultiSteps(stabilize(optax.adam(rate)), 4)
    inner, outer = (fit(tx, noisy, jnp.ones(12), 2000, with_grad=True)[0] for tx in (inside, outside))
    assert max(distance(inner, SOLUTION), distance(outer, SOLUTION)) < 0.25
    assert distance(inner, outer) < 0.02


@pytest.mark.parametrize("inside", [True, False])
def test_accumulation_survives_a_nan(inside):
    base, loss = optax.sgd(0.05), lambda x, t: jnp.where(t == 10, jnp.nan, 1) * (x - 5) ** 2
    tx = stabilize(optax.MultiSteps(base, 4)) if inside else optax.MultiSteps(stabilize(base), 4)
    assert abs(fit(tx, loss, jnp.ones(()), 1000, with_grad=not inside)[0] - 5) < 1e-3


@pytest.mark.full
def test_a_rare_signal_is_learnt_as_the_base_learns_it():
    def loss(w, t):  # the second weight has a gradient on one batch in a hundred, and then a large one
        return (w[0] - 1 + 0.1 * jnp.sin(t)) ** 2 + 1000 * (t % 100 == 99) * (w[1] - 3) ** 2

    plain, ours = (fit(tx, loss, jnp.full(2, 0.5), 4000)[0] for tx in (optax.adam(0.02), stabilize(optax.adam(0.02))))
    assert abs(plain[1] - 3) < 0.1
    assert abs(ours[1] - 3) < 0.1


@pytest.mark.full
def test_new_data_reopen_the_limit():
    loss = lambda w, t: noisy(jnp.where(t < 5000, w, -w), t)
    before, after = (fit(stabilize(optax.adam(10.0)), loss, jnp.ones(12), steps) for steps in (5000, 5700))
    assert distance(after[0], -SOLUTION) < 1
    assert after[1].limiter.scalars.age < before[1].limiter.scalars.age / 3


@pytest.mark.parametrize("setting", [{"target": 0.5}, {"warm_up": 1}, {"loss_budget": 0.01}, {"slack": 1e9}], ids=str)
def test_a_keyword_moves_the_limit(setting):
    def first_step(**options):
        tx, x = stabilize(optax.sgd(1000.0), **options), jnp.ones(2)
        return -tx.update(x, tx.init(x), x, value=100.0)[0][0]

    ratio = first_step(**setting) / first_step()
    assert 0 < ratio < 0.5 if "loss_budget" in setting else ratio > 1.9
