"""`track_sharpness`: the top of the spectrum along a run."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from cgd_jax._core import PyTree, trees
from cgd_jax._core.checks import as_count
from cgd_jax._core.jax_internals import run_if
from cgd_jax._core.precision import full_precision, widen, working_dtype
from cgd_jax._core.tracing import Traced
from cgd_jax.curvature import lanczos, stacks
from cgd_jax.curvature.certificate import top_pairs
from cgd_jax.curvature.lanczos import Goal
from cgd_jax.curvature.products import hessian_product, product_rounding, trace_loss
from cgd_jax.curvature.solving import Plan, Problem, solve
from cgd_jax.curvature.spectrum import check_request, prefers_dense
from cgd_jax.curvature.stacks import from_packed, on_packed, to_packed
from cgd_jax.run import LossFn, bind_named, real_params

_GUARD_VECTORS = 2  # pairs followed below the k-th, so that one that crosses it is already known


class SharpnessState(NamedTuple):
    """The latest reading of `track_sharpness`. Get a field with `optax.tree.get(opt_state, "sharpness")`.

    Attributes:
        sharpness: The largest eigenvalue. NaN before the first reading, and if it did not converge.
        eigenvalues: The k largest, NaN likewise.
        converged: Whether the reading met its tolerance.
        hvps: The Hessian-vector products that it took.
        read_at: The number of updates before it: it is of the parameters at that step. −1 at first.
        updates_seen: The number of updates so far.
        guesses: Eigenvectors from the last two readings, the older first, each like the parameters. There are
            none if `k` is 1.
        sharpness_error: A bound on the reading's error: `tol` of it, or more in half precision.
    """

    sharpness: jax.Array
    eigenvalues: jax.Array
    converged: jax.Array
    hvps: jax.Array
    read_at: jax.Array
    updates_seen: jax.Array
    guesses: tuple[tuple[PyTree, ...], ...]
    sharpness_error: jax.Array


class _Settings(NamedTuple):
    every: int
    k: int
    tol: float
    max_hvps: int

    @property
    def sets_of_guesses(self) -> int:
        if self.k == 1:
            return 0  # ruling out a higher eigenvalue gives the top one too, and a warm start would not shorten it
        # At the edge of stability the parameters alternate, so the best guess is from an even number of steps ago.
        return 1 + self.every % 2


class _Reading(NamedTuple):
    values: jax.Array  # NaN unless it converged
    radius: jax.Array
    products: jax.Array
    guesses: tuple[tuple[PyTree, ...], ...]


def track_sharpness(
    every: int = 1,
    k: int = 1,
    *,
    loss_fn: LossFn | None = None,
    tol: float = 1e-3,
    max_hvps: int = 1000,
) -> optax.GradientTransformationExtraArgs:
    """Pass updates through unchanged, and keep the Hessian's top eigenvalues in a `SharpnessState`.

    It can stand anywhere in a chain. Call `update(grads, opt_state, params, value_fn=loss)`, as `Run` does.

    Every reading rules out a higher eigenvalue, from a new random direction. So one that rises is seen at
    once, however fast it does and wherever it comes from.

    Args:
        every: Read at every `every`-th update, starting with the first.
        k: The number of eigenvalues.
        loss_fn: The loss to read in place of `value_fn`: a `dataset_loss` while training on minibatches, say.
        tol: The error allowed in λ, relative to it. The actual error is usually far smaller.
        max_hvps: Give a reading up after about this many products.

    Example:
        >>> import jax, optax, cgd_jax
        >>> loss = lambda x: x**4 / 12
        >>> tx = optax.chain(cgd_jax.track_sharpness(), optax.sgd(0.1))
        >>> _, opt_state = tx.update(jax.grad(loss)(3.0), tx.init(3.0), 3.0, value_fn=loss)
        >>> print(f"{optax.tree.get(opt_state, 'sharpness'):.3f}")
        9.000
    """
    every, k, max_hvps = as_count("every", every), as_count("k", k), as_count("max_hvps", max_hvps)
    check_request(math.inf, k, tol)
    settings = _Settings(every, k, tol, max_hvps)

    def init(params: PyTree) -> SharpnessState:
        # `optax.tree.map_params` passes a tree without leaves, and needs the same structure for it.
        check_request(sum(map(np.size, jax.tree.leaves(params))) or math.inf, k, tol)
        dtype = working_dtype(params)
        zeros = functools.partial(optax.tree.zeros_like, params, dtype)
        guesses = tuple(tuple(zeros() for _ in range(k + _GUARD_VECTORS)) for _ in range(settings.sets_of_guesses))
        nan = functools.partial(jnp.full, fill_value=jnp.nan, dtype=dtype)
        return SharpnessState(
            nan(()), nan(k), jnp.array(False), jnp.int32(0), jnp.int32(-1), jnp.int32(0), guesses, nan(())
        )

    def update(
        updates: PyTree, state: Any, params: PyTree = None, *, value_fn: LossFn | None = None, **extra: Any
    ) -> tuple[PyTree, SharpnessState]:
        loss = loss_fn or value_fn
        if params is None or loss is None:
            raise ValueError(
                "track_sharpness needs the parameters and the loss: call update(grads, opt_state, params, "
                "value_fn=loss). Where value_fn is not passed on, as in flax's TrainState, use "
                "track_sharpness(loss_fn=loss)."
            )
        params = real_params(params)
        return updates, _advance(settings, trace_loss(bind_named(loss, extra), params), widen(params), state)

    return optax.GradientTransformationExtraArgs(init, update)


@functools.partial(jax.jit, static_argnums=0)
def _advance(settings: _Settings, loss: Traced, params: PyTree, state: SharpnessState) -> SharpnessState:
    # The readings are no part of the dynamics, so a step that contains them can still be differentiated.
    loss, params, state = jax.lax.stop_gradient((loss, params, state))
    read = functools.partial(_read, settings, loss, params)

    state = read(state) if settings.every == 1 else run_if(state.updates_seen % settings.every == 0, read, state)
    return state._replace(updates_seen=optax.safe_increment(state.updates_seen))


def _read(settings: _Settings, loss: Traced, params: PyTree, state: SharpnessState) -> SharpnessState:
    goal = Goal(settings.tol, product_rounding(loss, params), settings.max_hvps)
    iterative = _by_davidson if state.guesses else _by_lanczos
    method = _by_dense if prefers_dense(optax.tree.size(params), settings.k) else iterative
    with full_precision():
        reading = method(settings, loss, params, goal, state)
        top = reading.values[0]
        error = goal.allowed(top, reading.radius)
    seen = state.updates_seen
    return SharpnessState(top, reading.values, ~jnp.isnan(top), reading.products, seen, seen, reading.guesses, error)


def _by_dense(settings: _Settings, loss: Traced, params: PyTree, goal: Goal, state: SharpnessState) -> _Reading:
    plan = Plan(of_hessian=True, k=settings.k, dense=True, max_products=goal.max_products)
    ritz = solve(plan, Problem(loss, params, preconditioner=None, sign=1.0, tol=goal.tol), None)
    return _Reading(jnp.where(ritz.converged, ritz.values, jnp.nan), ritz.radius, ritz.products, state.guesses)


def _by_lanczos(settings: _Settings, loss: Traced, params: PyTree, goal: Goal, state: SharpnessState) -> _Reading:
    top = lanczos.top_eigenvalue(
        on_packed(hessian_product(loss, params), params), to_packed(params), goal, state.updates_seen
    )
    return _Reading(top.value[None], top.radius, top.products, state.guesses)


def _by_davidson(settings: _Settings, loss: Traced, params: PyTree, goal: Goal, state: SharpnessState) -> _Reading:
    """Refine the older guesses at these parameters."""
    older, *newer = state.guesses
    start = jax.tree.map(
        lambda leaf, *rows: trees.sharded_like(jnp.stack(rows), leaf), to_packed(params), *map(to_packed, older)
    )
    operator = on_packed(hessian_product(loss, params), params)
    ritz = top_pairs(operator, start, settings.k, goal, capacity=2 * len(older), seed=state.updates_seen)
    newest = tuple(from_packed(stacks.take(ritz.vectors, row), like) for row, like in enumerate(older))
    values = jnp.where(ritz.converged, ritz.values[: settings.k], jnp.nan)
    return _Reading(values, ritz.radius, ritz.products, (*newer, newest))
