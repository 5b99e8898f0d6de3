"""The expansion into scalars computes what JAX computes, and its fused kernels compile."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

from cgd_jax import Max, Run, add_control, sweep, trajectory
from cgd_jax.sweeps import lanes
from cgd_jax.sweeps.scalars import expand
from cgd_jax.tracing import trace

MATRIX = np.arange(6.0).reshape(3, 2) - 2
LOSSES = {
    "index": lambda w: w[0, 1] * w[1, -1] ** 3,
    "strided slice": lambda w: jnp.sum(w[:, ::2] ** 3) + jnp.sum(w[::-1] * w),
    "products": lambda w: jnp.sum((w @ MATRIX) ** 2 * (MATRIX.T @ w.T)),
    "batched product": lambda w: jnp.sum(jnp.einsum("bi,bj,bj->bij", w, jnp.sin(w), w) ** 2 * jnp.arange(3)),
    "row products": lambda w: jnp.sum(jnp.einsum("ij,ij->i", w, jnp.exp(w)) ** 2),
    "reductions": lambda w: jnp.sum(jnp.max(w, axis=1) * jnp.mean(w, axis=1)) + jnp.min(w) + jnp.linalg.norm(w),
    "stack and split": lambda w: jnp.sum(jnp.stack([*w, w[0] * w[1]], 1) ** 2) * jnp.split(w.ravel(), [2])[1][0],
    "concatenate and pad": lambda w: jnp.sum(jnp.concatenate([w, w**2], 1) * lax.pad(w, 0.5, [(0, 0, 0), (1, 0, 1)])),
    "activations": lambda w: jnp.sum(jax.nn.relu(w) * jnp.tanh(w) + jax.nn.softplus(w) + jax.nn.sigmoid(w)),
    "select": lambda w: jnp.sum(jnp.where(w > 0, w**2, jnp.abs(w)) * jnp.clip(w, -0.5, 0.5) * lax.stop_gradient(w)),
    "softmax": lambda w: jnp.sum(jax.nn.log_softmax(w)[:, 0]),
}


@pytest.mark.parametrize("name", LOSSES)
def test_values_and_gradients_equal_jaxs_own(float64, name):
    function = jax.value_and_grad(LOSSES[name])
    points = np.random.default_rng(0).normal(size=(5, 2, 3))
    traced, closure = trace(function, points[0])
    scalar = lanes.Lanes(expand(traced), store_cost=4)

    @jax.jit
    def expanded(points):
        outputs = scalar.evaluate(lanes.split([*closure, points], scalar.graph.inputs, scalar.needed))
        return lanes.join(outputs, scalar.graph.outputs, [(5,), (5,)])

    for actual, expected in zip(expanded(points), jax.jit(jax.vmap(function))(points), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-12, atol=1e-13)


@pytest.mark.parametrize("function", [jnp.sort, lambda x: jnp.outer(x, jnp.ones(99)).sum()], ids=["sort", "large"])
def test_other_functions_are_left_to_vmap(function):
    assert expand(trace(function, jnp.ones(3))[0]) is None


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda eta: optax.set_to_zero(),
        lambda eta: optax.adamw(optax.cosine_decay_schedule(0.1, 50), weight_decay=eta),
        lambda eta: optax.chain(optax.clip_by_global_norm(1.0), add_control(0.1, eta), optax.sgd(eta, 0.5, True)),
        lambda eta: optax.inject_hyperparams(optax.sgd)(eta),
        lambda eta: optax.polyak_sgd(eta),
    ],
    ids=["no step", "adamw", "clipped nesterov", "injected", "polyak"],
)
def test_fused_kernels_take_the_same_steps_as_a_trajectory(float64, optimizer):
    def make_run(eta, unused):
        loss = lambda p: jnp.sum(jnp.logaddexp(p["w"], -2 * p["w"]))
        return Run(loss, {"w": jnp.array([1.0, -2.0]), "idle": unused * 1.0}, optimizer(eta))

    observe = {"w": lambda run: run.params["w"], "constant": Max(lambda run: 1.0)}
    result = sweep(make_run, {"eta": [0.05, 0.1], "unused": range(40)}, 30, observe=observe, tile_size=2)
    _, final = trajectory(make_run(0.1, 3), 30)
    np.testing.assert_allclose(result.w.sel(eta=0.1, unused=3), final.params["w"], rtol=1e-10)
