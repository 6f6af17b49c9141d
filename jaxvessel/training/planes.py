"""Linear maps of pictures that are laid out as (channels, height, width), for augmentation."""

import jax.numpy as jnp
import numpy as np
from jax import Array


def mix_channels(matrix: np.ndarray, x: Array) -> Array:
    """Multiply each pixel by a matrix. Spelt out, since XLA's CPU sums short axes slowly."""
    return jnp.stack([r * x[0] + g * x[1] + b * x[2] for r, g, b in matrix.tolist()])


def along_both_axes(rows: Array, columns: Array, x: Array) -> Array:
    """Resample each plane with one (new side, old side) matrix for each axis."""
    return jnp.einsum("ij,cjk,lk->cil", rows, x, columns, precision="highest")


def area_matrix(centres: Array, width_px: Array | float, side: int) -> Array:
    """Return the (centres, side) matrix that averages a line over a span around each centre."""
    distance = abs(jnp.clip(centres, 0, side - 1)[:, None] - jnp.arange(side)[None])
    overlap = jnp.clip((width_px + 1) / 2 - distance, 0, 1)
    return overlap / overlap.sum(1, keepdims=True)


def bilinear_matrix(places: Array, side: int) -> Array:
    """Return the (places, side) matrix that interpolates a line between its pixels."""
    return area_matrix(places, 1, side)


def gaussian_matrix(sigma_px: Array, side: int) -> Array:
    """Return the (side, side) matrix that blurs a line, without darkening its ends."""
    pixels = jnp.arange(side)
    weights = jnp.exp(-0.5 * ((pixels[:, None] - pixels[None]) / sigma_px) ** 2)
    weights = jnp.where(weights > 1e-4, weights, 0)  # denormal numbers are slow
    return weights / weights.sum(1, keepdims=True)
