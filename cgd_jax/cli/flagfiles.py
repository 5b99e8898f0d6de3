"""Flag files as people type them.

absl takes each line as one argument, so `--steps 100`, quotes and trailing comments would all fail, or
worse, become part of a value.
"""

import re
from collections.abc import Iterable
from pathlib import Path

# A value runs up to the next flag or comment, so that it may hold spaces without quotes.
FLAG = re.compile(r"""\s*--?(\w+)(?:(?:\s*=|\s+(?![-#]))\s*((?:"[^"]*"|'[^']*'|.)*?))?\s*(?:\\?$|(?<=\s)(?=--\w|#))""")


def expanded(arguments: Iterable[str], within: tuple[Path, ...] = ()) -> list[str]:
    """`arguments` with each --flagfile replaced by the flags in that file."""
    result, remaining = [], iter(arguments)
    for argument in remaining:
        flag, _, name = argument.partition("=")
        if flag not in ("--flagfile", "-flagfile"):
            result.append(argument)
            continue
        name = name or next(remaining, "")
        if not name:
            raise ValueError("--flagfile needs the path of a file.")
        path = Path(name).expanduser()
        if path.resolve() in within:
            raise ValueError(f"The flag file {path} includes itself.")
        result += expanded(_flags_in(path), (*within, path.resolve()))
    return result


def _flags_in(path: Path) -> list[str]:
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    flags = []
    for number, line in enumerate(lines, start=1):
        rest = line.strip()
        while rest and not rest.startswith(("#", "//")):
            match = FLAG.match(rest)
            if match is None:
                raise ValueError(f"{path}, line {number}: expected --flag=value or a # comment, got {rest!r}.")
            name, value = match.groups()
            flags.append(f"--{name}" if value is None else f"--{name}={_unquoted(value)}")
            rest = rest[match.end() :]
    return flags


def _unquoted(value: str) -> str:
    return re.sub(r"""(["'])(.*?)\1""", r"\2", value)
