"""Finds the rows whose pictures a person has edited since they were measured."""

import os
from collections.abc import Collection
from contextlib import closing

from jaxvessel.archive.store import storage
from jaxvessel.archive.store.corrections import correctable, is_stale
from jaxvessel.archive.store.edits import Saved, State, state_of
from jaxvessel.archive.store.results import open_index, read_record
from jaxvessel.archive.store.storage import Folder, Status
from jaxvessel.archive.store.tables import PARQUET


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


def _date_ns(folder: Folder, name: str) -> int:
    """Return when a local file's content was written, and 0 if that is not known."""
    location = folder.path(name)
    return 0 if folder.remote or not os.path.exists(location) else os.stat(location).st_mtime_ns
