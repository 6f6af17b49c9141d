"""Local contrast: removes lighting, colour cast and exposure from a photograph."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxvessel_kernels.layers import Implementation

CELL_PX = 8  # statistics are gathered in square cells, where smoothing is nearly free
_MEAN_SIGMA_CELLS, _SPREAD_SIGMA_CELLS = 1.5, 4.0
_DARK_LEVEL = 6.0  # added to the mean, so that noise in a black channel is not blown up
_SPREAD_FLOOR = 0.01
LIMIT = 8.0


def _radius(sigma_cells: float) -> int:
    return int(np.ceil(2 * sigma_cells))


REACH_PX = CELL_PX * (_radius(_MEAN_SIGMA_CELLS) + _radius(_SPREAD_SIGMA_CELLS) + 2)


def local_contrast(image: Array, inside: Array, implementation: Implementation = "xla") -> Array:
    """Each channel's relative difference from its local mean, in units of the local spread.

    The spread is that of the middle channel (green), so ratios between channels survive.
    Only pixels inside the mask count, and only those within `REACH_PX`.

    Args:
        image: (height, width, channels), levels 0 to 255. Sides are multiples of `CELL_PX`.
        inside: (height, width) bool.
        implementation: "numba" is for uint8 RGB on the CPU.

    Returns:
        float32 (height, width, channels), zero outside the mask.
    """
    height, width, channels = image.shape
    if height % CELL_PX or width % CELL_PX or inside.shape != (height, width):
        raise ValueError(f"expected sides in multiples of {CELL_PX}: {image.shape}, {inside.shape}")
    if implementation == "numba":
        from jaxvessel_kernels.contrast import cpu

        if (channels, image.dtype, inside.dtype) != (3, jnp.uint8, bool):
            raise ValueError(f"the Numba contrast cannot take {image.dtype}{list(image.shape)}")

        def call(shape: tuple[int, ...], *arrays: Array) -> Array:
            result = jax.ShapeDtypeStruct(shape, jnp.float32)
            return jax.ffi.ffi_call(cpu.TARGET, result, vmap_method="broadcast_all")(*arrays)

        sums = call((5, height // CELL_PX + 2, width // CELL_PX + 2), image, inside)
        return call(image.shape, image, inside, *_mean_and_gain(sums))

    weight = inside.astype(jnp.float32)[None]
    planes = jnp.moveaxis(image, -1, 0).astype(jnp.float32) * weight
    squares = planes[channels // 2][None] ** 2
    mean, gain = _mean_and_gain(jnp.concatenate([_cell_sums(p) for p in (weight, planes, squares)]))
    contrast = jnp.clip((planes - _enlarge(mean)) * _enlarge(gain), -LIMIT, LIMIT)
    return jnp.moveaxis(contrast * weight, 0, -1)


def _mean_and_gain(sums: Array) -> tuple[Array, Array]:
    """By cell, from its count of pixels, each channel's sum and the middle one's sum of squares."""
    count, total, squares = sums[:1], sums[1:-1], sums[-1:]
    middle = slice(len(total) // 2, len(total) // 2 + 1)
    smooth = _smooth(sums[:-1], _MEAN_SIGMA_CELLS)
    mean = smooth[1:] / (smooth[:1] + 1e-6)
    deviation = squares - 2 * mean[middle] * total[middle] + mean[middle] ** 2 * count
    relative = jnp.maximum(deviation, 0) / (mean[middle] + _DARK_LEVEL) ** 2
    smooth = _smooth(jnp.concatenate([count, relative]), _SPREAD_SIGMA_CELLS)
    spread = jnp.sqrt(smooth[1:] / (smooth[:1] + 1e-6))
    return mean, 1 / ((mean + _DARK_LEVEL) * (spread + _SPREAD_FLOOR))


def _cell_sums(planes: Array) -> Array:
    """Sums by cell, with a ring of empty cells so that edges interpolate like anywhere else."""
    count, height, width = planes.shape
    rows = planes.reshape(count, height // CELL_PX, CELL_PX, width).sum(2)
    cells = rows.reshape(count, -1, width // CELL_PX, CELL_PX).sum(3)
    return jnp.pad(cells, ((0, 0), (1, 1), (1, 1)))


def _smooth(cells: Array, sigma_cells: float) -> Array:
    def gaussian(side: int) -> np.ndarray:
        distance = np.abs(np.subtract.outer(np.arange(side), np.arange(side)))
        return np.exp(-0.5 * (distance / sigma_cells) ** 2) * (distance <= _radius(sigma_cells))

    rows, columns = (gaussian(side).astype(np.float32) for side in cells.shape[1:])
    return jnp.einsum("ij,cjk,kl->cil", rows, cells, columns, precision="highest")


def _enlarge(cells: Array) -> Array:
    """Bilinear interpolation between the centres of cells, dropping the ring."""
    offset = (np.arange(CELL_PX, dtype=np.float32) + 0.5) / CELL_PX - 0.5
    for axis in (2, 1):
        side = cells.shape[axis] - 2
        shape = [CELL_PX if a == axis + 1 else 1 for a in range(4)]
        shares = (np.maximum(-offset, 0), 1 - np.abs(offset), np.maximum(offset, 0))
        spread = sum(
            jnp.expand_dims(lax.slice_in_dim(cells, i, i + side, axis=axis), axis + 1)
            * share.reshape(shape)
            for i, share in enumerate(shares)
        )
        cells = lax.collapse(jnp.asarray(spread), axis, axis + 2)
    return cells
