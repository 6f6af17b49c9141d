"""Learns the merge policy from labelled graphs, after Nunez-Iglesias et al.'s GALA."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from jaxvessel.em import metrics
from jaxvessel.em.agglomerate import Policy, active_examples, agglomerate, is_mito
from jaxvessel.em.blocks import Box, tile
from jaxvessel.em.graph import Graph
from jaxvessel.em.stages import Work, region_graphs
from jaxvessel.em.volume import Volume
from jaxvessel.errors import UsageError, require
from jaxvessel_kernels.em.score import Forest, edge_features

EPOCHS = 4
THRESHOLDS = tuple(step / 20 for step in range(1, 20))
TREES = 64
_GUIDE_TREES = 16  # enough for the forests that only steer the next epoch
_SMOOTHING = 0.075  # one merge can move a held-out curve a long way, so neighbours share a vote
# An example weighs its smaller node's size, in this unit, to a power. Errors between large bodies
# cost the most, and a false merge more than a false split, which a later edge may yet repair.
_UNIT_VOXELS = 150
_MERGE_POWER, _BOUNDARY_POWER = 0.3, 0.6
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LabelledGraph:
    """A region's graph, and how its fragments overlap the true bodies."""

    region: Box
    graph: Graph
    overlaps: metrics.Overlaps

    @property
    def bodies(self) -> np.ndarray:
        """The body that each node overlaps most, or 0."""
        return metrics.majority_bodies(self.overlaps, self.graph.ids)

    def score(self, policy: Policy) -> metrics.Scores:
        labels = agglomerate(self.graph, policy) + 1
        table = metrics.relabel_overlaps(self.overlaps, self.graph.ids, labels)
        return metrics.score_overlaps(table)


def labelled_graphs(
    volume: Volume, parts: Sequence[Box], channels: Sequence[str], work: Work
) -> list[LabelledGraph]:
    """One for each part that has any truth."""
    graphs = region_graphs(volume, parts, channels, work, brief=False)
    found = []
    for region, graph in zip(parts, graphs, strict=True):
        tables = [
            metrics.overlaps(volume.read("fragments", box), volume.read("neurons", box))
            for box in tile(region, work.block)
        ]
        found.append(LabelledGraph(region, graph, metrics.add_overlaps(tables)))
    return [case for case in found if len(case.overlaps.counts)]


def fit_policy(
    cases: Sequence[LabelledGraph], policy: Policy, *, epochs: int = EPOCHS, seed: int = 0
) -> Policy:
    """The policy with a forest from one flat epoch and `epochs - 1` active ones.

    With no epochs it stays the mean-boundary policy. A context-aware policy never scores an edge
    of a mitochondrion, so it learns from none.
    """
    if epochs == 0:
        return policy
    lessons, examples = [], []
    for case in cases:
        graph, bodies = case.graph, case.bodies
        left_out = (bodies == 0) | (is_mito(graph) if policy.context else False)
        lessons.append((graph, bodies, left_out))
        known, (a, b) = ~left_out[graph.pairs].any(axis=1), bodies[graph.pairs].T
        features = edge_features(graph.nodes, graph.pairs, graph.edges)
        examples.append((features[known], (a != b)[known]))
    for _ in range(epochs - 1):
        guide = _fit_forest(examples, _GUIDE_TREES, seed)
        examples += [active_examples(graph, guide, *truth) for graph, *truth in lessons]
    forest = _fit_forest(examples, TREES, seed)
    return replace(policy, forest=forest, features=cases[0].graph.channels)


def choose_policy(
    folds: Sequence[Sequence[LabelledGraph]],
    candidates: Sequence[Policy],
    *,
    epochs: int,
    seed: int,
) -> tuple[Policy, dict[str, Any]]:
    """The candidate and threshold with the least VI on each fold when trained on the others.

    Returns:
        That policy, still without a forest, and a record of the held-out curves.
    """
    folds = [fold for fold in folds if fold]
    if len(folds) < 2:
        raise UsageError("too little is labelled to hold any out; label more, or give --threshold")
    weights = [case.overlaps.counts.sum() for fold in folds for case in fold]
    nearness = np.exp(-0.5 * (np.subtract.outer(THRESHOLDS, THRESHOLDS) / _SMOOTHING) ** 2)

    @cache
    def fitted(fold: int, context: bool) -> Policy:  # the order plays no part in training
        rest = [case for other, cases in enumerate(folds) if other != fold for case in cases]
        return fit_policy(rest, Policy(context=context), epochs=epochs, seed=seed)

    choices, curves = [], {}
    for candidate in candidates:
        errors = []
        for fold, cases in enumerate(folds):
            trained = fitted(fold, candidate.context)
            policy = replace(candidate, forest=trained.forest, features=trained.features)
            trials = [replace(policy, threshold=threshold) for threshold in THRESHOLDS]
            errors += [[case.score(trial).vi for trial in trials] for case in cases]
        curve = np.average(errors, axis=0, weights=weights)
        smooth = nearness @ curve / nearness.sum(axis=1)
        best = smooth.argmin()
        _log.info("Held-out VI, %s: %.3f at %.2f", candidate.mode, curve[best], THRESHOLDS[best])
        choices.append((smooth[best], replace(candidate, threshold=THRESHOLDS[best])))
        curves[candidate.mode] = curve.round(4).tolist()
    return min(choices, key=lambda choice: choice[0])[1], {"thresholds": THRESHOLDS, "vi": curves}


def _fit_forest(examples: list[tuple[np.ndarray, np.ndarray]], count: int, seed: int) -> Forest:
    features, labels = (np.concatenate(column) for column in zip(*examples, strict=True))
    if labels.all() or not labels.any():
        raise UsageError(
            f"of {len(labels)} labelled edges, {labels.sum()} are cell boundaries, and training "
            "needs both kinds. Label a larger volume, or use finer fragments."
        )
    rows = features.view(f"V{features.itemsize * features.shape[1]}").ravel()
    distinct = np.unique(rows, return_index=True)[1]
    features, labels = features[distinct], labels[distinct]
    trees = require("sklearn.ensemble", "em").ExtraTreesClassifier(
        count,
        criterion="entropy",
        max_depth=16,
        min_samples_leaf=3,
        max_features=0.7,
        random_state=seed,
        n_jobs=-1,
    )
    sizes = np.exp(features[:, 0]) / _UNIT_VOXELS
    weights = sizes ** np.where(labels, _BOUNDARY_POWER, _MERGE_POWER)
    return flatten(trees.fit(features, labels, weights))


def flatten(classifier: Any) -> Forest:
    """A scikit-learn forest of two classes as plain arrays that give the same probabilities."""
    trees = [estimator.tree_ for estimator in classifier.estimators_]
    roots = np.cumsum([0, *(tree.node_count for tree in trees[:-1])])
    splits = []
    for root, tree in zip(roots, trees, strict=True):
        children = np.stack([tree.children_left, tree.children_right], axis=1)
        children = np.where(children < 0, np.arange(tree.node_count)[:, None], children)
        splits.append(np.column_stack([np.maximum(tree.feature, 0), root + children]))
    exact = np.concatenate([tree.threshold for tree in trees])
    cuts = exact.astype(np.float32)
    cuts = np.where(cuts > exact, np.nextafter(cuts, -np.inf), cuts)  # down, so no example moves
    return Forest(
        roots.astype(np.uint32),
        np.concatenate(splits).astype(np.uint32),
        cuts,
        np.concatenate([tree.value[:, 0, 1] for tree in trees]).astype(np.float32),
        int(max(tree.max_depth for tree in trees)),
    )
