"""How far a photograph can be trusted. It flags, and drops nothing."""

import cv2
import numpy as np

from jaxvessel.fundus.frame import Frame
from jaxvessel.fundus.measure.columns import Row
from jaxvessel_kernels.maps import sums

GRADABLE_FROM = 0.5
# The product of the four scores that has that quality. `bench.accuracy.landmarks` checks it.
PRODUCT_AT_CUT = 0.28
_SIDE_PX = 192  # every field is judged at this size, so resolution does not count
# A score under its limit raises the flag.
FLAGS = {
    "sharpness": ("blurred", 0.85),
    "exposure": ("exposure", 0.6),
    "field": ("obscured", 0.7),
    "confidence": ("uncertain", 0.5),
}
_LEAST_AVR_CONFIDENCE = 0.8


def quality(
    frame: Frame, probability: np.ndarray, mask: np.ndarray, avr_confidence: float | None
) -> Row:
    """Return the `QUALITY` columns, given the vessels' (h, w) probability and mask on the frame."""
    factor = _SIDE_PX / max(frame.inside.shape)
    size = tuple(max(1, round(side * factor)) for side in frame.inside.shape[::-1])
    method = cv2.INTER_AREA if factor < 1 else cv2.INTER_CUBIC
    green = cv2.resize(cv2.extractChannel(frame.pixels, 1), size, interpolation=method)
    inside = cv2.resize(frame.inside.view(np.uint8), size, interpolation=cv2.INTER_NEAREST_EXACT)
    scores = {
        "sharpness": _sharpness(green, inside, min(factor, 1)),
        "exposure": _exposure(green, inside),
        "field": _coverage(mask, frame.inside),
        "confidence": _confidence(probability, mask),
    }
    flags = [flag for name, (flag, limit) in FLAGS.items() if scores[name] < limit]
    if avr_confidence is not None and avr_confidence < _LEAST_AVR_CONFIDENCE:
        flags.append("ambiguous")
    product = float(np.prod(list(scores.values())))
    overall = 1 - GRADABLE_FROM ** ((product / PRODUCT_AT_CUT) ** 1.5)
    row: Row = {"quality": overall, "quality_flags": " ".join(flags)}
    row |= {f"quality_{name}": score for name, score in scores.items()}
    return row | {"avr_confidence": avr_confidence}


def worst_fault(row: Row, frame: Frame) -> str:
    """Return "dark", "overexposed", "blurred" or "obscured", for a row of poor quality.

    The scores are asked in the order of cause and effect: bad light also hides the vessels.
    """
    order = "exposure", "sharpness", "confidence", "field"
    shortfall = {name: row[f"quality_{name}"] / FLAGS[name][1] for name in order}
    worst = next((n for n in order if shortfall[n] < 1), min(order, key=shortfall.__getitem__))
    if worst == "exposure":
        green = cv2.mean(frame.pixels, frame.inside.view(np.uint8))[1]
        return "dark" if green < 128 else "overexposed"
    return "obscured" if worst == "field" else "blurred"


def _sharpness(green: np.ndarray, inside: np.ndarray, pixel_px: float) -> float:
    """Score sharpness from 0 to 1 by the ratio of contrast in two octaves.

    `pixel_px` is the side of the photograph's own pixels, whose blur is allowed for.
    """
    core = cv2.erode(inside, np.ones((15, 15), np.uint8), borderValue=(0,))  # clear of the rim
    levels = green.astype(np.float32)
    sigmas = np.sqrt(np.square([0.7, 1.4, 2.8]) - 0.12 * pixel_px**2)
    fine, middle, coarse = (cv2.GaussianBlur(levels, (0, 0), sigma) for sigma in sigmas)
    upper, lower = (
        cv2.mean(np.square(band / (coarse + 4)), core)[0] ** 0.5
        for band in (fine - middle, middle - coarse)
    )
    # The ratio is near 0.8 in good photographs, and tends to 0.3 when no detail is left.
    excess = max(upper / (lower + 0.001) - 0.3, 0.0)
    return 1 - 0.5 ** ((excess / 0.22) ** 2)


def _exposure(green: np.ndarray, inside: np.ndarray) -> float:
    """Score from 0 to 1 how far the green channel is from black and from glare."""
    levels = np.arange(256)
    worth = (1 - np.exp(-levels / 25)) * np.clip((250 - levels) / 60, 0, 1)
    return cv2.mean(cv2.LUT(green, worth.astype(np.float32)), inside)[0]


def _coverage(mask: np.ndarray, inside: np.ndarray) -> float:
    """Return the share of the field near a vessel, which lashes, shadows and reflections lower."""
    side = max(mask.shape)
    block = max(1, side // 128)
    seen = cv2.dilate(mask.view(np.uint8), np.ones((block, block), np.uint8))[::block, ::block]
    distances = cv2.distanceTransform(1 - seen, cv2.DIST_L2, cv2.DIST_MASK_5) * (block / side)
    field = inside[::block, ::block]
    near = np.clip((0.12 - distances[field]) / 0.04, 0, 1).sum()
    # Cameras trim up to a fifth off the circle. A field that is smaller has lost a part to shadow.
    return float(near / max(np.count_nonzero(field), 0.8 * np.pi / 4 * (side / block) ** 2))


def _confidence(probability: np.ndarray, mask: np.ndarray) -> float:
    """Return the Dice score that the mask would have if the probabilities were true."""
    hits, expected = sums(probability, mask)
    return float(2 * hits / max(np.count_nonzero(mask) + expected, 1))
