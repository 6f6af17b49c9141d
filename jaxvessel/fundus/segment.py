"""Finds the vessels in one fundus photograph."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from jaxvessel import engine
from jaxvessel.errors import InputError, UsageError
from jaxvessel.fundus.field import is_disc
from jaxvessel.fundus.frame import Frame, Picture, read_frame
from jaxvessel.fundus.models import ModelSource, load_fundus_model, target_of
from jaxvessel.models import check_precision
from jaxvessel_kernels.maps import resize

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
        has_vessels: False if it has too few to pass for a retina, and was not refused for that.

    Example:
        >>> found = Segmenter()("photos/left.jpg")
        >>> found.probability.shape, found.mask.dtype.name, found.has_vessels
        ((600, 600), 'bool', True)
        >>> bool(found.mask[~found.fov].any())  # no vessel lies outside the field of view
        False
    """

    frame: Frame
    working: np.ndarray
    threshold: float
    has_vessels: bool = True

    def require_retina(self) -> None:
        """Raise an `InputError` that names the photograph, unless it `has_vessels`."""
        if not self.has_vessels:
            raise InputError(f"{self.frame.name}: no retina found: the picture shows no vessels")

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

    Attributes:
        precision: The number format that the model runs in, such as "int8".

    Example:
        >>> from skimage.data import retina
        >>> Segmenter("default")(retina()).mask.shape
        (1411, 1411)
    """

    def __init__(
        self,
        model: ModelSource = "default",
        *,
        threshold: float | None = None,
        stride: int | None = None,
        **engine_options: Any,
    ) -> None:
        _check_options(engine_options)
        self.model = load_fundus_model(model, stride=stride, threshold=threshold)
        self.threshold = self.model.threshold if threshold is None else threshold
        self.engine: engine.Engine | None = None
        self.precision = "float32"
        if self.model.architecture.get("name") != "som":  # which is no network
            self.engine = engine.cached_engine(self.model, **engine_options)
            self.precision = self.engine.backend.dtype

    def probabilities(self, frame: Frame, zoom: float = 1.0) -> np.ndarray:
        """Return float32 (h, w, classes) on the frame, from a model for any target.

        The model works at `zoom` times its usual size.
        """
        least_px, most_px = (round(zoom * px) for px in self.model.preprocessing["diameter_px"])
        working = frame.at_size((least_px, most_px))
        maps = self._predict(working.pixels, working.inside)
        return maps if working is frame else resize(maps, frame.inside)

    def __call__(
        self, image: Picture, fov: Picture | None = None, *, name: str | None = None
    ) -> Segmentation:
        """Find the vessels in one photograph, or raise an `InputError` that names it."""
        return self.segment_frame(read_frame(image, fov, name=name))

    def segment_frame(self, frame: Frame, *, refuse: bool = True) -> Segmentation:
        """Find the vessels in a photograph that has been read, and `refuse` one without any."""
        self.require_vessels()
        result = Segmentation(frame, self.probabilities(frame)[..., 0], self.model.threshold)
        if _lacks_vessels(result):  # at the model's own threshold, for which its limits were set
            result = replace(result, has_vessels=False)
        if refuse:
            result.require_retina()
        if self.threshold != result.threshold:
            return replace(result, threshold=self.threshold)
        return result

    def require_vessels(self) -> None:
        """Raise a `UsageError` if the model finds something else, which must not pass for them."""
        if (target := target_of(self.model)) != "vessels":
            raise UsageError(
                f"this model finds {target!r}, not vessels. "
                "`Measurer` gives arteries, veins and the disc."
            )

    def threads(self, cores: int) -> int:
        """Return how many photographs to work on at once; an accelerator needs full batches."""
        on_cpu = self.engine is None or self.engine.backend.platform == "cpu"
        return cores if on_cpu else max(3, 2 * cores)

    def _predict(self, pixels: np.ndarray, inside: np.ndarray) -> np.ndarray:
        # These two are imported late, as they load JAX, which the driver of a run does without.
        if self.engine is None:
            from jaxvessel.fundus.som import som_probability

            return som_probability(pixels, inside, self.model.architecture)
        if self.model.preprocessing.get("local_contrast"):
            from jaxvessel.fundus.liskowski.inputs import contrast_image

            pixels = contrast_image(pixels, inside)
        return np.ascontiguousarray(self.engine.predict(pixels, inside))


def _check_options(options: dict[str, Any]) -> None:
    """Refuse a wrong engine option here, since a SOM model makes no engine that would."""
    if unknown := sorted(options.keys() - {"precision", "batch_size", "devices"}):
        raise UsageError(f"there is no option named {' or '.join(unknown)}")
    check_precision(options.get("precision"))


def _lacks_vessels(result: Segmentation) -> bool:
    """Say whether too little of the field of view is vessel for the picture to be a retina."""
    share = result.vessel_share
    return share < _LEAST_VESSEL and (
        share < _LEAST_VESSEL_IN_DISC or not is_disc(result.frame.inside)
    )
