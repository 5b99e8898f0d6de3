import functools
import gc

import jax
import jax.experimental
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import cgd_jax
from cgd_jax._core.linear_step import UpdatePoint
from cgd_jax._core.tracing import trace, trace_differentiable
from cgd_jax.stability.traced_run import trace_optimizer


def digests(function):
    traced, _ = trace(function, jnp.ones(3))
    return traced.digest, traced.result_digest


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jax.nn.relu(x).at[jnp.array([0, 0])].add(1.0),
        lambda x: jnp.linalg.solve(jnp.diag(x), jnp.sort(x)),
        lambda x: jax.checkpoint(jnp.sin, policy=jax.checkpoint_policies.dots_saveable)(x).argmax(),
        lambda x: jax.lax.reduce_window(x, 0.0, jax.lax.add, (2,), (1,), "VALID") @ jnp.convolve(x, x[:2], "valid"),
        lambda x: jax.random.normal(jax.random.key(0, impl="rbg")) * jax.random.normal(jax.random.key(0)),
        lambda x: optax.lbfgs().update(x, optax.lbfgs().init(x), x, value=1.0, grad=x, value_fn=jnp.sum)[0],
    ],
)
def test_a_function_without_callbacks_equals_itself(function):
    first, second = digests(function), digests(function)
    assert first == second
    assert first[0] == first[1]


@pytest.mark.parametrize("callback", [jax.pure_callback, jax.experimental.io_callback])
def test_a_callback_that_returns_values_equals_nothing(callback):
    shifted = functools.partial(np.add, np.zeros(3, "f"))
    first, second = (digests(jax.jit(lambda x: callback(shifted, jax.typeof(x), x))) for _ in range(2))
    assert first[0] != second[0]
    assert first[1] is None


def test_debug_callbacks_share_results_but_no_code():
    first, second = (digests(lambda x: (jax.debug.callback([].append, x), x)) for _ in range(2))
    assert first[0] != second[0]
    assert first[1] == second[1] is not None


def test_a_kept_trace_does_not_fix_the_precision_of_its_data():
    data = np.arange(3.0)
    with jax.enable_x64(True):
        kept = trace(lambda x: data * x, jnp.ones(3))[0]
    gc.collect()
    traced, closure = trace(lambda x: data * x, jnp.ones(3))
    assert traced != kept
    assert traced(closure, jnp.ones(3)).dtype == jnp.float32


def with_rule(kind, function, slope):
    """`function`, whose derivative is declared to be the function `slope`."""
    if kind == "jvp":
        ruled = jax.custom_jvp(function)
        ruled.defjvp(lambda primals, tangents: (ruled(*primals), slope(*primals) * tangents[0]))
    else:
        ruled = jax.custom_vjp(function)
        ruled.defvjp(lambda x: (ruled(x), x), lambda x, cotangent: (slope(x) * cotangent,))
    return ruled


def nested_rules(kind, depth, innermost):
    """A sum of sines, whose derivative of order `depth` is declared to be `innermost`."""
    function = lambda x: innermost * jnp.ones_like(x)
    for _ in range(depth):
        function = with_rule(kind, jnp.sin, function)
    return lambda x: jnp.sum(function(x))


@pytest.mark.parametrize("kind", ["jvp", "vjp"])
@pytest.mark.parametrize("depth", [1, 2, 3, 4])
def test_losses_that_differ_only_in_a_nested_rule_are_told_apart(kind, depth):
    wrappers = [lambda f: f, lambda f: lambda x: jax.lax.map(jax.checkpoint(f), x)]
    for wrap, values in zip(wrappers, [(1.0, 1.0, 5.0), np.float32([[1], [1], [5]])], strict=True):
        losses = [wrap(nested_rules(kind, depth, value)) for value in values]
        traces = lambda x, losses=losses: [trace_differentiable(loss, x).bind(()) for loss in losses]
        x = jnp.ones((1, 1))
        first, same, other = traces(x) if depth < 4 else jax.eval_shape(traces, x)  # the fourth is the caller's own
        assert first == same != other


@pytest.mark.parametrize("kind", ["jvp", "vjp"])
def test_each_loss_gets_the_derivatives_of_its_own_nested_rule(kind):
    for value in [1.0, 5.0]:
        assert cgd_jax.hessian(nested_rules(kind, 2, value), 0.0) == value
        assert jax.grad(lambda x, value=value: cgd_jax.sharpness(nested_rules("jvp", 3, value), x))(0.0) == value


def test_a_rule_may_close_over_a_tracer():
    sharpness = jax.jit(lambda value: cgd_jax.sharpness(nested_rules("jvp", 2, value), 0.0))
    assert [sharpness(1.0), sharpness(5.0)] == [1, 5]


def descent_with_slope(slope, rate):
    """Gradient descent, whose step is declared to have `slope` times its true derivative."""
    shaped = with_rule("jvp", lambda grad: grad, lambda _: slope)
    return optax.chain(optax.stateless(lambda grad, _: shaped(grad)), optax.sgd(rate))


def test_each_optimiser_is_differentiated_by_its_own_rule():
    @jax.jit
    def step_slope(update):
        return jax.grad(lambda grad: update(UpdatePoint(grad, state=[], params=0.0, value=0.0, step=0))[0])(1.0)

    for slope in [1.0, 4.0]:
        optimizer, params = descent_with_slope(slope, rate=0.5), jnp.zeros(())
        update, _ = trace_optimizer(optimizer, optimizer.init(params), params, lambda _: {})
        assert step_slope(update) == -0.5 * slope


def test_an_optimisers_rule_may_close_over_the_rate_that_is_searched():
    make_optimizer = lambda rate: descent_with_slope(rate / rate, rate)
    assert cgd_jax.critical_learning_rate(make_optimizer, lambda x: x**2 / 2, 0.0) == pytest.approx(2, rel=1e-3)


def test_a_bound_trace_is_a_pytree_of_its_data():
    first, second = (trace_differentiable(lambda x, data=data: data @ x, jnp.ones(2)) for data in jnp.eye(2))
    assert jax.tree.structure(first) == jax.tree.structure(second)
    apply = jax.jit(lambda function, x: function(x))
    assert [apply(each, jnp.array([3.0, 4.0])) for each in (first, second)] == [3, 4]
