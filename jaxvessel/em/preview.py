"""The middle section of a result, for the report."""

import io
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from jaxvessel.archive import Result
from jaxvessel.em.blocks import middle_section
from jaxvessel.em.files import open_volume
from jaxvessel.em.volume import to_levels
from jaxvessel.errors import InputError, require

_MOST_VOXELS = 2**31  # the file of labels is read whole


def preview(result: Result, read: Callable[[str], bytes]) -> tuple[np.ndarray, np.ndarray]:
    """Grey pixels (h, w), which are blank if the input has no `raw` or `boundary`, and labels."""
    if result.row["voxels"] > _MOST_VOXELS:
        raise InputError(f"{result.name}: too large to preview")
    with require("h5py", "em").File(io.BytesIO(read(f"segments/{result.name}.h5"))) as file:
        segments = file["segments"]
        shape = (1, *segments.shape)[-3:]
        box = middle_section(shape)
        labels = segments[box[-segments.ndim :]]
    labels = labels.reshape(labels.shape[-2:])
    # The labels are worth showing even if the input has gone, or was read under other keys.
    with (
        suppress(InputError, OSError),
        result.input.local_path() as path,
        open_volume(path) as volume,
    ):
        for role in ("raw", "boundary"):
            if role in volume and volume.shape == shape:
                values = volume.read_stored(role, box)[0]
                low, high = float(values.min()), float(values.max())
                return to_levels(values, low, high if high > low else low + 1), labels
    return np.full(labels.shape, 128, np.uint8), labels
