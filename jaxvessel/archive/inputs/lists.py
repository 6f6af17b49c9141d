"""Turns what the user gave, lists included, into entries with their companion files."""

import json
import logging
import os
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from jaxvessel.archive.inputs.entry import Entry, file_entry
from jaxvessel.archive.inputs.finder import Finder
from jaxvessel.archive.inputs.listing import Lister
from jaxvessel.archive.inputs.names import base_name, fold, safe_name, without_query
from jaxvessel.archive.store import storage
from jaxvessel.archive.store.outdated import note_excluded
from jaxvessel.errors import UsageError, hide_secrets, printable
from jaxvessel.parallel import ordered_map

log = logging.getLogger(__name__)

NO_PATH = "the row has no path"
_PATH_COLUMNS = ("path", "file_path", "image_path", "file", "file_name", "image", "input")
# A column named like a companion may mean something else, as FOV does when it holds degrees.
_LIKE_A_PATH = re.compile(r"(?i)\.[a-z]\w{0,4}/?$|^(?!#?n/a$|[\d\s/.,°]+$).*[/\\]")
_CREDENTIAL = re.compile(r"(?i)://[^/\s]*@|[?&][^=&]*(sig|token|key|secret|pass|auth|cred)[^=&]*=")


class _ListRow(NamedTuple):
    """One row of a list, with its paths made absolute."""

    line: int
    path: str  # empty if the row has none
    companions: dict[str, str]  # their paths, by the keys of `Task.companions`
    fields: str  # the other columns, as JSON


def list_inputs(locations: Sequence[str], lister: Lister, path_column: str | None) -> list[Entry]:
    """Return every input once, in the order given. Names may still clash."""
    entries: list[Entry] = []
    has_list = False
    for location in locations:
        found = _must_exist(location)
        if found.kind == "file" and _is_list(location):
            entries += _listed(location, lister, path_column)
            has_list = True
        else:
            entries += lister.entries(location, found)
    if len(locations) > 1:
        once: dict[tuple[str, str], Entry] = {}
        for entry in entries:
            once.setdefault((entry.origin(), entry.fields), entry)
        entries = list(once.values())
    if len(locations) > 1 or has_list:
        _number_repeats(entries)
    for key, folder in lister.companions.items():
        if folder:
            _match_companions(entries, key, folder, lister)
    if not entries:
        passed = lister.passed_over.total()
        raise UsageError(f"found no inputs in {', '.join(locations[:3])} ({passed} passed over)")
    if has_list:
        lister.new_listings.update(note_excluded(locations, lister.excluded))
    if has_list and (unlisted := _unlisted_beside(entries, lister)):
        files = f"{len(unlisted):,} file{'s' * (len(unlisted) > 1)}"
        log.warning(
            "The list leaves out %s in its folders, such as %s.", files, printable(min(unlisted))
        )
    return entries


def _is_list(location: str) -> bool:
    from jaxvessel.io.tables import SUFFIXES  # late: a worker must not load OpenCV on import

    return without_query(location).lower().endswith(SUFFIXES)


def _must_exist(location: str) -> storage.Status:
    try:
        return storage.status(location)
    except FileNotFoundError:
        raise UsageError(f"{location} does not exist") from None


def _number_repeats(entries: list[Entry]) -> None:
    """Number the entries of a file that is listed twice, whose other columns may differ."""
    seen: Counter[str] = Counter()
    for n, entry in enumerate(entries):
        origin = entry._replace(repeat=0).origin() if entry.repeat else entry.origin()
        if seen[origin]:
            entries[n] = entry._replace(repeat=seen[origin])
        seen[origin] += 1


def _unlisted_beside(entries: list[Entry], lister: Lister) -> list[str]:
    """Return the local files that lie beside listed ones and are of their types, but in no list."""
    listed: dict[str, set[str]] = defaultdict(set)
    for entry in entries:
        for file in (entry, *(other for _, other in entry.companions)):
            if not (file.problem or file.member or file.parts or storage.is_url(file.location)):
                folder, _, name = file.location.rpartition("/")
                listed[folder].add(fold(name))
    others = []
    for folder, names in listed.items():
        endings = tuple({posixpath.splitext(name)[1] for name in names} - {""})
        with suppress(OSError):
            others += [
                f"{folder}/{name}"
                for name in os.listdir(folder)
                if (folded := fold(name)).endswith(endings) and folded not in names
            ]
    return [path for path in others if lister.wants(path)]


