"""A loss as the solvers take it: traced, with its Hessian-vector products and their rounding error."""

import contextlib
from collections.abc import Callable, Generator, Hashable

import jax
import jax.numpy as jnp
import numpy as np
import optax

from cgd_jax._core import PyTree, jax_internals, trees
from cgd_jax._core.checks import warn_inconclusive
from cgd_jax._core.jax_internals import is_traced, lacks_forward_mode
from cgd_jax._core.precision import full_precision, widen, working_dtype
from cgd_jax._core.tracing import Traced, trace_differentiable
from cgd_jax.run import LossFn, real_params, scalar_loss

NON_FINITE_PRODUCT = "a product was not finite, as where the loss or its first two derivatives are not"

Operator = Callable[[PyTree], PyTree]


def working_params(params: PyTree) -> PyTree:
    """`params`, checked, with half precision widened to float32."""
    return widen(real_params(params))


def trace_loss(loss_fn: LossFn, params: PyTree, *args: PyTree) -> Traced:
    """Trace `loss_fn(params, *args)` for arguments of these shapes, with the parameters as `widen` gives them."""
    if not callable(loss_fn):
        raise TypeError(f"loss_fn must be a function, got {type(loss_fn).__name__}.")

    def checked(params: PyTree, *args: PyTree) -> jax.Array:
        return scalar_loss(lambda x: loss_fn(x, *args))(params)

    return trace_widened(checked, params, *args)


def trace_widened(function: Callable[..., PyTree], tree: PyTree, *args: PyTree) -> Traced:
    """Trace `function` at `widen(tree)`. If it takes only the half-precision leaves themselves, they are cast back."""
    try:
        return trace_differentiable(function, widen(tree), *args)
    except Exception:
        if all(leaf.dtype == working_dtype(leaf) for leaf in jax.tree.leaves(tree)):
            raise
    # This trace differs only in the dtypes, so it raises again any error that had another cause.
    return trace_differentiable(lambda x, *args: function(optax.tree.cast_like(x, tree), *args), widen(tree), *args)


def product_rounding(function: Traced, params: PyTree) -> float:
    """The error to expect of a product with a unit vector like `params`, over the operator's norm."""
    dtypes = [leaf.dtype for leaf in jax.tree.leaves(params)] + jax_internals.narrowed_dtypes(function.jaxpr)
    coarsest = max(map(jnp.finfo, dtypes), key=lambda limits: float(limits.eps))
    # Half-precision sums accumulate in float32, so their error does not grow with their length.
    return float(coarsest.eps) * (32 if coarsest.bits >= 32 else 2)


def hessian_product(loss: Traced, params: PyTree) -> Operator:
    """v ↦ Hv, as a pytree of the arrays that it keeps. It is NaN where the loss is not finite.

    The forward and backward passes at `params` are done once, here, and shared by all products.
    """
    axes = _mapped_axes(loss)

    def gradient(x: PyTree) -> PyTree:
        value, pull_back = jax.vjp(loss, x)
        # Where the loss is undefined, a NaN cotangent makes every product NaN, with no test in the products.
        defined = jnp.isfinite(value) & _same_on_all_devices(params, axes)
        (grad,) = pull_back(jnp.where(defined, jnp.ones_like(value), jnp.nan))
        return jax.lax.pmean(grad, axes)

    with full_precision(), _explaining_a_missing_derivative(loss, params):
        linear = jax.linearize(gradient, params)[1]
        if loss.has_custom_derivative and lacks_forward_mode(linear, params):
            linear = jax.tree_util.Partial(_only_output, jax.vjp(gradient, params)[1])
            jax.eval_shape(linear, params)  # If the transpose cannot be run either, the error must arise here.
    return linear


def with_true_second_derivative(loss_fn: LossFn, *, straight_through: bool = False) -> LossFn:
    """`loss_fn`, with the same value and gradient, and a gradient that is differentiated as the function that it is.

    `stop_gradient` and `custom_vjp` shape a loss's gradient. When JAX differentiates that gradient again, it still
    holds a stopped target fixed, although the target moves with the parameters, and it refuses the custom rule.

    Args:
        loss_fn: `loss_fn(params)` or `loss_fn(params, batch)`.
        straight_through: Keep straight-through estimators of rounding. The true slope is zero, and holds only for
            a change too small to cross a rounding level.
    """

    def loss(params: PyTree, *batch: PyTree) -> jax.Array:
        on_batch = scalar_loss(lambda params: loss_fn(params, *batch))
        plain = jax_internals.without_derivative_rules(jax.value_and_grad(on_batch), straight_through=straight_through)

        def rule(primals: tuple[PyTree], tangents: tuple[PyTree]) -> tuple[jax.Array, jax.Array]:
            value, grad = plain(*primals)
            return value, jnp.asarray(trees.dot(grad, *tangents), value.dtype)

        function = jax.custom_jvp(on_batch)
        function.defjvp(rule)
        return function(params)

    return loss


def warn_if_nan(name: str, value: PyTree, reason: Callable[[], str] = lambda: NON_FINITE_PRODUCT) -> None:
    """Warn if `value` holds a NaN. Under `jit` or `vmap` that is not known yet."""
    if not is_traced(value) and any(np.isnan(leaf).any() for leaf in jax.tree.leaves(value)):
        warn_inconclusive(f"{name} is NaN: {reason()}.")


@contextlib.contextmanager
def _explaining_a_missing_derivative(loss: Traced, params: PyTree) -> Generator[None]:
    try:
        yield
    except Exception as error:  # JAX has no class of its own for this. For a Pallas kernel it fails an assertion.
        jax.eval_shape(jax.grad(loss), params)  # If there is no gradient either, JAX's own error names the cause.
        raise TypeError(
            "The loss has a gradient, but JAX cannot take its second derivative. The usual cause is a fused kernel "
            "or a callback under custom_vjp, such as flash attention. Measure the curvature on the same model in "
            'plain JAX operations, as with jax.nn.dot_product_attention(..., implementation="xla"). '
            f"JAX raised {type(error).__name__}: {error}"
        ) from error


def _only_output(pull_back: Callable[[PyTree], tuple[PyTree]], vector: PyTree) -> PyTree:
    return pull_back(vector)[0]


def _mapped_axes(loss: Traced) -> tuple[Hashable, ...]:
    """The axes of `pmap` or `shard_map` across which the loss communicates.

    Under `pmap` a derivative of such a loss is each device's own, and only their mean is the loss's.
    """
    if varying := jax_internals.varying_axes(loss.jaxpr):
        raise ValueError(
            f"Inside shard_map, the parameters and the loss must be the same on every device, but they vary over "
            f"{sorted(varying, key=str)}. Take the pmean of the loss. For sharded parameters, make the call outside "
            "shard_map, where nothing is gathered."
        )
    return jax_internals.collective_axes(loss.jaxpr)


def _same_on_all_devices(params: PyTree, axes: tuple[Hashable, ...]) -> jax.Array | bool:
    """`pmap` does not say which leaves are shared, so a Hessian over parameters that differ cannot be formed."""
    if not axes:
        return True
    params = jax.lax.stop_gradient(params)
    spread = optax.tree.sub(jax.lax.pmax(params, axes), jax.lax.pmin(params, axes))
    return trees.largest(spread) == 0
