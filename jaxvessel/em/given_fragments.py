"""Deals with two habits of other tools' labels: watershed lines, and ids that restart."""

from functools import lru_cache, partial

import numpy as np

from jaxvessel.em.graph import Graph, narrowed, renumber
from jaxvessel.em.regions import sample_sections
from jaxvessel.em.volume import ComputedArray, Volume
from jaxvessel.em.voxel_size import in_sections
from jaxvessel.engine.blocks import Box, grow, whole

LINE_PX = 4  # label 0 that is at most this wide is a line between fragments, and not a mask
_WAITING_ROUNDS = 4  # rounds in which a voxel of a line may wait for a lower one to be filled
_SECTION_SHIFT = 40  # ids that restart get their section's number above this bit
# Fragments that each lie in one piece have about 7 edges a node in 3D, and under 3 in a plane.
_MOST_EDGES_A_NODE = {2: 4, 3: 16}
# Ids restart if this share of those in two consecutive sections do not touch. A fragment is in one
# piece, but a thin neuron may well jump between thick sections.
_LEAST_APART = {"fragments": 0.1, "neurons": 0.6}
_FEW = 8  # fewer fragments than this prove nothing


def mend_fragments(volume: Volume, axes: int) -> Volume:
    """Return the volume with fragments that have no lines of 0, and no ids that restart.

    They are mended as each box is read, and a box gets the values that the whole would have.
    """
    shape, dtype = volume.stored_shape, np.dtype(volume.arrays["fragments"].dtype).newbyteorder("=")
    restarts = axes == 3 and ids_restart(volume)
    if restarts and volume.voxel_size is None:
        raise volume.error(
            "fragment ids restart in each section. Pass --2d to segment each section alone, or "
            "--voxel-size Z Y X to join them in 3D."
        )
    if restarts:
        dtype = np.dtype("u8")
        volume = volume.having(fragments=ComputedArray(shape, dtype, partial(_set_apart, volume)))
    # Labels spread along the axes from each of these in turn: within a section first, if they can.
    first_axes = (
        (1,) if axes == 2 else (1, 0) if restarts or in_sections(volume.voxel_size) else (0,)
    )

    @lru_cache(maxsize=1)  # a region of one block is read for its graph, and again for its labels
    def mended(spans: tuple[tuple[int, int], ...]) -> np.ndarray:
        return _without_lines(volume, first_axes, tuple(slice(*span) for span in spans))

    def read(box: Box) -> np.ndarray:
        return mended(tuple((axis.start, axis.stop) for axis in box))

    return volume.having(fragments=ComputedArray(shape, dtype, read))


def check_truth(volume: Volume, axes: int) -> None:
    """Refuse to learn from or score against neurons in 3D if each section was numbered alone."""
    if axes == 3 and "neurons" in volume and ids_restart(volume, "neurons"):
        raise volume.error(
            "neuron ids restart in each section, so they are no truth for 3D. Pass --2d to take "
            "each section alone, or --neurons none to segment without scores."
        )


def ids_restart(volume: Volume, role: str = "fragments") -> bool:
    """Say whether many ids that stand in two consecutive sections do not touch between them."""
    shared = apart = 0
    for box in sample_sections(volume.shape, count=4, side=512, depth=2):
        upper, lower = volume.read(role, box)[:, None]
        touching = upper * (upper == lower)
        ids = [
            set(renumber(a, np.empty(a.shape, np.int32))[1:].tolist())
            for a in (upper, lower, touching)
        ]
        shared += len(ids[0] & ids[1])
        apart += len(ids[0] & ids[1]) - len(ids[2])
    return apart >= max(_FEW, _LEAST_APART[role] * shared)


def check_contacts(volume: Volume, graph: Graph, axes: int) -> None:
    """Refuse fragments that could not merge, or whose ids stand for several far-flung pieces."""
    count = len(graph.ids)
    if count < _FEW:
        return
    alone = np.count_nonzero(np.bincount(graph.pairs.ravel(), minlength=count) == 0)
    if alone > count / 2:
        raise volume.error(
            f"{alone} of {count} fragments touch no other, since gaps of label 0 over {LINE_PX} "
            "voxels wide lie between them. Grow them until they touch, or pass --fragments none."
        )
    if len(graph.pairs) > _MOST_EDGES_A_NODE[axes] * count:
        raise volume.error(
            f"a fragment touches {2 * len(graph.pairs) // count} others on average, so its id "
            "stands in several places, as when ids restart in each block. Give every piece its "
            "own id, or pass --fragments none."
        )


def _set_apart(volume: Volume, box: Box) -> np.ndarray:
    ids = volume.read("fragments", box).astype(np.uint64)
    if ids.max() >> _SECTION_SHIFT:
        raise volume.error(f"fragment ids restart in each section, and exceed 2^{_SECTION_SHIFT}")
    sections = np.arange(box[0].start, box[0].stop, dtype=np.uint64)[:, None, None]
    return np.where(ids == 0, ids, ids | sections << _SECTION_SHIFT)


def _without_lines(volume: Volume, first_axes: tuple[int, ...], box: Box) -> np.ndarray:
    labels = narrowed(volume.read("fragments", box))
    if labels.min() > 0:
        return labels
    region = (*box[: first_axes[-1]], *whole(volume.shape)[first_axes[-1] :])
    outer, inner = grow(box, (1 + len(first_axes)) * LINE_PX + _WAITING_ROUNDS, region)
    labels, boundary = volume.read("fragments", outer), volume.read("boundary", outer)
    return np.ascontiguousarray(_fill_lines(labels, boundary, first_axes)[inner])


def _fill_lines(
    labels: np.ndarray, boundary: np.ndarray, first_axes: tuple[int, ...]
) -> np.ndarray:
    """Give each voxel of a line of 0 the label of its neighbour with the least boundary.

    That neighbour is on its own side of a membrane.
    """
    zeros = labels == 0
    masked = _dilate(~_dilate(~zeros, first_axes[-1]), first_axes[-1])  # where a cube of 0 fits
    labels, heights = np.pad(labels, 1), np.pad(boundary, 1, constant_values=255).ravel()
    flat, left = labels.ravel(), np.flatnonzero(np.pad(zeros & ~masked, 1))
    rounds = [first_axes[0]] * _WAITING_ROUNDS + np.repeat(first_axes, LINE_PX).tolist()
    for number, first_axis in enumerate(rounds):
        strides = np.array(labels.strides[first_axis:]) // labels.itemsize
        best, lowest = np.zeros(len(left), labels.dtype), np.full(len(left), 256, np.int16)
        for step in (*strides, *-strides):
            label, height = flat[left + step], heights[left + step]
            better = ((label != 0) | (number < _WAITING_ROUNDS)) & (height < lowest)
            best[better], lowest[better] = label[better], height[better]
        flat[left] = best
        left = left[best == 0]
    return labels[1:-1, 1:-1, 1:-1]


def _dilate(mask: np.ndarray, first_axis: int) -> np.ndarray:
    """Grow a mask by half of LINE_PX. Shifted copies are many times quicker than SciPy's filter."""
    mask = mask.copy()
    for axis in range(first_axis, 3):
        along = np.moveaxis(mask, axis, 0)
        for _ in range(LINE_PX // 2):
            along[1:] |= along[:-1]
            along[:-1] |= along[1:]
    return mask
