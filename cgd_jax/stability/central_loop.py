"""The compiled loop of the central flow: a new model of the Hessian, a stride of steps under it, and their records."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from cgd_jax.curvature.traced_loss import TracedLoss
from cgd_jax.precision import full_precision
from cgd_jax.run import PyTree
from cgd_jax.stability import central_model
from cgd_jax.stability.central_model import LONGEST_STRIDE, NEAR_EDGE, Spectrum
from cgd_jax.stability.central_step import inner_products, stepper
from cgd_jax.stability.complementarity import pack, unpack

_CALL_STEPS = 64  # between chances to interrupt


class Problem(NamedTuple):
    loss: TracedLoss
    rate: jax.Array
    read: TracedLoss  # the observers, of the parameters and the step
    steps: Any


class Flow(NamedTuple):
    params: PyTree
    spectrum: Spectrum
    covariance: jax.Array  # of the last step's swings along the spectrum's vectors, packed


class _Call(NamedTuple):
    flow: Flow
    taken: jax.Array
    is_full: jax.Array  # every eigenpair that is followed is near the edge, so there may be more
    records: dict[str, jax.Array]


def start_flow(params: PyTree, rows: int, earlier: Flow | None = None) -> Flow:
    """A flow that follows `rows` eigenpairs."""
    spectrum = central_model.unknown_spectrum(params, rows, None if earlier is None else earlier.spectrum)
    return Flow(params, spectrum, jnp.zeros(rows * (rows + 1) // 2, spectrum.values.dtype))


@jax.jit
def stretch(problem: Problem, flow: Flow, first: jax.Array) -> _Call:
    """Take and record some steps from `first`."""

    def goes_on(call: _Call) -> jax.Array:
        return ~call.is_full & (call.taken < _CALL_STEPS) & (first + call.taken <= problem.steps)

    with full_precision():
        shapes = jax.eval_shape(_row, problem, flow.params, flow.covariance, flow.spectrum.values[0], first)
        records = jax.tree.map(lambda cell: jnp.zeros((_CALL_STEPS + LONGEST_STRIDE, *cell.shape), cell.dtype), shapes)
        start = _Call(flow, jnp.int32(0), jnp.array(False), records)
        return jax.lax.while_loop(goes_on, lambda call: _stride(problem, call, first + call.taken), start)


def _stride(problem: Problem, call: _Call, first: jax.Array) -> _Call:
    (params, last, covariance), loss, rate = call.flow, problem.loss, problem.rate
    now = central_model.next_spectrum(loss, rate, params, last, first)
    model = central_model.linear_model(loss, rate, params, now, last)
    take_step = stepper(loss, rate, model)

    def step(number: jax.Array, carry: tuple[PyTree, jax.Array, PyTree]) -> tuple[PyTree, jax.Array, PyTree]:
        params, guess, records = carry
        after, covariance = take_step(params, guess, (number + 1).astype(rate.dtype) / now.stride)
        row = _row(problem, params, covariance, model.values_at(params)[0], first + number)
        records = jax.tree.map(lambda column, cell: column.at[call.taken + number].set(cell), records, row)
        # The last row needs a step's covariance, but not the step.
        return optax.tree.where(first + number == problem.steps, params, after), covariance, records

    is_full = (now.values[-1] > NEAR_EDGE) & (len(now.values) < optax.tree.size(params))
    count = jnp.where(is_full, 0, jnp.minimum(now.stride, problem.steps + 1 - first))
    rotation = inner_products(now.vectors, last.vectors) * model.included[:, None]
    start = params, pack(rotation @ unpack(covariance) @ rotation.T), call.records
    params, covariance, records = jax.lax.fori_loop(jnp.int32(0), count, step, start)
    return _Call(
        Flow(params, now._replace(forecast=model.values_at(params)), covariance), call.taken + count, is_full, records
    )


def _row(problem: Problem, params: PyTree, covariance: jax.Array, top: jax.Array, step: jax.Array) -> dict[str, Any]:
    loss, variances = problem.loss(params), jnp.linalg.eigvalsh(unpack(covariance))
    variance = jnp.trace(unpack(covariance))
    return problem.read(params, step) | {
        "loss": loss,
        "mean_loss": loss + variance / problem.rate,
        "swing": jnp.sqrt(variance),
        "sharpness": 2 / problem.rate * top,
        "at_edge": jnp.sum(variances > 1e-3 * variance),
    }
