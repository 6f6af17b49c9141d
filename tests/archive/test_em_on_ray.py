"""An EM volume's blocks on real Ray. It lives here for the fixtures that keep Ray on loopback."""

import sys

import h5py
import numpy as np

from jaxvessel.em import segment_volume


def test_blocks_on_ray_give_the_labels_of_the_whole_volume(tmp_path, out, run):
    rng = np.random.default_rng(0)
    fragments = np.arange(1, 513, dtype=np.uint32).reshape(8, 8, 8).repeat(3, 0).repeat(3, 2)
    volume = {"fragments": fragments, "boundary": rng.integers(0, 256, fragments.shape, np.uint8)}
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update(volume)
    options = ["--model", "mean", "--block", "10", "--ray", "local", "--workers", "1"]
    run(
        [sys.executable, "-m", "jaxvessel", "em", "segment", tmp_path / "a.h5", "-o", out, *options]
    )
    expected = segment_volume(volume, "mean")
    assert 1 < expected.segment_count < 400
    with h5py.File(out / "segments/a.h5.h5") as file:
        np.testing.assert_array_equal(file["segments"], expected.segments)
