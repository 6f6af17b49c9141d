"""The append-only record of what has been done, from which resuming and the tables are derived.

Each run appends to files of its own, `RUN.PART.jsonl`, so runs never write to the same file and a
kill can at worst tear a last line. RUN is `GENERATION-SOURCES-TOKEN`; the higher generation wins.
A line is an input's outcome, or says that an input was started or a failure withdrawn. `RUN.end`
marks a run that stopped in good order, and `RUN.done` one that left no input half done.
"""

import json
import os
import re
import sqlite3
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jaxvessel.archive.inputs.entry import Entry, digest, entry_from_json
from jaxvessel.archive.store import storage
from jaxvessel.archive.store.edits import Saved
from jaxvessel.errors import hide_secrets

KINDS = {"float": float, "int": int, "bool": bool, "str": str}
_REMOTE_FLUSH_S = 10
_FILE_NAME = re.compile(r"(\d+)-\w+-\w+(?=\..*\.jsonl$)")
_SEAL = b',"crc":"%08x"}\n'
_SEAL_BYTES = len(_SEAL % 0)
_KEEP_LATEST = (
    "INSERT INTO latest VALUES (?, ?, ?, ?, ?, ?, NULL) ON CONFLICT (name) DO UPDATE"
    " SET origin = excluded.origin, size = excluded.size, ok = excluded.ok, line = excluded.line,"
    " run = excluded.run, last_ok = CASE WHEN ok THEN line ELSE last_ok END"
    " WHERE excluded.run >= run"
)
encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_decode = json.JSONDecoder().raw_decode


class JournalRecord(NamedTuple):
    """One input's outcome: its row and files, or the reason why it failed."""

    entry: Any  # an `Entry`, or the lists that JSON makes of one
    origin: str
    stamp: str
    reason: str = ""  # empty if it went well
    row: str = "[]"  # a JSON list, kept as text so that resuming need not parse it
    files: Mapping[str, Sequence[Any]] = {}  # the fields of a `Saved` for each file
    checksum: int | None = None  # the CRC-32 of the input, unless that is large
    dangerous: bool = False  # it killed or hung a worker

    @classmethod
    def of(cls, entry: Entry, **fields: Any) -> "JournalRecord":
        return cls(entry.without_secrets(), entry.origin(), entry.stamp(), **fields)

    @classmethod
    def parse(cls, line: bytes) -> "JournalRecord":
        return cls(*_decode(line.decode())[0]["outcome"])

    def line(self) -> bytes:
        return sealed("outcome", self)

    def saved(self) -> dict[str, Saved]:
        return {name: Saved(*fields) for name, fields in self.files.items()}


def withdrawal(name: str) -> bytes:
    """Return the line that takes a failed input's row away."""
    return sealed("withdrawn", name)


def sources_mark(locations: Sequence[str]) -> str:
    """Return a hash that is the same for runs that were given the same inputs."""
    return digest(sorted(map(hide_secrets, locations)), size=6)


def journal_folder(record: Mapping[str, Any]) -> str:
    """Return the path of the journal below an output folder, given its `run.json`."""
    return f"{storage.STATE}/journal-{record['id']}"


def sealed(kind: str, value: Any) -> bytes:
    """Make a line that ends in its own checksum, so that damage cannot pass for a result."""
    text = f'{{"{kind}":{encode(value)}'.encode()
    return text + _SEAL % zlib.crc32(text)


def unsealed(line: bytes) -> bytes | None:
    """Return a line that `sealed` made, or None if it has been damaged."""
    line = line.replace(b"\r\n", b"\n")  # as git or FTP may leave it
    return line if line[-_SEAL_BYTES:] == _SEAL % zlib.crc32(line[:-_SEAL_BYTES]) else None


