"""Many photographs through one `Segmenter`, on threads, with the results in order."""

import os
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import zip_longest
from typing import Any

import numpy as np

from jaxvessel.cores import usable_cores
from jaxvessel.errors import UsageError
from jaxvessel.fundus.frame import Picture
from jaxvessel.fundus.models import ModelSource
from jaxvessel.fundus.segment import Segmentation, Segmenter
from jaxvessel.models import Model, load_model, shipped_models
from jaxvessel.parallel import ordered_map


def segment_iter(
    images: Iterable[Picture],
    model: ModelSource | Segmenter = "default",
    *,
    fovs: Iterable[Picture | None] | None = None,
    **options: Any,
) -> Iterator[Segmentation]:
    """Yield the results of `segment_batch` one at a time, reading only a few inputs ahead.

    Example:
        >>> [result.mask.shape for result in segment_iter(["photos/left.jpg", "photos/right.jpg"])]
        [(600, 600), (600, 600)]
    """
    if isinstance(images, str | bytes | os.PathLike) or _is_one_array(images):
        images = [images]  # type: ignore[list-item]
    if isinstance(model, Segmenter) and options:
        raise UsageError(f"give {', '.join(options)} to the Segmenter when it is made")
    if isinstance(model, str):
        model = _shipped(model) or model
    segmenter = model if isinstance(model, Segmenter) else Segmenter(model, **options)
    segmenter.require_vessels()
    return ordered_map(
        lambda job: segmenter(job[0], job[1], name=job[2]),
        _numbered(images, fovs),
        segmenter.threads(usable_cores()),
    )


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
        UsageError: An option is wrong, or the model does not find vessels.

    Example:
        >>> from skimage.data import retina
        >>> [result.mask.shape for result in segment_batch([retina()])]
        [(1411, 1411)]
    """
    return list(segment_iter(images, model, fovs=fovs, **options))


@lru_cache(16)
def _shipped(name: str) -> Model | None:
    """Return a shipped model, read and hashed once since it cannot change, or else None."""
    return load_model(name) if name in shipped_models() else None


def _is_one_array(images: object) -> bool:
    if not isinstance(images, np.ndarray) or images.dtype.kind in "OSU":
        return False
    return images.ndim == 2 or (images.ndim == 3 and images.shape[-1] <= 4)


def _numbered(
    images: Iterable[Picture], fovs: Iterable[Picture | None] | None
) -> Iterator[tuple[Picture, Picture | None, str | None]]:
    """Yield each image with its field of view, and a name unless it is a path."""
    spent: Any = object()
    pairs = zip_longest(images, () if fovs is None else fovs, fillvalue=spent)
    for index, (image, fov) in enumerate(pairs):
        if fovs is None:
            fov = None
        elif image is spent or fov is spent:
            raise UsageError("the numbers of images and of field-of-view masks differ")
        name = None if isinstance(image, str | os.PathLike) else f"image {index}"
        yield _own_copy(image), None if fov is None else _own_copy(fov), name


def _own_copy(picture: Any) -> Picture:
    """Copy an array, since a generator may fill it again before a thread has read it."""
    if isinstance(picture, str | os.PathLike | bytes):
        return picture
    return picture.copy() if hasattr(picture, "copy") else np.array(picture)
