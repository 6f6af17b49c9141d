"""Draws and transforms training patches, on the device."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxvessel.fundus.liskowski.variants import Variant

COPIES = 11  # of an augmented sample: itself and ten transforms
_BORDER_PX = 32  # room for the farthest pixel of a rotated and shrunken patch


class Example(NamedTuple):
    """A photograph (h, w, 3), its vessels (h, w) from 0 to 1 and where samples may be centred."""

    pixels: np.ndarray
    vessels: np.ndarray
    eligible: np.ndarray


class Positions(NamedTuple):
    """Every eligible position of a set of photographs.

    Attributes:
        planes: float16 (images, h, w, 4): the colours, then the vessels, with a border of zeros.
        positions: Indices into a flattened (h, w). Image by image, background before vessel.
        starts: (images, 3): where in `positions` each image and its vessels start, and it ends.
    """

    planes: Array
    positions: Array
    starts: Array


def gather(examples: Sequence[Example]) -> Positions:
    """Stack examples, each of which has an eligible position."""
    sides = np.max([example.eligible.shape for example in examples], 0) + 2 * _BORDER_PX
    planes = np.zeros((len(examples), *sides, 4), np.float16)
    groups = []
    for plane, (pixels, vessels, eligible) in zip(planes, examples, strict=True):
        part = plane[_BORDER_PX:, _BORDER_PX:][: len(vessels), : vessels.shape[1]]
        part[..., :3], part[..., 3] = pixels, vessels
        for members in (vessels < 0.5, vessels >= 0.5):
            rows, columns = np.nonzero(eligible & members)
            groups.append(((rows + _BORDER_PX) * sides[1] + columns + _BORDER_PX).astype(np.int32))
    edges = np.cumsum([0, *map(len, groups)], dtype=np.int32)
    starts = np.stack([edges[:-1:2], edges[1::2], edges[2::2]], 1)
    return Positions(*jax.device_put((planes, np.concatenate(groups), starts)))


def draw(
    pool: Positions, variant: Variant, key: Array, count: int, samples_per_image: int | None = None
) -> tuple[Array, Array]:
    """Draw `count` float32 patches (count, p, p, 3) and their labels (count, s, s).

    With `samples_per_image`, they come from one fixed set of that many for each image, and for an
    augmented variant from a fixed set of `COPIES` of each. A sample's number seeds all that is
    random about it, so the set is never stored.
    """
    images = len(pool.planes)
    which, number, copy = jax.random.randint(
        key, (3, count), 0, jnp.array([[images], [samples_per_image or 2**30], [COPIES]])
    )

    def sample(image: Array, number: Array, copy: Array) -> tuple[Array, Array]:
        own = jax.random.fold_in(jax.random.fold_in(jax.random.key(0), image), number)
        low, middle, high = pool.starts[image]
        if variant.balanced:
            # An image that lacks one class gives the other.
            vessel = (middle == low) | ((number % 2 == 1) & (middle < high))
            low, high = jnp.where(vessel, middle, low), jnp.where(vessel, high, middle)
        position = pool.positions[jax.random.randint(own, (), low, high)]
        centre = jnp.stack(jnp.divmod(position, pool.planes.shape[2]))
        side, margin = variant.patch_px, (variant.patch_px - variant.output_px) // 2
        if variant.augment and variant.augment != "mirrors":
            transform = {"paper": _as_in_the_paper, "cameras": _as_by_other_cameras}
            copy_key = jax.random.fold_in(own, copy + 1)
            patch = transform[variant.augment](pool.planes, image, centre, side, copy_key, copy)
        else:
            corner = (image, *(centre - side // 2), 0)
            patch = lax.dynamic_slice(pool.planes, corner, (1, side, side, 4))[0]
        if variant.augment == "mirrors":  # the number's lowest bit is taken by the class
            for bit, mirror in enumerate([jnp.flipud, jnp.fliplr, lambda p: p.swapaxes(0, 1)]):
                patch = jnp.where((number >> (bit + 1)) % 2, mirror(patch), patch)
        patch = patch.astype(jnp.float32)
        return patch[..., :3], patch[margin : side - margin, margin : side - margin, 3]

    return jax.vmap(sample)(which, number, copy)


def _as_in_the_paper(
    planes: Array, image: Array, centre: Array, side: int, key: Array, copy: Array
) -> Array:
    # Scale, angle, flip (none, down or across), and the powers of saturation and value.
    low, high = jnp.array([0.7, -np.pi / 2, 0, 0.25, 0.25]), jnp.array([1.2, np.pi / 2, 3, 4, 4])
    chosen = jax.random.uniform(key, (5,), minval=low, maxval=high)
    scale, angle, flip, *powers = jnp.where(copy > 0, chosen, jnp.array([1, 0, 0, 1, 1]))
    mirror = jnp.where(jnp.floor(flip) == jnp.array([1, 2]), -1, 1)
    patch = warp(planes, image, centre, side, scale, angle, mirror)
    return patch.at[..., :3].set(255 * raise_hsv(patch[..., :3] / 255, *powers))


def _as_by_other_cameras(
    planes: Array, image: Array, centre: Array, side: int, key: Array, copy: Array
) -> Array:
    """Vary the size, colour balance and noise of a patch of local contrast."""
    choices, noise = jax.random.split(key)
    size, turn, flip, grey, gain, red, blue, grain = jax.random.uniform(choices, (8,))
    # Interpolation blurs, so some copies only turn by right angles, and keep their colours.
    sharp = copy < 4
    scale = jnp.where(sharp, 1, 1.4 ** (2 * size - 1))
    angle = 2 * np.pi * jnp.where(sharp, jnp.floor(4 * turn) / 4, turn)
    mirror = jnp.where(flip < jnp.array([0, 0.5]), -1, 1)
    patch = warp(planes, image, centre, side, scale, angle, mirror)
    colours = patch[..., :3] * jnp.stack([1.6 * red, 1, 1.6 * blue])[None, None]
    colours += 0.4 * grain**2 * jax.random.normal(noise, colours.shape)
    colours = 1.5 ** (2 * gain - 1) * jnp.where(grey < 0.15, colours[..., 1:2], colours)
    return patch.at[..., :3].set(jnp.where(copy < 3, patch[..., :3], colours))


def warp(
    planes: Array, image: Array, centre: Array, side: int, scale: Array, angle: Array, mirror: Array
) -> Array:
    """Cut a float32 (side, side, channels) patch that is enlarged, turned and mirrored."""
    offsets = (jnp.arange(side) - side // 2) / scale
    down, across = mirror[0] * offsets[:, None], mirror[1] * offsets[None, :]
    rows = jnp.cos(angle) * down - jnp.sin(angle) * across
    columns = jnp.sin(angle) * down + jnp.cos(angle) * across
    total = jnp.zeros((side, side, planes.shape[-1]))
    for row in (jnp.floor(rows), jnp.floor(rows) + 1):
        for column in (jnp.floor(columns), jnp.floor(columns) + 1):
            share = (1 - jnp.abs(rows - row)) * (1 - jnp.abs(columns - column))
            near = planes[image, centre[0] + row.astype(int), centre[1] + column.astype(int)]
            total += share[..., None] * near
    return total


def raise_hsv(rgb: Array, saturation_power: Array, value_power: Array) -> Array:
    """Raise the saturation and value of (..., 3) colours, from 0 to 1, and keep their hue."""
    value = rgb.max(-1, keepdims=True)
    chroma = value - rgb.min(-1, keepdims=True)
    saturation = chroma / jnp.maximum(value, 1e-6)
    shortfall = (value - rgb) / jnp.maximum(chroma, 1e-6)  # 0 for the largest channel, 1 the least
    return value**value_power * (1 - saturation**saturation_power * shortfall)
