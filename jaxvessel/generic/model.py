"""What a generic model knows of its images and classes, besides the weights of its network."""

import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from jaxvessel.errors import InputError, UsageError
from jaxvessel.models import Model, load_model
from jaxvessel.models.kinds import command_hint, kind_of

ModelSource = str | os.PathLike[str] | Model

_SAMPLED_PX = 2**21
# Many programs save grey as RGB, or add an opaque alpha channel: (channels saved, of the image).
_SAVED_AS = {(2, 1), (3, 1), (4, 1), (4, 3)}


@dataclass(frozen=True)
class Scaling:
    """Brings an image's values to the scale on which a network was trained.

    The scale is fixed by the training set, not by each image. So a pixel's result depends only on
    its surroundings, and a mosaic gives what its tiles give.

    Attributes:
        sample_type: The type of the training images' values, as `sample_type` names it.
        mean: Each channel's mean over the training images.
        spread: Each channel's standard deviation.
    """

    sample_type: str
    mean: list[float]
    spread: list[float]

    @classmethod
    def of_images(cls, images: Iterable[np.ndarray], total_px: int) -> "Scaling":
        """Measure (height, width, channels) images, on a random sample of their `total_px`."""
        random = np.random.default_rng(0)
        share = min(1, _SAMPLED_PX / total_px)
        rows = (image.reshape(-1, image.shape[-1]) for image in images)
        sample = np.concatenate(
            [r[random.integers(len(r), size=int(share * len(r)) + 1)] for r in rows]
        )
        mean, spread = [], []
        for channel in sample.T.astype(float):
            finite = channel[np.isfinite(channel)] if np.isfinite(channel).any() else np.zeros(1)
            values = finite.clip(*np.percentile(finite, [0.01, 99.99]))  # without hot pixels
            mean.append(float(values.mean()))
            spread.append(float(values.std() or finite.std() or 1))
        return cls(sample_type(sample.dtype), mean, spread)

    def check(self, image: Any, name: str) -> None:
        """Refuse an image whose axes, channels or bit depth are not those of the training set."""
        if len(image.shape) != 3:
            raise InputError(
                f"{name}: is a stack of shape {image.shape[:-1]}, but the model takes one 2D image"
            )
        channels, expected = image.shape[-1], len(self.mean)
        if channels != expected and (channels, expected) not in _SAVED_AS:
            raise self._wrong_channels(channels, name)
        if (found := sample_type(image.dtype)) != self.sample_type:
            raise InputError(
                f"{name}: has {found} values, but the model takes {self.sample_type}. "
                "Save it at the bit depth of the training images"
            )

    def apply(self, pixels: np.ndarray, name: str) -> np.ndarray:
        """Return checked `(*sides, channels)` pixels as float32, with NaN at the mean."""
        scaled = self.own_channels(pixels, name).astype(np.float32)
        scaled -= np.array(self.mean, np.float32)
        scaled /= np.array(self.spread, np.float32)
        if pixels.dtype.kind == "f":
            np.nan_to_num(scaled, copy=False, posinf=0, neginf=0)
        return scaled

    def own_channels(self, pixels: np.ndarray, name: str) -> np.ndarray:
        """Return checked pixels without any channels that were only added by saving them."""
        channels, expected = pixels.shape[-1], len(self.mean)
        if channels != expected and telling_channels(pixels) > expected:
            raise self._wrong_channels(channels, name)
        return pixels[..., :expected]

    def _wrong_channels(self, channels: int, name: str) -> InputError:
        found = f"{channels} channel{'s' * (channels > 1)}"
        return InputError(f"{name}: has {found}, but the model takes {len(self.mean)}")


class ScaledImage:
    """An image that is brought to a model's scale as it is sliced."""

    def __init__(self, image: Any, scaling: Scaling, name: str) -> None:
        self._image, self._scaling, self._name = image, scaling, name
        self.shape, self.dtype = (*image.shape[:-1], len(scaling.mean)), np.dtype(np.float32)
        self.chunks = getattr(image, "chunks", None)

    def __getitem__(self, box: tuple[slice, ...]) -> np.ndarray:
        return self._scaling.apply(np.asarray(self._image[box]), self._name)


@dataclass(frozen=True)
class Classes:
    """The class that each output of a network stands for.

    Attributes:
        codes: Each class's value in the label files or, if they are `coloured`, its 0xRRGGBB.
        coloured: Whether the label files tell classes apart by colour.
    """

    codes: list[int]
    coloured: bool = False

    @property
    def values(self) -> np.ndarray:
        """The number that is written for each class: its own, or a colour's place in the list."""
        values = range(len(self.codes)) if self.coloured else self.codes
        return np.array(values, np.min_scalar_type(max(values)))

    @property
    def names(self) -> list[str]:
        """Each class as the label files have it: a number, or a colour such as #ff0000."""
        return [f"#{code:06x}" if self.coloured else str(code) for code in self.codes]


def sample_type(dtype: Any) -> str:
    """Return a name such as "uint16". All floating-point types count as "float"."""
    return "float" if np.dtype(dtype).kind == "f" else np.dtype(dtype).name


def is_grey(pixels: np.ndarray) -> bool:
    """Say whether all channels of `(*sides, channels)` pixels are the same."""
    return bool((pixels[..., 1:] == pixels[..., :1]).all())


def telling_channels(pixels: np.ndarray) -> int:
    """Count the channels, but for an opaque alpha channel and the copies of grey in RGB."""
    channels = pixels.shape[-1]
    may_have_alpha = channels in (2, 4) and pixels.dtype.kind == "u"
    if may_have_alpha and (pixels[..., -1] == np.iinfo(pixels.dtype).max).all():
        channels -= 1
    return 1 if channels == 3 and is_grey(pixels[..., :3]) else channels


def class_probabilities(sigmoids: np.ndarray) -> np.ndarray:
    """Return the softmax of a generic U-Net's logits, given their `(*sides, classes)` sigmoids."""
    odds = np.maximum(sigmoids, 1e-30) / np.maximum(1 - sigmoids, 1e-7)
    return odds / odds.sum(-1, keepdims=True)


def preprocessing_of(scaling: Scaling, classes: Classes) -> dict[str, Any]:
    """Return the record that marks a model file as generic."""
    return {"generic": {"scaling": asdict(scaling), "classes": asdict(classes)}}


def load_generic_model(source: ModelSource) -> tuple[Model, Scaling, Classes]:
    """Load a model from `train_generic`, and refuse a model of any other kind."""
    model = load_model(source)
    name = "the model" if isinstance(source, Model) else os.fspath(source)
    if kind_of(model) != "generic":
        raise UsageError(f"{name}: not a model from `train --recipe generic`{command_hint(model)}")
    try:
        record = model.preprocessing["generic"]
        return model, Scaling(**record["scaling"]), Classes(**record["classes"])
    except (KeyError, TypeError) as error:
        raise UsageError(f"{name}: the model file is damaged ({error})") from error
