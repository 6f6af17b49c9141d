"""Gives every input one code: the first reason for which it is left out, or that it is used."""

from collections.abc import Collection, Iterator

import numpy as np

from jaxvessel.archive.inputs.lists import NO_PATH
from jaxvessel.errors import UsageError
from jaxvessel.study.protocol import Reason
from jaxvessel.study.run import Run

NOT_DONE = Reason("not_done", "not yet processed, as the run has not finished")
WITHDRAWN = Reason("withdrawn", "taken off the list")
OUTDATED = Reason("edit_not_measured", "edited since it was measured")
USED = Reason("used", "used")
_FAILURES = (
    Reason("no_file", "no file was listed", {"reason": f"^{NO_PATH}"}),
    Reason("missing_file", "file not found", {"reason": "^cannot be read: no such file"}),
    Reason("failed", "could not be read or processed"),
)


class Flow:
    """The steps by which a run's inputs are left out, in order.

    Attributes:
        reasons: One for each step. The first is for the inputs that have no row yet.
        remaining: bool (rows,), true for those that no step has left out.
    """

    def __init__(self, run: Run) -> None:
        self.reasons, self.remaining = [NOT_DONE], np.ones(len(run), bool)
        self._steps, self._waiting = np.zeros(len(run), np.intp), len(run.waiting)

    def leave_out(self, reason: Reason, where: np.ndarray) -> None:
        """Leave out those remaining rows for which `where` holds. A code has only one step."""
        codes = [known.code for known in self.reasons]
        if reason.code not in codes:
            self.reasons.append(reason)
        self._steps[self.remaining & where] = [*codes, reason.code].index(reason.code)
        self.remaining = self.remaining & ~where

    def steps(self) -> np.ndarray:
        """Return each row's place in `reasons`. One that remains has the place after the last."""
        return np.where(self.remaining, len(self.reasons), self._steps)

    def counts(self) -> list[tuple[Reason, int]]:
        """Return every reason, and `USED` last, with its number of inputs."""
        counts = np.bincount(self.steps(), minlength=len(self.reasons) + 1)
        return list(zip([*self.reasons, USED], [self._waiting, *counts[1:].tolist()], strict=True))


def screen(run: Run, flow: Flow | None = None, keep: Collection[str] = ()) -> Flow:
    """Leave out the inputs that failed and those that the protocol excludes, but for `keep`."""
    flow, codes = flow or Flow(run), [reason.code for reason in run.protocol.exclusions]
    if unknown := [code for code in keep if code not in (*codes, WITHDRAWN.code)]:
        choices = ", ".join(dict.fromkeys(codes)) or "none"
        raise UsageError(f"{unknown[0]!r} is no exclusion of these results, which have {choices}")
    failed = run.matches({"status": "failed"})
    for reason in (*run.protocol.failures, *_FAILURES):
        flow.leave_out(reason, failed & run.matches(reason.when))
    if run.outdated:
        flow.leave_out(OUTDATED, run.is_named(run.outdated))
    for reason in run.protocol.exclusions:
        if reason.code not in keep:
            flow.leave_out(reason, run.matches(reason.when))
    return flow


def why_empty(run: Run, column: str) -> Iterator[tuple[Reason, np.ndarray]]:
    """Yield each reason for which a column of numbers may be empty, with the rows that have it."""
    empty = np.isnan(run.numbers(column))
    declared = next((m.reasons for m in run.protocol.main if column in m.columns), ())
    for reason in (*declared, Reason(f"no_{column}", f"no value of {column}")):
        yield reason, (where := empty & run.matches(reason.when))
        empty = empty & ~where


def missing_values(run: Run, column: str, among: np.ndarray) -> list[tuple[Reason, int]]:
    """Count, by their reason, those of some rows in which a column is empty."""
    flow = Flow(run)
    for reason, where in why_empty(run, column):
        flow.leave_out(reason, where & among)
    return [(reason, count) for reason, count in flow.counts()[1:-1] if count]
