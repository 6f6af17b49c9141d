"""Makes a photograph look as if another camera had taken it, of another eye."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxvessel.training import jpeg
from jaxvessel.training.draws import Draws
from jaxvessel.training.planes import (
    along_both_axes,
    area_matrix,
    bilinear_matrix,
    gaussian_matrix,
    mix_channels,
)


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
    changes: list[tuple[float, Callable[..., Array]]] = [
        (0.36, _lesions),
        (0.2, _haze),
        (0.4, _uneven_light),
        (0.65, _colour),
        (0.17, _underexposed),
        (0.08, _black_level),
        (0.36, _sharpness),
        (0.3, partial(_grain, key=noise_key)),
        (0.03, _no_blue),
        (0.12, _monochrome),
        (0.25, lambda x, draws: jpeg.compress(jnp.clip(x, 0, 1), draws.between(60, 98))),
    ]
    for probability, change in changes:
        x = change_if(draws.chance(probability), partial(change, draws=draws), x)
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
        blur = gaussian_matrix(sigma_px * draws.between(0.8, 1.2) + 0.01, side)
        centres = (sensor - offset + 0.5) * pitch_px - 0.5
        onto_sensor.append(area_matrix(centres, pitch_px, side) @ blur)
        back.append(bilinear_matrix((pixels + 0.5) / pitch_px - 0.5 + offset, len(sensor)))
    x = along_both_axes(onto_sensor[0], onto_sensor[1], x)
    grain = jax.random.uniform(noise_key, x.shape, minval=-(3**0.5), maxval=3**0.5)
    x = jnp.round(255 * jnp.clip(x + hazy * draws.between(0, 2 / 255) * grain, 0, 1)) / 255
    x = change_if(compressed, partial(jpeg.compress, quality=draws.factor(15, 60)), x)
    x = along_both_axes(back[0], back[1], x)
    return jnp.moveaxis(jnp.round(255 * jnp.clip(x, 0, 1)), 0, -1)


def change_if(condition: Array, change: Callable[[Array], Array], x: Array) -> Array:
    """Make a change or skip it. A branch also stops XLA from repeating it inside later steps."""
    return jnp.asarray(lax.cond(condition, change, lambda x: x, x))


def _lesions(x: Array, draws: Draws) -> Array:
    """Ragged blots, dark like haemorrhages and bright like exudates. Vessels show through."""
    side = x.shape[-1]
    fine, coarse = draws.field(min(48, side // 5), side), draws.field(min(16, side // 16), side)
    mix = draws.between(0.3, 1.4)
    blots = jnp.cos(mix) * fine + jnp.sin(mix) * coarse
    dark = jnp.clip((blots - draws.between(1.6, 2.8)) * draws.between(1, 5), 0, 1)
    bright = jnp.clip((-blots - draws.between(1.2, 2.6)) * draws.between(1, 5), 0, 1)
    kind = draws.between(0, 1)  # in the middle, both
    dark *= (kind < 0.55) * draws.between(0.1, 0.45)
    bright *= (kind > 0.45) * draws.between(0.1, 0.7)
    blood, lipid = np.array([0.4, 1, 0.7], np.float32), np.array([0.4, 1, 0.6], np.float32)
    return x * (1 - blood[:, None, None] * dark[None] + lipid[:, None, None] * bright[None])


def _haze(x: Array, draws: Draws) -> Array:
    """Lay a cataract's veil over the picture."""
    veil = draws.between(0.1, 0.6) * (1 + 0.2 * draws.field(3, x.shape[-1]))[None]
    level = x.mean((1, 2), keepdims=True)
    return x + jnp.clip(veil, 0, 0.8) * (level + draws.between(0, 0.2) - x)


def _uneven_light(x: Array, draws: Draws) -> Array:
    return x * jnp.exp(draws.between(0, 0.35) * draws.field(3, x.shape[-1]))[None]


def _colour(x: Array, draws: Draws) -> Array:
    grey = _luma(x)
    x = grey + (x - grey) * draws.between(0.65, 1.2)
    gamma = jnp.exp(draws.between(-0.35, 0.35) + draws.between(-0.12, 0.12, 3, 1, 1))
    gain = draws.between(-0.35, 0.25) + draws.between(-0.25, 0.25, 3, 1, 1)
    return jnp.exp(gamma * jnp.log(jnp.maximum(x, 1e-6)) + gain)


def _underexposed(x: Array, draws: Draws) -> Array:
    """Dim all channels, or only green and blue."""
    evenly = draws.between(0, 1) < 0.55
    loss = jnp.where(evenly, 1.2, np.array([0, 1, 2], np.float32)) * draws.between(0, 1)
    return x * jnp.exp(-loss)[:, None, None]


def _black_level(x: Array, draws: Draws) -> Array:
    """Cut off the shadows, as some cameras do. Where no green is left, vessels show only in red."""
    level = jnp.minimum(draws.between(0.5, 1.2) * x[1].mean(), 0.7 * x[0].mean())
    return jnp.maximum(x - level, 0) * draws.between(1, 1.8)


def _sharpness(x: Array, draws: Draws) -> Array:
    """Blur the picture or, less often, sharpen it."""
    blur = gaussian_matrix(0.4 + draws.between(0, 1.35) ** 2, x.shape[-1])
    amount = jnp.where(draws.between(0, 1) < 0.7, 1, draws.between(-1.5, 0))
    return x + amount * (along_both_axes(blur, blur, x) - x)


def _grain(x: Array, draws: Draws, key: Array) -> Array:
    grain = jax.random.normal(key, x.shape)
    grain = jnp.where(draws.between(0, 1) < 0.5, grain, grain[:1])
    return x + grain * draws.between(0, 0.17) ** 2 * jnp.sqrt(jnp.maximum(x, 0.02))


def _no_blue(x: Array, draws: Draws) -> Array:
    """Take out blue, which a scanning laser does not have."""
    return x.at[2].set(0)


def _monochrome(x: Array, draws: Draws) -> Array:
    """Make the picture grey or red-free."""
    x = jnp.clip(x, 0, 1)
    return jnp.broadcast_to(jnp.where(draws.between(0, 1) < 0.5, _luma(x), x[1:2]), x.shape)


def _luma(x: Array) -> Array:
    return mix_channels(jpeg.LUMA[None], x)
