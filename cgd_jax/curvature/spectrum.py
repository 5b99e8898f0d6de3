"""The extreme eigenpairs of the Hessian, and the sharpness."""

import functools
import numbers
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from cgd_jax.curvature.certificate import top_pairs
from cgd_jax.curvature.davidson import Goal, Ritz, descending_eigh, tolerances
from cgd_jax.curvature.dense import check_dense_fits, dense_hessian
from cgd_jax.curvature.products import count_params, flatten, hessian_product, safe_norm, working_params
from cgd_jax.curvature.traced_loss import TracedLoss, full_precision, trace_loss
from cgd_jax.run import LossFn, PyTree

# Up to here the whole matrix takes no more products than an iteration would, and compiles sooner.
DENSE_UP_TO = 64


class Eigenpairs(NamedTuple):
    """What `eigenpairs` found, from the end of the spectrum inwards.

    Attributes:
        values: Shape (k,). NaN where the loss or its derivatives are not finite.
        vectors: Orthonormal eigenvectors: a pytree like the parameters, with a leading axis of length k.
        residuals: ‖Hv − λv‖ for each pair. H has an eigenvalue within this distance of λ.
        converged: One flag: every residual is within the tolerance, and no eigenvalue was missed.
        hvps: The number of Hessian-vector products taken; n on the dense path.
    """

    values: jax.Array
    vectors: PyTree
    residuals: jax.Array
    converged: jax.Array
    hvps: jax.Array


def eigenpairs(
    loss_fn: LossFn,
    params: PyTree,
    k: int = 1,
    *,
    which: Literal["largest", "smallest"] = "largest",
    start: PyTree = None,
    method: Literal["auto", "dense", "matrix_free"] = "auto",
    tol: float | None = None,
    max_hvps: int = 5000,
    preconditioner: PyTree = None,
) -> Eigenpairs:
    """The k algebraically largest or smallest eigenpairs of the Hessian, Hv = λv. Works under jit and vmap.

    The matrix-free path refines k pairs by Davidson's iteration, then probes from a random direction
    for an eigenvalue that it missed. So a misleading `start` costs products, and not the answer.

    Args:
        loss_fn: `loss_fn(params)` returns a real scalar.
        params: Any pytree of real floating-point arrays. Half precision is widened to float32.
        k: The number of pairs. A repeated eigenvalue counts as often as it occurs.
        which: The end of the spectrum.
        start: Guesses: an earlier result's `vectors`, or one direction shaped like the parameters. The
            first k + 1 are used.
        method: "auto" is dense up to 64 parameters, or if k is over a quarter of them.
        tol: A pair has converged once ‖Hv − λv‖ ≤ tol·|λ|, or is down to the rounding error of Hv. The
            default is 1e-4 in float32 and 1e-6 in float64. The error in λ is usually far smaller.
        max_hvps: Give up after about this many products, with `converged` false.
        preconditioner: The positive diagonal of P, as a pytree like the parameters. The pairs are then
            those of P^(−1/2) H P^(−1/2), which has the eigenvalues of P⁻¹H.

    Example:
        >>> import jax.numpy as jnp, cgd_jax
        >>> loss = lambda x: 0.5 * jnp.sum(jnp.array([3.0, -5.0, 1.0]) * x**2)
        >>> pairs = cgd_jax.eigenpairs(loss, jnp.ones(3), k=2, which="smallest")
        >>> pairs.values.round(4).tolist(), bool(pairs.converged)
        ([-5.0, 1.0], True)
    """
    params = working_params(params)
    size = count_params(params)
    check_request(size, k, tol, max_hvps)
    if which not in ("largest", "smallest"):
        raise ValueError(f'which must be "largest" or "smallest", got {which!r}.')
    if method not in ("auto", "dense", "matrix_free"):
        raise ValueError(f'method must be "auto", "dense" or "matrix_free", got {method!r}.')
    dense = prefers_dense(size, k) if method == "auto" else method == "dense"
    if dense:
        check_dense_fits(params)
    tol = tol or (1e-4 if any(leaf.dtype == jnp.float32 for leaf in jax.tree.leaves(params)) else 1e-6)
    sign = 1 if which == "largest" else -1
    guesses, scale = _flat_inputs(params, start, preconditioner, k)
    return _solve(trace_loss(loss_fn, params), params, guesses, scale, sign, Goal(tol, max_hvps), k, dense)


