"""Reads label pictures as people save them: as numbers, black and white, palettes or colours."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import tifffile
from PIL import Image

from jaxvessel import io
from jaxvessel.cores import usable_cores
from jaxvessel.errors import InputError
from jaxvessel.generic.model import Classes, is_grey
from jaxvessel.io.samples import open_samples
from jaxvessel.parallel import ordered_map

MAX_CLASSES = 256  # every class is a plane of the network's output
_FEW_CLASSES = 8  # more than this may come from smoothing, or from numbering each object
_GREY_STEP = 0x010101


class _Picture(NamedTuple):
    """A label file. `values` is (h, w), and holds numbers or, if `coloured`, 0xRRGGBB."""

    values: np.ndarray
    coloured: bool
    indices: np.ndarray | None = None  # into its palette, if it has one


class _Contents(NamedTuple):
    """What a label file holds. `palette` gives each used index's 0xRRGGBB, if it has indices."""

    shape: tuple[int, ...]
    coloured: bool
    values: list[int]
    palette: dict[int, int] | None


class LabelFiles:
    """The classes of a set of label files, each of which is read again when it is asked for.

    `known` classes, from a model that is fine-tuned, keep their places, and new ones follow them.

    Attributes:
        classes: Sorted, so that the background, 0 or black, comes first.
        shapes: Each file's (height, width).
    """

    def __init__(self, paths: Sequence[Path], known: Classes | None = None) -> None:
        self._paths = paths
        files = list(ordered_map(_contents, paths, usable_cores()))
        self.shapes = [file.shape for file in files]
        self._by_index = _indices_agree([file.palette for file in files])
        coloured = not self._by_index and any(file.coloured for file in files)
        # For each file, the class's code for each value that it stores.
        self._codes = []
        for file in files:
            stored = file.palette if file.palette and self._by_index else file.values
            step = _GREY_STEP if coloured and not file.coloured else 1
            self._codes.append({value: value * step for value in stored})
        present = [set(codes.values()) for codes in self._codes]
        if not coloured and all(values <= {0, 1} or values <= {0, 255} for values in present):
            white = max(map(max, present))  # some masks may be 0 and 1, and others 0 and 255
            self._codes = [{value: white * (value > 0) for value in each} for each in self._codes]
        codes = sorted({code for each in self._codes for code in each.values()})
        if len(codes) < 2:
            raise InputError(
                f"{paths[0].parent}: all pixels of all label files have the same value"
            )
        if len(codes) > _FEW_CLASSES:
            richest = int(np.argmax([len(values) for values in present]))
            _check_are_classes(paths[richest], self._stored(richest), present)
        self.classes = Classes(_after_known(codes, coloured, known), coloured)

    def __getitem__(self, number: int) -> np.ndarray:
        """Return a file as uint8 (height, width) places in `classes`."""
        stored, codes = zip(*sorted(self._codes[number].items()), strict=True)
        places = np.array([self.classes.codes.index(code) for code in codes], np.uint8)
        return np.asarray(places[np.searchsorted(stored, self._stored(number))])

    def places_in(self, number: int) -> set[int]:
        """Return the places in `classes` of those that a file shows, without reading it."""
        return {self.classes.codes.index(code) for code in self._codes[number].values()}

    def _stored(self, number: int) -> np.ndarray:
        picture = _read(self._paths[number])
        return np.asarray(picture.indices if self._by_index else picture.values)


def _contents(path: Path) -> _Contents:
    values, coloured, indices = _read(path)
    palette = None
    if indices is not None and indices.shape == values.shape:
        used, first = np.unique(indices, return_index=True)
        shown = values.ravel()[first].astype(np.int32) * (1 if coloured else _GREY_STEP)
        palette = dict(zip(used.tolist(), shown.tolist(), strict=True))
    return _Contents(values.shape, coloured, np.unique(values).tolist(), palette)


