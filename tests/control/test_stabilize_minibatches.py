"""What `stabilize` does when the batch changes."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from stabilize_runs import BASES, X, Y, distance, least_squares, train

from cgd_jax import Run, problems, stabilize, stabilize_report

SOLUTION = np.linalg.lstsq(X, Y)[0]


def eight_rows(key, step):
    return jax.random.randint(key, (8,), 0, 60)


@pytest.mark.full
def test_under_noise_a_decaying_rate_ends_as_near_as_the_base_does():
    def errors(wrap, rates):
        def make_run(case):
            tx = wrap(BASES["momentum"](lambda step: case[0] * (1 + jnp.cos(jnp.pi * step / 2000)) / 2))
            return Run(least_squares, jnp.zeros(12), tx, batch_fn=eight_rows, key=jax.random.key(case[1].astype(int)))

        ends, _ = train(make_run, [(rate, seed) for rate in rates for seed in range(8)], 2000)
        return distance(ends, SOLUTION).reshape(-1, 8).mean(axis=1)

    assert (
        errors(lambda tx: stabilize(tx, full_batch=False), [0.02, 1000.0]).max()
        < 1.3 * errors(lambda tx: tx, [0.02])[0]
    )


@pytest.mark.full
def test_a_quiet_run_is_untouched_until_it_has_arrived_and_a_huge_rate_gets_as_low_a_noise_floor():
    make_run = lambda rate: Run(least_squares, jnp.zeros(12), stabilize(optax.adam(rate)), batch_fn=eight_rows)
    ends, state = train(make_run, [0.01, 1000.0], 3000)
    quiet, huge = distance(ends, SOLUTION)
    assert stabilize_report(state).repaired[0] < 1000  # it arrives by step 1,200, and annealing then lowers its noise
    assert all(not np.isnan(leaf).any() for leaf in jax.tree.leaves(state))
    assert max(quiet, huge) < 0.2


@pytest.mark.full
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
    ours, state = held_out(lambda tx: stabilize(tx, full_batch=False), rates)
    tuned = np.nanargmin(plain)
    assert tuned > 0
    assert ours[tuned:].max() < 1.05 * plain[tuned] < plain[-3] / 1.2
    assert stabilize_report(state).repaired[tuned - 1] == 0


def test_momentum_that_diverges_by_steps_that_all_pass_is_caught():
    one_row = lambda key, step: jax.random.randint(key, (1,), 0, 60)
    make_run = lambda wrap: (
        lambda rate: Run(least_squares, jnp.zeros(12), wrap(optax.sgd(rate, 0.99)), batch_fn=one_row)
    )
    assert 1e3 < distance(train(make_run(lambda tx: tx), [0.003], 6000)[0], SOLUTION) < np.inf
    assert distance(train(make_run(lambda tx: stabilize(tx, full_batch=False)), [0.003], 6000)[0], SOLUTION) < 0.3


@pytest.mark.full
@pytest.mark.parametrize("length", [5, 100])
def test_a_spike_is_cut_and_control_is_handed_back_as_it_ends(length):
    def make_run(height):
        tx = optax.adam(lambda t: 0.01 * jnp.where((t >= 400) & (t < 400 + length), height, 1))
        return Run(least_squares, jnp.ones(12), stabilize(tx, full_batch=False), batch_fn=eight_rows)

    ends, state = train(make_run, [1.0, 1000.0], 1500)
    report = stabilize_report(state)
    assert (report.repaired.tolist(), report.stepped_in_at.tolist()) == ([0, length], [-1, 400])
    assert jax.tree.map(lambda field: field[1], report).why == "spike"
    assert distance(ends[1], ends[0]) < 0.01


@pytest.mark.full
@pytest.mark.parametrize("base", ["momentum", "adam"])
def test_a_huge_gradient_is_shortened_and_no_finite_batch_is_dropped(base):
    def make_run(length):
        batch_fn = lambda key, step: (eight_rows(key, step), jnp.where((step >= 200) & (step < 200 + length), 1e8, 1))
        tx = stabilize(BASES[base](optax.cosine_decay_schedule(0.02, 800)), full_batch=False)
        return Run(lambda w, batch: batch[1] * least_squares(w, batch[0]), jnp.ones(12), tx, batch_fn=batch_fn)

    ends, state = train(make_run, [0, 1, 800], 800)
    assert stabilize_report(state).skipped.tolist() == [0, 0, 0]
    assert distance(ends[1], ends[0]) < 0.1
    assert distance(ends[2], SOLUTION) < 0.5


@pytest.mark.full
@pytest.mark.parametrize(("start", "largest"), [(0.0, 500.0), (1.0, 1e4)])
def test_a_constant_in_the_loss_does_not_loosen_the_limit(start, largest):
    def make_run(constant):
        loss, tx = lambda w, rows: least_squares(w, rows) + constant, stabilize(optax.adam(3.0), full_batch=False)
        return Run(loss, jnp.full(12, start), tx, batch_fn=eight_rows)

    excess = jax.vmap(least_squares)(train(make_run, [0.0, 100.0, largest], 1000)[0]) / least_squares(SOLUTION)
    assert excess.max() < 1.5  # plain Adam at this rate gives 150


def nearly_right(rate, loss_at, steps=1000):
    """Weights of 300 that are within 3 of their best, as pretrained ones are. `loss_at(loss, step)` is what is seen."""

    def make_run(seed):
        loss = lambda w, batch: loss_at(
            jnp.abs(jnp.asarray(X)[batch[0]] @ (w - 300) - jnp.asarray(Y)[batch[0]]).mean(), batch[1]
        )
        tx, batch_fn = stabilize(optax.adam(rate), full_batch=False), lambda key, step: (eight_rows(key, step), step)
        return Run(loss, jnp.full(12, 300.0), tx, batch_fn=batch_fn, key=jax.random.key(seed))

    return np.median(distance(train(make_run, range(8), steps)[0] - 300, SOLUTION))


@pytest.mark.parametrize("empty_step", [-1, 15])
def test_the_loss_limits_large_weights_even_past_a_batch_with_no_loss_or_gradient(empty_step):
    assert nearly_right(1000.0, lambda loss, step: loss * (step != empty_step)) < 2  # over 15 without that limit


@pytest.mark.full
@pytest.mark.parametrize("value", [0.0, 1e-6, -1.0])
def test_a_surrogate_loss_of_any_value_does_not_slow_a_healthy_run(value):
    assert nearly_right(0.02, lambda loss, _: loss - jax.lax.stop_gradient(loss) + value) < 0.3


@pytest.mark.full
def test_with_full_batch_a_changing_batch_is_tried_only_now_and_then():
    def make_run(full_batch):
        return lambda rate: Run(
            least_squares, jnp.ones(12), stabilize(optax.sgd(rate), full_batch=full_batch), batch_fn=eight_rows
        )

    ends, state = train(make_run(True), [1000.0], 1000)
    assert distance(ends, SOLUTION) < 0.3
    assert 50 <= stabilize_report(state).trials < 60  # one step in twenty, and the first one's search
    assert distance(train(make_run(True), [1000.0], 2)[0], 1) > 0.1


@pytest.mark.full
def test_batches_without_a_rare_reward_are_not_taken_for_a_full_batch():
    def make_run(wrap):
        loss = lambda w, rewarded: 0.001 * jnp.sum(w**2) + rewarded * jnp.sum((w - 3) ** 2)
        return lambda rate: Run(loss, jnp.ones(2), wrap(optax.adam(rate)), batch_fn=lambda key, step: step % 50 == 49)

    plain, ours = (train(make_run(wrap), [0.02], 3000)[0] for wrap in (lambda tx: tx, stabilize))
    assert distance(ours, 3) < distance(plain, 3) + 0.1 < 0.5


@pytest.mark.full
def test_rounded_weights_and_bfloat16_layers_do_not_disturb_a_healthy_run():
    def loss(w, rows):
        w = (w + jax.lax.stop_gradient(jnp.round(16 * w) / 16 - w)).astype(jnp.bfloat16)
        return jnp.mean((jnp.asarray(X, jnp.bfloat16)[rows] @ w - jnp.asarray(Y)[rows]) ** 2)

    ends, state = train(
        lambda rate: Run(loss, jnp.ones(12), stabilize(optax.adam(rate)), batch_fn=eight_rows), [0.01], 1000
    )
    assert stabilize_report(state).repaired == 0
    assert distance(ends, SOLUTION) < 0.2


def test_without_trials_the_curvature_is_that_along_the_way(dtype):
    _, state = train(
        lambda rate: Run(lambda x: 2 * (x - 3) ** 2, 5.0, stabilize(optax.sgd(rate), full_batch=False)), [0.01], 9
    )
    report = stabilize_report(state)
    np.testing.assert_allclose([report.curvature, report.effective_rate, report.trials], [[4], [0.01], [0]], rtol=1e-4)


@pytest.mark.full
def test_the_nnx_recipe_trains_a_model_with_dropout_and_batch_norm():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(12, 16, rngs=rngs), nnx.BatchNorm(16, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)
    model = nnx.Sequential(*layers, nnx.Linear(16, 1, rngs=rngs))
    optimizer = nnx.Optimizer(model, stabilize(optax.adam(10.0)), wrt=nnx.Param)
    loss = lambda model: jnp.mean((model(jnp.asarray(X))[:, 0] - Y) ** 2)

    @nnx.jit
    def step(model, optimizer):
        graph, _, rest = nnx.split(nnx.clone(model), nnx.Param, ...)
        value, grads = nnx.value_and_grad(loss)(model)
        value_fn = lambda params: loss(nnx.merge(graph, params, rest, copy=True))
        again = value_fn(nnx.state(model, nnx.Param))
        optimizer.update(model, grads, value=value, value_fn=value_fn)
        return value, again

    values, again = np.array([step(model, optimizer) for _ in range(300)]).T
    np.testing.assert_allclose(again, values, rtol=1e-5)  # so trials see the gradient's dropout mask
    assert values[-20:].mean() < values[0] / 10
    assert layers[2].rngs.count[...] == 300
    assert np.abs(layers[1].mean[...]).max() > 0


def test_weight_decay_outside_the_loss_still_gives_the_ridge_solution_under_noise():
    base = lambda rate: optax.chain(optax.add_decayed_weights(0.3), optax.sgd(rate, momentum=0.9))
    make_run = lambda rate: Run(
        least_squares, jnp.zeros(12), stabilize(base(rate), full_batch=False), batch_fn=eight_rows
    )
    ridge = np.linalg.solve(X.T @ X / 60 + 0.3 * np.eye(12), X.T @ Y / 60)
    assert distance(train(make_run, [1000.0], 10_000)[0], ridge) < 0.25 < distance(SOLUTION, ridge) / 2
