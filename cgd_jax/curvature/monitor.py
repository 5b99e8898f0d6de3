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
from cgd_jax.curvature import stacks
from cgd_jax.curvature.certificate import top_pairs
from cgd_jax.curvature.davidson import RitzPairs
from cgd_jax.curvature.products import trace_loss
from cgd_jax.curvature.solving import Eigenproblem, solve_pairs, solve_top_value
from cgd_jax.curvature.spectrum import check_request, prefers_dense
from cgd_jax.curvature.stacks import from_packed, to_packed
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
    # Ruling out a higher eigenvalue gives the top one too, so for k = 1 a warm start would save nothing.
    # At the edge of stability the parameters alternate, so the best guess is from an even number of steps ago.
    sets_of_guesses = 0 if k == 1 else 1 + every % 2

    def init(params: PyTree) -> SharpnessState:
        # `optax.tree.map_params` passes a tree without leaves, and needs the same structure for it.
        check_request(sum(map(np.size, jax.tree.leaves(params))) or math.inf, k, tol)
        return _before_any_reading(params, k, sets_of_guesses)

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
        dense = prefers_dense(optax.tree.size(params), k)
        problem = Eigenproblem(trace_loss(bind_named(loss, extra), params), widen(params), tol, k, max_hvps, dense)
        return updates, _read_if_due(problem, state, every)

    return optax.GradientTransformationExtraArgs(init, update)


def _before_any_reading(params: PyTree, k: int, sets_of_guesses: int) -> SharpnessState:
    dtype = working_dtype(params)

    def one_set() -> tuple[PyTree, ...]:
        return tuple(optax.tree.zeros_like(params, dtype) for _ in range(k + _GUARD_VECTORS))

    return SharpnessState(
        sharpness=jnp.full((), jnp.nan, dtype),
        eigenvalues=jnp.full(k, jnp.nan, dtype),
        converged=jnp.array(False),
        hvps=jnp.int32(0),
        read_at=jnp.int32(-1),
        updates_seen=jnp.int32(0),
        guesses=tuple(one_set() for _ in range(sets_of_guesses)),
        sharpness_error=jnp.full((), jnp.nan, dtype),
    )


@functools.partial(jax.jit, static_argnames="every")
def _read_if_due(problem: Eigenproblem, state: SharpnessState, every: int) -> SharpnessState:
    # The readings are no part of the dynamics, so a step that contains them can still be differentiated.
    problem, state = jax.lax.stop_gradient((problem, state))
    read = functools.partial(_with_reading, problem)
    with full_precision():
        state = read(state) if every == 1 else run_if(state.updates_seen % every == 0, read, state)
    return state._replace(updates_seen=optax.safe_increment(state.updates_seen))


def _with_reading(problem: Eigenproblem, state: SharpnessState) -> SharpnessState:
    if problem.dense or state.guesses:
        found, state = (solve_pairs(problem, None), state) if problem.dense else _refine_guesses(problem, state)
        values = jnp.where(found.converged, found.values[: problem.k], jnp.nan)
    else:
        found = solve_top_value(problem, problem.tol, seed=state.updates_seen)
        values = found.value[None]
    return state._replace(
        sharpness=values[0],
        eigenvalues=values,
        converged=~jnp.isnan(values[0]),
        hvps=found.products,
        read_at=state.updates_seen,
        sharpness_error=problem.goal.allowed(values[0], found.radius),
    )


def _refine_guesses(problem: Eigenproblem, state: SharpnessState) -> tuple[RitzPairs, SharpnessState]:
    """Refine the older set of guesses at these parameters. It then becomes the newer set."""
    older, *newer = state.guesses
    start = jax.tree.map(lambda *rows: jnp.stack(rows), *map(to_packed, older))
    start = jax.tree.map(trees.sharded_like, start, to_packed(problem.params))
    capacity = 2 * len(older)
    ritz = top_pairs(problem.operator(), start, problem.k, problem.goal, capacity, seed=state.updates_seen)
    newest = tuple(from_packed(stacks.take(ritz.vectors, row), like) for row, like in enumerate(older))
    return ritz, state._replace(guesses=(*newer, newest))
