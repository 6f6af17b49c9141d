"""Where workers live: in this process or in its children. `ray_backend` adds a cluster."""

import os
import signal
import threading
import time
from collections import Counter
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from typing import Any, Protocol

from jaxvessel.archive.execute.slots import Slot
from jaxvessel.archive.execute.worker import Handler, Worker


class Connection(Protocol):
    """Calls a method of one `Worker` by its name, wherever that runs, and can kill it."""

    def __call__(self, method: str, *arguments: Any) -> Future[Any]: ...
    def kill(self) -> None: ...


class Backend:
    """Workers on this machine: one in this process, or else a child process for each slot."""

    notices_loss_within_s = 0.0

    def __init__(self, slots: Sequence[Slot], in_process: bool = False) -> None:
        self._slots, self.in_process = slots, in_process

    def pack(self, handler: Handler) -> Any:
        """Return a handler in the form in which workers are sent it."""
        import cloudpickle  # it also sends classes that the worker could not import

        return handler if self.in_process else cloudpickle.dumps(handler)

    def nodes(self) -> Collection[str]:
        """Return the names of the nodes that are alive."""
        return {slot.node for slot in self._slots}

    def free_slots(self, taken: Sequence[Slot], avoid: Collection[str]) -> list[Slot]:
        """Return the slots in which more workers could start, except on the nodes to `avoid`."""
        free = Counter(self._slots) - Counter(taken)
        return [slot for slot in free.elements() if slot.node not in avoid]

    def connect(self, slot: Slot) -> Connection:
        """Start a worker in a slot, and return the connection to it."""
        return _InProcess() if self.in_process else _Child(slot)

    def ask_for_cores(self, cores: int, taken: Sequence[Slot] = ()) -> None:
        """Tell whoever can add machines how many cores the work could use, those taken included."""


class _InProcess:
    def __init__(self) -> None:
        self._worker = Worker()

    def __call__(self, method: str, *arguments: Any) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_result(getattr(self._worker, method)(*arguments))
        return future

    def kill(self) -> None:
        self._worker.finish(0)  # a thread cannot be killed, but it can be left to itself


class _Child:
    """A loky process, which unlike multiprocessing's does not run the user's script again."""

    def __init__(self, slot: Slot) -> None:
        import loky

        # loky would take a loaded model for a leak, and start another process without it.
        settings = {"LOKY_MAX_MEMORY_LEAK_SIZE": "1e18"}
        settings |= {"CUDA_VISIBLE_DEVICES": slot.node} if slot.node else {}
        self._pool = loky.ProcessPoolExecutor(
            1, initializer=_follow_parent, initargs=(os.getpid(),), env=settings
        )

    def __call__(self, method: str, *arguments: Any) -> Future[Any]:
        try:
            return self._pool.submit(_call_worker, method, *arguments)
        except RuntimeError as death:  # it died while idle
            future: Future[Any] = Future()
            future.set_exception(death)
            return future

    def kill(self) -> None:
        self._pool.shutdown(kill_workers=True)


_child_worker = Worker()


def _call_worker(method: str, *arguments: Any) -> Any:
    return getattr(_child_worker, method)(*arguments)


def _follow_parent(parent: int) -> None:
    """Leave Ctrl-C to the parent, and end when it does, however that happens."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()
