"""The middle section of a result, for the report."""

import io
from collections.abc import Callable

import numpy as np

from jaxvessel.archive import Result
from jaxvessel.em.blocks import middle_section
from jaxvessel.em.volume import open_volume, to_levels
from jaxvessel.errors import InputError, require

_MOST_VOXELS = 2**31  # the file of labels is read whole


def preview(result: Result, read: Callable[[str], bytes]) -> tuple[np.ndarray, np.ndarray]:
    """Grey pixels (h, w), which are blank if the input has no `raw` or `boundary`, and labels."""
    if result.row["voxels"] > _MOST_VOXELS:
        raise InputError(f"{result.name}: too large to preview")
    with require("h5py", "em").File(io.BytesIO(read(f"segments/{result.name}.h5"))) as file:
        segments = file["segments"]
        box = middle_section((1, *segments.shape)[-3:])
        labels = segments[box[-segments.ndim :]]
    labels = labels.reshape(labels.shape[-2:])
    with result.input.local_path() as path, open_volume(path, name=result.name) as volume:
        for role in ("raw", "boundary"):
            if role in volume:
                values = volume.read_stored(role, box)[0]
                low, high = float(values.min()), float(values.max())
                return to_levels(values, low, high if high > low else low + 1), labels
    return np.full(labels.shape, 128, np.uint8), labels
