"""Traces the choroid with a U-Net, whose maps feed a search for smooth, ordered paths."""

from typing import Any, NamedTuple

import cv2
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxvessel.choroid.curves import Boundaries
from jaxvessel.choroid.model import BAND_ROWS, COLUMN_UM, ROW_UM, network_levels
from jaxvessel.choroid.prepare import WorkingScan, prepare, working_shape
from jaxvessel.choroid.slopes import easing_shifts, lift_columns
from jaxvessel.choroid.tracing import (
    Traced,
    average_neighbours,
    bridge_gaps,
    drop_short_runs,
    in_batches,
    neighbour_weights,
    resize_curves,
    resize_flags,
    runs,
)
from jaxvessel.engine import cached_engine, runtime
from jaxvessel.models import Model
from jaxvessel_kernels.choroid.grid import FINE, Grid, blur, blur_where, flatten, smooth_curve
from jaxvessel_kernels.choroid.inner import centre_of_fall
from jaxvessel_kernels.choroid.ridges import follow_ridge, mass_near, under_bulges

_GRID = Grid(ROW_UM, COLUMN_UM)
_SCALE = ROW_UM / FINE.row_um  # Working pixels to a network pixel, along both axes
_SLAB_ROWS = 140  # The searches end 840 µm over and under the inner boundary.
_LEAST_PRESENCE = 0.35
_LEAST_CONTRAST = 0.03
_LEAST_CONFIDENCE = 0.6
_SHORTEST_RUN = 400 / COLUMN_UM
_BRIDGED = 400 / COLUMN_UM  # A doubtful stretch is trusted this far from a sure one.
_WIDEST_SHADOW = 300 / COLUMN_UM
_RIM = round(500 / COLUMN_UM)
_FOLLOWED = round(1000 / COLUMN_UM)  # A lost boundary is taken to keep its slope this far.


class Landmarks(NamedTuple):
    """What the network says of each A-scan, as bool (scans, columns)."""

    extent: np.ndarray  # There should be a choroid, whether or not it was found.
    nerve_head: np.ndarray
    fovea: np.ndarray  # It looks like a part of the fovea.


class _Columns(NamedTuple):
    """The first pass's findings for each column of the network's grid."""

    inner: Any  # In the network's rows
    exact_inner: Any  # In working rows and columns
    presence: Any  # The probability that the inner boundary is there
    contrast: Any  # How much brighter it is just over the inner boundary than just under it
    brightest: Any  # From 0 for the vitreous to 1 for the scan's brightest layer
    retina_um: Any
    nerve_head: Any
    fovea: Any


