"""Takes a run's inputs through every step of a study, down to those that are used."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from jaxvessel.errors import UsageError
from jaxvessel.study.flow import WITHDRAWN, Flow, screen, why_empty
from jaxvessel.study.participants import (
    SIDES,
    Participants,
    group_inputs,
    named_column,
    read_sides,
    selected,
)
from jaxvessel.study.protocol import Reason
from jaxvessel.study.rule import Rule, at_scale_of_best, duplicates, rank_inputs
from jaxvessel.study.run import Run

NOT_CHOSEN = Reason("not_chosen", "usable, but not chosen by the rule for eyes and repeats")
_NOT_SELECTED = Reason("not_selected", "outside the selection from the list")
_NO_IDENTIFIER = Reason("no_identifier", "no identifier")
_OTHER_KIND = Reason("other_kind", "not of the kind selected")
_DUPLICATE = Reason("duplicate", "the same as another of that eye")


@dataclass(frozen=True)
class Request:
    """The options of `write_summary` that shape the rows."""

    by: Sequence[str]
    rule: Rule
    only: Mapping[str, Sequence[str]]
    require: Sequence[str]
    keep: Sequence[str]


@dataclass(frozen=True)
class Analysis:
    """What became of each of a run's inputs. Those that remain in `flow` are used.

    Attributes:
        request: With the columns' names as the results spell them.
        eyes: (inputs,): a number for each input's eye, from its row and its place in `SIDES`.
        usable: bool (inputs,): those from which the rule chose.
        at_scale: bool (inputs,): those used for lengths in pixels.
    """

    run: Run
    request: Request
    rows: Participants
    flow: Flow
    eyes: np.ndarray
    usable: np.ndarray
    at_scale: np.ndarray


def analyse(run: Run, request: Request) -> Analysis:
    """Group a run's inputs, leave out those that are not wanted, and choose among the rest."""
    request = _with_columns(run, request)
    flow = Flow(run)
    if run.withdrawn and WITHDRAWN.code not in request.keep:
        flow.leave_out(WITHDRAWN, run.is_named(run.withdrawn))
    # What the list says is known even of a file that failed, and what was measured is not.
    listed = {column: v for column, v in request.only.items() if column not in run.columns}
    if listed:
        flow.leave_out(_NOT_SELECTED, ~selected(run, listed))
    rows = group_inputs(run, request.by, flow.remaining)
    screen(run, flow, request.keep)
    flow.leave_out(_NO_IDENTIFIER, rows.of < 0)
    if measured := {column: v for column, v in request.only.items() if column in run.columns}:
        flow.leave_out(_OTHER_KIND, ~selected(run, measured))
    for column in request.require:
        for reason, where in why_empty(run, column):
            flow.leave_out(reason, where)
    eyes, ranks = rows.of * len(SIDES) + read_sides(run), rank_inputs(run)
    flow.leave_out(_DUPLICATE, duplicates(run, eyes, flow.remaining))
    usable = flow.remaining
    flow.leave_out(NOT_CHOSEN, ~request.rule.choose(eyes, ranks, usable))
    at_scale = at_scale_of_best(run, rows.of, ranks, flow.remaining)
    return Analysis(run, request, rows, flow, eyes, usable, at_scale)


def _with_columns(run: Run, request: Request) -> Request:
    """Return a request with its columns spelt as in the results, or raise if it cannot be met."""
    if not request.by:
        raise UsageError("--by needs the column that identifies a participant")
    by = [part for name in request.by for part in ([name] if name in run else name.split(","))]
    require = [named_column(run, name, "--require") for name in request.require]
    if other := [column for column in require if column not in run.measurements]:
        raise UsageError(f"--require: {other[0]} is not a measurement; see columns.csv")
    rule, ranked = request.rule, run.protocol.rank_column in run.columns
    if "best" in (rule.eyes, rule.repeats) and not ranked:
        raise UsageError(f"these results have no {run.protocol.rank_column} to tell the best by")
    if rule.eyes not in ("mean", "best") and (read_sides(run) == SIDES.index(None)).all():
        raise UsageError(
            f"--eyes {rule.eyes}: no input's eye is known. Give the list a column named eye."
        )
    return replace(
        request,
        by=list(dict.fromkeys(named_column(run, name, "--by") for name in by)),
        only={named_column(run, name, "--only"): values for name, values in request.only.items()},
        require=require,
    )
