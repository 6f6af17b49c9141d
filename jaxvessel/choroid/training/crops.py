"""Random crops that make one device's thin choroids look like those of many eyes and devices.

A crop is bent, zoomed and stretched under the inner boundary, and may gain a detachment. Then it
fades with depth, and gains shadows, speckle and another grey scale. It all runs on the device.
"""

import math
from typing import NamedTuple

import cv2
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxvessel.choroid.model import BAND_ROWS, COLUMN_UM, ROW_UM, network_levels
from jaxvessel.choroid.training.examples import Example, Labels
from jaxvessel.training.draws import Draws
from jaxvessel_kernels.choroid.grid import FINE

ROWS, COLUMNS = 192, 96
_THICKEST_UM = 680.0  # No choroid is stretched past this,
_UNSTRETCHED_UM = 16.0  # and the stretch begins this far down, so as not to mark the boundary.
_RETINA_UM = 280.0
_DRAWS = 96  # A crop uses no more random numbers than this.
_SD_ROWS = (1.2, 0.7, 1.3)  # Of the targets for the surface, inner and outer boundaries


class Crop(NamedTuple):
    """One training sample."""

    image: Array  # float32 (ROWS, COLUMNS, 1)
    inside: Array  # bool (ROWS, COLUMNS)
    targets: Array  # float32 (ROWS, COLUMNS, outputs)
    known: Array  # bool (COLUMNS, outputs)


