import struct

import cv2
import numpy as np
import pytest
import tifffile

from jaxvessel import InputError
from jaxvessel.choroid import Scan, read_scan

PIXELS = np.random.default_rng(0).integers(20, 256, size=(3, 12, 16), dtype=np.uint8)
STAR = [(4 - np.cos(a), 4 - np.sin(a), 4 + np.cos(a), 4 + np.sin(a)) for a in (0, 1, 2)]


def read(tmp_path, name, data, **options):
    (tmp_path / name).write_bytes(data)
    return read_scan(tmp_path / name, **options)


def test_vol(tmp_path, vol_bytes):
    scan = read(tmp_path, "a.VOL", vol_bytes(PIXELS))
    np.testing.assert_array_equal(scan.pixels, PIXELS)
    assert scan.spacing_um == pytest.approx((3.87, 11.5, 60))
    assert (scan.pattern, scan.laterality) == ("raster", "L")
    np.testing.assert_allclose(scan.axes, [[1, 0], [0, -1]])
    assert read(tmp_path, "b.vol", vol_bytes(PIXELS, kind=0, lines=STAR)).pattern == "radial"
    assert read(tmp_path, "c.vol", vol_bytes(PIXELS[:1], kind=2)).pattern == "circle"


def test_real_vol_files_read_as_in_eyepy(data_dir):
    from eyepy.io.he import HeVolReader

    paths = sorted(data_dir.glob("oct/spectralis/*.vol"))
    assert [read_scan(path).pattern for path in paths] == ["line"] * 4 + ["circle", "line"]
    for path in paths:
        ours, reader = read_scan(path), HeVolReader(path)
        theirs = reader.parsed_file
        assert ours.spacing_um[:2] == (1000 * theirs.scale_y, 1000 * theirs.scale_x)
        np.testing.assert_array_equal(ours.device_inner, reader.layers[1])
        linear = theirs.bscans[0].data
        expected = np.where(linear > 1e30, 0, linear.clip(0, 1) ** 0.25 * 255)
        np.testing.assert_allclose(ours.pixels[0], expected, atol=0.51)


def e2e_bytes(series_count):
    from eyepy.io.he.e2e_format import Bscan

    codes = np.argsort(Bscan.LUT)
    items = []
    for series in range(series_count):
        items.append((series, -1, 11, bytes(14) + b"L" + bytes(12)))
        for i in (2, 0, 1):
            meta = struct.pack("<4x2I4f8xf24x3I", 12, 16, -15, i, 15, i, 0.00387, 3, i, 3)
            samples = codes[np.searchsorted(Bscan.LUT[codes], (PIXELS[i] / 255) ** 4)]
            image = struct.pack("<5I", 384, 35652097, 192, 12, 16) + samples.astype("<u2").tobytes()
            items += [(series, 2 * i, 10004, meta.ljust(428, b"\0")), (series, 2 * i, 2**30, image)]
    folders, containers, start = b"", b"", 36 + 2 * 52 + 44 * len(items)
    for series, index, kind, content in items:
        ids = struct.pack("<I4x4i4xI4x", len(content), 1, 1, series, index, kind)
        folders += struct.pack("<4xI", start + len(containers)) + ids
        containers += b"MDbData".ljust(24, b"\0") + ids + content
    header = struct.pack("<12s24xI12x", b"MDbDir", len(items))
    return b"CMDb".ljust(36, b"\0") + 2 * header + folders + containers


def test_e2e_has_an_axial_spacing_only_and_asks_which_series(tmp_path):
    scan = read(tmp_path, "a.e2e", e2e_bytes(1))
    np.testing.assert_array_equal(scan.pixels, PIXELS)
    assert scan.spacing_um == (pytest.approx(3.87), None, None)
    assert (scan.pattern, scan.laterality) == ("raster", "L")
    with pytest.raises(InputError, match=r"b.e2e: choose a series.*0 has 3, 1 has 3"):
        read(tmp_path, "b.e2e", e2e_bytes(2))
    assert read_scan(tmp_path / "b.e2e", series=1).pixels.shape == PIXELS.shape


