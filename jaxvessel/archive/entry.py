"""The description of one input that is listed, sent to a worker and kept in the journal."""

import hashlib
from typing import Any, NamedTuple


class Member(NamedTuple):
    """Where a file lies inside a zip or a tar, so that it can be read without the index."""

    name: str
    kind: str  # "zip", "tar", or "stream" for a compressed tar, which has no random access
    offset: int
    packed_size: int = 0
    method: int = 0


class Entry(NamedTuple):
    """One input. A driver holds a million of these, so they are plain and small."""

    name: str
    location: str
    size: int = 0
    version: int | str = 0
    member: Member | None = None
    parts: tuple["Entry", ...] = ()
    companions: tuple[tuple[str, "Entry"], ...] = ()
    fields: str = ""  # the list's other columns, as JSON
    problem: str = ""  # why it cannot be read, if the listing could tell
    repeat: int = 0  # how often a list, zip or tar has had the same file before

    def origin(self) -> bytes:
        """Tells this input from every other, whatever it is named."""
        return _digest((self.location, self.member and self.member.name, self.repeat))

    def stamp(self) -> bytes:
        """Changes when the input has to be done again."""
        companions = [(key, entry.size, entry.version) for key, entry in self.companions]
        return _digest((self.size, self.version, self.fields, self.problem, companions))


def entry_from_json(values: list[Any]) -> Entry:
    entry = Entry(*values)
    return entry._replace(
        member=Member(*entry.member) if entry.member else None,
        parts=tuple(entry_from_json(list(part)) for part in entry.parts),
        companions=tuple((key, entry_from_json(list(other))) for key, other in entry.companions),
    )


def group_entry(name: str, location: str, parts: list[Entry]) -> Entry:
    """One input made of several files of one folder."""
    version = _digest([(part.name.rpartition("/")[2], part.size, part.version) for part in parts])
    size = sum(part.size for part in parts)
    return Entry(name, location, size, version.hex(), parts=tuple(parts))


def safe_name(path: str) -> str:
    """A path as an input's name: valid Unicode, and below any folder that it is joined to."""
    if not path.isascii():
        path = path.encode(errors="surrogateescape").decode(errors="replace")
    parts = path.replace("\\", "/").replace("\0", "_").split("/")
    return (
        "/".join("__" if part == ".." else part for part in parts if part not in ("", ".")) or "_"
    )


def _digest(value: object) -> bytes:
    return hashlib.blake2b(ascii(value).encode(), digest_size=12).digest()
