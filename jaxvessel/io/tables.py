"""Reads the tables that users write (CSV, TSV or Excel), and writes ours."""

import csv
import io
import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from jaxvessel.errors import InputError
from jaxvessel.io.workbook import sheet_records, visible_sheets

# What tables are called, in lower case. The last three are here to be refused with their cause.
SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".xlsm", ".xls", ".xlsb", ".ods")
_SEPARATORS = ",;\t"
_HEADER_WITHIN_ROWS = 20
_SAMPLED_ROWS = 1000
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_FILE_NAME = re.compile(r"\w\.[A-Za-z]\w{1,4}\s*$")
_FORMULA_START = ("=", "+", "-", "@", "\t", "\r")
_HARMLESS = re.compile(r"[+-]+|[+-][\d.,]+([eE][+-]?\d+)?")
_Records = Iterable[tuple[int, list[str]]]


class Row(NamedTuple):
    """One row of a table: its line in the file or sheet, and its text by column."""

    line: int
    cells: dict[str, str]


class Table(NamedTuple):
    """A table of text. `key` is the column by which the header was found; `rows` is read once.

    `decimal_comma` says that the comma in 21,125 marks decimals, as it does in a file with
    semicolons or with other numbers such as 6,5. Give it to `parse_number`.
    """

    columns: list[str]
    key: str
    rows: Iterator[Row]
    decimal_comma: bool


class _Header(NamedTuple):
    line: int
    cells: list[str]
    key: str

    @property
    def rank(self) -> tuple[bool, int, int]:
        """The widest row wins, so that a title such as "Image" is not taken for the header."""
        return sum(bool(text.strip()) for text in self.cells) > 1, len(self.cells), -self.line


def read_table(
    source: str | os.PathLike[str] | bytes, keys: Sequence[str], *, name: str | None = None
) -> Table:
    """Read UTF-8 text or an .xlsx workbook whose header has one of the columns in `keys`.

    Earlier keys are preferred. Titles above the header and empty rows are passed over. Cells stay
    text, so leading zeros survive; look them up with `cell` and convert them with `parse_number`.

    >>> table = read_table(b"ID;Path\\n007;a.jpg", ["path"])
    >>> [cell(row.cells, "id") for row in table.rows]
    ['007']
    """
    data = source if isinstance(source, bytes) else Path(source).read_bytes()
    name = name or ("the table" if isinstance(source, bytes) else os.fspath(source))
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise InputError(
            f"{name} is an old .xls workbook, or has a password. Save it as a plain .xlsx."
        )
    if data.startswith(b"PK\x03\x04"):
        return _read_workbook(data, keys, name)
    return _read_text(data, keys, name)


def find_column(columns: Sequence[str], *wanted: str) -> str | None:
    """Return the column that has the first of the wanted names, whatever its case and spacing."""
    by_plain_name = {_plain(column): column for column in columns}
    return next((by_plain_name[_plain(w)] for w in wanted if _plain(w) in by_plain_name), None)


def cell(cells: dict[str, str], *wanted: str) -> str:
    """Return the `trimmed` text in the column that `find_column` picks, or "" if there is none."""
    column = find_column(list(cells), *wanted)
    return "" if column is None else trimmed(cells[column])


def trimmed(text: str) -> str:
    """Remove the spaces around a cell, and the quotes that Windows' "Copy as path" adds."""
    text = text.strip()
    return text[1:-1] if text.count('"') == 2 and text[0] == text[-1] == '"' else text


def parse_number(text: str, what: str, decimal_comma: bool = False) -> float | None:
    """Convert a number with a decimal point or comma. An empty cell or NA gives None.

    `what` names the cell in the error, as in "list.csv, line 3: pixel_size_um".
    """
    text = text.strip().replace("\N{MINUS SIGN}", "-")
    if text.lower() in ("", "na", "n/a", "#n/a", "nan", "null", "."):
        return None
    if not decimal_comma and "," in text and _THOUSANDS.fullmatch(text):
        raise InputError(
            f"{what} is {text!r}, where the comma could mark decimals or thousands. "
            "Write it with a decimal point."
        )
    if _NUMBER.fullmatch(text) and math.isfinite(number := float(text.replace(",", "."))):
        return number
    raise InputError(f"{what} is {text!r}, which is not a number.")


def as_text(cell: str) -> str:
    """Return a user's text as a CSV cell that no spreadsheet will run as a formula."""
    if cell.startswith(_FORMULA_START) and not _HARMLESS.fullmatch(cell):
        return "'" + cell
    return cell


