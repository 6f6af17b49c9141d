"""TIFF's LZW, decoded for a whole image in one call without the GIL."""

import numpy as np
from numba import njit

_CLEAR, _END, _CODES = 256, 257, 4096
_SLACK = _CODES + 8  # The longest string, and the overrun of a copy by words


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
    words = np.ndarray((len(out) - 7,), np.uint64, out, strides=(1,))  # One at every byte
    bad = _decode(data, offsets, counts, rows_per_strip * width * channels, size, out, words)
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
    words: np.ndarray,
) -> int:
    """Fill `out`, and return the first bad strip or -1."""
    u = np.uint64  # Unsigned indices spare the test for negative ones.
    # A code's string is where it was last written: no chain of prefixes to walk.
    starts = np.arange(_CODES + 1).astype(np.uint32)  # Narrow, to stay in the first cache
    lengths = np.ones(_CODES + 1, np.uint16)
    last = len(data) - 1
    for strip in range(len(offsets)):
        if offsets[strip] < 0 or counts[strip] < 0 or counts[strip] > len(data) - offsets[strip]:
            return strip
        bit, last_bit = 8 * offsets[strip], 8 * (offsets[strip] + counts[strip])
        at = 256 + strip * strip_size
        end = min(at + strip_size, 256 + size)
        newest, code_bits = _END, 9
        while at < end:
            if bit + code_bits > last_bit:
                return strip
            byte = bit >> 3
            window = (
                np.int64(data[u(byte)]) << 16
                | np.int64(data[u(byte + 1)]) << 8
                | np.int64(data[u(min(byte + 2, last))])
            )
            code = window >> (24 - code_bits - (bit & 7)) & ((1 << code_bits) - 1)
            bit += code_bits
            if code == _CLEAR:
                newest, code_bits = _END, 9
                continue
            if code == _END or code > newest:
                return strip
            start, length = np.int64(starts[u(code)]), np.int64(lengths[u(code)])
            words[u(at)] = words[u(start)]
            done = 8
            while done < length:
                words[u(at + done)] = words[u(start + done)]
                done += 8
            if code == newest:  # Its last byte is the first one just written.
                out[u(at + length - 1)] = out[u(at)]
            if newest < _CODES:
                newest += 1
                starts[u(newest)], lengths[u(newest)] = at, length + 1
                if newest + 1 == 1 << code_bits and code_bits < 12:
                    code_bits += 1
            at += int(length)
    return -1


@njit(nogil=True, cache=True)
def _accumulate(rows: np.ndarray, channels: int) -> None:
    for row in rows:
        for channel in range(channels):
            total = 0
            for i in range(channel, len(row), channels):
                total += row[np.uint64(i)]
                row[np.uint64(i)] = total & 255
