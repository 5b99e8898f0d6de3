"""Losses with known Hessians, shared by the curvature tests."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np

from cgd_jax import problems

N = 120  # one size, so that the tests share compiled code


def quadratic(head, rest=0.0, n=N):
    """A loss whose Hessian is diag(head..., rest...), and a point."""
    return quadratic_form(np.diag(np.concatenate([head, np.broadcast_to(rest, n - len(head))])))


def quadratic_form(matrix):
    matrix = jnp.asarray(matrix)
    return lambda x: 0.5 * x @ matrix @ x, jnp.ones(len(matrix))


def layers_and_rows(widths, rows):
    """Float32 parameters, inputs and labels, drawn on the host."""
    rng = np.random.default_rng(0)
    x, labels = rng.normal(size=(rows, widths[0])).astype("f4"), rng.integers(widths[-1], size=rows, dtype="i4")
    params = [
        {"w": (rng.normal(size=(a, b)) / a**0.5).astype("f4"), "b": np.zeros(b, "f4")}
        for a, b in itertools.pairwise(widths)
    ]
    return params, x, labels


def network(widths, rows, activation=jnp.tanh, criterion=problems.squared_error):
    """A loss that follows its parameters' dtype, and the parameters."""
    params, x, labels = layers_and_rows(widths, rows)
    return lambda p: criterion(problems.mlp(p, jnp.asarray(x, p[0]["w"].dtype), activation), labels), params


def assert_close(found, expected, rtol=1e-7, atol=0.0):
    """NumPy's assertion passes a NaN against a NaN. This one does not."""
    np.testing.assert_allclose(found, expected, rtol, atol, equal_nan=False)


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])
