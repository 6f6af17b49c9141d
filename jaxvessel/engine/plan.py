"""What the engine has worked out about a network, for images of one kind."""

from dataclasses import dataclass

import numpy as np

from jaxvessel.engine.grid import AxisPlan


@dataclass(frozen=True)
class Plan:
    """How a network is run on images with a given number of axes, channels and dtype.

    `str(plan)` says it in a sentence.

    Attributes:
        axes: How windows are laid along each axis.
        outputs: The shape of the result for one pixel, usually `(classes,)`.
        dtype: The dtype of the result.
        inexact: Why the result may differ from one call on the whole image; empty if it cannot.

    Example:
        >>> from flax import nnx
        >>> from jaxvessel import Engine
        >>> engine = Engine(nnx.Conv(1, 1, (5, 5), rngs=nnx.Rngs(0)), window_px=64)
        >>> engine.plan(np.zeros((100, 100, 1), np.float32)).halo_px
        (2, 2)
    """

    axes: tuple[AxisPlan, ...]
    outputs: tuple[int, ...]
    dtype: np.dtype
    inexact: str = ""

    @property
    def window_px(self) -> tuple[int, ...]:
        """The side of the largest window along each axis."""
        return tuple(max(axis.windows_px) for axis in self.axes)

    @property
    def halo_px(self) -> tuple[int, ...]:
        """How far an output pixel can see along each axis."""
        return tuple(axis.halo_px for axis in self.axes)

    @property
    def stride_px(self) -> tuple[int, ...]:
        """The multiple at which windows start along each axis."""
        return tuple(axis.stride_px for axis in self.axes)

    @property
    def blends(self) -> bool:
        """Whether overlapping windows are cross-faded."""
        return any(axis.blends for axis in self.axes)

    def __str__(self) -> str:
        window, halo, stride = (
            " x ".join(map(str, sides)) for sides in (self.window_px, self.halo_px, self.stride_px)
        )
        layout = f"Windows of {window} pixels, with a halo of {halo} and a stride of {stride}"
        if not self.inexact:
            return f"{layout}, give the result of one call on the whole image."
        joined = "are blended where they overlap" if self.blends else "may leave seams"
        return f"{layout}, {joined}. That is not one call on the whole image: {self.inexact}."
