"""From a volume to neuron labels."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxvessel.em import metrics
from jaxvessel.em.agglomerate import finish_merging
from jaxvessel.em.given_fragments import check_contacts, check_truth
from jaxvessel.em.graph import Graph, relabel
from jaxvessel.em.history import RegionHistory, open_history, write_history
from jaxvessel.em.model import EmModel, load_em_model
from jaxvessel.em.polarity import check_mito, check_raw
from jaxvessel.em.regions import blocks_of, regions
from jaxvessel.em.stages import add_fragments, add_probabilities, region_graphs, settle_inputs
from jaxvessel.em.storage import write
from jaxvessel.em.volume import Volume, VolumeLike, as_volume
from jaxvessel.em.work import Arrays, Load, Work
from jaxvessel.engine.blocks import Box


class Segmentation(NamedTuple):
    """The labels of one volume, with their counts and scores.

    Attributes:
        segments: uint32, in the volume's shape. Labels run from 1 and are unique across
            sections. They are 0 only where given fragments mask an area out.
        fragment_count, segment_count: Before and after merging.
        scores: Against `neurons`, if the volume has any. In 2D, the mean over sections.
    """

    segments: Any
    fragment_count: int
    segment_count: int
    scores: metrics.Scores | None


def prepare(volume: Volume, model: EmModel, work: Work) -> Volume:
    """Return the checked volume, with the probabilities and the fragments that the model needs."""
    volume = model.accept(volume)
    given = {*model.needs, "affinities", "fragments", "neurons"}
    affinities = volume.arrays.get("affinities")
    if "fragments" in volume and affinities is not None and affinities.dtype != np.uint8:
        given.remove("affinities")  # the graph comes first, and checks them as it reads them
    work.once("check", partial(volume.check_values, sorted(given)))
    check_truth(volume, model.axes)
    if "raw" in model.needs:
        check_raw(volume, model.membranes, invertible=model.network is not None)
    if "mito" in model.needs:
        check_mito(volume)
    if model.network:
        parts = regions(volume.shape, model.axes)
        volume = add_probabilities(volume, [(model.network, parts)], work)
    volume = settle_inputs(volume, model.axes)
    if "fragments" not in volume:
        volume = add_fragments(volume, model.axes, work, with_mito="mito" in model.policy.channels)
    return volume


def segment_volume(
    volume: VolumeLike,
    model: str | os.PathLike[str] | EmModel,
    *,
    work: Work | None = None,
    out: Any = None,
    history: str | os.PathLike[str] | None = None,
) -> Segmentation:
    """Segment one volume, or one stack of sections.

    Args:
        volume: From `open_volume`, or arrays (z, y, x) or (y, x) by role: `raw`, `boundary`,
            `mito`, `fragments`, `neurons`, and `affinities` (3, z, y, x).
        model: A trained model, its file or its shipped name, or "mean".
        work: The block size, where blocks run, and where probabilities and fragments are kept.
        out: An array to write the labels to, such as an h5py dataset. By default a new one.
        history: An HDF5 file to write the merge history to, for `rethreshold_volume`.

    >>> fragments = np.tile([1, 2, 3], (2, 2, 1))
    >>> affinities = np.tile([0.0, 0.9, 0.1], (3, 2, 2, 1))
    >>> segment_volume({"fragments": fragments, "affinities": affinities}, "mean").segments[0, 0]
    array([1, 1, 2], dtype=uint32)
    """
    model, work, given = load_em_model(model), work or Work(), as_volume(volume)
    _check_out(given, out)
    volume, policy = prepare(given, model, work), model.policy
    loads: Iterable[Load] = _merge_regions(volume, model, work, complete=history is not None)
    copy = None
    if history is not None:
        loads, again = itertools.tee(loads)
        if "fragments" in given:
            dtype = volume.arrays["fragments"].dtype
            copy = work.new_array("given_fragments", volume.stored_shape, dtype)
    histories = (RegionHistory.from_arrays(policy, load()) for load in loads)
    result = write_segments(volume, model, histories, work, out, copy)
    if history is not None:
        used = volume if copy is None else volume.having(fragments=copy)
        write_history(Path(history), used, model, (load() for load in again))
    return result


def rethreshold_volume(
    history: str | os.PathLike[str], threshold: float, *, work: Work | None = None, out: Any = None
) -> Segmentation:
    """Return what `segment_volume` would have at another threshold, from its merge history alone.


    Example:
        >>> from jaxvessel.em import open_volume
        >>> with open_volume("volumes/cells.h5") as volume:
        ...     segment_volume(volume, "mean", history="history.h5").segment_count
        4
        >>> rethreshold_volume("history.h5", 1.0).segment_count
        1
    """
    with open_history(history, threshold) as (volume, model, histories):
        _check_out(volume, out)
        return write_segments(volume, model, histories, work or Work(), out)


def _check_out(volume: Volume, out: Any) -> None:
    if out is not None and (out.shape != volume.stored_shape or not np.can_cast("u4", out.dtype)):
        raise volume.error(f"out must have shape {volume.stored_shape} and hold uint32")


def _merge_regions(volume: Volume, model: EmModel, work: Work, *, complete: bool) -> Iterator[Load]:
    """Yield, for each region, what loads the arrays of its `RegionHistory`."""
    policy = model.policy

    def merge(add_up: Callable[[], tuple[Graph, metrics.Overlaps]]) -> Arrays:
        graph, overlaps = add_up()
        check_contacts(volume, graph, model.axes)
        return RegionHistory.record(graph, overlaps, policy, complete=complete).to_arrays()

    parts, brief = regions(volume.shape, model.axes), policy.classifier is None
    sums = region_graphs(volume, parts, policy.channels, work, brief=brief)
    for number, add_up in enumerate(sums):
        yield work.once(f"merge-{number}", partial(merge, add_up))


def write_segments(
    volume: Volume,
    model: EmModel,
    histories: Iterable[RegionHistory],
    work: Work,
    out: Any,
    fragments_copy: Any = None,
) -> Segmentation:
    """Cut each region's history at the model's threshold, and label and score its fragments."""
    in_place = out is None
    out = np.empty(volume.stored_shape, np.uint32) if in_place else out

    def label(box: Box, ids: np.ndarray, labels: np.ndarray) -> None:
        fragments = volume.read("fragments", box)
        if in_place and (view := out.reshape(volume.shape)[box]).flags.c_contiguous:
            relabel(fragments, ids, labels, view)
        else:
            write(out, box, relabel(fragments, ids, labels))
        if fragments_copy is not None:
            write(fragments_copy, box, fragments)

    fragment_count = segment_count = 0
    scores, steps = [], itertools.count()
    parts = regions(volume.shape, model.axes)
    for region, (graph, merges, overlaps) in zip(parts, histories, strict=True):
        owner = finish_merging(graph, merges, model.policy)
        survivors, labels = np.unique(owner, return_inverse=True)
        labels += segment_count + 1
        fragment_count += len(graph.ids)
        segment_count += len(survivors)
        if segment_count >= 2**32:
            raise volume.error("has more segments than 32-bit labels can hold")
        for box in blocks_of(region, work.block):
            work.once(f"labels-{next(steps)}", partial(label, box, graph.ids, labels))
        if len(overlaps.counts):
            table = metrics.relabel_overlaps(overlaps, graph.ids, labels)
            scores.append(metrics.score_overlaps(table))
    mean = metrics.mean_scores(scores) if scores else None
    return Segmentation(out, fragment_count, segment_count, mean)
