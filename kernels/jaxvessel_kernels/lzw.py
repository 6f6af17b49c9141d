"""TIFF's LZW, decoded for a whole image in one call without the GIL."""

import numpy as np
from numba import njit

from jaxvessel_kernels.simd import pointer

_CLEAR, _END, _CODES = 256, 257, 4096
_SLACK = _CODES + 8  # The longest string, and the overrun of a copy by words
_PADDING = 3  # A code is cut from the four bytes that start with its first


def decode_lzw_strips(
    data: np.ndarray,
    offsets: np.ndarray,
    counts: np.ndarray,
    shape: tuple[int, int, int],
    rows_per_strip: int,
    differenced: bool,
) -> np.ndarray:
    """Decode strips of 8-bit samples to uint8 `shape` = (height, width, channels).

    `data` is the file as uint8, and strip i is its `counts[i]` bytes from `offsets[i]` (int64).
    `differenced` undoes the horizontal predictor. Raises ValueError on a damaged strip.
    """
    height, width, channels = shape
    if not len(offsets) == len(counts) == -(-height // rows_per_strip):
        raise ValueError("the strips do not cover the image")
    size = height * width * channels
    # With the 256 literals in front of the output, every code is a copy of earlier bytes.
    out = np.empty(256 + size + _SLACK, np.uint8)
    out[:256] = np.arange(256)
    padded = np.concatenate([data, np.zeros(_PADDING, np.uint8)])
    bad = _decode(padded, offsets, counts, rows_per_strip * width * channels, size, out)
    if bad >= 0:
        raise ValueError(f"LZW strip {bad} does not decode")
    pixels = out[256 : 256 + size].reshape(height, width * channels)
    if differenced:
        _accumulate(pixels, channels)
    return pixels.reshape(shape)


@njit(nogil=True, cache=True)
def _decode(
    data: np.ndarray,
    offsets: np.ndarray,
    counts: np.ndarray,
    strip_size: int,
    size: int,
    out: np.ndarray,
) -> int:
    """Fill `out`, and return the first bad strip or -1."""
    u = np.uint64  # Unsigned indices spare the test for negative ones.
    # A code's string is where it was last written: no chain of prefixes to walk.
    starts = np.arange(_CODES + 2).astype(np.uint32)  # Narrow, to stay in the first cache
    lengths = np.ones(_CODES + 2, np.uint16)
    source, target = data.ctypes.data, out.ctypes.data
    file_size = len(data) - _PADDING
    for strip in range(len(offsets)):
        if offsets[strip] < 0 or counts[strip] < 0 or counts[strip] > file_size - offsets[strip]:
            return strip
        bit, last_bit = 8 * offsets[strip], 8 * (offsets[strip] + counts[strip])
        at = 256 + strip * strip_size
        end = min(at + strip_size, 256 + size)
        newest, code_bits = _END, 9
        while at < end:
            # A run of codes of one width, so that the loop over them has little to check.
            newest = min(newest, _CODES)
            run = min(max((1 << code_bits) - 1 - newest, 1), (last_bit - bit) // code_bits)
            if run == 0:
                return strip
            for _ in range(run):
                quad = pointer(source + (bit >> 3), np.uint32)[0]
                code = np.int64(np.uint32(_swap(quad) << (bit & 7))) >> (32 - code_bits)
                bit += code_bits
                if code >> 1 == _CLEAR >> 1 or code > newest:
                    if code != _CLEAR:
                        return strip
                    newest, code_bits = _END, 9
                    break
                start, length = np.int64(starts[u(code)]), np.int64(lengths[u(code)])
                pointer(target + at, u)[0] = pointer(target + start, u)[0]
                if length > 8:
                    for done in range(8, length, 8):
                        pointer(target + at + done, u)[0] = pointer(target + start + done, u)[0]
                if code == newest:  # Its last byte is the first one just written.
                    out[u(at + length - 1)] = out[u(at)]
                newest += 1
                starts[u(newest)], lengths[u(newest)] = at, length + 1
                at += int(length)
                if at >= end:
                    break
            if newest + 1 == 1 << code_bits and code_bits < 12:
                code_bits += 1
    return -1


@njit(forceinline=True)
def _swap(quad: int) -> np.uint32:
    """Four bytes in the other order. LLVM makes this one instruction."""
    w = np.uint32
    return w(quad << 24 | quad << 8 & 0xFF0000 | quad >> 8 & 0xFF00 | quad >> 24)


@njit(nogil=True, cache=True)
def _accumulate(rows: np.ndarray, channels: int) -> None:
    for row in rows:
        for channel in range(channels):
            total = 0
            for i in range(channel, len(row), channels):
                total += row[np.uint64(i)]
                row[np.uint64(i)] = total & 255
