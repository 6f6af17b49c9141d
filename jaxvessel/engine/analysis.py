"""Plans the windows for a user's network, and makes the programs that run it."""

import itertools
import logging
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxvessel.engine.convolutions import find_layers
from jaxvessel.engine.execute import run_graph
from jaxvessel.engine.functions import Function, over_patches, trace_window
from jaxvessel.engine.graph import Graph
from jaxvessel.engine.grid import AxisPlan, Grid, make_grid
from jaxvessel.engine.plan import Plan
from jaxvessel.engine.primitive_rules import NotLocalError
from jaxvessel.engine.receptive_field import coarsest_step, measure_halo
from jaxvessel.engine.scaling import Scaling, compare, same_steps
from jaxvessel.errors import UsageError

# By how much a side is lengthened to see what follows it. Each suits other strides.
_GROWTHS_PX = (15 * 2**6, 7 * 2**8, 27 * 2**7)
_MOST_ENLARGED_PX = 2**22  # a window is not enlarged beyond this unasked
_PATCHES_PX = 2**18  # pixels of all the patches that a classifier gets in one call
_SMALLER_WINDOWS = {
    "masked": (1 / 8, 1 / 4, 1 / 2, 3 / 4),
    "fitted": (1 / 8, 3 / 16, 1 / 4, 3 / 8, 1 / 2, 3 / 4),
    "mirrored": (),
}
# By the number of axes, the side below which a smaller window saves less than it costs to compile.
_LEAST_MASKED_PX = {1: 1024, 2: 128, 3: 16}
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Options:
    """The arguments of `Engine` that describe a network, with one number for each axis."""

    window_px: tuple[int, ...]
    halo_px: tuple[int, ...] | None
    stride_px: tuple[int, ...] | None
    batch_axis: bool | None


