"""What `stabilize` does to runs on one batch whose answers are known, and how it is called."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from stabilize_runs import BASES, LARGE_RATES, X, Y, distance, least_squares, train

from cgd_jax import History, Run, stabilize, stabilize_report, sweep
from cgd_jax.control.report import Reason


def test_an_overshoot_becomes_the_newton_step_and_is_reported(dtype):
    x, state = train(lambda rate: Run(lambda x: 2 * (x - 3) ** 2, 5.0, stabilize(optax.sgd(rate))), [2.0], 1)
    report = stabilize_report(state)
    np.testing.assert_allclose([x, report.curvature, report.effective_rate, report.scale], [[3], [4], [0.25], [0.125]])
    assert (report.steps, report.repaired_share, report.trials, report.skipped, report.stuck_for) == (1, 1, 2, 0, 0)
    assert (report.stepped_in_at, report.reason) == (0, Reason.overshoot)
    assert x.dtype == report.curvature.dtype == dtype


@pytest.mark.parametrize("base", ["nesterov", "adam"])
@pytest.mark.full
def test_a_spiked_quadratic_is_solved_at_any_large_rate(base):
    rotation = np.linalg.qr(np.random.default_rng(1).normal(size=(100, 100)))[0]
    root = np.sqrt(np.r_[1000, 500, 200, 100, np.linspace(0.1, 1, 96)])[:, None] * rotation
    loss = lambda x: jnp.sum((root @ (x - 1)) ** 2) / 2
    ends, _ = train(lambda rate: Run(loss, jnp.zeros(100), stabilize(BASES[base](rate))), [*LARGE_RATES, 1e12], 500)
    assert (jax.vmap(loss)(ends) < 1e-8 * loss(jnp.zeros(100))).all()


def test_rosenbrock_is_solved_at_any_large_rate(dtype):
    loss = lambda x: (1 - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2
    ends, _ = train(lambda rate: Run(loss, jnp.array([-1.2, 1]), stabilize(optax.adam(rate))), LARGE_RATES, 150)
    assert distance(ends, 1).max() < (1e-4 if dtype is np.float32 else 1e-10)


@pytest.mark.full
def test_adam_is_helped_when_it_overshoots_and_crawls_and_not_when_it_is_only_slow():
    starts = 2 * np.random.default_rng(0).normal(size=(6, 2))
    loss = lambda x: jnp.sum((x - 5) ** 4)
    make_run = lambda case: Run(loss, case[1:], stabilize(optax.adam(case[0]), memory=1))
    ends, state = train(make_run, [[rate, *start] for rate in (1.0, 0.01) for start in starts], 400)
    assert (jax.vmap(loss)(ends[:6]) < 1e-6).all()  # plain Adam takes 700 to 5,000 steps
    assert (stabilize_report(state).repaired[6:] == 0).all()


@pytest.mark.full
def test_an_exponential_wall_is_survived_from_either_side():
    make_run = lambda case: Run(lambda x: jnp.exp(x) - x, case[0], stabilize(optax.adam(case[1])))
    ends, _ = train(make_run, [(start, rate) for start in (-20.0, 5.0) for rate in (1.1, 1000.0)], 500)
    assert np.abs(ends).max() < 1e-4


@pytest.mark.full
def test_a_huge_constant_in_the_loss_does_not_stop_float32():
    loss = lambda x: 1e6 + jnp.sum(jnp.geomspace(1, 100, 20) * (x - 1) ** 2)
    ends, _ = train(lambda rate: Run(loss, jnp.zeros(20), stabilize(optax.sgd(rate))), LARGE_RATES, 300)
    assert distance(ends, 1).max() < 1e-4


@pytest.mark.full
def test_a_stable_run_is_untouched_and_an_unstable_one_is_not():
    loss = lambda x: jnp.sum(jnp.array([1.0, 0.3, 0.01]) * x**2) / 2
    make_run = lambda wrap: lambda case: Run(loss, jnp.ones(3), wrap(optax.sgd(*case)))
    stable, unstable = [(0.1, 0), (1.9, 0), (0.01, 0.9), (0.3, 0.9), (1.9, 0.9)], [(2.05, 0), (3.9, 0.9)]
    (ours, state), (plain, _) = (train(make_run(wrap), stable + unstable, 200) for wrap in (stabilize, lambda tx: tx))
    np.testing.assert_allclose(ours[:5], plain[:5], rtol=1e-3, atol=1e-7)
    assert (stabilize_report(state).repaired > 0).tolist() == [False] * 5 + [True] * 2
    assert jax.vmap(loss)(ours[5:]).max() < 1e-6 < 1 < jax.vmap(loss)(plain[5:]).min()


def test_a_loss_that_has_forward_mode_only_is_solved():
    def loss(x):  # a while loop cannot be differentiated in reverse
        return (
            jax.lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1] * (x - 3)), (0, 1 + 0 * x))[1].sum() + 1e4
        )

    tx = stabilize(optax.sgd(100.0))

    def step(_, carry):
        updates, state = tx.update(jax.jacfwd(loss)(carry[0]), carry[1], carry[0], value_fn=loss)
        return carry[0] + updates, state

    np.testing.assert_allclose(jax.lax.fori_loop(0, 30, step, (jnp.zeros(2), tx.init(jnp.zeros(2))))[0], 3, atol=1e-3)


@pytest.mark.full
def test_rounded_weights_on_one_batch_end_no_worse_than_with_the_base():
    loss = lambda w: least_squares(w + jax.lax.stop_gradient(jnp.round(16 * w) / 16 - w))
    final = lambda wrap: train(lambda rate: Run(loss, jnp.ones(12), wrap(optax.sgd(rate))), [0.002, 0.02, 0.2], 1000)[0]
    assert (jax.vmap(loss)(final(stabilize)) < 1.03 * jax.vmap(loss)(final(lambda tx: tx))).all()


def test_a_cycle_at_the_exact_edge_is_broken():
    ends, _ = train(lambda rate: Run(lambda x: jnp.abs(x - 0.3), 5.0, stabilize(optax.sgd(rate))), [1.0], 1000)
    assert abs(ends[0] - 0.3) < 0.01  # plain SGD hops between 0 and 1 for ever


@pytest.mark.full
def test_a_lasso_ends_about_as_near_as_plain_sgd_and_does_not_jam():
    solution, step = np.zeros(12), 0.3
    for _ in range(2000):  # proximal gradient descent
        solution -= step * X.T @ (X @ solution - Y) / 60
        solution = np.sign(solution) * np.maximum(np.abs(solution) - step * 0.1, 0)
    loss = lambda w: least_squares(w) + 0.1 * jnp.abs(w).sum()
    make_run = lambda wrap: lambda rate: Run(loss, jnp.zeros(12), wrap(optax.sgd(rate)))
    ours = distance(train(make_run(stabilize), [0.01, 0.1, 1000.0], 3000)[0], solution)
    plain = distance(train(make_run(lambda tx: tx), [0.01, 0.1], 3000)[0], solution)
    assert (ours[:2] < 3 * plain).all()
    assert ours[2] < 0.02


@pytest.mark.full
@pytest.mark.parametrize("memory", [0, 4])
def test_weight_decay_outside_the_loss_gives_the_ridge_solution_and_the_run_stays_there(memory):
    base = lambda rate: optax.chain(optax.add_decayed_weights(0.3), optax.sgd(rate))
    make_run = lambda rate: Run(least_squares, jnp.ones(12), stabilize(base(rate), memory=memory))
    observe = {"params": History(lambda run: run.params)}
    points = sweep(make_run, {"rate": LARGE_RATES}, 3000, observe=observe).params.sel(step=slice(500, None))
    assert distance(points, np.linalg.solve(X.T @ X / 60 + 0.3 * np.eye(12), X.T @ Y / 60)).max() < 1e-4


@pytest.mark.full
def test_control_returns_to_the_base_when_its_rate_has_decayed():
    loss = lambda x: jnp.sum(jnp.geomspace(1e-3, 1, 50) * x**2)
    make_run = lambda rate: Run(loss, jnp.ones(50), stabilize(optax.sgd(lambda t: jnp.where(t < 10, rate, 1e-3))))
    report = stabilize_report(train(make_run, [100.0], 200)[1])
    assert 10 <= report.repaired[0] < 50
    np.testing.assert_allclose(report.effective_rate, 1e-3, rtol=0.2)


def test_a_frozen_parameter_stays_frozen():
    base = lambda rate: optax.chain(optax.adam(rate), optax.freeze({"free": False, "frozen": True}))
    loss = lambda p: (p["free"] + p["frozen"] - 3) ** 2
    end, _ = train(lambda rate: Run(loss, {"free": 0.0, "frozen": 1.0}, stabilize(base(rate))), [1000.0], 30)
    assert end["frozen"] == 1
    np.testing.assert_allclose(end["free"], 2, rtol=1e-5)


@pytest.mark.parametrize("memory", [0, 2])
def test_a_bad_batch_is_skipped_without_a_trace(memory):
    tx = stabilize(optax.adam(100.0), memory=memory)

    @jax.jit
    def step(x, state, noise):
        loss = lambda x: jnp.sum(x**4) + noise[0] + jnp.sqrt(noise[1] + 0 * x[0])
        return tx.update(jax.grad(loss)(x), state, x, value_fn=loss)

    x = jnp.array([1.0, 2.0])
    state = tx.init(x)
    for _ in range(3):
        update, state = step(x, state, jnp.array([0.0, 1.0]))
        x += update
    for bad in ([np.nan, 1.0], [np.inf, 1.0], [0.0, 0.0]):  # the last has a finite loss and a NaN gradient
        update, after = step(x, state, jnp.array(bad))
        assert update.tolist() == [0, 0]
        jax.tree.map(np.testing.assert_array_equal, after._replace(report=None), state._replace(report=None))
        report = stabilize_report(after)
        assert (report.skipped, report.stuck_for, report.repaired) == (1, 1, 3)
        assert (report.why, report.stepped_in_at) == ("bad_batch", 3)


@pytest.mark.parametrize("base", [optax.lbfgs(), optax.noisy_sgd(0.1, key=0)], ids=["line search", "random key"])
@pytest.mark.full
def test_a_base_with_unusual_state_is_passed_through(base):
    loss = lambda x: jnp.sum(jnp.array([1.0, 0.5]) * (x - 100) ** 2) - 1000
    final = lambda tx: train(lambda start: Run(loss, start, tx), [[103.0, 104.0]], 2)[0]
    np.testing.assert_allclose(final(stabilize(base, memory=0)), final(base), rtol=1e-5)


def test_a_loop_without_jit_compiles_the_line_search_once(caplog):
    tx, x = stabilize(optax.sgd(2.0)), jnp.array(5.0)
    opt_state = tx.init(x)
    for place, target in enumerate(jnp.array([3.0, 3.0, 3.5, 3.0])):
        loss = lambda x, target=target: 2 * (x - target) ** 2
        with jax.log_compiles(place > 1):
            update, opt_state = tx.update(jax.grad(loss)(x), opt_state, x, value_fn=loss)
        x += update
    assert 3 <= x < 3.5
    assert "Compiling" not in caplog.text


def test_a_run_that_cannot_move_says_so():
    loss = lambda x: jnp.where(x > 0, jnp.nan, -x)  # every step downhill leaves the domain
    end, state = train(lambda rate: Run(loss, 0.0, stabilize(optax.sgd(rate))), [1.0], 5)
    assert (end, stabilize_report(state).stuck_for, stabilize_report(state).effective_rate) == (0, 5, 0)


@pytest.mark.full
def test_a_sweep_converges_at_every_rate():
    make_run = lambda rate: Run(
        lambda x: jnp.sum(jnp.array([4.0, 1.0]) * (x - 3) ** 2), jnp.zeros(2), stabilize(optax.sgd(rate))
    )
    observe = {"repaired": lambda run: stabilize_report(run.opt_state).repaired}
    result = sweep(make_run, {"rate": [0.1, 1.0, 1000.0]}, 200, observe=observe)
    assert (result.loss < 1e-10).all()
    assert (result.repaired > 0).values.tolist() == [False, True, True]


def test_wrong_calls_name_their_cause():
    tx, x = stabilize(optax.sgd(1.0)), jnp.ones(2)
    with pytest.raises(TypeError, match=r"tx.update\(grads, opt_state, params, value=loss"):
        tx.update(x, tx.init(x), x)
    with pytest.raises(ValueError, match="needs the parameters"):
        tx.update(x, tx.init(x), value_fn=jnp.sum)
    with pytest.raises(TypeError, match="returned a tuple"):
        tx.update(x, tx.init(x), x, value_fn=lambda x: (x.sum(), "aux"))
    with pytest.raises(TypeError, match="real floating-point"):
        tx.init(x * 1j)
    with pytest.raises(TypeError, match="optax transformation"):
        stabilize(optax.adam)
    with pytest.raises(ValueError, match="memory"):
        stabilize(optax.adam(1.0), memory=-1)
    with pytest.raises(ValueError, match="found 0"):
        stabilize_report(optax.adam(1.0).init(x))
    with pytest.raises(ValueError, match="slack must be above 0"):
        stabilize(optax.adam(1.0), slack=np.nan)
    with pytest.raises(TypeError, match="pass update value_fn"):
        stabilize(optax.sgd(1.0), full_batch=True).update(x, tx.init(x), x, value=1.0)
    with pytest.raises(TypeError, match="as grad="):
        tx.update({"other": x}, tx.init(x), x, value=1.0)
