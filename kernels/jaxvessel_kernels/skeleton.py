"""From a mask to ordered chains of skeleton pixels, 64 pixels at a time.

A mask is uint64 (rows, words) from `pack`. Its pixels are numbered in reading order, so that
pixel n is bit n % 64 of word n // 64.
"""

import math
from typing import Any

import numpy as np

from jaxvessel_kernels.jit import at, count_bits, inlined, kernel, lowest_bit

MARGIN_ROWS = 2  # empty, above and below. Each row also ends in at least one empty bit.
_ONE = np.uint64(1)
# The eight neighbours, anticlockwise from the east. Even entries share a side with the pixel.
_ROWS = np.array([0, -1, -1, -1, 0, 1, 1, 1])
_COLS = np.array([1, 1, 0, -1, -1, -1, 0, 1])


def pack(mask: np.ndarray) -> np.ndarray:
    """Return a bool (h, w) mask as bits, with a margin round it."""
    height, width = mask.shape
    bits = np.zeros((height + 2 * MARGIN_ROWS, width // 64 + 1), "<u8")
    packed = np.packbits(mask, axis=1, bitorder="little")
    bits.view(np.uint8)[MARGIN_ROWS:-MARGIN_ROWS, : packed.shape[1]] = packed
    return bits


@inlined
def _bit(pixel: int) -> int:
    return _ONE << at(pixel & 63)


@inlined
def _is_set(words: np.ndarray, pixel: int) -> bool:
    return words[at(pixel >> 6)] & _bit(pixel) != 0


@inlined
def _west_and_east(words: np.ndarray, i: int) -> tuple[int, int]:
    word = words[at(i)]
    return word << 1 | words[at(i - 1)] >> 63, word >> 1 | words[at(i + 1)] << 63


@inlined
def _neighbours(words: np.ndarray, i: int, stride: int) -> tuple[int, ...]:
    """For the pixels of word `i`, a word for each of their eight neighbours."""
    north_west, north_east = _west_and_east(words, i - stride)
    west, east = _west_and_east(words, i)
    south_west, south_east = _west_and_east(words, i + stride)
    north, south = words[at(i - stride)], words[at(i + stride)]
    return east, north_east, north, north_west, west, south_west, south, south_east


@kernel
def fill_holes(bits: np.ndarray, width: int, largest_area: float) -> None:
    """Fill, in place, the small holes of a mask that is `width` pixels wide.

    A hole's area is that of the polygon through the centres of the pixels round it.
    """
    words, stride = bits.ravel(), bits.shape[1]
    row_px, end = 64 * stride, len(words) - MARGIN_ROWS * stride
    hole = np.empty(int(largest_area) + 5, np.int64)
    for i in range(MARGIN_ROWS * stride, end):
        # A hole's first pixel in reading order has the mask to its west and to its north.
        firsts = ~words[i] & _west_and_east(words, i)[0] & words[at(i - stride)]
        while firsts:
            first = 64 * i + lowest_bit(firsts)
            firsts &= firsts - _ONE
            last = first
            while not _is_set(words, last) and _is_set(words, last - row_px):
                last += 1
            if last == first or not _is_set(words, last):
                continue  # filled already, or open to the north
            # Fill it, and undo that if it turns out to be large or open.
            words[i] |= _bit(first)
            hole[0], count, done, closed = first, 1, 0, True
            while closed and done < count:
                for step in (row_px, 1, -1, -row_px):
                    pixel = hole[done] + step
                    if not _is_set(words, pixel):
                        words[at(pixel >> 6)] |= _bit(pixel)
                        hole[count] = pixel
                        count += 1
                        closed &= first < pixel < 64 * end and pixel % row_px < width
                closed &= count <= largest_area
                done += 1
            for k in range(count):
                words[at(hole[k] >> 6)] ^= _bit(hole[k])
            if closed and _hole_area(words, hole[:count], row_px) <= largest_area:
                for k in range(count):
                    words[at(hole[k] >> 6)] |= _bit(hole[k])


@inlined
def _hole_area(words: np.ndarray, hole: np.ndarray, row_px: int) -> float:
    """The square between four centres counts whole, or half if the hole has one corner only."""
    twelfths = 0
    for pixel in hole:
        for down in (-row_px, row_px):
            for right in (-1, 1):
                corners = 3 - _is_set(words, pixel + down) - _is_set(words, pixel + right)
                if corners > 1:
                    corners += not _is_set(words, pixel + down + right)
                twelfths += 12 // max(corners, 2)
    return twelfths / 12


@inlined
def _two_and_four(a: int, b: int, c: int, d: int) -> tuple[int, int]:
    """The bits that are set in at least two of four words, and in all four."""
    return (a & b) | (c & d) | ((a | b) & (c | d)), a & b & c & d


@inlined
def _removable(words: np.ndarray, i: int, stride: int, second: bool) -> int:
    """The pixels of word `i` that Guo and Hall's first or second pass takes away."""
    x0, x1, x2, x3, x4, x5, x6, x7 = _neighbours(words, i, stride)
    a, b, c, d = x1 | x2, x3 | x4, x5 | x6, x7 | x0
    p, q, r, s = ~x0 & a, ~x2 & b, ~x4 & c, ~x6 & d
    simple = (p | q | r | s) & ~_two_and_four(p, q, r, s)[0]
    two, four = _two_and_four(a, b, c, d)
    other_two, other_four = _two_and_four(x0 | x1, x2 | x3, x4 | x5, x6 | x7)
    facing = (c | ~x3) & x4 if second else (a | ~x7) & x0
    return words[at(i)] & simple & two & other_two & ~(four & other_four) & ~facing


@kernel
def thin(bits: np.ndarray) -> None:
    """Thin a mask in place. Only words beside a change are revisited, so time follows area."""
    words, stride = bits.ravel(), bits.shape[1]
    passes = np.zeros(len(words), np.uint8)  # that each word has yet to face
    queue, changed = np.empty(len(words) + 1, np.int64), np.empty(len(words), np.int64)
    removals = np.empty(len(words), np.uint64)
    second: Any = np.bool_(False)
    count = 0
    for i in range(len(words)):
        queue[count] = i
        passes[i] = 2 * (words[i] != 0)
        count += words[i] != 0
    while count:
        kept = changes = 0
        for k in range(count):
            i = queue[k]
            changed[at(changes)] = queue[at(kept)] = i
            removals[at(changes)] = removal = _removable(words, i, stride, second)
            changes += removal != 0
            passes[at(i)] -= 1
            kept += passes[at(i)] > 0
        for k in range(changes):
            words[at(changed[k])] ^= removals[k]
        for k in range(changes):
            west, east = np.int64(removals[k] & _ONE), np.int64(removals[k] >> 63)
            for column in range(changed[k] - west, changed[k] + east + 1):
                for i in (column - stride, column, column + stride):
                    occupied = words[at(i)] != 0
                    queue[at(kept)] = i
                    kept += occupied & (passes[at(i)] == 0)
                    passes[at(i)] = 2 if occupied else passes[at(i)]
        count, second = kept, not second


@inlined
def _four_bits(a: int, b: int, c: int, d: int, place: int) -> int:
    n = at(place)
    return (a >> n & _ONE) | (b >> n & _ONE) << 1 | (c >> n & _ONE) << 2 | (d >> n & _ONE) << 3


@inlined
def _links(words: np.ndarray, stride: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A skeleton's pixels, a bit for each of their links, and the pixels before each word."""
    before, count = np.empty(len(words), np.int64), 0
    for i in range(len(words)):
        before[i] = count
        count += count_bits(words[i])
    pixels, links = np.empty(count, np.int64), np.empty(count, np.uint8)
    for i in range(len(words)):
        if words[i]:
            x0, x1, x2, x3, x4, x5, x6, x7 = _neighbours(words, i, stride)
            # A diagonal is no link where two straight steps lead to the same pixel.
            x1, x3, x5, x7 = x1 & ~(x0 | x2), x3 & ~(x2 | x4), x5 & ~(x4 | x6), x7 & ~(x6 | x0)
            rank, left = before[i], words[i]
            while left:
                place = lowest_bit(left)
                code = _four_bits(x0, x1, x2, x3, place) | _four_bits(x4, x5, x6, x7, place) << 4
                pixels[at(rank)], links[at(rank)] = 64 * i + place, code
                rank += 1
                left &= left - _ONE
    return pixels, links, before


@kernel
def trace(bits: np.ndarray) -> tuple[np.ndarray, ...]:
    """Cut a skeleton into chains that run from node to node, both included.

    Nodes are ends and junctions. A ring gets one node, at which its chain begins and ends.

    Returns:
        The chains' (n, 2) points end to end, as float (row, col) in the mask; the (chains + 1,)
        offsets at which they start; their (chains,) lengths; the (chains, 2) nodes at their ends;
        and the nodes' (nodes, 2) points.
    """
    words, row_px = bits.ravel(), 64 * bits.shape[1]
    pixels, links, before = _links(words, bits.shape[1])  # a link is cleared once it is walked
    node_of, node_points = np.empty(len(pixels), np.int64), np.empty((len(pixels), 2))
    total = node_count = 0
    for rank in range(len(pixels)):
        degree = count_bits(links[rank])
        total += degree
        node_of[rank] = -1 if degree == 2 or degree == 0 else node_count
        node_count += node_of[rank] >= 0
    points, starts = np.empty((total, 2)), np.zeros(total // 2 + 1, np.int64)
    lengths, nodes = np.empty(total // 2), np.empty((total // 2, 2), np.int64)
    used = count = 0
    for rings in (False, True):
        for origin in range(len(pixels)):
            while (rings or node_of[origin] >= 0) and links[origin]:
                if node_of[origin] < 0:
                    node_of[origin] = node_count
                    node_count += 1
                rank, (row, col) = origin, divmod(pixels[origin], row_px)
                steps = diagonals = 0
                while True:
                    points[at(used), 0], points[at(used), 1] = row - MARGIN_ROWS, col
                    used += 1
                    node = node_of[at(rank)]
                    if node >= 0:
                        nodes[count, min(steps, 1)] = node
                        node_points[node, 0], node_points[node, 1] = row - MARGIN_ROWS, col
                        if steps:
                            break
                    k = lowest_bit(links[at(rank)])
                    links[at(rank)] ^= 1 << k
                    row, col = row + _ROWS[at(k)], col + _COLS[at(k)]
                    pixel = row * row_px + col
                    earlier = words[at(pixel >> 6)] & (_bit(pixel) - _ONE)
                    rank = before[at(pixel >> 6)] + count_bits(earlier)
                    links[at(rank)] ^= 1 << (k ^ 4)
                    steps, diagonals = steps + 1, diagonals + (k & 1)
                lengths[count] = steps - diagonals + math.sqrt(2) * diagonals
                count += 1
                starts[count] = used
    ends = nodes[:count]
    return points[:used], starts[: count + 1], lengths[:count], ends, node_points[:node_count]


@kernel
def erase(bits: np.ndarray, points: np.ndarray, spans: np.ndarray) -> None:
    """Clear the pixels of `points[start:stop]`, from `trace`, for each of the (n, 2) spans."""
    for k in range(len(spans)):
        for i in range(spans[k, 0], spans[k, 1]):
            col = int(points[i, 1])
            bits[int(points[i, 0]) + MARGIN_ROWS, col >> 6] &= ~_bit(col)


@kernel
def join(pairs: np.ndarray, count: int) -> np.ndarray:
    """For each of `count` nodes, the lowest node that the (n, 2) `pairs` connect it to."""
    root = np.arange(count)
    for i in range(len(pairs)):
        a, b = pairs[i, 0], pairs[i, 1]
        while root[a] != a:
            root[a] = root[root[a]]
            a = root[a]
        while root[b] != b:
            root[b] = root[root[b]]
            b = root[b]
        root[max(a, b)] = min(a, b)
    for node in range(count):
        root[node] = root[root[node]]
    return root
