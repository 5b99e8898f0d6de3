"""Learn how a base optimiser answers gradients, by asking it for steps that are never taken."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from cgd_jax.control.probe import Point, add, dot, scaled
from cgd_jax.run import PyTree

StepFor = Callable[[PyTree, PyTree], PyTree]  # the base's next step, were it given this gradient and these parameters

_MOST_MOMENTUM = 0.99
_FAR = 1e4  # so that the faintest weight decay shows; float16 holds little more


class Response(NamedTuple):
    """What stands for the base."""

    momentum: jax.Array  # the share of its step that it would take again with no gradient
    # The curvature that it can stand: 2 over its gain on a gradient whose sign alternates. For a heavy ball
    # that is 2(1 + β)/η. It is 0 if the base is not linear in the gradient, as Adam is not.
    edge: jax.Array
    reads_params: jax.Array  # as weight decay does

    @property
    def persistence(self) -> jax.Array:
        """How many times its square a noisy step adds to the squared distance travelled."""
        return (1 + self.momentum) / (1 - self.momentum)


def measure_response(step_for: StepFor, base_step: PyTree, point: Point) -> Response:
    """Just after `base_step`, offer the base 0, 1 and 2 times the gradient, and then other parameters."""
    longest = jnp.max(jnp.stack([jnp.max(jnp.abs(leaf), initial=0) for leaf in jax.tree.leaves(base_step)]))
    direction = scaled(1 / longest, base_step)  # the square of a wild step would overflow

    def answer(offer: jax.Array) -> tuple[jax.Array, jax.Array]:
        step = step_for(scaled(offer[0], point.grad), add(point.params, offer[1], direction))
        return dot(direction, step), -dot(point.grad, step)

    onward, descents = jax.lax.map(answer, jnp.array([[0, 0], [1, 0], [2, 0], [0, _FAR]], point.value.dtype))
    momentum = jnp.clip(jnp.nan_to_num(onward[0] / dot(direction, base_step)), 0, _MOST_MOMENTUM)
    first, second = jnp.diff(descents[:3])
    linear = jnp.abs(second - first) < first / 100
    edge = jnp.where(linear, jnp.nan_to_num(2 * (1 + momentum) * dot(point.grad, point.grad) / first, posinf=0), 0)
    return Response(momentum, edge, jnp.abs(onward[3] - onward[0]) > 0)
