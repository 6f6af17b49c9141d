import io

import imagecodecs
import numpy as np
import pytest
import skimage.data
from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset
from pydicom.encaps import encapsulate
from pydicom.pixels import convert_color_space

from jaxvessel import InputError
from jaxvessel.io import read_image, read_stack

RGB = np.ascontiguousarray(skimage.data.retina()[600:660, 200:280])
GREY = RGB[..., 0].copy()
GREY[0, :2] = 0, 255


def dicom(array, colour="RGB", *, syntax=None, frame=None, bare=False, **tags):
    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.SOPClassUID = uid.OphthalmicPhotography8BitImageStorage
    dataset.set_pixel_data(array, colour, tags.pop("bits", 8 * array.itemsize))
    if frame:
        dataset.PixelData = encapsulate([frame])
        dataset.file_meta.TransferSyntaxUID = syntax
    elif syntax:
        dataset.compress(syntax)
    if bare:
        del dataset.file_meta
        dataset.ImageType = ["ORIGINAL", "PRIMARY"]
    dataset.update(tags)
    dataset.save_as(file := io.BytesIO(), enforce_file_format=not bare, implicit_vr=bare)
    return file.getvalue()


def item(**tags):
    dataset = Dataset()
    dataset.update(tags)
    return [dataset]


JPEG = imagecodecs.jpeg8_encode(RGB, level=98, subsampling="422")
LOSSLESS_JPEG = imagecodecs.jpeg8_encode(RGB, lossless=True, predictor=1, outcolorspace="RGB")
J2K = imagecodecs.jpeg2k_encode(RGB, level=0, codecformat="j2k")
COLOUR = {
    "rgb": (0, dicom(RGB)),
    "no preamble": (0, dicom(RGB, bare=True)),
    "planar": (0, dicom(RGB, PlanarConfiguration=1, PixelData=RGB.transpose(2, 0, 1).tobytes())),
    "12-in-16": (0, dicom(RGB * np.uint16(16), bits=12)),
    "ybr": (1, dicom(convert_color_space(RGB, "RGB", "YBR_FULL"), "YBR_FULL")),
    "rle": (0, dicom(RGB, syntax=uid.RLELossless)),
    "jpeg": (
        2,
        dicom(
            RGB, syntax=uid.JPEGBaseline8Bit, frame=JPEG, PhotometricInterpretation="YBR_FULL_422"
        ),
    ),
    "jpeg said to be rgb": (2, dicom(RGB, syntax=uid.JPEGBaseline8Bit, frame=JPEG)),
    "jpeg stored as rgb": (
        2,
        dicom(
            RGB,
            syntax=uid.JPEGBaseline8Bit,
            frame=imagecodecs.jpeg8_encode(RGB, level=98, outcolorspace="RGB"),
        ),
    ),
    "lossless jpeg": (0, dicom(RGB, syntax=uid.JPEGLosslessSV1, frame=LOSSLESS_JPEG)),
    "jpeg-ls": (0, dicom(RGB, syntax=uid.JPEGLSLossless, frame=imagecodecs.jpegls_encode(RGB))),
    "jpeg 2000": (
        0,
        dicom(RGB, syntax=uid.JPEG2000Lossless, frame=J2K, PhotometricInterpretation="YBR_RCT"),
    ),
    "16-bit jpeg 2000": (
        0,
        dicom(
            RGB * np.uint16(257),
            syntax=uid.JPEG2000Lossless,
            frame=imagecodecs.jpeg2k_encode(RGB * np.uint16(257), level=0, codecformat="j2k"),
        ),
    ),
}


@pytest.mark.parametrize("name", COLOUR)
def test_colour(name):
    tolerance, data = COLOUR[name]
    assert np.abs(read_image(data).pixels - RGB.astype(int)).mean() <= tolerance


@pytest.mark.parametrize("name", COLOUR)
def test_truncated(name):
    data = COLOUR[name][1]
    with pytest.raises(InputError, match=r"^cut: .*truncated"):
        read_image(data[: len(data) * 2 // 3], name="cut")


def test_grey():
    deep = GREY * np.uint16(16)
    extended = imagecodecs.jpeg8_encode(deep, level=100, bitspersample=12)
    for data in (
        dicom(GREY, "MONOCHROME2"),
        dicom(255 - GREY, "MONOCHROME1"),
        dicom(GREY.astype(np.int16) * 4 - 512, "MONOCHROME2"),
        dicom(deep, "MONOCHROME2", bits=12, syntax=uid.JPEGExtended12Bit, frame=extended),
    ):
        assert np.abs(read_image(data).pixels[..., 0] - GREY.astype(int)).max() <= 1


def test_spacing_and_laterality():
    image = read_image(dicom(RGB, PixelSpacing=[0.006, 0.006], ImageLaterality="L"))
    assert (image.pixel_size_um, image.laterality) == (pytest.approx(6), "L")
    assert read_image(dicom(RGB, Laterality="R")).laterality == "R"
    for spacing in None, [0, 0], [0.004, 0.011]:
        image = read_image(dicom(RGB, PixelSpacing=spacing, ImageLaterality="B"))
        assert (image.pixel_size_um, image.laterality) == (None, None)


def test_multi_frame():
    volume = np.stack([GREY, GREY[::-1], GREY // 2])
    data = dicom(
        volume,
        "MONOCHROME2",
        SharedFunctionalGroupsSequence=item(
            PixelMeasuresSequence=item(PixelSpacing=[0.0039, 0.0114]),
            FrameAnatomySequence=item(FrameLaterality="R"),
        ),
        PerFrameFunctionalGroupsSequence=[
            item(PlanePositionSequence=item(ImagePositionPatient=[0, 0, n / 8]))[0]
            for n in range(3)
        ],
    )
    stack = read_stack(data)
    np.testing.assert_array_equal(stack.pixels[..., 0], volume)
    assert (*stack.spacing_um, stack.frame_spacing_um) == pytest.approx((3.9, 11.4, 125))
    assert (stack.laterality, read_image(data).frames) == ("R", 3)


def test_too_many_pixels_are_refused_from_the_header():
    with pytest.raises(InputError, match="over the limit"):
        read_image(dicom(RGB, Rows=40_000, Columns=40_000))
    with pytest.raises(InputError, match="over the limit"):
        read_stack(dicom(RGB, NumberOfFrames=10**6))
