"""What the report draws, for declared previews and for the folders of release 0.1.0."""

import base64
import json
import re
import sys
import zipfile
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path

import cv2
import fsspec
import h5py
import numpy as np
import pytest
import tifffile
import zarr

from jaxvessel import UsageError, io
from jaxvessel.archive import Column, Output, Task, run_archive
from jaxvessel.report import Layer, Preview, Ring, write_report


def shown(out):
    """The page's text, and the pictures of its first figure."""
    page = Path(write_report(out)).read_text()
    figure = re.search("<figure>.*?</figure>", page)[0]
    jpegs = re.findall('base64,([^"]+)', figure)
    return page, [io.read_image(base64.b64decode(jpeg)).pixels.astype(int) for jpeg in jpegs]


def sharpest_edge(pixels):
    return abs(np.diff(pixels[..., 1].astype(int))).max()


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """Output folders of release 0.1.0. The photograph and the B-scans say "DOE" at the top left.

    The photograph is scikit-image's, by Mikael Häggström (CC0). The other inputs are synthetic.
    """
    root = tmp_path_factory.mktemp("released")
    with zipfile.ZipFile(Path(__file__).with_name("release_0.1.0.zip")) as archive:
        archive.extractall(root)
    memory = fsspec.filesystem("memory")
    for path in (root / "inputs").iterdir():
        memory.pipe_file(f"/format1/{path.name}", path.read_bytes())
    yield root
    memory.rm("/format1", recursive=True)


@pytest.mark.parametrize("kind", ["segment", "segment_measure"])
def test_a_released_folder_of_photographs(released, kind):
    page, (plain, drawn) = shown(released / kind)
    eye = cv2.resize(io.read_image(released / "inputs/eye.jpg").pixels, (720, 720))
    assert "without its input" not in page
    assert sharpest_edge(eye[:30, :80]) > 80 and sharpest_edge(plain[:30, :80]) < 15
    assert abs(plain - eye)[200:520, 200:520].mean() < 3
    bluer = drawn[..., 2] > plain[..., 2] + 80
    assert 0.01 < bluer.mean() < 0.15  # the vessels, or the veins


def test_a_released_folder_of_measured_masks(released):
    _, (plain,) = shown(released / "measure")
    assert sharpest_edge(plain[..., [1, 0]]) > 150


def test_a_released_folder_of_oct_hides_the_name_and_shows_the_choroid(released):
    _, (plain, drawn) = shown(released / "choroid")
    overlay = io.read_image(released / "choroid/overlays/cube.tif.png").pixels
    width = round(len(plain) * overlay.shape[1] / len(overlay))
    overlay = cv2.resize(overlay, (width, len(plain)))
    choroid = abs(drawn - plain).max(-1)[:, :width] > 30
    assert sharpest_edge(overlay[:20, :60]) > 80 and sharpest_edge(plain[:20, :60]) < 15
    assert 0.05 < choroid.mean() < 0.3
    assert abs(plain[:, :width] - overlay)[choroid].mean() < 8
    assert plain.shape[1] > 2 * width and sharpest_edge(plain[:, width + 9 :]) > 80  # the map


def test_a_released_folder_of_neurons(released):
    _, (plain, drawn) = shown(released / "em")
    with h5py.File(released / "inputs/tissue.h5") as file:
        middle = file["raw"][2]
    assert np.corrcoef(plain[10::20, 10::20, 0].ravel(), middle.ravel())[0, 1] > 0.99
    assert drawn.std(-1).mean() > 5 > plain.std(-1).mean()


@dataclass(frozen=True)
class Fixed(Task):
    """Writes the same file for any input."""

    folder: str = "masks"
    suffix: str = ".png"
    content: bytes = b""
    preview: Preview | None = None
    name: str = "fixed"

    def columns(self):
        return [Column("slice", int)]

    def settings(self):
        return {}

    def folder_suffixes(self):
        return (".zarr",)

    def run_files(self):
        return self.preview.run_files() if self.preview else {}

    def start(self, cores):
        return lambda item: Output(
            {"slice": 3}, {f"{self.folder}/{item.name}{self.suffix}": self.content}
        )


