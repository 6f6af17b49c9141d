"""Finds a volume's arrays in HDF5 files, Zarr stores and TIFF stacks."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxvessel.em.volume import ROLES, Volume
from jaxvessel.em.voxel_size import VoxelSize, first_multiscale, from_attributes, from_tiff
from jaxvessel.engine.blocks import Box
from jaxvessel.errors import InputError, UsageError, is_shortage, require
from jaxvessel.io.large import LazyImage, open_array

HDF5, TIFF, ZARR = (".h5", ".hdf5", ".hdf"), (".tif", ".tiff"), (".zarr",)
SUFFIXES = (*HDF5, *TIFF, *ZARR)
_MOST_KEYS_SHOWN, _DEEPEST_KEY_SHOWN = 20, 5


@contextmanager
def open_volume(
    path: str | os.PathLike[str],
    sources: Mapping[str, str] | None = None,
    *,
    name: str | None = None,
    voxel_size: Sequence[float] | None = None,
    inverted: bool | None = None,
) -> Iterator[Volume]:
    """Open an HDF5 file, a Zarr store or a TIFF stack without reading its voxels.

    Each role is looked for under its own name. A TIFF stack, or a Zarr store that is one
    array or one OME-Zarr image, is `raw`.

    Args:
        sources: Other places, by role. Each is a key in the file, `FILE[:KEY]`, `FOLDER/[:KEY]`
            for the file of the same name there, "." for a file's one array, or "none".
        voxel_size: (z, y, x) in nanometres. By default the first that the files record.
        inverted: See `Volume`.

    Example:
        >>> with open_volume("volumes/cells.h5", {"neurons": "none"}) as volume:
        ...     volume.shape, list(volume.arrays)
        ((4, 32, 32), ['boundary', 'fragments'])
    """
    path, sources = Path(path), dict(sources or {})
    name = name or str(path)
    if unknown := set(sources) - set(ROLES):
        raise UsageError(f"{', '.join(sorted(unknown))}: not one of {', '.join(ROLES)}")
    if sources.get("boundary", "none") != "none":  # a named map outranks affinities that lie about
        sources.setdefault("affinities", "none")
    with ExitStack() as stack:
        main = _open(path, name, stack)
        found: dict[str, _Node] = {}
        files = [main]
        for role in ROLES:
            source = sources.get(role)
            if source is None:
                if main.is_image:
                    found |= {role: main} if role == "raw" and "." not in sources.values() else {}
                elif role in main.content:
                    found[role] = _pick(main, role)
            elif source != "none":
                place, key = split_source(source)
                if not place:
                    found[role] = _pick(main, key)
                else:
                    file = _namesake(path, Path(place)) if is_folder(place) else Path(place)
                    files.append(other := _open(file, f"{name}: {file.name}", stack))
                    found[role] = other if other.is_image and not key else _pick(other, key or role)
        if not found:
            raise InputError(
                f"{name}: has none of the keys {', '.join(ROLES)}, but {_keys(main)}. "
                "Name its arrays with options such as --raw KEY."
            )
        arrays = {role: _array(node, role, stack) for role, node in found.items()}
        nodes = [*found.values(), *files]
        size = _recorded_voxel_size(nodes) if voxel_size is None else tuple(voxel_size)
        yield Volume(arrays, name, voxel_size=size, inverted=inverted)


class _Node(NamedTuple):
    """A file, or something in it."""

    path: Path  # in a Zarr store, its own folder
    name: str  # for messages
    content: Any  # an h5py or Zarr array or group, or None for a TIFF

    @property
    def is_image(self) -> bool:
        """Whether it is one array, a TIFF stack or an OME-Zarr image."""
        content = self.content
        return content is None or _is_array(content) or bool(first_multiscale(content.attrs))


@dataclass(frozen=True)
class _ChannelsFirst:
    """An image whose channels come last, as an array in which they come first."""

    image: LazyImage

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.image.shape[-1], *self.image.shape[:-1])

    @property
    def dtype(self) -> np.dtype:
        return self.image.dtype

    def __getitem__(self, box: Box) -> np.ndarray:
        return np.moveaxis(self.image[*box[1:], box[0]], -1, 0)


def _array(node: _Node, role: str, stack: ExitStack) -> Any:
    if _is_array(node.content):
        return node.content
    with _opening(node.name, node.path):
        image = stack.enter_context(open_array(node.path, axes=3))
        return _ChannelsFirst(image) if role == "affinities" else image.without_channels()


def _recorded_voxel_size(nodes: Sequence[_Node]) -> VoxelSize | None:
    """Return the first voxel size that any of the nodes records."""
    for path, name, content in nodes:
        try:
            if size := from_tiff(path) if content is None else from_attributes(content.attrs):
                return size
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            raise InputError(f"{name}: {error}. Give --voxel-size Z Y X.") from error
    return None


def split_source(source: str) -> tuple[str, str]:
    """Return the other file or folder that a source names, and the key. Either may be empty."""
    place, _, key = source.rpartition(":")
    for candidate in ((place, key), (source, "")):
        if candidate[0].lower().endswith((*SUFFIXES, "/")):
            return candidate
    return "", source


def is_folder(place: str) -> bool:
    """Say whether a source's place is a folder of volumes, which a Zarr store is not."""
    return place.endswith("/") and not place.rstrip("/").lower().endswith(ZARR)


