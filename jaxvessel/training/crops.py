"""Random rotated crops from pictures of mixed sizes, drawn on the device."""

import mmap
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxvessel.errors import UsageError

MAX_PIXELS = 2**31 - 1  # indices are int32


class Pool(NamedTuple):
    """Pictures laid end to end, so that no memory goes on padding."""

    pixels: np.ndarray  # (total, planes)
    starts: np.ndarray  # int32 (pictures,)
    shapes: np.ndarray  # int32 (pictures, 2)
    log_shares: np.ndarray  # float32 (pictures,)


def make_pool(pictures: Iterable[tuple[np.ndarray, float]], folder: Path) -> Pool:
    """Pool (height, width, planes) pictures of one dtype, each with its share of the draws.

    Only one picture is in memory at a time. The pixels are mapped from a file in `folder` that has
    no name, and that goes with the pool. A CPU trains on that mapping without copying it.
    """
    shapes, shares, total = [], [], 0
    with tempfile.TemporaryFile(dir=folder) as file:
        for picture, share in pictures:
            shapes.append(picture.shape[:2])
            shares.append(share)
            if (total := total + picture[..., 0].size) > MAX_PIXELS:
                raise UsageError(
                    f"the training pictures are over the limit of {MAX_PIXELS:,} pixels"
                )
            file.write(picture.tobytes())
        file.flush()
        pixels = np.asarray(np.memmap(file, picture.dtype, "r")).reshape(total, -1)
    sizes = np.prod(shapes, 1)
    starts = (sizes.cumsum() - sizes).astype(np.int32)
    return Pool(pixels, starts, np.array(shapes, np.int32), np.log(shares, dtype=np.float32))


def release_pages(data: Any) -> None:
    """Hand back the pages that have been read of any pools in a pytree. Their values stay.

    The system keeps them cached while it has room, but they stop counting as this process's memory,
    which a job scheduler limits.
    """
    for source in jax.tree.leaves(data):
        while isinstance(source, np.ndarray):
            array, source = source, source.base
            # Writes to a private mapping would be lost. Windows has no such call.
            read_only = isinstance(array, np.memmap) and array.mode == "r"
            if read_only and isinstance(source, mmap.mmap) and hasattr(source, "madvise"):
                source.madvise(mmap.MADV_DONTNEED)


def draw_pictures(pool: Pool, draws: int) -> Iterator[np.ndarray]:
    """Yield the pictures that come up in so many draws, each once."""
    shares = np.exp(pool.log_shares, dtype=float)
    drawn = np.unique(np.random.default_rng(0).choice(len(shares), draws, p=shares / shares.sum()))
    return pictures_of(pool, drawn)


def pictures_of(pool: Pool, numbers: Iterable[int] | None = None) -> Iterator[np.ndarray]:
    """Yield these pictures, or all, as (height, width, planes) views of the pool."""
    for number in range(len(pool.starts)) if numbers is None else numbers:
        height, width = pool.shapes[number]
        yield pool.pixels[pool.starts[number] :][: height * width].reshape(height, width, -1)
        release_pages(pool)


def draw_crop(
    pool: Pool, key: Array, *, side_px: int, zoom: tuple[float, float], exact_share: float
) -> Array:
    """One crop, float32 (side_px, side_px, planes) on the pool's scale, zero off the picture.

    A share of crops is only mirrored and turned by right angles. Interpolation softens a picture,
    and a network that never saw a sharp one would be surprised in use.
    """
    which, rest = jax.random.split(key)
    index = jax.random.categorical(which, pool.log_shares)
    start, shape = jnp.asarray(pool.starts)[index], jnp.asarray(pool.shapes)[index]
    u = jax.random.uniform(rest, (7,))
    exact = u[0] < exact_share
    angle = jnp.where(exact, jnp.floor(4 * u[1]) / 4, u[1]) * 2 * jnp.pi
    scale = jnp.where(exact, 1, 1 / (zoom[0] * (zoom[1] / zoom[0]) ** u[2]))
    stretch = jnp.where(exact, 1, jnp.exp(0.25 * (u[3] - 0.5))) * jnp.where(u[4] < 0.5, -1, 1)
    # Centres fill an ellipse, as a field of view does, and come near enough to see its rim.
    radii = jnp.maximum(shape / 2 - side_px / 6, 0.2 * shape) * jnp.sqrt(u[5])
    bearing = 2 * jnp.pi * u[6]
    centre = jnp.round(shape / 2 + radii * jnp.stack([jnp.sin(bearing), jnp.cos(bearing)]))

    # As a product of matrices, since XLA's CPU would compute the sines again for every pixel.
    cos, sin = scale * jnp.cos(angle), scale * jnp.sin(angle)
    placement = jnp.array([[cos, -sin * stretch, centre[0]], [sin, cos * stretch, centre[1]]])
    steps = np.indices((side_px, side_px), np.float32) - side_px // 2
    y, x = jnp.tensordot(placement, np.r_[steps, np.ones_like(steps[:1])], 1, precision="highest")
    y, x = jnp.where(exact, jnp.round(y), y), jnp.where(exact, jnp.round(x), x)

    def corner(row: Array, column: Array) -> Array:
        weight = (1 - abs(y - row)) * (1 - abs(x - column))
        within = (row >= 0) & (row < shape[0]) & (column >= 0) & (column < shape[1])
        flat = jnp.where(within, row.astype(jnp.int32) * shape[1] + column.astype(jnp.int32), 0)
        return jnp.asarray(pool.pixels)[start + flat] * (weight * within)[..., None]

    top, left = jnp.floor(y), jnp.floor(x)
    return jnp.asarray(sum(corner(top + i, left + j) for i in (0, 1) for j in (0, 1)))
