"""A conditional that stays one under vmap."""

from collections.abc import Callable

import jax

from cgd_jax._core.precision import PyTree


def run_if(condition: jax.Array, action: Callable[[PyTree], PyTree], carry: PyTree) -> PyTree:
    """`action(carry)` if `condition` holds, and otherwise `carry`.

    It is a loop of one turn or none. `lax.cond` may copy the carry, where a loop updates it in place. Under vmap,
    `cond` would also act every time and discard the result, where a loop acts only if some condition holds.
    """
    return jax.lax.while_loop(lambda turn: turn[0], lambda turn: (False, action(turn[1])), (condition, carry))[1]
