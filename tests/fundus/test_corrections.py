"""A study of one photograph, whose pictures are corrected."""

import re
import shutil
from io import BytesIO
from pathlib import Path

import cv2
import numpy as np
import PIL.Image
import pytest
import skimage.data

import jaxvessel
from jaxvessel import InputError, io, segment_archive, write_summary
from jaxvessel.archive import read_results
from jaxvessel.fundus.corrections import corrections
from jaxvessel.fundus.frame import read_frame

ROOT = Path(__file__).parents[2]
PHOTO = cv2.resize(skimage.data.retina(), (800, 800), interpolation=cv2.INTER_AREA)
FOLDERS = ("masks", "av", "disc", "cup")


def measure(root):
    return segment_archive(root / "list.csv", root / "out", measure=True, overlays=True)


def result(root):
    return next(read_results(root / "out"))


def pixels_of(png):
    return np.array(PIL.Image.open(BytesIO(png)).convert("RGB"))


def saved(pixels, mode="RGB", kind="PNG", **options):
    PIL.Image.fromarray(pixels).convert(mode).save(file := BytesIO(), kind, **options)
    return file.getvalue()


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    root = tmp_path_factory.mktemp("measured")
    (root / "a.png").write_bytes(io.encode_png(PHOTO))
    (root / "list.csv").write_text("path,participant,visit,pixel_size_um\na.png,007,1,16\n")
    assert measure(root).done == 1
    return root


@pytest.fixture(scope="module")
def own(measured):
    return {folder: (measured / f"out/{folder}/a.png.png").read_bytes() for folder in FOLDERS}


@pytest.fixture(scope="module")
def frame():
    return read_frame(PHOTO, name="a.png")


@pytest.fixture
def root(measured, tmp_path):
    return Path(shutil.copytree(measured, tmp_path / "study"))


def test_edits_are_measured_marked_and_kept(root, own):
    def edit(folder, png):
        (root / f"out/{folder}/a.png.png").write_bytes(png)
        assert (measure(root).done, measure(root).done) == (1, 0)
        assert (root / f"out/{folder}/a.png.png").read_bytes() == png
        return result(root).row

    before = result(root).row
    assert edit("masks", saved(pixels_of(own["masks"]), "RGBA")) == before
    overlay = (root / "out/overlays/a.png.png").read_bytes()
    swapped = edit("av", saved(pixels_of(own["av"])[..., ::-1]))
    assert (before["corrected"], swapped["corrected"]) == (False, True)
    assert swapped["artery_length_px"] == pytest.approx(before["vein_length_px"], rel=1e-3)
    assert swapped["vein_calibre_um"] == pytest.approx(before["artery_calibre_um"], rel=0.03)
    assert swapped["vessel_length_px"] == before["vessel_length_px"]
    assert (root / "out/overlays/a.png.png").read_bytes() != overlay

    disc, cup = (
        cv2.circle(0 * PHOTO, (150, 370), r, (255,) * 3, -1, cv2.LINE_AA) for r in (60, 24)
    )
    (root / "out/cup/a.png.png").write_bytes(saved(cup))
    half = pixels_of(own["masks"]) * (np.arange(800) < 400)[:, None, None]
    (root / "out/masks/a.png.png").write_bytes(saved(half, "L"))
    row = edit("disc", saved(disc))
    assert (row["disc_x_px"], row["disc_y_px"]) == pytest.approx((150, 370), abs=0.5)
    assert row["disc_diameter_um"] == pytest.approx(16 * 121, rel=0.015)
    assert row["cup_disc_ratio"] == pytest.approx(0.4, abs=0.02)
    assert row["artery_length_px"] == swapped["artery_length_px"]
    assert row["vessel_share"] / before["vessel_share"] == pytest.approx(
        half.sum() / pixels_of(own["masks"]).sum(), rel=0.01
    )
    assert (row["quality"], row["gradable"]) == (before["quality"], before["gradable"])
    assert row["vessel_density"] < 0.7 * before["vessel_density"]
    assert result(root).fields["participant"] == "007"
    assert "1 photograph was corrected" in write_summary(root / "out", "participant").methods

    (root / "out/av/a.png.png").write_bytes(saved(PHOTO[:9, :7]))
    assert "av/a.png.png: it is 7x9 pixels" in measure(root).first_failures[0][1]
    summary = write_summary(root / "out", "participant")
    assert summary.table["excluded"].to_pylist() == ["bad_correction"]
    for folder in FOLDERS:
        (root / f"out/{folder}/a.png.png").unlink()
    assert measure(root).done == 1 and result(root).row == before


