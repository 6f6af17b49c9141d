"""Hands the inputs that are still to do to workers, and records what becomes of them."""

import logging
import multiprocessing
from contextlib import nullcontext, suppress

from jaxvessel.archive.execute.backends import Backend
from jaxvessel.archive.execute.driver import Driver
from jaxvessel.archive.execute.progress import Progress
from jaxvessel.archive.execute.ray_session import ray_session
from jaxvessel.archive.execute.schedule import Finished, Schedule
from jaxvessel.archive.execute.slots import plan_this_machine
from jaxvessel.archive.handler import Job, TaskHandler
from jaxvessel.archive.inputs import names
from jaxvessel.archive.inputs.entry import Entry
from jaxvessel.archive.inputs.item import Input
from jaxvessel.archive.store import corrections, edits, journal, storage
from jaxvessel.archive.store.claim import Claim
from jaxvessel.archive.store.identity import assign_names
from jaxvessel.archive.store.journal import JournalRecord
from jaxvessel.archive.store.resume import make_plan
from jaxvessel.archive.store.tables import write_tables
from jaxvessel.archive.store.whole_table import note_listed
from jaxvessel.archive.task import Task
from jaxvessel.cores import usable_cores
from jaxvessel.errors import UsageError, hide_secrets

log = logging.getLogger(__name__)

_MAX_REASON = 1000
_SAMPLES = 8
_LONGEST_TRIAL_S = 3600  # an input with a longer time limit is too large to be done twice


class Dispatch:
    """One run's work on a folder that it holds. Making it names the entries and plans the work."""

    def __init__(
        self,
        task: Task,
        held: Claim,
        entries: list[Entry],
        locations: list[str],
        shard: tuple[int, int] | None,
        show_progress: bool,
    ) -> None:
        self._task, self._held = task, held
        folder, index, sources = held.folder, held.index, journal.sources_mark(locations)
        ignores_case = not folder.remote and folder.status(storage.STATE.upper())
        moved = assign_names(entries, index, names.fold if ignores_case else str)
        below = journal.journal_folder(held.record)
        self._writer = journal.Writer(folder, below, index.generation + 1, sources)
        note_listed(folder, below, sources, (entry.name for entry in entries))
        self.plan = plan = make_plan(
            entries, moved, index, folder, self._writer, shard, sources, task.correctable()
        )
        others = plan.pending or plan.suspects
        samples = [plan.finished, *others[:: len(others) // _SAMPLES + 1]]
        quick = [e for e in samples if e and task.timeout_s(Input(e)) < _LONGEST_TRIAL_S]
        self._schedule = Schedule(plan.pending, plan.suspects, plan.dangerous, quick)
        plan.pending = []  # the schedule lets go of each as it is done
        self.progress = Progress(self._schedule.left, show_progress)
        self._resuming, self._may_have_written = index.count(), held.orphans

    def run(
        self,
        ray: str | None,
        workers: int | None,
        processes: int | None,
        timeout_s: float | None,
        wait_for_workers_s: float,
    ) -> None:
        """Do the inputs with the options of `run_archive`, and write the tables even on a stop."""
        try:
            if self._schedule.left:
                with ray_session(ray) if ray else nullcontext():
                    backend = self._backend(ray, workers, processes)
                    self._drive(backend, timeout_s, wait_for_workers_s)
        except BaseException:
            with suppress(OSError, UsageError):  # the first cause is the one to report
                self._save()
            log.warning("Stopped, with %d inputs still to do.", self._schedule.left)
            raise
        try:
            self._save()
        except OSError as error:
            raise self._held.folder.cannot_write(error) from error

    def _backend(self, ray: str | None, workers: int | None, processes: int | None) -> Backend:
        wants = self._task.cores_per_process(), self._task.uses_accelerator()
        if ray:
            from jaxvessel.archive.execute.ray_backend import RayBackend

            return RayBackend(ray, workers, *wants)
        is_daemon = multiprocessing.current_process().daemon  # as in a multiprocessing.Pool
        processes = 1 if is_daemon else processes
        slots = plan_this_machine(workers or usable_cores(), self._schedule.left, processes, *wants)
        if len(slots) > 1:
            log.info("Starting %d worker processes.", len(slots))
        # Inputs that may kill a process must not kill this one.
        isolate = (self.plan.suspects or self.plan.dangerous) and not is_daemon
        return Backend(slots, in_process=len(slots) == 1 and not isolate)

    def _drive(self, backend: Backend, timeout_s: float | None, wait_for_workers_s: float) -> None:
        held, writer = self._held, self._writer
        note_start = writer.note_start if backend.in_process else None
        about = held.folder, held.record["id"], held.first_claimed_ns
        handler = TaskHandler(self._task, *about, timeout_s, note_start)
        driver = Driver(backend, handler, self._schedule, self._job, wait_for_workers_s)
        try:
            while self._schedule.left:
                self._record(driver.step())
                if writer.flush():
                    held.check()
                self.progress.tick()
        except BaseException:
            self._may_have_written |= driver.has_given
            with suppress(OSError, UsageError):
                self._record(driver.close())
            raise
        driver.close()

    def _save(self) -> None:
        self.progress.close()
        self._writer.close(done=not (self._may_have_written and self._schedule.left))
        self._held.check()
        write_tables(self._held.folder, self._held.record, self._held.index)

    def _job(self, entry: Entry, retried: bool) -> Job:
        earlier = self._held.index.last_success(entry.name) if self._resuming else None
        return tuple(entry), earlier, retried or self._held.orphans

    def _record(self, finished: list[Finished]) -> None:
        lines = []
        for entry, value, reason, dangerous in finished:
            if not reason:
                lines.append(value[0])
                self.progress.done += 1
                self.plan.edited += value[1]
                continue
            if earlier := self._held.index.last_success(entry.name):
                self._clear(entry, JournalRecord.parse(earlier))
            reason = " ".join(hide_secrets(reason.removeprefix(f"{entry.name}: ")).split())
            reason = reason[:_MAX_REASON].encode(errors="replace").decode() or "failed"
            lines.append(JournalRecord.of(entry, reason=reason, dangerous=dangerous).line())
            self.progress.add_failure(entry.name, reason)
        self._writer.append(b"".join(lines))

    def _clear(self, entry: Entry, earlier: JournalRecord) -> None:
        """Take away the files of an input that has failed, unless a correction waits among them.

        Without its correction, the next run would quietly bring back the uncorrected row.
        """
        folder, files = self._held.folder, earlier.saved()
        wanted = corrections.correctable(files, self._task.correctable())
        if entry.size != earlier.entry[2] or not corrections.has_corrections(folder, wanted):
            edits.clear_files(folder, files)
