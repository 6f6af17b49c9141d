"""`jaxvessel measure`."""

import argparse
from typing import Any

from jaxvessel.cli.archive_options import add_archive_options, archive_keywords, finish
from jaxvessel.cli.command import add_command

_OPTIONS = ("disc", "fov", "vessels", "pixel_size_um", "disc_diameter_um")


def add_parser(commands: Any) -> None:
    """Add `measure` and its options to the commands."""
    parser = add_command(
        commands,
        "measure",
        "measure vessel masks that you made or corrected",
        run,
        description="Measure vessel masks: white on black, or arteries red, veins blue and "
        "crossings green. INPUT may be an output folder of `jaxvessel segment`. "
        "For photographs, use `jaxvessel segment --measure`.",
    )
    add_archive_options(parser)
    group = parser.add_argument_group("measuring")
    add = group.add_argument
    add("--disc", metavar="FOLDER", help="optic disc masks named like the inputs; AVR needs them")
    add("--fov", metavar="FOLDER", help="field-of-view masks; without, the whole frame is retina")
    add("--vessels", metavar="FOLDER", help="masks of all vessels, if the inputs show only some")
    add_scale_options(group)


def add_scale_options(group: Any) -> None:
    """Add the options that give lengths in microns, which `segment` has too."""
    group.add_argument(
        "--pixel-size-um",
        type=float,
        metavar="UM",
        help="microns of retina per pixel; a list's pixel_size_um column overrides it",
    )
    group.add_argument(
        "--disc-diameter-um",
        type=float,
        metavar="UM",
        help="where no pixel size is known, assume a disc this wide (1800 is usual)",
    )


def run(args: argparse.Namespace) -> int:
    """Measure the masks, and return 1 if any failed."""
    from jaxvessel.fundus.measure.task import measure_archive

    options = {name: getattr(args, name) for name in _OPTIONS} | archive_keywords(args)
    return finish(measure_archive(args.inputs, args.out, **options))
