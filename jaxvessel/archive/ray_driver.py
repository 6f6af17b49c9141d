"""Runs the inputs on Ray actors: starts them, feeds them and replaces those that die."""

import logging
import time
from collections import Counter
from dataclasses import dataclass
from typing import Any

from jaxvessel.archive.placement import Slot, free_slots, live_nodes
from jaxvessel.archive.plan import Plan
from jaxvessel.archive.progress import Progress
from jaxvessel.archive.ray_actor import Actor
from jaxvessel.archive.ray_session import ray_session
from jaxvessel.archive.schedule import Hand, Schedule
from jaxvessel.archive.storage import Folder
from jaxvessel.archive.task import Task
from jaxvessel.errors import UsageError

log = logging.getLogger(__name__)

_LOOK_FOR_NODES_S = 1
_PATIENCE_S = 30
_FAILED_STARTS = 3  # in a row on one node, which is then left out


@dataclass
class _Worker:
    actor: Any
    slot: Slot
    hired: float
    hand: Hand | None = None  # None until the model is loaded


def run_on_ray(
    task: Task, folder: Folder, plan: Plan, tally: Progress, address: str, workers: int | None
) -> None:
    with ray_session(address):
        _Driver(task, folder, Schedule(plan.pending, plan.suspects), tally, workers).run()


class _Driver:
    """Keeps exactly one call open to each actor. Its answer brings outcomes and asks for more."""

    def __init__(
        self, task: Task, folder: Folder, schedule: Schedule, tally: Progress, workers: int | None
    ) -> None:
        import ray

        self._ray = ray
        self._task, self._folder, self._schedule, self._tally = task, folder, schedule, tally
        self._pickled_task = ray.put(ray.cloudpickle.dumps(task))
        self._actor_class: Any = ray.remote(Actor)
        self._limit = workers
        self._calls: dict[Any, _Worker] = {}
        self._workers: list[_Worker] = []
        self._failed_starts: Counter[str] = Counter()
        self._start_error = ""
        self._busy_at = time.monotonic()

    def run(self) -> None:
        looked = -float("inf")
        try:
            while self._schedule.left:
                if time.monotonic() > looked + _LOOK_FOR_NODES_S:
                    self._hire(looked := time.monotonic())
                calls = list(self._calls)
                if not calls:
                    time.sleep(0.25)
                elif self._ray.wait(calls, timeout=0.25)[0]:
                    for call in self._ray.wait(calls, num_returns=len(calls), timeout=0)[0]:
                        self._hear(call, self._calls.pop(call))
                self._tally.tick()
        finally:
            for worker in self._workers:
                self._ray.kill(worker.actor)

    def _hire(self, now: float) -> None:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        nodes = live_nodes()
        usable = {n: has for n, has in nodes.items() if self._failed_starts[n] < _FAILED_STARTS}
        taken = [worker.slot for worker in self._workers]
        slots = free_slots(usable, taken, self._limit, self._task.uses_accelerator())
        if not (slots or taken) and len(usable) < len(nodes):
            raise UsageError(f"no worker could start: {self._start_error}")
        # One that waits for resources held by another job must not keep the rest from starting.
        useful = sum(w.hand is not None or now < w.hired + _PATIENCE_S for w in self._workers)
        for slot in slots[: max(0, self._schedule.left - useful)]:
            on_node = NodeAffinitySchedulingStrategy(slot.node, soft=False)
            actor = self._actor_class.options(
                scheduling_strategy=on_node, **slot.resources()
            ).remote()
            self._workers.append(worker := _Worker(actor, slot, now))
            self._calls[actor.start.remote(self._pickled_task, self._folder, slot)] = worker
        if any(worker.hand for worker in self._workers):
            self._busy_at = now
        elif now > self._busy_at + _PATIENCE_S:
            self._busy_at = now
            log.warning("No worker is running yet. `ray status` shows what the cluster has free.")

    def _hear(self, call: Any, worker: _Worker) -> None:
        try:
            answer, error = self._ray.get(call)
        except self._ray.exceptions.RayError as death:
            self._dismiss(worker, f"it died: {str(death).strip()}", 1)
            return
        now = time.monotonic()
        if worker.hand is None:
            if error:
                self._dismiss(worker, error, _FAILED_STARTS)
                return
            self._failed_starts[worker.slot.node] = 0
            worker.hand = self._schedule.join(answer, now)
        else:
            self._tally.record(self._schedule.take(worker.hand, answer, now))
            if error:
                raise UsageError(error)
        entries = self._schedule.give(worker.hand, now)
        self._calls[worker.actor.exchange.remote(entries, worker.hand.wanted)] = worker

    def _dismiss(self, worker: _Worker, why: str, failed_starts: int) -> None:
        self._ray.kill(worker.actor)
        self._workers.remove(worker)
        if worker.hand is None:
            log.warning("A worker could not start: %s", why)
            self._failed_starts[worker.slot.node] += failed_starts
            if failed_starts == _FAILED_STARTS or not self._start_error:  # an error says more
                self._start_error = why
        else:
            log.warning("A worker died. Its %d inputs will be tried again.", len(worker.hand.held))
            self._tally.record(self._schedule.lose(worker.hand))
