"""PNG encoding."""

import struct
import zlib
from collections.abc import Sequence

import cv2
import numpy as np


def encode_png(pixels: np.ndarray, palette: Sequence[Sequence[int]] | None = None) -> bytes:
    """Encode bool (h, w) as a 1-bit PNG, uint8 (h, w) or (h, w, 1) as grey, (h, w, 3) as RGB.

    With a `palette` of up to 256 RGB colours, uint8 (h, w) holds indices into it.
    """
    if palette is not None:
        return _encode_indexed(pixels, palette)
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    if pixels.dtype == bool and pixels.ndim == 2:
        # Three times as fast as libpng, which packs the bits one at a time.
        return _assemble(np.packbits(pixels, axis=1), pixels.shape[1], 1)
    if pixels.dtype != np.uint8 or pixels.ndim < 2 or pixels.shape[2:] not in ((), (3,)):
        raise ValueError(f"expected a mask, uint8 grey or RGB, not {pixels.dtype} {pixels.shape}")
    if pixels.ndim == 3:
        pixels = cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR)
    return cv2.imencode(".png", pixels)[1].tobytes()


def _encode_indexed(indices: np.ndarray, palette: Sequence[Sequence[int]]) -> bytes:
    if indices.dtype != np.uint8 or indices.ndim != 2 or not indices.max() < len(palette) <= 256:
        raise ValueError("expected uint8 (h, w) indices into a palette of up to 256 colours")
    colours, width = np.array(palette, np.uint8).tobytes(), indices.shape[1]
    if len(palette) > 4:
        return _assemble(indices, width, 8, colours)
    # One multiplication gathers the 2-bit indices of four bytes into the top byte of their word.
    words = cv2.copyMakeBorder(indices, 0, 0, 0, -width % 4, cv2.BORDER_CONSTANT).view("<u4")
    words *= 0x40100401
    return _assemble(words.view(np.uint8)[:, 3::4], width, 2, colours)


def _assemble(packed: np.ndarray, width: int, bits: int, colours: bytes = b"") -> bytes:
    height = len(packed)
    rows = np.zeros((height, 1 + packed.shape[1]), np.uint8)  # Column 0 says "no filter".
    rows[:, 1:] = packed
    deflate = zlib.compressobj(1, strategy=zlib.Z_RLE)
    return b"".join(
        [
            b"\x89PNG\r\n\x1a\n",
            _chunk(
                b"IHDR", struct.pack(">IIBBBBB", width, height, bits, 3 if colours else 0, 0, 0, 0)
            ),
            _chunk(b"PLTE", colours) if colours else b"",
            _chunk(b"IDAT", deflate.compress(rows.data) + deflate.flush()),
            _chunk(b"IEND", b""),
        ]
    )


def _chunk(kind: bytes, body: bytes) -> bytes:
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
