"""What the archive runner asks of a task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxvessel.archive.inputs.item import Input


class Column(NamedTuple):
    """One column of the results. `kind` is float, int, bool or str.

    Example:
        >>> Column("area_mm2", unit="mm2", meaning="Area of the lesion").kind
        <class 'float'>
    """

    name: str
    kind: type = float
    unit: str = ""
    meaning: str = ""


class Output(NamedTuple):
    """The row of results and the files that a task makes of one input.

    `row` maps column names to values; one that is absent, None or not finite is left empty.
    `files` maps paths below the output folder to their content. Build them from the input's
    name, as in f"masks/{item.name}.png", which is what keeps them apart. Content too large
    for memory may be the path of a finished temporary file or folder, which is moved into place.

    Example:
        >>> Output({"area_mm2": 1.5}, {"notes/left.jpg.txt": b"one lesion"}).row
        {'area_mm2': 1.5}
    """

    row: Mapping[str, Any]
    files: Mapping[str, bytes | Path]


class Task(ABC):
    """Turns one input into some files and one table row.

    A task is pickled to reach other processes, so keep it small (a frozen dataclass suits). Only
    `start`, `threads` and the function that `start` returns may start a JAX back end.

    Example:
        >>> from jaxvessel.archive import read_table, run_archive
        >>> class Kinds(Task):
        ...     name = "kinds"
        ...     def columns(self): return [Column("jpeg", bool)]
        ...     def settings(self): return {}
        ...     def start(self, cores):
        ...         return lambda item: Output({"jpeg": b"JFIF" in item.read()[:10]}, {})
        >>> read_table(run_archive(Kinds(), "photos", "kinds").out)["jpeg"].to_pylist()
        [True, True]
    """

    name: str

    @abstractmethod
    def columns(self) -> Sequence[Column]:
        """Return the columns that follow `input`, `status` and `reason`."""

    @abstractmethod
    def settings(self) -> Mapping[str, Any]:
        """Return all that shapes the results, model checksums included, as JSON values.

        A rerun with other settings is refused, so leave out paths and what only affects speed.
        """

    @abstractmethod
    def start(self, cores: int) -> Callable[[Input], Output]:
        """Load the model, once in each worker, and return the function that does one input.

        Several threads call that function at once. An `InputError` from it becomes a `failed` row,
        and a `UsageError` stops the run. Any other exception becomes a `failed` row if the worker
        can still do another input, and stops the run if it cannot.
        """

    def threads(self, cores: int) -> int:
        """Say how many inputs a worker with so many cores does at once. Asked after `start`."""
        return cores

    def timeout_s(self, item: Input) -> float:
        """Return the seconds that one input may take: ten minutes, and ten seconds a megabyte."""
        return 600 + item.size / 1e5

    def cores_per_process(self) -> int | None:
        """Say how many cores one process can keep busy before the interpreter lock holds it back.

        A large job is then split among worker processes of that size. None keeps it in one.
        """
        return None

    def uses_accelerator(self) -> bool:
        """Say whether a worker should be given a GPU or a TPU chip where there is one."""
        return True

    def run_files(self) -> Mapping[str, bytes]:
        """Return files that describe the whole run, by their path below the output folder."""
        return {}

    def companions(self) -> Mapping[str, str | None]:
        """Name the files that go with each input, as {key: folder or None}.

        Each comes from the list's column named `key`, or else from the folder, where `a/1.jpg`
        is matched by `a/1.jpg.*`, `a/1.*`, `a/1_mask.*` or `a/1_KEY.*`. An input with no match in
        a folder that was given fails. Those found appear in `Input.companions`.
        """
        return {}

    def correctable(self) -> tuple[str, ...]:
        """Name the folders, with one PNG for each input, whose edits the task wants back.

        An input is done again whenever such a file is edited, and finds it in `Input.edits`. The
        edit stays in place of the task's own file, even if the task refuses it.
        """
        return ()

    def folder_suffixes(self) -> tuple[str, ...]:
        """Return the lower-case endings, such as ".zarr", of folders that are one input."""
        return ()

    def group(self, files: Mapping[str, Input]) -> Sequence[str]:
        """Given one folder's files in natural order, return the names that form one input.

        That input is named after the folder and has them as `Input.parts`, in the order returned.
        This is asked while listing, on every run, so read as little as will do.
        """
        return ()
