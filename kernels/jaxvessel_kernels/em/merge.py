"""The merge loops. Both use up the int64 `nodes` (N, row), `pairs` (E, 2) and `edges` (E, row).

`mito` (N,) marks mitochondria. OVERLAP scores only edges from a mitochondrion to cytoplasm, and
the other scorers only edges within cytoplasm. Equal scores go in order of their pair of nodes.

Numba's disk cache does not notice edits to score.py or graph.py: clear __pycache__ after one.
"""

from heapq import heappop, heappush
from typing import NamedTuple

import numpy as np
from numba import njit

from jaxvessel_kernels.em.graph import SIZE, SUMS
from jaxvessel_kernels.em.score import (
    Forest,
    confidence,
    describe,
    feature_count,
    node_state,
    summarise,
)

MEAN, FOREST, OVERLAP = 0, 1, 2  # how an edge is scored
TOLERANCE = 1e-5  # a delayed edge whose score rose by less than this still merges
# Rescoring every edge of a large body after each small merge would take quadratic time. With more
# than HUB_EDGES, those that the merge left alone wait until the body has grown by 1 / HUB_GROWTH.
HUB_EDGES, HUB_GROWTH = 64, 16


class _State(NamedTuple):
    nodes: np.ndarray
    pairs: np.ndarray  # (low, high), and (-1, -1) once the edge is gone
    edges: np.ndarray
    mito: np.ndarray
    summaries: np.ndarray
    surfaces: np.ndarray
    owner: np.ndarray  # the node that absorbed each node, or itself
    first_link: np.ndarray  # each node's edges are a linked list, in which 2e and 2e + 1 mean e
    next_link: np.ndarray
    between: dict[int, int]  # from low * N + high to the edge
    features: np.ndarray  # of the edge scored last
    scratch: np.ndarray


@njit(nogil=True, cache=True)
def _start(
    nodes: np.ndarray, pairs: np.ndarray, edges: np.ndarray, mito: np.ndarray, trees: int
) -> _State:
    first_link, next_link = np.full(len(nodes), -1), np.full(2 * len(edges), -1)
    between = {}
    for link in range(2 * len(edges)):
        edge, node = link >> 1, pairs[link >> 1, link & 1]
        next_link[link], first_link[node] = first_link[node], link
        between[pairs[edge, 0] * len(nodes) + pairs[edge, 1]] = edge
    summaries, surfaces = node_state(nodes, pairs, edges)
    owner = np.arange(len(nodes))
    features = np.zeros(feature_count(nodes.shape[1]), np.float32)
    scratch = np.zeros(trees, np.uint32)
    return _State(
        nodes, pairs, edges, mito, summaries, surfaces,
        owner, first_link, next_link, between, features, scratch,
    )  # fmt: skip


@njit(nogil=True, cache=True, error_model="numpy")
def _score(state: _State, edge: int, scorer: int, forest: Forest) -> float:
    a, b = state.pairs[edge, 0], state.pairs[edge, 1]
    if scorer == OVERLAP:
        inner, cell = (a, b) if state.mito[a] else (b, a)
        if state.mito[a] == state.mito[b] or state.nodes[inner, SIZE] > state.nodes[cell, SIZE]:
            return np.inf
        return 1 - state.edges[edge, SIZE] / state.surfaces[inner]
    if state.mito[a] or state.mito[b]:
        return np.inf
    if scorer == MEAN:
        return state.edges[edge, SUMS] / (255 * state.edges[edge, SIZE])
    describe(a, b, state.edges[edge], state.nodes, state.summaries, state.surfaces, state.features)
    return confidence(forest, state.features, state.scratch)


@njit(nogil=True, cache=True)
def _join(state: _State, edge: int) -> tuple[int, list[tuple[int, int]]]:
    """Merge an edge's nodes. Cytoplasm survives, then the larger node, then the lower.

    Only the absorbed node's edges are visited, so each edge moves O(log voxels) times.
    Returns the survivor, and (edge now, edge before) for each other edge of the absorbed node.
    """
    nodes, pairs, edges, count = state.nodes, state.pairs, state.edges, len(state.nodes)
    a, b = pairs[edge, 0], pairs[edge, 1]
    if state.mito[a] or (not state.mito[b] and nodes[b, SIZE] > nodes[a, SIZE]):
        a, b = b, a
    state.owner[b] = a
    for column in range(nodes.shape[1]):
        nodes[a, column] += nodes[b, column]
    summarise(nodes[a], state.summaries[a])
    state.surfaces[a] += state.surfaces[b] - 2 * edges[edge, SIZE]

    moved = []
    link = state.first_link[b]
    while link >= 0:
        old, following = link >> 1, state.next_link[link]
        if pairs[old, 0] >= 0:
            c = pairs[old, 0] + pairs[old, 1] - b
            state.between.pop(pairs[old, 0] * count + pairs[old, 1])
            pairs[old, 0] = pairs[old, 1] = -1
            if c != a:
                new = state.between.setdefault(min(a, c) * count + max(a, c), old)
                if new == old:
                    pairs[old, 0], pairs[old, 1] = min(a, c), max(a, c)
                    state.next_link[link], state.first_link[a] = state.first_link[a], link
                else:
                    for column in range(edges.shape[1]):
                        edges[new, column] += edges[old, column]
                moved.append((new, old))
        link = following
    state.first_link[b] = -1
    return a, moved


