"""Workers as child processes of this one.

They are started as plain commands, because multiprocessing would run the user's script again.
"""

import os
import pickle
import subprocess
import sys
import threading
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from jaxvessel.archive.driver import Answer
from jaxvessel.archive.placement import Slot
from jaxvessel.archive.task import Task
from jaxvessel.archive.worker import Worker

# Ctrl-C reaches the whole process group, and is the parent's to deal with.
_CHILD = f"import signal as s; s.signal(s.SIGINT, s.SIG_IGN); import {__name__} as m; m.serve()"


class ProcessCrew:
    """A `Crew` with one child for each slot. A slot's `node` is its GPU, if it has one."""

    def __init__(self, task: Task, slots: Sequence[Slot]) -> None:
        self.pickled_task = _pickled(task)
        self._slots = slots
        self._answers: SimpleQueue[Answer] = SimpleQueue()

    def free_slots(self, taken: Sequence[Slot], avoid: Collection[str]) -> list[Slot]:
        free = Counter(self._slots) - Counter(taken)
        return [slot for slot in free.elements() if slot.node not in avoid]

    def hire(self, slot: Slot) -> "_Child":
        return _Child(slot, self._answers)

    def call(self, handle: "_Child", method: str, *arguments: Any) -> None:
        handle.calls.put((method, arguments))

    def answers(self, wait_s: float) -> list[Answer]:
        try:
            return [self._answers.get(timeout=wait_s)]
        except Empty:
            return []

    def dismiss(self, handle: "_Child") -> None:
        handle.end()


class _Child:
    """One process, and the thread that talks to it so that the driver never waits on a pipe."""

    def __init__(self, slot: Slot, answers: SimpleQueue[Answer]) -> None:
        settings = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        if slot.node:
            settings["CUDA_VISIBLE_DEVICES"] = slot.node
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _CHILD],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | settings,
        )
        self.calls: SimpleQueue[tuple[str, tuple[Any, ...]] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._talk, args=(answers,), daemon=True)
        self._thread.start()

    def end(self) -> None:
        self._process.kill()
        self.calls.put(None)
        self._thread.join(5)

    def _talk(self, answers: SimpleQueue[Answer]) -> None:
        process = self._process
        assert process.stdin and process.stdout
        with suppress(OSError), process:
            try:
                while call := self.calls.get():
                    pickle.dump(call, process.stdin)
                    process.stdin.flush()
                    answers.put(Answer(self, pickle.load(process.stdout)))
            except Exception:
                process.kill()
                answers.put(Answer(self, None, f"exit status {process.wait()}"))


def _pickled(task: Task) -> bytes:
    if type(task).__module__ != "__main__":
        with suppress(pickle.PicklingError, AttributeError):
            return pickle.dumps(task)
    import cloudpickle  # it sends the class too, which the child could not import

    return cloudpickle.dumps(task)


def serve() -> None:
    """The child's side."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a task prints must not get among the answers
    calls: SimpleQueue[tuple[str, tuple[Any, ...]]] = SimpleQueue()

    def listen() -> None:
        try:
            with os.fdopen(os.dup(0), "rb") as pipe:
                while True:
                    calls.put(pickle.load(pipe))
        finally:
            os._exit(1)  # the pipe closes when the parent dies, however that happens

    threading.Thread(target=listen, daemon=True).start()
    worker = Worker()
    with suppress(BrokenPipeError):
        while True:
            method, arguments = calls.get()
            pickle.dump(getattr(worker, method)(*arguments), answers)
            answers.flush()
    os._exit(1)
