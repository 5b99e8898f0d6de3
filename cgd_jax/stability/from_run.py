"""A `Run` in place of the loss, the parameters and the optimiser that an analysis takes."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, Protocol, TypeVar, overload

import numpy as np
import optax

from cgd_jax._core import PyTree, jax_internals
from cgd_jax._core.precision import widen
from cgd_jax._core.tracing import trace
from cgd_jax._core.trees import flatten_on_host
from cgd_jax._core.updating import call_update
from cgd_jax.run import LossFn, Run, Step, step_and_updates
from cgd_jax.stability.fields import check_concrete

P = ParamSpec("P")
R = TypeVar("R", covariant=True)


class Analysis(Protocol[P, R]):
    @overload
    def __call__(self, run: Run, /, *args: Any, **options: Any) -> R: ...
    @overload
    def __call__(self, *args: P.args, **options: P.kwargs) -> R: ...


def takes_run(**own_readers: Callable[[Run], Any]) -> Callable[[Callable[P, R]], Analysis[P, R]]:
    """Let a leading `Run` stand for each argument that `_READERS` names, unless the caller gives that one too."""
    readers = _READERS | own_readers

    def decorate(analysis: Callable[P, R]) -> Any:
        parameters = inspect.signature(analysis).parameters
        positional = [name for name, each in parameters.items() if each.kind is each.POSITIONAL_OR_KEYWORD]

        @functools.wraps(analysis)
        def call(*args: Any, **options: Any) -> R:
            if not (args and isinstance(args[0], Run)):
                return analysis(*args, **options)
            run, *others = args
            options |= _named(others, [name for name in positional if name not in options])
            read = {name: readers[name](run) for name in parameters if name in readers and name not in options}
            return analysis(**read, **options)  # pyrefly: ignore

        return call

    return decorate


def _named(values: list[Any], names: list[str]) -> dict[str, Any]:
    """The arguments after the run are those that it lacks. One more is the rate, or the function of the rate."""
    lacking = [name for name in names if name not in _READERS]
    if len(values) > len(lacking):
        lacking = [name for name in names if name in (*lacking, "learning_rate", "make_optimizer")]
    if len(values) > len(lacking):
        raise TypeError(f"After a Run, the only positional arguments are: {', '.join(lacking) or '(none)'}.")
    return dict(zip(lacking, values, strict=False))


def present_rate(run: Run, remedy: str = "learning_rate=") -> float:
    """The optimiser's rate. By optax's convention, the last thing that `update` does is to multiply by minus that."""
    check_concrete(run)
    traced, closure = trace(lambda slope: step_on_slope(run, slope)[1], 1.0)
    rates = {-float(factor) for factor in jax_internals.last_factors(traced.jaxpr, [*closure, 1.0])}
    rate = rates.pop() if len(rates) == 1 else np.nan
    if not rate > 0 or (rate == 1 and _scales_earlier(run)):
        raise ValueError(
            "The run's rate cannot be read, since its optimiser does not end by multiplying every update by minus "
            f"one rate. Pass {remedy} too."
        )
    return rate


def step_on_slope(run: Run, slope: Any) -> tuple[Step, PyTree]:
    """The optimiser's step and its updates, where each parameter is 1 and each entry of the gradient is `slope`."""
    ones = optax.tree.ones_like(widen(run.params))
    return step_and_updates(Run(lambda x: slope * optax.tree.sum(x), ones, run.optimizer, opt_state=run.opt_state))


def _scales_earlier(run: Run) -> bool:
    """A last factor of −1 may only turn the sign, after a rate that came before it."""
    steep, flat = (flatten_on_host(step_on_slope(run, slope)[1]) for slope in (1.0, 0.0))
    return not np.allclose(flat - steep, 1, rtol=1e-3)


def _at_any_rate(run: Run) -> Callable[[float], optax.GradientTransformation]:
    present = present_rate(run, "make_optimizer=lambda rate: ...")

    def make_optimizer(rate: float) -> optax.GradientTransformation:
        def update(updates: PyTree, state: PyTree, params: PyTree = None, **extra: Any) -> tuple[PyTree, PyTree]:
            updates, state = call_update(run.optimizer, updates, state, params, **extra)
            return optax.tree.scale(rate / present, updates), state

        return optax.GradientTransformationExtraArgs(run.optimizer.init, update)

    return make_optimizer


def _batch_loss(run: Run) -> LossFn:
    if run.batch_fn is None:
        raise ValueError("This run has no batch_fn, and so no minibatch noise. Use critical_learning_rate(run).")
    return run.loss_fn


_READERS: dict[str, Callable[[Run], Any]] = {
    "loss_fn": Run.value_fn,
    "batch_loss": _batch_loss,
    "params": lambda run: run.params,
    "optimizer": lambda run: run.optimizer,
    "opt_state": lambda run: run.opt_state,
    "learning_rate": present_rate,
    "make_optimizer": _at_any_rate,
}
