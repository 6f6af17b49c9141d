"""The append-only record of what has been done, from which resume and the tables are derived.

Each run appends to files of its own, `RUN.PART.jsonl`, so runs never write to the same file and a
kill can at worst tear a last line. RUN is `GENERATION-SOURCES-TOKEN`; the higher generation wins.
A line is an input's outcome, or says that an input was started or a failure withdrawn. `RUN.end`
marks a run that stopped in good order.
"""

import hashlib
import json
import os
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from jaxvessel.archive import storage
from jaxvessel.archive.entry import Entry

_REMOTE_FLUSH_S = 10
_KEEP_LATEST = (
    "INSERT INTO latest VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (name) DO UPDATE"
    " SET origin = excluded.origin, stamp = excluded.stamp, ok = excluded.ok,"
    " line = excluded.line, run = excluded.run WHERE excluded.run >= run"
)


class Outcome(NamedTuple):
    """How one input went. `line` is made by the worker, so the driver only has to append it."""

    name: str
    reason: str  # empty if it went well
    line: bytes


class Known(NamedTuple):
    """The latest that the journal holds under one name."""

    name: str
    origin: bytes
    stamp: bytes
    ok: bool
    line: bytes


def outcome(
    entry: Entry,
    *,
    reason: str = "",
    row: str = "[]",
    sizes: dict[str, int] | None = None,
    deadly: bool = False,
) -> Outcome:
    """An outcome with its line.

    `row` is a JSON list, kept as text so that a resume need not parse it. `sizes` has the bytes in
    each file written. `deadly` marks an input that kills workers.
    """
    record = {
        "entry": entry,
        "origin": entry.origin().hex(),
        "stamp": entry.stamp().hex(),
        "reason": reason,
        "row": row,
        "files": sizes or {},
        "deadly": deadly,
    }
    return Outcome(entry.name, reason, _encode(record).encode() + b"\n")


def withdrawal(name: str) -> bytes:
    return _encode({"withdrawn": name}).encode() + b"\n"


def describes(line: bytes, entry: Entry) -> bool:
    """Whether an outcome's line has exactly this entry, location and all."""
    return line.startswith(b'{"entry":' + _encode(entry).encode())


def sources_mark(locations: Sequence[str]) -> str:
    """The same for runs that were given the same inputs."""
    return hashlib.blake2b(ascii(sorted(locations)).encode(), digest_size=6).hexdigest()


_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Writer:
    """Appends one run's lines. Any thread may call `append`; one calls `flush` now and then."""

    def __init__(self, folder: storage.Folder, below: str, generation: int, sources: str) -> None:
        self._folder = folder
        self._stem = f"{below}/{generation:06}-{sources}-{os.urandom(6).hex()}"
        self._waiting: list[bytes] = []
        self._parts, self._flushed = 0, time.monotonic()
        self._file = None
        if not folder.remote:
            os.makedirs(folder.path(below), exist_ok=True)
            self._file = open(folder.path(f"{self._stem}.0.jsonl"), "ab", buffering=0)  # noqa: SIM115

    def append(self, lines: bytes) -> None:
        if self._file is None:
            self._waiting.append(lines)
            return
        try:
            while lines:  # a short write means a full disk, which the next attempt reports
                lines = lines[self._file.write(lines) :]
        except OSError as error:
            raise self._folder.cannot_write(error) from error

    def note_start(self, entry: Entry) -> None:
        """If the process now dies, the next run knows which inputs to be wary of."""
        if self._file is not None:
            self.append(_encode({"started": entry.name}).encode() + b"\n")

    def flush(self, now: bool = False) -> bool:
        """An object cannot be appended to, so lines go up in parts. Says whether one did."""
        if not self._waiting or not (now or time.monotonic() > self._flushed + _REMOTE_FLUSH_S):
            return False
        count = len(self._waiting)
        lines = b"".join(self._waiting[:count])
        try:
            self._folder.write(f"{self._stem}.{self._parts:06}.jsonl", lines)
        except Exception as error:
            raise self._folder.cannot_write(error) from error
        del self._waiting[:count]
        self._parts, self._flushed = self._parts + 1, time.monotonic()
        return True

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
        self.flush(now=True)
        self._folder.write(f"{self._stem}.end", b"")


