"""How much of this machine is ours, which under Slurm or in a container is not all of it."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    """Count the cores that this process may use. XLA's setting `PJRT_NPROC` overrides it."""
    if chosen := os.environ.get("PJRT_NPROC"):
        return int(chosen)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = [math.ceil(int(q) / int(time)) for q, time in group_limits("cpu.max") if q != "max"]
    return min([cores or 1, *quotas])


def group_limits(file_name: str) -> Iterator[list[str]]:
    """Yield the words of one file in this process's cgroup (version 2), and in those above."""
    with suppress(OSError):
        group = Path(Path("/proc/self/cgroup").read_text().rpartition("::/")[2].strip())
        for level in (group, *group.parents):
            with suppress(OSError):
                yield (_CGROUPS / level / file_name).read_text().split()
