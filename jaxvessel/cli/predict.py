"""`jaxvessel predict`."""

import argparse
import runpy
import sys
from pathlib import Path
from typing import Any

from jaxvessel.cli.archive_options import add_archive_options, archive_keywords, finish
from jaxvessel.cli.command import add_command
from jaxvessel.errors import UsageError

_OPTIONS = (
    *("probabilities", "precision", "batch_size"),
    *("window_px", "halo_px", "stride_px", "labels", "threshold"),
)


def add_parser(commands: Any) -> None:
    """Add `predict` and its options to the commands."""
    summary = "label images of any kind and size, with a generic model or your own network"
    parser = add_command(commands, "predict", summary, run)
    add_archive_options(parser)
    group = parser.add_argument_group("what to run")
    add = group.add_mutually_exclusive_group(required=True).add_argument
    add("--model", metavar="FILE", help="a model from `jaxvessel train --recipe generic`")
    add(
        "--network",
        metavar="FILE.py:NAME",
        help="run this Python file, and use the Flax module or JAX function that it calls NAME",
    )
    group.add_argument("--batch-size", type=int, metavar="N", help="windows per call to the device")
    add = parser.add_argument_group("with --model").add_argument
    add("--probabilities", action="store_true", help="also write each class's probability")
    add("--precision", metavar="NAME", help="int8, float32 or bfloat16, as for `segment`")
    add = parser.add_argument_group("with --network").add_argument
    add("--window-px", type=_sides, metavar="N[,N,N]", help="the side of its windows; required")
    add("--halo-px", type=_sides, metavar="N", help="how far it sees (default: measured)")
    add("--stride-px", type=_sides, metavar="N", help="between windows, if it gives one answer")
    add("--labels", action="store_true", help="write the number of the largest output, not maps")
    add("--threshold", type=float, metavar="X", help="with --labels, to cut a single output")


def run(args: argparse.Namespace) -> int:
    """Run the model or network on the inputs, and return 1 if any failed."""
    from jaxvessel.generic.task import predict_archive

    if args.network and (args.ray or (args.processes or 1) > 1):
        import jax

        jax.config.update("jax_platforms", "cpu")  # leaves this machine's GPU to the workers
    network = _load_network(args.network) if args.network else args.model
    options = {name: getattr(args, name) for name in _OPTIONS} | archive_keywords(args)
    return finish(predict_archive(network, args.inputs, args.out, **options))


def _sides(text: str) -> int | list[int]:
    sides = [int(side) for side in text.split(",")]
    return sides if len(sides) > 1 else sides[0]


def _load_network(reference: str) -> Any:
    """Run the Python file of a FILE.py:NAME, and return what it calls NAME."""
    file, _, name = reference.rpartition(":")
    if not (name.isidentifier() and Path(file).is_file()):
        raise UsageError(
            f"--network {reference}: expected an existing file and a name, as in net.py:unet"
        )
    sys.path.insert(0, str(Path(file).resolve().parent))  # as `python FILE` does
    names = runpy.run_path(file, run_name="jaxvessel_network")
    if name not in names:
        raise UsageError(f"{file} does not define {name}")
    return names[name]
