"""What a task says of its results for a study. It is plain data, kept in the output folder."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

FILE = "protocol.json"


@dataclass(frozen=True)
class Reason:
    """A fixed code for why an input is left out, or lacks a value.

    Attributes:
        code: A word in lower case, such as "blurred".
        meaning: What it says of the input, such as "too blurred to grade".
        when: By column, a regular expression that the cell must contain. All must match. Cells
            are read as in the CSV file, so an empty one matches "^$", and a false one "false".

    >>> Reason("dark", "too dark to grade", {"flags": "dark"}).code
    'dark'
    """

    code: str
    meaning: str
    when: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Measure:
    """One of the main measurements.

    Attributes:
        label: Its name in a sentence.
        columns: Those that hold it, in different units. The first with the most values is taken.
        reasons: Why a value may be missing. The first that applies counts.

    >>> Measure("lesion area", ["area_mm2", "area_px"]).label
    'lesion area'
    """

    label: str
    columns: Sequence[str]
    reasons: Sequence[Reason] = ()


@dataclass(frozen=True)
class Tally:
    """A sentence of the methods that counts a column's values among the inputs used.

    Attributes:
        column: A column of text. Where it is empty throughout, the sentence is left out.
        start: The words before the counts, such as "The scale came from".
        wording: What to call each value.

    >>> Tally("camera", "The camera was", {"a": "a Topcon NW400"}).wording["a"]
    'a Topcon NW400'
    """

    column: str
    start: str
    wording: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Protocol:
    """How `summary` and `report` treat a task's rows. A task returns `run_files()` from its own.

    A column that the results lack is passed over.

    Attributes:
        noun: What an input is, in the singular.
        failures: Kinds of failed input, told by `reason`.
        exclusions: Why an input that is ok is left out. The first that applies counts.
        main: The measurements that most studies want.
        not_averaged: Columns of numbers that mean nothing for a participant, such as positions.
        side_column: Says which eye it is, where the list does not.
        view_column: Inputs of one eye are repeats only if they agree in this column.
        rank_column: The best input has its highest value.
        scale_column: A length in pixels that tells a camera's scale. Pixels of different scales
            are not averaged or compared.
        corrected_column: True where a person has corrected the input's pictures.
        correctable: The task's `correctable` folders. An input is left out while one of its
            pictures there has an edit that its row was not measured from.
        methods: Sentences for a paper, on how the values of this run were made.
        tallies: More of them, which depend on the rows.
        references: The works that those cite.

    >>> list(Protocol("slide", main=[Measure("lesion area", ["area_px"])]).run_files())
    ['protocol.json']
    """

    noun: str = "input"
    failures: Sequence[Reason] = ()
    exclusions: Sequence[Reason] = ()
    main: Sequence[Measure] = ()
    not_averaged: Sequence[str] = ()
    side_column: str = "laterality"
    view_column: str = ""
    rank_column: str = "quality"
    scale_column: str = ""
    corrected_column: str = "corrected"
    correctable: Sequence[str] = ()
    methods: str = ""
    tallies: Sequence[Tally] = ()
    references: Sequence[str] = ()

    def screened_by(self) -> set[str]:
        """Return the columns that the flow and the main measurements depend on."""
        reasons = [*self.exclusions, *(reason for each in self.main for reason in each.reasons)]
        groups = [*(reason.when for reason in reasons), *(each.columns for each in self.main)]
        return {self.scale_column, self.corrected_column}.union(*groups)

    def run_files(self) -> dict[str, bytes]:
        """Return the file that holds this protocol, by its name."""
        return {FILE: json.dumps(asdict(self), indent=2).encode() + b"\n"}

    @classmethod
    def from_json(cls, content: bytes) -> "Protocol":
        """Rebuild a protocol from its file."""

        def reasons(listed: list[dict[str, Any]]) -> list[Reason]:
            return [Reason(**each) for each in listed]

        values = json.loads(content)
        values["failures"] = reasons(values["failures"])
        values["exclusions"] = reasons(values["exclusions"])
        values["main"] = [Measure(**m | {"reasons": reasons(m["reasons"])}) for m in values["main"]]
        values["tallies"] = [Tally(**each) for each in values["tallies"]]
        return cls(**values)
