"""What this machine has, and how to divide it among processes. It starts no JAX back end."""

import importlib.util
import os
import pkgutil
import subprocess
from contextlib import suppress
from pathlib import Path

from jaxvessel.archive.placement import Slot
from jaxvessel.archive.task import Task
from jaxvessel.cores import group_limits

_ONE_PROCESS_UP_TO_CORES = 4
_INPUTS_PER_PROCESS = 100  # fewer would not repay its start
_BYTES_PER_PROCESS = 2**30
_GPU_MIB_PER_PROCESS = 2048
_PROCESSES_PER_GPU = 8


def process_slots(task: Task, cores: int, inputs: int, processes: int | None) -> list[Slot]:
    """One slot for each child process worth starting; none if this process should do the work."""
    if processes is None:
        each = task.cores_per_process()
        if not each or cores <= _ONE_PROCESS_UP_TO_CORES:
            return []
        processes = min(cores // each, inputs // _INPUTS_PER_PROCESS, _room_in_memory())
    if processes < 2:
        return []
    room = _room_on_gpus() if task.uses_accelerator() else {}
    if room is None:
        return []
    turns = [gpu for turn in range(_PROCESSES_PER_GPU) for gpu in room if turn < room[gpu]]
    nodes = turns[:processes] if room else [""] * processes
    # One process drives all the GPUs, so it beats several that would leave some idle.
    if len(nodes) < max(2, len(room)):
        return []
    shares = [max(1, len(range(n, cores, len(nodes)))) for n in range(len(nodes))]
    return [
        Slot(node, share, "GPU", 1 / nodes.count(node)) if node else Slot(node, share, "")
        for node, share in zip(nodes, shares, strict=True)
    ]


def _room_on_gpus() -> dict[str, int] | None:
    """How many processes fit on each visible GPU. None for accelerators that cannot be shared."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if os.environ.get("JAX_PLATFORMS") == "cpu":
        return {}
    plugins = _jax_plugins()
    if any("cuda" not in plugin for plugin in plugins):
        return None
    if not plugins or visible in ("", "-1"):
        return {}
    query = "--query-gpu=index,uuid,memory.free,compute_mode,mig.mode.current"
    try:
        command = ["nvidia-smi", query, "--format=csv,noheader,nounits"]
        text = subprocess.run(
            command, capture_output=True, text=True, timeout=30, check=True
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return None if Path("/dev/nvidiactl").exists() else {}
    try:
        gpus = [[cell.strip() for cell in line.split(",")] for line in text.splitlines()]
        room = {}
        for name in visible.replace(" ", "").split(",") if visible else [gpu[1] for gpu in gpus]:
            ((_, _, free_mib, mode, mig),) = (
                g for g in gpus if name == g[0] or g[1].startswith(name)
            )
            if mig == "Enabled":
                return None
            most = _PROCESSES_PER_GPU if mode == "Default" else 1
            room[name] = min(most, int(free_mib) // _GPU_MIB_PER_PROCESS)
    except (ValueError, IndexError):  # a MIG slice, or memory that is not reported
        return None
    return room


def _jax_plugins() -> list[str]:
    found = importlib.util.find_spec("jax_plugins")
    folders = list(found.submodule_search_locations or []) if found else []
    names = [module.name for module in pkgutil.iter_modules(folders)]
    return [*names, "tpu"] if importlib.util.find_spec("libtpu") else names


def _room_in_memory() -> int:
    limits = [int(limit) for (limit,) in group_limits("memory.max") if limit != "max"]
    with suppress(AttributeError, ValueError):  # Windows has no sysconf
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    return min(limits, default=8 * _BYTES_PER_PROCESS) // _BYTES_PER_PROCESS
