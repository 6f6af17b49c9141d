"""Reads one slice of a volume in HDF5, Zarr or TIFF, and leaves the rest on disk."""

from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from jaxvessel import io
from jaxvessel.errors import InputError, UsageError, require

_LARGEST_SIDE_PX = 2048  # of the middle of a slice that is shown for a volume in HDF5 or Zarr


class Slice(NamedTuple):
    """Stored values as (h, w) or (h, w, channels), and the (slices, height, width) of the whole."""

    values: np.ndarray
    shape: tuple[int, ...]


def read_slice(
    source: Path | IO[bytes], name: str, index: int | None, datasets: Sequence[str]
) -> Slice:
    """Read slice `index`, or else the middle one, in the format that `name` ends in.

    The first of `datasets` that a file has is read. With any, a large slice is cut to its middle.
    """
    suffix = Path(name).suffix.lower()
    try:
        if suffix in (".tif", ".tiff"):
            return _of_tiff(source, index, crop=bool(datasets))
        if suffix == ".zarr":
            return _of_zarr(Path(str(source)), index, datasets)
        with require("h5py", "em").File(source, "r") as file:
            return _of_hdf5(file, index, datasets)
    except (MemoryError, UsageError):
        raise
    except Exception as error:  # each format has errors of its own
        raise InputError(f"{name}: cannot be read: {error}") from error


def _of_tiff(source: Path | IO[bytes], index: int | None, crop: bool) -> Slice:
    import tifffile

    with tifffile.TiffFile(source) as tiff:
        slices = len(tiff.pages)
        page = tiff.pages[slices // 2 if index is None else index].aspage()
        shape = (slices, page.imagelength, page.imagewidth)
        if shape[1] * shape[2] > io.MAX_PIXELS:
            raise ValueError("it is too large to preview")
        return Slice(page.asarray()[_middle(shape) if crop else ...], shape)


def _of_zarr(path: Path, index: int | None, datasets: Sequence[str]) -> Slice:
    from jaxvessel.io.large import open_array

    with open_array(next((path / key for key in datasets if (path / key).is_dir()), path)) as image:
        *sides, channels = image.shape
        shape = (1, *sides)[-3:]
        box = _middle(shape) if datasets else (slice(None), slice(None))
        at = shape[0] // 2 if index is None else index
        values = image[(slice(at, at + 1), *box)][0] if len(sides) == 3 else image[box]
        return Slice(values if channels == 3 else values[..., 0], shape)


def _of_hdf5(root: Any, index: int | None, datasets: Sequence[str]) -> Slice:
    arrays = [root[key] for key in datasets if key in root]
    if not arrays:
        raise ValueError(f"it has no array named {' or '.join(datasets)}")
    array = arrays[0]
    shape = (1, *array.shape)[-3:]
    box = (shape[0] // 2 if index is None else index, *_middle(shape))
    return Slice(np.asarray(array[box[-array.ndim :]]), shape)


def _middle(shape: tuple[int, ...]) -> tuple[slice, ...]:
    """Return the rows and columns that are shown of a volume of (slices, height, width)."""
    starts = (max(side - _LARGEST_SIDE_PX, 0) // 2 for side in shape[1:])
    return tuple(slice(start, start + _LARGEST_SIDE_PX) for start in starts)
