"""The landmarks, the side and gradability, as `--measure` gives them."""

import csv
import math
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
import skimage.data

from jaxvessel import InputError, Measurer, io, load_model, segment_archive, write_summary
from jaxvessel.fundus.frame import read_frame
from jaxvessel.fundus.landmarks.columns import COLUMNS, REASONS
from jaxvessel.fundus.landmarks.network import DISC


def through_aperture(picture, x, y, radius):
    """Return what a narrower camera that is aimed at (x, y) would show."""
    part = cv2.getRectSubPix(picture, (2 * radius, 2 * radius), (x, y))
    return part * cv2.circle(np.zeros_like(part), (radius, radius), radius - 2, (1, 1, 1), -1)


def test_the_landmarks_of_a_left_eye_and_of_its_mirror_image(measurer, photo):
    result, mirrored = measurer(photo), measurer(photo[:, ::-1]).row
    row = result.row
    disc, fovea = ((row[f"{name}_x_px"], row[f"{name}_y_px"]) for name in ("disc", "fovea"))
    assert math.dist(disc, (85, 243)) < 12 and math.dist(fovea, (262, 261)) < 12
    assert row["disc_fovea_distance_px"] == pytest.approx(math.dist(disc, fovea))
    assert row["disc_fovea_distance_um"] == pytest.approx(4760, rel=0.01)
    assert 0 < row["disc_fovea_angle_deg"] == pytest.approx(mirrored["disc_fovea_angle_deg"], abs=2)
    assert (row["laterality"], mirrored["laterality"]) == ("L", "R")
    assert (row["laterality_source"], row["laterality_conflict"]) == ("photograph", False)
    assert (row["centring"], row["gradable"], row["ungradable_reason"]) == ("macula", True, None)
    assert not (result.cup & ~result.disc).any()
    heights = [mask.any(1).sum() for mask in (result.cup, result.disc)]
    assert row["cup_disc_ratio"] == pytest.approx(heights[0] / heights[1])


def test_a_landmark_outside_the_picture_is_not_invented(measurer, photo):
    row = measurer(through_aperture(photo, 95, 243, 95)).row
    assert row["fovea_x_px"] is row["disc_fovea_angle_deg"] is None
    assert "fovea: not found" in row["unmeasured"]
    assert row["centring"] == "disc"
    row = measurer(through_aperture(photo, 320, 261, 170)).row
    assert row["disc_x_px"] is row["cup_disc_ratio"] is None
    assert row["fovea_x_px"] == pytest.approx(262 - 150, abs=12)


def test_glare_does_not_become_the_disc(measurer, photo):
    spot = cv2.circle(np.zeros_like(photo), (380, 200), 34, (255, 240, 200), -1)
    row = measurer(cv2.add(photo, cv2.GaussianBlur(spot, (0, 0), 5))).row
    assert row["disc_x_px"] == pytest.approx(85, abs=12)


def test_a_dicom_side_outranks_the_photograph(measurer, photo):
    vessels = measurer.segmenter(photo)
    row = measurer.measure(replace(vessels, frame=replace(vessels.frame, laterality="R"))).row
    assert [row[f"laterality{end}"] for end in ("", "_source", "_photograph")] == [
        "R",
        "dicom",
        "L",
    ]
    assert row["laterality_conflict"] and "laterality" in row["quality_flags"]


def test_quality_does_not_follow_the_size(measurer, photo):
    for picture in photo, cv2.GaussianBlur(photo, (0, 0), 2.5):
        sizes = [cv2.resize(picture, (px, px), interpolation=cv2.INTER_AREA) for px in (260, 530)]
        small, large = (measurer(each).row["quality"] for each in sizes)
        assert small == pytest.approx(large, abs=0.1)


