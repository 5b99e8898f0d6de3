"""The curvature that an adaptive optimiser feels: that of the Hessian, divided by its step's denominator."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from cgd_jax._core.checks import warn_inconclusive
from cgd_jax._core.jax_internals import is_traced
from cgd_jax._core.linear_step import floats, with_floats
from cgd_jax._core.precision import full_precision
from cgd_jax._core.trees import total
from cgd_jax.curvature.spectrum import sharpness
from cgd_jax.diagnosis.step_kind import StepKind, classify_step
from cgd_jax.run import LossFn, PyTree, Run
from cgd_jax.stability.from_run import takes_run
from cgd_jax.stability.response import alternating_response, as_tree, as_vector, generic_direction, zeros_like
from cgd_jax.stability.traced_run import TracedRun, next_update


@takes_run()
def preconditioned_sharpness(
    loss_fn: LossFn,
    params: PyTree,
    optimizer: optax.GradientTransformation,
    opt_state: PyTree = None,
    *,
    threshold: float | jax.Array | None = None,
    **options: Any,
) -> jax.Array:
    """The largest eigenvalue of P⁻¹H, with P the diagonal that the optimiser's next step divides by, held fixed.

    P comes from the optimiser's own `update`, so `eps_root`, bias corrections and frozen leaves all count. That
    cannot tell P from the rate and the momentum, so `threshold` fixes the unit: the result reaches it just where
    the step starts to overshoot. `diagnose` gives the same without holding P fixed, and counts clipping too.

    `preconditioned_sharpness(run, threshold=...)` takes the first four arguments from a `Run`.

    Args:
        loss_fn: `loss_fn(params)` returns a real scalar.
        params: Any pytree of real floating-point arrays.
        optimizer: The run's optax transformation.
        opt_state: Its state.
        threshold: `stability_threshold` for this optimiser at its present rate, or 1 for the share of it.
        **options: As for `sharpness`.

    Returns:
        NaN where `sharpness` is, or if the step is no fixed diagonal times a momentum: Adam's first step, LAMB,
        Lion, Muon, accumulation. Outside `jit` and `vmap`, it comes with an `InconclusiveWarning`.

    Example:
        >>> import optax, cgd_jax
        >>> loss, tx = lambda x: 3 * x**2, optax.adam(0.1, b1=0.0)
        >>> _, state = tx.update(12.0, tx.init(2.0))
        >>> threshold = cgd_jax.stability_threshold("adam", 0.1, momentum=0.0)
        >>> print(f"{cgd_jax.preconditioned_sharpness(loss, 2.0, tx, state, threshold=threshold):.3f}")  # H = 6, P = 12
        0.500
    """
    if not hasattr(optimizer, "update") or opt_state is None or threshold is None:
        raise TypeError(
            "Call preconditioned_sharpness(loss_fn, params, optimizer, opt_state, threshold=stability_threshold(...)). "
            "It reads b2 and eps from the optimiser, since a state cannot tell Adam from Adamax or LAMB."
        )
    diagonal, unit = _critical_curvatures(TracedRun.of(Run(loss_fn, params, optimizer, opt_state=opt_state)))
    if not is_traced(unit) and np.isnan(unit):
        warn_inconclusive("The preconditioned sharpness is NaN: this step is no fixed diagonal times a momentum.")
        return unit
    return threshold * unit * sharpness(loss_fn, params, preconditioner=diagonal, **options)


@full_precision()
def _critical_curvatures(run: TracedRun) -> tuple[PyTree, jax.Array]:
    """The curvature at which each entry would overshoot, and a factor that is 1, or NaN if there is none."""
    _, update, point = jax.lax.stop_gradient(run).evaluated()
    params, state = point.params, point.state
    ahead, behind, rest = (next_update(update, point, factor)[1] for factor in (1.0, -1.0, 0.0))
    # One call of a cycle is no whole step, so the next call is classified too.
    kinds = classify_step(update, point), classify_step(update, point._replace(state=ahead))
    zeros, moments = zeros_like(params), _even_change(*map(floats, (state, ahead, behind, rest)))
    held = point._replace(grad=zeros, state=with_floats(state, moments))
    respond = functools.partial(alternating_response, update, held)
    direction, other = (as_tree(generic_direction(as_vector(params), seed), params) for seed in (0, 1))
    gains, decays, both = respond(direction, zeros), respond(zeros, direction), respond(other, other)
    diagonal, unit = _diagonal(kinds, *map(as_vector, (direction, gains, decays, other, both)))
    return as_tree(diagonal, params), unit


@jax.jit
def _even_change(*states: list[jax.Array]) -> list[jax.Array]:
    """The state plus the part of its change that does not depend on the gradient's sign: the second moments'."""
    return jax.tree.map(lambda old, ahead, behind, rest: old + ((ahead + behind) / 2 - rest), *states)


@jax.jit
def _diagonal(
    kinds: tuple[StepKind, StepKind], direction: PyTree, gains: PyTree, decays: PyTree, other: PyTree, both: PyTree
) -> tuple[PyTree, jax.Array]:
    """From −G and −W along `direction`. If diagonal, they predict `both`, which is their sum along `other`."""
    gains, decays = optax.tree.div(gains, direction), optax.tree.div(decays, direction)
    coupled = total(lambda u, x, g, w: jnp.abs(u - (g + w) * x), both, other, gains, decays)
    usable = coupled <= 1e-3 * total(lambda g, w: jnp.abs(g) + jnp.abs(w), gains, decays)
    usable &= kinds[0].has_edge & kinds[1].has_edge
    # A frozen entry overshoots at no curvature, so its value is infinite.
    diagonal = jax.tree.map(lambda g, w: jnp.where(usable, (2 + w) / jnp.abs(g), 1), gains, decays)
    return diagonal, jnp.where(usable, 1.0, jnp.nan)
