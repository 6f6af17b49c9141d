"""Writes the results as tables."""

import csv
import io
import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from jaxvessel.archive.store.edits import WRITTEN, save_shared
from jaxvessel.archive.store.journal import KINDS, Index, JournalRecord, journal_folder, sealed
from jaxvessel.archive.store.storage import Folder, remote_files
from jaxvessel.archive.task import Column

PARQUET, CHECKSUMS = "results.parquet", "checksums.jsonl"
TABLES = ("results.csv", PARQUET, "columns.csv", CHECKSUMS)
_FIRST_COLUMNS = (
    Column("input", str, meaning="The input's name, which its output files carry too"),
    Column("status", str, meaning="ok or failed"),
    Column("reason", str, meaning="Why it failed"),
)
_ROWS_AT_ONCE = 16384
_TRUTH = {True: "true", False: "false"}
_numbers_as_text = json.JSONDecoder(parse_float=str).raw_decode


def write_tables(folder: Folder, record: dict[str, Any], index: Index) -> None:
    """Write the tables from the journal of every run and shard so far."""
    while True:
        size = journal_bytes(folder, record)  # first, so that the tables hold at least so much
        index.refresh()
        tables = make_tables(folder, record, index)
        digests = {name: save_shared(folder, name, content) for name, content in tables.items()}
        folder.write(parquet_marker(size, digests[PARQUET]), b"")
        # A shard that ended meanwhile may have written fuller tables, which these just replaced.
        if not index.others_have_ended():
            return


def journal_bytes(folder: Folder, record: dict[str, Any]) -> int:
    """Return the length of the journal, which only ever grows."""
    root = folder.path(journal_folder(record))
    if folder.remote:
        sizes = {name: found.size for name, found in remote_files(root)}
    else:
        sizes = {path.name: path.stat().st_size for path in Path(root).glob("*.jsonl")}
    return sum(size for name, size in sizes.items() if name.endswith(".jsonl"))


def parquet_marker(journal_size: int, digest: str) -> str:
    """Name the empty file which says that a Parquet file holds all of a journal of this length."""
    return f"{WRITTEN}/{digest}-{journal_size}"


def make_tables(folder: Folder, record: dict[str, Any], index: Index) -> dict[str, bytes | Path]:
    """Return each table by its name, as bytes or as a temporary file."""
    import pyarrow as pa
    import pyarrow.csv
    import pyarrow.parquet

    from jaxvessel.io.tables import as_text, encode_csv

    measured = [Column(**c | {"kind": KINDS[c["kind"]]}) for c in record["columns"]]
    fields = list(index.fields)
    headings = list_headings(fields, {column.name for column in (*_FIRST_COLUMNS, *measured)})
    copied = [Column(name, str, meaning="Copied from the input list") for name in headings]
    columns = [*_FIRST_COLUMNS, *copied, *measured]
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
    truths = [n for n, column in enumerate(measured) if column.kind is bool]
    paths = {name: Path(folder.temporary()) for name in (CHECKSUMS, PARQUET, "results.csv")}
    with (
        paths["results.csv"].open("wb") as table,
        paths[CHECKSUMS].open("wb") as checksums,
        paths[PARQUET].open("wb") as binary,
        pyarrow.parquet.ParquetWriter(binary, schema) as parquet,
    ):

        def row_of(outcome: JournalRecord) -> list[Any]:
            name, _, size, _, _, _, _, listed = outcome.entry[:8]
            # Enough to resume from, should the hidden journal be lost, and no path of an input.
            known = name, size, outcome.checksum, outcome.stamp, outcome.files
            checksums.write(sealed("input", known))
            cells = map(json.loads(listed).get, fields) if listed else [None] * len(fields)
            values = _numbers_as_text(outcome.row)[0] or [None] * len(measured)
            for n in truths:
                values[n] = _TRUTH.get(values[n])
            return [name, "failed" if outcome.reason else "ok", outcome.reason, *cells, *values]

        rows = map(row_of, index.records())
        table.write(encode_csv([names]))
        while batch := list(islice(rows, _ROWS_AT_ONCE)):
            exact = _unguarded_csv(batch)
            source = pa.BufferReader(exact)
            parquet.write_table(pyarrow.csv.read_csv(source, reading, parsing, typing))
            risky = any(row[n] and as_text(row[n]) != row[n] for row in batch for n in texts)
            table.write(encode_csv(batch) if risky else exact)
    described = [(c.name, c.kind.__name__, c.unit, c.meaning) for c in columns]
    return {"columns.csv": encode_csv([("column", "type", "unit", "meaning"), *described]), **paths}


def list_headings(fields: Sequence[str], ours: Collection[str]) -> Iterator[str]:
    """Yield a heading for each column of an input list, with `list_` in front of one of `ours`."""
    taken = {*ours, *fields}
    for name in fields:
        if name in ours:
            while name in taken:
                name = f"list_{name}"
            taken.add(name)
        yield name


def _unguarded_csv(rows: Iterable[Iterable[Any]]) -> bytes:
    csv.writer(text := io.StringIO()).writerows(rows)
    return text.getvalue().encode()
