"""Gives every input a name of its own, and works out which are still to do."""

import json
import logging
import posixpath
import unicodedata
import zlib
from collections.abc import Callable, Iterator
from itertools import count
from typing import NamedTuple

from jaxvessel.archive import journal, storage
from jaxvessel.archive.entry import Entry, safe_name
from jaxvessel.errors import UsageError

log = logging.getLogger(__name__)


class Plan(NamedTuple):
    """`suspects` may have killed a process before. `corrections` are lines for the journal."""

    pending: list[Entry]
    suspects: list[Entry]
    corrections: list[bytes]
    skipped: int


def make_plan(
    entries: list[Entry],
    index: journal.Index,
    folder: storage.Folder,
    shard: tuple[int, int] | None,
    sources: str,
) -> Plan:
    ignores_case = not folder.remote and storage.exists(folder.path(storage.STATE.upper()))
    assign_names(entries, index, _fold if ignores_case else str)
    # A failure ceases to be one when its input is gone, as when a path in a list is corrected.
    gone = index.failed_in(sources)
    gone.difference_update(entry.name for entry in entries)
    corrections = [journal.withdrawal(name) for name in gone if _in_shard(name, shard)]
    size_of = folder.size_finder()
    pending: list[Entry] = []
    suspects: list[Entry] = []
    skipped = out_of_reach = 0
    for entry in entries:
        if not _in_shard(entry.name, shard):
            continue
        known = index.named(entry.name)
        # A file that cannot be found today is no reason to lose yesterday's result.
        missing = entry.problem and not entry.version
        if known is None or not (missing or known.stamp == entry.stamp()):
            (suspects if entry.name in index.cut_short else pending).append(entry)
            continue
        record = json.loads(known.line.decode())
        sizes = record["files"]
        if known.ok and all(size_of(name) == size for name, size in sizes.items()):
            skipped += 1
            if missing:
                out_of_reach += 1
            elif not journal.describes(known.line, entry):  # it has moved
                corrections.append(journal.outcome(entry, row=record["row"], sizes=sizes).line)
        else:
            wary = record["deadly"] or entry.name in index.cut_short
            (suspects if wary else pending).append(entry)
    if out_of_reach:
        log.warning("%d finished inputs cannot be read now. Their results are kept.", out_of_reach)
    return Plan(pending, suspects, corrections, skipped)


def _in_shard(name: str, shard: tuple[int, int] | None) -> bool:
    """By name and not by position, so that new files leave the others in their shards."""
    return not shard or zlib.crc32(name.encode()) % shard[1] == shard[0] % shard[1]


def assign_names(entries: list[Entry], index: journal.Index, fold: Callable[[str], str]) -> None:
    """Rename entries in place so that none shares a name with another, now or earlier.

    An input that the journal knows keeps its name. Others that clash are all given their folder's
    name in front or, failing that, a number. Shards that start at different times agree.
    """
    taken: set[str] = set()
    clashing: set[str] = set()
    for entry in entries:
        key = fold(entry.name)
        (clashing if key in taken else taken).add(key)
    taken.clear()
    new = []
    for n, entry in enumerate(entries):
        if index.generation and (known := index.coming_from(entry.origin())):
            if known.name != entry.name:
                entries[n] = entry = entry._replace(name=known.name)
            taken.add(fold(entry.name))
        else:
            new.append(n)
    spelled = {} if fold is str else {fold(name): name for name in index.names()}
    # Those that need no new name go first, so that no new name takes theirs.
    for n in sorted(new, key=lambda n: fold(entries[n].name) in clashing):
        entry = entries[n]
        if fold(entry.name) in clashing or fold(entry.name) in taken:
            name = next(name for name in _other_names(entry) if fold(name) not in taken)
            entry = entry._replace(name=name)
        taken.add(key := fold(entry.name))
        if earlier := index.named(spelled.get(key, entry.name)):
            _check_same_file(entry, earlier)
            entry = entry._replace(name=earlier.name)
        entries[n] = entry
    if clashing:
        log.warning(
            "%d names, such as %s, belong to more than one input. Their folder or a number tells "
            "them apart in the results.",
            len(clashing),
            min(clashing),
        )


def _other_names(entry: Entry) -> Iterator[str]:
    stem, extension = posixpath.splitext(entry.name)
    if entry.repeat:
        yield f"{stem}~{entry.repeat + 1}{extension}"
    root = entry.location if entry.member else entry.location.removesuffix(entry.name)
    parents = safe_name(root).split("/")
    yield f"{parents[-1]}/{entry.name}"
    for n in count():
        yield f"{parents[-1]}/{stem}~{entry.origin().hex()[:8]}{n or ''}{extension}"


def _check_same_file(entry: Entry, earlier: journal.Known) -> None:
    before = Entry(*json.loads(earlier.line)["entry"])
    if earlier.ok and (before.size, before.version) != (entry.size, entry.version):
        raise UsageError(
            f"the output folder holds results for {earlier.name} from {before.location}, and "
            f"{entry.location} would replace them. If these are different files, give both "
            "sources in one command, or choose another output folder. If the files were copied, "
            "keep their dates (cp -p, rsync -t) or start again with --overwrite."
        )


def _fold(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
