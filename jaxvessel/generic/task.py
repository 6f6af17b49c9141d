"""Runs a user's own network, or a generic model, over every image of an archive."""

import io
import math
import os
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxvessel.archive import Column, Input, Output, Summary, Task, run_archive
from jaxvessel.errors import InputError, UsageError
from jaxvessel.generic.model import (
    Classes,
    ScaledImage,
    Scaling,
    class_probabilities,
    load_generic_model,
)
from jaxvessel.generic.pickling import pickle_network
from jaxvessel.io.large import new_tiff, write_tiff
from jaxvessel.io.samples import open_samples
from jaxvessel.models import Model, check_precision
from jaxvessel.report import Layer, Preview

if TYPE_CHECKING:
    from jaxvessel.engine.plan import Plan

Sides = int | Sequence[int]
_Files = dict[str, bytes | Path]

_MOST_BYTES_IN_MEMORY = 2**26
_COLUMNS = [
    Column("width_px", int, "px", "Width of the image"),
    Column("height_px", int, "px", "Height of the image"),
    Column("depth_px", int, "px", "Slices, if the image is a volume"),
    Column("channels", int, "", "Channels of the image"),
    Column("dtype", str, "", "The type of the image's values"),
]
_PRECISION = Column("precision", str, "", "The number format that the model ran in")
_EXACT = Column("exact", bool, "", "Whether the result equals one call on the whole image")
_FOREGROUND = Column("foreground_share", float, "", "Share of the pixels whose label is not 0")


def predict_archive(
    network: Any,
    inputs: Any,
    out: str | os.PathLike[str],
    *,
    window_px: Sides | None = None,
    labels: bool = False,
    threshold: float | None = None,
    probabilities: bool = False,
    halo_px: Sides | None = None,
    stride_px: Sides | None = None,
    batch_axis: bool | None = None,
    precision: str | None = None,
    batch_size: int | None = None,
    **archive_options: Any,
) -> Summary:
    """Run a network on every image in an archive, into the folder `out`. A second run resumes.

    Your own network gets each image's values unchanged, and its outputs go to `maps/NAME.tif`. A
    generic model writes `labels/NAME.tif`. A TIFF or Zarr image may be larger than memory. A file
    that cannot be used gets a `failed` row in `results.csv` and stops nothing. A run with other
    weights is refused, so that one folder never mixes two networks.

    Args:
        network: A Flax module or JAX function, as for `Engine`; or a model, or model file, from
            the recipe "generic".
        inputs: Files, folders, zip or tar archives, CSV lists or URLs.
        out: The output folder or URL.
        window_px: The side of the windows that your own network takes, or one for each axis.
        labels: For your own network, write the number of its largest output to `labels/NAME.tif`,
            in place of the maps.
        threshold: With `labels` and a network of one output, the value from which a pixel is 1.
            Give 0 for logits, and 0.5 for probabilities.
        probabilities: For a model, also write each class's probability to `probabilities/NAME.tif`.
        halo_px, stride_px, batch_axis, precision, batch_size: As for `Engine`.
        **archive_options: `ray`, `workers`, `processes`, `shard` and the rest, as for
            `segment_archive`.

    Example:
        >>> def brightness(window):
        ...     return window.mean(-1, keepdims=True)
        >>> predict_archive(brightness, "photos", "brightness", window_px=256).done
        2
    """
    from jaxvessel.engine import Engine, fingerprint

    sizes = {"window_px": window_px, "halo_px": halo_px, "stride_px": stride_px}
    options = {
        name: None if size is None else np.asarray(size).tolist() for name, size in sizes.items()
    }
    options |= {"batch_axis": batch_axis, "precision": precision}
    if isinstance(network, str | os.PathLike | Model):
        model, scaling, classes = load_generic_model(network)
        given = [name for name in (*sizes, "batch_axis") if options[name] is not None]
        if given := given + ["threshold"] * (threshold is not None):
            raise UsageError(f"a model takes no {given[0]}; that is for your own networks")
        check_precision(precision)
        maps = "probabilities" if probabilities else None
        task = PredictTask(model, model.checksum, options, True, maps, None, scaling, classes)
    else:
        if probabilities or (threshold is not None and not labels):
            raise UsageError("probabilities is for models, and a threshold goes with labels=True")
        Engine(network, **options, batch_size=batch_size)  # to refuse wrong options at once
        assert window_px is not None
        checksum = fingerprint(network, window_px)
        task = PredictTask(
            network, checksum, options, labels, None if labels else "maps", threshold
        )
    return run_archive(replace(task, batch_size=batch_size), inputs, out, **archive_options)


