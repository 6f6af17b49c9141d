"""PNG encoding."""

import struct
import zlib

import cv2
import numpy as np


def encode_png(pixels: np.ndarray) -> bytes:
    """Encode bool (h, w) as a 1-bit PNG, uint8 (h, w) or (h, w, 1) as grey, (h, w, 3) as RGB."""
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    if pixels.dtype == bool and pixels.ndim == 2:
        return _encode_mask(pixels)
    if pixels.dtype != np.uint8 or pixels.ndim < 2 or pixels.shape[2:] not in ((), (3,)):
        raise ValueError(f"expected a mask, uint8 grey or RGB, not {pixels.dtype} {pixels.shape}")
    if pixels.ndim == 3:
        pixels = cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR)
    return cv2.imencode(".png", pixels)[1].tobytes()


def _encode_mask(mask: np.ndarray) -> bytes:
    # Three times as fast as libpng, which packs the bits one at a time.
    height, width = mask.shape
    rows = np.zeros((height, 1 + (width + 7) // 8), np.uint8)  # Column 0 says "no filter".
    rows[:, 1:] = np.packbits(mask, axis=1)
    deflate = zlib.compressobj(1, strategy=zlib.Z_RLE)
    return b"".join(
        [
            b"\x89PNG\r\n\x1a\n",
            _chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 1, 0, 0, 0, 0)),
            _chunk(b"IDAT", deflate.compress(rows.data) + deflate.flush()),
            _chunk(b"IEND", b""),
        ]
    )


def _chunk(kind: bytes, body: bytes) -> bytes:
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