def trace_with_network(
    model: Model,
    pixels: np.ndarray,
    axial_um: float,
    lateral_um: float,
    between_um: float | None = None,
    threads: int = 1,
) -> tuple[Traced, Landmarks]:
    """Trace uint8 (scans, rows, columns). With `between_um`, neighbours inform each other."""
    runtime.prepare()
    engine = cached_engine(model)
    height, width = pixels.shape[1:]
    rows, columns = working_shape((height, width), axial_um, lateral_um)
    weights = neighbour_weights(len(pixels), between_um)

    def first_pass(scans: np.ndarray) -> Any:
        working = [prepare(scan, rows, columns) for scan in scans]
        images = [_on_network_grid(one.pixels[:rows], one.levels) for one in working]
        # Maps are padded as the working scans are, so that similar scans share compiled code.
        shape = round(len(working[0].pixels) / _SCALE), images[0].shape[1]
        maps = np.zeros((len(scans), 5, *shape), np.float32)
        for i, image in enumerate(images):
            shifts = easing_shifts(image)
            eased = network_levels(lift_columns(image, shifts))[..., None]
            outputs = engine.predict(eased)
            if len(pixels) == 1:  # A lone B-scan has time for a second opinion.
                outputs = (outputs + engine.predict(eased[:, ::-1])[:, ::-1]) / 2
            for j, output in enumerate((0, 1, 2, 4, 5)):
                maps[i, j, : len(image)] = lift_columns(outputs[..., output], -shifts)
        batch = jax.tree.map(lambda *x: np.stack(x), *working)
        return batch, *_find_inner(batch, maps)

    working, found, slabs = in_batches(threads, first_pass, pixels)
    present = np.array(list(map(_is_present, found.presence, found.contrast, found.nerve_head)))
    # Flattened maps are aligned, whatever the eye did between the B-scans.
    if len(weights) > 1:
        slabs = average_neighbours(slabs, present[:, None], weights)
    outer, confidence = in_batches(threads, _find_outer, working, slabs, found.inner, present)
    sure = present & (confidence > _LEAST_CONFIDENCE)
    seen = np.array(
        [
            bridge_gaps(drop_short_runs(good, _SHORTEST_RUN), allowed, _BRIDGED)
            for good, allowed in zip(sure, present, strict=True)
        ]
    )

    inner = found.exact_inner
    outer = np.maximum(outer, inner + 1)
    seen = resize_flags(seen, columns) & (outer + 4 < working.floor)
    lit = resize_flags(working.floor > 0, present.shape[1])
    nerve_head = np.array(list(map(_is_nerve_head, present, found.nerve_head, found.brightest)))
    per_scan = zip(present, nerve_head, lit, found.inner, strict=True)
    extent = np.array([_extent(*scan, rows / _SCALE) for scan in per_scan])

    inner, outer = ((curve + 0.5) * height / rows - 0.5 for curve in (inner, outer))
    inner = resize_curves(inner, present, width).clip(-0.5)
    outer = np.where(np.isnan(inner), inner, resize_curves(outer, seen, width))
    quality = float(confidence[present].sum() / max(present.sum(), 1))
    traced = Traced(
        Boundaries(inner, outer), resize_curves(found.retina_um, present, width), quality
    )
    flags = extent, nerve_head, found.fovea > 0.25
    return traced, Landmarks(*(resize_flags(one, width) for one in flags))


