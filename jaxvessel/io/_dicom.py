"""DICOM. Only pixels, spacing and laterality are taken; nothing that names a patient is."""

import io
import math
from itertools import islice
from typing import Any

import numpy as np

from jaxvessel.io._common import decode_common
from jaxvessel.io._pixels import Decoded, Unreadable, check_size


def decode_dicom(data: bytes, all_frames: bool) -> Decoded:
    """Decode the first frame, or all of them."""
    import pydicom
    from pydicom import encaps, pixels, uid

    dataset = pydicom.dcmread(io.BytesIO(data), force=True)
    if not any(key in dataset for key in ("PixelData", "FloatPixelData", "DoubleFloatPixelData")):
        raise Unreadable("the DICOM file holds no image, or is truncated")
    if "TransferSyntaxUID" not in dataset.file_meta:  # A bare data set, as old archives keep them
        implicit = dataset.original_encoding[0]
        dataset.file_meta.TransferSyntaxUID = (
            uid.ImplicitVRLittleEndian if implicit else uid.ExplicitVRLittleEndian
        )
    shape = dataset.Rows, dataset.Columns
    frames = int(dataset.get("NumberOfFrames") or 1)
    wanted = frames if all_frames else 1
    check_size(*shape, wanted)
    syntax = dataset.file_meta.TransferSyntaxUID
    if syntax in (
        *uid.JPEGTransferSyntaxes,
        *uid.JPEGLSTransferSyntaxes,
        *uid.JPEG2000TransferSyntaxes,
    ):
        streams = islice(encaps.generate_frames(dataset.PixelData, number_of_frames=frames), wanted)
        samples = np.stack([_decompress(stream, dataset) for stream in streams])
    else:
        samples = pixels.pixel_array(dataset, index=None if all_frames else 0)
    samples = samples.reshape(wanted, *shape, dataset.SamplesPerPixel)
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        samples = pixels.apply_color_lut(samples[..., 0], dataset)
    elif dataset.PhotometricInterpretation == "MONOCHROME1":
        samples = samples.max() - samples
    sides = (_find(dataset, key) for key in ("ImageLaterality", "Laterality", "FrameLaterality"))
    return Decoded(
        samples,
        shape,
        frames,
        spacing_um=_spacing_um(dataset),
        frame_spacing_um=_frame_spacing_um(dataset),
        laterality=next((side for side in sides if side in ("L", "R")), None),
    )


def _decompress(stream: bytes, dataset: Any) -> np.ndarray:
    """One frame. pydicom's own plug-ins lack lossless JPEG, JPEG-LS and over 8 bits of colour."""
    import imagecodecs
    from pydicom import pixels, uid

    syntax, space = dataset.file_meta.TransferSyntaxUID, dataset.PhotometricInterpretation
    lossy_jpeg = syntax in (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit)
    # A JFIF marker outranks a header that says RGB; without one, libjpeg would guess YCbCr.
    stored_as_rgb = space == "RGB" and b"JFIF\0" not in stream[:32]
    if lossy_jpeg and dataset.BitsStored == 8 and not stored_as_rgb:
        return decode_common(stream, "JPEG", None).samples[0]
    if not stream.rstrip(b"\0\xff").endswith(b"\xff\xd9"):  # All three kinds end so.
        raise Unreadable("the DICOM file is truncated or damaged (a frame has no end marker)")
    # The stream's own size may not be the header's: a buffer keeps it within the limit.
    shape = (dataset.Rows, dataset.Columns, dataset.SamplesPerPixel)
    out: Any = np.empty(math.prod(shape) * (4 if dataset.BitsAllocated > 16 else 2), np.uint8).data
    if syntax in uid.JPEG2000TransferSyntaxes:
        samples = imagecodecs.jpeg2k_decode(stream, planar=False, out=out)
    elif syntax in uid.JPEGLSTransferSyntaxes:
        samples = imagecodecs.jpegls_decode(stream, out=out)
    else:
        stored = "RGB" if stored_as_rgb or (shape[2] == 3 and not lossy_jpeg) else None
        samples = imagecodecs.jpeg8_decode(stream, colorspace=stored, outcolorspace=stored, out=out)
    if space.startswith("YBR_FULL") and not lossy_jpeg:
        return pixels.convert_color_space(samples, "YBR_FULL", "RGB")
    if dataset.PixelRepresentation and samples.dtype.kind == "u":  # JPEG has no signed samples.
        sign = 1 << (dataset.BitsStored - 1)
        return (samples.astype(np.int32) ^ sign) - sign
    return samples.copy()


def _find(dataset: Any, keyword: str, frame: int = 0) -> Any:
    """An attribute, from a frame's own groups, the shared groups or the top level."""
    own = dataset.get("PerFrameFunctionalGroupsSequence", [])[frame : frame + 1]
    for groups in (*own, *dataset.get("SharedFunctionalGroupsSequence", [])):
        for element in groups.iterall():
            if element.keyword == keyword:
                return element.value
    return dataset.get(keyword)


def _microns(dataset: Any, keyword: str, frame: int = 0) -> np.ndarray:
    """An attribute's lengths, which DICOM gives in mm; none if it is absent or not numbers."""
    try:
        lengths = 1000 * np.array(_find(dataset, keyword, frame), float, ndmin=1)
    except (TypeError, ValueError):
        return np.empty(0)
    return lengths if np.isfinite(lengths).all() else np.empty(0)


def _spacing_um(dataset: Any) -> tuple[float, float] | None:
    spacing = _microns(dataset, "PixelSpacing")
    return (
        (float(spacing[0]), float(spacing[1])) if len(spacing) == 2 and min(spacing) > 0 else None
    )


def _frame_spacing_um(dataset: Any) -> float | None:
    # Slice thickness is left alone: in OCT it is often the beam's width, not the step.
    stated = _microns(dataset, "SpacingBetweenSlices")
    if len(stated) == 1 and stated[0]:
        return abs(float(stated[0]))
    first, second = (_microns(dataset, "ImagePositionPatient", frame) for frame in (0, 1))
    return math.dist(first, second) or None if len(first) == len(second) == 3 else None
