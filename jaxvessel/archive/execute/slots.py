"""The one plan of workers: how nodes, of a cluster or this machine alone, are divided."""

import importlib.util
import math
import os
import pkgutil
import subprocess
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from jaxvessel.cores import group_limits

_MAX_CORES = 8  # with more threads than this, a worker's interpreter lock starts to bind
_MAX_PER_GPU = 8
_BYTES_EACH, _GPU_MIB_EACH = 2**30, 2048
_ONE_PROCESS_UP_TO_CORES = 4
_INPUTS_PER_PROCESS = 100  # fewer would not repay its start


class Node(NamedTuple):
    """A machine, or one GPU of this machine with its part of the cores."""

    cores: int
    memory_bytes: float = 2**50
    accelerator: str = ""  # "GPU", "TPU" or none
    chips: int = 0
    chip_mib: int = 12 * 1024  # Ray does not know a GPU's memory, and any cloud's has this much


class Slot(NamedTuple):
    """One worker's share of a node: some cores, and the `share` of one accelerator chip."""

    node: str
    cores: int
    accelerator: str = ""
    share: float = 1


def plan_workers(
    nodes: Mapping[str, Node], taken: Sequence[Slot], count: int | None, cores_each: int | None
) -> list[Slot]:
    """Return the workers to add to those in `taken`.

    Each accelerator chip gets one, and any other node is split by cores. With `cores_each`, several
    share a GPU that has many cores. If `count` limits their number, accelerators are filled first
    and the rest are spread evenly over the nodes.
    """
    used, cores = Counter(slot.node for slot in taken), {n: nodes[n].cores for n in nodes}
    for slot in taken:
        cores[slot.node] = cores.get(slot.node, 0) - slot.cores
    per_chip, places = dict.fromkeys(nodes, 1), []
    for name, node in nodes.items():
        fit = max(1, int(node.memory_bytes // _BYTES_EACH))
        if node.accelerator == "GPU" and cores_each:
            most = min(node.cores // cores_each, fit) // node.chips
            per_chip[name] = max(1, min(most, node.chip_mib // _GPU_MIB_EACH, _MAX_PER_GPU))
        if node.accelerator:
            room = node.chips * per_chip[name] - used[name]
        else:
            each = cores_each or (1 if count else _MAX_CORES)
            room = min(math.ceil(cores[name] / each), fit - used[name])
        places += [(not node.accelerator, used[name] + n, name) for n in range(room)]
    chosen = [name for _, _, name in sorted(places)][: count and max(0, count - len(taken))]
    sharing, slots = Counter(chosen), []
    for name in chosen:
        share = math.ceil(cores[name] / sharing[name])
        cores[name] -= share
        sharing[name] -= 1
        slots.append(Slot(name, share, nodes[name].accelerator, 1000 // per_chip[name] / 1000))
    return slots


def plan_this_machine(
    cores: int, inputs: int, processes: int | None, cores_each: int | None, accelerator: bool
) -> list[Slot]:
    """Return a slot for each process worth having here. It starts no JAX back end."""
    whole = [Slot("", cores, "any")]
    if processes:
        cores, cores_each = max(cores, processes), 1
    elif cores_each and cores > _ONE_PROCESS_UP_TO_CORES:
        processes = inputs // _INPUTS_PER_PROCESS
    if not processes or processes < 2 or (gpus := _free_gpu_mib() if accelerator else {}) is None:
        return whole
    nodes = {
        gpu: Node(len(range(n, cores, len(gpus))), _memory_bytes() / len(gpus), "GPU", 1, mib)
        for n, (gpu, mib) in enumerate(gpus.items())
    }
    slots = plan_workers(nodes or {"": Node(cores, _memory_bytes())}, [], processes, cores_each)
    # One process drives all the GPUs, so it beats several that would leave some idle.
    return slots if len(slots) >= max(2, len(gpus)) else whole


def _free_gpu_mib() -> dict[str, int] | None:
    """Return each visible GPU's memory to share out, or None if accelerators cannot be shared."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    plugins = [] if os.environ.get("JAX_PLATFORMS") == "cpu" else _jax_plugins()
    if any("cuda" not in plugin for plugin in plugins):
        return None
    if not plugins or visible in ("", "-1"):
        return {}
    query = "--query-gpu=index,uuid,memory.free,compute_mode,mig.mode.current"
    try:
        command = ["nvidia-smi", query, "--format=csv,noheader,nounits"]
        text = subprocess.check_output(command, text=True, timeout=30)
    except (OSError, subprocess.SubprocessError):
        return None if Path("/dev/nvidiactl").exists() else {}
    gpus, free = [line.replace(" ", "").split(",") for line in text.splitlines()], {}
    try:
        for name in visible.replace(" ", "").split(",") if visible else [gpu[1] for gpu in gpus]:
            ((_, _, mib, mode, mig),) = (g for g in gpus if name == g[0] or g[1].startswith(name))
            if mig == "Enabled":
                return None
            if int(mib) >= _GPU_MIB_EACH:
                free[name] = int(mib) if mode == "Default" else _GPU_MIB_EACH
    except (ValueError, IndexError):  # a MIG slice, or memory that is not reported
        return None
    return free or None


def _jax_plugins() -> list[str]:
    found = importlib.util.find_spec("jax_plugins")
    folders = list(found.submodule_search_locations or []) if found else []
    names = [module.name for module in pkgutil.iter_modules(folders)]
    return [*names, "tpu"] if importlib.util.find_spec("libtpu") else names


def _memory_bytes() -> int:
    limits = [int(limit) for (limit,) in group_limits("memory.max") if limit != "max"]
    with suppress(AttributeError, ValueError):  # Windows has no sysconf
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    return min(limits, default=8 * _BYTES_EACH)