def sharpness(loss_fn: LossFn, params: PyTree, **options: Any) -> jax.Array:
    """The Hessian's largest algebraic eigenvalue, or NaN if it is not finite or did not converge.

    Near a minimum, gradient descent is stable for rates below 2/sharpness.

    Args:
        loss_fn: `loss_fn(params)` returns a real scalar.
        params: Any pytree of real floating-point arrays.
        **options: `start`, `method`, `tol`, `max_hvps` and `preconditioner`, as for `eigenpairs`.

    Example:
        >>> import jax.numpy as jnp, cgd_jax
        >>> print(f"{cgd_jax.sharpness(lambda x: 1.5 * x[0] ** 2 - 2.5 * x[1] ** 2, jnp.ones(2)):.4f}")
        3.0000
    """
    return _trusted_top(eigenpairs(loss_fn, params, k=1, which="largest", **options))


def prefers_dense(size: int, k: int) -> bool:
    """Is the whole matrix the cheaper way to k of `size` eigenpairs?"""
    return size <= max(DENSE_UP_TO, 4 * k)


def check_count(name: str, value: int) -> None:
    """Refuse anything but a positive whole number that is known before tracing."""
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise TypeError(f"{name} must be a Python integer, got {value!r}.")
    if value < 1:
        raise ValueError(f"{name} must be at least 1, got {value}.")


def check_request(size: float, k: int, tol: float | None, max_hvps: int) -> None:
    """Refuse settings that no eigensolver could meet for `size` parameters."""
    check_count("k", k)
    check_count("max_hvps", max_hvps)
    if k > size:
        raise ValueError(f"k is {k}, but {size} parameters have only {size} eigenvalues.")
    if tol is not None and not 0 < tol < 1:
        raise ValueError(f"tol must be between 0 and 1, got {tol}.")


@jax.jit
def _trusted_top(pairs: Eigenpairs) -> jax.Array:
    return jnp.where(pairs.converged, pairs.values[0], jnp.nan)


@functools.partial(jax.jit, static_argnames="k")
def _flat_inputs(params: PyTree, start: PyTree, preconditioner: PyTree, k: int) -> tuple[jax.Array, jax.Array]:
    """The guesses and P^(−1/2), in shapes that let cold and warm calls share one compiled solver."""
    size, dtype = count_params(params), jnp.result_type(*jax.tree.leaves(params))
    # A row of zeros is drawn at random. The one after the k-th is where a missed pair enters.
    guesses, scale = jnp.zeros((min(k + 1, size), size), dtype), jnp.ones(size, dtype)
    if start is not None:
        given = _rows("start", start, params)[: len(guesses)]
        guesses = guesses.at[: len(given)].set(given)
    if preconditioner is not None:
        scale = jax.lax.rsqrt(_rows("preconditioner", preconditioner, params).reshape(size))
    return guesses, scale


@functools.partial(jax.jit, static_argnames=("k", "dense"))
def _solve(
    loss: TracedLoss, params: PyTree, guesses: jax.Array, scale: jax.Array, sign: int, goal: Goal, k: int, dense: bool
) -> Eigenpairs:
    with full_precision():
        if dense:
            ritz = _dense_pairs(sign * scale * dense_hessian(loss, params) * scale[:, None], k, goal.tol)
        else:
            product = hessian_product(loss, params)
            capacity = 2 * len(guesses) + 16
            ritz = top_pairs(
                lambda v: sign * scale * product(scale * v), guesses, k, goal, capacity=capacity, certify=True
            )
    vectors = jax.vmap(ravel_pytree(params)[1])(ritz.vectors[:k])
    return Eigenpairs(sign * ritz.values[:k], vectors, ritz.residuals[:k], ritz.converged, ritz.hvps)


def _dense_pairs(matrix: jax.Array, k: int, tol: jax.Array) -> Ritz:
    spectrum, vectors = descending_eigh(matrix)
    values, vectors = spectrum[:k], vectors[:k]
    residuals = safe_norm(vectors @ matrix.T - values[:, None] * vectors)
    allowed = tolerances(values, jnp.max(jnp.abs(spectrum)), tol)
    return Ritz(values, vectors, residuals, allowed, (residuals <= allowed).all(), jnp.int32(len(matrix)))


def _rows(name: str, tree: PyTree, params: PyTree) -> jax.Array:
    """One flat row for a pytree like `params`, or several if its leaves have a leading axis."""
    shapes, wanted = ([jnp.shape(leaf) for leaf in jax.tree.leaves(t)] for t in (tree, params))
    leading = shapes[0][:1] if shapes and shapes != wanted else ()
    if jax.tree.structure(tree) != jax.tree.structure(params) or shapes != [leading + shape for shape in wanted]:
        raise ValueError(
            f"{name} must be a pytree like the parameters. Its shapes are {jax.tree.map(jnp.shape, tree)}, "
            f"and theirs are {jax.tree.map(jnp.shape, params)}."
        )
    rows = jax.vmap(flatten)(tree) if leading else flatten(tree)[None]
    return rows.astype(jnp.result_type(*jax.tree.leaves(params)))
