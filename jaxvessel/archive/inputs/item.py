"""One input as a task sees it, wherever its bytes lie."""

import errno
import io
import json
import posixpath
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from jaxvessel.archive.inputs import containers
from jaxvessel.archive.inputs.entry import Entry
from jaxvessel.archive.store import storage
from jaxvessel.errors import InputError, UsageError, hide_secrets

MAX_READ_BYTES = 2**31  # a stray video or a zip bomb must not take the worker's memory
_PREFETCH_BYTES = 2**25
_STREAM_PREFETCH_BYTES = 2**28
_HEAD_BYTES = 4096


class Input:
    """A file, or a group of files from one folder.

    Attributes:
        name: Its name in the results. Unique, and safe to use as a path below the output folder.
        size: Its length in bytes.
        fields: The other columns of its row in a list, as text.
        decimal_comma: Whether a comma in those columns marks decimals.
        parts: The files of a group. Empty for a single file.
        companions: The files that go with it, by the keys of `Task.companions`.
        edits: The content of its earlier files that a person has edited, by their folder in
            `Task.correctable`.

    Example:
        >>> item = Input.from_path(Path("photos/left.jpg"))
        >>> item.name, item.size == len(item.read())
        ('photos/left.jpg', True)
    """

    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        self.make_work_folder: Callable[[], Path] | None = None  # the runner sets it
        self.name, self.size = entry.name, entry.size
        self.fields: dict[str, str] = json.loads(entry.fields) if entry.fields else {}
        self.decimal_comma = entry.decimal_comma
        self.parts = tuple(map(Input, entry.parts))
        self.companions = {key: Input(other) for key, other in entry.companions}
        self.edits: dict[str, bytes] = {}  # the runner sets it
        self._data: bytes | None = None

    @property
    def location(self) -> str:
        """The path or URL of the file or its container, without any password or signature."""
        return hide_secrets(self.entry.location)

    @classmethod
    def from_path(cls, path: Path, parts: Iterable["Input"] = ()) -> "Input":
        """Make the input for a local file, or for a group of `parts` in the folder at `path`."""
        size = path.stat().st_size if path.is_file() else 0
        return cls(Entry(path.as_posix(), str(path), size, parts=tuple(p.entry for p in parts)))

    def read(self, check: Callable[[bytes], object] | None = None) -> bytes:
        """Return the file's content.

        `check` is shown the first 4 KiB of a large file, and may raise to spare reading the rest.
        """
        entry = self.entry
        if self._data is not None:
            return self._data
        if entry.size > MAX_READ_BYTES:
            raise InputError(
                f"{self.name}: {entry.size:,} bytes is over the limit of {MAX_READ_BYTES:,}"
            )
        if check and entry.size > _PREFETCH_BYTES:
            check(self._head())
        with self._reading():
            if not entry.member:
                return storage.read_file(entry.location)
            content = io.BytesIO()  # joining the pieces would need twice the memory
            content.writelines(containers.member_chunks(entry))
            return content.getvalue()

    @contextmanager
    def local_path(self) -> Iterator[Path]:
        """Yield the file's path here, or a temporary copy of the same name. A group is a folder."""
        entry = self.entry
        files = self.parts or (self,)
        if entry.problem:
            raise InputError(f"{self.name}: {entry.problem}")
        if not (files[0].entry.member or storage.is_url(entry.location)):
            yield Path(entry.location)
            return
        with tempfile.TemporaryDirectory(prefix="jaxvessel-") as folder:
            if entry.size > shutil.disk_usage(folder).free:
                raise OSError(errno.ENOSPC, f"no room in TMPDIR for {entry.size:,} bytes")
            home = posixpath.commonpath([posixpath.dirname(file.name) for file in files])
            root = Path(folder, posixpath.basename(self.name)) if self.parts else Path(folder)
            for file in files:
                path = root / file.name[len(home) :].lstrip("/")
                path.parent.mkdir(parents=True, exist_ok=True)
                file._copy_to(path)
            yield root if self.parts else path

    def work_folder(self) -> Path:
        """Return a local folder for half-finished work on this input, during a run.

        It outlasts a kill, so that the next run can go on from there. It is deleted once the input
        is done, and another is given if the input or the settings change.
        """
        if not self.make_work_folder:
            raise UsageError("only the input of a running task has a work folder")
        return self.make_work_folder()

    def prefetch(self) -> int | None:
        """Read a small input now, while others are being computed, and return its CRC-32."""
        if not 0 < self.size <= _PREFETCH_BYTES:
            return None
        checksum = 0
        for file in self.parts or (self,):
            file._data = file.read()
            checksum = zlib.crc32(file._data, checksum)
        return checksum

    def prefetch_in_order(self, streams: containers.Streams) -> None:
        """Read whatever lies in a compressed tar, where going back means starting again."""
        files = self.parts or (self,)
        if not (member := files[0].entry.member) or member.kind != "stream":
            return
        if self.size <= (_STREAM_PREFETCH_BYTES if self.parts else _PREFETCH_BYTES):
            for file in sorted(files, key=lambda f: f.entry.member.offset if f.entry.member else 0):
                with file._reading():
                    file._data = streams.read(file.entry)

    def _head(self) -> bytes:
        with self._reading():
            if self.entry.member:
                return next(containers.member_chunks(self.entry, _HEAD_BYTES))[:_HEAD_BYTES]
            return storage.read_file(self.entry.location, 0, _HEAD_BYTES)

    def _copy_to(self, path: Path) -> None:
        with self._reading(), path.open("wb") as copy:
            if self._data is not None:
                copy.write(self._data)
            elif self.entry.member:
                copy.writelines(containers.member_chunks(self.entry))
            else:
                with storage.open_file(self.entry.location) as file:
                    shutil.copyfileobj(file, copy, 2**24)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        if self.entry.problem:
            raise InputError(f"{self.name}: {self.entry.problem}")
        try:
            yield
        except UsageError:
            raise
        except containers.READ_ERRORS as error:
            raise InputError(f"{self.name}: cannot be read: {hide_secrets(str(error))}") from error
