"""The commonest kind of TIFF photograph, read without tifffile.

tifffile holds the interpreter lock for longer over a header than all else does over a small
photograph, which caps how many one process can feed to an accelerator.
"""

import struct

import numpy as np

from jaxvessel.io.pixels import MAX_PIXELS, Decoded

_BYTE_ORDERS = {b"II*\0": "<", b"MM\0*": ">"}
_INTEGERS = {3: "H", 4: "I"}  # by a tag's type
_WIDTH, _HEIGHT, _BITS, _COMPRESSION, _PHOTOMETRIC = 256, 257, 258, 259, 262
_OFFSETS, _CHANNELS, _ROWS_PER_STRIP, _COUNTS, _PREDICTOR = 273, 277, 278, 279, 317
_NEEDED = {_BITS, _COMPRESSION, _PHOTOMETRIC, _OFFSETS, _CHANNELS, _COUNTS}
# The only value that each may have: LZW, subfile type, fill order, orientation and planar layout.
_FIXED = {_COMPRESSION: (5,), 254: (0,), 266: (1,), 274: (1,), 284: (1,)}
_READ = _NEEDED | _FIXED.keys() | {_WIDTH, _HEIGHT, _ROWS_PER_STRIP, _PREDICTOR}
# Names, dates, the size in print and the colour profile, which do not bear on the pixels.
_IGNORED = {269, 271, 272, 282, 283, 296, 305, 306, 315, 33432, 34675}


def decode_plain_tiff(data: bytes) -> Decoded | None:
    """Decode one upright page of 8-bit grey or RGB in LZW strips, with no other tags that matter.

    Returns None for every other file, damaged ones too, which is then for `decode_tiff` to judge.
    """
    try:
        tags = _read_tags(data)
        (width,), (height,), (rows_per_strip,) = tags[_WIDTH], tags[_HEIGHT], tags[_ROWS_PER_STRIP]
        (predictor,) = tags.get(_PREDICTOR, (1,))
    except (KeyError, ValueError, struct.error):
        return None
    offsets, counts, bits = tags[_OFFSETS], tags[_COUNTS], tags[_BITS]
    if not (
        (tags[_PHOTOMETRIC], tags[_CHANNELS], bits) in (((1,), (1,), (8,)), ((2,), (3,), (8, 8, 8)))
        and predictor in (1, 2)
        and 0 < width * height <= MAX_PIXELS
        and len(offsets) == len(counts) > 0
        and data[offsets[0] : offsets[0] + 1] == b"\x80"  # not libtiff's bit order before 1992
    ):
        return None
    starts, sizes = np.array((offsets, counts), np.int64)
    if (starts + sizes).max() > len(data):
        return None
    from jaxvessel_kernels.lzw import decode_lzw_strips

    layout = (height, width, len(bits)), min(rows_per_strip, height), predictor == 2
    samples = decode_lzw_strips(np.frombuffer(data, np.uint8), starts, sizes, *layout)
    return None if samples is None else Decoded(samples[None], (height, width))


def _read_tags(data: bytes) -> dict[int, tuple[int, ...]]:
    """Return the values of the tags that are read, or raise if the file is not of this kind."""
    order = _BYTE_ORDERS[data[:4]]
    (start,) = struct.unpack_from(f"{order}I", data, 4)
    (entries,) = struct.unpack_from(f"{order}H", data, start)
    end = start + 2 + 12 * entries
    if data[end : end + 4] != bytes(4) or data[128:132] == b"DICM":
        raise ValueError("it has a second page, or is a DICOM file with a TIFF preamble")
    tags: dict[int, tuple[int, ...]] = {}
    for place in range(start + 2, end, 12):
        code, kind, count, offset = struct.unpack_from(f"{order}HHII", data, place)
        if code in _IGNORED:
            continue
        if code in tags or code not in _READ:
            raise ValueError("it has a tag that may change what the pixels mean")
        inline = count <= (2 if kind == 3 else 1)
        layout = f"{order}{count}{_INTEGERS[kind]}"
        tags[code] = values = struct.unpack_from(layout, data, place + 8 if inline else offset)
        if values != _FIXED.get(code, values):
            raise ValueError("it is stored in another way")
    if not tags.keys() >= _NEEDED:
        raise ValueError("it lacks a tag")
    return tags
