"""`jaxvessel em train | segment | rethreshold | evaluate`."""

import argparse
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from jaxvessel.cli.archive_options import add_archive_options, archive_keywords, finish
from jaxvessel.errors import UsageError
from jaxvessel.files import local_path

_ROLES = {
    "raw": "grey values",
    "boundary": "probability of a cell boundary",
    "affinities": "(3, z, y, x), with 1 for the same neuron as the voxel before",
    "mito": "probability of a mitochondrion",
    "fragments": "an over-segmentation",
    "neurons": "the true labels, with 0 for unlabelled",
    "mitochondria": "their true mask, for a network to learn",
}
_VOLUME = "an HDF5 file, a TIFF stack or a Zarr store"


def add_parser(commands: Any) -> None:
    """Add `em`, with its four commands, to the commands."""
    summary = "segment neurons in electron microscopy"
    parser = commands.add_parser("em", help=summary, description=summary)
    actions = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    train = actions.add_parser("train", help="train a model on labelled volumes")
    train.add_argument("volumes", nargs="+", metavar="VOLUME", help=_VOLUME)
    train.add_argument("-o", "--out", required=True, type=Path, metavar="MODEL", help="the file")
    train.add_argument("--overwrite", action="store_true", help="replace MODEL if it exists")
    train.add_argument("--seed", type=int, default=0)
    merging = _add_shared(train, "chosen on held-out data", "standard")
    merging.add_argument(
        "--epochs", type=int, metavar="N", help="0: mean boundary, 1: flat, more: GALA (default: 4)"
    )
    network = train.add_argument_group("the network, which is trained if there is no boundary")
    network.add_argument("--steps", type=int, metavar="N", help="for each network (default: 2000)")
    network.add_argument("--isotropic", action="store_true", help="voxels are cubes, as in FIB-SEM")
    network.add_argument(
        "--pixels-from", nargs="+", default=[], metavar="VOLUME", help="train it on these alone"
    )
    network.add_argument("--network", metavar="MODEL", help="take it from this model instead")
    train.set_defaults(run=_train)

    segment = actions.add_parser("segment", help="label the neurons in volumes or sections")
    add_archive_options(segment)
    _add_model(segment)
    segment.add_argument(
        "--keep", action="store_true", help="also store computed probabilities and fragments"
    )
    _add_format(segment)
    large = segment.add_argument_group("large volumes")
    large.add_argument(
        "--block",
        type=int,
        nargs="+",
        metavar="N",
        help="the sides of a block, as N or Z Y X; with --ray, blocks are spread over the cluster",
    )
    large.add_argument("--scratch", metavar="FOLDER", help="for the work in progress")
    segment.set_defaults(run=_segment)

    again = actions.add_parser(
        "rethreshold",
        help="cut saved merge histories at another threshold",
        description="Cut saved merge histories at another threshold. INPUT is the folder "
        "history/ of an earlier `em segment`, or files from it.",
    )
    add_archive_options(again)
    again.add_argument(
        "--threshold", type=float, required=True, help="merge edges that score at most this"
    )
    _add_format(again)
    again.set_defaults(run=_rethreshold)

    evaluate = actions.add_parser("evaluate", help="score a model at every threshold, with plots")
    evaluate.add_argument("volumes", nargs="+", metavar="VOLUME", help=_VOLUME)
    evaluate.add_argument("-o", "--out", required=True, help="a folder for the table and plots")
    _add_model(evaluate)
    evaluate.set_defaults(run=_evaluate)


def _add_format(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--format",
        choices=("hdf5", "ome-zarr"),
        default="hdf5",
        help="of the segments; napari and Neuroglancer open OME-Zarr (default: hdf5)",
    )


def _add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model",
        required=True,
        metavar="NAME|FILE",
        help="a trained model, 'fibsem', or 'mean', which merges by mean boundary or affinity",
    )
    _add_shared(parser, "the model's", "the model's")