def check_sources(sources: Mapping[str, str], paths: Sequence[str | os.PathLike[str]]) -> None:
    """Refuse to pair one file with several volumes, which would go unnoticed if shapes agree."""
    lone = len(paths) == 1 and os.fspath(paths[0]).rstrip("/").lower().endswith(SUFFIXES)
    names = Counter(path.name for path in {Path(p) for p in paths})
    shared = [name for name, n in names.items() if n > 1 and name.lower().endswith(SUFFIXES)]
    for role, source in sources.items():
        place = split_source(source)[0]
        if shared and is_folder(place):
            raise UsageError(
                f"several volumes are named {shared[0]}, and would get the same {role} from {place}"
            )
        if place and not is_folder(place) and not lone:
            raise UsageError(f"one {role} file cannot serve several volumes; give a FOLDER/")


def _namesake(path: Path, folder: Path) -> Path:
    """Find the volume in a folder that has the same name, perhaps with another extension."""
    names = (folder / f"{path.stem}{suffix}" for suffix in (path.suffix, *SUFFIXES))
    return next((name for name in names if name.exists()), folder / path.name)


def _open(path: Path, name: str, stack: ExitStack) -> _Node:
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise InputError(f"{name}: expected a name that ends in {', '.join(SUFFIXES)}")
    if not path.exists():
        raise InputError(f"{name}: no such file")
    library = require("h5py" if suffix in HDF5 else "zarr", "em")
    with _opening(name, path):
        if suffix in HDF5:
            return _Node(path, name, stack.enter_context(library.File(path, "r")))
        return _Node(path, name, library.open(path, mode="r") if suffix in ZARR else None)


@contextmanager
def _opening(name: str, path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each format has errors of its own
        if is_shortage(error):
            raise
        cause = str(error).removeprefix(f"{path}: ").removeprefix("cannot be read: ")
        raise InputError(f"{name}: cannot be opened: {cause}") from error


def _pick(file: _Node, key: str) -> _Node:
    if file.is_image:
        if key == ".":
            return file
        if file.content is None or _is_array(file.content):
            raise InputError(f"{file.name}: is one array, with no key {key!r}")
    content = None if key == "." else file.content.get(key)
    if content is None or not (node := _Node(file.path / key, file.name, content)).is_image:
        raise InputError(f"{file.name}: has no array {key!r}, but {_keys(file)}")
    return node


def _is_array(content: Any) -> bool:
    return hasattr(content, "dtype")


def _keys(file: _Node) -> str:
    """List what a file does hold, as keys that a user can pass on."""
    if file.is_image:
        return "one array"
    keys = _array_keys(file.content, _DEEPEST_KEY_SHOWN)
    return ", ".join(islice(keys, _MOST_KEYS_SHOWN)) or "nothing"


def _array_keys(group: Any, depth: int) -> Iterator[str]:
    # The limits end the walk in a file whose links make a loop.
    for key in sorted(group.keys())[:_MOST_KEYS_SHOWN]:
        node = group.get(key)  # None for a broken link
        if _is_array(node) or node is None or depth == 1:
            yield key
        else:
            yield from (f"{key}/{below}" for below in _array_keys(node, depth - 1))
