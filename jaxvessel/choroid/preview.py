"""What `jaxvessel report` shows of one input. It needs the output folder only."""

from collections.abc import Callable

import cv2
import numpy as np

from jaxvessel.archive import Result
from jaxvessel.choroid.curves import shown_scan
from jaxvessel.io import read_image, read_stack


def preview(result: Result, read: Callable[[str], bytes]) -> tuple[np.ndarray, np.ndarray]:
    """The overlay, with a volume's thickness map beside it; and the choroid in that picture."""
    paths = {path.split("/")[0]: path for path in result.files if not path.endswith(".tif")}
    picture = read_image(read(paths["overlays"]), name=paths["overlays"]).pixels
    path = next(path for path in result.files if path.startswith("masks/"))
    masks = read_stack(read(path), name=path).pixels
    mask = masks[shown_scan(len(masks), result.row["fovea_scan"]), ..., 0] > 0
    if "maps" not in paths:
        return picture, mask
    beside = read_image(read(paths["maps"]), name=paths["maps"]).pixels
    width = round(beside.shape[1] * len(picture) / len(beside))
    beside = cv2.resize(beside, (width, len(picture)), interpolation=cv2.INTER_AREA)
    return np.hstack([picture, beside]), np.pad(mask, ((0, 0), (0, width)))
