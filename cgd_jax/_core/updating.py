"""Call any optimiser's `update` with the keywords that it takes, or say why it cannot be called."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from cgd_jax._core import PyTree


def update_keywords(value_fn: Callable[[PyTree], jax.Array], value: jax.Array, grad: PyTree) -> dict[str, Any]:
    """All that an optimiser of optax may ask of the loss. SAM asks for `grad_fn`, and Sophia for `obj_fn`."""

    def loss(params: PyTree, *, grad_fn: Any = None, obj_fn: Any = None) -> jax.Array:
        # optax's line searches pass on the keywords that they do not know, and refuse any that the loss does not name.
        return value_fn(params)

    return {
        "value": value,
        "grad": grad,
        "value_fn": loss,
        "grad_fn": lambda params, _: jax.grad(value_fn)(params),
        "obj_fn": value_fn,
    }


def optimizer_gradient(grad: PyTree) -> PyTree:
    """The loss's gradient as `update` takes it. Lookahead takes only that of its fast parameters."""
    return grad.fast if isinstance(grad, optax.LookaheadParams) else grad


def call_update(
    optimizer: optax.GradientTransformation, grad: PyTree, opt_state: PyTree, params: PyTree, /, **keywords: Any
) -> tuple[PyTree, PyTree]:
    """`optimizer.update(grad, opt_state, params)`, with those of `keywords` that it takes."""
    try:
        updates, opt_state_after = _offer(optimizer.update, (grad, opt_state, params), keywords)
    except Exception as error:
        if cause := _other_convention(optimizer, grad, opt_state, params):
            raise TypeError(cause) from error
        error.add_note(
            f"The optimiser's update failed. It was offered the keywords {', '.join(keywords) or '(none)'}. "
            "optax.chain does not pass them on to MultiSteps, nor sam to its optimisers: make those outermost."
        )
        raise
    if _shapes(updates) != _shapes(params) and (cause := _other_convention(optimizer, grad, opt_state, params)):
        raise TypeError(cause)
    return updates, opt_state_after


def _offer(update: Callable[..., Any], args: tuple[PyTree, ...], keywords: Mapping[str, Any]) -> Any:
    # The signature decides, not the class. MultiSteps takes keywords without saying so, and SAM says so and takes one.
    parameters = inspect.signature(update).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return update(*args, **{name: value for name, value in keywords.items() if name in parameters})
    try:
        return update(*args, **keywords)
    except TypeError:
        # A wrapper, such as a chain around SAM, hands every keyword to an update whose signature cannot be seen from
        # here. Give fewer only if an invented keyword fails too: any other TypeError is a real fault.
        for names in (("grad_fn",), ("value", "grad", "value_fn"), ()):
            fewer = {name: keywords[name] for name in names if name in keywords}
            with_invented = fewer | {"unknown_keyword": None}
            if _result_shapes(update, args, fewer) and not _result_shapes(update, args, with_invented):
                return update(*args, **fewer)
        raise


def _other_convention(
    optimizer: optax.GradientTransformation, grad: PyTree, opt_state: PyTree, params: PyTree
) -> str | None:
    """Why the optimiser is refused, if it would work on another kind of gradient or of parameters."""

    def fits(grad: PyTree, params: PyTree) -> bool:
        result = _result_shapes(optimizer.update, (grad, opt_state, params), {})
        return result is not None and _shapes(result[0]) == _shapes(params)

    if fits(jax.tree.map(lambda leaf: jnp.stack([leaf] * 2), grad), params):
        return "The optimiser needs one gradient for each example, as dpsgd does, and a Run has only their mean."
    if fits(grad, optax.LookaheadParams(params, params)):
        return (
            "The optimiser keeps fast and slow parameters. Start from optax.LookaheadParams.init_synced(params), "
            "and take the loss of params.fast."
        )
    return None


def _result_shapes(update: Callable[..., Any], args: tuple[PyTree, ...], keywords: Mapping[str, Any]) -> Any:
    """The shapes that the call would return, or None if it would fail."""
    try:
        return jax.eval_shape(lambda: update(*args, **keywords))
    except Exception:
        return None


def _shapes(tree: PyTree) -> list[tuple[int, ...]]:
    return [jnp.shape(leaf) for leaf in jax.tree.leaves(tree)]
