"""The diagonal linear network β = w₊² − w₋², and its training run."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from cgd_jax._core.checks import as_count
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


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DeepWeights:
    """The parameters of a network of any other `depth` D, whose layers share their weights."""

    plus: jax.Array
    minus: jax.Array
    depth: int = dataclasses.field(metadata={"static": True})

    @property
    def beta(self) -> jax.Array:
        """The regression vector w₊ᴰ − w₋ᴰ."""
        return self.plus**self.depth - self.minus**self.depth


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
    depth: int = 2,
    batch_size: int | None = None,
    key: jax.Array | None = None,
) -> Run:
    """The network as a `Run`, for `trajectory`, `sweep` and the stability functions.

        L(w₊, w₋) = mean l(Xβ − y),   β = w₊ᴰ − w₋ᴰ,   l(a) = a²/4.

    Like any other run it has JAX's default precision: wrap it in `jax.enable_x64(True)` for float64.

    Args:
        X: The data, of shape (n, d). A 1-D array is one sample.
        y: The n targets.
        eta: The learning rate η. Leave it out if `optimizer` already has one.
        alpha: The size α of the start.
        scales: The start is w₊ = scales[0]·α and w₋ = scales[1]·α.
        optimizer: A function from `eta` to an optax transformation, or a transformation.
        loss: l, from one residual to a scalar.
        depth: D. In a sweep, an axis for it or for `batch_size` must be `Static`.
        batch_size: How many samples each step draws, with replacement. By default it takes them all.
        key: The source of the draws, as for `Run`.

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
    weights = start_weights(X, plus * alpha, minus * alpha)
    weights = weights if as_count("depth", depth) == 2 else DeepWeights(*weights, int(depth))
    if batch_size is None:
        return Run(network_loss(X, y, loss), weights, optimizer)
    shape = (as_count("batch_size", batch_size),)

    def draw(key: jax.Array, step: jax.Array) -> jax.Array:
        return jax.random.randint(key, shape, 0, len(X), jnp.int32)

    def batch_loss(weights: Weights, rows: jax.Array) -> jax.Array:
        return network_loss(X[rows], y[rows], loss)(weights)

    return Run(batch_loss, weights, optimizer, batch_fn=draw, key=key)
