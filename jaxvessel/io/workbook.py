"""Reads the cells of an Excel workbook as text."""

import datetime
import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import lru_cache
from typing import Any

from jaxvessel.errors import InputError

_MAX_UNZIPPED_BYTES = 2**31
# A number format's parts: quoted text, an escaped character, a colour or locale, one character.
_FORMAT_PART = re.compile(r'"[^"]*"|[\\_*].|\[[^\]]*\]|.')


@contextmanager
def visible_sheets(data: bytes, name: str) -> Iterator[dict[str, Any]]:
    """Open an .xlsx file and give the sheets that are not hidden, by title."""
    import openpyxl

    try:
        with zipfile.ZipFile(io.BytesIO(data)) as package:
            if sum(part.file_size for part in package.infolist()) > _MAX_UNZIPPED_BYTES:
                raise InputError(f"{name} unpacks to over {_MAX_UNZIPPED_BYTES:,} bytes.")
        with (
            # openpyxl warns of features that it would lose on saving.
            warnings.catch_warnings(action="ignore", category=UserWarning),
            closing(
                openpyxl.load_workbook(
                    io.BytesIO(data), read_only=True, data_only=True, keep_links=False
                )
            ) as book,
        ):
            yield {s.title: s for s in book.worksheets if s.sheet_state == "visible"}
    except (InputError, MemoryError):
        raise
    except Exception as error:  # The parser raises almost any type on a damaged file.
        raise InputError(
            f'{name} is damaged, or is not an .xlsx workbook. Save it as .xlsx or "CSV UTF-8".'
        ) from error


def sheet_records(sheet: Any) -> Iterator[tuple[int, list[str]]]:
    """Yield the number and the cells of each row that is not empty."""
    sheet.reset_dimensions()  # Some programs state too small a range, which would lose rows.
    for number, row in enumerate(sheet.iter_rows(), 1):
        record = [_text(cell) for cell in row]
        while record and not record[-1].strip():
            record.pop()
        if record:
            yield number, record


def _text(cell: Any) -> str:
    """Return a cell as Excel shows it, but with dates in ISO form and no number rounded."""
    value = cell.value
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    if not isinstance(value, int | float):
        return str(value)
    if cell.number_format.endswith("0%"):
        return f"{100 * value:.15g}%"
    if value % 1:
        return f"{value:.15g}"
    digits = str(int(value))
    if value < 0 or not (literals := _identifier_format(cell.number_format)):
        return digits
    places = len(literals) - 1
    digits = digits.zfill(places)
    groups = [digits[: len(digits) - places + 1], *digits[len(digits) - places + 1 :], ""]
    return "".join(literal + group for literal, group in zip(literals, groups, strict=True))


@lru_cache
def _identifier_format(number_format: str) -> tuple[str, ...]:
    """Return the text around each digit of a format such as 00000, 000-000 or "P"0000.

    Formats of quantities, with decimals, thousands or a unit, give an empty tuple.
    """
    literals = [""]
    for part in _FORMAT_PART.findall(number_format.partition(";")[0]):
        if part == "0":
            literals.append("")
        elif part in ".,#?":
            return ()
        elif part[0] not in "_*[":
            literals[-1] += part.strip('"').removeprefix("\\")
    return tuple(literals) if len(literals) > 2 else ()
