"""Tells a table's data from what people write around it: totals, notes, headings and units."""

import logging
import re
from collections.abc import Iterator, Sequence

from jaxvessel.io.delimited import FILE_NAME, Records

log = logging.getLogger(__name__)

_LABELS = (
    "totals?|subtotal|sum|count|mean|average|median|notes?|source|"
    "gesamt(ergebnis)?|summe|totaal|totale?s?|合计|合計|总计|итого"
)
# Excel's subtotals put the word last, as in "Leeds Total".
_LABEL = re.compile(rf"({_LABELS})(\s.*)?|.*\s(total|count|average)|n\s*=.*", re.I | re.S)
_REMARK = re.compile(r"[\w .]+:(\s.*)?|[#*†]\s.*|```\w*", re.S)
_UNIT = re.compile(r"[(\[].*[)\]]|-+|%|[unµμmc]m[23²³]?(/px)?|px|years?|text|number|date", re.I)
_NUMBER_FIRST = re.compile(r"[\d.,]+(\s|$)")
_SENTENCE_WORDS = 3
_LINES_NAMED = 5


def data_records(records: Records, key_at: int, name: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the rows under a header that are data, and log the lines of the others.

    `key_at` is the place of the column that the table was found by, such as its paths.
    """
    passed_over, key_above = [], None
    for line, record in records:
        key = record[key_at].strip() if key_at < len(record) else ""
        if _is_annotation(record, key, key_above):
            passed_over.append(str(line))
        else:
            key_above = key or key_above or ""
            yield line, record
    if passed_over:
        more = len(passed_over) - _LINES_NAMED
        lines = ", ".join(passed_over[:_LINES_NAMED]) + f" and {more:,} more" * (more > 0)
        plural = "s" * (len(passed_over) > 1)
        log.warning("%s: passed over line%s %s as totals, notes or units.", name, plural, lines)


def _is_annotation(record: Sequence[str], key: str, key_above: str | None) -> bool:
    """Say whether a row is no data. In doubt it is data, so that it gets a result or an error.

    `key` is its cell in the key column. `key_above` is the last such cell of the data, or None if
    the row comes straight after the header.
    """
    if FILE_NAME.search(key) and ": " not in key:
        return False
    first, *others = filter(None, map(str.strip, record))
    if key_above is None and all(map(_UNIT.fullmatch, [first, *others])):
        return True
    is_remark = bool(_REMARK.fullmatch(first))
    # A folder can have any name, so words in the key column count only below the names of files.
    below_files = bool(FILE_NAME.search(key_above or "")) and not re.search(r"[/\\]", key)
    if key and not (below_files or (is_remark and key == first)):
        is_number = key != first and _NUMBER_FIRST.match(key)
        return bool(is_number and _LABEL.fullmatch(first) and len(others) == 1)
    is_sentence = not others and len(first.split()) >= _SENTENCE_WORDS
    return is_remark or is_sentence or bool(_LABEL.fullmatch(first))
