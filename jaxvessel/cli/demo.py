"""`jaxvessel demo`."""

import argparse
from pathlib import Path
from typing import Any

from jaxvessel.cli.command import add_command


def add_parser(commands: Any) -> None:
    """Add `demo` and its options to the commands."""
    summary = "segment a sample photograph"
    parser = add_command(commands, "demo", summary, run)
    parser.add_argument("-o", "--out", default="demo", help="the output folder (default: demo)")


def run(args: argparse.Namespace) -> int:
    """Segment the sample photograph, and print where its pictures are."""
    from jaxvessel.fundus.demo import demo

    summary = demo(args.out)
    print(summary)
    if summary.failed:
        return 1
    for kind in ("masks", "overlays"):
        print(f"See {Path(args.out, kind, 'retina.jpg.png')}")
    return 0
