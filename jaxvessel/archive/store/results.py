"""Reads an output folder, and rebuilds from its tables whatever its journal has lost."""

import json
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from typing import Any, NamedTuple

from jaxvessel.archive.inputs.entry import Entry, digest, entry_from_json
from jaxvessel.archive.inputs.item import Input
from jaxvessel.archive.store import storage
from jaxvessel.archive.store.edits import SET_ASIDE, Saved
from jaxvessel.archive.store.journal import KINDS, Index, JournalRecord, encode, unsealed
from jaxvessel.archive.store.storage import RECORD, STATE, Folder
from jaxvessel.archive.store.tables import CHECKSUMS, PARQUET, TABLES
from jaxvessel.errors import UsageError, hide_secrets

FORMAT = 2  # since 1, journal lines have checksums, of themselves and of the files
# What `report` and `summary` add to a folder.
_DERIVED = ["report.html", "methods.md", "flow.csv", "flow_inputs.csv", "agreement.csv"]
_DERIVED += ["summary.csv", "summary.parquet", "summary.xlsx"]
_LOST = "the journal that said where it lies was lost"


class Result(NamedTuple):
    """One row of the results.

    `row` has the task's columns, None where empty, and `fields` the list's. `files` are paths
    below the output folder. `input` reads the source again, from where it last was.

    Example:
        >>> result = next(read_results("results"))
        >>> result.name, result.row["width_px"], sorted(result.files)
        ('left.jpg', 600, ['fov/left.jpg.png', 'masks/left.jpg.png'])
    """

    name: str
    status: str
    reason: str
    row: dict[str, Any]
    fields: dict[str, str]
    files: list[str]
    input: Input


def read_results(out: str | os.PathLike[str]) -> Iterator[Result]:
    """Yield the result of every input in an output folder, by name, even while a run goes on.

    Example:
        >>> [result.name for result in read_results("results") if result.status == "ok"]
        ['left.jpg', 'right.jpg']
    """
    record = read_record(out)
    names = [column["name"] for column in record["columns"]]
    with closing(open_index(Folder(storage.locate(out)), record)) as index:
        for outcome in index.records():
            item, reason = Input(entry_from_json(outcome.entry)), outcome.reason
            row = dict(zip(names, json.loads(outcome.row) or [None] * len(names), strict=True))
            status = "failed" if reason else "ok"
            yield Result(item.name, status, reason, row, item.fields, list(outcome.files), item)


def read_record(out: str | os.PathLike[str]) -> dict[str, Any]:
    """Return what made the results in a folder: its `task`, `version`, `settings` and `columns`.

    Example:
        >>> read_record("results")["task"]
        'segment'
    """
    folder = Folder(storage.locate(out))
    shown = hide_secrets(folder.path(RECORD))
    record, problem = None, f"{shown} is damaged, or was not written by jaxvessel"
    try:
        record = parse_record(storage.read_file(folder.path(RECORD)))
    except (FileNotFoundError, NotADirectoryError):
        problem = f"{hide_secrets(os.fspath(out))} holds no results: it has no {RECORD}"
    if not record and (table := _parquet(folder)):
        record = parse_record(table.schema_arrow.metadata[b"jaxvessel"])
    if not record:
        raise UsageError(problem)
    if (version := record["jaxvessel_format"]) > FORMAT:
        raise UsageError(f"{shown} has format {version}; this jaxvessel reads up to {FORMAT}")
    return record


def parse_record(content: bytes) -> dict[str, Any] | None:
    """Return the record in the content of a `run.json`, or None if it is not a whole one."""
    with suppress(ValueError, KeyError, TypeError):
        record = json.loads(content)
        if record["jaxvessel_format"] > FORMAT:
            return record  # for the caller to refuse
        texts = [record["task"], record["version"], *record.get("files", [])]
        texts += [c[key] for c in record["columns"] for key in ("name", "unit", "meaning")]
        if (
            re.fullmatch(r"\w+", record["id"])
            and isinstance(record["settings"], dict)
            and all(isinstance(text, str) for text in texts)
            and all(len(c) == 4 and c["kind"] in KINDS for c in record["columns"])
        ):
            return record
    return None


