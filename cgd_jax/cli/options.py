"""The command's flags and its help."""

import difflib
from collections.abc import Sequence

from absl import flags

from cgd_jax.cli.counts import define_count
from cgd_jax.cli.flagfiles import expanded

RATE_NAMES = ("eta", "learning_rate", "lr")
COMMANDS = {
    "sweep": (
        "Run a problem over a grid, write the result and a map, and count the outcomes.",
        "--problem=ellipse --axis=eta=lin:0.05:1:100 --axis=k=log:0.001:1:50 --out=ellipse.nc",
    ),
    "plot": ("Redraw a stored result.", "ellipse.nc --variable=loss --log --out=loss.png"),
    "stability": (
        "Print the sharpness, the critical rate, the verdict and suggested gains.",
        "--problem=ellipse --set=eta=0.6",
    ),
    "boundary": (
        "Find the value of one setting at which runs stop converging, at each point of a grid.",
        "--problem=ellipse --find=eta=0.01:2 --axis=k=0,0.1,0.2 --steps=1e4",
    ),
}


def parse(command: str, arguments: Sequence[str]) -> flags.FlagValues:
    """The flags of one command, from its arguments and their flag files."""
    if command not in COMMANDS:
        raise ValueError(f"The first word must be one of {', '.join(COMMANDS)}, got {command!r}.")
    options = _define(command)
    try:
        words = options([command, *expanded(arguments)])[1:]
    except flags.UnrecognizedFlagError as error:
        guesses = difflib.get_close_matches(error.flagname.lower(), list(options), n=1)
        advice = f"Did you mean --{guesses[0]}?" if guesses else f"See cgd-jax {command} --help."
        raise ValueError(f"{command} has no flag --{error.flagname}. {advice}") from error
    if command == "plot" and words:
        options.result = words.pop(0)
    if words:
        raise ValueError(f"Unexpected {words[0]!r}. Write --flag=value, and quote a value that has spaces.")
    for name in ("problem", "find" if command == "boundary" else "axis", "result"):
        if name in options and not options[name].value:
            raise ValueError(f"{command} needs --{name}. For example: cgd-jax {command} {COMMANDS[command][1]}")
    return options


def help_text(command: str | None) -> str:
    """The help of one command, or with None the list of commands."""
    if command is None:
        rows = "\n".join(f"  {name:<11}{purpose}" for name, (purpose, _) in COMMANDS.items())
        return f"Usage: cgd-jax COMMAND [--flag=value ...]\n\n{rows}\n\ncgd-jax COMMAND --help lists a command's flags."
    purpose, example = COMMANDS[command]
    listing = _define(command).module_help(__name__).removeprefix(f"\n{__name__}:\n")
    return (
        f"{purpose}\n\n  cgd-jax {command} {example}\n\nFlags:\n{listing}"
        "\n  --flagfile: Read flags from this file. Later flags override earlier ones."
    )


def _define(command: str) -> flags.FlagValues:
    # Not the global FLAGS, in which the user's module may well define --steps for itself.
    options = flags.FlagValues()
    if command != "plot":
        _define_problem(options)
    verbs = {"sweep": _define_sweep, "boundary": _define_boundary, "plot": _define_plot, "stability": _define_stability}
    verbs[command](options)
    if command != "stability":
        flags.DEFINE_bool("overwrite", False, "Replace existing files.", options)
    flags.DEFINE_bool("traceback", False, "Show where an error arose.", options)
    return options


def _define_problem(options: flags.FlagValues) -> None:
    flags.DEFINE_string(
        "problem",
        None,
        "ellipse, sphere, quartic, digits, diagonal, or your own module:function or file.py:function, "
        "which takes settings by name and returns a cgd_jax.Run.",
        options,
    )
    flags.DEFINE_multi_string("set", [], "NAME=VALUE: a fixed setting of the problem", options)
    flags.DEFINE_bool("float64", False, "Compute in double precision.", options)


def _define_grid(options: flags.FlagValues) -> None:
    flags.DEFINE_multi_string(
        "axis",
        [],
        "NAME=lin:START:STOP:COUNT, NAME=log:START:STOP:COUNT or NAME=A,B,C: a setting to vary. "
        "The first two are the map's",
        options,
    )
    flags.DEFINE_list("static", [], "Numeric axes that set a shape, such as a width.", options)
    define_count("steps", 1000, "The most steps of each run.", options=options)
    flags.DEFINE_string("observe", None, "module:name of a dict like sweep's `observe`.", options)


def _define_sweep(options: flags.FlagValues) -> None:
    _define_grid(options)
    flags.DEFINE_string("out", "sweep.nc", "The result file. The map goes beside it, as a .png.", options)
    flags.DEFINE_string("checkpoint", None, "Save progress at this path, and resume from it.", options)


def _define_boundary(options: flags.FlagValues) -> None:
    _define_grid(options)
    flags.DEFINE_string("find", None, "NAME=LOW:HIGH: the setting to search, and its range.", options)
    flags.DEFINE_string(
        "passes", "converged", "converged, bounded, trained, or module:name of a function of a sweep's result.", options
    )
    flags.DEFINE_float("tol", 1e-3, "The relative width of each bracket.", flag_values=options)
    flags.DEFINE_string("out", "boundary.nc", "The result file.", options)


def _define_plot(options: flags.FlagValues) -> None:
    flags.DEFINE_string("result", None, "The result file. It may also be given without the flag.", options)
    flags.DEFINE_string("variable", None, "What to draw. By default the regime, the outcome or the loss.", options)
    flags.DEFINE_multi_string("select", [], "AXIS=VALUE: draw this slice", options)
    flags.DEFINE_bool("bifurcation", False, "Draw a history as a bifurcation diagram.", options)
    flags.DEFINE_bool("log", False, "Use a logarithmic scale for the variable.", options)
    flags.DEFINE_string("out", None, "A .png, .pdf or .svg. By default RESULT_VARIABLE.png.", options)


def _define_stability(options: flags.FlagValues) -> None:
    flags.DEFINE_enum(
        "at",
        None,
        ["minimum", "start", "end"],
        "The point to examine: a minimum found by L-BFGS, the start, or where --steps steps of the run end. "
        "By default the minimum, or the start if the run has minibatches.",
        options,
    )
    define_count("steps", 1000, "The most steps to the minimum or the end.", options=options)
    guessed = ", ".join(RATE_NAMES)
    flags.DEFINE_string("rate_name", None, f"The setting that is the learning rate, if not one of {guessed}.", options)
