"""The pieces of the page. `tag` escapes all text, so a file's name can never become markup."""

import base64
from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

import numpy as np

_BINS = 32
_VOID = ("img", "input", "meta")


class Markup(str):
    """Text that is HTML already."""


def tag(name: str, /, *children: object, **attributes: object) -> Markup:
    """Return an element. In an attribute's name, `_` stands for `-` or is dropped at the end.

    >>> tag("p", "a < b", class_="quiet")
    '<p class="quiet">a &lt; b</p>'
    """
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(str(value))}"'
        for key, value in attributes.items()
    )
    inner = "".join(c if isinstance(c, Markup) else escape(str(c)) for c in children)
    return Markup(f"<{name}{written}>" + ("" if name in _VOID else f"{inner}</{name}>"))


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Markup:
    """Return a table with one row of headings."""
    head = tag("tr", *(tag("th", text) for text in header))
    return tag("table", head, *(tag("tr", *(tag("td", cell) for cell in row)) for row in rows))


def number(value: Any) -> str:
    """Format a cell, a number to three digits or in whole units from 1,000 up."""
    if value is None:
        return "empty"
    if isinstance(value, str | bool):
        return str(value)
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"


def share(count: int, total: int) -> str:
    """Format a count with its percentage, which is never rounded to none or to all.

    >>> share(1, 170_000)
    '1 (<0.1%)'
    """
    percent = 100 * count / max(total, 1)
    shown = "<0.1" if 0 < percent < 0.1 else ">99.9" if 99.9 < percent < 100 else f"{percent:.1f}"
    return f"{count:,} ({shown}%)" if count else "0"


def histogram(column: dict[str, Any], values: np.ndarray) -> Markup:
    """Return a column's card. `values` has at least one number, and NaN where a cell is empty."""
    known = values[~np.isnan(values)].astype(float)
    least, low, q1, median, q3, high, most = np.percentile(known, [0, 0.5, 25, 50, 75, 99.5, 100])
    # A few wild values would squeeze all the rest into one bar, so they join the end bars.
    if len(known) < 200 or low == high:
        low, high = least, most
    edges = np.linspace(low, high, _BINS + 1) if high > low else np.array([low, low])
    if column["kind"] == "int" and high > low:  # Equally many whole numbers in each bar
        step = np.ceil((np.ceil(high) - np.floor(low) + 1) / _BINS)
        edges = np.arange(np.floor(low), np.ceil(high) + step + 1, step)
    counts = np.histogram(known.clip(low, high), edges)[0]
    bars = []
    for n, count in enumerate(counts):
        height = round(max(60 * count / counts.max(), 1.5), 1)
        tip = tag("title", f"from {number(edges[n])}: {count:,}")
        if count:
            bars.append(tag("rect", tip, x=n + 0.05, y=60 - height, width=0.9, height=height))
    left = "≤ " * bool(least < low) + number(low)
    right = "≥ " * bool(most > high) + number(high)
    facts = f"median {number(median)}, quartiles {number(q1)} to {number(q3)}"
    facts += f", range {number(least)} to {number(most)}"
    if least == most:
        facts, left, right = f"always {number(least)}", "", ""
    if empty := len(values) - len(known):
        facts += f"; empty in {share(empty, len(values))}"
    box = {"viewBox": f"0 0 {len(counts)} 60", "preserveAspectRatio": "none"}
    return card(
        column,
        tag("svg", *bars, **box, role="img", aria_label=f"Histogram of {column['name']}"),
        tag("div", tag("span", left), tag("span", right), class_="axis"),
        tag("p", facts),
    )


def card(column: dict[str, Any], *body: Markup) -> Markup:
    """Return a box with a column's name and unit over `body`, and its meaning below."""
    title = tag("h3", column["name"], " ", tag("small", column["unit"]))
    return tag("div", title, *body, tag("p", column["meaning"], class_="quiet"), class_="card")


def figure(name: str, jpegs: Sequence[bytes], lines: Sequence[str]) -> Markup:
    """Return pictures on top of one another, which a hidden checkbox enlarges with no script."""
    images = [
        tag("img", src=f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}", alt=alt)
        for jpeg, alt in zip(jpegs, (name, f"{name}, with what was found"), strict=False)
    ]
    zoom = tag("input", type="checkbox", aria_label="Enlarge")
    caption = tag("figcaption", tag("b", name), *(tag("p", line) for line in lines if line))
    return tag("figure", tag("label", zoom, *images) if images else "", caption)
