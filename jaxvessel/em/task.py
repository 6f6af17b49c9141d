"""Neuron segmentation as a task of the archive runner."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from jaxvessel.archive import Column, Input, Output, Summary, Task, run_archive, worker_map
from jaxvessel.em.agglomerate import Policy
from jaxvessel.em.files import ZARR, check_sources, is_folder, open_volume, split_source
from jaxvessel.em.history import open_history
from jaxvessel.em.model import EmModel, load_em_model
from jaxvessel.em.outputs import (
    COLUMNS,
    PREVIEWS,
    check_format,
    result_files,
    result_row,
    run_folder,
)
from jaxvessel.em.segment import segment_volume, write_segments
from jaxvessel.em.volume import ROLES
from jaxvessel.em.voxel_size import VoxelSize, checked_voxel_size
from jaxvessel.em.work import ResumableWork, Work
from jaxvessel.errors import UsageError, require

_VOLUMES_AT_ONCE = 4  # each spreads its blocks over all cores, and holds as many in memory
_DAY_S = 24 * 3600

Location = str | os.PathLike[str]


@dataclass(frozen=True)
class _VolumeTask(Task):
    """What segmenting and rethresholding have in common."""

    name = "em"

    format: str = field(default="hdf5", kw_only=True)

    def columns(self) -> Sequence[Column]:
        return COLUMNS

    def run_files(self) -> Mapping[str, bytes]:
        return PREVIEWS[self.format].run_files()

    def threads(self, cores: int) -> int:
        return min(cores, _VOLUMES_AT_ONCE)

    def timeout_s(self, item: Input) -> float:
        """Allow a day, and another for each 10 MB. A Zarr store has no size, and no limit.

        A file's size says little: its arrays may be packed a thousandfold, or lie in other files.
        """
        return _DAY_S * (1 + item.size / 1e7) if item.size else math.inf


@dataclass(frozen=True)
class NeuronTask(_VolumeTask):
    """See `segment_volumes`. `block_ray` is the Ray instance that each volume's blocks run on."""

    model: EmModel
    sources: Mapping[str, str] = field(default_factory=dict)
    voxel_size: VoxelSize | None = None
    inverted: bool | None = None
    block: tuple[int, ...] | None = None
    keep: bool = False
    scratch: str | None = None
    block_ray: str | None = None
    block_workers: int | None = None

    def settings(self) -> Mapping[str, Any]:
        return {
            "model": self.model.to_file().checksum,
            "threshold": self.model.policy.threshold,
            "mode": self.model.policy.mode,
            "sources": {role: _describe(source) for role, source in self.sources.items()},
            "voxel_size": self.voxel_size and list(self.voxel_size),
            "inverted": self.inverted,
            "block": self.block and list(self.block),
            "keep": self.keep,
            "format": self.format,
        }

    def companions(self) -> Mapping[str, str | None]:
        places = {role: split_source(self.sources.get(role, ""))[0] for role in ROLES}
        return {role: place if is_folder(place) else None for role, place in places.items()}

    def folder_suffixes(self) -> tuple[str, ...]:
        return ZARR

    def uses_accelerator(self) -> bool:
        return self.model.network is not None

    def threads(self, cores: int) -> int:
        return 1 if self.block else super().threads(cores)

    def start(self, cores: int) -> Callable[[Input], Output]:
        return partial(self._process, self.block_workers if self.block_ray else cores)

    def _process(self, workers: int | None, item: Input) -> Output:
        with ExitStack() as stack:
            sources = dict(self.sources)
            for role, companion in item.companions.items():
                if sources.get(role) != "none":
                    file = stack.enter_context(companion.local_path())
                    sources[role] = f"{file}:{split_source(sources.get(role, ''))[1]}"
            path = stack.enter_context(item.local_path())
            options: dict[str, Any] = {"voxel_size": self.voxel_size, "inverted": self.inverted}
            volume = stack.enter_context(open_volume(path, sources, name=item.name, **options))
            folder = stack.enter_context(run_folder(item.work_folder(), self.scratch))
            spread = stack.enter_context(
                worker_map(self.block_ray, workers, self.uses_accelerator())
            )
            model, history = self.model, item.work_folder() / "history.h5"
            work = ResumableWork.in_folder(folder, model.axes, block=self.block, map=spread)
            out = work.new_array("segments", volume.stored_shape, "u4")
            result = segment_volume(volume, model, work=work, out=out, history=history)
            names = ["segments", *["boundary", "mito", "fragments"] * self.keep]
            voxel_size = volume.voxel_size or model.voxel_size
            files = result_files(item, item.name, names, self.format, voxel_size, work)
        row = result_row(math.prod(volume.shape), result)
        return Output(row, files | {f"history/{item.name}.h5": history})


