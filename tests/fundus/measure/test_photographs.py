"""Classes, quality and `segment --measure`."""

import csv
import re
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
from skimage.data import retina

from jaxvessel import Measurer, UsageError, io, measure_masks, metrics
from jaxvessel.cli import main
from jaxvessel.fundus.index import read_index
from jaxvessel.fundus.measure import MASK_COLUMNS, read_av
from jaxvessel.fundus.measure.classes import classify, confidence
from jaxvessel.fundus.measure.columns import PER_REGION, QUALITY, SUMMARY
from jaxvessel.fundus.measure.disc import Disc
from jaxvessel.fundus.measure.graph import build_graph
from tests.fundus.measure import shapes

MANUAL = Path(__file__).parents[3] / "docs" / "measurements.md"


@pytest.fixture(scope="module")
def measurer():
    return Measurer()


@pytest.fixture(scope="module")
def photograph():
    return retina()


@pytest.fixture(scope="module")
def result(measurer, photograph):
    return measurer(photograph)


def straight(degrees, width, shift=0):
    points = shapes.place(shapes.line(400).points + np.array([shift, 0]), degrees, 512)
    return shapes.stroke(points, width, (512, 512))


def classes_of(artery, vein, wrong=False):
    soft = (artery | vein) * np.uint8(255)
    evidence = [np.float32(0.05 + 0.9 * mask) for mask in (artery, vein)]
    evidence = np.where(wrong, evidence[::-1], evidence)
    return classify(build_graph(soft, 1.0), soft, np.dstack(evidence)) * (artery | vein)


def test_avr_confidence_weighs_zone_b_vessels_by_their_area():
    artery, vein = straight(0, 6), straight(90, 12)
    masks = {"artery": artery, "vein": vein}
    graphs = {kind: build_graph(mask * np.uint8(255), 1.0) for kind, mask in masks.items()}
    av = np.where(vein[..., None], [0.4, 0.4], [0.9, 0.0])
    av[np.hypot(*(np.indices(vein.shape) - 256)) > 130] = 0.5  # beyond zone B
    found = confidence(graphs, av, Disc(256, 256, 40, None))
    assert found == pytest.approx((6 * 1 + 12 * 0.5) / 18, abs=0.02)


@pytest.mark.parametrize("degrees", [35, 60, 90])
def test_vessels_keep_one_class_and_share_their_crossing(degrees):
    artery, vein = straight(10, 8), straight(10 + degrees, 10)
    wrong = np.zeros((512, 512), bool)
    wrong[:, 100:140] = wrong[330:350] = True
    classes = classes_of(artery, vein, wrong)
    far = np.hypot(*(np.indices(wrong.shape) - 256)) > 25
    assert np.array_equal(classes[far], (artery + 2 * vein)[far])
    assert classes[256, 256] == 3
    row = measure_masks(artery=classes & 1, vein=classes >> 1)
    assert row["artery_bifurcations"] == row["vein_bifurcations"] == 0
    assert row["artery_length_px"] == pytest.approx(400, rel=0.03)


def test_an_artery_and_a_vein_that_touch_stay_apart():
    artery, vein = straight(20, 8, -4), straight(20, 8, 4)
    classes = classes_of(artery, vein)
    assert metrics.confusion(classes == 1, artery).dice > 0.95
    assert metrics.confusion(classes == 2, vein).dice > 0.95


def test_the_pictures_agree_with_the_mask_and_the_row(result, photograph):
    assert result.av.shape == result.disc.shape == result.fov.shape == photograph.shape[:2]
    assert metrics.confusion(result.artery | result.vein, result.vessels.mask).dice > 0.85
    assert not result.av[~result.fov].any()
    rows, cols = np.nonzero(result.disc)
    assert result.row["disc_x_px"] == pytest.approx(cols.mean(), abs=0.5)
    assert result.row["disc_y_px"] == pytest.approx(rows.mean(), abs=0.5)
    assert result.row["quality_flags"] == ""


def test_position_and_lengths_are_in_the_inputs_pixels(measurer, photograph, result):
    larger = np.pad(cv2.resize(photograph, None, fx=1.5, fy=1.5), [(40, 0), (300, 0), (0, 0)])
    row = measurer(larger).row
    assert row["disc_x_px"] == pytest.approx(1.5 * result.row["disc_x_px"] + 300, abs=6)
    for name in ("disc_diameter_px", "vessel_calibre_px", "vessel_length_px"):
        assert row[name] == pytest.approx(1.5 * result.row[name], rel=0.05)
    assert row["quality"] == pytest.approx(result.row["quality"], abs=0.03)


