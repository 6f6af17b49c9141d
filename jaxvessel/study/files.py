"""Encodes a summary's tables, and saves them without replacing a file that a person changed."""

import io
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from jaxvessel.archive import storage
from jaxvessel.archive.store.edits import content_digest
from jaxvessel.errors import UsageError, hide_secrets
from jaxvessel.files import replace_file
from jaxvessel.io.tables import as_text

_OURS = f"{storage.STATE}/summaries"  # an empty file for the digest of each file that we wrote
_DIGITS = 6  # as in the results
_SHEET_ROWS = 2**20 - 1


def number_column(values: np.ndarray) -> pa.Array:
    """Return floats at six significant digits, with NaN as empty."""
    with np.errstate(divide="ignore"):
        exponents = np.nan_to_num(np.floor(np.log10(abs(values))))
    factors = 10.0 ** (_DIGITS - 1 - exponents).clip(0, 22)
    return pa.array(np.rint(values * factors) / factors, mask=np.isnan(values))


def csv_bytes(table: pa.Table) -> bytes:
    """Encode a table as UTF-8 CSV in which no text is a formula."""
    columns = [
        pa.array([text and as_text(text) for text in column.to_pylist()], pa.string())
        if column.type == pa.string()
        else column
        for column in table.columns
    ]
    guarded = pa.table(columns, names=[as_text(name) for name in table.schema.names])
    pyarrow.csv.write_csv(guarded, sink := io.BytesIO())
    return sink.getvalue()


def parquet_bytes(table: pa.Table) -> bytes:
    """Encode a table as Parquet."""
    pyarrow.parquet.write_table(table, sink := io.BytesIO(), use_dictionary=False)
    return sink.getvalue()


def xlsx_bytes(table: pa.Table) -> bytes:
    """Encode a table as a workbook in which text is typed as text, so that 007 stays 007."""
    import openpyxl
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, WriteOnlyCell

    if table.num_rows > _SHEET_ROWS:
        raise UsageError(f"--xlsx: a sheet holds {_SHEET_ROWS:,} rows, not {table.num_rows:,}")
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("summary")
    sheet.freeze_panes = "B2"

    def typed(value: object) -> object:
        if not isinstance(value, str):
            return value
        cell = WriteOnlyCell(sheet, ILLEGAL_CHARACTERS_RE.sub("\N{REPLACEMENT CHARACTER}", value))
        cell.data_type, cell.number_format = "s", "@"
        return cell

    sheet.append(list(map(typed, table.schema.names)))
    for batch in table.to_batches(4096):
        for row in zip(*(column.to_pylist() for column in batch.columns), strict=True):
            sheet.append(list(map(typed, row)))
    book.save(sink := io.BytesIO())
    return sink.getvalue()


def save_all(folder: storage.Folder, files: Mapping[str, bytes | None]) -> None:
    """Write all of these files or none. Where the content is None, remove an earlier one."""
    ours, stale = set(folder.names(_OURS)), []
    digests = {name: content_digest(data) for name, data in files.items() if data is not None}
    changed = []
    for name in files:
        with suppress(FileNotFoundError):
            found = content_digest(storage.read_file(folder.path(name)))
            if name not in digests:
                stale += [name] if found in ours else []
            elif found not in ours and found != digests[name]:
                changed.append(name)
    if changed:
        raise UsageError(
            f"{hide_secrets(folder.location)} holds {' and '.join(changed)}, which someone has "
            "changed or jaxvessel did not write. Nothing was replaced. Rename or delete "
            f"{'them' if changed[1:] else 'it'}, or write the summary elsewhere with -o."
        )
    contents = {f"{_OURS}/{digest}": b"" for digest in digests.values()}  # first, in case of a kill
    for name, content in (contents | {name: files[name] or b"" for name in digests}).items():
        if folder.remote:
            folder.write(name, content)
        else:
            replace_file(Path(folder.path(name)), content)
    for name in stale:
        folder.remove(name)