def _read_list(
    location: str, home: str, lister: Lister, path_column: str | None
) -> tuple[list[_ListRow], bool]:
    """Return the rows of a list in the folder `home`, and whether its commas mark decimals."""
    from jaxvessel.io.tables import find_column, read_table, trimmed

    keys = [path_column] if path_column else _PATH_COLUMNS
    table = read_table(storage.read_file(location), keys, name=hide_secrets(location))
    columns = {key: c for key in lister.companions if (c := find_column(table.columns, key))}
    rows = []
    for line, cells in table.rows:
        path = _beside(home, trimmed(cells.pop(table.key)))
        typed = ((key, trimmed(cells.get(column, ""))) for key, column in columns.items())
        companions = {key: _beside(home, text) for key, text in typed if _LIKE_A_PATH.search(text)}
        for column, text in cells.items():
            if "://" in text and (column in columns.values() or _CREDENTIAL.search(text)):
                cells[column] = hide_secrets(text)
        rows.append(_ListRow(line, path, companions, json.dumps(cells) if cells else ""))
    return rows, table.decimal_comma


def _listed(location: str, lister: Lister, path_column: str | None) -> Iterator[Entry]:
    """Yield the inputs that a list names. A row whose file is missing gives one with a problem."""
    home, finder = without_query(location).rpartition("/")[0], Finder(lister)
    rows, decimal_comma = _read_list(location, home, lister, path_column)
    far = (
        hide_secrets(row.path) for row in rows if row.path and not row.path.startswith(f"{home}/")
    )
    shared = posixpath.commonprefix(list(far)).rpartition("/")
    near, elsewhere = hide_secrets(f"{home}/"), shared[0] + shared[1]

    def look_up(path: str) -> tuple[str, storage.Status | OSError]:
        try:
            return path, storage.status(path)
        except OSError as error:
            return (path, error) if (other := finder.respelt(path)) == path else look_up(other)

    wanted = [path for row in rows for path in (row.path, *row.companions.values())]
    # Asking an object store about one file at a time would take longer than the run.
    remote = any(map(storage.is_url, wanted))
    answers = (
        ordered_map(look_up, wanted, storage.REMOTE_THREADS) if remote else map(look_up, wanted)
    )

    def listed_file(name: str, path: str, found: storage.Status | OSError) -> Entry:
        if isinstance(found, OSError):
            return finder.entry(name, path, found)
        return file_entry(name, path, found)

    for line, typed_path, others, fields in rows:
        path, found = next(answers)
        companions = tuple(
            (key, listed_file(base_name(p), *next(answers))) for key, p in others.items()
        )
        root = near if typed_path.startswith(f"{home}/") else elsewhere
        name = safe_name(hide_secrets(typed_path)[len(root) :])
        if not path:
            name = f"{base_name(location)}/line {line}"
            entries = [Entry(name, f"{home}/{name}", problem=NO_PATH)]
        elif isinstance(found, OSError):
            entries = list(lister.inputs_in([finder.entry(name, path, found)]))
        elif not (entries := list(lister.entries(path, found, name))) and found.kind == "folder":
            entries = list(
                lister.inputs_in([Entry(name, path, problem="the folder holds no inputs")])
            )
        for entry in entries:
            yield entry._replace(fields=fields, companions=companions, decimal_comma=decimal_comma)


def _beside(home: str, text: str) -> str:
    """Return the location of a path in a list that lies in `home`, and "" for an empty cell."""
    path = text.removeprefix("file://").replace("\\", "/").replace("\0", "_")
    if not path or storage.is_url(path):
        return path
    scheme, mark, folder = home.rpartition("://")
    if path.startswith(("/", "~/")) or path[1:3] == ":/":
        return posixpath.normpath(posixpath.expanduser(path))
    return scheme + mark + posixpath.normpath(f"{folder}/{path}")


def _match_companions(entries: list[Entry], key: str, folder: str, lister: Lister) -> None:
    """Give each entry its file from `folder` as the companion `key`, or else a problem."""
    by_stem: dict[str, list[Entry]] = defaultdict(list)
    for other in lister.companion_files(folder, _must_exist(folder)):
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
            entries[n] = entry._replace(problem=hide_secrets(f"{problem} {key} file in {folder}"))
