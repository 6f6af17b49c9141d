"""Every feature, by every interface, on one input, on an archive, and on ten times that archive.

    python -m bench.features [--only segment choroid ...] [--ray]

The inputs are made here. Times include start-up, with warm caches.
"""

import argparse
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from bench.harness import apart, command, machine, print_table, seconds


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


@dataclass(frozen=True)
class Feature:
    """A command's words, the same thing as a library call, and its inputs."""

    words: str
    count: int
    call: str = "segment_archive"
    options: dict[str, Any] = field(default_factory=dict)
    suffix: str = ".jpg"
    write: Callable[[Path], None] = write_photograph


FEATURES = [
    Feature("segment", 40),
    Feature("segment --model accurate", 6, options={"model": "accurate"}),
    Feature("segment --model som", 40, options={"model": "som"}),
    Feature("segment --model liskowski --stride 5", 2, options={"model": "liskowski", "stride": 5}),
    Feature("segment --measure", 12, options={"measure": True}),
    Feature(
        "segment --probabilities --overlays", 12, options={"probabilities": True, "overlays": True}
    ),
    Feature(
        "choroid --spacing-um 3.87 11.5",
        40,
        "choroid_archive",
        {"spacing_um": (3.87, 11.5)},
        ".png",
        write_scan,
    ),
    Feature(
        "em segment --model fibsem", 1, "segment_volumes", {"model": "fibsem"}, ".h5", write_volume
    ),
]
FORMATS = [".jpg", ".png", ".tif", ".bmp", ".webp", ".jp2", ".ppm", ".dcm"]


def archive(feature: Feature, count: int, scratch: str) -> Path:
    sample = Path(scratch, feature.write.__name__ + feature.suffix)
    if not sample.exists():
        apart(feature.write, sample)
    folder = Path(tempfile.mkdtemp(dir=scratch))
    for number in range(count):
        os.link(sample, folder / f"{number}{feature.suffix}")
    return folder


def library_seconds(feature: Feature, one: Path, many: Path, scratch: str) -> float:
    """The call's second use in a process."""
    import jaxvessel

    for folder in (one, many):
        out = tempfile.mkdtemp(dir=scratch)
        elapsed = seconds(getattr(jaxvessel, feature.call), [folder], out=out, **feature.options)
    return elapsed


def run(feature: Feature, folder: Path, scratch: str, *more: str) -> tuple[float, float]:
    shutil.rmtree(out := Path(scratch, "out"), ignore_errors=True)
    return command(*feature.words.split(), "-o", out, folder, "--quiet", *more)


def feature_rows(features: list[Feature], ray: bool, scratch: str) -> Iterator[list[object]]:
    for feature in features:
        one, usual, large = (
            archive(feature, n, scratch) for n in (1, feature.count, 10 * feature.count)
        )
        library = apart(library_seconds, feature, one, usual, scratch)  # this also warms the caches
        on_ray = run(feature, usual, scratch, "--ray=local")[0] if ray else "not run"
        times = [run(feature, folder, scratch)[0] for folder in (one, usual)]
        yield [
            f"`{feature.words}`",
            feature.count,
            *times,
            library,
            on_ray,
            *run(feature, large, scratch),
        ]


def format_rows(scratch: str) -> Iterator[list[object]]:
    from jaxvessel.fundus.frame import read_frame

    cv2.setNumThreads(1)
    for suffix in FORMATS:
        (path,) = archive(Feature("", 1, suffix=suffix), 1, scratch).iterdir()
        best_s = min(seconds(read_frame, path) for _ in range(3))
        yield [f"`{suffix}`", path.stat().st_size / 1e6, 1e3 * best_s]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="words of the commands to time")
    parser.add_argument("--ray", action="store_true", help="also time `--ray local`")
    args = parser.parse_args()
    features = [f for f in FEATURES if any(word in f.words for word in args.only)]
    print(machine(), end="\n\n")
    with tempfile.TemporaryDirectory() as scratch:
        header = ["Seconds", "N", "1 input", "N inputs", "N, library", "N, Ray", "10 N", "Peak MB"]
        print_table(header, feature_rows(features, args.ray, scratch))
        print_table(["Format", "MB", "Reading and framing, ms"], format_rows(scratch))
    print(f"`jaxvessel --help` takes {min(command('--help')[0] for _ in range(5)):.2f} s.")


if __name__ == "__main__":
    main()
