"""The command line: parses options, calls the library and prints."""

import argparse
import gc
import logging
import sys
from collections.abc import Sequence
from importlib import import_module

from jaxvessel import __version__
from jaxvessel.errors import InputError, UsageError

_COMMANDS: list[str] = [
    "demo",
    "segment",
    "measure",
    "em",
    "choroid",
    "train",
    "evaluate",
    "report",
]


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command. Returns 0 (all done), 1 (some inputs failed) or 2 (could not run)."""
    parser = argparse.ArgumentParser(
        prog="jaxvessel", description="Segment and measure biomedical images in bulk."
    )
    parser.add_argument("--version", action="version", version=f"jaxvessel {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in _COMMANDS:
        import_module(f"jaxvessel.cli.{name}").add_parser(commands)
    args = parser.parse_args(argv)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("jaxvessel").setLevel(logging.INFO)
    logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # the failed row names file and cause
    try:
        return args.run(args)
    except (InputError, UsageError, OSError) as error:
        print(f"jaxvessel: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("jaxvessel: interrupted", file=sys.stderr)
        return 2


def program() -> int:
    """`main` in a process of its own, which may therefore tune the garbage collector."""
    # JAX, Flax and Numba make a million lasting objects. Full sweeps of them while they load, and
    # once more at exit, would take a fifth of a short run. Young garbage is swept as usual.
    gc.set_threshold(700, 10, 200)
    try:
        return main()
    finally:
        gc.freeze()