def _read(path: Path) -> _Picture:
    with open_samples(path) as array:
        if len(array.shape) != 3 or array.shape[-1] > 4:
            raise InputError(f"{path}: labels must be one 2D picture, not of shape {array.shape}")
        samples = np.asarray(array[:])
    indices = _palette_indices(path)
    if indices is not None:
        samples = io.read_image(path).pixels
    elif samples.shape[-1] in (2, 4):
        samples = _without_alpha(samples)
    if not is_grey(samples):
        red, green, blue = np.moveaxis(io.as_pixels(samples, str(path)).astype(np.int32), -1, 0)
        return _Picture(red << 16 | green << 8 | blue, True, indices)
    values = samples[..., 0]
    if values.min() < 0 or (values.dtype.kind == "f" and (np.mod(values, 1) != 0).any()):
        raise InputError(f"{path}: labels must be whole numbers from 0 up")
    values = values.astype(np.min_scalar_type(int(values.max())))
    if _is_smoothed_mask(values):
        return _Picture((values > 127) * np.uint8(255), False)
    return _Picture(values, False, indices)


def _without_alpha(samples: np.ndarray) -> np.ndarray:
    """Make transparent pixels 0. Black strokes on a transparent layer become white ones."""
    colours, alpha = samples[..., :-1], samples[..., -1:]
    if not np.ptp(alpha):
        return colours
    visible = colours * (alpha > alpha.max() / 2)
    return visible if visible.any() else alpha


def _palette_indices(path: Path) -> np.ndarray | None:
    with path.open("rb") as file:
        head = file.read(4)
    if head.startswith((b"II", b"MM")):
        with tifffile.TiffFile(path) as tiff:
            page = tiff.pages.first
            return page.asarray() if page.photometric == tifffile.PHOTOMETRIC.PALETTE else None
    if head.startswith((b"\x89PNG", b"GIF8", b"BM")):
        with Image.open(path) as picture:
            return np.array(picture) if picture.mode == "P" else None
    return None


def _indices_agree(palettes: Sequence[dict[int, int] | None]) -> bool:
    """Say whether each index has one colour in all files. Programs often reorder palettes."""
    colours: dict[int, int] = {}
    for palette in palettes:
        if palette is None or any(colours.setdefault(i, c) != c for i, c in palette.items()):
            return False
    return not (colours.get(0) and 0 in colours.values())  # black is the background, so must be 0


def _is_smoothed_mask(values: np.ndarray) -> bool:
    """Say whether a picture is black and white, with the greys of JPEG or of a soft brush."""
    if values.dtype != np.uint8:
        return False
    counts = np.bincount(values.ravel(), minlength=256)
    near_white, lighter = counts[224:].sum(), counts[128:].sum()
    greys = counts[1:224].nonzero()[0] + 1
    return bool(
        len(greys) > _FEW_CLASSES
        and near_white > lighter / 2
        and counts[32:224].max() < near_white / 10
    )


def _check_are_classes(path: Path, plane: np.ndarray, present: Sequence[set[int]]) -> None:
    """Refuse many values that come from smoothed edges, or from a number for each object.

    `plane` is the file with the most values, and `present` has the values of every file.
    """
    values = np.unique(plane).tolist()
    corner = plane[:-1, :-1]
    solid = (corner == plane[1:, :-1]) & (corner == plane[:-1, 1:]) & (corner == plane[1:, 1:])
    areas = np.unique(corner[solid], return_counts=True)[1]
    if np.count_nonzero(areas > 2) < len(values) / 2 or path.suffix.lower() in (".jpg", ".jpeg"):
        raise InputError(
            f"{path}: has {len(values):,} different values, most of them only along edges. "
            "Save labels as PNG or TIFF, and draw and resize them without smoothing"
        )
    count = len(set().union(*present))
    counted_up = all(each == set(range(len(each))) for each in present)
    varied = len(set(map(len, present))) > 2
    if count > MAX_CLASSES or (counted_up and varied and _mostly_single_pieces(plane, values[1:])):
        raise InputError(
            f"{path}: the labels have {count:,} values, and seem to number each object. Give all "
            f"objects of one class the same value; there may be up to {MAX_CLASSES} classes"
        )


def _mostly_single_pieces(plane: np.ndarray, values: Sequence[int]) -> bool:
    pieces = [cv2.connectedComponents((plane == value).view(np.uint8))[0] - 1 for value in values]
    return pieces.count(1) > 0.8 * len(pieces)


def _after_known(codes: list[int], coloured: bool, known: Classes | None) -> list[int]:
    """Return the known classes and then the new ones, unless the two lists are unrelated."""
    if known is None or known.coloured != coloured or len(codes) == len(known.codes) == 2:
        return codes
    if len(set(codes) & set(known.codes)) < 2:
        return codes
    joined = known.codes + [code for code in codes if code not in known.codes]
    return joined if len(joined) <= MAX_CLASSES else codes
