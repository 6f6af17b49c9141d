"""Notices probability maps, affinities and raw data that are the wrong way up or round."""

import cv2
import numpy as np

from jaxvessel.em.affinities import face_levels
from jaxvessel.em.regions import sample_sections
from jaxvessel.em.volume import ComputedArray, Volume
from jaxvessel.engine.blocks import Box

_CLEAR_DEVIATIONS = 0.2  # how far the borders of fragments must differ from their insides
_SHIFTED_DEVIATIONS = 0.5
_LEAST_BORDER_PX = 200
_LEAST_CONTRAST = 8  # of 255
_LEAST_ISLANDS = 8


def check_polarity(volume: Volume) -> None:
    """Refuse a map that is high inside cells, unless the user has said which way up it is."""
    if volume.inverted is None and looks_inverted(volume):
        found = (
            "affinities look inverted: they are high at membranes, where 1 should mean one neuron"
            if "affinities" in volume
            else "boundary looks inverted: it is high inside cells, where 1 should mean a membrane"
        )
        raise volume.error(f"{found}. Pass --inverted if that is so, and --no-inverted if not.")


def check_direction(volume: Volume) -> None:
    """Refuse affinities to the voxel after, which are weakest one voxel before fragments meet."""
    if volume.inverted is False or "affinities" not in volume or "fragments" not in volume:
        return
    at_border, before, everywhere = [], [], []
    for box in sample_sections(volume.shape, count=3, side=128):
        labels = volume.read("fragments", box)[0]
        _, along_y, along_x = face_levels(volume.read("affinities", box))[:, 0]
        for ids, faces in (labels, along_y), (labels.T, along_x.T):
            meet = (ids[2:] != ids[1:-1]) & (ids[2:] != 0) & (ids[1:-1] != 0)
            at_border.append(faces[2:][meet])
            before.append(faces[1:-1][meet])
            everywhere.append(faces[1:].ravel())
    here, earlier, levels = map(np.concatenate, (at_border, before, everywhere))
    if len(here) < _LEAST_BORDER_PX:
        return
    excess, own_excess = earlier.mean() - levels.mean(), here.mean() - levels.mean()
    if excess - abs(own_excess) > _SHIFTED_DEVIATIONS * max(levels.std(), 1):  # else only inverted
        raise volume.error(
            "affinities look shifted: each seems to be to the voxel after, and must be to the "
            "voxel before. Move each channel on by one voxel along its own axis if that is so, "
            "and pass --no-inverted if not."
        )


def check_mito(volume: Volume) -> None:
    """Refuse a map that takes most of the tissue for mitochondria, unless the user vouches."""
    boxes = sample_sections(volume.shape, count=5, side=1024)
    if volume.inverted is None and np.mean([volume.read("mito", b) > 127 for b in boxes]) > 0.5:
        raise volume.error(
            "mito looks inverted: it is high in most voxels, where 1 should mean a mitochondrion. "
            "Invert it if that is so, and pass --no-inverted if not."
        )


def check_raw(volume: Volume, membranes: str | None, *, invertible: bool) -> None:
    """Refuse raw data whose membranes are not "dark" or "bright", as those of a model's were."""
    if volume.inverted is None and membranes and looks_inverted(_raw_as_map(volume, membranes)):
        remedy = "Pass --inverted if that is so, and" if invertible else "Invert it, or pass"
        raise volume.error(
            f"raw looks inverted: the model knows {membranes} membranes, and these are not. "
            f"{remedy} --no-inverted if they are."
        )


def membrane_shade(volume: Volume) -> str | None:
    """Say whether raw data is clearly "dark" or "bright" where its `neurons` meet."""
    bordered = volume.having(fragments=volume.arrays["neurons"])
    contrast = _border_contrast(_raw_as_map(bordered, "dark"))
    return None if abs(contrast) <= _CLEAR_DEVIATIONS else "dark" if contrast > 0 else "bright"


def _raw_as_map(volume: Volume, membranes: str) -> Volume:
    """Return the volume with a `boundary` that is its raw data, high at such membranes."""

    def read(box: Box) -> np.ndarray:
        return ~volume.read("raw", box) if membranes == "dark" else volume.read("raw", box)

    boundary = ComputedArray(volume.stored_shape, np.dtype("u1"), read)
    return volume.having(boundary=boundary, affinities=None)


def looks_inverted(volume: Volume) -> bool:
    """Judge a few sections by the borders of their fragments, or else by the map's shape."""
    contrast = _border_contrast(volume) if "fragments" in volume else 0.0
    return contrast < 0 if abs(contrast) > _CLEAR_DEVIATIONS else _high_in_islands(volume)


def _section(volume: Volume, box: Box) -> np.ndarray:
    """Read the map as uint8 (y, x), in a way that turns upside down when the map does."""
    if "affinities" not in volume:
        return volume.read("boundary", box)[0]
    _, along_y, along_x = face_levels(volume.read("affinities", box))[:, 0] // 2
    return along_y + along_x


def _border_contrast(volume: Volume) -> float:
    """Return how much higher the map is at the borders of fragments, in standard deviations."""
    values, borders = [], []
    for box in sample_sections(volume.shape, count=3, side=128):
        labels = volume.read("fragments", box)[0]
        corner = labels[1:, 1:]
        borders.append(((corner != labels[:-1, 1:]) | (corner != labels[1:, :-1]))[corner != 0])
        values.append(_section(volume, box)[1:, 1:][corner != 0])
    value, border = np.concatenate(values).astype(np.float32), np.concatenate(borders)
    if min(border.sum(), (~border).sum()) < _LEAST_BORDER_PX:
        return 0.0
    return float((value[border].mean() - value[~border].mean()) / max(value.std(), 1))


def _high_in_islands(volume: Volume) -> bool:
    """Say whether high values form many islands in a net of low ones. Membranes do the opposite."""
    high_islands = low_islands = 0
    shares = []
    for box in sample_sections(volume.shape, count=5, side=1024):
        section = cv2.GaussianBlur(_section(volume, box), (0, 0), 0.7)
        low, high = np.percentile(section, [1, 99])
        if high - low < _LEAST_CONTRAST:
            continue
        for level in np.linspace(low, high, 5)[1:-1]:
            above = section > level
            high_islands += _count_islands(above)
            low_islands += _count_islands(~above)
            shares.append(above.mean())
    # Specks in a faint map are islands too, but they cover little.
    return high_islands >= max(_LEAST_ISLANDS, 1.5 * low_islands) and bool(np.mean(shares) > 0.3)


def _count_islands(mask: np.ndarray) -> int:
    """Count the connected areas that are too large to be noise."""
    areas = cv2.connectedComponentsWithStats(mask.view(np.uint8))[2][1:, cv2.CC_STAT_AREA]
    return int(np.count_nonzero(areas >= 20))
