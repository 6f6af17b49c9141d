"""Lists and reads the members of zip and tar files without unpacking them."""

import bz2
import gzip
import io
import lzma
import mmap
import struct
import tarfile
import tempfile
import threading
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from typing import IO, Any

from jaxvessel.archive.inputs.entry import Entry, Member
from jaxvessel.archive.inputs.names import safe_name, without_query
from jaxvessel.archive.store import storage
from jaxvessel.errors import hide_secrets, is_shortage

_DECOMPRESSORS: dict[str, Any] = {
    ".tar.gz": gzip.open,
    ".tgz": gzip.open,
    ".tar.bz2": bz2.open,
    ".tar.xz": lzma.open,
}
SUFFIXES = (".zip", ".tar", *_DECOMPRESSORS)
READ_ERRORS = (
    *(OSError, EOFError, NotImplementedError, ValueError, struct.error),
    *(lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile, zlib.error),
)
_ZIP_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and the extra field
_ZIP_ENCRYPTED, _ZIP_UTF8, _DEFLATE64 = 1, 0x800, 9
_CHUNK_BYTES = 2**24
_HEADER_BLOCK_BYTES = 2**13  # what one request fetches while a remote tar's headers are read
_unpacking = threading.Lock()


def file_name(container: Entry) -> str:
    """Return a container's own path in lower case, whose ending gives its format."""
    return (container.inner_path() or without_query(container.location)).lower()


def list_members(container: Entry) -> tuple[list[Entry], str]:
    """Return the files inside, named by their paths there, and why any could not be listed."""
    is_zip = file_name(container).endswith(".zip")
    members = []
    seen: Counter[str] = Counter()
    try:
        for entry in _zip_members(container) if is_zip else _tar_members(container):
            members.append(entry._replace(repeat=seen[entry.name]))
            seen[entry.name] += 1
    except READ_ERRORS as error:
        if is_shortage(error):
            raise
        kind = "zip" if is_zip else "tar"
        return members, hide_secrets(f"damaged or incomplete {kind} file: {error}")
    return members, ""


class Streams:
    """Keeps a compressed tar open, so that reading its members in order takes one pass."""

    def __init__(self) -> None:
        self._stack = ExitStack()
        self._open: tuple[Entry, IO[bytes]] | None = None

    def read(self, entry: Entry) -> bytes:
        """Return the content of one member."""
        assert entry.member
        container = _container_of(entry)
        try:
            if self._open is None or self._open[0] != container:
                self.close()
                self._open = container, self._stack.enter_context(_open_tar(container))
            self._open[1].seek(entry.member.offset)
            return b"".join(_chunks(self._open[1], entry, _CHUNK_BYTES))
        except READ_ERRORS:
            self.close()
            raise

    def close(self) -> None:
        """Close the tar that is open, if any."""
        self._open = None
        self._stack.close()


def member_chunks(entry: Entry, chunk_bytes: int = _CHUNK_BYTES) -> Iterator[bytes]:
    """Yield a member's content piece by piece, and raise if it is not the one that was listed."""
    member, container = entry.member, _container_of(entry)
    assert member
    with ExitStack() as stack:
        file: Any
        if member.kind == "zip":
            file = stack.enter_context(_open_at(container, member.offset, member.packed_size))
            file.seek(sum(_ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size))), io.SEEK_CUR)
            if member.method == _DEFLATE64:
                yield from _inflate64(file, entry, member.packed_size)
                return
            info = zipfile.ZipInfo(member.name)
            info.compress_type, info.compress_size = member.method, member.packed_size
            info.file_size, info.CRC = entry.size, int(entry.version)
            file = zipfile.ZipExtFile(file, "r", info)
        elif member.kind == "tar":
            file = stack.enter_context(_open_at(container, member.offset, entry.size))
        else:
            file = stack.enter_context(_open_tar(container))
            file.seek(member.offset)
        yield from _chunks(file, entry, chunk_bytes)


def _chunks(file: IO[bytes], entry: Entry, chunk_bytes: int) -> Iterator[bytes]:
    left, member = entry.size, entry.member
    while left and (chunk := file.read(min(left, chunk_bytes))):
        left -= len(chunk)
        yield chunk
    # A zip's members have checksums. In a tar that was replaced, an offset leads to another file.
    if member and member.kind != "zip" and not member.outer:
        now = storage.status(entry.location)
        if now.version != entry.version or member.packed_size not in (0, now.size):
            raise OSError("the tar has changed since it was listed")
    if left:
        raise EOFError("the archive ends inside this file")


