"""The results as tables, and as objects for code that reads an output folder."""

import csv
import io
import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from jaxvessel.archive import storage
from jaxvessel.archive.entry import Entry, entry_from_json
from jaxvessel.archive.inputs import Input
from jaxvessel.archive.journal import Index
from jaxvessel.archive.output import journal_folder, read_record
from jaxvessel.archive.task import Column

__all__ = ["Result", "read_record", "read_results", "write_tables"]

_FIRST_COLUMNS = (
    Column("input", str, meaning="The input's name, which its output files carry too"),
    Column("status", str, meaning="ok or failed"),
    Column("reason", str, meaning="Why it failed"),
)
_KINDS = {"float": float, "int": int, "bool": bool, "str": str}
_ROWS_AT_ONCE = 16384
_FORMULA_START = ("=", "+", "-", "@", "\t", "\r")
_HARMLESS = re.compile(r"[+-]+|[+-][\d.,]+([eE][+-]?\d+)?")


class Result(NamedTuple):
    """One row of the results.

    `row` has the task's columns, None where empty, and `fields` the list's. `files` are paths
    below the output folder. `input` reads the source again, from where it last was.
    """

    name: str
    status: str
    reason: str
    row: dict[str, Any]
    fields: dict[str, str]
    files: list[str]
    input: Input


def read_results(out: str | os.PathLike[str]) -> Iterator[Result]:
    """Every input that an output folder has a result for, by name, even while a run goes on."""
    record = read_record(out)
    names = [column["name"] for column in record["columns"]]
    with closing(Index(storage.Folder(storage.locate(out)), journal_folder(record))) as index:
        index.refresh()
        for line in index.records():
            item, reason = Input(entry_from_json(line["entry"])), line["reason"]
            row = dict(zip(names, line["row"] or [None] * len(names), strict=True))
            status = "failed" if reason else "ok"
            yield Result(item.name, status, reason, row, item.fields, list(line["files"]), item)


def write_tables(folder: storage.Folder, record: dict[str, Any], index: Index) -> None:
    """Write the tables from the journal of every run and shard so far."""
    while True:
        index.refresh()
        _write_once(folder, record, index)
        # A shard that ended meanwhile may have written fuller tables, which these just replaced.
        if not index.others_have_ended():
            return


def _write_once(folder: storage.Folder, record: dict[str, Any], index: Index) -> None:
    import pyarrow as pa
    import pyarrow.json
    import pyarrow.parquet

    measured = [Column(**c | {"kind": _KINDS[c["kind"]]}) for c in record["columns"]]
    fields = list(index.fields)
    columns = [*_FIRST_COLUMNS, *_list_columns(fields, [*_FIRST_COLUMNS, *measured]), *measured]
    names = [column.name for column in columns]
    types = {float: pa.float64(), int: pa.int64(), bool: pa.bool_(), str: pa.string()}
    schema = pa.schema(
        [(c.name, types[c.kind]) for c in columns], {"jaxvessel": json.dumps(record)}
    )
    options = pyarrow.json.ParseOptions(explicit_schema=schema)
    rows = (_row(line, fields, len(measured)) for line in index.records())
    csv_path, parquet_path = folder.temporary(), folder.temporary()
    with (
        open(csv_path, "w", encoding="utf-8", newline="") as text,
        open(parquet_path, "wb") as binary,
        pyarrow.parquet.ParquetWriter(binary, schema) as parquet,
    ):
        table = csv.writer(text)
        table.writerow(map(_as_text, names))
        while batch := list(islice(rows, _ROWS_AT_ONCE)):
            table.writerows([_as_text(v) if type(v) is str else v for v in row] for row in batch)
            # By way of JSON, because building arrays from lists makes pyarrow import pandas.
            lines = "\n".join(json.dumps(dict(zip(names, row, strict=True))) for row in batch)
            reading = pyarrow.json.ReadOptions(use_threads=False, block_size=len(lines) + 1)
            parquet.write_table(
                pyarrow.json.read_json(pa.BufferReader(lines.encode()), reading, options)
            )
    dictionary = io.StringIO()
    csv.writer(dictionary).writerows(
        [("column", "type", "unit", "meaning")]
        + [(_as_text(c.name), c.kind.__name__, c.unit, c.meaning) for c in columns]
    )
    folder.write("columns.csv", dictionary.getvalue().encode())
    folder.write("results.parquet", Path(parquet_path))
    folder.write("results.csv", Path(csv_path))


def _list_columns(fields: list[str], ours: Sequence[Column]) -> Iterator[Column]:
    reserved = {column.name for column in ours}
    taken = reserved | set(fields)
    for name in fields:
        if name in reserved:
            while name in taken:
                name = f"list_{name}"
            taken.add(name)
        yield Column(name, str, meaning="Copied from the input list")


def _row(line: dict[str, Any], fields: list[str], measured: int) -> list[Any]:
    entry, reason = Entry(*line["entry"]), line["reason"]
    cells = json.loads(entry.fields) if entry.fields else {}
    first = [entry.name, "failed" if reason else "ok", reason]
    return first + [cells.get(name) for name in fields] + (line["row"] or [None] * measured)


def _as_text(cell: str) -> str:
    """Keep a spreadsheet from running a name or a list's cell as a formula."""
    if cell.startswith(_FORMULA_START) and not _HARMLESS.fullmatch(cell):
        return "'" + cell
    return cell
