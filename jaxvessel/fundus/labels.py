"""Reads the labels that an index names or holds, and refuses those that cannot be right."""

from pathlib import Path

import numpy as np

from jaxvessel import io
from jaxvessel.errors import InputError
from jaxvessel.fundus.index import Row
from jaxvessel.io.sides import listed_side
from jaxvessel.io.tables import cell, parse_number

_QUALITIES = {"good": True, "bad": False, "poor": False, "reject": False}
_ANSWERS = {
    **dict.fromkeys(["true", "t", "yes", "y", "1", "1.0", "gradable"], True),
    **dict.fromkeys(["false", "f", "no", "n", "0", "0.0", "ungradable"], False),
}


def read_fov(path: Path) -> np.ndarray:
    """Read a field-of-view mask as bool (height, width). It must be white on black."""
    fov = io.read_mask(path)
    height, width = fov.shape
    corners = fov[[0, 0, -1, -1], [0, -1, 0, -1]]
    middle = fov[height // 4 : height - height // 4, width // 4 : width - width // 4]
    if corners.all() and middle.mean() < 0.1:
        raise InputError(
            f"{path}: the field-of-view mask is inverted: it is white in the corners and black in "
            "the middle. The retina must be white, and its surround black"
        )
    return fov


def check_not_inverted(path: Path, white: np.ndarray, field: np.ndarray | None = None) -> None:
    """Refuse a label picture that is white over most of the field, or of the whole picture.

    Vessels and discs cover under a quarter of a retina, so such a picture has a white background.
    Both arrays are bool (height, width).
    """
    counted = white if field is None else white[field]
    if counted.size and (share := np.count_nonzero(counted) / counted.size) > 0.5:
        raise InputError(
            f"{path}: the labels are inverted: {share:.0%} of the "
            f"{'picture' if field is None else 'field of view'} is white. "
            "The background must be black, so invert the picture"
        )


def read_point(
    row: Row, name: str, shape: tuple[int, ...] | None = None
) -> tuple[float, float] | None:
    """Return (x, y) from the columns NAME_x and NAME_y, which may end in _px, or None if empty.

    Given the photograph's (height, width), a point far outside it is refused.
    """
    x, y = (
        parse_number(
            cell(row.cells, column, f"{column}_px"), f"{row.where}: {column}", row.decimal_comma
        )
        for column in (f"{name}_x", f"{name}_y")
    )
    if x is None and y is None:
        return None
    if x is None or y is None:
        raise InputError(f"{row.where}: the {name} has only one of its two coordinates")
    if shape and (max(x, y) <= 1 or max(abs(x / shape[1] - 0.5), abs(y / shape[0] - 0.5)) > 0.75):
        raise InputError(
            f"{row.where}: the {name} at ({x:g}, {y:g}) is not in the pixels of a "
            f"{shape[1]}x{shape[0]} photograph. Leave both cells empty if it is not labelled"
        )
    return x, y


def read_side(row: Row) -> str | None:
    """Return the eye that a row names, as "L" or "R", or None."""
    try:
        return listed_side(row.cells)
    except InputError as error:
        raise InputError(f"{row.where}: the laterality {error}") from None


def read_gradable(row: Row) -> bool | None:
    """Return a row's `gradable` cell, or else whether its `quality` is good or bad.

    Any other quality, such as "usable" or a number, gives None.
    """
    typed = cell(row.cells, "gradable")
    if typed.lower() in ("", "na", "n/a"):
        return _QUALITIES.get(cell(row.cells, "quality").lower())
    if typed.lower() not in _ANSWERS:
        raise InputError(f"{row.where}: gradable is {typed!r}, not true or false")
    return _ANSWERS[typed.lower()]