class Index:
    """The latest outcome of every input, in a temporary database so that memory stays flat.

    `each_outcome` is shown every outcome as it is read, the superseded ones too.
    """

    def __init__(
        self,
        folder: storage.Folder,
        below: str,
        each_outcome: Callable[[dict[str, Any]], None] | None = None,
    ) -> None:
        self._folder, self._below, self._each_outcome = folder, below, each_outcome
        self._read: dict[str, int] = {}
        self.generation = 0
        self.ended: set[str] = set()
        self.cut_short: set[str] = set()  # inputs that were under way when a run died
        self.fields: dict[str, None] = {}  # the lists' columns, in the order first seen
        self._db = sqlite3.connect("", isolation_level=None, check_same_thread=False)
        self._db.executescript(
            "PRAGMA journal_mode = OFF; PRAGMA cache_size = -65536; BEGIN;"
            "CREATE TABLE latest (name TEXT PRIMARY KEY, origin, stamp, ok, line, run);"
            "CREATE INDEX by_origin ON latest (origin);"
        )

    def refresh(self) -> None:
        """Take in the lines that have been added since the last call."""
        names = self._folder.names(self._below)
        self.ended = {name for name in names if name.endswith(".end")}
        for name in names:
            if name.endswith(".jsonl") and name[0].isdigit():
                try:
                    self._db.executemany(_KEEP_LATEST, self._new_rows(name))
                except sqlite3.OperationalError as error:
                    raise OSError(f"cannot keep an index in TMPDIR: {error}") from error

    def others_have_ended(self) -> bool:
        return any(
            name.endswith(".end") and name not in self.ended
            for name in self._folder.names(self._below)
        )

    def named(self, name: str) -> Known | None:
        return self._one("name", name)

    def coming_from(self, origin: bytes) -> Known | None:
        return self._one("origin", origin)

    def names(self) -> Iterator[str]:
        return (name for (name,) in self._db.execute("SELECT name FROM latest"))

    def failed_in(self, sources: str) -> set[str]:
        """The names whose latest outcome is a failure in a run with this `sources_mark`."""
        query = "SELECT name FROM latest WHERE NOT ok AND run LIKE ?"
        return {name for (name,) in self._db.execute(query, (f"%-{sources}-%",))}

    def records(self) -> Iterator[dict[str, Any]]:
        """Every input's latest outcome, by name."""
        for (line,) in self._db.execute("SELECT line FROM latest WHERE ok NOT NULL ORDER BY name"):
            yield json.loads(line.decode())

    def close(self) -> None:
        self._db.close()

    def _one(self, column: str, value: object) -> Known | None:
        if not self._read:
            return None
        query = (
            f"SELECT name, origin, stamp, ok, line FROM latest WHERE {column} = ? AND ok NOT NULL"
        )
        row = self._db.execute(query, (value,)).fetchone()
        return row and Known(*row)

    def _new_rows(self, file_name: str) -> Iterator[tuple[Any, ...]]:
        if self._folder.remote and file_name in self._read:
            return
        run = file_name.partition(".")[0]
        self.generation = max(self.generation, int(run.partition("-")[0]))
        died = f"{run}.end" not in self.ended
        with storage.open_file(self._folder.path(f"{self._below}/{file_name}")) as file:
            file.seek(self._read.setdefault(file_name, 0))
            for line in file:
                if not line.endswith(b"\n"):
                    break
                self._read[file_name] += len(line)
                try:
                    record = json.loads(line.decode())
                except ValueError:  # torn by a crash or a full disk; that input is done again
                    continue
                if "started" in record:
                    if died:
                        self.cut_short.add(record["started"])
                    continue
                if "withdrawn" in record:
                    yield record["withdrawn"], None, None, None, None, run
                    continue
                if self._each_outcome:
                    self._each_outcome(record)
                entry = Entry(*record["entry"])
                self.cut_short.discard(entry.name)
                if entry.fields:
                    self.fields.update(dict.fromkeys(json.loads(entry.fields)))
                origin, stamp = bytes.fromhex(record["origin"]), bytes.fromhex(record["stamp"])
                yield entry.name, origin, stamp, not record["reason"], line, run
