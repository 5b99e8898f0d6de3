"""The compiled loop of the central flow: a new model of the Hessian, a few steps under it, and their records."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from cgd_jax._core.jax_internals import run_if
from cgd_jax._core.precision import full_precision
from cgd_jax._core.tracing import Traced
from cgd_jax._core.trees import dot
from cgd_jax.curvature import stacks
from cgd_jax.curvature.products import hessian_product
from cgd_jax.flows import central_model
from cgd_jax.flows.central_model import LONGEST_STRIDE, NEAR_EDGE, Model, TopSpectrum
from cgd_jax.flows.complementarity import Complementarity, from_triangle, to_triangle
from cgd_jax.run import PyTree

MOST_CORRECTED = 0.1  # how far an eigenvalue above the edge is brought back in one step, in units of 2/η
_CALL_STEPS = 64  # between chances to interrupt

# From the parameters and a guess at the packed covariance, to a move and that covariance.
_Move = Callable[[PyTree, jax.Array], tuple[PyTree, jax.Array]]


class FlowSetting(NamedTuple):
    """What stays the same along the flow."""

    loss: Traced
    rate: jax.Array
    read: Traced  # the observers, of the parameters and the step
    steps: Any


class _Onset(NamedTuple):
    """How far gradient descent's oscillation can have grown, since it starts from rounding errors."""

    amplitude: jax.Array
    lead: PyTree  # from the flow to where gradient descent is meanwhile, with nothing to hold its sharpness down


class Flow(NamedTuple):
    """What the next step needs."""

    params: PyTree
    spectrum: TopSpectrum
    covariance: jax.Array  # of the last step's oscillation along the spectrum's vectors, packed
    onset: _Onset


class _Progress(NamedTuple):
    flow: Flow
    taken: jax.Array
    is_full: jax.Array  # every eigenpair that is followed is near the edge, so there may be more
    records: dict[str, jax.Array]


