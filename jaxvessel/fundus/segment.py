"""One photograph in, its vessel map out."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import cv2
import numpy as np

from jaxvessel.engine import Engine
from jaxvessel.errors import InputError
from jaxvessel.fundus.field import is_disc
from jaxvessel.fundus.frame import Frame, Picture, read_frame
from jaxvessel.fundus.liskowski.inputs import contrast_image
from jaxvessel.fundus.models import ModelSource, load_fundus_model, target_of
from jaxvessel.fundus.som import Som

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
        self.model = load_fundus_model(model, stride=stride, threshold=threshold)
        self.threshold = self.model.threshold if threshold is None else threshold
        is_som = self.model.architecture.get("name") == "som"
        self.engine: Any = (
            Som(**self.model.architecture) if is_som else Engine(self.model, **engine_options)
        )

    def probabilities(self, frame: Frame, zoom: float = 1.0) -> np.ndarray:
        """float32 (h, w, classes) on the frame. The model works at `zoom` times its usual size."""
        least_px, most_px = (round(zoom * px) for px in self.model.preprocessing["diameter_px"])
        working = frame.at_size((least_px, most_px))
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
        result = Segmentation(frame, self.probabilities(frame)[..., 0], self.model.threshold)
        if target_of(self.model) == "vessels":
            _check_retina(result)  # at the model's own threshold, for which its limits were set
        if self.threshold != result.threshold:
            return replace(result, threshold=self.threshold)
        return result

    def threads(self, cores: int) -> int:
        """How many photographs to have under way. An accelerator needs spares to fill batches."""
        return cores if self.engine.backend.platform == "cpu" else max(3, 2 * cores)


_recent: dict[str, Segmenter] = {}


def recent_segmenter(source: ModelSource, **options: Any) -> Segmenter:
    """A `Segmenter`. The last few are kept, so that calls in a loop load and compile once."""
    model = load_fundus_model(source)
    key = f"{model.checksum}{sorted(options.items())}"
    _recent[key] = segmenter = _recent.pop(key, None) or Segmenter(model, **options)
    for stale in list(_recent)[:-4]:
        _recent.pop(stale, None)
    return segmenter


def _check_retina(result: Segmentation) -> None:
    share = result.vessel_share
    if share < _LEAST_VESSEL and (
        share < _LEAST_VESSEL_IN_DISC or not is_disc(result.frame.inside)
    ):
        raise InputError(f"{result.frame.name}: no retina found: the picture shows no vessels")
