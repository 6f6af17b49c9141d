"""Lays out the report."""

import os
from collections.abc import Iterator
from functools import partial
from importlib.resources import files
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from jaxvessel.archive import Result, not_done, read_record, read_results, storage
from jaxvessel.errors import UsageError
from jaxvessel.files import local_path, replace_file
from jaxvessel.parallel import ordered_map
from jaxvessel.report.flow import Extremes, extremes, flow_chart
from jaxvessel.report.html import Markup, card, figure, histogram, number, share, table, tag
from jaxvessel.report.pictures import thumbnails
from jaxvessel.report.preview import Preview, read_preview
from jaxvessel.report.survey import Survey, take_survey, top_folders, worst
from jaxvessel.study import Run, read_protocol, screen

MAX_PICTURES = 200
_MOST_ROWS = 30  # Of causes or of folders
_MOST_VALUES = 8  # Of one text column
_OPEN_CARDS = 16
_PICTURES_PER_EXTREME = 6  # Of a gallery's size, for each picture at either end of a measurement
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def write_report(
    out: str | os.PathLike[str],
    page: str | os.PathLike[str] | None = None,
    *,
    pictures: int = 12,
    worst_by: str | None = None,
    seed: int = 0,
) -> str:
    """Write the report on an output folder, even one that is still being filled.

    Args:
        out: The output folder or URL.
        page: A local file to write. By default `report.html` in `out`.
        pictures: How many inputs each gallery shows. With 0 the page holds no pictures.
        worst_by: The column whose lowest values are the worst. By default `quality`; where
            there is none, the worst are the inputs with the most unusual values.
        seed: Picks the random gallery.

    Returns:
        Where the page is.

    Example:
        >>> write_report("results")
        '...report.html'
    """
    if not 0 <= pictures <= MAX_PICTURES or seed < 0:
        raise UsageError(f"ask for 0 to {MAX_PICTURES} pictures, and a seed of 0 or more")
    if page is not None and local_path(page).suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"{page}: the report's name must end in .html")
    record, folder = read_record(out), storage.Folder(storage.locate(out))
    numeric = [column["name"] for column in record["columns"] if column["kind"] in ("float", "int")]
    if worst_by not in (None, *numeric):
        raise UsageError(f"{out} has no column of numbers named {worst_by!r}: see its columns.csv")
    by = worst_by or ("quality" if "quality" in numeric else None)
    protocol = read_protocol(folder, record)
    preview = read_preview(folder, [column["name"] for column in record["columns"]])
    survey = take_survey(read_results(out), record["columns"], protocol.screened_by())
    run = Run.of_cells(survey.cells, record, protocol, not_done(out, survey.cells["input"]))
    flow = screen(run)
    ends = extremes(run, flow, -(-pictures // _PICTURES_PER_EXTREME))
    has_flow = protocol.exclusions or protocol.main or run.waiting
    title = f"Report on {folder.location.rpartition('/')[2]}"
    about = f"jaxvessel {record['version']} {record['task']}, begun {record['created']}."
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        tag("style", Markup(files(__package__).joinpath("style.css").read_text())),
    )
    body = tag(
        "body",
        tag("h1", title),
        tag("p", about, class_="quiet"),
        _section("Flow", *flow_chart(run, flow)) if has_flow else "",
        *_counts(survey),
        *_failures(survey),
        tag("div", *_galleries(survey, preview, folder, ends, pictures, by, seed)),
        *_distributions(survey, record["columns"]),
        _section("Settings", table(["Setting", "Value"], record["settings"].items())),
    )
    content = f"<!doctype html>\n{tag('html', head, body, lang='en')}\n".encode(errors="replace")
    if page is None and folder.remote:
        folder.write("report.html", content)
        return folder.path("report.html")
    path = Path(page or folder.path("report.html"))
    replace_file(path, content)
    return str(path)


def _section(title: str, *body: object) -> Markup:
    return tag("section", tag("h2", title), *body, id=title.lower().replace(" ", "-"))


def _counts(survey: Survey) -> Iterator[Markup]:
    """Yield how many inputs are ok, failed and flagged, in all and by folder."""
    ok, failed = len(survey.names), survey.causes.total()
    counts = {"inputs": f"{ok + failed:,}", "ok": share(ok, ok + failed)}
    counts["failed"] = share(failed, ok + failed)
    if survey.flagged is not None:
        counts["ok but flagged"] = share(survey.flagged, ok + failed)
    yield tag(
        "div", *(tag("div", tag("b", n), what) for what, n in counts.items()), class_="counts"
    )
    # Top folders are often sites or cameras. One for each participant would say nothing.
    if 1 < len(folders := top_folders(survey)) <= _MOST_ROWS:
        kinds = ["failed"] if survey.flagged is None else ["failed", "flagged"]
        rows = []
        for name, tally in sorted(folders.items()):
            total = tally["ok"] + tally["failed"]
            rows.append([name or "(top)", f"{total:,}", *(share(tally[k], total) for k in kinds)])
        yield _section("By folder", table(["Folder", "Inputs", *map(str.title, kinds)], rows))


def _failures(survey: Survey) -> Iterator[Markup]:
    """Yield the commonest causes of failure, each with some of its inputs."""
    rows: list[list[object]] = []
    common = survey.causes.most_common(_MOST_ROWS)
    for cause, count in common:
        examples = [tag("li", tag("b", name), f": {why}") for name, why in survey.examples[cause]]
        if more := count - len(examples):
            examples.append(tag("li", f"and {more:,} more in results.csv"))
        rows.append([f"{count:,}", tag("details", tag("summary", cause), tag("ul", *examples))])
    if rest := survey.causes.total() - sum(count for _, count in common):
        rows.append([f"{rest:,}", "other causes, in results.csv"])
    yield _section("Failures", table(["Inputs", "Cause"], rows) if rows else tag("p", "None."))


def _galleries(
    survey: Survey,
    preview: Preview,
    folder: storage.Folder,
    ends: list[Extremes],
    count: int,
    by: str | None,
    seed: int,
) -> Iterator[Markup]:
    """Yield the pictures of the extremes, and `count` each of the worst, random and refused."""
    if not count:
        return
    ok = len(survey.names)
    drawn = np.random.default_rng(seed).choice(ok, min(count, ok), replace=False)
    # Of the failures, only those whose file decodes have anything to show.
    failed = [
        name for row in zip_longest(*survey.examples.values()) for name, _ in filter(None, row)
    ]
    lowest = worst(survey, count, by, preview.not_ranked)
    galleries: dict[str, list[tuple[str, str | None]]] = {
        "Worst": [(survey.names[place], column) for place, column in lowest],
        "Random": [(survey.names[place], by) for place in sorted(drawn)],
        "Refused": [(name, None) for name in failed[: 2 * count]],
    }
    wanted = {name for gallery in galleries.values() for name, _ in gallery}
    wanted |= {name for end in ends for name in (*end.lowest, *end.highest)}
    results = {r.name: r for r in read_results(folder.location) if r.name in wanted}
    draw = partial(thumbnails, preview, folder=folder)
    drawings = dict(zip(results, ordered_map(draw, results.values(), threads=4), strict=True))
    leads = {
        "Worst": f"Lowest {by} first." if by else "The most unusual values first.",
        "Random": f"Drawn from all that are ok, with seed {seed}.",
        "Refused": "Failed inputs that can be shown, blurred in case they carry a name.",
    }
    switch = tag("input", type="checkbox", id="overlays", checked="")
    hint = tag("small", f" {preview.legend} Click a picture to enlarge it.")
    yield tag("label", switch, " Show what was found.", hint, class_="switch")

    def shown(name: str, column: str | None, start: str = "") -> Markup:
        jpegs, note = drawings[name]
        return figure(name, jpegs, [*_caption(results[name], column, start), note])

    rows: list[Markup] = []
    for end in ends:
        sides = [(n, "Low: ") for n in end.lowest] + [(n, "High: ") for n in end.highest]
        figures = [shown(name, end.column, start) for name, start in sides if name in results]
        heading = tag("h3", end.label[:1].upper(), end.label[1:], " ", tag("small", end.note))
        rows += [heading, tag("div", *figures, class_="grid")]
    if rows:
        lead = "The lowest and highest of those that are usable. A mistake shows here first."
        yield _section("Extremes", tag("p", lead, class_="quiet"), *rows)
    for title, gallery in galleries.items():
        figures = [
            shown(name, column)
            for name, column in gallery
            if name in results and (drawings[name][0] or title != "Refused")
        ]
        if figures:
            grid = tag("div", *figures[:count], class_="grid")
            yield _section(title, tag("p", leads[title], class_="quiet"), grid)


def _caption(result: Result, column: str | None, start: str) -> list[str]:
    flags = [value for name, value in result.row.items() if name.endswith("flags") and value]
    value = f"{start}{column} {number(result.row[column])}" if column else ""
    return [result.reason, value, *(f"flagged: {text}" for text in flags)]


def _distributions(survey: Survey, columns: list[dict[str, Any]]) -> Iterator[Markup]:
    """Yield a histogram of each column of numbers, and the commonest values of the others."""
    cards, texts, empty = [], [], []
    for column in columns:
        name = column["name"]
        if name in survey.texts:
            common = survey.texts[name].most_common(_MOST_VALUES)
            rows = [(text, share(count, len(survey.names))) for text, count in common]
            if rest := len(survey.texts[name]) - len(common):
                rows.append((f"and {rest:,} other values", ""))
            texts.append(card(column, table(["Value", "Inputs"], rows)))
        elif name in survey.numbers and not np.isnan(survey.numbers[name]).all():
            cards.append(histogram(column, survey.numbers[name]))
        else:
            empty.append(name)
    body = [tag("div", *cards[:_OPEN_CARDS], class_="grid")]
    if folded := cards[_OPEN_CARDS:]:
        summary = tag("summary", f"More columns: {len(folded)}")
        body.append(tag("details", summary, tag("div", *folded, class_="grid")))
    if empty:
        summary = tag("summary", f"Columns that are empty throughout: {len(empty)}")
        body.append(tag("details", summary, tag("p", ", ".join(empty))))
    if survey.names:
        yield _section("Distributions", *body)
    if texts:
        yield _section("Flags and notes", tag("div", *texts, class_="grid"))
