"""The two full-size passes of `local_contrast` in Numba, for uint8 RGB on the CPU."""

from typing import Any

import numpy as np

from jaxvessel_kernels import custom_call as call
from jaxvessel_kernels.contrast import CELL_PX, LIMIT
from jaxvessel_kernels.custom_call import floats, function, octets
from jaxvessel_kernels.simd import advance


@function
def _cell_sums(image: Any, inside: Any, sums: Any, height: int, width: int) -> None:
    columns = width // CELL_PX + 2
    plane = (height // CELL_PX + 2) * columns
    for index in range(5 * plane):
        sums[index] = 0
    for top in range(0, height, CELL_PX):
        for left in range(0, width, CELL_PX):
            count = red = green = blue = squares = np.int64(0)
            for y in range(top, top + CELL_PX):
                start = y * width + left
                flags, pixels = advance(inside, start), advance(image, 3 * start)
                for x in range(CELL_PX):
                    if flags[x]:
                        level = np.int64(pixels[3 * x + 1])
                        count, green, squares = count + 1, green + level, squares + level * level
                        red += np.int64(pixels[3 * x])
                        blue += np.int64(pixels[3 * x + 2])
            cell = advance(sums, (top // CELL_PX + 1) * columns + left // CELL_PX + 1)
            cell[0], cell[plane], cell[2 * plane] = count, red, green
            cell[3 * plane], cell[4 * plane] = blue, squares


@function
def _spread_row(cells: Any, plane: int, width: int, row: Any) -> None:
    """Interpolate one row of cells to `width` RGB pixels."""
    for x in range(width):
        before, step = divmod(x + CELL_PX // 2, CELL_PX)
        share = np.float32((step + 0.5) / CELL_PX)
        for channel in range(3):
            low, high = cells[channel * plane + before], cells[channel * plane + before + 1]
            row[3 * x + channel] = low + share * (high - low)


@function
def _apply(
    image: Any, inside: Any, mean: Any, gain: Any, out: Any, height: int, width: int
) -> None:
    columns = width // CELL_PX + 2
    plane = (height // CELL_PX + 2) * columns
    means, gains = np.empty((2, 3 * width), np.float32), np.empty((2, 3 * width), np.float32)
    limit = np.float32(LIMIT)
    for y in range(height):
        above, step = divmod(y + CELL_PX // 2, CELL_PX)
        if y == 0 or step == 0:
            for row in range(above + (y > 0), above + 2):
                _spread_row(advance(mean, row * columns), plane, width, means[row % 2])
                _spread_row(advance(gain, row * columns), plane, width, gains[row % 2])
        share = np.float32((step + 0.5) / CELL_PX)
        m0, m1, g0, g1 = (
            means[above % 2],
            means[1 - above % 2],
            gains[above % 2],
            gains[1 - above % 2],
        )
        pixels, target = advance(image, 3 * y * width), advance(out, 3 * y * width)
        for i in range(3 * width):
            difference = np.float32(pixels[i]) - (m0[i] + share * (m1[i] - m0[i]))
            value = difference * (g0[i] + share * (g1[i] - g0[i]))
            value = value if value < limit else limit
            target[i] = value if value > -limit else -limit
        for x in range(width):
            if not inside[y * width + x]:
                target[3 * x] = target[3 * x + 1] = target[3 * x + 2] = 0


@call.handler
def _contrast(frame: int) -> int:
    """(image, inside) gives the sums by cell; (image, inside, mean, gain) gives the contrast."""
    if call.answered_query(frame):
        return 0
    image, mask, out = call.argument(frame, 0), call.argument(frame, 1), call.result(frame)
    height, width = call.side(mask, -2), call.side(mask, -1)
    batch = call.size(mask) // (height * width)
    for i in range(batch):
        pixels, inside, target = (
            octets(image, i, batch),
            octets(mask, i, batch),
            floats(out, i, batch),
        )
        if call.argument_count(frame) == 2:
            _cell_sums(pixels, inside, target, height, width)
        else:
            mean = floats(call.argument(frame, 2), i, batch)
            gain = floats(call.argument(frame, 3), i, batch)
            _apply(pixels, inside, mean, gain, target, height, width)
    return 0


TARGET = call.register("contrast", _contrast)
