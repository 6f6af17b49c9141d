"""Images that are larger than memory: TIFF and Zarr read by the box, and tiled TIFF written.

Values are passed on as they are stored, with any dtype and any number of channels.
"""

from jaxvessel.io.large.read import LazyImage, open_array
from jaxvessel.io.large.write import new_tiff, write_tiff

__all__ = ["LazyImage", "new_tiff", "open_array", "write_tiff"]
