"""`jaxvessel train`."""

import argparse
from typing import Any

from jaxvessel.cli.command import add_command

_OPTIONS = (
    *("labels", "recipe", "start_from", "datasets", "validation_share", "seed"),
    *("steps", "batch_size", "crop_px", "learning_rate", "teacher", "mirror"),
)


def add_parser(commands: Any) -> None:
    """Add `train` and its options to the commands."""
    parser = add_command(
        commands,
        "train",
        "train or fine-tune a model, for fundus photographs, OCT or any other images",
        run,
        description="Train on a folder of images, or on the train rows of an index. "
        "Run it again to resume.",
    )
    add = parser.add_argument
    add(
        "source",
        metavar="IMAGES|INDEX",
        help="a folder; or a table with the columns image, vessels and perhaps fov, dataset, split",
    )
    add("--labels", metavar="FOLDER", help="for a folder: label pictures named after its images")
    add("-o", "--out", required=True, metavar="MODEL", help="the model file to write")
    add(
        "--recipe",
        metavar="NAME",
        help="generic, for any images; choroid, for OCT; or for the fundus default (if left out), "
        "accurate, teacher, av, landmarks, disc (alone) or liskowski[-VARIANT]; or, with --from, "
        "robust",
    )
    add("--from", dest="start_from", metavar="NAME|FILE", help="fine-tune this model")
    add("--dataset", dest="datasets", action="append", metavar="NAME", help="use only these sets")
    add("--validation-share", type=float, metavar="S", help="images held back (default: 0.1)")
    add("--seed", type=int, metavar="N", help="default: 0")
    add("--quiet", action="store_true", help="show no progress bar")
    add = parser.add_argument_group("changing the recipe").add_argument
    add("--steps", type=int, metavar="N")
    add("--batch-size", type=int, metavar="N", help="crops in a step")
    add("--crop-px", type=int, metavar="N", help="the side of a crop")
    add("--learning-rate", type=float, metavar="RATE")
    add("--teacher", metavar="NAME|FILE", help="a fundus model to imitate; '' for none")
    add(
        "--no-mirror",
        dest="mirror",
        action="store_const",
        const=False,
        help="for generic: do not mirror or turn the images, as when left and right are classes",
    )


def run(args: argparse.Namespace) -> int:
    """Train a model and save it."""
    from jaxvessel.trainers import train

    given = {name: value for name in _OPTIONS if (value := getattr(args, name)) is not None}
    train(args.source, args.out, progress=not args.quiet, **given)
    print(f"Wrote {args.out}")
    return 0
