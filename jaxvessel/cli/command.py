"""What every command's module does first: it adds its parser."""

import argparse
from collections.abc import Callable
from typing import Any


def add_command(
    commands: Any,
    name: str,
    summary: str,
    run: Callable[[argparse.Namespace], int],
    description: str | None = None,
) -> argparse.ArgumentParser:
    """Add a command to argparse's subparsers, and return its parser.

    Args:
        summary: Its line in the list of commands, which also heads its help as a sentence.
        run: Does it, given the options, and returns the exit status.
        description: A longer head for its help.
    """
    description = description or f"{summary[0].upper()}{summary[1:]}."
    parser = commands.add_parser(name, help=summary, description=description)
    parser.set_defaults(run=run)
    return parser
