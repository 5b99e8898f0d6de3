import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cgd_jax._core import trees


def test_a_float32_dot_of_millions_of_entries_keeps_its_digits():
    leaf = np.random.default_rng(0).uniform(size=(2000, 1000)).astype("f4")
    assert trees.dot({"w": leaf}, {"w": leaf}) == pytest.approx(np.sum(leaf.astype(float) ** 2), rel=5e-7)


def test_mixed_leaves_are_summed_in_the_widest_dtype_under_strict_promotion(dtype):
    tree = {"half": jnp.ones(1001, jnp.bfloat16), "full": jnp.full((), 2, dtype), "empty": jnp.ones(0), "static": None}
    with jax.numpy_dtype_promotion("strict"):
        square, length = trees.dot(tree, tree), trees.norm(tree)
    assert square == 1005 and length == pytest.approx(1005**0.5) and square.dtype == length.dtype == dtype


@pytest.mark.parametrize("scale", [0.0, 1e-30, 1e30, np.inf])
def test_a_norm_neither_underflows_nor_overflows(scale):
    tree = [np.float32(3 * scale), np.float32([-4 * scale])]
    assert trees.norm(tree) == pytest.approx(5 * scale, rel=1e-6, abs=0)
    assert trees.all_finite(tree) == np.isfinite(scale)
