"""A residual U-Net, in 2D or 3D, whose activations are zero outside a mask."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxvessel.models.layer import Layer
from jaxvessel.models.tiling import Backend, Tiling
from jaxvessel_kernels import contrast, layers
from jaxvessel_kernels.layers import Implementation


class Step(NamedTuple):
    """One layer's place in a U-Net. It reads the output of the step before it.

    Attributes:
        name: The path of its weights, such as "encoders.0.convs.1".
        kind: A name in `jaxvessel_kernels.integer.layout.KINDS`.
        halvings: How many times the input's sides have been halved at its output.
        shortcut: The step whose output is added before the ReLU, if any.
    """

    name: str
    kind: str
    halvings: int
    shortcut: str | None = None


def _layer(shape: tuple[int, ...], gain: float, rngs: nnx.Rngs) -> Layer:
    """Make a layer with He's initial values, scaled by `gain`."""
    spread = gain * math.sqrt(2 / math.prod(shape[:-1]))
    return Layer(spread * jax.random.normal(rngs.params(), shape))


class Stage(nnx.Module):
    """Convolutions at one scale, with a shortcut around each pair and around an odd last one."""

    def __init__(self, count: int, width: int, axes: int, rngs: nnx.Rngs) -> None:
        self.closes = tuple(index % 2 == 1 or index == count - 1 for index in range(count))
        shape = (*axes * [3], width, width)
        self.convs = nnx.List([_layer(shape, 0.2 if closes else 1, rngs) for closes in self.closes])


class UNet(nnx.Module):
    """Maps `(*sides, channels)` to logits `(*sides, classes)`. Sides are multiples of `step_px`.

    Args:
        channels: Channels of the input.
        classes: Independent sigmoid outputs.
        widths: Channels at each scale, finest first. Multiples of 16 run fastest on a CPU.
        convs_down: Convolutions at each scale on the way down.
        convs_up: The same on the way up, so one fewer.
        windows_px: Sides of the windows that the engine may use.
        axes: 2 or 3.
        fold: Work at half size from the first layer on, and predict blocks of pixels at the end.
            Wide layers at half size use a processor far better than narrow ones at full size.
        local_contrast: Take levels from 0 to 255 and normalise them (2D only). Otherwise the
            input is used as it is.
        passes: `predict` averages this many mirror images: 1, 2 or 4.
    """

    def __init__(
        self,
        *,
        channels: int,
        classes: int,
        widths: Sequence[int],
        convs_down: Sequence[int],
        convs_up: Sequence[int],
        windows_px: Sequence[int],
        axes: int = 2,
        fold: bool = True,
        local_contrast: bool = False,
        passes: int = 1,
        rngs: nnx.Rngs,
    ) -> None:
        self.axes, self.fold, self.local_contrast, self.passes = axes, fold, local_contrast, passes
        self.kernels_fit = axes == 2 and all(w % layers.CHANNEL_MULTIPLE == 0 for w in widths)
        pairs = list(zip(widths[:-1], widths[1:], strict=True))  # noqa: RUF007
        block = axes * [2]
        self.stem = _layer((*axes * [4 if fold else 3], channels, widths[0]), 0.7, rngs)
        self.encoders = nnx.List(
            [Stage(n, width, axes, rngs) for n, width in zip(convs_down, widths, strict=True)]
        )
        self.downs = nnx.List([_layer((*block, fine, coarse), 1, rngs) for fine, coarse in pairs])
        self.ups = nnx.List([_layer((*block, coarse, fine), 0.7, rngs) for fine, coarse in pairs])
        self.decoders = nnx.List(
            [Stage(n, width, axes, rngs) for n, width in zip(convs_up, widths[:-1], strict=True)]
        )
        self.head = _layer((*axes * [2 if fold else 1], widths[0], classes), 0.2, rngs)

        self.steps = self._plan()

        scales_px = [2 ** (level + fold) for level in range(len(widths))]
        self.step_px = math.lcm(scales_px[-1], contrast.CELL_PX if local_contrast else 1)
        convs = [down + up for down, up in zip(convs_down, [*convs_up, 0], strict=True)]
        reach_px = sum(n * scale for n, scale in zip(convs, scales_px, strict=True))
        reach_px += scales_px[-1] + local_contrast * contrast.REACH_PX
        halo_px = math.ceil(reach_px / self.step_px) * self.step_px
        if any(side % self.step_px for side in windows_px):
            raise ValueError(f"windows {windows_px} must be multiples of {self.step_px}")
        self.tiling = Tiling(tuple(windows_px), halo_px)

    def _plan(self) -> tuple[Step, ...]:
        """List every layer but the head, in the order in which they run."""
        steps = [Step("stem", "folding_stem" if self.fold else "stem", int(self.fold))]

        def add_stage(name: str, stage: Stage) -> str:
            shortcut = steps[-1].name
            for index, closes in enumerate(stage.closes):
                place = steps[-1].halvings, shortcut if closes else None
                steps.append(Step(f"{name}.convs.{index}", "conv3", *place))
                shortcut = steps[-1].name if closes else shortcut
            return steps[-1].name

        skips = [add_stage("encoders.0", self.encoders[0])]
        for level in range(1, len(self.encoders)):
            steps.append(Step(f"downs.{level - 1}", "down", self.fold + level))
            skips.append(add_stage(f"encoders.{level}", self.encoders[level]))
        for level in reversed(range(len(self.decoders))):
            steps.append(Step(f"ups.{level}", "up", self.fold + level, skips[level]))
            add_stage(f"decoders.{level}", self.decoders[level])
        return tuple(steps)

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

        return jnp.where(inside[..., None], average_mirrors(view, self.passes), 0)

    def kernels_for(self, backend: Backend) -> Implementation:
        """Return the fastest implementation of the float layers on this back end."""
        return "numba" if self.kernels_fit and backend == Backend("cpu", "float32") else "xla"

    def normalise(self, image: Array, inside: Array, kernels: Implementation) -> Array:
        """Return the stem's float32 input, which is zero outside the mask."""
        if self.local_contrast:
            return contrast.local_contrast(image, inside, contrast_kernels(image, kernels))
        return jnp.where(inside[..., None], image, 0).astype(jnp.float32)

    def activations(self, x: Array, inside: Array, kernels: Implementation) -> dict[str, Array]:
        """Return the output of each of `steps` by name, from the normalised input."""

        def apply(step: Step, x: Array, inside: Array, shortcut: Array | None) -> Array:
            arrays = *self.layer(step.name).like(x), inside
            if step.kind == "stem":
                return layers.conv3(x, *arrays)  # too few channels for Winograd
            if step.kind == "folding_stem":
                x = jnp.pad(x, [*self.axes * [(1, 1)], (0, 0)])
            if step.kind in ("folding_stem", "down"):
                return layers.down(x, *arrays, implementation=kernels)
            function = layers.up if step.kind == "up" else layers.conv3
            return function(x, *arrays, shortcut, implementation=kernels)

        return run_steps(self.steps, apply, x, inside)

    def _logits(self, x: Array, inside: Array, kernels: Implementation) -> Array:
        x = self.activations(x, inside, kernels)[self.steps[-1].name]
        kernel, bias = self.head.like(x)
        logits = layers.expand(x, kernel).astype(jnp.float32)
        return logits + jax.lax.broadcast(bias.astype(jnp.float32), logits.shape[:-1])


