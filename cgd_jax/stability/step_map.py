"""One optimiser step as a map on a vector: the parameters, then the state that the step can change."""

import contextlib
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from optax.tree import add, sub, zeros_like

from cgd_jax._core.linear_step import Linearized, floats, is_float, linearize_step, with_floats
from cgd_jax._core.precision import full_precision
from cgd_jax._core.tracing import Traced, trace
from cgd_jax._core.trees import flatten, unflatten
from cgd_jax.curvature.products import with_true_second_derivative
from cgd_jax.run import Run
from cgd_jax.stability.fields import Precision, VectorField, generic_vector
from cgd_jax.stability.traced_run import TracedRun, needs


class StepMap:
    """`period` steps of `make_run(*settings)`, compiled once for all values of the settings.

    State that cannot reach an update, such as a monitor's, is no part of it.

    Attributes:
        objection: Why the step is not one fixed map of its floating-point state, or None if it is.
        apply: `apply(function, settings, *args)` is `function(start, *args)` for the `TracedRun` at these settings.
            It is compiled once for each hashable `function`.
    """

    def __init__(self, make_run: Callable[..., Run], settings: tuple, precision: Precision, period: int = 1) -> None:
        self.precision, self._linearize = precision, _Linearize(period)
        start, self.apply = _traced_at_any_settings(make_run, settings)
        shapes = jax.tree.leaves(start.variables())
        self.dtype = np.result_type(*(leaf.dtype for leaf in shapes))
        edges = np.cumsum([0] + [leaf.size for leaf in shapes if leaf.size])
        self._state = [slice(*ends) for ends in itertools.pairwise(edges) if ends[0] >= precision.count]

        # Away from the point, a leaf that only rests there (momentum) differs from one that never moves.
        direction = generic_vector(edges[-1])
        along_params = np.where(np.arange(edges[-1]) < precision.count, direction, 0.0)
        away = 1e-3 * precision.magnitude * along_params
        change, slope, advancing = self._call(away, direction, settings)
        response = self._call(away, along_params, settings)[1]
        self._response = self._call(0 * away, along_params, settings)[1]
        self._free = np.ones(edges[-1], bool)
        for leaf in self._state:
            self._free[leaf] = change[leaf].any() or slope[leaf].any() or response[leaf].any()
        self.size = int(self._free.sum())
        self.objection = _why_not_autonomous(start.update, bool(advancing.any()))

    def field(self, *settings: Any) -> VectorField:
        """The step's change to its state, at these settings. Constant state is left out."""

        def evaluate(offset: np.ndarray, tangent: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            change, slope, _ = self._call(self._pad(offset), self._pad(tangent), settings)
            return (change, slope) if self.size == len(change) else (change[self._free], slope[self._free])

        return VectorField(evaluate, self._units, self.precision, discrete=True)

    def first_parameter(self, *settings: Any) -> np.ndarray:
        """The part of the field's Jacobian that joins the first parameter and its entry in each buffer."""
        entries = tuple(np.flatnonzero(self._free)[:: self.precision.count].tolist())
        return np.asarray(self.apply(_JacobianEntries(entries), settings), float)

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
        vectors = offset.astype(self.dtype), tangent.astype(self.dtype)
        change, slope, advancing = self.apply(self._linearize, settings, *vectors)
        return np.asarray(change, float), np.asarray(slope, float), np.asarray(advancing, bool)


def _traced_at_any_settings(make_run: Callable[..., Run], settings: tuple) -> tuple[TracedRun, Callable[..., Any]]:
    """The run at these settings, or only its shapes, and `StepMap.apply`."""
    with contextlib.suppress(jax.errors.JAXTypeError):
        program, constants = trace(lambda *settings: _trace_run(make_run(*settings)), *settings)
        start, constants = program.out_shapes, jax.device_put(constants)
        if not (start.loss.has_hidden_rule or start.update.has_hidden_rule):
            return start, lambda function, settings, *args: _compiled(function, program, constants, settings, *args)
    # `make_run` needs Python numbers, for `if` or `math.sqrt`, or a custom derivative may close over a setting.
    traced_at = functools.cache(lambda *settings: _trace_run(make_run(*settings)))
    return traced_at(*settings), lambda function, settings, *args: function(traced_at(*settings), *args)


def _trace_run(run: Run) -> TracedRun:
    start = TracedRun.of(run)
    if not any(leaf.dtype == np.bool for leaf in start.point.state):
        return start
    # Flags are taken as they are after a step. Optimistic descent treats only its first step specially.
    after = start.update(start.evaluated().point)[1]
    state = [new if old.dtype == np.bool else old for old, new in zip(start.point.state, after, strict=True)]
    return start._replace(point=start.point._replace(state=state))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _compiled(function: Callable[..., Any], program: Traced, constants: list[Any], settings: tuple, *args: Any) -> Any:
    return function(program(constants, *settings), *args)


class _Linearize(NamedTuple):
    """What `period` steps add to the vector, its derivative along `tangent`, and which counters they advance."""

    period: int

    @full_precision()
    def __call__(self, start: TracedRun, offset: jax.Array, tangent: jax.Array) -> tuple[Any, Any, list[jax.Array]]:
        params, values = unflatten(flatten(start.variables()) + offset, start.variables())
        d_params, d_values = unflatten(jnp.asarray(tangent), start.variables())
        state = with_floats(start.point.state, values)
        loss = with_true_second_derivative(lambda x: start.loss(x, start.point.step), straight_through=True)

        # It sums the updates, since subtracting the old parameters from the new would round a small one away.
        def step(_: Any, so_far: Linearized) -> Linearized:
            at = start.point._replace(params=add(params, so_far.updates), state=so_far.state)
            now, _ = linearize_step(loss, start.update, at, add(d_params, so_far.d_updates), so_far.d_floats)
            return now._replace(
                updates=add(so_far.updates, now.updates), d_updates=add(so_far.d_updates, now.d_updates)
            )

        first = Linearized(zeros_like(params), state, zeros_like(params), d_values)
        end = jax.lax.fori_loop(0, self.period, step, first, unroll=self.period == 1)
        change = flatten((end.updates, sub(floats(end.state), values)))
        slope = flatten((end.d_updates, sub(end.d_floats, d_values)))
        advancing = [jnp.any(new != old) for new, old in zip(end.state, state, strict=True) if not is_float(old)]
        return change, slope, advancing


class _JacobianEntries(NamedTuple):
    """A few rows and columns of the Jacobian. Compiled, it computes these and not the whole step."""

    entries: tuple[int, ...]

    def __call__(self, start: TracedRun) -> jax.Array:
        zero = jnp.zeros_like(flatten(start.variables()))
        columns = [_Linearize(1)(start, zero, jax.nn.one_hot(i, len(zero), dtype=zero.dtype))[1] for i in self.entries]
        return jnp.array([[column[i] for column in columns] for i in self.entries])


def _why_not_autonomous(update: Traced, advancing: bool) -> str | None:
    if needs(update).half_precision:
        return "The optimiser rounds its state to half precision, which swamps a Jacobian. Ask with float32 state."
    if advancing:
        return (
            "The update changes with a step counter or a random key (a schedule, bias correction, "
            "accumulation or noise), so one step's Jacobian says nothing about the next."
        )
    if needs(update).value or needs(update).value_fn:
        return "The optimiser chooses its step from the loss's value, so the step is not one smooth map."
    return None