class Writer:
    """Appends one run's lines. Any thread may call `append`; one calls `flush` now and then."""

    def __init__(self, folder: storage.Folder, below: str, generation: int, sources: str) -> None:
        self._folder = folder
        self._stem = f"{below}/{generation:06}-{sources}-{os.urandom(6).hex()}"
        self._waiting: list[bytes] = []
        self._parts, self._flushed = 0, time.monotonic()
        folder.write(first := f"{self._stem}.0.jsonl", b"")  # so that even a short run is known
        self._file = None if folder.remote else open(folder.path(first), "ab", buffering=0)  # noqa: SIM115

    def append(self, lines: bytes) -> None:
        """Add whole lines. In a remote folder they wait for `flush`."""
        if self._file is None:
            self._waiting += [lines] if lines else []
            return
        try:
            while lines:  # a short write means a full disk, which the next attempt reports
                lines = lines[self._file.write(lines) :]
        except OSError as error:
            raise self._folder.cannot_write(error) from error

    def note_start(self, name: str) -> None:
        """Record that an input is under way, so that after a crash the next run does it alone."""
        if self._file is not None:
            self.append(sealed("started", name))

    def flush(self, now: bool = False) -> bool:
        """Upload the waiting lines as a new part if one is due, and say whether it was."""
        if not self._waiting or not (now or time.monotonic() > self._flushed + _REMOTE_FLUSH_S):
            return False
        count, self._parts = len(self._waiting), self._parts + 1
        lines = b"".join(self._waiting[:count])
        try:
            self._folder.write(f"{self._stem}.{self._parts:06}.jsonl", lines)
        except Exception as error:
            raise self._folder.cannot_write(error) from error
        del self._waiting[:count]
        self._flushed = time.monotonic()
        return True

    def close(self, done: bool) -> None:
        """Mark the run as ended. It is `done` if it left no input half written."""
        if self._file is not None:
            self._file.close()
        self.flush(now=True)
        self._folder.write(f"{self._stem}.{'done' if done else 'end'}", b"")


