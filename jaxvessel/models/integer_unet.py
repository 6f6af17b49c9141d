"""A calibrated 2D U-Net in 8-bit integers, which gives the same bits on any hardware."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxvessel.errors import UsageError
from jaxvessel.models.tiling import Backend, Tiling
from jaxvessel.models.unet_layout import (
    Step,
    UNetLayout,
    average_mirrors,
    contrast_kernels,
    run_steps,
)
from jaxvessel_kernels import contrast, integer
from jaxvessel_kernels.integer.layout import ZERO_LEVEL
from jaxvessel_kernels.layers import Implementation

PARTS = ("kernel", "bias", "gain", "scale")  # of each layer, as `integer.make_layer` takes them
INPUT_LEVELS = "input.levels_per_unit"  # float32 (channels,)


@partial(
    jax.tree_util.register_dataclass,
    data_fields=["levels_per_unit", "layers"],
    meta_fields=["layout"],
)
@dataclass(frozen=True)
class IntegerUNet:
    """Predicts as a `UNet` does, from the integers of its model's calibration.

    It is never trained, so it needs no Flax, whose import takes a fifth of a short run.
    """

    layout: UNetLayout
    levels_per_unit: np.ndarray
    layers: dict[str, integer.Layer]

    @classmethod
    def of(cls, layout: UNetLayout, calibration: dict[str, np.ndarray]) -> "IntegerUNet":
        """Lay out a calibration, which has `INPUT_LEVELS` and a `NAME.PART` for each step."""
        layers = {}
        try:
            name = INPUT_LEVELS
            levels_per_unit = calibration[name].reshape(1, 1, layout.channels)
            for step in layout.integer_steps:
                name = step.name
                arrays = [calibration[f"{name}.{part}"] for part in PARTS]
                if arrays[0].shape != step.kernel:
                    raise ValueError(f"its kernel has the shape {arrays[0].shape}")
                layers[name] = integer.make_layer(step.kind, *arrays)
        except (KeyError, ValueError) as error:
            cause = "it is missing" if isinstance(error, KeyError) else error
            raise UsageError(f"the model's calibration of {name} is damaged: {cause}") from error
        return cls(layout, levels_per_unit, layers)

    @property
    def tiling(self) -> Tiling:
        return self.layout.tiling

    def predict(self, window: Array, inside: Array, backend: Backend) -> Array:
        """Return probabilities (height, width, classes), which are zero outside the mask."""
        kernels: Implementation = "numba" if backend.has_kernels else "xla"
        layout = self.layout
        if window.shape[-1] != layout.channels:
            raise ValueError(f"a network of {layout.channels} channels cannot take {window.shape}")
        words = self._input_levels(window, inside, kernels)

        def apply(step: Step, x: Array, inside: Array, shortcut: Array | None) -> Array:
            layer = self.layers[step.name]
            return integer.convolve(step.kind, x, layer, inside, shortcut, implementation=kernels)

        def view(mirror: tuple[int, ...]) -> Array:
            x = integer.enter(jnp.flip(words, [1 + axis for axis in mirror]), kernels)
            mask = jnp.flip(inside, mirror)
            x = run_steps(layout.steps, apply, x, mask)[layout.steps[-1].name]
            shape = {"classes": layout.classes, "block_px": 1 + layout.fold}
            return integer.probabilities(
                x, self.layers["head"], mask, **shape, implementation=kernels
            )

        return average_mirrors(view, layout.passes)

    def _input_levels(self, window: Array, inside: Array, kernels: Implementation) -> Array:
        if self.layout.local_contrast and window.dtype == jnp.uint8:
            return contrast.local_contrast_levels(window, inside, contrast_kernels(window, kernels))
        x = contrast.local_contrast(window, inside) if self.layout.local_contrast else window
        steps = jnp.round(jnp.where(inside[..., None], x, 0) * self.levels_per_unit)
        return integer.to_words(jnp.clip(steps + ZERO_LEVEL, 0, 255).astype(jnp.uint8))
