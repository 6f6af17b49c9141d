"""Claims an output folder for one task with one set of settings."""

import errno
import json
import os
import shutil
import socket
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from jaxvessel import __version__
from jaxvessel.archive.inputs.entry import digest
from jaxvessel.archive.store import edits, storage
from jaxvessel.archive.store.edits import State
from jaxvessel.archive.store.journal import Index, Writer, journal_folder
from jaxvessel.archive.store.results import FORMAT, open_index, parse_record, read_record
from jaxvessel.archive.store.storage import RECORD, STATE, Folder
from jaxvessel.archive.store.tables import CHECKSUMS, PARQUET, TABLES, make_tables
from jaxvessel.archive.task import Task
from jaxvessel.errors import UsageError
from jaxvessel.parallel import ordered_map

_STALE_SCRATCH_S = 7 * 86400


@dataclass(frozen=True)
class Claim:
    """An output folder that a run holds, with the `record` of what made it and its journal."""

    folder: Folder
    record: dict[str, Any]
    index: Index
    orphans: bool  # whether an earlier run may have left files that it did not record
    first_claimed_ns: int  # older files than this are not ours; 0 where dates are not known

    def check(self) -> None:
        """Raise if another run has replaced the results, which it can where there are no locks."""
        if read_record(self.folder.location)["id"] != self.record["id"]:
            raise UsageError(f"{self.folder.location} has been overwritten by another run")


@contextmanager
def claim(
    out: str, task: Task, shard: tuple[int, int] | None, overwrite: bool, discard_edits: bool
) -> Iterator[Claim]:
    """Hold an output folder for a run. Raises `UsageError` if it holds other results or files."""
    now, host, run_files = datetime.now(UTC), digest(socket.gethostname(), 2), task.run_files()
    folder = Folder(out, f"{now:%Y-%m-%d-%H%M%S}-{os.urandom(3).hex()}{host}")
    wanted = {
        "jaxvessel_format": FORMAT,
        "id": os.urandom(6).hex(),
        "created": now.isoformat(timespec="seconds"),
        "task": task.name,
        "version": __version__,
        "settings": json.loads(json.dumps(dict(task.settings()))),
        "columns": [c._asdict() | {"kind": c.kind.__name__} for c in task.columns()],
        "files": list(run_files),
    }
    _own_record(folder, wanted)  # a refusal leaves nothing behind
    with ExitStack() as stack:
        alone = _make_scratch(stack, folder, shard, host)
        orphans, since_ns = False, 0
        if record := _own_record(folder, wanted):
            index = stack.enter_context(closing(_open(folder, record)))
            # Runs that achieved nothing, as when the model would not load, do not bind the folder.
            unused = alone and not index.count() and _changes(record, wanted, task)
            orphans, since_ns = index.unfinished, _date_ns(folder)
            if overwrite or unused:
                _delete_results(folder, record, index, discard_edits)
                record = None
        if not record:
            folder.create(RECORD, _encode(wanted))
            record = read_record(out)
            index = stack.enter_context(closing(open_index(folder, record)))
        if changes := _changes(record, wanted, task):
            raise UsageError(
                f"{out} holds results made with another model or other settings ({changes}). "
                "Repeat those to add to it, choose another output folder, or delete the results "
                "with --overwrite."
            )
        for name, content in run_files.items():
            edits.save_shared(folder, name, content)
        yield Claim(
            folder, record, index, orphans or index.unfinished, since_ns or _date_ns(folder)
        )


def work_path(folder: Folder, record_id: str) -> Path:
    """Return the local folder that holds half-finished work on the inputs of an output folder."""
    if folder.remote:
        return Path(tempfile.gettempdir(), f"jaxvessel-{record_id}")
    return Path(folder.path(f"{STATE}/work-{record_id}"))


def _own_record(folder: Folder, wanted: dict[str, Any]) -> dict[str, Any] | None:
    """Return the folder's record, or None if it has none and nothing is in the way."""
    # Tables first: another shard may be making both, and it makes the record first.
    there = [n for n in (*TABLES, *wanted["files"], RECORD) if storage.exists(folder.path(n))]
    try:
        return read_record(folder.location) if there else None
    except UsageError as error:
        raise UsageError(
            f"{folder.path(there[0])} exists, and nothing says that jaxvessel wrote it ({error}). "
            "Move it away, or choose another output folder."
        ) from None