def run_steps(
    steps: Sequence[Step],
    apply: Callable[[Step, Array, Array, Array | None], Array],
    x: Array,
    inside: Array,
) -> dict[str, Array]:
    """Call `apply(step, x, mask, shortcut)` for each step, and return the outputs by name."""
    masks = halved_masks(inside, max(step.halvings for step in steps))
    outputs: dict[str, Array] = {}
    for step in steps:
        shortcut = outputs[step.shortcut] if step.shortcut else None
        x = outputs[step.name] = apply(step, x, masks[step.halvings], shortcut)
    return outputs


def halved_masks(inside: Array, halvings: int) -> list[Array]:
    """Return the mask at each scale. A coarse pixel is inside if any of its block is."""
    masks = [inside]
    for _ in range(halvings):
        for axis in range(inside.ndim):
            even, odd = (jax.lax.slice_in_dim(inside, start, None, 2, axis) for start in (0, 1))
            inside = even | odd
        masks.append(inside)
    return masks


def average_mirrors(view: Callable[[tuple[int, ...]], Array], passes: int) -> Array:
    """Average `view(axes)`, which predicts on the input mirrored along these axes."""
    views = [jnp.flip(view(mirror), mirror) for mirror in [(), (0, 1), (0,), (1,)][:passes]]
    return reduce(jnp.add, views) * (1 / passes)


def contrast_kernels(image: Array, kernels: Implementation) -> Implementation:
    """Return the implementation of local contrast for an image. Ours takes only uint8 RGB."""
    return kernels if image.dtype == jnp.uint8 and image.shape[-1] == 3 else "xla"
