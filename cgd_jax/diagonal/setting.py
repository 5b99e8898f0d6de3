"""The data and the rate of one run."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from cgd_jax.diagonal.model import Weights, network_loss, residual


class Setting(NamedTuple):
    """`y` lies in the range of `X`, and `residual_scale` is one over the size that residuals are measured against."""

    X: Any  # NumPy arrays on the host, with a row for each run
    y: Any
    eta: Any
    residual_scale: Any

    def __call__(self, weights: Weights) -> jax.Array:
        """The loss. A run has its setting for a `loss_fn`, so that its observers can read the data."""
        return network_loss(self.X, self.y)(weights)

    def relative_residual(self, weights: Weights) -> jax.Array:
        """The residual at a size whose square neither overflows nor underflows."""
        return self.residual_scale * residual(self.X, self.y, weights)

    def relative_step(self, relative: jax.Array) -> jax.Array:
        """A bound on the fraction by which a residual moves a weight in one step: |ηr| for X = (1, x), |x| ≤ 1."""
        return self.eta / self.residual_scale * jnp.max(jnp.abs(self.X)) * jnp.mean(jnp.abs(relative))
