import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

from cgd_jax import MatrixGain, Trailing, add_control, cgd
from cgd_jax.problems import TOY_PROBLEMS

# The loss after 100 steps with k1 = k2 = k, for each k in GAINS. The first is plain gradient descent.
GAINS = (0.0, 0.01, 0.05, 0.1, 0.2)
FINAL_LOSSES = {
    ("ellipse", 0.5): (8.000, 2.887, 4.381e-2, 2.089e-4, 3.101e-9),
    ("quartic", 0.5): (2.000, 2.737e-5, 2.486e-4, 1.714e-3, 7.812e-3),
    ("sphere", 0.99): (3.518e-2, 4.556e-3, 1.008e-6, 1.595e-11, 5.137e-22),
    ("sphere", 0.995): (2.680e-1, 3.504e-2, 8.068e-6, 1.355e-10, 5.057e-21),
    ("sphere", 1.0): (2.000, 2.639e-1, 6.306e-5, 1.124e-9, 4.847e-20),
    ("sphere", 1.01): (105.0, 13.73, 3.573e-3, 7.205e-8, 4.122e-18),
}


def stopped_far_away(optimizer):
    """A run that diverges then ends at a large number. It would end at NaN, as one with a fault does."""

    def update(grads, state, params):
        updates, state = optimizer.update(grads, state, params)
        return jnp.where(jnp.abs(params).max() > 1e3, 0, updates), state

    return optax.GradientTransformation(optimizer.init, update)


def descend(tx, loss, start, steps):
    def step(carry, _):
        params, state = carry
        updates, state = tx.update(jax.grad(loss)(params), state, params)
        return (optax.apply_updates(params, updates), state), None

    start = jnp.asarray(start, float)
    return jax.lax.scan(step, (start, tx.init(start)), length=steps)[0][0]


def first_update(tx, params, grads=None):
    """By default at the gradient of the sum of squares."""
    grads = jax.tree.map(lambda x: 2 * x, params) if grads is None else grads
    return tx.update(grads, tx.init(params), params)[0]


def assert_flat(tree, expected):
    np.testing.assert_allclose(ravel_pytree(tree)[0], expected, rtol=2e-6)


@pytest.mark.parametrize(("name", "eta"), FINAL_LOSSES)
def test_the_toy_losses_end_at_their_known_values(name, eta, dtype):
    problem = TOY_PROBLEMS[name]
    final = lambda k: problem.loss(descend(cgd(eta, k, k), problem.loss, problem.start, 100))
    losses = jax.vmap(final)(jnp.array(GAINS))
    assert losses.dtype == dtype
    np.testing.assert_allclose(losses, FINAL_LOSSES[name, eta], rtol=5e-4)


@pytest.mark.parametrize("problem", TOY_PROBLEMS.values(), ids=TOY_PROBLEMS)
def test_equation_5_as_written_converges_on_none_of_the_toy_losses(problem, float64):
    make = lambda k: stopped_far_away(cgd(problem.learning_rate, -k / 2, -k))
    final = lambda k: descend(make(k), problem.loss, problem.start, 2000)
    assert (jax.vmap(lambda k: problem.loss(final(k)))(jnp.array(GAINS[2:])) > 0.1).all()


def test_a_minimum_off_the_origin_is_found_only_with_a_setpoint(float64):
    def final(c, setpoint):
        return descend(stopped_far_away(cgd(0.4, 0.1, 0.1, setpoint=setpoint)), lambda x: (x - c) ** 2, c + 0.9, 1000)

    centers = jnp.array([1.0, 3.0, 5.0])
    without = jax.vmap(lambda c: final(c, None))(centers)
    np.testing.assert_allclose(without[:2], [1.118473, 4.0], rtol=1e-6)
    assert abs(without[2]) > 1e3
    np.testing.assert_allclose(jax.vmap(final)(centers, centers), centers, rtol=1e-12)


