"""Finds the inputs in files, folders, zips, tars and URLs."""

import fnmatch
import logging
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from jaxvessel.archive import containers, storage
from jaxvessel.archive.entry import Entry, group_entry, safe_name
from jaxvessel.archive.inputs import Input

log = logging.getLogger(__name__)

# What file managers, NAS boxes and editors leave beside people's files.
_CLUTTER = re.compile(
    r"(^|/)(\._[^/]*|\.DS_Store|(eh)?thumbs\.db|desktop\.ini|\.directory|\.localized|Icon\r"
    r"|\.picasa\.ini|\.git(keep|ignore|attributes)?|\.svn|__MACOSX|\.AppleDouble|@eaDir"
    r"|\.Spotlight-V100|\.fseventsd|\.Trash(es|-\d+)|\.TemporaryItems|\$RECYCLE\.BIN|\.snapshots?"
    r"|System Volume Information|\.ipynb_checkpoints|\.thumbnails|~\$[^/]*|\.~lock\.[^/]*)(/|$)",
    re.IGNORECASE,
)


class Lister:
    """Lists inputs, and counts the files that it passes over.

    `group` and `whole` are a task's `group` and `folder_suffixes`; `skip` holds folders.
    """

    def __init__(
        self,
        group: Callable[[Mapping[str, Input]], Sequence[str]] | None = None,
        whole: tuple[str, ...] = (),
        skip: Sequence[str] = (),
        include: Sequence[str] = (),
        exclude: Sequence[str] = (),
    ) -> None:
        self.clutter = 0
        self.excluded = 0
        self._group, self._whole, self._skip = group, whole, skip
        self._include, self._exclude = _any_glob(include), _any_glob(exclude)

    def entries(self, location: str, found: storage.Status, name: str = "") -> Iterator[Entry]:
        """The inputs at a location. Their names begin with `name`, if one is given."""
        own_name = name or base_name(location)
        if found.kind != "folder":
            entry = _file_entry(own_name, location, found)
            yield from self._files([entry], unpack_as=name)
        elif storage.is_url(location):
            yield from self._grouped(self._remote(location, name), own_name)
        else:
            yield from self._grouped(self._walk(location, name, ()), own_name)

    def wanted(self, name: str) -> bool:
        if (self._exclude and self._exclude.match(name)) or (
            self._include and not self._include.match(name)
        ):
            self.excluded += 1
            return False
        return True

    def _walk(self, folder: str, name: str, above: tuple[str, ...]) -> Iterator[Entry]:
        try:
            children = sorted(os.listdir(folder))
        except OSError as error:
            yield unreadable(name or base_name(folder), folder, error)
            return
        real = os.path.realpath(folder)
        if real in above:  # a link back up: its files are being listed already
            return
        if above and (real in self._skip or storage.STATE in children):
            log.info("Passing over %s, which holds results or companion files.", folder)
            return
        prefix = name and name + "/"
        for child in children:
            location, child_name = f"{folder}/{child}", prefix + safe_name(child)
            if child == storage.STATE or _CLUTTER.match(child):
                self.clutter += 1
                continue
            try:
                found = storage.status(location)
            except OSError as error:
                yield from self._files([unreadable(child_name, location, error)])
                continue
            if found.kind == "folder":
                yield from self._walk(location, child_name, (*above, real))
            else:
                yield from self._files([_file_entry(child_name, location, found)])

    def _remote(self, url: str, name: str) -> Iterator[Entry]:
        files = sorted(storage.remote_files(url))
        mark = f"/{storage.STATE}/"
        skip = {f"{url}/{path.partition(mark)[0]}/" for path, _ in files if mark in path}
        below = (*skip, *(f"{s}/" for s in self._skip if s.startswith(f"{url}/")))
        yield from self._files(
            _file_entry(safe_name(f"{name}/{path}"), f"{url}/{path}", found)
            for path, found in files
            if not f"{url}/{path}".startswith(below)
        )

    def _files(self, files: Iterable[Entry], unpack_as: str | None = None) -> Iterator[Entry]:
        for entry in files:
            if _CLUTTER.search(entry.name):
                self.clutter += 1
            elif entry.name.lower().endswith(containers.SUFFIXES) and not (
                entry.member or entry.problem or (self._exclude and self._exclude.match(entry.name))
            ):
                prefix = entry.name if unpack_as is None else unpack_as
                members, problem = containers.list_members(entry)
                if prefix:
                    members = [m._replace(name=f"{prefix}/{m.name}") for m in members]
                inside = self._files(members)
                yield from inside if unpack_as is None else self._grouped(inside, entry.name)
                if problem:
                    yield entry._replace(problem=problem)
            elif self.wanted(entry.name):
                yield entry

    def _grouped(self, entries: Iterable[Entry], root_name: str) -> Iterator[Entry]:
        if self._whole:
            entries = self._whole_folders(entries, root_name)
        if self._group is None:
            yield from entries
            return
        folders: dict[str, list[Entry]] = defaultdict(list)
        for entry in entries:
            folders[entry.name.rpartition("/")[0]].append(entry)
        for folder, files in folders.items():
            by_name = {e.name.rpartition("/")[2]: e for e in files if not e.parts}
            offered = {name: Input(by_name[name]) for name in sorted(by_name, key=natural_order)}
            parts = [by_name[name] for name in self._group(offered)]
            if parts:
                yield group_entry(folder or root_name, _location_of(folder, parts[0]), parts)
            taken = set(parts)
            yield from (entry for entry in files if entry not in taken)

    def _whole_folders(self, entries: Iterable[Entry], root_name: str) -> Iterator[Entry]:
        endings = "|".join(map(re.escape, self._whole))
        inside = re.compile(rf".*?({endings})(?=/)", re.IGNORECASE)
        folders: dict[str, list[Entry]] = defaultdict(list)
        for entry in entries:
            match = inside.match(entry.name)
            if match or root_name.lower().endswith(self._whole):
                folders[match[0] if match else ""].append(entry)
            else:
                yield entry
        for folder, parts in folders.items():
            whole = group_entry(folder or root_name, _location_of(folder, parts[0]), parts)
            copied = parts[0].member or storage.is_url(whole.location)
            # Read in place, it needs no list of its chunks, of which there may be millions.
            yield whole if copied else whole._replace(parts=(), size=0)


