"""One run of a task over an archive, from listing to tables."""

import os
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from jaxvessel.archive.dispatch import Dispatch
from jaxvessel.archive.execute.driver import WAIT_FOR_WORKERS_S
from jaxvessel.archive.inputs.listing import Lister
from jaxvessel.archive.inputs.lists import list_inputs
from jaxvessel.archive.store import edits, storage
from jaxvessel.archive.store.claim import claim
from jaxvessel.archive.store.results import find_results
from jaxvessel.archive.task import Task
from jaxvessel.errors import UsageError, hide_secrets, printable

Location = str | os.PathLike[str]


@dataclass(frozen=True)
class Summary:
    """Counts what became of the files that one run or shard was given.

    Each input is `done` now, `skipped` as finished before, or `failed`. `first_failures` has up to
    ten (name, reason). Passed over are `clutter`, `excluded` files, and `not_inputs`, which are
    results and companion files. `edited` files were kept in place, and others were `set_aside`.

    Example:
        >>> from jaxvessel import segment_archive
        >>> print(segment_archive("photos", "results"))
        0 done in ... s, 2 finished before: .../results/results.csv
    """

    out: str
    done: int
    skipped: int
    failed: int
    clutter: int
    excluded: int
    seconds: float
    first_failures: tuple[tuple[str, str], ...]
    not_inputs: int
    edited: int
    set_aside: int

    def __str__(self) -> str:
        others = {
            "finished before": self.skipped,
            "failed": self.failed,
            "passed over as clutter": self.clutter,
            "excluded": self.excluded,
            "passed over as results or companion files": self.not_inputs,
            "edited files kept": self.edited,
            f"files moved to {edits.SET_ASIDE}/": self.set_aside,
        }
        counts = "".join(f", {count:,} {what}" for what, count in others.items() if count)
        table = printable(f"{self.out}/results.csv")
        return f"{self.done:,} done in {self.seconds:.1f} s{counts}: {table}"


def run_archive(
    task: Task,
    inputs: Location | Sequence[Location],
    out: Location,
    *,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    path_column: str | None = None,
    ray: str | None = None,
    workers: int | None = None,
    processes: int | None = None,
    shard: tuple[int, int] | None = None,
    overwrite: bool = False,
    discard_edits: bool = False,
    timeout: float | None = None,
    wait_for_workers: float = WAIT_FOR_WORKERS_S,
    progress: bool = False,
) -> Summary:
    """Run a task on every input that `out` has no current result for, and write the tables.

    Args:
        inputs: Files, folders, zips, tars and lists, as paths or fsspec URLs.
        out: The output folder, as a path or an fsspec URL.
        include, exclude: Globs that choose inputs by name, in any letter case.
        path_column: The column of a list that holds the paths, if it has no usual name.
        ray: "local" for a private Ray instance, "auto" or an address for a cluster.
        workers: Cores to use or, on Ray, actors. By default, all that there is room for.
        processes: Without Ray, how many processes share those cores. By default one, or several
            for a large job on more than four cores.
        shard: (I, N) to do one of N parts. I may run from 0 to N - 1 or from 1 to N.
        overwrite: Delete the earlier results in `out` first, unless someone has edited them.
        discard_edits: Let `overwrite` delete edited files too.
        timeout: Seconds that one input may take. By default the task's `timeout_s` says.
        wait_for_workers: Seconds to wait when there is no worker, as after losing spot machines.
        progress: Show a bar on a terminal, and log a line now and then elsewhere.

    Raises:
        UsageError: The run could not start or go on. A bad input is a `failed` row instead.
        KeyboardInterrupt: On Ctrl-C or SIGTERM, once the finished work has been saved.

    Example:
        >>> from jaxvessel.archive import Column, Output, read_record, read_results
        >>> class Sizes(Task):
        ...     name = "sizes"
        ...     def columns(self): return [Column("bytes", int)]
        ...     def settings(self): return {}
        ...     def start(self, cores): return lambda item: Output({"bytes": len(item.read())}, {})
        >>> run_archive(Sizes(), "photos", "sizes").done
        2
        >>> read_record("sizes")["task"], [result.name for result in read_results("sizes")]
        ('sizes', ['left.jpg', 'right.jpg'])
    """
    began = time.monotonic()
    given = [inputs] if isinstance(inputs, str | os.PathLike) else list(inputs)
    refusals = {
        "a path is missing or empty": not given or not all(map(os.fspath, [*given, out])),
        "--workers must be at least 1": workers is not None and workers < 1,
        "--processes must be at least 1": processes is not None and processes < 1,
        "--processes does not go with --ray": processes and ray,
        "there is no such --shard": shard and not (shard[1] >= 1 and 0 <= shard[0] <= shard[1]),
        "with --overwrite, shards would delete each other's results": shard and overwrite,
        "--discard-edits goes with --overwrite": discard_edits and not overwrite,
        "--timeout must be above 0": timeout is not None and not timeout > 0,
        "--wait-for-workers must be above 0": not wait_for_workers > 0,
    }
    if refusal := next((message for message, applies in refusals.items() if applies), None):
        raise UsageError(refusal)
    include, exclude = ([g] if isinstance(g, str) else g for g in (include, exclude))
    with _stop_on_signals(), _secrets_hidden(), ExitStack() as stack:
        home, locations = storage.locate(out), list(map(storage.locate_input, given))
        if home in locations:
            raise UsageError(f"{out} is both input and output. Give the results their own folder.")
        lister = Lister(task, home, lambda at: find_results(at, at == home), include, exclude)
        entries = list_inputs(locations, lister, path_column)
        held = stack.enter_context(claim(home, task, shard, overwrite, discard_edits))
        while lister.new_listings:
            held.folder.write(*lister.new_listings.popitem())
        dispatch = Dispatch(task, held, entries, locations, shard, progress)
        del entries
        dispatch.run(ray, workers, processes, timeout, wait_for_workers)
        return Summary(
            out=hide_secrets(home),
            done=dispatch.progress.done,
            skipped=dispatch.plan.skipped,
            failed=dispatch.progress.failed,
            seconds=time.monotonic() - began,
            first_failures=tuple(sorted(dispatch.progress.first_failures)),
            edited=dispatch.plan.edited,
            set_aside=len(held.folder.names(f"{edits.SET_ASIDE}/{held.folder.run}")),
            **{kind: lister.passed_over[kind] for kind in ("clutter", "excluded", "not_inputs")},
        )


@contextmanager
def _secrets_hidden() -> Iterator[None]:
    try:
        yield
    except (UsageError, OSError) as error:
        if (hidden := hide_secrets(str(error))) == str(error):
            raise
        raise UsageError(hidden) from None


@contextmanager
def _stop_on_signals() -> Iterator[None]:
    """Treat SIGTERM (a scheduler's time limit) and SIGHUP (a lost terminal) like Ctrl-C."""
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    numbers = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
