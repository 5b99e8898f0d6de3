"""What a sweep records of each run, besides its outcome."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from cgd_jax.run import PyTree, Run
from cgd_jax.sweeps.grid import check_steps

Reading = Callable[[Run], Any]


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

    def begin(self, shape: jax.ShapeDtypeStruct, steps: int) -> PyTree:
        """The record before any step."""
        return None

    def add(self, record: PyTree, read: Callable[[], jax.Array], step: jax.Array) -> PyTree:
        """The record once it has seen the run after `step` steps."""
        return None

    def end(self, record: PyTree, value: jax.Array, step: jax.Array) -> jax.Array:
        """The result for a run that stops at `step`, where it reads `value`."""
        return value


class Max(Final):
    """Record the largest `read(run)` over every step, the start included."""

    def begin(self, shape: jax.ShapeDtypeStruct, steps: int) -> PyTree:
        return jnp.full(shape.shape, -jnp.inf, _floating(shape))

    def add(self, record: PyTree, read: Callable[[], jax.Array], step: jax.Array) -> PyTree:
        return jnp.maximum(record, read())

    def end(self, record: PyTree, value: jax.Array, step: jax.Array) -> jax.Array:
        return self.add(record, lambda: value, step)


class Min(Max):
    """Record the smallest `read(run)` over every step, the start included."""

    def begin(self, shape: jax.ShapeDtypeStruct, steps: int) -> PyTree:
        return -super().begin(shape, steps)

    def add(self, record: PyTree, read: Callable[[], jax.Array], step: jax.Array) -> PyTree:
        return jnp.minimum(record, read())


class Mean(Final):
    """Record the mean of `read(run)` over every step, the start included. Only divergence then stops a run early."""

    def begin(self, shape: jax.ShapeDtypeStruct, steps: int) -> PyTree:
        return jnp.zeros(shape.shape, _floating(shape)), jnp.zeros(shape.shape, _floating(shape))

    def add(self, record: PyTree, read: Callable[[], jax.Array], step: jax.Array) -> PyTree:
        # Kahan's sum: a plain float32 one is 1% off after a million steps.
        total, lost = record
        term = read() - lost
        return total + term, (total + term - total) - term

    def end(self, record: PyTree, value: jax.Array, step: jax.Array) -> jax.Array:
        total, _ = self.add(record, lambda: value, step)
        return total / (step + 1).astype(total.dtype)


@dataclasses.dataclass(frozen=True)
class History(Final):
    """Record `read(run)` at steps 0, `every`, 2·`every`, …. Only divergence then stops a run early, and leaves NaN."""

    every: int = 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "every", check_steps(self.every, "every", least=1))

    def begin(self, shape: jax.ShapeDtypeStruct, steps: int) -> PyTree:
        # The extra row takes the writes of the steps in between, which keeps every write in place.
        return jnp.full((steps // self.every + 2, *shape.shape), jnp.nan, _floating(shape))

    def add(self, record: PyTree, read: Callable[[], jax.Array], step: jax.Array) -> PyTree:
        due = step % self.every == 0
        value = lax.cond(due, lambda: read().astype(record.dtype), lambda: jnp.zeros(record.shape[1:], record.dtype))
        return lax.dynamic_update_index_in_dim(record, value, jnp.where(due, step // self.every, len(record) - 1), 0)

    def end(self, record: PyTree, value: jax.Array, step: jax.Array) -> jax.Array:
        return self.add(record, lambda: value, step)[:-1]


def read_observers(observe: Mapping[str, Any] | None, taken: Collection[str]) -> dict[str, Final]:
    """`observe` with an observer for every name, none of which may be `taken`."""
    if not isinstance(observe, Mapping | None):
        raise TypeError(f'observe must map names to functions, as in {{"x": lambda run: run.params}}, got {observe!r}.')
    observers = {}
    for name, observer in (observe or {}).items():
        if name in taken:
            raise ValueError(f"observe[{name!r}] has the name of an axis or of another output. Rename it.")
        if not (isinstance(observer, Final) or callable(observer)):
            raise TypeError(f"observe[{name!r}] must be a function of the Run, or an observer, got {observer!r}.")
        observers[name] = observer if isinstance(observer, Final) else Final(observer)
    return observers


def read_array(name: str, read: Reading, run: Run) -> jax.Array:
    """`read(run)`, which must be one array."""
    value = read(run)
    if not (hasattr(value, "dtype") or isinstance(value, int | float)):
        raise TypeError(f"observe[{name!r}] must return one array, got a {type(value).__name__}. Give each a name.")
    return jnp.asarray(value)


def own_dims(name: str, rank: int) -> list[str]:
    """Names for the dimensions of an observed array."""
    return [f"{name}_dim_{axis}" for axis in range(rank)]


def _floating(shape: jax.ShapeDtypeStruct) -> Any:
    return jnp.promote_types(shape.dtype, jnp.float32)
