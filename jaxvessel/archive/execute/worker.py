"""A worker: threads that do one job each. It is the same in this process, a child and an actor."""

import logging
import math
import os
import pickle
import socket
import threading
import time
import traceback
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Hashable
from copy import copy
from functools import partial
from queue import SimpleQueue
from typing import Any, Literal

from jaxvessel.archive.execute.slots import Slot
from jaxvessel.errors import InputError, UsageError, is_shortage, printable

log = logging.getLogger(__name__)

REAL_HOME = "JAXVESSEL_REAL_HOME"  # set where a private Ray is given another
TRIAL = None  # in place of a job's name: it is done only to see whether the worker can
_ANSWER_WITHIN_S = 0.5
_GRACE_S = 2  # how long a stop waits for the jobs that are under way

# "input" is the job's own fault. "unconfirmed" may be the job's or the machine's.
Fault = Literal["", "input", "unconfirmed", "shortage", "timeout"]
Outcome = tuple[Hashable, Fault, Any]  # a job's name, its fault, and its value or else the cause
OnFreeCore = Callable[[Callable[[Any], Any], Any], Any]  # calls a function once a core is free


class Handler(ABC):
    """What a worker does with each job. It is pickled to reach other processes."""

    def start(self, cores: int) -> int:
        """Get ready, and return how many jobs may compute at once."""
        return 1

    def waiting_threads(self, job: Any, concurrency: int) -> int:
        """Say how many more threads should read and write while others compute."""
        return 0

    def unpack(self, job: Any) -> tuple[Any, float]:
        """Return a job as `open` and `run` take it, and its time limit in seconds."""
        return job, math.inf

    def open(self, job: Any) -> None:  # noqa: B027
        """Do the part of a job that has to happen in order."""

    @abstractmethod
    def run(self, job: Any, on_free_core: OnFreeCore, trial: bool) -> Any:
        """Do a job, computing through `on_free_core`. A trial must leave nothing behind."""

    def close(self) -> None:  # noqa: B027
        """Write nothing from now on, since another worker may be given the same jobs."""


