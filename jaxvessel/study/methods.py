"""Writes `methods.md`: a paragraph for a paper, and the tables behind it."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from jaxvessel import __version__
from jaxvessel.io.tables import markdown
from jaxvessel.study.agreement import COMPARISONS, scales_differ
from jaxvessel.study.analysis import NOT_CHOSEN, Analysis
from jaxvessel.study.flow import missing_values
from jaxvessel.study.participants import SIDES
from jaxvessel.study.rule import EYES, REPEATS

Records = Sequence[dict[str, Any]]

_SHROUT = (
    "Shrout PE, Fleiss JL. Intraclass correlations: uses in assessing rater reliability. "
    "Psychol Bull 1979;86(2):420-428."
)
_MARKUP = re.compile(r"[\\`*\[\]<>|&]|(?<![^\W_])_|_(?![^\W_])")
_QUOTED = 3  # main measurements whose agreement the paragraph gives; a table has the rest


def write_methods(found: Analysis, summary: pa.Table, flow: pa.Table, agreed: Records) -> str:
    """Return the Markdown that says how this summary was made."""
    run, steps = found.run, flow.to_pylist()
    agreed = [each for each in agreed if each["column"] in run.main and not math.isnan(each["icc"])]
    sentences = [
        *_processing(found),
        *_exclusions(found, steps),
        *_rule(found, steps),
        *_agreement(found, agreed),
    ]
    software = f"The jaxvessel authors. jaxvessel, version {run.record['version']}. Software."
    references = sorted({*run.protocol.references, *([_SHROUT] if agreed else []), software})
    sections = {
        "References": "\n".join(f"{n}. {_plain(text)}" for n, text in enumerate(references, 1)),
        "Flow": _flow_table(found, steps),
        "Main measurements": _measurement_table(found, summary),
        "Agreement": _agreement_table(found, agreed),
        "This run": _run_table(found),
    }
    parts = ["# Methods", _plain(" ".join(filter(None, sentences)))]
    if run.waiting or run.outdated:
        why = "the run has not finished" if run.waiting else "some edits have not been measured"
        parts.insert(1, f"**Provisional: {why}.**")
    parts += [f"## {title}\n\n{body}" for title, body in sections.items() if body]
    return "\n\n".join(parts) + "\n"


def _processing(found: Analysis) -> Iterator[str]:
    """Yield the sentences on the software, its methods and any corrections."""
    run, used = found.run, found.flow.remaining
    noun = run.protocol.noun
    yield f"{noun.capitalize()}s were analysed with jaxvessel {run.record['version']}."
    yield run.protocol.methods
    for tally in run.protocol.tallies:
        texts = run.texts(tally.column)
        counts = np.bincount(texts.places[used], minlength=len(texts.values))
        items = [
            f"{tally.wording.get(value, value)} ({_count(count, noun)})"
            for count, value in sorted(zip(counts.tolist(), texts.values, strict=True))[::-1]
            if count and value
        ]
        if items:
            yield f"{tally.start} {_series(items)}."
    if corrected := int((used & run.matches({run.protocol.corrected_column: "true"})).sum()):
        yield f"The segmentation of {_count(corrected, noun)} was corrected by hand."


def _exclusions(found: Analysis, steps: Records) -> Iterator[str]:
    """Yield the sentences on which inputs were left out, given the rows of the flow."""
    request, noun = found.request, found.run.protocol.noun
    if request.only:
        wanted = [f"{name} was {' or '.join(values)}" for name, values in request.only.items()]
        yield f"{noun.capitalize()}s were selected if {_series(wanted)}."
    if request.require:
        labels = {name: each.label for each in found.run.protocol.main for name in each.columns}
        required = [labels.get(column, column) for column in request.require]
        yield f"{noun.capitalize()}s had to have a value of {_series(required)}."
    if kept := {r.meaning: None for r in found.run.protocol.exclusions if r.code in request.keep}:
        yield f"Those that were {' or '.join(kept)} were kept."
    total, usable = sum(step["inputs"] for step in steps), int(found.usable.sum())
    lost = [s for s in steps[:-1] if s["inputs"] and s["code"] != NOT_CHOSEN.code]
    causes = "; ".join(f"{step['meaning']}: {step['inputs']:,}" for step in lost)
    excluded = f"{total - usable:,} {'was' if total - usable == 1 else 'were'} excluded ({causes})"
    yield f"Of {_count(total, noun)}, {excluded if lost else 'none was excluded'}."


def _rule(found: Analysis, steps: Records) -> Iterator[str]:
    """Yield the sentences on how eyes and repeats became one row."""
    run, rule, used = found.run, found.request.rule, found.flow.remaining
    noun, by = run.protocol.noun, _series(found.request.by)
    stated = f"{REPEATS[rule.repeats]}; then {EYES[rule.eyes]}".format(noun=noun)
    yield f"For each {by}, {stated}."
    if "best" in (rule.eyes, rule.repeats):
        first = "a corrected one, or else " * (run.protocol.corrected_column in run)
        yield f"The best {noun} was {first}that with the highest {run.protocol.rank_column}."
    if unknown := int((used & (found.eyes % len(SIDES) == SIDES.index(None))).sum()):
        yield f"{noun.capitalize()}s whose eye was not known ({unknown:,}) counted as one more eye."
    if "mean" in (rule.eyes, rule.repeats):
        yield f"Each mean, of ratios too, was taken over the {noun}s that had the value."
    if scales_differ(run, used):
        yield (
            f"The {noun}s differed in scale, so lengths in pixels were taken at the scale of "
            "each row's best one, and cannot be compared between cameras."
        )
    rows = "identifiers" if len(found.request.by) == 1 else f"combinations of {by}"
    yield (
        f"This gave results for {steps[-1]['rows']:,} of the {found.rows.size:,} {rows}, "
        f"from {_count(steps[-1]['inputs'], noun)}."
    )


def _agreement(found: Analysis, agreed: Records) -> Iterator[str]:
    """Yield the sentences on the agreement of the first few main measurements."""
    run = found.run
    if agreed:
        yield (
            "Agreement is given as the one-way intraclass correlation of a single measurement "
            "(ICC; Shrout and Fleiss 1979) with its 95% confidence interval, and the pooled "
            "within-subject coefficient of variation (CV)."
        )
    for comparison, between in COMPARISONS.items():
        results = [each for each in agreed if each["comparison"] == comparison][:_QUOTED]
        items = [
            f"{each['icc']:.2f} for {run.main[each['column']].label} "
            f"({_interval(each)}; CV {_percent(each['cv'])}; n = {each['subjects']:,})"
            for each in results
        ]
        if items:
            yield f"Between {between.format(noun=run.protocol.noun)}, ICC was {_series(items)}."


def _flow_table(found: Analysis, steps: Records) -> str:
    header = ["Code", "Meaning", f"{found.run.protocol.noun.capitalize()}s", "Rows of the summary"]
    rows = [[s["code"], s["meaning"], s["inputs"], s["rows"]] for s in steps if s["inputs"]]
    total = ["", "in all", sum(step["inputs"] for step in steps), found.rows.size]
    return _table(header, [*rows, total])


def _measurement_table(found: Analysis, summary: pa.Table) -> str:
    run, rows = found.run, []
    for column, measure in run.main.items():
        values = summary[column].drop_null().to_numpy() if column not in found.rows.keys else []
        spread = "{1:.4g} ({0:.4g} to {2:.4g})"
        if run.in_pixels(column) and scales_differ(run, found.flow.remaining):
            spread = "scales differ"
        gaps = missing_values(run, column, found.flow.remaining)
        rows.append(
            [
                *(measure.label, column, run.columns[column]["unit"], len(values)),
                spread.format(*np.percentile(values, [25, 50, 75])) if len(values) else "",
                "; ".join(f"{reason.code}: {count:,}" for reason, count in gaps),
                run.columns[column]["meaning"],
            ]
        )
    lacking = f"Used {run.protocol.noun}s without it"
    header = ["Measurement", "Column", "Unit", "Rows", "Median (quartiles)", lacking, "Definition"]
    return _table(header, rows)


def _agreement_table(found: Analysis, agreed: Records) -> str:
    rows = [
        [
            COMPARISONS[each["comparison"]].format(noun=found.run.protocol.noun),
            *(each["column"], each["subjects"], f"{each['icc']:.2f} ({_interval(each)})"),
            *(f"{each['within_sd']:.3g}", _percent(each["cv"])),
        ]
        for each in agreed
    ]
    return _table(["Between", "Column", "n", "ICC (95% CI)", "Within-subject SD", "CV"], rows)


def _run_table(found: Analysis) -> str:
    record, request = found.run.record, found.request
    facts = {
        "made by": f"jaxvessel {record['version']} {record['task']}",
        "begun": record.get("created"),
        "run": record["id"],
        **record["settings"],
        "summarised by": f"jaxvessel {__version__}",
        "--by": ", ".join(request.by),
        "--eyes": request.rule.eyes,
        "--repeats": request.rule.repeats,
        "--only": ", ".join(f"{name}={v}" for name, each in request.only.items() for v in each),
        "--require": ", ".join(request.require),
        "--keep": ", ".join(request.keep),
    }
    return _table(
        ["Setting", "Value"], [[k, str(v)] for k, v in facts.items() if v not in (None, "")]
    )


def _table(header: list[str], rows: Sequence[Sequence[Any]]) -> str:
    cells = [[f"{c:,}" if isinstance(c, int) else _plain(c) for c in row] for row in rows]
    return markdown(header, cells) if rows else ""


def _plain(text: str) -> str:
    """Keep text, such as the name of a list's column, from being read as markup."""
    return _MARKUP.sub(r"\\\g<0>", " ".join(text.split()))


def _series(items: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))


def _count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _interval(result: dict[str, Any]) -> str:
    return f"{result['icc_low']:.2f} to {result['icc_high']:.2f}"


def _percent(share: float) -> str:
    return "not defined" if math.isnan(share) else f"{share:.1%}"
