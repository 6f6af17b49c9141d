"""The flow from inputs to usable ones, and the extremes of the main measurements."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxvessel.report.html import Markup, number, share, table, tag
from jaxvessel.study import Flow, Run, missing_values, scales_differ


class Extremes(NamedTuple):
    """The names of the inputs at both ends of one measurement, in rising order."""

    label: str
    column: str
    note: str
    lowest: list[str]
    highest: list[str]


def flow_chart(run: Run, flow: Flow) -> Iterator[Markup]:
    """Yield the exclusions, and then a table of the values that the usable inputs have."""
    *steps, (_, usable) = flow.counts()
    total, noun = usable + sum(count for _, count in steps), run.protocol.noun
    lost = [
        tag("li", tag("b", f"{count:,}"), f" {reason.meaning} ", tag("small", reason.code))
        for reason, count in steps
        if count
    ]
    corrected = int((flow.remaining & run.matches({run.protocol.corrected_column: "true"})).sum())
    of_which = f", of which {corrected:,} corrected" if corrected else ""
    yield tag(
        "div",
        tag("p", tag("b", f"{total:,}"), f" {noun}{'s' * (total != 1)}"),
        tag("ul", *lost),
        tag("p", tag("b", share(usable, total)), f" usable{of_which}"),
        class_="flow",
    )
    rows = []
    for column, measure in run.main.items():
        values = run.numbers(column)[flow.remaining]
        gaps = missing_values(run, column, flow.remaining)
        values = values[~np.isnan(values)]
        median = number(np.median(values)) if len(values) else ""
        if run.in_pixels(column) and scales_differ(run, flow.remaining):
            median = "scales differ"
        why = "; ".join(f"{reason.meaning}: {count:,}" for reason, count in gaps)
        name = tag("span", measure.label, " ", tag("small", column))
        rows.append([name, share(len(values), usable), median, why])
    if rows:
        yield table(["Measurement", "Usable with a value", "Median", "Without one"], rows)


def extremes(run: Run, flow: Flow, count: int) -> list[Extremes]:
    """Return up to `count` usable inputs from each end of every main measurement."""
    found = []
    for column, measure in run.main.items():
        values, note = run.numbers(column), ""
        if run.in_pixels(column):  # or the ends would only be the coarsest and the finest camera
            scale = run.protocol.scale_column
            values, note = values / run.numbers(scale), f"ranked relative to {scale}"
        places = np.flatnonzero(flow.remaining & ~np.isnan(values))
        if each := min(count, len(places) // 2):
            order = places[values[places].argsort(kind="stable")]
            names = run.table["input"].take(np.append(order[:each], order[-each:])).to_pylist()
            found.append(Extremes(measure.label, column, note, names[:each], names[each:]))
    return found
