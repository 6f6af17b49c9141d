import numpy as np
import pytest

from jaxvessel import UsageError
from jaxvessel.choroid import Boundaries, Options, Scan
from jaxvessel.choroid.macula import find_fovea, pit_depths_um
from jaxvessel.choroid.measure import RegionMeasurer
from jaxvessel.choroid.vascularity import lumen_mask


def measure(thickness_px, fovea=None, slope=0, stated=None, **options):
    inner = np.broadcast_to(9.5 + slope * np.arange(thickness_px.shape[1]), thickness_px.shape)
    boundaries = Boundaries(inner, inner + thickness_px)
    lumen = np.zeros((len(inner), 30, inner.shape[1]), bool)
    lumen[:, 10:] = True
    scan = Options(**options).applied_to(Scan(lumen.view(np.uint8), pattern=stated))
    return RegionMeasurer(scan, boundaries, np.isfinite(inner), lumen, fovea, 0.75).row()


def test_a_tilted_slab_has_its_known_measurements():
    row, _ = measure(np.full((1, 800), 50.0), (0, 400), slope=2, spacing_um=(4, 8))
    assert row["thickness_um"] == row["subfoveal_thickness_um"] == 200
    assert row["thickness_perpendicular_um"] == pytest.approx(200 / 2**0.5)  # 45° in microns
    assert row["area_mm2"] == pytest.approx(0.2 * 6.4)
    assert row["macular_area_mm2"] == pytest.approx(0.2 * 6)
    assert row["cvi"] == pytest.approx(0.4)
    assert row["luminal_area_mm2"] == pytest.approx(0.4 * 1.28)
    assert row["stromal_area_mm2"] == pytest.approx(0.6 * 1.28)
    assert "volume_mm3" not in row


def test_without_spacing_there_are_only_pixels():
    row, _ = measure(np.full((3, 100), 50.0), (1, 50))
    assert (row["thickness_px"], row["area_px"], row["volume_voxels"]) == (50, 5000, 15000)
    assert all(np.isnan(v) for k, v in row.items() if k.endswith(("_um", "_mm", "_mm2", "_mm3")))


@pytest.mark.parametrize("pattern", ["line", "radial", "circle"])
def test_only_a_raster_has_a_volume(pattern):
    slab, spacing = np.full((6, 100), 50.0), (4, 10, 100)
    assert measure(slab, spacing_um=spacing)[0]["volume_mm3"] == pytest.approx(0.2 * 1 * 0.6)
    for row, _ in (
        measure(slab, stated=pattern, spacing_um=spacing),
        measure(slab, pattern=pattern, spacing_um=spacing),
    ):
        assert not {"volume_mm3", "volume_voxels", "etdrs_centre_um"} & set(row)


def test_a_small_gap_keeps_the_area_and_a_large_one_empties_it():
    slab = np.full((1, 100), 50.0)
    slab[0, :20] = np.nan
    row, notes = measure(slab, (0, 10), spacing_um=(4, 10))
    assert (row["coverage"], row["area_mm2"]) == pytest.approx((0.8, 0.2))
    assert np.isnan(row["subfoveal_thickness_um"])
    assert "the outer boundary cannot be seen under the fovea" in notes
    slab[0, :30] = np.nan
    assert np.isnan(measure(slab, spacing_um=(4, 10))[0]["area_mm2"])


@pytest.mark.parametrize("eye", ["OD", "LE"])
@pytest.mark.parametrize("first_scan", ["superior", "inferior"])
def test_etdrs_quadrants_follow_the_eye_and_the_order_of_scans(eye, first_scan):
    scans, columns = np.mgrid[-70:71, -70:71]
    wedge = 100 + 0.2 * columns + 0.1 * scans  # Thicker to the right, and in later scans
    row, _ = measure(wedge, (70, 70), spacing_um=(2, 50, 50), eye=eye, first_scan=first_scan)
    # The centroid of a quarter ring
    offset = 2 / 3 * (60**3 - 30**3) / (60**2 - 30**2) * np.sin(np.pi / 4) / (np.pi / 4)
    right, last = (
        "nasal" if eye == "OD" else "temporal",
        {"superior": "inferior"}.get(first_scan, "superior"),
    )
    assert row[f"etdrs_outer_{right}_um"] == pytest.approx(200 + 0.4 * offset, abs=0.3)
    assert row[f"etdrs_outer_{last}_um"] == pytest.approx(200 + 0.2 * offset, abs=0.3)
    assert row["etdrs_centre_um"] == pytest.approx(200)
    assert row["etdrs_volume_mm3"] == pytest.approx(0.2 * np.pi * 9)
    assert {v for k, v in row.items() if k.startswith("etdrs") and "coverage" in k} == {1}


def test_a_narrow_raster_reports_its_coverage_and_names_no_quadrant_it_cannot_know():
    row, notes = measure(np.full((61, 141), 50.0), spacing_um=(4, 50, 50))
    assert row["etdrs_inner_ring_coverage"] == 1
    assert row["etdrs_outer_ring_coverage"] == pytest.approx(0.49, abs=0.01)
    assert np.isnan(row["etdrs_outer_ring_um"])
    assert not [key for key in row if "nasal" in key or "superior" in key]
    assert {"nasal and temporal need --eye", "the ETDRS grid is centred on the scan"} <= set(notes)


def test_the_fovea_is_the_pit_and_not_the_cup():
    y, x = np.mgrid[:9, :600] * np.array([250, 12])[:, None, None]
    retina = 320 - 100 * np.exp(-((x - 2400) ** 2 + (y - 1500) ** 2) / 2 / 400**2)
    retina[:, 480:540] = 60
    retina[:, 500:520] = np.nan
    assert find_fovea(pit_depths_um(retina, 12)) == (6, 200)
    assert find_fovea(pit_depths_um(retina[:1], 12)) is None


def test_lumens_are_niblacks():
    from scipy import ndimage

    scan = np.random.default_rng(0).integers(256, size=(90, 40), dtype=np.uint8)
    choroid = np.zeros(scan.shape, bool)
    choroid[30:55] = True
    disc = (np.mgrid[-15:16, -15:16] ** 2).sum(0) <= 226
    limit = ndimage.generic_filter(
        scan.astype(float), lambda v: v.mean() + 0.2 * v.std(), footprint=disc, mode="nearest"
    )
    np.testing.assert_array_equal(lumen_mask(scan, choroid), choroid & (scan <= limit))


@pytest.mark.parametrize(
    "options",
    [
        {"spacing_um": (0.0039, 0.0115)},
        {"spacing_um": (4,)},
        {"spacing_um": (4, float("nan"))},
        {"spacing_um": 4},
        {"fovea": 100},
        {"eye": "both"},
        {"without": ["all"]},
        {"method": "best"},
        {"method": "network", "without": "ssim"},
        {"fovea": [-1]},
        {"fovea": [float("inf")]},
        {"min_coverage": 80},
    ],
)
def test_bad_options_are_refused(options):
    with pytest.raises(UsageError):
        Options(**options)


def test_one_stage_needs_no_list():
    assert Options(without="ssim") == Options(without=("ssim",), method="vupparaboina")
    assert Options(without="neighbours").method == "network"


def test_the_users_spacing_outranks_the_files_and_says_so():
    scan = Scan(np.zeros((2, 9, 9), np.uint8), (3.87, 352.8, 60))
    assert Options().applied_to(scan).spacing_um == (3.87, None, 60)
    given = Options(spacing_um=(2, 10)).applied_to(scan)
    assert given.spacing_um == (2, 10, 60)
    assert given.notes == ("the file's axial spacing was overridden",)
