"""One optimiser step as a map on a vector: the parameters, then the state that the step can change."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike

from cgd_jax.curvature.traced_loss import full_precision
from cgd_jax.run import PyTree, Run, take_step
from cgd_jax.stability.linearization import Field, Precision, probe


class StepMap:
    """The step of `make_run(*settings)`, compiled once for all values of the settings.

    Attributes:
        objection: Why the step is not one fixed map of its floating-point state, or None if it is.
        adaptive: Whether the state keeps statistics of the gradient's size, as RMSProp's does.
    """

    def __init__(self, make_run: Callable[..., Run], settings: tuple, precision: Precision, jit: bool = True) -> None:
        self._make_run, self.precision, self._settings = make_run, precision, settings
        self._linearize = jax.jit(self._trace) if jit else self._trace
        self._first_parameter = jax.jit(self._trace_first_parameter) if jit else self._trace_first_parameter
        shapes = jax.eval_shape(lambda: _split(make_run(*settings))[0])
        self._dtype = np.result_type(*(leaf.dtype for leaf in shapes))
        sizes = [leaf.size for leaf in shapes if leaf.size]
        self._leaves = [slice(end - size, end) for size, end in zip(sizes, np.cumsum(sizes), strict=True)]

        # Away from the point, a leaf that only rests there (momentum) differs from one that never moves.
        direction = probe(sum(sizes))
        along_params = np.where(np.arange(sum(sizes)) < precision.count, direction, 0.0)
        away = 1e-3 * precision.magnitude * along_params
        change, slope, advancing = self._call(away, direction, settings)
        response = self._call(away, along_params, settings)[1]
        self._response = self._call(0 * away, along_params, settings)[1]
        self._state = [leaf for leaf in self._leaves if leaf.start >= precision.count]
        self._free = np.ones(sum(sizes), bool)
        for leaf in self._state:
            self._free[leaf] = change[leaf].any() or slope[leaf].any() or response[leaf].any()
        self.size = int(self._free.sum())
        self.adaptive = any(response[leaf].any() and not self._response[leaf].any() for leaf in self._state)
        self.objection = self._find_objection(advancing, min(leaf.dtype.itemsize for leaf in shapes))

    def field(self, *settings: Any) -> Field:
        """The step's change to its state, at these settings. Constant state is left out."""

        def evaluate(offset: np.ndarray, tangent: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            change, slope, _ = self._call(self._pad(offset), self._pad(tangent), settings)
            return (change, slope) if self.size == len(change) else (change[self._free], slope[self._free])

        return Field(evaluate, self._units, self.precision, discrete=True)

    def first_parameter(self, *settings: Any) -> np.ndarray:
        """The part of the field's Jacobian that joins the first parameter and its entry in each buffer."""
        return np.asarray(self._first_parameter(settings), float)

    def _trace_first_parameter(self, settings: tuple) -> jax.Array:
        # Compiled, this computes the few entries that are kept and not the whole step.
        entries, size = np.flatnonzero(self._free)[:: self.precision.count].tolist(), len(self._free)
        zero = jnp.zeros(size, self._dtype)
        columns = [self._trace(zero, jax.nn.one_hot(i, size, dtype=self._dtype), settings)[1] for i in entries]
        return jnp.array([[column[i] for column in columns] for i in entries])

    @functools.cached_property
    def _units(self) -> np.ndarray:
        """For each leaf of the state, how far a unit error in the parameters moves it."""
        responses = [np.abs(self._response[leaf]).max() for leaf in self._state]
        usable = [response for response in responses if 0 < response < np.inf]
        units = np.ones(len(self._free))
        for leaf, response in zip(self._state, responses, strict=True):
            # A power of two, so that changing units rounds nothing.
            units[leaf] = 2 ** np.ceil(np.log2(response if response in usable else min(usable, default=1.0)))
        return units[self._free]

    def _pad(self, vector: np.ndarray) -> np.ndarray:
        if self.size == len(self._free):
            return vector
        padded = np.zeros(len(self._free))
        padded[self._free] = vector
        return padded

    def _call(self, offset: np.ndarray, tangent: np.ndarray, settings: tuple) -> tuple[np.ndarray, ...]:
        change, slope, advancing = self._linearize(offset.astype(self._dtype), tangent.astype(self._dtype), settings)
        return np.asarray(change, float), np.asarray(slope, float), np.asarray(advancing, bool)

    def _trace(self, offset: ArrayLike, tangent: ArrayLike, settings: tuple) -> tuple[Any, Any, Any]:
        run = _settle_flags(self._make_run(*settings))
        numbers, counters = _split(run)
        point, unravel = ravel_pytree(numbers)

        def change(flat: jax.Array) -> tuple[jax.Array, list[jax.Array]]:
            changes, new_counters = _changes(_join(run, unravel(flat), counters))
            return ravel_pytree(changes)[0], [jnp.any(a != b) for a, b in zip(counters, new_counters, strict=True)]

        with full_precision():
            return jax.jvp(change, (point + offset,), (jnp.asarray(tangent),), has_aux=True)

    def _find_objection(self, advancing: np.ndarray, least_bytes: int) -> str | None:
        if least_bytes < 4:
            return "The optimiser rounds its state to half precision, which swamps a Jacobian. Ask with float32 state."
        if advancing.any() and self._reads(advancing, loss=False):
            return (
                "The update changes with a step counter or a random key (a schedule, bias correction, "
                "accumulation or noise), so one step's Jacobian says nothing about the next."
            )
        if self._reads(np.zeros_like(advancing), loss=True):
            return "The optimiser chooses its step from the loss's value, so the step is not one smooth map."
        return None

    def _reads(self, chosen: np.ndarray, loss: bool) -> bool:
        """Can the chosen counters, or the loss's value, affect anything but themselves?

        Trying values would miss a schedule that changes at step 10,000. `vmap` knows the answer for all
        values: it refuses to leave an output unbatched if a batched input reaches it.
        """

        def unaffected(index: jax.Array) -> PyTree:
            run = _settle_flags(self._make_run(*self._settings))
            numbers, counters = _split(run)
            counters = [jnp.stack([x, x])[index] if on else x for x, on in zip(counters, chosen, strict=True)]
            moved = _join(run, numbers, counters)
            if loss:
                moved = dataclasses.replace(moved, loss_fn=lambda params: run.loss_fn(params) + index)
            changes, counters = _changes(moved)
            return changes, [x for x, on in zip(counters, chosen, strict=True) if not on]

        try:
            jax.eval_shape(jax.vmap(unaffected, out_axes=None), jax.ShapeDtypeStruct((2,), np.int32))
        except ValueError:
            return True
        return False


def _is_number(leaf: Any) -> bool:
    return jnp.issubdtype(jnp.result_type(leaf), jnp.floating)


def _split(run: Run) -> tuple[list[jax.Array], list[jax.Array]]:
    """The run's floating-point leaves, parameters first, and the rest: counters, flags and keys."""
    leaves = [jnp.asarray(leaf) for leaf in jax.tree.leaves((run.params, run.opt_state))]
    return [leaf for leaf in leaves if _is_number(leaf)], [leaf for leaf in leaves if not _is_number(leaf)]


def _join(run: Run, numbers: list[jax.Array], counters: list[jax.Array]) -> Run:
    numbers_left, counters_left = iter(numbers), iter(counters)
    params, opt_state = jax.tree.map(
        lambda leaf: next(numbers_left if _is_number(leaf) else counters_left), (run.params, run.opt_state)
    )
    return dataclasses.replace(run, params=params, opt_state=opt_state)


def _settle_flags(run: Run) -> Run:
    """`run` with its boolean state as it is after a step. Optimistic descent treats only its first step specially."""
    if not any(jnp.result_type(leaf) == np.bool for leaf in jax.tree.leaves(run.opt_state)):
        return run
    after = take_step(run).run.opt_state
    state = jax.tree.map(lambda old, new: new if jnp.result_type(old) == np.bool else old, run.opt_state, after)
    return dataclasses.replace(run, opt_state=state)


def _changes(run: Run) -> tuple[list[jax.Array], list[jax.Array]]:
    """What a step adds to each floating-point leaf, and the new counters."""
    # Subtracting the old parameters from the new would round a small update away, so it is kept as state.
    keep_update = optax.GradientTransformation(lambda params: (), lambda updates, state, params=None: (updates,) * 2)
    recording = dataclasses.replace(
        run, optimizer=optax.chain(run.optimizer, keep_update), opt_state=(run.opt_state, ())
    )
    opt_state, updates = take_step(recording).run.opt_state
    after, counters = _split(dataclasses.replace(run, params=updates, opt_state=opt_state))
    before, count = _split(run)[0], len(jax.tree.leaves(updates))
    return after[:count] + [new - old for new, old in zip(after[count:], before[count:], strict=True)], counters
