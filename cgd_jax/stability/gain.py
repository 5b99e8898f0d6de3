"""How an optimiser responds to small changes of the gradient, found from its own `update`.

With counters held, one step responds to changes in the state s, the gradient g and the parameters θ as

    δs′ = A δs + B δg + E δθ,    δu = C δs + D δg + F δθ.

At the edge of stability everything changes sign at each step. Then δs = −(I + A)⁻¹(B δg + E δθ), which leaves
δu = −(G δg + W δθ). G is the gain on an alternating gradient, and W comes from weight decay.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from cgd_jax._core.tracing import Traced
from cgd_jax._core.trees import dot, largest, random_like, total
from cgd_jax.run import PyTree
from cgd_jax.stability.stages import differentiating, leaf_sums, pack, unpack, while_loop, zeros_like
from cgd_jax.stability.traced_update import Point, floats, is_counter, needs, next_update, with_floats

_MOST_ITERATIONS = 40  # each shrinks the error of the solve with I + A about threefold, or more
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


class _Richardson(NamedTuple):
    """Richardson's iteration for (I + A)δs = −(B δg + E δθ). It keeps δu in place of δs."""

    updates: PyTree
    residual: list[jax.Array]
    size: jax.Array  # of the residual
    allowed: jax.Array
    count: jax.Array


def alternating_response(update: Traced, point: Point, change: PyTree, offset: PyTree) -> PyTree:
    """δu = −(G δg + W δθ), for δg = `change` and δθ = `offset`. It is NaN if the state has no steady oscillation."""

    def iterate(solve: _Richardson) -> _Richardson:
        return _relax(solve, _mean_slope(update, point, state=solve.residual))

    updates, residual = _mean_slope(update, point, grad=change, params=offset)
    if not residual:
        return updates
    first = _Richardson(updates, residual, *_first_sizes(residual))
    return while_loop(_is_unsolved, iterate, first).updates


def classify_step(update: Traced, point: Point) -> StepKind:
    """Give the optimiser a small multiple of the gradient, with its momentum emptied, and see what it does."""
    if needs(update).value_fn:
        return StepKind(False, False, True)
    small, empty = small_gradient(point.grad), zeros_like(floats(point.state))
    at_rest = point._replace(grad=small, state=with_floats(point.state, empty))
    ahead, behind = (floats(next_update(update, at_rest, sign)[1]) for sign in (1.0, -1.0))
    at_rest = at_rest._replace(state=with_floats(point.state, _without_momentum(floats(point.state), ahead, behind)))
    ahead, behind = (next_update(update, at_rest, sign)[0] for sign in (1.0, -1.0))
    slope = _mean_slope(update, at_rest, grad=small, params=zeros_like(small))[0]
    climbs, is_zero, marks = _odd_part(*map(pack, (small, ahead, behind, slope)))
    normalizes = is_zero | (leaf_sums(unpack(marks, small)).max() > 0)
    return StepKind(climbs, normalizes, needs(update).value and _follows_value(update, point))


@jax.jit
def small_gradient(grad: PyTree) -> PyTree:
    """A small multiple of the gradient, or a small constant if it is zero."""
    is_zero = largest(pack(grad)) == 0
    return jax.tree.map(lambda g: jnp.where(is_zero, _IN_PLACE_OF_ZERO, _SMALL * g), grad)


@jax.jit
def generic_direction(like: PyTree, seed: int = 0) -> PyTree:
    """A fixed pseudo-random tree with no entry near zero."""
    return jax.tree.map(lambda x: x / 2 + jnp.where(x < 0, -0.5, 0.5), random_like(like, seed))


@jax.jit
def as_whole_step(update: Traced, point: Point, calls: jax.Array) -> Point:
    """A point at which one call does the work of `calls`, if this call ends that many calls of accumulation.

    The state is the one after it, whose accumulator is empty, but with the counter that wrapped round put back.
    The gradient is that of all the calls, had each seen this batch.
    """
    after = update(point)[1]
    state = [jnp.maximum(new, old) if is_counter(old) else new for new, old in zip(after, point.state, strict=True)]
    return point._replace(grad=optax.tree.scale(calls, point.grad), state=state)


def _mean_slope(update: Traced, point: Point, **tangents: PyTree) -> tuple[PyTree, list[jax.Array]]:
    """(δu, δs′) for tangents of some of `grad`, `state` and `params`.

    It is the mean over the gradient and its opposite, which are the two phases of an oscillation. That leaves second
    moments undriven, counts active clipping, and bounds the gain of a rarely seen entry.
    """

    def add(carry: tuple[float, PyTree]) -> tuple[float, PyTree]:
        sign, mean = carry
        return sign - 2, _add_half_slope(update, point, tangents, sign, mean)

    return while_loop(
        lambda carry: carry[0] >= -1, add, (1.0, (zeros_like(point.params), zeros_like(floats(point.state))))
    )[1]


@jax.jit(donate_argnames="mean")
def _add_half_slope(update: Traced, point: Point, tangents: dict, sign: float, mean: PyTree) -> PyTree:
    def step(grad: PyTree, state: list[jax.Array], params: PyTree) -> tuple[PyTree, list[jax.Array]]:
        updates, after = update(point._replace(grad=grad, state=with_floats(point.state, state), params=params))
        return updates, floats(after)

    state = list(map(_away_from_zero, floats(point.state)))
    at = {"grad": optax.tree.scale(sign, point.grad), "state": state, "params": point.params}
    with differentiating():
        slope = jax.jvp(lambda moving: step(**at | moving), ({name: at[name] for name in tangents},), (tangents,))[1]
    return optax.tree.add_scale(mean, 0.5, slope)


def _away_from_zero(leaf: jax.Array) -> jax.Array:
    """The root of a second moment has no derivative at zero, as in an unused row."""
    floor = jnp.finfo(leaf.dtype).tiny ** 0.5
    return jnp.where(jnp.abs(leaf) < floor, floor, leaf)


@jax.jit
def _first_sizes(residual: list[jax.Array]) -> tuple[jax.Array, jax.Array, jax.Array]:
    size = largest(residual)
    return size, 100 * jnp.finfo(size.dtype).eps * size, jnp.int32(0)


@jax.jit
def _is_unsolved(solve: _Richardson) -> jax.Array:
    """A residual that is not finite gets one turn, which makes the updates NaN."""
    return (solve.size > solve.allowed) | (~jnp.isfinite(solve.size) & (solve.count == 0))


@jax.jit(donate_argnames="solve")
def _relax(solve: _Richardson, slope: tuple[PyTree, list[jax.Array]]) -> _Richardson:
    """The weight is exact for one momentum. Averages have eigenvalues in [0, 1], so any weight in [½, 1] converges."""
    (moved, kept), old = slope, solve.residual
    square, overlap = (total(lambda a, b: (a / solve.size) * (b / solve.size), old, other) for other in (old, kept))
    weight = jnp.where(solve.count < _MOST_ITERATIONS, jnp.clip(square / (square + overlap), 0.5, 1), jnp.nan)
    after = optax.tree.add_scale((solve.updates, old), -weight, (moved, optax.tree.add(old, kept)))
    updates, residual = optax.tree.cast_like(after, slope)
    return _Richardson(updates, residual, largest(residual), solve.allowed, solve.count + 1)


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
def _follows_value(update: Traced, point: Point) -> jax.Array:
    """Does the step change with the loss's value, as Polyak's does? One that only compares it does not."""
    with differentiating():
        slope = jax.jvp(lambda x: update(point._replace(value=x))[0], (point.value,), (jnp.ones_like(point.value),))[1]
    return largest(slope) > 0
