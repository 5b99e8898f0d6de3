"""The stability of an optimiser's step at a point."""

import jax
import jax.numpy as jnp
import optax

from cgd_jax._core.checks import as_count, check_like
from cgd_jax.curvature.products import working_params
from cgd_jax.run import LossFn, PyTree, Run
from cgd_jax.stability.linearization import Precision, assess, check_concrete, check_dense_size
from cgd_jax.stability.step_map import StepMap
from cgd_jax.stability.verdicts import Stability


def step_stability(
    optimizer: optax.GradientTransformation,
    loss_fn: LossFn,
    params: PyTree,
    *,
    opt_state: PyTree = None,
    period: int = 1,
) -> Stability:
    """Does the optimiser return to this point after a small disturbance?

    The Jacobian is that of one whole step, (params, state) ↦ (params, state). For gradient descent it
    is I − ηH, and for `cgd` it is I − η(H − 2K₁diag e − K₂). State that never changes, such as injected
    hyperparameters, is left out, and so are counters.

    The verdict is `inconclusive`, with the reason, if an eigenvalue lies on the unit circle and none
    outside it, as at a minimum with flat directions. So it is if the step is not a fixed smooth map: Adam
    at a zero gradient, a schedule, `MultiSteps`, a line search, `sign`.

    Args:
        optimizer: Any optax transformation.
        loss_fn: `loss_fn(params)` returns a real scalar.
        params: Any pytree of real floating-point arrays. Half precision is widened to float32.
        opt_state: The optimiser's state, such as a final `Run`'s. Defaults to a fresh one.
        period: Judge the cycle of this many steps that passes through the point and the state. The Jacobian is
            then that of the whole cycle, and its eigenvalues are the cycle's multipliers.

    Raises:
        ValueError: If parameters and state have over 2,048 entries. `critical_learning_rate` has no limit.

    Example:
        >>> import optax, cgd_jax
        >>> print(cgd_jax.step_stability(optax.sgd(1.01), lambda x: x**2, 0.0))
        unstable: Errors grow in 1 of 1 modes (spectral radius 1.02). The step overshoots: lower the learning rate.
        >>> print(cgd_jax.step_stability(cgd_jax.cgd(1.01, k1=0.1, k2=0.1), lambda x: x**2, 0.0))
        asymptotically_stable: Every small error decays (spectral radius 0.919).
    """
    if not hasattr(optimizer, "update"):
        raise TypeError(
            f"optimizer must be an optax transformation such as optax.sgd(0.1), got {type(optimizer).__name__}. "
            "The order is step_stability(optimizer, loss_fn, params)."
        )
    check_concrete(params)
    period = as_count("period", period)
    run = Run(loss_fn, working_params(params), optimizer)
    if opt_state is not None:
        check_like("opt_state", opt_state, run.opt_state, "the state of this optimiser for these parameters")
        # In the dtypes of a fresh state, which goes with the widened parameters.
        cast = jax.tree.map(lambda leaf, like: jnp.asarray(leaf, jnp.result_type(like)), opt_state, run.opt_state)
        run = run.replace(opt_state=cast)
    precision = Precision.at(run.params)
    check_dense_size(precision.count)
    step = StepMap(lambda: run, (), precision, period)
    check_dense_size(step.size)
    field = step.field()
    return assess(field, objection=step.objection or field.why_not_smooth(precision.count), period=period)
