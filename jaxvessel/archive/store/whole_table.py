"""Reads all the results of an output folder at once, and says which inputs have none yet."""

import json
import os
import tempfile
import zlib
from collections.abc import Iterable
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxvessel.archive.store import storage
from jaxvessel.archive.store.edits import content_digest
from jaxvessel.archive.store.journal import journal_folder
from jaxvessel.archive.store.results import open_index, parquet_of, read_record
from jaxvessel.archive.store.storage import Folder
from jaxvessel.archive.store.tables import PARQUET, journal_bytes, make_tables, parquet_marker

if TYPE_CHECKING:
    import pyarrow

_LISTED = ".listed"  # ends the name of a file with the names of all that a run was given


def read_table(out: str | os.PathLike[str]) -> "pyarrow.Table":
    """Return the results in an output folder, with the columns of `results.parquet`.

    That file is read if it is up to date. After a kill, or while a run goes on, it is not, and the
    table is made from the journal, which takes longer.

    Example:
        >>> read_table("results").select(["input", "status"]).to_pydict()
        {'input': ['left.jpg', 'right.jpg'], 'status': ['ok', 'ok']}
    """
    import pyarrow.parquet

    record, folder = read_record(out), Folder(storage.locate(out))
    size = journal_bytes(folder, record)
    with suppress(FileNotFoundError):
        content = storage.read_file(folder.path(PARQUET))
        marked = folder.status(parquet_marker(size, content_digest(content)))
        if (marked or not size or _ended_in_format_1(folder, record)) and (
            table := parquet_of(content)
        ):
            return table.read()
    with (
        tempfile.TemporaryDirectory() as folder.scratch,
        closing(open_index(folder, record)) as index,
        pyarrow.parquet.ParquetFile(make_tables(folder, record, index)[PARQUET]) as file,
    ):
        return file.read()


def _ended_in_format_1(folder: Folder, record: dict[str, Any]) -> bool:
    """Say whether the tables of format 1, which has no marker, are newer than its journal."""
    if record["jaxvessel_format"] > 1 or folder.remote:
        return False
    paths = sorted(Path(folder.path(journal_folder(record))).iterdir())
    written = Path(folder.path(PARQUET)).stat().st_mtime_ns
    return paths[-1].suffix == ".end" and all(p.stat().st_mtime_ns <= written for p in paths)


def note_listed(folder: Folder, below: str, sources: str, names: Iterable[str]) -> None:
    """Keep, beside the journal in `below`, the names of the inputs that some sources hold."""
    content = zlib.compress(json.dumps(list(names)).encode(), 1)
    folder.write(f"{below}/{sources}{_LISTED}", content)


def not_done(out: str | os.PathLike[str], done: Iterable[str]) -> list[str]:
    """Return the names of the inputs that runs were given, except those in `done`, sorted.

    Example:
        >>> not_done("results", ["left.jpg"])
        ['right.jpg']
    """
    folder, below = Folder(storage.locate(out)), journal_folder(read_record(out))
    listed: set[str] = set()
    for name in folder.names(below):
        if name.endswith(_LISTED):
            with suppress(zlib.error):  # torn by a power cut; the next run writes it again
                content = storage.read_file(folder.path(f"{below}/{name}"))
                listed.update(json.loads(zlib.decompress(content)))
    return sorted(listed.difference(done))
