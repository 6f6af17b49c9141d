"""`jaxvessel report`."""

import argparse
from typing import Any

from jaxvessel.cli.command import add_command


def add_parser(commands: Any) -> None:
    """Add `report` and its options to the commands."""
    summary = "write one offline HTML page that shows whether to trust an output folder"
    parser = add_command(commands, "report", summary, run)
    add = parser.add_argument
    add("out", metavar="OUT", help="an output folder or URL")
    add("-o", "--page", metavar="FILE.html", help="default: OUT/report.html")
    add(
        "--pictures", type=int, default=12, metavar="N", help="per gallery (default 12); 0 for none"
    )
    add("--worst-by", metavar="COLUMN", help="show this column's lowest values (default: quality)")
    add("--seed", type=int, default=0, metavar="N", help="picks the random gallery")


def run(args: argparse.Namespace) -> int:
    """Write the report, and print where it is."""
    from jaxvessel.report import write_report

    options = {name: getattr(args, name) for name in ("pictures", "worst_by", "seed")}
    print(write_report(args.out, args.page, **options))
    return 0
