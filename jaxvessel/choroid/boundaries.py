"""Runs the kernels over the B-scans of one scan, in batches."""

from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import cv2
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxvessel.choroid.curves import Boundaries
from jaxvessel.choroid.prepare import Working, prepare, working_shape
from jaxvessel.choroid.scan import STAGES
from jaxvessel.engine import runtime
from jaxvessel_kernels.choroid.grid import FINE
from jaxvessel_kernels.choroid.inner import inner_boundary, retina_thickness_um, rpe_likeness
from jaxvessel_kernels.choroid.outer import (
    Relief,
    outer_evidence,
    relief_under,
    ssim_descent,
    trace,
)

_BATCH = 4
_ACROSS_SCANS_UM = 100.0  # SD of the smoothing between a volume's B-scans
_LEAST_CLARITY = 0.68  # Speckle alone gives about 0.3.
_BRIDGED_UM = 600.0  # A faint stretch is trusted this far from a clear one.
_WIDEST_SHADOW_UM = 300.0
_SHORTEST_RUN_UM = 750.0


class Traced(NamedTuple):
    boundaries: Boundaries
    retina_um: np.ndarray  # Its thickness, (scans, columns), good enough to find the fovea
    quality: float  # The mean clarity of the outer edge, from 0 to 1


def find_boundaries(
    pixels: np.ndarray,
    axial_um: float,
    lateral_um: float,
    between_um: float | None = None,
    stages: Collection[str] = STAGES,
    threads: int = 1,
) -> Traced:
    """Trace uint8 (scans, rows, columns). With `between_um`, neighbours inform each other."""
    runtime.prepare()
    height, width = pixels.shape[1:]
    rows, columns = working_shape((height, width), axial_um, lateral_um)

    def first_pass(scans: np.ndarray) -> Any:
        working = jax.tree.map(lambda *x: np.stack(x), *(prepare(s, rows, columns) for s in scans))
        return working, _look(working)

    working, (inner, likeness, retina_um, relief) = _in_batches(threads, first_pass, pixels)
    present = np.array([_has_rpe(scan) for scan in likeness])
    step_um = between_um if between_um and "neighbours" in stages else np.inf
    weights = _neighbour_weights(len(pixels), step_um)
    # Flattened scans are aligned, whatever the eye did between them, so averaging removes speckle.
    slope = _average(relief.slope, present[:, None, ::2], weights) * relief.usable
    relief = Relief(slope, relief.noise * np.linalg.norm(weights), relief.usable)
    follow = partial(_follow, "hessian" in stages, "voting" in stages)
    depth, clarity = _in_batches(threads, follow, relief, present)
    seen = np.array([_is_seen(*scan) for scan in zip(clarity, present, strict=True)])
    if "ssim" in stages:
        depth += _in_batches(threads, _descend, working, inner + depth, present)
    outer = inner + np.maximum(_average(depth, seen, weights), 1)
    seen &= outer + 4 < working.floor

    def widen(curve: np.ndarray, known: np.ndarray) -> np.ndarray:
        size = width, len(curve)
        curve = cv2.resize(curve, size, interpolation=cv2.INTER_LINEAR)
        known = cv2.resize(known.view(np.uint8), size, interpolation=cv2.INTER_NEAREST_EXACT)
        return np.where(known, curve, np.float32("nan"))

    inner, outer = ((curve + 0.5) * height / rows - 0.5 for curve in (inner, outer))
    quality = float(clarity[present].clip(0).sum() / max(2 * present.sum(), 1))
    found = Boundaries(widen(inner, present), widen(outer, seen))
    return Traced(found, widen(retina_um, present), quality)


def _scaled(working: Working) -> tuple[Array, Array]:
    """The scan with the vitreous at 0 and the brightest layer at 1, and where it is not padding."""
    dark, bright = working.levels
    scan = (working.pixels - dark) / (bright - dark)
    return scan, (jnp.arange(len(scan))[:, None] < working.floor[None, :]) * 1.0


