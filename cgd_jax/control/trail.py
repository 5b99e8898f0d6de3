"""The copies of the parameters that `stabilize` keeps: a ring of slots, rewritten in place."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from cgd_jax.run import PyTree


class Trail(NamedTuple):
    """Slots of two copies each. A closed one holds a move, and the change of the gradient over it.

    The open one holds an anchor and a last vector. The anchor is the start until the base fails. After that, on a
    repeated batch they are the last parameters and gradient, and under noise a mean of the parameters and the
    base's last step.
    """

    slots: tuple[PyTree, PyTree]  # stacked
    weights: jax.Array  # of each slot: 1 / (move · change), or 0 if it is of no use
    open: jax.Array
    unbroken: jax.Array  # whether the slots lead up to the last step, all on the present batch


def empty_trail(params: PyTree, slots: int, dtype: jnp.dtype) -> Trail:
    """Room for `slots` slots, with each leaf sharded like its parameter."""
    zeros = optax.tree.zeros_like((params, params))
    stacks = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (slots, *leaf.shape)), zeros)
    return Trail(stacks, jnp.zeros(slots, dtype), jnp.zeros((), jnp.int32), jnp.zeros((), bool))


def read(trail: Trail, slot: jax.Array) -> tuple[PyTree, PyTree]:
    """The two trees in a slot."""
    return jax.tree.map(lambda stack: jax.lax.dynamic_index_in_dim(stack, slot, keepdims=False), trail.slots)


def write(trail: Trail, trees: tuple[PyTree, PyTree]) -> Trail:
    """Put two trees in the open slot."""
    slots = jax.tree.map(
        lambda stack, x: jax.lax.dynamic_update_index_in_dim(stack, x, trail.open, 0), trail.slots, trees
    )
    return trail._replace(slots=slots)
