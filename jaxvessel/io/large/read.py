"""Opens a TIFF or Zarr image as an array that is read a box at a time."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from jaxvessel.errors import InputError, is_shortage
from jaxvessel.files import local_path
from jaxvessel.io.decode_errors import Unreadable, decoding, naming
from jaxvessel.io.tiff import list_pages

MAX_CHUNK_BYTES = 2**30  # a tile, strip or chunk is decoded whole
_MOST_COLOURS = 4
_MOST_UNNAMED_CHANNELS = 64


@dataclass(frozen=True)
class LazyImage:
    """A stored image as an array `(*sides, channels)`. Slicing it reads just that box.

    Attributes:
        name: For messages.
        stored: An array in the file's own order of axes.
        side_dims: The dimensions of `stored` that are z (if there is one), y and x.
        channel_dims: Those that hold channels. None leaves the channel axis out.
    """

    name: str
    stored: Any
    side_dims: tuple[int, ...]
    channel_dims: tuple[int, ...] | None

    @property
    def shape(self) -> tuple[int, ...]:
        return self._arranged(self.stored.shape)

    @property
    def chunks(self) -> tuple[int, ...]:
        """The shape of the pieces that are decoded together."""
        return self._arranged(self.stored.chunks)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.stored.dtype).newbyteorder("=")

    def without_channels(self) -> "LazyImage":
        """Return a grey image as an array `(*sides,)`, and refuse any other."""
        if self.shape[-1] != 1:
            raise InputError(f"{self.name}: it has {self.shape[-1]} colour channels; expected grey")
        return replace(self, channel_dims=None)

    def __getitem__(self, index: Any) -> np.ndarray:
        parts = list(index) if isinstance(index, tuple) else [index]
        at = next((n for n, part in enumerate(parts) if part is ...), len(parts))
        parts[at : at + 1] = (self.ndim - len(parts) + (at < len(parts))) * [slice(None)]
        if len(parts) != self.ndim:
            raise IndexError(f"too many indices for an image of shape {self.shape}")
        box = len(self.stored.shape) * [slice(None)]
        for axis, dim in enumerate(self.side_dims):
            wanted = range(self.stored.shape[dim])[parts[axis]]
            if isinstance(wanted, int):
                box[dim], parts[axis] = slice(wanted, wanted + 1), 0
            else:
                ordered = wanted if wanted.step > 0 else wanted[::-1]
                box[dim] = slice(ordered.start, ordered.stop, ordered.step)
                parts[axis] = slice(None, None, np.sign(wanted.step))
        with _as_input_error(self.name):
            pixels = np.asarray(self.stored[tuple(box)], self.dtype)
        shape = self._arranged(pixels.shape)
        pixels = np.moveaxis(pixels, self.side_dims, range(len(self.side_dims)))
        return pixels.reshape(shape)[tuple(parts)]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[...], dtype)

    def _arranged(self, lengths: Sequence[int]) -> tuple[int, ...]:
        sides = tuple(lengths[dim] for dim in self.side_dims)
        if self.channel_dims is None:
            return sides
        return (*sides, math.prod(lengths[dim] for dim in self.channel_dims))


@contextmanager
def open_array(
    path: str | os.PathLike[str], *, level: int = 0, axes: int | None = None
) -> Iterator[LazyImage]:
    """Open a TIFF, OME-TIFF, Zarr or OME-Zarr image without reading its pixels.

    Args:
        path: The file, or a Zarr folder.
        level: The level of a pyramid; 0 is the full size.
        axes: 2 or 3, which settles whether planes that the file does not name are channels or
            sections. By default they are sections, unless they are a short last axis.

    Raises:
        InputError: If the file is not one image of this kind, or is damaged.

    Example:
        >>> tifffile.imwrite("slide.tif", np.ones((600, 900, 3), np.uint16), tile=(256, 256))
        >>> with open_array("slide.tif") as image:
        ...     image.shape, image[100:120, -30:].shape
        ((600, 900, 3), (20, 30, 3))
    """
    path = local_path(path)
    with ExitStack() as stack:
        with _as_input_error(str(path)):
            stored, names = (
                _open_zarr(path, level) if path.is_dir() else _open_tiff(path, level, stack)
            )
            if np.dtype(stored.dtype).kind not in "biufc" or 0 in stored.shape:
                raise Unreadable(
                    f"it holds {stored.dtype} of shape {stored.shape}; expected pixels"
                )
            if math.prod(stored.chunks) * np.dtype(stored.dtype).itemsize > MAX_CHUNK_BYTES:
                raise Unreadable(f"it is stored in pieces of {stored.chunks}; save it in tiles")
            image = LazyImage(str(path), stored, *_sides_and_channels(names, stored.shape, axes))
        yield image


@contextmanager
def _as_input_error(name: str) -> Iterator[None]:
    with naming(name):
        try:
            with decoding("TIFF or Zarr"):
                yield
        except OSError as error:
            if is_shortage(error):
                raise
            raise Unreadable(f"it cannot be read ({error.strerror})") from error


def _sides_and_channels(
    names: str, shape: Sequence[int], axes: int | None
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Sort dimensions by their letters: X, Y, Z, C or S for channels, and Q or I for unknown."""
    if len(shape) < 2:
        raise Unreadable(f"it has shape {shape}; expected an image")
    if "X" not in names or "Y" not in names:
        names = "YX".rjust(len(shape), "Q")
    # A plain array with a short last axis is saved by tifffile as many narrow pages.
    if names.endswith("QYX") and shape[-1] < min(shape[-3:-1]):
        short = shape[-1] <= _MOST_UNNAMED_CHANNELS
        if axes == 2 or (len(shape) > 3 and shape[-4] > 1) or (short and axes is None):
            names = names[:-3] + "YXC"
    long = [dim for dim, length in enumerate(shape) if length > 1]
    channels = [dim for dim in long if names[dim] in "CS"]
    planes = [dim for dim in long if names[dim] not in "CSYX"]
    if axes == 2 and len(planes) == 1 and names[planes[0]] in "QI":
        channels, planes = sorted(channels + planes), []
    elif len(planes) == 2 and not channels and all(names[dim] in "QI" for dim in planes):
        channels = [min(planes, key=lambda dim: shape[dim])]
        planes.remove(channels[0])
    elif axes == 3 and not planes and names[0] == "C" and shape[0] > _MOST_COLOURS:
        planes = [channels.pop(0)]  # plain stacks saved for ImageJ call their sections channels
    if len(planes) > 1:
        raise Unreadable(f"it has axes {names} of shape {shape}; expected one image or volume")
    return (*planes, names.index("Y"), names.index("X")), tuple(channels)


