"""`jaxvessel demo`."""

import argparse
from pathlib import Path
from typing import Any


def add_parser(commands: Any) -> None:
    summary = "segment a sample photograph"
    parser = commands.add_parser("demo", help=summary, description=summary.capitalize() + ".")
    parser.add_argument("-o", "--out", default="demo", help="the output folder (default: demo)")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from jaxvessel.fundus.demo import demo

    summary = demo(args.out)
    print(summary)
    if summary.failed:
        return 1
    for kind in ("masks", "overlays"):
        print(f"See {Path(args.out, kind, 'retina.jpg.png')}")
    return 0
