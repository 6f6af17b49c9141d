"""The order and shapes of a U-Net's layers, which its float and integer forms share."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxvessel.models.tiling import Tiling
from jaxvessel_kernels import contrast
from jaxvessel_kernels.layers import CHANNEL_MULTIPLE, Implementation


class Step(NamedTuple):
    """One layer's place in a U-Net. It reads the output of the step before it.

    Attributes:
        name: The path of its weights, such as "encoders.0.convs.1".
        kind: A name in `jaxvessel_kernels.integer.layout.KINDS`.
        kernel: The shape of its kernel, `(*taps, in, out)`.
        halvings: How many times the input's sides have been halved at its output.
        shortcut: The step whose output is added before the ReLU, if any.
    """

    name: str
    kind: str
    kernel: tuple[int, ...]
    halvings: int
    shortcut: str | None = None


@dataclass(frozen=True, kw_only=True)
class UNetLayout:
    """A U-Net without its weights, as a model file's `architecture` gives it.

    Attributes:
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

    channels: int
    classes: int
    widths: Sequence[int]
    convs_down: Sequence[int]
    convs_up: Sequence[int]
    windows_px: Sequence[int]
    axes: int = 2
    fold: bool = True
    local_contrast: bool = False
    passes: int = 1

    def __post_init__(self) -> None:
        for name in "widths", "convs_down", "convs_up", "windows_px":
            object.__setattr__(self, name, tuple(getattr(self, name)))  # `jit` hashes a layout
        if not len(self.widths) == len(self.convs_down) == len(self.convs_up) + 1:
            raise ValueError("there must be a width for each of convs_down, and one convs_up fewer")
        if any(side % self.step_px for side in self.windows_px):
            raise ValueError(f"windows {self.windows_px} must be multiples of {self.step_px}")

    @property
    def step_px(self) -> int:
        """The number of which an input's sides must be multiples."""
        coarsest_px = 2 ** (len(self.widths) - 1 + self.fold)
        return math.lcm(coarsest_px, contrast.CELL_PX if self.local_contrast else 1)

    @property
    def kernels_fit(self) -> bool:
        """Whether our CPU kernels can run its layers."""
        return self.axes == 2 and all(width % CHANNEL_MULTIPLE == 0 for width in self.widths)

    @property
    def tiling(self) -> Tiling:
        """Its windows, and how far an output pixel can see."""
        reach_px = sum(2**step.halvings for step in self.steps if step.kind == "conv3")
        reach_px += 2 ** max(step.halvings for step in self.steps)
        reach_px += self.local_contrast * contrast.REACH_PX
        return Tiling(tuple(self.windows_px), math.ceil(reach_px / self.step_px) * self.step_px)

    @cached_property
    def steps(self) -> tuple[Step, ...]:
        """Every layer but the head, in the order in which they run."""
        stem = (*self.axes * [4 if self.fold else 3], self.channels, self.widths[0])
        steps = [Step("stem", "folding_stem" if self.fold else "stem", stem, int(self.fold))]

        def add(name: str, kind: str, taps: int, level: int, shortcut: str | None = None) -> None:
            kernel = (*self.axes * [taps], steps[-1].kernel[-1], self.widths[level])
            steps.append(Step(name, kind, kernel, self.fold + level, shortcut))

        def add_stage(name: str, count: int, level: int) -> str:
            """Add convolutions with a shortcut around each pair, and around an odd last one."""
            start = steps[-1].name
            for index in range(count):
                closes = index % 2 == 1 or index == count - 1
                add(f"{name}.{level}.convs.{index}", "conv3", 3, level, start if closes else None)
                start = steps[-1].name if closes else start
            return steps[-1].name

        skips = []
        for level, count in enumerate(self.convs_down):
            if level:
                add(f"downs.{level - 1}", "down", 2, level)
            skips.append(add_stage("encoders", count, level))
        for level in reversed(range(len(self.convs_up))):
            add(f"ups.{level}", "up", 2, level, skips[level])
            add_stage("decoders", self.convs_up[level], level)
        return tuple(steps)

    @property
    def integer_steps(self) -> tuple[Step, ...]:
        """`steps`, and then the head as a 1x1 convolution to all outputs of a block of pixels."""
        outputs = self.classes * (1 + self.fold) ** self.axes
        return *self.steps, Step("head", "head", (1, 1, self.widths[0], outputs), int(self.fold))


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
