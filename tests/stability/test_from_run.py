"""Every analysis takes a `Run` in place of a loss, parameters and an optimiser."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import cgd_jax
from cgd_jax import Run, critical_learning_rate, design_gains

ROWS = np.array([1.0, 3.0], "f")


def ellipse(x):
    return 2 * x[0] ** 2 + x[1] ** 2 / 2


def at_minimum(optimizer):
    return Run(ellipse, jnp.zeros(2), optimizer)


def with_noise(optimizer):
    batch_fn = cgd_jax.problems.minibatches(ROWS, 1)
    return Run(lambda w, a: jnp.mean(a) * w**2 / 2, 0.0, optimizer, batch_fn=batch_fn)


LIMITS = {
    "descent": (optax.sgd(0.1), 2 / 4),
    "a rate of 1": (optax.sgd(1.0, 0.5), 3 / 4),
    "Nesterov": (optax.sgd(3.0, 0.5, nesterov=True), 3 / 2 / 4),
    "decay": (optax.chain(optax.add_decayed_weights(1.0), optax.sgd(0.1)), 2 / 5),
    "cgd": (cgd_jax.cgd(0.1, k1=0.0, k2=0.5), 2 / 3.5),
    "injected": (optax.inject_hyperparams(optax.sgd)(0.1, momentum=0.5), 3 / 4),
}


@pytest.mark.parametrize("name", LIMITS)
def test_the_critical_rate_of_a_run_is_a_rate_and_not_a_multiple_of_its_own(dtype, name):
    optimizer, limit = LIMITS[name]
    assert critical_learning_rate(at_minimum(optimizer)) == pytest.approx(limit, rel=1e-4)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.chain(optax.scale(0.1), optax.scale(-1.0)),
        optax.chain(optax.sgd(0.1), optax.scale(0.5)),
        optax.chain(optax.sgd(0.1), optax.trace(0.5)),
        optax.partition({"a": optax.sgd(0.1), "b": optax.sgd(0.2)}, {"a": "a", "b": "b"}),
    ],
)
def test_a_rate_that_cannot_be_read_is_asked_for(optimizer):
    run = Run(lambda p: ellipse([p["a"], p["b"]]), {"a": 0.0, "b": 0.0}, optimizer)
    with pytest.raises(ValueError, match="Pass make_optimizer="):
        critical_learning_rate(run)
    with pytest.raises(ValueError, match="Pass learning_rate="):
        design_gains(run)
    assert critical_learning_rate(run, make_optimizer=optax.sgd) == pytest.approx(0.5, rel=1e-4)


def test_the_rate_is_that_of_the_next_step_unless_another_is_given():
    run = cgd_jax.take_step(at_minimum(optax.sgd(optax.linear_schedule(0.25, 0.75, 2)))).run
    assert design_gains(run).interval == (0, 1)
    assert design_gains(run, 0.25).interval == design_gains(run, learning_rate=0.25).interval == (-4, 1)
    with pytest.raises(TypeError, match="only positional arguments are: learning_rate"):
        design_gains(run, run.params, 0.25)


def test_the_verdict_on_a_run_counts_its_state():
    run = at_minimum(optax.sgd(0.1, 0.25))
    assert cgd_jax.step_stability(run).verdict == "asymptotically_stable"
    moving = run.replace(opt_state=optax.tree.ones_like(run.opt_state))
    assert cgd_jax.step_stability(moving, period=2).verdict == "not_an_equilibrium"


def test_the_noise_limit_of_a_run_takes_its_loss_of_a_batch():
    assert cgd_jax.stochastic_critical_rate(with_noise(optax.sgd(0.1)), ROWS, 1) == pytest.approx(0.8, rel=1e-4)
    with pytest.raises(ValueError, match="no batch_fn"):
        cgd_jax.stochastic_critical_rate(at_minimum(optax.sgd(0.1)), ROWS, 1)


def test_the_preconditioned_sharpness_and_the_flows_of_a_run():
    run = at_minimum(optax.sgd(0.1))
    assert cgd_jax.preconditioned_sharpness(run, threshold=1.0) == pytest.approx(0.2, rel=1e-4)
    assert cgd_jax.flow_stability(run, order=1).eigenvalues.tolist() == [-1, -4]
    assert cgd_jax.remark2_gains(run) == (1, 1)
    flow = cgd_jax.integrate_flow(run.replace(params=jnp.ones(2)), [0, 1], order=1)
    np.testing.assert_allclose(flow.params[-1], np.exp([-4, -1]), rtol=1e-3)


@pytest.mark.full
def test_the_central_flow_of_a_run_is_its_descent():
    _, end = cgd_jax.central_flow(Run(ellipse, jnp.ones(2), optax.sgd(0.125)), 2)
    np.testing.assert_allclose(end, [0.5**2, 0.875**2], rtol=1e-6)


@pytest.mark.parametrize(
    "run",
    [
        lambda: at_minimum(optax.sgd(0.1, 0.5)),
        lambda: at_minimum(optax.adam(0.1)),
        lambda: at_minimum(LIMITS["decay"][0]),
        lambda: at_minimum(optax.chain(optax.clip(10.0), optax.sgd(0.1))),
        lambda: with_noise(optax.sgd(0.1)),
    ],
)
def test_the_central_flow_refuses_a_run_that_is_not_plain_descent(run):
    with pytest.raises(ValueError, match="full-batch gradient descent"):
        cgd_jax.central_flow(run(), 2)
