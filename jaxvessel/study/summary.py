"""`jaxvessel summary`: one row for each participant, with all that a paper says about it."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np
import pyarrow as pa

from jaxvessel.archive import storage
from jaxvessel.archive.store.tables import list_headings
from jaxvessel.errors import UsageError, hide_secrets, printable
from jaxvessel.study.agreement import HEADER, agreement, scales_differ
from jaxvessel.study.analysis import Analysis, Request, analyse
from jaxvessel.study.files import csv_bytes, number_column, parquet_bytes, save_all, xlsx_bytes
from jaxvessel.study.flow import NOT_DONE, USED, WITHDRAWN
from jaxvessel.study.methods import write_methods
from jaxvessel.study.participants import SIDES, shared_columns
from jaxvessel.study.rule import Rule, eye_means, group_means
from jaxvessel.study.run import Run

log = logging.getLogger(__name__)

Names = str | Sequence[str]


@dataclass(frozen=True)
class StudySummary:
    """What `write_summary` wrote in `folder`. The tables are Arrow's; try their `to_pandas()`.

    Attributes:
        table: One row for each participant, as in `summary.csv`.
        flow: How many inputs, and how many of those rows, each reason took, as in `flow.csv`.
        agreement: Between repeats and between eyes, as in `agreement.csv`.
        methods: The text of `methods.md`.
        not_done: How many inputs the run has still to do, or to measure again after an edit.

    Example:
        >>> summary = write_summary("results", "input")
        >>> summary.table.num_rows, summary.not_done
        (2, 0)
    """

    folder: str
    table: pa.Table
    flow: pa.Table
    agreement: pa.Table
    methods: str
    not_done: int

    def __str__(self) -> str:
        steps = self.flow.to_pylist()
        lines = [f"{sum(step['inputs'] for step in steps):>9,} inputs"]
        lines += [
            f"{s['inputs']:>9,} {s['code']}: {s['meaning']}" for s in steps[:-1] if s["inputs"]
        ]
        lines.append(
            f"{steps[-1]['inputs']:>9,} used, for {steps[-1]['rows']:,} of "
            f"{self.table.num_rows:,} rows: {self.folder}/summary.csv and methods.md"
        )
        return printable("\n".join(lines))


def write_summary(
    out: str | os.PathLike[str],
    by: Names,
    *,
    eyes: str = "mean",
    repeats: str = "mean",
    only: Mapping[str, Names] | None = None,
    require: Names = (),
    keep: Names = (),
    to: str | os.PathLike[str] | None = None,
    xlsx: bool = False,
) -> StudySummary:
    """Reduce an output folder's results to one row for each participant, and write the methods.

    Args:
        out: The output folder or URL.
        by: The list's column that identifies a participant, or several, such as participant and
            visit. "folder" stands for the folder that each input lies in.
        eyes: "mean" of both; the "best" one; "right" or "left", else the other; "right-only" or
            "left-only".
        repeats: "mean" of the inputs of one eye, or the "best" of them.
        only: By column, the value or values that an input must have, as text.
        require: Columns in which an input must have a value.
        keep: Codes of exclusions to do without, such as "blurred" or "withdrawn".
        to: The folder or URL to write in. By default `out`.
        xlsx: Also write `summary.xlsx`, in which a spreadsheet keeps leading zeros.

    Raises:
        UsageError: An option is wrong, or a file would be replaced that someone has changed.

    Example:
        >>> from jaxvessel import segment_archive
        >>> with open("list.csv", "w") as file:
        ...     for line in "id,path", "007,photos/left.jpg", "007,photos/right.jpg":
        ...         print(line, file=file)
        >>> segment_archive("list.csv", "out").done
        2
        >>> write_summary("out", "id").table.select(["id", "n_inputs"]).to_pylist()
        [{'id': '007', 'n_inputs': 2}]
    """
    filters = {column: _listed(values) for column, values in (only or {}).items()}
    request = Request(_listed(by), Rule(eyes, repeats), filters, _listed(require), _listed(keep))
    run = Run.of_folder(out)
    if not len(run):
        raise UsageError(f"{hide_secrets(os.fspath(out))} holds no results yet")
    found = analyse(run, request)
    agreed = agreement(run, found.eyes, found.usable, found.rows.size)
    summary, flow = _summary_table(found), _flow_table(found)
    agreement_table = pa.table({key: _column([each[key] for each in agreed]) for key in HEADER})
    methods = write_methods(found, summary, flow, agreed)
    folder = storage.Folder(storage.locate(out if to is None else to))
    files = {
        "summary.csv": csv_bytes(summary),
        "summary.parquet": parquet_bytes(summary),
        "summary.xlsx": xlsx_bytes(summary) if xlsx else None,
        "flow.csv": csv_bytes(flow),
        "flow_inputs.csv": csv_bytes(_inputs_table(found)),
        "agreement.csv": csv_bytes(agreement_table),
        "methods.md": methods.encode(),
    }
    save_all(folder, files)
    _warn(found)
    place, unfinished = hide_secrets(folder.location), len(run.waiting) + len(run.outdated)
    return StudySummary(place, summary, flow, agreement_table, methods, unfinished)


def _warn(found: Analysis) -> None:
    """Log what a user should know before relying on the summary."""
    run = found.run
    if run.waiting:
        log.warning("The run has %d inputs still to do, so this is provisional.", len(run.waiting))
    if run.outdated:
        log.warning(
            "Edits that have not been measured, as to %s, make this provisional. "
            "Give the `%s` command again.",
            run.outdated[0],
            run.record["task"],
        )
    if WITHDRAWN in found.flow.reasons:
        log.warning(
            "Inputs that the last run's list no longer had, such as %s, are left out. "
            "`--keep withdrawn` takes them in.",
            run.withdrawn[0],
        )
    if scales_differ(run, found.flow.remaining):
        log.warning(
            "The inputs differ in scale, so lengths in pixels can be compared only within one "
            "camera. Give the list a column pixel_size_um for microns."
        )


def _listed(names: Names) -> list[str]:
    return list(map(str, names)) if isinstance(names, list | tuple | set) else [str(names)]


def _column(values: list[object]) -> pa.Array:
    is_float = values and isinstance(values[0], float)
    return number_column(np.array(values)) if is_float else pa.array(values)


def _summary_table(found: Analysis) -> pa.Table:
    """Return each participant's identifiers, counts of inputs and mean measurements."""
    run, rows, used = found.run, found.rows, found.flow.remaining

    def count(which: np.ndarray) -> np.ndarray:
        return np.bincount(rows.of[which & (rows.of >= 0)], minlength=rows.size)

    def joined(words: Sequence[str], places: np.ndarray, which: np.ndarray, by: str) -> pa.Array:
        """Join, for each row, the words at the `places` of those of its inputs in `which`."""
        has = np.zeros((rows.size, len(words)), bool)
        has[rows.of[which], places[which]] = True
        kinds, kind = np.unique(np.packbits(has, 1), axis=0, return_inverse=True)
        texts = [by.join(compress(words, np.unpackbits(k))) or None for k in kinds]
        return pa.array(texts, pa.string()).take(kind.ravel())

    codes = [reason.code for reason in found.flow.reasons]
    ours = {
        "n_inputs": pa.array(count(rows.of >= 0)),
        "n_used": pa.array(count(used)),
        "eyes_used": joined([side or "?" for side in SIDES], found.eyes % len(SIDES), used, "+"),
        "excluded": joined(codes, found.flow.steps(), (rows.of >= 0) & ~found.usable, " "),
    }
    if (corrected := run.protocol.corrected_column) in run.columns:
        ours["corrected"] = pa.array(count(used & run.matches({corrected: "true"})) > 0)
    if run.protocol.scale_column in run:
        ours["mixed_scale"] = pa.array(count(used & ~found.at_scale) > 0)
    each_row = np.arange(rows.size).repeat(len(SIDES))
    for column in (name for name in run.measurements if name not in rows.keys):
        among = found.at_scale if run.in_pixels(column) else used
        by_eye = eye_means(run.numbers(column), found.eyes, among, rows.size)
        ours[column] = number_column(group_means(by_eye.ravel(), each_row, rows.size))
    return _beside(rows.keys | shared_columns(run, rows), ours)