@pytest.mark.parametrize(("k", "resting"), [(0.1, 0.171107), (0.2, 0.25)])
def test_on_the_quartic_it_stops_off_the_minimum(k, resting, dtype):
    final = descend(cgd(0.5, k, k), TOY_PROBLEMS["quartic"].loss, (1, 1), 2000)
    np.testing.assert_allclose(final, [resting, resting], rtol=1e-5)


def test_gradient_descent_on_the_quartic_is_an_exact_two_cycle():
    finals = [descend(cgd(0.5, 0, 0), TOY_PROBLEMS["quartic"].loss, (1, 1), steps).tolist() for steps in (99, 100)]
    assert finals == [[-1, -1], [1, 1]]


def test_too_small_a_gain_ends_on_a_two_cycle(float64):
    loss = TOY_PROBLEMS["sphere"].loss
    losses = [loss(descend(cgd(1.01, 0.01, 0.01), loss, (1, 1), steps)) for steps in (5000, 5001)]
    np.testing.assert_allclose(sorted(losses), [175.7, 214.4], rtol=5e-4)


def test_a_scalar_gain_stabilises_only_inside_its_window(float64):
    # Curvatures 4 and 1 at a rate of 0.6: the window is 4 - 2 / 0.6 < k2 < 1.
    final = lambda k2: descend(cgd(0.6, 0.0, k2), TOY_PROBLEMS["ellipse"].loss, (2, 1.5), 2000)
    distance = jnp.abs(jax.vmap(final)(jnp.array([0.66, 0.675, 0.99, 1.01]))).max(axis=1)
    assert (distance < 1e-3).tolist() == [False, True, True, False]


@pytest.mark.parametrize("eta", [0.01, 1.0, 100.0])
def test_the_matrix_gain_h_minus_inverse_rate_solves_a_quadratic_in_one_step(eta, float64):
    curvature, center = np.array([[3.0, 1.0], [1.0, 2.0]]), np.array([5.0, -7.0])
    tx = cgd(eta, 0, MatrixGain(curvature - np.eye(2) / eta), setpoint=center)
    final = descend(tx, lambda x: (x - center) @ curvature @ (x - center) / 2, (1, 1), 1)
    np.testing.assert_allclose(final, center, rtol=1e-10)


@pytest.mark.parametrize("form", ["number", "prefix", "tree", "matrix", "schedule", "scheduled matrix"])
def test_every_form_of_gain_follows_algorithm_1(form, dtype):
    rng = np.random.default_rng(0)
    _, unravel = ravel_pytree({"a": jnp.zeros(()), "b": [jnp.zeros((2, 2)), jnp.zeros(1)]})

    def gain_and_matrix():
        k, diagonal, matrix = rng.normal(), rng.normal(size=6), rng.normal(size=(6, 6))
        return {
            "number": (k, k * np.eye(6)),
            "prefix": ({"a": 1, "b": k}, np.diag([1, k, k, k, k, k])),
            "tree": (unravel(diagonal), np.diag(diagonal)),
            "matrix": (MatrixGain(matrix), matrix),
            "schedule": (lambda step: k + step, k * np.eye(6)),
            "scheduled matrix": (lambda step: MatrixGain(matrix + step), matrix),
        }[form]

    for _ in range(5):
        (k1, matrix1), (k2, matrix2) = gain_and_matrix(), gain_and_matrix()
        theta, grad, setpoint = rng.normal(size=(3, 6))
        update = first_update(cgd(0.3, k1, k2, setpoint=unravel(setpoint)), unravel(theta), unravel(grad))
        expected = -0.3 * (grad - matrix1 @ (theta - setpoint) ** 2 - matrix2 @ (theta - setpoint))
        np.testing.assert_allclose(ravel_pytree(update)[0], expected, atol=100 * np.finfo(dtype).eps)


def test_schedules_advance_from_step_zero():
    tx = cgd(lambda step: 0.1 * (step + 1), k1=0.1, k2=lambda step: 0.2 * step)
    state, updates = tx.init(2.0), []
    for _ in range(3):
        update, state = tx.update(4.0, state, 2.0)
        updates.append(update)
    assert_flat(updates, [-0.36, -0.64, -0.84])
    assert optax.tree.get(state, "count") == 3


