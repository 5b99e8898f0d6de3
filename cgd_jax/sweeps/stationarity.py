"""How far a run is from a zero of a vector field, such as the gradient.

The size of the field says nothing: in a stiff problem or on a plateau it is small far from any zero. So this
solves for the Newton step, by conjugate gradients on finite differences, and then tries that step.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cgd_jax._core.precision import underflow_level
from cgd_jax.sweeps.engine.cells import Cells
from cgd_jax.sweeps.engine.tiles import largest_entry

Field = Callable[[Cells], Any]  # its flat value where each of the chosen runs is

_LEAST_NEAR = 1e-6
_SHARE_OF_TRAVEL = 0.05  # A run that has hardly moved is not near its goal just because its parameters are large.
_SHARE_OF_REACH = 0.01  # Nor is a small parameter, just because another has travelled far.
_ROUNDING_ULPS = 16  # a field this small is what rounding the parameters would leave
_DIFFERENCE_STEP = 8  # × `near`. The field must be nearly linear over this distance
_MOST_ITERATIONS = 24
_REDUCTION = 0.1  # the factor by which a Newton step must shrink the field
_FAR = 30  # × the radius. Between near and far there is no verdict


def nearness(epsilon: float) -> float:
    """`near`: the relative distance within which two points count as one, at this machine epsilon."""
    return max(epsilon**0.5 / 2, _LEAST_NEAR)


class Neighbourhood(NamedTuple):
    """Where a run has ended, and the scales by which a distance from there is measured."""

    center: Any
    start: Any
    reach: Any  # the largest size of each entry
    travel: Any  # the furthest that any entry has moved

    @property
    def extent(self) -> jax.Array:
        return jnp.maximum(jnp.abs(self.center), jnp.abs(self.start))

    @property
    def unit(self) -> jax.Array:
        """Entries drive one another, so each is measured by the run's travel if that is larger than itself."""
        return jnp.maximum(self.extent, jnp.maximum(self.travel, underflow_level(self.center.dtype)))

    def radius(self, near: jax.Array) -> jax.Array:
        return jnp.minimum(near * self.unit, _SHARE_OF_TRAVEL * self.travel)

    def is_small(self, move: jax.Array) -> jax.Array:
        """Which entries move little beside their own reach."""
        return jnp.abs(move) <= _SHARE_OF_REACH * self.reach + underflow_level(move.dtype)


class ZeroSearch(NamedTuple):
    near: np.ndarray  # a zero is in the neighbourhood
    far: np.ndarray  # there is none for a long way around it
    significant: Any  # the entries of the field that no rounding of the parameters could explain
    flat: Any  # the entries that are zero throughout the neighbourhood


class _Linearised(NamedTuple):
    """The field at the center, what of it is rounding, and the size of the rest."""

    value: Any
    noise: Any
    scale: Any


class _Solver(NamedTuple):
    """Conjugate gradients in the coordinates of `unit`, with the first residual scaled to 1."""

    step: Any
    residual: Any
    direction: Any
    is_running: Any


class _Trial(NamedTuple):
    """Where the field is needed next: along the solver's direction, or at the end of its step once it has stopped."""

    point: Any
    is_near: Any
    is_far: Any


def nudged(point: jax.Array, other: jax.Array, is_free: jax.Array, *, share: jax.Array, phase: jax.Array) -> jax.Array:
    """Move each entry by up to that `share` of its size here or in `other`, whichever is larger."""
    # The shares are irregular, so that they do not cancel.
    wave = jnp.cos(2.4 * jnp.arange(point.size, dtype=point.dtype) + phase)
    sizes = jnp.maximum(jnp.abs(point), jnp.abs(other))
    return jnp.where(is_free, point + sizes * (share / 2 * (wave + jnp.sign(wave))), point)


