"""The short way through a TIFF file gives what the long way gives, or declines."""

from io import BytesIO

import numpy as np
import pytest
import tifffile

from jaxvessel.io.decode_errors import Unreadable, decoding
from jaxvessel.io.plain_tiff import decode_plain_tiff
from jaxvessel.io.tiff import decode_tiff
from tests.fuzzing import mutations

RGB = np.random.default_rng(0).integers(0, 9, (11, 7, 3), np.uint8)


def tiff(pixels=RGB, **options):
    photometric = "rgb" if pixels.shape[-1] in (3, 4) else "minisblack"
    usual = {"compression": "lzw", "metadata": None, "photometric": photometric, "rowsperstrip": 4}
    tifffile.imwrite(file := BytesIO(), pixels, **usual | options)
    return file.getvalue()


@pytest.mark.parametrize("pixels", [RGB, RGB[..., 0]])
@pytest.mark.parametrize(
    "options", [{}, {"byteorder": ">"}, {"predictor": True}, {"rowsperstrip": 11}]
)
def test_plain_files_are_read(pixels, options):
    decoded = decode_plain_tiff(tiff(pixels, **options))
    np.testing.assert_array_equal(decoded.samples[0], np.atleast_3d(pixels))


@pytest.mark.parametrize(
    "data",
    [
        tiff(np.stack([RGB, RGB])),
        tiff(RGB.astype(np.uint16)),
        tiff(RGB.astype(np.int8)),
        tiff(np.dstack([RGB, RGB[..., 0]])),
        tiff(RGB[..., 0], photometric="miniswhite"),
        tiff(description="ImageJ=1.11a"),
        tiff(extratags=[(274, 3, 1, 6)]),
        tiff(subfiletype=1),
        tiff(tile=(16, 16)),
        tiff(compression="zlib"),
        tiff()[:-9],
    ],
    ids=range(11),
)
def test_all_others_are_declined(data):
    assert decode_plain_tiff(data) is None


def test_a_damaged_file_never_gives_other_pixels_than_tifffiles_header_would():
    compared = 0
    for data in mutations(tiff(), 400):
        if decoded := decode_plain_tiff(data):
            try:
                with decoding("TIFF"):
                    expected = decode_tiff(data, all_frames=False)
            except Unreadable:
                continue  # as for damage to a tag that is never needed
            np.testing.assert_array_equal(decoded.samples, expected.samples)
            compared += 1
    assert compared > 10
