"""Gives every input a name of its own, which it keeps wherever its archive is moved or copied."""

import logging
import os
import posixpath
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from functools import partial
from itertools import takewhile

from jaxvessel.archive.inputs.containers import Streams
from jaxvessel.archive.inputs.entry import Entry, entry_from_json
from jaxvessel.archive.inputs.item import Input
from jaxvessel.archive.inputs.names import safe_name, spellings
from jaxvessel.archive.store.journal import Index, JournalRecord
from jaxvessel.errors import InputError, UsageError, hide_secrets, printable
from jaxvessel.parallel import ordered_map

log = logging.getLogger(__name__)

Fold = Callable[[str], str]  # makes equal those names that the output folder cannot keep apart
Candidates = Iterable[tuple[int, list[JournalRecord]]]  # what each entry may be, likeliest first


def assign_names(entries: list[Entry], index: Index, fold: Fold) -> set[str]:
    """Rename entries in place, and return the names of those that have moved and are unchanged.

    An input that the journal knows keeps its name. It is known by its place or else, having moved,
    by the end of its path and its content. Shards that start at different times agree.
    """
    depths = _rename_clashes(entries, fold)
    if not index.count():
        return set()
    taken: set[str] = set()
    moved: set[str] = set()
    new: dict[int, None] = {}
    spelled = {} if fold is str else {fold(name): name for name, _ in index.sizes()}

    def claim(n: int, name: str) -> None:
        if entries[n].name != name:
            entries[n] = entries[n]._replace(name=name)
        taken.add(fold(name))

    def namesakes(n: int) -> list[JournalRecord]:
        key = fold(entries[n].name)
        record = key not in taken and index.named(spelled.get(key, entries[n].name))
        return [record] if record else []

    def claim_matches(candidates: Candidates) -> None:
        for n, name in _matches(entries, candidates):
            if n in new and fold(name) not in taken:
                claim(n, name)
                moved.add(name)
                del new[n]

    for n, entry in enumerate(entries):
        if (name := index.name_at(entry.origin())) and fold(name) not in taken:
            claim(n, name)
        else:
            new[n] = None
    claim_matches((n, namesakes(n)) for n in list(new))
    claim_matches(_by_path_ending(entries, list(new), depths, index, lambda x: fold(x) in taken))
    reserved, numbers = {fold(entries[n].name) for n in new}, Counter[str]()
    for n in new:
        name = entries[n].name
        if fold(name) in taken:
            name = _numbered(name, numbers, lambda x: fold(x) in taken or fold(x) in reserved)
        claim(n, name)
        if earlier := index.named(spelled.get(fold(name), name)):
            _check_replaceable(entries[n], earlier)
    return moved


def _rename_clashes(entries: list[Entry], fold: Fold) -> dict[int, int]:
    """Put as few folders as will do in front of names that clash, or else a number behind.

    Returns how many parts each renamed entry's name had before.
    """
    counts = Counter(fold(entry.name) for entry in entries)
    groups = defaultdict(list)
    for n, entry in enumerate(entries if len(counts) < len(entries) else ()):
        if counts[fold(entry.name)] > 1:
            groups[fold(entry.name)].append(n)
    if not groups:
        return {}
    taken, numbers, depths = counts.keys() - groups.keys(), Counter[str](), {}
    for group in groups.values():
        depth = entries[group[0]].name.count("/") + 1
        roots = [tuple(_full_path(entries[n])[:-depth]) for n in group]
        levels, distinct = 0, len(set(roots))
        while len({root[::-1][:levels] for root in roots}) < distinct:
            levels += 1
        for n, root in zip(group, roots, strict=True):
            name = "/".join([*root[::-1][:levels][::-1], entries[n].name])
            if fold(name) in taken:
                name = _numbered(name, numbers, lambda x: fold(x) in taken)
            entries[n], depths[n] = entries[n]._replace(name=name), depth
            taken.add(fold(name))
    repeated = {name for name, group in groups.items() if all(entries[n].repeat for n in group[1:])}
    for names, message in [
        (repeated, "Files given more than once: %d, such as %s. Each time gets a numbered row."),
        (
            groups.keys() - repeated,
            "Names that different files share: %d, such as %s. Their folder or a number tells "
            "them apart in the results.",
        ),
    ]:
        if names:
            log.warning(message, len(names), printable(min(names)))
    return depths


def _numbered(name: str, numbers: Counter[str], is_taken: Callable[[str], bool]) -> str:
    stem, extension = posixpath.splitext(name)
    while True:
        numbers[name] += 1
        if not is_taken(numbered := f"{stem}~{numbers[name] + 1}{extension}"):
            return numbered


