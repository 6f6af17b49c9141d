"""Keeps a crew of worker processes busy: starts them, feeds them and replaces those that die."""

import logging
import time
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from jaxvessel.archive.placement import Slot
from jaxvessel.archive.progress import Progress
from jaxvessel.archive.schedule import Hand, Schedule
from jaxvessel.archive.storage import Folder
from jaxvessel.errors import UsageError

log = logging.getLogger(__name__)

_LOOK_FOR_ROOM_S = 1
_PATIENCE_S = 30
_FAILED_STARTS = 3  # in a row on one node, which is then left out


class Answer(NamedTuple):
    """What a call to a `Worker` returned, or else how its process died."""

    handle: Any
    value: Any
    death: str = ""


class Crew(Protocol):
    """Where workers live: on Ray, or in child processes. A handle stands for one of them."""

    pickled_task: Any

    def free_slots(self, taken: Sequence[Slot], avoid: Collection[str]) -> list[Slot]: ...
    def hire(self, slot: Slot) -> Any: ...
    def call(self, handle: Any, method: str, *arguments: Any) -> None: ...
    def answers(self, wait_s: float) -> list[Answer]: ...
    def dismiss(self, handle: Any) -> None: ...


@dataclass
class _Hired:
    slot: Slot
    since: float
    hand: Hand | None = None  # None until the model is loaded


class Driver:
    """Keeps exactly one call open to each worker. Its answer brings outcomes and asks for more."""

    def __init__(self, crew: Crew, folder: Folder, schedule: Schedule, tally: Progress) -> None:
        self._crew, self._folder, self._schedule, self._tally = crew, folder, schedule, tally
        self._hired: dict[Any, _Hired] = {}
        self._failed_starts: Counter[str] = Counter()
        self._start_error = ""
        self._busy_at = time.monotonic()

    def run(self) -> None:
        looked = -float("inf")
        try:
            while self._schedule.left:
                if time.monotonic() > looked + _LOOK_FOR_ROOM_S:
                    self._hire(looked := time.monotonic())
                for answer in self._crew.answers(0.25):
                    self._hear(answer)
                self._tally.tick()
        finally:
            for handle in self._hired:
                self._crew.dismiss(handle)

    def _hire(self, now: float) -> None:
        hired = list(self._hired.values())
        avoid = {node for node, count in self._failed_starts.items() if count >= _FAILED_STARTS}
        slots = self._crew.free_slots([worker.slot for worker in hired], avoid)
        if avoid and not (slots or hired):
            raise UsageError(f"no worker could start: {self._start_error}")
        # One that waits for resources held by another job must not keep the rest from starting.
        useful = sum(w.hand is not None or now < w.since + _PATIENCE_S for w in hired)
        for slot in slots[: max(0, self._schedule.left - useful)]:
            self._hired[handle := self._crew.hire(slot)] = _Hired(slot, now)
            self._crew.call(handle, "start", self._crew.pickled_task, self._folder, slot)
        if any(worker.hand for worker in hired):
            self._busy_at = now
        elif now > self._busy_at + _PATIENCE_S:
            self._busy_at = now
            log.warning("Still waiting for a worker to get its resources and load the model.")

    def _hear(self, answer: Answer) -> None:
        handle, worker, now = answer.handle, self._hired[answer.handle], time.monotonic()
        if answer.death:
            self._dismiss(handle, f"it died: {answer.death}", 1)
            return
        value, error = answer.value
        if worker.hand is None:
            if error:
                self._dismiss(handle, error, _FAILED_STARTS)
                return
            if self._failed_starts[worker.slot.node] < _FAILED_STARTS:
                self._failed_starts[worker.slot.node] = 0
            worker.hand = self._schedule.join(value, now)
        else:
            self._tally.record(self._schedule.take(worker.hand, value, now))
            if error:
                raise UsageError(error)
        entries = self._schedule.give(worker.hand, now)
        self._crew.call(handle, "exchange", entries, worker.hand.wanted)

    def _dismiss(self, handle: Any, why: str, failed_starts: int) -> None:
        self._crew.dismiss(handle)
        worker = self._hired.pop(handle)
        if worker.hand is None:
            log.warning("A worker could not start: %s", why)
            self._failed_starts[worker.slot.node] += failed_starts
            if failed_starts == _FAILED_STARTS or not self._start_error:  # an error says more
                self._start_error = why
        else:
            log.warning("A worker died. Its %d inputs will be tried again.", len(worker.hand.held))
            self._tally.record(self._schedule.lose(worker.hand))
