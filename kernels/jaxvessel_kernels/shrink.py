"""Takes a full-size picture back to a map: the reverse of `enlarge`. Runs are as in `runs`."""

import numpy as np

from jaxvessel_kernels.jit import at, kernel


@kernel
def find_runs(picture: np.ndarray) -> np.ndarray:
    """The runs of a uint8 (height, width) picture."""
    height, width = picture.shape
    count = 0
    for y in range(height):
        for x in range(width):
            count += picture[y, x] != 0 and (x == 0 or picture[y, x] != picture[y, x - 1])
    runs, count = np.empty((count, 4), np.int32), 0
    for y in range(height):
        start = 0
        for x in range(1, width + 1):
            if x == width or picture[y, x] != picture[y, start]:
                if picture[y, start]:
                    runs[count, 0], runs[count, 1], runs[count, 2] = y, start, x
                    runs[count, 3] = picture[y, start]
                    count += 1
                start = x
    return runs


@kernel
def coverage(
    runs: np.ndarray, bit: int, box: tuple[int, int, int, int], inside: np.ndarray
) -> np.ndarray:
    """uint8 (h, w): how much of each pixel of a map is covered by the runs whose value has `bit`.

    The map lies over the (top, left, height, width) `box`, and is no finer than the picture. It is
    0 outside bool (h, w) `inside`. The sums are of integers, so it does not matter how the picture
    is cut into runs.
    """
    top, left, height, width = box
    rows, columns = inside.shape
    out = np.zeros((rows, columns), np.uint8)
    # A pixel of the picture is `rows` by `columns` of these steps, and one of the map `height` by
    # `width`. Runs come row by row, so two rows of sums are open at a time.
    sums, row, last_used = np.zeros((2, columns + 1), np.int32), 0, -1
    column_of = np.arange(width + 1) * columns // width
    gain = np.float32(255 / (height * width))
    for i in range(len(runs) + 1):
        y = runs[i, 0] - top if i < len(runs) else height
        while row < rows and y * rows >= (row + 1) * height:
            line, target, allowed = sums[row & 1], out[row], inside[row]
            if row <= last_used:
                for x in range(columns):
                    level = np.int32(np.float32(line[x]) * gain + np.float32(0.5))
                    target[x] = np.uint8(level if allowed[x] else 0)
                line[:] = 0
            row += 1
        if not (0 <= y < height and runs[i, 3] & bit):
            continue
        start, stop = max(runs[i, 1] - left, 0), min(runs[i, 2] - left, width)
        upper = min((row + 1) * height - y * rows, rows)
        if start < stop:
            last_used = row + 1
            for x in range(column_of[at(start)], column_of[at(stop)] + 1):
                across = min((x + 1) * width, stop * columns) - max(x * width, start * columns)
                sums[at(row & 1), at(x)] += across * upper
                sums[at(~row & 1), at(x)] += across * (rows - upper)
    return out
