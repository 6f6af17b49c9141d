"""Rows of measurements as a CSV file."""

import csv
import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxvessel.io.tables import as_text


def rows_to_csv(rows: Sequence[Mapping[str, Any]], key: str) -> bytes:
    """The column `key` comes first. Numbers keep six digits, and NaN is an empty cell."""
    names = list(dict.fromkeys([key, *(name for row in rows for name in row)]))
    writer = csv.DictWriter(text := io.StringIO(), names, lineterminator="\n")
    writer.writeheader()
    writer.writerows({name: _cell(value) for name, value in row.items()} for row in rows)
    return text.getvalue().encode()


def _cell(value: Any) -> str:
    if isinstance(value, str):
        return as_text(value)
    return f"{value:.6g}" if np.isfinite(value) else ""