def fda_bytes(mode):
    import imagecodecs

    streams = [imagecodecs.jpeg2k_encode(scan, reversible=True) for scan in PIXELS]
    chunks = {
        b"@CAPTURE_INFO_02": b"\1" + bytes(117),
        b"@PARAM_SCAN_04": struct.pack("<12x5d2x", 0.16, 0.3, 2.6, 0, 0),
        b"@IMG_JPEG": struct.pack("<B8x3I4x", mode, 16, 12, 3)
        + b"".join(struct.pack("<I", len(stream)) + stream for stream in streams),
    }
    body = b"".join(bytes([len(k)]) + k + struct.pack("<I", len(v)) + v for k, v in chunks.items())
    return b"FOCTFDA" + bytes(8) + body + b"\0"


def test_fda(tmp_path):
    scan = read(tmp_path, "a.fda", fda_bytes(2))
    np.testing.assert_array_equal(scan.pixels, PIXELS)
    assert scan.spacing_um == pytest.approx((2.6, 10, 100))
    assert (scan.pattern, scan.laterality) == ("raster", "L")
    assert read(tmp_path, "b.fda", fda_bytes(3)).pattern == "radial"


def test_xml_export_takes_order_and_spacing_from_the_xml(tmp_path):
    images = ""
    for i, name in enumerate(["F0.tif", "A1.tif", "C2.tif"]):
        tifffile.imwrite(tmp_path / name, PIXELS[i])
        ends = "".join(
            f"<{end}><Coord><X>{x}</X><Y>{6 - i / 8}</Y></Coord></{end}>"
            for end, x in (("Start", 1), ("End", 7))
        )
        images += (
            "<Image><ImageType><Type>OCT</Type></ImageType><OphthalmicAcquisitionContext>"
            f"<ScaleX>0.0113</ScaleX><ScaleY>0.0039</ScaleY>{ends}</OphthalmicAcquisitionContext>"
            f"<ImageData><ExamURL>file:///C:\\Export\\{name}</ExamURL></ImageData></Image>"
        )
    tifffile.imwrite(tmp_path / "B9.tif", PIXELS[0, :5])  # The fundus picture
    (tmp_path / "D0.xml").write_text(
        '<?xml version="1.0" encoding="UTF-8"?><HEDX><BODY><Patient><LastName>Müller</LastName>'
        f"<Study><Series><Laterality>R</Laterality>{images}</Series></Study></Patient></BODY></HEDX>",
        encoding="latin-1",
    )
    scan = read_scan(tmp_path)
    np.testing.assert_array_equal(scan.pixels, PIXELS)
    assert scan.spacing_um == pytest.approx((3.9, 11.3, 125))
    assert (scan.pattern, scan.laterality) == ("raster", "R")
    (tmp_path / "A1.tif").unlink()
    with pytest.raises(InputError, match=r"A1.tif is missing"):
        read_scan(tmp_path)


@pytest.mark.parametrize(
    ("lines", "pattern"), [([(i, 0, i, 9) for i in range(3)], "raster"), (STAR, "radial")]
)
def test_dicom(tmp_path, lines, pattern):
    from pydicom import Dataset, uid

    dataset = Dataset()
    dataset.SOPClassUID = uid.OphthalmicTomographyImageStorage
    dataset.set_pixel_data(PIXELS, "MONOCHROME2", 8)
    dataset.PixelSpacing, dataset.SpacingBetweenSlices = [0.002, 0.012], 0.047
    dataset.ImageLaterality = "R"
    dataset.PerFrameFunctionalGroupsSequence = [Dataset() for _ in lines]
    for frame, ends in zip(dataset.PerFrameFunctionalGroupsSequence, lines, strict=True):
        frame.OphthalmicFrameLocationSequence = [Dataset()]
        frame.OphthalmicFrameLocationSequence[0].ReferenceCoordinates = list(map(float, ends))
    dataset.save_as(tmp_path / "a.dcm", enforce_file_format=True)
    scan = read_scan(tmp_path / "a.dcm")
    np.testing.assert_array_equal(scan.pixels, PIXELS)
    assert scan.spacing_um == pytest.approx((2, 12, 47))
    assert (scan.pattern, scan.laterality) == (pattern, "R")
    if pattern == "raster":
        np.testing.assert_allclose(scan.axes, [[1, 0], [0, 1]])


