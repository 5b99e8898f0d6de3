"""Measurements that are kept in a file, so that a long benchmark can be stopped and run again."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from timing import TINY


def recorded(path: str, job: dict[str, Any], measure: Callable[[], Any]) -> Any:
    """The result of `measure`, from the file if this job is there. A tiny run leaves the file alone."""
    if TINY:
        return measure()
    file = Path(path)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.touch()
    for row in map(json.loads, file.read_text().splitlines()):
        if row["job"] == job:
            return row["result"]
    result = measure()
    with file.open("a") as lines:
        print(json.dumps({"job": job, "result": result}), file=lines)
    return result


def best_rate(score: Callable[[float], float], rate: float) -> float:
    """Double or halve the rate while that lowers the score."""
    while not TINY and (better := min((rate, 2 * rate, rate / 2), key=score)) != rate:
        rate = better
    return rate
