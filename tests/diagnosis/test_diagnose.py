"""`diagnose`, against closed forms and against runs."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from all_optimizers import OPTIMIZERS, REFUSED

from cgd_jax import Diagnosis, Run, Trailing, cgd, diagnose, trajectory

START = {"sharp": 1.0, "flat": 1.0}
bowl = lambda p: 2 * p["sharp"] ** 2 + p["flat"] ** 2 / 2
FREEZE = optax.freeze({"sharp": True, "flat": False})


@pytest.mark.full
@pytest.mark.parametrize(
    ("optimizer", "ratio", "leaf"),
    [
        (optax.sgd(0.1), 0.4 / 2, "sharp"),
        (optax.sgd(0.1, 0.9), 0.4 / (2 * 1.9), "sharp"),
        (optax.chain(optax.add_decayed_weights(0.5), optax.sgd(0.1, 0.9, True)), 0.45 * 2.8 / (2 * 1.9), "sharp"),
        (cgd(0.1, 0.0, 0.6, setpoint=Trailing(0.5)), 0.1 * (4 - 2 * 0.6 / 1.5) / 2, "sharp"),
        (optax.partition({0: optax.sgd(0.1, 0.9), 1: optax.sgd(1.0, 0.5)}, {"sharp": 0, "flat": 1}), 1 / 3, "flat"),
        (optax.MultiSteps(optax.sgd(0.1, 0.5), 3), 0.4 / 3, "sharp"),
    ],
    ids=["sgd", "momentum", "nesterov and decay", "trailing", "partition", "accumulation"],
)
def test_the_edge_ratio_has_its_closed_form(dtype, optimizer, ratio, leaf):
    found = diagnose(Run(bowl, START, optimizer), learning_rate=0.1)
    assert found.edge_ratio == pytest.approx(ratio, rel=300 * float(np.finfo(dtype).eps))
    assert found.shares[leaf] == pytest.approx(1, abs=1e-5)
    assert (found.verdict, next(iter(found.ranked_shares))) == ("stable", leaf)


@pytest.mark.parametrize("name", ["adamw", "cocob", "madgrad", "schedule_free_sgd"])
def test_a_critical_rate_is_given_only_where_the_ratio_follows_the_rate(name):
    make = lambda rate: OPTIMIZERS[name](jnp.float32(rate))
    _, run = trajectory(Run(bowl, START, make(0.01)), 5)
    found = diagnose(run, learning_rate=0.01)
    assert found.edge_ratio > 0 and np.isnan(found.critical_rate) == (name != "adamw")
    if name == "adamw":
        assert diagnose(
            run.replace(optimizer=make(found.critical_rate), opt_state=run.opt_state)
        ).edge_ratio == pytest.approx(1)


def test_the_present_rate_is_the_schedules_and_an_injected_one_is_found():
    optimizer = optax.inject_hyperparams(optax.sgd)(lambda step: 0.01 * (step + 1))
    _, run = trajectory(Run(bowl, START, optimizer), 9)
    assert diagnose(run).edge_ratio == pytest.approx(0.2, rel=1e-5)
    run = Run(bowl, START, optax.inject_hyperparams(optax.sgd)(0.3))
    assert diagnose(run).critical_rate == pytest.approx(0.5, rel=1e-5)


def test_accumulation_is_read_alike_from_the_middle_of_a_cycle():
    run = Run(bowl, START, optax.MultiSteps(optax.sgd(0.1, 0.5), 3))
    assert diagnose(trajectory(run, 5)[1]).edge_ratio == pytest.approx(0.4 / 3, rel=1e-5)


def test_lookahead_is_read_between_synchronisations():
    run = Run(lambda p: 2 * p.fast**2, optax.LookaheadParams.init_synced(jnp.float32(1)), REFUSED["lookahead"](0.1))
    assert diagnose(trajectory(run, 1)[1]).edge_ratio == pytest.approx(0.2, rel=1e-5)


@pytest.mark.parametrize("first", [True, False])
def test_adam_has_the_ratio_of_its_preconditioner_without_its_frozen_leaves(first):
    adam = optax.adam(0.1)
    optimizer = optax.chain(FREEZE, adam) if first else optax.chain(adam, FREEZE)
    state = optax.tree.set(optimizer.init(START), count=jnp.int32(10**5), nu={"sharp": 0.0, "flat": 4.0})
    found = diagnose(Run(bowl, START, optimizer, opt_state=state))
    assert found.edge_ratio == pytest.approx(1 / 2 / (38 / 0.1), rel=2e-3)
    assert found.shares == {"sharp": 0, "flat": pytest.approx(1)}


@pytest.mark.full
def test_a_large_model_with_unused_rows_and_active_clipping_matches_the_dense_matrix():
    rng = np.random.default_rng(0)
    root, nu = rng.normal(size=(60, 60)) / 8, rng.lognormal(sigma=3, size=60) + 1
    matrix, x = (root @ root.T).astype("f"), rng.normal(size=60).astype("f")
    params = {"used": x, "unused": np.ones(500, "f")}
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.5, weight_decay=0.1))
    moments = {"used": nu.astype("f"), "unused": np.zeros(500, "f")}
    state = optax.tree.set(optimizer.init(params), count=jnp.int32(10**5), nu=moments)
    found = diagnose(Run(lambda p: p["used"] @ matrix @ p["used"] / 2, params, optimizer, opt_state=state))
    grad = matrix @ x
    clipping = (np.eye(60) - np.outer(grad, grad) / (grad @ grad)) / np.linalg.norm(grad)
    operator = (0.5 / 19 / np.sqrt(nu))[:, None] * clipping @ matrix + 0.05 * np.eye(60)
    assert found.edge_ratio == pytest.approx(np.linalg.eigvals(operator).real.max() / 2, rel=2e-3)
    assert found.shares["used"] > 0.99


@pytest.mark.parametrize(
    ("rate", "verdict"), [(0.45, "stable"), (0.49, "marginal"), (0.51, "unstable"), (1e3, "unstable")]
)
def test_the_verdict_on_a_full_batch_and_its_advice(rate, verdict):
    run = Run(bowl, START, optax.sgd(jnp.float32(rate)))
    found = diagnose(run)
    assert (found.verdict, found.alarm) == (verdict, verdict == "unstable")
    assert (f"more than {rate / 0.5:.3g}" in found.reason) == found.alarm
    assert (run.params, run.step) == (START, 0)


@pytest.mark.parametrize("optimizer", [optax.chain(optax.clip(1.0), optax.sgd(2.0)), optax.sign_sgd(2.0)])
def test_an_oscillation_that_clipping_or_a_sign_holds_is_seen_in_the_steps(optimizer):
    found = diagnose(Run(lambda x: 2 * x**2, 1.0, optimizer))
    assert (found.verdict, found.step_ratio) == ("unstable", pytest.approx(1))


def test_a_fresh_adam_is_read_once_it_has_a_second_moment():
    found = diagnose(Run(bowl, START, optax.adam(0.01)))
    assert 0 < found.edge_ratio < 0.01 and "24 steps on" in found.reason


def regression(rate, noise, step=1000, start=1.0, constant=0.0):
    """One feature of ±1, so the curvature is 1. SGD then jitters with a variance of rate/(2 − rate) × noise²."""
    draw = lambda key, _: jax.random.rademacher(key, (2,), jnp.float32) * jnp.stack([1, noise])
    loss = lambda w, batch: (batch[0] * (w - 1) - batch[1]) ** 2 / 2 + jnp.float32(constant)
    return Run(loss, start, optax.sgd(jnp.float32(rate)), batch_fn=draw, step=step)


def test_the_readings_on_minibatches_have_their_closed_forms():
    found = diagnose(regression(0.5, 0.01), trial_steps=600)
    assert (found.edge_ratio, found.step_ratio) == pytest.approx((0.25, 0.25), rel=1e-3)
    assert found.noise_loss == pytest.approx(0.5 / 1.5 * 0.01**2 / 2, rel=0.3)


@pytest.mark.parametrize(
    ("rate", "noise", "step", "start", "verdict", "cause"),
    [
        (0.2, 0.01, 1000, 1.0, "stable", "tuned runs"),
        (1.2, 0.01, 1000, 1.0, "marginal", "takes back 60%"),
        (1.6, 0.01, 1000, 1.0, "unstable", "takes back 80%"),
        (0.4, 2.0, 10**5, 1.0, "unstable", "times as far"),
        (0.4, 2.0, 0, 1.0, "stable", "tuned runs"),
        (0.01, 0.1, 1000, 9.0, "unstable", "weights are too large"),
        (0.001, 1.0, 30, 2.0, "inconclusive", "all weights zero"),
        (0.001, 1.0, 0, 2.0, "stable", "tuned runs"),
        (0.001, 0.1, 1000, 9.0, "inconclusive", "weights are too large"),
    ],
)
def test_the_verdict_on_minibatches_is_the_same_with_a_constant_in_the_loss(rate, noise, step, start, verdict, cause):
    found, shifted = (diagnose(regression(rate, noise, step, start, constant)) for constant in (0.0, -0.5))
    assert found.verdict == shifted.verdict == verdict and cause in found.reason
    if step >= 100 and not found.alarm:
        assert found.noise_loss == shifted.noise_loss
    else:
        assert np.isnan([found.noise_loss, shifted.noise_loss]).all()


@pytest.mark.full
def test_weights_that_adagrad_inflated_are_not_called_stable():
    pairs = lambda key, _: jax.random.randint(key, (2, 16), 0, 20)
    loss = lambda w, pair: jnp.mean((jnp.sum(w[0, pair[0]] * w[1, pair[1]], axis=1) - jnp.sin(pair[0])) ** 2)
    start = np.random.default_rng(0).normal(size=(2, 20, 12)).astype("f") / 10
    for rate, verdict in [(0.1, "stable"), (30.0, "inconclusive")]:
        _, run = trajectory(Run(loss, start, optax.adagrad(jnp.float32(rate)), batch_fn=pairs), 100)
        assert diagnose(run).verdict == verdict


def test_a_loss_with_no_second_derivative_gets_the_forward_readings():
    @jax.custom_vjp
    def opaque(x):
        return 2 * x**2

    opaque.defvjp(lambda x: (2 * x**2, x), lambda x, bar: (bar * jax.pure_callback(lambda x: 4 * x, x, x),))
    found = diagnose(Run(lambda p: opaque(p["sharp"]) + p["flat"] / 1e3, START, optax.sgd(0.1)))
    assert np.isnan(found.edge_ratio) and "no finite derivative" in found.reason
    assert (found.verdict, found.step_ratio) == ("stable", pytest.approx(0.2, rel=1e-3))
    assert found.shares == {"sharp": 1, "flat": 0}


@pytest.mark.parametrize(
    ("loss", "ratio"),
    [
        (lambda w: (w - jax.lax.stop_gradient(-w)) ** 2 / 2, 0.2 * 2 / 2),
        (lambda w: (w + jax.lax.stop_gradient(jnp.round(64 * w) / 64 - w)) ** 2 / 2, 0.2 / 2),
    ],
    ids=["moving target", "straight through"],
)
def test_a_stopped_target_moves_and_a_rounded_weight_is_smooth(loss, ratio):
    assert diagnose(Run(loss, 1.0, optax.sgd(0.2))).edge_ratio == pytest.approx(ratio, rel=1e-5)


@pytest.mark.parametrize(
    ("loss", "at", "rate", "verdict"),
    [
        (jnp.square, np.nan, 0.1, "diverged"),
        (lambda x: (jax.nn.relu(x) - 1) ** 2, -1.0, 0.1, "collapsed"),
        (lambda x: x**2 + 1, 0.0, 0.1, "stable"),
        (lambda x: jax.nn.relu(1 - x) + 1, 2.0, 0.1, "stable"),
        (lambda x: x**2 + 1, 0.0, 1.1, "unstable"),
        (jnp.square, 1.0, 0.0, "inconclusive"),
        (jnp.square, 1.0, -0.1, "inconclusive"),
    ],
)
def test_runs_that_do_not_move(loss, at, rate, verdict):
    found = diagnose(Run(loss, at, optax.sgd(jnp.float32(rate))))
    assert found.verdict == verdict and str(found).startswith(f"diagnosis      {verdict}\n")


@pytest.mark.full
@pytest.mark.parametrize(("hidden", "verdict"), [(jax.nn.relu, "collapsed"), (jax.lax.stop_gradient, "stable")])
def test_dead_units_are_seen_behind_a_live_bias_and_a_stopped_layer_is_not_dead(hidden, verdict):
    loss = lambda p, x: (hidden(p["hidden"] @ x).sum() + p["bias"] - 1) ** 2
    params, draw = {"hidden": -jnp.ones((3, 2)), "bias": 0.0}, lambda key, _: jax.random.uniform(key, (2,))
    assert diagnose(Run(loss, params, optax.sgd(0.01), batch_fn=draw)).verdict == verdict


@pytest.mark.full
def test_a_layer_that_few_batches_reach_is_dead_unless_it_does_work_on_them():
    nearly_dead = lambda p, step: (jax.nn.relu(p["w"] + 2 * (step % 8 == 0)).sum() + p["bias"] - 1) ** 2
    run = Run(nearly_dead, {"w": -jnp.ones(3), "bias": 0.0}, optax.sgd(0.01), batch_fn=lambda _, step: step)
    assert diagnose(run).verdict == "collapsed"
    experts = lambda p, step: (jnp.stack(p)[step % 4] - 1) ** 2
    assert diagnose(Run(experts, [0.9] * 4, optax.sgd(0.01), batch_fn=lambda _, step: step)).verdict == "stable"


@pytest.mark.full
def test_half_precision_is_widened_and_the_report_names_the_leaves():
    params = {"block": {"w": jnp.ones(2, jnp.bfloat16), "unused": None}, "$b$": jnp.ones((), jnp.bfloat16)}
    loss = lambda p: (p["block"]["w"].sum() + p["$b$"]) ** 2 / 2
    found = diagnose(Run(loss, params, optax.sgd(0.1, 0.5, accumulator_dtype=jnp.bfloat16)), learning_rate=0.1)
    assert found.edge_ratio == pytest.approx(0.1, rel=1e-2)
    assert str(found).endswith("critical mode   67% block/w\n                33% $b$")


def test_bad_input_is_named():
    run = Run(bowl, START, optax.sgd(0.1))
    with pytest.raises(TypeError, match="opt_state=opt_state"):
        diagnose(optax.sgd(0.1))
    with pytest.raises(TypeError, match="under jit"):
        jax.jit(lambda params: diagnose(dataclasses.replace(run, params=params)))(START)
    for options in ({"learning_rate": 0.0}, {"learning_rate": abs}, {"trial_steps": 3}, {"max_hvps": 0}):
        with pytest.raises(ValueError, match=next(iter(options))):
            diagnose(run, **options)


def test_the_report_of_a_deep_model_sums_its_leaves_by_module():
    blocks = {f"encoder.layer.{i}.{leaf}": share for i, share in enumerate([0.2, 0.15, 0.05]) for leaf in "wb"}
    found = Diagnosis("stable", "", blocks | {"head": {"w": 0.12, "b": 0.03}, "encoder": 0.05})
    expected = {"encoder.layer.0": 0.4, "encoder.layer.1": 0.3, "head": 0.15, "encoder.layer.2": 0.1, "encoder": 0.05}
    assert list(found.module_shares) == list(expected) and found.module_shares == pytest.approx(expected)
    assert "  40% encoder.layer.0\n" in str(found)


@pytest.mark.full
@pytest.mark.parametrize(("offset", "verdict"), [(0.0, "unstable"), (10.0, "marginal")])
def test_long_steps_that_have_learnt_nothing_are_an_alarm(offset, verdict):
    noise = lambda key, _: jax.random.normal(key, (50,))
    run = Run(lambda w, x: jnp.sum((w - offset - x) ** 2) / 2, jnp.full(50, offset), optax.sgd(1.2), batch_fn=noise)
    found = diagnose(trajectory(run, 40)[1])
    assert (found.verdict, found.step_ratio) == (verdict, pytest.approx(0.6, rel=1e-3))
