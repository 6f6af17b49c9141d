import cv2
import numpy as np
import pytest

from jaxvessel_kernels.enlarge import enlarge


@pytest.mark.parametrize("seed", range(8))
def test_equals_opencv_and_cutting_equals_comparing(seed):
    random = np.random.default_rng(seed)
    values = random.random(random.integers(1, 30, 2), np.float32) ** 3
    top, left, height, width = (int(n) for n in random.integers(5, 90, 4))
    shape = (top + height - seed % 3, left + width - seed % 2)  # the box may overhang
    expected = np.zeros((top + height, left + width), np.float32)
    expected[top:, left:] = cv2.resize(values, (width, height))

    smooth, mask = np.zeros(shape, np.float32), np.zeros(shape, bool)
    enlarge(values, (top, left, height, width), smooth, np.float32(0))
    enlarge(values, (top, left, height, width), mask, np.float32(0.3))

    np.testing.assert_allclose(smooth, expected[: shape[0], : shape[1]], atol=1e-5)
    np.testing.assert_array_equal(mask, smooth >= np.float32(0.3))
