"""Reading images of any common format, and writing PNG."""

from jaxvessel.io.pixels import MAX_PIXELS, MAX_STACK_PIXELS, as_frames, as_pixels
from jaxvessel.io.png import encode_png, encode_runs_png
from jaxvessel.io.read import (
    SUFFIXES,
    Image,
    Source,
    Stack,
    check_image,
    read_image,
    read_mask,
    read_stack,
    read_stacks,
)

__all__ = [
    "MAX_PIXELS",
    "MAX_STACK_PIXELS",
    "SUFFIXES",
    "Image",
    "Source",
    "Stack",
    "as_frames",
    "as_pixels",
    "check_image",
    "encode_png",
    "encode_runs_png",
    "read_image",
    "read_mask",
    "read_stack",
    "read_stacks",
]
