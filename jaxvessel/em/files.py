"""Finds a volume's arrays in HDF5 files, Zarr stores and TIFF stacks."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from jaxvessel.em.volume import ROLES, Volume
from jaxvessel.errors import InputError, UsageError, require

HDF5, TIFF, ZARR = (".h5", ".hdf5", ".hdf"), (".tif", ".tiff"), (".zarr",)
SUFFIXES = (*HDF5, *TIFF, *ZARR)
_MOST_KEYS_SHOWN, _DEEPEST_KEY_SHOWN = 20, 5


@contextmanager
def open_volume(
    path: str | os.PathLike[str],
    sources: Mapping[str, str] | None = None,
    *,
    name: str | None = None,
) -> Iterator[Volume]:
    """Open an HDF5 file, a Zarr store or a TIFF stack without reading its voxels.

    Each role is looked for under its own name. A TIFF stack, or a Zarr store that is one
    array, is `raw`.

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
    """What a file does hold, as keys that a user can pass on."""
    if _is_array(root):
        return "one array"
    return ", ".join(islice(_array_keys(root, _DEEPEST_KEY_SHOWN), _MOST_KEYS_SHOWN)) or "nothing"


def _array_keys(group: Any, depth: int) -> Iterator[str]:
    # The limits end the walk in a file whose links make a loop.
    for key in sorted(group.keys())[:_MOST_KEYS_SHOWN]:
        node = group.get(key)  # None for a broken link
        if _is_array(node) or node is None or depth == 1:
            yield key
        else:
            yield from (f"{key}/{below}" for below in _array_keys(node, depth - 1))
