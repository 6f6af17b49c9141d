"""A first run that needs no data."""

import os
from importlib.resources import files
from pathlib import Path

from jaxvessel.archive import Summary
from jaxvessel.fundus.task import segment_archive


def sample_photograph() -> Path:
    """Return the path of scikit-image's CC0 fundus photograph, by Mikael Häggström."""
    return Path(str(files("skimage.data") / "retina.jpg"))


def demo(out: str | os.PathLike[str] = "demo") -> Summary:
    """Segment the sample photograph into `out`, with a probability map and an overlay.

    Example:
        >>> demo().done
        1
    """
    return segment_archive([sample_photograph()], out, probabilities=True, overlays=True)
