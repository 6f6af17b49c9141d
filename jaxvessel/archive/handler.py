"""What a worker does with one input: reads it, runs the task on it and saves its files."""

import errno
import math
import shutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from jaxvessel.archive.execute.worker import Handler, OnFreeCore
from jaxvessel.archive.inputs.containers import Streams
from jaxvessel.archive.inputs.entry import Entry, digest
from jaxvessel.archive.inputs.item import Input
from jaxvessel.archive.store import corrections, edits, storage
from jaxvessel.archive.store.claim import work_path
from jaxvessel.archive.store.journal import JournalRecord, encode
from jaxvessel.archive.task import Output, Task
from jaxvessel.errors import InputError, UsageError

# An entry's fields, the journal's line for its last success, and whether to expect stray files.
Job = tuple[tuple[Any, ...], bytes | None, bool]
Unpacked = tuple[Input, bytes | None, bool]
# Failures to write that come from one input's name. Any other would strike the next input too.
_NAME_ERRORS = (
    errno.ENAMETOOLONG,
    errno.ENOTDIR,
    errno.EISDIR,
    errno.EEXIST,
    errno.EINVAL,
    errno.EILSEQ,
)


@dataclass
class TaskHandler(Handler):
    """Runs a task on jobs. The value of each is its journal line and its number of edited files."""

    task: Task
    folder: storage.Folder
    record_id: str
    first_claimed_ns: int
    limit_s: float | None
    note_start: Callable[[str], None] | None = None

    def start(self, cores: int) -> int:
        folder = self.folder
        # Otherwise results would go to this node's own disk, and be lost with it.
        if not storage.exists(folder.path(storage.RECORD) if folder.remote else folder.scratch):
            raise UsageError(f"cannot see {folder.location}, which all nodes must share")
        self._columns = {column.name: column.kind for column in self.task.columns()}
        self._correctable = self.task.correctable()
        self._streams, self._closed = Streams(), False
        self._process = self.task.start(cores)
        return self.task.threads(cores)

    def waiting_threads(self, job: Job, concurrency: int) -> int:
        remote = self.folder.remote or storage.is_url(job[0][1])
        return storage.REMOTE_THREADS if remote else min(concurrency, 4)

    def unpack(self, job: Job) -> tuple[Unpacked, float]:
        item = Input(Entry._make(job[0]))
        return (item, job[1], job[2]), self.limit_s or self.task.timeout_s(item)

    def open(self, job: Unpacked) -> None:
        if problem := job[0].entry.problem:
            raise InputError(problem)
        job[0].prefetch_in_order(self._streams)

    def run(self, job: Unpacked, on_free_core: OnFreeCore, trial: bool) -> tuple[bytes, int] | None:
        item, earlier, orphans = job
        entry = item.entry
        work: list[Path] = []
        item.make_work_folder = partial(self._work_folder, entry, trial, work)
        checksum, finished = item.prefetch(), trial
        try:
            if trial:
                files = self._output(item, on_free_core).files
                for path in (content for content in files.values() if isinstance(content, Path)):
                    shutil.rmtree(path) if path.is_dir() else path.unlink()
                return None
            old = JournalRecord.parse(earlier) if earlier else None
            new = self._do(item, checksum, old, orphans, on_free_core)
            # Only saving can tell that an edit still fits an input whose file has changed.
            wanted = corrections.correctable(new.saved(), self._correctable) if old else {}
            if any(file.edit is not None and not file.used for file in wanted.values()):
                new = self._do(item, checksum, new, orphans, on_free_core)
            finished = True
        except InputError as error:
            finished = trial or not error.__cause__
            raise
        finally:
            for path in work if finished else ():
                shutil.rmtree(path.parent, ignore_errors=True)
        edited = sum(file.edit is not None for file in new.saved().values()) if earlier else 0
        return new.line(), edited

    def close(self) -> None:
        self._closed = True
        self._streams.close()

    def _do(
        self,
        item: Input,
        checksum: int | None,
        old: JournalRecord | None,
        orphans: bool,
        on_free_core: OnFreeCore,
    ) -> JournalRecord:
        """Compute an input, from its corrections if it has any, and save its files."""
        new = JournalRecord.of(item.entry, checksum=checksum)
        earlier = old.saved() if old else {}
        wanted = corrections.correctable(earlier, self._correctable)
        same = old is not None and _same_input(old, new)
        edited = corrections.read_corrections(self.folder, wanted) if same else {}
        item.edits = {name.partition("/")[0]: content for name, content in edited.items()}
        row, files = self._output(item, on_free_core)
        new = new._replace(row=self._row(row))
        # Where even its size was lost, the row is all that there is to go by.
        if old and old.checksum is None and old.entry[2] < 0:
            same = old.row == new.row
        ours = {name: content for name, content in _flattened(files) if name not in edited}
        earlier = {name: file for name, file in (earlier | wanted).items() if name not in edited}
        saved = self._save(ours, earlier, same, orphans) if ours or earlier else {}
        return new._replace(files=saved | {name: wanted[name] for name in edited})

    def _output(self, item: Input, on_free_core: OnFreeCore) -> Output:
        output = on_free_core(self._compute, item)
        if self._closed:
            raise UsageError("the run was stopped")
        return output

    def _compute(self, item: Input) -> Output:
        if self.note_start:
            self.note_start(item.name)
        return self._process(item)

    def _work_folder(self, entry: Entry, trial: bool, made: list[Path]) -> Path:
        home = work_path(self.folder, self.record_id) / digest((entry.name, trial and id(made)))
        made.append(path := home / entry.stamp())
        path.mkdir(parents=True, exist_ok=True)
        return path

    def _row(self, row: Mapping[str, Any]) -> str:
        if unknown := row.keys() - self._columns.keys():
            raise UsageError(f"the task returned columns that it does not declare: {unknown}")
        return encode(
            [
                None
                if (value := row.get(name)) is None
                or (kind is not str and not math.isfinite(value))
                else kind(value)
                for name, kind in self._columns.items()
            ]
        )

    def _save(
        self,
        files: Mapping[str, bytes | Path],
        earlier: Mapping[str, edits.Saved],
        same_input: bool,
        orphans: bool,
    ) -> dict[str, edits.Saved]:
        since_ns = self.first_claimed_ns if orphans else None
        try:
            wanted = corrections.correctable(earlier, self._correctable)
            corrections.note_rewrites(self.folder, files, wanted)
            return edits.save_files(self.folder, files, earlier, same_input, since_ns)
        except (InputError, UsageError, MemoryError):
            raise
        except Exception as error:
            if isinstance(error, OSError) and error.errno in _NAME_ERRORS:
                raise InputError(f"its results cannot be saved: {error.strerror}") from None
            raise self.folder.cannot_write(error) from error


def _same_input(old: JournalRecord, new: JournalRecord) -> bool:
    if old.checksum is not None:
        return old.checksum == new.checksum
    return tuple(old.entry[2:4]) == new.entry[2:4]


def _flattened(files: Mapping[str, bytes | Path]) -> Iterator[tuple[str, bytes | Path]]:
    for name, content in files.items():
        if isinstance(content, Path) and content.is_dir():
            inside = (path for path in sorted(content.rglob("*")) if path.is_file())
            yield from ((f"{name}/{path.relative_to(content).as_posix()}", path) for path in inside)
        else:
            yield name, content
