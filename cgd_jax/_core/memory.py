"""How much memory this process may use."""

import functools
from pathlib import Path

import psutil

# By the controller that a group names. Version 2 of control groups names none.
_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}


@functools.cache
def memory_limit() -> int:
    """In bytes: the machine's memory, or less in a container or a Slurm job, which psutil does not see."""
    limits = control_group_limits(membership=Path("/proc/self/cgroup"), root=Path("/sys/fs/cgroup"))
    return min([psutil.virtual_memory().total, *limits])


def control_group_limits(membership: Path, root: Path) -> list[int]:
    """The memory limits of the Linux control groups that the file `membership` lists, and of those around them."""
    files = []
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, path = line.split(":", 2)
        if controllers in _LIMIT_FILES:
            group = Path(path.lstrip("/"))
            # Any enclosing group can set the limit. In a container, the root is the container's own.
            files += [root / controllers / folder / _LIMIT_FILES[controllers] for folder in [group, *group.parents]]
    limits = [file.read_text().strip() for file in files if file.exists()]
    return [int(limit) for limit in limits if limit != "max"]
