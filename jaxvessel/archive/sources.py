"""Turns what the user gave, CSV lists included, into entries with their companion files."""

import json
import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import NamedTuple

from jaxvessel.archive import storage
from jaxvessel.archive.entry import Entry, safe_name
from jaxvessel.archive.listing import Lister, base_name, without_query
from jaxvessel.archive.members import Members
from jaxvessel.archive.task import Task
from jaxvessel.errors import UsageError

_LIST_SUFFIXES = (".csv", ".tsv", ".txt")
_PATH_COLUMNS = (
    *("path", "file_path", "filepath", "image_path"),
    *("file", "filename", "file_name", "image", "input"),
)


class Listing(NamedTuple):
    entries: list[Entry]
    clutter: int
    excluded: int


def list_inputs(
    task: Task,
    locations: Sequence[str],
    out: str,
    include: Sequence[str],
    exclude: Sequence[str],
    path_column: str | None,
) -> Listing:
    """Every input once, in the order given. Names may still clash."""
    folders = {key: folder and storage.locate(folder) for key, folder in task.companions().items()}
    group = None if type(task).group is Task.group else task.group
    skip = [out, *filter(None, folders.values())]
    lister = Lister(group, task.folder_suffixes(), skip, include, exclude)
    entries: list[Entry] = []
    for location in locations:
        found = _must_exist(location)
        if location == out:
            raise UsageError(f"{out} is both input and output. Give the results their own folder.")
        if found.kind == "file" and location.lower().endswith(_LIST_SUFFIXES):
            entries += _listed(location, lister, path_column, list(folders))
        else:
            entries += lister.entries(location, found)
    if len(locations) > 1:
        once: dict[tuple[bytes, str], Entry] = {}
        for entry in entries:
            once.setdefault((entry.origin(), entry.fields), entry)
        entries = list(once.values())
    if len(locations) > 1 or locations[0].lower().endswith(_LIST_SUFFIXES):
        _number_repeats(entries)
    for key, folder in folders.items():
        if folder:
            _match_companions(entries, key, folder, Lister(whole=task.folder_suffixes()))
    if not entries:
        passed = lister.clutter + lister.excluded
        raise UsageError(f"found no inputs in {', '.join(locations[:3])} ({passed} passed over)")
    return Listing(entries, lister.clutter, lister.excluded)


def _must_exist(location: str) -> storage.Status:
    try:
        return storage.status(location)
    except FileNotFoundError:
        raise UsageError(f"{location} does not exist") from None


def _number_repeats(entries: list[Entry]) -> None:
    """A file that is listed twice keeps both its rows, as their other columns may differ."""
    seen: Counter[bytes] = Counter()
    for n, entry in enumerate(entries):
        origin = entry._replace(repeat=0).origin() if entry.repeat else entry.origin()
        if seen[origin]:
            entries[n] = entry._replace(repeat=seen[origin])
        seen[origin] += 1


def _listed(
    location: str, lister: Lister, path_column: str | None, companion_keys: list[str]
) -> Iterator[Entry]:
    from jaxvessel.io.tables import find_column, read_table

    data = storage.read_file(location)
    keys = [path_column] if path_column else _PATH_COLUMNS
    home = location.rpartition("/")[0]
    table = read_table(data, keys, name=location)
    paths = (_beside(home, row.cells[table.key]) for row in table.rows)
    elsewhere = _common_folder(
        without_query(p) for p in paths if p and not p.startswith(f"{home}/")
    )
    table = read_table(data, keys, name=location)
    columns = {key: c for key in companion_keys if (c := find_column(table.columns, key))}
    members = Members()
    with ThreadPoolExecutor(32) as threads:
        while rows := list(islice(table.rows, 1024)):
            wanted = [
                _beside(home, r.cells[c]) for r in rows for c in (table.key, *columns.values())
            ]
            # Asking an object store about one file at a time would take longer than the run.
            ask = threads.map if any(map(storage.is_url, wanted)) else map
            answers = iter(zip(wanted, ask(_status_or_error, wanted), strict=True))
            for line, cells in rows:
                path, found = next(answers)
                companions = _listed_companions({key: next(answers) for key in columns}, members)
                del cells[table.key]
                fields = json.dumps(cells) if cells else ""
                root = f"{home}/" if path.startswith(f"{home}/") else elsewhere
                name = safe_name(without_query(path)[len(root) :])
                if not path:
                    name = f"{base_name(location)}/line {line}"
                    entries = [Entry(name, f"{location}/{line}", problem="the row has no path")]
                elif isinstance(found, OSError):
                    entries = [members.entry(name, path, found)] if lister.wanted(name) else []
                else:
                    entries = list(lister.entries(path, found, name))
                    if not entries and found.kind == "folder" and lister.wanted(name):
                        entries = [Entry(name, path, problem="the folder holds no inputs")]
                for entry in entries:
                    yield entry._replace(fields=fields, companions=companions)


def _listed_companions(
    answers: Mapping[str, tuple[str, storage.Status | OSError]], members: Members
) -> tuple[tuple[str, Entry], ...]:
    return tuple(
        (key, members.entry(base_name(path), path, found))
        if isinstance(found, OSError)
        else (key, Entry(base_name(path), path, found.size, found.version))
        for key, (path, found) in answers.items()
        if path
    )


def _beside(home: str, text: str) -> str:
    """The location of a path in a list that lies in `home`; "" for an empty cell."""
    path = text.strip().removeprefix("file://").replace("\\", "/").replace("\0", "_")
    if not path or storage.is_url(path):
        return path
    scheme, mark, folder = home.rpartition("://")
    if path.startswith(("/", "~/")) or path[1:3] == ":/":
        return posixpath.normpath(posixpath.expanduser(path))
    return scheme + mark + posixpath.normpath(f"{folder}/{path}")


def _common_folder(paths: Iterator[str]) -> str:
    common = next(paths, "")
    for path in paths:
        common = posixpath.commonprefix([common, path])
    return common[: common.rfind("/") + 1]


def _status_or_error(location: str) -> storage.Status | OSError:
    try:
        return storage.status(location)
    except OSError as error:
        return error


def _match_companions(entries: list[Entry], key: str, folder: str, lister: Lister) -> None:
    by_stem: dict[str, list[Entry]] = defaultdict(list)
    for other in lister.entries(folder, _must_exist(folder)):
        if other.member and other.member.kind == "stream":
            raise UsageError(f"{folder}: unpack the {key} files, or put them in a zip")
        by_stem[posixpath.splitext(other.name)[0].lower()].append(other)
    for n, entry in enumerate(entries):
        if entry.problem or key in dict(entry.companions):
            continue
        stem = posixpath.splitext(entry.name)[0]
        stems = (entry.name, stem, f"{stem}_mask", f"{stem}_{key}")
        matches = next((by_stem[s.lower()] for s in stems if s.lower() in by_stem), [])
        matches = [other for other in matches if other.name == entry.name] or matches
        if len(matches) == 1:
            entries[n] = entry._replace(companions=(*entry.companions, (key, matches[0])))
        else:
            names = " and ".join(other.name for other in matches)
            problem = f"{names} both fit as its" if matches else "found no"
            entries[n] = entry._replace(problem=f"{problem} {key} file in {folder}")