def encode_csv(rows: Iterable[Iterable[object]]) -> bytes:
    """Encode rows as UTF-8 CSV in which no text is a formula. None is an empty cell."""
    guarded = ([as_text(c) if isinstance(c, str) else c for c in row] for row in rows)
    csv.writer(text := io.StringIO()).writerows(guarded)
    return text.getvalue().encode()


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Format a Markdown table with its columns lined up, to be read in a terminal too."""
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _plain(column: str) -> str:
    return re.sub(r"[\s_-]+", "_", column.strip().lower())


def _read_text(data: bytes, keys: Sequence[str], name: str) -> Table:
    try:
        data.decode("utf-8-sig")
        is_utf8 = b"\0" not in data[:2]  # UTF-16 without a byte order mark decodes too.
    except UnicodeDecodeError:
        is_utf8 = False
    if not is_utf8:
        raise InputError(f'{name} is not UTF-8 text. Save it as "CSV UTF-8" or as .xlsx.')
    headers = {
        separator: header
        for separator in _SEPARATORS
        if (header := _find_header(_text_records(data, separator, name, strict=False), keys))
    }
    if not headers:
        raise _no_header(name, keys)
    separator = max(headers, key=lambda separator: headers[separator].rank)
    records = partial(_text_records, data, separator, name)
    header = headers[separator]
    columns = _columns(header, records(strict=False), name)
    checked = _with_checked_cells(records(strict=True), header, len(columns), separator, name)
    decimal_comma = separator == ";" or _has_decimal_commas(records(strict=False))
    return Table(columns, header.key, _rows(checked, header, columns), decimal_comma)


def _read_workbook(data: bytes, keys: Sequence[str], name: str) -> Table:
    with visible_sheets(data, name) as sheets:
        tops = {
            title: list(islice(sheet_records(sheet), 2 * _HEADER_WITHIN_ROWS))
            for title, sheet in sheets.items()
        }
        headers = {title: h for title, top in tops.items() if (h := _find_header(top, keys))}
        if not headers:
            raise _no_header(name, keys)
        titles = [t for t in headers if _holds_data(tops[t], headers[t])] or list(headers)[:1]
        if len(titles) > 1:
            raise InputError(
                f"{name}: the sheets {' and '.join(map(repr, titles))} each hold such a table. "
                "Put the rows on one sheet, and hide or delete the others."
            )
        header, records = headers[titles[0]], list(sheet_records(sheets[titles[0]]))
    width = max(len(record) for line, record in records if line >= header.line)
    header.cells.extend([""] * (width - len(header.cells)))
    columns = _columns(header, records, name)
    return Table(columns, header.key, _rows(records, header, columns), _has_decimal_commas(records))


def _no_header(name: str, keys: Sequence[str]) -> InputError:
    return InputError(f"{name} needs a header row with a column named {' or '.join(keys)}.")


def _find_header(records: _Records, keys: Sequence[str]) -> _Header | None:
    found = [
        _Header(line, record, key.strip())
        for line, record in islice(records, _HEADER_WITHIN_ROWS)
        if (key := find_column(record, *keys)) is not None
    ]
    return max(found, key=lambda header: header.rank, default=None)


def _holds_data(records: _Records, header: _Header) -> bool:
    """Tell a sheet of paths or numbers from one that only explains the columns."""
    at = [text.strip() for text in header.cells].index(header.key)
    below = ("".join(record[at : at + 1]) for line, record in records if line > header.line)
    return any(re.search(r"[/\\]|\.\w|^\d", text) for text in below)


def _columns(header: _Header, records: _Records, name: str) -> list[str]:
    """Name the columns. Those at the end with neither a name nor content are left out."""
    width = max(n for n, text in enumerate(header.cells, 1) if text.strip())
    if width < len(header.cells):
        for line, record in records:
            while line > header.line and "".join(record[width : len(header.cells)]).strip():
                width += 1
    columns = [text.strip() or f"column_{n}" for n, text in enumerate(header.cells[:width], 1)]
    seen = set()
    for column in columns:
        if _plain(column) in seen:
            raise InputError(f"{name}, line {header.line}: two columns are named {column!r}.")
        seen.add(_plain(column))
    return columns


def _has_decimal_commas(records: _Records) -> bool:
    """Say whether the first rows hold numbers such as 6,5, and none such as 6.5."""
    marks = {
        mark
        for _, record in islice(records, _SAMPLED_ROWS)
        for text in map(str.strip, record)
        for mark in ",."
        if mark in text and _NUMBER.fullmatch(text) and not _THOUSANDS.fullmatch(text)
    }
    return marks == {","}


def _text_records(data: bytes, separator: str, name: str, *, strict: bool) -> _Records:
    """Yield the line number and the cells of each row that is not empty."""
    with io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig", newline="") as text:
        reader = csv.reader(text, delimiter=separator, strict=strict, skipinitialspace=True)
        line = 1
        try:
            for record in reader:
                if "".join(record).strip():
                    yield line, record
                line = reader.line_num + 1
        except csv.Error as error:
            if strict:
                raise InputError(f"{name}, line {line}: {error}. Check its quotes.") from None


def _with_checked_cells(
    records: _Records, header: _Header, width: int, separator: str, name: str
) -> _Records:
    """Refuse a row that a missing quote has split, or that a stray one has joined to the next."""
    at = [text.strip() for text in header.cells].index(header.key)
    for line, record in records:
        if line <= header.line:
            continue
        if "".join(record[width:]).strip():
            raise InputError(
                f"{name}, line {line}: {len(record)} cells under a header of {width}. "
                f"Put quotes around a cell that contains {separator!r}."
            )
        text = separator.join(record)
        if "\n" in text or "\r" in text:
            keys = ("".join(part.split(separator)[at : at + 1]) for part in text.splitlines())
            if sum(bool(_FILE_NAME.search(key)) for key in keys) > 1:
                raise InputError(
                    f"{name}, line {line}: a cell swallows the next row. Check its quotes."
                )
        yield line, record


def _rows(records: _Records, header: _Header, columns: list[str]) -> Iterator[Row]:
    width = len(columns)
    names = [text.strip() for text in header.cells[:width]]
    for line, record in records:
        record += [""] * (width - len(record))
        # A header comes again where two tables were joined end to end.
        if line > header.line and [text.strip() for text in record[:width]] != names:
            yield Row(line, dict(zip(columns, record, strict=False)))
