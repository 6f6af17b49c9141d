import gc
import sys

import cv2
import numpy as np
import pytest

from jaxvessel import io


@pytest.mark.parametrize("suffix", [".tif", ".png", ".jpg", ".bmp", ".webp"])
def test_a_files_bytes_are_let_go_without_waiting_for_the_garbage_collector(suffix):
    content = cv2.imencode(suffix, np.full((40, 50, 3), 90, np.uint8))[1].tobytes()
    io.read_image(content)  # the first call may compile, and leave garbage of its own
    gc.collect()
    gc.disable()
    try:
        before = sys.getrefcount(content)
        io.read_image(content)
        assert sys.getrefcount(content) == before
    finally:
        gc.enable()