def _full_path(entry: Entry) -> list[str]:
    return safe_name(f"{hide_secrets(entry.location)}/{entry.inner_path()}").split("/")


def _by_path_ending(
    entries: list[Entry],
    new: list[int],
    depths: dict[int, int],
    index: Index,
    is_taken: Callable[[str], bool],
) -> Candidates:
    """Offer each entry the records of its size whose paths end in its name, however spelt."""
    depth_of = {n: depths.get(n) or entries[n].name.count("/") + 1 for n in new}
    sizes, all_depths = {entries[n].size for n in new}, set(depth_of.values())
    by_ending = defaultdict(list)
    for name, size in index.sizes() if new else ():
        if size in sizes and not is_taken(name) and (record := index.named(name)):
            path = _full_path(old := entry_from_json(record.entry))
            for form in {f for depth in all_depths for f in spellings("/".join(path[-depth:]))}:
                by_ending[form, size, old.repeat].append((name, path[::-1]))

    def shared_parts(path: list[str], known: tuple[str, list[str]]) -> int:
        return sum(takewhile(bool, map(str.__eq__, path[::-1], known[1])))

    for n in new if by_ending else ():
        entry = entries[n]
        forms = spellings("/".join(entry.name.split("/")[-depth_of[n] :]))
        found = [x for form in forms for x in by_ending.get((form, entry.size, entry.repeat), ())]
        found.sort(key=partial(shared_parts, _full_path(entry)), reverse=True)
        yield n, list(filter(None, map(index.named, dict(found))))


def _matches(entries: list[Entry], candidates: Candidates) -> Iterator[tuple[int, str]]:
    """Yield each entry's number with the name of every candidate that is the same file."""
    unsure = defaultdict(list)
    for n, records in candidates:
        for record in records:
            if (same := _is_same_file(entries[n], record, len(records) == 1)) is None:
                unsure[n].append((record.entry[0], record.checksum))
            elif same:
                yield n, record.entry[0]
    if len(unsure) > 1000:
        log.info("Reading %d inputs to see that they are copies of finished ones.", len(unsure))

    def opened(n: int) -> Input:
        item = Input(entries[n])
        with suppress(InputError):
            item.prefetch_in_order(streams)
        return item

    def checksum(item: Input) -> int | None:
        with suppress(InputError):
            return item.prefetch()
        return None

    with closing(Streams()) as streams:
        for n, found in zip(unsure, ordered_map(checksum, map(opened, unsure), 8), strict=True):
            yield from ((n, name) for name, expected in unsure[n] if found == expected)


def _is_same_file(entry: Entry, record: JournalRecord, only_candidate: bool) -> bool | None:
    """Say whether an entry is a recorded input in another place. None: its content must tell."""
    old = Entry(*record.entry)
    if record.reason or old.size < 0 or (entry.problem and not entry.version):
        return True  # there is no result to lose, or nothing to compare
    if old.size != entry.size:
        return False
    if record.checksum is None:
        return _same_date(entry_from_json(record.entry), entry) or record.stamp == entry.stamp()
    if entry.member and entry.member.kind == "zip":
        return entry.version == record.checksum
    # If the old file is still there, this may be another of the same size and date.
    same_version = entry.version and (old.version == entry.version or record.stamp == entry.stamp())
    return True if same_version and only_candidate and not os.path.lexists(old.location) else None


def _same_date(old: Entry, new: Entry) -> bool:
    """Compare dates as finely as both were kept. FAT, for one, keeps only even seconds."""
    if old.parts and len(old.parts) == len(new.parts):
        return all(map(_same_date, old.parts, new.parts))
    a, b = old.version, new.version
    if isinstance(a, str) or isinstance(b, str) or min(a, b) < 2**32:  # an ETag or a zip's CRC
        return a == b
    steps_ns = (step for step in (10**6, 10**7, 10**9, 2 * 10**9) if not (a % step and b % step))
    return abs(a - b) < max(steps_ns, default=1000)


def _check_replaceable(entry: Entry, earlier: JournalRecord) -> None:
    if not earlier.reason:
        old = Entry(*earlier.entry)
        raise UsageError(
            f"the output folder holds results for {old.name} from {old.location or 'another file'}"
            f", and {entry.location} would replace them. If these are different files, give both "
            "sources in one command, or choose another output folder. If the file was changed as "
            "well as moved, leave it out with --exclude, or start again with --overwrite."
        )
