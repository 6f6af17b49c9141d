"""Writes an array of any size as a tiled TIFF, a few tiles at a time."""

import math
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import tifffile

from jaxvessel.errors import UsageError
from jaxvessel.files import local_path, replacing

_TILE_PX = 512
_BUFFER_BYTES = 2**25


def write_tiff(target: str | os.PathLike[str] | IO[bytes], image: Any, *, axes: int = 2) -> None:
    """Write any array that can be sliced as a tiled, compressed TIFF, a few tiles at a time.

    Args:
        target: A path, where the file appears only when it is whole, or an open file.
        image: `(*sides,)` or `(*sides, channels)`. Booleans are stored as 0 and 1 in uint8.
        axes: The number of sides. With 3, each section is a page.

    Example:
        >>> write_tiff("slide.tif", np.ones((600, 900, 5), np.uint16))
        >>> tifffile.imread("slide.tif").shape
        (600, 900, 5)
    """
    if isinstance(target, str | os.PathLike):
        with replacing(Path(target)) as partial, partial.open("wb") as file:
            return write_tiff(file, image, axes=axes)
    _check_shape(image.shape, axes)
    sides, channels = tuple(image.shape[:axes]), math.prod(image.shape[axes:])
    dtype = np.dtype(np.uint8 if image.dtype == bool else image.dtype).newbyteorder("=")
    height, width = (min(_TILE_PX, side + -side % 16) for side in sides[-2:])
    run_px = width * max(1, _BUFFER_BYTES // (height * width * channels * dtype.itemsize))

    def tiles() -> Iterator[np.ndarray]:
        for *section, row in np.ndindex(*sides[:-2], math.ceil(sides[-2] / height)):
            for left in range(0, sides[-1], run_px):
                box = slice(row * height, (row + 1) * height), slice(left, left + run_px)
                run = np.asarray(image[*section, *box], dtype)
                run = run.reshape(*run.shape[:2], channels)
                yield from (run[:, at : at + width] for at in range(0, run.shape[1], width))

    tifffile.imwrite(
        target,
        tiles(),
        shape=(*sides, channels) if channels > 1 else sides,
        dtype=dtype,
        tile=(height, width),
        photometric="minisblack",
        planarconfig="contig" if channels > 1 else None,
        metadata={"axes": "ZYX"[-axes:] + "S" * (channels > 1)},
        compression="zlib",
        compressionargs={"level": 1},
        bigtiff=math.prod(image.shape) * dtype.itemsize > 2**31,
        buffersize=_BUFFER_BYTES,
    )


@contextmanager
def new_tiff(
    path: str | os.PathLike[str], shape: Sequence[int], dtype: Any, *, axes: int = 2
) -> Iterator[Any]:
    """Yield an array of zeros to fill in any order, and write it by `write_tiff` at the end.

    A large one is kept meanwhile in a compressed scratch folder beside `path`, not in memory.
    """
    path = local_path(path)
    _check_shape(shape, axes)
    if path.suffix.lower() not in (".tif", ".tiff", ".btf") or path.is_dir():
        raise UsageError(f"{path}: a TIFF is written here, so give a file name that ends in .tif")
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".partial", ".", path.parent) as scratch:
        image: Any
        if math.prod(shape) * np.dtype(dtype).itemsize <= 4 * _BUFFER_BYTES:
            image = np.zeros(shape, dtype)
        else:
            import zarr
            from zarr.codecs import BloscCodec

            chunks = (*(axes - 2) * [1], _TILE_PX, _TILE_PX, *shape[axes:])
            fast = BloscCodec(cname="lz4", clevel=1)
            image = zarr.create_array(
                scratch, shape=tuple(shape), dtype=dtype, chunks=chunks, compressors=fast
            )
        yield image
        write_tiff(path, image, axes=axes)


def _check_shape(shape: Sequence[int], axes: int) -> None:
    if axes not in (2, 3) or len(shape) - axes not in (0, 1):
        raise UsageError(f"a TIFF takes {axes} sides and perhaps channels, not shape {shape}")
