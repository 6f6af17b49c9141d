"""Local paths and fsspec URLs behind the few operations that a run needs."""

import errno
import os
import re
import shutil
import stat
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import IO, Any, NamedTuple

from jaxvessel.errors import UsageError, hide_secrets, require
from jaxvessel.files import replacing

STATE = ".jaxvessel"  # the runner's own folder inside an output folder
RECORD = "run.json"  # says what made the results in an output folder
REMOTE_THREADS = 24  # requests to a remote store that are under way at once
_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+]+(://|::)")
_EXTRAS = dict.fromkeys(["gs", "gcs"], ("gcsfs", "gcs")) | {"s3": ("s3fs", "s3")}
_EXTRAS |= dict.fromkeys(["sftp", "ssh"], ("paramiko", "sftp"))
_SFTP = re.compile(r"(^|::)(?:sftp|ssh)://")
_KINDS = {stat.S_IFREG: "file", stat.S_IFDIR: "folder"}
_PROCESS = os.urandom(6).hex()  # process ids repeat from one node to the next
_temporary_numbers = count()
_connecting = threading.Lock()  # sshd turns away a crowd of threads that log in at once


class Status(NamedTuple):
    """`kind` is "file", "folder" or "special"; `version` changes when the content does."""

    kind: str
    size: int
    version: int | str


def is_url(location: str) -> bool:
    """Say whether a location is an fsspec URL, and not a local path."""
    return _URL.match(location) is not None


def locate(path: str | os.PathLike[str]) -> str:
    """Return an absolute path or a URL, which means the same on every worker."""
    text = os.fspath(path).removeprefix("file://")
    return text.rstrip("/") if is_url(text) else Path(text).expanduser().resolve().as_posix()


def locate_input(path: str | os.PathLike[str]) -> str:
    """Return an input's location. A link to a file keeps its name, as git-annex and DVC need."""
    location = locate(path)
    if is_url(location) or Path(location).is_dir():
        return location
    given = Path(os.fspath(path).removeprefix("file://"))
    return f"{locate(given.parent).rstrip('/')}/{given.name}"


def filesystem(url: str) -> tuple[Any, str]:
    """Return a URL's fsspec file system, and the path within it."""
    import fsspec

    for scheme in re.findall(r"(\w+)://", url):
        if scheme in _EXTRAS:
            require(*_EXTRAS[scheme])
    try:
        is_store = fsspec.get_filesystem_class(re.split("://|::", url)[0]).async_impl
    except (ImportError, ValueError) as error:
        raise UsageError(hide_secrets(f"cannot use {url}: {error}")) from None
    checked = url
    if _SFTP.search(url):
        from jaxvessel.archive.store import sftp

        checked = _SFTP.sub(rf"\1{sftp.SCHEME}://", url)
    with _reaching(url), _connecting:
        # An object store's cached listings would hide what other workers have written since.
        return fsspec.core.url_to_fs(checked, **({"use_listings_cache": False} if is_store else {}))


@contextmanager
def _reaching(url: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise FileNotFoundError(errno.ENOENT, "no such file", hide_secrets(url)) from None
    except MemoryError:
        raise
    except Exception as error:  # each cloud library has its own, as for missing credentials
        raise OSError(hide_secrets(f"cannot reach {url}: {error}")) from None


def open_file(location: str, block_bytes: int = 2**20) -> IO[bytes]:
    """Open a path or URL for reading. A remote file is fetched `block_bytes` at a time."""
    if not is_url(location):
        return open(location, "rb")
    fs, path = filesystem(location)
    with _reaching(location):
        return fs.open(path, "rb", block_size=block_bytes)


def read_file(location: str, start: int = 0, size: int | None = None) -> bytes:
    """Return a file's bytes from `start`: `size` of them, or else all."""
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
    """Return the status of a path or URL, or raise an `OSError`."""
    if is_url(location):
        fs, path = filesystem(location)
        with _reaching(location):
            return _remote_status(fs.info(path))
    found = os.stat(location)
    kind = _KINDS.get(stat.S_IFMT(found.st_mode), "special")
    return Status(kind, found.st_size, found.st_mtime_ns)


def exists(location: str) -> bool:
    """Say whether there is a file or a folder at a path or URL."""
    try:
        status(location)
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


def remote_files(url: str) -> Iterator[tuple[str, Status]]:
    """Yield every file below a URL, by its path below it, from one listing."""
    fs, root = filesystem(url)
    found = {}
    with suppress(FileNotFoundError), _reaching(url):
        found = fs.find(root, detail=True)
    for path, info in found.items():
        if info["type"] == "file" and not path.endswith("/"):
            yield path[len(root) :].lstrip("/"), _remote_status(info)


def _remote_status(info: dict[str, Any]) -> Status:
    keys = ("ETag", "etag", "mtime", "LastModified", "last_modified", "created")
    version = next((str(info[key]) for key in keys if info.get(key)), "")
    return Status("folder" if info["type"] == "directory" else "file", info["size"] or 0, version)


class Folder:
    """An output folder, in which each file appears whole or not at all. `run` names the writer."""

    def __init__(self, location: str, run: str = "") -> None:
        self.location, self.run = location, run
        self.remote = is_url(location)
        self.scratch = f"{location}/{STATE}/scratch/{run}"

    def path(self, name: str) -> str:
        """Return the location of a name below the folder, and refuse one that leads out of it."""
        if name.startswith("/") or (".." in name and ".." in name.split("/")):
            raise UsageError(f"{name!r} would lie outside the output folder")
        return f"{self.location}/{name}"

    def write(self, name: str, data: bytes | Path) -> None:
        """Save bytes, or take over a finished temporary file."""
        if self.remote:
            fs, path = self._remote_target(name)
            # An object appears whole by itself. Over SFTP or SMB a file has to be renamed.
            first = path if fs.async_impl else f"{path}.{os.urandom(6).hex()}.partial"
            if isinstance(data, Path):
                fs.put_file(str(data), first)
                data.unlink()
            else:
                fs.pipe_file(first, data)
            if first != path:
                _rename(fs, first, path)
            return
        temporary = self.temporary()
        if isinstance(data, Path):
            shutil.move(data, temporary)
            os.chmod(temporary, os.stat(self.scratch).st_mode & 0o666)  # mkstemp's is private
        else:
            with open(temporary, "wb") as file:
                file.write(data)
        target = self.path(name)
        try:
            os.replace(temporary, target)
        except OSError:  # its folder is still to be made, or is a link to another disk
            with replacing(Path(target)) as beside:
                shutil.move(temporary, beside)

    def create(self, name: str, data: bytes) -> None:
        """Write a file unless it is there. Of several runs that try at once, one succeeds."""
        if not self.remote:
            Path(temporary := self.temporary()).write_bytes(data)
            try:
                os.link(temporary, self.path(name))
            except OSError:  # it is there already, or this is exFAT or the like, without links
                if not exists(self.path(name)):
                    os.replace(temporary, self.path(name))
            return
        fs, path = self._remote_target(name)
        for wait_s in (0.2, 1, 3, None):
            try:
                with suppress(FileExistsError):
                    fs.pipe_file(path, data, mode="create")
                return
            except OSError:  # S3 answers 409 while another run's attempt is under way
                if wait_s is None:
                    raise
                time.sleep(wait_s)

    def move(self, name: str, new_name: str) -> None:
        """Rename a file within the folder."""
        if self.remote:
            fs, path = self._remote_target(new_name)
            _rename(fs, filesystem(self.path(name))[1], path)
        else:
            os.makedirs(os.path.dirname(self.path(new_name)), exist_ok=True)
            shutil.move(self.path(name), self.path(new_name))

    def temporary(self) -> str:
        """Return an unused local path on the folder's own file system."""
        return f"{self.scratch}/{_PROCESS}-{os.getpid()}-{next(_temporary_numbers)}"

    def remove(self, name: str) -> None:
        """Delete a file, if it is there."""
        with suppress(FileNotFoundError):
            if self.remote:
                fs, path = filesystem(self.path(name))
                fs.rm_file(path)
            else:
                os.remove(self.path(name))

    def names(self, below: str) -> list[str]:
        """Return the paths of the files in one subfolder, at any depth, sorted."""
        root = self.path(below).rstrip("/")
        if self.remote:
            return sorted(name for name, _ in remote_files(root))
        return sorted(f"{at}/{f}"[len(root) + 1 :] for at, _, fs in os.walk(root) for f in fs)

    def status(self, name: str) -> Status | None:
        """Return a file's status, or None. No edit leaves its version as it was."""
        try:
            if self.remote:
                return status(self.path(name))
            found = os.stat(self.path(name))
        except (FileNotFoundError, NotADirectoryError):
            return None
        # Programs can put a file's date back, but not the time of its last change.
        return Status("file", found.st_size, max(found.st_mtime_ns, found.st_ctime_ns))

    def bulk_status(self) -> Callable[[str], Status | None]:
        """Return a `status` for asking about very many files: one listing serves a remote store."""
        return dict(remote_files(self.location)).get if self.remote else self.status

    def cannot_write(self, error: BaseException) -> UsageError:
        """Return the error that stops a run after a failed write."""
        cause = getattr(error, "strerror", None) or error
        return UsageError(
            f"cannot write to {hide_secrets(self.location)}: {cause}. What is finished is kept; "
            "once that is put right, the same command resumes."
        )

    def _remote_target(self, name: str) -> tuple[Any, str]:
        fs, path = filesystem(self.path(name))
        if not fs.async_impl:  # SFTP and SMB need the folder first; object stores have none
            fs.makedirs(path.rpartition("/")[0], exist_ok=True)
        return fs, path


def _rename(fs: Any, path: str, new_path: str) -> None:
    import fsspec

    if type(fs).mv is not fsspec.AbstractFileSystem.mv:
        fs.mv(path, new_path)
    else:  # fsspec's own would read brackets in a name as a glob
        fs.cp_file(path, new_path)
        fs.rm_file(path)
