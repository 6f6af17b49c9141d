"""Compresses runs straight into the zlib stream of a PNG (RFC 1950 and 1951).

A compressor would spend most of its time finding the runs again, in a picture that first had to
be drawn. Here time follows the number of runs. One Huffman code, made for such pictures, serves
them all, and a match only ever repeats the byte before it.
"""

import heapq
import itertools
from functools import cache

import numpy as np

from jaxvessel_kernels.jit import at, inlined, kernel

_END, _LONGEST = 256, 258  # the symbol that ends a block, and the longest match
# For each symbol from 257 on: how many extra bits follow it, and the shortest match that it means.
_EXTRA_BITS = [0] * 8 + [n for n in range(1, 6) for _ in range(4)] + [0]
_SHORTEST = [3 + sum(2**n for n in _EXTRA_BITS[:i]) for i in range(28)] + [_LONGEST]
_ADLER = 65521


def deflate_runs(runs: np.ndarray, shape: tuple[int, int], bits: int) -> bytes:
    """Return the zlib stream of a picture's unfiltered scanlines, at 1, 2, 4 or 8 bits a pixel.

    The runs are as in `runs`, and in reading order.
    """
    stride = 1 + (shape[1] * bits + 7) // 8
    header, literals, repeats = _tables(bits)
    # A run adds at most four stretches of equal bytes, of a literal and a rest: under 48 bits each.
    out = np.empty(len(header) + 24 * len(runs) + shape[0] * stride // 32 + 64, np.uint8)
    return out[: _deflate(runs, shape[0], stride, bits, header, literals, repeats, out)].tobytes()


def _code_lengths(weights: list[int]) -> list[int]:
    """Huffman's. The weights here are close enough for none to pass deflate's 15 bits."""
    lengths = [0] * len(weights)
    heap = sorted((weight, [symbol]) for symbol, weight in enumerate(weights))
    while len(heap) > 1:
        (one, first), (other, second) = heapq.heappop(heap), heapq.heappop(heap)
        for symbol in first + second:
            lengths[symbol] += 1
        heapq.heappush(heap, (one + other, first + second))
    return lengths


def _reversed(code: int, length: int) -> int:
    return int(f"{code:0{length}b}"[::-1], 2)


@cache
def _tables(bits: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The stream's start, the literals and the end, and the matches by their length.

    Each entry is a bit string and its length, as `_put` takes them.
    """
    # A byte is likely if it holds one value, with zeros on no more than its two sides.
    kinds = []
    for byte in range(1, 256):
        pixels = [byte >> shift & 2**bits - 1 for shift in range(0, 8, bits)]
        edges = sum(a != b for a, b in itertools.pairwise(pixels))
        kinds.append(min(edges, 3) if len(set(pixels) - {0}) == 1 else 3)
    weights = [2000, *((800, 2400, 800, 0)[kind] // kinds.count(kind) + 1 for kind in kinds)]
    weights += [1, *28 * [80], 300]
    lengths, codes, code, before = _code_lengths(weights), {}, 0, 0
    for length, symbol in sorted((length, symbol) for symbol, length in enumerate(lengths)):
        code, before = code << length - before, length
        codes[symbol] = _reversed(code, length), length
        code += 1
    repeats = {}
    for symbol, (shortest, extra) in enumerate(zip(_SHORTEST, _EXTRA_BITS, strict=True), _END + 1):
        code, length = codes[symbol]
        for more in range(2**extra):  # one more zero bit says "from the byte before"
            repeats[shortest + more] = code | more << length, length + extra + 1
    # zlib's two bytes; a last block with its own code, 286 symbols and two distances; and the code
    # for their lengths, which gives four bits to each from 0 to 15.
    header = [(0x0178, 16), (5, 3), (29, 5), (1, 5), (15, 4), *3 * [(0, 3)], *16 * [(4, 3)]]
    header += [(_reversed(length, 4), 4) for length in [*lengths, 1, 1]]
    literals = [codes[symbol] for symbol in range(_END + 1)]
    matches = [repeats.get(length, (0, 0)) for length in range(_LONGEST + 1)]
    return np.array(header), np.array(literals), np.array(matches)


@inlined
def _put(
    out: np.ndarray, stream: tuple[int, int, int], code: int, length: int
) -> tuple[int, int, int]:
    """Add up to 31 bits to a stream: its bytes so far, the bits that wait, and their number."""
    size, waiting, count = stream
    waiting, count = waiting | code << count, count + length
    for k in range(4):
        out[at(size + k)] = waiting >> 8 * k
    return size + (count >> 3), waiting >> (count & ~7), count & 7


@inlined
def _repeat(
    out: np.ndarray,
    stream: tuple[int, int, int],
    literals: np.ndarray,
    repeats: np.ndarray,
    byte: int,
    times: int,
) -> tuple[int, int, int]:
    code, length = literals[at(byte), 0], literals[at(byte), 1]
    stream = _put(out, stream, code * (times > 0), length * (times > 0))
    rest = max(times - 1, 0)
    while rest > _LONGEST:
        stream = _put(out, stream, repeats[_LONGEST, 0], repeats[_LONGEST, 1])
        rest -= _LONGEST
    literal = rest if rest < 3 else 0  # a match is at least three bytes long
    code = (code | code << length) & (1 << literal * length) - 1
    return _put(out, stream, code | repeats[at(rest), 0], literal * length + repeats[at(rest), 1])


@kernel
def _deflate(
    runs: np.ndarray,
    height: int,
    stride: int,
    bits: int,
    header: np.ndarray,
    literals: np.ndarray,
    repeats: np.ndarray,
    out: np.ndarray,
) -> int:
    zero = np.int64(0)  # for a literal, the functions above would be compiled again
    stream, total = (zero, zero, zero), height * stride
    for i in range(len(header)):
        stream = _put(out, stream, header[i, 0], header[i, 1])
    place = byte = 0  # all before `place` is written, and later runs may add to its `byte`
    low, high = 1, total  # Adler's sums. A byte counts in `high` once, and for each byte after it.
    for i in range(len(runs)):
        row, fill = 8 * (runs[i, 0] * stride + 1), runs[i, 3] * (255 // (2**bits - 1))
        first, last = row + runs[i, 1] * bits, row + runs[i, 2] * bits - 1
        head, tail = 255 >> (first & 7), 255 << (7 - (last & 7)) & 255  # of its end bytes
        between = (last >> 3) - (first >> 3) - 1
        if first >> 3 > place:
            low, high = low + byte, high + byte * (total - place)
            if byte:
                stream = _put(out, stream, literals[at(byte), 0], literals[at(byte), 1])
            stream = _repeat(
                out, stream, literals, repeats, zero, (first >> 3) - place - (byte > 0)
            )
            place, byte = first >> 3, 0
        if between >= 0:
            byte |= fill & head
            counted = between * (2 * (total - place) - between - 1) // 2
            low, high = low + byte + fill * between, high + byte * (total - place) + fill * counted
            stream = _put(out, stream, literals[at(byte), 0], literals[at(byte), 1])
            stream = _repeat(out, stream, literals, repeats, fill, between)
            place, byte, head = last >> 3, 0, 255
        byte |= fill & head & tail
    low, high = low + byte, high + byte * (total - place)
    stream = _put(out, stream, literals[byte, 0], literals[byte, 1])
    stream = _repeat(out, stream, literals, repeats, zero, total - place - 1)
    stream = _put(out, stream, literals[_END, 0], literals[_END, 1])
    stream = _put(out, stream, zero, -stream[2] & 7)
    for half in (high % _ADLER, low % _ADLER):
        stream = _put(out, stream, half >> 8 | (half & 255) << 8, zero + 16)
    return stream[0]
