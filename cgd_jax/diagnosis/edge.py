"""The edge ratio: half the largest eigenvalue of GH + W, which is 1 where an error flips sign and keeps its size.

G and W are the optimiser's (see `response`), and H is the Hessian.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from cgd_jax._core.jax_internals import stops_gradient
from cgd_jax._core.linear_step import UpdatePoint
from cgd_jax._core.precision import working_dtype
from cgd_jax._core.tracing import Traced, trace
from cgd_jax._core.trees import dot
from cgd_jax.curvature.products import Operator, hessian_product, with_true_second_derivative
from cgd_jax.diagnosis.arnoldi import ArnoldiPair, rightmost_pair
from cgd_jax.run import PyTree
from cgd_jax.stability.response import (
    alternating_response,
    as_tree,
    as_vector,
    differentiating,
    generic_direction,
    zeros_like,
)

TOLERANCE = 0.01  # of the residual, over the ratio. The ratio's own error is about its square, over the gap.
# The random part of the starting vector. Some stays beside an old mode, so that a new one is found in time.
_FIRST_NOISE, _LEAST_NOISE = 0.7, 0.01


class Edge(NamedTuple):
    """A reading of the edge ratio.

    Attributes:
        ratio: An estimate, from below if G and H are symmetric. NaN if a derivative is not finite.
        residual: An eigenvalue lies within about this distance of it.
        mode: The unit eigenvector, in coordinates in which the gain on each entry is 1.
        turn: The sine of its angle to the mode of the reading before.
    """

    ratio: jax.Array
    residual: jax.Array
    mode: PyTree
    turn: jax.Array


def unread_edge(params: PyTree) -> Edge:
    """The reading before the first: NaN, with no mode."""
    dtype = working_dtype(params)
    ratio, residual, turn = (jnp.asarray(np.array(value, dtype)) for value in (np.nan, np.nan, 1))
    return Edge(ratio, residual, zeros_like(params), turn)


@jax.jit
def mode_shares(edge: Edge) -> PyTree:
    """Each leaf's share of the mode. It does not change if a parameter is rescaled with its rate."""
    return jax.tree.map(lambda leaf: dot(leaf, leaf) + 0 * edge.ratio, edge.mode)


@jax.jit
def step_hessian(loss: Traced, params: PyTree, *args: Any) -> Operator:
    """The Jacobian of the gradient of `loss(params, *args)`, in which a target behind `stop_gradient` moves too."""
    has_targets = stops_gradient(loss.jaxpr)
    moving = with_true_second_derivative(loss, straight_through=True) if has_targets else loss
    traced, closure = trace(lambda x: moving(x, *args), params)
    with differentiating():
        return hessian_product(traced.bind(closure), params)


def read_edge(hessian: Operator, update: Traced, point: UpdatePoint, calls: Any, last: Edge, max_hvps: int) -> Edge:
    """The edge ratio at a call of `update` that does the work of `calls` calls (see `as_whole_step`)."""
    params, size = point.params, optax.tree.size(point.params)
    grad, last = as_vector(point.grad), last._replace(mode=as_vector(last.mode))
    direction = generic_direction(grad)
    respond = functools.partial(alternating_response, update, point)
    updates = as_vector(respond(as_tree(direction, params), zeros_like(params)))
    scales, start = _scales_and_start(updates, direction, grad, last)

    def matvec(vector: PyTree) -> PyTree:
        offset = as_tree(_scaled(vector, scales), params)
        return _unscaled_gain(as_vector(respond(_scaled_product(hessian, offset, calls), offset)), scales)

    ritz = rightmost_pair(matvec, start, min(size, max_hvps), 0.0 if size <= max_hvps else TOLERANCE)
    edge = _as_edge(ritz, scales, last.mode)
    return edge._replace(mode=as_tree(edge.mode, params))


_scaled = jax.jit(optax.tree.mul)


@jax.jit
def _unscaled_gain(updates: PyTree, scales: PyTree) -> PyTree:
    return jax.tree.map(lambda x, scale: jnp.where(scale == 0, 0, -x / scale), updates, scales)


@jax.jit
def _scaled_product(hessian: Operator, offset: PyTree, calls: Any) -> PyTree:
    return optax.tree.scale(calls, hessian(offset))


@jax.jit
def _scales_and_start(updates: PyTree, direction: PyTree, grad: PyTree, last: Edge) -> tuple[PyTree, PyTree]:
    """Coordinates in which the operator is symmetric if G is diagonal, and a starting vector in them.

    The start is the last mode, plus the gradient in proportion to how far that mode had turned. On a minibatch, or
    at the edge, the gradient lies mostly along the sharpest directions.
    """
    scales = jax.tree.map(lambda u, x: jnp.sqrt(jnp.abs(u / x)), updates, direction)
    grad = optax.tree.mul(scales, grad)

    def inverse_length(tree: PyTree) -> jax.Array:
        square = dot(tree, tree)
        return jnp.where(square > 0, jax.lax.rsqrt(square), 0)

    along = last.turn * inverse_length(grad) * jnp.where(dot(grad, last.mode) < 0, -1, 1)
    noise = inverse_length(direction) * jnp.where(jnp.isnan(last.ratio), _FIRST_NOISE, _LEAST_NOISE)
    start = optax.tree.add_scale(optax.tree.add_scale(last.mode, along, grad), noise, direction)
    return scales, jax.tree.map(lambda x, scale: jnp.where(scale > 0, x, 0), start, scales)


@jax.jit
def _as_edge(ritz: ArnoldiPair, scales: PyTree, last_mode: PyTree) -> Edge:
    finite = jnp.isfinite(dot(scales, scales) + ritz.value)
    mode = jax.tree.map(lambda leaf: jnp.where(finite, leaf, 0), ritz.vector)
    ratio, residual = (jnp.where(finite, x / 2, jnp.nan) for x in (ritz.value, ritz.residual))
    return Edge(ratio, residual, mode, jnp.sqrt(jnp.maximum(1 - dot(mode, last_mode) ** 2, 0)))
