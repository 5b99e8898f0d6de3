"""The learning rate at which minibatch noise makes small errors grow in mean square."""

import jax
import jax.numpy as jnp
import numpy as np

from cgd_jax._core.checks import as_count, check_choice
from cgd_jax._core.tracing import Traced
from cgd_jax.curvature import stacks
from cgd_jax.curvature.dataset import dataset_loss
from cgd_jax.curvature.products import trace_loss, working_params
from cgd_jax.run import LossFn, PyTree, real_params
from cgd_jax.stability import mean_square, replicas, spectra
from cgd_jax.stability.critical_rate import (
    FIRST_RATE,
    CriticalRate,
    UnknownRateError,
    check_maker,
    is_adaptive,
    noiseless_rate,
    rate_or_warning,
)
from cgd_jax.stability.from_run import takes_run
from cgd_jax.stability.landscape import NO_HESSIAN, Landscape
from cgd_jax.stability.spectra import MakeOptimizer

_ROWS_AT_ONCE = 256  # at least, in the loss over all the data


@takes_run()
def stochastic_critical_rate(
    make_optimizer: MakeOptimizer,
    batch_loss: LossFn,
    params: PyTree,
    data: PyTree,
    batch_size: int,
    *,
    method: str = "auto",
    steps: int = 4000,
    copies: int = 32,
    key: jax.Array | None = None,
) -> CriticalRate:
    """The rate above which small errors at this point grow in mean square, on batches drawn with replacement.

    Each batch has a Hessian of its own, so this is below `critical_learning_rate`, and far below it for small
    batches. For SGD in one dimension it is 2ā/(ā² + Var(a)/B), where a is a row's curvature. It serves SGD,
    momentum, weight decay and any other optimiser that is linear in the gradient. Directions in which the whole
    loss is flat, or curves down, set no limit, unless weight decay curves them.

    `stochastic_critical_rate(run, data, batch_size)` takes the first three arguments from a `Run` with minibatches.

    Args:
        make_optimizer: `make_optimizer(rate)` returns an optax transformation, as `optax.sgd` does.
        batch_loss: `batch_loss(params, batch)` returns the mean over the batch's rows.
        params: Any pytree of real floating-point arrays.
        data: A pytree of arrays with one number of rows.
        batch_size: The rows in a batch.
        method: "exact" solves the equation of the errors' covariance, from every row's Hessian. "matrix_free"
            follows copies of a small error through random batches. It is usually within a few percent, and rougher
            for data with heavy tails. "auto" is exact while rows × parameters³ is under 10⁹.
        steps: The length of the matrix-free run. Give it at least ten passes over the data.
        copies: How many errors it follows. Each takes one or two Hessian-vector products on a batch at every step.
        key: The source of its batches. Defaults to `jax.random.key(0)`.

    Returns:
        A float with a `reason`. It is 0, `inf` or NaN where `critical_learning_rate` is, and NaN, with a warning,
        for an adaptive optimiser or a search that did not settle.

    Example:
        >>> import jax.numpy as jnp, optax, cgd_jax
        >>> batch_loss = lambda w, a: jnp.mean(a) * w**2 / 2
        >>> rate = cgd_jax.stochastic_critical_rate(optax.sgd, batch_loss, 0.0, jnp.array([1.0, 3.0]), batch_size=1)
        >>> print(f"{rate:.4f}")  # and 1 without the noise
        0.8000
    """
    check_maker(
        make_optimizer, params, "stochastic_critical_rate(make_optimizer, batch_loss, params, data, batch_size)"
    )
    check_choice("method", method, ("auto", "exact", "matrix_free"))
    batch_size, steps, copies = as_count("batch_size", batch_size), as_count("steps", steps), as_count("copies", copies)
    data = jax.tree.map(jnp.asarray, data)
    landscape = Landscape(dataset_loss(batch_loss, data, max(batch_size, _ROWS_AT_ONCE)), working_params(params))

    def loss_on(rows: int) -> Traced:
        return trace_loss(batch_loss, real_params(params), jax.tree.map(lambda x: x[np.zeros(rows, int)], data))

    def find() -> CriticalRate:
        if not landscape.has_hessian:
            raise UnknownRateError(NO_HESSIAN)
        noiseless = noiseless_rate(make_optimizer, landscape)
        if not 0 < noiseless < np.inf:
            return noiseless
        settings = FIRST_RATE / landscape.unit, landscape.unit
        quadratic = spectra.quadratic_step(make_optimizer, landscape, *settings)
        if is_adaptive(quadratic, *settings):
            raise UnknownRateError("An adaptive optimiser is not linear in the gradient. Use diagnose on its run.")
        if method != "matrix_free":
            try:
                hessians = mean_square.row_hessians(loss_on, landscape, data, batch_size)
                rate = mean_square.exact_limit(quadratic, settings, hessians, noiseless, batch_size)
                return _explained(rate, batch_size)
            except mean_square.NotExactError:
                if method == "exact":
                    raise
        sampling = replicas.Sampling(batch_size, copies, steps, jax.random.key(0) if key is None else key)
        rate, scatter = replicas.estimated_limit(quadratic, landscape, loss_on(batch_size), data, noiseless, sampling)
        if rate > noiseless and _is_a_mean(batch_loss, landscape.params, data):
            rate = noiseless  # Errors whose mean grows cannot shrink in mean square.
        return _explained(rate, batch_size, f", as estimated with a scatter of {scatter:.1%}")

    return rate_or_warning(find)


def _is_a_mean(batch_loss: LossFn, params: PyTree, data: PyTree) -> bool:
    """Is the curvature the same with each row taken twice? The noiseless limit of a sum depends on its batch size."""
    rows = jnp.arange(min(len(jax.tree.leaves(data)[0]), _ROWS_AT_ONCE))
    batches = stacks.take(data, rows), stacks.take(data, jnp.tile(rows, 2))
    once, twice = (Landscape(lambda x, batch=batch: batch_loss(x, batch), params).typical for batch in batches)
    return bool(np.isclose(once, twice, rtol=0.02, atol=0))


def _explained(rate: float, batch_size: int, how: str = "") -> CriticalRate:
    return CriticalRate(rate, f"With batches of {batch_size}, small errors grow in mean square above {rate:.4g}{how}.")
