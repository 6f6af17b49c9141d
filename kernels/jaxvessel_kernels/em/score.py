"""Edge features, and the forest that scores them."""

from typing import NamedTuple

import numpy as np
from numba import njit

from jaxvessel_kernels.em.graph import BINS, OUTER, SIZE, SUMS

QUANTILES = (0.02, 0.1, 0.3, 0.5, 0.7, 0.9)
SUMMARY = 2 + len(QUANTILES)  # mean, deviation, quantiles
SHAPE_FEATURES = 7
CHANNEL_FEATURES = 3 * SUMMARY + 5
# A forest gives every clear case the same vote. A share of the mean boundary ranks those too.
MEAN_SHARE = 0.25


class Forest(NamedTuple):
    """Binary trees in flat arrays. A leaf is its own child, so all trees step down together."""

    roots: np.ndarray  # uint32 (trees,)
    splits: np.ndarray  # uint32 (nodes, 3): feature, child if <= the cut, child if above
    cuts: np.ndarray  # float32 (nodes,)
    values: np.ndarray  # float32 (nodes,): confidence that the edge is a cell boundary
    depth: int


@njit(nogil=True, cache=True, inline="always")
def feature_count(row_length: int) -> int:
    return SHAPE_FEATURES + (row_length - SUMS) // (2 + BINS) * CHANNEL_FEATURES


@njit(nogil=True, cache=True, error_model="numpy")
def summarise(row: np.ndarray, out: np.ndarray) -> None:
    """Write each channel's mean, deviation and quantiles, on a scale of 0 to 1."""
    channels, size = len(out) // SUMMARY, row[SIZE]
    for c in range(channels):
        mean = row[SUMS + c] / size
        out[c * SUMMARY] = mean / 255
        out[c * SUMMARY + 1] = np.sqrt(max(row[SUMS + channels + c] / size - mean**2, 0.0)) / 255
        first = SUMS + 2 * channels + c * BINS
        k = below = 0
        for i, quantile in enumerate(QUANTILES):
            while below + row[first + k] < quantile * size:
                below += row[first + k]
                k += 1
            out[c * SUMMARY + 2 + i] = (k + (quantile * size - below) / row[first + k]) / BINS


@njit(nogil=True, cache=True, error_model="numpy")
def describe(
    a: int,
    b: int,
    edge: np.ndarray,
    nodes: np.ndarray,
    summaries: np.ndarray,
    surfaces: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write the features of the edge between nodes a and b."""
    if nodes[a, SIZE] > nodes[b, SIZE] or (nodes[a, SIZE] == nodes[b, SIZE] and a > b):
        a, b = b, a
    small, large, contact = nodes[a, SIZE], nodes[b, SIZE], edge[SIZE]
    skin = surfaces[a] + 2 * nodes[a, OUTER]  # an edge samples both sides, and `outer` only one
    # The larger node's size is left out: it says more about the size of the volume than the edge.
    out[0], out[1] = np.log(small), np.log(contact)
    out[2], out[3], out[4] = contact / surfaces[a], contact / surfaces[b], contact / skin
    out[5], out[6] = np.log(small / skin), np.log(contact * contact / small)

    span = summaries.shape[1]
    channels = span // SUMMARY
    summarise(edge, out[SHAPE_FEATURES : SHAPE_FEATURES + span])
    for i in range(span):
        out[SHAPE_FEATURES + span + i] = summaries[a, i]
        out[SHAPE_FEATURES + 2 * span + i] = summaries[b, i]
    per_small, per_large = 1 / small, 1 / large
    for c in range(channels):
        mean, at = c * SUMMARY, SHAPE_FEATURES + 3 * span + 5 * c
        out[at] = abs(summaries[a, mean] - summaries[b, mean])
        out[at + 1] = abs(summaries[a, mean + 1] - summaries[b, mean + 1])
        out[at + 2] = out[SHAPE_FEATURES + mean] - summaries[a, mean]
        out[at + 3] = out[SHAPE_FEATURES + mean] - summaries[b, mean]
        distance = 0.0
        for k in range(BINS):
            column = np.uint64(SUMS + 2 * channels + c * BINS + k)
            distance += abs(nodes[a, column] * per_small - nodes[b, column] * per_large)
        out[at + 4] = distance


@njit(nogil=True, cache=True)
def vote(forest: Forest, features: np.ndarray, at: np.ndarray) -> float:
    """The trees' mean value for float32 features. `at` is uint32 (trees,) scratch space."""
    roots, splits, cuts, values, depth = forest
    for tree in range(len(roots)):
        at[tree] = roots[tree]
    # Level by level, so that the processor overlaps the memory reads of different trees.
    for _ in range(depth):
        for tree in range(len(roots)):
            node = at[tree]
            at[tree] = splits[node, np.uint64(1 + (features[splits[node, 0]] > cuts[node]))]
    total = 0.0
    for tree in range(len(roots)):
        total += values[at[tree]]
    return total / len(roots)


@njit(nogil=True, cache=True, inline="always")
def confidence(forest: Forest, features: np.ndarray, at: np.ndarray) -> float:
    """An edge's score, from 0 to 1."""
    return (1 - MEAN_SHARE) * vote(forest, features, at) + MEAN_SHARE * features[SHAPE_FEATURES]


@njit(nogil=True, cache=True)
def node_state(
    nodes: np.ndarray, pairs: np.ndarray, edges: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each node's channel summary (empty for brief rows) and the total size of its edges."""
    channels = (nodes.shape[1] - SUMS) // (2 + BINS)
    summaries = np.zeros((len(nodes), channels * SUMMARY), np.float32)
    for node in range(len(nodes)):
        summarise(nodes[node], summaries[node])
    surfaces = np.zeros(len(nodes), np.int64)
    for edge in range(len(edges)):
        surfaces[pairs[edge, 0]] += edges[edge, SIZE]
        surfaces[pairs[edge, 1]] += edges[edge, SIZE]
    return summaries, surfaces


@njit(nogil=True, cache=True)
def edge_features(nodes: np.ndarray, pairs: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Features, float32 (edges, F), of a graph with full rows."""
    summaries, surfaces = node_state(nodes, pairs, edges)
    out = np.zeros((len(edges), feature_count(nodes.shape[1])), np.float32)
    for edge in range(len(edges)):
        describe(pairs[edge, 0], pairs[edge, 1], edges[edge], nodes, summaries, surfaces, out[edge])
    return out