def test_stray_files_and_ruined_photographs_are_told_apart(photo, tmp_path):
    field = photo.max(-1, keepdims=True) > 20
    pictures = {
        "clear": (photo, "Right eye"),
        "slip": (photo, "1"),
        "dark": (photo // 24, "o.s."),
        "blurred": (cv2.GaussianBlur(photo, (0, 0), 14) * field, ""),
        "overexposed": (cv2.convertScaleAbs(photo, alpha=4, beta=60) * field, ""),
        "motorcycle": (skimage.data.stereo_motorcycle()[0], ""),
    }
    for name, (pixels, _) in pictures.items():
        (tmp_path / f"{name}.png").write_bytes(io.encode_png(pixels))
    lines = [f"{name}.png,{side}" for name, (_, side) in pictures.items()]
    (tmp_path / "list.csv").write_text("\n".join(["path,Laterality", *lines]))
    segment_archive([tmp_path / "list.csv"], tmp_path / "out", measure=True)
    with (tmp_path / "out/results.csv").open() as file:
        rows = {row["input"].removesuffix(".png"): row for row in csv.DictReader(file)}

    for name in "dark", "blurred", "overexposed":
        row = rows[name]
        assert (row["status"], row["gradable"], row["ungradable_reason"]) == ("ok", "false", name)
        assert float(row["quality"]) < 0.2
    assert "no retina found" in rows["motorcycle"]["reason"]
    clear, slip, dark = rows["clear"], rows["slip"], rows["dark"]
    assert clear["gradable"] == "true" and float(clear["quality"]) > 0.9
    assert (clear["laterality"], clear["laterality_conflict"]) == ("R", "true")
    assert (dark["laterality"], dark["laterality_source"]) == ("L", "list")
    assert (slip["laterality_source"], slip["quality_flags"]) == ("photograph", "laterality")
    assert "'1' is not L or R" in slip["unmeasured"]
    assert io.read_mask(tmp_path / "out/cup/clear.png.png").any()


@pytest.mark.parametrize("measure", [False, True])
def test_a_blink_or_a_failed_flash_is_ruined_and_a_page_of_print_is_a_stray(tmp_path, measure):
    noise = np.random.default_rng(0).integers(0, 6, (530, 530, 3), np.uint8)

    def written_on(picture, colour, rows):
        for row in rows:
            cv2.putText(picture, "OD 2024-02-01 Clinic 7", (30, row), 0, 0.6, (colour,) * 3)
        return picture

    pictures = {
        "dark": [0 * noise, noise + 4, written_on(0 * noise, 255, [30])],
        "overexposed": [0 * noise + 255, 235 - noise],
        "not_a_retina": [written_on(0 * noise + 255, 0, range(60, 500, 60)), 0 * noise + 128],
    }
    for code, group in pictures.items():
        (folder := tmp_path / "in" / code).mkdir(parents=True)
        for number, pixels in enumerate(group):
            (folder / f"{number}.png").write_bytes(io.encode_png(pixels))
    run = segment_archive(tmp_path / "in", tmp_path / "out", measure=measure, overlays=True)
    assert run.done == 5 * measure
    assert not any(io.read_mask(path).any() for path in (tmp_path / "out/fov").rglob("*.png"))
    table = write_summary(tmp_path / "out", "folder").table
    assert table["excluded"].to_pylist() == table["folder"].to_pylist() == sorted(pictures)


def test_lines_that_pass_for_vessels_do_not_make_a_retina(measurer):
    motorcycle = through_aperture(skimage.data.stereo_motorcycle()[0], 370, 250, 250)
    vessels = measurer.segmenter.segment_frame(read_frame(motorcycle), refuse=False)
    lines = np.zeros_like(vessels.working)
    lines[::40] = lines[1::40] = 0.6
    vessels = replace(vessels, working=lines * vessels.frame.inside, has_vessels=True)
    row = measurer.measure(vessels).row
    assert (row["gradable"], row["ungradable_reason"], row["quality"]) == (False, "not_a_retina", 0)
    assert row["vessel_fractal_dimension"] is row["laterality"] is None
    with pytest.raises(InputError, match="no retina found"):
        measurer(skimage.data.checkerboard())


def test_a_grey_scan_is_no_ruined_photograph(measurer):
    depth = np.arange(300)[:, None] - 120 - 30 * np.sin(np.arange(500) / 110)
    speckle = np.random.default_rng(0).uniform(0.5, 1, depth.shape)
    scan = ((10 + 200 * np.exp(-((depth / 45) ** 2))) * speckle).astype(np.uint8)
    vessels = measurer.segmenter.segment_frame(read_frame(scan), refuse=False)
    row = measurer.measure(replace(vessels, has_vessels=True)).row
    assert row["ungradable_reason"] == "not_a_retina"


def test_a_model_of_the_disc_alone_gives_the_disc_and_the_shipped_one_the_rest(measurer, photo):
    shipped = load_model("disc")
    head = {name: w[..., [DISC]] for name, w in shipped.weights.items() if name.startswith("head")}
    own = replace(
        shipped,
        architecture=shipped.architecture | {"classes": 1},
        weights=shipped.weights | head,
        about={"target": "disc"},
        threshold=0.9,
        calibration={},
    )
    usual, row = measurer(photo).row, Measurer(disc_model=own)(photo).row
    assert 0.5 < row["disc_diameter_px"] / usual["disc_diameter_px"] < 0.98
    assert row["fovea_x_px"] == pytest.approx(usual["fovea_x_px"], abs=1)
    assert row["gradable"] and row["cup_disc_ratio"]


def test_the_manual_names_every_column_and_reason():
    text = (Path(__file__).parents[3] / "docs/landmarks.md").read_text()
    assert [
        name for name in [*(c.name for c in COLUMNS), *REASONS] if f"`{name}`" not in text
    ] == []
