"""The patch classifiers of Liskowski and Krawiec (IEEE TMI 2016), and their fast inference."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from jaxvessel.errors import UsageError
from jaxvessel.models.layer import Layer
from jaxvessel.models.tiling import Backend, Tiling
from jaxvessel_kernels import shared_patches as shared
from jaxvessel_kernels.layers import Implementation
from jaxvessel_kernels.shared_patches import Reach

_DROPOUT = 0.5
_GCN_FLOOR = 0.1  # in grey levels; keeps a flat patch finite
_WINDOWS_PER_BATCH = 4


class PatchNetwork(nnx.Module):
    """Labels the central `output_px` square of an RGB patch.

    Args:
        layers: In order, `{"conv": size, "width": channels, "pad": pixels}` (stride 1, then ReLU)
            or `{"pool": size}` (maximum, without overlap).
        hidden: Widths of the dense layers that follow.
        patch_px: Side of a patch; odd.
        output_px: Side of the labelled square; odd. 1 gives a two-way softmax, and more gives a
            sigmoid per pixel (structured prediction).
        normalise: "channel" scales by the training set's mean and spread of each channel. "gcn"
            uses the patch's own, and "zca" then whitens the patch.
        stride_px: Distance between the patches that `predict` runs; at most `output_px`.
        tile_px: About the side of the region that one window predicts.
        share: Share features between patches where that is exact, which is with "channel".
        init: "he", or "paper" for Xavier convolutions and dense layers with a spread of 0.01.
    """

    def __init__(
        self,
        *,
        layers: Sequence[dict[str, int]],
        hidden: Sequence[int] = (512, 512),
        patch_px: int = 27,
        output_px: int = 1,
        normalise: str = "channel",
        stride_px: int = 1,
        tile_px: int = 60,
        share: bool = True,
        init: str = "he",
        rngs: nnx.Rngs,
    ) -> None:
        if not (patch_px % 2 and output_px % 2 and 1 <= stride_px <= output_px <= patch_px):
            raise UsageError(f"no patch network has {patch_px=}, {output_px=} and {stride_px=}")
        if normalise not in ("channel", "gcn", "zca"):
            raise UsageError(f"a patch is normalised by channel, gcn or zca, not {normalise!r}")
        self.patch_px, self.output_px, self.stride_px = patch_px, output_px, stride_px
        self.normalise, self.shares = normalise, share and normalise == "channel"

        def weights(*shape: int, gain: float = 1) -> Layer:
            fan_in = math.prod(shape[:-1])
            if init == "he":
                kernel = gain * math.sqrt(2 / fan_in) * jax.random.normal(rngs.params(), shape)
            elif len(shape) == 2:
                kernel = 0.01 * jax.random.normal(rngs.params(), shape)
            else:
                kernel = math.sqrt(3 / fan_in) * jax.random.uniform(rngs.params(), shape, minval=-1)
            return Layer(kernel)

        reaches, convs, side, width = [], {}, patch_px, 3
        for index, layer in enumerate(layers):
            if "pool" in layer:
                reach = Reach(layer["pool"], layer["pool"], 0)
            else:
                reach = Reach(layer["conv"], 1, layer["pad"])
                convs[index] = weights(reach.size, reach.size, width, layer["width"])
                width = layer["width"]
            reaches.append(reach)
            side = (side + 2 * reach.pad - reach.size) // reach.step + 1
            if side < 1:
                raise UsageError(f"a patch of {patch_px} pixels is too small for these layers")
        self.reaches = nnx.static(tuple(reaches))
        self.convs = nnx.Dict({str(index): conv for index, conv in convs.items()})
        widths = [side * side * width, *hidden]
        self.dense = nnx.List([weights(*widths[i : i + 2]) for i in range(len(hidden))])
        self.output = weights(widths[-1], max(2, output_px**2), gain=0.1)

        if normalise == "channel":
            self.mean, self.spread = nnx.Variable(jnp.zeros(3)), nnx.Variable(jnp.ones(3))
        if normalise == "zca":
            values = 3 * patch_px**2
            self.mean = nnx.Variable(jnp.zeros(values))
            self.whitening = nnx.Variable(jnp.eye(values))

        # Whole strides to a tile, so that the patches of all windows lie on one grid.
        halo_px = patch_px // 2 + output_px // 2
        window_px = math.ceil(tile_px / stride_px) * stride_px + 2 * halo_px
        batch_px = _WINDOWS_PER_BATCH * window_px**2
        self.tiling = Tiling((window_px,), halo_px, trims=True, batch_px=batch_px)

    def __call__(self, patch: Array, dtype: str = "float32", key: Array | None = None) -> Array:
        """Return float32 logits (output_px, output_px) for a patch (patch_px, patch_px, 3).

        Dropout is on if a `key` is given.
        """
        x = self._normalised(patch, dtype)
        for index, (size, _, pad) in enumerate(self.reaches):
            if str(index) in self.convs:
                kernel, bias = self.convs[str(index)].like(x)
                layout = ("NHWC", "HWIO", "NHWC")
                x = lax.conv_general_dilated(
                    x[None], kernel, (1, 1), 2 * [(pad, pad)], dimension_numbers=layout
                )
                x = jax.nn.relu(x[0] + bias[None, None])
            else:
                side = len(x) // size
                x = x[: side * size, : side * size].reshape(side, size, side, size, -1).max((1, 3))
        return self._head(x.ravel(), self.dense, key)

    def predict(self, window: Array, inside: Array, backend: Backend) -> Array:
        """Average the labels of every patch that is centred inside; (tile, tile, 1)."""
        halo, stride, half = self.tiling.halo_px, self.stride_px, self.output_px // 2
        tile = len(window) - 2 * halo
        centres = np.arange(halo - half // stride * stride, halo + tile + half, stride)
        # Each patch answers for the stride x stride cell around its centre.
        first, count = centres[0] - stride // 2, len(centres)
        cells = jnp.pad(inside, (0, stride))[first:, first:][: count * stride, : count * stride]
        wanted = cells.reshape(count, stride, count, stride).any((1, 3))

        starts = centres - self.patch_px // 2
        run = self._shared_logits if self.shares else self._separate_logits
        labels = jax.nn.sigmoid(run(window, starts, wanted, backend))
        voters = jnp.broadcast_to(wanted[:, :, None, None], labels.shape)
        votes = jnp.stack([jnp.where(voters, labels, 0), voters], -1)
        total = _overlap_add(votes, stride, centres[0] - half - halo, tile)
        mean = total[..., :1] / jnp.maximum(total[..., 1:], 1)
        return jnp.where(inside[halo : halo + tile, halo : halo + tile, None], mean, 0)

    def _separate_logits(
        self, window: Array, starts: np.ndarray, wanted: Array, backend: Backend
    ) -> Array:
        corner = jnp.asarray(starts)

        def logits(row: Array, column: Array) -> Array:
            size = (self.patch_px, self.patch_px, 3)
            patch = lax.dynamic_slice(window, (corner[row], corner[column], 0), size)
            return self(patch, backend.dtype)

        return _where_wanted(logits, wanted, backend)

    def _shared_logits(
        self, window: Array, starts: np.ndarray, wanted: Array, backend: Backend
    ) -> Array:
        taps, last = shared.plan(self.reaches, self.patch_px, starts)
        needed = [wanted]
        for reader, before in zip([last, *taps[:0:-1]], taps[::-1], strict=False):
            needed.insert(0, shared.needed_before(needed[0], reader, len(before)))
        how: Implementation = "numba" if backend.has_kernels else "xla"

        x = self._normalised(window, backend.dtype)
        for index, layer in enumerate(zip(taps, needed, strict=False)):
            if str(index) in self.convs:
                x = shared.convolve(x, *self.convs[str(index)].like(x), *layer, implementation=how)
            else:
                x = shared.max_pool(x, *layer, implementation=how)

        if how == "numba":
            # A dense layer is one more convolution, whose taps are all of a patch's features.
            for dense in self.dense:
                kernel, bias = dense.like(x)
                kernel = kernel.reshape(last.shape[1], last.shape[1], x.shape[-1], -1)
                x = shared.convolve(x, kernel, bias, last, wanted, implementation=how)
                last = np.arange(len(starts))[:, None]
        remaining = [] if how == "numba" else self.dense
        features, flat = jnp.asarray(last), x.reshape(-1, x.shape[-1])

        def logits(row: Array, column: Array) -> Array:
            index = features[row][:, None] * len(x) + features[column][None, :]
            return self._head(flat.at[index].get(mode="promise_in_bounds").ravel(), remaining)

        return _where_wanted(logits, wanted, backend)

    def _normalised(self, pixels: Array, dtype: str) -> Array:
        x = pixels.astype(jnp.float32)
        if self.normalise == "channel":
            return ((x - self.mean[...][None, None]) / self.spread[...][None, None]).astype(dtype)
        x = contrast_normalised(x)
        if self.normalise == "gcn":
            return x.astype(dtype)
        centred = (x.ravel() - self.mean[...]).astype(dtype)
        return (centred @ self.whitening[...].astype(dtype)).reshape(x.shape)

    def _head(self, x: Array, hidden: Any, key: Array | None = None) -> Array:
        for index, dense in enumerate(hidden):
            kernel, bias = dense.like(x)
            x = jax.nn.relu(x @ kernel + bias)
            if key is not None:
                kept = jax.random.bernoulli(jax.random.fold_in(key, index), 1 - _DROPOUT, x.shape)
                x = jnp.where(kept, x / (1 - _DROPOUT), 0)
        logits = x.astype(jnp.float32) @ self.output.kernel[...] + self.output.bias[...]
        if self.output_px == 1:
            logits = logits[1] - logits[0]  # a two-way softmax is the sigmoid of this
        return logits.reshape(self.output_px, self.output_px)


def contrast_normalised(patch: Array) -> Array:
    """Bring each channel of a float patch (side, side, 3) to mean 0 and spread 1."""
    centred = patch - patch.mean((0, 1), keepdims=True)
    return centred * lax.rsqrt((centred**2).mean((0, 1), keepdims=True) + _GCN_FLOOR**2)


def _where_wanted(
    function: Callable[[Array, Array], Array], wanted: Array, backend: Backend
) -> Array:
    """Compute `function(row, column)` at the `wanted` (n, n) places, in chunks of one size.

    Returns (n, n, *result). The other places hold anything finite.
    """
    side = len(wanted)
    chunks = math.ceil(wanted.size / (256 if backend.platform == "cpu" else 1024))
    chunk = math.ceil(wanted.size / chunks)
    (places,) = jnp.nonzero(wanted.ravel(), size=chunks * chunk)
    result = jax.eval_shape(function, places[0], places[0])

    def fill(index: Array, done: Array) -> Array:
        rows, columns = jnp.divmod(places.reshape(chunks, chunk)[index], side)
        return done.at[index].set(jax.vmap(function)(rows, columns))

    empty = jnp.zeros((chunks, chunk, *result.shape), result.dtype)
    done = lax.fori_loop(0, (wanted.sum() + chunk - 1) // chunk, fill, empty)
    rank = jnp.maximum(jnp.cumsum(wanted) - 1, 0).reshape(side, side)
    return done.reshape(-1, *result.shape)[rank]


def _overlap_add(votes: Array, stride: int, first: int, side: int) -> Array:
    """Add squares (n, n, s, s, k), the i-th from `first + i * stride`, on (side, side, k)."""
    for axis in (0, 1):
        span = (votes.shape[axis] - 1) * stride + 1
        shifted = []
        for offset in range(votes.shape[2]):
            padding = [(0, 0, 0)] * (votes.ndim - 1)
            padding[axis] = (first + offset, side - span - first - offset, stride - 1)
            shifted.append(lax.pad(votes[:, :, offset], 0.0, padding))
        votes = sum(shifted[1:], shifted[0])
    return votes