def _open_zarr(path: Path, level: int) -> tuple[Any, str]:
    import zarr

    node: Any = zarr.open(path, mode="r")
    names = None
    if isinstance(node, zarr.Group):
        if "bioformats2raw.layout" in node.attrs.get("ome", node.attrs):  # type: ignore[operator]
            if "1" in node:
                raise Unreadable("it holds several images; give the folder of one")
            node = node["0"]
        if not (pyramids := node.attrs.get("ome", node.attrs).get("multiscales")):
            raise Unreadable(f"it is a group; give the folder of one array ({', '.join(node)})")
        names = [a["name"] if isinstance(a, dict) else a for a in pyramids[0].get("axes", "tczyx")]
        node = node[_level(pyramids[0]["datasets"], level)["path"]]
    elif level:
        _level([node], level)
    names = names or getattr(node.metadata, "dimension_names", None)
    letters = [(name or "Q").upper() for name in names or node.attrs.get("_ARRAY_DIMENSIONS", [])]
    letters = ["C" if name.startswith(("CH", "BAND")) else name for name in letters]
    return node, "".join(name if name in tuple("TCZYX") else "Q" for name in letters)


def _level(levels: Sequence[Any], level: int) -> Any:
    if not 0 <= level < len(levels):
        raise Unreadable(f"it has no level {level}, only 0 to {len(levels) - 1}")
    return levels[level]


def _open_tiff(path: Path, level: int, stack: ExitStack) -> tuple[Any, str]:
    tiff = stack.enter_context(tifffile.TiffFile(path))
    list_pages(tiff.pages, set())
    series = _main_series(tiff)
    if _is_cut_short(tiff, series):
        raise Unreadable("it is cut short")
    series = _level(series.levels, level)
    if series.dataoffset is not None and not series.is_multifile:
        dtype = np.dtype(series.dtype).newbyteorder(tiff.byteorder)
        return _Uncompressed(path, series.dataoffset, series.shape, dtype), series.axes
    import zarr

    store = stack.enter_context(series.aszarr(level=0))
    return zarr.open_array(store, mode="r"), series.axes


@dataclass(frozen=True)
class _Uncompressed:
    """An array that lies in a file as it would in memory. Its one strip may be the whole image."""

    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def chunks(self) -> tuple[int, ...]:
        return len(self.shape) * (1,)

    def __getitem__(self, box: tuple[slice, ...]) -> np.ndarray:
        # Mapped afresh each time, so that the pages that were read do not stay resident.
        return np.array(np.memmap(self.path, self.dtype, "r", self.offset, self.shape)[box])


def _main_series(tiff: Any) -> Any:
    """Return the image apart from thumbnails and labels. Pages appended one by one are a stack."""
    largest = max(tiff.series, key=lambda series: series.size)
    plane_px = largest.keyframe.imagelength * largest.keyframe.imagewidth
    large = [
        s for s in tiff.series if 4 * s.keyframe.imagelength * s.keyframe.imagewidth > plane_px
    ]
    if len(large) == 1 or tiff.is_svs:
        return largest
    if any((s.shape, s.dtype) != (largest.keyframe.shape, largest.dtype) for s in large):
        raise Unreadable(f"it holds {len(large)} unlike images; expected one image or stack")
    pages, shape = [series.keyframe for series in large], (len(large), *largest.shape)
    return tifffile.TiffPageSeries(pages, shape, largest.dtype, "I" + largest.axes)


def _is_cut_short(tiff: Any, series: Any) -> bool:
    """Say whether a TIFF has lost its end, which tifffile would read as a shorter stack."""
    file, planes = tiff.filehandle, series.size // series.keyframe.size
    ends = (
        at + size
        for page in (tiff.pages[-1], series.keyframe)
        for at, size in zip(page.dataoffsets, page.databytecounts, strict=True)
    )
    if max(ends) > file.size or (series.dataoffset or -series.nbytes) + series.nbytes > file.size:
        return True
    file.seek(tiff.pages.next_page_offset)
    return (
        file.read(tiff.tiff.offsetsize) != bytes(tiff.tiff.offsetsize)
        or (tiff.imagej_metadata or {}).get("images", planes) != planes
        or (series.kind == "ome" and any(page is None for page in series))
    )
