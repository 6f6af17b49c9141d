"""Reads the pictures that a person has edited, as image editors save them."""

from collections.abc import Mapping
from io import BytesIO
from typing import Any

import cv2
import numpy as np
import PIL.Image

from jaxvessel import io
from jaxvessel.errors import InputError
from jaxvessel.fundus.frame import Frame
from jaxvessel.fundus.measure.disc import Disc, largest_region
from jaxvessel.fundus.measure.masks import read_av
from jaxvessel.fundus.measure.pictures import disc_in
from jaxvessel.fundus.stages.corrections import REFUSED

_BLACK = 20  # the highest level of a background, which lossy saving lifts a little
_MOST_PAINTED = 0.5  # of the field; vessels cover a fifth at most
_SPECK = 0.1  # of the largest region's area: a slip of the brush, and no second disc
_CROSSING = 3


def corrections(
    frame: Frame, edits: Mapping[str, bytes], own: Mapping[str, bytes]
) -> dict[str, Any]:
    """Return what `Eye.found` must start with for the stages to use a person's pictures.

    It is empty if they show the same as the models' `own`. Both are PNG files by their folder.
    Raises an `InputError` that names a picture which cannot be used.
    """
    pictures: dict[str, np.ndarray] = {}
    found: dict[str, Any] = {}
    for folder in sorted(edits, reverse=True):  # the disc before its cup
        try:
            picture = _read(edits[folder], folder, frame)
            if np.array_equal(picture, _classes(io.read_image(own[folder]).pixels, folder)):
                continue
            pictures[folder] = picture
            if folder == "disc":
                found["disc"] = _disc(frame, picture)
            elif folder == "cup":
                disc = pictures["disc"] if "disc" in pictures else io.read_mask(own["disc"])
                found["cup"] = _cup(frame, picture, disc)
        except InputError as error:
            raise InputError(
                f"{REFUSED} {folder}/{frame.name}.png: {str(error).removeprefix('image: ')}. "
                "Mend it, or delete it to get the model's picture back."
            ) from None
    return found | {"edited": pictures} if pictures else {}


def _read(content: bytes, folder: str, frame: Frame) -> np.ndarray:
    image = io.read_image(content)
    if image.shape != frame.shape:
        sizes = (*image.shape, *frame.shape)
        raise InputError("it is {1}x{0} pixels, but the photograph is {3}x{2}".format(*sizes))
    pixels = _on_black(image.pixels, content)
    if (pixels.max(axis=2) > _BLACK)[frame.restore_field(0.5)].mean() > _MOST_PAINTED:
        raise InputError("most of it is not black; hide the photograph or background under it")
    return _classes(pixels, folder)


def _on_black(pixels: np.ndarray, content: bytes) -> np.ndarray:
    """Blend a PNG's pixels onto black by their opacity, which is all that a soft eraser lowers."""
    if content.startswith(b"\x89PNG"):
        with PIL.Image.open(BytesIO(content)) as image:
            if image.has_transparency_data and image.mode in ("RGBA", "LA", "P"):
                alpha = np.asarray(image.convert("RGBA"))[..., 3:]
                return (pixels * alpha.astype(np.uint16) // 255).astype(np.uint8)
    return pixels


def _classes(pixels: np.ndarray, folder: str) -> np.ndarray:
    """Return a mask as bool (h, w), and `av` as uint8: 1 artery, 2 vein and 3 crossing."""
    brightest = pixels.max(axis=2)
    if folder != "av":
        return brightest > brightest.max() // 2
    if brightest.max() <= _CROSSING:  # a program has saved the palette's indices
        return brightest
    artery, vein, unknown = read_av(pixels)
    if unknown.any() and not (artery.any() or vein.any()):
        raise InputError("it has no colours; arteries must be red and veins blue")
    return artery + np.uint8(2) * vein


def _disc(frame: Frame, picture: np.ndarray) -> Disc | str:
    _check_one_region(picture)
    disc = disc_in(frame, picture)
    if picture.any() and not isinstance(disc, Disc):
        raise InputError("what it shows is too small, too large or too thin for a disc")
    return disc


def _cup(frame: Frame, picture: np.ndarray, disc: np.ndarray) -> Disc | str:
    _check_one_region(picture)
    cup, outer = (largest_region(frame.take(mask) > 0.5) for mask in (picture, disc))
    if cup and outer:
        apart = outer.distances(np.array(cup.row), np.array(cup.col))
        if apart > outer.radius or cup.radius > outer.radius:
            raise InputError("the cup does not lie within the disc")
    return cup or "erased"


def _check_one_region(mask: np.ndarray) -> None:
    outlines = cv2.findContours(mask.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
    areas = np.array([cv2.contourArea(cv2.convexHull(outline)) for outline in outlines])
    if (count := np.count_nonzero(areas > _SPECK * areas.max(initial=0))) > 1:
        raise InputError(f"it shows {count} separate regions; erase all but one")
