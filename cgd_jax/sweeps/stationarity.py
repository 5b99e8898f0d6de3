"""How far a point is from a zero of a vector field, such as the gradient, for every run of a block at once.

The size of the field says nothing: in a stiff problem or on a plateau it is small far from any zero. So this
solves for the Newton step, by conjugate gradients on finite differences, and then tries that step.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cgd_jax.sweeps.engine import arrays
from cgd_jax.sweeps.engine.arrays import Array, blockwise, largest
from cgd_jax.sweeps.engine.cells import Cells

Field = Callable[[Cells, Array], Array]

_ROUNDING_ULPS = 16  # a field this small is what rounding the parameters would leave
_DIFFERENCE_STEP = 8  # × `near`. The field must be nearly linear over this distance
_MOST_ITERATIONS = 24
_REDUCTION = 0.1  # the factor by which a Newton step must shrink the field
_FAR = 30  # × the radius. Between near and far there is no verdict


class Neighbourhood(NamedTuple):
    """The points that count as near: within `radius` of `center`, entry by entry."""

    center: Array
    extent: Array  # the size of each entry: now, or at the start
    unit: Array  # that, or the distance travelled if it is larger
    radius: Array


class ZeroSearch(NamedTuple):
    near: Array  # a zero is in the neighbourhood
    far: Array  # there is none for a long way around it
    significant: Array  # the entries of the field that no rounding of the parameters could explain
    flat: Array  # the entries that are zero throughout the neighbourhood


class _Solver(NamedTuple):
    """Conjugate gradients in the coordinates of `unit`, with the first residual scaled to 1."""

    step: Array
    residual: Array
    direction: Array
    running: Array


class _Problem(NamedTuple):
    around: Neighbourhood
    value: Array
    noise: Array
    scale: Array


def perturbed(point: Array, sizes: Array, share: float, phase: float = 0.0) -> Array:
    """Each entry moved by up to that `share` of its size. The shares are irregular, so that they do not cancel."""
    wave = arrays.namespace(point).cos(2.4 * arrays.namespace(point).arange(point.shape[1], dtype=point.dtype) + phase)
    return point + sizes * (share / 2 * (wave + wave / abs(wave)))


def find_zero(field: Field, cells: Cells, around: Neighbourhood, near: float, epsilon: float) -> ZeroSearch:
    """Where the zero of `field` is. `near` is the relative radius, as in `outcomes`."""
    h = _DIFFERENCE_STEP * near
    value, *nearby = (field(cells, point) for point in (around.center, *_perturbed_points(around, h)))
    problem, solver, significant, flat = _begin(around, value, nearby, _ROUNDING_ULPS * epsilon / h)
    for _ in range(min(_MOST_ITERATIONS, value.shape[1] + 1)):
        if not (rows := cells.select(solver.running)).count:
            break
        part, part_solver = arrays.take((problem, solver), rows.index)
        there = field(cells.take(rows), _ahead(part.around, part_solver.direction, h))
        solver = arrays.put(solver, rows.index, _iterate(part, part_solver, there, h))
    is_near, is_far, doubtful, point = _distance(problem, solver.step)
    if (rows := cells.select(doubtful)).count:
        part, point = arrays.take((problem, point), rows.index)
        is_near = arrays.put(is_near, rows.index, _has_fallen(part, field(cells.take(rows), point)))
    return ZeroSearch(is_near, is_far, significant, flat)


@blockwise
def _perturbed_points(around: Neighbourhood, h: float) -> tuple[Array, Array]:
    return perturbed(around.center, abs(around.center), h), perturbed(around.center, around.extent, h, phase=1.0)


@blockwise
def _begin(
    around: Neighbourhood, value: Array, nearby: list[Array], share: float
) -> tuple[_Problem, _Solver, Array, Array]:
    xp, size = arrays.namespace(value), abs(value)
    relative, absolute = (abs(other - value) for other in nearby)
    # This is the backward error of Oettli and Prager, with |H||x| from the two perturbations.
    noise = share * xp.maximum(relative, absolute)
    residual = xp.where(size > noise, -value * around.unit, 0)
    scale = largest(residual)
    running = scale != 0
    scale = xp.where(running, scale, 1)[:, None]
    solver = _Solver(xp.zeros_like(residual), residual / scale, residual / scale, running)
    return _Problem(around, value, noise, scale), solver, size > relative, (size == 0) & (noise == 0)


@blockwise
def _ahead(around: Neighbourhood, direction: Array, h: float) -> Array:
    return around.center + direction * around.unit * (h / largest(direction))[:, None]


@blockwise
def _iterate(problem: _Problem, solver: _Solver, there: Array, h: float) -> _Solver:
    (around, value, noise, scale), (step, residual, direction, _), xp = problem, solver, arrays.namespace(there)
    product = (there - value) * around.unit / scale * (largest(direction) / h)[:, None]
    square, curvature = (residual**2).sum(1), (direction * product).sum(1)
    length = xp.where(curvature > 0, square / curvature, np.inf)[:, None]
    step, residual = xp.where(direction == 0, step, step + length * direction), residual - length * product
    direction = residual + ((residual**2).sum(1) / square)[:, None] * direction
    unresolved = (abs(residual) * scale > noise * around.unit).any(1)
    return _Solver(step, residual, direction, unresolved & (abs(step) * around.unit <= _FAR * around.radius).all(1))


@blockwise
def _distance(problem: _Problem, step: Array) -> tuple[Array, Array, Array, Array]:
    """Which runs are at a zero already, which are far from one, which may be near one, and where that would be."""
    around = problem.around
    move = step * around.unit
    at_zero = (abs(problem.value) <= problem.noise).all(1)
    is_far = (abs(move) > _FAR * around.radius).any(1)
    return at_zero, is_far, ~at_zero & (abs(move) <= around.radius).all(1), around.center + move


@blockwise
def _has_fallen(problem: _Problem, there: Array) -> Array:
    goal = _REDUCTION * largest(problem.value * problem.around.unit * (abs(problem.value) > problem.noise))
    return ((abs(there) <= problem.noise) | (abs(there) * problem.around.unit <= goal[:, None])).all(1)
