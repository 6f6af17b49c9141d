"""Reads a folder of images and a folder of their labels, and checks that they make one set."""

import os
from pathlib import Path

import numpy as np

from jaxvessel.cores import usable_cores
from jaxvessel.errors import InputError
from jaxvessel.generic.labels import LabelFiles
from jaxvessel.generic.model import Classes, Scaling, sample_type, telling_channels
from jaxvessel.io.samples import open_samples
from jaxvessel.parallel import ordered_map
from jaxvessel.training.crops import MAX_PIXELS
from jaxvessel.training.pairs import pair_files


class Examples:
    """Labelled images that have been checked, and are read again one by one when they are needed.

    `scaling` and `known` come from a model that is fine-tuned, which the images must suit.

    Attributes:
        paths: The images' files.
        labels: Their labels, in the same order.
    """

    def __init__(
        self,
        images: str | os.PathLike[str],
        labels: str | os.PathLike[str],
        scaling: Scaling | None = None,
        known: Classes | None = None,
    ) -> None:
        self.paths, label_paths = zip(*pair_files(images, labels), strict=True)

        def look_at(path: Path) -> tuple[tuple[int, ...], np.dtype, int]:
            picture = _read(path)
            if scaling:
                scaling.check(picture, str(path))
                picture = scaling.own_channels(picture, str(path))
            return picture.shape, picture.dtype, telling_channels(picture)

        shapes, dtypes, telling = zip(
            *ordered_map(look_at, self.paths, usable_cores()), strict=True
        )
        self._channels = len(scaling.mean) if scaling else max(telling)
        self.labels = LabelFiles(label_paths, known)
        kinds = [
            _describe(min(shape[-1], self._channels), dtype)
            for shape, dtype in zip(shapes, dtypes, strict=True)
        ]
        for number, path in enumerate(self.paths):
            if kinds[number] != kinds[0]:
                raise InputError(
                    f"{path}: has {kinds[number]}, but {self.paths[0].name} has {kinds[0]}. "
                    "One model takes one kind of image"
                )
            if (drawn := self.labels.shapes[number]) != shapes[number][:2]:
                sizes = "{1}x{0}, but its image is {3}x{2}".format(*drawn, *shapes[number])
                raise InputError(f"{label_paths[number]}: the picture is {sizes}")

    def image(self, number: int) -> np.ndarray:
        """Read one image as (height, width, channels), in its own dtype."""
        return _read(self.paths[number])[..., : self._channels]


def _read(path: Path) -> np.ndarray:
    with open_samples(path, axes=2) as array:
        if len(array.shape) != 3:
            raise InputError(f"{path}: is a stack of shape {array.shape[:-1]}, not one 2D image")
        if array.shape[0] * array.shape[1] > MAX_PIXELS:
            raise InputError(f"{path}: is over the limit of {MAX_PIXELS:,} training pixels")
        dtype = np.dtype(array.dtype)
        return np.asarray(array[:], np.float32 if dtype.kind == "f" else dtype.newbyteorder("="))


def _describe(channels: int, dtype: np.dtype) -> str:
    return f"{channels} channel{'s' * (channels > 1)} of {sample_type(dtype)}"