@dataclass
class PredictTask(Task):
    """The task behind `predict_archive`. It carries its network to the workers.

    Attributes:
        network: A `Model`, or a user's network, which arrives at a worker as pickled bytes.
        checksum: Stands for the network's operations and weights.
        options: The arguments of `Engine` that shape the results.
        labels: Whether to write each pixel's class.
        maps: The folder for the network's outputs, if they are written.
        threshold: Turns a single output into the labels 0 and 1.
        scaling, classes: Those of a generic model.
        batch_size: Windows per call to the device.
    """

    network: Any = field(repr=False)
    checksum: str
    options: dict[str, Any]
    labels: bool
    maps: str | None
    threshold: float | None = None
    scaling: Scaling | None = None
    classes: Classes | None = None
    batch_size: int | None = None

    name = "predict"

    def __getstate__(self) -> dict[str, Any]:
        # As bytes, the weights start no JAX back end until the worker has been given its device.
        state = {name: value for name, value in vars(self).items() if name != "_engine"}
        if not isinstance(self.network, Model | bytes):
            state["network"] = pickle_network(self.network)
        return state

    def columns(self) -> Sequence[Column]:
        if self.classes is None:
            return [*_COLUMNS, _EXACT, *([_FOREGROUND] if self.labels else [])]
        areas = [
            Column(f"class_{value}_px", int, "px", f"Pixels of the class labelled {name}")
            for value, name in zip(self.classes.values, self.classes.names, strict=True)
        ]
        return [*_COLUMNS, _PRECISION, *areas]

    def settings(self) -> dict[str, Any]:
        if self.classes is not None:
            precision = self.options["precision"] or "auto"
            return {
                "model": self.checksum,
                "precision": precision,
                "probabilities": bool(self.maps),
            }
        shaping = {name: value for name, value in self.options.items() if name != "precision"}
        return {
            "network": self.checksum,
            "labels": self.labels,
            "threshold": self.threshold,
        } | shaping

    def folder_suffixes(self) -> tuple[str, ...]:
        return (".zarr",)

    def run_files(self) -> dict[str, bytes]:
        return Preview((Layer("labels", "regions"),)).run_files()

    def start(self, cores: int) -> Callable[[Input], Output]:
        from jaxvessel.engine import Engine, cached_engine

        network = self.network
        if isinstance(network, bytes):
            network = pickle.loads(network)
        make = cached_engine if isinstance(network, Model) else Engine
        self._engine = make(network, **self.options, batch_size=self.batch_size)
        return self._predict

    def threads(self, cores: int) -> int:
        return cores + 1  # a small image is one window, and the spare one is read meanwhile

    def cores_per_process(self) -> int | None:
        return 4 if self.classes else None  # a user's network is pickled only if they ask for it

    def timeout_s(self, item: Input) -> float:
        # A user's network may be slow, and a slide compresses well. A Zarr folder has no size.
        return 3600 + item.size / 1e4 if item.size else math.inf

    def _predict(self, item: Input) -> Output:
        """Run the network on one input, and return its row and files."""
        with ExitStack() as stack:
            path = stack.enter_context(item.local_path())
            image, source, plan = self._open(path, item.name, stack)
            files, counts = self._run(item, source, plan)
        sides = image.shape[: len(plan.axes)]
        row = dict(zip(("width_px", "height_px", "depth_px"), sides[::-1], strict=False))
        row |= {"channels": image.shape[-1], "dtype": image.dtype.name}
        if self.classes:
            row["precision"] = self._engine.backend.dtype
            row |= {f"class_{v}_px": n for v, n in zip(self.classes.values, counts, strict=True)}
        else:
            row["exact"] = not plan.inexact
            if self.labels:
                row["foreground_share"] = round(1 - counts[0] / math.prod(sides), 6)
        return Output(row, files)

    def _open(self, path: Path, name: str, stack: ExitStack) -> tuple[Any, Any, "Plan"]:
        """Return an image, the array that the network is given for it, and the engine's plan."""
        if self.scaling:
            image = stack.enter_context(open_samples(path, name, axes=2))
            self.scaling.check(image, name)
            source = ScaledImage(image, self.scaling, name)
            return image, source, self._engine.plan(source)
        # Unless the window says which, planes that a file does not name are slices or channels.
        window, errors = self.options["window_px"], []
        for axes in [len(window)] if isinstance(window, list) else [None, 2]:
            image = stack.enter_context(open_samples(path, name, axes=axes))
            try:
                return image, image, self._engine.plan(image)
            except UsageError as error:
                errors.append(error)
        # The network does take some images, or else it would have had no checksum.
        raise InputError(f"{name}: {errors[0]}")

    def _run(self, item: Input, source: Any, plan: "Plan") -> tuple[_Files, list[int]]:
        """Return an image's result files, and the number of pixels in each class."""
        axes, outputs = len(plan.axes), math.prod(plan.outputs)
        sides = source.shape[:axes]
        values = self._label_values(outputs) if self.labels else np.empty(0)
        counts = np.zeros(len(values), np.int64)
        files: _Files = {}
        with ExitStack() as stack:
            maps = labels = None
            # TIFF has no bfloat16.
            dtype = np.float32 if plan.dtype.kind == "V" else plan.dtype
            new = partial(_result_tiff, item, axes=axes, files=files)
            if self.maps:
                maps = stack.enter_context(new(self.maps, (*sides, outputs), dtype))
            if self.labels:
                labels = stack.enter_context(new("labels", sides, values.dtype))
            for box, block in self._engine.blocks(source):
                block = block.reshape(*block.shape[:axes], outputs)
                if maps is not None:
                    maps[box] = class_probabilities(block) if self.classes else block.astype(dtype)
                if labels is not None:
                    found = self._classify(block)
                    counts += np.bincount(found.ravel(), minlength=len(values))
                    labels[box] = values[found]
        return files, counts.tolist()

    def _classify(self, block: np.ndarray) -> np.ndarray:
        """Return the number of each pixel's class, from outputs `(*sides, outputs)`."""
        if self.threshold is None:
            return block.argmax(-1)
        return (block[..., 0] >= self.threshold).view(np.uint8)

    def _label_values(self, outputs: int) -> np.ndarray:
        """Return the number that is written for each class."""
        if self.classes:
            return self.classes.values
        if (outputs == 1) != (self.threshold is not None):
            raise UsageError(
                f"the network has {outputs} outputs for a pixel. Give a threshold if it has one "
                "(0 for logits, 0.5 for probabilities), and none if it has several"
            )
        return np.arange(max(outputs, 2), dtype=np.min_scalar_type(outputs - 1))


@contextmanager
def _result_tiff(
    item: Input, kind: str, shape: tuple[int, ...], dtype: Any, axes: int, files: _Files
) -> Iterator[Any]:
    """Yield an array to fill, and then add it to `files` as a TIFF. A large one stays on disk."""
    name = f"{kind}/{item.name}.tif"
    if math.prod(shape) * np.dtype(dtype).itemsize > _MOST_BYTES_IN_MEMORY:
        files[name] = path = item.work_folder() / f"{kind}.tif"
        with new_tiff(path, shape, dtype, axes=axes) as array:
            yield array
    else:
        yield (array := np.zeros(shape, dtype))
        write_tiff(file := io.BytesIO(), array, axes=axes)
        files[name] = file.getvalue()
