"""The region graph: a node for each fragment, an edge for each pair that shares a face."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from jaxvessel_kernels.em.graph import (
    SIZE,
    SUMS,
    add_rows,
    look_up,
    number_by_hash,
    number_by_index,
    row_length,
    scan,
)

_MOST_INDEXED = 2**18  # a table with a place for each of so many labels stays in the cache


@dataclass(frozen=True)
class Graph:
    """Nodes in order of id and edges in order of nodes, so that equal graphs have equal arrays.

    `jaxvessel_kernels.em.graph` describes the rows.
    """

    channels: tuple[str, ...]  # "boundary" comes first
    ids: np.ndarray  # uint64 (N,)
    nodes: np.ndarray  # int64 (N, row)
    pairs: np.ndarray  # int64 (E, 2): positions in `ids`, lower first
    edges: np.ndarray  # int64 (E, row)

    @property
    def sizes(self) -> np.ndarray:
        """Voxels in each node."""
        return self.nodes[:, SIZE]

    def node_means(self, channel: str) -> np.ndarray:
        return self.nodes[:, SUMS + self.channels.index(channel)] / (255 * self.sizes)

    def brief(self) -> "Graph":
        """The graph with only sizes and sums."""
        length = row_length(len(self.channels), brief=True)
        return replace(
            self, nodes=self.nodes[:, :length].copy(), edges=self.edges[:, :length].copy()
        )


def renumber(labels: np.ndarray, dense: np.ndarray) -> np.ndarray:
    """Fill int32 `dense` with numbers from 0, and return uint64 ids with ids[dense] == labels."""
    labels = labels.view(f"u{labels.itemsize}")
    if (highest := int(labels.max())) <= min(labels.size, _MOST_INDEXED):
        return number_by_index(labels, dense, highest)
    table = number_by_hash(labels, dense)
    table = table[table[:, 0] != 0]
    ids = np.zeros(len(table) + 1, np.uint64)
    ids[table[:, 1]] = table[:, 0]
    return ids


def build_graph(
    fragments: np.ndarray,
    channels: dict[str, np.ndarray],
    *,
    brief: bool = False,
    rim: Sequence[tuple[int, int]] = ((0, 0),) * 3,
) -> Graph:
    """The graph of a volume, or one block's share of it.

    fragments: non-negative integers (Z, Y, X). Label 0 belongs to no node.
    channels: uint8 (Z, Y, X) by name, with "boundary" first.
    brief: keep only sizes and sums, which is all that the mean-boundary policy reads.
    rim: for each axis, 1 where `fragments` starts or ends with a layer of the next block.
        The channels have no rim.

    A volume one voxel deep is a section, whose z faces are no outer border.
    """
    shape = tuple(n - low - high for n, (low, high) in zip(fragments.shape, rim, strict=True))
    if any(channel.shape != shape or channel.dtype != np.uint8 for channel in channels.values()):
        raise ValueError(f"every channel must be uint8 and of shape {shape}")
    margins = (int(len(fragments) > 1), 1, 1)
    padded = np.zeros([n + 2 * m for n, m in zip(shape, margins, strict=True)], np.int32)
    filled = tuple(
        slice(m - low, m + n + high) for n, m, (low, high) in zip(shape, margins, rim, strict=True)
    )
    ids = renumber(fragments, padded[filled])

    nodes = np.zeros((len(ids), row_length(len(channels), brief=brief)), np.int64)
    values = np.stack(list(channels.values())).reshape(len(channels), -1)
    table, edges = scan(padded, values, nodes)
    keys, numbers = table[table[:, 0] != 0].astype(np.int64).T
    pairs = np.empty((len(keys), 2), np.int64)
    pairs[numbers] = np.stack([keys >> 32, keys & 0xFFFFFFFF], axis=1) - 1
    return _sum_by_id([Graph(tuple(channels), ids[1:], nodes[1:], pairs, edges[: len(pairs)])])


def add_graphs(graphs: Sequence[Graph]) -> Graph:
    """The graph of several blocks together."""
    return graphs[0] if len(graphs) == 1 else _sum_by_id(graphs)


def contract(graph: Graph, owner: np.ndarray) -> Graph:
    """The graph after each node i has joined node owner[i]."""
    return _sum_by_id([replace(graph, ids=graph.ids[owner])])


def _sum_by_id(graphs: Sequence[Graph]) -> Graph:
    """Add up the nodes that share an id, and then the edges that share their nodes."""
    ids = np.unique(np.concatenate([graph.ids for graph in graphs]))
    places = [np.searchsorted(ids, graph.ids) for graph in graphs]
    keys = []
    for graph, place in zip(graphs, places, strict=True):
        a, b = place[graph.pairs].T
        keys.append(np.where(a == b, -1, np.minimum(a, b) << 32 | np.maximum(a, b)))
    # The -1 of an edge within one node sorts first, and `add_rows` passes over it.
    distinct, targets = np.unique(np.concatenate([[-1], *keys]), return_inverse=True)
    distinct, targets = distinct[1:], targets[1:] - 1

    nodes = np.zeros((len(ids), graphs[0].nodes.shape[1]), np.int64)
    edges = np.zeros((len(distinct), nodes.shape[1]), np.int64)
    start = 0
    for graph, place in zip(graphs, places, strict=True):
        add_rows(nodes, place, graph.nodes)
        add_rows(edges, targets[start : start + len(graph.pairs)], graph.edges)
        start += len(graph.pairs)
    pairs = np.stack([distinct >> 32, distinct & 0xFFFFFFFF], axis=1)
    return Graph(graphs[0].channels, ids, nodes, pairs, edges)


def relabel(fragments: np.ndarray, ids: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """uint32 (Z, Y, X) in which each of the sorted ids has become its label, and 0 stays 0."""
    dense = np.empty(fragments.shape, np.int32)
    present = renumber(fragments, dense)[1:]
    lookup = np.append(0, labels[np.searchsorted(ids, present)]).astype(np.uint32)
    look_up(dense.view(np.uint32).ravel(), lookup)
    return dense.view(np.uint32)
