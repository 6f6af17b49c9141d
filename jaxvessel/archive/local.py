"""Runs the inputs in this process."""

import threading

from jaxvessel.archive.entry import Entry
from jaxvessel.archive.journal import Outcome
from jaxvessel.archive.pool import Pool
from jaxvessel.archive.progress import Progress
from jaxvessel.archive.storage import Folder
from jaxvessel.archive.task import Task

_GRACE_S = 2  # how long a stop waits for the inputs that are under way


def run_here(
    task: Task, folder: Folder, entries: list[Entry], cores: int, progress: Progress
) -> None:
    left = len(entries)
    counting = threading.Lock()

    def done(outcome: Outcome) -> None:
        nonlocal left
        progress.record([outcome])
        with counting:
            left -= 1
            if not left:
                pool.stopped.set()

    pool = Pool(task, folder, cores, done, progress.writer.note_start)
    try:
        pool.submit(entries)
        while not pool.stopped.wait(0.25):
            progress.tick()
    finally:
        pool.close(_GRACE_S)
    if pool.error:
        raise pool.error
