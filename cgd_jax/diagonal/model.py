"""The diagonal linear network β = w₊² − w₋², and its training run."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from cgd_jax.diagonal.inputs import checked_data, checked_scales, one_number
from cgd_jax.run import Run


class Weights(NamedTuple):
    """The network's parameters w₊ and w₋, with one entry for each feature."""

    plus: jax.Array
    minus: jax.Array

    @property
    def beta(self) -> jax.Array:
        """The regression vector w₊² − w₋²."""
        return _difference_of_squares(self.plus, self.minus)


@jax.custom_jvp
def _difference_of_squares(a: jax.Array, b: jax.Array) -> jax.Array:
    # As a product it is exactly zero at a = b, even where the compiler fuses a multiply with a subtract.
    return (a - b) * (a + b)


@_difference_of_squares.defjvp
def _change_of_squares(values: Any, changes: Any) -> tuple[jax.Array, jax.Array]:
    # The product's own derivative would lose the smaller of a and b in rounding.
    (a, b), (da, db) = values, changes
    return _difference_of_squares(a, b), 2 * (a * da - b * db)


def product(a: jax.Array, b: jax.Array) -> jax.Array:
    """`a @ b` in full precision, which is not the default for float32 on accelerators."""
    return jnp.matmul(a, b, precision="highest")


def residual(X: jax.Array, y: jax.Array, weights: Weights) -> jax.Array:
    """r = Xβ − y."""
    return product(X, weights.beta) - y


def quadratic(r: jax.Array) -> jax.Array:
    """The paper's loss on one residual."""
    return r * r / 4


def network_loss(
    X: jax.Array, y: jax.Array, loss: Callable[[jax.Array], jax.Array] = quadratic
) -> Callable[[Weights], jax.Array]:
    """The mean of `loss` over the residuals, as a function of the weights."""
    return lambda weights: jnp.mean(jax.vmap(loss)(residual(X, y, weights)))


def start_weights(X: jax.Array, plus: Any, minus: Any) -> Weights:
    """The start at which every entry of w₊ is `plus`, and every entry of w₋ is `minus`."""
    return Weights(jnp.full(X.shape[-1], plus, X.dtype), jnp.full(X.shape[-1], minus, X.dtype))


def make_run(
    X: Any,
    y: Any,
    *,
    eta: Any = None,
    alpha: Any,
    scales: tuple[float, float] = (1.0, 1.0),
    optimizer: optax.GradientTransformation | Callable[[Any], optax.GradientTransformation] = optax.sgd,
    loss: Callable[[jax.Array], jax.Array] = quadratic,
) -> Run:
    """The network as a `Run`, for `trajectory`, `sweep` and the stability functions.

        L(w₊, w₋) = mean l(Xβ − y),   β = w₊² − w₋²,   l(a) = a²/4.

    Like any other run it has JAX's default precision: wrap it in `jax.enable_x64(True)` for float64.

    Args:
        X: The data, of shape (n, d). A 1-D array is one sample.
        y: The n targets.
        eta: The learning rate η. Leave it out if `optimizer` already has one.
        alpha: The size α of the start.
        scales: The start is w₊ = scales[0]·α and w₋ = scales[1]·α.
        optimizer: A function from `eta` to an optax transformation, or a transformation.
        loss: l, from one residual to a scalar.

    Returns:
        A run whose `params` has the fields `plus` and `minus`, and the property `beta`.

    Example:
        >>> import cgd_jax
        >>> run = cgd_jax.diagonal.make_run([1.0, 0.5], 1.0, eta=0.5, alpha=0.01)
        >>> history, final = cgd_jax.trajectory(run, steps=50)
        >>> print(f"{final.params.beta[0]:.3f}")
        0.992
    """
    X, y = (jnp.asarray(array, float) for array in checked_data(X, y))
    alpha = one_number("alpha", alpha)
    plus, minus = checked_scales(scales)
    if not callable(optimizer):
        if eta is not None:
            raise ValueError("This optimizer has its own rate, so eta would be ignored. Leave eta out.")
    elif eta is None:
        raise TypeError("make_run needs eta, or an optimizer that has its rate, such as optax.adam(0.01).")
    else:
        # As an array the rate is data, so runs at different rates share their compiled code.
        optimizer = optimizer(jnp.asarray(one_number("eta", eta), X.dtype))
    return Run(network_loss(X, y, loss), start_weights(X, plus * alpha, minus * alpha), optimizer)
