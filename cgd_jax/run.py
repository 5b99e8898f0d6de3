"""A training run, and the one step that every tool in the package takes."""

import dataclasses
import functools
import inspect
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from cgd_jax._core import PyTree
from cgd_jax._core.checks import as_count, check_like
from cgd_jax._core.updating import call_update, optimizer_gradient, update_keywords

LossFn = Callable[..., Any]
BatchFn = Callable[[jax.Array, jax.Array], Any]

# The static and the traced parts of a `Run`.
_FUNCTIONS = ("loss_fn", "optimizer", "batch_fn")
_ARRAYS = ("params", "opt_state", "key", "step")


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False, init=False)
class Run:
    """A loss, a point and an optimiser: all that is needed to take the next step.

    A `Run` is a pytree, so it passes through `jit`, `vmap` and `scan`. Its leaves are those of `params`,
    `opt_state`, `key` and `step`. Its functions are static. `run.replace(...)` gives a copy with other fields, and
    `run.value_fn()` gives the loss of the next step as a function of the parameters alone.

    Args:
        loss_fn: `loss_fn(params)`, or `loss_fn(params, batch)` with a `batch_fn`. Returns a real scalar.
        params: Any pytree of real floating-point arrays.
        optimizer: Any optax transformation. Its `update` is offered `value`, `grad`, `value_fn`, SAM's
            `grad_fn` and Sophia's `obj_fn`.
        batch_fn: `batch_fn(key, step)` returns the batch of one step. Its `key` is new at every step:
            `jax.random.fold_in(run.key, step)`.
        key: The source of the batches' keys. Defaults to `jax.random.key(0)`.
        opt_state: The optimiser's state. If it is left out or None, it is `optimizer.init(params)`.
        step: The number of steps taken so far.

    Example:
        >>> import optax, cgd_jax
        >>> run = cgd_jax.Run(lambda x: x**2, 1.0, optax.sgd(0.25))
        >>> history, final = cgd_jax.trajectory(run, steps=2)
        >>> float(final.params), int(final.step)
        (0.25, 2)
        >>> int(final.replace(optimizer=optax.adam(0.1)).opt_state[0].count)
        0
    """

    loss_fn: LossFn
    params: PyTree
    optimizer: optax.GradientTransformation
    batch_fn: BatchFn | None
    key: jax.Array | None
    step: int | jax.Array
    # `dataclasses.replace` passes on every field as if the caller had given it. The state therefore travels with
    # its optimiser, under another name, so that a state left over can be told from one that was asked for.
    _held: "_HeldState"

    def __init__(
        self,
        loss_fn: LossFn,
        params: PyTree,
        optimizer: optax.GradientTransformation,
        *,
        batch_fn: BatchFn | None = None,
        key: jax.Array | None = None,
        opt_state: PyTree = ...,
        step: int | jax.Array = 0,
        _held: "_HeldState | None" = None,
    ) -> None:
        _check_functions(loss_fn, optimizer)
        params = real_params(params)
        if isinstance(step, int | float):
            step = as_count("step", step, least=0)
        held = _HeldState(optimizer, _state_for(optimizer, params, opt_state, _held))
        vars(self).update(loss_fn=loss_fn, optimizer=optimizer, batch_fn=batch_fn)
        vars(self).update(params=params, key=key, step=step, _held=held)

    @property
    def opt_state(self) -> PyTree:
        """The optimiser's state."""
        return self._held.opt_state

    def replace(self, **changes: Any) -> "Run":
        """A copy with other values for some arguments. A new optimiser gets a fresh state, unless one is given."""
        return dataclasses.replace(self, **changes)

    def value_fn(self) -> Callable[[PyTree], jax.Array]:
        """The loss as a function of the parameters alone, on the batch of the next step."""
        if self.batch_fn is None:
            return scalar_loss(self.loss_fn)
        key = jax.random.key(0) if self.key is None else self.key
        batch = self.batch_fn(jax.random.fold_in(key, self.step), jnp.asarray(self.step))
        return scalar_loss(lambda params: self.loss_fn(params, batch))

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, PyTree]], "_Functions"]:
        children = [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in _ARRAYS]
        return children, _Functions(getattr(self, name) for name in _FUNCTIONS)

    @classmethod
    def tree_unflatten(cls, functions: "_Functions", children: Iterable[PyTree]) -> "Run":
        # JAX rebuilds trees around placeholders too, which the checks of `__init__` would refuse.
        fields = dict(zip(_FUNCTIONS + _ARRAYS, [*functions, *children], strict=True))
        held = _HeldState(fields["optimizer"], fields.pop("opt_state"))
        run = object.__new__(cls)
        vars(run).update(fields, _held=held)
        return run


class _HeldState(NamedTuple):
    """An optimiser's state, and the optimiser that it belongs to."""

    optimizer: optax.GradientTransformation
    opt_state: PyTree


class _Functions(tuple):
    """The static part of a run. It compares by identity, since a callable model may have no hash or no plain `==`."""

    def __hash__(self) -> int:
        return hash(tuple(map(id, self)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Functions) and all(map(operator.is_, self, other))

    def __ne__(self, other: object) -> bool:
        return not self == other


def _check_functions(loss_fn: LossFn, optimizer: optax.GradientTransformation) -> None:
    if not callable(loss_fn):
        raise TypeError(f"loss_fn must be a function, got {type(loss_fn).__name__}.")
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            "optimizer must be an optax transformation such as optax.sgd(0.1), "
            f"got {type(optimizer).__name__}. The order is Run(loss_fn, params, optimizer)."
        )


def _state_for(
    optimizer: optax.GradientTransformation, params: PyTree, given: PyTree, held: _HeldState | None
) -> PyTree:
    """The state that was given, or else the held one if it is this optimiser's, or else a fresh one."""
    if given is ... and held is not None and held.optimizer is optimizer:
        return held.opt_state
    if given is ... or given is None:
        return optimizer.init(params)
    if held is not None and held.optimizer is not optimizer:
        fresh = jax.eval_shape(optimizer.init, params)
        check_like("opt_state", given, fresh, "the state of the new optimiser. Leave it out for a fresh one")
    return given


class Step(NamedTuple):
    """What `take_step` returns.

    Attributes:
        run: The run after the step.
        loss: The loss before the step, on that step's batch.
        grad: The gradient of that loss.
    """

    run: Run
    loss: jax.Array
    grad: PyTree


def take_step(run: Run) -> Step:
    """Take one optimiser step, as `trajectory` and `sweep` do. It can be jitted, vmapped and scanned.

    Example:
        >>> import jax, optax, cgd_jax
        >>> run, loss, grad = jax.jit(cgd_jax.take_step)(cgd_jax.Run(lambda x: x**2, 1.0, optax.sgd(0.25)))
        >>> float(run.params), float(loss), float(grad)
        (0.5, 1.0, 2.0)
    """
    return step_and_updates(run)[0]


def step_and_updates(run: Run, differentiate: Callable[..., Any] = jax.value_and_grad) -> tuple[Step, PyTree]:
    """One optimiser step, and its updates as they were before rounding into the parameters."""
    value_fn = run.value_fn()
    loss, grad = differentiate(value_fn)(run.params)
    keywords = update_keywords(value_fn, loss, grad)
    updates, opt_state = call_update(run.optimizer, optimizer_gradient(grad), run.opt_state, run.params, **keywords)
    params = optax.apply_updates(run.params, updates)
    return Step(run.replace(params=params, opt_state=opt_state, step=run.step + 1), loss, grad), updates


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
