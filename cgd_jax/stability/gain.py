"""How an optimiser answers small changes of the gradient, found from its own `update`.

With counters held, one step responds to changes in the state s, the gradient g and the parameters θ as

    δs′ = A δs + B δg + E δθ,    δu = C δs + D δg + F δθ.

At the edge of stability everything changes sign at each step. Then δs = −(I + A)⁻¹(B δg + E δθ), which leaves
δu = −(G δg + W δθ). G is the gain on an alternating gradient, and W comes from weight decay.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from cgd_jax.precision import working_dtype
from cgd_jax.run import PyTree
from cgd_jax.stability.traced_update import Point, TracedUpdate, is_counter, is_number, with_numbers
from cgd_jax.stability.vectors import pack, unpack
from cgd_jax.trees import dot, largest, random_like

Gain = Callable[[PyTree, PyTree], PyTree]

_MOST_ITERATIONS = 40  # each shrinks the error of the solve with I + A about threefold, or more
_FAINT = 1 / 64  # of the gradient: under a clipping threshold, and over the `eps` that guards a norm
STAND_IN = 1e-6  # for a gradient that is exactly zero


class Response(NamedTuple):
    """What kind of step this is. The edge ratio is a limit only if none of these holds.

    Attributes:
        climbs: It goes uphill, as the first half of SAM's does.
        normalizes: In some leaf, its length does not follow that of the gradient.
        reads_loss: Its length depends on values of the loss.
    """

    climbs: jax.Array
    normalizes: jax.Array
    reads_loss: jax.Array

    @property
    def has_edge(self) -> jax.Array:
        return ~(self.climbs | self.normalizes | self.reads_loss)


def alternating_gain(update: TracedUpdate, point: Point) -> Gain:
    """The linear map (δg, δθ) ↦ G δg + W δθ. It is NaN if the state has no steady oscillation.

    The Jacobians are averaged over the gradient and its opposite, which are the two phases of an oscillation.
    That leaves second moments undriven, counts active clipping, and bounds the gain of a rarely seen entry.
    """
    numbers, dtype = _clear_of_zero(point.state), working_dtype(point.params)

    def averaged(change: PyTree, numbers: list[jax.Array], params: PyTree) -> tuple[PyTree, list[jax.Array]]:
        moved = point._replace(state=with_numbers(point.state, numbers), params=params)
        both = [update.numbers(moved, optax.tree.add_scale(change, sign, point.grad)) for sign in (1, -1)]
        return jax.tree.map(lambda a, b: (a + b) / 2, *both)

    still = optax.tree.zeros_like(point.params)
    from_inputs = jax.linearize(lambda change, params: averaged(change, numbers, params), still, point.params)[1]
    from_state = jax.linearize(lambda numbers: averaged(still, numbers, point.params), numbers)[1]
    if not numbers:
        return lambda change, offset: optax.tree.scale(-1, from_inputs(change, offset)[0])
    drive = from_inputs(*general_direction((still, still)))[1]
    weights, count = _weights(lambda packed: pack(from_state(unpack(packed, numbers))[1], dtype), pack(drive, dtype))

    def iterate(index: jax.Array, carry: tuple[PyTree, PyTree]) -> tuple[PyTree, PyTree]:
        moved, kept = from_state(carry[1])
        changes = moved, optax.tree.add(carry[1], kept)
        return optax.tree.cast_like(optax.tree.add_scale(carry, -weights[index], changes), carry)

    def gain(change: PyTree, offset: PyTree) -> PyTree:
        step, _ = jax.lax.fori_loop(0, count, iterate, from_inputs(change, offset))
        return optax.tree.scale(-1, step)

    return gain


def general_direction(like: PyTree) -> PyTree:
    """A fixed pseudo-random tree with no entry near zero."""
    return jax.tree.map(lambda x: x / 2 + jnp.where(x < 0, -0.5, 0.5), random_like(like))


def examine(update: TracedUpdate, point: Point) -> Response:
    """Give the optimiser a faint copy of the gradient, with its momentum emptied, and see what it does."""
    if update.needs.value_fn:  # which spares compiling a line search five times
        return Response(*map(jnp.array, (False, False, True)))
    dtype = working_dtype(point.params)
    scale = largest(pack(point.grad, dtype))
    faint = jax.tree.map(lambda g: jnp.where(scale > 0, _FAINT * g, STAND_IN), point.grad)
    at_rest = _without_momentum(update, point, faint)
    ahead, slope = jax.jvp(lambda grad: update.numbers(at_rest, grad)[0], (faint,), (faint,))
    odd = jax.tree.map(_odd_part, ahead, update.numbers(at_rest, optax.tree.scale(-1, faint))[0], slope)
    saturated = jnp.stack(jax.tree.leaves(jax.tree.map(_is_saturated, odd, slope))).any()
    odd = pack(odd, dtype)
    return Response(dot(pack(faint, dtype), odd) > 0, saturated | (largest(odd) == 0), _follows_value(update, point))


def as_whole_step(update: TracedUpdate, point: Point, calls: jax.Array) -> Point:
    """A point at which one call does the work of `calls`, if this call ends that many calls of accumulation.

    The state is the one after it, whose accumulator is empty, but with the counter that wrapped round put back.
    The gradient is that of all the calls, had each seen this batch.
    """
    after = update(point)[1]
    state = [jnp.maximum(new, old) if is_counter(old) else new for new, old in zip(after, point.state, strict=True)]
    return point._replace(
        grad=optax.tree.scale(calls, point.grad), state=optax.tree.where(calls > 1, state, point.state)
    )


def with_second_moments(update: TracedUpdate, point: Point) -> Point:
    """`point` with a zero gradient, and with the part of the real one that does not depend on its sign in the state."""
    still = optax.tree.zeros_like(point.grad)
    ahead, behind, rest = (update.numbers(point, optax.tree.scale(sign, point.grad))[1] for sign in (1, -1, 0))
    numbers = list(filter(is_number, point.state))
    numbers = jax.tree.map(lambda old, a, b, r: old + ((a + b) / 2 - r), numbers, ahead, behind, rest)
    return point._replace(grad=still, state=with_numbers(point.state, numbers))


def _clear_of_zero(state: list[jax.Array]) -> list[jax.Array]:
    """The floating-point leaves. The root of a second moment has no derivative at zero, as in an unused row."""
    floors = [(leaf, jnp.finfo(leaf.dtype).tiny ** 0.5) for leaf in state if is_number(leaf)]
    return [jnp.where(jnp.abs(leaf) < floor, floor, leaf) for leaf, floor in floors]


def _weights(transition: Callable[[PyTree], PyTree], drive: PyTree) -> tuple[jax.Array, jax.Array]:
    """The weights with which Richardson's iteration solves (I + A)s = `drive`, and how many. NaN if it fails.

    The first is exact for one momentum. Averages have eigenvalues in [0, 1], so any weights in [½, 1] converge,
    whatever their units. Those for a general drive serve every other, which then needs no inner product.
    """
    dtype, unit = working_dtype(drive), largest(drive)
    residual = optax.tree.scale(jnp.where(unit > 0, 1 / unit, 1), drive)
    size = dot(residual, residual)
    allowed = (100 * jnp.finfo(dtype).eps) ** 2 * size

    def iterate(carry: tuple) -> tuple:
        residual, size, weights, count = carry
        kept = transition(residual)
        weight = jnp.clip(size / (size + dot(residual, kept)), 0.5, 1)
        residual = jax.tree.map(lambda r, k: r - weight * (r + k), residual, kept)
        return residual, dot(residual, residual), weights.at[count].set(weight), count + 1

    first = residual, size, jnp.zeros(_MOST_ITERATIONS, dtype), 0
    _, size, weights, count = jax.lax.while_loop(
        lambda at: (at[1] > allowed) & (at[3] < _MOST_ITERATIONS), iterate, first
    )
    return jnp.where(size <= allowed, weights, jnp.nan), jnp.where(size <= allowed, count, 1)


def _without_momentum(update: TracedUpdate, point: Point, grad: PyTree) -> Point:
    """`point` with zeros in each entry of the state that takes the sign of the gradient."""
    numbers = _clear_of_zero(point.state)
    empty = point._replace(state=with_numbers(point.state, optax.tree.zeros_like(numbers)))
    ahead, behind = (update.numbers(empty, optax.tree.scale(sign, grad))[1] for sign in (1, -1))
    numbers = jax.tree.map(lambda a, b, old: jnp.where(jnp.abs(a - b) > jnp.abs(a + b), 0, old), ahead, behind, numbers)
    return point._replace(state=with_numbers(point.state, numbers))


def _follows_value(update: TracedUpdate, point: Point) -> jax.Array:
    """Does the step change with the loss's value, as Polyak's does? One that only compares it does not."""
    if not update.needs.value:
        return jnp.array(False)
    one = jnp.ones_like(point.value)
    return largest(jax.jvp(lambda value: update(point._replace(value=value))[0], (point.value,), (one,))[1]) > 0


def _odd_part(ahead: jax.Array, behind: jax.Array, slope: jax.Array) -> jax.Array:
    """The part of a step that changes sign with the gradient, or the slope where weight decay rounds that away."""
    odd = (ahead - behind) / 2
    return jnp.where(jnp.abs(odd) > 16 * jnp.finfo(odd.dtype).eps * jnp.abs(ahead), odd, jnp.nan_to_num(slope))


def _is_saturated(odd: jax.Array, slope: jax.Array) -> jax.Array:
    """In most entries that respond, would a gradient 2% larger add under 1% to the step?"""
    return jnp.sum(jnp.where(2 * jnp.abs(slope) < jnp.abs(odd), 1, -1) * (odd != 0)) > 0
