"""`jaxvessel segment`."""

import argparse
from contextlib import nullcontext
from typing import Any

from jaxvessel.cli.archive_options import add_archive_options, archive_keywords, finish
from jaxvessel.cli.command import add_command
from jaxvessel.cli.measure import add_scale_options

_OPTIONS = (
    "model",
    "probabilities",
    "overlays",
    "fov",
    "threshold",
    "stride",
    "precision",
    "batch_size",
)
_SCALES = ("pixel_size_um", "disc_diameter_um", "disc_fovea_um")
_OPTIONS_TO_MEASURE = ("measure", "av_model", "disc_model", *_SCALES)


def add_parser(commands: Any) -> None:
    """Add `segment` and its options to the commands."""
    summary = "find the vessels in fundus photographs"
    parser = add_command(commands, "segment", summary, run)
    add_archive_options(parser)
    add = parser.add_argument_group("segmenting").add_argument
    add(
        "--model",
        default="default",
        metavar="NAME|FILE",
        help="default, accurate, liskowski, som, or a file from `jaxvessel train`",
    )
    add("--probabilities", action="store_true", help="also write 8-bit probability maps")
    add("--overlays", action="store_true", help="also draw what was found on each photograph")
    add("--fov", metavar="FOLDER", help="field-of-view masks, named like the photographs")
    add("--threshold", type=float, metavar="P", help="cut at this probability, not the model's")
    add("--stride", type=int, metavar="PX", help="between the patches of liskowski (default: 1)")
    add(
        "--precision",
        choices=["int8", "float32", "bfloat16"],
        help="default: int8 on a CPU if the model is calibrated, bfloat16 on a GPU or TPU",
    )
    add("--batch-size", type=int, metavar="N", help="windows per call to the device")
    group = parser.add_argument_group("measuring")
    add = group.add_argument
    add(
        "--measure",
        action="store_true",
        help="also find arteries, veins and the disc, and add AVR, tortuosity, quality and more",
    )
    add_scale_options(group)
    group.add_argument(
        "--disc-fovea-um",
        type=float,
        metavar="UM",
        help="or assume this distance from the disc's centre to the fovea (about 4760 in adults)",
    )
    add("--av-model", metavar="FILE", help="your own artery and vein model")
    add("--disc-model", metavar="FILE", help="your own optic disc model")


def run(args: argparse.Namespace) -> int:
    """Segment the inputs, and return 1 if any failed."""
    from jaxvessel.fundus.task import segment_archive
    from jaxvessel.fundus.warm_up import compiling_ahead

    options = {name: getattr(args, name) for name in _OPTIONS + _OPTIONS_TO_MEASURE}
    options |= archive_keywords(args)
    with nullcontext() if args.ray else compiling_ahead():
        return finish(segment_archive(args.inputs, args.out, **options))
