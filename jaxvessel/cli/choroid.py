"""`jaxvessel choroid`."""

import argparse
from typing import Any

from jaxvessel.cli.archive_options import add_archive_options, archive_keywords, finish
from jaxvessel.cli.command import add_command

_OPTIONS = ("spacing_um", "slices", "pattern", "eye", "first_scan", "fovea", "series")
_METHOD_OPTIONS = ("method", "model", "without", "min_coverage", "overlays")


def add_parser(commands: Any) -> None:
    """Add `choroid` and its options to the commands."""
    summary = "find and measure the choroid in OCT scans"
    parser = add_command(commands, "choroid", summary, run)
    add_archive_options(parser)
    add = parser.add_argument_group("what the files do not say").add_argument
    add(
        "--spacing-um",
        type=float,
        nargs="+",
        metavar="UM",
        help="AXIAL LATERAL [BETWEEN_SCANS]; outranks the file's. With neither, results are pixels",
    )
    add(
        "--slices",
        action=argparse.BooleanOptionalAction,
        help="a folder's numbered pictures are one volume (default: if BETWEEN_SCANS is given)",
    )
    add(
        "--pattern",
        metavar="NAME",
        help="line, circle, radial or raster; only a raster has a volume",
    )
    add("--eye", metavar="L|R", help="tells nasal from temporal on the ETDRS grid")
    add("--first-scan", metavar="superior|inferior", help="where a raster of level B-scans begins")
    add(
        "--fovea",
        type=float,
        nargs="+",
        metavar="N",
        help="COLUMN [SCAN], from 0 (default: the pit that is found in each scan)",
    )
    add(
        "--series", type=int, metavar="N", help="which scan of an E2E file that has several, from 0"
    )
    add = parser.add_argument_group("method and outputs").add_argument
    add(
        "--method",
        metavar="NAME",
        help="network (the default), or vupparaboina: the filters after Vupparaboina et al.",
    )
    add("--model", default="choroid", metavar="FILE", help="a network that you have trained")
    add(
        "--without",
        action="append",
        default=[],
        metavar="STAGE",
        help="switch off neighbours; or hessian, voting or ssim, which choose vupparaboina",
    )
    add(
        "--min-coverage",
        type=float,
        default=0.75,
        metavar="SHARE",
        help="leave a value empty if less of its region could be measured (default: 0.75)",
    )
    add("--overlays", action="store_true", help="draw every B-scan of a volume, not only one")


def run(args: argparse.Namespace) -> int:
    """Measure the scans, and return 1 if any failed."""
    from jaxvessel.choroid import choroid_archive

    options = {name: getattr(args, name) for name in _OPTIONS + _METHOD_OPTIONS}
    return finish(choroid_archive(args.inputs, args.out, **options, **archive_keywords(args)))
