"""Narrow layers in Pallas, for an NVIDIA GPU.

cuDNN's tiles are too wide for 16 or 32 channels, and XLA then makes a second pass for the shortcut
and the mask. Here each block of pixels is read, multiplied and finished in one.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

WIDTHS = (16, 32)  # output channels; from 64 up, cuDNN is as fast
_BLOCK_PX, _WARPS = 128, 4
_LEAST_DEPTH, _MOST_DEPTH = 16, 64  # of one matrix product


def convolve(
    x: Array,
    kernel: Array,
    bias: Array,
    inside: Array,
    residual: Array | None,
    *,
    stride: int,
    interpret: bool = False,
) -> Array:
    """`conv3` with a stride of 1, and `down` with 2. `interpret` runs it slowly on any device."""
    taps, c_out = kernel.shape[0], kernel.shape[-1]
    # Without zero padding, a row of taps is one run in memory, and can be read as one.
    pixels_per_run = 1 if stride == 1 else taps
    spare = -x.shape[-1] % (_LEAST_DEPTH // math.gcd(pixels_per_run, _LEAST_DEPTH))
    x = jnp.pad(x, [(0, 0), (0, 0), (0, spare)])
    kernel = jnp.pad(kernel, [(0, 0), (0, 0), (0, spare), (0, 0)])
    depth = math.gcd(pixels_per_run * x.shape[-1], _MOST_DEPTH)
    block = partial(_block, source=x.shape, shape=inside.shape, stride=stride, depth=depth)
    shortcuts = [] if residual is None else [residual.reshape(-1, c_out)]
    return pl.pallas_call(
        block,
        jax.ShapeDtypeStruct((inside.size, c_out), x.dtype),
        grid=(pl.cdiv(inside.size, _BLOCK_PX),),
        compiler_params=triton.CompilerParams(num_warps=_WARPS, num_stages=1),
        interpret=interpret,
        name="convolve",
    )(x.ravel(), kernel.reshape(taps, -1, c_out), bias, inside.ravel(), *shortcuts).reshape(
        *inside.shape, c_out
    )


def _block(
    x: Any, kernel: Any, bias: Any, inside: Any, *rest: Any,
    source: tuple[int, ...], shape: tuple[int, ...], stride: int, depth: int,
) -> None:  # fmt: skip
    """`_BLOCK_PX` consecutive pixels of the output. The arguments are references to flat arrays."""
    *shortcuts, out = rest
    (height, width, c_in), (taps, run, c_out) = source, kernel.shape
    first = pl.program_id(0) * _BLOCK_PX
    pixels = first + jnp.arange(_BLOCK_PX)
    exists = pixels < math.prod(shape)
    keep = triton.load(inside.at[pl.ds(first, _BLOCK_PX)], mask=exists, other=False)
    padding = 1 if stride == 1 else 0
    top = jax.lax.div(pixels, shape[1]) * stride - padding
    left = jax.lax.rem(pixels, shape[1]) * stride - padding
    total = jnp.broadcast_to(bias[...].astype(jnp.float32)[None], (_BLOCK_PX, c_out))
    for row in range(taps):
        y = top + row
        for start in range(0, run, depth):
            column = left + start // c_in
            wanted = keep & (y >= 0) & (y < height) & (column >= 0) & (column < width)
            at = ((y * width + left) * c_in + start)[:, None] + jnp.arange(depth)[None]
            values = triton.load(x.at[at], mask=wanted[:, None], other=0)
            weights = kernel[row, pl.ds(start, depth), :]
            total += jnp.dot(values, weights, preferred_element_type=jnp.float32)
    here = pl.ds(first, _BLOCK_PX), slice(None)
    for shortcut in shortcuts:
        total += triton.load(shortcut.at[here], mask=keep[:, None], other=0).astype(jnp.float32)
    total = jnp.where(keep[:, None], jnp.maximum(total, 0), 0)
    triton.store(out.at[here], total.astype(out.dtype), mask=exists[:, None])
