"""Photographs in, vessel maps out."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest
from typing import Any

import cv2
import numpy as np

from jaxvessel.cores import usable_cores
from jaxvessel.engine import Engine
from jaxvessel.errors import InputError, UsageError
from jaxvessel.fundus.field import is_disc
from jaxvessel.fundus.frame import Frame, Picture, read_frame
from jaxvessel.fundus.liskowski.inputs import contrast_image
from jaxvessel.fundus.liskowski.variants import with_stride
from jaxvessel.fundus.som import Som
from jaxvessel.models import Model, load_model

ModelSource = str | os.PathLike[str] | Model

# The share of the field that must be vessel for a picture to count as a retina; training
# photographs have over 0.04. A lit disc is evidence in itself, so a very hazy one still passes.
_LEAST_VESSEL, _LEAST_VESSEL_IN_DISC = 0.02, 0.0002


@dataclass(frozen=True, eq=False)
class Segmentation:
    """One photograph's vessels. The full-size arrays are made when they are first read.

    Attributes:
        frame: The photograph's field of view at the working size.
        working: float32 (h, w), the probability on that frame.
        threshold: `mask` is `probability >= threshold`.
    """

    frame: Frame
    working: np.ndarray
    threshold: float

    @cached_property
    def probability(self) -> np.ndarray:
        """float32 (height, width) from 0 to 1; 0 outside the field of view."""
        return self.frame.restore(self.working)

    @cached_property
    def mask(self) -> np.ndarray:
        """bool (height, width), true on vessels."""
        return self.frame.restore_mask(self.working, self.threshold)

    @cached_property
    def fov(self) -> np.ndarray:
        """bool (height, width), true inside the field of view."""
        return self.frame.restore_field()

    @cached_property
    def vessel_share(self) -> float:
        """The share of the field of view that is vessel, counted on the frame."""
        vessel = np.count_nonzero(self.working >= self.threshold)
        return int(vessel) / max(1, int(np.count_nonzero(self.frame.inside)))

    def __repr__(self) -> str:
        return f"Segmentation({self.frame.name!r}, shape={self.frame.shape})"


class Segmenter:
    """A loaded fundus model. It may be called from many threads at once.

    Args:
        model: A shipped model's name, a model file or a `Model`.
        threshold: Replaces the model's own.
        stride: Pixels between the patches of a patch network such as `liskowski`; by default 1.
        **engine_options: `precision`, `batch_size` and `devices`, as for `Engine`.
    """

    def __init__(
        self,
        model: ModelSource = "default",
        *,
        threshold: float | None = None,
        stride: int | None = None,
        **engine_options: Any,
    ) -> None:
        self.model = with_stride(load_model(model), stride)
        if "diameter_px" not in self.model.preprocessing:
            raise UsageError(f"{model}: not a model for fundus photographs")
        self.threshold = self.model.threshold if threshold is None else threshold
        if not 0 < self.threshold < 1:
            raise UsageError(f"the threshold must be between 0 and 1, not {threshold}")
        is_som = self.model.architecture.get("name") == "som"
        self.engine: Any = (
            Som(**self.model.architecture) if is_som else Engine(self.model, **engine_options)
        )

    def probabilities(self, frame: Frame) -> np.ndarray:
        """float32 (h, w, classes) on the frame, whatever size the model itself works at."""
        working = frame.at_size(self.model.preprocessing["diameter_px"])
        pixels = working.pixels
        if self.model.preprocessing.get("local_contrast"):
            pixels = contrast_image(pixels, working.inside)
        maps = self.engine.predict(pixels, working.inside)
        if working is frame:
            return maps
        method = cv2.INTER_AREA if working.scale < frame.scale else cv2.INTER_LINEAR
        maps = np.atleast_3d(cv2.resize(maps, frame.inside.shape[::-1], interpolation=method))
        return np.minimum(maps, 1) * frame.inside[..., None]

    def __call__(
        self, image: Picture, fov: Picture | None = None, *, name: str | None = None
    ) -> Segmentation:
        """Segment one photograph, or raise an `InputError` that names it."""
        frame = read_frame(image, fov, name=name)
        result = Segmentation(frame, self.probabilities(frame)[..., 0], self.threshold)
        if self.model.about.get("target", "vessels") == "vessels":
            _check_retina(Segmentation(frame, result.working, self.model.threshold))
        return result

    def threads(self, cores: int) -> int:
        """How many photographs to have under way. An accelerator needs spares to fill batches."""
        return cores if self.engine.backend.platform == "cpu" else 2 * cores + 4


def _check_retina(result: Segmentation) -> None:
    share = result.vessel_share
    if share < _LEAST_VESSEL and (
        share < _LEAST_VESSEL_IN_DISC or not is_disc(result.frame.inside)
    ):
        raise InputError(f"{result.frame.name}: no retina found: the picture shows no vessels")


def segment_iter(
    images: Iterable[Picture],
    model: ModelSource | Segmenter = "default",
    *,
    fovs: Iterable[Picture | None] | None = None,
    **options: Any,
) -> Iterator[Segmentation]:
    """`segment_batch`, one result at a time. It reads only a few inputs ahead."""
    if isinstance(images, str | bytes | os.PathLike) or _is_one_array(images):
        images = [images]  # type: ignore[list-item]
    if isinstance(model, Segmenter) and options:
        raise UsageError(f"give {', '.join(options)} to the Segmenter when it is made")
    segmenter = model if isinstance(model, Segmenter) else _segmenter(load_model(model), options)
    return _stream(segmenter, images, fovs)


def segment_batch(
    images: Iterable[Picture],
    model: ModelSource | Segmenter = "default",
    *,
    fovs: Iterable[Picture | None] | None = None,
    **options: Any,
) -> list[Segmentation]:
    """Find the vessels in fundus photographs.

    Args:
        images: Paths, files' bytes, RGB or grey arrays of any sizes, or one stacked array.
        model: A shipped model's name, a model file, a `Model` or a `Segmenter`.
        fovs: A field-of-view mask, or None, for each image. By default the field is found.
        **options: `threshold`, `stride`, `precision` and `batch_size`, as for `Segmenter`.

    Returns:
        A result for each image, in order, with `probability`, `mask` and `fov` at its size.

    Raises:
        InputError: An image cannot be read or shows no retina. The message names it.
    """
    return list(segment_iter(images, model, fovs=fovs, **options))


def _is_one_array(images: object) -> bool:
    if not isinstance(images, np.ndarray) or images.dtype.kind in "OSU":
        return False
    return images.ndim == 2 or (images.ndim == 3 and images.shape[-1] <= 4)


_recent: dict[str, Segmenter] = {}


def _segmenter(model: Model, options: dict[str, Any]) -> Segmenter:
    """Keeps the last few, so that calling `segment_batch` in a loop loads and compiles once."""
    key = f"{model.checksum}{sorted(options.items())}"
    _recent[key] = segmenter = _recent.pop(key, None) or Segmenter(model, **options)
    for stale in list(_recent)[:-4]:
        _recent.pop(stale, None)
    return segmenter


def _stream(
    segmenter: Segmenter, images: Iterable[Picture], fovs: Iterable[Picture | None] | None
) -> Iterator[Segmentation]:
    count = segmenter.threads(usable_cores())
    threads = ThreadPoolExecutor(count, "segment")
    pending: deque[Future[Segmentation]] = deque()
    spent: Any = object()
    pairs = zip_longest(images, () if fovs is None else fovs, fillvalue=spent)
    try:
        for index, (image, fov) in enumerate(pairs):
            if fovs is None:
                fov = None
            elif image is spent or fov is spent:
                raise UsageError("the numbers of images and of field-of-view masks differ")
            is_path = isinstance(image, str | os.PathLike)
            if not is_path and not isinstance(image, bytes):
                # A copy, since a generator may fill the same array again before it is read.
                image = image.copy() if hasattr(image, "copy") else np.array(image)
            name = None if is_path else f"image {index}"
            pending.append(threads.submit(segmenter, image, fov, name=name))
            if len(pending) > 2 * count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        threads.shutdown(cancel_futures=True)
