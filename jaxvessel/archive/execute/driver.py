"""The one retry loop: starts workers, feeds them, and replaces those that die or hang."""

import logging
import math
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Any

from jaxvessel.archive.execute.backends import Backend, Connection
from jaxvessel.archive.execute.schedule import Finished, Schedule, Workload
from jaxvessel.archive.execute.slots import Slot
from jaxvessel.archive.execute.worker import TRIAL, Handler
from jaxvessel.errors import UsageError, printable

log = logging.getLogger(__name__)

WAIT_FOR_WORKERS_S = 1800
_CHECK_EVERY_S = 1
_SLOW_START_S = 30
_IDLE_S = 10  # a worker with nothing to do is then ended, so that its machine can be given back
_SILENT_S = 5  # beyond a job's time limit, a worker that does not even answer is killed
_FAILED_STARTS = 3  # in a row on one node, which is then left out
_WORK_PER_CORE_S = 30  # a cluster is asked for one core for so much work


@dataclass(eq=False)
class _Running:
    connection: Connection
    slot: Slot
    since: float  # when it was started, or last called
    call: Future[Any] | None = None
    load: Workload | None = None  # None until the model is loaded


class Driver:
    """Keeps one call open to each busy worker. Its answer brings outcomes, and asks for more.

    `prepare(job, retried)` makes what the handler is given.
    """

    def __init__(
        self,
        backend: Backend,
        handler: Handler,
        schedule: Schedule,
        prepare: Callable[[Any, bool], Any],
        wait_for_workers_s: float = WAIT_FOR_WORKERS_S,
    ) -> None:
        self._backend, self._handler, self._packed = backend, handler, backend.pack(handler)
        self._schedule, self._prepare, self._wait_s = schedule, prepare, wait_for_workers_s
        self._workers: set[_Running] = set()
        self._idle: set[_Running] = set()
        self._answered: SimpleQueue[_Running] = SimpleQueue()
        self._failed_starts: Counter[str] = Counter()
        self._cause: BaseException | None = None  # of the last failed start
        self._cause_is_known = False  # a worker's own error says more than a later death
        self._node_may_be_lost_until = 0.0  # when a node whose workers die at once is surely alive
        self._had_worker = self._warned = time.monotonic()
        self._checked_at = -math.inf
        self._core_s, self._jobs_done = 10.0, 10  # a guess to start from
        self.has_given = False

    def step(self) -> list[Finished]:
        """Drive the workers for up to a quarter of a second, and return the jobs finished."""
        if (now := time.monotonic()) > self._checked_at + _CHECK_EVERY_S:
            self._checked_at = now
            self._check_waiting_time(now)
            self._end_idle_and_silent(now)
            self._start_workers(now)
        for worker in list(self._idle) if self._schedule.waiting() else ():
            self._feed(worker, now)
        with suppress(Empty):
            self._receive(self._answered.get(timeout=0.25))
        return self._schedule.collect()

    def close(self) -> list[Finished]:
        """End the workers, and return the jobs that they finish in the next few seconds."""
        try:
            for final in (False, True):
                busy = [w for w in self._workers if w.load and w.load.held]
                for worker in busy if final else ():
                    worker.call = worker.connection("finish")
                calls = {w.call: w.load for w in busy if w.call and w.load}
                for call in wait(calls, timeout=3 if final else 1).done:
                    outcomes = [] if call.exception() else call.result()[0]
                    sound = [o for o in outcomes if not o[1] and o[0] in calls[call].held]
                    self._schedule.take(calls[call], sound, time.monotonic())
        finally:
            for worker in self._workers:
                worker.connection.kill()
            self._backend.ask_for_cores(0)
        return self._schedule.collect()

    def _end_idle_and_silent(self, now: float) -> None:
        for worker in list(self._workers):
            load, waited = worker.load, now - worker.since
            if load and not load.held and waited > _IDLE_S:
                self._end(worker, died=False)
            elif load and worker.call and not worker.call.done() and waited > _SILENT_S:
                limits = (
                    self._handler.unpack(self._prepare(j, False))[1] for j in load.held.values()
                )
                if waited > _SILENT_S + (limit_s := max(limits)):
                    self._lose(worker, f"it did not answer for {limit_s:g} s (--timeout)", True)

    def _start_workers(self, now: float) -> None:
        avoid = {node for node, count in self._failed_starts.items() if count >= _FAILED_STARTS}
        slots = self._backend.free_slots(taken := [w.slot for w in self._workers], avoid)
        none_left = not (slots or self._workers) and now > self._node_may_be_lost_until
        if self._cause and none_left and avoid & set(self._backend.nodes()):
            raise self._cause
        # One that waits for resources held by another job must not keep the rest from starting.
        coming = sum(not w.load and now < w.since + _SLOW_START_S for w in self._workers)
        work_s = self._schedule.left * self._core_s / self._jobs_done
        cores = min(math.ceil(work_s / _WORK_PER_CORE_S), self._schedule.waiting() + len(taken))
        # Not while workers start, as the request itself would take the cores that they need.
        self._backend.ask_for_cores(0 if slots or coming else cores, taken)
        for slot in slots[: max(0, self._schedule.waiting() - coming - len(self._idle))]:
            self._workers.add(worker := _Running(self._backend.connect(slot), slot, now))
            self._call(worker, "start", self._packed, slot)

    def _check_waiting_time(self, now: float) -> None:
        if any(w.load or (w.call and w.call.done()) for w in self._workers):
            self._had_worker = self._warned = time.monotonic()
        elif (left_s := self._had_worker + self._wait_s - now) < 0:
            raise UsageError(
                f"there has been no worker for {self._wait_s:g} s (--wait-for-workers). What is "
                "finished is kept; once there are machines, the same command resumes."
            )
        elif now > self._warned + _SLOW_START_S:
            self._warned = now
            log.warning("Waiting for a worker, for up to %.0f s more.", left_s)

    def _receive(self, worker: _Running) -> None:
        if worker not in self._workers or not (call := worker.call):
            return
        worker.call, now = None, time.monotonic()
        if death := call.exception():
            self._lose(worker, " ".join(f"it died: {death}".split()), died=True)
            return
        value, error = call.result()
        if worker.load is None and error:
            self._give_up_on(worker, error if self._backend.in_process else _cannot_start(error))
            return
        if worker.load is None:
            worker.load, self._had_worker = Workload(value, now), now
        else:
            self._core_s += worker.slot.cores * (now - worker.since)
            self._jobs_done += len(value)
            hung = [outcome for outcome in value if outcome[1] == "timeout"]
            self._schedule.take(worker.load, [o for o in value if o[:2] != (TRIAL, "timeout")], now)
            if error:
                raise error
            if hung:
                self._lose(worker, f"{hung[0][0] or 'a trial'} {hung[0][2]}", died=False)
                return
        if worker.load.proven and self._failed_starts[worker.slot.node] < _FAILED_STARTS:
            self._failed_starts[worker.slot.node] = 0
        self._feed(worker, now)

    def _feed(self, worker: _Running, now: float) -> None:
        load, retried = worker.load, self._schedule.retried
        assert load
        jobs = [(n, self._prepare(job, n in retried)) for n, job in self._schedule.give(load, now)]
        if load.broken:
            message = "every input that was tried fails, so the fault is not the files'"
            self._give_up_on(worker, UsageError(f"{message}: {load.trial_error}"))
        elif load.held:
            self._idle.discard(worker)
            self.has_given = True
            self._call(worker, "exchange", jobs, load.wanted)
        else:
            self._idle.add(worker)

    def _call(self, worker: _Running, method: str, *arguments: Any) -> None:
        worker.since = time.monotonic()
        worker.call = worker.connection(method, *arguments)
        worker.call.add_done_callback(lambda _: self._answered.put(worker))

    def _lose(self, worker: _Running, why: str, died: bool) -> None:
        log.warning("Replacing a worker: %s", printable(why)[:500])
        if worker.load is None or TRIAL in worker.load.held:
            self._failed_starts[worker.slot.node] += 1
            self._cause = self._cause if self._cause_is_known else _cannot_start(why)
            self._node_may_be_lost_until = time.monotonic() + self._backend.notices_loss_within_s
        self._end(worker, died)

    def _give_up_on(self, worker: _Running, cause: BaseException) -> None:
        self._failed_starts[worker.slot.node] = _FAILED_STARTS
        self._cause, self._cause_is_known, self._node_may_be_lost_until = cause, True, 0
        self._end(worker, died=False)
        if len(self._backend.nodes()) > 1:
            log.warning("Leaving out a node: %s", printable(str(cause)))

    def _end(self, worker: _Running, died: bool) -> None:
        worker.connection.kill()
        self._workers.remove(worker)
        self._idle.discard(worker)
        self._checked_at = -math.inf if self._backend.in_process else self._checked_at
        if worker.load:
            self._schedule.lose(worker.load, died)


def _cannot_start(cause: object) -> UsageError:
    return UsageError(f"no worker could start and do an input: {cause}")
