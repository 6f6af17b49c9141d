"""The results as tables, and as objects for code that reads an output folder."""

import csv
import io
import json
import os
from collections.abc import Iterable, Iterator, Sequence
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
_numbers_as_text = json.JSONDecoder(parse_float=str).decode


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
            row = dict(zip(names, json.loads(line["row"]) or [None] * len(names), strict=True))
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
    import pyarrow.csv
    import pyarrow.parquet

    from jaxvessel.io.tables import as_text

    measured = [Column(**c | {"kind": _KINDS[c["kind"]]}) for c in record["columns"]]
    fields = list(index.fields)
    columns = [*_FIRST_COLUMNS, *_list_columns(fields, [*_FIRST_COLUMNS, *measured]), *measured]
    names = [column.name for column in columns]
    types = {float: pa.float64(), int: pa.int64(), bool: pa.bool_(), str: pa.string()}
    schema = pa.schema(
        [(c.name, types[c.kind]) for c in columns], {"jaxvessel": json.dumps(record)}
    )
    # Arrow parses the numbers from CSV text far sooner than Python could hand them over.
    reading = pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=2**30)
    parsing = pyarrow.csv.ParseOptions(newlines_in_values=True)
    typing = pyarrow.csv.ConvertOptions(
        column_types=schema, null_values=[""], strings_can_be_null=True
    )
    texts = [n for n, column in enumerate(columns) if column.kind is str]
    rows = (_row(line, fields, len(measured)) for line in index.records())
    csv_path, parquet_path = folder.temporary(), folder.temporary()
    with (
        open(csv_path, "wb") as table,
        open(parquet_path, "wb") as binary,
        pyarrow.parquet.ParquetWriter(binary, schema) as parquet,
    ):
        table.write(_csv([map(as_text, names)]))
        while batch := list(islice(rows, _ROWS_AT_ONCE)):
            exact = _csv(batch)
            source = pa.BufferReader(exact)
            parquet.write_table(pyarrow.csv.read_csv(source, reading, parsing, typing))
            risky = [(r, n) for r in batch for n in texts if r[n] and as_text(r[n]) != r[n]]
            for row, n in risky:
                row[n] = as_text(row[n])
            table.write(_csv(batch) if risky else exact)
    described = [(as_text(c.name), c.kind.__name__, c.unit, c.meaning) for c in columns]
    folder.write("columns.csv", _csv([("column", "type", "unit", "meaning"), *described]))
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
    values = _numbers_as_text(line["row"]) or [None] * measured
    return first + [cells.get(name) for name in fields] + values


def _csv(rows: Iterable[Iterable[Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue().encode()
