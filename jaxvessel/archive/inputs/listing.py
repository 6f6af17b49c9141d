"""Finds the inputs in files, folders, zips, tars and URLs."""

import fnmatch
import gzip
import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from copy import copy
from typing import Any

from jaxvessel.archive.inputs import containers
from jaxvessel.archive.inputs.entry import Entry, Member, digest, file_entry, group_entry
from jaxvessel.archive.inputs.item import Input
from jaxvessel.archive.inputs.names import base_name, natural_order, safe_name
from jaxvessel.archive.store import storage
from jaxvessel.archive.task import Task
from jaxvessel.errors import hide_secrets

# What file managers, NAS boxes and editors leave beside people's files.
_CLUTTER = re.compile(
    r"(^|/)(\._[^/]*|\.DS_Store|(eh)?thumbs\.db|desktop\.ini|\.directory|\.localized|Icon\r"
    r"|\.picasa\.ini|\.git(keep|ignore|attributes)?|\.svn|__MACOSX|\.AppleDouble|@eaDir"
    r"|\.Spotlight-V100|\.fseventsd|\.Trash(es|-\d+)|\.TemporaryItems|\$RECYCLE\.BIN|\.snapshots?"
    r"|System Volume Information|\.ipynb_checkpoints|\.thumbnails|~\$[^/]*|\.~lock\.[^/]*"
    r"|DICOMDIR|\.jaxvessel)(/|$)",
    re.IGNORECASE,
)


# Given a folder that has a run.json: a test of whether a path below it is a file that we wrote.
FindResults = Callable[[str], Callable[[str], bool]]