@pytest.fixture
def stripes(tmp_path):
    (path := tmp_path / "stripes.png").write_bytes(
        io.encode_png(np.indices((720, 720))[1] // 8 % 2 > 0)
    )
    return path


def test_a_ring_is_drawn_from_columns(stripes, out):
    ring = Ring("slice", "slice", "slice", times=200, colour=(255, 0, 0))
    preview = Preview((Layer("masks"),), sharp="all", rings=(ring,))
    blank = io.encode_png(np.zeros((720, 720), bool))
    run_archive(Fixed(content=blank, preview=preview), stripes, out)
    _, (_, drawn) = shown(out)
    radii = np.hypot(*(np.argwhere(drawn[..., 0] > drawn[..., 2] + 50) - 3).T)
    assert len(radii) > 200 and abs(radii - 300).max() < 4


def test_a_finished_picture_replaces_the_layers_and_is_blurred_like_its_input(stripes, out):
    class Both(Fixed):
        def start(self, cores):
            yellow = io.read_image(stripes).pixels * np.uint8([1, 1, 0])
            mask = np.pad(np.ones((320, 320), bool), 200)
            files = {"masks/a.png": io.encode_png(mask), "overlays/a.png": io.encode_png(yellow)}
            return lambda item: Output({}, files)

    run_archive(Both(preview=Preview((Layer("overlays", "picture"), Layer("masks")))), stripes, out)
    page = Path(write_report(out)).read_text()
    drawn = io.read_image(base64.b64decode(re.findall('base64,([^"]+)', page)[1])).pixels
    assert drawn[..., 2].mean() < 30 and sharpest_edge(drawn[300:400, 300:400]) > 150
    assert sharpest_edge(drawn[:150]) < 15


@pytest.mark.parametrize("name", ["choroid_glare", "choroid", "em", "segment", "this"])
def test_a_tasks_name_decides_nothing(stripes, out, name):
    mask = np.zeros((720, 720), bool)
    mask[300:310, 100:600] = mask[500:510, 100:600] = True
    run_archive(Fixed(content=io.encode_png(mask), name=name), stripes, out)
    _, (plain, drawn) = shown(out)
    assert sharpest_edge(plain[:280]) < 15 and sharpest_edge(plain[390:410, 200:500]) > 200
    assert (drawn[305, 200:500, 0] < 90).all() and (drawn[305, 200:500, 2] > 160).all()
    assert "this" not in sys.modules


def save_stack(path, stack):
    if path.suffix == ".tif":
        tifffile.imwrite(path, stack, photometric="minisblack")
    elif path.name.endswith(".ome.zarr"):
        zarr.save_group(path, s0=stack)
        pyramid = {"axes": list("zyx"), "datasets": [{"path": "s0"}]}
        zarr.open_group(path).attrs["multiscales"] = [pyramid]
    elif path.suffix == ".zarr":
        zarr.save_group(path, raw=stack)
    else:
        with h5py.File(path, "w") as file:
            file["raw"] = stack


@pytest.mark.parametrize("suffix", [".tif", ".h5", ".zarr", ".ome.zarr"])
def test_a_volume_shows_the_chosen_slice_or_says_why_not(tmp_path, out, suffix):
    stack = np.full((5, 40, 40), 1000, np.uint16)
    stack[3, :20] = 3000
    labels = np.zeros(stack.shape, np.uint32)
    labels[3, :, :20] = 70_000
    save_stack(path := tmp_path / f"volume{suffix}", stack)
    tifffile.imwrite(file := BytesIO(), labels, photometric="minisblack")
    preview = Preview(
        (Layer("labels", "regions", (255, 0, 0)),),
        datasets=("missing", "raw"),
        slice_column="slice",
        sharp="all",
    )
    run_archive(Fixed("labels", ".tif", file.getvalue(), preview), path, out)
    corners = np.ix_([100, 600], [100, 600])
    expected = [[[255, 194, 194], [255, 255, 255]], [[61, 0, 0], [0, 0, 0]]]
    np.testing.assert_allclose(shown(out)[1][1][corners], expected, atol=5)

    path.rename(tmp_path / "moved")
    assert "Shown without its input" in shown(out)[0]
    save_stack(path, stack[:, 1:])
    page, (_, drawn) = shown(out)
    assert "changed since the run" in page
    assert drawn[100, 100, 0] > drawn[100, 600, 0] + 30


@pytest.mark.parametrize(
    "text", ["{", "[]", '{"sharp": "none"}', '{"import": "this"}', json.dumps({"layers": [{}]})]
)
def test_a_damaged_preview_is_named(stripes, out, text):
    run_archive(Fixed(), stripes, out)
    (out / "preview.json").write_text(text)
    with pytest.raises(UsageError, match=r"preview\.json is damaged"):
        write_report(out)