class Index:
    """The latest outcome of every input, in a temporary database so that memory stays flat.

    Attributes:
        generation: The highest of the runs so far.
        unfinished: Whether some run may have written files that it did not record.
        damaged: Whether any whole line could not be read.
        cut_short: The inputs that were under way when a run died.
        fields: The lists' columns, in the order first seen.
    """

    def __init__(self, folder: storage.Folder, record: Mapping[str, Any]) -> None:
        self._folder, self._below = folder, journal_folder(record)
        self._kinds = [KINDS[column["kind"]] for column in record["columns"]]
        self._read: dict[str, int] = {}
        self._ended: set[str] = set()
        self.generation, self.unfinished, self.damaged = 0, False, False
        self.cut_short: set[str] = set()
        self.fields: dict[str, None] = {}
        self._db = sqlite3.connect("", isolation_level=None, check_same_thread=False)
        self._db.executescript(
            "PRAGMA journal_mode = OFF; PRAGMA cache_size = -65536; BEGIN;"
            "CREATE TABLE latest (name TEXT PRIMARY KEY, origin, size, ok, line, run, last_ok);"
            "CREATE INDEX by_origin ON latest (origin);"
        )

    def refresh(self) -> None:
        """Take in the lines that have been added since the last call."""
        names = self._folder.names(self._below)
        self._ended = {name for name in names if name.endswith((".end", ".done"))}
        for name in names:
            if (match := _FILE_NAME.match(name)) and not (
                self._folder.remote and name in self._read
            ):
                self.generation = max(self.generation, int(match[1]))
                self.unfinished |= f"{match[0]}.done" not in self._ended
                self.add(self._new_lines(name), match[0])

    def add(self, lines: Iterable[bytes], run: str) -> None:
        """Take in sound lines of one run."""
        try:
            self._db.executemany(_KEEP_LATEST, self._rows(lines, run))
        except sqlite3.OperationalError as error:
            raise OSError(f"cannot keep an index in TMPDIR: {error}") from error

    def others_have_ended(self) -> bool:
        """Say whether a run or shard has ended since the last `refresh`."""
        names = self._folder.names(self._below)
        return any(name.endswith((".end", ".done")) for name in set(names) - self._ended)

    def count(self) -> int:
        """Return how many names are known, those of withdrawn failures included."""
        return self._value("count(*)", "1")

    def knows(self, name: str) -> bool:
        """Say whether the journal has any line for this name."""
        return bool(self._value("1", "name = ?", name))

    def named(self, name: str) -> JournalRecord | None:
        """Return the latest outcome of the input with this name, or None."""
        line = self._value("line", "name = ?", name)
        return line and JournalRecord.parse(line)

    def name_at(self, origin: str) -> str | None:
        """Return the name of the input with this `Entry.origin`, or None."""
        return self._value("name", "origin = ?", origin)

    def last_success(self, name: str) -> bytes | None:
        """Return the line of an input's last good outcome, whose files may still be there."""
        return self._value("CASE WHEN ok THEN line ELSE last_ok END", "name = ?", name)

    def sizes(self) -> Iterator[tuple[str, int]]:
        """Yield the name and size in bytes of every input."""
        return self._db.execute("SELECT name, size FROM latest WHERE ok NOT NULL")

    def failed_in(self, sources: str) -> set[str]:
        """Return the names whose latest outcome is a failure in a run with this `sources_mark`."""
        query = "SELECT name FROM latest WHERE NOT ok AND run LIKE ?"
        return {name for (name,) in self._db.execute(query, (f"%-{sources}-%",))}

    def records(self) -> Iterator[JournalRecord]:
        """Yield every input's latest outcome, by name."""
        for (line,) in self._db.execute("SELECT line FROM latest WHERE ok NOT NULL ORDER BY name"):
            yield JournalRecord.parse(line)

    def files(self) -> Iterator[tuple[str, Saved]]:
        """Yield every file that an input's last good outcome has, with its record."""
        for (line,) in self._db.execute(
            "SELECT CASE WHEN ok THEN line ELSE last_ok END FROM latest"
        ):
            yield from JournalRecord.parse(line).saved().items() if line else ()

    def close(self) -> None:
        self._db.close()

    def _value(self, what: str, where: str, *values: object) -> Any:
        row = self._db.execute(f"SELECT {what} FROM latest WHERE {where}", values).fetchone()
        return row and row[0]

    def _new_lines(self, file_name: str) -> Iterator[bytes]:
        location = self._folder.path(f"{self._below}/{file_name}")
        date = 0 if self._folder.remote else storage.status(location).version
        with storage.open_file(location) as file:
            file.seek(self._read.setdefault(file_name, 0))
            for line in file:
                if not line.endswith(b"\n"):  # still being written, or torn by a crash
                    break
                self._read[file_name] += len(line)
                try:
                    yield unsealed(line) or _from_format_1(json.loads(line), self._kinds, date)
                except (ValueError, KeyError, TypeError, AttributeError, IndexError):
                    self.damaged = True

    def _rows(self, lines: Iterable[bytes], run: str) -> Iterator[tuple[Any, ...]]:
        died = not self._ended & {f"{run}.end", f"{run}.done"}
        for line in lines:
            if line.startswith(b'{"outcome"'):
                entry, origin, _, reason = _decode(line.decode())[0]["outcome"][:4]
                name, _, size, _, _, _, _, fields = entry[:8]
                self.cut_short.discard(name)
                if fields:
                    self.fields.update(dict.fromkeys(json.loads(fields)))
                yield name, origin, size, not reason, line, run
            elif line.startswith(b'{"withdrawn"'):
                yield json.loads(line)["withdrawn"], None, None, None, None, run
            elif died:
                self.cut_short.add(json.loads(line)["started"])


def _from_format_1(old: Any, kinds: Sequence[type], date: int | str) -> bytes:
    """Upgrade a line that has no checksum, and raise if it does not hang together."""
    if old.keys() in ({"started"}, {"withdrawn"}):
        ((kind, name),) = old.items()
        return sealed(kind, name.encode().decode())
    entry, values = entry_from_json(old["entry"]), json.loads(old["row"])
    files = {name: Saved(size + 0, "", date) for name, size in old["files"].items()}
    typed = zip(values, kinds, strict=not old["reason"])
    "".join([entry.name, old["reason"], *files, *map(str, values)]).encode()  # all valid text
    if (
        (entry.origin(), entry.stamp()) != (old["origin"], old["stamp"])
        or not all(value is None or type(value) is kind for value, kind in typed)
        or any(re.search(r"^/|(^|/)\.\.(/|$)|\0", name) for name in (entry.name, *files))
    ):
        raise ValueError("a damaged line")
    reason = hide_secrets(old["reason"])
    record = JournalRecord.of(entry, reason=reason, row=old["row"], files=files)
    return record._replace(dangerous=bool(old["deadly"])).line()
