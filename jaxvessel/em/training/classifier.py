"""Fits the classifier of edges with scikit-learn, and turns it into the kernels' plain arrays."""

import math
import warnings
from typing import Any

import numpy as np

from jaxvessel.em.agglomerate import FOREST_ALONE
from jaxvessel.errors import UsageError, require
from jaxvessel_kernels.em.classifier import Classifier

TREES, PERCEPTRONS = 48, 6
_GUIDE_TREES = 8
_UNITS = 48
_BATCH = 200
# The two phases of Adam: their steps, the least and most epochs for those, and the learning rate.
_SCHEDULE = ((1000, 8, 120, 3e-3), (300, 2, 30, 4e-4))
_SHARES = (0.4, 0.6, 0)  # of the forest, the perceptrons and the mean boundary
# An example weighs its smaller node's size, in this unit, to a power. Errors between large bodies
# cost the most, and a false merge more than a false split, which a later edge may yet repair.
_UNIT_VOXELS = 150
_MERGE_POWER, _BOUNDARY_POWER = 0.3, 0.6

Examples = tuple[np.ndarray, np.ndarray]  # features (n, F), and True for a cell boundary


def fit_classifier(
    examples: list[Examples], seed: int, trees: int = TREES, perceptrons: int = PERCEPTRONS
) -> Classifier:
    """Fit extremely randomised trees and several perceptrons, whose errors differ, to average."""
    features, labels, weights = _distinct(examples)
    # The matrices are so small that more threads only wait for each other.
    with require("threadpoolctl", "em").threadpool_limits(1, "blas"):
        fitted = [_fit_perceptron(features, labels, weights, [seed, n]) for n in range(perceptrons)]
    # Side by side they are one wide perceptron, which gives the mean of their logits.
    outputs = np.array([output for _, output in fitted]) / perceptrons
    return Classifier(
        **flatten(_fit_forest(features, labels, weights, trees, seed)),
        hidden=np.hstack([hidden for hidden, _ in fitted]),
        output=np.append(outputs[:, :-1], outputs[:, -1].sum()),
        shares=np.array(_SHARES, np.float32),
    )


def fit_guide(examples: list[Examples], seed: int) -> Classifier:
    """Fit a small forest, which is enough to order the merges of the next epoch."""
    return Classifier(
        **flatten(_fit_forest(*_distinct(examples), _GUIDE_TREES, seed)), **FOREST_ALONE
    )


def _distinct(examples: list[Examples]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the features, labels and weights of the examples, without repeats."""
    features, labels = (np.concatenate(column) for column in zip(*examples, strict=True))
    if labels.all() or not labels.any():
        raise UsageError(
            f"of {len(labels)} labelled edges, {labels.sum()} are cell boundaries, and training "
            "needs both kinds. Label a larger volume, or use finer fragments."
        )
    rows = features.view(f"V{features.itemsize * features.shape[1]}").ravel()
    distinct = np.unique(rows, return_index=True)[1]
    features, labels = features[distinct], labels[distinct]
    sizes = np.exp(features[:, 0]) / _UNIT_VOXELS
    weights = sizes ** np.where(labels, _BOUNDARY_POWER, _MERGE_POWER)
    return features, labels, weights / weights.mean()


def _fit_forest(
    features: np.ndarray, labels: np.ndarray, weights: np.ndarray, count: int, seed: int
) -> Any:
    forest = require("sklearn.ensemble", "em").ExtraTreesClassifier(
        count,
        criterion="entropy",
        max_depth=16,
        min_samples_leaf=3,
        max_features=0.5,
        random_state=seed,
        n_jobs=-1,
    )
    return forest.fit(features, labels, weights)


def _fit_perceptron(
    features: np.ndarray, labels: np.ndarray, weights: np.ndarray, seed: list[int]
) -> tuple[np.ndarray, np.ndarray]:
    """Return `hidden` and `output` of one perceptron, for features as they are."""
    mean, deviation = features.mean(axis=0, dtype=float), features.std(axis=0, dtype=float)
    # A feature that never varied here must count for nothing wherever it does.
    scale = np.divide(1, deviation, out=np.zeros_like(deviation), where=deviation > 1e-5)
    scaled = ((features - mean) * scale).astype(np.float32)
    batch = min(_BATCH, len(labels))
    perceptron = require("sklearn.neural_network", "em").MLPClassifier(
        (_UNITS,),
        alpha=0.3,
        batch_size=batch,
        n_iter_no_change=np.inf,
        random_state=np.random.RandomState(seed),
        warm_start=True,
    )
    with warnings.catch_warnings():  # the number of steps is fixed on purpose
        warnings.simplefilter("ignore", require("sklearn.exceptions", "em").ConvergenceWarning)
        for steps, least, most, rate in _SCHEDULE:
            epochs = min(max(math.ceil(steps * batch / len(labels)), least), most)
            perceptron.set_params(max_iter=epochs, learning_rate_init=rate)
            perceptron.fit(scaled, labels, sample_weight=weights)
    (first, second), (first_bias, second_bias) = perceptron.coefs_, perceptron.intercepts_
    first = first * scale[:, None]
    hidden, output = np.vstack([first, first_bias - mean @ first]), np.append(second, second_bias)
    return _without_denormals(hidden), _without_denormals(output)


def _without_denormals(weights: np.ndarray) -> np.ndarray:
    """Return float32 with the weights of dead units zeroed, since denormal numbers are slow."""
    return np.where(np.abs(weights) < 1e-12, 0, weights).astype(np.float32)


def flatten(forest: Any) -> dict[str, Any]:
    """Return a scikit-learn forest of two classes as the fields of a `Classifier`."""
    trees = [estimator.tree_ for estimator in forest.estimators_]
    roots = np.cumsum([0, *(tree.node_count for tree in trees[:-1])])
    splits = []
    for root, tree in zip(roots, trees, strict=True):
        children = np.stack([tree.children_left, tree.children_right], axis=1)
        children = np.where(children < 0, np.arange(tree.node_count)[:, None], children)
        splits.append(np.column_stack([np.maximum(tree.feature, 0), root + children]))
    exact = np.concatenate([tree.threshold for tree in trees])
    cuts = exact.astype(np.float32)
    cuts = np.where(cuts > exact, np.nextafter(cuts, -np.inf), cuts)  # down, so no example moves
    return {
        "roots": roots.astype(np.uint32),
        "splits": np.concatenate(splits).astype(np.uint32),
        "cuts": cuts,
        "values": np.concatenate([tree.value[:, 0, 1] for tree in trees]).astype(np.float32),
        "depth": int(max(tree.max_depth for tree in trees)),
    }
