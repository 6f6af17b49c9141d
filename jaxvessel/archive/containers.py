"""Lists and reads the members of zip and tar files without unpacking them."""

import bz2
import gzip
import io
import lzma
import struct
import tarfile
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any

from jaxvessel.archive import storage
from jaxvessel.archive.entry import Entry, Member, safe_name

_DECOMPRESSORS: dict[str, Any] = {
    ".tar.gz": gzip.open,
    ".tgz": gzip.open,
    ".tar.bz2": bz2.open,
    ".tar.xz": lzma.open,
}
SUFFIXES = (".zip", ".tar", *_DECOMPRESSORS)
READ_ERRORS = (
    OSError,
    EOFError,
    NotImplementedError,
    UnicodeDecodeError,
    lzma.LZMAError,
    struct.error,
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
)
_ZIP_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and the extra field
_CHUNK_BYTES = 2**24


def list_members(container: Entry) -> tuple[list[Entry], str]:
    """The files inside, by their path there, and the reason if some could not be listed."""
    is_zip = container.location.lower().endswith(".zip")
    members = []
    seen: Counter[str] = Counter()
    try:
        for entry in _zip_members(container) if is_zip else _tar_members(container):
            members.append(entry._replace(repeat=seen[entry.name]))
            seen[entry.name] += 1
    except READ_ERRORS as error:
        return members, f"damaged or incomplete {'zip' if is_zip else 'tar'} file: {error}"
    return members, ""


class Streams:
    """Keeps a compressed tar open, so that reading its members in order takes one pass."""

    def __init__(self) -> None:
        self._stack = ExitStack()
        self._open: tuple[str, IO[bytes]] | None = None

    def read(self, entry: Entry) -> bytes:
        assert entry.member
        try:
            if self._open is None or self._open[0] != entry.location:
                self.close()
                self._open = entry.location, self._stack.enter_context(_open_tar(entry.location))
            self._open[1].seek(entry.member.offset)
            return self._open[1].read(entry.size)
        except READ_ERRORS:
            self.close()
            raise

    def close(self) -> None:
        self._open = None
        self._stack.close()


def member_chunks(entry: Entry) -> Iterator[bytes]:
    """A member's content, piece by piece. A zip's checksum is verified."""
    member = entry.member
    assert member
    with ExitStack() as stack:
        file: Any
        if member.kind == "zip":
            file = stack.enter_context(_open_at(entry.location, member.offset, member.packed_size))
            file.seek(sum(_ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size))), io.SEEK_CUR)
            info = zipfile.ZipInfo(member.name)
            info.compress_type, info.compress_size = member.method, member.packed_size
            info.file_size, info.CRC = entry.size, int(entry.version)
            file = zipfile.ZipExtFile(file, "r", info)
        elif member.kind == "tar":
            file = stack.enter_context(_open_at(entry.location, member.offset, entry.size))
        else:
            file = stack.enter_context(_open_tar(entry.location))
            file.seek(member.offset)
        left = entry.size
        while left:
            if not (chunk := file.read(min(left, _CHUNK_BYTES))):
                raise EOFError("the archive ends inside this file")
            left -= len(chunk)
            yield chunk


def _open_at(location: str, offset: int, size: int) -> IO[bytes]:
    if storage.is_url(location) and size < _CHUNK_BYTES:
        # One request, with room for the longest zip header.
        return io.BytesIO(storage.read_file(location, offset, size + 2**17 + _ZIP_HEADER.size))
    file = storage.open_file(location)
    file.seek(offset)
    return file


def _decompressor(location: str) -> Any:
    return next((f for end, f in _DECOMPRESSORS.items() if location.lower().endswith(end)), None)


@contextmanager
def _open_tar(location: str) -> Iterator[IO[bytes]]:
    decompress = _decompressor(location)
    with storage.open_file(location) as file, decompress(file) if decompress else file as plain:
        yield plain


def _zip_members(container: Entry) -> Iterator[Entry]:
    with storage.open_file(container.location) as file, zipfile.ZipFile(file) as archive:
        for info in archive.infolist():
            if info.filename.endswith(("/", "\\")):
                continue
            member = Member(
                info.filename, "zip", info.header_offset, info.compress_size, info.compress_type
            )
            problem = "the zip is encrypted" if info.flag_bits & 1 else ""
            name = safe_name(info.filename)
            yield Entry(name, container.location, info.file_size, info.CRC, member, problem=problem)


def _tar_members(container: Entry) -> Iterator[Entry]:
    kind = "stream" if _decompressor(container.location) else "tar"
    with _open_tar(container.location) as file, tarfile.open(fileobj=file, mode="r:") as archive:
        places: dict[str, tuple[int, int]] = {}
        while info := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]  # it would keep them all
            if info.isdir():
                continue
            place = places.get(info.linkname) if info.islnk() else None
            if info.isreg() and not info.issparse():
                place = places[info.name] = info.offset_data, info.size
            offset, size = place or (info.offset, 0)
            # A tar has no checksum of its members, so any change to it counts for them all.
            yield container._replace(
                name=safe_name(info.name),
                size=size,
                member=Member(info.name, kind, offset),
                problem="" if place else "a link, sparse file or device in the tar",
            )
        # tarfile takes a cut-off or damaged header for the end. The true end is two zero blocks,
        # and reading on to the last byte verifies a compressed tar's checksum.
        if not (rest := file.read(tarfile.BLOCKSIZE)):
            raise EOFError("it has no end mark")
        while rest:
            if rest.strip(b"\0"):
                raise tarfile.ReadError("a header cannot be read")
            rest = file.read(_CHUNK_BYTES)