def test_constant_gains_carry_no_state():
    assert jax.tree.leaves(cgd(0.1, 0.1, 0.2).init(jnp.ones(2))) == []


@pytest.mark.parametrize("mask", [{"a": True, "b": False}, lambda params: {"a": True, "b": False}])
@pytest.mark.parametrize("k2", [0.2, MatrixGain(np.full((2, 2), 0.2))])
def test_a_masked_leaf_takes_a_plain_step_and_moves_no_other(mask, k2):
    assert_flat(first_update(cgd(0.1, 0.1, k2, mask=mask), {"a": 2.0, "b": 2.0}), [-0.32, -0.4])


def test_a_mask_can_select_single_entries():
    assert_flat(first_update(cgd(0.1, 0.1, 0.2, mask=np.array([True, False])), jnp.full(2, 2.0)), [-0.32, -0.4])


def test_each_group_of_a_partition_reads_its_own_gains():
    groups = {"on": cgd(0.1, {"a": 0.1, "b": 9.0}, 0.2), "off": optax.sgd(0.1), "empty": cgd(0.1, 1.0, 1.0)}
    tx = optax.partition(groups, {"a": "on", "b": "off"})
    assert_flat(first_update(tx, {"a": jnp.array(2.0), "b": jnp.array(2.0)}), [-0.32, -0.4])


@pytest.mark.parametrize("filtered", [True, False])
@pytest.mark.parametrize("shaped", [True, False])
def test_an_equinox_model_keeps_its_none_leaves(filtered, shaped):
    model = eqx.nn.MLP(1, 1, 1, 1, key=jax.random.key(0))
    model = jax.tree.map(lambda x: jnp.full_like(x, 2) if eqx.is_array(x) else x, model)
    params = eqx.filter(model, eqx.is_array)
    like = lambda value: jax.tree.map(lambda x: value, params) if shaped else value
    tx = cgd(0.1, like(0.1), like(0.2), setpoint=like(0.0), mask=like(True))
    update = first_update(tx, params if filtered else model, jax.tree.map(lambda x: 2 * x, params))
    assert update.activation is None
    assert_flat(update, [-0.32] * 4)


@pytest.mark.parametrize("wrap", [float, np.float64, jnp.float32, lambda x: lambda step: jnp.float32(x)])
def test_bfloat16_parameters_get_a_bfloat16_update(wrap, dtype):
    update = first_update(cgd(wrap(0.1), wrap(0.1), wrap(0.2)), jnp.array(2, jnp.bfloat16))
    assert update.dtype == jnp.bfloat16
    assert float(update) == pytest.approx(-0.32, rel=1e-2)


def test_a_matrix_gain_keeps_each_leaf_in_its_own_precision():
    params = [jnp.array(2, jnp.bfloat16), jnp.array(2, jnp.float32)]
    half, single = first_update(cgd(0.1, 0.1, MatrixGain(0.2 * np.eye(2))), params)
    assert (half.dtype, single.dtype) == (jnp.bfloat16, jnp.float32)
    assert_flat(single, [-0.32])


def test_a_square_that_overflows_does_not_spoil_the_step():
    assert_flat(first_update(cgd(0.1, 0, 0), jnp.float32(1e30)), [-2e29])
    half = first_update(cgd(0.5, 1e-3, 0), jnp.float16(1000))
    assert float(half) == -500


def test_injected_gains_can_be_changed_between_steps():
    tx = optax.inject_hyperparams(cgd)(0.1, k1=0.0, k2=0.0)
    params = jnp.array(2.0)
    state = optax.tree.set(tx.init(params), k1=jnp.array(0.1), k2=jnp.array(0.2))
    assert_flat(jax.jit(tx.update)(2 * params, state, params)[0], [-0.32])


def test_add_control_feeds_any_optimiser():
    tx = optax.chain(add_control(0.1, 0.2), optax.sgd(0.1, momentum=0.5))
    # The second controlled gradient, at 1.68, is 3.36 - 0.28224 - 0.336.
    assert_flat(descend(tx, jnp.square, 2, 2), [1.68 - 0.1 * (2.74176 + 0.5 * 3.2)])


