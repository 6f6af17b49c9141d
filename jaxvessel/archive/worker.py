"""A worker in a process of its own: a Ray actor, or a child of the driver."""

import os
import pickle
import socket
import time
from contextlib import suppress
from queue import Empty, SimpleQueue

from jaxvessel.archive import output, storage
from jaxvessel.archive.entry import Entry
from jaxvessel.archive.journal import Outcome
from jaxvessel.archive.placement import Slot
from jaxvessel.archive.pool import Pool
from jaxvessel.errors import UsageError

REAL_HOME = "JAXVESSEL_REAL_HOME"  # set where a private Ray is given another
_ANSWER_WITHIN_S = 0.5


def prepare_worker(slot: Slot) -> None:
    """Give this process its share of the machine. Call it before JAX, Numba or OpenCV load."""
    for name in ("PJRT_NPROC", "NUMBA_NUM_THREADS", "OPENCV_FOR_THREADS_NUM", "OMP_NUM_THREADS"):
        os.environ[name] = str(max(1, slot.cores))
    if not slot.accelerator:
        os.environ["JAX_PLATFORMS"] = "cpu"  # Ray does not hide GPUs from those who take none
    elif slot.share < 1:
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # or the first would take 75%
    if home := os.environ.get(REAL_HOME):
        os.environ["HOME"] = home  # for the user's caches and cloud credentials


class Worker:
    """Errors are returned as text, not raised, so that a failed call always means a death."""

    def start(self, pickled_task: bytes, folder: storage.Folder, slot: Slot) -> tuple[int, str]:
        """Load the model. Returns how many inputs it does at once, or why it cannot."""
        prepare_worker(slot)
        self._outcomes: SimpleQueue[Outcome] = SimpleQueue()
        try:
            # Otherwise results would go to this node's own disk, and be lost with it.
            if not storage.exists(folder.path(output.RECORD) if folder.remote else folder.scratch):
                raise UsageError(f"cannot see {folder.location}, which all nodes must share")
            task = pickle.loads(pickled_task)
            self._pool = Pool(task, folder, max(1, slot.cores), self._outcomes.put)
        except Exception as error:
            return 0, _describe(error)
        return self._pool.turns, ""

    def exchange(self, entries: list[Entry], wanted: int) -> tuple[list[Outcome], str]:
        """Take on more inputs, and return those finished once there are `wanted` of them.

        The threads work on between calls, so a batch on an accelerator never has to drain.
        """
        self._pool.submit(entries)
        outcomes: list[Outcome] = []
        deadline = time.monotonic() + _ANSWER_WITHIN_S
        with suppress(Empty):
            while len(outcomes) < wanted or not self._outcomes.empty():
                outcomes.append(self._outcomes.get(timeout=max(0, deadline - time.monotonic())))
        return outcomes, _describe(self._pool.error) if self._pool.error else ""


def _describe(error: BaseException) -> str:
    kind = "" if isinstance(error, UsageError) else f"{type(error).__name__}: "
    return f"on {socket.gethostname()}: {kind}{error}"
