"""Tells the files that we wrote from those that people edited, and never destroys an edit."""

import hashlib
import zlib
from collections.abc import Mapping
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path
from typing import IO, NamedTuple

from jaxvessel.archive.store import storage
from jaxvessel.archive.store.storage import STATE, Folder, Status
from jaxvessel.errors import InputError

SET_ASIDE = "set-aside"
WRITTEN = f"{STATE}/written"  # an empty file for the digest of each table that we have written
_PNG = b"\x89PNG\r\n\x1a\n"
_CHUNK_BYTES = 2**22


class Saved(NamedTuple):
    """What the journal keeps of an output file.

    Format 1 kept only the size. Its `digest` is empty, and its `version` is the journal's date.
    """

    size: int
    digest: str
    version: int | str  # of the file as we wrote it, which spares reading it again
    edit: int | str | None = None  # the version of a person's edit, once one has been seen
    used: str = ""  # the digest of the edit that the row was made from


class State(Enum):
    """What has become of an output file since it was written."""

    MISSING = auto()
    OURS = auto()
    EDITED = auto()
    TORN = auto()
    SHORTER = auto()  # edited or cut off: only computing the file again can tell


def state_of(folder: Folder, name: str, saved: Saved | None, found: Status | None) -> State:
    """Say what has become of an output file, given its record, if any, and its status."""
    if found is None:
        return State.MISSING
    location = folder.path(name)
    if saved and found.version == saved.edit:
        return State.EDITED
    if saved and found.size == saved.size:
        if saved.digest:
            same = found.version == saved.version or content_digest(location) == saved.digest
        else:
            same = not folder.remote and int(storage.status(location).version) <= int(saved.version)
        if same:
            return State.OURS
    with storage.open_file(location) as file:
        head = file.read(len(_PNG))
        if head == _PNG:
            return State.EDITED if _has_whole_chunks(file) else State.TORN
        # A power cut leaves a file empty, or with zeros where its content should be.
        if not any(head) and (name.endswith(".png") or _only_zeros(file)):
            return State.TORN
    return State.EDITED if saved and found.size >= saved.size else State.SHORTER


def save_files(
    folder: Folder,
    files: Mapping[str, bytes | Path],
    earlier: Mapping[str, Saved],
    same_input: bool,
    orphans_since_ns: int | None,
) -> dict[str, Saved]:
    """Put one input's files in place of its `earlier` ones, and return their records.

    An edit stays where it is if it belongs to the same input, and is set aside if not. A file that
    the journal does not know is set aside if a run that died may have written it: if it is no older
    than `orphans_since_ns`. Otherwise it is somebody else's, and the input fails.
    """
    records: dict[str, Saved] = {}
    try:
        for name, content in files.items():
            size = content.stat().st_size if isinstance(content, Path) else len(content)
            digest, saved, found = content_digest(content), earlier.get(name), folder.status(name)
            state = state_of(folder, name, saved, found)
            if found and state in (State.EDITED, State.SHORTER):
                if content_digest(folder.path(name)) == content_digest(content, found.size):
                    pass  # it is this very file, or the start of it
                elif saved and (same_input or saved.digest == digest):
                    records[name] = Saved(size, digest, 0, found.version)
                    continue
                elif saved or _is_newer(folder.path(name), orphans_since_ns):
                    set_aside(folder, name)
                else:
                    raise InputError(f"{name} is in the way, and jaxvessel did not write it")
            folder.write(name, content)
            found = folder.status(name)
            records[name] = Saved(size, digest, found.version if found else 0)
    except (InputError, OSError):
        clear_files(folder, {n: record for n, record in records.items() if n not in earlier})
        raise
    clear_files(folder, {name: saved for name, saved in earlier.items() if name not in files})
    return records


def clear_files(folder: Folder, files: Mapping[str, Saved]) -> None:
    """Delete files that are as we wrote them, and set aside those that people have edited."""
    for name, saved in files.items():
        state = state_of(folder, name, saved, folder.status(name))
        if state in (State.EDITED, State.SHORTER):
            set_aside(folder, name)
        elif state is not State.MISSING:
            folder.remove(name)


def save_shared(folder: Folder, name: str, content: bytes | Path) -> str:
    """Write a file of the whole run and return its digest. One that is not ours is set aside."""
    digest = content_digest(content)
    folder.write(f"{WRITTEN}/{digest}", b"")  # first, so that other shards know it for ours
    try:
        found = content_digest(folder.path(name))
        if found != digest and not storage.exists(folder.path(f"{WRITTEN}/{found}")):
            set_aside(folder, name)
    except FileNotFoundError:
        found = ""
    if found != digest:
        folder.write(name, content)
    return digest


def is_shared_edit(folder: Folder, name: str) -> bool:
    """Say whether a file of the whole run exists, and is not one that `save_shared` wrote."""
    location = folder.path(name)
    return storage.exists(location) and not folder.status(f"{WRITTEN}/{content_digest(location)}")


def note_as_ours(folder: Folder, *contents: bytes | Path | str) -> None:
    """Record that a file is ours if it has one of these contents, or those at these locations."""
    for content in contents:
        with suppress(FileNotFoundError):
            folder.write(f"{WRITTEN}/{content_digest(content)}", b"")


def set_aside(folder: Folder, name: str) -> None:
    """Move a file to where no run will touch it again."""
    folder.move(name, f"{SET_ASIDE}/{folder.run}/{name}")


def _is_newer(location: str, than_ns: int | None) -> bool:
    return than_ns is not None and (not than_ns or int(storage.status(location).version) >= than_ns)


def content_digest(content: bytes | Path | str, length: int | None = None) -> str:
    """Hash bytes, or the file at a location; with `length`, only so much of its start."""
    if isinstance(content, bytes):
        return hashlib.sha256(content[:length]).hexdigest()[:16]
    hashed, left = hashlib.sha256(), 2**63 if length is None else length
    with storage.open_file(str(content)) as file:
        while left and (chunk := file.read(min(left, _CHUNK_BYTES))):
            hashed.update(chunk)
            left -= len(chunk)
    return hashed.hexdigest()[:16]


def _has_whole_chunks(file: IO[bytes]) -> bool:
    """Say whether the chunks of a PNG have the right checksums, all the way to its end mark."""
    while len(header := file.read(8)) == 8:
        body = file.read(int.from_bytes(header[:4]))
        if file.read(4) != zlib.crc32(header[4:] + body).to_bytes(4):
            return False
        if header[4:] == b"IEND":
            return True
    return False


def _only_zeros(file: IO[bytes]) -> bool:
    return not any(chunk.strip(b"\0") for chunk in iter(lambda: file.read(_CHUNK_BYTES), b""))
