"""A TIFF stack as a Zarr store, from which a box can be read without the rest."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tifffile

_MOST_COLOURS = 4


@contextmanager
def stack_store(path: Path) -> Iterator[Any]:
    with tifffile.TiffFile(path) as tiff:
        series = _one_series(tiff)
        if _is_cut_short(tiff, math.prod(series.shape[:-2])):
            raise ValueError("it is cut short")
        with series.aszarr(level=0) as store:
            yield store


def _one_series(tiff: Any) -> Any:
    """All the pages as one stack, also where they were appended one at a time."""
    first = tiff.series[0]
    # Plain stacks saved for ImageJ often call their sections channels.
    if "S" in first.axes or ("C" in first.axes and first.shape[0] <= _MOST_COLOURS):
        raise ValueError(f"it has colour channels (axes {first.axes}); expected grey sections")
    if len(tiff.series) == 1:
        return first
    if any(other.shape != first.shape[-2:] or other.dtype != first.dtype for other in tiff.series):
        raise ValueError(f"it holds {len(tiff.series)} unlike images; expected one stack")
    pages = [other.keyframe for other in tiff.series]
    return tifffile.TiffPageSeries(pages, (len(pages), *first.shape), first.dtype, "ZYX")


def _is_cut_short(tiff: Any, sections: int) -> bool:
    """tifffile reads what is left of such a file as a shorter stack, and only logs it."""
    last, file = tiff.pages[-1], tiff.filehandle
    ends = (at + size for at, size in zip(last.dataoffsets, last.databytecounts, strict=True))
    file.seek(tiff.pages.next_page_offset)
    return (
        file.read(tiff.tiff.offsetsize) != bytes(tiff.tiff.offsetsize)
        or max(ends) > file.size
        or (tiff.imagej_metadata or {}).get("images", sections) != sections
    )
