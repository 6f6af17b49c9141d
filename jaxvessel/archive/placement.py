"""Divides a cluster's nodes among workers."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

_MAX_CORES = 8  # with more threads than this, a CPU worker's interpreter lock starts to bind
_MAX_PER_GPU = 6  # Ray does not know a GPU's memory; at 2 GB each, these fit in 16


class Slot(NamedTuple):
    """One worker's share of a node. `accelerator` is "GPU", "TPU" or "", and `share` its part."""

    node: str
    cores: int
    accelerator: str
    share: float = 1

    def resources(self) -> dict[str, Any]:
        """The share as options of a Ray actor or task."""
        chip = {"GPU": {"num_gpus": self.share}, "TPU": {"resources": {"TPU": 1}}, "": {}}
        return {"num_cpus": self.cores, **chip[self.accelerator]}  # type: ignore[dict-item]


def free_slots(
    nodes: Mapping[str, Mapping[str, float]],
    taken: Sequence[Slot],
    workers: int | None,
    accelerators: bool,
    cores_each: int | None = None,
) -> list[Slot]:
    """The workers to add to those in `taken`, given each live node's resources.

    A node with GPUs or TPU chips gets one worker for each; any other is split by cores.
    With `cores_each`, several may share a GPU that has many cores. If `workers` limits their
    number instead, accelerators are filled first and nodes take turns.
    """
    used: dict[str, list[Slot]] = {node: [] for node in nodes}
    for slot in taken:
        used.get(slot.node, []).append(slot)
    cores, kinds, per_chip, turns = {}, {}, {}, []
    for node, has in nodes.items():
        cores[node] = int(has.get("CPU", 0)) - sum(slot.cores for slot in used[node])
        kinds[node] = kind = next((k for k in ("GPU", "TPU") if accelerators and has.get(k)), "")
        per_chip[node] = 1
        if kind == "GPU" and cores_each and not workers:
            per_chip[node] = min(
                max(1, int(has.get("CPU", 0) / has[kind] / cores_each)), _MAX_PER_GPU
            )
        if kind:
            room = int(has[kind]) * per_chip[node] - len(used[node])
        else:
            room = cores[node] if workers else math.ceil(cores[node] / (cores_each or _MAX_CORES))
        turns += [(not kind, len(used[node]) + turn, node) for turn in range(room)]
    chosen = [node for _, _, node in sorted(turns)][: workers and max(0, workers - len(taken))]
    sharing = {node: chosen.count(node) for node in set(chosen)}
    slots = []
    for node in chosen:
        share = math.ceil(cores[node] / sharing[node])
        cores[node] -= share
        sharing[node] -= 1
        slots.append(Slot(node, share, kinds[node], 1000 // per_chip[node] / 1000))
    return slots


def live_nodes() -> dict[str, dict[str, float]]:
    import ray

    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
