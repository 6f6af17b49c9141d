"""A drawn eye through `measure_masks` and `jaxvessel measure`."""

import csv
import re

import cv2
import numpy as np
import pytest

from jaxvessel import InputError, UsageError, io, measure_masks
from jaxvessel.cli import main
from jaxvessel.fundus.measure import MASK_COLUMNS, knudtson
from jaxvessel.fundus.measure.disc import find_disc
from jaxvessel.fundus.measure.pixel_size import Scale
from tests.fundus.measure import shapes

CRAE, CRVE = 15.1527, 25.3024


@pytest.fixture(scope="module")
def eye():
    return shapes.eye()


def picture(eye):
    artery, vein = eye["artery"], eye["vein"]
    return np.dstack([artery & ~vein, artery & vein, vein & ~artery]) * np.uint8(255)


def test_knudtson_test_values():
    assert round(knudtson([100] * 6, "artery"), 3) == 174.843
    assert round(knudtson([100] * 6, "vein"), 3) == 213.761
    assert round(knudtson([110, 60, 5, 90, 70, 80, 100], "artery"), 3) == 151.527
    assert round(knudtson([80, 90, 100, 120, 140, 160], "vein"), 3) == 253.024
    with pytest.raises(ValueError, match="at least 6"):
        knudtson([100] * 5, "vein")


@pytest.mark.parametrize(("side", "degrees"), [(700, 21), (1024, 7), (1500, 112)])
def test_a_drawn_eye(side, degrees):
    eye, zoom = shapes.eye(side, degrees), side / 1024
    row = measure_masks(**eye, pixel_size_um=12 / zoom)
    assert list(row) == [column.name for column in MASK_COLUMNS]
    assert row["unmeasured"] == ""
    assert all(re.match("blur_|.*_reason", name) for name, value in row.items() if value is None)
    assert row["width_source"] == "mask"
    assert row["crae_big3_px"] == pytest.approx(14.0903 * zoom, rel=0.01)
    for suffix in ("", "_zone_c"):
        assert row[f"crae{suffix}_px"] == pytest.approx(CRAE * zoom, rel=0.01)
        assert row[f"crve{suffix}_um"] == pytest.approx(CRVE * 12, rel=0.01)
        assert row[f"avr{suffix}"] == pytest.approx(CRAE / CRVE, abs=0.006)
    assert row["crae_vessels"] == row["crve_vessels"] == 6
    assert (row["disc_x_px"], row["disc_y_px"]) == pytest.approx((side / 2, side / 2), abs=0.1)
    radius = 0.07 * side
    assert row["disc_diameter_px"] == pytest.approx(2 * radius, rel=0.01)
    assert row["artery_length_zone_b_px"] == pytest.approx(6 * radius, rel=0.02)
    assert row["vein_length_zone_c_px"] == pytest.approx(18 * radius, rel=0.02)
    covered = sum(shapes.VEIN_WIDTHS) * zoom / (5 * np.pi * radius)
    assert row["vein_density_zone_b"] == pytest.approx(covered, rel=0.02)
    assert row["artery_density"] == eye["artery"].sum() / eye["fov"].sum()
    assert row["artery_fractal_dimension_zone_b"] == pytest.approx(1, abs=0.1)


def test_a_black_surround_never_counts_as_retina(eye):
    row = measure_masks(eye["vein"])
    assert row["vessel_density"] is None and "densities: " in row["unmeasured"]
    grid = (np.indices((300, 300)) % 50 < 3).any(0)
    assert measure_masks(grid)["vessel_density"] == pytest.approx(grid.mean())


def test_microns_follow_the_power_of_length():
    curve = shapes.wave(400, 20, 6)
    mask = shapes.stroke(shapes.place(curve.points, 10, 512), 5, (512, 512))
    row = measure_masks(mask, pixel_size_um=20)
    assert row["vessel_calibre_um"] == pytest.approx(row["vessel_calibre_px"] * 20)
    assert row["vessel_grisan_per_um"] == pytest.approx(row["vessel_grisan_per_px"] / 20)
    curvature = row["vessel_squared_curvature_per_px2"]
    assert row["vessel_squared_curvature_per_um2"] == pytest.approx(curvature / 400)