def test_the_update_can_be_differentiated_in_the_gains():
    slopes = jax.grad(lambda k: first_update(cgd(0.1, *k), jnp.array(2.0)))((0.1, 0.2))
    assert_flat(slopes, [0.4, 0.2])


@pytest.mark.parametrize(
    ("changes", "error", "cause"),
    [
        ({"k1": np.nan}, ValueError, "k1 must be finite"),
        ({"k2": MatrixGain(np.full((2, 2), np.inf))}, ValueError, "k2 must be finite"),
        ({"setpoint": {"w": np.array([0, np.nan])}}, ValueError, "setpoint must be finite"),
        ({"learning_rate": np.inf}, ValueError, "learning_rate must be finite"),
        ({"learning_rate": np.ones(2)}, ValueError, "learning_rate must be a number or a schedule"),
        ({"learning_rate": {"w": 0.1}}, ValueError, "learning_rate must be a number or a schedule"),
        ({"k1": None}, TypeError, "k1 must be made of real numbers"),
        ({"k1": "0.1"}, TypeError, "k1 must be made of real numbers"),
        ({"k1": 1j}, TypeError, "k1 must be made of real numbers"),
        ({"k1": object()}, TypeError, "k1 must be made of real numbers"),
        ({"k1": {"w": lambda step: 0.1}}, TypeError, "k1 holds a function"),
        ({"setpoint": lambda step: 0.1}, TypeError, "setpoint holds a function"),
        ({"k1": np.ones(3)}, ValueError, r"k1 has shape \(3,\).*params\['w'\] of shape \(2,\)"),
        ({"k2": np.ones((2, 1))}, ValueError, r"k2 has shape \(2, 1\)"),
        ({"k2": np.eye(2)}, ValueError, "Wrap a matrix gain in MatrixGain"),
        ({"k2": MatrixGain(np.eye(3))}, ValueError, r"2 parameters need shape \(2, 2\)"),
        ({"k2": {"w": MatrixGain(np.eye(2))}}, TypeError, "MatrixGain inside"),
        ({"k2": {"v": 0.1}}, ValueError, "k2 must be one value or a pytree like the parameters"),
        ({"setpoint": np.ones(3)}, ValueError, "setpoint has shape"),
        ({"mask": {"v": True}}, ValueError, "mask must be one value or a pytree"),
        ({"mask": {"w": 0.5}}, TypeError, "mask must be made of booleans"),
    ],
)
def test_a_bad_argument_is_refused_with_its_cause(changes, error, cause):
    with pytest.raises(error, match=cause):
        first_update(cgd(**{"learning_rate": 0.1, "k1": 0.1, "k2": 0.2, **changes}), {"w": jnp.ones(2)})


@pytest.mark.parametrize("params", [jnp.array(2 + 1j), jnp.array(2)])
def test_complex_and_integer_parameters_are_refused(params):
    with pytest.raises(TypeError, match="real floating-point"):
        first_update(cgd(0.1, 0.1, 0.2), params)


def test_missing_parameters_are_refused():
    with pytest.raises(ValueError, match="needs the parameters"):
        first_update(cgd(0.1, 0.1, 0.2), None, 4.0)


def test_an_injected_mask_of_arrays_still_masks():
    tx = optax.inject_hyperparams(cgd)(0.1, 0.1, 0.2, mask=jnp.array([True, False]))
    assert_flat(first_update(tx, jnp.full(2, 2.0)), [-0.32, -0.4])


def test_a_trailing_setpoint_follows_its_equations(dtype):
    loss = lambda x: jnp.sum(jnp.cos(x) + x**2)
    theta = setpoint = np.array([2.0, -1.0])
    for _ in range(5):
        e = theta - setpoint
        theta, setpoint = theta - 0.3 * (2 * theta - np.sin(theta) - 0.1 * e**2 - 0.2 * e), setpoint + 0.4 * e
    final = descend(cgd(0.3, 0.1, 0.2, setpoint=Trailing(0.4)), loss, (2, -1), 5)
    np.testing.assert_allclose(final, theta, rtol=50 * np.finfo(dtype).eps)


