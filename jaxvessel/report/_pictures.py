"""Thumbnails of an input, without and with what was found in it."""

from collections.abc import Callable
from importlib import import_module

import cv2
import numpy as np

from jaxvessel import io
from jaxvessel.archive import Result
from jaxvessel.errors import InputError, UsageError

SIDE_PX = 720
_MASK, _DISC = (0, 255, 255), (255, 255, 0)
_OPACITY = 0.8
# Tasks whose inputs are not plain images name a `preview(result, read) -> (pixels, labels)`.
_PREVIEWS = {"choroid": "jaxvessel.choroid.preview", "em": "jaxvessel.em.preview"}
# Tasks whose pictures may carry a patient's name give a `shareable(pixels) -> mask`.
_SHAREABLE = {"segment": "jaxvessel.fundus.preview"}
_BLURRED_PX = 32  # across a whole picture: enough to tell an eye from a form, not to read it

Reader = Callable[[str], bytes]


def thumbnails(task: str, result: Result, read: Reader) -> tuple[list[bytes], str]:
    """Up to two JPEGs, the plain one first, and a note on whatever could not be shown."""
    try:
        module = _PREVIEWS.get(task.replace("-", " ").replace("_", " ").split()[0])
        if module and result.files:
            pixels, labels = import_module(module).preview(result, read)
            plain = _shrink(np.broadcast_to(io.as_pixels(pixels), (*labels.shape, 3)))
            return [_jpeg(plain), _jpeg(_with_labels(plain, labels))], ""
        return _of_image(task, result, read)
    except (InputError, UsageError, OSError) as error:
        return [], f"No picture: {error}"


def _of_image(task: str, result: Result, read: Reader) -> tuple[list[bytes], str]:
    paths = {path.split("/")[0]: path for path in result.files}
    kinds = [kind for kind in ("av" if "av" in paths else "masks", "disc") if kind in paths]
    layers = {kind: io.read_image(read(paths[kind]), name=paths[kind]).pixels for kind in kinds}
    shape = next((layer.shape[:2] for layer in layers.values()), None)
    try:
        image = io.read_image(result.input.read(), name=result.name, min_side_px=SIDE_PX)
        if shape not in (None, image.shape):
            raise InputError("it has changed since the run")
        pixels, note = image.pixels, ""
    except (InputError, UsageError, OSError) as error:
        if shape is None:
            raise
        pixels, note = np.zeros((*shape, 1), np.uint8), f"Shown without its input: {error}"
    plain = _shrink(np.broadcast_to(pixels, (*pixels.shape[:2], 3)))
    if result.reason:  # it could be anything, such as a scanned consent form
        plain = _blurred(plain)
    elif task in _SHAREABLE:
        sharp = import_module(_SHAREABLE[task]).shareable(plain)
        plain = np.where(sharp[..., None], plain, _blurred(plain * ~sharp[..., None]))
    drawn = plain
    for kind, layer in layers.items():
        cover = _resize(layer.max(-1), plain)
        if kind == "disc":
            drawn = _blend(drawn, _DISC, _edges(cover > 127))
        elif kind == "av":
            # Red vanishes on a fundus, so the photograph turns grey beneath it.
            drawn = np.repeat(plain[..., 1:2], 3, -1)
            colours = _resize(layer, plain) / np.maximum(cover, 1)[..., None] * 255
            drawn = _blend(drawn, colours, cover / 255)
        else:
            drawn = _blend(drawn, _MASK, cover / 255)
    return [_jpeg(plain), *([_jpeg(drawn)] if layers else [])], note


def _with_labels(plain: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Regions are tinted and outlined, so that the tissue within them stays visible."""
    ids, numbers = np.unique(labels, return_inverse=True)
    size = plain.shape[1::-1]
    dense = cv2.resize(
        numbers.astype(np.int32), size, interpolation=cv2.INTER_NEAREST_EXACT
    ).astype(int)
    palette = np.random.default_rng(0).integers(40, 256, (len(ids), 3))
    colours = _MASK if labels.dtype == bool else palette[dense]
    return _blend(plain, colours, (ids != 0)[dense] * np.where(_edges(dense), 1, 0.3))


def _edges(regions: np.ndarray) -> np.ndarray:
    square = np.ones((3, 3), np.uint8)
    return cv2.morphologyEx(regions.astype(np.float32), cv2.MORPH_GRADIENT, square) > 0


def _blend(
    under: np.ndarray, colour: np.ndarray | tuple[int, ...], share: np.ndarray
) -> np.ndarray:
    share = _OPACITY * share[..., None]
    return (under * (1 - share) + np.asarray(colour) * share).astype(np.uint8)


def _blurred(pixels: np.ndarray) -> np.ndarray:
    coarse = _shrink(pixels, _BLURRED_PX)
    return cv2.resize(coarse, pixels.shape[1::-1], interpolation=cv2.INTER_CUBIC)


def _shrink(pixels: np.ndarray, side_px: int = SIDE_PX) -> np.ndarray:
    scale = side_px / max(pixels.shape[:2])
    size = [max(1, round(side * scale)) for side in pixels.shape[1::-1]]
    return cv2.resize(np.ascontiguousarray(pixels), size, interpolation=cv2.INTER_AREA)


def _resize(layer: np.ndarray, like: np.ndarray) -> np.ndarray:
    return cv2.resize(layer, like.shape[1::-1], interpolation=cv2.INTER_AREA)


def _jpeg(rgb: np.ndarray) -> bytes:
    return cv2.imencode(".jpg", rgb[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 80])[1].tobytes()