def test_gaps_twigs_and_crossings_leave_the_avr_alone(eye):
    artery, vein = eye["artery"].copy(), eye["vein"].astype(np.uint8)
    rows, cols = np.indices(artery.shape)
    artery[(abs(np.hypot(rows - 512, cols - 512) - 180) < 4) & (cols > 512)] = False
    cv2.ellipse(vein, (512, 512), (160, 200), 0, 180, 270, 1, 2)
    assert (artery & (vein > 0)).any()
    row = measure_masks(**eye | {"artery": artery, "vein": vein})
    assert row["avr"] == pytest.approx(CRAE / CRVE, abs=0.01)


def test_two_vessels_that_meet_on_the_disc_count_as_two(eye):
    vein = eye["vein"].astype(np.uint8)
    tips = [shapes.place(np.array([0, 0.08 * 1024]), degrees, 1024) for degrees in (277, 337)]
    cv2.line(vein, *(np.rint(tip[::-1]).astype(int) for tip in tips), 1, 13)
    assert cv2.connectedComponents(vein)[0] == 1 + 5
    row = measure_masks(**eye | {"vein": vein})
    assert row["crve_px"] == pytest.approx(CRVE, rel=0.01)


def test_a_vessel_that_forks_in_the_zone_counts_as_its_trunk(eye):
    def branch(turn):
        spoke = shapes.place(shapes.line(400).points[2000:], turn, 0) + np.array([0, 175])
        return shapes.stroke(shapes.place(spoke, 337, 1024), 12, (1024, 1024))

    trunk = shapes.place(shapes.line(1000).points[2000:], 337, 1024)
    beyond = shapes.stroke(trunk[745:], 22, (1024, 1024))
    row = measure_masks(**eye | {"vein": eye["vein"] & ~beyond | branch(22) | branch(-22)})
    assert row["vein_bifurcations_zone_b"] == 1
    assert row["crve_px"] == pytest.approx(CRVE, rel=0.01)


def test_a_trunk_that_leaves_the_field_before_the_zone_still_counts(eye):
    row = measure_masks(**eye | {"fov": eye["fov"] & (np.arange(1024) >= 385)})
    assert (row["crae_px"], row["crve_px"]) == pytest.approx((CRAE, CRVE), rel=0.015)


def test_what_cannot_be_measured_is_empty_with_a_reason(eye):
    fewer = eye["artery"].copy()
    fewer[440:580, 512:] = False
    row = measure_masks(**eye | {"artery": fewer})
    assert (row["avr"], row["crae_px"], row["crae_vessels"]) == (None, None, 5)
    assert row["crve_px"] == pytest.approx(CRVE, rel=0.01)
    assert "avr: 5 of 6 arteries in zone B" in row["unmeasured"]
    assert (row["avr_reason"], row["avr_big3_reason"]) == ("few_arteries", None)
    assert row["avr_big3"] == pytest.approx(14.0903 / 22.4208, rel=0.015)

    row = measure_masks(np.zeros((64, 64), bool))
    assert [name for name, value in row.items() if value is not None] == [
        *("avr_big3_reason", "avr_reason", "width_source"),
        *("fov_diameter_px", "fov_source", "unmeasured"),
    ]
    for reason in ("disc mask not given", "no artery", "none found", "no pixel size"):
        assert reason in row["unmeasured"]


def test_zones_and_discs_that_the_field_cuts(eye):
    def seen_from(column):
        return measure_masks(**eye | {"fov": eye["fov"] & (np.arange(1024) >= column)})

    row = seen_from(420)
    assert row["zone_b_visible"] == pytest.approx(0.673, abs=0.01)
    assert row["zone_c_visible"] == pytest.approx(0.62, abs=0.01)
    assert (row["avr"], row["avr_reason"], row["avr_big3_reason"]) == (None, "zone_hidden", None)
    row = seen_from(480)
    assert row["avr_reason"] == row["avr_big3_reason"] == "disc_cut"
    assert row["disc_diameter_px"] is row["avr"] is None
    assert "cut by the edge" in row["unmeasured"]


def test_the_disc_is_one_plausible_region():
    def found(*circles, notch=False):
        soft = np.zeros((400, 400), np.uint8)
        for x, radius in circles:
            cv2.circle(soft, (x, 200), radius, 255, -1)
        soft[198:202, :100] *= not notch
        return find_disc(soft, 400)

    disc = found((100, 30), (300, 12), notch=True)
    assert (disc.row, disc.col, disc.radius) == pytest.approx((200, 100, 30), abs=0.3)
    assert found() == found((100, 4)) == found((200, 150)) == "not found"
    assert found(*[(x, 6) for x in range(100, 200, 5)]) == "not found"
    assert "two regions" in found((100, 30), (300, 28))


