"""The steps from raw data to a region graph, each done block by block."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from jaxvessel.em import metrics
from jaxvessel.em.affinities import face_levels, with_boundary
from jaxvessel.em.given_fragments import mend_fragments
from jaxvessel.em.graph import Graph, add_graphs, build_affinity_graph, build_graph
from jaxvessel.em.polarity import check_direction, check_polarity
from jaxvessel.em.regions import blocks_of, regions
from jaxvessel.em.storage import write
from jaxvessel.em.volume import Volume, to_levels
from jaxvessel.em.voxel_size import VoxelSize, face_areas, in_sections
from jaxvessel.em.work import Arrays, Load, Work
from jaxvessel.engine.blocks import Box, grow, sides
from jaxvessel.models import Model


def settle_inputs(volume: Volume, axes: int) -> Volume:
    """Return the volume with a boundary for its affinities and its fragments mended.

    A map that is the wrong way up, or affinities that point the wrong way, are refused.
    """
    if "affinities" in volume:
        volume = with_boundary(volume, axes)
    check_direction(volume)
    check_polarity(volume)
    return mend_fragments(volume, axes) if "fragments" in volume else volume


def add_probabilities(
    volume: Volume, networks: Sequence[tuple[Model, Sequence[Box]]], work: Work
) -> Volume:
    """Return the volume with the channels that each network predicts for its boxes, as uint8."""
    from jaxvessel.engine import cached_engine

    names = networks[0][0].preprocessing["outputs"]
    arrays = {name: work.new_array(name, volume.stored_shape, np.uint8) for name in names}

    def read(network: Model, box: Box) -> tuple[np.ndarray, Box]:
        tiling = cached_engine(network).tiling
        # Margins that keep to the network's own grid make blocks agree with the whole.
        align = math.gcd(tiling.halo_px, *tiling.windows_px)
        region = (box[0], *whole_plane) if network.architecture["axes"] == 2 else everything
        outer, inner = grow(box, tiling.halo_px, region, align)
        return volume.read("raw", outer), inner

    def store(box: Box, levels: np.ndarray) -> None:
        for index, name in enumerate(names):
            write(arrays[name], box, levels[..., index])

    [everything] = regions(volume.shape, 3)
    whole_plane = everything[1:]
    for number, (network, boxes) in enumerate(networks):
        blocks = [box for box, _ in work.blocks(boxes)]
        steps = partial(read, network), partial(_predict, network), store
        list(work.each(f"network-{number}", blocks, *steps))
    return replace(volume.having(**arrays, affinities=None), inverted=False)


def _predict(network: Model, item: tuple[np.ndarray, Box]) -> np.ndarray:
    from jaxvessel.engine import cached_engine

    (raw, inner), engine, levels = item, cached_engine(network), network.preprocessing
    image = (raw[..., None].astype(np.float32) - levels["mean"]) / levels["deviation"]
    planar = network.architecture["axes"] == 2
    probabilities = engine.predict(image[0])[None] if planar else engine.predict(image)
    return to_levels(probabilities[inner])


def add_fragments(volume: Volume, axes: int, work: Work, *, with_mito: bool) -> Volume:
    """Return the volume with watershed fragments. Those of serial sections lie in one section each.

    A fragment's id is the position of its seed in the volume, so blocks that see the same seed
    agree on the id without a word between them, and the fragment runs on across their seam.
    """
    from jaxvessel.em.fragments import HALO_PX

    names = ("boundary", "mito") if with_mito else ("boundary",)
    dtype = np.promote_types(np.min_scalar_type(math.prod(volume.shape)), np.uint32)
    fragments = work.new_array("fragments", volume.stored_shape, dtype)

    def read(job: tuple[Box, Box]) -> tuple[list[np.ndarray], Box, Box]:
        box, region = job
        flat = in_sections(volume.voxel_size)
        outer, inner = grow(box, HALO_PX, (box[0], *region[1:]) if flat else region)
        return [volume.read(name, outer) for name in names], outer, inner

    def store(job: tuple[Box, Box], ids: np.ndarray) -> None:
        write(fragments, job[0], ids)

    compute = partial(_fragments, volume.shape, volume.voxel_size, dtype)
    list(work.each("fragments", work.blocks(regions(volume.shape, axes)), read, compute, store))
    return volume.having(fragments=fragments)


def _fragments(
    shape: tuple[int, ...],
    voxel_size: VoxelSize | None,
    dtype: np.dtype,
    item: tuple[list[np.ndarray], Box, Box],
) -> np.ndarray:
    from jaxvessel.em.fragments import watershed

    channels, outer, inner = item
    found = np.empty(sides(outer), dtype)
    for part in regions(found.shape, 2 if in_sections(voxel_size) else 3):
        mito = channels[1][part] if len(channels) > 1 else None
        labels, seeds = watershed(channels[0][part], mito, voxel_size)
        places = zip(np.unravel_index(seeds, labels.shape), part, outer, strict=True)
        ids = np.ravel_multi_index([at + a.start + b.start for at, a, b in places], shape)
        found[part] = (ids + 1).astype(dtype)[labels]
    return found[inner]


class _Block(NamedTuple):
    """What a worker needs for a block's share of the graph; see `build_graph`."""

    fragments: np.ndarray
    rim: list[tuple[int, int]]
    face_areas: np.ndarray
    channels: dict[str, np.ndarray]
    affinities: np.ndarray | None
    neurons: np.ndarray | None