def _on_network_grid(pixels: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Turn a B-scan on the working grid into a brightness of about 0 to 1 on the network's."""
    small = cv2.resize(pixels, None, fx=1 / _SCALE, fy=1 / _SCALE)
    return (small - levels[0]) / (levels[1] - levels[0])


@jax.jit
@jax.vmap
def _find_inner(working: WorkingScan, maps: Array) -> tuple[_Columns, Array]:
    """Follow the inner boundary and the surface, and flatten the outer boundary's map."""
    surface_map, inner_map, outer_map, nerve_head, fovea = maps
    inner = under_bulges(inner_map, follow_ridge(inner_map, 12, 0.02, 3), _GRID)
    # A steep boundary crosses many rows within one column.
    presence = mass_near(inner_map, inner, 4 + abs(jnp.asarray(jnp.gradient(inner))) / 2)

    scan, fine, weight = _on_working_grid(working, inner, presence)
    contrast = _contrast(scan, fine, 36)
    # The fall in brightness is the more exact, where the pigment epithelium lies on the membrane.
    attached = jnp.clip(contrast / 0.1, 0, 1)
    for smoothing_um in (60, 120):
        fine += attached * (centre_of_fall(scan, fine) - fine)
        fine = smooth_curve(fine, weight, FINE, smoothing_um)
    brightest = scan.reshape(-1, 8, len(fine)).mean(1).max(0)
    contrast, brightest = (
        jax.image.resize(one, inner.shape, "linear") for one in (contrast, brightest)
    )

    surface = follow_ridge(flatten(surface_map, inner, -_SLAB_ROWS, _SLAB_ROWS), 8, 0.02, 3)
    retina_um = (_SLAB_ROWS - surface) * ROW_UM
    bands = nerve_head.sum(0) / BAND_ROWS, fovea.sum(0) / BAND_ROWS
    columns = _Columns(inner, fine, presence, contrast, brightest, retina_um, *bands)
    return columns, flatten(outer_map, inner, 0, _SLAB_ROWS)


@jax.jit
@jax.vmap
def _find_outer(
    working: WorkingScan, slab: Array, inner: Array, present: Array
) -> tuple[Array, Array]:
    """Return the outer boundary's working rows, and the probability that it is about there."""
    weight = present * 1.0
    depth = follow_ridge(slab * weight[None, :], 4, 0.5, 7)
    depth = smooth_curve(inner + depth, weight, _GRID, 90) - inner
    # A column that has an inner boundary has an outer one, so a sum that falls short is made up.
    confidence = mass_near(slab, depth, 30 / ROW_UM + 0.1 * depth) / jnp.maximum(slab.sum(0), 0.7)
    confidence = blur_where(confidence[None], weight[None], _GRID, 0, 300)[0]

    # Where the sclera begins sharply, the rise in brightness is more exact than the map.
    scan, outer, weight = _on_working_grid(working, inner + depth, weight)
    sharp = jnp.clip((_contrast(-scan, outer, 100) - 0.12) / 0.05, 0, 1)
    shift = sharp * (centre_of_fall(-scan, outer) - outer)
    return outer + smooth_curve(shift, weight, FINE, 120), confidence


def _on_working_grid(
    working: WorkingScan, curve: Array, weight: Array
) -> tuple[Array, Array, Array]:
    """Return the scan's brightness, and a network's curve with its weights on the same grid."""
    curve, weight = (
        jax.image.resize(values, working.floor.shape, "linear")
        for values in ((curve + 0.5) * _SCALE - 0.5, weight)
    )
    dark, bright = working.levels
    return (working.pixels - dark) / (bright - dark), curve, weight


def _contrast(scan: Array, curve: Array, lateral_um: float) -> Array:
    """Return how much brighter the scan is 8 to 24 µm over a curve than as far under it."""
    around = blur(flatten(scan, curve, -6, 13), FINE, 0, lateral_um)
    return around[:5].mean(0) - around[8:].mean(0)


def _is_present(presence: np.ndarray, contrast: np.ndarray, nerve_head: np.ndarray) -> np.ndarray:
    """Decide which columns of one B-scan have an inner boundary."""
    # The network draws the boundary on a little way into the nerve head, where nothing marks it.
    beside_nerve = cv2.dilate(nerve_head[None], np.ones((1, 13), np.uint8))[0] > 0.5
    unmarked = beside_nerve & (abs(contrast) < _LEAST_CONTRAST) & (presence < 0.9)
    good = drop_short_runs((presence > _LEAST_PRESENCE) & ~unmarked, 3)
    for start, stop in runs(~good):
        is_shadow = stop - start <= _WIDEST_SHADOW and nerve_head[start:stop].max() < 0.3
        good[start:stop] = is_shadow and start > 0 and stop < len(good)
    return drop_short_runs(good, _SHORTEST_RUN)


def _is_nerve_head(
    present: np.ndarray, probability: np.ndarray, brightest: np.ndarray
) -> np.ndarray:
    """Decide which columns of one B-scan are nerve head. A gap with no tissue in it is a shadow."""
    found = ~present & (probability > 0.3)
    for start, stop in runs(~present):
        found[start:stop] &= (brightest[start:stop] > 0.2).mean() > 0.25
    return found


def _extent(
    present: np.ndarray, nerve_head: np.ndarray, lit: np.ndarray, inner: np.ndarray, rows: float
) -> np.ndarray:
    """Decide which columns of one B-scan should have a choroid.

    All should, but for the nerve head, blank margins, and where the retina leaves the picture.
    """
    extent = np.maximum.accumulate(lit) & np.maximum.accumulate(lit[::-1])[::-1]
    # The nerve head's rim, where the choroid thins to nothing, belongs to it.
    rim = np.convolve(nerve_head, np.ones(2 * _RIM + 1), "full")[_RIM:]
    for start, stop in runs(~present):
        before, after = (
            _columns_to_edge(side, rows) for side in (inner[:start], inner[stop:][::-1])
        )
        if present.any() and before is not None and after is not None:
            extent[start + before : max(stop - after, 0)] = False
        if nerve_head[start:stop].any():
            extent[start:stop] &= rim[start:stop] == 0
    return extent | present


def _columns_to_edge(inner: np.ndarray, rows: float) -> int | None:
    """Count the columns past its end at which a boundary leaves the picture, if it does so soon.

    It is often lost a little short of the top, where its mirror image lies over it.
    """
    if not len(inner):
        return 0
    last, margin = inner[-round(_SHORTEST_RUN) :], 100 / ROW_UM
    ahead = last[-1] + np.median(np.diff(last)) * np.arange(_FOLLOWED)
    outside = np.flatnonzero((ahead < margin) | (ahead > rows - margin))
    return int(outside[0]) if len(outside) else None
