"""The curvature that Adam and RMSProp feel: that of the Hessian divided by their step's denominator."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from cgd_jax.curvature.spectrum import sharpness
from cgd_jax.run import LossFn, PyTree, widen


def preconditioned_sharpness(
    loss_fn: LossFn,
    params: PyTree,
    opt_state: optax.OptState,
    *,
    eps: float,
    b2: float | None = None,
    eps_in_sqrt: bool | None = None,
    **options: Any,
) -> jax.Array:
    """The largest eigenvalue of P⁻¹H, with P the diagonal that Adam or RMSProp last divided its step by.

    Compare it with `stability_threshold`. It is NaN if it cannot be trusted, and before the first step.

    Args:
        loss_fn: `loss_fn(params)` returns a real scalar.
        params: Any pytree of real floating-point arrays.
        opt_state: A state that holds one of `optax.adam`, `adamw`, `nadam` or `rmsprop`, at any depth.
        eps: The optimiser's `eps`. It has no default, since the state does not record it.
        b2: Adam's `b2`, or RMSProp's `decay` if it corrects its bias.
        eps_in_sqrt: P is √(ν + eps), and not √ν + eps. As in optax, the default is True for RMSProp alone.
        **options: As for `sharpness`.

    Example:
        >>> import optax, cgd_jax
        >>> _, run = cgd_jax.trajectory(cgd_jax.Run(lambda x: 3 * x**2, 2.0, optax.adam(0.1)), steps=1)
        >>> found = cgd_jax.preconditioned_sharpness(run.loss_fn, run.params, run.opt_state, b2=0.999, eps=1e-8)
        >>> print(f"{found:.3f}")  # H = 6, and P = |g| = 12
        0.500
    """
    diagonal = preconditioner(opt_state, eps=eps, b2=b2, eps_in_sqrt=eps_in_sqrt)
    return sharpness(loss_fn, params, preconditioner=diagonal, **options)


def preconditioner(
    opt_state: optax.OptState, *, eps: float, b2: float | None = None, eps_in_sqrt: bool | None = None
) -> PyTree:
    """The diagonal P of `preconditioned_sharpness`, to pass to `eigenpairs`. The arguments are the same.

    Example:
        >>> import optax, cgd_jax
        >>> tx = optax.rmsprop(0.1, decay=0.75)
        >>> _, state = tx.update(4.0, tx.init(1.0))
        >>> print(preconditioner(state, eps=1e-8))
        2.0
    """
    moments = _find_moments(opt_state)
    if "count" in moments._fields and b2 is None:
        raise TypeError("This optimiser corrects the bias of its second moment, so b2 is needed. optax's is 0.999.")
    in_sqrt = not isinstance(moments, optax.ScaleByAdamState) if eps_in_sqrt is None else eps_in_sqrt
    return _denominator(moments, eps, b2, in_sqrt)


def _is_moments(node: Any) -> bool:
    # By name, because optax does not export all of these classes.
    return type(node).__name__ in ("ScaleByAdamState", "ScaleByRmsState", "ScaleByRmsWithCountState")


def _find_moments(opt_state: optax.OptState) -> Any:
    found = [node for node in jax.tree.leaves(opt_state, is_leaf=_is_moments) if _is_moments(node)]
    if len(found) != 1:
        raise ValueError(
            f"opt_state must hold the state of one Adam or uncentred RMSProp, but holds {len(found)}. "
            "For any other diagonal P, call sharpness(loss_fn, params, preconditioner=P)."
        )
    return found[0]


@functools.partial(jax.jit, static_argnames="in_sqrt")
def _denominator(moments: Any, eps: Any, b2: Any, in_sqrt: bool) -> PyTree:
    nu = jax.tree.map(widen, moments.nu)
    if "count" in moments._fields:
        nu = optax.tree.bias_correction(nu, b2, moments.count)
    unused = jnp.array([(x == 0).all() for x in jax.tree.leaves(nu)]).all()
    return jax.tree.map(lambda x: jnp.where(unused, jnp.nan, jnp.sqrt(x + eps) if in_sqrt else jnp.sqrt(x) + eps), nu)
