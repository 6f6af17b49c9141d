"""Workers as Ray actors."""

import time
from collections.abc import Collection, Sequence
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from jaxvessel.archive.driver import Answer
from jaxvessel.archive.placement import Slot, free_slots, live_nodes
from jaxvessel.archive.task import Task
from jaxvessel.archive.worker import Worker


class RayCrew:
    """A `Crew` on the cluster that this process is connected to. Handles are actors."""

    def __init__(self, task: Task, workers: int | None) -> None:
        self.pickled_task = ray.put(ray.cloudpickle.dumps(task))
        self._task, self._workers = task, workers
        self._actor_class: Any = ray.remote(Worker)
        self._calls: dict[Any, Any] = {}

    def free_slots(self, taken: Sequence[Slot], avoid: Collection[str]) -> list[Slot]:
        nodes = {node: has for node, has in live_nodes().items() if node not in avoid}
        task = self._task
        return free_slots(
            nodes, taken, self._workers, task.uses_accelerator(), task.cores_per_process()
        )

    def hire(self, slot: Slot) -> Any:
        on_node = NodeAffinitySchedulingStrategy(slot.node, soft=False)
        return self._actor_class.options(scheduling_strategy=on_node, **slot.resources()).remote()

    def call(self, handle: Any, method: str, *arguments: Any) -> None:
        self._calls[getattr(handle, method).remote(*arguments)] = handle

    def answers(self, wait_s: float) -> list[Answer]:
        if not (calls := list(self._calls)):
            time.sleep(wait_s)
        elif ray.wait(calls, timeout=wait_s)[0]:
            return list(map(self._answer, ray.wait(calls, num_returns=len(calls), timeout=0)[0]))
        return []

    def dismiss(self, handle: Any) -> None:
        ray.kill(handle)

    def _answer(self, call: Any) -> Answer:
        handle = self._calls.pop(call)
        try:
            return Answer(handle, ray.get(call))
        except ray.exceptions.RayError as death:
            return Answer(handle, None, str(death).strip() or type(death).__name__)