def _add_shared(parser: argparse.ArgumentParser, default: str, order: str) -> Any:
    """Add the options of training and of segmenting alike, and return the group on merging.

    The help gives `order` as the default of --order, and `default` as that of the others.
    """
    parser.add_argument(
        "--2d", dest="axes", action="store_const", const=2, help="take each section on its own"
    )
    arrays = parser.add_argument_group(
        "arrays",
        "Each is looked for under its own name, and a TIFF is raw. SOURCE is another KEY, "
        "FILE[:KEY], FOLDER/[:KEY] for the file of the same name there, '.' for the input's "
        "one array, or 'none'.",
    )
    for role, meaning in _ROLES.items():
        arrays.add_argument(f"--{role}", metavar="SOURCE", help=meaning)
    switch = argparse.BooleanOptionalAction
    arrays.add_argument(
        "--voxel-size",
        type=float,
        nargs=3,
        metavar=("Z", "Y", "X"),
        help="in nanometres (default: the file's, then the model's, then cubes)",
    )
    arrays.add_argument(
        "--inverted",
        action=switch,
        help="boundary is high inside cells, affinities are high at membranes, or a network's raw "
        "data is a negative (default: refuse if it looks so)",
    )
    merging = parser.add_argument_group("merging")
    merging.add_argument(
        "--threshold", type=float, help=f"merge edges that score at most this (default: {default})"
    )
    merging.add_argument(
        "--order", choices=("delayed", "standard", "parked"), help=f"default: {order}"
    )
    merging.add_argument(
        "--context", action=switch, help=f"absorb mitochondria last (default: {default})"
    )
    merging.add_argument(
        "--inclusions",
        action=switch,
        help="merge what one segment encloses (default: for trained models in 3D)",
    )
    return merging


def _given(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Return those of the named options that the user gave."""
    return {name: value for name in names if (value := getattr(args, name)) is not None}


def _open(paths: list[str], args: argparse.Namespace, stack: ExitStack) -> list[Any]:
    from jaxvessel.em.files import open_volume

    sources, options = _given(args, *_ROLES), _given(args, "voxel_size", "inverted")
    return [stack.enter_context(open_volume(path, sources, **options)) for path in paths]


def _model(args: argparse.Namespace) -> Any:
    """Load the model, with any settings that the options override."""
    from jaxvessel.em.model import load_em_model

    model = load_em_model(args.model, args.axes).for_sources(_given(args, *_ROLES))
    return model.with_policy(**_given(args, "threshold", "order", "context", "inclusions"))


def _train(args: argparse.Namespace) -> int:
    from jaxvessel.em.files import SUFFIXES, check_sources
    from jaxvessel.em.training.model import train_model

    check_sources(_given(args, *_ROLES), args.volumes + args.pixels_from)
    if local_path(args.out).is_dir() or args.out.suffix.lower() in SUFFIXES:
        raise UsageError(f"{args.out}: -o takes the model's file, such as model.safetensors")
    if args.out.exists() and not args.overwrite:
        raise UsageError(f"{args.out} exists; pass --overwrite to replace it")
    checkpoints = args.out.with_name(f"{args.out.name}.checkpoints")
    checkpoints.mkdir(parents=True, exist_ok=True)  # shows now whether the model can be saved
    options = ("axes", "epochs", "order", "context", "inclusions", "threshold", "seed", "steps")
    try:
        with ExitStack() as stack:
            model = train_model(
                _open(args.volumes, args, stack),
                network_from=args.network,
                pixel_volumes=_open(args.pixels_from, args, stack),
                checkpoints=checkpoints,
                **_given(args, *options, "isotropic"),
            )
        model.save(args.out)
        for checkpoint in checkpoints.glob("network-*.safetensors"):
            checkpoint.unlink()
    finally:
        with suppress(OSError):  # it stays if there is something to resume
            checkpoints.rmdir()
    needs = ", ".join(model.needs)
    print(f"{args.out}: {model.policy.mode}, threshold {model.policy.threshold:g}; needs {needs}")
    return 0


def _segment(args: argparse.Namespace) -> int:
    from jaxvessel.em.task import segment_volumes

    model, block = _model(args), args.block
    if block and len(block) == 1:
        block = [block[0] if model.axes == 3 else 1, block[0], block[0]]
    options = {
        "block": block,
        **_given(args, "keep", "format", "scratch", "voxel_size", "inverted"),
    }
    options |= {"sources": _given(args, *_ROLES), **archive_keywords(args)}
    return finish(segment_volumes(args.inputs, args.out, model, **options))


def _rethreshold(args: argparse.Namespace) -> int:
    from jaxvessel.em.task import rethreshold_volumes

    options = {"format": args.format, **archive_keywords(args)}
    return finish(rethreshold_volumes(args.inputs, args.out, args.threshold, **options))


def _evaluate(args: argparse.Namespace) -> int:
    from jaxvessel.em.evaluate import evaluate_model
    from jaxvessel.em.files import check_sources

    check_sources(_given(args, *_ROLES), args.volumes)
    model = _model(args)
    with ExitStack() as stack:
        curve = evaluate_model(_open(args.volumes, args, stack), model, args.out)
    best = min(curve, key=lambda threshold: curve[threshold].vi)
    for name, threshold in [("model's", model.policy.threshold), ("best", best)]:
        scores = curve[threshold]
        print(
            f"{name} threshold {threshold:g}: VI {scores.vi:.3f} bits ({scores.vi_merge:.3f} merge "
            f"+ {scores.vi_split:.3f} split), adapted Rand error {scores.adapted_rand:.3f}"
        )
    return 0
