"""`find_boundary`: where along one axis runs begin to fail, at every point of a grid."""

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from cgd_jax._core.checks import as_count, warn_inconclusive
from cgd_jax.run import Run
from cgd_jax.sweeps.criteria import Test, read_criterion
from cgd_jax.sweeps.engine import hosts
from cgd_jax.sweeps.grid import read_axes, read_axis, traced_values
from cgd_jax.sweeps.labels import with_words
from cgd_jax.sweeps.outcomes import Outcome
from cgd_jax.sweeps.sweeping import Sweeper

if TYPE_CHECKING:
    import xarray as xr

_RESULTS = ("low", "high", "passes_below", "crossings", "failure")
_WIDE_RANGE = 30  # A range whose ends differ by this factor is scanned on a logarithmic scale.


class _Bracket(NamedTuple):
    low: np.ndarray
    high: np.ndarray
    passes_below: np.ndarray
    failure: np.ndarray  # the outcome at the end that fails


@hosts.together()
def find_boundary(
    make_run: Callable[..., Run],
    axis: str,
    bounds: tuple[float, float],
    steps: int,
    *,
    grid: Mapping[str, Any] | None = None,
    passes: Literal["converged", "bounded", "trained"] | Test = "converged",
    observe: Mapping[str, Any] | None = None,
    tol: float = 1e-3,
    scan: int = 32,
    progress: bool | None = None,
) -> "xr.Dataset":
    """Bracket the value of `axis` at which runs begin to fail, at every point of `grid` at once.

    Outcomes can interleave, so it first scans the range, and then bisects the lowest step from a pass to a
    failure. If there is none, it takes a step from failure to pass, unless those runs were only undecided.

    Args:
        make_run: As for `sweep`. It takes `axis` as a traced float, and a keyword for each axis of `grid`.
        axis: The name of the setting to search.
        bounds: Its lowest and highest value.
        steps: The most steps that a run takes. Near a boundary runs are slow, so too few steps move it.
        grid: Further axes, as for `sweep`.
        passes: What a run must do. "bounded" is any run that has not diverged. "trained", for networks and
            minibatches, is any whose loss fell by 90% of the largest fall in the scan at its point. Or give a
            function from a sweep's result to booleans, such as `lambda result: result.loss < 0.1`.
        observe: Further outputs for that function, as for `sweep`.
        tol: The width of a bracket, relative to the smaller of its value and the range.
        scan: How many values the scan tries: evenly spaced, or in even ratios if the bounds are positive and
            differ 30-fold. A range of failures that is narrower than their spacing can be missed.
        progress: Whether to show a progress bar. By default one appears after two seconds.

    Returns:
        A dataset over the grid. `low` and `high` are the bracket, or NaN if the range holds no boundary.
        `passes_below` says whether the runs at `low` pass, or without a bracket whether any does. `crossings`
        counts the changes that the scan saw, after any first runs that were too slow. Any count but one comes
        with an `InconclusiveWarning`. `failure` is the `Outcome` of the run that failed at the bracket. If it is
        `undecided` where runs must converge, more steps may move the boundary. The attribute `runs` counts the runs
        at each point.

    Example:
        >>> import optax, cgd_jax
        >>> def make_run(eta, curvature):
        ...     return cgd_jax.Run(lambda x: curvature * x**2 / 2, 1.0, optax.sgd(eta))
        >>> found = cgd_jax.find_boundary(make_run, "eta", (0.01, 3), 10_000, grid={"curvature": [1, 4]})
        >>> found.low.values.round(2).tolist(), found.crossings.values.tolist()
        ([2.0, 0.5], [1, 1])
    """
    import xarray as xr

    axes, criterion = read_axes(grid) if grid else {}, read_criterion(passes)
    if clashes := [name for name in axes if name in (axis, *_RESULTS)]:
        raise ValueError(f"The grid's axis {clashes[0]!r} is the one to search, or has the name of a result.")
    if not 0 < tol < 1:
        raise ValueError(f"tol must be between 0 and 1, got {tol!r}.")
    observe = {**(observe or {}), **criterion.observe}
    run = functools.partial(Sweeper(make_run, steps, observe).run, progress=progress)

    scanned = axes | {axis: read_axis(axis, _scan_values(bounds, as_count("scan", scan, least=2)))}
    values = traced_values(scanned[axis].labels)
    result = run(scanned)
    test = criterion.test_for(result, axis)
    passed = _apply(test, result, list(scanned))
    outcomes = result["outcome"].values
    index, found, crossings = _first_crossing(passed, (outcomes == Outcome.undecided) & criterion.needs_time)
    passes_below = np.where(found, _at(passed, index), passed.any(-1))
    quickest = values[result["steps"].values.argmin(-1)]
    runs = len(values)

    def try_at(points: np.ndarray, is_wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where no run is wanted, it repeats the one that ended first in the scan."""
        nonlocal runs
        runs += 1
        tried = run(axes, {axis: np.where(is_wanted, points, quickest).astype(values.dtype)})
        return _apply(test, tried, list(axes)), tried["outcome"].values

    failing_end = index + (passes_below & found)
    bracket = _Bracket(values[index], values[index + 1], passes_below, _at(outcomes, failing_end))
    while (wide := found & _is_wide(bracket, values, tol)).any():
        bracket = _halved(bracket, wide, try_at, criterion.doubts_undecided)

    _explain_gaps(axis, found, crossings, passes_below)
    low, high = (np.where(found, end, np.nan).astype(float) for end in (bracket.low, bracket.high))
    failure = np.where(found, bracket.failure, Outcome.undecided).astype(np.int8)
    columns = low, high, passes_below, crossings, failure
    variables = {name: xr.Variable(list(axes), column) for name, column in zip(_RESULTS, columns, strict=True)}
    variables["failure"].attrs = Outcome.attributes()
    coords = {name: each.labels for name, each in axes.items()}
    attrs = {"axis": axis, "runs": runs, "max_steps": result.attrs["max_steps"]}
    return with_words(xr.Dataset(variables, coords, attrs))


def _is_wide(bracket: _Bracket, scanned: np.ndarray, tol: float) -> np.ndarray:
    low, high, span = bracket.low, bracket.high, scanned[-1] - scanned[0]
    # A boundary at zero has no size of its own to be measured against.
    size = np.clip(np.minimum(abs(low), abs(high)), tol * span * (scanned[0] <= 0), span)
    middle = low / 2 + high / 2
    return (high - low > tol * size) & (low < middle) & (middle < high)


def _halved(bracket: _Bracket, wide: np.ndarray, try_at: Callable[..., Any], doubts_undecided: bool) -> _Bracket:
    """One step of bisection, at the points where the bracket is `wide`."""
    low, high, passes_below, failure = bracket
    middle = low / 2 + high / 2
    passed, outcome = try_at(middle, wide)
    if doubts_undecided and (doubtful := wide & (outcome == Outcome.undecided)).any():
        # Rounding leaves a few runs undecided among those that converge. One nearer the failing end tells them apart.
        nearby = middle + (np.where(passes_below, high, low) - middle) / 4
        overruled = doubtful & try_at(nearby, doubtful)[0]
        middle = np.where(overruled, nearby, middle)
        passed = passed | overruled
    like_low = passed == passes_below
    low = np.where(wide & like_low, middle, low)
    high = np.where(wide & ~like_low, middle, high)
    return _Bracket(low, high, passes_below, np.where(wide & ~passed, outcome, failure))


def _at(scan: np.ndarray, index: np.ndarray) -> np.ndarray:
    return np.take_along_axis(scan, np.asarray(index)[..., None], -1)[..., 0]


def _explain_gaps(axis: str, found: np.ndarray, crossings: np.ndarray, passes_below: np.ndarray) -> None:
    """One warning for all the points at which there is no single boundary."""
    gaps = {
        "no run fails above one that passes. Raise the upper bound": ~found & passes_below,
        "no run passes. Change the bounds or `steps`, or for a network use passes='trained'": ~found & ~passes_below,
        "runs pass and fail in turn, and the bracket is of the first failure. See `crossings`": crossings > 1,
    }
    if texts := [f"At {points.sum()} of {found.size} points, {text}." for text, points in gaps.items() if points.any()]:
        warn_inconclusive(f"There is no single boundary along {axis}. {' '.join(texts)}")


def _scan_values(bounds: tuple[float, float], count: int) -> np.ndarray:
    if np.shape(bounds) != (2,) or not -np.inf < bounds[0] < bounds[1] < np.inf:
        raise ValueError(f"bounds must be a finite low and a higher high, got {bounds!r}.")
    low, high = map(float, bounds)
    return (np.geomspace if 0 < low <= high / _WIDE_RANGE else np.linspace)(low, high, count)


def _apply(test: Test, result: "xr.Dataset", dims: list[str]) -> np.ndarray:
    passed = test(result)
    if getattr(passed, "dtype", None) != np.bool_ or set(getattr(passed, "dims", [None])) != set(dims):
        raise TypeError("passes must return a DataArray with one boolean for each run, such as `result.loss < 0.1`.")
    return passed.transpose(*dims).values


def _first_crossing(passed: np.ndarray, slow: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The position in the scan of the step to bisect, whether there is one, and the number of crossings."""
    fails = passed[..., :-1] & ~passed[..., 1:]
    recovers = ~passed[..., :-1] & passed[..., 1:]
    # Small rates fail for want of steps. So does any start of the range that a pass and then a failure follow.
    first_pass = recovers & (np.cumsum(passed[..., :-1], -1) == 0)
    too_slow = first_pass & (fails.any(-1, keepdims=True) | (slow | passed).all(-1, keepdims=True))
    changes = fails | (recovers & ~too_slow)
    return changes.argmax(-1), changes.any(-1), changes.sum(-1)
