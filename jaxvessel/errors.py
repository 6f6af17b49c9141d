"""The two kinds of error that users are meant to read."""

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
        raise UsageError(
            f"{error.name} is not installed. "
            f'In the jaxvessel source folder, run: pip install ".[{extra}]"'
        ) from error
