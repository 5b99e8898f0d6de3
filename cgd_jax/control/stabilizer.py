"""`stabilize`: keep any optax optimiser training when its learning rate is too large."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from cgd_jax.control.probe import backtrack, dot, point_at, scaled
from cgd_jax.run import PyTree, real_params, scalar_loss


class StabilizeState(NamedTuple):
    inner: optax.OptState
    scale: jax.Array


def stabilize(optimizer: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Wrap `optimizer`. Its updates pass through untouched until one overshoots on its own batch."""
    base = optax.with_extra_args_support(optimizer)

    def init(params: PyTree) -> StabilizeState:
        return StabilizeState(base.init(params), jnp.ones_like(dot(params, params)))

    def update(updates: PyTree, state: Any, params: PyTree = None, *, value_fn: Any, **extra: Any) -> Any:
        params, value_fn = real_params(params), scalar_loss(value_fn)
        value = extra["value"] if "value" in extra else value_fn(params)
        point = point_at(value_fn, params, value, extra.get("grad", updates))
        step, inner = base.update(updates, state.inner, params, value_fn=value_fn, **extra)
        share = backtrack(point, scaled(state.scale, step), jnp.zeros(())).share
        scale = jnp.where(share > 0, jnp.minimum(1.1 * share * state.scale, 1), state.scale)
        inner = optax.tree.where(jnp.isfinite(point.rounding), inner, state.inner)
        return scaled(share * state.scale, step), StabilizeState(inner, scale)

    return optax.GradientTransformationExtraArgs(init, update)
