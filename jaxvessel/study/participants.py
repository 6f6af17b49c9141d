"""Says whose each input is, and what the list knows of each participant."""

import logging
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxvessel.archive import natural_order
from jaxvessel.errors import UsageError
from jaxvessel.io.sides import SIDE_COLUMNS, parse_side
from jaxvessel.io.tables import find_column
from jaxvessel.study.run import Run, Texts

log = logging.getLogger(__name__)

SIDES = ("L", "R", None)
FOLDER = "folder"  # stands for the folder that each input lies in, unless a column has the name
_PADDING = re.compile(r"(?<!\d)0+(?=\d)|[\s_-]|\.0$")


class Participants(NamedTuple):
    """The rows of a summary, in the natural order of their identifiers.

    Attributes:
        of: (inputs,): each input's row, or -1 if it has none.
        keys: By column, the identifiers of the rows.
        size: How many rows there are.
    """

    of: np.ndarray
    keys: dict[str, pa.Array]
    size: int


def named_column(run: Run, name: str, option: str) -> str:
    """Return the column that a user means, whatever its case and spacing, or raise."""
    names = [*run.table.schema.names[:3], *run.columns, *run.listed]
    if column := (name in run and name) or find_column(names, name):
        return column
    if name.lower() == FOLDER:
        return FOLDER
    known = f"The list's columns are {', '.join(run.listed)}"
    if not run.listed:
        known = "They were made without a list, so they know only `input` and `folder`"
    raise UsageError(f"{option}: the results have no column named {name!r}. {known}.")


def column_texts(run: Run, column: str) -> Texts:
    """Return `Run.texts`, but for `FOLDER` too."""
    if column in run:
        return run.texts(column)
    folders = pc.replace_substring_regex(run.table["input"], "/?[^/]*$", "", max_replacements=1)
    return Run(pa.table({column: folders}), run.record, run.protocol, []).texts(column)


def selected(run: Run, only: Mapping[str, Sequence[str]]) -> np.ndarray:
    """Return whether each input has, in every one of these columns, one of the values given."""
    found = np.ones(len(run), bool)
    for column, values in only.items():
        texts, wanted = column_texts(run, column), {value.strip().casefold() for value in values}
        if absent := wanted - {value.casefold() for value in texts.values}:
            some = ", ".join(map(repr, sorted(texts.values)[:8]))
            raise UsageError(f"--only: {column} is never {min(absent)!r}. Its values begin {some}.")
        found &= np.array([value.casefold() in wanted for value in texts.values])[texts.places]
    return found


def group_inputs(run: Run, by: Sequence[str], among: np.ndarray) -> Participants:
    """Put those inputs together that agree in all columns of `by`. An empty cell joins none."""
    columns = {column: column_texts(run, column) for column in by}
    numbers, known = np.zeros(len(run), np.intp), among.copy()
    for column, texts in columns.items():
        if not any(texts.values):
            raise UsageError(f"--by: {column} is empty for every input")
        _warn_of_namesakes(column, texts.values)
        places = {value: n for n, value in enumerate(sorted(texts.values, key=natural_order))}
        numbers = numbers * len(places) + texts.map(places.__getitem__, np.intp)
        numbers = np.unique(numbers, return_inverse=True)[1]
        known &= texts.map(bool)
    _, first, rows = np.unique(numbers[known], return_index=True, return_inverse=True)
    of = np.full(len(run), -1)
    of[known] = rows
    keys = {
        column: pa.array(texts.values, pa.string()).take(texts.places[known][first])
        for column, texts in columns.items()
    }
    return Participants(of, keys, len(first))


def read_sides(run: Run) -> np.ndarray:
    """Return each input's place in `SIDES`. The list outranks the task's own column."""
    own = run.protocol.side_column
    sides = np.full(len(run), SIDES.index(None))
    listed = [find_column(run.listed, f"list_{name}", name) for name in (own, *SIDE_COLUMNS)]
    for column in filter(None, [own, *reversed(dict.fromkeys(listed))]):
        stated = run.texts(column).map(lambda text: SIDES.index(parse_side(text)), np.intp)
        sides = np.where(stated == SIDES.index(None), sides, stated)
    return sides


def shared_columns(run: Run, rows: Participants) -> dict[str, pa.Array]:
    """Return the list's columns that describe a participant, such as age, and not one input.

    A cell is empty where a participant's inputs contradict each other.
    """
    shared, of_inputs = {}, []
    for column in (name for name in run.listed if name not in rows.keys):
        texts = run.texts(column)
        filled = texts.map(bool) & (rows.of >= 0)
        row, places = rows.of[filled], texts.places[filled]
        value = np.full(rows.size, -1)
        value[row] = places
        mixed = np.bincount(row, places != value[row], rows.size) > 0
        if 2 * mixed.sum() > (np.bincount(row) > 1).sum():
            of_inputs.append(column)
            continue
        if mixed.any():
            first = " ".join(keys[int(mixed.argmax())].as_py() for keys in rows.keys.values())
            message = "The list's %s differs within %d of the rows, such as %s, and is empty there."
            log.warning(message, column, mixed.sum(), first)
        cells = pa.array(value, mask=mixed | (value < 0))
        shared[column] = pa.array(texts.values, pa.string()).take(cells)
    if of_inputs:
        message = "Not in the summary, as most rows have %ss that differ in it: %s."
        log.info(message, run.protocol.noun, ", ".join(of_inputs))
    return shared


def _warn_of_namesakes(column: str, values: list[str]) -> None:
    """Warn of identifiers such as 007 and 7. Only the user knows whether they are one person."""
    seen: dict[str, str] = {}
    for value in filter(None, values):
        if (other := seen.setdefault(_PADDING.sub("", value.casefold()), value)) != value:
            log.warning("%s has both %r and %r, which are counted apart.", column, other, value)
            return
