"""`jaxvessel summary`."""

import argparse
from typing import Any

from jaxvessel.cli.command import add_command


def add_parser(commands: Any) -> None:
    """Add `summary` and its options to the commands."""
    summary = "write one row for each participant, the flow of exclusions and the methods"
    parser = add_command(commands, "summary", summary, run)
    add = parser.add_argument
    add("out", metavar="OUT", help="an output folder or URL")
    add(
        "--by",
        action="extend",
        nargs="+",
        required=True,
        metavar="COLUMN",
        help="the list's columns that identify a row, as in: participant visit. "
        "`folder` stands for the folder that each input lies in",
    )
    add(
        "--eyes",
        default="mean",
        choices=["mean", "best", "right", "left", "right-only", "left-only"],
        help="default: the mean of both. right and left fall back on the other eye",
    )
    add(
        "--repeats",
        default="mean",
        choices=["mean", "best"],
        help="what to take of several inputs of one eye (default: mean)",
    )
    many: dict[str, Any] = {"action": "append", "default": []}
    add(
        "--only",
        **many,
        type=_condition,
        metavar="COLUMN=VALUE",
        help="take only such inputs, as in centring=macula (may be repeated)",
    )
    add("--require", **many, metavar="COLUMN", help="exclude inputs that lack this measurement")
    add("--keep", **many, metavar="CODE", help="do not exclude for this reason, such as blurred")
    add("--xlsx", action="store_true", help="also write summary.xlsx, which keeps leading zeros")
    add("-o", "--to", metavar="FOLDER", help="where to write (default: OUT)")


def run(args: argparse.Namespace) -> int:
    """Write the summary, and return 1 if it is provisional."""
    from jaxvessel.study import write_summary

    only: dict[str, list[str]] = {}
    for column, value in args.only:
        only.setdefault(column, []).append(value)
    names = ("eyes", "repeats", "require", "keep", "to", "xlsx")
    summary = write_summary(args.out, args.by, only=only, **{n: getattr(args, n) for n in names})
    print(summary)
    return 1 if summary.not_done else 0


def _condition(text: str) -> tuple[str, str]:
    column, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected COLUMN=VALUE, such as visit=1, not {text!r}")
    return column, value
