"""Finds the rows that no longer stand: their pictures were edited, or their list dropped them."""

import json
import os
from collections.abc import Collection, Sequence
from contextlib import closing, suppress

from jaxvessel.archive.store import storage
from jaxvessel.archive.store.corrections import correctable, is_stale
from jaxvessel.archive.store.edits import Saved, State, state_of
from jaxvessel.archive.store.journal import sources_mark
from jaxvessel.archive.store.results import open_index, read_record
from jaxvessel.archive.store.storage import Folder, Status
from jaxvessel.archive.store.tables import PARQUET

_EXCLUDED = f"{storage.STATE}/excluded"


def outdated_inputs(out: str | os.PathLike[str], folders: Collection[str]) -> list[str]:
    """Return the names of the inputs that a run would measure again for an edit in `folders`.

    A folder that is absent, as in a copy of only the tables, is passed over.
    """
    folder = Folder(storage.locate(out))
    if not (folders := [name for name in folders if storage.exists(folder.path(name))]):
        return []
    status, tables_ns = folder.bulk_status(), _date_ns(folder, PARQUET)

    def has_changed(name: str, saved: Saved, found: Status | None) -> bool:
        # A copy or a chmod changes every version. The dates then spare reading all the pictures.
        if (
            found
            and not saved.used
            and found.size == saved.size
            and (found.version == saved.version or 0 < _date_ns(folder, name) <= tables_ns)
        ):
            return False
        is_edit = state_of(folder, name, saved, found) in (State.EDITED, State.SHORTER)
        now = saved._replace(edit=found.version if found and is_edit else None)
        return is_stale(folder, name, saved, now)

    with closing(open_index(folder, read_record(out))) as index:
        return [
            record.entry[0]
            for record in index.records()
            if not record.reason
            and any(
                has_changed(name, saved, status(name))
                for name, saved in correctable(record.saved(), folders).items()
            )
        ]


def note_excluded(locations: Sequence[str], names: list[str]) -> dict[str, bytes]:
    """Return, by its path, the file that keeps the names which a run's globs left out."""
    return {f"{_EXCLUDED}/{sources_mark(locations)}": json.dumps(names).encode()}


def excluded_inputs(out: str | os.PathLike[str]) -> set[str]:
    """Return the names that the last run on each list passed over, though the list has them."""
    folder, names = Folder(storage.locate(out)), set[str]()
    for file in folder.names(_EXCLUDED):
        with suppress(ValueError):  # torn by a power cut; the next run writes it again
            names.update(json.loads(storage.read_file(folder.path(f"{_EXCLUDED}/{file}"))))
    return names


def _date_ns(folder: Folder, name: str) -> int:
    """Return when a local file's content was written, and 0 if that is not known."""
    location = folder.path(name)
    return 0 if folder.remote or not os.path.exists(location) else os.stat(location).st_mtime_ns
