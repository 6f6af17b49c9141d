"""Makes a photograph look as if another camera had taken it, of another eye."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxvessel.training import jpeg
from jaxvessel.training.draws import Draws
from jaxvessel.training.planes import along_both_axes, area_matrix, bilinear_matrix, mix_channels

_BLUR_RADIUS_PX = 5


def degrade(image: Array, key: Array, strength: float = 1.0) -> Array:
    """Vary lesions, haze, lighting, colour, sharpness, noise and compression.

    Args:
        image: float32 RGB (side, side, 3), levels 0 to 255.
        key: A random key.
        strength: Scales how often each change is made; 0 makes none.

    Returns:
        The same shape, in whole levels.
    """
    key, noise_key = jax.random.split(key)
    draws = Draws(key, 4096, strength)
    x = jnp.moveaxis(image, -1, 0) / 255
    for change in (_lesions, _haze, _colour, _black_level, _sharpness):
        x = change(lax.optimization_barrier(x), draws)  # or XLA repeats earlier steps in later ones
    grain = lax.optimization_barrier(jax.random.normal(noise_key, x.shape))
    grain = jnp.where(draws.between(0, 1) < 0.5, grain, grain[:1])
    x = x + grain * draws.chance(0.3) * draws.between(0, 0.17) ** 2 * jnp.sqrt(jnp.maximum(x, 0.02))
    x = lax.optimization_barrier(_monochrome(lax.optimization_barrier(jnp.clip(x, 0, 1)), draws))
    x = jnp.where(draws.chance(0.25), jpeg.compress(x, draws.between(60, 98)), x)
    return jnp.moveaxis(jnp.round(255 * jnp.clip(x, 0, 1)), 0, -1)


def impair(image: Array, key: Array) -> Array:
    """Make a poor photograph: a hazy one, a small one that was enlarged, or a coarse JPEG.

    One of the three faults is always made, and each of the others now and then. They come in the
    order in which they arise: in the eye, on the sensor and in the file.

    Args:
        image: float32 RGB (side, side, 3), levels 0 to 255.
        key: A random key.

    Returns:
        The same shape, in whole levels.
    """
    key, noise_key = jax.random.split(key)
    draws, side = Draws(key, 64), len(image)
    main = jnp.digitize(draws.between(0, 1), jnp.array([0.3, 0.5]))
    hazy, small, compressed = ((main == fault) | draws.chance(0.12) for fault in range(3))
    x = jnp.moveaxis(image, -1, 0) / 255

    level = x.mean((1, 2), keepdims=True)
    veil = level + draws.between(0, 0.8) * (level.max() * draws.between(0.7, 1.1, 3, 1, 1) - level)
    x += hazy * draws.between(0.2, 0.75) * (1 + 0.08 * draws.field(3, side))[None] * (veil - x)

    # The sensor is larger than the crop, so that JPEG's blocks can begin anywhere in it.
    pixels, sensor = jnp.arange(side), jnp.arange(side + jpeg.BLOCK_PX)
    pitch_px = jnp.where(small, draws.between(1.3, 2.4), 1)
    sigma_px = hazy * draws.between(0.3, 2.4)
    onto_sensor, back = [], []
    for _axis in range(2):
        offset = jnp.floor(draws.between(0, jpeg.BLOCK_PX))
        sigma = sigma_px * draws.between(0.8, 1.2) + 0.01
        blur = jnp.exp(-0.5 * ((pixels[:, None] - pixels[None]) / sigma) ** 2)
        blur = jnp.where(blur > 1e-4, blur, 0)  # denormal numbers are slow
        centres = (sensor - offset + 0.5) * pitch_px - 0.5
        onto_sensor.append(area_matrix(centres, pitch_px, side) @ (blur / blur.sum(1)[:, None]))
        back.append(bilinear_matrix((pixels + 0.5) / pitch_px - 0.5 + offset, len(sensor)))
    x = along_both_axes(onto_sensor[0], onto_sensor[1], x)
    grain = jax.random.uniform(noise_key, x.shape, minval=-(3**0.5), maxval=3**0.5)
    x = jnp.clip(x + hazy * draws.between(0, 2 / 255) * lax.optimization_barrier(grain), 0, 1)
    x = lax.optimization_barrier(jnp.round(255 * x) / 255)
    x = jnp.where(compressed, jpeg.compress(x, 15 * 4 ** draws.between(0, 1)), x)
    x = along_both_axes(back[0], back[1], x)
    return jnp.moveaxis(jnp.round(255 * jnp.clip(x, 0, 1)), 0, -1)


def _lesions(x: Array, draws: Draws) -> Array:
    """Ragged blots, dark like haemorrhages and bright like exudates. Vessels show through."""
    side = x.shape[-1]
    fine, coarse = draws.field(min(48, side // 5), side), draws.field(min(16, side // 16), side)
    mix = draws.between(0.3, 1.4)
    blots = jnp.cos(mix) * fine + jnp.sin(mix) * coarse
    dark = jnp.clip((blots - draws.between(1.6, 2.8)) * draws.between(1, 5), 0, 1)
    bright = jnp.clip((-blots - draws.between(1.2, 2.6)) * draws.between(1, 5), 0, 1)
    dark *= draws.chance(0.2) * draws.between(0.1, 0.45)
    bright *= draws.chance(0.2) * draws.between(0.1, 0.7)
    blood, lipid = np.array([0.4, 1, 0.7], np.float32), np.array([0.4, 1, 0.6], np.float32)
    return x * (1 - blood[:, None, None] * dark[None] + lipid[:, None, None] * bright[None])


def _haze(x: Array, draws: Draws) -> Array:
    """A cataract's veil, and uneven light."""
    side = x.shape[-1]
    veil = draws.chance(0.2) * draws.between(0.1, 0.6) * (1 + 0.2 * draws.field(3, side))[None]
    level = x.mean((1, 2), keepdims=True)
    x = x + jnp.clip(veil, 0, 0.8) * (level + draws.between(0, 0.2) - x)
    return x * jnp.exp(draws.chance(0.4) * draws.between(0, 0.35) * draws.field(3, side))[None]


