"""A training run, and the one step that every tool in the package takes."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from cgd_jax._core.checks import as_count
from cgd_jax._core.updating import call_update, optimizer_gradient, update_keywords

PyTree = Any
LossFn = Callable[..., Any]


@dataclasses.dataclass(frozen=True, eq=False)
class Run:
    """A loss, a point and an optimiser: all that is needed to take the next step.

    Args:
        loss_fn: `loss_fn(params)`, or `loss_fn(params, batch)` with a `batch_fn`. Returns a real scalar.
        params: Any pytree of real floating-point arrays.
        optimizer: Any optax transformation. Its `update` is offered `value`, `grad`, `value_fn`, SAM's
            `grad_fn` and Sophia's `obj_fn`.
        batch_fn: `batch_fn(key, step)` returns the batch of one step. Its `key` is new at every step:
            `jax.random.fold_in(run.key, step)`.
        key: The source of the batches' keys. Defaults to `jax.random.key(0)`.
        opt_state: The optimiser's state. Defaults to `optimizer.init(params)`.
        step: The number of steps taken so far.

    Example:
        >>> import optax, cgd_jax
        >>> run = cgd_jax.Run(lambda x: x**2, 1.0, optax.sgd(0.25))
        >>> history, final = cgd_jax.trajectory(run, steps=2)
        >>> float(final.params), int(final.step)
        (0.25, 2)
    """

    loss_fn: LossFn
    params: PyTree
    optimizer: optax.GradientTransformation
    _: dataclasses.KW_ONLY
    batch_fn: Callable[[jax.Array, jax.Array], Any] | None = None
    key: jax.Array | None = None
    opt_state: PyTree = None
    step: int | jax.Array = 0

    def __post_init__(self) -> None:
        if not callable(self.loss_fn):
            raise TypeError(f"loss_fn must be a function, got {type(self.loss_fn).__name__}.")
        if not (hasattr(self.optimizer, "init") and hasattr(self.optimizer, "update")):
            raise TypeError(
                "optimizer must be an optax transformation such as optax.sgd(0.1), "
                f"got {type(self.optimizer).__name__}. The order is Run(loss_fn, params, optimizer)."
            )
        if isinstance(self.step, int | float):
            object.__setattr__(self, "step", as_count("step", self.step, least=0))
        object.__setattr__(self, "params", real_params(self.params))
        if self.opt_state is None:
            object.__setattr__(self, "opt_state", self.optimizer.init(self.params))

    def value_fn(self) -> Callable[[PyTree], jax.Array]:
        """The loss as a function of the parameters alone, on the batch of the next step."""
        if self.batch_fn is None:
            return scalar_loss(self.loss_fn)
        key = jax.random.key(0) if self.key is None else self.key
        batch = self.batch_fn(jax.random.fold_in(key, self.step), jnp.asarray(self.step))
        return scalar_loss(lambda params: self.loss_fn(params, batch))


class Step(NamedTuple):
    """The run after one step, and the loss and gradient from which it stepped."""

    run: Run
    loss: jax.Array
    grad: PyTree


def take_step(run: Run) -> Step:
    """Take one optimiser step."""
    return step_and_updates(run)[0]


def step_and_updates(run: Run, differentiate: Callable[..., Any] = jax.value_and_grad) -> tuple[Step, PyTree]:
    """One optimiser step, and its updates as they were before rounding into the parameters."""
    value_fn = run.value_fn()
    loss, grad = differentiate(value_fn)(run.params)
    keywords = update_keywords(value_fn, loss, grad)
    updates, opt_state = call_update(run.optimizer, optimizer_gradient(grad), run.opt_state, run.params, **keywords)
    params = optax.apply_updates(run.params, updates)
    return Step(dataclasses.replace(run, params=params, opt_state=opt_state, step=run.step + 1), loss, grad), updates


def bind_named(value_fn: LossFn, extra: Mapping[str, Any]) -> Callable[[PyTree], Any]:
    """`value_fn` with those of an update's `extra` keywords that it names, as optax's line searches have it."""
    named = list(inspect.signature(value_fn).parameters)[1:]
    return functools.partial(value_fn, **{name: extra[name] for name in named if name in extra})


def real_params(params: PyTree) -> PyTree:
    """`params` with an array for every leaf, or an error that names the leaf that cannot be trained."""
    if not jax.tree.leaves(params):
        raise ValueError(f"params is missing: {params!r} holds no arrays.")

    def as_array(path: jax.tree_util.KeyPath, leaf: Any) -> jax.Array:
        dtype = jnp.result_type(leaf) if hasattr(leaf, "dtype") or isinstance(leaf, int | float | complex) else None
        if dtype is None or not jnp.issubdtype(dtype, jnp.floating):
            hint = (
                "Split a model into its arrays and the rest, with equinox.partition or flax.nnx.split."
                if dtype is None or dtype == jnp.bool
                else "Write 1.0 for 1, and a complex number as two real ones."
            )
            raise TypeError(
                f"params{jax.tree_util.keystr(path)} must be a real floating-point array, "
                f"got {type(leaf).__name__ if dtype is None else dtype}. {hint}"
            )
        # An explicit dtype drops JAX's weak type, which would otherwise change at the first step.
        return jnp.asarray(leaf, dtype)

    return jax.tree_util.tree_map_with_path(as_array, params)


def scalar_loss(loss_fn: Callable[[PyTree], Any]) -> Callable[[PyTree], jax.Array]:
    """`loss_fn`, with an error that says what it returned if that is not a real scalar."""

    def checked(params: PyTree) -> jax.Array:
        loss = loss_fn(params)
        if not (isinstance(loss, float) or hasattr(loss, "dtype")):
            raise TypeError(f"The loss must be a real scalar, but loss_fn returned a {type(loss).__name__}.")
        loss = jnp.asarray(loss)
        if loss.shape != () or not jnp.issubdtype(loss.dtype, jnp.floating):
            raise ValueError(
                f"The loss must be a real scalar, but loss_fn returned {loss.dtype} of shape {loss.shape}."
            )
        return loss

    return checked
