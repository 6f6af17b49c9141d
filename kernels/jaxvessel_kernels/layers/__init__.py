"""The layers of a masked U-Net, for one image.

Every layer ends in `relu(convolution + bias + residual) * inside`. Because nothing outside the
mask is ever non-zero, a result does not depend on the canvas around it, and the Numba
implementation can skip those pixels altogether.

Arrays are `(*spatial, channels)`, kernels `(*taps, in, out)` and `inside` is bool at the output's
size. "xla" runs anywhere, in 2D or 3D, and has gradients. "numba" is for 2D float32 inference on
the CPU, with output channels in multiples of `CHANNEL_MULTIPLE`. "pallas" is for 2D bfloat16
inference on an NVIDIA GPU, and leaves to XLA the layers that XLA does as fast.
"""

from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array, lax

Implementation = Literal["xla", "numba", "pallas"]
CHANNEL_MULTIPLE = 16


def conv3(
    x: Array,
    kernel: Array,
    bias: Array,
    inside: Array,
    residual: Array | None = None,
    *,
    implementation: Implementation = "xla",
) -> Array:
    """Convolve with three taps per axis and zero padding; the size stays the same."""
    if implementation == "numba":
        return _on_cpu("conv3", x, kernel, bias, inside, residual)
    return _strided(x, kernel, bias, inside, residual, 1, implementation)


def down(
    x: Array, kernel: Array, bias: Array, inside: Array, *, implementation: Implementation = "xla"
) -> Array:
    """Convolve with stride 2 and no padding: a side of n becomes (n - taps) / 2 + 1."""
    if implementation == "numba":
        return _on_cpu("down", x, kernel, bias, inside, None)
    return _strided(x, kernel, bias, inside, None, 2, implementation)


def up(
    x: Array,
    kernel: Array,
    bias: Array,
    inside: Array,
    residual: Array,
    *,
    implementation: Implementation = "xla",
) -> Array:
    """Double each side: every pixel becomes a block, with one matrix per place in the block."""
    if implementation == "numba":
        return _on_cpu("up", x, kernel, bias, inside, residual)
    return _finish(expand(x, kernel), bias, inside, residual)


def expand(x: Array, kernel: Array) -> Array:
    """The linear part of `up`: `(*n, in)` and `(*block, in, out)` give `(*(n * block), out)`."""
    axes = x.ndim - 1
    blocks = jnp.tensordot(x, kernel, (axes, axes))  # (*n, *block, out)
    order = [axis for pair in range(axes) for axis in (pair, axes + pair)]
    sides = [n * block for n, block in zip(x.shape[:axes], kernel.shape, strict=False)]
    return blocks.transpose(*order, 2 * axes).reshape(*sides, -1)


def _strided(
    x: Array,
    kernel: Array,
    bias: Array,
    inside: Array,
    residual: Array | None,
    stride: int,
    implementation: Implementation,
) -> Array:
    if implementation == "pallas":
        from jaxvessel_kernels.layers import gpu

        if kernel.shape[-1] in gpu.WIDTHS:
            return gpu.convolve(x, kernel, bias, inside, residual, stride=stride)
    axes = "DHW"[4 - x.ndim :]
    layout = (f"N{axes}C", f"{axes}IO", f"N{axes}C")
    strides, padding = (stride,) * len(axes), "SAME" if stride == 1 else "VALID"
    y = lax.conv_general_dilated(x[None], kernel, strides, padding, dimension_numbers=layout)[0]
    return _finish(y, bias, inside, residual)


def _finish(y: Array, bias: Array, inside: Array, residual: Array | None) -> Array:
    y = y + lax.broadcast(bias, y.shape[:-1])
    y = jax.nn.relu(y if residual is None else y + residual)
    return jnp.where(inside[..., None], y, 0)


def _on_cpu(
    name: str, x: Array, kernel: Array, bias: Array, inside: Array, residual: Array | None
) -> Array:
    from jaxvessel_kernels.layers import cpu  # compiles or loads the kernels, and registers them

    # The kernels index raw memory, so every shape is checked here.
    taps, (height, width), channels = kernel.shape[0], inside.shape, kernel.shape[-1]
    source_side: Callable[[int], float] = {
        "conv3": lambda side: side,
        "down": lambda side: 2 * (side - 1) + taps,
        "up": lambda side: side / 2,
    }[name]
    floats = [x, kernel, bias] if residual is None else [x, kernel, bias, residual]
    expected = [
        (source_side(height), source_side(width), x.shape[-1]),
        (*2 * [{"conv3": 3, "down": taps, "up": 2}[name]], x.shape[-1], channels),
        (channels,),
        (height, width, channels),
    ]
    if (
        any(a.shape != s or a.dtype != jnp.float32 for a, s in zip(floats, expected, strict=False))
        or inside.dtype != bool
        or channels % CHANNEL_MULTIPLE
        or (name == "conv3" and x.shape[-1] % CHANNEL_MULTIPLE)
    ):
        found = ", ".join(f"{a.dtype}{list(a.shape)}" for a in [*floats, inside])
        raise ValueError(f"the Numba {name} cannot take {found}")
    result = jax.ShapeDtypeStruct((height, width, channels), jnp.float32)
    return jax.ffi.ffi_call(cpu.TARGET, result, vmap_method="broadcast_all")(inside, *floats)