def _flow_table(found: Analysis) -> pa.Table:
    """Count the inputs of each step, and the participants whose last input it takes."""
    reasons, inputs = zip(*found.flow.counts(), strict=True)
    last, known = np.zeros(found.rows.size, np.intp), found.rows.of >= 0
    np.maximum.at(last, found.rows.of[known], found.flow.steps()[known])
    return pa.table(
        {
            "code": [reason.code for reason in reasons],
            "inputs": inputs,
            "rows": np.bincount(last, minlength=len(reasons)),
            "meaning": [reason.meaning for reason in reasons],
        }
    )


def _inputs_table(found: Analysis) -> pa.Table:
    """Return every input with its identifiers and its code."""
    run, rows = found.run, found.rows
    codes = pa.array([reason.code for reason in (*found.flow.reasons, USED)])
    places = pa.array(rows.of, mask=rows.of < 0)
    keys = {name: values.take(places) for name, values in rows.keys.items() if name != "input"}
    done = _beside(keys, {"input": run.table["input"], "code": codes.take(found.flow.steps())})
    if not run.waiting:
        return done
    waiting = pa.table({"input": run.waiting, "code": [NOT_DONE.code] * len(run.waiting)})
    return pa.concat_tables([done, waiting], promote_options="default")


def _beside(listed: Mapping[str, pa.Array], ours: Mapping[str, pa.Array]) -> pa.Table:
    """Join the user's columns and ours. One of theirs with a name of ours gets `list_` in front."""
    columns = dict(zip(list_headings(list(listed), ours), listed.values(), strict=True))
    return pa.table(columns | dict(ours))
