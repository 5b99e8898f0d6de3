"""The extreme eigenpairs of the Hessian or of any symmetric operator, and the sharpness."""

from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax

from cgd_jax._core import PyTree
from cgd_jax._core.checks import as_count, check_choice, check_like, shape_difference
from cgd_jax._core.precision import widen
from cgd_jax._core.tracing import Traced
from cgd_jax.curvature.davidson import RitzPairs
from cgd_jax.curvature.dense import check_dense_fits
from cgd_jax.curvature.lanczos import TopValue
from cgd_jax.curvature.operators import trace_operator
from cgd_jax.curvature.products import NON_FINITE_PRODUCT, Operator, trace_loss, warn_if_nan
from cgd_jax.curvature.solving import Eigenproblem, first_guesses, solve_pairs, solve_top_value, top_if_converged
from cgd_jax.run import LossFn, real_params

# Up to here the whole matrix takes no more products than an iteration would, and compiles sooner.
DENSE_UP_TO = 64
_MAX_HVPS = 5000
# `sharpness` has this many times the default `tol`, since Lanczos's value is far better than its proven bound.
_SHARPNESS_TOL_FACTOR = 10


class Eigenpairs(NamedTuple):
    """What `eigenpairs` found, from the end of the spectrum inwards.

    Attributes:
        values: Shape (k,). NaN where the loss or its derivatives are not finite.
        vectors: Orthonormal eigenvectors: a pytree like the parameters, with a leading axis of length k.
        residuals: ‖Hv − λv‖ for each pair, or the rounding error of Hv if that is larger, as in bfloat16.
            H has an eigenvalue within this distance of λ.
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
    max_hvps: int = _MAX_HVPS,
    preconditioner: PyTree = None,
) -> Eigenpairs:
    """The k algebraically largest or smallest eigenpairs of the Hessian, Hv = λv. Works under jit and vmap.

    The matrix-free path finds k pairs, then runs Lanczos from a random direction to rule out an
    eigenvalue that it missed. So a misleading `start` costs products, and not the answer. Its
    values can be differentiated; the derivatives of its vectors are NaN.

    Args:
        loss_fn: `loss_fn(params)` returns a real scalar.
        params: Any pytree of real floating-point arrays. Half precision is widened to float32.
        k: The number of pairs. A repeated eigenvalue counts as often as it occurs.
        which: The end of the spectrum.
        start: Guesses: an earlier result's `vectors`, or one direction shaped like the parameters. The
            first k are used.
        method: "auto" is dense up to 64 parameters, or if k is over a quarter of them.
        tol: A pair has converged once ‖Hv − λv‖ ≤ tol·|λ|, or is down to the rounding error of Hv. The
            default is 1e-4 in float32 and 1e-6 in float64. The error in λ is usually far smaller.
        max_hvps: Give up after about this many products, with `converged` false. It also gives up once
            the residuals have stopped falling.
        preconditioner: The positive diagonal of P, as a pytree like the parameters. The pairs are then
            those of P^(−1/2) H P^(−1/2), which has the eigenvalues of P⁻¹H.

    Example:
        >>> import jax.numpy as jnp, cgd_jax
        >>> loss = lambda x: 0.5 * jnp.sum(jnp.array([3.0, -5.0, 1.0]) * x**2)
        >>> pairs = cgd_jax.eigenpairs(loss, jnp.ones(3), k=2, which="smallest")
        >>> pairs.values.round(4).tolist(), bool(pairs.converged)
        ([-5.0, 1.0], True)
    """
    params = real_params(params)
    options = {"which": which, "method": method, "tol": tol, "max_hvps": max_hvps, "preconditioner": preconditioner}
    problem = _checked_problem(trace_loss(loss_fn, params), widen(params), k, of_hessian=True, **options)
    return _as_eigenpairs(_pairs_from(start, problem))


def operator_eigenpairs(
    matvec: Operator,
    like: PyTree,
    k: int = 1,
    *,
    which: Literal["largest", "smallest"] = "largest",
    start: PyTree = None,
    **options: Any,
) -> Eigenpairs:
    """`eigenpairs` for any symmetric operator. One that is not symmetric does not converge.

    Args:
        matvec: A linear function from a pytree to one like it, such as `gauss_newton_operator` returns.
        like: A pytree with the operator's shapes, dtypes and shardings: arrays or `jax.ShapeDtypeStruct`s.
        k: The number of pairs.
        which: The end of the spectrum.
        start: Guesses, as for `eigenpairs`.
        **options: `method`, `tol`, `max_hvps` and `preconditioner`, as for `eigenpairs`.

    Example:
        >>> import jax.numpy as jnp, cgd_jax
        >>> pairs = cgd_jax.operator_eigenpairs(lambda v: jnp.arange(100.0) * v, jnp.zeros(100), k=2)
        >>> pairs.values.round(2).tolist()
        [99.0, 98.0]
    """
    operator, like = trace_operator(matvec, like)
    problem = _checked_problem(operator, like, k, of_hessian=False, which=which, **options)
    return _as_eigenpairs(_pairs_from(start, problem))


def sharpness(loss_fn: LossFn, params: PyTree, *, start: PyTree = None, **options: Any) -> jax.Array:
    """The Hessian's largest algebraic eigenvalue, or NaN if it is not finite or did not converge.

    Near a minimum, gradient descent is stable for rates below 2/sharpness. Above 64 parameters it takes only
    Hessian-vector products, until an eigenvalue more than `tol` above its value is ruled out: by default 1e-3 in
    float32 and 1e-5 in float64. `jax.grad` passes through it at any size. Outside `jit` and `vmap`, a NaN comes with
    an `InconclusiveWarning` that gives the reason.

    Args:
        loss_fn: `loss_fn(params)` returns a real scalar.
        params: Any pytree of real floating-point arrays.
        start: Guesses. With them, the products and the memory are those of `eigenpairs`.
        **options: `method`, `tol`, `max_hvps` and `preconditioner`, as for `eigenpairs`.

    Example:
        >>> import jax.numpy as jnp, cgd_jax
        >>> print(f"{cgd_jax.sharpness(lambda x: 1.5 * x[0] ** 2 - 2.5 * x[1] ** 2, jnp.ones(2)):.4f}")
        3.0000
    """
    params = real_params(params)
    loss = trace_loss(loss_fn, params)
    problem = _checked_problem(loss, widen(params), 1, of_hessian=True, which="largest", **options)
    if problem.dense or start is not None:
        top = top_if_converged(_pairs_from(start, problem))
    else:
        bound = options.get("tol") or _SHARPNESS_TOL_FACTOR * problem.tol
        top = solve_top_value(problem, bound, seed=0)
    warn_if_nan("The sharpness", top.value, lambda: _why_unconverged(top, problem))
    return top.value


def check_request(size: float, k: int, tol: float | None) -> None:
    """Refuse settings that no eigensolver could meet for `size` parameters."""
    if k > size:
        raise ValueError(f"k is {k}, but {size} parameters have only {size} eigenvalues.")
    if tol is not None and not 0 < tol < 1:
        raise ValueError(f"tol must be between 0 and 1, got {tol}.")


def prefers_dense(size: int, k: int) -> bool:
    """Is the whole matrix the cheaper way to k of `size` eigenpairs?"""
    return size <= max(DENSE_UP_TO, 4 * k)


def _checked_problem(
    function: Traced,
    params: PyTree,
    k: int,
    *,
    of_hessian: bool,
    which: str,
    method: str = "auto",
    tol: float | None = None,
    max_hvps: int = _MAX_HVPS,
    preconditioner: PyTree = None,
) -> Eigenproblem:
    size, k, max_hvps = optax.tree.size(params), as_count("k", k), as_count("max_hvps", max_hvps)
    check_request(size, k, tol)
    check_choice("which", which, ("largest", "smallest"))
    check_choice("method", method, ("auto", "dense", "matrix_free"))
    if preconditioner is not None:
        check_like("preconditioner", preconditioner, params)
    dense = prefers_dense(size, k) if method == "auto" else method == "dense"
    if dense:
        check_dense_fits(params)
    has_float32 = any(leaf.dtype == jnp.float32 for leaf in jax.tree.leaves(params))
    tol = float(tol or (1e-4 if has_float32 else 1e-6))
    sign = 1.0 if which == "largest" else -1.0
    return Eigenproblem(function, params, tol, k, max_hvps, dense, of_hessian, preconditioner, sign)


def _pairs_from(start: PyTree, problem: Eigenproblem) -> RitzPairs:
    stacked = start is not None and bool(shape_difference(start, problem.params))
    if stacked:
        check_like("start", start, problem.params, leading_axes=1)
    guesses = None if problem.dense else first_guesses(problem.params, problem.k, start, stacked)
    return solve_pairs(problem, guesses)


def _as_eigenpairs(ritz: RitzPairs) -> Eigenpairs:
    return Eigenpairs(ritz.values, ritz.vectors, ritz.residuals, ritz.converged, hvps=ritz.products)


def _why_unconverged(top: TopValue, problem: Eigenproblem) -> str:
    if not jnp.isfinite(top.radius):
        return NON_FINITE_PRODUCT
    if not problem.dense and int(top.products) + 2 >= problem.max_products:  # Davidson needs two to go on.
        return f"it had not converged after {top.products} Hessian-vector products. Raise max_hvps, or tol"
    return (
        "the Hessian-vector products are not those of a symmetric matrix. A custom derivative or a stop_gradient "
        "can cause that, and so can rounding noise that is larger than tol"
    )