def region_graphs(
    volume: Volume, parts: Sequence[Box], channels: Sequence[str], work: Work, *, brief: bool
) -> Iterator[Callable[[], tuple[Graph, metrics.Overlaps]]]:
    """Do the blocks of each part in turn, and yield a function that adds them up.

    It returns the graph of the part as if it stood alone, and its fragments' overlaps with
    `neurons`, which are empty if there are none.
    """
    by_faces = brief and "affinities" in volume

    def read(job: tuple[Box, Box]) -> _Block:
        box, region = job
        outer, inner = grow(box, 1, region)
        return _Block(
            volume.read("fragments", outer),
            [(a.start, n - a.stop) for a, n in zip(inner, sides(outer), strict=True)],
            face_areas(volume.voxel_size, 2 if sides(region)[0] == 1 else 3),
            {name: volume.read(name, box) for name in channels[by_faces:]},
            volume.read("affinities", outer) if "affinities" in volume else None,
            volume.read("neurons", box) if "neurons" in volume else None,
        )

    compute = partial(_block_graph, brief)
    loads = work.each("graph", work.blocks(parts), read, compute, lambda job, arrays: arrays)
    for region in parts:
        count = len(blocks_of(region, work.block))
        yield partial(_add_up, channels, list(itertools.islice(loads, count)))


def _block_graph(brief: bool, block: _Block) -> Arrays:
    fragments, rim, areas, channels, affinities, neurons = block
    if brief and affinities is not None:
        mito = channels.get("mito")
        graph = build_affinity_graph(fragments, affinities, mito, rim=rim, face_areas=areas)
    else:
        faces = None if affinities is None else face_levels(affinities)
        graph = build_graph(
            fragments, channels, brief=brief, rim=rim, face_areas=areas, faces=faces
        )
    core = tuple(slice(a, n - b) for n, (a, b) in zip(fragments.shape, rim, strict=True))
    overlaps = (
        metrics.NO_OVERLAPS if neurons is None else metrics.overlaps(fragments[core], neurons)
    )
    return graph.to_arrays() | overlaps.to_arrays()


def _add_up(channels: Sequence[str], loads: list[Load]) -> tuple[Graph, metrics.Overlaps]:
    def graph(load: Load) -> Graph:
        return Graph.from_arrays(channels, load())

    if len(loads) == 1:
        return graph(loads[0]), metrics.Overlaps.from_arrays(loads[0]())
    overlaps = metrics.add_overlaps([metrics.Overlaps.from_arrays(load()) for load in loads])
    return add_graphs([partial(graph, load) for load in loads]), overlaps
