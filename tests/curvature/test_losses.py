"""Losses that are hard to differentiate twice: half precision, reverse mode only, and JAX's strict modes."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from curvature_problems import N, assert_close, network
from jax.experimental.ode import odeint

import cgd_jax

both_paths = pytest.mark.parametrize("method", ["dense", "matrix_free"])


@both_paths
def test_bfloat16_layers_give_a_reading_within_the_error_that_it_states(method):
    loss, params = network([6, 10, 3], 32)
    exact = float(cgd_jax.sharpness(loss, params))
    mixed = lambda p: loss(optax.tree.cast(p, jnp.bfloat16)).astype(jnp.float32)
    pairs = cgd_jax.eigenpairs(mixed, params, method=method)
    assert pairs.converged and 0 < abs(pairs.values[0] - exact) < pairs.residuals[0] < 0.02 * exact
    assert cgd_jax.sharpness(mixed, params, method=method) == pytest.approx(exact, rel=1e-2)


@pytest.mark.full
def test_bfloat16_weights_that_the_loss_will_not_take_widened():
    data = jnp.asarray(np.random.default_rng(0).normal(size=(1, 4, 40)), jnp.bfloat16)
    loss = lambda w, data=data: jnp.sum(jax.lax.conv(data, w, (1,), "VALID").astype(jnp.float32) ** 2) / 2
    weights = jnp.ones((2, 4, 9), jnp.bfloat16)
    exact = cgd_jax.sharpness(lambda w: loss(w, data.astype(jnp.float32)), weights)
    monitor = cgd_jax.track_sharpness(loss_fn=loss)
    state = monitor.update(weights, monitor.init(weights), weights)[1]
    assert abs(state.sharpness - exact) < state.sharpness_error < 0.02 * exact
    assert state.sharpness_error > 1e-2 * exact
    assert cgd_jax.hessian_operator(loss, weights)(weights).dtype == jnp.float32


def test_a_gauss_newton_model_that_will_not_take_widened_weights():
    data, weights = jnp.full((1, 1, 3), 2, jnp.bfloat16), jnp.ones((1, 1, 1), jnp.bfloat16)
    model = lambda w: jax.lax.conv(data, w, (1,), "VALID")
    assert cgd_jax.gauss_newton_operator(model, lambda y: jnp.sum(y**2) / 2, weights)(weights).item() == 12


def test_data_kept_in_bfloat16_does_not_loosen_a_float32_reading():
    data = jnp.arange(3.0)
    pairs = cgd_jax.eigenpairs(lambda x: jnp.sum(data.astype(jnp.bfloat16) * x**2), jnp.ones(3))
    assert pairs.residuals[0] < 1e-4


def test_leaves_of_two_precisions(float64):
    params = {"single": jnp.ones(N, jnp.float32), "double": jnp.ones(2)}
    loss = lambda p: jnp.sum(jnp.linspace(0, 1, N) * p["single"] ** 2) + 2 * p["double"][0] ** 2
    pairs = cgd_jax.eigenpairs(loss, params)
    assert pairs.converged and pairs.values[0] == pytest.approx(4, rel=1e-6)
    assert pairs.vectors["single"].dtype == jnp.float32
    diagonal = cgd_jax.estimate_diagonal(cgd_jax.hessian_operator(loss, params), params, key=jax.random.key(0)).value
    assert diagonal["double"].tolist() == [4, 0] and diagonal["single"].dtype == jnp.float32


@both_paths
def test_a_custom_vjp_whose_value_feeds_its_own_gradient(method):
    cosh = jax.custom_vjp(jnp.cosh)
    cosh.defvjp(lambda x: (cosh(x), x), lambda x, g: (g * jnp.sinh(x),))
    loss, x = lambda x: jnp.sum(cosh(x) ** 2), jnp.array([0.0, 1.0, 0.5])
    assert cgd_jax.sharpness(loss, x, method=method) == pytest.approx(2 * np.cosh(2), rel=1e-5)


def test_a_custom_vjp_with_a_loop_that_only_forward_mode_can_differentiate():
    def doubled(x):
        return jax.lax.while_loop(lambda s: s[0] < 1, lambda s: (s[0] + 1, 2 * s[1]), (0, x))[1]

    square = jax.custom_vjp(jnp.square)
    square.defvjp(lambda x: (square(x), x), lambda x, g: (g * doubled(x),))
    assert cgd_jax.hessian(square, 1.0) == 2


def by_callback(function, x):
    return jax.pure_callback(lambda x: np.asarray(getattr(np, function)(x)), jax.typeof(x), x)


def by_pallas(function, x):
    pallas = pytest.importorskip("jax.experimental.pallas")

    def kernel(source, target):
        target[...] = getattr(jnp, function)(source[...]) + 0 * pallas.program_id(0)

    return pallas.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), grid=(1,), interpret=True)(x)


@pytest.mark.parametrize("kernel", [by_callback, by_pallas])
def test_a_kernel_with_no_second_derivative_gets_the_cause_and_the_remedy(kernel):
    sine, x = jax.custom_vjp(lambda x: kernel("sin", x)), jnp.ones(8)
    sine.defvjp(lambda x: (kernel("sin", x), x), lambda x, g: (g * kernel("cos", x),))
    loss, monitor = lambda x: jnp.sum(sine(x) ** 2), cgd_jax.track_sharpness()
    for ask in [
        lambda: cgd_jax.hessian(loss, x),
        lambda: cgd_jax.sharpness(loss, x, method="matrix_free"),
        lambda: cgd_jax.gauss_newton_operator(sine, lambda y: jnp.sum(y**2), x),
        lambda: monitor.update(x, monitor.init(x), x, value_fn=loss),
    ]:
        with pytest.raises(TypeError, match=r"cannot take its second derivative.*fused kernel.*plain JAX"):
            ask()


def test_a_loss_with_no_gradient_at_all_is_not_blamed_on_the_second_derivative():
    with pytest.raises(ValueError, match="callbacks do not support JVP"):
        cgd_jax.hessian(lambda x: by_callback("sin", x), 1.0)


@both_paths
@pytest.mark.full
def test_a_loss_through_odeint(method):
    def loss(rates):
        end = odeint(lambda y, t, rates: -rates * y, jnp.ones(2), jnp.array([0.0, 1.0]), rates, rtol=1e-6, atol=1e-6)[
            -1
        ]
        return jnp.sum((end - np.exp([-1, -2])) ** 2)

    assert cgd_jax.sharpness(loss, jnp.array([1.0, 2.0]), method=method) == pytest.approx(2 * np.exp(-2), rel=1e-4)


@pytest.mark.full
def test_strict_rank_and_dtype_modes():
    params = {"a": jnp.ones((N, 1)), "b": jnp.full(2, 2, jnp.bfloat16)}
    loss = lambda p: jnp.sum(p["a"] ** 2) + jnp.sum(p["b"] ** 4).astype(jnp.float32)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        matvec, key = cgd_jax.hessian_operator(loss, params), jax.random.key(0)
        monitor = cgd_jax.track_sharpness(every=2, loss_fn=cgd_jax.dataset_loss(lambda p, _: loss(p), np.ones(3), 2))
        found = [
            cgd_jax.sharpness(loss, params),
            cgd_jax.sharpness(loss, params, start=params),
            cgd_jax.hessian(loss, params)[-1, -1],
            monitor.update(params, monitor.init(params), params)[1].sharpness,
            cgd_jax.spectral_density(matvec, params, key=key, depth=4).nodes[-1],
            cgd_jax.estimate_trace(matvec, params, key=key).value / 7,
            cgd_jax.gauss_newton_operator(lambda p: p, loss, params)(params)["b"][0] / 2,
        ]
    assert_close(found, 48, rtol=1e-5)
