"""Every stability function is compiled for what it computes, and not for the objects that it is given."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import cgd_jax

X, ROWS = np.array([0.5, -1.0], "f"), np.array([1.0, 3.0], "f")
heavy_ball = lambda rate: optax.sgd(rate, 0.5)


def one_tracked_step(loss):
    optimizer = cgd_jax.track_edge(heavy_ball(0.1))
    return optimizer.update(X, optimizer.init(X), X, value_fn=loss)[1].edge_ratio


def noisy_rate(loss, method):
    batch_loss = lambda x, rows: rows.mean() * loss(x)
    return cgd_jax.stochastic_critical_rate(optax.sgd, batch_loss, X, ROWS, 1, method=method, steps=400)


CALLS = {
    "diagnose": lambda f: cgd_jax.diagnose(cgd_jax.Run(f, X, heavy_ball(0.1))).edge_ratio,
    "track_edge": one_tracked_step,
    "critical_learning_rate": lambda f: cgd_jax.critical_learning_rate(lambda rate: heavy_ball(rate), f, X),
    "stochastic_critical_rate, exact": lambda f: noisy_rate(f, "exact"),
    "stochastic_critical_rate, matrix-free": lambda f: noisy_rate(f, "matrix_free"),
    "preconditioned_sharpness": lambda f: cgd_jax.preconditioned_sharpness(
        f, X, heavy_ball(0.1), heavy_ball(0.1).init(X), threshold=1.0
    ),
    "step_stability": lambda f: cgd_jax.step_stability(heavy_ball(0.1), f, X).jacobian[0, 0],
    "design_gains": lambda f: cgd_jax.design_gains(f, X, 0.1).k2,
    "remark2_gains": lambda f: cgd_jax.remark2_gains(lambda x: -f(x), X)[1],
    "flow_stability": lambda f: cgd_jax.flow_stability(f, X, k1=1.0).damping[0, 0],
    "integrate_flow": lambda f: cgd_jax.integrate_flow(f, X, [0, 1]).loss[-1],
    "central_flow": lambda f: cgd_jax.central_flow(f, X, 0.1, 3)[0].loss[-1],
}


@pytest.mark.full
@pytest.mark.parametrize("name", CALLS)
def test_a_new_lambda_with_new_data_compiles_nothing_and_gets_its_own_answer(name, caplog):
    def answer(curvatures):
        return float(CALLS[name](lambda x: jnp.sum(np.array(curvatures, "f") * x**2) / 2))

    first = answer([4, 1])
    with jax.log_compiles():
        second = answer([3, 1])
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x)(X)
    assert "Compiling" in caplog.text and abs(second - first) > 1e-3 * abs(first)