@dataclass(frozen=True)
class RethresholdTask(_VolumeTask):
    """See `rethreshold_volumes`."""

    threshold: float

    def settings(self) -> Mapping[str, Any]:
        return {"threshold": self.threshold, "format": self.format}

    def uses_accelerator(self) -> bool:
        return False

    def start(self, cores: int) -> Callable[[Input], Output]:
        return self._process

    def _process(self, item: Input) -> Output:
        with item.local_path() as path, open_history(path, self.threshold, item.name) as opened:
            volume, model, histories = opened
            work = ResumableWork.in_folder(item.work_folder(), model.axes)
            out = work.new_array("segments", volume.stored_shape, "u4")
            result = write_segments(volume, model, histories, work, out)
        name = item.name.removesuffix(".h5")  # the volume's own
        files = result_files(item, name, ["segments"], self.format, volume.voxel_size, work)
        return Output(result_row(math.prod(volume.shape), result), files)


def _describe(source: str) -> Any:
    """Describe a source without its path. The runner itself watches the files of a folder."""
    place, key = split_source(source)
    if not place or is_folder(place):
        return f"FOLDER/:{key}" if place else key
    if not Path(place).exists():
        raise UsageError(f"{place}: no such file")
    files = [file.stat() for file in (Path(place), *Path(place).rglob("*"))]
    return [key, sum(file.st_size for file in files), max(file.st_mtime_ns for file in files)]


def segment_volumes(
    inputs: Location | Sequence[Location],
    out: Location,
    model: Location | EmModel,
    *,
    sources: Mapping[str, str] | None = None,
    voxel_size: Sequence[float] | None = None,
    inverted: bool | None = None,
    block: Sequence[int] | None = None,
    keep: bool = False,
    format: str = "hdf5",
    scratch: Location | None = None,
    ray: str | None = None,
    workers: int | None = None,
    **options: Any,
) -> Summary:
    """Write `segments/NAME.h5`, `history/NAME.h5` and a row of `results.csv` for each volume.

    A run that was stopped goes on at the block where it stopped.

    Args:
        model: A trained model, its file or its shipped name, or "mean".
        sources: Where arrays are that do not go by their own names; see `open_volume`. One for
            `boundary` takes the place of the model's network.
        voxel_size, inverted: See `open_volume`.
        block: Sides (z, y, x) of the blocks. With `ray`, volumes are then done one at a time and
            their blocks are spread over the cluster; otherwise whole volumes are.
        keep: Also store the probabilities and fragments that were computed.
        format: "hdf5", or "ome-zarr" for `segments/NAME.ome.zarr`.
        scratch: A folder for the work in progress, which is about as large as the volume.
        options: The other keywords of `run_archive`.

    Example:
        >>> from jaxvessel.archive import read_results
        >>> segment_volumes("volumes", "neurons", "mean").done
        1
        >>> row = next(read_results("neurons")).row
        >>> row["fragment_count"], row["segment_count"], row["vi"]
        (16, 4, 0.0)
    """
    check_format(format)
    require("h5py", "em")
    paths = [inputs] if isinstance(inputs, str | os.PathLike) else list(inputs)
    sources = dict(sources or {})
    check_sources(sources, paths)
    if scratch and not Path(scratch).is_dir():
        raise UsageError(f"{scratch}: no such folder")
    sides = Work(tuple(block)).block if block else None
    task = NeuronTask(
        load_em_model(model).for_sources(sources),
        sources,
        None if voxel_size is None else checked_voxel_size(voxel_size),
        inverted,
        sides,
        keep,
        os.fspath(scratch) if scratch else None,
        ray if sides else None,
        workers,
        format=format,
    )
    return run_archive(task, paths, out, ray=None if sides else ray, workers=workers, **options)


def rethreshold_volumes(
    histories: Location | Sequence[Location],
    out: Location,
    threshold: float,
    *,
    format: str = "hdf5",
    **options: Any,
) -> Summary:
    """Write the segments and rows of another threshold from merge histories alone.

    Args:
        format: As for `segment_volumes`.
        options: The other keywords of `run_archive`.

    Example:
        >>> from jaxvessel.archive import read_results
        >>> _ = segment_volumes("volumes", "first", "mean")
        >>> _ = rethreshold_volumes("first/history", "second", 1.0)
        >>> next(read_results("second")).row["segment_count"]
        1
    """
    check_format(format)
    require("h5py", "em")
    task = RethresholdTask(Policy(threshold).threshold, format=format)
    return run_archive(task, histories, out, **options)
