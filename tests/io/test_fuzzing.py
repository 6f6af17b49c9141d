"""Damaged files are read or refused, and the LZW kernel stays within its arrays."""

import ctypes
import mmap
from contextlib import suppress

import imagecodecs
import numpy as np
import pytest
from pydicom import uid

from jaxvessel import InputError
from jaxvessel.io import read_image, read_stack
from jaxvessel_kernels import lzw
from tests.fuzzing import mutations, rounds
from tests.io.files import GREYS, LOSSLESS, LOSSY, RGB, dicom

NAME = "Doe^Jane"
PATIENT = {"PatientName": NAME, "PixelSpacing": [0.01, 0.01], "ImageLaterality": "L"}
SMALL = np.ascontiguousarray(RGB[40:52, 40:56])
FRAMES = {
    uid.JPEGBaseline8Bit: imagecodecs.jpeg8_encode(SMALL),
    uid.JPEGLosslessSV1: imagecodecs.jpeg8_encode(SMALL, lossless=True, outcolorspace="RGB"),
    uid.JPEGLSLossless: imagecodecs.jpegls_encode(SMALL),
    uid.JPEG2000Lossless: imagecodecs.jpeg2k_encode(SMALL, level=0, codecformat="j2k"),
    uid.RLELossless: None,
    None: None,
}
FILES = {
    **LOSSLESS,
    **LOSSY,
    **{f"grey {name}": data for name, data in GREYS.items()},
    **{f"dicom {s}": dicom(SMALL, syntax=s, frame=f, **PATIENT) for s, f in FRAMES.items()},
}


@pytest.mark.parametrize("name", FILES)
def test_a_damaged_image_is_read_or_refused(name, monkeypatch, caplog):
    monkeypatch.setattr(
        "jaxvessel.io.pixels.MAX_PIXELS", 10**6
    )  # Keeps a false size from taking seconds
    for n, data in enumerate(mutations(FILES[name], 16, seed=name)):
        try:
            pixels = read_stack(data).pixels[0] if n % 4 == 0 else read_image(data).pixels
        except InputError as error:
            assert "Jane" not in str(error)
        else:
            assert pixels.dtype == np.uint8 and pixels.size and pixels.shape[2:] in [(1,), (3,)]
    assert "Jane" not in caplog.text


def guarded(size, at_end):
    """A uint8 array that ends, or starts, at a page which any access crashes on."""
    page = mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, (size // page + 3) * page), np.uint8)
    for guard in memory[:page], memory[-page:]:
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard.ctypes.data), page, 0) == 0
    return memory[-page - size : -page] if at_end else memory[page : page + size]


def decode_between_guards(strip, size, at_end):
    """Run the kernel itself on one strip, with arrays of exactly the sizes that it asks for."""
    data, out = guarded(len(strip) + lzw._PADDING, at_end), guarded(256 + size + lzw._SLACK, at_end)
    data[: len(strip)], out[:256] = np.frombuffer(strip, np.uint8), np.arange(256)
    decoded = lzw._decode(data, np.array([0]), np.array([len(strip)]), size, size, out)
    return out[256 : 256 + size].tobytes() if decoded else None


def packed(codes):
    """A strip of these codes after a clear, each as wide as the table then calls for."""
    widths = (min(12, (258 + n).bit_length()) for n in range(len(codes)))
    bits = "100000000" + "".join(f"{c:0{w}b}" for c, w in zip(codes, widths, strict=True))
    return np.packbits(np.frombuffer(bits.encode(), np.uint8) & 1).tobytes()


@pytest.mark.parametrize("levels", [1, 2, 16, 256])
def test_damaged_lzw_is_refused_or_decodes_as_in_imagecodecs(levels):
    clean = np.random.default_rng(levels).integers(0, levels, 12_000, np.uint8).tobytes()
    compared = 0
    for n, strip in enumerate(mutations(imagecodecs.lzw_encode(clean), 300, seed=levels)):
        size = len(clean) >> n % 3
        if ours := decode_between_guards(strip, size, at_end=n % 4):
            with suppress(imagecodecs.LzwError):
                # Unpadded, imagecodecs can misread a code in the strip's last bytes.
                assert imagecodecs.lzw_decode(strip + bytes(8), out=size) == ours
                compared += 1
    assert compared > rounds(300) / 10


def test_the_longest_lzw_strings_and_a_table_that_is_never_cleared():
    # Each code is the one being defined, so the strings grow until the table is full.
    codes = [7, *range(258, 4096)]
    full = sum(range(len(codes) + 1))
    strip = packed(codes + [4095] * 20)
    for size in full + 1, full + 20 * len(codes):  # The first leaves most of a string over.
        assert decode_between_guards(strip, size, at_end=True) == b"\7" * size
    assert decode_between_guards(strip, size + 1, at_end=True) is None
    noise = np.random.default_rng(0).integers(0, 256, 20_000, np.uint8)
    assert decode_between_guards(packed(noise), len(noise), at_end=True) == noise.tobytes()


@pytest.mark.parametrize(
    ("offset", "count"), [(-1, 9), (0, -1), (0, 100), (99, 1), (2**63 - 1, 2), (1, 2**63 - 1)]
)
def test_an_lzw_strip_outside_the_file_is_refused(offset, count):
    data = np.frombuffer(imagecodecs.lzw_encode(b"abc"), np.uint8)
    strips = np.array([offset]), np.array([count])
    assert lzw.decode_lzw_strips(data, *strips, (1, 1, 3), 1, False) is None
