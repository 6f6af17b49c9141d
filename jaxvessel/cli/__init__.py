"""The command line: parses options, calls the library and prints."""

import argparse
import gc
import logging
import os
import sys
import threading
import traceback
from collections.abc import Sequence
from importlib import import_module

from jaxvessel import __version__
from jaxvessel.errors import InputError, UsageError, is_shortage, printable

_EXIT_WITHIN_S = 30
_COMMANDS: list[str] = [
    "demo",
    "segment",
    "measure",
    "em",
    "choroid",
    "predict",
    "train",
    "evaluate",
    "report",
    "summary",
]


class _SafeFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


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
    (handler := logging.StreamHandler()).setFormatter(_SafeFormatter())
    logging.basicConfig(handlers=[handler])
    logging.getLogger("jaxvessel").setLevel(logging.INFO)
    logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # the failed row names file and cause
    try:
        return args.run(args)
    except (InputError, UsageError, OSError) as error:
        message = str(error)
    except KeyboardInterrupt:
        message = "interrupted"
    except Exception as error:  # Python would exit with 1, which here means "finished"
        short = f"out of memory or room: {error!r}"
        message = short if is_shortage(error) else f"unforeseen error\n{traceback.format_exc()}"
    print(printable(f"jaxvessel: {message}"), file=sys.stderr)
    return 2


def program() -> int:
    """Run `main` in a process of its own, which may therefore tune the garbage collector."""
    # JAX, Flax and Numba make a million lasting objects. Full sweeps of them while they load, and
    # once more at exit, would take a fifth of a short run. Young garbage is swept as usual.
    gc.set_threshold(700, 10, 200)
    try:
        status = main()
    finally:
        gc.freeze()
    # Python waits for its threads before it exits, and one may be stuck in an input that hung.
    sys.stdout.flush()
    (timer := threading.Timer(_EXIT_WITHIN_S, os._exit, [status])).daemon = True
    timer.start()
    return status
