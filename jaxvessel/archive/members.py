"""Finds the files that a list names inside a zip or tar, as in `batch.zip/site1/a.jpg`."""

import re
from collections import defaultdict

from jaxvessel.archive import containers, storage
from jaxvessel.archive.entry import Entry
from jaxvessel.archive.listing import base_name, unreadable

_INSIDE = re.compile(rf"(.*?(?:{'|'.join(map(re.escape, containers.SUFFIXES))}))/(.+)", re.I | re.S)


class Members:
    """Reads each container's index once, however many rows name it."""

    def __init__(self) -> None:
        self._indexes: dict[str, tuple[dict[str, list[Entry]], str]] = {}

    def entry(self, name: str, location: str, error: OSError) -> Entry:
        """The entry for a location that is no file of its own, which `error` says."""
        if not (match := _INSIDE.fullmatch(location)):
            return unreadable(name, location, error)
        container, member = match.groups()
        if container not in self._indexes:
            self._indexes[container] = _index(container)
        by_name, problem = self._indexes[container]
        found = by_name.get(member, [])
        if len(found) == 1:
            return found[0]._replace(name=name)
        if found:
            problem = f"{base_name(container)} holds {len(found)} files of this name"
        return Entry(name, location, problem=f"cannot be read: {problem or 'no such file'}")


def _index(location: str) -> tuple[dict[str, list[Entry]], str]:
    try:
        found = storage.status(location)
    except OSError:
        return {}, ""
    if found.kind != "file":
        return {}, ""
    if not location.lower().endswith((".zip", ".tar")):
        # Every step backwards would decompress it again from its start.
        return {}, "a compressed tar cannot be read in a list's order; unpack it, or use a zip"
    members, problem = containers.list_members(Entry("", location, found.size, found.version))
    by_name = defaultdict(list)
    for member in members:
        by_name[member.name].append(member)
    return by_name, problem