@njit(nogil=True, cache=True)
def _edges_of(state: _State, node: int) -> list[int]:
    """A node's edges. Those that are gone are unlinked on the way."""
    found = []
    link, previous = state.first_link[node], -1
    while link >= 0:
        if state.pairs[link >> 1, 0] >= 0:
            found.append(link >> 1)
            previous = link
        elif previous < 0:
            state.first_link[node] = state.next_link[link]
        else:
            state.next_link[previous] = state.next_link[link]
        link = state.next_link[link]
    return found


@njit(nogil=True, cache=True)
def _survivors(owner: np.ndarray) -> np.ndarray:
    for node in range(len(owner)):
        while owner[owner[node]] != owner[node]:
            owner[node] = owner[owner[node]]
    return owner


@njit(nogil=True, cache=True)
def merge_eagerly(
    nodes: np.ndarray,
    pairs: np.ndarray,
    edges: np.ndarray,
    mito: np.ndarray,
    scorer: int,
    forest: Forest,
    threshold: float,
    parking: bool,
    bodies: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Merge the lowest edge and rescore the survivor's, until all score above `threshold`.

    parking: an inherited edge whose score did not rise waits until no other edge can merge.
    bodies: empty, or for a GALA epoch each node's true body. Then every edge that comes up is
        kept as an example, and merges only if it lies within one body.

    Returns each node's survivor, and the examples: flat features, and True for a cell boundary.
    """
    state = _start(nodes, pairs, edges, mito, len(forest.roots))
    scores = np.zeros(len(edges))
    rival = np.full(len(edges), -1.0)  # the score before, for an edge inherited just now
    parked = np.zeros(len(edges), np.bool_)
    heap = [(0.0, 0, 0) for _ in range(0)]  # the empty comprehensions give Numba the types
    waiting = [0 for _ in range(0)]
    examples, labels = [np.float32(0) for _ in range(0)], [False for _ in range(0)]
    refused_at = np.full(len(edges), -1.0)
    rescore_from = np.zeros(len(nodes), np.int64)

    due = list(range(len(edges)))
    while True:
        for edge in due:
            if pairs[edge, 0] < 0:
                continue
            scores[edge] = _score(state, edge, scorer, forest)
            if parking and rival[edge] >= 0:
                parked[edge], rival[edge] = scores[edge] <= rival[edge], -1.0
            if parked[edge]:
                waiting.append(edge)
            elif scores[edge] <= threshold:
                heappush(heap, (scores[edge], pairs[edge, 0] * len(nodes) + pairs[edge, 1], edge))
        due.clear()
        if not heap:
            if not waiting:
                break
            for edge in waiting:
                if parked[edge]:
                    parked[edge] = False
                    due.append(edge)
            waiting.clear()
            continue

        score, pair, edge = heappop(heap)
        a, b = pairs[edge, 0], pairs[edge, 1]
        if pair != a * len(nodes) + b or score != scores[edge] or parked[edge]:
            continue
        if len(bodies):
            if refused_at[edge] == score:  # back with nothing new to teach
                continue
            describe(a, b, edges[edge], nodes, state.summaries, state.surfaces, state.features)
            for feature in state.features:
                examples.append(feature)
            labels.append(bodies[a] != bodies[b])
            if labels[-1]:
                refused_at[edge] = score
                continue
        survivor, moved = _join(state, edge)
        for new, old in moved:
            rival[new] = scores[old]
            due.append(new)
        size = nodes[survivor, SIZE]
        if scorer != MEAN and size >= rescore_from[survivor]:  # a mean ignores the nodes
            due = _edges_of(state, survivor)
            rescore_from[survivor] = size + size // HUB_GROWTH if len(due) > HUB_EDGES else 0
    return _survivors(state.owner), np.array(examples), np.array(labels)


@njit(nogil=True, cache=True)
def merge_lazily(
    nodes: np.ndarray,
    pairs: np.ndarray,
    edges: np.ndarray,
    mito: np.ndarray,
    scorer: int,
    forest: Forest,
    threshold: float,
) -> np.ndarray:
    """Merge in rounds. An edge whose score fell, or that was inherited, waits for the next.

    Returns each node's survivor.
    """
    state = _start(nodes, pairs, edges, mito, len(forest.roots))
    scores = np.zeros(len(edges))
    # An edge is stale if a node of it has grown since it was scored. Time counts merges.
    time = 0
    scored_at, grown_at = np.full(len(edges), -1), np.zeros(len(nodes), np.int64)
    heap = [(0.0, 0, 0) for _ in range(0)]  # the empty comprehension gives Numba the type
    grown = list(range(len(nodes)))
    while grown:
        round_start = time
        for node in grown:
            for edge in _edges_of(state, node):
                a, b = pairs[edge, 0], pairs[edge, 1]
                if scored_at[edge] < max(grown_at[a], grown_at[b]):
                    scores[edge], scored_at[edge] = _score(state, edge, scorer, forest), time
                    if scores[edge] <= threshold:
                        heappush(heap, (scores[edge], a * len(nodes) + b, edge))
        grown.clear()

        while heap:
            queued_score, pair, edge = heappop(heap)
            a, b = pairs[edge, 0], pairs[edge, 1]
            if pair != a * len(nodes) + b:
                continue
            if scored_at[edge] < max(grown_at[a], grown_at[b]):
                scores[edge], scored_at[edge] = _score(state, edge, scorer, forest), time
            if scores[edge] > min(queued_score + TOLERANCE, threshold):
                if scores[edge] <= threshold:
                    heappush(heap, (scores[edge], pair, edge))
                continue
            survivor, _ = _join(state, edge)
            time += 1
            if grown_at[survivor] <= round_start:
                grown.append(survivor)
            grown_at[survivor] = time
    return _survivors(state.owner)
