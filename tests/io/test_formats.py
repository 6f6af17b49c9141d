"""One picture, saved in every way that people save it, reads back the same."""

import gzip
import io
import struct
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from jaxvessel import InputError
from jaxvessel.io import (
    as_pixels,
    check_image,
    common_formats,
    encode_png,
    read_image,
    read_mask,
    read_stack,
)
from tests.io.files import GREY, GREYS, LOSSLESS, LOSSY, PLANES, RGB, RGB16, RGBA, pillow, tiff


@pytest.mark.parametrize("name", LOSSLESS)
def test_lossless_files_give_the_same_pixels(name):
    image = read_image(LOSSLESS[name])
    np.testing.assert_array_equal(image.pixels, RGB, strict=True)
    assert image.shape == (97, 131) and image.pixel_size_um is None
    assert image.pixels.flags.c_contiguous and image.pixels.flags.writeable


@pytest.mark.parametrize("name", LOSSY)
def test_lossy_files_give_close_pixels(name):
    pixels = read_image(LOSSY[name]).pixels
    if name.startswith("palette"):
        np.testing.assert_array_equal(pixels, Image.open(io.BytesIO(LOSSY[name])).convert("RGB"))
    else:
        assert np.abs(pixels - RGB.astype(int)).mean() < 3


@pytest.mark.parametrize("name", GREYS)
def test_grey_files(name):
    assert (read_image(GREYS[name]).pixels == GREY).all()


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_transparent_pixels_are_black(kind):
    cut = RGBA.copy()
    cut[:40] = 255, 255, 255, 0
    pixels = read_image(pillow(cut, kind)).pixels
    assert not pixels[:40].any() and (pixels[40:] == RGB[40:]).all()


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", ["JPEG", "TIFF", "PNG", "WEBP"])
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_orientation_is_applied_as_a_viewer_would(kind, orientation, mode):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = Image.fromarray(read_image(pillow(RGB, kind, mode)).pixels.squeeze())
    stored.info["exif"] = exif.tobytes()
    expected = np.atleast_3d(ImageOps.exif_transpose(stored))
    image = read_image(pillow(RGB, kind, mode, exif=exif))
    np.testing.assert_array_equal(image.pixels, expected)
    assert image.shape == expected.shape[:2]


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize(("side", "height"), [(None, 97), (49, 97), (48, 49), (24, 25), (1, 13)])
def test_scaled_jpeg_is_the_same_from_either_decoder(side, height, mode, monkeypatch):
    data = pillow(RGB, "JPEG", mode)
    image = read_image(data, min_side_px=side)
    assert (len(image.pixels), image.shape) == (height, (97, 131))
    monkeypatch.setattr(common_formats, "_simplejpeg", lambda: None)
    np.testing.assert_array_equal(read_image(data, min_side_px=side).pixels, image.pixels)


@pytest.mark.parametrize("name", [*LOSSLESS, *LOSSY])
def test_truncated_files_are_refused(name):
    data = (LOSSLESS | LOSSY)[name]
    for length in 20, len(data) // 3:
        with pytest.raises(InputError, match=r"^cut: .*truncated"):
            read_image(data[:length], name="cut")


def test_jpeg_with_lost_data_is_refused():
    data = LOSSY["jpeg"]
    for damaged in data[:2000] + bytes(9000), data[:2000] + b"\xff\xd9", data[:2000] + data[3000:]:
        with pytest.raises(InputError, match="truncated or damaged"):
            read_image(damaged)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"<html>404</html>", "not an image"),
        (gzip.compress(b"some text" * 99), "not an image"),
        (b"\0\0\0\x18ftypheic", "HEIC"),
    ],
)
def test_other_files_are_refused_by_name(data, cause, tmp_path):
    path = tmp_path / "глаз 1.v2.JPG"
    path.write_bytes(data)
    with pytest.raises(InputError, match=f"глаз 1.v2.JPG: .*{cause}"):
        read_image(path)
    with pytest.raises(InputError, match=f"^big: .*{cause}"):
        check_image(data, "big")


def test_the_start_of_every_image_passes_the_check():
    for data in (LOSSLESS | LOSSY | GREYS).values():
        check_image(data[:4096])


def test_missing_file(tmp_path):
    with pytest.raises(InputError, match=r"gone\.png: cannot be read \(No such file"):
        read_image(tmp_path / "gone.png")


def test_too_many_pixels_are_refused_from_the_header():
    png = bytearray(LOSSLESS["PNG"])
    png[16:24] = struct.pack(">II", 40_000, 40_000)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    jpeg = LOSSY["jpeg"].replace(struct.pack(">HH", 97, 131), struct.pack(">HH", 40_000, 40_000))
    with tifffile.TiffFile(file := io.BytesIO(LOSSLESS["lzw"])) as tif:
        for tag in "ImageWidth", "ImageLength":
            tif.pages[0].tags[tag].overwrite(40_000)
    for data in bytes(png), jpeg, file.getvalue(), b"P6 40000 40000 255\n":
        with pytest.raises(InputError, match=r"over the limit .*40000x40000"):
            read_image(data)