def test_quality_falls_with_blur_darkness_and_shadow(measurer, photograph):
    small = cv2.resize(photograph, (560, 560), interpolation=cv2.INTER_AREA)
    veiled = small.copy()
    veiled[:280] = cv2.GaussianBlur(small, (0, 0), 20)[:280]
    clean = measurer(small).row["quality"]
    for flag, series in [
        ("blurred", [cv2.GaussianBlur(small, (0, 0), sigma) for sigma in (1, 2, 3)]),
        ("exposure", [cv2.convertScaleAbs(small, alpha=gain) for gain in (0.7, 0.4, 0.2)]),
        ("obscured", [veiled]),
    ]:
        rows = [measurer(each).row for each in series]
        assert (np.diff([clean, *(row["quality"] for row in rows)]) < 0).all()
        assert flag in rows[-1]["quality_flags"]


def test_a_photograph_without_a_disc_has_no_zones(measurer, photograph):
    row = measurer(photograph[300:1100, 500:1200]).row
    assert row["disc_x_px"] is row["avr"] is row["vessel_density_zone_b"] is None
    assert "disc not found" in row["unmeasured"]
    assert row["vessel_calibre_px"] > 0


def test_a_model_in_the_wrong_role_is_refused():
    with pytest.raises(UsageError, match="finds 'disc', not av"):
        Measurer(av_model="disc")


def test_segment_measure_then_measure_its_pictures(photograph, result, tmp_path):
    (tmp_path / "eye.png").write_bytes(io.encode_png(photograph))
    (tmp_path / "list.csv").write_text("path,pixel_size_um\neye.png,9\n")
    out, again = tmp_path / "out", tmp_path / "again"
    arguments = ["segment", str(tmp_path / "list.csv"), "-o", str(out)]
    assert main([*arguments, "--pixel-size-um", "8"]) == 2
    assert main([*arguments, "--measure"]) == 0
    assert main([*arguments, "--measure", "--pixel-size-um", "8"]) == 2
    assert main(["measure", str(out), "-o", str(again)]) == 0
    first, second = (
        next(csv.DictReader((folder / "results.csv").read_text().splitlines()))
        for folder in (out, again)
    )
    calibre = result.row["vein_calibre_px"]
    assert float(first["vein_calibre_um"]) == pytest.approx(9 * calibre, rel=1e-4)
    differ = ("unmeasured", "fov_diameter_px")
    for name in [column.name for column in MASK_COLUMNS if column.name not in differ]:
        assert second[name] == first[name], name
    artery, vein, _ = read_av(out / "av" / "eye.png.png")
    assert np.array_equal(artery, result.artery)
    assert np.array_equal(vein, result.vein)


def test_a_dicom_pixel_size_is_used_only_if_plausible(measurer, photograph):
    vessels = measurer.segmenter(photograph[::2, ::2])
    good, bad = (
        measurer.measure(replace(vessels, frame=replace(vessels.frame, pixel_size_um=size))).row
        for size in (18.0, 1000.0)
    )
    assert (good["um_per_px"], good["pixel_size_source"]) == (18, "dicom")
    assert bad["vein_calibre_um"] is None
    assert bad["vein_calibre_px"] == good["vein_calibre_px"]
    assert "dicom pixel size of 1000 um is implausible" in bad["unmeasured"]


def test_against_experts_on_test_photographs(measurer, data_dir):
    rows = read_index(data_dir / "fundus" / "index.csv")
    scores = []
    for row in [r for r in rows if (r.dataset, r.split) == ("HRF", "test")]:
        result, (artery, vein, _) = measurer(row.image), read_av(row.av)
        pairs = [
            (result.artery, artery),
            (result.vein, vein),
            (result.disc, io.read_mask(row.disc)),
        ]
        scores.append([metrics.confusion(*pair, ~(artery & vein)).dice for pair in pairs])
    assert (np.mean(scores, axis=0) > [0.74, 0.78, 0.92]).all()


def test_the_manual_names_every_column_and_its_example_runs():
    text = MANUAL.read_text()
    for name in [q.name() for q in SUMMARY + QUALITY] + [q.stem for q in PER_REGION]:
        assert f"`{name}`" in text
    scope = {}
    exec(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1], scope)
    assert scope["result"].row["pixel_size_source"] == "disc"
    assert scope["row"]["vein_calibre_px"] > 0