def _inflate64(file: IO[bytes], entry: Entry, packed_size: int) -> Iterator[bytes]:
    """Decompress what Windows writes into large zips, and `zipfile` cannot read."""
    import inflate64

    inflater, size, checksum = inflate64.Inflater(), 0, 0
    # Small pieces, since each can grow 20,000 times.
    while packed_size and size <= entry.size and (packed := file.read(min(packed_size, 2**13))):
        chunk = inflater.inflate(packed)
        packed_size, size = packed_size - len(packed), size + len(chunk)
        checksum = zlib.crc32(chunk, checksum)
        yield chunk
    if (size, checksum) != (entry.size, entry.version):
        raise zipfile.BadZipFile("Bad CRC-32")


def _container_of(entry: Entry) -> Entry:
    return (entry.member and entry.member.outer) or Entry("", entry.location)


def _open(container: Entry, block_bytes: int = 2**20) -> IO[bytes]:
    if not container.member:
        return storage.open_file(container.location, block_bytes)
    import pyarrow

    with _unpacking:  # each reader has a position of its own in the one copy
        return io.BufferedReader(pyarrow.BufferReader(_unpacked(container)))


@lru_cache(maxsize=4)
def _unpacked(container: Entry) -> mmap.mmap:
    """Copy a container that lies inside another to a file with no name, and map that."""
    with tempfile.TemporaryFile() as file:
        file.writelines(member_chunks(container))
        file.flush()
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _open_at(container: Entry, offset: int, size: int) -> IO[bytes]:
    if storage.is_url(container.location) and size < _CHUNK_BYTES and not container.member:
        room = 2**17 + _ZIP_HEADER.size if file_name(container).endswith(".zip") else 0
        return io.BytesIO(storage.read_file(container.location, offset, size + room))  # one request
    file = _open(container)
    file.seek(offset)
    return file


def _decompressor(container: Entry) -> Any:
    return next(
        (f for end, f in _DECOMPRESSORS.items() if file_name(container).endswith(end)), None
    )


@contextmanager
def _open_tar(container: Entry) -> Iterator[IO[bytes]]:
    if decompress := _decompressor(container):
        with _open(container) as file, decompress(file) as plain:
            yield plain
    else:
        with _open(container, _HEADER_BLOCK_BYTES) as file:
            yield file


def _zip_members(container: Entry) -> Iterator[Entry]:
    outer = container if container.member else None
    with _open(container) as file, zipfile.ZipFile(file) as archive:
        for info in archive.infolist():
            if (name := info.filename).endswith(("/", "\\")):
                continue
            place = info.header_offset, info.compress_size, info.compress_type
            member = Member(name, "zip", *place, outer)
            if not info.flag_bits & _ZIP_UTF8:  # macOS and Info-ZIP write UTF-8 without saying so
                with suppress(UnicodeError):
                    name = name.encode("cp437").decode()
            problem = "the zip is encrypted" if info.flag_bits & _ZIP_ENCRYPTED else ""
            about = container.location, info.file_size, info.CRC
            yield Entry(safe_name(name), *about, member, problem=problem)


def _tar_members(container: Entry) -> Iterator[Entry]:
    kind = "stream" if _decompressor(container) else "tar"
    outer = container if container.member else None
    with _open_tar(container) as file, tarfile.open(fileobj=file, mode="r:") as archive:
        places: dict[str, tuple[int, int]] = {}
        while info := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]  # it would keep them all
            if info.isdir():
                continue
            place = places.get(info.linkname) if info.islnk() else None
            if info.isreg() and not info.issparse():
                place = places[info.name] = info.offset_data, info.size
            offset, size = place or (info.offset, 0)
            member = Member(info.name, kind, offset, container.size, 0, outer)
            problem = "" if place else "a link, sparse file or device in the tar"
            # A tar has no checksum of its members, so any change to it counts for them all.
            about = container.location, size, container.version
            yield Entry(safe_name(info.name), *about, member, problem=problem)
        # tarfile takes a cut-off or damaged header for the end. The true end is two zero blocks,
        # and reading on to the last byte verifies a compressed tar's checksum.
        if not (rest := file.read(tarfile.BLOCKSIZE)):
            raise EOFError("it has no end mark")
        while rest:
            if rest.strip(b"\0"):
                raise tarfile.ReadError("a header cannot be read")
            rest = file.read(_CHUNK_BYTES)
