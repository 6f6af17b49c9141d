"""Reads an image's own values, with all its channels and at its own bit depth."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from jaxvessel.errors import InputError
from jaxvessel.io.common_formats import decode_common
from jaxvessel.io.decode_errors import decoding, naming
from jaxvessel.io.large import open_array
from jaxvessel.io.pixels import upright
from jaxvessel.io.read import check_image, decode, format_of


@contextmanager
def open_samples(path: Path, name: str | None = None, *, axes: int | None = None) -> Iterator[Any]:
    """Open an image of any format as an array `(*sides, channels)` that can be sliced.

    TIFF and Zarr are read only as they are sliced, so they may have any size. Nothing is scaled.
    An alpha channel that has one value everywhere is dropped from the other formats, as it holds
    no data. `axes` is as for `open_array`.

    Raises `InputError`, with `name`, for a file that cannot be used.
    """
    name = name or str(path)
    kind = "Zarr" if path.is_dir() else _kind_of(path, name)
    if kind in ("TIFF", "Zarr"):
        try:
            with open_array(path, axes=axes) as array:
                yield array
        except InputError as error:  # the path may be that of a temporary copy
            raise InputError(str(error).replace(str(path), name)) from error
        return
    if kind in ("DICOM", "gzip"):
        decoded = decode(path, name)
        samples = decoded.samples
    else:
        data = path.read_bytes()
        with naming(name), decoding(kind):
            decoded = decode_common(data, kind, None)
        samples = upright(decoded.samples, decoded.orientation)
    if decoded.frames > 1:
        raise InputError(f"{name}: holds {decoded.frames} pictures; save each in a file of its own")
    if samples.shape[-1] in (2, 4) and (samples[..., -1] == samples[0, 0, 0, -1]).all():
        samples = samples[..., :-1]
    yield np.ascontiguousarray(samples[0])


def _kind_of(path: Path, name: str) -> str:
    try:
        with path.open("rb") as file:
            head = file.read(4096)
    except (FileNotFoundError, PermissionError) as error:
        raise InputError(f"{name}: cannot be read ({error.strerror})") from error
    check_image(head, name)
    return "gzip" if head.startswith(b"\x1f\x8b") else format_of(head)
