"""From a volume to neuron labels."""

import os
from typing import Any, NamedTuple

import numpy as np

from jaxvessel.em import metrics
from jaxvessel.em.agglomerate import agglomerate
from jaxvessel.em.blocks import regions, tile
from jaxvessel.em.graph import relabel
from jaxvessel.em.model import EmModel, load_em_model
from jaxvessel.em.stages import Work, add_fragments, add_probabilities, region_graphs, write
from jaxvessel.em.volume import Volume, VolumeLike, as_volume


class Segmentation(NamedTuple):
    """What one volume becomes.

    Attributes:
        segments: uint32, in the volume's shape. Labels run from 1 and are unique across
            sections. They are 0 only where given fragments are.
        fragment_count, segment_count: Before and after merging.
        scores: Against `neurons`, if the volume has any. In 2D, the mean over sections.
    """

    segments: Any
    fragment_count: int
    segment_count: int
    scores: metrics.Scores | None


def prepare(volume: Volume, model: EmModel, work: Work) -> Volume:
    """The checked volume, with the probabilities and the fragments that the model needs."""
    volume = model.accept(volume)
    if model.network:
        volume = add_probabilities(
            volume, [(model.network, regions(volume.shape, model.axes))], work
        )
    if "fragments" not in volume:
        volume = add_fragments(volume, model.axes, work, with_mito="mito" in model.policy.channels)
    return volume


def segment_volume(
    volume: VolumeLike,
    model: str | os.PathLike[str] | EmModel,
    *,
    work: Work | None = None,
    out: Any = None,
) -> Segmentation:
    """Segment one volume, or one stack of sections.

    Args:
        volume: From `open_volume`, or arrays (z, y, x) or (y, x) by role: `raw`, `boundary`,
            `mito`, `fragments`, `neurons`.
        model: A trained model, its file or its shipped name, or "mean".
        work: The block size, where blocks run, and where probabilities and fragments are kept.
        out: An array to write the labels to, such as an h5py dataset. By default a new one.
    """
    model, work, volume = load_em_model(model), work or Work(), as_volume(volume)
    if out is not None and (out.shape != volume.stored_shape or not np.can_cast("u4", out.dtype)):
        raise volume.error(f"out must have shape {volume.stored_shape} and hold uint32")
    volume, policy = prepare(volume, model, work), model.policy
    out = np.empty(volume.stored_shape, np.uint32) if out is None else out
    parts = regions(volume.shape, model.axes)
    graphs = region_graphs(volume, parts, policy.channels, work, brief=policy.forest is None)
    fragment_count = segment_count = 0
    scores = []
    for region, graph in zip(parts, graphs, strict=True):
        survivors, labels = np.unique(agglomerate(graph, policy), return_inverse=True)
        labels += segment_count + 1
        fragment_count += len(graph.ids)
        segment_count += len(survivors)
        if segment_count >= 2**32:
            raise volume.error("has more segments than 32-bit labels can hold")
        tables = []
        for box in tile(region, work.block):
            segments = relabel(volume.read("fragments", box), graph.ids, labels)
            write(out, box, segments)
            if "neurons" in volume:
                tables.append(metrics.overlaps(segments, volume.read("neurons", box)))
        if any(len(table.counts) for table in tables):
            scores.append(metrics.score_overlaps(metrics.add_overlaps(tables)))
    mean = metrics.mean_scores(scores) if scores else None
    return Segmentation(out, fragment_count, segment_count, mean)
