"""Local paths and fsspec URLs behind the few operations that a run needs."""

import os
import re
import shutil
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import IO, Any, NamedTuple

from jaxvessel.errors import UsageError, require

STATE = ".jaxvessel"  # the runner's own folder inside an output folder
_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+]+(://|::)")
_EXTRAS = {"s3": ("s3fs", "s3"), "gs": ("gcsfs", "gcs"), "gcs": ("gcsfs", "gcs")}
_PROCESS = os.urandom(6).hex()  # process ids repeat from one node to the next
_temporary_numbers = count()


class Status(NamedTuple):
    """`kind` is "file", "folder" or "special"; `version` changes when the content does."""

    kind: str
    size: int
    version: int | str


def is_url(location: str) -> bool:
    return _URL.match(location) is not None


def locate(path: str | os.PathLike[str]) -> str:
    """An absolute path or a URL, which means the same on every worker."""
    text = os.fspath(path).removeprefix("file://")
    return text.rstrip("/") if is_url(text) else Path(text).expanduser().resolve().as_posix()


def locate_input(path: str | os.PathLike[str]) -> str:
    """Like `locate`, but a link to a file keeps its own name, as git-annex and DVC need."""
    location = locate(path)
    if is_url(location) or Path(location).is_dir():
        return location
    given = Path(os.fspath(path).removeprefix("file://"))
    return f"{locate(given.parent).rstrip('/')}/{given.name}"


def filesystem(url: str) -> tuple[Any, str]:
    """A URL's fsspec file system, and the path within it."""
    import fsspec

    for scheme in re.findall(r"(\w+)://", url):
        if scheme in _EXTRAS:
            require(*_EXTRAS[scheme])
    try:
        # Cached listings would hide what other workers and runs have written since.
        return fsspec.core.url_to_fs(url, use_listings_cache=False)
    except (ImportError, ValueError) as error:
        raise UsageError(f"cannot use {url}: {error}") from error


@contextmanager
def _reaching(url: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise
    except Exception as error:  # each cloud library has its own, as for missing credentials
        raise OSError(f"cannot reach {url}: {error}") from error


def open_file(location: str) -> IO[bytes]:
    if not is_url(location):
        return open(location, "rb")
    fs, path = filesystem(location)
    with _reaching(location):
        return fs.open(path, "rb", block_size=2**20)


def read_file(location: str, start: int = 0, size: int | None = None) -> bytes:
    if is_url(location):
        fs, path = filesystem(location)
        if size == 0:
            return b""
        with _reaching(location):
            return fs.cat_file(path, start=start or None, end=size and start + size)
    with open(location, "rb", buffering=0 if size is None else -1) as file:
        if start:
            file.seek(start)
        return file.read(-1 if size is None else size)


def status(location: str) -> Status:
    if is_url(location):
        fs, path = filesystem(location)
        with _reaching(location):
            return _remote_status(fs.info(path))
    found = os.stat(location)
    kinds = {stat.S_IFREG: "file", stat.S_IFDIR: "folder"}
    return Status(
        kinds.get(stat.S_IFMT(found.st_mode), "special"), found.st_size, found.st_mtime_ns
    )


def exists(location: str) -> bool:
    try:
        status(location)
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


def remote_files(url: str) -> Iterator[tuple[str, Status]]:
    """Every file below a URL, by its path below it, from one listing."""
    fs, root = filesystem(url)
    with _reaching(url):
        found = fs.find(root, detail=True)
    for path, info in found.items():
        if info["type"] == "file" and not path.endswith("/"):
            yield path[len(root) :].lstrip("/"), _remote_status(info)


def _remote_status(info: dict[str, Any]) -> Status:
    keys = ("ETag", "etag", "mtime", "LastModified", "last_modified", "created")
    version = next((str(info[key]) for key in keys if info.get(key)), "")
    return Status("folder" if info["type"] == "directory" else "file", info["size"] or 0, version)


class Folder:
    """An output folder. Each file appears whole or not at all."""

    def __init__(self, location: str, run: str = "") -> None:
        self.location = location
        self.remote = is_url(location)
        self.scratch = f"{location}/{STATE}/scratch/{run}"

    def path(self, name: str) -> str:
        if name.startswith("/") or ".." in name.split("/"):
            raise UsageError(f"{name!r} would lie outside the output folder")
        return f"{self.location}/{name}"

    def write(self, name: str, data: bytes | Path) -> int:
        """Save bytes, or take over a finished temporary file. Returns the size."""
        size = data.stat().st_size if isinstance(data, Path) else len(data)
        if self.remote:
            fs, path = self._remote_target(name)
            if isinstance(data, Path):
                fs.put_file(str(data), path)
                data.unlink()
            else:
                fs.pipe_file(path, data)
            return size
        temporary, target = self.temporary(), self.path(name)
        if isinstance(data, Path):
            shutil.move(data, temporary)
            os.chmod(temporary, os.stat(self.scratch).st_mode & 0o666)  # mkstemp's is private
        else:
            with open(temporary, "wb") as file:
                file.write(data)
        try:
            os.replace(temporary, target)
        except FileNotFoundError:
            os.makedirs(os.path.dirname(target), exist_ok=True)
            os.replace(temporary, target)
        return size

    def create(self, name: str, data: bytes) -> None:
        """Write a file unless it is there. Of several runs that try at once, one succeeds."""
        if self.remote:
            fs, path = self._remote_target(name)
            with suppress(FileExistsError):
                fs.pipe_file(path, data, mode="create")
            return
        temporary = self.temporary()
        Path(temporary).write_bytes(data)
        try:
            os.link(temporary, self.path(name))
        except OSError:  # it is there already, or this is exFAT or the like, which has no links
            if not exists(self.path(name)):
                os.replace(temporary, self.path(name))

    def temporary(self) -> str:
        """An unused local path on the folder's own file system."""
        return f"{self.scratch}/{_PROCESS}-{next(_temporary_numbers)}"

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            if self.remote:
                fs, path = filesystem(self.path(name))
                fs.rm_file(path)
            else:
                os.remove(self.path(name))

    def names(self, below: str) -> list[str]:
        """The files directly inside one subfolder, sorted."""
        if self.remote:
            return sorted(name for name, _ in remote_files(self.path(below)))
        try:
            return sorted(os.listdir(self.path(below)))
        except FileNotFoundError:
            return []

    def size_finder(self) -> Callable[[str], int | None]:
        """A function from a file's name to its size, or to None if it is missing."""
        if self.remote:
            return {name: found.size for name, found in remote_files(self.location)}.get

        def size_of(name: str) -> int | None:
            try:
                return os.stat(f"{self.location}/{name}").st_size
            except OSError:
                return None

        return size_of

    def cannot_write(self, error: BaseException) -> UsageError:
        cause = getattr(error, "strerror", None) or error
        return UsageError(
            f"cannot write to {self.location}: {cause}. What is finished is kept; "
            "once that is put right, the same command resumes."
        )

    def _remote_target(self, name: str) -> tuple[Any, str]:
        fs, path = filesystem(self.path(name))
        if not fs.async_impl:  # SFTP and SMB need the folder first; object stores have none
            fs.makedirs(path.rpartition("/")[0], exist_ok=True)
        return fs, path
