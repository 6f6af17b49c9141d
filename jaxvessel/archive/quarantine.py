"""Without Ray, runs the inputs that may have killed an earlier run in a process of their own."""

import logging
import os
import pickle
import subprocess
import sys
from collections import deque
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import IO, Any

from jaxvessel.archive import journal
from jaxvessel.archive.entry import Entry
from jaxvessel.archive.pool import Pool
from jaxvessel.archive.progress import Progress
from jaxvessel.archive.storage import Folder
from jaxvessel.archive.task import Task
from jaxvessel.errors import UsageError

log = logging.getLogger(__name__)

DEATHS_ALONE = 2  # the first may be chance, such as a node being taken away


def deadly_outcome(entry: Entry) -> journal.Outcome:
    reason = f"killed its worker {DEATHS_ALONE} times when run alone (a crash, or out of memory)"
    return journal.outcome(entry, reason=reason, deadly=True)


def run_apart(
    task: Task, folder: Folder, entries: list[Entry], cores: int, tally: Progress
) -> None:
    """Do the entries one at a time in a child process, which is replaced when it dies."""
    import cloudpickle

    log.info("Trying %d inputs apart, as an earlier run died on one of them.", len(entries))
    waiting, deaths = deque(entries), 0
    while waiting:
        child = subprocess.Popen(
            [sys.executable, "-c", f"from {__name__} import serve; serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        )
        try:
            if _ask(child, cloudpickle.dumps((task, folder, cores))) is None:
                raise UsageError("a worker died while it loaded the model")
            while waiting and (outcome := _ask(child, pickle.dumps(waiting[0]))):
                tally.record([outcome])
                tally.tick()
                waiting.popleft()
                deaths = 0
        finally:
            child.kill()
            with suppress(BrokenPipeError):
                child.communicate()
        if waiting and (deaths := deaths + 1) == DEATHS_ALONE:
            tally.record([deadly_outcome(waiting.popleft())])
            deaths = 0


def _ask(child: subprocess.Popen[bytes], question: bytes) -> Any:
    """The child's answer, or None if it died."""
    assert child.stdin and child.stdout
    try:
        child.stdin.write(question)
        child.stdin.flush()
        answer = pickle.load(child.stdout)
    except (BrokenPipeError, EOFError, pickle.UnpicklingError):
        return None
    if isinstance(answer, BaseException):
        raise answer
    return answer


def serve() -> None:
    """The child's side."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a task prints must not get among the answers
    outcomes: SimpleQueue[journal.Outcome] = SimpleQueue()
    try:
        task, folder, cores = pickle.load(sys.stdin.buffer)
        pool = Pool(task, folder, cores, outcomes.put)
        _answer(answers, True)
        while True:
            pool.submit([pickle.load(sys.stdin.buffer)])
            outcome = None
            while not (outcome or pool.error):
                with suppress(Empty):
                    outcome = outcomes.get(timeout=0.1)
            _answer(answers, outcome or pool.error)
    except (EOFError, BrokenPipeError, KeyboardInterrupt):
        pass  # the parent has gone, or is going
    except Exception as error:
        _answer(answers, error)


def _answer(pipe: IO[bytes], answer: object) -> None:
    pipe.write(pickle.dumps(answer))
    pipe.flush()
