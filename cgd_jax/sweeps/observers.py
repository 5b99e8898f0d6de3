"""What a sweep records of each run, besides its outcome."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from jax import lax

from cgd_jax._core.checks import as_count
from cgd_jax._core.jax_internals import is_key
from cgd_jax._core.precision import widen
from cgd_jax.run import PyTree, Run

Reading = Callable[[Run], Any]

_LARGE_GRID = 2**10  # cells


@runtime_checkable
class Observer(Protocol):
    """Anything that watches each step of a run in a sweep, with a state of its own.

    Its three methods are JAX functions. `needs_whole_run` says whether a run that has come to rest, or to a
    cycle, must still take all its steps. Divergence ends a run either way.

    Example:
        >>> import jax.numpy as jnp, optax, cgd_jax
        >>> class NegativeSteps:
        ...     needs_whole_run = True
        ...     def init(self, run, steps): return jnp.int32(0)
        ...     def update(self, count, run): return count + (run.params < 0)
        ...     def result(self, count, run): return count
        >>> make_run = lambda eta: cgd_jax.Run(lambda x: x**2, 1.0, optax.sgd(eta))
        >>> cgd_jax.sweep(make_run, {"eta": [0.25, 1.0]}, 10, observe={"n": NegativeSteps()}).n.values.tolist()
        [0, 5]
    """

    @property
    def needs_whole_run(self) -> bool: ...

    def init(self, run: Run, steps: jax.Array) -> PyTree:
        """The state at the start of a `run` that will take at most `steps` steps."""
        ...

    def update(self, state: PyTree, run: Run) -> PyTree:
        """The state once it has seen `run`, which is about to take a step."""
        ...

    def result(self, state: PyTree, run: Run) -> jax.Array:
        """The output, as one array, for a `run` that stops here."""
        ...


@dataclasses.dataclass(frozen=True)
class Final:
    """Record `read(run)` where the run stops. A bare function in `observe` means the same.

    Example:
        >>> import optax, cgd_jax
        >>> def x(run): return run.params
        >>> observe = {"x": x, "low": cgd_jax.Min(x), "path": cgd_jax.History(x, every=2)}
        >>> make_run = lambda eta: cgd_jax.Run(lambda x: x**2, 1.0, optax.sgd(eta))
        >>> cell = cgd_jax.sweep(make_run, {"eta": [0.75]}, steps=4, observe=observe).sel(eta=0.75)
        >>> float(cell.x), float(cell.low), cell.path.values.tolist()
        (0.0625, -0.5, [1.0, 0.25, 0.0625])
    """

    read: Reading
    needs_whole_run = False

    def init(self, run: Run, steps: jax.Array) -> PyTree:
        return None

    def update(self, state: PyTree, run: Run) -> PyTree:
        return None

    def result(self, state: PyTree, run: Run) -> jax.Array:
        return self.read(run)

    def _value(self, run: Run) -> jax.Array:
        return widen(one_array(self.read(run)))

    def _filled(self, run: Run, value: float) -> jax.Array:
        return jnp.full_like(jax.eval_shape(lambda: self._value(run)), value)


class Max(Final):
    """Record the largest `read(run)` over every step, the start included."""

    def init(self, run: Run, steps: jax.Array) -> PyTree:
        return self._filled(run, -jnp.inf)

    def update(self, state: PyTree, run: Run) -> PyTree:
        return jnp.maximum(state, self._value(run))

    def result(self, state: PyTree, run: Run) -> jax.Array:
        return self.update(state, run)


class Min(Max):
    """Record the smallest `read(run)` over every step, the start included."""

    def init(self, run: Run, steps: jax.Array) -> PyTree:
        return self._filled(run, jnp.inf)

    def update(self, state: PyTree, run: Run) -> PyTree:
        return jnp.minimum(state, self._value(run))


class Mean(Final):
    """Record the mean of `read(run)` over every step, the start included. Only divergence then stops a run early."""

    needs_whole_run = True

    def init(self, run: Run, steps: jax.Array) -> PyTree:
        return (self._filled(run, 0),) * 2 + (jnp.int32(0),)

    def update(self, state: PyTree, run: Run) -> PyTree:
        # Kahan's sum: a plain float32 one is 1% off after a million steps.
        total, lost, count = state
        term = self._value(run) - lost
        return total + term, (total + term - total) - term, count + 1

    def result(self, state: PyTree, run: Run) -> jax.Array:
        total, _, count = self.update(state, run)
        return total / count.astype(total.dtype)


class _LatestRows(NamedTuple):
    ring: jax.Array
    steps_seen: jax.Array


@dataclasses.dataclass(frozen=True)
class History(Final):
    """Record `read(run)` at steps 0, `every`, 2·`every`, …. Only divergence then stops a run early, and leaves NaN."""

    every: int = 1
    needs_whole_run = True
    _ring_bytes = 2**12

    def __post_init__(self) -> None:
        object.__setattr__(self, "every", as_count("every", self.every))

    def init(self, run: Run, steps: jax.Array) -> PyTree:
        # A short ring buffer, which the engine empties. The whole history would be copied in every round.
        row = self._filled(run, 0)
        rows = max(1, self._ring_bytes // max(1, row.nbytes))
        return _LatestRows(jnp.broadcast_to(row, (rows, *row.shape)), jnp.int32(0))

    def update(self, state: PyTree, run: Run) -> PyTree:
        ring, count = state
        index = count // self.every % len(ring)
        if self.every == 1:
            row = self._value(run)
        else:
            held = lax.dynamic_index_in_dim(ring, index, keepdims=False)
            row = lax.cond(count % self.every == 0, lambda: self._value(run), lambda: held)
        return _LatestRows(lax.dynamic_update_index_in_dim(ring, row, index, 0), count + 1)

    def result(self, state: PyTree, run: Run) -> jax.Array:
        return self._value(run)


class _ShortRingHistory(History):
    _ring_bytes = 2**9


def for_grid(observers: Mapping[str, Observer], cells: int) -> dict[str, Observer]:
    """The same observers. On a large grid, copying each run's ring buffer costs more than further launches do."""
    return {
        name: _ShortRingHistory(each.read, each.every) if type(each) is History and cells >= _LARGE_GRID else each
        for name, each in observers.items()
    }


