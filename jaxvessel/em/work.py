"""How a volume's work is cut into blocks, where they run, and how a stopped run resumes."""

import math
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from jaxvessel.em.regions import blocks_of
from jaxvessel.em.storage import chunked_array
from jaxvessel.engine.blocks import Box
from jaxvessel.errors import UsageError
from jaxvessel.files import replacing

MOST_BLOCK_VOXELS = 2**30  # with its margin, a block must be within reach of 32-bit positions

Job = TypeVar("Job")
Arrays = Mapping[str, np.ndarray]
Load = Callable[[], Arrays]  # fetches a step's arrays, from memory or from disk


def _in_memory(name: str, shape: tuple[int, ...], dtype: Any) -> Any:
    return np.empty(shape, dtype)


@dataclass(frozen=True)
class Work:
    """How the work is cut up, where it runs and where its arrays are kept.

    This process reads and writes the blocks, and `map` computes them, perhaps on other machines.

    Attributes:
        block: Sides (z, y, x). By default small volumes are done whole and others in blocks.
        map: A lazy `map` that keeps order, such as `jaxvessel.archive.worker_map` gives.
        new_array: `(name, shape, dtype)` to an array that can be written and read by slices,
            such as an h5py group's `create_dataset`.

    Example:
        >>> from jaxvessel.em import open_volume, segment_volume
        >>> with open_volume("volumes/cells.h5") as volume:
        ...     segment_volume(volume, "mean", work=Work(block=(4, 16, 16))).segment_count
        4
    """

    block: tuple[int, ...] | None = None
    map: Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]] = map
    new_array: Callable[[str, tuple[int, ...], Any], Any] = _in_memory

    def __post_init__(self) -> None:
        block = self.block
        if block and (len(block) != 3 or min(block) < 1 or math.prod(block) > MOST_BLOCK_VOXELS):
            raise UsageError(
                f"a block needs three positive sides and at most {MOST_BLOCK_VOXELS:,} voxels, "
                f"not {block}"
            )

    def blocks(self, parts: Sequence[Box]) -> list[tuple[Box, Box]]:
        """List every block with the region that it lies in."""
        return [(box, region) for region in parts for box in blocks_of(region, self.block)]

    def once(self, step: str, make: Callable[[], Arrays | None]) -> Load:
        """Call `make`, unless an earlier run finished this step, and keep what it returns."""
        return self._saved(step) or self._save(step, make() or {})

    def each(
        self,
        stage: str,
        jobs: Sequence[Job],
        read: Callable[[Job], Any],
        compute: Callable[[Any], Any],
        store: Callable[[Job, Any], Arrays | None],
    ) -> Iterator[Load]:
        """Do `store(job, compute(read(job)))` as one step for each job, with `compute` in `map`."""
        saved = [self._saved(f"{stage}-{number}") for number in range(len(jobs))]
        left = (job for job, load in zip(jobs, saved, strict=True) if not load)
        results = self.map(compute, map(read, left))
        for number, (job, load) in enumerate(zip(jobs, saved, strict=True)):
            yield load or self._save(f"{stage}-{number}", store(job, next(results)) or {})

    def _saved(self, step: str) -> Load | None:
        return None

    def _save(self, step: str, arrays: Arrays) -> Load:
        return lambda: arrays


@dataclass(frozen=True)
class ResumableWork(Work):
    """Work that keeps its arrays in a folder, with a file for each step that a rerun passes over.

    The caller sees to it that the folder serves only one volume with one set of settings.
    """

    folder: Path = field(kw_only=True)
    axes: int = field(kw_only=True)

    @classmethod
    def in_folder(cls, folder: Path, axes: int, **options: Any) -> "ResumableWork":
        """Return such work for a volume that is segmented in 2D or 3D."""
        new_array = partial(chunked_array, folder, axes)
        return cls(new_array=new_array, folder=folder, axes=axes, **options)

    def forget(self) -> None:
        """Count every step as undone, all at once."""
        (self.folder / "steps").rename(self.folder / f"forgotten-{uuid.uuid4().hex}")

    def _saved(self, step: str) -> Load | None:
        path = self.folder / "steps" / f"{step}.npz"
        return partial(_load, path) if path.exists() else None

    def _save(self, step: str, arrays: Arrays) -> Load:
        path = self.folder / "steps" / f"{step}.npz"
        with replacing(path) as partial_path, partial_path.open("wb") as file:
            np.savez(file, **arrays)  # type: ignore[arg-type]
        return partial(_load, path)


def _load(path: Path) -> Arrays:
    with np.load(path) as file:
        return dict(file)
