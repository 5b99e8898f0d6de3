"""Axes and settings, from the text of --axis and --set."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

SPACINGS = {"lin": np.linspace, "log": np.geomspace}
# Past this, building the axis would take gigabytes before `sweep` could refuse the grid.
LONGEST_AXIS = 100_000_000


def by_name(flag: str, assignments: Iterable[str]) -> dict[str, str]:
    """NAME=TEXT pairs. As with any flag the last one wins, so the command line can override a flag file."""
    texts = {}
    for assignment in assignments:
        name, _, text = (part.strip() for part in assignment.partition("="))
        if not (name.isidentifier() and text):
            raise ValueError(f"--{flag} takes NAME=VALUE, got {assignment!r}.")
        texts[name] = text
    return texts


def parse_axis(name: str, text: str) -> Sequence[Any] | np.ndarray:
    """The values of lin:START:STOP:COUNT, log:START:STOP:COUNT or a list with commas."""
    if ":" in text:
        return _spaced(name, *(part.strip() for part in text.split(":")))
    values = [parse_value(name, item.strip()) for item in text.strip("[]() ").removesuffix(",").split(",")]
    if len({isinstance(value, str | bool) and type(value) for value in values}) > 1:
        raise ValueError(f"The axis {name} mixes numbers, words or booleans: {text!r}.")
    return values


def parse_value(name: str, text: str) -> Any:
    """An integer, a float, a boolean or a word. What looks like a mistyped number is an error, not a word."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    # A leading zero is what a decimal comma leaves behind: 0,05 is not the list 0, 5.
    if not re.match(r"[-+]?0\d", text):
        for kind in (int, float):
            try:
                number = kind(text)
            except ValueError:
                continue
            if math.isfinite(number):
                return number
            raise ValueError(f"{name} must be finite, got {text!r}.")
    if re.fullmatch(r"[-+−\d\s.,;eE%]*", text) and text not in ("e", "E"):
        raise ValueError(f"{name}: cannot read {text!r} as a number. Write 0.05, and put commas between values.")
    return text


def _spaced(name: str, spacing: str, *bounds: str) -> np.ndarray:
    numbers = [parse_value(name, bound) for bound in bounds]
    if spacing.lower() not in SPACINGS or len(numbers) != 3 or any(isinstance(x, str | bool) for x in numbers):
        raise ValueError(
            f"The axis {name} must be lin:START:STOP:COUNT, log:START:STOP:COUNT or a list with commas, "
            f"got {':'.join((spacing, *bounds))!r}."
        )
    start, stop, count = numbers
    if count != int(count) or not 1 <= count <= LONGEST_AXIS:
        raise ValueError(f"The axis {name} needs a whole COUNT from 1 to {LONGEST_AXIS:,}, got {count}.")
    if spacing.lower() == "log" and not start * stop > 0:
        raise ValueError(f"The logarithmic axis {name} cannot reach or cross zero. Give its ends, as in log:1e-3:1:50.")
    return SPACINGS[spacing.lower()](start, stop, int(count))
