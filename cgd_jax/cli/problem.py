"""From --problem and --set to a function that makes runs."""

import contextlib
import functools
import inspect
import pkgutil
import runpy
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
from absl import flags

import cgd_jax.diagonal as diagonal
from cgd_jax.cli.axes import by_name, parse_axis, parse_value
from cgd_jax.problems import TOY_PROBLEMS, DigitsProblem
from cgd_jax.run import Run
from cgd_jax.sweeps.grid import Static
from cgd_jax.sweeps.sweeping import TracedAxisError


class CommandProblem(NamedTuple):
    make_run: Callable[..., Run]
    settings: dict[str, Any]  # those of --set, over the function's own defaults
    observe: Mapping[str, Any]


def load_problem(options: flags.FlagValues, axes: Collection[str] = ()) -> CommandProblem:
    """The problem that the flags name, once it is known to take their settings and these axes."""
    if options.float64:
        # Before the user's module loads, since it may make arrays.
        jax.config.update("jax_enable_x64", True)
    fixed = {name: parse_value(name, text) for name, text in by_name("set", options.set).items()}
    if both := [name for name in fixed if name in axes]:
        raise ValueError(f"{both[0]} is given both as an axis and with --set.")
    make_run, observe = _find(options.problem)
    if not callable(make_run):
        raise ValueError(f"{options.problem} must be a function that returns a Run, got a {type(make_run).__name__}.")
    defaults = _checked_defaults(options.problem, make_run, [*axes, *fixed])
    settings = {name: value for name, value in (defaults | fixed).items() if name not in axes}
    return CommandProblem(functools.partial(make_run, **fixed), settings, observe)


def read_grid(options: flags.FlagValues) -> dict[str, Any]:
    """The grid of --axis and --static."""
    axes = {name: parse_axis(name, text) for name, text in by_name("axis", options.axis).items()}
    if unknown := [name for name in options.static if name not in axes]:
        raise ValueError(f"--static names {unknown[0]!r}, which is not an axis.")
    return {name: Static(values) if name in options.static else values for name, values in axes.items()}


@contextlib.contextmanager
def static_hint() -> Iterator[None]:
    """Give the remedy for a traced axis in the command's terms."""
    try:
        yield
    except TracedAxisError as error:
        raise TracedAxisError(error.axes, f"add --static={','.join(error.axes)}") from error


def load_object(reference: str) -> Any:
    """What module:name or path/to/file.py:name refers to. Modules are looked for in the current folder too."""
    source, _, name = reference.rpartition(":")
    if not source:
        raise ValueError(f"Expected module:name or file.py:name, got {reference!r}.")
    file = Path(source).expanduser() if source.endswith(".py") else None
    sys.path.insert(0, str(Path.cwd() if file is None else file.resolve().parent))
    try:
        members = vars(pkgutil.resolve_name(source)) if file is None else runpy.run_path(str(file))
    except ModuleNotFoundError as error:
        raise ValueError(f"Cannot load {reference}: {error}.") from error
    if name not in members:
        raise ValueError(f"{source} has no {name!r}.")
    return members[name]


def one_sample_run(eta: float = 1.1, alpha: float = 0.01, x: float = 0.5, mu: float = 1.0) -> Run:
    """The diagonal network on its one sample."""
    return diagonal.make_run([1.0, x], mu, eta=eta, alpha=alpha)


def _find(name: str) -> tuple[Callable[..., Run], Mapping[str, Any]]:
    if name in TOY_PROBLEMS:
        return functools.partial(TOY_PROBLEMS[name].make_run, eta=TOY_PROBLEMS[name].learning_rate), {}
    if name == "digits":
        digits = DigitsProblem()
        return digits.make_run, {"held_out_accuracy": digits.held_out_accuracy}
    if name == "diagonal":
        return one_sample_run, {}
    if ":" not in name:
        raise ValueError(
            f"--problem must be {', '.join(TOY_PROBLEMS)}, digits, diagonal or module:function, got {name!r}."
        )
    return load_object(name), {}


def _checked_defaults(name: str, make_run: Callable[..., Run], given: list[str]) -> dict[str, Any]:
    every = inspect.signature(make_run).parameters.values()
    named = {each.name: each.default for each in every if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)}
    unknown = [setting for setting in given if setting not in named]
    if unknown and not any(each.kind is each.VAR_KEYWORD for each in every):
        raise ValueError(f"{name} has no setting {unknown[0]!r}. It takes {', '.join(named) or 'none'}.")
    defaults = {setting: value for setting, value in named.items() if value is not inspect.Parameter.empty}
    if missing := [setting for setting in named if setting not in (*given, *defaults)]:
        raise ValueError(f"{name} needs a value for {missing[0]}. Give it with --set={missing[0]}=VALUE.")
    # Data passed as a default is no setting, and has no place in a result's configuration.
    return {setting: value for setting, value in defaults.items() if isinstance(value, int | float | str)}