class Lister:
    """Lists a task's inputs, and counts in `passed_over` the files that it leaves out.

    Args:
        task: Says which folders are one input, and which hold companion files.
        out: The output folder, which keeps the lists of tars that are slow to list.
        find_results: Tells the files that a run wrote from people's own in the same folder.
        include, exclude: Globs that choose inputs by name.
    """

    def __init__(
        self,
        task: Task,
        out: str,
        find_results: FindResults,
        include: Sequence[str] = (),
        exclude: Sequence[str] = (),
    ) -> None:
        self.passed_over: Counter[str] = Counter()
        self.excluded: list[str] = []  # the names that `include` and `exclude` left out
        self.new_listings: dict[str, bytes] = {}  # for the run to save in `out`
        self.companions = {key: f and storage.locate(f) for key, f in task.companions().items()}
        self._group = None if type(task).group is Task.group else task.group
        self._whole = task.folder_suffixes()
        self._out, self._find_results = out, find_results
        self._include, self._exclude = _any_glob(include), _any_glob(exclude)

    def entries(self, location: str, found: storage.Status, name: str = "") -> Iterator[Entry]:
        """Yield the inputs at a location. Their names begin with `name`, if one is given."""
        own_name = name or base_name(location)
        if found.kind != "folder":
            yield from self.inputs_in([file_entry(own_name, location, found)], unpack_as=name)
            return
        # For each folder below that holds more than inputs: a test of a path below that folder.
        others: dict[str, Callable[[str], bool]] = {
            f"{folder}/": bool
            for folder in self.companions.values()
            if folder and folder.startswith(f"{location}/")
        }
        walk = self._remote if storage.is_url(location) else self._walk
        files = self._without(others, walk(location, name, others))
        yield from self._grouped(self.inputs_in(files), own_name)

    def companion_files(self, location: str, found: storage.Status) -> Iterator[Entry]:
        """Yield every file in a folder or container of companion files."""
        plain = copy(self)
        plain.passed_over = Counter()
        plain._group = plain._include = plain._exclude = None
        return plain.entries(location, found)

    def wants(self, name: str) -> bool:
        """Say whether a file of this name is no clutter, and passes `include` and `exclude`."""
        return not (_CLUTTER.search(name) or self._is_excluded(name))

    def inputs_in(self, files: Iterable[Entry], unpack_as: str | None = None) -> Iterator[Entry]:
        """Yield the inputs among these files and inside them, leaving out clutter."""
        for entry in files:
            if _CLUTTER.search(entry.name):
                self.passed_over["clutter"] += 1
            elif entry.name.lower().endswith(containers.SUFFIXES) and not (
                entry.problem or (self._exclude and self._exclude.match(entry.name))
            ):
                prefix = entry.name if unpack_as is None else unpack_as
                members, problem = self.members(entry)
                if prefix:
                    members = [m._replace(name=f"{prefix}/{m.name}") for m in members]
                inside = self.inputs_in(members)
                yield from inside if unpack_as is None else self._grouped(inside, entry.name)
                if problem:
                    yield entry._replace(problem=problem)
            elif self._is_excluded(entry.name):
                self.passed_over["excluded"] += 1
                self.excluded.append(entry.name)
            else:
                yield entry

    def members(self, container: Entry) -> tuple[list[Entry], str]:
        """Return a container's members, and why any could not be listed.

        A tar has no index, so the list of a remote or compressed one is kept for the next run.
        """
        if container.member and container.member.outer:
            return [], "zips and tars are opened only two deep: unpack the outermost"
        name = containers.file_name(container)
        quick = name.endswith(".zip" if storage.is_url(container.location) else (".zip", ".tar"))
        if quick or container.member or not container.version:
            return containers.list_members(container)
        _, location, size, version = container[:4]
        kept = f"{storage.STATE}/listings/{digest((hide_secrets(location), size, version))}.gz"
        with suppress(*containers.READ_ERRORS):  # gzip's checksum shows any damage
            rows = json.loads(gzip.decompress(storage.read_file(f"{self._out}/{kept}")))
            return [
                Entry(
                    name, location, size, version, Member(*member), problem=problem, repeat=repeat
                )
                for name, size, member, problem, repeat in rows
            ], ""
        members, problem = containers.list_members(container)
        if not problem:
            rows = [(m.name, m.size, m.member, m.problem, m.repeat) for m in members]
            self.new_listings[kept] = gzip.compress(json.dumps(rows).encode(), 1)
        return members, problem

    def _is_excluded(self, name: str) -> bool:
        if self._exclude and self._exclude.match(name):
            return True
        return bool(self._include and not self._include.match(name))

    def _without(self, others: dict[str, Any], files: Iterable[Entry]) -> Iterator[Entry]:
        """Yield the files that are neither a run's results nor companions, as `others` tells."""
        for entry in files:
            path = entry.location
            if others and any(
                path.startswith(f) and has(path[len(f) :]) for f, has in others.items()
            ):
                self.passed_over["not_inputs"] += 1
            else:
                yield entry

    def _walk(
        self, folder: str, name: str, others: dict[str, Any], above: tuple[str, ...] = ()
    ) -> Iterator[Entry]:
        """Yield every file below a local folder, and add to `others` on the way."""
        try:
            children = sorted(os.listdir(folder))
        except OSError as error:
            yield file_entry(name or base_name(folder), folder, error)
            return
        real = os.path.realpath(folder)
        if real in above:  # a link back up: its files are being listed already
            return
        if above and real in self.companions.values():
            others[f"{folder}/"] = bool
        elif storage.RECORD in children:
            others[f"{folder}/"] = self._find_results(real)
        prefix = name and name + "/"
        for child in children:
            location, child_name = f"{folder}/{child}", prefix + safe_name(child)
            if _CLUTTER.match(child):
                self.passed_over["clutter"] += 1
                continue
            try:
                found = storage.status(location)
            except OSError as error:
                yield file_entry(child_name, location, error)
                continue
            if found.kind == "folder":
                yield from self._walk(location, child_name, others, (*above, real))
            else:
                yield file_entry(child_name, location, found)

    def _remote(self, url: str, name: str, others: dict[str, Any]) -> Iterator[Entry]:
        files = sorted(storage.remote_files(url))
        for path, _ in files:
            folder, _, file_name = f"{url}/{path}".rpartition("/")
            if file_name == storage.RECORD:
                others[f"{folder}/"] = self._find_results(folder)
        return (file_entry(safe_name(f"{name}/{p}"), f"{url}/{p}", found) for p, found in files)

    def _grouped(self, entries: Iterable[Entry], root_name: str) -> Iterator[Entry]:
        """Yield the entries, with those files joined that the task takes as one input."""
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
        """Yield the entries, with one for each folder such as `a.zarr` in place of its files."""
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
    """Return where the folder of this name lies, given a file below it."""
    levels = file.name[len(folder) :].lstrip("/").count("/") + 1
    inside = f"/{file.inner_path()}" if file.member else ""
    return (file.location + inside).rsplit("/", levels)[0]


def _any_glob(globs: Sequence[str]) -> re.Pattern[str] | None:
    """Return a pattern for a name that fits one of the globs, or lies in a folder that does."""
    if not globs:
        return None
    forms = (form.format(g.rstrip("/")) for g in globs for form in ("{}", "*/{}", "{}/*", "*/{}/*"))
    return re.compile("|".join(map(fnmatch.translate, forms)), re.IGNORECASE)
