"""Run benchmarks, and write their tables into docs/benchmarks/. `make benchmark ARGS="cgd_step stability"` runs this.

The arguments are scripts in this folder, without `.py`, or patterns such as `sweep_*`. With none, all are run.

A page asks for a table by naming a script and its flags:

    <!-- benchmark: diagnose_verdicts --runs=unseen -->
    The table goes here.
    <!-- end -->

The script prints it with `timing.print_table`. If one command prints several tables, it has as many such blocks, in
the same order. Every script must also run in a few seconds under `--tiny`, and print the same number of tables. It
chooses its sizes with `timing.sized(full, tiny)`. The tests run each command in that way.
"""

import argparse
import fnmatch
import os
import re
import shlex
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

FOLDER = Path(__file__).resolve().parent
PAGES = FOLDER.parents[1] / "docs" / "benchmarks"

_BLOCK = re.compile(r"^(<!-- benchmark: (?P<command>[^\n]+?) -->\n)(?:(?!<!--).*\n)*(<!-- end -->)$", re.MULTILINE)
_TABLE = re.compile(r"(?:^\|.*\n)+(?:\nMeasured on .*\n)?", re.MULTILINE)
_TINY_ENVIRONMENT = {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1", "HF_HUB_OFFLINE": "1"}


class BenchmarkError(Exception):
    """A script failed, or its tables do not fit the pages."""


def pages() -> dict[Path, str]:
    return {page: page.read_text(encoding="utf-8") for page in sorted(PAGES.glob("*.md"))}


def commands() -> Counter[str]:
    """Each command that the pages name, with its number of tables."""
    return Counter(block["command"] for text in pages().values() for block in _BLOCK.finditer(text))


def script_of(command: str) -> str:
    return command.split()[0]


def output_of(command: str, tiny: bool) -> str:
    """Run the command in a process of its own, and show its output as it comes."""
    script, *flags = shlex.split(command)
    arguments = [sys.executable, FOLDER / f"{script}.py", *flags, *(["--tiny"] if tiny else [])]
    environment = os.environ | {"PYTHONUTF8": "1", "PYTHONUNBUFFERED": "1"} | (_TINY_ENVIRONMENT if tiny else {})
    lines = []
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, encoding="utf-8", env=environment) as process:
        for line in process.stdout:
            print(line, end="", flush=True)
            lines.append(line)
    if process.returncode:
        raise BenchmarkError(f"It ended with status {process.returncode}.")
    return "".join(lines)


def tables_of(command: str, tiny: bool) -> list[str]:
    tables, expected = _TABLE.findall(output_of(command, tiny)), commands()[command]
    if len(tables) != expected:
        raise BenchmarkError(f"It printed {len(tables)} tables, and the pages have room for {expected}.")
    return tables


def write(command: str, tables: list[str]) -> None:
    remaining = iter(tables)

    def filled(block: re.Match[str]) -> str:
        return f"{block[1]}{next(remaining)}{block[3]}" if block["command"] == command else block[0]

    for page, text in pages().items():
        if (new := _BLOCK.sub(filled, text)) != text:
            page.write_text(new, encoding="utf-8")
            print(f"Wrote {page}. Check that the text around the table still holds.")


def succeeds(command: str, tiny: bool) -> bool:
    print(f"== {command}", flush=True)
    start = time.perf_counter()
    try:
        tables = tables_of(command, tiny)
    except BenchmarkError as error:
        print(f"== {command}: FAILED. {error}\n")
        return False
    if not tiny:
        write(command, tables)
    print(f"== {command}: done in {time.perf_counter() - start:.0f} s\n")
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scripts", nargs="*", default=["*"])
    parser.add_argument("--tiny", action="store_true", help="Only check that they run, and write nothing.")
    options, known = parser.parse_args(), sorted(set(map(script_of, commands())))
    matches = {pattern: fnmatch.filter(known, pattern) for pattern in options.scripts}
    if unknown := [pattern for pattern, names in matches.items() if not names]:
        parser.error(f"No benchmark is called {unknown[0]}. Choose from: {', '.join(known)}.")
    chosen = [command for command in commands() if any(script_of(command) in names for names in matches.values())]
    if failed := [command for command in chosen if not succeeds(command, options.tiny)]:
        sys.exit("FAILED: " + "; ".join(failed))


if __name__ == "__main__":
    main()
