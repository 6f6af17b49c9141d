"""Run a network on many overlapping, zero-padded patches, sharing their features exactly.

Along one axis, a feature of a patch is determined by the features that its taps read, with
padding counted as a feature of its own. Two features with the same taps are equal, whichever
patches they belong to. Numbering the distinct lists of taps, layer by layer, therefore finds every
border class at every image position, with no knowledge of the particular network.

A feature map is (distinct row features, distinct column features, channels). Windows are square,
so one table of taps serves both axes. "xla" runs anywhere. "numba" is for float32 on the CPU. It
computes no product twice, and only the features that are `needed`; the others are then zero.
"""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.lib.stride_tricks import sliding_window_view

from jaxvessel_kernels.layers import Implementation

PADDING = -1


class Reach(NamedTuple):
    """How one layer reads its input along an axis."""

    size: int
    step: int
    pad: int


def plan(
    layers: Sequence[Reach], patch_px: int, starts: np.ndarray
) -> tuple[list[np.ndarray], np.ndarray]:
    """Find the distinct features along one axis of the patches that begin at `starts` (n,).

    Returns each layer's taps (features, size), which index the features of the layer before or are
    PADDING, and the features of each patch after the last layer (n, side).
    """
    features = starts[:, None] + np.arange(patch_px)
    taps = []
    for size, step, pad in layers:
        padded = np.pad(features, ((0, 0), (pad, pad)), constant_values=PADDING)
        read = sliding_window_view(padded, size, axis=1)[:, ::step]
        distinct, which = np.unique(read.reshape(-1, size), axis=0, return_inverse=True)
        taps.append(distinct)
        features = which.reshape(read.shape[:2])
    return taps, features


def needed_before(needed: Array, taps: np.ndarray, count: int) -> Array:
    """Which of `count` x `count` input features the `needed` (m, m) output features read."""
    reads = (jnp.asarray(taps)[:, :, None] == jnp.arange(count)[None, None]).any(1)
    reads = reads.astype(jnp.float32)
    return reads.T @ needed.astype(jnp.float32) @ reads > 0


def convolve(
    x: Array,
    kernel: Array,
    bias: Array,
    taps: np.ndarray,
    needed: Array,
    *,
    implementation: Implementation = "xla",
) -> Array:
    """relu(convolution + bias): (n, n, in), (size, size, in, out), (m, size) -> (m, m, out)."""
    size, channels = taps.shape[1], kernel.shape[-1]
    if kernel.shape != (size, size, x.shape[-1], channels) or bias.shape != (channels,):
        raise ValueError(f"kernel {kernel.shape} and bias {bias.shape} do not fit {x.shape}")
    if implementation == "numba":
        from jaxvessel_kernels.shared_patches.cpu import LANES

        spare = -channels % LANES
        kernel, bias = jnp.pad(kernel, [(0, 0)] * 3 + [(0, spare)]), jnp.pad(bias, (0, spare))
        return _on_cpu(x, taps, needed, kernel, bias)[..., :channels]

    # Accelerators wait on memory, not arithmetic. So this shares products between rows only,
    # which leaves one large matrix product and the fewest intermediate values.
    gathered = _take(x, taps.ravel(), 1).reshape(len(x), len(taps), -1)
    by_row = gathered @ kernel.transpose(1, 2, 0, 3).reshape(-1, size * channels)
    parts = [_take(part, taps[:, a], 0) for a, part in enumerate(jnp.split(by_row, size, -1))]
    return jax.nn.relu(reduce(jnp.add, parts, bias[None, None]))


def max_pool(
    x: Array, taps: np.ndarray, needed: Array, *, implementation: Implementation = "xla"
) -> Array:
    """The maximum over unpadded taps (m, size): (n, n, channels) -> (m, m, channels)."""
    if taps.min() == PADDING:
        raise ValueError("pooling takes no padding")
    if implementation == "numba":
        return _on_cpu(x, taps, needed)
    for axis in (0, 1):
        x = reduce(jnp.maximum, [_take(x, tap, axis) for tap in taps.T])
    return x


def _take(x: Array, index: np.ndarray, axis: int) -> Array:
    """Rows or columns of a feature map, with zeros for PADDING."""
    taken = x.at[(slice(None),) * axis + (np.maximum(index, 0),)].get(mode="promise_in_bounds")
    if index.min() != PADDING:
        return taken
    return jnp.where(np.expand_dims(index != PADDING, (1 - axis, 2)), taken, 0)


def _on_cpu(x: Array, taps: np.ndarray, needed: Array, *weights: Array) -> Array:
    from jaxvessel_kernels.shared_patches import cpu  # compiles or loads the kernel

    count = len(taps)
    # The kernel indexes raw memory.
    if (
        any(array.dtype != jnp.float32 for array in (x, *weights))
        or (needed.shape, needed.dtype) != ((count, count), bool)
        or x.ndim != 3
        or not PADDING <= taps.min() <= taps.max() < min(x.shape[:2])
    ):
        raise ValueError(f"the Numba kernel cannot take {x.dtype}{list(x.shape)} with these taps")
    channels = (weights or [x])[-1].shape[-1]
    order = np.argsort(taps.T, axis=1, kind="stable")
    result = jax.ShapeDtypeStruct((count, count, channels), jnp.float32)
    run = jax.ffi.ffi_call(cpu.TARGET, result, vmap_method="sequential")
    return run(x, taps.T.astype(np.int32), order.astype(np.int32), needed, *weights)
