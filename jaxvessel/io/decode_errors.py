"""Tells a fault of the file from a fault of the machine, and keeps headers out of messages."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import cv2
import numpy as np

from jaxvessel.errors import InputError

_WORKING_BYTES_PER_SAMPLE = 6  # JPEG 2000 needs the most: four inside, and two for its result.
_is_decoding = ContextVar("is_decoding", default=False)


class Unreadable(Exception):
    """What is wrong with a file, in our own words. `naming` adds the file's name."""


class KernelFailed(Exception):
    """Carries a kernel's error, which is its cause, past `decoding`."""


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Turn `Unreadable` into an `InputError` that names the input."""
    try:
        yield
    except Unreadable as error:
        raise InputError(f"{name}: {error}") from None


@contextmanager
def decoding(kind: str) -> Iterator[None]:
    """Turn the errors of a library that decodes a file of the format `kind` into `Unreadable`.

    Their text is left out, as are the library's warnings and logs, since any of them may quote a
    header that names a patient. Faults of the machine or of the installation pass unchanged.
    """
    if not warnings.filters or warnings.filters[0][2] is not _DecoderWarning:
        warnings.filterwarnings("ignore", category=_DecoderWarning)
    token = _is_decoding.set(True)
    try:
        yield
    except (Unreadable, MemoryError, ImportError):
        raise
    except KernelFailed as error:
        raise error.__cause__ or error from None
    except Exception as error:  # Decoders raise almost any type on a damaged file.
        if isinstance(error, cv2.error) and "Insufficient memory" in str(error):
            raise MemoryError(f"OpenCV has too little memory for the {kind} file") from error
        if isinstance(error, OSError) and error.errno:
            raise  # From the system, and so not about bytes that are already in memory
        raise Unreadable(f"the {kind} file is truncated or damaged") from None
    finally:
        _is_decoding.reset(token)


@contextmanager
def needing_memory(samples: int) -> Iterator[None]:
    """Raise `MemoryError` if a decoder fails while there is no room for this many samples.

    The C libraries report a failed allocation in the same way as a damaged file.
    """
    try:
        yield
    except Exception:
        try:
            np.empty(_WORKING_BYTES_PER_SAMPLE * samples, np.uint8)  # Reserved, never touched
        except MemoryError:
            raise MemoryError(f"too little memory to decode {samples:,} samples") from None
        raise


class _WhileDecoding(type):
    def __subclasscheck__(cls, subclass: type) -> bool:
        return _is_decoding.get()


class _DecoderWarning(Warning, metaclass=_WhileDecoding):
    """Matches any warning from a thread that is decoding. `catch_warnings` would hit them all."""


for _library in "pydicom", "pydicom.pixels.utils", "pydicom.pixels.decoders.base", "tifffile":
    logging.getLogger(_library).addFilter(lambda record: not _is_decoding.get())
