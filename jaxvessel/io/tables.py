"""Reads the tables that users write (CSV, TSV or Excel), and writes ours."""

import csv
import io
import math
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from jaxvessel.errors import InputError
from jaxvessel.io.annotations import data_records
from jaxvessel.io.delimited import Records, text_records, with_checked_cells
from jaxvessel.io.workbook import sheet_records, visible_sheets

# What tables are called, in lower case. The last three are here to be refused with their cause.
SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".xlsm", ".xls", ".xlsb", ".ods")
_SEPARATORS = ",;\t"
_HEADER_WITHIN_ROWS = 20
_SAMPLED_ROWS = 1000
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_FORMULA_START = ("=", "+", "-", "@", "\t", "\r")
_HARMLESS = re.compile(r"[+-]+|[+-][\d.,]+([eE][+-]?\d+)?")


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
    def key_at(self) -> int:
        """The place of the key column, from 0."""
        return [text.strip() for text in self.cells].index(self.key)

    @property
    def rank(self) -> tuple[bool, int, int]:
        """The widest row wins, so that a title such as "Image" is not taken for the header."""
        return sum(bool(text.strip()) for text in self.cells) > 1, len(self.cells), -self.line


def read_table(
    source: str | os.PathLike[str] | bytes, keys: Sequence[str], *, name: str | None = None
) -> Table:
    """Read UTF-8 text or an .xlsx workbook whose header has one of the columns in `keys`.

    Earlier keys are preferred. Titles above the header and empty rows are passed over, and so are
    totals and notes, with a warning. Cells stay text, so leading zeros survive; look them up with
    `cell` and convert them with `parse_number`. `name` is what errors call the table.

    >>> table = read_table(b"ID;Path\\n007;a.jpg\\nTotal;1", ["path"])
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
    """Return the column that has the first of the wanted names, or None.

    Case, spacing and punctuation do not count, nor do choices in brackets.

    >>> columns = ["Eye (OD/OS)", "Pixel size [µm]"]
    >>> find_column(columns, "laterality", "eye"), find_column(columns, "pixel_size_um")
    ('Eye (OD/OS)', 'Pixel size [µm]')
    """
    return _find_column(tuple(columns), wanted)


def cell(cells: dict[str, str], *wanted: str) -> str:
    """Return the `trimmed` text in the column that `find_column` picks, or "" if there is none.

    >>> cell({"Participant ID": " 007 "}, "participant_id")
    '007'
    """
    column = find_column(list(cells), *wanted)
    return "" if column is None else trimmed(cells[column])


def trimmed(text: str) -> str:
    """Remove the spaces around a cell, and the quotes that Windows' "Copy as path" adds."""
    text = text.strip()
    return text[1:-1] if text.count('"') == 2 and text[0] == text[-1] == '"' else text


def parse_number(text: str, what: str, decimal_comma: bool = False) -> float | None:
    """Convert a number with a decimal point or comma. An empty cell or NA gives None.

    `what` names the cell in the error, as in "list.csv, line 3: pixel_size_um".

    >>> parse_number("6,5", "the size"), parse_number("n/a", "the size")
    (6.5, None)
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


def rows_to_csv(rows: Sequence[Mapping[str, Any]], key: str) -> bytes:
    """Encode rows with the column `key` first. Numbers keep six digits, and NaN is left empty.

    >>> rows_to_csv([{"area": 1 / 3, "scan": 0}, {"area": math.nan, "scan": 1}], "scan").split()
    [b'scan,area', b'0,0.333333', b'1,']
    """

    def text(value: Any) -> str:
        return value if isinstance(value, str) else f"{value:.6g}" if math.isfinite(value) else ""

    names = list(dict.fromkeys([key, *(name for row in rows for name in row)]))
    return encode_csv([names, *([text(row.get(name, "")) for name in names] for row in rows)])


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Format a Markdown table with its columns lined up, to be read in a terminal too."""
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


@lru_cache(maxsize=1024)  # every row of a list asks the same
def _find_column(columns: tuple[str, ...], wanted: tuple[str, ...]) -> str | None:
    for name in wanted:
        if alike := [column for column in columns if _plain(column) == _plain(name)]:
            return alike[-1]
        alike = [column for column in columns if _letters(column) == _letters(name)]
        if len(alike) == 1 and _letters(name):
            return alike[0]
    return None


def _plain(column: str) -> str:
    """Return a column's name without regard to case and spacing. No two may then be the same."""
    return re.sub(r"[\s_-]+", "_", column.strip().lower())


def _letters(column: str) -> str:
    """Return only the letters and digits of a column's name, without choices such as (L/R)."""
    plain = unicodedata.normalize("NFKC", column).casefold()
    plain = plain.replace("\N{GREEK SMALL LETTER MU}", "u")
    return re.sub(r"[(\[]\w+ ?/ ?\w+[)\]]|[\W_]", "", plain)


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
        if (header := _find_header(text_records(data, separator, name, strict=False), keys))
    }
    if not headers:
        raise _no_header(name, keys)
    separator = max(headers, key=lambda separator: headers[separator].rank)
    records = partial(text_records, data, separator, name)
    header = headers[separator]
    columns = _columns(header, records(strict=False), name)
    body = _body(records(strict=True), header, name)
    checked = with_checked_cells(body, len(columns), header.key_at, separator, name)
    decimal_comma = separator == ";" or _has_decimal_commas(records(strict=False))
    return Table(columns, header.key, _rows(checked, columns), decimal_comma)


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
    rows = _rows(_body(records, header, name), columns)
    return Table(columns, header.key, rows, _has_decimal_commas(records))


def _no_header(name: str, keys: Sequence[str]) -> InputError:
    return InputError(f"{name} needs a header row with a column named {' or '.join(keys)}.")


def _find_header(records: Records, keys: Sequence[str]) -> _Header | None:
    found = [
        _Header(line, record, key.strip())
        for line, record in islice(records, _HEADER_WITHIN_ROWS)
        if (key := find_column(record, *keys)) is not None
    ]
    return max(found, key=lambda header: header.rank, default=None)


def _holds_data(records: Records, header: _Header) -> bool:
    """Tell a sheet of paths or numbers from one that only explains the columns."""
    at = header.key_at
    below = ("".join(record[at : at + 1]) for line, record in records if line > header.line)
    return any(re.search(r"[/\\]|\.\w|^\d", text) for text in below)


def _columns(header: _Header, records: Records, name: str) -> list[str]:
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


def _has_decimal_commas(records: Records) -> bool:
    """Say whether the first rows hold numbers such as 6,5, and none such as 6.5."""
    marks = {
        mark
        for _, record in islice(records, _SAMPLED_ROWS)
        for text in map(str.strip, record)
        for mark in ",."
        if mark in text and _NUMBER.fullmatch(text) and not _THOUSANDS.fullmatch(text)
    }
    return marks == {","}


def _body(records: Records, header: _Header, name: str) -> Records:
    """Return the rows of data. The header comes again where two tables were joined end to end."""
    names = [text.strip() for text in header.cells if text.strip()]
    below = (
        (line, record)
        for line, record in records
        if line > header.line and list(filter(None, map(str.strip, record))) != names
    )
    return data_records(below, header.key_at, name)


def _rows(records: Records, columns: list[str]) -> Iterator[Row]:
    for line, record in records:
        record += [""] * (len(columns) - len(record))
        yield Row(line, dict(zip(columns, record, strict=False)))