def find_zero(field: Field, cells: Cells, around: Neighbourhood, *, rises: bool) -> ZeroSearch:
    """Where the zero of `field` is. It `rises` through a stable zero as a gradient does, or falls as an update does."""
    epsilon = cells.training.epsilon
    near = nearness(epsilon)
    sign = 1.0 if rises else -1.0
    h = _DIFFERENCE_STEP * near

    def nearby(other: Any, phase: float) -> Any:
        return field(cells.moved_to(cells.each(nudged, around.center, other, cells.mask, share=h, phase=phase)))

    values = field(cells), nearby(around.center, 0.0), nearby(around.start, 1.0)
    line, solver, significant, flat = cells.each(_begin, around, *values, share=_ROUNDING_ULPS * epsilon / h, sign=sign)
    del values
    is_at_zero = ~cells.fetch(solver.is_running)
    for _ in range(min(_MOST_ITERATIONS, around.center.shape[1] + 1)):
        if not (running := cells.where(cells.fetch(solver.is_running))):
            break
        there = field(running.moved_to(cells.each(_next_trial, around, solver, near=near, is_over=False).point))
        solver = cells.each(_iterate, around, line, solver, there, near=near, sign=sign)
    trial = cells.each(_next_trial, around, solver, near=near, is_over=True)
    is_near = is_at_zero
    if doubtful := cells.where(~is_at_zero & cells.fetch(trial.is_near)):
        has_fallen = cells.each(_has_fallen, around, line, field(doubtful.moved_to(trial.point)))
        is_near = is_near | (doubtful.mask & cells.fetch(has_fallen))
    return ZeroSearch(cells.mask & is_near, cells.mask & cells.fetch(trial.is_far), significant, flat)


def _begin(
    around: Neighbourhood, value: Any, relative: Any, absolute: Any, *, share: Any, sign: Any
) -> tuple[_Linearised, _Solver, jax.Array, jax.Array]:
    size, relative, absolute = jnp.abs(value), jnp.abs(relative - value), jnp.abs(absolute - value)
    # This is the backward error of Oettli and Prager, with |H||x| from the two perturbations.
    noise = share * jnp.maximum(relative, absolute)
    residual = jnp.where(size <= noise, 0, -sign * value * around.unit)
    scale = largest_entry(residual)
    residual /= jnp.where(scale > 0, scale, 1)
    solver = _Solver(jnp.zeros_like(residual), residual, residual, ~jnp.all(size <= noise))
    return _Linearised(value, noise, scale), solver, size > relative, size + relative + absolute == 0


def _next_trial(around: Neighbourhood, solver: _Solver, *, near: Any, is_over: Any) -> _Trial:
    ahead = solver.direction * (_DIFFERENCE_STEP * near / largest_entry(solver.direction))
    move, radius = solver.step * around.unit, around.radius(near)
    is_near = jnp.all((jnp.abs(move) <= radius) & around.is_small(move))
    point = around.center + jnp.where(is_over, move, ahead * around.unit)
    return _Trial(point, is_near, jnp.any(jnp.abs(move) > _FAR * radius))


def _iterate(around: Neighbourhood, line: _Linearised, solver: _Solver, there: Any, *, near: Any, sign: Any) -> _Solver:
    step, residual, direction, is_running = solver
    difference = sign * (there - line.value) * around.unit / line.scale
    product = difference * (largest_entry(direction) / (_DIFFERENCE_STEP * near))
    square, curvature = jnp.sum(residual**2), jnp.sum(direction * product)
    length = jnp.where(curvature > 0, square / curvature, jnp.inf)
    step = jnp.where(is_running & (direction != 0), step + length * direction, step)
    residual -= length * product
    direction = residual + jnp.sum(residual**2) / square * direction
    is_unresolved = jnp.any(jnp.abs(residual) * line.scale > line.noise * around.unit)
    is_in_range = jnp.all(jnp.abs(step) * around.unit <= _FAR * around.radius(near))
    return _Solver(step, residual, direction, is_running & is_unresolved & is_in_range)


def _has_fallen(around: Neighbourhood, line: _Linearised, there: jax.Array) -> jax.Array:
    return jnp.all((jnp.abs(there) <= line.noise) | (jnp.abs(there) * around.unit <= _REDUCTION * line.scale))
