from collections import defaultdict

import numpy as np
import pytest

from jaxvessel.em import Volume, Work
from jaxvessel.em.blocks import whole
from jaxvessel.em.graph import build_graph, contract, relabel, renumber
from jaxvessel.em.stages import region_graphs
from jaxvessel_kernels.em.score import QUANTILES, SHAPE_FEATURES, SUMMARY, edge_features


def random_volume(shape, seed):
    rng = np.random.default_rng(seed)
    ids = np.append(np.uint64(0), rng.integers(1, 2**64, 30, np.uint64))
    ids[1:4] = 2**64 - 1, 2**63, 2**62
    channels = {name: rng.integers(0, 256, shape, np.uint8) for name in ("boundary", "raw")}
    return rng.choice(ids, shape).repeat(2, 2)[..., : shape[2]].copy(), channels


def slow_rows(fragments, channels):
    """{id or pair of ids: row}, a voxel at a time."""
    samples, outer = defaultdict(list), defaultdict(int)
    padded = np.pad(fragments, 1)
    steps = np.eye(3, dtype=int)[len(fragments) == 1 :]
    for at in zip(*np.nonzero(fragments), strict=True):
        own = int(fragments[at])
        others = {int(padded[tuple(np.add(at, 1) + step)]) for step in [*steps, *-steps]} - {own}
        outer[own] += 0 in others
        for key in [own, *(tuple(sorted((own, other))) for other in others - {0})]:
            samples[key].append([int(channel[at]) for channel in channels.values()])
    rows = {}
    for key, values in samples.items():
        values = np.array(values).T
        bins = [np.histogram(channel, 32, (0, 256))[0] for channel in values]
        parts = [[values.shape[1], outer[key]], values.sum(1), (values**2).sum(1), *bins]
        rows[key] = np.concatenate(parts).tolist()
    return rows


def rows_of(graph):
    keys = [*graph.ids.tolist(), *map(tuple, graph.ids[graph.pairs].tolist())]
    return dict(zip(keys, [*graph.nodes.tolist(), *graph.edges.tolist()], strict=True))


@pytest.mark.parametrize("shape", [(5, 6, 9), (1, 12, 13), (2, 1, 7), (3, 4, 1)])
def test_the_graph_is_that_of_the_definition(shape):
    fragments, channels = random_volume(shape, 0)
    graph = build_graph(fragments, channels)
    assert rows_of(graph) == slow_rows(fragments, channels)
    assert rows_of(build_graph(fragments, channels, brief=True)) == rows_of(graph.brief())


@pytest.mark.parametrize("block", [(1, 1, 1), (2, 3, 4), (1, 99, 99), (4, 5, 8)])
@pytest.mark.parametrize("shape", [(5, 6, 9), (1, 7, 9)])
def test_blocks_add_up_to_exactly_the_whole(shape, block):
    fragments, channels = random_volume(shape, 1)
    volume = Volume({"fragments": fragments, **channels})
    [summed] = region_graphs(volume, [whole(shape)], list(channels), Work(block), brief=False)
    assert list(rows_of(summed).items()) == list(rows_of(build_graph(fragments, channels)).items())


@pytest.mark.parametrize("scale", [1, 2**40])
@pytest.mark.parametrize("lowest", [0, 1])
def test_small_and_large_labels_are_numbered_alike(scale, lowest):
    labels = np.array([[[3, 3, lowest], [6, 2, 3]]]) * scale
    dense = np.empty(labels.shape, np.int32)
    ids = renumber(labels, dense)
    assert dense.tolist() == [[[1, 1, 2 * lowest], [2 + lowest, 3 + lowest, 1]]]
    assert ids[0] == 0
    np.testing.assert_array_equal(ids[dense], labels)


def test_contracted_nodes_are_those_of_the_relabelled_volume():
    fragments, channels = random_volume((4, 6, 8), 2)
    graph = build_graph(fragments, channels)
    owner = np.arange(len(graph.ids)) // 4 * 4
    merged, again = contract(graph, owner), relabel(fragments, graph.ids, owner + 1)
    expected = build_graph(again, channels)
    np.testing.assert_array_equal(again == 0, fragments == 0)
    np.testing.assert_array_equal(merged.nodes, expected.nodes)
    np.testing.assert_array_equal(merged.pairs, expected.pairs)


def test_features_hold_the_mean_deviation_and_quantiles_of_the_border():
    values = np.random.default_rng(3).integers(40, 200, (1, 2, 4000), np.uint8)
    graph = build_graph(np.indices(values.shape, np.uint32)[1] + 1, {"boundary": values})
    [features] = edge_features(graph.nodes, graph.pairs, graph.edges)
    summary = features[SHAPE_FEATURES:][:SUMMARY] * 255
    assert summary[:2] == pytest.approx([values.mean(), values.std()], rel=1e-5)
    assert summary[2:] == pytest.approx(np.quantile(values, QUANTILES), abs=2)
    assert np.isfinite(features).all()
