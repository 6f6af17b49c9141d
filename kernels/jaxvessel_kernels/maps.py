"""Passes over a photograph's float32 maps, each of which would take NumPy or OpenCV several."""

from functools import lru_cache

import numpy as np

from jaxvessel_kernels.jit import at, kernel


def resize(maps: np.ndarray, inside: np.ndarray) -> np.ndarray:
    """Return (h, w, channels) probabilities at the size of bool `inside`, and zero outside it.

    A reduction averages over areas and an enlargement is bilinear.
    """
    (height, width), channels = inside.shape, maps.shape[2]
    reduces = max(height, width) < max(maps.shape[:2])
    rows = _taps(maps.shape[0], height, reduces)
    columns = _taps(maps.shape[1], width, reduces)
    # The length of a tuple is known to the compiler, which then unrolls the loop over it.
    taps, each_channel = (0,) * columns[1].shape[1], (0,) * channels
    flat = np.ascontiguousarray(maps, np.float32).reshape(len(maps), -1)
    # The pass along the rows is the slow one, so it is made where there are fewer of them.
    if reduces:
        flat = _resize_rows(_resize_columns(flat, *rows), *columns, taps, each_channel)
    else:
        flat = _resize_columns(_resize_rows(flat, *columns, taps, each_channel), *rows)
    _confine(flat, inside, each_channel)
    return flat.reshape(height, width, channels)


@lru_cache(64)
def _taps(source: int, target: int, area: bool) -> tuple[np.ndarray, np.ndarray]:
    """For each target pixel, the first source pixel that it draws on, and (n, taps) weights."""
    edges = np.arange(target + 1) * source / target
    low, high = edges[:-1], edges[1:]
    if not area:  # bilinear weights are the overlaps with one pixel round the centre
        low = np.clip((low + high) / 2 - 0.5, 0, source - 1)
        high = low + 1
    taps = min(int(np.ceil(source / target)) + 1 if area else 2, source)
    first = np.minimum(low.astype(np.int64), source - taps)
    pixels = first[:, None] + np.arange(taps)
    overlaps = (np.minimum(high[:, None], pixels + 1) - np.maximum(low[:, None], pixels)).clip(0)
    weights = (overlaps / overlaps.sum(1, keepdims=True)).astype(np.float32)
    return first, weights


@kernel
def _resize_columns(source: np.ndarray, firsts: np.ndarray, weights: np.ndarray) -> np.ndarray:
    out = np.empty((len(firsts), source.shape[1]), np.float32)
    for y in range(len(out)):
        line = out[y]
        line[:] = 0
        for k in range(weights.shape[1]):
            row, weight = source[firsts[y] + k], weights[y, k]
            for x in range(len(line)):
                line[x] += weight * row[x]
    return out


@kernel
def _resize_rows(
    source: np.ndarray,
    firsts: np.ndarray,
    weights: np.ndarray,
    taps: tuple[int, ...],
    channels: tuple[int, ...],
) -> np.ndarray:
    out, flat = np.empty((len(source), len(firsts) * len(channels)), np.float32), weights.ravel()
    for y in range(len(out)):
        line, row = out[y], source[y]
        for x in range(len(firsts)):
            for c in range(len(channels)):
                total = np.float32(0)
                for k in range(len(taps)):
                    total += (
                        flat[at(len(taps) * x + k)] * row[at(len(channels) * (firsts[x] + k) + c)]
                    )
                line[at(len(channels) * x + c)] = total
    return out


@kernel
def _confine(maps: np.ndarray, inside: np.ndarray, channels: tuple[int, ...]) -> None:
    flat, mask = maps.ravel(), inside.ravel()
    for i in range(len(mask)):
        for c in range(len(channels)):
            place = at(len(channels) * i + c)
            flat[place] = min(flat[place], np.float32(mask[i]))


@kernel
def sums(values: np.ndarray, mask: np.ndarray) -> tuple[float, float]:
    """The sum of float32 (h, w) `values` where the bool mask is true, and their whole sum."""
    within, whole = np.zeros(values.shape[1]), np.zeros(values.shape[1])
    for y in range(len(values)):
        for x in range(values.shape[1]):
            within[x] += values[y, x] * np.float32(mask[y, x])
            whole[x] += values[y, x]
    return within.sum(), whole.sum()


@kernel
def blend(vessels: np.ndarray, av: np.ndarray, share: float, shift: float) -> np.ndarray:
    """`share` of (h, w) `vessels`, the rest of the chance of either of (h, w, 2), and `shift`."""
    out = np.empty_like(vessels)
    flat, first, pairs = out.ravel(), vessels.ravel(), av.ravel()
    own, rest, offset = np.float32(share), np.float32(1 - share), np.float32(shift)
    for i in range(len(flat)):
        either = min(pairs[at(2 * i)] + pairs[at(2 * i + 1)], np.float32(1))
        flat[i] = first[i] * own + (either * rest + offset)
    return out