def test_a_trailing_setpoint_finds_a_minimum_anywhere_up_to_its_critical_rate(dtype):
    make = lambda eta: stopped_far_away(cgd(eta, 0.2, 0.2, setpoint=Trailing(0.5)))
    final = lambda eta: descend(make(eta), lambda x: (x - 5) ** 2, 5.1, 5000)
    errors = jnp.abs(jax.vmap(final)(jnp.array([0.1, 1.15, 1.16])) - 5)  # the limit is 1.154
    assert errors[:2].max() < 1e-3 < errors[2]


def test_the_stable_region_of_a_trailing_setpoint_is_the_stated_one(float64):
    a, eta_k2, eta_lambda = np.random.default_rng(0).uniform([0.1, 0, 0.05], [1, 1.2, 4], size=(300, 3)).T
    margin = np.minimum(a - eta_k2, 2 + 2 * eta_k2 / (2 - a) - eta_lambda)
    make = lambda a, k2: stopped_far_away(cgd(1.0, 0, k2, setpoint=Trailing(a)))
    final = lambda a, k2, h: jnp.abs(descend(make(a, k2), lambda x: h * x**2 / 2, 1, 3000))
    errors = jax.vmap(final)(a, eta_k2, eta_lambda)
    assert errors[margin > 0.02].max() < 1e-3 < errors[(eta_k2 < a) & (margin < -0.02)].min()
    flat = jax.vmap(final, (0, 0, None))(a, eta_k2, 1e-3)  # the bound on the gain is that of the flattest directions
    assert flat[eta_k2 > a + 0.02].min() > 1


def test_a_setpoint_that_keeps_up_is_the_heavy_ball(dtype):
    loss = lambda x: jnp.sum(jnp.cos(x) + x**2)
    trailing = descend(cgd(0.2, 0, 0.9 / 0.2, setpoint=Trailing(1)), loss, (2, -1), 10)
    np.testing.assert_allclose(trailing, descend(optax.sgd(0.2, 0.9), loss, (2, -1), 10), rtol=1e-4)


def test_at_the_papers_gains_a_network_trains_only_with_a_trailing_setpoint():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(64, 4))
    y = np.sin(x @ rng.normal(size=4))
    loss = lambda w: jnp.mean((jax.nn.standardize(jnp.tanh(x @ w[:4]), axis=0) @ w[4] / 4 - y) ** 2) / 2
    start = rng.normal(size=(5, 16)) / 2
    make = lambda k, setpoint: stopped_far_away(cgd(0.5, k, k, setpoint=setpoint))
    final = lambda setpoint: jax.vmap(lambda k: loss(descend(make(k, setpoint), loss, start, 500)))
    gains = jnp.array([0, 0.01, 0.1, 0.2])
    trailing, fixed = final(Trailing(0.5))(gains), final(None)(gains)
    assert (trailing < 1.05 * fixed[0]).all()
    assert (fixed[1:] > 2 * fixed[0]).all()


def test_a_trailing_setpoint_takes_masks_schedules_and_unfiltered_equinox_models():
    model = eqx.nn.MLP(1, 1, 1, 0, key=jax.random.key(0))
    filled = lambda value: jax.tree.map(lambda x: jnp.full_like(x, value) if eqx.is_array(x) else x, model)
    grads = eqx.filter(filled(4), eqx.is_array)
    tx = cgd(0.1, 0.1, lambda step: 0.2, setpoint=Trailing(0.5), mask=jax.tree.map(lambda x: x.ndim == 2, grads))
    update, state = tx.update(grads, tx.init(filled(1)), filled(3))
    assert_flat(update, [-0.32, -0.4])
    assert_flat(state[0].setpoint, [2, 2])
    assert state[0].gain_step == 1


@pytest.mark.parametrize("rate", [0, -0.5, 1.5, np.nan, np.ones(2), lambda step: 0.5])
def test_a_trailing_rate_outside_its_range_is_refused(rate):
    with pytest.raises(ValueError, match="rate of Trailing must be"):
        Trailing(rate)
