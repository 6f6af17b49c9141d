"""A volume's arrays by role, in memory or on disk, and the checks on them."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from jaxvessel.em.blocks import Box, sides, tile, whole
from jaxvessel.errors import InputError, UsageError, require

PROBABILITIES = ("boundary", "mito")
LABELS = ("fragments", "neurons", "mitochondria")
ROLES = ("raw", *PROBABILITIES, *LABELS)
HDF5, TIFF, ZARR = (".h5", ".hdf5", ".hdf"), (".tif", ".tiff"), (".zarr",)
SUFFIXES = (*HDF5, *TIFF, *ZARR)
MOST_VOXELS = 2**42
_SLACK = 1e-3  # resampling leaves probabilities a little outside 0 to 1


@dataclass(frozen=True)
class Volume:
    """Arrays of one shape, (z, y, x) or (y, x), that are read a box at a time.

    Attributes:
        arrays: NumPy, h5py or Zarr arrays under names from `ROLES`.
        name: For messages.
        raw_range: The raw values that are read as 0 and 255.
    """

    arrays: Mapping[str, Any]
    name: str = "the volume"
    raw_range: tuple[float, float] = (0, 255)

    def __post_init__(self) -> None:
        if not self.arrays or not set(self.arrays) <= set(ROLES):
            raise self.error(f"expected arrays named from {ROLES}, found {tuple(self.arrays)}")
        shapes = {role: tuple(array.shape or ()) for role, array in self.arrays.items()}
        if len(set(shapes.values())) > 1:
            raise self.error(f"shapes differ: {', '.join(f'{k} {v}' for k, v in shapes.items())}")
        for role, array in self.arrays.items():
            shape, dtype = shapes[role], np.dtype(array.dtype)
            if len(shape) not in (2, 3) or not 0 < np.prod(shape, dtype=float) <= MOST_VOXELS:
                raise self.error(
                    f"{role} has shape {shape}; expected (z, y, x) or (y, x), with no channel "
                    f"axis and 1 to {MOST_VOXELS:.1e} voxels"
                )
            if role in PROBABILITIES and dtype.kind not in "fb" and dtype != np.uint8:
                raise self.error(f"{role} is {dtype}; expected floats from 0 to 1, or uint8")
            if dtype.kind not in ("iub" if role in LABELS else "iubf"):
                expected = "integers" if role in LABELS else "numbers"
                raise self.error(f"{role} is {dtype}; expected {expected}")

    def __contains__(self, role: str) -> bool:
        return role in self.arrays

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return tuple(next(iter(self.arrays.values())).shape)

    @property
    def shape(self) -> tuple[int, ...]:
        """(z, y, x), also for a lone section."""
        return (1, *self.stored_shape)[-3:]

    def error(self, cause: str) -> InputError:
        return InputError(f"{self.name}: {cause}")

    def having(self, **arrays: Any) -> "Volume":
        """The volume with more arrays or others, and without those given as None."""
        merged = {**self.arrays, **arrays}
        return replace(self, arrays={k: v for k, v in merged.items() if v is not None})

    def read(self, role: str, box: Box | None = None) -> np.ndarray:
        """A box (z, y, x) of labels as they are stored, or of any other role as uint8."""
        values = self.read_stored(role, box or whole(self.shape))
        if role in LABELS:
            return values
        low, high = self.raw_range if role == "raw" else (0, 255 if values.dtype == "u1" else 1)
        if values.dtype == np.uint8 and (low, high) == (0, 255):
            return values
        return to_levels(values, low, high)

    def read_stored(self, role: str, box: Box) -> np.ndarray:
        try:
            values = np.asarray(self.arrays[role][box[-len(self.stored_shape) :]])
        except MemoryError:
            raise
        except Exception as error:  # each codec has errors of its own
            raise self.error(f"cannot read {role}: {error}") from error
        return np.ascontiguousarray(values, values.dtype.newbyteorder("=")).reshape(sides(box))

    def check(self, roles: Iterable[str], axes: int) -> None:
        """Refuse missing arrays and bad values now, so that no long job meets them halfway."""
        roles = list(dict.fromkeys(roles))
        if missing := [role for role in roles if role not in self]:
            needed, found = " and ".join(missing), ", ".join(self.arrays)
            raise self.error(f"needs {needed}, but has only {found}")
        if axes == 3 and self.shape[0] == 1:
            raise self.error("is one section, so it needs --2d and a model trained with --2d")
        for role in roles:
            self._check_values(role)

    def _check_values(self, role: str) -> None:
        kind = np.dtype(self.arrays[role].dtype).kind
        maybe_mask = role == "boundary" and kind == "u"
        if not (kind == "f" or (kind == "i" and role in LABELS) or maybe_mask):
            return
        highest = 0
        for box in tile(whole(self.shape)):
            values = self.read_stored(role, box)
            low, high = values.min(), values.max()
            highest = max(highest, high)
            if maybe_mask and high > 1:
                return
            if not (np.isfinite(low) and np.isfinite(high)):
                raise self.error(f"{role} holds NaN or infinite values")
            if role in LABELS and low < 0:
                raise self.error(f"{role} holds the negative label {low}")
            if role in PROBABILITIES and (low < -_SLACK or high > 1 + _SLACK):
                raise self.error(f"{role} runs from {low:g} to {high:g}; expected 0 to 1")
        if maybe_mask and highest == 1:
            raise self.error("boundary is uint8 but holds only 0 and 1; scale it to 0 to 255")


def to_levels(values: np.ndarray, low: float = 0, high: float = 1) -> np.ndarray:
    """uint8, rounded and clipped, in which `low` is 0 and `high` is 255."""
    if values.dtype not in (np.float32, np.float64):
        values = values.astype(np.float32)
    rows, scale = values.reshape(-1, values.shape[-1]), 255 / (high - low)
    # OpenCV scales, rounds and clips in one pass.
    levels = cv2.addWeighted(rows, scale, rows, 0, -low * scale, dtype=cv2.CV_8U)
    return levels.reshape(values.shape)


def as_volume(volume: Volume | Mapping[str, Any]) -> Volume:
    return volume if isinstance(volume, Volume) else Volume(dict(volume))


@contextmanager
def open_volume(
    path: str | os.PathLike[str],
    sources: Mapping[str, str] | None = None,
    *,
    name: str | None = None,
) -> Iterator[Volume]:
    """Open an HDF5 file, a Zarr store or a TIFF stack without reading its voxels.

    Each role is looked for under its own name. A file of one array is `raw`.

    Args:
        sources: Other places, by role. Each is a key in the file, `FILE[:KEY]`, `FOLDER/[:KEY]`
            for the file of the same name there, "." for a file's one array, or "none".
    """
    path, sources = Path(path), dict(sources or {})
    name = name or str(path)
    if unknown := set(sources) - set(ROLES):
        raise UsageError(f"{', '.join(sorted(unknown))}: not one of {', '.join(ROLES)}")
    with ExitStack() as stack:
        root = _open(path, name, stack)
        arrays: dict[str, Any] = {}
        for role in ROLES:
            source = sources.get(role)
            if source is None:
                if _is_array(root):
                    arrays |= {role: root} if role == "raw" and "." not in sources.values() else {}
                elif role in root:
                    arrays[role] = _pick(root, role, name)
            elif source != "none":
                place, key = split_source(source)
                if not place:
                    arrays[role] = _pick(root, key, name)
                else:
                    file = _namesake(path, Path(place)) if is_folder(place) else Path(place)
                    label = f"{name}: {file.name}"
                    arrays[role] = _pick(_open(file, label, stack), key or role, label, not key)
        if not arrays:
            raise InputError(
                f"{name}: has none of the keys {', '.join(ROLES)}, but {_keys(root)}. "
                "Name its arrays with options such as --raw KEY."
            )
        yield Volume(arrays, name)


def split_source(source: str) -> tuple[str, str]:
    """The other file or folder that a source names, and the key. Either may be empty."""
    place, _, key = source.rpartition(":")
    for candidate in ((place, key), (source, "")):
        if candidate[0].lower().endswith((*SUFFIXES, "/")):
            return candidate
    return "", source


def is_folder(place: str) -> bool:
    return place.endswith("/") and not place.rstrip("/").lower().endswith(ZARR)


def check_sources(sources: Mapping[str, str], paths: Sequence[str | os.PathLike[str]]) -> None:
    """Refuse to pair one file with several volumes, which would go unnoticed if shapes agree."""
    lone = len(paths) == 1 and os.fspath(paths[0]).rstrip("/").lower().endswith(SUFFIXES)
    for role, source in sources.items():
        place = split_source(source)[0]
        if place and not is_folder(place) and not lone:
            raise UsageError(f"one {role} file cannot serve several volumes; give a FOLDER/")


def _namesake(path: Path, folder: Path) -> Path:
    """The volume in a folder that has the same name, perhaps with another extension."""
    names = (folder / f"{path.stem}{suffix}" for suffix in (path.suffix, *SUFFIXES))
    return next((name for name in names if name.exists()), folder / path.name)


def _open(path: Path, name: str, stack: ExitStack) -> Any:
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise InputError(f"{name}: expected a name that ends in {', '.join(SUFFIXES)}")
    if not path.exists():
        raise InputError(f"{name}: no such file")
    library = require("h5py" if suffix in HDF5 else "zarr", "em")
    try:
        if suffix in HDF5:
            return stack.enter_context(library.File(path, "r"))
        if suffix in ZARR:
            return library.open(path, mode="r")
        from jaxvessel.em.tiff import stack_store

        return library.open(stack.enter_context(stack_store(path)), mode="r")
    except Exception as error:  # each format has errors of its own
        raise InputError(f"{name}: cannot be opened: {error}") from error


def _pick(root: Any, key: str, name: str, or_itself: bool = False) -> Any:
    if _is_array(root):
        if key == "." or or_itself:
            return root
        raise InputError(f"{name}: is one array, with no key {key!r}")
    if key == "." or not _is_array(array := root.get(key)):
        raise InputError(f"{name}: has no array {key!r}, but {_keys(root)}")
    return array


def _is_array(node: Any) -> bool:
    return hasattr(node, "dtype")


def _keys(root: Any) -> str:
    return "one array" if _is_array(root) else ", ".join(sorted(root.keys())[:20]) or "nothing"
