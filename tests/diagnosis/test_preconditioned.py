"""The sharpness that an adaptive optimiser feels, and the thresholds to compare it with."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import cgd_jax
from cgd_jax import preconditioned_sharpness


def trained(optimizer, params, grads):
    state, update = optimizer.init(params), jax.jit(optimizer.update)
    for grad in grads:
        _, state = update(grad, state, params)
    return state


@pytest.mark.full
@pytest.mark.parametrize(
    "optimizer",
    [
        optax.adam(1.0, b1=0.0, eps=0.1),
        optax.adam(1.0, b1=0.0, eps_root=4.0),
        optax.adamax(1.0, b1=0.0),
        optax.radam(1.0, b1=0.0),
        optax.rmsprop(1.0, decay=0.999),
    ],
    ids=["eps", "eps_root", "adamax", "radam", "rmsprop"],
)
def test_the_preconditioner_is_what_the_next_step_divides_by(optimizer):
    rng = np.random.default_rng(0)
    x, root = np.ones(5, "f"), rng.normal(size=(5, 5)).astype("f")
    matrix = root + root.T
    state = trained(optimizer, x, 3 * rng.normal(size=(20, 5)).astype("f"))
    diagonal = -(matrix @ x) / jax.jit(optimizer.update)(matrix @ x, state, x)[0]
    found = preconditioned_sharpness(lambda x: x @ matrix @ x / 2, x, optimizer, state, threshold=2.0)
    assert found == pytest.approx(np.linalg.eigvals(matrix / diagonal[:, None]).real.max(), rel=2e-3)


@pytest.mark.full
def test_momentum_and_weight_decay_are_the_thresholds_and_not_the_preconditioners(dtype):
    optimizer, x = optax.adamw(0.1, weight_decay=2.0), jnp.full(100, 2.0)
    curvatures = jnp.linspace(1, 6, 100)
    state = trained(optimizer, x, [12 + 0 * x] * 200)
    threshold = cgd_jax.stability_threshold("adamw", 0.1, weight_decay=2.0)
    loss = lambda w: jnp.sum(curvatures * (w - x) ** 2 / 2 + 12 * w)
    found = jax.jit(lambda state: preconditioned_sharpness(loss, x, optimizer, state, threshold=threshold))(state)
    assert found == pytest.approx(6 / 12, rel=2e-3)


FREEZE = optax.freeze({"trained": False, "frozen": True})


@pytest.mark.full
@pytest.mark.parametrize(
    "optimizer",
    [
        optax.chain(FREEZE, optax.adam(0.1, b1=0.0)),
        optax.chain(optax.adam(0.1, b1=0.0), FREEZE),
        optax.partition({"t": optax.adam(0.1, b1=0.0), "f": optax.set_to_zero()}, {"trained": "t", "frozen": "f"}),
    ],
)
def test_frozen_leaves_do_not_count(optimizer):
    loss, params = lambda p: 3 * p["trained"] ** 2 + 50 * p["frozen"] ** 2, {"trained": 2.0, "frozen": 0.01}
    state = trained(optimizer, params, [jax.grad(loss)(params)])
    assert preconditioned_sharpness(loss, params, optimizer, state, threshold=20.0) == pytest.approx(0.5, rel=1e-3)


@pytest.mark.parametrize(
    ("optimizer", "steps"),
    [(optax.adam(0.1), 0), (optax.lamb(0.1), 5), (optax.lion(0.1), 5), (optax.MultiSteps(optax.adam(0.1), 2), 5)],
)
def test_a_step_with_no_fixed_preconditioner_gives_nan(optimizer, steps):
    x = jnp.array([1.0, 2.0])
    state = trained(optimizer, x, [x] * steps)
    with pytest.warns(cgd_jax.InconclusiveWarning, match="no fixed diagonal"):
        assert np.isnan(preconditioned_sharpness(lambda x: x @ x / 2, x, optimizer, state, threshold=1.0))


def test_a_state_without_its_optimiser_is_refused_with_the_new_call():
    with pytest.raises(TypeError, match="optimizer, opt_state, threshold="):
        preconditioned_sharpness(jnp.square, 1.0, optax.adam(0.1).init(1.0), b2=0.999, eps=1e-8)


@pytest.mark.parametrize("nesterov", [False, True])
@pytest.mark.parametrize(
    ("name", "settings", "ours"),
    [
        ("sgd", {}, {}),
        ("sgd", {"momentum": 0.8}, {"momentum": 0.8}),
        # An eps that swamps the second moment holds the preconditioner at 1.
        ("rmsprop", {"momentum": 0.5, "eps": 1.0}, {"momentum": 0.5}),
        ("adam", {"eps": 1.0}, {}),
        ("adamw", {"b1": 0.5, "eps": 1.0, "weight_decay": 2.0}, {"momentum": 0.5, "weight_decay": 2.0}),
    ],
)
def test_optax_is_stable_just_below_each_threshold_and_not_just_above(name, settings, ours, nesterov, float64):
    tx = getattr(optax, name)(0.1, nesterov=nesterov, **settings)
    curvatures = cgd_jax.stability_threshold(name, 0.1, nesterov=nesterov, **ours) * np.array([0.99, 1.01])

    def step(_, carry):
        x, state = carry
        update, state = tx.update(curvatures * x, state, x)
        return x + update, state

    start = np.full(2, 1e-100)
    below, above = np.abs(jax.lax.fori_loop(0, 5000, step, (start, tx.init(start)))[0])
    assert below < 1e-103 and not above < 1e-70


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (("lion", 0.1), {}, "one of the names"),
        ((optax.sgd(0.1), 0.1), {}, "one of the names"),
        (("sgd", 0.0), {}, "positive"),
        (("sgd", 0.1), {"momentum": 1.0}, "below 1"),
        (("adam", 0.1), {"weight_decay": 0.1}, "adamw"),
    ],
)
def test_a_threshold_is_refused_where_there_is_no_formula(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        cgd_jax.stability_threshold(*arguments, **options)