def read_observers(observe: Mapping[str, Any] | None, taken: Collection[str]) -> dict[str, Observer]:
    """`observe` with an observer for every name, none of which may be `taken`."""
    if not isinstance(observe, Mapping | None) or not all(isinstance(name, str) for name in observe or {}):
        raise TypeError(f'observe must map names to functions, as in {{"x": lambda run: run.params}}, got {observe!r}.')
    observers: dict[str, Any] = {}
    for name, observer in (observe or {}).items():
        if name in taken:
            raise ValueError(f"observe[{name!r}] has the name of an axis or of another output. Rename it.")
        if isinstance(observer, type) or not (isinstance(observer, Observer) or callable(observer)):
            raise TypeError(f"observe[{name!r}] must be a function of the Run, or an observer, got {observer!r}.")
        observers[name] = observer if isinstance(observer, Observer) else Final(observer)
    return observers


def one_array(value: Any) -> jax.Array:
    """What an observer has read, which must be one array of numbers."""
    if not (hasattr(value, "dtype") or isinstance(value, int | float)) or is_key(value):
        kind = "random key" if is_key(value) else type(value).__name__
        raise TypeError(f"An observer must return one array of numbers, got a {kind}. Give each array a name.")
    return jnp.asarray(value)


def own_dims(name: str, rank: int) -> list[str]:
    """Names for the dimensions of an observed array."""
    return [f"{name}_dim_{axis}" for axis in range(rank)]
