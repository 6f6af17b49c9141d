"""Divides a cluster's nodes among workers."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

_MAX_CORES = 8  # with more threads than this, a CPU worker's interpreter lock starts to bind


class Slot(NamedTuple):
    """One worker's share of a node. `accelerator` is "GPU", "TPU" or ""."""

    node: str
    cores: int
    accelerator: str

    def resources(self) -> dict[str, Any]:
        """The share as options of a Ray actor or task."""
        chip = {"GPU": {"num_gpus": 1}, "TPU": {"resources": {"TPU": 1}}, "": {}}
        return {"num_cpus": self.cores, **chip[self.accelerator]}  # type: ignore[dict-item]


def free_slots(
    nodes: Mapping[str, Mapping[str, float]],
    taken: Sequence[Slot],
    workers: int | None,
    accelerators: bool,
) -> list[Slot]:
    """The workers to add to those in `taken`, given each live node's resources.

    A node with GPUs or TPU chips gets one worker for each; any other is split by cores. If
    `workers` limits their number, accelerators are filled first and nodes take turns.
    """
    used: dict[str, list[Slot]] = {node: [] for node in nodes}
    for slot in taken:
        used.get(slot.node, []).append(slot)
    cores, kinds, turns = {}, {}, []
    for node, has in nodes.items():
        cores[node] = int(has.get("CPU", 0)) - sum(slot.cores for slot in used[node])
        kinds[node] = kind = next((k for k in ("GPU", "TPU") if accelerators and has.get(k)), "")
        if kind:
            room = int(has[kind]) - len(used[node])
        else:
            room = cores[node] if workers else math.ceil(cores[node] / _MAX_CORES)
        turns += [(not kind, len(used[node]) + turn, node) for turn in range(room)]
    chosen = [node for _, _, node in sorted(turns)][: workers and max(0, workers - len(taken))]
    sharing = {node: chosen.count(node) for node in set(chosen)}
    slots = []
    for node in chosen:
        share = math.ceil(cores[node] / sharing[node])
        cores[node] -= share
        sharing[node] -= 1
        slots.append(Slot(node, share, kinds[node]))
    return slots


def live_nodes() -> dict[str, dict[str, float]]:
    import ray

    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
