"""Keep XLA from repeating work in the kernel of every leaf."""

import jax
import jax.numpy as jnp


def computed_once(x: jax.Array) -> jax.Array:
    """`x`, unchanged, for a few numbers that every leaf of a pytree will use.

    XLA copies cheap arithmetic, such as a sum over all leaves, into each kernel that uses its result. The time to
    compile then grows as the square of the number of leaves. It never copies a quotient, and the barrier hides that
    this one is by 1. A barrier alone does not serve, since it is removed before kernels are formed.
    """
    return x / jax.lax.optimization_barrier(jnp.ones((), x.dtype))
