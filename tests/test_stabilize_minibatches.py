"""What `stabilize` does when the batch changes."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from stabilize_runs import BASES, X, Y, distance, least_squares, train

from cgd_jax import Run, problems, stabilize, stabilize_report, trajectory

SOLUTION = np.linalg.lstsq(X, Y)[0]


def eight_rows(key, step):
    return jax.random.randint(key, (8,), 0, 60)


def test_under_noise_a_decaying_rate_ends_as_near_as_the_base_does():
    def errors(wrap, rates):
        def make_run(case):
            tx = wrap(BASES["momentum"](lambda step: case[0] * (1 + jnp.cos(jnp.pi * step / 2000)) / 2))
            return Run(least_squares, jnp.zeros(12), tx, batch_fn=eight_rows, key=jax.random.key(case[1].astype(int)))

        ends, _ = train(make_run, [(rate, seed) for rate in rates for seed in range(8)], 2000)
        return distance(ends, SOLUTION).reshape(-1, 8).mean(axis=1)

    assert errors(lambda tx: stabilize(tx, memory=0), [0.02, 1000.0]).max() < 1.3 * errors(lambda tx: tx, [0.02])[0]


def test_a_quiet_minibatch_run_is_untouched_and_a_huge_rate_gets_as_low_a_noise_floor():
    make_run = lambda rate: Run(least_squares, jnp.zeros(12), stabilize(optax.adam(rate)), batch_fn=eight_rows)
    ends, state = train(make_run, [0.01, 1000.0], 3000)
    quiet, huge = distance(ends, SOLUTION)
    assert stabilize_report(state).repaired[0] == 0
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state))
    assert huge < 2 * quiet < 0.2


def test_a_network_ends_as_well_as_tuned_adam_at_every_larger_rate_and_is_left_alone_at_a_smaller():
    teacher = problems.init_mlp(jax.random.key(0), [16, 16, 4])
    student = problems.init_mlp(jax.random.key(1), [16, 48, 4])
    fresh_rows = lambda key, step: jax.random.normal(key, (16, 16))

    def loss(params, x):
        return optax.softmax_cross_entropy(problems.mlp(params, x, jax.nn.relu), labels(x)).mean()

    def labels(x):
        return jax.nn.softmax(6 * problems.mlp(teacher, x))

    def held_out(wrap, rates):
        ends, state = train(lambda rate: Run(loss, student, wrap(optax.adam(rate)), batch_fn=fresh_rows), rates, 400)
        return jax.vmap(loss, (0, None))(ends, jax.random.normal(jax.random.key(2), (2000, 16))), state

    rates = [0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 1000.0]
    plain, _ = held_out(lambda tx: tx, rates)
    ours, state = held_out(lambda tx: stabilize(tx, memory=0), rates)
    tuned = np.nanargmin(plain)
    assert tuned > 0
    assert ours[tuned:].max() < 1.05 * plain[tuned] < plain[-3] / 1.2
    assert stabilize_report(state).repaired[tuned - 1] == 0


def test_wild_first_steps_are_undone_and_memory_makes_no_difference():
    def path(memory):
        run = Run(least_squares, jnp.ones(12), stabilize(optax.sgd(1000.0), memory=memory), batch_fn=eight_rows)
        return trajectory(run, 30, observe={"w": lambda run: run.params})[0].w.values

    w = path(memory=0)
    assert distance(w[1], 1) > 0.1
    np.testing.assert_allclose(w[2], 1, atol=1e-6)
    assert distance(w[-1], SOLUTION) < distance(w[0], SOLUTION) / 4
    np.testing.assert_allclose(path(memory=2), w, atol=1e-4)


def test_momentum_that_diverges_by_steps_that_all_pass_is_caught():
    one_row = lambda key, step: jax.random.randint(key, (1,), 0, 60)
    make_run = lambda wrap: (
        lambda rate: Run(least_squares, jnp.zeros(12), wrap(optax.sgd(rate, 0.99)), batch_fn=one_row)
    )
    assert not distance(train(make_run(lambda tx: tx), [0.003], 6000)[0], SOLUTION) < 1e3
    assert distance(train(make_run(lambda tx: stabilize(tx, memory=0)), [0.003], 6000)[0], SOLUTION) < 0.3


def test_control_returns_to_a_good_base_after_one_wild_batch():
    batch_fn = lambda key, step: (eight_rows(key, step), jnp.where(step == 100, 1e6, 1.0))
    loss = lambda w, batch: batch[1] * least_squares(w, batch[0])
    make_run = lambda rate: Run(loss, jnp.zeros(12), stabilize(optax.sgd(rate), memory=0), batch_fn=batch_fn)
    end, state = train(make_run, [0.01], 1500)
    assert 1 <= stabilize_report(state).repaired[0] < 500
    assert stabilize_report(state).scale == 1
    assert distance(end, SOLUTION) < 0.15


def test_weight_decay_outside_the_loss_still_gives_the_ridge_solution_under_noise():
    base = lambda rate: optax.chain(optax.add_decayed_weights(0.3), optax.sgd(rate, momentum=0.9))
    make_run = lambda rate: Run(least_squares, jnp.zeros(12), stabilize(base(rate), memory=0), batch_fn=eight_rows)
    ridge = np.linalg.solve(X.T @ X / 60 + 0.3 * np.eye(12), X.T @ Y / 60)
    assert distance(train(make_run, [1000.0], 10_000)[0], ridge) < 0.1 < distance(SOLUTION, ridge) / 5