@pytest.mark.parametrize(
    ("scale", "size", "text"),
    [
        (Scale("11,5", 12, 13, 1800), 11.5, "list"),
        (Scale("12,125", decimal_comma=True), 12.125, "list"),
        (Scale("12,125"), None, "decimals or thousands"),
        (Scale("NA", 12, 13, 1800), 12, "option"),
        (Scale("", None, 13, 1800), 13, "dicom"),
        (Scale(disc_diameter_um=1800), 12, "disc"),
        (Scale(disc_diameter_um=1800, disc_fovea_um=4400), 11, "disc_fovea"),
        (Scale(), None, "no pixel size"),
        (Scale("big", 12), None, "not a number"),
        (Scale("0.012", 12), None, "list pixel size of 0.012 um is implausible"),
        (Scale(dicom=264.6), None, "dicom pixel size of 264.6 um is implausible"),
        (Scale(option=1.2), None, "the field would be 1.2 mm"),
        (Scale(option=40), None, "the disc would be 6 mm"),
    ],
)
def test_pixel_sizes(scale, size, text):
    found, source = scale.resolve(1000, 150, 400)
    assert found == size
    assert text in source


def test_every_form_of_a_mask_gives_the_same_row(eye):
    row = measure_masks(**eye)
    rest = {"disc": io.encode_png(eye["disc"]), "fov": eye["fov"].astype(np.int64)}
    assert measure_masks(av=picture(eye), **rest) == row
    assert measure_masks(av=io.encode_png(picture(eye)), **rest) == row
    artery, vein = np.asfortranarray(eye["artery"]) * 255.0, eye["vein"].astype(np.float32)
    assert measure_masks(artery=artery, vein=vein, **rest) == row


def test_bad_masks_are_refused(eye):
    from skimage.data import retina

    for arguments, message in [
        ({"vessels": ~eye["vein"]}, "expected vessels on black"),
        ({"vessels": eye["vein"], "disc": eye["disc"][1:]}, "differ in size"),
        ({"vessels": eye["vein"], "fov": eye["disc"]}, "is that the disc"),
        ({"vessels": np.full((9, 9), np.nan)}, "non-finite"),
        ({"vessels": np.zeros(9)}, "height, width"),
        ({"vessels": "absent.png"}, "absent.png"),
        ({"av": eye["vein"]}, "is grey"),
        ({"av": retina()}, "photograph"),
    ]:
        with pytest.raises(InputError, match=message):
            measure_masks(**arguments)
    for arguments in [{}, {"artery": eye["artery"]}, eye | {"pixel_size_um": 0.012}]:
        with pytest.raises(UsageError):
            measure_masks(**arguments)


def test_the_command_measures_a_list(eye, tmp_path):
    for name, pixels in [("av", picture(eye)), ("disc", eye["disc"]), ("plain", eye["vein"])]:
        (tmp_path / f"{name}.png").write_bytes(io.encode_png(pixels))
    (tmp_path / "bad.png").write_bytes(b"nothing")
    (tmp_path / "list.csv").write_text(
        "path;disc;Pixel size um\nav.png;disc.png;12,5\nplain.png;;\nbad.png;;\n"
    )
    out = tmp_path / "out"
    assert main(["measure", str(tmp_path / "list.csv"), "-o", str(out), "--pixel-size-um=10"]) == 1
    av, bad, plain = csv.DictReader((out / "results.csv").read_text().splitlines())
    assert float(av["crae_um"]) == pytest.approx(CRAE * 12.5, rel=0.01)
    assert (av["pixel_size_source"], av["fov_source"]) == ("list", "frame")
    assert (plain["avr"], plain["um_per_px"], plain["pixel_size_source"]) == ("", "10.0", "option")
    assert bad["status"] == "failed"
    dictionary = list(csv.DictReader((out / "columns.csv").read_text().splitlines()))
    assert [entry["column"] for entry in dictionary] == list(av)
    assert all(entry["meaning"] for entry in dictionary)
    assert main(["measure", str(tmp_path / "av.png"), "-o", str(out), "--pixel-size-um=-1"]) == 2