@jax.jit
@jax.vmap
def _look(working: Working) -> tuple[Array, Array, Array, Relief]:
    scan, valid = _scaled(working)
    inner = inner_boundary(scan)
    relief = relief_under(scan, valid, inner)
    return inner, rpe_likeness(scan, inner), retina_thickness_um(scan, inner), relief


@partial(jax.jit, static_argnums=(0, 1))
@partial(jax.vmap, in_axes=(None, None, 0, 0))
def _follow(hessian: bool, voting: bool, relief: Relief, present: Array) -> tuple[Array, Array]:
    return trace(outer_evidence(relief, hessian, voting), present * 1.0)


@jax.jit
@jax.vmap
def _descend(working: Working, edge: Array, present: Array) -> Array:
    return ssim_descent(_scaled(working)[0], edge, present * 1.0)


def _in_batches(threads: int, function: Callable[..., Any], *arrays: Any) -> Any:
    """Apply to equal batches of the leading axis, so that two batch sizes are ever compiled."""
    count = len(jax.tree.leaves(arrays)[0])
    size = _BATCH if count >= _BATCH else 1

    def run(start: int) -> Any:
        chosen = np.arange(start, start + size).clip(max=count - 1)
        return jax.device_get(function(*jax.tree.map(lambda x: x[chosen], arrays)))

    with ThreadPoolExecutor(threads) as pool:
        # The first goes alone, or every thread would compile the same function.
        results = [run(0), *pool.map(run, range(size, count, size))]
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *results)


def _neighbour_weights(scans: int, between_um: float) -> np.ndarray:
    sigma = min(_ACROSS_SCANS_UM / between_um, scans / 5)
    return cv2.getGaussianKernel(2 * round(2.5 * sigma) + 1, sigma, cv2.CV_32F)


def _average(values: np.ndarray, known: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Average (scans, ...) over neighbouring scans, where a mask is true."""

    def smooth(array: np.ndarray) -> np.ndarray:
        flat = array.reshape(len(array), -1)
        flat = cv2.filter2D(flat, -1, weights, borderType=cv2.BORDER_CONSTANT)
        return flat.reshape(array.shape)

    share = known + np.float32(1e-4)
    return smooth(values * share) / smooth(share)


def _has_rpe(likeness: np.ndarray) -> np.ndarray:
    """The columns of one B-scan that have an RPE."""
    good = _drop_short_runs(likeness > max(0.5, 0.8 * np.quantile(likeness, 0.75)), 400)
    for start, stop in _runs(~good):
        # The foveal pit and fluid alter the profile. Only a shadow or the nerve head removes it.
        remains = likeness[start:stop].min() > 0.3
        is_shadow = (stop - start) * FINE.column_um <= _WIDEST_SHADOW_UM
        if start > 0 and stop < len(good) and (remains or is_shadow):
            good[start:stop] = True
    return _drop_short_runs(good, _SHORTEST_RUN_UM)


def _is_seen(clarity: np.ndarray, present: np.ndarray) -> np.ndarray:
    """The columns of one B-scan that have an outer boundary."""
    good = _drop_short_runs(present & (clarity > _LEAST_CLARITY), _SHORTEST_RUN_UM)
    for start, stop in _runs(present & ~good):
        sides = good[max(start - 1, 0) : stop + 1].sum()
        if (stop - start) * FINE.column_um <= sides * _BRIDGED_UM:
            good[start:stop] = True
    return good


def _runs(flags: np.ndarray) -> np.ndarray:
    """The start and stop of each true run."""
    return np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)


def _drop_short_runs(flags: np.ndarray, shortest_um: float) -> np.ndarray:
    flags = flags.copy()
    for start, stop in _runs(flags):
        flags[start:stop] = (stop - start) * FINE.column_um >= shortest_um
    return flags