def _location_of(folder: str, file: Entry) -> str:
    """Where the folder of this name lies, given a file below it."""
    levels = file.name[len(folder) :].lstrip("/").count("/") + 1
    inside = f"/{file.member.name}" if file.member else ""
    return (file.location + inside).rsplit("/", levels)[0]


def base_name(location: str) -> str:
    return safe_name(without_query(location).rpartition("/")[2])


def without_query(location: str) -> str:
    """A web address's query may hold a signature, which has no place in a name."""
    return location.partition("?")[0] if location.startswith(("http:", "https:")) else location


def natural_order(name: str) -> tuple[list[Any], str]:
    """A sort key that puts slice2 before slice10."""
    pieces = re.split(r"(\d+)", name.lower())
    return [int(piece) if n % 2 else piece for n, piece in enumerate(pieces)], name


def unreadable(name: str, location: str, error: OSError) -> Entry:
    cause = "no such file" if isinstance(error, FileNotFoundError) else error.strerror or error
    return Entry(name, location, problem=f"cannot be read: {cause}")


def _file_entry(name: str, location: str, found: storage.Status) -> Entry:
    problem = "" if found.kind == "file" else "not a regular file"
    return Entry(name, location, found.size, found.version, problem=problem)


def _any_glob(globs: Sequence[str]) -> re.Pattern[str] | None:
    """Matches a name that fits one of the globs, or lies in a folder that does."""
    if not globs:
        return None
    either = "|".join(fnmatch.translate(g) for glob in globs for g in _anywhere(glob.rstrip("/")))
    return re.compile(either, re.IGNORECASE)


def _anywhere(glob: str) -> tuple[str, ...]:
    return glob, f"*/{glob}", f"{glob}/*", f"*/{glob}/*"