def _open(folder: Folder, record: dict[str, Any]) -> Index:
    """Open the journal of an existing folder, and put back what it or `run.json` has lost."""
    if not (folder.status(RECORD) and parse_record(storage.read_file(folder.path(RECORD)))):
        edits.save_shared(folder, RECORD, _encode(record))
    rebuilt: list[bytes] = []
    index = open_index(folder, record, rebuilt.append)
    if rebuilt:
        writer = Writer(folder, journal_folder(record), 0, "rebuilt")
        writer.append(b"".join(rebuilt))
        writer.close(done=True)
    # Format 1, and a copy without hidden files, do not say which tables are as we wrote them.
    if not folder.names(edits.WRITTEN):
        edits.note_as_ours(
            folder, *map(folder.path, (PARQUET, CHECKSUMS, *record.get("files", [])))
        )
        if not rebuilt or folder.status(CHECKSUMS):  # otherwise a row may yet be replaced
            edits.note_as_ours(folder, *make_tables(folder, record, index).values())
    return index


def _make_scratch(
    stack: ExitStack, folder: Folder, shard: tuple[int, int] | None, host: str
) -> bool:
    """Lock the folder and give the run room for temporary files. Says whether it is alone."""
    if folder.remote:
        folder.scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="jaxvessel-"))
        return False
    (home := Path(folder.scratch).parent).mkdir(parents=True, exist_ok=True)
    alone = _lock(stack, folder.location, "lock", shared=shard is not None) and not shard
    if shard:
        _lock(stack, folder.location, f"lock-{shard[0] % shard[1]}-of-{shard[1]}", shared=False)
    for left in home.iterdir() if alone else ():
        # On some Lustre and NFS mounts, a lock says nothing of runs on other machines.
        with suppress(OSError):
            if left.name.endswith(host) or left.stat().st_mtime < time.time() - _STALE_SCRATCH_S:
                shutil.rmtree(left)
    Path(folder.scratch).mkdir()
    stack.callback(shutil.rmtree, folder.scratch, ignore_errors=True)
    return alone


def _lock(stack: ExitStack, out: str, name: str, shared: bool) -> bool:
    """Take a lock that ends with the process. Says whether this file system has locks."""
    if sys.platform == "win32":
        return False
    import fcntl

    file = stack.enter_context(Path(out, STATE, name).open("a+b"))  # noqa: SIM115
    try:
        fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EACCES):
            raise UsageError(f"another run is writing to {out}. Wait for it to end.") from None
        return False  # some Lustre and NFS mounts; runs then repeat work but damage nothing
    return True


def _date_ns(folder: Folder) -> int:
    return 0 if folder.remote else int(storage.status(folder.path(RECORD)).version)


def _encode(record: dict[str, Any]) -> bytes:
    return json.dumps(record, indent=2).encode() + b"\n"


def _changes(old: dict[str, Any], new: dict[str, Any], task: Task) -> str:
    """Describe how the settings of two records differ, or return "" if they do not."""
    # A new version may change what our own tasks compute, but not what a user's does.
    is_ours = any(
        kind.__module__.startswith("jaxvessel.") for kind in type(task).__mro__ if kind is not Task
    )
    had, has = (
        record["settings"]
        | {"task": record["task"], "jaxvessel version": record["version"] if is_ours else None}
        | {"columns": [(column["name"], column["kind"]) for column in record["columns"]]}
        for record in (old, new)
    )
    keys = [key for key in had | has if had.get(key) != has.get(key)]
    keys = [key for key in keys if key != "columns"] or keys
    return "; ".join(f"{key} was {_shown(had.get(key))}, is {_shown(has.get(key))}" for key in keys)


def _shown(setting: Any) -> str:
    if isinstance(setting, bool):
        return "on" if setting else "off"
    return "not given" if setting is None else repr(setting)


def _delete_results(
    folder: Folder, record: dict[str, Any], index: Index, discard_edits: bool
) -> None:
    """Delete what earlier runs recorded as theirs, and nothing else."""
    status, files = folder.bulk_status(), dict(index.files())
    shared = [*TABLES, *record.get("files", [])]
    if not discard_edits:
        states = {name: edits.state_of(folder, name, files[name], status(name)) for name in files}
        edited = [name for name, state in states.items() if state in (State.EDITED, State.SHORTER)]
        if edited := edited + [name for name in shared if edits.is_shared_edit(folder, name)]:
            raise UsageError(
                f"--overwrite would lose {len(edited):,} edited file{'s' * (len(edited) > 1)} in "
                f"{folder.location}, such as {edited[0]}. Add --discard-edits to go ahead, or "
                "choose another output folder."
            )
    below = journal_folder(record)
    for names in (shared, files, [f"{below}/{name}" for name in folder.names(below)], [RECORD]):
        list(ordered_map(folder.remove, names, storage.REMOTE_THREADS if folder.remote else 1))
    shutil.rmtree(work_path(folder, record["id"]), ignore_errors=True)
