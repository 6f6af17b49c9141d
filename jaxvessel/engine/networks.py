"""The two kinds of network that the engine runs: our own models, and users' functions.

Each gives a plan, a grid over an image, and the program with the arguments for its windows.
"""

import math
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxvessel.engine.analysis import Analysis, Options
from jaxvessel.engine.batches import Arguments, Program
from jaxvessel.engine.functions import as_function
from jaxvessel.engine.grid import Grid, Patch, cut, make_grid, plan_axes
from jaxvessel.engine.plan import Plan
from jaxvessel.errors import UsageError
from jaxvessel.models import Backend, Model, Tiling
from jaxvessel.models.integer_unet import IntegerUNet
from jaxvessel.models.unet_layout import UNetLayout

Cutter = Callable[[Patch], Arguments]


class Layout(NamedTuple):
    """An image's sides, its channels, and the dtype in which JAX takes it."""

    sides: tuple[int, ...]
    channels: int
    dtype: np.dtype


class ModelNetwork:
    """The network of a model file. It declares its tiling, and takes a mask with each window."""

    axes = None  # whatever the image has
    masks_output = True

    def __init__(self, model: Model, backend: Backend) -> None:
        if backend.dtype == "int8":
            sizes = {key: value for key, value in model.architecture.items() if key != "name"}
            network = IntegerUNet.of(UNetLayout(**sizes), model.calibration)
        else:
            from jaxvessel.models.networks import load_network  # with Flax, which is slow to import

            network = load_network(model)
        self.tiling: Tiling = network.tiling
        self.weights, self._tree = jax.tree.flatten(network)

    def function(self, backend: Backend) -> Any:
        """Return the jitted `(weights, windows, inside) -> probabilities` for a batch."""
        tree = self._tree

        def predict(weights: list[jax.Array], window: jax.Array, inside: jax.Array) -> jax.Array:
            network = jax.tree.unflatten(tree, weights)
            # Accelerators would otherwise round float32 products to fewer bits.
            exact = backend.dtype == "float32" and backend.platform != "cpu"
            with jax.default_matmul_precision("highest" if exact else "default"):
                return network.predict(window, inside, backend)

        return jax.jit(jax.vmap(predict, in_axes=(None, 0, 0)))

    def plan(self, layout: Layout, backend: Backend) -> Plan:
        """Return the windows, and the outputs' shape and dtype, for images of this layout."""
        shape = (1, *self.grid(layout).window)
        windows = jax.ShapeDtypeStruct((*shape, layout.channels), layout.dtype)
        masks = jax.ShapeDtypeStruct(shape, bool)
        output = jax.eval_shape(self.function(backend), self.weights, windows, masks)
        return Plan(plan_axes(self.tiling, len(layout.sides)), output.shape[-1:], output.dtype)

    def grid(self, layout: Layout) -> Grid:
        """Return the windows over an image of this layout."""
        return make_grid(layout.sides, plan_axes(self.tiling, len(layout.sides)))

    def accelerator_batch(self, window: tuple[int, ...]) -> int:
        """Return how many windows of these sides an accelerator gets at once."""
        return max(1, self.tiling.batch_px // math.prod(window))

    def program(
        self, layout: Layout, grid: Grid, pixels: np.ndarray, inside: Any, backend: Backend
    ) -> tuple[Program, Cutter]:
        """Return the program for a grid, and the function that cuts a patch's arguments."""
        window = grid.window
        mask = np.ones(pixels.shape[:-1], bool) if inside is None else inside
        program = Program((window, *layout[1:]), lambda: (self.function(backend), self.weights))
        return program, lambda patch: (cut(pixels, patch, window), cut(mask, patch, window))


class UserNetwork:
    """A Flax module or JAX function. It is analysed when the first image of a kind arrives."""

    masks_output = False

    def __init__(self, network: Any, batch_axis: bool | None, **sizes: Any) -> None:
        self._function, self._batch_axis, self._sizes = as_function(network), batch_axis, sizes
        _check_sizes({name: size for name, size in sizes.items() if size is not None})
        self.axes = next((len(size) for size in sizes.values() if np.ndim(size)), None)
        self._lock = threading.Lock()
        self._analyses: dict[tuple[int, int, np.dtype], Analysis] = {}

    def plan(self, layout: Layout, backend: Backend) -> Plan:
        return self._analysis(layout).plan

    def grid(self, layout: Layout) -> Grid:
        analysis = self._analysis(layout)
        with self._lock:
            return analysis.grid(layout.sides)

    def accelerator_batch(self, window: tuple[int, ...]) -> int:
        # A classifier's window is a batch of patches already.
        patches = self._sizes["stride_px"] is not None
        return 1 if patches else max(1, Tiling.batch_px // math.prod(window))

    def program(
        self, layout: Layout, grid: Grid, pixels: np.ndarray, inside: Any, backend: Backend
    ) -> tuple[Program, Cutter]:
        analysis, image_px = self._analysis(layout), np.array(grid.image_px, np.int32)
        kernels = backend.has_kernels
        if kernels and layout.dtype.kind == "f":
            # Winograd's convolution would spread a NaN further than the network does.
            kernels = math.isfinite(pixels.min()) and math.isfinite(pixels.max())
        key = (grid.window, *layout[1:], analysis.is_masked(grid), kernels)
        program = Program(key, partial(analysis.build, grid, kernels))
        return program, lambda patch: (cut(pixels, patch, grid.window), image_px)

    def _analysis(self, layout: Layout) -> Analysis:
        axes = len(layout.sides)
        key = axes, layout.channels, layout.dtype
        with self._lock:
            if key not in self._analyses:
                sizes: dict[str, Any] = {
                    name: None if size is None else tuple(np.broadcast_to(size, axes).tolist())
                    for name, size in self._sizes.items()
                }
                options = Options(**sizes, batch_axis=self._batch_axis)
                self._analyses[key] = Analysis(self._function, options, *key[1:])
            return self._analyses[key]


def _check_sizes(given: dict[str, Any]) -> None:
    if "window_px" not in given:
        raise UsageError("give window_px, the side of the windows that the network takes")
    for name, size in given.items():
        least, numbers = int(name != "halo_px"), np.asarray(size)
        if numbers.dtype.kind not in "iu" or numbers.ndim > 1 or numbers.min() < least:
            raise UsageError(
                f"{name} must be a whole number of at least {least}, or one for each axis, "
                f"not {size!r}"
            )
    if len({len(size) for size in given.values() if np.ndim(size)}) > 1:
        raise UsageError(f"these differ in their number of axes: {given}")
    if "halo_px" in given and "stride_px" in given:
        raise UsageError("a network that takes stride_px has no halo_px")
    if np.any(2 * np.asarray(given.get("halo_px", 0)) >= given["window_px"]):
        raise UsageError(f"halo_px must be under half of window_px: {given}")
