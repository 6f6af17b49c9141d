"""A worker: threads that read, compute and write one input each. The same with and without Ray."""

import errno
import json
import logging
import math
import threading
import time
from collections.abc import Callable, Mapping
from queue import SimpleQueue
from typing import Any

from jaxvessel.archive import journal, storage
from jaxvessel.archive.containers import Streams
from jaxvessel.archive.entry import Entry
from jaxvessel.archive.inputs import Input
from jaxvessel.archive.task import Task
from jaxvessel.errors import InputError, UsageError

log = logging.getLogger(__name__)

# Failures to write that come from one input's name. Any other would strike the next input too.
_NAME_ERRORS = (
    errno.ENAMETOOLONG,
    errno.ENOTDIR,
    errno.EISDIR,
    errno.EEXIST,
    errno.EINVAL,
    errno.EILSEQ,
)
_REMOTE_THREADS = 16
_MAX_REASON = 1000


class Pool:
    """Does the entries that are submitted, and hands each outcome to `done` from its thread.

    There are more threads than turns at computing, so reading and writing overlap with it.
    """

    def __init__(
        self,
        task: Task,
        folder: storage.Folder,
        cores: int,
        done: Callable[[journal.Outcome], None],
        started: Callable[[Entry], None] | None = None,
    ) -> None:
        self._process = task.start(cores)
        self.turns = max(1, task.threads(cores))
        self.error: BaseException | None = None  # what stopped the pool
        self.stopped = threading.Event()
        self._columns = {column.name: column.kind for column in task.columns()}
        self._folder, self._done, self._started = folder, done, started
        self._queue: SimpleQueue[Entry | None] = SimpleQueue()
        self._free_turns: SimpleQueue[None] = SimpleQueue()
        for _ in range(self.turns):
            self._free_turns.put(None)
        self._in_order, self._streams = threading.Lock(), Streams()
        self._threads: list[threading.Thread] = []
        self._submitted = 0
        self._abandoned = False
        self._logged: set[type] = set()

    def submit(self, entries: list[Entry]) -> None:
        for entry in entries:
            self._queue.put(entry)
        self._submitted += len(entries)
        if entries:
            remote = self._folder.remote or storage.is_url(entries[0].location)
            wanted = self.turns + (_REMOTE_THREADS if remote else min(self.turns, 4))
            while len(self._threads) < min(wanted, self._submitted):
                self._threads.append(threading.Thread(target=self._work, daemon=True))
                self._threads[-1].start()

    def close(self, wait_s: float) -> None:
        """Start nothing more. Inputs that take longer than `wait_s` are given up."""
        self.stopped.set()
        for _ in self._threads:
            self._queue.put(None)
        deadline = time.monotonic() + wait_s
        try:
            for thread in self._threads:
                thread.join(max(0, deadline - time.monotonic()))
        finally:
            self._abandoned = True

    def _work(self) -> None:
        try:
            while item := self._next():
                outcome = self._do(*item)
                del item  # or its bytes would be held while this thread waits
                if outcome and not self._abandoned:
                    self._done(outcome)
        except BaseException as error:
            self.error = self.error or error
            self.stopped.set()

    def _next(self) -> tuple[Input, Exception | None] | None:
        with self._in_order:
            if (entry := self._queue.get()) is None or self.stopped.is_set():
                self._streams.close()
                return None
            item = Input(entry)
            try:
                item.prefetch_in_order(self._streams)
            except InputError as error:
                return item, error
        return item, None

    def _do(self, item: Input, error: Exception | None) -> journal.Outcome | None:
        entry = item.entry
        try:
            if error or entry.problem:
                raise error or InputError(entry.problem)
            item.prefetch()
            self._free_turns.get()
            try:
                if self.stopped.is_set():
                    return None
                if self._started:
                    self._guarded(self._started, entry)
                row, files = self._process(item)
            finally:
                self._free_turns.put(None)
            values = self._values(row)
            if self._abandoned:
                return None
            sizes = {n: self._guarded(self._folder.write, n, data) for n, data in files.items()}
        except UsageError:
            raise
        except Exception as error:
            return journal.outcome(entry, reason=self._reason(entry, error))
        return journal.outcome(entry, row=json.dumps(values), sizes=sizes)

    def _values(self, row: Mapping[str, Any]) -> list[Any]:
        if unknown := row.keys() - self._columns.keys():
            raise UsageError(f"the task returned columns that it does not declare: {unknown}")
        return [
            None
            if (value := row.get(name)) is None or (kind is not str and not math.isfinite(value))
            else kind(value)
            for name, kind in self._columns.items()
        ]

    def _guarded(self, write: Callable[..., Any], *what: Any) -> Any:
        try:
            return write(*what)
        except Exception as error:
            if isinstance(error, OSError) and error.errno in _NAME_ERRORS:
                raise InputError(f"its results cannot be saved: {error.strerror}") from error
            raise self._folder.cannot_write(error) from error

    def _reason(self, entry: Entry, error: Exception) -> str:
        if isinstance(error, InputError):
            reason = str(error).removeprefix(f"{entry.name}: ")
        else:
            reason = f"{type(error).__name__}: {error}"
            if type(error) not in self._logged:
                self._logged.add(type(error))
                log.warning("Unforeseen error on %s:", entry.name, exc_info=error)
        reason = " ".join(reason.split())[:_MAX_REASON]
        return reason.encode(errors="replace").decode() or "failed"
