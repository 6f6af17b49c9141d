"""From a region graph to neurons, after Parag et al. (2015)."""

from dataclasses import dataclass

import numpy as np

from jaxvessel.em.graph import Graph, contract
from jaxvessel.errors import UsageError
from jaxvessel_kernels.em.graph import OUTER, SIZE, SUMS, outermost_cuts, row_length
from jaxvessel_kernels.em.merge import FOREST, MEAN, OVERLAP, merge_eagerly, merge_lazily
from jaxvessel_kernels.em.score import Forest, confidence, edge_features, feature_count

ORDERS = ("delayed", "standard", "parked")
MITO_MEAN = 0.35  # a fragment with this mean probability is a mitochondrion
LEAST_OVERLAP = 0.2  # a mitochondrion joins a cell that has more than this share of its border

_NO_FOREST = Forest(
    np.zeros(0, np.uint32), np.zeros((0, 3), np.uint32), np.zeros(0, "f4"), np.zeros(0, "f4"), 0
)


@dataclass(frozen=True)
class Policy:
    """How edges are scored and merged. With no forest, an edge's score is its mean boundary."""

    threshold: float = 0.5  # edges that score at most this are merged
    order: str = "delayed"
    context: bool = False  # merge cytoplasm first, then absorb mitochondria
    inclusions: bool = True  # merge whatever lies wholly inside one segment
    forest: Forest | None = None
    features: tuple[str, ...] = ("boundary",)  # the channels that the forest reads, in order

    def __post_init__(self) -> None:
        if not 0 <= self.threshold <= 1:
            raise UsageError(f"the threshold must be from 0 to 1, not {self.threshold}")
        if self.order not in ORDERS:
            raise UsageError(f"the order must be one of {', '.join(ORDERS)}, not {self.order!r}")

    @property
    def mode(self) -> str:
        return f"{self.order}, {'with' if self.context else 'no'} context"

    @property
    def channels(self) -> tuple[str, ...]:
        """The channels that its graph must have."""
        return self.features + (("mito",) if self.context and "mito" not in self.features else ())


def is_mito(graph: Graph) -> np.ndarray:
    return graph.node_means("mito") >= MITO_MEAN


def agglomerate(graph: Graph, policy: Policy) -> np.ndarray:
    """For each node, the position of the node that stands for its segment."""
    _check(graph, policy)
    mito = is_mito(graph) if policy.context else np.zeros(len(graph.ids), bool)
    scorer = MEAN if policy.forest is None else FOREST
    forest, threshold = policy.forest or _NO_FOREST, float(policy.threshold)

    def merge_cytoplasm(graph: Graph, mito: np.ndarray) -> np.ndarray:
        arguments = (*_copies(graph), mito, scorer, forest, threshold)
        if policy.order == "delayed":
            return merge_lazily(*arguments)
        return merge_eagerly(*arguments, policy.order == "parked", np.zeros(0, int))[0]

    def absorb_mitochondria(graph: Graph, mito: np.ndarray) -> np.ndarray:
        below = np.nextafter(1 - LEAST_OVERLAP, 0)
        return merge_lazily(*_copies(graph), mito, OVERLAP, _NO_FOREST, below)

    def remove_inclusions(graph: Graph, mito: np.ndarray) -> np.ndarray:
        return enclosing_nodes(graph)

    clean_up = [remove_inclusions] if policy.inclusions else []
    steps = [merge_cytoplasm, *clean_up]
    if policy.context:
        steps += [absorb_mitochondria, *clean_up]

    members = np.arange(len(graph.ids))  # each first node's place in the present graph
    originals = members  # each present node's place in the first graph
    for left, step in zip(range(len(steps))[::-1], steps, strict=True):
        owner = step(graph, mito[originals])
        survivors, places = np.unique(owner, return_inverse=True)
        members, originals = places[members], originals[survivors]
        if left:
            graph = contract(graph.brief(), owner)  # only the first step reads the full rows
    return originals[members]


def enclosing_nodes(graph: Graph) -> np.ndarray:
    """For each node, the node that alone cuts it off from the faces and label 0, or itself."""
    count = len(graph.ids)
    outer = np.flatnonzero(graph.nodes[:, OUTER])
    pairs = np.concatenate([graph.pairs, np.stack([outer, np.full_like(outer, count)], axis=1)])
    sources, targets = pairs.ravel(), pairs[:, ::-1].ravel()
    starts = np.concatenate([[0], np.cumsum(np.bincount(sources, minlength=count + 1))])
    return outermost_cuts(starts, targets[np.argsort(sources)])[:count]


def edge_confidences(graph: Graph, policy: Policy) -> np.ndarray:
    """Each edge's score (E,) before any merge: the confidence that it is a cell boundary."""
    _check(graph, policy)
    if policy.forest is None:
        return graph.edges[:, SUMS] / (255 * graph.edges[:, SIZE])
    scratch = np.zeros(len(policy.forest.roots), np.uint32)
    features = edge_features(graph.nodes, graph.pairs, graph.edges)
    return np.array([confidence(policy.forest, row, scratch) for row in features])


def active_examples(
    graph: Graph, forest: Forest, bodies: np.ndarray, left_out: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """One GALA epoch: features (n, F) of the edges that come up, and True for cell boundaries."""
    _, features, labels = merge_eagerly(
        *_copies(graph), left_out, FOREST, forest, 1.0, False, bodies.astype(int)
    )
    return features.reshape(-1, feature_count(graph.nodes.shape[1])), labels


def _copies(graph: Graph) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    return graph.nodes.copy(), graph.pairs.copy(), graph.edges.copy()


def _check(graph: Graph, policy: Policy) -> None:
    """The compiled code checks no bounds, so the rows must be those that the forest was fit on."""
    length = row_length(len(policy.channels), brief=False)
    if policy.forest and (graph.channels != policy.channels or graph.nodes.shape[1] != length):
        raise UsageError(f"this policy needs a full graph of {', '.join(policy.channels)}")
    if not set(policy.channels) <= set(graph.channels):
        raise UsageError(f"this policy needs a graph of {', '.join(policy.channels)}")
