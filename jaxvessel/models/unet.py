"""A residual U-Net, in 2D or 3D, whose activations are zero outside a mask."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxvessel.models.layer import Layer
from jaxvessel.models.tiling import Backend
from jaxvessel.models.unet_layout import (
    Step,
    UNetLayout,
    average_mirrors,
    contrast_kernels,
    run_steps,
)
from jaxvessel_kernels import contrast, layers
from jaxvessel_kernels.layers import Implementation


def _layer(shape: tuple[int, ...], gain: float, rngs: nnx.Rngs) -> Layer:
    """Make a layer with He's initial values, scaled by `gain`."""
    spread = gain * math.sqrt(2 / math.prod(shape[:-1]))
    return Layer(spread * jax.random.normal(rngs.params(), shape))


class Stage(nnx.Module):
    """The convolutions at one scale. Those that end at a shortcut begin small."""

    def __init__(self, name: str, layout: UNetLayout, rngs: nnx.Rngs) -> None:
        steps = [step for step in layout.steps if step.name.startswith(f"{name}.")]
        self.convs = nnx.List([_layer(s.kernel, 0.2 if s.shortcut else 1, rngs) for s in steps])


class UNet(nnx.Module):
    """Maps `(*sides, channels)` to logits `(*sides, classes)`.

    Its keywords are those of `UNetLayout`.
    """

    def __init__(self, *, rngs: nnx.Rngs, **architecture: Any) -> None:
        self.layout = layout = UNetLayout(**architecture)
        self.tiling = layout.tiling
        kernels, scales = {s.name: s.kernel for s in layout.steps}, len(layout.widths)
        self.stem = _layer(kernels["stem"], 0.7, rngs)
        self.encoders = nnx.List([Stage(f"encoders.{n}", layout, rngs) for n in range(scales)])
        self.downs = nnx.List([_layer(kernels[f"downs.{n}"], 1, rngs) for n in range(scales - 1)])
        self.ups = nnx.List([_layer(kernels[f"ups.{n}"], 0.7, rngs) for n in range(scales - 1)])
        self.decoders = nnx.List([Stage(f"decoders.{n}", layout, rngs) for n in range(scales - 1)])
        block = layout.axes * [1 + layout.fold]
        self.head = _layer((*block, layout.widths[0], layout.classes), 0.2, rngs)

    def layer(self, name: str) -> Layer:
        """Return the layer with this path, such as "downs.0"."""
        found: Any = self
        for part in name.split("."):
            found = found[int(part)] if part.isdigit() else getattr(found, part)
        return found

    def __call__(self, image: Array, inside: Array, dtype: str = "float32") -> Array:
        """Return float32 logits. Pixels outside the bool `(*sides,)` mask are never looked at."""
        kernels = self.kernels_for(Backend(jax.default_backend(), dtype))
        return self._logits(self.normalise(image, inside, kernels).astype(dtype), inside, kernels)

    def predict(self, window: Array, inside: Array, backend: Backend) -> Array:
        """Return probabilities `(*sides, classes)`, which are zero outside the mask."""
        kernels = self.kernels_for(backend)
        x = self.normalise(window, inside, kernels).astype(backend.dtype)

        def view(mirror: tuple[int, ...]) -> Array:
            logits = self._logits(jnp.flip(x, mirror), jnp.flip(inside, mirror), kernels)
            return jax.nn.sigmoid(logits)

        return jnp.where(inside[..., None], average_mirrors(view, self.layout.passes), 0)

    def kernels_for(self, backend: Backend) -> Implementation:
        """Return the fastest implementation of the float layers on this back end."""
        fits = self.layout.kernels_fit and backend.dtype == "float32"
        return "numba" if fits and backend.has_kernels else "xla"

    def normalise(self, image: Array, inside: Array, kernels: Implementation) -> Array:
        """Return the stem's float32 input, which is zero outside the mask."""
        if self.layout.local_contrast:
            return contrast.local_contrast(image, inside, contrast_kernels(image, kernels))
        return jnp.where(inside[..., None], image, 0).astype(jnp.float32)

    def activations(self, x: Array, inside: Array, kernels: Implementation) -> dict[str, Array]:
        """Return the output of each of `steps` by name, from the normalised input."""

        def apply(step: Step, x: Array, inside: Array, shortcut: Array | None) -> Array:
            arrays = *self.layer(step.name).like(x), inside
            if step.kind == "stem":
                return layers.conv3(x, *arrays)  # too few channels for Winograd
            if step.kind == "folding_stem":
                x = jnp.pad(x, [*self.layout.axes * [(1, 1)], (0, 0)])
            if step.kind in ("folding_stem", "down"):
                return layers.down(x, *arrays, implementation=kernels)
            function = layers.up if step.kind == "up" else layers.conv3
            return function(x, *arrays, shortcut, implementation=kernels)

        return run_steps(self.layout.steps, apply, x, inside)

    def _logits(self, x: Array, inside: Array, kernels: Implementation) -> Array:
        x = self.activations(x, inside, kernels)[self.layout.steps[-1].name]
        kernel, bias = self.head.like(x)
        logits = layers.expand(x, kernel).astype(jnp.float32)
        return logits + jax.lax.broadcast(bias.astype(jnp.float32), logits.shape[:-1])