@pytest.mark.parametrize("seed", range(12))
def test_lzw_kernel_equals_imagecodecs(seed):
    rng = np.random.default_rng(seed)
    # Few levels give long strings; many fill the table and force it to be cleared.
    shape = (*rng.integers(5, 300, 2), 3)
    pixels = rng.integers(0, [1, 2, 16, 256][seed % 4], shape, np.uint8)
    data = tiff(
        pixels, compression="lzw", predictor=seed > 5, rowsperstrip=int(rng.integers(1, 300))
    )
    np.testing.assert_array_equal(read_image(data).pixels, pixels)


def test_lzw_with_lost_data_is_refused():
    data = LOSSLESS["lzw"]
    for filler in b"\0", b"\xff":
        with pytest.raises(InputError, match="LZW strip"):
            read_image(data[:3000] + filler * 4000 + data[7000:])


@pytest.mark.parametrize("kind", ["imagej", "ome"])
def test_calibrated_stack(kind, caplog):
    # The dim frame must not be scaled on its own.
    volume = np.stack([GREY[..., 0] // n for n in (1, 2, 16, 3, 4)])
    about = {
        "imagej": {"unit": "um", "spacing": 60},
        "ome": {"PhysicalSizeX": 11.5, "PhysicalSizeY": 4, "PhysicalSizeZ": 60},
    }[kind] | {"axes": "ZYX"}
    data = tiff(
        volume * np.uint16(257), resolution=(1 / 11.5, 1 / 4), metadata=about, **{kind: True}
    )
    stack = read_stack(data)
    np.testing.assert_array_equal(stack.pixels[..., 0], volume)
    assert (*stack.spacing_um, stack.frame_spacing_um) == pytest.approx((4, 11.5, 60))
    first = read_image(data)
    assert (first.frames, first.pixel_size_um) == (5, None)
    assert "holds 5 pictures" in caplog.text


def test_print_resolution_is_not_a_pixel_size():
    assert read_image(pillow(RGB, "TIFF", dpi=(300, 300))).pixel_size_um is None


def test_stack_that_lost_its_last_pages_is_refused():
    data = tiff(*[GREY[..., 0]] * 5, metadata=None)
    assert len(read_stack(data).pixels) == 5
    with pytest.raises(InputError, match="last pages are missing"):
        read_stack(data[: tifffile.TiffFile(io.BytesIO(data)).pages[3].offset])


def test_pages_that_form_a_loop_are_refused():
    data = bytearray(tiff(*[GREY[..., 0]] * 3, metadata=None))
    at = tifffile.TiffFile(io.BytesIO(data)).pages.next_page_offset
    data[at : at + 4] = data[4:8]
    with pytest.raises(InputError, match="form a loop"):
        read_image(bytes(data))


@pytest.mark.parametrize(
    "array",
    [
        RGB,
        RGBA,
        PLANES,
        RGB / 255,
        RGB.astype(np.int64),
        RGB16 << 4,
        RGB.tolist(),
        Image.fromarray(RGB),
    ],
    ids=range(8),
)
def test_arrays(array):
    np.testing.assert_array_equal(as_pixels(array), RGB, strict=True)


def test_odd_float_arrays():
    ramp = np.arange(256.0).reshape(16, 16, 1)
    np.testing.assert_array_equal(as_pixels(ramp / 127.5 - 1), ramp)
    holed = np.where(ramp == 9, np.nan, ramp).astype(np.float32)
    np.testing.assert_array_equal(as_pixels(holed), np.where(ramp == 9, 0, ramp))
    assert np.isnan(holed).any()
    np.testing.assert_array_equal(as_pixels(np.where(ramp == 255, 270, ramp)), ramp)


@pytest.mark.parametrize("array", [np.zeros(9), np.zeros((9, 9, 9)), np.zeros((0, 9)), "a", None])
def test_bad_arrays_are_refused_by_name(array):
    with pytest.raises(InputError, match=r"^images\[2\]: "):
        as_pixels(array, "images[2]")


def test_masks_as_people_save_them():
    mask = GREY[..., 0] > 200
    blue = mask[..., None] * np.uint8([0, 0, 255])
    for data in (
        *(pillow(mask, kind) for kind in ("PNG", "GIF", "BMP", "PPM", "TIFF")),
        pillow(mask, "TIFF", compression="group4"),
        tiff(mask),
        pillow(mask.astype(np.uint8), "PNG"),
        pillow(mask * np.uint8(255), "JPEG", quality=95),
        pillow(blue, "PNG"),
    ):
        np.testing.assert_array_equal(read_mask(data), mask, strict=True)
    assert not read_mask(encode_png(mask & False)).any()


@pytest.mark.parametrize(
    "pixels", [RGB, GREY, GREY > 200, GREY[:8, :8] > 0, GREY[::2, ::-1] > 200], ids=range(5)
)
def test_png_is_read_by_another_library(pixels):
    np.testing.assert_array_equal(
        Image.open(io.BytesIO(encode_png(pixels))), pixels.squeeze(), strict=True
    )


@pytest.mark.parametrize(("colours", "width"), [(2, 8), (4, 131), (5, 9)])
def test_palette_png(colours, width):
    indices, palette = GREY[:, -width:, 0] % colours, RGB[50, 40 : 40 + colours]
    before = indices.copy()
    np.testing.assert_array_equal(read_image(encode_png(indices, palette)).pixels, palette[before])
    np.testing.assert_array_equal(indices, before)
