"""How much memory this process may use."""

import functools
from pathlib import Path

import psutil

_MEMBERSHIP, _CONTROL_GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


@functools.cache
def memory_limit() -> int:
    """In bytes: the machine's memory, or less in a container or a Slurm job, which psutil does not see."""
    files = []
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controllers in ("", "memory"):  # versions 2 and 1 of Linux's control groups
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            # Any enclosing group can set the limit. In a container, the root is the container's own.
            folders = [Path(group.lstrip("/")), *Path(group.lstrip("/")).parents]
            files += [_CONTROL_GROUPS / controllers / folder / name for folder in folders]
    limits = [file.read_text().strip() for file in files if file.exists()]
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit != "max")])
