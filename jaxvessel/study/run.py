"""The results of one output folder, a column at a time."""

import os
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxvessel.archive import not_done, read_record, read_table, storage
from jaxvessel.archive.store.outdated import excluded_inputs, outdated_inputs
from jaxvessel.errors import UsageError
from jaxvessel.study.protocol import FILE, Measure, Protocol
from jaxvessel.study.released import RELEASED

SAME_SCALE = 0.05  # the share by which one camera's field may differ from photograph to photograph
_TYPES = {"float": pa.float64(), "int": pa.int64(), "bool": pa.bool_(), "str": pa.string()}


class Texts(NamedTuple):
    """A column of text, as its distinct `values` and each row's place among them."""

    values: list[str]
    places: np.ndarray

    def map(self, function: Callable[[str], Any], dtype: type = bool) -> np.ndarray:
        """Return (rows,) results of a function, which is called once for each distinct value."""
        return np.array([function(value) for value in self.values], dtype)[self.places]


def read_protocol(folder: storage.Folder, record: Mapping[str, Any]) -> Protocol:
    """Return the protocol of an output folder, or the default if its task declared none."""
    if FILE not in record.get("files", []):
        names = {column["name"] for column in record["columns"]}
        known = RELEASED if record["jaxvessel_format"] == 1 else {}
        return next((protocol for mark, protocol in known.items() if mark in names), Protocol())
    try:
        return Protocol.from_json(storage.read_file(folder.path(FILE)))
    except (FileNotFoundError, ValueError, TypeError, KeyError) as error:
        raise UsageError(
            f"{folder.path(FILE)} is missing or damaged ({error}). "
            "Give the command that made the folder again, which writes it anew."
        ) from None


@dataclass(frozen=True)
class Run:
    """A `table` of results, with the `record` and `protocol` of the run that made it.

    Attributes:
        waiting: The inputs that the run was given and has not done.
        withdrawn: The inputs that have a row from a list, and were since taken off it.
        outdated: The inputs with an edited picture that their row was not measured from.
    """

    table: pa.Table
    record: Mapping[str, Any]
    protocol: Protocol
    waiting: list[str]
    withdrawn: Sequence[str] = ()
    outdated: Sequence[str] = ()

    @classmethod
    def of_folder(cls, out: str | os.PathLike[str]) -> "Run":
        """Read the results in an output folder, and compare them with its lists and pictures."""
        record, table = read_record(out), read_table(out)
        protocol = read_protocol(storage.Folder(storage.locate(out)), record)
        given, done = not_done(out, ()), set(table["input"].to_pylist())
        waiting = [name for name in given if name not in done]
        run = cls(table, record, protocol, waiting, (), outdated_inputs(out, protocol.correctable))
        # Files may leave a folder once they are done, but a list says who is in the study.
        if not (given and run.listed and (gone := done.difference(given))):
            return run
        from_list = np.any([run.texts(column).map(bool) for column in run.listed], 0)
        withdrawn = table["input"].filter(from_list & run.is_named([*gone - excluded_inputs(out)]))
        return replace(run, withdrawn=withdrawn.to_pylist())

    @classmethod
    def of_cells(
        cls,
        cells: Mapping[str, list[Any]],
        record: Mapping[str, Any],
        protocol: Protocol,
        waiting: list[str],
    ) -> "Run":
        """Make a run from lists of values: `input`, `status`, `reason` and any of the task's."""
        kinds = {column["name"]: column["kind"] for column in record["columns"]}
        columns = {name: pa.array(v, _TYPES[kinds.get(name, "str")]) for name, v in cells.items()}
        return cls(pa.table(columns), record, protocol, waiting)

    def __len__(self) -> int:
        return self.table.num_rows

    def __contains__(self, column: str) -> bool:
        return column in self.table.schema.names

    @cached_property
    def columns(self) -> dict[str, dict[str, str]]:
        """The `kind`, `unit` and `meaning` of each of the task's columns, by its name."""
        return {column["name"]: column for column in self.record["columns"]}

    @cached_property
    def listed(self) -> list[str]:
        """The columns that were copied from a list."""
        return [name for name in self.table.schema.names[3:] if name not in self.columns]

    @cached_property
    def main(self) -> dict[str, Measure]:
        """The main measurements that some input has, by the column that stands for each."""
        found = {}
        for measure in self.protocol.main:
            empty = {name: self.table[name].null_count for name in measure.columns if name in self}
            if empty and min(empty.values()) < len(self):
                found[min(empty, key=empty.__getitem__)] = measure
        return found

    @cached_property
    def measurements(self) -> list[str]:
        """The columns that can be averaged, the main ones first."""
        first = [name for measure in self.protocol.main for name in measure.columns]
        return [
            name
            for name in dict.fromkeys([*first, *self.columns])
            if name in self.columns
            and self.columns[name]["kind"] in ("float", "int")
            and name not in self.protocol.not_averaged
        ]

    def is_named(self, names: Sequence[str]) -> np.ndarray:
        """Return, for each row, whether its input has one of these names."""
        return pc.is_in(self.table["input"], pa.array(names, pa.string())).to_numpy()

    def in_pixels(self, column: str) -> bool:
        """Say whether a column's values depend on a scale that the protocol can tell."""
        return "px" in self.columns[column]["unit"] and self.protocol.scale_column in self

    def numbers(self, column: str) -> np.ndarray:
        """Return a column as float64, with NaN where it is empty or if it is absent."""
        if column not in self:
            return np.full(len(self), np.nan)
        return self.table[column].cast(pa.float64()).to_numpy()

    def texts(self, column: str) -> Texts:
        """Return a column as text, without the spaces round it. An absent one is empty.

        Accents take one form, since macOS and Windows write them differently.
        """
        if column not in self:
            return Texts([""], np.zeros(len(self), np.intp))
        cells = pc.utf8_trim_whitespace(self.table[column].cast(pa.string()).fill_null(""))
        encoded = cells.combine_chunks().dictionary_encode()
        values = [unicodedata.normalize("NFC", text) for text in encoded.dictionary.to_pylist()]
        distinct = {text: n for n, text in enumerate(dict.fromkeys(values))}
        places = np.array([distinct[text] for text in values], np.intp)
        return Texts(list(distinct), places[encoded.indices.to_numpy()])

    def matches(self, when: Mapping[str, str]) -> np.ndarray:
        """Return, for each row, whether its cells contain these regular expressions."""
        found = np.full(len(self), all(column in self for column in when))
        for column, pattern in when.items() if found.any() else ():
            cells = self.table[column].cast(pa.string()).fill_null("")
            found &= pc.match_substring_regex(cells, pattern).to_numpy()
        return found
