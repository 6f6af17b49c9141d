"""Reads the cells of a text file with commas, semicolons or tabs."""

import csv
import io
import re
from collections.abc import Iterable, Iterator

from jaxvessel.errors import InputError

Records = Iterable[tuple[int, list[str]]]  # each row's line number and cells
FILE_NAME = re.compile(r"\w\.[A-Za-z]\w{1,4}\"?\s*$")


def text_records(data: bytes, separator: str, name: str, *, strict: bool) -> Records:
    """Yield the line number and the cells of each row that is not empty.

    Broken quotes raise `InputError` if `strict`, and otherwise end the rows.
    """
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


def with_checked_cells(
    records: Records, width: int, key_at: int, separator: str, name: str
) -> Iterator[tuple[int, list[str]]]:
    """Refuse a row that a missing quote has split, or that a stray one has joined to the next.

    Rows may have `width` cells, and the one at `key_at` may hold a file's name.
    """
    for line, record in records:
        if "".join(record[width:]).strip():
            raise InputError(
                f"{name}, line {line}: {len(record)} cells under a header of {width}. "
                f"Put quotes around a cell that contains {separator!r}."
            )
        text = separator.join(record)
        if "\n" in text or "\r" in text:
            lines = (part.split(separator) for part in text.splitlines())
            if sum(bool(FILE_NAME.search("".join(c[key_at : key_at + 1]))) for c in lines) > 1:
                raise InputError(
                    f"{name}, line {line}: a cell swallows the next row. Check its quotes."
                )
        yield line, record
