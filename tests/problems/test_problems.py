import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cgd_jax import problems


def test_digits_are_standardised_by_the_training_rows_alone():
    train, held_out = problems.digits(1000)
    assert (train.x.shape, held_out.x.shape) == ((1000, 64), (797, 64))
    np.testing.assert_allclose(train.x.mean(axis=0), 0, atol=1e-5)
    assert np.abs(held_out.x.mean(axis=0)).max() > 0.01
    assert {row.tobytes() for row in np.asarray(train.x)}.isdisjoint(row.tobytes() for row in np.asarray(held_out.x))


def test_a_minibatch_keeps_rows_together_and_reaches_every_row():
    batch = problems.minibatches({"x": np.arange(5), "y": -np.arange(5)}, 100)(jax.random.key(0), 0)
    assert (batch["x"] == -batch["y"]).all()
    assert set(batch["x"].tolist()) == set(range(5))
    with pytest.raises(ValueError, match="one number of rows"):
        problems.minibatches((np.ones(2), np.ones(3)), 1)


def test_losses_and_accuracy_have_their_known_values():
    outputs, labels = jnp.array([[1.0, 0.0], [1.0, 0.0]]), jnp.array([0, 1])
    assert problems.squared_error(outputs, labels) == 0.5
    assert problems.cross_entropy(outputs, labels) == pytest.approx(np.log(1 + np.e) - 0.5)
    assert problems.accuracy(outputs, labels) == 0.5
    assert np.isnan(problems.accuracy(outputs * jnp.nan, labels))
