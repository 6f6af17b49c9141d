"""Thumbnails of an input, without and with what was found in it."""

from typing import Any

import cv2
import numpy as np

from jaxvessel import io
from jaxvessel.archive import Result, storage
from jaxvessel.errors import InputError, UsageError
from jaxvessel.report.preview import Layer, Preview, Ring
from jaxvessel.report.slices import Slice, read_slice

SIDE_PX = 720
_OPACITY = 0.8
_BLURRED_PX = 32  # across a whole picture: enough to tell an eye from a form, not to read it
_NEAR = 0.08  # of a picture's shorter side
_BLANK = 48  # the grey that stands in for an input that has gone
_UNREADABLE = (InputError, UsageError, OSError)


def thumbnails(preview: Preview, result: Result, folder: storage.Folder) -> tuple[list[bytes], str]:
    """Return up to two JPEGs, the plain one first, and a note on what could not be shown."""
    try:
        if result.reason:  # it could be anything, such as a scanned consent form
            return [_jpeg(_blurred(_thumbnail(_read_picture(result).values)))], ""
        pictures, note = _draw(preview, result, folder)
    except _UNREADABLE as error:
        return [], f"No picture: {error}"
    return [_jpeg(picture) for picture in pictures], note


def _draw(preview: Preview, result: Result, folder: storage.Folder) -> tuple[list[np.ndarray], str]:
    """Return RGB thumbnails without and with the layers, and a note if the input has gone."""
    index = result.row.get(preview.slice_column)
    paths: dict[str, str] = {}
    for path in sorted(result.files, key=lambda path: path.endswith(".png")):
        paths[path.partition("/")[0]] = path  # a single picture wins over a stack of them

    def read(name: str, dataset: str = "") -> Slice:
        path = paths[name]
        if dataset or path.endswith((".tif", ".tiff")):
            with storage.open_file(folder.path(path)) as file:
                return read_slice(file, path, index, [dataset] if dataset else [])
        image = io.read_image(storage.read_file(folder.path(path)), name=path)
        return Slice(image.pixels, (1, *image.shape))

    layers = [(x, read(x.folder, x.dataset)) for x in preview.layers if x.folder in paths]
    finished = [found for layer, found in layers if layer.style == "picture"]
    layers = [(layer, found) for layer, found in layers if layer.style != "picture"]
    first, note = layers[0][1] if layers else None, ""
    if preview.background in paths:
        pixels = io.as_pixels(read(preview.background).values)
    else:
        try:
            pixels = _read_input(preview, result, index, first.shape if first else None)
        except _UNREADABLE as error:
            if first is None:
                raise
            pixels = np.full((*first.values.shape[:2], 1), _BLANK, np.uint8)
            note = f"Shown without its input: {error}"
    plain = _thumbnail(pixels)
    pictures = [plain, *(_resize(_thumbnail(x.values), plain) for x in finished[-1:])]
    if preview.sharp != "all":
        own = preview.sharp_within in paths
        masks = [read(preview.sharp_within)] if own else [found for _, found in layers]
        hull = preview.sharp == "hull"
        pictures = [_hide_around(each, [mask.values for mask in masks], hull) for each in pictures]
    if layers and not finished:
        drawn = plain = pictures[0]
        for layer, found in layers:
            drawn = _with_layer(plain, drawn, layer, found.values)
        for ring in preview.rings:
            _draw_ring(drawn, ring, result.row, len(drawn) / len(layers[0][1].values))
        pictures.append(drawn)
    if preview.beside in paths:
        chart = _thumbnail(io.as_pixels(read(preview.beside).values))
        width = max(1, round(chart.shape[1] * len(plain) / len(chart)))
        chart = cv2.resize(chart, (width, len(plain)), interpolation=cv2.INTER_AREA)
        pictures = [_shrink(np.hstack([picture, chart])) for picture in pictures]
    return pictures, note


def _read_picture(result: Result) -> Slice:
    content = result.input.read(check=lambda head: io.check_image(head, result.name))
    image = io.read_image(content, name=result.name, min_side_px=SIDE_PX)
    return Slice(image.pixels, (1, *image.shape))


def _read_input(
    preview: Preview, result: Result, index: int | None, shape: tuple[int, ...] | None
) -> np.ndarray:
    """Read the input, or one slice, as uint8 (h, w, 1 or 3). It must still have this `shape`."""
    if preview.datasets or (shape and shape[0] > 1) or result.name.lower().endswith(".zarr"):
        with result.input.local_path() as path:
            values, found = read_slice(path, result.name, index, preview.datasets)
        values = values.astype(np.float32) - values.min()
        pixels = io.as_pixels(values / (values.max() or 1), result.name)
    else:
        pixels, found = _read_picture(result)
    if shape not in (None, found):
        raise InputError("it has changed since the run")
    return pixels


