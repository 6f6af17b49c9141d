"""Draws training crops on the device, at the images' own scale and with every class often seen."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxvessel.generic.labels import MAX_CLASSES
from jaxvessel.generic.model import Scaling
from jaxvessel.training.crops import Pool, make_pool, pictures_of

_CENTRES = 2**15
_CALIBRATION_CROPS, _CALIBRATION_PX = 64, 256
_GAIN, _OFFSET, _NOISE = 0.2, 0.2, 0.1  # at most; the last two are shares of a channel's spread


class CropSource(NamedTuple):
    """Labelled images, and the places at which crops are cut.

    Attributes:
        images: The images, with their own dtype.
        labels: uint8 (pixels,), each pixel's class, laid out as `images.pixels`.
        centres: int32 (n, 3): an image's number, a row and a column.
    """

    images: Pool
    labels: np.ndarray
    centres: np.ndarray


def gather(
    images: Iterable[np.ndarray], labels: Iterable[np.ndarray], seed: int, folder: Path
) -> CropSource:
    """Pool (h, w, channels) images and (h, w) labels in `folder`, and choose the centres of crops.

    Half of the centres lie anywhere. The rest are shared equally among the classes, so that a
    rare class is learnt too.
    """
    pool = make_pool(((image, 1) for image in images), folder)
    planes = make_pool(((plane[..., None], 1) for plane in labels), folder)
    areas = np.array([np.bincount(p.ravel(), minlength=MAX_CLASSES) for p in pictures_of(planes)])
    present = np.flatnonzero(areas.any(0))
    random = np.random.default_rng(seed)

    def shared_out(count: int, weights: np.ndarray) -> np.ndarray:
        return random.multinomial(count, weights / weights.sum())

    anywhere = shared_out(_CENTRES, areas.sum(1))
    on_class = {c: shared_out(_CENTRES // len(present), areas[:, c]) for c in present[1:]}
    centres = []
    for number, plane in enumerate(pictures_of(planes)):
        places = [random.integers(plane.size, size=anywhere[number])]
        places += [
            random.choice(np.flatnonzero(plane == c), counts[number])
            for c, counts in on_class.items()
            if counts[number]
        ]
        rows, columns = np.divmod(np.concatenate(places), plane.shape[1])
        centres.append(np.stack([np.full_like(rows, number), rows, columns], 1))
    return CropSource(pool, planes.pixels[:, 0], np.concatenate(centres).astype(np.int32))


def calibration_crops(
    source: CropSource, scaling: Scaling
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield scaled crops with their masks, of every class and as varied in gain as in training."""
    random = np.random.default_rng(0)
    chosen = random.choice(source.centres, _CALIBRATION_CROPS)
    for image, centre in zip(pictures_of(source.images, chosen[:, 0]), chosen[:, 1:], strict=True):
        last = np.maximum(np.array(image.shape[:2]) - _CALIBRATION_PX, 0)
        top, left = (centre - _CALIBRATION_PX // 2).clip(0, last)
        crop = scaling.apply(image[top:, left:][:_CALIBRATION_PX, :_CALIBRATION_PX], "image")
        yield crop * (1 + random.uniform(-_GAIN, _GAIN)), np.ones(crop.shape[:2], bool)


def draw_crop(
    source: CropSource, key: Array, *, scaling: Scaling, side_px: int, mirror: bool
) -> tuple[Array, Array, Array]:
    """Return a scaled float32 crop (s, s, channels), where it is inside its image, and its labels.

    It is never resampled. Its brightness and noise vary a little, and with `mirror` it takes any
    of the eight orientations of a square.
    """
    pool, channels = source.images, len(scaling.mean)
    which, choices, noise = jax.random.split(key, 3)
    centre = jnp.asarray(source.centres)[jax.random.randint(which, (), 0, len(source.centres))]
    start, shape = jnp.asarray(pool.starts)[centre[0]], jnp.asarray(pool.shapes)[centre[0]]
    u = jax.random.uniform(choices, (8 + channels,))
    corner = centre[1:] - (u[:2] * side_px).astype(jnp.int32)
    corner = jnp.clip(corner, 0, jnp.maximum(shape - side_px, 0))
    down, across = jnp.indices((side_px, side_px))
    if mirror:
        down, across = jnp.where(u[2] < 0.5, jnp.stack([across, down]), jnp.stack([down, across]))
        down = jnp.where(u[3] < 0.5, side_px - 1 - down, down)
        across = jnp.where(u[4] < 0.5, side_px - 1 - across, across)
    rows, columns = corner[0] + down, corner[1] + across
    inside = (rows < shape[0]) & (columns < shape[1])
    flat = start + jnp.where(inside, rows * shape[1] + columns, 0)

    mean, spread = np.array([scaling.mean, scaling.spread], np.float32)[:, None, None]
    pixels = jnp.asarray(pool.pixels)[flat].astype(jnp.float32)
    pixels = jnp.nan_to_num((pixels - mean) / spread, posinf=0, neginf=0)
    # After scaling, because a camera's black level may be far above the range of its signal.
    gain = 1 + _GAIN * (u[5] + u[8:] - 1)
    pixels = pixels * gain[None, None] + _OFFSET * (2 * u[7] - 1)
    pixels += _NOISE * u[6] ** 2 * jax.random.normal(noise, pixels.shape)
    return pixels, inside, jnp.asarray(source.labels)[flat]
