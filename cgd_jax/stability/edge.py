"""The edge ratio: half the largest eigenvalue of GH + W, which is 1 where an error flips sign and keeps its size.

G and W are the optimiser's (see `gain`), and H is the Hessian.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from cgd_jax.curvature.products import hessian_product
from cgd_jax.curvature.traced_loss import TracedLoss
from cgd_jax.precision import full_precision, working_dtype
from cgd_jax.run import PyTree
from cgd_jax.stability.arnoldi import rightmost_pair
from cgd_jax.stability.gain import alternating_gain, general_direction
from cgd_jax.stability.targets import with_moving_targets
from cgd_jax.stability.traced_update import Point, TracedUpdate
from cgd_jax.stability.vectors import pack, unpack
from cgd_jax.trees import dot

TOLERANCE = 0.01  # of the residual, over the ratio. The ratio's own error is about its square, over the gap.
_LEAST_NOISE = 0.01  # in a start, so that a mode that the old one hides is found in time

# How JAX says that a function has no derivative, as a callback or a foreign kernel has none.
NO_DERIVATIVE = (NotImplementedError, TypeError, ValueError)


class Edge(NamedTuple):
    """A reading of the edge ratio.

    Attributes:
        ratio: An estimate, from below if G and H are symmetric. NaN if a derivative is not finite.
        residual: An eigenvalue lies within about this distance of it.
        mode: The unit eigenvector, in coordinates in which the gain on each entry is 1.
        turn: The sine of its angle to the mode of the reading before.
        hvps: The Hessian-vector products taken.
    """

    ratio: jax.Array
    residual: jax.Array
    mode: PyTree
    turn: jax.Array
    hvps: jax.Array

    @classmethod
    def unread(cls, params: PyTree) -> "Edge":
        dtype = working_dtype(params)
        unknown, residual, turn = (jnp.full((), value, dtype) for value in (jnp.nan, jnp.nan, 1))
        return cls(unknown, residual, optax.tree.zeros_like(params, dtype), turn, jnp.int32(0))

    def shares(self) -> PyTree:
        """Each leaf's share of the mode. It does not change if a parameter is rescaled with its rate."""
        return jax.tree.map(lambda leaf: dot(leaf, leaf) + 0 * self.ratio, self.mode)


def read_edge(
    loss: TracedLoss, update: TracedUpdate, point: Point, calls: jax.Array, last: Edge, max_hvps: int
) -> Edge:
    """The edge ratio at a call of `update` that stands for `calls` of them, as `gain.as_whole_step` gives it."""
    params, size, dtype = point.params, optax.tree.size(point.params), working_dtype(point.params)
    with full_precision():
        gain = alternating_gain(update, point)
        curvature = hessian_product(with_moving_targets(loss, params), params)
        grad, guess = pack(point.grad, dtype), pack(last.mode, dtype)
        probe = general_direction(grad)
        # Any scales leave the eigenvalues as they are. These make the operator symmetric if G is diagonal.
        gains = pack(gain(unpack(probe, params), optax.tree.zeros_like(params)), dtype)
        scales = jax.tree.map(lambda g, x: jnp.sqrt(jnp.abs(g / x)), gains, probe)

        def matvec(vector: PyTree) -> PyTree:
            offset = unpack(optax.tree.mul(scales, vector), params)
            step = pack(gain(optax.tree.scale(calls, curvature(offset)), offset), dtype)
            return jax.tree.map(lambda u, scale: jnp.where(scale == 0, 0, u / scale / 2), step, scales)

        start = _start(last._replace(mode=guess), probe, grad, scales)
        tol = 0.0 if size <= max_hvps else TOLERANCE
        ratio, mode, residual, hvps = rightmost_pair(matvec, start, min(size, max_hvps), tol)
        finite = jnp.isfinite(dot(scales, scales) + ratio)
        mode = jax.tree.map(lambda leaf: jnp.where(finite, leaf, 0), mode)
        turn = jnp.sqrt(jnp.maximum(1 - dot(mode, guess) ** 2, 0))
    ratio, residual = (jnp.where(finite, x, jnp.nan) for x in (ratio, residual))
    return Edge(ratio, residual, unpack(mode, last.mode), turn, hvps)


def _start(last: Edge, probe: PyTree, grad: PyTree, scales: PyTree) -> PyTree:
    """The last mode, and as much of the gradient as that had turned.

    On a minibatch, or at the edge, the gradient lies mostly along the sharpest directions.
    """
    grad = optax.tree.mul(scales, grad)

    def inverse_length(tree: PyTree) -> jax.Array:
        square = dot(tree, tree)
        return jnp.where(square > 0, jax.lax.rsqrt(square), 0)

    along = last.turn * inverse_length(grad) * jnp.where(dot(grad, last.mode) < 0, -1, 1)
    noise = inverse_length(probe) * jnp.where(jnp.isnan(last.ratio), 0.7, _LEAST_NOISE)
    return jax.tree.map(
        lambda old, g, x, scale: jnp.where(scale > 0, old + along * g + noise * x, 0), last.mode, grad, probe, scales
    )
