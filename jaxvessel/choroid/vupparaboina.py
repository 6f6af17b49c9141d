"""Traces the choroid with filters and no training, after Vupparaboina et al. (2015)."""

from collections.abc import Collection
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxvessel.choroid.curves import Boundaries
from jaxvessel.choroid.prepare import WorkingScan, prepare, working_shape
from jaxvessel.choroid.scan import STAGES
from jaxvessel.choroid.tracing import (
    Traced,
    average_neighbours,
    bridge_gaps,
    drop_short_runs,
    in_batches,
    neighbour_weights,
    resize_curves,
    runs,
)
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

_LEAST_CLARITY = 0.68  # Speckle alone gives about 0.3.
_BRIDGED = 600 / FINE.column_um  # A faint stretch is trusted this far from a clear one.
_WIDEST_SHADOW_UM = 300.0
_SHORTEST_RUN = 750 / FINE.column_um


def trace_with_filters(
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
        return working, _find_inner(working)

    working, (inner, likeness, retina_um, relief) = in_batches(threads, first_pass, pixels)
    present = np.array([_has_rpe(scan) for scan in likeness])
    weights = neighbour_weights(len(pixels), between_um)
    # Flattened scans are aligned, whatever the eye did between them, so averaging removes speckle.
    slope = average_neighbours(relief.slope, present[:, None, ::2], weights) * relief.usable
    relief = Relief(slope, relief.noise * np.linalg.norm(weights), relief.usable)
    follow = partial(_follow, "hessian" in stages, "voting" in stages)
    depth, clarity = in_batches(threads, follow, relief, present)
    seen = np.array([_is_seen(*scan) for scan in zip(clarity, present, strict=True)])
    if "ssim" in stages:
        depth += in_batches(threads, _descend, working, inner + depth, present)
    outer = inner + np.maximum(average_neighbours(depth, seen, weights), 1)
    seen &= outer + 4 < working.floor

    inner, outer = ((curve + 0.5) * height / rows - 0.5 for curve in (inner, outer))
    quality = float(clarity[present].clip(0).sum() / max(2 * present.sum(), 1))
    found = Boundaries(resize_curves(inner, present, width), resize_curves(outer, seen, width))
    return Traced(found, resize_curves(retina_um, present, width), quality)


def _scaled(working: WorkingScan) -> tuple[Array, Array]:
    """Scale the vitreous to 0 and the brightest layer to 1, and mark what is not padding."""
    dark, bright = working.levels
    scan = (working.pixels - dark) / (bright - dark)
    return scan, (jnp.arange(len(scan))[:, None] < working.floor[None, :]) * 1.0


@jax.jit
@jax.vmap
def _find_inner(working: WorkingScan) -> tuple[Array, Array, Array, Relief]:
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
def _descend(working: WorkingScan, edge: Array, present: Array) -> Array:
    return ssim_descent(_scaled(working)[0], edge, present * 1.0)


def _has_rpe(likeness: np.ndarray) -> np.ndarray:
    """Decide which columns of one B-scan have a pigment epithelium."""
    good = drop_short_runs(
        likeness > max(0.5, 0.8 * np.quantile(likeness, 0.75)), 400 / FINE.column_um
    )
    for start, stop in runs(~good):
        # The foveal pit and fluid alter the profile. Only a shadow or the nerve head removes it.
        remains = likeness[start:stop].min() > 0.3
        is_shadow = (stop - start) * FINE.column_um <= _WIDEST_SHADOW_UM
        if start > 0 and stop < len(good) and (remains or is_shadow):
            good[start:stop] = True
    return drop_short_runs(good, _SHORTEST_RUN)


def _is_seen(clarity: np.ndarray, present: np.ndarray) -> np.ndarray:
    """Decide which columns of one B-scan have an outer boundary."""
    good = drop_short_runs(present & (clarity > _LEAST_CLARITY), _SHORTEST_RUN)
    return bridge_gaps(good, present, _BRIDGED)
