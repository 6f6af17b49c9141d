"""One run of a task over an archive, from listing to tables."""

import logging
import os
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial

from jaxvessel.archive import journal, local, machine, output, storage
from jaxvessel.archive.driver import Driver
from jaxvessel.archive.placement import Slot
from jaxvessel.archive.plan import Plan, make_plan
from jaxvessel.archive.process_crew import ProcessCrew
from jaxvessel.archive.progress import Progress
from jaxvessel.archive.ray_session import ray_session
from jaxvessel.archive.results import write_tables
from jaxvessel.archive.schedule import Schedule
from jaxvessel.archive.sources import list_inputs
from jaxvessel.archive.task import Task
from jaxvessel.cores import usable_cores
from jaxvessel.errors import UsageError

log = logging.getLogger(__name__)

Location = str | os.PathLike[str]


@dataclass(frozen=True)
class Summary:
    """What became of the files that one run or shard was given.

    Each input is `done` now, `skipped` as finished before, or `failed`. The files counted in
    `clutter` and `excluded` are not inputs. `first_failures` has up to ten (name, reason).
    """

    out: str
    done: int
    skipped: int
    failed: int
    clutter: int
    excluded: int
    seconds: float
    first_failures: tuple[tuple[str, str], ...]

    def __str__(self) -> str:
        others = {
            "finished before": self.skipped,
            "failed": self.failed,
            "passed over as clutter": self.clutter,
            "excluded": self.excluded,
        }
        counts = "".join(f", {count:,} {what}" for what, count in others.items() if count)
        return f"{self.done:,} done in {self.seconds:.1f} s{counts}: {self.out}/results.csv"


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
    progress: bool = False,
) -> Summary:
    """Run a task on every input that `out` has no current result for, and write the tables.

    Args:
        inputs: Files, folders, zips, tars and CSV lists, as paths or fsspec URLs.
        out: The output folder, as a path or an fsspec URL.
        include, exclude: Globs that choose inputs by name, in any letter case.
        path_column: The column of a list that holds the paths, if it has no usual name.
        ray: "local" for a private Ray instance, "auto" or an address for a cluster.
        workers: Cores to use or, on Ray, actors. By default, all that there is room for.
        processes: Without Ray, how many processes share those cores. By default one, or several
            for a large job on more than four cores.
        shard: (I, N) to do one of N parts. I may run from 0 to N - 1 or from 1 to N.
        overwrite: Delete the earlier results in `out` first.
        progress: Show a bar on a terminal, and log a line now and then elsewhere.

    Raises:
        UsageError: The run could not start or go on. A bad input is a `failed` row instead.
        KeyboardInterrupt: On Ctrl-C or SIGTERM, once the finished work has been saved.
    """
    began = time.monotonic()
    given = [inputs] if isinstance(inputs, str | os.PathLike) else list(inputs)
    _check_options(given, out, workers, shard, overwrite)
    if processes is not None and (processes < 1 or ray):
        raise UsageError("--processes must be at least 1, and does not go with --ray")
    out = storage.locate(out)
    include, exclude = ([g] if isinstance(g, str) else g for g in (include, exclude))
    with _stop_on_signals():
        locations = list(map(storage.locate_input, given))
        entries, clutter, excluded = list_inputs(
            task, locations, out, include, exclude, path_column
        )
        with (
            output.claim(out, task, shard, overwrite) as (folder, record),
            closing(journal.Index(folder, below := output.journal_folder(record))) as index,
        ):
            index.refresh()
            sources = journal.sources_mark(locations)
            plan = make_plan(entries, index, folder, shard, sources)
            del entries
            for name, data in task.run_files().items():
                folder.write(name, data)
            writer = journal.Writer(folder, below, index.generation + 1, sources)
            total = len(plan.pending) + len(plan.suspects)
            still_ours = partial(output.check_still_ours, folder, record)
            tally = Progress(writer, total, progress, still_ours)

            def save() -> None:
                tally.close()
                still_ours()
                write_tables(folder, record, index)

            try:
                writer.append(b"".join(plan.corrections))
                _dispatch(task, folder, plan, tally, ray, workers, processes)
            except BaseException:
                with suppress(OSError, UsageError):  # the first cause is the one to report
                    save()
                log.warning("Stopped after %d of %d inputs.", tally.done + tally.failed, total)
                raise
            try:
                save()
            except OSError as error:
                raise folder.cannot_write(error) from error
    counts = tally.done, plan.skipped, tally.failed, clutter, excluded
    return Summary(out, *counts, time.monotonic() - began, tuple(sorted(tally.first_failures)))


def _dispatch(
    task: Task,
    folder: storage.Folder,
    plan: Plan,
    tally: Progress,
    ray: str | None,
    workers: int | None,
    processes: int | None,
) -> None:
    if not (plan.pending or plan.suspects):
        return
    everything = Schedule(plan.pending, plan.suspects)
    if ray:
        with ray_session(ray):
            from jaxvessel.archive.ray_crew import RayCrew

            Driver(RayCrew(task, workers), folder, everything, tally).run()
        return
    cores = workers or usable_cores()
    if slots := machine.process_slots(task, cores, everything.left, processes):
        log.info("Starting %d worker processes.", len(slots))
        Driver(ProcessCrew(task, slots), folder, everything, tally).run()
        return
    if plan.suspects:
        log.info("Starting with the %d inputs under way when a run died.", len(plan.suspects))
        crew = ProcessCrew(task, [Slot("", cores, "any")])
        Driver(crew, folder, Schedule([], plan.suspects), tally).run()
    if plan.pending:
        local.run_here(task, folder, plan.pending, cores, tally)


def _check_options(
    given: list[Location],
    out: Location,
    workers: int | None,
    shard: tuple[int, int] | None,
    overwrite: bool,
) -> None:
    if not given or not all(map(os.fspath, [*given, out])):
        raise UsageError("a path is missing or empty")  # as from an unset shell variable
    if workers is not None and workers < 1:
        raise UsageError(f"--workers must be at least 1, not {workers}")
    if shard and not (shard[1] >= 1 and 0 <= shard[0] <= shard[1]):
        raise UsageError(f"there is no shard {shard[0]} of {shard[1]}")
    if shard and overwrite:
        raise UsageError("with --overwrite, shards would delete each other's results")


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
