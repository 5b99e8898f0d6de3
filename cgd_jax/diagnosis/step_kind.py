"""What kind of step an optimiser takes, and how many of its calls make up one step."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from cgd_jax._core import PyTree
from cgd_jax._core.linear_step import UpdatePoint, floats, linearize_update, with_floats
from cgd_jax._core.tracing import Traced
from cgd_jax._core.trees import dot, largest
from cgd_jax.stability.response import NoDerivativeError, as_tree, as_vector, differentiating, mean_slope, zeros_like
from cgd_jax.stability.traced_run import needs, next_update

_MOST_CALLS = 256  # of the optimiser in one step, as under accumulation
_SMALL = 1 / 64  # of the gradient: under a clipping threshold, and over the `eps` that guards a norm
_IN_PLACE_OF_ZERO = 1e-6


class StepKind(NamedTuple):
    """What kind of step this is. The edge ratio is a limit only if none of these holds.

    Attributes:
        climbs: It goes uphill, as the first half of SAM's does.
        normalizes: In some leaf, its length does not follow that of the gradient.
        reads_loss: Its length depends on values of the loss.
    """

    climbs: Any
    normalizes: Any
    reads_loss: Any

    @property
    def has_edge(self) -> jax.Array:
        return ~jnp.array(self).any()


class Cycle(NamedTuple):
    """How calls of the optimiser make up a step. Under accumulation or SAM it takes several."""

    wait: int  # calls before the next one that steps downhill
    calls: int  # in a whole step
    climbs: bool  # one of them goes uphill


def find_cycle(update: Traced, point: UpdatePoint) -> Cycle | None:
    """Call the optimiser until it has twice stepped downhill. The first pause may be a part of a cycle, or warm-up."""
    small = _small_gradient(point.grad)
    wraps, climbs = {}, False  # for each call that steps downhill, whether a counter wraps round in it
    for call in range(2 * _MOST_CALLS):
        updates, state = next_update(update, point._replace(grad=small), 1.0)
        moves = _moves(updates)
        if moves and "climbs" in objections(update, point):
            climbs = True
        elif moves:
            wraps[call] = any(
                np.less(new, old).any() for new, old in zip(state, point.state, strict=True) if _is_counter(old)
            )
        if len(wraps) == 2 or call >= _MOST_CALLS + min(wraps, default=0):
            break
        point = point._replace(state=next_update(update, point, 1.0)[1])
    if not wraps:
        return None
    first, last = min(wraps), max(wraps)
    # Among calls that all move, one whose counter wraps round does more than step, as when Lookahead synchronises.
    wait = last if wraps[first] and last == first + 1 else first
    return Cycle(wait, max(last - first, 1), climbs)


def objections(update: Traced, point: UpdatePoint) -> list[str]:
    """The names of those fields of the step's `StepKind` that hold."""
    try:
        return [name for name, holds in classify_step(update, point)._asdict().items() if holds]
    except NoDerivativeError:
        return []


def classify_step(update: Traced, point: UpdatePoint) -> StepKind:
    """Give the optimiser a small multiple of the gradient, with its momentum emptied, and see what it does."""
    if needs(update).value_fn:
        return StepKind(False, False, True)
    small = _small_gradient(point.grad)
    at_rest = _at_rest(update, point._replace(grad=small))
    ahead, behind = (next_update(update, at_rest, sign)[0] for sign in (1.0, -1.0))
    slope = mean_slope(update, at_rest, grad=small, params=zeros_like(small))[0]
    climbs, is_zero, marks = _odd_part(*map(as_vector, (small, ahead, behind, slope)))
    normalizes = is_zero | (_largest_leaf_sum(as_tree(marks, small)) > 0)
    return StepKind(climbs, normalizes, needs(update).value and _follows_value(update, point))


@jax.jit
def _small_gradient(grad: PyTree) -> PyTree:
    """A small multiple of the gradient, or a small constant if it is zero."""
    is_zero = largest(as_vector(grad)) == 0
    return jax.tree.map(lambda g: jnp.where(is_zero, _IN_PLACE_OF_ZERO, _SMALL * g), grad)


@jax.jit
def as_whole_step(update: Traced, point: UpdatePoint, calls: jax.Array) -> UpdatePoint:
    """A point at which one call does the work of `calls`, if this call ends that many calls of accumulation.

    The state is the one after it, whose accumulator is empty, but with the counter that wrapped round put back.
    The gradient is that of all the calls, had each seen this batch.
    """
    after = update(point)[1]
    state = [jnp.maximum(new, old) if _is_counter(old) else new for new, old in zip(after, point.state, strict=True)]
    return point._replace(grad=optax.tree.scale(calls, point.grad), state=state)


def _at_rest(update: Traced, point: UpdatePoint) -> UpdatePoint:
    """The point with its momentum emptied, and its second moments kept."""
    values = floats(point.state)
    empty = point._replace(state=with_floats(point.state, zeros_like(values)))
    ahead, behind = (floats(next_update(update, empty, sign)[1]) for sign in (1.0, -1.0))
    return point._replace(state=with_floats(point.state, _without_momentum(values, ahead, behind)))


@jax.jit
def _without_momentum(state: list[jax.Array], ahead: list[jax.Array], behind: list[jax.Array]) -> list[jax.Array]:
    """`state`, with zeros in the entries that a gradient and its opposite move in opposite directions."""
    return jax.tree.map(lambda old, a, b: jnp.where(jnp.abs(a - b) > jnp.abs(a + b), 0, old), state, ahead, behind)


@jax.jit
def _odd_part(grad: PyTree, ahead: PyTree, behind: PyTree, slope: PyTree) -> tuple[jax.Array, jax.Array, PyTree]:
    """Of the part of the step that changes sign with the gradient: does it climb, is it zero, and where is it capped?

    An entry is capped, and marked 1, if a gradient 2% larger would add under 1% to it. Others that move are marked −1.
    """

    def odd_part(ahead: jax.Array, behind: jax.Array, slope: jax.Array) -> jax.Array:
        odd = (ahead - behind) / 2  # Weight decay can round it away, and then the slope stands in.
        return jnp.where(jnp.abs(odd) > 16 * jnp.finfo(odd.dtype).eps * jnp.abs(ahead), odd, jnp.nan_to_num(slope))

    odd = jax.tree.map(odd_part, ahead, behind, slope)
    marks = jax.tree.map(
        lambda x, dx: jnp.where(2 * jnp.abs(dx) < jnp.abs(x), 1, -1) * jnp.abs(jnp.sign(x)), odd, slope
    )
    return dot(grad, odd) > 0, largest(odd) == 0, marks


@jax.jit
def _follows_value(update: Traced, point: UpdatePoint) -> jax.Array:
    """Does the step change with the loss's value, as Polyak's does? One that only compares it does not."""
    with differentiating():
        slope = linearize_update(update, point, value=jnp.ones_like(point.value)).d_updates
    return largest(slope) > 0


def _is_counter(leaf: jax.Array) -> bool:
    return jnp.issubdtype(leaf.dtype, jnp.signedinteger)


@jax.jit
def _moves(updates: PyTree) -> jax.Array:
    return largest(as_vector(updates)) != 0


@jax.jit
def _largest_leaf_sum(tree: PyTree) -> jax.Array:
    return jnp.stack([leaf.sum() for leaf in jax.tree.leaves(tree)]).max()