class Analysis:
    """A user's network, traced for images of one number of axes, channels and dtype."""

    def __init__(self, function: Function, options: Options, channels: int, dtype: Any) -> None:
        self._channels, self._dtype = channels, dtype
        self._graph = cache(self._trace)
        self._scalings: list[Scaling | None] = []
        self._function, graph = self._first_trace(function, options)
        if options.stride_px:
            self.plan = self._plan_patches(graph, options.window_px, options.stride_px)
        else:
            self.plan = self._plan_windows(graph, options)
        if self.plan.inexact:
            _log.warning("%s", self.plan)

    def grid(self, shape: tuple[int, ...]) -> Grid:
        """Return the windows over an image of these sides."""
        full = self._graph(self.plan.window_px)
        # A network may fail on a small window, as when it reflects more pixels than there are.
        largest = tuple(replace(axis, windows_px=axis.windows_px[-1:]) for axis in self.plan.axes)
        for axes in (self.plan.axes, largest):
            grid = make_grid(shape, axes)
            graph = self._graph(grid.window)
            if graph and full and (not self.is_masked(grid) or same_steps(graph, full)):
                return grid
        return make_grid(shape, tuple(replace(axis, border="mirrored") for axis in largest))

    def is_masked(self, grid: Grid) -> bool:
        """Say whether a grid's windows need the program that masks beyond the image."""
        return self.plan.axes[0].border == "masked" and grid.image_px != self.plan.window_px

    def build(self, grid: Grid, kernels: bool) -> tuple[Callable[..., jax.Array], list[Any]]:
        """Return `function(weights, windows, image_px)` for a grid's windows, and the weights."""
        graph = self._graph(grid.window)
        assert graph
        scalings = [s for s in self._scalings if s and self.is_masked(grid)]
        run = partial(run_graph, graph, find_layers(graph) if kernels else {}, scalings)
        batched = jax.vmap(lambda *arguments: run(*arguments).astype(self.plan.dtype), (None, 0, 0))
        return batched, [node.value for node in graph.weights]

    def _trace(self, window: tuple[int, ...]) -> Graph | None:
        """Return the graph for a window of these sides, or None if the network fails on it."""
        with suppress(UsageError):
            return trace_window(self._function, (*window, self._channels), self._dtype, False)[1]
        return None

    def _first_trace(self, function: Function, options: Options) -> tuple[Function, Graph]:
        def attempt(window: Sequence[int]) -> tuple[Function, Graph]:
            shape = (*window, self._channels)
            return trace_window(function, shape, self._dtype, options.batch_axis)

        try:
            return attempt(options.window_px)
        except UsageError as error:
            for multiple in (16, 64):
                rounder = tuple(side + -side % multiple for side in options.window_px)
                try:
                    attempt(rounder)
                except UsageError:
                    continue
                raise UsageError(f"{error}. It works with window_px={rounder}") from error.__cause__
            raise

    def _plan_patches(self, graph: Graph, patch: tuple[int, ...], strides: tuple[int, ...]) -> Plan:
        answer = graph.output
        if math.prod(answer.shape[:-1]) > 1:
            raise UsageError(
                f"stride_px is for networks that give one answer for a window, but this one "
                f"returns shape {answer.shape}"
            )
        count = max(1, int((_PATCHES_PX / math.prod(patch)) ** (1 / len(patch))))
        counts = [
            min(count, max(1, 8 * side // stride))
            for side, stride in zip(patch, strides, strict=True)
        ]
        self._function, margins = over_patches(self._function, patch, strides, counts)
        axes = tuple(
            AxisPlan((n * stride + 2 * margin,), margin, stride, margin, margin, border="mirrored")
            for n, stride, margin in zip(counts, strides, margins, strict=True)
        )
        return Plan(axes, answer.shape[-1:] or (1,), _result_dtype(answer.dtype))

    def _plan_windows(self, graph: Graph, options: Options) -> Plan:
        window, count = options.window_px, len(options.window_px)
        trims = _trims(graph, window)
        growths = self._compare_sizes(graph)
        for axis, scaling in enumerate(self._scalings):
            if scaling.rates[-1] != {axis: 1} if scaling else trims[axis]:
                raise _wrong_shape(graph)
        strides = [self._stride(graph, axis) for axis in range(count)]
        # A window that is not whole strides would be padded otherwise than the image.
        aligned = tuple(
            side if trim else side + -side % stride
            for side, stride, trim in zip(window, strides, trims, strict=True)
        )
        if aligned != window and (aligned_graph := self._graph(aligned)):
            return self._plan_windows(aligned_graph, replace(options, window_px=aligned))

        dtype, axes, reasons = _result_dtype(graph.output.dtype), [], []
        for axis, (side, stride, trim) in enumerate(zip(window, strides, trims, strict=True)):
            given = None if options.halo_px is None else options.halo_px[axis]
            reason, blends = "", False
            try:
                halo = max(self._halo(graph, axis, growths[axis]), trim)
                if given is not None and max(given, trim) < halo:
                    reason = f"the network sees {halo} pixels far, which is more than halo_px"
            except NotLocalError as error:
                halo = trim + (side - 2 * trim) // 8
                # Labels cannot be averaged, and a given halo says that the network is local.
                reason, blends = str(error), given is None and dtype.kind in "fc"
                if given is None and stride > side - 2 * halo:
                    stride = 1
            halo = halo if given is None else max(given, trim)
            lead = trim + -trim % stride
            axes.append(AxisPlan((side,), halo, stride, trim, lead, blends, "mirrored"))
            reasons.append(reason)
        planar = count == 3 and axes[0].halo_px == 0 < axes[1].halo_px and strides[0] == 1
        if planar and window[0] > 1 and (section := self._graph((1, *window[1:]))):
            # A 2D network, given a stack, takes it a section at a time.
            return self._plan_windows(section, replace(options, window_px=(1, *window[1:])))
        if options.halo_px is None:
            axes = self._enlarged(axes)
        axes = self._with_borders(
            axes, [options.halo_px is not None or not reason for reason in reasons]
        )
        return Plan(tuple(axes), graph.output.shape[count:], dtype, _explain(reasons))

    def _compare_sizes(self, graph: Graph) -> list[int]:
        """Learn how the graph follows each side. Return a growth that it takes, or 0 if none."""
        self._scalings, growths = [], []
        for axis, side in enumerate(graph.window.shape[:-1]):
            scaling, taken = None, 0
            for growth in (*_GROWTHS_PX, 4 * side):
                if larger := self._grown(graph, axis, growth):
                    scaling = compare(graph, larger, axis)
                    taken = growth if scaling or not taken else taken
                if scaling:
                    break
            self._scalings.append(scaling)
            growths.append(taken)
        return growths

    def _grown(self, graph: Graph, axis: int, growth: int) -> Graph | None:
        sides = graph.window.shape[:-1]
        return self._graph(tuple(side + growth * (d == axis) for d, side in enumerate(sides)))

    def _stride(self, graph: Graph, axis: int) -> int:
        if scaling := self._scalings[axis]:
            return scaling.stride_px
        with suppress(NotLocalError):
            return coarsest_step(graph, axis)
        return 1

    def _halo(self, graph: Graph, axis: int, growth: int) -> int:
        """Measure the halo on longer and longer windows, until two agree."""
        scaling, halos, errors = self._scalings[axis], [], []
        if not growth:
            return measure_halo(graph, axis)
        for times in range(3):
            try:
                if longer := self._grown(graph, axis, times * growth) if times else graph:
                    halos.append(measure_halo(longer, axis))
            except NotLocalError as error:
                errors.append(error)
                if times:
                    break
            if len(halos) > 1 and halos[-1] == halos[-2] and scaling and not scaling.uses_size:
                return halos[-1]
        raise errors[0] if errors else NotLocalError("it depends on the size of the window")

    def _enlarged(self, axes: list[AxisPlan]) -> list[AxisPlan]:
        """Widen windows that are nearly all halo, if the network and the memory allow."""
        sides = []
        for axis in axes:
            (side,) = axis.windows_px
            if 4 * axis.step_px(side) < side:
                wanted = max(4 * axis.halo_px, 2 * axis.halo_px + axis.stride_px)
                side = wanted + (side - wanted) % axis.stride_px
            sides.append(side)
        pairs = list(zip(axes, sides, strict=True))
        if all(axis.windows_px == (side,) for axis, side in pairs):
            return axes
        if math.prod(sides) > _MOST_ENLARGED_PX or not self._graph(tuple(sides)):
            return axes
        _log.warning("Using windows of %s pixels, since the network sees that far.", tuple(sides))
        return [replace(axis, windows_px=(side,)) for axis, side in pairs]

    def _with_borders(self, axes: list[AxisPlan], local: list[bool]) -> list[AxisPlan]:
        """Choose for each axis how an image that is shorter than a window is run."""
        scalings = [scaling for scaling in self._scalings if scaling and scaling.maskable]
        maskable = len(scalings) == len(axes) and not any(
            dims.keys() & others.keys()  # as when the pixels are flattened to a sequence
            for one, other in itertools.combinations(scalings, 2)
            for dims, others in zip(one.rates, other.rates, strict=True)
        )
        chosen = []
        for axis, scaling, is_local in zip(axes, self._scalings, local, strict=True):
            border: Any = "masked" if maskable else "fitted" if scaling and is_local else "mirrored"
            (side,) = axis.windows_px
            smaller = {math.ceil(share * side) for share in _SMALLER_WINDOWS[border]}
            least = max(2 * axis.trim_px + 1, _LEAST_MASKED_PX[len(axes)] * maskable)
            sides = {n + (side - n) % axis.stride_px for n in smaller if n >= least}
            chosen.append(replace(axis, windows_px=tuple(sorted({*sides, side})), border=border))
        return chosen


def _trims(graph: Graph, window: tuple[int, ...]) -> list[int]:
    """Return the margin that the output lacks at either end of each axis."""
    lost = [side - length for side, length in zip(window, graph.output.shape, strict=False)]
    if len(lost) < len(window) or any(n < 0 or n % 2 for n in lost):
        raise _wrong_shape(graph)
    return [n // 2 for n in lost]


def _wrong_shape(graph: Graph) -> UsageError:
    window, output = graph.window.shape, graph.output.shape
    advice = (
        "For a network that gives one answer for a window, pass stride_px"
        if math.prod(output[:-1]) == 1
        else "Put the channels last, resize a smaller or larger map inside the network, or pass "
        "batch_axis=True if it is written for batches"
    )
    expected = ", ".join(map(str, window[:-1]))
    return UsageError(
        f"the network returns shape {output} for a window of shape {window}; expected "
        f"({expected}, outputs). {advice}"
    )


def _result_dtype(dtype: Any) -> np.dtype:
    """Return the dtype, but float32 for the short floats, which NumPy lacks or sums poorly."""
    short = jnp.issubdtype(dtype, jnp.floating) and np.dtype(dtype).itemsize < 4
    return np.dtype(np.float32 if short else dtype)


def _explain(reasons: list[str]) -> str:
    reason = next(filter(None, reasons), "")
    if "statistics" in reason and not reasons[0]:
        reason += (
            ", but for each row apart. Flax's GroupNorm and InstanceNorm take the first axis for "
            "the batch, so pass batch_axis=True if the network was trained on batches"
        )
    return reason