def draw_crop(examples: Example, log_shares: Array, key: Array) -> Crop:
    """Draw one crop from stacked examples, which are chosen in proportion to their shares."""
    which_key, draws_key = jax.random.split(key)
    index, draws = jax.random.categorical(which_key, log_shares), Draws(draws_key, _DRAWS)
    height, width = examples.shape[index]
    across = jnp.arange(COLUMNS) - (COLUMNS - 1) / 2
    down = jnp.arange(ROWS, dtype=jnp.float32)[:, None]

    step = COLUMN_UM / FINE.column_um * draws.factor(0.62, 1.4)
    x = width * draws.between(0.06, 0.94) + jnp.where(draws.chance(0.5), step, -step) * across
    in_width = (x >= 0) & (x <= width - 1)
    x = jnp.clip(x, 0, width - 1.001)

    def along(curves: Array) -> Array:
        left = x.astype(jnp.int32)
        return curves[index, left] * (1 + left - x) + curves[index, left + 1] * (x - left)

    labels, course = Labels(*map(along, examples.labels)), along(examples.course)
    # Depths are in the source's microns, and are measured from the inner boundary.
    origin = jnp.where(jnp.isfinite(labels.inner), labels.inner, course)
    row_um = ROW_UM * draws.factor(0.72, 1.3)
    thickest = jnp.nan_to_num((labels.outer - labels.inner) * FINE.row_um, nan=80).max()
    most = jnp.clip(_THICKEST_UM / thickest * row_um / ROW_UM, 1, 3.2)
    stretch = jnp.where(draws.chance(0.45), draws.factor(0.85, most), 1)

    bend = jnp.where(draws.chance(0.5), 1, draws.between(-0.3, 1.2))
    level = (origin - course + bend * (course - course[COLUMNS // 2])) * FINE.row_um / row_um
    level += draws.between(-0.5, 0.5) * across + draws.between(-0.008, 0.004) * across**2
    # Some crops lie far from the retina, where there are text, padding and mirror images.
    level += jnp.where(draws.chance(0.08), draws.between(-150, 300), draws.between(40, 108))

    lift = _detachment(draws, across) * jnp.isfinite(labels.inner)
    under_rpe = draws.chance(0.75)
    cut = jnp.where(under_rpe, 0, -32.0)  # Or else fluid lies over the pigment epithelium.
    squeeze = 1 + draws.between(0, 1) * jnp.minimum(lift, 120) / _RETINA_UM
    depth = (down - level[None]) * row_um
    source = jnp.where(depth < cut, cut + (depth - cut + lift[None]) * squeeze[None], depth)
    source += jnp.maximum(depth - _UNSTRETCHED_UM, 0) * (1 / stretch - 1)
    z = origin[None] + source / FINE.row_um
    grey = _sample(examples.pixels, index, jnp.clip(z, 0, height - 1.001), x[None])
    dark, bright = examples.levels[index]
    image = (grey - dark) / (bright - dark)

    noise = _noise(draws)
    filling = jnp.where(under_rpe, draws.between(0.05, 0.6), draws.between(0, 0.2))
    filling *= 1 + draws.between(0, 0.35) * noise[4] + 0.08 * noise[0]
    gap = jnp.clip((depth - cut + lift[None]) / 8, 0, 1) * jnp.minimum(lift[None] / 8, 1)
    gap *= jnp.clip((cut - depth + draws.between(-8, 14)) / 8, 0, 1)
    image *= 1 - (depth < cut) * jnp.minimum(lift[None] / 60, 1) * draws.between(-0.1, 0.35)
    image += gap * (filling - image)
    image *= 1 - (depth > 0) * jnp.minimum(lift[None] / 150, 1) * draws.between(0, 0.5)
    image = _degrade(draws, image, depth, across, noise)

    # Beyond the source, and under a random line, is either black padding or the picture's edge.
    floor = jnp.where(draws.chance(0.15), draws.between(110, 200), 1e3)
    shown = (z >= 0) & (z <= height - 1) & in_width[None]
    shown &= down < floor + draws.between(-0.5, 0.5) * across[None]
    inside = shown | draws.chance(0.35)
    image = jnp.where(shown, image, draws.between(-0.2, 0))

    surface = ((labels.surface - origin) * FINE.row_um - cut) / squeeze + cut - lift
    outer = (labels.outer - origin) * FINE.row_um
    outer += jnp.maximum(outer - _UNSTRETCHED_UM, 0) * (stretch - 1)
    rows = level + surface / row_um, level + 0 * labels.inner, level + outer / row_um
    targets, known = _targets(labels, rows, level)
    targets *= shown[..., None]

    # An upside-down retina is a mirror artefact or a wrong export, and has nothing to find.
    turned = draws.chance(0.05)
    image, inside = (jnp.where(turned, a[::-1], a) for a in (image, inside))
    known |= turned | ~in_width[:, None]
    return Crop(network_levels(image)[..., None], inside, targets * ~turned, known)


def _noise(draws: Draws) -> Array:
    """Cut noise (5, ROWS, COLUMNS) from a table, which is far quicker than drawing it.

    There are two Gaussian fields, the same two moved down a row, and a mottle.
    """
    table = np.random.default_rng(0).standard_normal((2, 2 * ROWS, 2 * COLUMNS), np.float32)
    mottle = cv2.GaussianBlur(table[0], (0, 0), 1.5)
    table = np.stack([*table, *np.roll(table, 1, 1), mottle / mottle.std()])
    corner = [draws.between(0, side).astype(jnp.int32) for side in (ROWS, COLUMNS)]
    return jax.lax.map(lambda field: jax.lax.dynamic_slice(field, corner, (ROWS, COLUMNS)), table)


def _sample(pixels: Array, index: Array, z: Array, x: Array) -> Array:
    """Interpolate picture `index` bilinearly at rows `z` and columns `x`."""
    top, left = z.astype(jnp.int32), x.astype(jnp.int32)

    # In a loop, which keeps XLA from fusing the look-ups with all the rest into slow scalar code.
    def corner(step: Array) -> Array:
        return pixels[index, top + step[0], left + step[1]]

    a, b, c, d = jax.lax.map(corner, jnp.array([[0, 0], [0, 1], [1, 0], [1, 1]])) * 1.0
    upper, lower = a + (b - a) * (x - left), c + (d - c) * (x - left)
    return upper + (lower - upper) * (z - top)


def _detachment(draws: Draws, across: Array) -> Array:
    """Return the microns (COLUMNS,) by which drusen or fluid lift each column; mostly 0."""
    lift = jnp.zeros(COLUMNS)
    for _ in range(3):
        radius = draws.factor(2.5, 40)
        dome = jnp.maximum(1 - ((across - draws.between(-45, 45)) / radius) ** 2, 0)
        height = draws.between(4, 26) * jnp.sqrt(radius) + 10
        lift = jnp.maximum(lift, height * dome ** draws.between(0.7, 2))
    waves = across * draws.between(0.03, 0.11)
    ripple = 1 + draws.between(0, 0.3) * (4 * abs(waves - jnp.floor(waves) - 0.5) - 1)
    return lift * ripple * draws.chance(0.3)


def _degrade(draws: Draws, image: Array, depth: Array, across: Array, noise: Array) -> Array:
    """Imitate a device that sees less deep, averages fewer frames and has another grey scale."""
    fading = jnp.where(draws.chance(0.5), draws.between(-0.4, 2.6), 0)
    gain = jnp.exp(-jnp.clip(depth, 0, 800) * fading / 800)
    shadow = jnp.exp(-(((across - draws.between(-48, 48)) / draws.factor(1, 12)) ** 2))
    gain *= 1 - draws.chance(0.3) * draws.between(0.2, 0.8) * shadow[None] * (depth > -220)
    # Through a hole or atrophy, more light reaches the choroid.
    hole = jnp.clip((draws.factor(4, 30) - abs(across - draws.between(-48, 48))) / 2, 0, 1)
    light = jnp.where(depth > 0, draws.between(0.15, 0.7), draws.between(-0.4, 0.1))
    gain *= 1 + draws.chance(0.12) * hole[None] * light * (depth > -90)
    gain *= jnp.exp(draws.between(-0.25, 0.15) + draws.between(-0.005, 0.005) * across[None])
    gamma = draws.factor(0.72, 1.45)
    image = jnp.exp(gamma * jnp.log(jnp.maximum(image * gain, 1e-6))) + jnp.minimum(image, 0)

    grain = noise[:2] + draws.between(0, 1) * noise[2:4]
    strength = draws.chance(0.65) * draws.between(0, 1)
    image *= 1 + strength * draws.between(0, 0.16) * grain[0]
    # Noise adds to the signal's power, so that it hides what is faint and leaves the rest.
    haze = (
        strength * draws.between(0, 0.16) * jnp.maximum(1 + draws.between(0.2, 0.6) * grain[1], 0)
    )
    image = jnp.sqrt(jnp.maximum(image, 0) ** 2 + haze**2) + jnp.minimum(image, 0)
    return jnp.minimum(image + draws.between(-0.06, 0.04), draws.between(0.9, 1.6))


def _targets(labels: Labels, rows: tuple[Array, ...], level: Array) -> tuple[Array, Array]:
    """Return the targets for the three boundaries at `rows`, and where each is known."""
    down = jnp.arange(ROWS, dtype=jnp.float32)[:, None]
    maps = [
        jnp.exp(-0.5 * jnp.clip((down - row[None]) / sd, -7, 7) ** 2) / (sd * math.sqrt(math.tau))
        for row, sd in zip(rows, _SD_ROWS, strict=True)
    ]
    maps.append(jnp.clip(jnp.minimum(down - rows[1][None], rows[2][None] - down) + 0.5, 0, 1))
    band = abs(down - level[None] + BAND_ROWS / 4) < BAND_ROWS / 2
    maps += [band * labels.nerve_head[None], band * labels.fovea[None]]
    targets = jnp.stack(maps, -1)
    known = jnp.isfinite(targets[0]).at[:, 4:].set(jnp.isfinite(jnp.stack(labels[4:], -1)))
    return jnp.nan_to_num(targets), known.at[:, 1:4].max(labels.absent[:, None] > 0.5)
