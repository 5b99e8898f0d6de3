"""One optimiser step as a map on a vector: the parameters, then the state that the step can change."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from cgd_jax._core.precision import full_precision
from cgd_jax._core.tracing import Traced, trace
from cgd_jax._core.trees import flatten, unflatten
from cgd_jax.curvature.products import hessian_product, trace_loss, with_true_second_derivative
from cgd_jax.run import PyTree, Run
from cgd_jax.stability import gain
from cgd_jax.stability.linearization import Field, Precision, generic_vector
from cgd_jax.stability.traced_update import Point, floats, is_float, needs, trace_update, with_floats


class _NeedsNumbersError(Exception):
    """The run cannot be traced with tracers for its settings."""


class TracedRun(NamedTuple):
    """A run in a form that `jit` can take."""

    loss: Traced
    update: Traced
    params: PyTree
    state: list[jax.Array]

    def point(self) -> Point:
        value, grad = jax.value_and_grad(with_true_second_derivative(self.loss, straight_through=True))(self.params)
        return Point(grad, self.state, self.params, value, jnp.int32(0))

    def variables(self) -> tuple[PyTree, list[jax.Array]]:
        """The parameters, and the floating-point part of the state."""
        return self.params, floats(self.state)

    def step_on(self, _: Any, carry: tuple[PyTree, list[jax.Array]]) -> tuple[PyTree, list[jax.Array]]:
        """From the sum of the updates so far and the state, to the same one step later."""
        travelled, state = carry
        updates, state = self.update(self._replace(params=optax.tree.add(self.params, travelled), state=state).point())
        return optax.tree.add(travelled, updates), state

    def linear_update(self) -> Callable[..., Any]:
        """A linear map from changes in (gradient, floating-point state, parameters) to those in (update, state)."""
        point = self.point()

        def update(grad: PyTree, values: list[jax.Array], params: PyTree) -> tuple[PyTree, list[jax.Array]]:
            updates, state = self.update(
                point._replace(grad=grad, state=with_floats(self.state, values), params=params)
            )
            return updates, floats(state)

        return jax.linearize(update, point.grad, self.variables()[1], self.params)[1]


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
        try:
            program, constants = trace(lambda *settings: _trace_run(make_run(*settings)), *settings)
            start, constants = program.out_shapes, jax.device_put(constants)
            self.apply = lambda function, settings, *args: _compiled(function, program, constants, settings, *args)
            if start.loss.has_hidden_rule or start.update.has_hidden_rule:
                raise _NeedsNumbersError  # a custom derivative may close over a setting
        except (jax.errors.JAXTypeError, _NeedsNumbersError):  # or make_run needs one, for `if` or `math.sqrt`
            traced_at = functools.cache(lambda *settings: _trace_run(make_run(*settings)))
            start = traced_at(*settings)
            self.apply = lambda function, settings, *args: function(traced_at(*settings), *args)
        shapes = jax.tree.leaves(start.variables())
        self._dtype = np.result_type(*(leaf.dtype for leaf in shapes))
        sizes = [leaf.size for leaf in shapes if leaf.size]
        leaves = [slice(end - size, end) for size, end in zip(sizes, np.cumsum(sizes), strict=True)]

        # Away from the point, a leaf that only rests there (momentum) differs from one that never moves.
        direction = generic_vector(sum(sizes))
        along_params = np.where(np.arange(sum(sizes)) < precision.count, direction, 0.0)
        away = 1e-3 * precision.magnitude * along_params
        change, slope, advancing = self._call(away, direction, settings)
        response = self._call(away, along_params, settings)[1]
        self._response = self._call(0 * away, along_params, settings)[1]
        self._state = [leaf for leaf in leaves if leaf.start >= precision.count]
        self._free = np.ones(sum(sizes), bool)
        for leaf in self._state:
            self._free[leaf] = change[leaf].any() or slope[leaf].any() or response[leaf].any()
        self.size = int(self._free.sum())
        self.objection = _why_not_autonomous(start.update, bool(advancing.any()))

    def field(self, *settings: Any) -> Field:
        """The step's change to its state, at these settings. Constant state is left out."""

        def evaluate(offset: np.ndarray, tangent: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            change, slope, _ = self._call(self._pad(offset), self._pad(tangent), settings)
            return (change, slope) if self.size == len(change) else (change[self._free], slope[self._free])

        return Field(evaluate, self._units, self.precision, discrete=True)

    def first_parameter(self, *settings: Any) -> np.ndarray:
        """The part of the field's Jacobian that joins the first parameter and its entry in each buffer."""
        entries = tuple(np.flatnonzero(self._free)[:: self.precision.count].tolist())
        return np.asarray(self.apply(_Block(entries), settings), float)

    def alternating_response(self, error: np.ndarray, *settings: Any) -> np.ndarray:
        """The update for an error in the parameters that flips sign at every step, once the state flips with it."""
        return np.asarray(self.apply(_alternating_response, settings, error.astype(self._dtype)), float)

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
        vectors = offset.astype(self._dtype), tangent.astype(self._dtype)
        change, slope, advancing = self.apply(self._linearize, settings, *vectors)
        return np.asarray(change, float), np.asarray(slope, float), np.asarray(advancing, bool)


def _trace_run(run: Run) -> TracedRun:
    loss = trace_loss(run.value_fn(), run.params)
    update, state = trace_update(run.optimizer, run.opt_state, run.params, lambda at: at.keywords(loss))
    start = TracedRun(loss, update, run.params, state)
    if not any(leaf.dtype == np.bool for leaf in state):
        return start
    # Flags are taken as they are after a step. Optimistic descent treats only its first step specially.
    after = update(start.point())[1]
    return start._replace(state=[new if old.dtype == np.bool else old for old, new in zip(state, after, strict=True)])


@functools.partial(jax.jit, static_argnums=(0, 1))
def _compiled(function: Callable[..., Any], program: Traced, constants: list[Any], settings: tuple, *args: Any) -> Any:
    return function(program(constants, *settings), *args)


class _Linearize(NamedTuple):
    """What `period` steps add to the vector, its derivative along `tangent`, and which counters they advance."""

    period: int

    def __call__(self, start: TracedRun, offset: jax.Array, tangent: jax.Array) -> tuple[Any, Any, list[jax.Array]]:
        def change(flat: jax.Array) -> tuple[jax.Array, list[jax.Array]]:
            params, values = unflatten(flat, start.variables())
            moved = start._replace(params=params, state=with_floats(start.state, values))
            # The updates themselves, since subtracting the old parameters from the new would round a small one away.
            travelled, state = moved.update(moved.point())
            if self.period > 1:
                travelled, state = jax.lax.fori_loop(1, self.period, moved.step_on, (travelled, state))
            pairs = list(zip(state, moved.state, strict=True))
            advancing = [jnp.any(new != old) for new, old in pairs if not is_float(old)]
            return flatten((travelled, [new - old for new, old in pairs if is_float(old)])), advancing

        with full_precision():
            return jax.jvp(change, (flatten(start.variables()) + offset,), (jnp.asarray(tangent),), has_aux=True)


class _Block(NamedTuple):
    """A few rows and columns of the Jacobian. Compiled, it computes these and not the whole step."""

    entries: tuple[int, ...]

    def __call__(self, start: TracedRun) -> jax.Array:
        zero = jnp.zeros_like(flatten(start.variables()))
        columns = [_Linearize(1)(start, zero, jax.nn.one_hot(i, len(zero), dtype=zero.dtype))[1] for i in self.entries]
        return jnp.array([[column[i] for column in columns] for i in self.entries])


def _alternating_response(start: TracedRun, error: jax.Array) -> jax.Array:
    offset = unflatten(error, start.params)
    with full_precision():
        change = hessian_product(start.loss, start.params)(offset)
        return flatten(gain.alternating_response(start.update, start.point(), change, offset))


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
