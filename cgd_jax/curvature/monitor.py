"""`track_sharpness`: the top of the spectrum along a run, for a few products a reading."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from cgd_jax.curvature.certificate import top_pairs
from cgd_jax.curvature.davidson import Goal
from cgd_jax.curvature.products import count_params, hessian_product, working_params
from cgd_jax.curvature.spectrum import check_count, check_request, eigenpairs, prefers_dense
from cgd_jax.curvature.traced_loss import TracedLoss, full_precision, trace_loss
from cgd_jax.run import LossFn, PyTree, bind_named

_GUARDS = 2  # pairs followed below the k-th, so that one that crosses it is already known
_SLACK = 15  # the largest residual accepted, as a multiple of the tolerance
_CAREFUL = 0.1  # the share of the tolerance that a careful reading is held to
_UNMOVED = 1e-3  # an eigenvector that turns through less than this angle has not moved


class SharpnessState(NamedTuple):
    """The latest reading of `track_sharpness`. Get a field with `optax.tree.get(opt_state, "sharpness")`.

    Attributes:
        sharpness: The largest eigenvalue. NaN before the first reading, and if it did not converge.
        eigenvalues: The k largest, NaN likewise.
        converged: Whether the reading met its tolerance.
        hvps: The Hessian-vector products that it took.
        read_at: The number of updates before it: it is of the parameters at that step. −1 at first.
        updates_seen: The number of updates so far.
        guesses: Flat eigenvectors from the last two readings, the older first.
        careful: Whether the next reading distrusts its guesses.
    """

    sharpness: jax.Array
    eigenvalues: jax.Array
    converged: jax.Array
    hvps: jax.Array
    read_at: jax.Array
    updates_seen: jax.Array
    guesses: tuple[jax.Array, ...]
    careful: jax.Array


class _Settings(NamedTuple):
    every: int
    k: int
    tol: float
    max_hvps: int
    probe_every: int


def track_sharpness(
    every: int = 1,
    k: int = 1,
    *,
    loss_fn: LossFn | None = None,
    tol: float = 4e-4,
    max_hvps: int = 1000,
    probe_every: int = 200,
) -> optax.GradientTransformationExtraArgs:
    """Pass updates through unchanged, and keep the Hessian's top eigenvalues in a `SharpnessState`.

    It can stand anywhere in a chain. Call `update(grads, state, params, value_fn=loss)`, as `Run` does.

    Each reading refines k + 2 earlier eigenvectors. The probe for missed eigenvalues, which `eigenpairs`
    always makes, is made on the first reading, after a failed one, for as long as the eigenvectors stand
    still, and at every `probe_every`-th.

    Args:
        every: Read at every `every`-th update, starting with the first.
        k: The number of eigenvalues.
        loss_fn: The loss to read in place of `value_fn`: a `dataset_loss` while training on minibatches, say.
        tol: The relative error to aim for in λ. It is estimated as the squared residual over the spectral gap.
        max_hvps: Give a reading up after about this many products.
        probe_every: The most readings from one probe to the next. At 1, each has the guarantee of `eigenpairs`.

    Example:
        >>> import jax, optax, cgd_jax
        >>> loss = lambda x: x**4 / 12
        >>> tx = optax.chain(cgd_jax.track_sharpness(), optax.sgd(0.1))
        >>> _, state = tx.update(jax.grad(loss)(3.0), tx.init(3.0), 3.0, value_fn=loss)
        >>> print(f"{optax.tree.get(state, 'sharpness'):.3f}")
        9.000
    """
    check_count("every", every)
    check_count("probe_every", probe_every)
    check_request(math.inf, k, tol, max_hvps)
    settings = _Settings(every, k, tol, max_hvps, probe_every)

    def init(params: PyTree) -> SharpnessState:
        params = working_params(params)
        size, dtype = count_params(params), jnp.result_type(*jax.tree.leaves(params))
        check_request(size, k, tol, max_hvps)
        # At the edge of stability the parameters alternate, so the best guess is from an even number of steps ago.
        kept = 0 if prefers_dense(size, k) else 1 + every % 2
        guesses = tuple(jnp.zeros((k + _GUARDS, size), dtype) for _ in range(kept))
        unread = jnp.full((), jnp.nan, dtype), jnp.full(k, jnp.nan, dtype), jnp.array(False), jnp.int32(0)
        return SharpnessState(*unread, jnp.int32(-1), jnp.int32(0), guesses, jnp.array(True))

    def update(
        updates: PyTree, state: Any, params: PyTree = None, *, value_fn: LossFn | None = None, **extra: Any
    ) -> tuple[PyTree, SharpnessState]:
        loss = loss_fn or value_fn
        if params is None or loss is None:
            raise ValueError(
                "track_sharpness needs the parameters and the loss: call update(grads, state, params, value_fn=loss). "
                "Where value_fn is not passed on, as in flax's TrainState, use track_sharpness(loss_fn=loss)."
            )
        loss = bind_named(loss, extra)
        params = working_params(params)
        return updates, _advance(settings, trace_loss(loss, params), params, state)

    return optax.GradientTransformationExtraArgs(init, update)


@functools.partial(jax.jit, static_argnums=0)
def _advance(settings: _Settings, loss: TracedLoss, params: PyTree, state: SharpnessState) -> SharpnessState:
    # The readings are no part of the dynamics, so a step that contains them can still be differentiated.
    loss, params, state = jax.lax.stop_gradient((loss, params, state))
    read = functools.partial(_read, settings, loss, params)

    def due(state: SharpnessState) -> jax.Array:
        return (state.updates_seen % settings.every == 0) & (state.read_at != state.updates_seen)

    # A loop of at most one turn, because under vmap a `cond` would read at every step and discard the result.
    state = read(state) if settings.every == 1 else jax.lax.while_loop(due, read, state)
    return state._replace(updates_seen=optax.safe_increment(state.updates_seen))


def _read(settings: _Settings, loss: TracedLoss, params: PyTree, state: SharpnessState) -> SharpnessState:
    if state.guesses:
        state = _follow(settings, loss, params, state)
    else:
        pairs = eigenpairs(loss, params, settings.k, method="dense")
        state = state._replace(eigenvalues=pairs.values, converged=pairs.converged, hvps=pairs.hvps)
    values = jnp.where(state.converged, state.eigenvalues, jnp.nan)
    return state._replace(sharpness=values[0], eigenvalues=values, read_at=state.updates_seen)


def _follow(settings: _Settings, loss: TracedLoss, params: PyTree, state: SharpnessState) -> SharpnessState:
    """Refine the older guesses at these parameters."""
    start, *newer = state.guesses
    tol = jnp.where(state.careful, _CAREFUL * settings.tol, settings.tol).astype(start.dtype)
    goal = Goal(tol, settings.max_hvps, slack=jnp.where(state.careful, 1, _SLACK))
    certify = state.careful | (state.updates_seen // settings.every % settings.probe_every == 0)
    with full_precision():
        product = hessian_product(loss, params)
        ritz = top_pairs(product, start, settings.k, goal, capacity=2 * len(start) + 4, certify=certify)
        # Eigenvectors that turn bring the rest of the spectrum into their residuals. Those that stand still,
        # as in a separable loss, would never show an eigenvalue that rises from below the guards.
        turn = jnp.linalg.norm(start[0] - (ritz.vectors @ start[0]) @ ritz.vectors)
        familiar = (jnp.linalg.norm(ritz.vectors[: settings.k] @ start.T, axis=1) > 0.5).all()
    careful = ~ritz.converged | (state.careful & (~familiar | (turn < _UNMOVED)))
    # A newly found eigenvector is likely to be missing from the other guesses too.
    guesses = (*(jnp.where(familiar, rows, ritz.vectors) for rows in newer), ritz.vectors)
    values = ritz.values[: settings.k]
    return state._replace(
        eigenvalues=values, converged=ritz.converged, hvps=ritz.hvps, guesses=guesses, careful=careful
    )
