"""One name for each argument, whole floats for counts, and one rule for failure."""

import inspect
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import cgd_jax
from cgd_jax import Run, diagonal, problems
from cgd_jax._core.checks import as_count, check_like
from cgd_jax._core.trees import flatten, unflatten

FUNCTIONS = {name: value for name in cgd_jax.__all__ if inspect.isfunction(value := getattr(cgd_jax, name))}
KEY, LIKE, DATA = jax.random.key(0), np.ones(2, "f"), np.ones((4, 2), "f")


def loss(x):
    return jnp.sum(x**2)


def make_run(eta):
    return Run(loss, LIKE, optax.sgd(eta))


def test_no_public_function_has_a_synonym_for_a_common_argument():
    synonyms = {"state", "eta", "lr", "rate", "step_size", "tolerance", "loss", "tx", "rng", "num_steps"}
    found = {name: synonyms & inspect.signature(function).parameters.keys() for name, function in FUNCTIONS.items()}
    assert {name: used for name, used in found.items() if used} == {}


# Each takes its counts from `n`. Of an optimiser, the state is compared.
WITH_COUNTS = {
    "sweep": lambda n: cgd_jax.sweep(make_run, {"eta": [0.1]}, n, tile_size=n).loss.values,
    "trajectory": lambda n: cgd_jax.trajectory(Run(loss, LIKE, optax.sgd(0.1), step=n), n, every=n)[0].step.values,
    "observers": lambda n: (cgd_jax.History(loss, n).every, cgd_jax.Period(n).longest),
    "eigenpairs": lambda n: cgd_jax.eigenpairs(loss, LIKE, n, max_hvps=n).values,
    "spectral_density": lambda n: cgd_jax.spectral_density(lambda v: v, LIKE, key=KEY, depth=n, samples=n),
    "estimate_trace": lambda n: cgd_jax.estimate_trace(lambda v: v, LIKE, key=KEY, samples=n),
    "dataset_loss": lambda n: cgd_jax.dataset_loss(lambda x, rows: loss(rows @ x), DATA, n)(LIKE),
    "track_sharpness": lambda n: cgd_jax.track_sharpness(n, n, max_hvps=n).init(LIKE),
    "track_edge": lambda n: cgd_jax.track_edge(optax.sgd(0.1), every=n, max_hvps=n).init(LIKE),
    "stabilize": lambda n: cgd_jax.stabilize(optax.sgd(0.1), memory=n).init(LIKE),
    "problems": lambda n: (problems.minibatches(DATA, n)(KEY, 0), problems.init_mlp(KEY, [n, n])),
    "diagonal": lambda n: diagonal.make_run(DATA, DATA[:, 0], eta=1, alpha=1, depth=n, batch_size=n).batch_fn(KEY, 0),
}


@pytest.mark.parametrize("name", WITH_COUNTS)
def test_a_count_may_be_a_whole_float_and_no_other(name):
    with_float, with_int = WITH_COUNTS[name](2e0), WITH_COUNTS[name](2)
    jax.tree.map(np.testing.assert_array_equal, with_float, with_int)
    # The readings in a fresh optimiser's state are NaN on purpose.
    assert name.startswith(("track", "stabilize")) or all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(with_int))
    with pytest.raises(ValueError, match="whole number"):
        WITH_COUNTS[name](2.5)


@pytest.mark.parametrize(
    ("value", "cause"),
    [(True, "whole"), ("3", "whole"), (None, "whole"), (np.nan, "whole"), (0, "at least 1"), (1e10, "at most")],
)
def test_what_is_no_count_is_refused(value, cause):
    with pytest.raises((TypeError, ValueError), match=f"steps must be.*{cause}"):
        as_count("steps", value)


@pytest.mark.parametrize(
    "ask",
    [
        lambda: cgd_jax.critical_learning_rate(optax.adam, loss, LIKE),
        lambda: cgd_jax.sharpness(lambda x: jnp.linalg.norm(x) ** 2, 0 * LIKE),
        lambda: cgd_jax.preconditioned_sharpness(
            loss, LIKE, (sign := optax.sign_sgd(0.1)), sign.init(LIKE), threshold=20.0
        ),
        lambda: cgd_jax.find_boundary(make_run, "eta", (0.1, 0.2), 200).low,
    ],
    ids=["critical_learning_rate", "sharpness", "preconditioned_sharpness", "find_boundary"],
)
def test_a_question_with_no_answer_gives_nan_and_one_warning_at_the_callers_line(ask):
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert np.isnan(ask())
    assert [(each.category, each.filename) for each in caught] == [(cgd_jax.InconclusiveWarning, __file__)]


def test_a_tree_of_another_shape_is_refused_with_the_leaf_at_fault():
    check_like("start", {"a": np.ones((3, 2))}, {"a": LIKE}, leading_axes=1)
    with pytest.raises(ValueError, match=r"start must be a pytree like the parameters.*'b'.*\(3,\)"):
        check_like("start", {"a": 1.0, "b": np.ones(3)}, {"a": 1.0, "b": LIKE})


@pytest.mark.parametrize("place", [np.asarray, jnp.asarray])
def test_flattening_keeps_the_order_of_ravel_pytree_and_each_leafs_dtype(place):
    tree = {"b": place(np.arange(6, dtype="f").reshape(2, 3)), "a": place(np.array([[7], [8]], np.float16))}
    assert flatten(tree).tolist() == [7, 8, 0, 1, 2, 3, 4, 5]
    assert flatten(tree, batch_axes=1).tolist() == [[7, 0, 1, 2], [8, 3, 4, 5]]
    for flat in flatten(tree), flatten(tree, batch_axes=1):
        assert type(flat) is type(tree["a"])
        jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), unflatten(flat, tree), tree)
