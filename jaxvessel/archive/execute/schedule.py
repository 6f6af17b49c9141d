"""Decides which worker gets which job, and whether a failure is the job's or the machine's."""

from collections import Counter, deque
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jaxvessel.archive.execute.worker import TRIAL, Outcome
from jaxvessel.errors import UsageError

_AHEAD_S = 0.5  # a worker holds this much work beyond what it is doing
_MAX_AHEAD = 1024
_MOST_CRASHES = 2  # the first may be chance, such as a node being taken away
_SHORTAGES_PUT_OFF = 8
_KILLS = f"killed its worker {_MOST_CRASHES} times when run alone (a crash, or out of memory)"


class Finished(NamedTuple):
    """A job with its value, or with the `reason` why it failed."""

    job: Any
    value: Any = None
    reason: str = ""
    dangerous: bool = False  # it killed or hung its workers


@dataclass(eq=False)
class Workload:
    """What one worker holds, how fast it works, and whether it is known to be sound."""

    concurrency: int
    answered_at: float
    held: dict[Hashable, Any] = field(default_factory=dict)
    per_second: float = 0
    alone: bool = False
    proven: bool = False  # it has done a job well
    unconfirmed: list[Finished] = field(default_factory=list)  # failures that wait for a trial
    tried: set[Hashable] = field(default_factory=set)
    trial_error: str = ""

    @property
    def ahead(self) -> int:
        """How many jobs it should hold beyond those that it is computing."""
        # Rounded up, so that reading overlaps with computing, unless a job takes over 5 s.
        return min(int(self.per_second * _AHEAD_S + 0.9), _MAX_AHEAD)

    @property
    def wanted(self) -> int:
        """After how many outcomes it should come back for more."""
        return 1 if TRIAL in self.held else max(1, min(self.ahead // 2, len(self.held)))

    @property
    def broken(self) -> bool:
        """Whether it failed its trial, and so has a fault of its own."""
        return bool(self.trial_error) and TRIAL not in self.held


class Schedule:
    """Every job, which has a `name`, is finished exactly once, whichever workers join or die.

    A job is blamed for an unforeseen error, a death or a hang only if the worker can do another.
    That is seen by a trial: the last job that went well, or one of the `samples`, is done again.

    Args:
        suspects: Jobs that were under way when a worker died. Each is done alone.
        dangerous: Jobs that have killed or hung a worker. They are done alone, and last.
    """

    def __init__(
        self,
        pending: Iterable[Any] = (),
        suspects: Iterable[Any] = (),
        dangerous: Iterable[Any] = (),
        samples: Iterable[Any] = (),
    ) -> None:
        self._pending, self._suspects, self._last = map(deque, (pending, suspects, dangerous))
        self._samples = deque(samples)
        self._crashes = Counter(job.name for job in self._last)
        self._shortages: list[Any] = []
        self._good: Any = None
        self.left = len(self._pending) + len(self._suspects) + len(self._last)
        self.retried: set[Hashable] = set()  # an earlier attempt may have left files
        self._finished: list[Finished] = []

    def add(self, job: Any) -> None:
        """Queue one more job."""
        self._pending.append(job)
        self.left += 1

    def waiting(self) -> int:
        """Return how many jobs no worker holds."""
        return sum(map(len, (self._pending, self._suspects, self._last, self._shortages)))

    def collect(self) -> list[Finished]:
        """Return the jobs that have been finished since the last call."""
        finished, self._finished = self._finished, []
        self.left -= len(finished)
        return finished

    def give(self, load: Workload, now: float) -> list[tuple[Hashable, Any]]:
        """Return the next jobs for a worker, with their names."""
        if TRIAL in load.held:
            return []
        if not load.held:
            load.answered_at, load.alone = now, False
        if load.unconfirmed or (self._crashes and not load.proven):
            if sample := self._next_sample(load):
                load.held[TRIAL] = sample
                return [(TRIAL, sample)]
            if load.broken:
                return []
            self._confirm_failures(load)
        if len(self._shortages) >= _SHORTAGES_PUT_OFF or not self._pending:
            self._suspects += self._shortages
            self._shortages.clear()
        if not load.held and (queue := self._suspects or (not self._pending and self._last)):
            jobs, load.alone = [queue.popleft()], True
        else:
            draining = load.alone or self._suspects
            room = 0 if draining else load.concurrency + load.ahead - len(load.held)
            jobs = [self._pending.popleft() for _ in range(min(room, len(self._pending)))]
        named = [(job.name, job) for job in jobs]
        load.held.update(named)
        return named

    def take(self, load: Workload, outcomes: list[Outcome], now: float) -> None:
        """Note a worker's outcomes. Raises `UsageError` if one job alone is too much for it."""
        elapsed, load.answered_at = now - load.answered_at, now
        weight = min(1, max(0.25, elapsed / _AHEAD_S))
        count = sum(outcome[1] in ("", "input") for outcome in outcomes)  # a broken one is not fast
        load.per_second += weight * (count / max(elapsed, 1e-3) - load.per_second)
        for name, fault, value in outcomes:
            job = load.held.pop(name)
            if name is TRIAL:
                if not fault:
                    self._confirm_failures(load)
                elif fault != "input":
                    load.trial_error = load.trial_error or value
            elif not fault:
                self._finished.append(Finished(job, value))
                self._good, load.proven = job, True
            elif fault in ("input", "unconfirmed"):
                failed = Finished(job, reason=value or "failed")
                (self._finished if fault == "input" else load.unconfirmed).append(failed)
            elif fault == "timeout":
                self._count_crash(job, value, self._last)
            elif load.alone:
                raise UsageError(
                    f"this machine ran out of memory or room on {name}, even with nothing beside "
                    f"it: {value}. Give it more and run the same command, or use --exclude."
                )
            else:
                self._shortages.append(job)  # later, so that one giant holds up no others
                self.retried.add(name)

    def lose(self, load: Workload, died: bool) -> None:
        """Take back what a worker held. If it `died`, each job is tried again alone."""
        if load.tried and not load.proven:  # the sample itself may be at fault
            self._good = None
            self._samples.rotate(-1)
        jobs = [job for name, job in load.held.items() if name is not TRIAL]
        self.retried.update(load.held)
        self._pending.extendleft(failure.job for failure in load.unconfirmed)
        if not died:
            self._pending.extendleft(reversed(jobs))
        elif load.alone and jobs:
            self._count_crash(jobs[0], _KILLS, self._suspects)
        else:
            self._suspects += jobs

    def _count_crash(self, job: Any, reason: str, queue: deque[Any]) -> None:
        self._crashes[job.name] += 1
        self.retried.add(job.name)
        if self._crashes[job.name] < _MOST_CRASHES:
            queue.append(job)
        else:
            self._finished.append(Finished(job, reason=reason, dangerous=True))

    def _next_sample(self, load: Workload) -> Any:
        load.tried.update(failure.job.name for failure in load.unconfirmed[:1])
        for job in (self._good, *self._samples) if self._samples else ():
            if job and job.name not in load.tried and job.name not in self._crashes:
                load.tried.add(job.name)
                load.proven = False
                return job
        return None

    def _confirm_failures(self, load: Workload) -> None:
        self._finished += load.unconfirmed
        load.unconfirmed, load.tried, load.trial_error, load.proven = [], set(), "", True
