"""The errors that users are meant to read, and how text is made safe to show them."""

import errno
import re
import shlex
import sys
from importlib import import_module
from types import ModuleType

_PASSWORD = re.compile(r"(?i)(https?://)[^/\s]*@|(://[^/\s:]*):[^/\s]*(?=@)")
_QUERY = re.compile(r"""(?i)(?:(https?://[^\s?#]*)[?#]|\?[\w.%-]+=)\S*?(?=['":,)]*(\s|$))""")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_SHORTAGE_ERRORS = (errno.ENOMEM, errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENFILE)
# XLA, OpenCV, Arrow and threading have no exception class for it.
_SHORTAGE_WORDS = re.compile(
    r"RESOURCE_EXHAUSTED|[Oo]ut of memory|Insufficient memory|bad_alloc|can't start new thread"
)


class InputError(ValueError):
    """Raised when one input cannot be used. In an archive it becomes a `failed` row instead.

    Example:
        >>> from jaxvessel import io
        >>> io.read_image(b"", name="left.jpg")
        Traceback (most recent call last):
        jaxvessel.errors.InputError: left.jpg: the file is empty
    """


class UsageError(ValueError):
    """Raised when a job cannot run as it was asked for, whatever its inputs hold.

    Example:
        >>> from jaxvessel import Segmenter
        >>> Segmenter(threshold=2)
        Traceback (most recent call last):
        jaxvessel.errors.UsageError: the threshold must be between 0 and 1, not 2
    """


def require(module: str, extra: str) -> ModuleType:
    """Import a module that comes with an extra, or say how to install it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise UsageError(not_installed(error.name or module, extra)) from error


def not_installed(module: str, extra: str) -> str:
    """Return the message that says how to install the extra that has a module."""
    # Through this interpreter, pip sees the jaxvessel that is installed, wherever that came from.
    command = f'{shlex.quote(sys.executable)} -m pip install "jaxvessel[{extra}]"'
    return f"{module} is not installed. Run: {command}"


def is_shortage(error: BaseException | None) -> bool:
    """Say whether an error, or its cause, is a lack of memory, disk space, files or threads."""
    return error is not None and (
        isinstance(error, MemoryError)
        or (isinstance(error, OSError) and error.errno in _SHORTAGE_ERRORS)
        or (not isinstance(error, InputError) and bool(_SHORTAGE_WORDS.search(str(error))))
        or is_shortage(error.__cause__)
    )


def hide_secrets(text: str) -> str:
    """Return text with the passwords and queries taken out of any URLs in it.

    >>> hide_secrets("cannot reach https://ann:pw@example.org/a.jpg?sig=123: timed out")
    'cannot reach https://example.org/a.jpg: timed out'
    """
    return _QUERY.sub(r"\1", _PASSWORD.sub(r"\1\2", text)) if "://" in text else text


def printable(text: str) -> str:
    """Return text that is safe on a terminal: without secrets, and with control codes spelt out."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], hide_secrets(text))
