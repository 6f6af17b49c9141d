"""From a mask to ordered chains of skeleton pixels."""

import numpy as np
from numba import njit

# The eight neighbours, anticlockwise from the east. Even entries share a side with the pixel.
_ROWS = np.array([0, -1, -1, -1, 0, 1, 1, 1])
_COLS = np.array([1, 1, 0, -1, -1, -1, 0, 1])


def _removable() -> np.ndarray:
    """Guo and Hall's two thinning passes, as a (2, 256) table over neighbourhoods."""
    x = (np.arange(256)[None, :] >> np.arange(8)[:, None] & 1).astype(bool)
    side, corner = x[0::2], x[1::2]
    next_side = np.roll(side, -1, axis=0)
    simple = (~side & (corner | next_side)).sum(axis=0) == 1
    pairs = np.minimum((side | corner).sum(axis=0), (corner | next_side).sum(axis=0))
    border = simple & (pairs >= 2) & (pairs <= 3)
    first = ~((x[1] | x[2] | ~x[7]) & x[0])
    second = ~((x[5] | x[6] | ~x[3]) & x[4])
    return np.stack([border & first, border & second])


_REMOVABLE = _removable()


@njit(nogil=True, cache=True)
def _neighbours(flat: np.ndarray, pixel: int, steps: np.ndarray) -> int:
    code = 0
    for k in range(8):
        code |= int(flat[pixel + steps[k]] != 0) << k
    return code


@njit(nogil=True, cache=True)
def thin(flat: np.ndarray, width: int, pixels: np.ndarray) -> None:
    """Thin a mask in place. Only pixels beside a change are revisited, so time follows area.

    `flat` is a uint8 (h * w,) image of 0 and 1 with an empty border; `pixels` lists its ones.
    """
    steps = _ROWS * width + _COLS
    queue = pixels.copy()
    doomed = np.empty_like(pixels)
    count = len(queue)
    for pixel in pixels:
        flat[pixel] = 3  # one more than the passes that it has yet to face
    turn = 0
    while count:
        kept = removed = 0
        for i in range(count):
            pixel = queue[i]
            if _REMOVABLE[turn, _neighbours(flat, pixel, steps)]:
                doomed[removed] = pixel
                removed += 1
            else:
                flat[pixel] -= 1
                if flat[pixel] > 1:
                    queue[kept] = pixel
                    kept += 1
        for i in range(removed):
            flat[doomed[i]] = 0
        for i in range(removed):
            for step in steps:
                pixel = doomed[i] + step
                if flat[pixel] == 1:
                    queue[kept] = pixel
                    kept += 1
                if flat[pixel]:
                    flat[pixel] = 3
        count = kept
        turn = 1 - turn


@njit(nogil=True, cache=True)
def trace(flat: np.ndarray, width: int, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Cut a skeleton into chains that run between ends and junctions, both included.

    Arguments are as for `thin`. Returns the chains' pixels, end to end, and the (chains + 1,)
    offsets at which they start. A ring becomes a chain that ends where it began.
    """
    steps = _ROWS * width + _COLS
    links = np.zeros(len(flat), np.uint8)  # one bit for each link not yet walked
    is_node = np.zeros(len(flat), np.bool_)
    total = 0
    for pixel in pixels:
        code = _neighbours(flat, pixel, steps)
        # A diagonal is no link where two straight steps lead to the same pixel.
        sides = code & 0x55
        code &= ~(sides << 1 | sides >> 1 | sides << 7) & 0xFF
        degree = 0
        for k in range(8):
            degree += code >> k & 1
        links[pixel] = code
        is_node[pixel] = degree != 2
        total += degree

    chains = np.empty(total, np.int64)
    starts = np.zeros(total // 2 + 1, np.int64)
    used = count = 0
    for rings in range(2):
        for origin in pixels:
            while links[origin] and (rings or is_node[origin]):
                pixel = origin
                chains[used] = pixel
                used += 1
                while True:
                    k = 0
                    while not links[pixel] >> k & 1:
                        k += 1
                    links[pixel] ^= 1 << k
                    pixel += steps[k]
                    links[pixel] ^= 1 << (k + 4) % 8
                    chains[used] = pixel
                    used += 1
                    if is_node[pixel] or pixel == origin:
                        break
                count += 1
                starts[count] = used
    return chains[:used], starts[: count + 1]


@njit(nogil=True, cache=True)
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
