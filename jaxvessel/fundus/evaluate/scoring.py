"""Compares the prediction for one photograph with its labels."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from jaxvessel import io, metrics
from jaxvessel.errors import InputError
from jaxvessel.fundus.evaluate.predictors import Prediction
from jaxvessel.fundus.field import field_diameter_px
from jaxvessel.fundus.frame import read_frame
from jaxvessel.fundus.index import Row
from jaxvessel.fundus.labels import check_not_inverted, read_fov

_DRIVE_FIELD_PX = 540  # The sizes that part capillaries from thick vessels are given at this scale.
_BLACK, _RED, _BLUE, _WHITE, _GREY = (0, 0, 0), (255, 0, 0), (0, 0, 255), (255,) * 3, (64,) * 3


@dataclass
class Tally:
    """The counts from which the scores of one part follow, for one photograph or for many."""

    counts: metrics.Confusion = metrics.Confusion()  # noqa: RUF009
    ranking: metrics.Ranking | None = None
    centrelines: metrics.Centrelines | None = None
    found: float | None = None
    error: float | None = None

    def __add__(self, other: "Tally") -> "Tally":
        """Pool the pixels of two tallies. `found` and `error` are no counts, and are left out."""

        def both(a: Any, b: Any) -> Any:
            return a + b if a and b else a or b

        return Tally(
            self.counts + other.counts,
            both(self.ranking, other.ranking),
            both(self.centrelines, other.centrelines),
        )


def read_labels(row: Row, parts: tuple[str, ...], erode_px: int) -> dict[str, np.ndarray]:
    """Read a row's labels for these parts, and under "inside" the pixels that are scored."""
    labels, white, field = {}, {}, None
    if row.vessels and "vessels" in parts:
        labels["vessels"] = white[row.vessels] = io.read_mask(row.vessels)
    if row.av and "av" in parts:
        from jaxvessel.fundus.measure import read_av

        labels["artery"], labels["vein"], labels["uncertain"] = read_av(row.av)
        white[row.av] = labels["uncertain"]
    if labels:
        field = read_fov(row.fov) if row.fov else read_frame(row.image).restore_field()
        labels["inside"] = eroded(field, erode_px)
        if not labels["inside"].any():
            raise InputError(f"{row.image}: no pixel of the field of view is left to score")
    for part, path in ("disc", row.disc), ("cup", row.cup):
        if path and part in parts:
            labels[part] = white[path] = io.read_mask(path)
    if row.vessels2 and "vessels2" in parts:
        labels["vessels2"] = white[row.vessels2] = io.read_mask(row.vessels2)
    check_sizes(row.image, labels)
    for path, mask in white.items():
        check_not_inverted(path, mask, field)
    return labels


def eroded(field: np.ndarray, erode_px: int) -> np.ndarray:
    """Return the centres of the squares of side 2 * erode_px + 1 within field and picture."""
    square = np.ones((2 * erode_px + 1,) * 2, np.uint8)
    return cv2.erode(field.view(np.uint8), square, borderValue=0).view(bool)


def check_sizes(image: Path, masks: dict[str, np.ndarray]) -> None:
    if len({mask.shape for mask in masks.values()}) > 1:
        names = {"inside": "field of view", "artery": "av"}
        sizes = ", ".join(
            f"{names.get(key, key)} {mask.shape[1]}x{mask.shape[0]}"
            for key, mask in masks.items()
            if key not in ("vein", "uncertain")
        )
        raise InputError(f"{image}: the masks differ in size: {sizes}")


def tally(
    prediction: Prediction, labels: dict[str, np.ndarray], by_width: bool
) -> dict[str, Tally]:
    """Count the hits and misses of a prediction, for each part that has labels."""
    tallies = {}
    if "vessels" in labels:
        mask, truth, inside = prediction.masks["vessels"], labels["vessels"], labels["inside"]
        regions = {"vessels": inside}
        if by_width:
            fine = capillary_territory(truth, inside)
            regions |= {"capillaries": inside & fine, "thick": inside & ~fine}
        for part, region in regions.items():
            tallies[part] = Tally(metrics.confusion(mask, truth, region))
            if prediction.probability is not None:
                tallies[part].ranking = metrics.ranking(prediction.probability, truth, region)
        tallies["vessels"].centrelines = metrics.centrelines(mask, truth, inside)
    if "artery" in labels:
        clear = labels["inside"] & ~labels["uncertain"] & ~(labels["artery"] & labels["vein"])
        for part in "artery", "vein":
            tallies[part] = Tally(metrics.confusion(prediction.masks[part], labels[part], clear))
    for part in (part for part in ("disc", "cup") if part in labels):
        mask, truth = prediction.masks[part], labels[part]
        found = not truth.any()  # where there is none, none should be found
        if mask.any():
            found = truth[tuple(round(axis.mean()) for axis in mask.nonzero())]
        tallies[part] = Tally(metrics.confusion(mask, truth), found=float(found))
    return tallies


def capillary_territory(truth: np.ndarray, inside: np.ndarray) -> np.ndarray:
    """Return the pixels that are nearer to a labelled capillary than to a thick vessel."""
    to_fine, to_thick = (
        cv2.distanceTransform((~mask).view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
        for mask in split_by_width(truth, inside)
    )
    return to_fine < to_thick


def split_by_width(truth: np.ndarray, inside: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Split vessel labels into capillaries and thick vessels.

    After Liskowski and Krawiec: thick vessels are the pieces of at least 100 pixels that survive
    a 3x3 opening, and capillaries the pieces of at least 8 that remain.
    """
    scale = field_diameter_px(inside) / _DRIVE_FIELD_PX
    side = 2 * max(1, round(1.5 * scale - 0.5)) + 1
    opened = cv2.morphologyEx(truth.view(np.uint8), cv2.MORPH_OPEN, np.ones((side, side), np.uint8))
    thick = _pieces(opened.view(bool), 100 * scale**2)
    return _pieces(truth & ~thick, 8 * scale**2), thick


def _pieces(mask: np.ndarray, least_px: float) -> np.ndarray:
    _, pieces, stats, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8))
    return mask & (stats[:, cv2.CC_STAT_AREA] >= least_px)[np.asarray(pieces, np.int32)]


def error_picture(mask: np.ndarray, truth: np.ndarray, inside: np.ndarray) -> bytes:
    """Draw a PNG with false positives red, misses blue, hits white and unscored pixels grey."""
    kinds = np.where(inside, mask.view(np.uint8) + 2 * truth.view(np.uint8), np.uint8(4))
    return io.encode_png(kinds, [_BLACK, _RED, _BLUE, _WHITE, _GREY])