@jax.jit(static_argnums=1)
def start_flow(params: PyTree, rows: int, earlier: Flow | None = None) -> Flow:
    """A flow that follows `rows` eigenpairs."""
    spectrum = central_model.unknown_spectrum(params, rows, None if earlier is None else earlier.spectrum)
    zero = jnp.zeros((), spectrum.values.dtype)
    onset = _Onset(zero, optax.tree.zeros_like(params)) if earlier is None else earlier.onset
    return Flow(params, spectrum, jnp.zeros(rows * (rows + 1) // 2, zero.dtype), onset)


@jax.jit
def advance_flow(setting: FlowSetting, flow: Flow, first: jax.Array) -> _Progress:
    """Take and record some steps from `first`."""

    def goes_on(call: _Progress) -> jax.Array:
        return ~call.is_full & (call.taken < _CALL_STEPS) & (first + call.taken <= setting.steps)

    with full_precision():
        shapes = jax.eval_shape(_row, setting, flow, flow.spectrum.values[0], first)
        records = jax.tree.map(lambda cell: jnp.zeros((_CALL_STEPS + LONGEST_STRIDE, *cell.shape), cell.dtype), shapes)
        start = _Progress(flow, jnp.int32(0), jnp.array(False), records)
        return jax.lax.while_loop(goes_on, lambda call: _stride(setting, call, first + call.taken), start)


def _stride(setting: FlowSetting, call: _Progress, first: jax.Array) -> _Progress:
    """The steps that one model of the Hessian serves."""
    params, last, covariance, onset = call.flow
    loss, rate = setting.loss, setting.rate
    now = central_model.next_spectrum(loss, rate, params, last, first)
    model = central_model.linear_model(loss, rate, params, now, last)
    balance = Complementarity.of(model.mixing @ _inner_products(model.slopes, model.slopes) @ model.mixing.T)

    def step(number: jax.Array, carry: tuple) -> tuple:
        params, guess, onset, records = carry
        share = (number + 1).astype(rate.dtype) / now.stride
        move, covariance = _move(setting, model, balance, params, guess, share)
        # At the first step, the move along the top eigenvectors shows how far off the flow gradient descent starts.
        offset = jnp.linalg.norm(model.included * stacks.dots(now.vectors, move))
        onset = onset._replace(amplitude=jnp.where(first + number == 0, offset, onset.amplitude))
        onset = _grown(setting, model, onset, params, covariance)
        row = _row(setting, Flow(params, now, covariance, onset), model.values_at(params)[0], first + number)
        records = jax.tree.map(lambda column, cell: column.at[call.taken + number].set(cell), records, row)
        # The last row needs a step's covariance, but not the step.
        params = optax.tree.where(first + number == setting.steps, params, optax.tree.add(params, move))
        return params, covariance, onset, records

    is_full = (now.values[-1] > NEAR_EDGE) & (len(now.values) < optax.tree.size(params))
    count = jnp.where(is_full, 0, jnp.minimum(now.stride, setting.steps + 1 - first))
    rotation = _inner_products(now.vectors, last.vectors) * model.included[:, None]
    start = params, to_triangle(rotation @ from_triangle(covariance) @ rotation.T), onset, call.records
    params, covariance, onset, records = jax.lax.fori_loop(jnp.int32(0), count, step, start)
    flow = Flow(params, now._replace(forecast=model.values_at(params)), covariance, onset)
    return _Progress(flow, call.taken + count, is_full, records)


def _move(
    setting: FlowSetting, model: Model, balance: Complementarity, params: PyTree, guess: jax.Array, share: jax.Array
) -> tuple[PyTree, jax.Array]:
    """The step that completes this `share` of the stride, and its packed covariance."""
    # The last model's error is made up for evenly, or it would all fall on one step's covariance.
    room = jnp.maximum(1 - model.values + (1 - share) * model.last_error, -MOST_CORRECTED)
    room = to_triangle(jnp.diag(jnp.where(model.included, room, 1)))

    def move_at(point: PyTree, guess: jax.Array) -> tuple[PyTree, jax.Array]:
        free = optax.tree.scale(-setting.rate, jax.grad(setting.loss)(point))
        slack = room - model.change(optax.tree.add(optax.tree.sub(params, model.origin), free))
        packed = jax.lax.cond(model.is_near_edge, balance.solve, lambda *_: 0 * guess, slack, guess)
        return optax.tree.sub(free, stacks.combine(packed @ model.mixing, model.slopes)), packed

    # Away from the edge there is nothing to average, and the first stage alone is gradient descent's own step.
    return _damped_move(move_at, params, guess, model.values[0], jnp.where(model.is_near_edge, 3, 1))


def _damped_move(move_at: _Move, params: PyTree, guess: jax.Array, top: jax.Array, stages: jax.Array) -> Any:
    """A Runge–Kutta step whose three stages multiply a mode with z = ηλ by 1 − z + z³/8.

    So slow modes move as under gradient descent, to second order, and one at the edge is damped at once. Small
    Euler steps would tend to the equation itself, from which gradient descent drifts because its steps are finite.
    """
    lead = 8**-0.5 / jnp.maximum(top, 1)  # less above the edge, where the cubic would pass 1

    def stage(number: jax.Array, carry: tuple[PyTree, PyTree, jax.Array]) -> tuple[PyTree, PyTree, jax.Array]:
        offset, _, guess = carry  # nothing, then the first move, then the first less the second
        move, guess = move_at(optax.tree.add_scale(params, lead, offset), guess)
        return optax.tree.where(number == 0, move, optax.tree.sub(offset, move)), move, guess

    zeros = optax.tree.zeros_like(params)
    return jax.lax.fori_loop(0, stages, stage, (zeros, zeros, guess))[1:]


def _grown(setting: FlowSetting, model: Model, onset: _Onset, params: PyTree, covariance: jax.Array) -> _Onset:
    """The flow's oscillation starts at once. A real one is multiplied by |1 − ηλ| at each step until it is as large."""

    def lead_on(lead: PyTree) -> PyTree:
        lead = optax.tree.add_scale(lead, -setting.rate, hessian_product(setting.loss, params)(lead))
        return optax.tree.add(lead, stacks.combine(covariance @ model.mixing, model.slopes))

    full = jnp.sqrt(jnp.trace(from_triangle(covariance)))
    lead = run_if(onset.amplitude < full, lead_on, optax.tree.scale(full > 0, onset.lead))
    grown = onset.amplitude * jnp.abs(1 - 2 * model.values_at(optax.tree.add(params, lead))[0])
    rounding = jnp.finfo(full.dtype).eps * (dot(params, params) / optax.tree.size(params)) ** 0.5
    return _Onset(jnp.clip(grown, rounding, jnp.where(full > 0, full, jnp.inf)), lead)


def _row(setting: FlowSetting, flow: Flow, top: jax.Array, step: jax.Array) -> dict[str, Any]:
    loss, variances = setting.loss(flow.params), jnp.linalg.eigvalsh(from_triangle(flow.covariance))
    variance = jnp.minimum(jnp.trace(from_triangle(flow.covariance)), flow.onset.amplitude**2)
    return setting.read(flow.params, step) | {
        "loss": loss,
        "mean_loss": loss + variance / setting.rate,
        "amplitude": jnp.sqrt(variance),
        "sharpness": 2 / setting.rate * top,
        "at_edge": jnp.sum(variances > 1e-3 * variances.sum()),
    }


def _inner_products(left: PyTree, right: PyTree) -> jax.Array:
    """Of each row of one stack with each row of another."""
    parts = jax.tree.map(lambda a, b: jnp.tensordot(a, b, [tuple(range(1, a.ndim))] * 2), left, right)
    return jax.tree.reduce(jnp.add, parts)
