"""Inputs that the benchmarks make for themselves, and that nothing was tuned to."""

from pathlib import Path

import cv2
import numpy as np


def photograph() -> np.ndarray:
    """The sample photograph, in BGR, at a size common in population studies, with sensor noise."""
    from jaxvessel.fundus.demo import sample_photograph

    pixels = np.pad(
        np.asarray(cv2.imread(str(sample_photograph()))), [(62, 63), (318, 319), (0, 0)]
    )
    return np.clip(pixels + np.random.default_rng(0).normal(0, 2, pixels.shape), 0, 255).astype(
        "u1"
    )


def write_photograph(path: Path) -> None:
    if path.suffix != ".dcm":
        cv2.imwrite(str(path), photograph())
        return
    import pydicom

    dataset = pydicom.Dataset()
    dataset.SOPClassUID = pydicom.uid.OphthalmicPhotography8BitImageStorage
    dataset.set_pixel_data(photograph()[..., ::-1].copy(), "RGB", 8)
    dataset.save_as(path, enforce_file_format=True)


def write_mask(path: Path) -> None:
    """The photograph's vessels, model-labelled. Good for timing only."""
    from jaxvessel import io, segment_batch

    path.write_bytes(io.encode_png(segment_batch([photograph()[..., ::-1]])[0].mask))


def write_scan(path: Path) -> None:
    from jaxvessel.choroid import make_phantom

    cv2.imwrite(str(path), make_phantom().pixels[0])


def write_volume(path: Path) -> None:
    """Cells around random seeds, with dark membranes, as 64 x 128 x 128 raw voxels."""
    import h5py
    from scipy import ndimage
    from scipy.spatial import KDTree

    random, shape = np.random.default_rng(0), (64, 128, 128)
    voxels = np.indices(shape).reshape(3, -1).T
    nearest, second = KDTree(random.random((60, 3)) * shape).query(voxels, 2)[0].T
    raw = 170 - 110 * np.exp(-(((second - nearest) / 3) ** 2)).reshape(shape)
    with h5py.File(path, "w") as file:
        file["raw"] = ndimage.gaussian_filter(raw + random.normal(0, 25, shape), 0.6).astype("u1")
