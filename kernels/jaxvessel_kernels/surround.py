"""Tells the surround of a photograph from its field of view, by their levels."""

import numpy as np

from jaxvessel_kernels.jit import at, inlined, kernel, lowest_bit

WHITE = 235  # a surround at least this bright in every channel is paper, not retina
RIM = 2  # marks the pixels that `decide_rim` is to decide


@inlined
def _corner_levels(plane: np.ndarray, x: int, y: int, width: int, height: int) -> np.ndarray:
    """The lower quartile in each corner of a box, which burnt-in text hardly moves."""
    n, levels = max(1, min(width, height) // 16), np.zeros(4, np.int64)
    for corner in range(4):
        top, left = y + (corner >> 1) * (height - n), x + (corner & 1) * (width - n)
        counts = np.zeros(256, np.int64)
        for row in range(top, top + n):
            for column in range(left, left + n):
                counts[plane[row, column]] += 1
        below = counts[0]
        while below <= n * n // 4:
            levels[corner] += 1
            below += counts[levels[corner]]
    return levels


@kernel
def extremes(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray, bool]:
    """The brightest and dimmest channel of uint8 (h, w, 1 or 3), and whether it lies on white."""
    height, width, channels = pixels.shape
    brightest, dimmest = np.empty((height, width), np.uint8), np.empty((height, width), np.uint8)
    for y in range(height):
        for x in range(width):
            a, b, c = (
                pixels[y, x, 0],
                pixels[y, x, at(channels // 2)],
                pixels[y, x, at(channels - 1)],
            )
            brightest[y, x], dimmest[y, x] = max(a, b, c), min(a, b, c)
    white_corners = 0
    origin = np.int64(0)  # a literal would be compiled apart
    for level in _corner_levels(dimmest, origin, origin, width, height):
        white_corners += level >= WHITE
    return brightest, dimmest, white_corners >= 3


@kernel
def surround_level(
    brightest: np.ndarray, dimmest: np.ndarray, box: tuple[int, int, int, int]
) -> float:
    """The level between field and surround in an (x, y, w, h) box; -1 if all corners are retina."""
    x, y, width, height = box
    counts = np.zeros(256, np.int64)
    for row in range(y, y + height):
        for column in range(x, x + width):
            counts[brightest[at(row), at(column)]] += 1
    for level in range(1, 256):
        counts[level] += counts[level - 1]
    highs = _corner_levels(brightest, x, y, width, height)
    lows = _corner_levels(dimmest, x, y, width, height)
    darkest = min(min(highs[0], highs[1]), min(highs[2], highs[3]))
    middle, typical = (counts[min(255, darkest + 2 + darkest // 2)] + counts[255]) / 2, 0
    while counts[typical] < middle:
        typical += 1
    surround = -1
    for corner in range(4):
        level = highs[corner]
        # A dim corner of retina is still coloured; a surround is nearly black, or dark grey.
        if level < (0.6 if level <= 16 else 0.35 if level - lows[corner] <= 20 else 0.15) * typical:
            surround = max(surround, level)
    if surround < 0:
        return -1.0
    span = typical - surround
    return surround + max(2, 0.06 * span, min(0.9 * surround, 0.25 * span))


@kernel
def place_outline(
    corners: np.ndarray, slack: int, sizes: tuple[int, ...], box: tuple[int, int, int, int]
) -> float:
    """Move int32 (n, 2) corners as (x, y), in place, from a picture's thumbnail to a frame.

    The frame shows a (left, top, right, bottom) box of the picture. `sizes` has the width and the
    height of the thumbnail, the picture and the frame. Returns `slack` in the frame's pixels.
    """
    slack_px = 0.0
    for axis in range(2):
        small, size, side = sizes[axis], sizes[2 + axis], sizes[4 + axis]
        stretch = size / (box[2 + axis] - box[axis])
        for i in range(len(corners)):
            share = ((corners[i, axis] + 0.5) / small - box[axis] / size) * stretch
            corners[i, axis] = np.rint(share * side - 0.5)
        slack_px = max(slack_px, slack / small * stretch * side)
    return slack_px


@kernel
def decide_rim(words: np.ndarray, pixels: np.ndarray, dark_level: int, on_white: bool) -> None:
    """Turn each `RIM` of a mask into 0 where uint8 (h, w, channels) shows surround, or else 1.

    `words` is the uint8 mask, flat and viewed as uint64, so that eight pixels are passed at once.
    """
    mask, (_, width, channels) = words.view(np.uint8), pixels.shape
    y = row_start = 0
    for i in range(len(words)):
        rim = words[i] & np.uint64(RIM * 0x0101010101010101)
        while rim:
            place = 8 * i + (lowest_bit(rim) >> 3)
            rim &= rim - np.uint64(1)
            while place >= row_start + width:
                y, row_start = y + 1, row_start + width
            row, x = at(y), at(place - row_start)
            a, b = pixels[row, x, 0], pixels[row, x, at(channels // 2)]
            c = pixels[row, x, at(channels - 1)]
            mask[at(place)] = (max(a, b, c) > dark_level) & ~(on_white & (min(a, b, c) >= WHITE))