def _hide_around(plain: np.ndarray, masks: list[np.ndarray], hull: bool) -> np.ndarray:
    """Blur all but the convex hull of the masks, or all but a band round them."""
    sharp: np.ndarray = np.zeros(plain.shape[:2], np.uint8)
    for mask in masks:
        sharp |= _cover(mask, plain) > 0
    if not hull:
        side = 2 * round(_NEAR * min(sharp.shape)) + 1
        sharp = cv2.dilate(sharp, np.ones((side, side), np.uint8))
    elif sharp.any():
        cv2.fillConvexPoly(sharp, cv2.convexHull(cv2.findNonZero(sharp)), (1,))
    # Only hidden pixels are averaged, or the sharp part would get a halo.
    hidden = np.repeat(1 - sharp[..., None], 3, -1).astype(np.float32)
    blurred = _blurred(plain * hidden) / np.maximum(_blurred(hidden), 1e-3)
    return np.where(hidden, blurred.round(), plain).astype(np.uint8)


def _with_layer(
    plain: np.ndarray, drawn: np.ndarray, layer: Layer, values: np.ndarray
) -> np.ndarray:
    if layer.style == "regions":
        return _with_regions(drawn, np.atleast_3d(values).max(-1), layer.colour)
    cover = _cover(values, plain)
    if layer.style == "outline":
        return _blend(drawn, layer.colour, _edges(cover > 127))
    if layer.style == "fill":
        return _blend(drawn, layer.colour, cover / 255)
    # Red would vanish on a red picture, so that turns grey.
    colours = np.atleast_3d(_resize(io.as_pixels(values), plain))
    colours = colours / np.maximum(cover, 1)[..., None] * 255
    return _blend(np.repeat(plain[..., 1:2], 3, -1), colours, cover / 255)


def _draw_ring(picture: np.ndarray, ring: Ring, row: dict[str, Any], zoom: float) -> None:
    x, y, diameter = (row.get(column) for column in (ring.x, ring.y, ring.diameter))
    if x is not None and y is not None and diameter is not None:
        centre, radius = (round(x * zoom), round(y * zoom)), round(ring.times * diameter * zoom / 2)
        cv2.circle(picture, centre, radius, ring.colour, 1, cv2.LINE_AA)


def _with_regions(under: np.ndarray, labels: np.ndarray, colour: tuple[int, ...]) -> np.ndarray:
    """Tint and outline every label but 0, so that the tissue within stays visible."""
    rows, columns = (
        ((np.arange(new) + 0.5) * old / new).astype(int)
        for old, new in zip(labels.shape, under.shape, strict=False)
    )
    ids, dense = np.unique(labels[np.ix_(rows, columns)], return_inverse=True)
    palette = np.random.default_rng(0).integers(40, 256, (len(ids), 3))
    colours = colour if np.count_nonzero(ids) == 1 else palette[dense]
    return _blend(under, colours, (ids != 0)[dense] * np.where(_edges(dense), 1, 0.3))


def _cover(values: np.ndarray, like: np.ndarray) -> np.ndarray:
    """Return, as uint8, how much of each pixel of the thumbnail `like` is not zero in `values`."""
    planes = np.moveaxis(np.atleast_3d(values), -1, 0)
    return _resize(np.logical_or.reduce(list(planes)) * np.uint8(255), like)


def _thumbnail(pixels: np.ndarray) -> np.ndarray:
    return _shrink(np.broadcast_to(pixels, (*pixels.shape[:2], 3)))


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
    return cv2.resize(coarse, pixels.shape[1::-1], interpolation=cv2.INTER_LINEAR)


def _shrink(pixels: np.ndarray, side_px: int = SIDE_PX) -> np.ndarray:
    scale = side_px / max(pixels.shape[:2])
    size = [max(1, round(side * scale)) for side in pixels.shape[1::-1]]
    return cv2.resize(np.ascontiguousarray(pixels), size, interpolation=cv2.INTER_AREA)


def _resize(layer: np.ndarray, like: np.ndarray) -> np.ndarray:
    return cv2.resize(layer, like.shape[1::-1], interpolation=cv2.INTER_AREA)


def _jpeg(rgb: np.ndarray) -> bytes:
    return cv2.imencode(".jpg", rgb[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 80])[1].tobytes()