def open_index(
    folder: Folder, record: dict[str, Any], keep: Callable[[bytes], None] | None = None
) -> Index:
    """Read a folder's journal, and add the rows that only its tables still have.

    `keep` is given the lines that were rebuilt, so that a run can put them back in the journal.
    """
    table = _parquet(folder)  # first: tables that a shard writes later know more than the index
    index = Index(folder, record)
    index.refresh()
    if (
        table
        and (index.damaged or index.count() < table.metadata.num_rows)
        and f'"id": "{record["id"]}"'.encode() in table.schema_arrow.metadata[b"jaxvessel"]
    ):
        for line in _lost_lines(folder, record, table, index):
            index.add([line], "000000")
            if keep:
                keep(line)
    return index


def find_results(location: str, is_out: bool) -> Callable[[str], bool]:
    """Return a test of whether a path below a folder is a file that a run wrote there."""
    try:
        record = read_record(location)
    except UsageError:
        return lambda path: False
    with closing(open_index(Folder(location), record)) as index:
        files = {name for name, _ in index.files()}
    homes = {name.partition("/")[0] for name in files}
    files |= {RECORD, *TABLES, *_DERIVED, *record.get("files", [])}

    def is_ours(path: str) -> bool:
        home, below, _ = path.partition("/")
        # A run that is under way, or was killed, has files that the journal does not yet know.
        unrecorded = index.unfinished and below and (home in homes or (is_out and not homes))
        return path in files or home in (SET_ASIDE, STATE) or bool(unrecorded)

    return is_ours


def _parquet(folder: Folder) -> Any:
    """Open `results.parquet`, or return None if it is missing, damaged or not ours."""
    with suppress(OSError, ValueError):
        return parquet_of(storage.read_file(folder.path(PARQUET)))
    return None


def parquet_of(content: bytes) -> Any:
    """Open the content of a `results.parquet`, or return None if it is damaged or not ours."""
    import pyarrow.parquet

    with suppress(OSError, ValueError):
        table = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(content))
        if b"jaxvessel" in (table.schema_arrow.metadata or {}):
            return table
    return None


def _lost_lines(
    folder: Folder, record: dict[str, Any], table: Any, index: Index
) -> Iterator[bytes]:
    measured = [column["name"] for column in record["columns"]]
    ours = {"input", "status", "reason", *measured}
    listed = {name: name.removeprefix("list_") for name in table.schema_arrow.names}
    listed = {
        name: own if own in ours else name for name, own in listed.items() if name not in ours
    }
    checksums = _checksums(folder)
    loose = {} if len(checksums) >= table.metadata.num_rows else _files_by_input(folder)
    for batch in table.iter_batches(4096):
        for row in batch.to_pylist():
            if index.knows(name := row["input"]):
                continue
            size, checksum, stamp, files = checksums.get(name) or (
                -1,
                None,
                "",
                loose.get(name, {}),
            )
            cells = {own: row[column] or "" for column, own in listed.items()}
            fields = json.dumps(cells) if any(cells.values()) else ""
            entry = Entry(name, "", size, fields=fields, problem=_LOST)
            outcome = JournalRecord(entry, digest(name), stamp, hide_secrets(row["reason"] or ""))
            if not outcome.reason:
                values = encode([row[column] for column in measured])
                outcome = outcome._replace(row=values, files=files, checksum=checksum)
            yield outcome.line()


def _checksums(folder: Folder) -> dict[str, list[Any]]:
    with suppress(FileNotFoundError), storage.open_file(folder.path(CHECKSUMS)) as file:
        inputs = (json.loads(line)["input"] for line in map(unsealed, file) if line)
        return {name: fields for name, *fields in inputs}
    return {}


def _files_by_input(folder: Folder) -> dict[str, dict[str, Saved]]:
    """Tell from their names whose files are whose, as `masks/a.jpg.png` is `a.jpg`'s."""
    files: dict[str, dict[str, Saved]] = defaultdict(dict)
    for path in folder.names(""):
        home, _, name = path.partition("/")
        if name and home not in (STATE, SET_ASIDE) and (found := folder.status(path)):
            files[posixpath.splitext(name)[0]][path] = Saved(found.size, "", 0)
    return files