def test_a_corrected_eye_runs_each_network_no_more_often_than_another(root, own, monkeypatch):
    calls, predict = [], jaxvessel.Engine.predict
    monkeypatch.setattr(jaxvessel.Engine, "predict", lambda *a: calls.append(a[0]) or predict(*a))
    (root / "out/av/a.png.png").unlink()
    measure(root)
    usual = list(calls)
    (root / "out/av/a.png.png").write_bytes(saved(pixels_of(own["av"])[..., ::-1]))
    measure(root)
    assert result(root).row["corrected"] and usual and calls == 2 * usual


def erased_softly(rgb):
    """The background is white, and all but transparent."""
    lit = rgb.any(axis=2, keepdims=True)
    return saved(np.dstack([np.where(lit, rgb, 255), np.where(lit, 255, 9)]).astype("u1"), "RGBA")


@pytest.mark.parametrize("folder", FOLDERS)
@pytest.mark.parametrize(
    "save",
    [
        lambda rgb: saved(rgb, "RGBA"),
        lambda rgb: saved(rgb, "P"),
        lambda rgb: saved(rgb, kind="TIFF"),
        lambda rgb: saved(rgb // 2),
        lambda rgb: cv2.imencode(".png", rgb[..., ::-1] * np.uint16(257))[1].tobytes(),
        erased_softly,
    ],
    ids=["rgba", "palette", "tiff", "dim", "16-bit", "soft eraser"],
)
def test_saving_in_another_form_is_no_correction(frame, own, folder, save):
    assert corrections(frame, {folder: save(pixels_of(own[folder]))}, own) == {}


def test_a_soft_brush_in_an_editors_own_red_draws_an_artery(frame, own):
    stroke = cv2.line(0 * PHOTO, (300, 400), (500, 400), (237, 28, 36), 8)
    av = corrections(frame, {"av": saved(cv2.GaussianBlur(stroke, (0, 0), 1.5))}, own)["edited"][
        "av"
    ]
    assert set(np.unique(av)) == {0, 1} and av[:, 400].sum() == stroke[:, 400].any(1).sum()


def spots(*places):
    picture = 0 * PHOTO
    for x, radius in places:
        cv2.circle(picture, (x, 370), radius, (255,) * 3, -1)
    return saved(picture)


@pytest.mark.parametrize(
    "folder, make, cause",
    [
        ("av", lambda av: saved(np.maximum(av, PHOTO)), "hide the photograph"),
        ("av", lambda av: saved(av, "L"), "no colours"),
        ("masks", lambda mask: saved(~mask), "most of it is not black"),
        ("masks", lambda mask: b"gimp xcf v011", "not an image"),
        ("disc", lambda _: spots((150, 60), (500, 40)), "2 separate regions"),
        ("disc", lambda _: spots((150, 5)), "too small"),
        ("cup", lambda _: spots((500, 20)), "not lie within the disc"),
    ],
)
def test_what_cannot_be_meant_is_refused(frame, own, folder, make, cause):
    with pytest.raises(InputError, match=f"{folder}/a.png.png: .*{cause}"):
        corrections(frame, {folder: make(pixels_of(own[folder]))}, own)


def test_the_overlay_marks_what_the_row_says(measured, own):
    row = result(measured).row
    overlay = io.read_image(measured / "out/overlays/a.png.png").pixels.astype(int)
    red, _, blue = np.moveaxis(overlay, -1, 0)
    av = pixels_of(own["av"])
    assert (
        np.median((red - blue)[av[..., 0] > 0]) > 150 < 50 + np.median((blue - red)[av[..., 2] > 0])
    )

    def brightest(x, y):
        return overlay[round(y) - 2 : round(y) + 3, round(x) - 2 : round(x) + 3].min(2).max()

    x, y, radius = row["disc_x_px"], row["disc_y_px"], row["disc_diameter_px"] / 2
    assert all(brightest(x + n * radius, y) > 160 for n in (2, 3, 5))
    assert brightest(x + 4 * radius, y) < 130
    assert brightest(row["fovea_x_px"] + 0.02 * row["fov_diameter_px"], row["fovea_y_px"]) > 160
    rows, columns = np.nonzero((overlay == (0, 255, 255)).all(2))
    assert len(rows) > 100 and np.hypot(rows - y, columns - x).max() < 3.2 * radius
    assert av[rows, columns].any(1).mean() > 0.9


def test_the_manual_keeps_identifiers_and_the_methods_tell_of_this_run(root, monkeypatch):
    monkeypatch.chdir(root)
    load, summarise = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/studies.md").read_text(), re.S
    )
    exec(summarise + load, names := {})
    assert [names[table]["participant"][0] for table in ("frame", "table")] == ["007", "007"]
    for fact in (
        f'"av" (a U-Net, SHA-256 {jaxvessel.load_model("av").checksum[:12]})',
        "Revised formulas for summarizing",
    ):
        assert fact in names["summary"].methods
    assert f"\nversion: {jaxvessel.__version__}\n" in (ROOT / "CITATION.cff").read_text()
