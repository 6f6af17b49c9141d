"""PNG encoding."""

import struct
import zlib
from collections.abc import Sequence

import cv2
import numpy as np

Palette = Sequence[Sequence[int]]

_GREY, _INDEXED = 0, 3  # PNG's colour types


def encode_png(pixels: np.ndarray, palette: Palette | None = None) -> bytes:
    """Encode bool (h, w) as a 1-bit PNG, uint8 (h, w) or (h, w, 1) as grey, (h, w, 3) as RGB.

    With a `palette` of up to 256 RGB colours, uint8 (h, w) holds indices into it.

    >>> encode_png(np.eye(4, dtype=bool))[1:4]
    b'PNG'
    """
    if palette is not None:
        if pixels.dtype != np.uint8 or pixels.ndim != 2 or not pixels.max() < len(palette) <= 256:
            raise ValueError("expected uint8 (h, w) indices into a palette of up to 256 colours")
        return _assemble(_deflate(pixels), pixels.shape, 8, palette)
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    if pixels.dtype == bool and pixels.ndim == 2:
        # Three times as fast as libpng, which packs the bits one at a time.
        return _assemble(_deflate(np.packbits(pixels, axis=1)), pixels.shape, 1)
    if pixels.dtype != np.uint8 or pixels.ndim < 2 or pixels.shape[2:] not in ((), (3,)):
        raise ValueError(f"expected a mask, uint8 grey or RGB, not {pixels.dtype} {pixels.shape}")
    if pixels.ndim == 3:
        pixels = cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR)
    return cv2.imencode(".png", pixels)[1].tobytes()


def encode_runs_png(
    runs: np.ndarray, shape: tuple[int, int], palette: Palette | None = None
) -> bytes:
    """Encode a mask, or indices into a palette, without making an array of its pixels.

    Args:
        runs: int32 (n, 4): row, first column, the column after the last, and value. They must
            lie within the picture, in reading order. The rest of it is 0.
        shape: The picture's (height, width).
        palette: Up to 256 RGB colours. Without one, the values are 1 and the picture is a mask.

    Example:
        >>> from jaxvessel.io import read_mask
        >>> read_mask(encode_runs_png(np.array([[0, 1, 3, 1]], np.int32), (1, 4))).tolist()
        [[False, True, True, False]]
    """
    from jaxvessel_kernels.deflate_runs import deflate_runs

    bits = next(bits for bits in (1, 2, 4, 8) if palette is None or len(palette) <= 2**bits)
    return _assemble(deflate_runs(runs, shape, bits), shape, bits, palette)


def _deflate(rows: np.ndarray) -> bytes:
    lines = np.zeros((len(rows), 1 + rows.shape[1]), np.uint8)  # Column 0 says "no filter".
    lines[:, 1:] = rows
    deflate = zlib.compressobj(1, strategy=zlib.Z_RLE)
    return deflate.compress(lines.data) + deflate.flush()


def _assemble(
    stream: bytes, shape: tuple[int, ...], bits: int, palette: Palette | None = None
) -> bytes:
    kind = _GREY if palette is None else _INDEXED
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", shape[1], shape[0], bits, kind, 0, 0, 0),
        **({} if palette is None else {b"PLTE": np.array(palette, np.uint8).tobytes()}),
        b"IDAT": stream,
        b"IEND": b"",
    }
    parts = [b"\x89PNG\r\n\x1a\n"]
    for name, body in chunks.items():
        checksum = zlib.crc32(body, zlib.crc32(name))
        parts += [struct.pack(">I", len(body)), name, body, struct.pack(">I", checksum)]
    return b"".join(parts)