def _colour(x: Array, draws: Draws) -> Array:
    varied = draws.chance(0.65)
    grey = _luma(x)
    x = grey + (x - grey) * (1 + varied * draws.between(-0.35, 0.2))
    gamma = jnp.exp(varied * (draws.between(-0.35, 0.35) + draws.between(-0.12, 0.12, 3, 1, 1)))
    gain = varied * (draws.between(-0.35, 0.25) + draws.between(-0.25, 0.25, 3, 1, 1))
    gain -= draws.chance(0.1) * draws.between(0, 1.2)  # underexposed
    gain -= (
        draws.chance(0.08) * draws.between(0, 1) * np.array([0, 1, 2], np.float32)[:, None, None]
    )  # red
    return jnp.exp(gamma * jnp.log(jnp.maximum(x, 1e-6)) + gain)


def _black_level(x: Array, draws: Draws) -> Array:
    """Cut off the shadows, as some cameras do. Where no green is left, vessels show only in red."""
    crushed = draws.chance(0.08)
    level = jnp.minimum(draws.between(0.5, 1.2) * x[1].mean(), 0.7 * x[0].mean())
    return jnp.maximum(x - crushed * level, 0) * (1 + crushed * draws.between(0, 0.8))


def _sharpness(x: Array, draws: Draws) -> Array:
    sigma = 0.4 + draws.between(0, 1.35) ** 2
    taps = jnp.exp(-0.5 * (np.arange(-_BLUR_RADIUS_PX, _BLUR_RADIUS_PX + 1) / sigma) ** 2)

    def smooth(planes: Array, axis: int) -> Array:
        padding = [(_BLUR_RADIUS_PX,) * 2 if a == axis else (0, 0) for a in range(planes.ndim)]
        # The barrier stops XLA from computing each pixel again for every tap that reads it.
        padded, side = lax.optimization_barrier(jnp.pad(planes, padding)), planes.shape[axis]
        shifted = (lax.slice_in_dim(padded, i, i + side, axis=axis) for i in range(len(taps)))
        return jnp.asarray(sum(tap * plane for tap, plane in zip(taps, shifted, strict=True)))

    covered = lax.optimization_barrier(smooth(jnp.ones(x.shape[-1]), 0))
    blurred = smooth(smooth(x, 1), 2) / jnp.outer(covered, covered)[None]
    amount = jnp.where(draws.chance(0.25), 1, draws.chance(0.15) * draws.between(-1.5, 0))
    return x + amount * (blurred - x)


def _monochrome(x: Array, draws: Draws) -> Array:
    """Greyscale, red-free, or a scanning laser's missing blue."""
    x = x * jnp.where(draws.chance(0.03), np.array([1, 1, 0], np.float32), 1)[:, None, None]
    return jnp.where(draws.chance(0.12), jnp.where(draws.between(0, 1) < 0.5, _luma(x), x[1:2]), x)


def _luma(x: Array) -> Array:
    return mix_channels(jpeg.LUMA[None], x)