class Worker:
    """Does jobs on its own threads, and hands back their outcomes.

    Errors are returned, not raised, so that a call that fails always means a death.
    """

    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[Hashable, Any] | None] = SimpleQueue()
        self._outcomes: deque[Outcome] = deque()
        self._wanted, self._ready = 1, threading.Event()
        self._in_order = threading.Lock()
        self._clocks: dict[Hashable, tuple[float, float]] = {}  # each job's start and limit
        self._threads: list[threading.Thread] = []
        self._submitted, self._stopped, self._logged = 0, False, set[type]()
        self._error: BaseException | None = None
        self._handler: Any = None

    def start(self, handler: Handler | bytes, slot: Slot) -> tuple[int, BaseException | None]:
        """Return how many jobs it computes at once. A worker in another process is sent bytes."""
        self._in_own_process = isinstance(handler, bytes)
        try:
            if isinstance(handler, bytes):
                _take_share(slot)
            # A copy, since the threads of a worker that hung may still be using theirs.
            own = pickle.loads(handler) if isinstance(handler, bytes) else copy(handler)
            self._concurrency, self._handler = max(1, own.start(max(1, slot.cores))), own
        except Exception as error:
            return 0, self._portable(error)
        self._free_cores: SimpleQueue[None] = SimpleQueue()
        for _ in range(self._concurrency):
            self._free_cores.put(None)
        return self._concurrency, None

    def exchange(
        self, jobs: list[tuple[Hashable, Any]], wanted: int
    ) -> tuple[list[Outcome], BaseException | None]:
        """Take on more jobs, and return those finished once there are `wanted` of them.

        The threads work on between calls, so a batch on an accelerator never has to drain.
        """
        self._ready.clear()
        self._wanted, self._submitted = wanted, self._submitted + len(jobs)
        for job in jobs:
            self._jobs.put(job)
        more = self._handler.waiting_threads(jobs[0][1], self._concurrency) if jobs else 0
        while len(self._threads) < min(self._concurrency + more, self._submitted):
            thread = threading.Thread(target=self._work, daemon=True)
            thread.start()
            self._threads.append(thread)
        if len(self._outcomes) < wanted and not self._error:
            self._ready.wait(_ANSWER_WITHIN_S)
        outcomes, now = self._finished(), time.monotonic()
        for name, (began, limit_s) in self._clocks.copy().items():
            if now > began + limit_s:
                outcomes.append((name, "timeout", f"took longer than {limit_s:g} s (--timeout)"))
        return outcomes, self._error and self._portable(self._error)

    def finish(self, wait_s: float = _GRACE_S) -> tuple[list[Outcome], None]:
        """Start nothing more, and return what is finished within `wait_s`."""
        self._stopped, deadline = True, time.monotonic() + wait_s
        for _ in self._threads:
            self._jobs.put(None)
        try:
            for thread in self._threads:
                thread.join(max(0, deadline - time.monotonic()))
        finally:
            if self._handler:
                self._handler.close()
        return self._finished(), None

    def _finished(self) -> list[Outcome]:
        return [self._outcomes.popleft() for _ in range(len(self._outcomes))]

    def _work(self) -> None:
        while not self._error:
            try:
                with self._in_order:
                    if (taken := self._jobs.get()) is None or self._stopped:
                        return
                    name = taken[0]
                    job, limit_s = self._handler.unpack(taken[1])
                    self._clocks[name] = time.monotonic(), limit_s
                    self._handler.open(job)
                on_free_core = partial(self._on_free_core, name)
                outcome: Outcome = name, "", self._handler.run(job, on_free_core, name is TRIAL)
            except BaseException as error:
                if self._stopped:
                    return
                if isinstance(error, UsageError) or not isinstance(error, Exception):
                    self._error = self._error or error
                    self._ready.set()
                    return
                outcome = name, *self._classify(name, error)
            job = None  # or its bytes would be held while this thread waits
            self._clocks.pop(name, None)
            self._outcomes.append(outcome)
            if len(self._outcomes) >= self._wanted:
                self._ready.set()

    def _on_free_core(self, name: Hashable, function: Callable[[Any], Any], argument: Any) -> Any:
        _, limit_s = self._clocks.pop(name)  # waiting for other jobs is not this one's time
        self._free_cores.get()
        try:
            if self._stopped:
                raise UsageError("the run was stopped")
            self._clocks[name] = time.monotonic(), limit_s
            return function(argument)
        finally:
            self._free_cores.put(None)

    def _classify(self, name: Hashable, error: Exception) -> tuple[Fault, str]:
        """Return whose fault an error is, and its text."""
        described = f"{type(error).__name__}: {error}".removesuffix(": ")
        if is_shortage(error):
            return "shortage", described
        if isinstance(error, InputError):  # a disk or a store that has gone fails every read
            return "unconfirmed" if isinstance(error.__cause__, OSError) else "input", str(error)
        if type(error) not in self._logged:
            self._logged.add(type(error))
            trace = "".join(traceback.format_exception(error))
            log.warning("%s", printable(f"Unforeseen error on {name or 'a trial'}:\n{trace}"))
        return "unconfirmed", described

    def _portable(self, error: BaseException) -> BaseException:
        if not self._in_own_process:
            return error
        kind = "" if isinstance(error, UsageError) else f"{type(error).__name__}: "
        return UsageError(f"on {socket.gethostname()}: {kind}{error}")


def _take_share(slot: Slot) -> None:
    """Give this process its share of the machine, before JAX, Numba or OpenCV load."""
    for name in ("PJRT_NPROC", "NUMBA_NUM_THREADS", "OPENCV_FOR_THREADS_NUM", "OMP_NUM_THREADS"):
        os.environ[name] = str(max(1, slot.cores))
    if not slot.accelerator:
        os.environ["JAX_PLATFORMS"] = "cpu"  # Ray does not hide GPUs from those who take none
    elif slot.share < 1:
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # or the first would take 75%
    if home := os.environ.get(REAL_HOME):
        os.environ["HOME"] = home  # for the user's caches and cloud credentials
