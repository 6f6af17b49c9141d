"""Many photographs through one `Segmenter`, on threads, with the results in order."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import zip_longest
from typing import Any

import numpy as np

from jaxvessel.cores import usable_cores
from jaxvessel.errors import UsageError
from jaxvessel.fundus.frame import Picture
from jaxvessel.fundus.models import ModelSource
from jaxvessel.fundus.segment import Segmentation, Segmenter, recent_segmenter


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
    segmenter = model if isinstance(model, Segmenter) else recent_segmenter(model, **options)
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
