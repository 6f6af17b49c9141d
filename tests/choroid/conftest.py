import struct

import numpy as np
import pytest

from jaxvessel.choroid import make_phantom


@pytest.fixture(scope="session")
def line():
    """Nearly every test shares this size, as each new one takes seconds to compile."""
    return make_phantom(280, seed=1)


@pytest.fixture(scope="session")
def raster():
    return make_phantom(280, shape=(13, 496, 384), spacing_um=(3.87, 23, 520), seed=2)


@pytest.fixture(scope="session")
def vol_bytes():
    def build(pixels, spacing_um=(3.87, 11.5, 60), kind=3, eye=b"OS", lines=None):
        count, rows, columns = pixels.shape
        axial, lateral, between = np.array(spacing_um) / 1000
        if lines is None:  # From the bottom up, as the scanner goes
            lines = [(1, 8 - i * between, 7, 8 - i * between) for i in range(count)]
        header = bytearray(2048 + 16)
        sizes = columns, count, rows, lateral, between, axial, 4, 4
        struct.pack_into("<12s3i3d2i", header, 0, b"HSF-OCT-103", *sizes)
        struct.pack_into("<4s8x2i", header, 84, eye, kind, 256)
        struct.pack_into("11s", header, 140, b"PATIENT-123")
        return bytes(header) + b"".join(
            struct.pack("<16x4d208x", *ends) + ((scan / 255) ** 4).astype("<f4").tobytes()
            for scan, ends in zip(pixels, lines, strict=True)
        )

    return build
