"""Takes a map to a photograph's size: its values, or the runs of pixels that reach a level.

A box is the (top, left, height, width) that the map covers. It may overhang the bottom and the
right of the photograph. Runs are as in `runs`.
"""

import numpy as np

from jaxvessel_kernels.jit import at, inlined, kernel, lowest_bit

Box = tuple[int, int, int, int]


@inlined
def _taps(source: int, target: int) -> tuple[np.ndarray, np.ndarray]:
    """For each target pixel, the source pixel before it and the share of the one after."""
    before, share = np.empty(target, np.int64), np.empty(target, np.float32)
    for index in range(target):
        position = min(max((index + 0.5) * source / target - 0.5, 0.0), source - 1.0)
        before[index] = int(position)
        share[index] = position - int(position)
    return before, share


@inlined
def _between(a: float, b: float, share: float) -> float:
    # Rounding must not take it past either, or a row's runs would not pair up.
    return min(max(a + share * (b - a), min(a, b)), max(a, b))


@kernel
def enlarge(values: np.ndarray, box: Box, out: np.ndarray) -> None:
    """Stretch float32 (h, w) `values` bilinearly over a box of float32 `out`."""
    top, left, height, width = box
    rows, columns = values.shape
    above, down = _taps(rows, height)
    before, across = _taps(columns, width)
    line = np.empty(columns + 1, np.float32)
    for y in range(min(height, out.shape[0] - top)):
        upper, lower, share = values[above[y]], values[min(above[y] + 1, rows - 1)], down[y]
        for x in range(columns):
            line[x] = _between(upper[x], lower[x], share)
        line[columns] = line[columns - 1]
        target = out[top + y, left:]
        for x in range(min(width, len(target))):
            a, b = line[at(before[x])], line[at(before[x] + 1)]
            target[x] = a + across[x] * (b - a)


@inlined
def _compare(row: np.ndarray, level: np.float32, out: np.ndarray) -> None:
    for x in range(len(row)):
        out[x] = row[x] >= level


@inlined
def _differ(upper: np.ndarray, lower: np.ndarray, out: np.ndarray) -> None:
    upper_next, lower_next = upper[1:], lower[1:]
    for x in range(len(upper_next)):
        out[x] = (upper[x] ^ upper_next[x]) | (lower[x] ^ lower_next[x]) | (upper[x] ^ lower[x])


@inlined
def _mixed_cells(values: np.ndarray, level: np.float32) -> tuple[np.ndarray, np.ndarray]:
    """The squares of four pixels that lie on both sides of the level: columns, and row offsets."""
    rows, columns = values.shape
    cells, offsets = np.empty(rows * columns, np.int32), np.zeros(rows + 1, np.int64)
    upper, lower = np.empty(columns, np.bool_), np.empty(columns, np.bool_)
    words, count = np.zeros(columns // 8 + 1, np.uint64), 0
    _compare(values[0], level, lower)
    for y in range(rows):
        upper, lower = lower, upper
        _compare(values[min(y + 1, rows - 1)], level, lower)
        _differ(upper, lower, words.view(np.bool_))
        for i in range(len(words)):
            word = words[i]
            while word:
                cells[at(count)] = 8 * i + (lowest_bit(word) >> 3)
                count += 1
                word &= word - np.uint64(1)
        offsets[y + 1] = count
    return cells, offsets


@kernel
def enlarge_to_runs(
    values: np.ndarray, box: Box, shape: tuple[int, int], level: np.float32
) -> np.ndarray:
    """The runs, of value 1, in which `enlarge` would give `level` or more in a picture of a shape.

    Only squares that an edge passes through are looked at, so time follows the edges' length.
    """
    top, left, height, width = box
    rows, columns = values.shape
    above, down = _taps(rows, height)
    before, across = _taps(columns, width)
    height, end = min(height, shape[0] - top), min(left + width, shape[1])
    # Each square's first target pixel, and the shares of its pixels, filled up to fours.
    firsts = np.zeros(columns + 1, np.int64)
    for x in range(width):
        firsts[before[x] + 1] += 1
    span = 0
    for x in range(columns):
        span = max(span, firsts[x + 1])
        firsts[x + 1] += firsts[x]
    shares = np.full((span // 4 + 1, columns, 4), np.float32(4))
    for x in range(width):
        place = x - firsts[before[x]]
        shares[place // 4, before[x], place % 4] = across[x]
    cells, offsets = _mixed_cells(values, level)
    room = 1
    for y in range(height):
        room += (offsets[above[y] + 1] - offsets[above[y]]) // 2 + 1
    runs, edges, count = np.empty((room, 4), np.int32), np.empty(columns + 2, np.int64), 0
    for y in range(height):
        upper, lower, share = at(above[y]), at(min(above[y] + 1, rows - 1)), down[y]
        edges[0] = left
        found = np.int64(_between(values[upper, 0], values[lower, 0], share) >= level)
        for k in range(offsets[upper], offsets[upper + at(1)]):
            x, after = at(cells[at(k)]), at(cells[at(k)] + 1)
            a = _between(values[upper, x], values[lower, x], share)
            b = _between(values[upper, after], values[lower, after], share)
            edge = left + firsts[x]
            for four in range((firsts[after] - firsts[x] + 3) >> 2):
                for j in range(4):
                    edge += (a + shares[four, x, j] * (b - a) >= level) == (a >= level)
            edges[at(found)] = min(edge, end)
            found += (a >= level) != (b >= level)
        edges[found] = end
        for k in range(0, found, 2):
            start, stop, i = edges[at(k)], edges[at(k + 1)], at(count)
            runs[i, 0], runs[i, 1], runs[i, 2], runs[i, 3] = top + y, start, stop, 1
            count += start < stop
    return runs[:count]


@kernel
def label_runs(runs: np.ndarray, labels: np.ndarray, box: Box) -> np.ndarray:
    """Multiply runs within a box by the nearest of the uint8 (h, w) `labels` that cover it."""
    top, left, height, width = box
    rows, columns = labels.shape
    column_of, ends = np.empty(width, np.int64), np.zeros(columns, np.int64)
    for x in range(width):
        column_of[x] = (2 * x + 1) * columns // (2 * width)
        ends[column_of[x]] = left + x + 1
    room = 0
    for i in range(len(runs)):
        room += runs[i, 2] - runs[i, 1]
    out, count = np.empty((room, 4), np.int32), 0
    for i in range(len(runs)):
        y, start, stop = runs[i, 0], np.int64(runs[i, 1]), np.int64(runs[i, 2])
        row, last = at((2 * (y - top) + 1) * rows // (2 * height)), column_of[at(stop - 1 - left)]
        while start < stop:
            column = column_of[at(start - left)]
            label = labels[row, at(column)]
            while column < last and labels[row, at(column + 1)] == label:
                column += 1
            end, k = min(max(ends[at(column)], start + 1), stop), at(count)
            out[k, 0], out[k, 1], out[k, 2], out[k, 3] = y, start, end, label * runs[i, 3]
            count, start = count + (label != 0), end
    return out[:count]
