"""The two kinds of error that users are meant to read."""

import shlex
import sys
from importlib import import_module
from types import ModuleType


class InputError(ValueError):
    """One input cannot be used. In an archive it becomes a `failed` row and stops nothing."""


class UsageError(ValueError):
    """The job cannot run as it was asked for."""


def require(module: str, extra: str) -> ModuleType:
    """Import a module that comes with an extra, or say how to install it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise UsageError(not_installed(error.name or module, extra)) from error


def not_installed(module: str, extra: str) -> str:
    # Through this interpreter, pip sees the jaxvessel that is installed, wherever that came from.
    command = f'{shlex.quote(sys.executable)} -m pip install "jaxvessel[{extra}]"'
    return f"{module} is not installed. Run: {command}"