def test_slices_come_in_natural_order_and_none_may_be_missing(tmp_path):
    for number, scan in zip((9, 10, 11), PIXELS, strict=True):
        cv2.imwrite(tmp_path / f"eye2_{number}_v1.png", scan)
    cv2.imwrite(tmp_path / "fundus.png", PIXELS[0, :5])
    scan = read_scan(tmp_path)
    np.testing.assert_array_equal(scan.pixels, PIXELS)
    assert scan.spacing_um == (None, None, None)
    cv2.imwrite(tmp_path / "eye2_13_v1.png", PIXELS[0])
    with pytest.raises(InputError, match="missing after eye2_11_v1"):
        read_scan(tmp_path)
    cv2.imwrite(tmp_path / "eye2_12_v1.png", PIXELS[0, :5])
    with pytest.raises(InputError, match=r"eye2_12_v1.png: .*16x5"):
        read_scan(tmp_path)


@pytest.mark.parametrize("name", ["{eye}_{slice}.png", "visit{visit}_{slice:03}.png"])
def test_two_volumes_in_one_folder_are_not_joined(tmp_path, name):
    for visit, eye in enumerate(["od", "os"]):
        for i, scan in enumerate(PIXELS):
            cv2.imwrite(tmp_path / name.format(eye=eye, visit=visit, slice=i), scan)
    with pytest.raises(InputError, match=r"0\.png and .*0\.png seem to begin two volumes"):
        read_scan(tmp_path)


@pytest.mark.parametrize(
    "names", ["abcdef", ["10_57", "10_58", "10_59", "11_00", "11_01", "11_02"]]
)
def test_slices_need_no_single_numbering(tmp_path, names):
    pixels = np.concatenate([PIXELS, PIXELS[::-1]])
    for name, scan in zip(names, pixels, strict=True):
        cv2.imwrite(tmp_path / f"{name}.png", scan)
    np.testing.assert_array_equal(read_scan(tmp_path).pixels, pixels)


@pytest.mark.parametrize("pixels", [PIXELS / 255, PIXELS[0], PIXELS[:0]])
def test_a_scan_is_a_stack_of_bytes(pixels):
    with pytest.raises(InputError, match=r"expected uint8 \(scans, rows, columns\)"):
        Scan(pixels)


def test_bad_files_are_refused_with_their_name_and_the_cause(tmp_path, vol_bytes):
    vol = vol_bytes(PIXELS)
    red = cv2.imencode(".png", np.full((9, 9, 3), (0, 0, 200), np.uint8))[1].tobytes()
    for name, data, cause in [
        ("cut.vol", vol[:-1], "truncated"),
        ("empty.vol", b"", "empty"),
        ("text.vol", b"not a scan" * 300, "not a Heidelberg"),
        ("huge.vol", vol[:16] + struct.pack("<i", 2**30) + vol[20:], "1073741824 B-scans"),
        ("cut.fda", fda_bytes(2)[:-40], "truncated"),
        ("cut.e2e", e2e_bytes(1)[:-40], "truncated"),
        ("cube.img", bytes(999), "not read"),
        ("fundus.png", red, "in colour"),
    ]:
        with pytest.raises(InputError, match=f"{name}: .*{cause}"):
            read(tmp_path, name, data)
    with pytest.raises(InputError, match=r"absent.vol: cannot be read"):
        read_scan(tmp_path / "absent.vol")


def test_deep_slices_share_one_grey_scale(tmp_path):
    volume = np.full((3, 64, 64), 800, np.uint16)
    volume[1, 0, 0] = 4000  # only this slice shows that the scanner has 12 bits
    for number, pixels in enumerate(volume):
        tifffile.imwrite(tmp_path / f"slice{number}.tif", pixels)
    for source in (tmp_path, volume):
        np.testing.assert_array_equal(read_scan(source).pixels, volume >> 4)
