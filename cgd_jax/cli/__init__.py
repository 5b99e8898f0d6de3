"""The `cgd-jax` command. JAX loads only once the flags are read, so that help and typos are answered at once."""

import importlib
import io
import sys
import sysconfig
import traceback
from collections.abc import Sequence
from pathlib import Path

from absl import flags

from cgd_jax.cli.options import COMMANDS, help_text, parse

_PACKAGE = Path(__file__).parents[1]


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command. The exit status is 2 for a mistake in the flags, 1 for a failure, and 130 after Ctrl-C."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A Windows console may have no Greek letters.
        sys.stdout.reconfigure(errors="backslashreplace")
    command, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if {"-h", "-help", "--help", "--helpfull", "--helpshort"} & {command, *arguments} or command == "help":
        print(help_text(next((word for word in (command, *arguments) if word in COMMANDS), None)))
        return 0
    try:
        options = parse(command, arguments)
    except (flags.Error, ValueError, OSError) as error:
        return _fail(str(error), status=2)
    try:
        importlib.import_module(f"cgd_jax.cli.{command}").execute(options)
    except KeyboardInterrupt:
        resumable = command == "sweep" and options.checkpoint
        return _fail("Interrupted." + (" The same command resumes." if resumable else ""), status=130)
    except Exception as error:
        if options.traceback:
            raise
        return _fail(_described(error), status=1)
    return 0


def _described(error: Exception) -> str:
    """The package's own refusals explain themselves. Any other error gets its type, and its line in the user's code."""
    frames = traceback.extract_tb(error.__traceback__)
    is_refusal = isinstance(error, ValueError | TypeError) and Path(frames[-1].filename).is_relative_to(_PACKAGE)
    if is_refusal or isinstance(error, OSError | MemoryError):
        return str(error)
    libraries = _PACKAGE, *(sysconfig.get_path(name) for name in ("stdlib", "purelib"))
    places = [
        f" at {frame.filename}:{frame.lineno}"
        for frame in frames
        if Path(frame.filename).is_file() and not any(map(Path(frame.filename).is_relative_to, libraries))
    ]
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}{''.join(places[-1:])}: {first_line} (--traceback shows more)"


def _fail(message: str, status: int) -> int:
    print("cgd-jax:", *message.split(), file=sys.stderr)
    return status
