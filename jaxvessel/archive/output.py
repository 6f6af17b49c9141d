"""Claims an output folder for one task with one set of settings."""

import errno
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from jaxvessel import __version__
from jaxvessel.archive import storage
from jaxvessel.archive.journal import Index
from jaxvessel.archive.storage import STATE, Folder
from jaxvessel.archive.task import Task
from jaxvessel.errors import UsageError

FORMAT = 1
RECORD = "run.json"
TABLES = ("results.csv", "results.parquet", "columns.csv")


def read_record(out: str | os.PathLike[str]) -> dict[str, Any]:
    """What made the results in a folder: `task`, `version`, `settings` and `columns`."""
    location = f"{storage.locate(out)}/{RECORD}"
    try:
        content = storage.read_file(location)
    except FileNotFoundError:
        raise UsageError(f"{out} holds no results: it has no {RECORD}") from None
    try:
        record = json.loads(content)
        version = record["jaxvessel_format"]
    except (ValueError, KeyError, TypeError):
        raise UsageError(f"{location} is damaged, or was not written by jaxvessel") from None
    if version != FORMAT:
        raise UsageError(f"{location} has format {version}; this jaxvessel reads {FORMAT}")
    return record


def journal_folder(record: dict[str, Any]) -> str:
    return f"{STATE}/journal-{record['id']}"


def check_still_ours(folder: Folder, record: dict[str, Any]) -> None:
    if read_record(folder.location)["id"] != record["id"]:
        raise UsageError(f"{folder.location} has been overwritten by another run")


@contextmanager
def claim(
    out: str, task: Task, shard: tuple[int, int] | None, overwrite: bool
) -> Iterator[tuple[Folder, dict[str, Any]]]:
    """Hold the folder for a run. Yields it, with the record of what it holds."""
    folder = Folder(out, os.urandom(6).hex())
    alone = False
    with ExitStack() as stack:
        if folder.remote:
            folder.scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="jaxvessel-"))
        else:
            Path(out, STATE).mkdir(parents=True, exist_ok=True)
            locked = _lock(stack, out, "lock", shared=shard is not None)
            alone = locked and not shard
            if shard:
                _lock(stack, out, f"lock-{shard[0] % shard[1]}-of-{shard[1]}", shared=False)
            elif alone:  # nobody else is here, so whatever is there was left by a kill
                shutil.rmtree(Path(folder.scratch).parent, ignore_errors=True)
            Path(folder.scratch).mkdir(parents=True)
            stack.callback(shutil.rmtree, folder.scratch, ignore_errors=True)
        if overwrite or (alone and _holds_nothing(folder)):
            _delete_results(folder)
        yield folder, _agree_on_record(folder, task)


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


def _agree_on_record(folder: Folder, task: Task) -> dict[str, Any]:
    wanted = {
        "jaxvessel_format": FORMAT,
        "id": os.urandom(6).hex(),
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "task": task.name,
        "version": __version__,
        "settings": dict(task.settings()),
        "columns": [c._asdict() | {"kind": c.kind.__name__} for c in task.columns()],
    }
    text = json.dumps(wanted, indent=2) + "\n"
    # Tables first: another shard may be making both, and it makes the record first.
    foreign = [name for name in TABLES if storage.exists(folder.path(name))]
    if not storage.exists(folder.path(RECORD)):
        if foreign:
            raise UsageError(
                f"{folder.path(foreign[0])} exists, but no {RECORD} says what made it. "
                "Choose another output folder, or replace it with --overwrite."
            )
        folder.create(RECORD, text.encode())
    record = read_record(folder.location)
    had, has = _what_matters(record), _what_matters(json.loads(text))
    if changes := [key for key in had | has if had.get(key) != has.get(key)]:
        if len(changes) > 1 and "columns" in changes:
            changes.remove("columns")
        listed = "; ".join(f"{key} was {had.get(key)!r}, is {has.get(key)!r}" for key in changes)
        raise UsageError(
            f"{folder.location} holds results made with another model or other settings "
            f"({listed}). Choose another output folder, or delete them with --overwrite."
        )
    return record


def _what_matters(record: dict[str, Any]) -> dict[str, Any]:
    return record["settings"] | {
        "task": record["task"],
        "jaxvessel version": record["version"],
        "columns": [(column["name"], column["kind"]) for column in record["columns"]],
    }


def _holds_nothing(folder: Folder) -> bool:
    """Whether earlier runs left only their settings, as when the model would not load."""
    try:
        below = journal_folder(read_record(folder.location))
    except UsageError:
        return False
    sizes = [storage.status(folder.path(f"{below}/{name}")).size for name in folder.names(below)]
    return bool(sizes) and not any(sizes)


def _delete_results(folder: Folder) -> None:
    """Delete what earlier runs recorded as theirs, and nothing else."""
    for name in TABLES:
        folder.remove(name)
    with suppress(UsageError):
        below = journal_folder(read_record(folder.location))
        files: set[str] = set()
        with closing(Index(folder, below, lambda outcome: files.update(outcome["files"]))) as index:
            index.refresh()
        with ThreadPoolExecutor(32) as threads:
            list((threads.map if folder.remote else map)(folder.remove, files))
        for name in folder.names(below):
            folder.remove(f"{below}/{name}")
    folder.remove(RECORD)
